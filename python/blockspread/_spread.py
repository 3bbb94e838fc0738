"""A model's open devices, and the core's object that lives on them."""

import collections
from typing import Any

from . import _budgets, _core, _devices, _exchange, _plan
from ._checkpoints.blueprint import Blueprint
from ._devices import DeviceName
from ._planes import Planes
from ._planner import Planner
from ._request import Request, find_output
from ._tensor import Tensor, transfer
from .errors import DeviceError


class Spread:
    """Places a blueprint's weights: from its sources, and otherwise from the spread it replaces.

    If that fails, the old spread is untouched. Given the old spread's own request, blocks stay
    where they are as long as they fit.
    """

    placement: list[int]

    def __init__(self, blueprint: Blueprint, request: Request, old: "Spread | None") -> None:
        self.request: Request = request
        self.names = request.names
        self.devices = _devices.open_all(self.names, request.limits)
        held = old.held_bytes() if old else {}
        self.room = _budgets.measured(self.names, self.devices, request.limits, held)
        before = old.placement if old and old.request is request else None
        self.placement, self.plan = Planner(blueprint, request, self.room).for_spreading(before)
        if self.placement != before:
            _plan.warn_of_spare_devices(self.plan)
        self.output_index, self.output_name = find_output(
            request.output_device, self.names, self.placement
        )
        if self.output_name not in self.names:
            _devices.shared_device(self.output_name.card)  # fails now if there is no such device

        offloads = "optimizer" in blueprint.recipe.offload
        self.core = _core.Spread(
            blueprint.graph,
            self.devices,
            self.placement,
            through_host=request.transport == "host",
            room=[budget.capacity for budget in self.room.budgets],
            host=_devices.open_all([DeviceName("cpu", 0)])[0] if offloads else None,
        )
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
