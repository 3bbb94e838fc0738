"""Measures or assumes each device's speed and memory capacity."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .. import _core
from .._core import DeviceKind
from .._devices import opening, topology
from .._devices.naming import DeviceName
from .._util.sizes import UNLIMITED, parse_size
from . import device_maps

# GPU memory that our allocator does not count: the CUDA context, kernels and cuBLAS. On a small GPU
# the reserve is an eighth of the memory instead.
_GPU_RESERVE = 512 * 2**20
# Assumed float32 FLOP/s and bytes/s of a GPU and of a CPU core, for devices that are not opened.
_TYPICAL_GPU, _TYPICAL_CORE = (30e12, 1.5e12), (60e9, 10e9)
# Each pipeline rank's device ordinals are offset by this much from the previous rank's.
ORDINAL_STRIDE = 1 << 20


class DeviceSpec(NamedTuple):
    """The fields of bs_device_spec."""

    flops: float
    bytes_per_second: float
    capacity: int
    kind: DeviceKind
    ordinal: int
    cores: int
    size: int
    # For each class of op, its measured time over its estimated time. It is empty until measured.
    slowdowns: tuple[float, ...] = ()


class Capacities(NamedTuple):
    specs: tuple[DeviceSpec, ...]
    # Memory outside each capacity: for CUDA and cuBLAS, and for NCCL's connections.
    reserves: tuple[int, ...]
    nccl: tuple[int, ...]

    def with_limits(self, capacities: Iterable[int]) -> "Capacities":
        pairs = zip(self.specs, capacities, strict=True)
        return self._replace(specs=tuple(b._replace(capacity=max(0, c)) for b, c in pairs))

    def with_slowdowns(self, slowdowns: Iterable[Iterable[float]]) -> "Capacities":
        pairs = zip(self.specs, slowdowns, strict=True)
        return self._replace(specs=tuple(b._replace(slowdowns=tuple(s)) for b, s in pairs))

    @property
    def limits(self) -> list[int]:
        return [spec.capacity for spec in self.specs]


def memory_limits(max_memory: Any, names: Sequence[DeviceName], *, listed: bool) -> list[int]:
    """The cap of each device. If a key such as "cpu" covers several devices, they share its size.

    Integer keys index the user's device list if there is one (`listed`), and otherwise the default
    devices. A cap for the host or for a default device is allowed even if the model does not use
    that device.
    """
    if max_memory is None:
        return [UNLIMITED] * len(names)
    if not isinstance(max_memory, Mapping):
        return [parse_size("max_memory", max_memory)] * len(names)
    limits = [UNLIMITED] * len(names)
    for device, size in max_memory.items():
        cap = parse_size(f"max_memory[{device!r}]", size)
        if listed and device != "cpu":
            covered = device_maps.find_devices(device, names, "max_memory")
        else:
            meant = device_maps.unlisted_device(device, "max_memory")
            covered = [index for index, name in enumerate(names) if meant.covers(name)]
        for index in covered:
            limits[index] = min(limits[index], cap // len(covered))
    return limits


def _device_spec(
    name: DeviceName, names: Sequence[DeviceName], rates: Sequence[float], capacity: int, size: int
) -> DeviceSpec:
    if name.gpu is None:
        group = opening.core_groups(names)[name]
        return DeviceSpec(
            rates[0], rates[1], capacity, DeviceKind.CPU, group.node, len(group.cores), size
        )
    sharers = sum(other.gpu == name.gpu for other in names)
    return DeviceSpec(
        rates[0] / sharers, rates[1] / sharers, capacity, DeviceKind.CUDA, name.gpu, 0, size
    )


def measured(
    names: Sequence[DeviceName],
    devices: Sequence[_core.Device],
    limits: Sequence[int],
    held: Mapping[int | None, int],
    colocated_devices: Sequence[int] = (),
    nccl: Sequence[int] = (),
) -> Capacities:
    """Measures the capacities of open devices.

    `held` is the memory that the model already holds on each GPU. For each device,
    `colocated_devices` is how many devices of other ranks share its memory, and `nccl` is how much
    of that memory NCCL has taken.
    """
    gpus = [name.gpu for name in names]
    specs, reserves, buffers = [], [], []
    colocated_devices, nccl = colocated_devices or [0] * len(names), nccl or [0] * len(names)
    for name, device, limit, others, taken in zip(
        names, devices, limits, colocated_devices, nccl, strict=True
    ):
        _, total, free, *rates = device.describe()
        sharers = gpus.count(name.gpu) + others
        reserve = 0 if name.gpu is None else min(sharers * _GPU_RESERVE, free // 8)
        if name.gpu is None and (available := topology.available_memory()) is not None:
            free = available
        capacity = (free - reserve) // sharers + held.get(name.gpu, 0) // (sharers - others)
        capacity = min(limit, capacity)
        specs.append(_device_spec(name, names, rates, capacity, min(limit, total // sharers)))
        reserves.append(reserve // sharers)
        buffers.append(taken // sharers)
    return Capacities(tuple(specs), tuple(reserves), tuple(buffers))


def assumed(names: Sequence[DeviceName], sizes: Sequence[int]) -> Capacities:
    """The capacities of devices that need not exist. A GPU's size has to cover its reserve too."""
    groups, specs, reserves = opening.core_groups(names), [], []
    for name, size in zip(names, sizes, strict=True):
        on_gpu = name.gpu is not None
        rates = (
            _TYPICAL_GPU if on_gpu else [rate * len(groups[name].cores) for rate in _TYPICAL_CORE]
        )
        reserves.append(min(_GPU_RESERVE, size // 8) if on_gpu else 0)
        specs.append(_device_spec(name, names, rates, size - reserves[-1], size))
    return Capacities(tuple(specs), tuple(reserves), (0,) * len(names))
