"""The arguments that say where a model is to go."""

from collections.abc import Mapping, Sequence
from typing import Any

from . import _budgets, _device_maps, _devices, _exchange, _plan
from ._arguments import choice, is_integer
from ._devices import DeviceName
from ._workload import Workload


class Request:
    """The arguments of `spread_on_devices`, checked."""

    def __init__(
        self,
        devices: Any,
        device_map: Any,
        max_memory: Any,
        output_device: Any,
        transport: str,
        workload: Workload | None = None,
    ) -> None:
        self.transport = _exchange.resolve_transport(transport)
        _plan.check_device_map(device_map)
        if workload is not None and not isinstance(workload, Workload):
            raise TypeError(f"workload must be a bs.Workload, not {type(workload).__name__}")
        if devices is None and isinstance(device_map, Mapping):
            self.names, device_map = _device_maps.own_devices(device_map)
        else:
            self.names = _devices.name_all(devices)
        self.limits = _budgets.memory_limits(max_memory, self.names, listed=devices is not None)
        self.device_map, self.output_device, self.workload = device_map, output_device, workload


def read_offload(offload: Any) -> frozenset[str]:
    kinds = (
        () if offload is None else offload if isinstance(offload, list | tuple | set) else [offload]
    )
    return frozenset(choice("offload", kind, ("optimizer", "weights")) for kind in kinds)


def find_output(
    device: Any, names: Sequence[DeviceName], placement: Sequence[int]
) -> tuple[int, DeviceName]:
    """The model's device that the core leaves results on, and the one that they are wanted on."""
    only_cpus = all(name.card is None for name in names)
    if device is None or (is_integer(device) and only_cpus):  # else an integer is a GPU's number
        index = _device_maps.find_devices(device or 0, names, "output_device")[0]
    elif isinstance(device, str) and device == "last":
        index = placement[-1]
    else:
        name = _devices.parse(device)
        found = [index for index, candidate in enumerate(names) if name.covers(candidate)]
        if not found:
            return placement[-1], DeviceName(name.kind, name.index or 0)
        index = found[0]
    return index, names[index]
