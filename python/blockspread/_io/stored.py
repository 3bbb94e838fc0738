"""A weight that has not been read yet: in a file, in the caller's memory, or still to be drawn."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._devices import exchange
from .._devices.tensor import borrow

# Small enough to stay in cache between being read and being copied to its device.
_PIECE_ELEMENTS = 1 << 19
_QUANTIZED_PIECE_ELEMENTS = 1 << 22


def _piece_rows(shape: tuple[int, ...]) -> int:
    return max(1, _PIECE_ELEMENTS // max(1, math.prod(shape[1:])))


def block_ranges(shape: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    """Cuts a matrix's rows into ranges that start a quantized block, and are worth many threads."""
    step = _core.BLOCK_WEIGHTS * max(
        1, _QUANTIZED_PIECE_ELEMENTS // _core.BLOCK_WEIGHTS // shape[1]
    )
    return ((first, min(first + step, shape[0])) for first in range(0, shape[0], step))


@dataclass(frozen=True)
class Packed:
    """A quantized weight as the core holds it: a row for each output."""

    dtype: str
    # Yields all the rows in order, as arrays of [rows, bytes in a row].
    pieces: Callable[[], Iterator[NDArray[np.uint8]]]


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    dtype: str
    # Reads rows [first, end) along the first axis. Callers ask for the rows in order.
    read_rows: Callable[[int, int], _core.Tensor]
    # Whether this object can be kept for later without keeping the weight's data in memory.
    lasts: bool = True
    # If the weight is stored quantized. `read_rows` then decodes it.
    packed: Packed | None = None

    def pieces(self, first: int = 0, end: int | None = None) -> Iterator[NDArray[np.float32]]:
        """Yields rows [first, end) in float32 pieces. Weights of one shape are cut alike."""
        rows, end = _piece_rows(self.shape), self.shape[0] if end is None else end
        for start in range(first - first % rows, end, rows):
            yield exchange.to_float32(self.read_rows(max(start, first), min(start + rows, end)))

    def array(self) -> NDArray[np.float32]:
        return np.concatenate([piece.ravel() for piece in self.pieces()]).reshape(self.shape)

    def transposed(self) -> "Stored":
        """The transpose of a matrix. Each read of it reads the whole."""

        def read_rows(first: int, end: int) -> _core.Tensor:
            return _core.wrap(self.array().T[first:end].copy(), "float32")

        return Stored(self.shape[::-1], self.dtype, read_rows, self.lasts, self.packed)

    def equals(self, other: "Stored") -> bool:
        pairs = zip(self.pieces(), other.pieces(), strict=True)
        return self.shape == other.shape and all(
            np.array_equal(ours.view(np.uint32), theirs.view(np.uint32)) for ours, theirs in pairs
        )


def in_memory(value: Any, name: str) -> Stored:
    """A NumPy array or a DLPack tensor, on any device and with any strides."""
    if isinstance(value, np.ndarray):
        return Stored(
            value.shape,
            value.dtype.name,
            lambda first, end: borrow(np.atleast_1d(value)[first:end], name),
            lasts=False,
        )
    tensor = borrow(value, name)
    shape, strides = tensor.shape, tensor.strides or (1,)
    return Stored(
        shape,
        tensor.dtype,
        lambda first, end: tensor.view(first * strides[0], (end - first, *shape[1:]), strides),
        lasts=False,
    )


def deferred(shape: tuple[int, ...], compute: Callable[[], NDArray[np.float32]]) -> Stored:
    """An array that is computed when it is first read, so that a plan never pays for it."""
    whole = functools.cache(compute)
    return Stored(shape, "float32", lambda first, end: borrow(whole()[first:end], ""), lasts=False)


def normal(shape: tuple[int, ...], mean: float, deviation: float, seed: tuple[int, ...]) -> Stored:
    """Normal random numbers that depend only on the seed and each element's position."""

    def draw(first: int, end: int) -> _core.Tensor:
        start = first - first % _piece_rows(shape)
        generator = np.random.default_rng([*seed, start])
        values = generator.standard_normal((end - start, *shape[1:]), dtype=np.float32)
        values = values[first - start :]
        values *= deviation
        values += mean
        return _core.wrap(values, "float32")

    return Stored(shape, "float32", draw)


def zeros(shape: tuple[int, ...]) -> Stored:
    return normal(shape, 0.0, 0.0, seed=(0,))


def uniform(shape: tuple[int, ...], bound: float, seed: tuple[int, ...]) -> Stored:
    """Uniform random numbers within ±`bound`, from one stream that any piece can skip into."""

    def draw(first: int, end: int) -> _core.Tensor:
        stream = np.random.PCG64(seed).advance(first * math.prod(shape[1:]))
        values = np.random.Generator(stream).uniform(-bound, bound, (end - first, *shape[1:]))
        return _core.wrap(values.astype(np.float32), "float32")

    return Stored(shape, "float32", draw)
