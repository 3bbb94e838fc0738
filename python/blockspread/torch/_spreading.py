"""Places a PyTorch module on its devices, and gathers it back to one device."""

import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from .._devices import naming
from .._devices.naming import DeviceName
from .._placement import plans
from .._placement.capacities import Capacities
from .._placement.options import PlacementOptions, find_output
from .._util.signals import uninterrupted
from . import _blocks, _hooks, _offloading, _transfer
from ._hooks import LAYOUT, Layout, Place
from ._pipeline import _pipelining
from ._placement import _adopting, _moving, _options, _proposals, _sampling
from ._placement._cost_model import CostModel
from ._placement._planner import Planner
from ._placement._proposals import Proposal

# The attributes that keep transformers' Trainer from moving the model or using DataParallel.
_MARKS = ("hf_device_map", "is_parallelizable", "model_parallel")


def _find(module: nn.Module) -> tuple[nn.Module, Layout] | None:
    """Finds the placed module and its layout, even inside a PEFT or torch.compile wrapper."""
    return next(((m, vars(m)[LAYOUT]) for m in module.modules() if LAYOUT in vars(m)), None)


def ensure_spread(module: nn.Module) -> Layout:
    found = _find(module) or _find(spread(module, None))
    assert found is not None
    _hooks.install(*found)
    return found[1]


def get_plan(module: nn.Module) -> plans.Plan:
    """Returns the placement of a module that has been spread. It prints as a table.

    >>> print(blockspread.torch.get_plan(bs.spread_on_devices(module)))
    """
    if (found := _find(module)) is None:
        raise ValueError("the module has not been spread; call bs.spread_on_devices(module) first")
    return found[1].plan


def block_list(module: nn.Module, blocks: Any) -> list[Any]:
    found = _find(module) if blocks is None else None
    root, names = (found[0], found[1].blocks) if found else (module, _blocks.find(module, blocks))
    members = ([root.get_submodule(name) for name in block] for block in names)
    return [each[0] if len(each) == 1 else tuple(each) for each in members]


def base_of(module: nn.Module) -> nn.Module:
    """The base model inside PEFT's wrapper, whose names a device map uses."""
    return module.get_base_model() if hasattr(type(module), "get_base_model") else module


def layout_of(
    proposal: Proposal,
    options: PlacementOptions,
    capacities: Capacities,
    pipelining: _pipelining.Pipelining | None,
) -> Layout:
    cost_model, placement = proposal.cost_model, proposal.placement
    output = None
    if not options.leaves_results:
        output = find_output(options.output_device, options.names, placement)[1]
        _options.check_available([output])
    chain, stages = cost_model.stages(placement)
    seconds = [0.0] * len(chain)
    places: dict[str, Place] = {}
    for unit, device, stage in zip(cost_model.all, placement, stages, strict=True):
        seconds[stage] += unit.flops / capacities.specs[device].flops
        places |= dict.fromkeys(unit.names, Place(unit.name, device, stage if unit.works else None))
    return Layout(
        names=tuple(options.names),
        devices=tuple(map(_transfer.torch_device, options.names)),
        output=output and _transfer.torch_device(output),
        transport=options.transport,
        places=places,
        blocks=tuple(unit.names for unit in cost_model.all if unit.kind == "block"),
        stages=tuple((at, time / 3, 2 * time / 3) for at, time in zip(chain, seconds, strict=True)),
        plan=proposal.plan,
        pipelining=pipelining,
    )


def _strip(module: nn.Module) -> None:
    _hooks.remove(module)
    _offloading.remove_hooks(module)
    for each in module.modules():
        was_ours = vars(each).pop(LAYOUT, None) is not None
        for mark in _MARKS if was_ours and not hasattr(type(each), "parallelize") else _MARKS[:1]:
            vars(each).pop(mark, None)


def install(root: nn.Module, layout: Layout) -> None:
    """Gives a module its layout, once its tensors are in their places."""
    device_map = dict(layout.plan.device_map)
    if _offloading.is_offloaded(root):
        # transformers and PEFT read from accelerate's map what is offloaded.
        device_map = _adopting.device_map_of(root) or device_map
        _offloading.guard_training(root)
        if layout.pipelining is not None:
            _offloading.warn_of_whole_calls()
            layout = dataclasses.replace(layout, pipelining=None)
    with uninterrupted():
        _strip(root)
        _hooks.install(root, layout)
        vars(root).update({LAYOUT: layout, "hf_device_map": device_map})
        # In transformers 4, a model with `parallelize` reads these attributes itself.
        if not hasattr(type(root), "parallelize"):
            vars(root).update(is_parallelizable=True, model_parallel=True)


