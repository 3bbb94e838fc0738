"""Imports other libraries' tensors, and moves raw tensors between the host and the GPUs."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._util.arguments import choice
from ..errors import warn
from .naming import lacked_kind
from .opening import shared_device

# The types that NumPy lacks, and the unsigned integers that carry their bits.
RAW_TYPES = {"bfloat16": np.uint16, "float8_e4m3fn": np.uint8, "float8_e5m2": np.uint8}
DLPACK_CPU, DLPACK_CUDA, _DLPACK_CUDA_MANAGED = 1, 2, 13
_DLPACK_LACKED = {7: "vulkan", 8: "mps", 10: "rocm", 14: "xpu"}


def is_float(tensor: _core.Tensor) -> bool:
    return "float" in tensor.dtype


def _from_numpy(array: NDArray[Any], dtype: str) -> _core.Tensor:
    if dtype in RAW_TYPES:
        array = array.view(RAW_TYPES[dtype])
    plain = np.require(array, array.dtype.newbyteorder("="), ["C", "A", "E"])
    return _core.wrap(plain, dtype)


def _capsule(producer: Any, **options: Any) -> object:
    try:
        return producer.__dlpack__(max_version=(1, 0), **options)
    except TypeError:
        return producer.__dlpack__(**options)


def _with_its_gpu_current(producer: Any, gpu: int) -> Any:
    """PyTorch and CuPy order an export after the current GPU's stream, wherever the data is."""
    if (torch := sys.modules.get("torch")) and isinstance(producer, torch.Tensor):
        return torch.cuda.device(gpu)
    if (cupy := sys.modules.get("cupy")) and isinstance(producer, cupy.ndarray):
        return cupy.cuda.Device(gpu)
    return contextlib.nullcontext()


def _from_dlpack(producer: Any) -> _core.Tensor:
    if (torch := sys.modules.get("torch")) and isinstance(producer, torch.Tensor):
        # DLPack refuses a tensor that needs a gradient, and loses a pending negation.
        producer = producer.detach().resolve_neg()
    try:
        kind, gpu = producer.__dlpack_device__()
    except BufferError:
        if not hasattr(producer, "__array__"):
            raise
        array = np.asarray(producer)  # which gathers an array that JAX has on several devices
        return _from_numpy(array, array.dtype.name)
    if kind in _DLPACK_LACKED:
        raise lacked_kind(_DLPACK_LACKED[kind], f"a tensor of DLPack device type {int(kind)}")
    if kind not in (DLPACK_CUDA, _DLPACK_CUDA_MANAGED):
        return _core.from_capsule(_capsule(producer))

    # The producer makes our stream wait for the data; we then wait for the stream.
    device = shared_device(gpu)
    with _with_its_gpu_current(producer, gpu):
        tensor = _core.from_capsule(_capsule(producer, stream=device.stream))
    device.synchronize()
    return tensor


def _hint(value: Any) -> str:
    if isinstance(value, Mapping):
        return ". Unpack a tokenizer's batch, as in model(**batch)"
    first = value[0] if isinstance(value, list) and value else value
    return ". Tokenize text first, with bs.load_tokenizer" * isinstance(first, str)


def borrow(value: Any, name: str) -> _core.Tensor:
    """Wraps a NumPy array, DLPack tensor or nested list on its own device.

    It is never written to.
    """
    if isinstance(value, _core.Tensor):
        return value
    if isinstance(value, np.ndarray | np.generic) or not hasattr(value, "__dlpack__"):
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise ValueError(f"{name} has rows of different lengths; pad them") from error
        if array.dtype.kind not in "biuf" and array.dtype.name not in RAW_TYPES:
            found = array.dtype if isinstance(value, np.ndarray) else type(value).__name__
            raise TypeError(
                f"{name} must be a NumPy array, a DLPack tensor or a nested list, of real numbers; "
                f"found {found}{_hint(value)}"
            )
        return _from_numpy(array, array.dtype.name)
    return _from_dlpack(value)


