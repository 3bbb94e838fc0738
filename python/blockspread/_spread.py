"""A model's open devices, and the core's object that lives on them."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from . import _core, _device_maps, _devices, _exchange, _plan
from ._arguments import is_integer
from ._checkpoints.blueprint import Blueprint
from ._devices import DeviceName
from ._planes import Planes
from ._tensor import Tensor, transfer
from .errors import DeviceError


class Request:
    """The arguments of `spread_on_devices`, checked."""

    def __init__(
        self, devices: Any, device_map: Any, max_memory: Any, output_device: Any, transport: str
    ) -> None:
        self.transport = _exchange.resolve_transport(transport)
        _plan.check_device_map(device_map)
        if devices is None and isinstance(device_map, Mapping):
            self.names, device_map = _device_maps.own_devices(device_map)
        else:
            self.names = _devices.name_all(devices)
        self.limits = _plan.memory_limits(max_memory, self.names, listed=devices is not None)
        self.device_map, self.output_device = device_map, output_device


class Spread:
    """Places a blueprint's weights: from its sources, and otherwise from the spread it replaces.

    If that fails, the old spread is untouched. Given the old spread's own request, blocks stay
    where they are as long as they fit.
    """

    placement: list[int]

    def __init__(self, blueprint: Blueprint, request: Request, old: "Spread | None") -> None:
        self.request: Request = request
        self.names, device_map = request.names, request.device_map
        self.devices = _devices.open_all(self.names, request.limits)
        held = old.held_bytes() if old else {}
        room = _plan.budgets(self.names, self.devices, request.limits, held)
        before = old.placement if old and old.request is request else None
        self.placement = placement = _plan.place(
            blueprint.graph, blueprint.family, device_map, self.names, room, before
        )
        self.output_index, self.output_name = find_output(
            request.output_device, self.names, placement
        )
        self.plan = _plan.make_plan(
            blueprint.graph,
            blueprint.family,
            device_map,
            placement,
            self.names,
            room,
            warns=placement != before,
        )

        through_host = request.transport == "host"
        self.core = _core.Spread(blueprint.graph, self.devices, placement, through_host)
        self.planes: Planes = Planes(self.core, blueprint)
        try:
            if before is None:
                self._check_routes(request.transport)
            if old:
                self.planes.take_over(old.planes)
            self.planes.write(blueprint.sources)
        except BaseException:
            self.close()  # now, and not when the traceback lets go of us
            raise

    def _check_routes(self, transport: str) -> None:
        for source, target, broken in self.core.indirect_routes():
            ends = self.names[source], self.names[target]
            if transport == "peer" and all(end.card is not None for end in ends):
                problem = "delivered wrong data" if broken else "are not possible"
                raise DeviceError(
                    f'transport="peer" needs direct copies, but those from {ends[0]} to {ends[1]} '
                    f'{problem}; transport="auto" goes through the host instead'
                )
            if broken:
                _exchange.warn_of_broken_copies(*map(str, ends))

    def held_bytes(self) -> dict[int | None, int]:
        """For each card, and for the host (None)."""
        held: collections.Counter[int | None] = collections.Counter()
        for name, device in zip(self.names, self.devices, strict=True):
            held[name.card] += device.held_bytes
        return held

    def deliver(self, raw: _core.Tensor) -> Tensor:
        """A result of the core's, on the output device."""
        if raw.card == self.output_name.card:
            return Tensor(raw, str(self.output_name))
        return transfer(raw, self.output_name)

    def deliver_from_host(self, array: Any) -> Tensor:
        """A small array, on the output device. It opens no device that we do not have."""
        device = self.devices[self.output_index]
        raw = device.empty(array.shape, array.dtype.name)
        _core.copy(raw, device, _core.wrap(array, array.dtype.name), None, False)
        return self.deliver(raw)

    def close(self) -> None:
        self.core.close()
        self.devices = ()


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
            _devices.shared_device(name.card)  # fails now if there is no such device
            return placement[-1], DeviceName(name.kind, name.index or 0)
        index = found[0]
    return index, names[index]
