"""`PlacedModel`: a model's open devices, and the core's object that runs on them."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Mapping
from typing import Any

from .. import _core
from .._devices import exchange, opening
from .._devices.tensor import Tensor, transfer
from .._loading.definition import ModelDefinition
from .._placement import capacities, plans
from .._placement.capacities import Capacities
from .._placement.options import PlacementOptions
from .._placement.planner import Planner
from .._placement.rank_devices import CALL, uses_nccl
from .._placement.timings import Timings
from .._util import garbage
from ..errors import DeviceError, OutOfMemoryError
from . import mesh_setup
from .buffers import GRADIENTS, MASTERS, WEIGHTS, ParamBuffers

_numbers = itertools.count(1)


class PlacedModel:
    """A model definition placed on devices.

    The weights come from the definition's sources, and otherwise from `old`, the placed model that
    is being replaced. If placing fails, `old` has lost only its communicators. Given `old`'s own
    placement options, blocks stay where they are, or go where they are `wanted`, as long as they
    fit. In a mesh, all ranks construct it together.
    """

    placement: list[int]

    def __init__(
        self,
        definition: ModelDefinition,
        options: PlacementOptions,
        old: "PlacedModel | None",
        wanted: list[int] | None = None,
    ) -> None:
        self.placement_options: PlacementOptions = options
        # This process's devices.
        self.names, group = options.own, options.group
        same: dict[str, Any] = {"transport": options.transport, "workload": options.workload}
        same['output_device="last"'] = options.leaves_results
        same['device_map="measured"'] = options.is_measured
        same["bfloat16_matmuls"] = options.bfloat16_matmuls
        # The record of training steps, while the model is being measured.
        self.timings = Timings() if options.is_measured and len(options.names) > 1 else None
        # What has been measured of the same devices.
        self._slowdowns: list[tuple[float, ...]] = (
            [spec.slowdowns for spec in old.capacities.specs]
            if old and old.placement_options is options
            else [()] * len(options.names)
        )
        local_buffers = old.param_buffers if old and old.placement_options.group.size == 1 else None
        mesh_setup.check_alike(group, definition, same, local_buffers)
        self.devices = opening.open_all(
            self.names,
            options.limits,
            bfloat16_matmuls=options.bfloat16_matmuls,
            dtype=definition.build_options.dtype,
        )
        try:
            self._place(definition, old, wanted)
        except BaseException:
            self.close()  # now, rather than when the traceback releases this object
            raise

    def _place(
        self, definition: ModelDefinition, old: "PlacedModel | None", wanted: list[int] | None
    ) -> None:
        options, group = self.placement_options, self.placement_options.group
        before = old.placement if old and old.placement_options is options else None
        # Ranks compare this number in each call, to catch a rank that calls another, similar model.
        number = group.broadcast(CALL, next(_numbers))
        self.identity: dict[str, int] = {"the model's serial number": number}
        if old:
            old.core.vacate()
        self._open_core(definition, old.held_bytes() if old else {}, wanted or before)
        if self.placement != before:
            plans.warn_of_spare_devices(self.plan)
        self.output_index, self.output_name = options.find_output(self.placement)
        if all(name.gpu != self.output_name.gpu for name in self.names):
            opening.shared_device(self.output_name.gpu)  # fails now if there is no such device

        self.param_buffers: ParamBuffers = ParamBuffers(self.core, definition, group, self.identity)
        if before is None:
            self._check_routes(options.transport)
        if old:
            self._take_over(old)
        self.core.allocate(WEIGHTS)
        self.param_buffers.write(definition.sources)

    @functools.cached_property
    def peaks(self) -> dict[str, tuple[float, float]]:
        """The best FLOP/s and bytes a second of each of this process's devices."""
        return dict(zip(map(str, self.names), self.core.measure_peaks(), strict=True))

    def _take_over(self, old: "PlacedModel") -> None:
        try:
            self.param_buffers.take_over(old.param_buffers)
        except OutOfMemoryError as error:
            buffers = old.param_buffers
            has_state = bool(buffers.labels.keys() - {WEIGHTS, GRADIENTS, MASTERS})
            if self.placement_options.tensor_parallel > 1 and (
                has_state or buffers.has_masters or old.core.has_gradients()
            ):
                error.args = (
                    f"{error}. With tensor_parallel, a group's first device holds all that is "
                    "left from training. Call zero_grad() and delete the optimizer, or save the "
                    "model and load it again",
                )
            raise

    def _open_core(
        self, definition: ModelDefinition, held: Mapping[int | None, int], before: list[int] | None
    ) -> None:
        """Chooses the placement, and connects its devices.

        NCCL's memory depends on the placement and on the machine, so it is measured. If the
        placement no longer fits beside it, a new placement is chosen and connected.
        """
        self._nccl: tuple[int, ...] = ()
        self.capacities = self._measure(held)
        placement, self.plan = Planner(
            definition, self.placement_options, self.capacities
        ).for_spreading(before)
        while True:
            self.placement, self.core = placement, self._new_core(definition, placement)
            self.connect()
            if self.uses_nccl:
                measured = self._measure(held)
                # Capacities never rise, so this loop ends.
                self.capacities = measured.with_limits(
                    map(min, measured.limits, self.capacities.limits)
                )
                planner = Planner(definition, self.placement_options, self.capacities)
                placement, self.plan = planner.for_spreading(placement)
            if placement == self.placement:
                break
            self.core.close()
        self.core.set_capacities(self.capacities.specs)

    def _measure(self, held: Mapping[int | None, int]) -> Capacities:
        options = self.placement_options
        measured = capacities.measured(
            self.names,
            self.devices,
            options.limits,
            held,
            options.assignment.colocated_devices,
            self._nccl,
        )
        agreed = mesh_setup.agree_on_capacity(options.group, measured)
        return agreed.with_slowdowns(self._slowdowns)

    def settle(self, measured: Capacities) -> None:
        """Ends the measuring. Later steps are scheduled by the measured slowdowns."""
        self.core.set_capacities(measured.specs)
        self.capacities, self.timings = measured, None

    def _new_core(self, definition: ModelDefinition, placement: list[int]) -> _core.PlacedModel:
        options = self.placement_options
        offloads = "optimizer" in definition.build_options.offload
        options.group.barrier(CALL, {"the device of each part, by device_map,": placement})
        return _core.PlacedModel(
            definition.graph,
            self.devices,
            placement,
            through_host=options.transport == "host",
            host=opening.open_host() if offloads else None,
            always_communicates=options.transport == "nccl",
            mesh=mesh_setup.for_core(options.group, options.assignment, self.capacities),
        )

    def connect(self) -> None:
        """Opens the communicators, or reopens them after a failure or a move has closed them."""
        options = self.placement_options
        if options.uses_communicator and self.core.is_disconnected():
            self._nccl = mesh_setup.connect(
                options.group, self.core, options.names, len(self.names), options.transport
            )

    @property
    def uses_nccl(self) -> bool:
        options = self.placement_options
        return options.uses_communicator and uses_nccl(options.names, options.transport)

    def running(self) -> contextlib.AbstractContextManager[None]:
        """Pauses garbage collection, since freeing GPU memory while NCCL runs can deadlock."""
        return garbage.uncollected() if self.uses_nccl else contextlib.nullcontext()

    def _check_routes(self, transport: str) -> None:
        names, ranks = self.placement_options.names, self.placement_options.tensor_parallel
        staged_groups: dict[int, bool] = {}  # whether a copy within the group was wrong
        for source, target, broken in self.core.indirect_routes():
            ends = names[source], names[target]
            if transport == "peer" and all(end.gpu is not None for end in ends):
                problem = "delivered wrong data" if broken else "are not possible"
                raise DeviceError(
                    f'transport="peer" needs direct copies, but those from {ends[0]} to {ends[1]} '
                    f'{problem}; transport="auto" goes through the host instead'
                )
            if (group := source // ranks) == target // ranks:
                staged_groups[group] = staged_groups.get(group, False) or broken
            elif broken and source % ranks == target % ranks:
                exchange.warn_of_broken_copies(*map(str, ends))
        if staged_groups and transport != "host":
            members = (names[group * ranks : (group + 1) * ranks] for group in staged_groups)
            exchange.warn_of_staged_sums(members, any(staged_groups.values()))

    def held_bytes(self) -> dict[int | None, int]:
        """The bytes that the model holds on each GPU, and on the host (None)."""
        held: collections.Counter[int | None] = collections.Counter()
        # A closed model has no devices.
        for name, device in zip(self.names, self.devices, strict=False):
            held[name.gpu] += device.held_bytes
        return held

    def reclaimable_bytes(self) -> dict[int | None, int]:
        """The bytes that closing the model would free: `held_bytes` and NCCL's memory."""
        held = self.held_bytes()
        for name, nccl in zip(
            self.names, self.capacities.nccl[self.placement_options.assignment.own], strict=True
        ):
            held[name.gpu] += nccl
        return held

    def deliver(self, raw: _core.Tensor) -> Tensor:
        """Returns one of the core's results as a `Tensor` on the output device."""
        if raw.gpu == self.output_name.gpu:
            return Tensor(raw, str(self.output_name))
        return transfer(raw, self.output_name)

    def deliver_from_host(self, array: Any) -> Tensor:
        """Copies a small array to the output device, through one of the model's own devices."""
        # The device is not kept in a variable, through which a traceback would keep it open.
        index = self.output_index - self.placement_options.assignment.own.start
        raw = self.devices[index].empty(array.shape, array.dtype.name)
        _core.copy(raw, self.devices[index], _core.wrap(array, array.dtype.name), None, False)
        return self.deliver(raw)

    def close(self) -> None:
        if hasattr(self, "core"):
            self.core.close()
        self.devices = ()
