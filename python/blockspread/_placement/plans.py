"""`Plan`, and the functions that describe a placement as a `Plan`."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .. import _display
from .._core import ACTIVATION_MARGIN, Balance
from .._devices.naming import DeviceName
from .._display.views import PlanView
from .._util.sizes import format_size
from ..errors import PlacementError, warn
from . import device_maps, groups
from .capacities import Capacities

# The strategies that leave the choice to the core.
BALANCES = {
    "auto": Balance.TIME,
    "balanced": Balance.MEMORY,
    "balanced_low_0": Balance.LOW_FIRST,
    "sequential": Balance.SEQUENTIAL,
    "v": Balance.V_SHAPE,
    "measured": Balance.TIME,
}
PARTS = ("weights", "gradients", "optimizer", "activations")


@dataclass(frozen=True, repr=False)
class Plan:
    """A placement and what it costs. It prints as a table, and a notebook draws it.

    >>> plan = bs.plan("google/flan-t5-small", devices=[0, 1], max_memory="1GiB")
    >>> plan.fits, plan.memory["cuda:0"]["optimizer"]
    """

    # Module name to device.
    device_map: dict[str, str]
    # For each device: its modules in running order, and their estimated share of a step's time.
    modules: dict[str, list[str]]
    time_share: dict[str, float]
    # For each device: the bytes of "weights", "gradients", "optimizer" (with any master weights),
    # "activations" (with logits, caches and transfers), the "reserve" for CUDA itself, and "nccl"
    # for NCCL's connections.
    memory: dict[str, dict[str, int]]
    # What each device's `peak_bytes` may reach. The reserve and NCCL's memory lie outside it.
    capacity: dict[str, int]
    # A description of the workload that was planned for.
    summary: str
    # Sentences on what the user may want to change, and on what had to be assumed.
    advice: list[str]
    assumptions: list[str] = field(default_factory=list)
    # The bytes that are offloaded to the host.
    host_bytes: int = 0
    # For a workload's step: its micro-batches and schedule, and the share of time that devices
    # idle.
    micro_batches: int | None = None
    schedule: str | None = None
    idle_share: float | None = None
    # The neighbouring devices in each group that shares its blocks. `device_map` names a group's
    # first device, and `modules` lists a group's modules under each of its devices.
    tensor_parallel: int = 1

    @property
    def peak_bytes(self) -> dict[str, int]:
        """What `Model.peak_bytes` will report: all of `memory` but the reserve and NCCL's."""
        return {device: sum(own[part] for part in PARTS) for device, own in self.memory.items()}

    @property
    def weight_bytes(self) -> dict[str, int]:
        return {device: own["weights"] for device, own in self.memory.items()}

    @property
    def fits(self) -> bool:
        return all(peak <= self.capacity[device] for device, peak in self.peak_bytes.items())

    def to_dict(self) -> dict[str, Any]:
        """Returns all the fields, ready for JSON."""
        return {"fits": self.fits, "peak_bytes": self.peak_bytes, **dataclasses.asdict(self)}

    def __repr__(self) -> str:
        return _display.plan_text(view_of(self))

    def _repr_html_(self) -> str:
        return _display.plan_html(view_of(self))


def view_of(plan: Plan) -> PlanView:
    return PlanView(
        **{each.name: getattr(plan, each.name) for each in dataclasses.fields(PlanView)}
    )


def check_device_map(device_map: Any) -> None:
    strategies = [*BALANCES, "even"]
    is_named = isinstance(device_map, str) and device_map in strategies
    if not is_named and not isinstance(device_map, Mapping):
        raise PlacementError(
            f"device_map must be {', '.join(map(repr, strategies))} or a dict, not {device_map!r}"
        )


