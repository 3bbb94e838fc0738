"""Decides where a model goes, and explains the decision."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from . import _core, _device_maps, _topology
from ._devices import DeviceName
from ._sizes import UNLIMITED, format_size, parse_size
from .errors import PlacementError, warn

_STRATEGIES = ("auto", "even", "balanced")
# For what a device takes outside its account: kernels, cuBLAS, and the rounding of allocations.
_CARD_RESERVE = 512 * 2**20

Budget = tuple[float, float, int]  # FLOP/s, bytes/s, and the bytes that the device may hold


class Costs(Protocol):
    """A model's units and what they cost: `_core.Graph`, or the survey of a PyTorch module."""

    def units(self) -> list[tuple[str, str]]: ...
    def place(self, budgets: tuple[Budget, ...], by_weight: bool, /) -> list[int]: ...
    def measure(
        self, budgets: tuple[Budget, ...], unit_devices: Sequence[int], /
    ) -> list[tuple[float, int, int]]: ...


@dataclass(frozen=True, repr=False)
class Plan:
    """A placement and what it costs. It prints as a table."""

    # Module name to device.
    device_map: dict[str, str]
    # For each device: its modules in running order, the bytes of their weights, and their
    # estimated share of a training step's time.
    modules: dict[str, list[str]]
    weight_bytes: dict[str, int]
    time_share: dict[str, float]
    # Sentences about anything that the user may want to change.
    advice: list[str]

    def __repr__(self) -> str:
        rows = [
            f"{device:<9}{format_size(self.weight_bytes[device]):>11}"
            f"{self.time_share[device]:>6.0%}  {_abbreviate(modules) or '(nothing)'}"
            for device, modules in self.modules.items()
        ]
        return "\n".join([f"{'device':<9}{'weights':>11}{'time':>6}  modules", *rows, *self.advice])


def _abbreviate(modules: Sequence[str]) -> str:
    """Writes consecutive blocks as "encoder.block.0-7"."""

    def run_of(entry: tuple[int, str]) -> tuple[str, int]:
        stack, _, number = entry[1].rpartition(".")
        return (stack, int(number) - entry[0]) if number.isdigit() else (entry[1], 0)

    runs = [[name for _, name in run] for _, run in itertools.groupby(enumerate(modules), run_of)]
    return ", ".join(
        f"{run[0]}-{run[-1].rpartition('.')[2]}" if len(run) > 1 else run[0] for run in runs
    )


