"""Chooses a device for each unit of a module, and describes the choice as a `Plan`."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from ... import _core
from ..._placement import plans
from ..._placement.capacities import Capacities
from ..._placement.device_maps import find_devices
from ..._placement.options import PlacementOptions
from ..._placement.plans import Plan
from ..._util.sizes import UNLIMITED
from ...errors import PlacementError
from .._blocks import prefixes_of, tensors_of
from . import _meta, _quantized
from ._cost_model import UNKNOWN_STEP, WHOLE_STEP, CostModel, Demand, Step, Unit


@dataclass(frozen=True)
class Proposal:
    cost_model: CostModel
    # The index of each unit's device. An offloaded unit runs there.
    placement: Sequence[int]
    plan: Plan

    def for_original(self, cost_model: CostModel) -> "Proposal":
        """The same choice for the module whose copy was planned."""
        names = [unit.name for unit in self.cost_model.all]
        cost_model.loose = {
            name: cost_model.all[names.index(unit.name)]
            for name, unit in self.cost_model.loose.items()
        }
        cost_model.find_homes()
        return dataclasses.replace(self, cost_model=cost_model)


def named_in(options: PlacementOptions) -> list[str]:
    """The modules and tensors that the user's map names."""
    keys = options.device_map if isinstance(options.device_map, Mapping) else ()
    return [key for key in keys if isinstance(key, str)]


def _fixed(cost_model: CostModel, options: PlacementOptions) -> list[int] | None:
    """Keeps tied units together, and loose tensors with their units, unless the map differs."""
    placement = plans.fixed_placement(
        cost_model.units(), cost_model, options.device_map, options.names
    )
    if placement is None:
        return None
    named = named_in(options)
    prefixes = prefixes_of(named)
    index = {unit: position for position, unit in enumerate(cost_model.all)}
    for unit in cost_model.all:
        if unit.partner and not f"{unit.name}.weight.".startswith(prefixes):
            placement[index[unit]] = placement[index[unit.partner]]
    for name in cost_model.loose.keys() & named:
        device = find_devices(options.device_map[name], options.names, f"device_map[{name!r}]")[0]
        if device in placement:
            cost_model.loose[name] = cost_model.all[placement.index(device)]
    cost_model.find_homes()
    return placement


def for_weights(
    cost_model: CostModel,
    options: PlacementOptions,
    capacities: Capacities,
) -> Proposal:
    """Places a module whose workload is not known, and refuses one whose weights do not fit."""

    def demands() -> list[Demand]:
        """They change when placing gives the loose and tied tensors their homes."""
        return [unit.demand() for unit in cost_model.all]

    specs = capacities.specs
    placement = _fixed(cost_model, options)
    placement = placement or cost_model.place(specs, plans.BALANCES[options.device_map], demands())
    plan = plans.make_plan(
        cost_model.units(),
        cost_model,
        options.device_map,
        placement,
        options.names,
        capacities,
        seconds=cost_model.seconds(specs, placement),
        memory=cost_model.memory(demands(), placement, len(specs), UNKNOWN_STEP),
    )
    return Proposal(cost_model, placement, plan)


def _described(
    cost_model: CostModel,
    options: PlacementOptions,
    capacities: Capacities,
    placement: Sequence[int],
    demands: Sequence[Demand],
    step: Step,
) -> Proposal:
    plan = plans.outline(
        cost_model.units(),
        cost_model,
        options.device_map,
        placement,
        options.names,
        capacities,
        seconds=cost_model.seconds(capacities.specs, placement),
        memory=cost_model.memory(demands, placement, len(options.names), step),
        summary="Placed as it was loaded; only the weights are counted",
    )
    return Proposal(cost_model, placement, plan)


def as_it_lies(
    cost_model: CostModel,
    options: PlacementOptions,
    capacities: Capacities,
    placement: Sequence[int],
    offloaded: Mapping[Unit, str],
) -> Proposal:
    """Describes a placement that another library has made."""

    def weights(unit: Unit, *, is_meta: bool) -> int:
        return sum(_quantized.stored_bytes(t) for t in unit.tensors if t.is_meta == is_meta)

    demands = [Demand(weights(unit, is_meta=False)) for unit in cost_model.all]
    found = _described(cost_model, options, capacities, placement, demands, UNKNOWN_STEP)
    for place in dict.fromkeys(offloaded.values()):
        sizes = {unit: weights(unit, is_meta=True) for unit, at in offloaded.items() if at == place}
        found = _showing_offloaded(found, place, sizes, UNLIMITED)
    return found


