"""Reads where a module lies that was loaded with a device map, or that has been spread."""

import collections
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..._devices import naming
from ..._devices.naming import DeviceName
from .. import _offloading
from .._blocks import join
from . import _quantized
from ._cost_model import CostModel, Unit


def device_map_of(module: nn.Module) -> dict[str, Any] | None:
    """The map that accelerate has recorded, even inside a wrapper, under this module's names."""
    for name, each in module.named_modules():
        if isinstance(found := vars(each).get("hf_device_map"), Mapping):
            return {join(name, key) if key else name: at for key, at in found.items()}
    return {} if _offloading.is_offloaded(module) else None


def _mapped(name: str, device_map: Mapping[str, Any]) -> str:
    keys = (key for key in device_map if f"{name}.".startswith(join(key, "")))
    return str(device_map.get(max(keys, key=len, default=""), ""))


def _device_of(
    name: str, tensor: torch.Tensor, layer: nn.Module, device_map: Mapping[str, Any]
) -> DeviceName:
    """Where a tensor is used. Only the map tells CPU devices apart."""
    hook = _offloading.hook_of(layer) if tensor.is_meta else None
    device = naming.parse(hook.execution_device if hook else tensor.device)
    if device.index is None and not hook:
        mapped = _mapped(name, device_map)
        device = naming.parse(mapped) if mapped.startswith("cpu") else device
    return DeviceName(device.kind, device.index or 0)


def locate(cost_model: CostModel) -> tuple[list[DeviceName], list[int], dict[str, int]]:
    """Returns the devices in running order, each unit's device, and the stray layers' devices.

    A unit is on the device that has most of its weights. A stray layer is in a unit, but elsewhere.
    """
    device_map = device_map_of(cost_model.root) or {}
    homes: list[DeviceName | None] = []
    strays: dict[str, DeviceName] = {}
    for unit in cost_model.all:
        held: collections.Counter[DeviceName] = collections.Counter()
        layers = {}
        for prefix, module in zip(unit.names, cost_model.modules_of(unit), strict=True):
            for name, layer in module.named_modules(prefix=prefix):
                for key, tensor in (
                    *layer.named_buffers(name, False),
                    *layer.named_parameters(name, False),
                ):
                    layers[name] = _device_of(key, tensor, layer, device_map)
                    held[layers[name]] += _quantized.stored_bytes(tensor)
        homes.append(max(held, key=held.__getitem__, default=homes[-1] if homes else None))
        strays |= {name: at for name, at in layers.items() if at != homes[-1]}
    names = [name for name in dict.fromkeys([*homes, *strays.values()]) if name is not None]
    names = names or [DeviceName("cpu", 0)]
    placement = [names.index(home or names[0]) for home in homes]
    return names, placement, {name: names.index(at) for name, at in strays.items()}


def offloaded_units(cost_model: CostModel) -> dict[Unit, str]:
    """Whether the weights of each unit that has any offloaded wait on "cpu" or on "disk"."""
    device_map, places = device_map_of(cost_model.root) or {}, {}
    for unit in cost_model.all:
        members = zip(unit.names, cost_model.modules_of(unit), strict=True)
        names = [n for prefix, m in members for n, p in m.named_parameters(prefix) if p.is_meta]
        if names:
            places[unit] = "disk" if _mapped(names[0], device_map) == "disk" else "cpu"
    return places
