"""Lists the machine's devices, and opens them."""

import functools
import itertools
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from .. import _core
from .._util.sizes import UNLIMITED
from ..errors import DeviceError
from . import cpu, cuda, topology
from .naming import DeviceName, parse

_setting_up = threading.RLock()


@functools.cache
def _driver() -> tuple[int, int, str]:
    """The number of GPUs, the driver's CUDA version, and why there are no GPUs if so."""
    try:
        count, version = _core.load_cuda_driver(os.fsencode(cuda.driver_path()))
    except DeviceError as error:
        return 0, 0, str(error)
    return count, version, "" if count else "the CUDA driver reports no GPU"


@functools.cache
def _load_cuda_libraries() -> None:
    paths = (*cuda.library_paths(_driver()[1]), cuda.cache_folder() or "")
    _core.load_cuda_libraries(*map(os.fsencode, paths))


def why_no_cuda() -> str | None:
    """Why no model can run on a GPU here, or None if CUDA is available."""
    with _setting_up:
        try:
            if _driver()[0]:
                _load_cuda_libraries()
        except DeviceError as error:
            return str(error)
        return _driver()[2] or None


def devices() -> list[str]:
    """The default devices: every visible GPU, else one CPU device for each NUMA node.

    >>> bs.devices()
    ['cuda:0', 'cuda:1']
    """
    with _setting_up:
        count = _driver()[0]
    if count:
        return [f"cuda:{ordinal}" for ordinal in range(count)]
    return cpu_devices()


def cpu_devices() -> list[str]:
    return [f"cpu:{index}" for index in range(len(topology.nodes()))]


def name_all(listed: Any) -> list[DeviceName]:
    """Gives each entry of a device list a full name that no other entry has."""
    if listed is None:
        listed = devices()
    if isinstance(listed, str):
        listed = [
            int(entry.strip()) if entry.strip().isdecimal() else entry
            for entry in listed.split(",")
        ]
    if not isinstance(listed, Iterable):
        listed = [listed]
    names = [parse(device) for device in itertools.islice(listed, _core.MAX_DEVICES + 1)]
    if not 1 <= len(names) <= _core.MAX_DEVICES:
        raise ValueError(f"devices must list from 1 to {_core.MAX_DEVICES} devices")
    if any(name.process is not None for name in names):
        raise ValueError('devices are this process\'s own, so their names have no "@"')

    asked_for = {name.index for name in names if name.gpu is None}
    free_numbers = (number for number in itertools.count() if number not in asked_for)
    gpus = [name.gpu for name in names]
    full: list[DeviceName] = []
    for position, name in enumerate(names):
        if name.gpu is not None:
            copy = gpus[:position].count(name.gpu) if gpus.count(name.gpu) > 1 else None
            full.append(DeviceName("cuda", name.gpu, copy))
        elif name.index is None or name in full:
            full.append(DeviceName("cpu", next(free_numbers)))
        else:
            full.append(name)
    return full


def check_early(listed: Any) -> None:
    """Checks a device list before a download starts.

    An iterator is skipped, so as not to use it up.
    """
    if listed is not None and not isinstance(listed, Iterator):
        name_all(listed)


def _open_gpu(name: DeviceName, gpu: int, limit: int) -> _core.Device:
    count, _, reason = _driver()
    if count == 0:
        raise DeviceError(f"{name} is not available: {reason}")
    if not 0 <= gpu < count:
        raise DeviceError(f"there is no {name}: the visible GPUs are {', '.join(devices())}")
    return _core.Device(str(name), _core.DeviceKind.CUDA, gpu, (), limit)


def _load_libraries(gpu: int | None) -> None:
    if gpu is None:
        cpu.load_blas()
    else:
        _load_cuda_libraries()


def core_groups(names: Sequence[DeviceName]) -> dict[DeviceName, topology.CoreGroup]:
    """Divides the cores among the CPU devices."""
    cpus = [name for name in names if name.gpu is None]
    first = min((name.index or 0 for name in cpus), default=0)
    return dict(zip(cpus, topology.core_groups(len(cpus), first_node=first), strict=True))


def open_all(
    names: Sequence[DeviceName],
    limits: Sequence[int] = (),
    *,
    with_blas: bool = True,
    bfloat16_matmuls: bool | None = None,
    dtype: str = "float32",
) -> tuple[_core.Device, ...]:
    """Opens a model's own devices. A CPU device needs the BLAS only to multiply matrices."""
    groups, opened = core_groups(names), []
    try:
        with _setting_up:
            for name, limit in zip(names, limits or [UNLIMITED] * len(names), strict=True):
                if name.gpu is None:
                    cpu.choose_instruction_set(cpu.rounds_to_bfloat16(bfloat16_matmuls, dtype))
                    if with_blas:
                        cpu.load_blas()  # first, since a device prepares its threads for the BLAS
                    group = groups[name]
                    opened.append(
                        _core.Device(
                            str(name), _core.DeviceKind.CPU, group.node, group.cores, limit
                        )
                    )
                else:
                    opened.append(_open_gpu(name, name.gpu, limit))
                    _load_cuda_libraries()
        return tuple(opened)
    finally:
        opened.clear()  # otherwise a traceback would keep the devices open


def open_host() -> _core.Device:
    """A CPU device for results and offloaded optimizer state, which need no BLAS."""
    return open_all([DeviceName("cpu", 0)], with_blas=False)[0]


@functools.cache
def _shared(gpu: int | None) -> _core.Device:
    if gpu is None:
        return open_host()
    return _open_gpu(DeviceName("cuda", gpu), gpu, UNLIMITED)


def shared_device(gpu: int | None, *, for_ops: bool = False) -> _core.Device:
    """The device for work that belongs to no model, on a GPU or (None) on the host."""
    with _setting_up:
        device = _shared(gpu)
        if for_ops:
            _load_libraries(gpu)
        return device


def _forget_parent() -> None:
    """A forked child has none of its parent's threads, and so needs devices of its own."""
    global _setting_up
    _setting_up = threading.RLock()
    _shared.cache_clear()


os.register_at_fork(after_in_child=_forget_parent)