def for_demands(
    cost_model: CostModel,
    options: PlacementOptions,
    capacities: Capacities,
    demands: Sequence[Demand],
    step: Step,
    pinned: Collection[Unit] = (),
) -> Proposal:
    """The best placement that fits, or else the one that comes closest."""

    def described(placement: Sequence[int]) -> Proposal:
        return _described(cost_model, options, capacities, placement, demands, step)

    def placed(balance: _core.Balance) -> Proposal:
        return described(cost_model.place(capacities.specs, balance, demands, step, pinned))

    if placement := _fixed(cost_model, options):
        return described(placement)
    with contextlib.suppress(PlacementError):
        if (best := placed(plans.BALANCES[options.device_map])).plan.fits:
            return best
    return placed(_core.Balance.OVERFLOW)


def _showing_offloaded(
    proposal: Proposal, place: str, sizes: Mapping[Unit, int], capacity: int
) -> Proposal:
    """Shows the offloaded units, and their bytes, under "cpu" or "disk"."""
    plan, cost_model = proposal.plan, proposal.cost_model
    names = [unit.name for unit in cost_model.all if unit in sizes]
    others = [name for name, units in cost_model.module_units.items() if units[0] in names]
    memory = dict.fromkeys(next(iter(plan.memory.values())), 0) | {"weights": sum(sizes.values())}
    modules = {at: [name for name in own if name not in names] for at, own in plan.modules.items()}
    plan = dataclasses.replace(
        plan,
        device_map=plan.device_map | dict.fromkeys([*names, *others], place),
        modules=modules | {place: names},
        time_share=plan.time_share | {place: 0.0},
        memory=plan.memory | {place: memory},
        capacity=plan.capacity | {place: capacity},
        host_bytes=plan.host_bytes + memory["weights"] * (place == "cpu"),
    )
    return dataclasses.replace(proposal, plan=plan)


def _own_bytes(layer: nn.Module) -> int:
    return sum(map(_quantized.stored_bytes, tensors_of(layer, recurse=False)))


def _growth(layer: nn.Module, dtype: torch.dtype) -> int:
    """The bytes that offload adds to a layer, since transformers then leaves it unquantized."""
    if not isinstance(layer, _meta.QuantizedLinear):
        return 0
    return layer.in_features * layer.out_features * dtype.itemsize - _own_bytes(layer)


def _offload_order(cost_model: CostModel) -> Iterator[list[Unit]]:
    """The blocks in order, and then the other units with matrices. Tied units go together."""
    units = [unit for unit in cost_model.all if unit.partner is None]
    for unit in sorted(units, key=lambda unit: unit.kind != "block"):
        group = [unit, *(other for other in cost_model.all if other.partner is unit)]
        weights = (p for m in cost_model.modules_of(unit) for p in m.parameters())
        if unit.kind == "block" or any(weight.ndim > 1 for weight in weights):
            yield group


def with_offload(
    cost_model: CostModel,
    options: PlacementOptions,
    capacities: Capacities,
    demands: Sequence[Demand],
    place: str,
    place_capacity: int,
) -> Proposal:
    """Offloads as few units as it can. They run on the first device, and calls are not split."""
    dtype, left, sizes = _meta.dtype_of(cost_model.root), list(demands), dict[Unit, int]()

    def placed() -> Proposal:
        return for_demands(cost_model, options, capacities, left, WHOLE_STEP, sizes)

    for group in _offload_order(cost_model):
        for unit in group:
            layers = [layer for m in cost_model.modules_of(unit) for layer in m.modules()]
            own = left[index := cost_model.all.index(unit)]
            # accelerate brings in one layer at a time.
            largest = max(_own_bytes(layer) + _growth(layer, dtype) for layer in layers)
            left[index] = own._replace(weights=0, working=own.working + largest)
            sizes[unit] = own.weights + sum(_growth(layer, dtype) for layer in layers)
        if sum(demand.weights for demand in left) <= sum(capacities.limits) and placed().plan.fits:
            break
    return _showing_offloaded(placed(), place, sizes, place_capacity)
