"""Plans a PyTorch module for a workload, and finds the changes that would make it fit."""

import copy
import dataclasses
import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..._placement import advice, plans
from ..._placement.capacities import Capacities
from ..._placement.options import PlacementOptions
from ..._placement.workload import SCHEDULES, USUAL_LORA_RANK, Workload, describe
from ..._util.sizes import UNLIMITED
from ...errors import PlacementError
from .._pipeline._pipelining import MICRO_BATCHES_PER_DEVICE, Pipelining
from . import _dry_run, _meta, _proposals
from ._cost_model import WHOLE_STEP, CostModel, Step
from ._demands import Demands
from ._proposals import Proposal

_HOLDS_ALL = (
    "The whole batch's activations are counted, as an ordinary call keeps them. "
    'Plan with schedule="1f1b" for bs.forward_backward with a loss that is a known mean.'
)
_WHERE = (
    "In advice, dtype, quantize, offload and device_map are options of the call, and the other "
    "settings are fields of bs.Workload."
)
_LEAN = (
    "This schedule holds for bs.forward_backward and the Trainer mixin, with a loss that is a "
    "known mean or sum. An ordinary call keeps the whole batch's activations."
)


@dataclass(frozen=True)
class Loading:
    """How a module's weights will be loaded. Its fields are options of `from_pretrained`."""

    dtype: torch.dtype | None = None
    # A type's name, or a config for transformers.
    quantize: Any = None
    offload: str | None = None


@dataclass(frozen=True)
class _Job:
    """Everything that advice may change."""

    workload: Workload
    loading: Loading
    device_map: Any

    def changed(self, settings: Mapping[str, Any]) -> "_Job":
        def updated(record: Any) -> Any:
            return dataclasses.replace(
                record, **{k: v for k, v in settings.items() if k in vars(record)}
            )

        loading = updated(self.loading)
        if isinstance(loading.dtype, str):
            loading = dataclasses.replace(loading, dtype=getattr(torch, loading.dtype))
        return _Job(updated(self.workload), loading, settings.get("device_map", self.device_map))


