"""Places a PyTorch module on its devices, and gathers it back to one device."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from .._devices import exchange, naming, opening
from .._devices.naming import DeviceName
from .._placement import plans
from .._placement.capacities import Capacities, DeviceSpec, measured
from .._placement.device_maps import find_devices
from .._placement.options import PlacementOptions, find_output
from .._util.arguments import listing
from ..errors import DeviceError, PlacementError
from . import _blocks, _hooks, _pipelining, _sampling, _transfer
from ._cost_model import CostModel
from ._hooks import Layout, Place

_LAYOUT = "_blockspread_layout"
# The attributes that keep transformers' Trainer from moving the model or using DataParallel.
_MARKS = ("hf_device_map", "is_parallelizable", "model_parallel")


def _find(module: nn.Module) -> tuple[nn.Module, Layout] | None:
    """Finds the placed module and its layout, even inside a PEFT or torch.compile wrapper."""
    return next(((m, vars(m)[_LAYOUT]) for m in module.modules() if _LAYOUT in vars(m)), None)


def ensure_spread(module: nn.Module) -> Layout:
    root, layout = _find(module) or (module, vars(spread(module, None))[_LAYOUT])
    _hooks.install(root, layout)
    return layout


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


def _check_can_run(module: nn.Module, names: Iterable[DeviceName]) -> None:
    for name in names:
        if name.gpu is not None and name.gpu >= torch.cuda.device_count():
            raise DeviceError(
                f"{name} is not available to PyTorch {torch.__version__}, which sees "
                f"{torch.cuda.device_count()} GPUs"
            )
    if empty := [
        name for name, p in (*module.named_parameters(), *module.named_buffers()) if p.is_meta
    ]:
        raise PlacementError(
            f"{listing(empty, 3)} are on the meta device, and hold no weights. Load the model "
            "without a device_map that offloads"
        )


def _check_routes(options: PlacementOptions) -> None:
    gpus = sorted({name.gpu for name in options.names if name.gpu is not None})
    for source, target in ((a, b) for a in gpus for b in gpus if a != b):
        if (
            not exchange.is_route_direct(source, target, options.transport)
            and options.transport == "peer"
        ):
            raise DeviceError(
                f'transport="peer" needs direct copies, but those from cuda:{source} to '
                f'cuda:{target} do not work; transport="auto" goes through the host instead'
            )


def _capacities(module: nn.Module, options: PlacementOptions) -> Capacities:
    """Measures the devices. The module's own tensors and PyTorch's cached memory count as free."""
    held: collections.Counter[int | None] = collections.Counter()
    for tensor in _blocks.tensors_of(module):
        held[tensor.get_device() if tensor.is_cuda else None] += (
            tensor.numel() * tensor.element_size()
        )
    for gpu in {name.gpu for name in options.names} - {None}:
        held[gpu] += torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
    opened = opening.open_all(options.names, with_blas=False)
    return measured(options.names, opened, options.limits, held)


def _relocate(homes: Iterable[tuple[torch.Tensor, torch.device]], transport: str) -> None:
    """Moves tensors in place, so that ties and optimizers stay valid. A failure moves all back."""

    def put(tensor: torch.Tensor, device: torch.device) -> None:
        gradient = tensor.grad if tensor.is_leaf else None
        moved = [
            t if t is None else _transfer.copy(t, device, transport, False)
            for t in (tensor, gradient)
        ]
        tensor.data = moved[0]
        if gradient is not None:
            gradient.data = moved[1]

    done: list[tuple[torch.Tensor, torch.device]] = []
    try:
        for tensor, device in homes:
            if (before := tensor.device) != device:
                put(tensor, device)
                done.append((tensor, before))
    except BaseException:
        for tensor, before in reversed(done):
            put(tensor, before)
        raise


def _stages(
    cost_model: CostModel, placement: Sequence[int], specs: Sequence[DeviceSpec]
) -> tuple[dict[str, Place], tuple[tuple[int, float, float], ...]]:
    """A stage is a run of blocks and heads on one device."""
    chain = [placement[0]]
    seconds = [0.0]
    places: dict[str, Place] = {}
    for unit, device in zip(cost_model.all, placement, strict=True):
        if unit.works and device != chain[-1]:
            chain.append(device)
            seconds.append(0.0)
        seconds[-1] += unit.flops / specs[device].flops
        place = Place(unit.name, device, len(chain) - 1 if unit.works else None)
        places |= dict.fromkeys(unit.names, place)
    return places, tuple(
        (at, time / 3, 2 * time / 3) for at, time in zip(chain, seconds, strict=True)
    )


def _place_tied_and_loose(
    cost_model: CostModel, placement: list[int], options: PlacementOptions
) -> None:
    """Keeps tied units together, and loose tensors with their units, unless the map differs."""
    named = _named(options)
    prefixes = tuple(f"{key}." if key else "" for key in named)
    index = {unit: position for position, unit in enumerate(cost_model.all)}
    for unit in cost_model.all:
        if unit.partner and not f"{unit.name}.weight.".startswith(prefixes):
            placement[index[unit]] = placement[index[unit.partner]]
    for name in cost_model.loose.keys() & named:
        device = find_devices(options.device_map[name], options.names, f"device_map[{name!r}]")[0]
        if device in placement:
            cost_model.loose[name] = cost_model.all[placement.index(device)]
    cost_model.find_homes()


def _named(options: PlacementOptions) -> list[str]:
    keys = options.device_map if isinstance(options.device_map, Mapping) else ()
    return [key for key in keys if isinstance(key, str)]


def _memory(cost_model: CostModel, placement: Sequence[int], count: int) -> list[list[int]]:
    totals = [[0] * len(plans.PARTS) for _ in range(count)]
    for unit, device in zip(cost_model.all, placement, strict=True):
        totals[device] = [sum(pair) for pair in zip(totals[device], unit.memory(), strict=True)]
    return totals


def _strip(module: nn.Module) -> None:
    _hooks.remove(module)
    if any("_hf_hook" in vars(each) for each in module.modules()):  # from device_map="auto"
        from accelerate.hooks import remove_hook_from_submodules

        remove_hook_from_submodules(module)
    for each in module.modules():
        was_ours = vars(each).pop(_LAYOUT, None) is not None
        for mark in _MARKS if was_ours and not hasattr(type(each), "parallelize") else _MARKS[:1]:
            vars(each).pop(mark, None)


def _apply(
    module: nn.Module,
    cost_model: CostModel,
    options: PlacementOptions,
    capacities: Capacities,
    *,
    warns: bool,
    pipelining: _pipelining.Pipelining | None,
) -> Layout:
    names, device_map = options.names, options.device_map
    units = cost_model.units()
    placement = plans.fixed_placement(units, cost_model, device_map, names)
    placement = placement or cost_model.place(capacities.specs, plans.BALANCES[device_map])
    _place_tied_and_loose(cost_model, placement, options)
    plan = plans.make_plan(
        units,
        cost_model,
        device_map,
        placement,
        names,
        capacities,
        seconds=cost_model.seconds(capacities.specs, placement),
        memory=_memory(cost_model, placement, len(names)),
    )
    if warns:
        plans.warn_of_spare_devices(plan)
    stays = isinstance(options.output_device, str) and options.output_device == "last"
    output = None if stays else find_output(options.output_device, names, placement)[1]
    _check_can_run(module, [output] if output else [])
    places, stages = _stages(cost_model, placement, capacities.specs)
    layout = Layout(
        names=tuple(names),
        devices=tuple(map(_transfer.torch_device, names)),
        output=output and _transfer.torch_device(output),
        transport=options.transport,
        places=places,
        blocks=tuple(unit.names for unit in cost_model.all if unit.kind == "block"),
        stages=stages,
        plan=plan,
        pipelining=pipelining,
    )
    homes = zip(cost_model.all, placement, strict=True)
    _relocate(
        ((t, layout.devices[at]) for unit, at in homes for t in unit.tensors), options.transport
    )
    _strip(module)
    _hooks.install(module, layout)
    vars(module).update({_LAYOUT: layout, "hf_device_map": dict(plan.device_map)})
    # In transformers 4, a model with `parallelize` reads these attributes itself.
    if not hasattr(type(module), "parallelize"):
        vars(module).update(is_parallelizable=True, model_parallel=True)
    return layout


def spread(
    module: nn.Module,
    devices: Any,
    *,
    device_map: Any = "auto",
    max_memory: Any = None,
    output_device: Any = None,
    transport: str = "auto",
    blocks: Any = None,
    sample: Any = None,
    micro_batches: Any = None,
    split: Any = None,
    workload: Any = None,
    offload: Any = None,
    mesh: Any = None,
    zero: Any = 0,
) -> nn.Module:
    """`bs.spread_on_devices`, for a module."""
    if workload is not None or offload is not None or mesh is not None or zero:
        raise ValueError(
            "workload, offload, mesh and zero are for native models. A PyTorch module takes "
            "sample=, and bs.load(module) makes a native model of it"
        )
    if devices is None and not isinstance(device_map, Mapping) and not torch.cuda.is_available():
        devices = opening.cpu_devices()
    options = PlacementOptions(devices, device_map, max_memory, output_device, transport)
    if options.transport == "nccl":
        raise ValueError('transport="nccl" is for native models; bs.load(module) makes one')
    _check_can_run(module, options.names)
    _check_routes(options)
    pipelining = _pipelining.from_options(micro_batches, split)
    # Place the base model inside PEFT's wrapper, because a device map uses the base model's names.
    root = module.get_base_model() if hasattr(type(module), "get_base_model") else module
    cost_model = CostModel(root, _blocks.find(root, blocks), _named(options))
    capacities = _capacities(root, options)
    layout = _apply(
        root, cost_model, options, capacities, warns=sample is None, pipelining=pipelining
    )
    if sample is not None:
        _sampling.measure(root, layout, cost_model, sample, capacities.specs)
        layout = _apply(root, cost_model, options, capacities, warns=True, pipelining=pipelining)
    own = set(map(id, _blocks.tensors_of(root)))
    _relocate(
        ((t, layout.devices[0]) for t in _blocks.tensors_of(module) if id(t) not in own), transport
    )
    return module


def gather(module: nn.Module, device: Any) -> nn.Module:
    name = naming.parse(device)
    _check_can_run(module, [name])
    target = _transfer.torch_device(DeviceName(name.kind, name.index or 0))
    _relocate(((tensor, target) for tensor in _blocks.tensors_of(module)), "auto")
    _strip(module)
    return module