def fixed_placement(
    units: device_maps.Units,
    others: device_maps.OtherModules,
    device_map: Any,
    names: Sequence[DeviceName],
    tensor_parallel: int = 1,
) -> list[int] | None:
    """The device of each unit, if the map leaves no choice."""
    if isinstance(device_map, Mapping):
        placement = device_maps.explicit(device_map, units, names, others)
        groups.check_named_by_first(placement, names, tensor_parallel)
        return placement
    if device_map != "even":
        return None
    stages = device_maps.even(units, len(names) // tensor_parallel)
    return [stage * tensor_parallel for stage in stages]


def _spare_devices(
    placed: Sequence[tuple[str, str, str]], firsts: Mapping[str, str], device_map: Any
) -> list[str]:
    """A sentence on the devices that run no block, unless the strategy intends that.

    `firsts` maps each device to the first of its tensor-parallel group.
    """
    working = {device for _, kind, device in placed if kind in ("block", "mlp", "head")}
    spare = [device for device, first in firsts.items() if first not in working]
    stages = list(dict.fromkeys(firsts.values()))
    only_first = {firsts[device] for device in spare} == {stages[0]}
    if isinstance(device_map, Mapping):
        reason = "the map gives them none"
    elif device_map == "sequential" or (device_map == "balanced_low_0" and only_first):
        return []
    elif len(stages) > sum(kind == "block" for _, kind, _ in placed):
        reason = (
            f"there are more {'devices' if len(stages) == len(firsts) else 'groups'} than blocks"
        )
    else:
        reason = "they are too slow or too small for one to help"
    return [f"Spare devices, which run no block: {', '.join(spare)}; {reason}."] if spare else []


def outline(
    units: device_maps.Units,
    others: device_maps.OtherModules,
    device_map: Any,
    placement: Sequence[int],
    names: Sequence[DeviceName],
    capacities: Capacities,
    *,
    seconds: Sequence[float],
    memory: Sequence[Sequence[int]],
    summary: str,
    tensor_parallel: int = 1,
) -> Plan:
    """Describes a placement as a `Plan`. `memory` has each device's bytes for each of `PARTS`."""
    devices = [str(name) for name in names]
    firsts = {d: devices[index - index % tensor_parallel] for index, d in enumerate(devices)}
    homes = [devices[index] for index in placement]
    placed = device_maps.shown(units, homes)
    parts = (dict(zip(PARTS, own, strict=True)) for own in memory)
    return Plan(
        device_map=device_maps.describe(units, homes, others),
        modules={d: [name for name, _, at in placed if at == firsts[d]] for d in devices},
        time_share={
            d: time / (sum(seconds) or 1) for d, time in zip(devices, seconds, strict=True)
        },
        memory={
            d: own | {"reserve": reserve, "nccl": nccl}
            for d, own, reserve, nccl in zip(
                devices, parts, capacities.reserves, capacities.nccl, strict=True
            )
        },
        capacity={d: spec.capacity for d, spec in zip(devices, capacities.specs, strict=True)},
        summary=summary,
        advice=_spare_devices(placed, firsts, device_map),
        tensor_parallel=tensor_parallel,
    )


def shortfall(plan: Plan) -> str:
    over = [
        f"{device} needs {format_size(peak)}, "
        f"which is {format_size(peak - plan.capacity[device])} too much"
        for device, peak in plan.peak_bytes.items()
        if peak > plan.capacity[device]
    ]
    more = f"; {len(over) - 4} more devices are over" * (len(over) > 4)
    return f"The workload does not fit: {'; '.join(over[:4])}{more}."


def warn_of_spare_devices(plan: Plan) -> None:
    for sentence in plan.advice:
        if sentence.startswith("Spare devices"):
            warn(sentence)


def make_plan(
    units: device_maps.Units,
    others: device_maps.OtherModules,
    device_map: Any,
    placement: Sequence[int],
    names: Sequence[DeviceName],
    capacities: Capacities,
    *,
    seconds: Sequence[float],
    memory: Sequence[Sequence[int]],
    types: str = "",
    tensor_parallel: int = 1,
) -> Plan:
    """Refuses a placement whose weights do not fit.

    `memory` is for training with AdamW. `types` is the summary's phrase on quantized weights.
    """
    advice = []
    for name, spec, own in zip(names, capacities.specs, memory, strict=True):
        may_hold = f"it may hold {format_size(spec.capacity)}"
        if own[0] > spec.capacity:
            raise PlacementError(
                f"this map puts {format_size(own[0])} of weights on {name}, but {may_hold}. "
                'Move blocks to another device, or use device_map="auto"'
            )
        if tensor_parallel == 1 and ACTIVATION_MARGIN * sum(own) > spec.capacity:
            left = "room for inference only" if sum(own) > spec.capacity else "little room to train"
            advice.append(
                f"{name} has {left}: with gradients and AdamW's state its "
                f"weights take {format_size(sum(own))}, and {may_hold}."
            )
    trains = any(own[1] for own in memory) and all(
        sum(own) <= spec.capacity for own, spec in zip(memory, capacities.specs, strict=True)
    )
    counted = (
        "" if any(own[3] for own in memory) else "; without a workload, activations are not counted"
    )
    plan = outline(
        units,
        others,
        device_map,
        placement,
        names,
        capacities,
        seconds=seconds,
        memory=memory if trains else [(own[0], 0, 0, 0) for own in memory],
        summary=("Training with AdamW" if trains else "Inference")
        + f",{types}" * bool(types)
        + counted,
        tensor_parallel=tensor_parallel,
    )
    return dataclasses.replace(plan, advice=advice + plan.advice)
