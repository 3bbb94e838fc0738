"""`Tensor`, the type of every result, and `transfer`."""

from collections.abc import Iterator
from numbers import Number
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .. import _core
from .._util.arguments import is_integer
from . import comparison, exchange
from .naming import DeviceName, parse


class Tensor:
    """A result on some device. It stays valid and unchanged, even after its model is closed.

    NumPy and PyTorch take it without a copy. Indexing it, or iterating over it, gives NumPy arrays.

    >>> logits = torch.from_dlpack(out.logits)
    >>> next_token = out.logits[0, -1].argmax()
    """

    __slots__ = ("_device", "_raw")

    def __new__(cls, raw: _core.Tensor, device: str) -> "Tensor":
        return object.__new__(_WithAxes if raw.shape else cls)

    def __init__(self, raw: _core.Tensor, device: str) -> None:
        self._raw = raw
        self._device = device

    @property
    def shape(self) -> tuple[int, ...]:
        return self._raw.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> str:
        """The element type's name, such as "float32"."""
        return self._raw.dtype

    @property
    def device(self) -> str:
        return self._device

    def to(self, device: Any) -> "Tensor":
        """Returns a copy on another device."""
        return transfer(self, device)

    def numpy(self) -> NDArray[Any]:
        """Returns a view of a CPU tensor, or a copy of a GPU tensor. bfloat16 becomes float32."""
        raw = self._raw if self._raw.gpu is None else exchange.copy_to(self._raw, None)
        return exchange.to_numpy(raw)

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def item(self) -> Any:
        if any(size != 1 for size in self.shape):
            raise ValueError(f"only a tensor of one element is a number; its shape is {self.shape}")
        return self.numpy().item()

    def __eq__(self, other: Any) -> Any:
        """Compares by element, as NumPy does. Python would call equal values unequal."""
        return comparison.equal(self.numpy(), other) if _comparable(self, other) else NotImplemented

    def __ne__(self, other: Any) -> Any:
        return (
            comparison.unequal(self.numpy(), other) if _comparable(self, other) else NotImplemented
        )

    __hash__ = object.__hash__

    if TYPE_CHECKING:

        def __len__(self) -> int: ...
        def __iter__(self) -> Iterator[Any]: ...
        def __getitem__(self, index: Any) -> Any: ...

    else:  # a type checker would accept every name

        def __getattr__(self, name: str) -> Any:
            advice = "convert it with .numpy() or torch.from_dlpack"
            if name == "backward":
                advice = "call model.forward_backward, which computes the loss and its gradients"
            raise AttributeError(f"a blockspread.Tensor has no {name!r}; {advice}")

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __bool__(self) -> bool:
        return bool(self.item())

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else str(self)

    def __repr__(self) -> str:
        contents = f"shape={self.shape}" if self.shape else f"{self.item():.6g}"
        return f"Tensor({contents}, dtype={self.dtype}, device={self.device!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        raw = exchange.on_host(self._raw)
        return rebuild, (np.array(raw.array()), self.dtype, self.device)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        array = self.numpy()
        converted = dtype is not None and np.dtype(dtype) != self.dtype
        is_view = self._raw.gpu is None and self.dtype not in exchange.RAW_TYPES
        if copy is False and (converted or not is_view):
            raise ValueError(f"{self!r} cannot become that NumPy array without a copy")
        return array.astype(dtype or array.dtype, copy=bool(copy) and is_view)

    def __dlpack_device__(self) -> tuple[int, int]:
        gpu = self._raw.gpu
        return (exchange.DLPACK_CPU, 0) if gpu is None else (exchange.DLPACK_CUDA, gpu)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        # `stream` needs no waiting: a result is complete before it is returned.
        kind, gpu = dl_device or self.__dlpack_device__()
        if kind not in (exchange.DLPACK_CPU, exchange.DLPACK_CUDA):
            raise BufferError(f"a tensor cannot be exported to DLPack device type {kind}")
        target = gpu if kind == exchange.DLPACK_CUDA else None
        moved = target != self._raw.gpu
        if moved and copy is False:
            raise BufferError(f"the tensor is on {self.device}, and copy=False forbids moving it")
        raw = exchange.copy_to(self._raw, target) if copy or moved else self._raw
        return raw.to_capsule(max_version is not None and max_version[0] >= 1, raw is not self._raw)


class _WithAxes(Tensor):
    """A scalar must lack these methods, or `torch.tensor([loss])` would take it for a sequence."""

    __slots__ = ()

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        """The same as ``numpy()[index]``. A leading integer spares the other rows a copy."""
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        if not (is_integer(first) and -len(self) <= first < len(self)):
            return self.numpy()[index]
        strides = self._raw.strides
        row = self._raw.view(int(first) % len(self) * strides[0], (1, *self.shape[1:]), strides)
        return exchange.to_numpy(row)[(0, *rest)]


_WithAxes.__name__ = _WithAxes.__qualname__ = "Tensor"  # the name in Python's own error messages


def _comparable(tensor: Tensor, other: object) -> bool:
    if not isinstance(other, Tensor):
        return isinstance(other, Number | list | tuple)
    try:
        np.broadcast_shapes(tensor.shape, other.shape)
    except ValueError:  # `in` must get past a list's results of other shapes
        return False
    return True


def rebuild(bits: NDArray[Any], dtype: str, device: str) -> Tensor:
    return transfer(_core.wrap(bits, dtype), device)


def borrow(value: Any, name: str) -> _core.Tensor:
    """Wraps any input on its own device. `name` is the argument's name, for errors."""
    if isinstance(value, Tensor):
        return value._raw  # noqa: SLF001
    return exchange.borrow(value, name)


def device_of(value: Any, raw: _core.Tensor) -> str:
    """The name of the device that an input is on."""
    if isinstance(value, Tensor):
        return value.device
    return "cpu:0" if raw.gpu is None else f"cuda:{raw.gpu}"


def transfer(tensor: Any, device: Any) -> Tensor:
    """Copies a NumPy array, a DLPack tensor or a nested list to a device.

    The first copy between two GPUs tests their link with real data. If the data arrives wrong, a
    warning is issued, and later copies go through the host.

    >>> bs.transfer(np.ones(3, np.float32), "cuda:1").device
    'cuda:1'
    """
    name = parse(device)
    full_name = DeviceName(name.kind, name.index or 0, name.copy)
    return Tensor(exchange.copy_to(borrow(tensor, "tensor"), name.gpu), str(full_name))