class Planner:
    """Without `loading`, the module has its weights already, so no advice is about loading them."""

    def __init__(
        self,
        cost_model: CostModel,
        options: PlacementOptions,
        capacities: Capacities,
        *,
        sample: Any = None,
        pipelining: Pipelining | None = None,
        loading: Loading | None = None,
        host_capacity: int = UNLIMITED,
    ) -> None:
        self._cost_model, self._options, self._capacities = cost_model, options, capacities
        self._sample, self._micro_batches = sample, pipelining.micro_batches if pipelining else None
        self._loading, self._host_capacity = loading, host_capacity
        self._on_gpus = all(name.gpu is not None for name in options.names)
        self._known: list[tuple[tuple[Any, ...], Demands]] = []

    def _job(self, workload: Workload) -> _Job:
        if workload.micro_batches is None:
            workload = dataclasses.replace(workload, micro_batches=self._micro_batches)
        return _Job(workload, self._loading or Loading(), self._options.device_map)

    def _demands(self, job: _Job) -> Demands:
        """A dry run takes a while, so the jobs that can share one do."""
        work, loading = job.workload, job.loading
        lengths = (work.seq_len, work.target_len, work.max_new_tokens)
        key = (loading.dtype, loading.quantize, work.lora_rank, work.freeze_embeds, lengths)
        if found := next((demands for known, demands in self._known if known == key), None):
            return found
        module = _meta.as_loaded(self._cost_model.root, loading.dtype, loading.quantize)
        self._known.append(
            (key, Demands(self._cost_model, module, work, self._sample, self._on_gpus))
        )
        return self._known[-1][1]

    def _step(self, work: Workload) -> Step:
        """An ordinary call, and any forward pass alone, keeps every micro-batch as GPipe does."""
        is_call = work.schedule == "auto" or work.optimizer is None
        devices = len(self._options.names)
        overlaps = not is_call and devices > 1 and work.schedule != "naive"
        count = work.micro_batches or (MICRO_BATCHES_PER_DEVICE * devices if overlaps else 1)
        return min(count, work.batch_size), SCHEDULES["gpipe" if is_call else work.schedule]

    def _propose(self, job: _Job) -> Proposal:
        known, step = self._demands(job), self._step(job.workload)
        options = copy.copy(self._options)
        options.device_map = job.device_map
        demands = known.of_workload(job.workload, step)
        found = _proposals.for_demands(known.cost_model, options, self._capacities, demands, step)
        if found.plan.fits or (place := job.loading.offload) is None:
            return found
        demands = known.of_workload(job.workload, WHOLE_STEP)
        capacity = self._host_capacity if place == "cpu" else UNLIMITED
        return _proposals.with_offload(
            known.cost_model, options, self._capacities, demands, place, capacity
        )

    def _fits(self, job: _Job) -> bool:
        state = self._demands(job).of_state(job.workload.optimizer)
        least = sum(each.weights + each.gradients + each.optimizer for each in state)
        has_hope = job.loading.offload is not None or least <= sum(self._capacities.limits)
        return has_hope and self._propose(job).plan.fits

    def fits(self, workload: Workload) -> bool:
        return self._fits(self._job(workload))

    def plan(self, workload: Workload, assumptions: Sequence[str] = ()) -> Proposal:
        """If the workload does not fit, the plan's advice says why and what would."""
        job = self._job(workload)
        work, found, known = job.workload, self._propose(job), self._demands(job)
        is_offloaded = job.loading.offload in found.plan.memory
        count, schedule = WHOLE_STEP if is_offloaded else self._step(work)
        notes = [*assumptions, *known.assumptions]
        if work.optimizer and work.batch_size > 1 and len(self._options.names) > 1:
            notes += {"auto": [_HOLDS_ALL], "gpipe": []}.get(work.schedule, [_LEAN])
        if count > 1 and self._micro_batches is None and schedule == SCHEDULES["gpipe"]:
            notes.append(f"An ordinary call is split only if spread with micro_batches={count}.")
        recomputes = work.optimizer is not None and (
            work.gradient_checkpointing or known.checkpoints
        )
        root = known.cost_model.root
        summary = describe(
            dataclasses.replace(work, gradient_checkpointing=recomputes), _dry_run.has_source(root)
        )
        types = str(_meta.dtype_of(root)).removeprefix("torch.")
        plan = dataclasses.replace(
            found.plan,
            summary=f"{summary}, in {types}" + " with quantized weights" * _meta.is_quantized(root),
            assumptions=notes,
            micro_batches=count if count > 1 else None,
            schedule=next(n for n, kind in SCHEDULES.items() if kind == schedule)
            if count > 1
            else None,
        )
        if not plan.fits:
            sentences = [
                advice.sentence(advice.Remedy(each, 0, None)) for each in self._remedies(job)
            ]
            plan = dataclasses.replace(
                plan,
                assumptions=[*notes, _WHERE],
                advice=[plans.shortfall(plan), *(sentences or [advice.NO_REMEDY])],
            )
        return dataclasses.replace(found, plan=plan)

    def fitting(self, workload: Workload, assumptions: Sequence[str] = ()) -> Proposal:
        found = self.plan(workload, assumptions)
        if not found.plan.fits:
            raise PlacementError(" ".join([*assumptions, *found.plan.advice, _WHERE]))
        return found

    def _changes(self, job: _Job) -> list[dict[str, Any]]:
        """The changes that could save memory, cheapest first."""
        work, known = job.workload, self._demands(job)
        root, trains = known.cost_model.root, work.optimizer is not None
        trains_all = trains and not _meta.has_adapters(root)
        can_split = (trains or not work.max_new_tokens) and job.loading.offload is None
        lora = {"lora_rank": USUAL_LORA_RANK} if trains_all else {}
        can_quantize = (
            self._loading is not None
            and job.loading.offload is None
            and _meta.can_quantize(root)
            and len({name.kind for name in self._options.names}) == 1
            and importlib.util.find_spec("bitsandbytes") is not None
        )
        can_checkpoint = getattr(root, "supports_gradient_checkpointing", False) or getattr(
            root, "supports_activation_checkpointing", False
        )
        candidates: list[tuple[dict[str, Any], bool]] = [
            ({"device_map": "auto"}, job.device_map not in ("auto", "balanced")),
            (
                {"micro_batches": work.batch_size},
                can_split and self._step(work)[0] < work.batch_size,
            ),
            (
                {"schedule": "1f1b"},
                trains and work.batch_size > 1 and work.schedule not in ("1f1b", "naive"),
            ),
            (
                {"dtype": "bfloat16"},
                self._loading is not None and _meta.dtype_of(root).itemsize > 2,
            ),
            (
                {"gradient_checkpointing": True},
                trains
                and can_checkpoint
                and not (work.gradient_checkpointing or known.checkpoints),
            ),
            ({"optimizer": "adafactor"}, trains_all and work.optimizer not in ("adafactor", "sgd")),
            (lora, trains_all and _meta.can_adapt(root, known.cost_model.block_names)),
            ({"quantize": "nf4", **lora}, can_quantize),
        ]
        return [settings for settings, applies in candidates if applies]

    def _fewest(self, job: _Job, changes: list[dict[str, Any]]) -> dict[str, Any] | None:
        """The last change, with those of the others that it needs. Dear ones are dropped first."""

        def merged(chosen: list[dict[str, Any]]) -> dict[str, Any]:
            return {name: value for change in chosen for name, value in change.items()}

        if not self._fits(job.changed(merged(changes))):
            return None
        for change in reversed(changes[:-1]):
            fewer = [each for each in changes if each is not change]
            changes = fewer if self._fits(job.changed(merged(fewer))) else changes
        return merged(changes)

    def _remedies(self, job: _Job) -> list[dict[str, Any]]:
        """Settings that have been planned and fit. No remedy contains an earlier one."""
        changes, rows = self._changes(job), job.workload.batch_size
        found: list[dict[str, Any]] = []

        def add(candidates: list[dict[str, Any]]) -> bool:
            settings = self._fewest(job, candidates)
            if settings and not any(each.items() <= settings.items() for each in found):
                found.append(settings)
            return settings is not None

        # Each change is tried with the cheaper ones, apart from those that have given a remedy.
        helpers: list[dict[str, Any]] = []
        for change in changes:
            helpers += [] if add([*helpers, change]) else [change]
        for shift in range(1, rows.bit_length()):
            if add([*([] if found else changes), {"batch_size": rows >> shift}]):
                break
        for place in self._offloads(job):
            with_rows = [{"batch_size": 1}] * (rows > 1)
            others = [each for each in changes if each.keys() <= {"device_map", "dtype"}]
            if add([*others, *with_rows, {"offload": place}]):
                break
        return found

    def _offloads(self, job: _Job) -> list[str]:
        kinds = {name.kind for name in self._options.names}
        can_offload = (
            self._loading is not None
            and job.workload.optimizer is None
            and job.device_map in list(plans.BALANCES)
            and len(kinds) == 1
            and not _meta.is_quantized(self._demands(job).cost_model.root)
        )
        places = ["cpu", "disk"] if self._on_gpus else ["disk"]
        return [place for place in places if can_offload and place != job.loading.offload]
