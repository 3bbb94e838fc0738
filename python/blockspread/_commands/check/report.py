"""Runs the checks and prints each result at once, so that a hang or crash loses no earlier one."""

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ... import _core, errors
from ..._devices import exchange, opening
from ..._devices.naming import DeviceName
from ..._util.signals import scope
from . import ops, software, transfers
from .listing import describe

Say = Callable[[str], None]


@scope
def _noting(failures: list[str]) -> Iterator[None]:
    try:
        yield
    except (errors.Error, ValueError) as error:  # ValueError: a variable has a wrong value
        failures.append(str(error))


def _cell(outcome: ops.Outcome | None) -> str:
    if outcome is None:
        return "-"
    return "FAILED" if outcome.failure else f"{outcome.error:.1e}"


def _say_row(say: Say, first: str, cells: Sequence[str]) -> None:
    say(f"  {first:<39}" + "".join(f"{cell:>10}" for cell in cells))


def _check_device(name: DeviceName, say: Say) -> tuple[dict[str, Any], _core.Device | None]:
    """Returns the device's part of the report, and the device, or None if it did not open."""
    device = None
    row: dict[str, Any] = {"name": str(name)}
    outcomes: list[ops.Outcome] = []
    stops: list[str] = []
    say(f"\n{name}")
    with warnings.catch_warnings(record=True) as caught, _noting(stops):
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", errors.Warning)
        (device,) = opening.open_all([name])
        row, description = describe(name, device)
        say(f"  {description}")
        _say_row(say, "worst error", ops.TYPES)
        for outcome in ops.run_ops(device, name.gpu):
            outcomes.append(outcome)
        if name.gpu is not None:
            ops.try_search(name)
    for op, group in itertools.groupby(outcomes, lambda outcome: outcome.op):
        by_type = {outcome.dtype: outcome for outcome in group}
        _say_row(say, op, [_cell(by_type.get(dtype)) for dtype in ops.TYPES])
    fallbacks = [str(warning.message) for warning in caught]
    failures = [f"{each.op} in {each.dtype}: {each.failure}" for each in outcomes if each.failure]
    failures = [*fallbacks, *failures, *stops]
    for failure in failures:
        say(f"  FAILED: {failure}")
    results = [dataclasses.asdict(outcome) for outcome in outcomes]
    return {**row, "ops": results, "failed_fast_paths": fallbacks, "failures": failures}, device


def run(names: Sequence[DeviceName], say: Say) -> dict[str, Any]:
    """Returns the report, whose "failures" is empty if all is well."""
    exchange.resolve_transport()  # a wrong value is refused now, and not after all the ops
    versions = software.versions(with_cuda=any(name.gpu is not None for name in names))
    for part, found in versions.items():
        version = found["version"] or f"unavailable: {found['problem']}"
        say(f"{part:<12} {version:<12} {found['path'] or ''}".rstrip())
    settings, problem = software.settings(), opening.why_no_cuda()
    for variable, value in settings.items():
        say(f"{variable}={value}")
    if problem:
        say(f"CUDA is unavailable: {problem}")

    rows, ends, copies = [], [], []
    for name in names:
        row, device = _check_device(name, say)
        rows.append(row)
        ends += [(name, device)] if device else []
    if len(ends) > 1:
        say("\ntransfers")
    for source, target in itertools.permutations(ends, 2):
        copy = transfers.run_transfer(source, target)
        copies.append(copy)
        verdict = f"FAILED: {copy.failure}" if copy.failure else "ok"
        say(f"  {f'{copy.source} -> {copy.target}':<24}{copy.route or '':<28}{verdict}")

    failures = [f"{row['name']}: {failure}" for row in rows for failure in row["failures"]]
    failures += [
        f"{each.source} -> {each.target}: {each.failure}" for each in copies if each.failure
    ]
    say(f"\nFailures: {len(failures)}" if failures else "\nAll checks passed.")
    return {
        "versions": versions,
        "settings": settings,
        "cuda_unavailable": problem,
        "devices": rows,
        "transfers": [dataclasses.asdict(copy) for copy in copies],
        "failures": failures,
    }
