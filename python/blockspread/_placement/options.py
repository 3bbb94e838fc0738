"""Checks the arguments that say where a model is placed."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from .._core import MAX_DEVICES
from .._devices import exchange, naming, opening
from .._devices.naming import DeviceName
from .._distributed.mesh import Mesh, group_of
from .._util.arguments import choice, flag, integer, is_integer
from .._util.limits import REPLICAS
from . import capacities, device_maps, groups, plans, rank_devices
from .workload import Workload


class PlacementOptions:
    """The arguments of `spread_on_devices`, checked. In a mesh, all ranks construct it together."""

    def __init__(
        self,
        devices: Any,
        device_map: Any,
        max_memory: Any,
        output_device: Any,
        transport: str,
        workload: Workload | None = None,
        mesh: Mesh | None = None,
        expected: Workload | None = None,
        tensor_parallel: Any = 1,
        bfloat16_matmuls: Any = None,
    ) -> None:
        self.mesh, self.group = mesh, group_of(mesh)
        self.transport = exchange.resolve_transport(transport)
        self.tensor_parallel = integer("tensor_parallel", tensor_parallel, 1, MAX_DEVICES)
        self.bfloat16_matmuls = (
            None if bfloat16_matmuls is None else flag("bfloat16_matmuls", bfloat16_matmuls)
        )
        plans.check_device_map(device_map)
        if workload is not None and not isinstance(workload, Workload):
            raise TypeError(f"workload must be a bs.Workload, not {type(workload).__name__}")
        listed = devices is not None
        if self.tensor_parallel > 1:
            devices = self._devices_for_groups(devices, device_map)
        if not listed and isinstance(device_map, Mapping) and self.group.size == 1:
            devices, device_map = device_maps.own_devices(device_map)
            self.assignment = rank_devices.DeviceAssignment(devices, slice(0, len(devices)), [])
        else:
            self.assignment = rank_devices.assign(self.group, devices)
        # The pipeline's devices, and this rank's among them. `limits` and `output_device` refer to
        # this rank's devices.
        self.names = self.assignment.names
        self.own = self.names[self.assignment.own]
        self.limits = capacities.memory_limits(max_memory, self.own, listed=listed)
        self.output_device = output_device
        self.device_map, self.workload = device_map, workload
        # A bound on the steps to come. They may all be smaller, so it need not fit as a `workload`
        # must.
        self.expected = expected
        if self.is_measured and (self.tensor_parallel > 1 or (workload and not workload.optimizer)):
            other = "tensor_parallel" if self.tensor_parallel > 1 else "an inference workload"
            raise ValueError(
                f'device_map="measured" times training steps, so it is not for {other}; use "auto"'
            )
        if self.transport == "nccl" and any(name.gpu is None for name in self.names):
            raise ValueError('transport="nccl" joins GPUs, but a CPU is among the devices')
        if problem := groups.problem_with(self.names, self.tensor_parallel):
            raise ValueError(f"tensor_parallel={self.tensor_parallel} {problem}")

    def _devices_for_groups(self, devices: Any, device_map: Any) -> Any:
        """If the default devices are CPUs and make no whole groups, one group shares the cores."""
        size = self.tensor_parallel
        if self.uses_communicator:
            other = "a mesh" if self.group.size > 1 else 'transport="nccl"'
            raise ValueError(
                f"tensor_parallel={size} sums within one process and without NCCL, so it cannot "
                f"be combined with {other}"
            )
        if devices is not None:
            return devices
        if isinstance(device_map, Mapping):
            raise ValueError(
                f"with tensor_parallel={size}, a device_map names only each group's first "
                "device, so list all the devices as well"
            )
        defaults = opening.name_all(None)
        return ["cpu"] * size if defaults[0].gpu is None and len(defaults) % size else None

    @property
    def is_measured(self) -> bool:
        return isinstance(self.device_map, str) and self.device_map == "measured"

    @property
    def balances_time(self) -> bool:
        return self.is_measured or (isinstance(self.device_map, str) and self.device_map == "auto")

    @property
    def uses_communicator(self) -> bool:
        """Whether any of the model's data goes through MPI or NCCL."""
        return self.group.size > 1 or self.transport == "nccl"

    @property
    def leaves_results(self) -> bool:
        return isinstance(self.output_device, str) and self.output_device == "last"

    def find_output(self, placement: Sequence[int]) -> tuple[int, DeviceName]:
        """Finds the output device among this rank's devices. The index is into the pipeline's."""
        first = self.assignment.own.start
        last = placement[-1] - first if self.names[placement[-1]] in self.own else 0
        index, name = find_output(self.output_device, self.own, [last])
        return first + index, dataclasses.replace(name, process=None)

    def planned_output(self, placement: Sequence[int]) -> int:
        """The output device to plan for, which is the same on all the ranks of a pipeline."""
        if self.group.pipeline == 1:
            return find_output(self.output_device, self.names, placement)[0]
        return placement[-1] if self.leaves_results else 0


def read_sharding(data_parallel: Any, zero: Any) -> dict[str, int]:
    """Checks the arguments, and returns `BuildOptions` fields. A single replica shards nothing."""
    count, stage = integer("data_parallel", data_parallel, 1, REPLICAS), integer("zero", zero, 0, 3)
    return {"data_parallel": count, "zero": stage if count > 1 else 0}


def read_offload(offload: Any) -> frozenset[str]:
    kinds = (
        () if offload is None else offload if isinstance(offload, list | tuple | set) else [offload]
    )
    return frozenset(choice("offload", kind, ("optimizer", "weights")) for kind in kinds)


def find_output(
    device: Any, names: Sequence[DeviceName], placement: Sequence[int]
) -> tuple[int, DeviceName]:
    """The index of the device where the core leaves results, and the device the user wants."""
    only_cpus = all(name.gpu is None for name in names)
    if device is None or (is_integer(device) and only_cpus):  # else an integer is a GPU's number
        index = device_maps.find_devices(device or 0, names, "output_device")[0]
    elif isinstance(device, str) and device == "last":
        index = placement[-1]
    else:
        name = naming.parse(device)
        found = [index for index, candidate in enumerate(names) if name.covers(candidate)]
        if not found:
            return placement[-1], DeviceName(name.kind, name.index or 0)
        index = found[0]
    return index, names[index]