def _download(tensor: _core.Tensor) -> _core.Tensor:
    """Copies a GPU's tensor to the host: all the memory that its strides span, in one piece."""
    reaches = [(size - 1) * step for size, step in zip(tensor.shape, tensor.strides, strict=True)]
    lowest = sum(min(0, reach) for reach in reaches) if all(tensor.shape) else 0
    count = sum(map(abs, reaches)) + 1 if all(tensor.shape) else 0
    host = _from_numpy(np.empty(count, RAW_TYPES.get(tensor.dtype, tensor.dtype)), tensor.dtype)
    _core.copy(host, None, tensor.view(lowest, [count], [1]), shared_device(tensor.gpu), False)
    return host.view(-lowest, tensor.shape, tensor.strides)


def on_host(tensor: _core.Tensor) -> _core.Tensor:
    """The tensor, compact and on the host. It is copied only if need be."""
    if tensor.gpu is not None:
        tensor = _download(tensor)
    return tensor if tensor.compact else _from_numpy(tensor.array(), tensor.dtype)


def to_float32(tensor: _core.Tensor) -> NDArray[np.float32]:
    """A float tensor on the host, in float32. It is copied only if need be."""
    tensor = on_host(tensor)
    return (
        tensor.array()
        if tensor.dtype == "float32"
        else _core.to_float32(tensor).reshape(tensor.shape)
    )


def to_numpy(tensor: _core.Tensor) -> NDArray[Any]:
    """The tensor on the host. Dtypes that NumPy lacks are converted to float32."""
    return to_float32(tensor) if tensor.dtype in RAW_TYPES else on_host(tensor).array()


def resolve_transport(transport: str = "auto") -> str:
    """With BLOCKSPREAD_TRANSPORT=host, "auto" never tries a direct copy, which can hang."""
    if choice("transport", transport, ("auto", "peer", "host", "nccl")) != "auto":
        return transport
    default = os.environ.get("BLOCKSPREAD_TRANSPORT") or "auto"
    return choice("BLOCKSPREAD_TRANSPORT", default, ("auto", "host"))


def warn_of_broken_copies(source: str, target: str) -> None:
    warn(
        f"direct copies from {source} to {target} delivered wrong data, so transfers go through "
        "host memory, which is correct but slower. An IOMMU or PCIe ACS is the usual cause"
    )


def warn_of_staged_sums(groups: Iterable[Iterable[object]], broken: bool) -> None:
    """`groups` holds the names of each tensor-parallel group that lacks a direct route."""
    listed = " and of ".join(", ".join(map(str, group)) for group in groups)
    cause = (
        "direct copies delivered wrong data. An IOMMU or PCIe ACS is the usual cause"
        if broken
        else "the GPUs have no peer access"
    )
    warn(
        f"the tensor-parallel sums of {listed} go through host memory, which is correct but "
        f'slower, because {cause}. transport="host" takes that route without this warning'
    )


@functools.cache
def is_direct(source: _core.Device, target: _core.Device, names: tuple[str, str]) -> bool:
    direct, broken = source.route(target)
    if broken:
        warn_of_broken_copies(*names)
    return direct


def copy_to(tensor: _core.Tensor, gpu: int | None) -> _core.Tensor:
    """A new compact copy, on a GPU or (None) on the host."""
    target = shared_device(gpu)
    if not tensor.compact:
        tensor = on_host(tensor)
    result = target.empty(tensor.shape, tensor.dtype)
    copy_into(result, tensor)
    return result


def is_route_direct(source: int, target: int, transport: str = "auto") -> bool:
    """Whether copies between two GPUs bypass the host."""
    names = (f"cuda:{source}", f"cuda:{target}")
    return resolve_transport(transport) != "host" and is_direct(
        shared_device(source), shared_device(target), names
    )


def copy_into(target: _core.Tensor, source: _core.Tensor, transport: str = "auto") -> None:
    """Copies between compact tensors that no queued work is using, and waits for the copy."""
    to, origin = target.gpu, source.gpu
    direct = (
        to is not None and origin not in (None, to) and is_route_direct(origin or 0, to, transport)
    )
    devices = [None if gpu is None else shared_device(gpu) for gpu in (to, origin)]
    _core.copy(target, devices[0], source, devices[1], direct)