def _move(
    module: nn.Module,
    proposal: Proposal,
    layout: Layout,
    optimizers: Sequence[torch.optim.Optimizer],
) -> None:
    """The tensors of a wrapper around the base model go to the first device."""
    homes = dict.fromkeys(map(id, _blocks.tensors_of(module)), layout.devices[0])
    for unit, device in zip(proposal.cost_model.all, proposal.placement, strict=True):
        homes |= dict.fromkeys(map(id, unit.tensors), layout.devices[device])
    root = proposal.cost_model.root
    _moving.relocate(module, homes, layout.transport, optimizers, lambda: install(root, layout))


def _adopt(
    root: nn.Module,
    blocks: Any,
    output_device: Any,
    transport: str,
    pipelining: _pipelining.Pipelining | None,
) -> Layout:
    """The layout of a module as it lies. No tensor moves, even where a map has cut a block."""
    cost_model = CostModel(root, _blocks.find(root, blocks))
    names, placement, strays = _adopting.locate(cost_model)
    options = _options.read(names, {}, None, output_device, transport, None)
    _options.check_routes(options)
    capacities = _options.measure(root, options)
    proposal = _proposals.as_it_lies(
        cost_model, options, capacities, placement, _adopting.offloaded_units(cost_model)
    )
    layout = layout_of(proposal, options, capacities, pipelining)
    places = {name: Place(name, device, None) for name, device in strays.items()}
    return dataclasses.replace(layout, places={**places, **layout.places})


def spread(
    module: nn.Module,
    devices: Any,
    *,
    device_map: Any = None,
    max_memory: Any = None,
    workload: Any = None,
    output_device: Any = None,
    transport: str = "auto",
    blocks: Any = None,
    sample: Any = None,
    micro_batches: Any = None,
    split: Any = None,
    optimizer: Any = None,
    **others: Any,
) -> nn.Module:
    """`bs.spread_on_devices`, for a module."""
    _options.refuse_unknown("bs.spread_on_devices", others, inspect.signature(spread))
    _options.check_has_weights(module)
    pipelining = _pipelining.from_options(micro_batches, split)
    optimizers = _moving.read_optimizers(module, optimizer)
    root, found = base_of(module), _find(module)

    if all(each is None for each in (devices, device_map, max_memory, workload, sample)):
        stays = pipelining is not None or _offloading.is_offloaded(module)
        if found and stays and blocks is None and output_device is None and transport == "auto":
            install(found[0], dataclasses.replace(found[1], pipelining=pipelining))
            return module
        is_dispatched = len(set((_adopting.device_map_of(root) or {}).values())) > 1
        if (is_dispatched or _offloading.is_offloaded(module)) and (stays or not found):
            install(root, _adopt(root, blocks, output_device, transport, pipelining))
            return module

    _offloading.refuse_to_move(module)
    options = _options.read(devices, device_map, max_memory, output_device, transport, workload)
    capacities = _options.measure(root, options)
    _options.check_routes(options)
    cost_model = CostModel(root, _blocks.find(root, blocks), _proposals.named_in(options))
    if sample is not None:
        proposal = _proposals.for_weights(cost_model, options, capacities)
        layout = layout_of(proposal, options, capacities, None)
        _move(module, proposal, layout, optimizers)
        _sampling.measure(root, layout, cost_model, sample, capacities.specs)
    if workload is None:
        proposal = _proposals.for_weights(cost_model, options, capacities)
    else:
        planner = Planner(cost_model, options, capacities, sample=sample, pipelining=pipelining)
        proposal = planner.fitting(workload).for_original(cost_model)
    plans.warn_of_spare_devices(proposal.plan)
    _move(module, proposal, layout_of(proposal, options, capacities, pipelining), optimizers)
    return module


def gather(module: nn.Module, device: Any, optimizer: Any = None) -> nn.Module:
    name = naming.parse(device)
    _options.check_available([name])
    _options.check_has_weights(module)
    _offloading.refuse_to_move(module)
    optimizers = _moving.read_optimizers(module, optimizer)
    target = _transfer.torch_device(DeviceName(name.kind, name.index or 0))
    homes = dict.fromkeys(map(id, _blocks.tensors_of(module)), target)
    _moving.relocate(module, homes, "auto", optimizers, lambda: _strip(module))
    return module
