"""Brings a caller's arrays and token ids to the host, from any device or library."""

import contextlib
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._util.limits import BATCH_POSITIONS, NESTING
from . import exchange
from .tensor import borrow

IGNORED = _core.IGNORED_LABEL


def shape_of(value: Any) -> tuple[int, ...]:
    """An input's shape, found without copying it. A nested list goes by its first rows.

    A broadcast view, or a list that repeats one row, can be far larger than the memory it takes.
    """
    shape: list[int] = []
    while isinstance(value, Sequence) and not isinstance(value, str) and len(shape) < NESTING:
        if isinstance(value, memoryview):
            break
        shape.append(len(value))
        value = value[0] if shape[-1] else None
    # Whatever has no plain shape is left to be refused when it is read.
    with contextlib.suppress(TypeError, RuntimeError):
        shape += list(map(operator.index, getattr(value, "shape", ())))
    return tuple(shape)


def check_positions(name: str, count: int, most: int = BATCH_POSITIONS) -> None:
    if count > most:
        raise ValueError(
            f"{name} has {count:,} positions, but this call takes at most {most:,}; pass fewer "
            "rows at a time"
        )


def check_total_length(name: str, rows: Any) -> None:
    """Checks rows of unequal lengths before any is copied. An iterator's rows cannot be counted."""
    is_ragged = isinstance(rows, Sequence) and not isinstance(rows, str | memoryview)
    each = rows if is_ragged and len(rows) <= BATCH_POSITIONS else [rows]
    check_positions(name, sum(math.prod(shape_of(row)) for row in each))


def read_array(value: Any, name: str) -> NDArray[Any]:
    """Refuses an input that is larger than any batch before it copies it."""
    check_positions(name, math.prod(shape_of(value)))
    tensor = borrow(value, name)
    check_positions(name, math.prod(tensor.shape))  # DLPack needs no `shape` attribute
    return exchange.to_numpy(tensor)


def read_ids(value: Any, name: str) -> NDArray[np.int64]:
    """Always returns a copy, so that the ids cannot change between their check and their use."""
    array = read_array(value, name)
    if array.dtype.kind == "f" and array.size:
        raise TypeError(f"{name} must hold integers, not {array.dtype}")
    if array.dtype == np.uint64 and (array >= 2**63).any():
        raise ValueError(f"{name} holds {array.max()}, which is out of range")
    return array.astype(np.int64, order="C")
