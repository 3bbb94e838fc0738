"""What would make a workload fit. Each suggestion has been planned, and does."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from . import _core
from ._workload import Workload

if TYPE_CHECKING:
    from ._planner import Planner

_Case = tuple["Planner", Workload]
# What it is called, and what it does.
_Change = tuple[str, Callable[[_Case], _Case]]


def _of_workload(**changes: Any) -> Callable[[_Case], _Case]:
    return lambda case: (case[0], dataclasses.replace(case[1], **changes))


def _offloading(kind: str) -> Callable[[_Case], _Case]:
    return lambda case: (
        case[0].with_recipe(offload=case[0].blueprint.recipe.offload | {kind}),
        case[1],
    )


def _changes(planner: "Planner", work: Workload) -> Iterator[_Change]:
    """Those that apply, starting with the ones that alter the result least."""
    blueprint, budgets = planner.blueprint, planner.room.budgets
    recipe, on_cards = blueprint.recipe, any(budget.is_card for budget in budgets)
    if planner.request.device_map not in ("auto", "balanced"):
        yield 'device_map="auto"', lambda case: (case[0].with_devices(len(budgets)), case[1])
    if work.micro_batches is not None and work.micro_batches < work.batch_size:
        yield "more micro-batches (micro_batches=None chooses)", _of_workload(micro_batches=None)
    if work.schedule == "gpipe":
        yield 'schedule="auto"', _of_workload(schedule="auto")
    if work.optimizer and not (work.gradient_checkpointing or recipe.recomputes):
        yield "recomputation (gradient_checkpointing)", _of_workload(gradient_checkpointing=True)
    if recipe.dtype == "float32":
        yield 'dtype="bfloat16"', lambda case: (case[0].with_recipe(dtype="bfloat16"), case[1])
    if work.optimizer and not (work.lora_rank or recipe.adapters):
        if work.optimizer not in ("adafactor", "sgd"):
            yield "Adafactor", _of_workload(optimizer="adafactor")
        if not work.freeze_embeds and any(
            blueprint.uses[name] == "table" for name in blueprint.trained
        ):
            yield "freeze_embeds", _of_workload(freeze_embeds=True)
        if on_cards and "optimizer" not in recipe.offload:
            yield 'offload="optimizer"', _offloading("optimizer")
        yield "LoRA of rank 8", _of_workload(lora_rank=8)
    if on_cards and "weights" not in recipe.offload:
        yield 'offload="weights"', _offloading("weights")


def _fits(case: _Case, changes: Iterable[_Change]) -> bool:
    planner, work = functools.reduce(lambda each, change: change[1](each), changes, case)
    recipe = planner.blueprint.recipe
    freezes = recipe.frozen or work.lora_rank or work.freeze_embeds
    return not (work.optimizer and "weights" in recipe.offload and not freezes) and planner.fits(
        work
    )


def _together(case: _Case, changes: list[_Change]) -> list[str]:
    """The first few that fit together, less any that the others can do without."""
    count = next((n for n in range(2, len(changes) + 1) if _fits(case, changes[:n])), 0)
    needed = changes[:count]
    for candidate in reversed(needed[:-1]):
        others = [change for change in needed if change is not candidate]
        needed = others if _fits(case, others) else needed
    return [f"{', '.join(name for name, _ in needed[:-1])} and {needed[-1][0]}"] if needed else []


def _smaller_batch(planner: "Planner", work: Workload) -> list[str]:
    def fits(rows: int) -> bool:
        return planner.fits(dataclasses.replace(work, batch_size=rows))

    if work.batch_size == 1 or not fits(1):
        return []
    halves = (work.batch_size >> shift for shift in range(1, 64))
    return [f"a batch of {next(rows for rows in halves if rows == 1 or fits(rows))}"]


def _more_devices(planner: "Planner", work: Workload) -> list[str]:
    """CPU devices share one memory, so more of them would not help."""
    low, high = (
        len(planner.room.budgets),
        min(_core.MAX_DEVICES, len(planner.blueprint.graph.units())),
    )
    if low >= high or not all(budget.is_card for budget in planner.room.budgets):
        return []
    step = 1
    while not planner.with_devices(count := min(low + step, high)).fits(work):
        if count == high:
            return []
        low, step = count, 2 * step
    while count - low > 1:
        middle = (low + count) // 2
        low, count = (low, middle) if planner.with_devices(middle).fits(work) else (middle, count)
    return [f"{count} such devices"]


def remedies(planner: "Planner", work: Workload) -> list[str]:
    changes = list(_changes(planner, work))
    alone = [change[0] for change in changes if _fits((planner, work), [change])]
    found = (
        (alone or _together((planner, work), changes))
        + _smaller_batch(planner, work)
        + _more_devices(planner, work)
    )
    return [f"It would fit with {name}." for name in found] or [
        "No setting would make it fit; it needs larger devices."
    ]