def memory_limits(max_memory: Any, names: Sequence[DeviceName], *, listed: bool) -> list[int]:
    """The cap of each device. Entries that one key covers, as "cpu" may, share its size.

    Integers index the devices if the user `listed` them, and are otherwise the default devices'
    numbers. A cap for the host or for a default device is fine when the model does not use it.
    """
    if max_memory is None:
        return [UNLIMITED] * len(names)
    if not isinstance(max_memory, Mapping):
        return [parse_size("max_memory", max_memory)] * len(names)
    limits = [UNLIMITED] * len(names)
    for device, size in max_memory.items():
        cap = parse_size(f"max_memory[{device!r}]", size)
        if listed and device != "cpu":
            covered = _device_maps.find_devices(device, names, "max_memory")
        else:
            meant = _device_maps.unlisted_device(device, "max_memory")
            covered = [index for index, name in enumerate(names) if meant.covers(name)]
        for index in covered:
            limits[index] = min(limits[index], cap // len(covered))
    return limits


def budgets(
    names: Sequence[DeviceName],
    devices: Sequence[_core.Device],
    limits: Sequence[int],
    held: Mapping[int | None, int],
) -> tuple[Budget, ...]:
    """What each device can do. `held` is what the model has on each card already."""
    cards = [name.card for name in names]
    result = []
    for card, device, limit in zip(cards, devices, limits, strict=True):
        _, _, free, flops, bandwidth = device.describe()
        sharers = cards.count(card)
        if card is None:
            free = _topology.available_memory() or free
        else:
            flops, bandwidth = flops / sharers, bandwidth / sharers
            free -= min(sharers * _CARD_RESERVE, free // 8)
        result.append((flops, bandwidth, min(limit, (free + held.get(card, 0)) // sharers)))
    return tuple(result)


def check_device_map(device_map: Any) -> None:
    if not isinstance(device_map, Mapping) and device_map not in _STRATEGIES:
        raise PlacementError(
            f"device_map must be {', '.join(map(repr, _STRATEGIES))} or a dict, not {device_map!r}"
        )


def _can_train(costs: Costs, placement: list[int], room: tuple[Budget, ...]) -> bool:
    loads = costs.measure(room, placement)
    return all(1.25 * load[2] <= budget[2] for load, budget in zip(loads, room, strict=True))


def place(
    costs: Costs,
    others: _device_maps.OtherModules,
    device_map: Any,
    names: Sequence[DeviceName],
    room: tuple[Budget, ...],
    before: list[int] | None = None,
) -> list[int]:
    """The device of each unit. The placement from `before` a change stays, unless that helps."""
    if before is not None:
        if device_map not in ("auto", "balanced") or _can_train(costs, before, room):
            return before
        after = place(costs, others, device_map, names, room)
        loads = zip(costs.measure(room, before), room, strict=True)
        holds_weights = all(load[1] <= budget[2] for load, budget in loads)
        return before if holds_weights and not _can_train(costs, after, room) else after
    units = costs.units()
    if isinstance(device_map, Mapping):
        return _device_maps.explicit(device_map, units, names, others)
    if device_map == "even":
        return _device_maps.even(units, len(names))
    return costs.place(room, device_map == "balanced")


def make_plan(
    costs: Costs,
    others: _device_maps.OtherModules,
    device_map: Any,
    placement: Sequence[int],
    names: Sequence[DeviceName],
    room: tuple[Budget, ...],
    *,
    warns: bool = True,
) -> Plan:
    """Refuses a placement whose weights do not fit, and warns of devices that it leaves idle."""
    units = costs.units()
    devices = [str(name) for name in names]
    loads = dict(zip(devices, costs.measure(room, placement), strict=True))
    placed = [(*unit, devices[index]) for unit, index in zip(units, placement, strict=True)]
    advice = []
    for (device, (_, weights, training)), (_, _, capacity) in zip(loads.items(), room, strict=True):
        may_hold = f"it may hold {format_size(capacity)}"
        if weights > capacity:
            raise PlacementError(
                f"this map puts {format_size(weights)} of weights on {device}, but {may_hold}. "
                'Move blocks to another device, or use device_map="auto"'
            )
        if 1.25 * training > capacity:
            left = "room for inference only" if training > capacity else "little room to train"
            advice.append(
                f"{device} has {left}: with gradients and AdamW's state its "
                f"weights take {format_size(training)}, and {may_hold}."
            )

    working = {device for _, kind, device in placed if kind in ("block", "head")}
    if spare := [device for device in devices if device not in working]:
        if isinstance(device_map, Mapping):
            reason = "the map gives them none"
        elif len(devices) > sum(kind == "block" for _, kind in units):
            reason = "there are more devices than blocks"
        else:
            reason = "they are too slow or too small for one to help"
        advice.append(f"Spare devices, which run no block: {', '.join(spare)}; {reason}.")
        if warns:
            warn(advice[-1])

    total_seconds = sum(load[0] for load in loads.values()) or 1.0
    return Plan(
        device_map=_device_maps.describe(units, [at for _, _, at in placed], others),
        modules={device: [name for name, _, at in placed if at == device] for device in devices},
        weight_bytes={device: load[1] for device, load in loads.items()},
        time_share={device: load[0] / total_seconds for device, load in loads.items()},
        advice=advice,
    )
