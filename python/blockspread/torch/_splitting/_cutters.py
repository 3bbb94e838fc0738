"""Functions that cut one input of a batch down to a range of the batch's rows."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

# A positional input has its parameter's name, or else its index.
Name = str | int
Inputs = dict[Name, Any]
# Takes a range of rows, and returns their part of an input.
Cutter = Callable[[slice], Any]
Cutters = dict[Name, Cutter]


class InseparableError(Exception):
    """The batch cannot be split. The message is a clause that says why."""


def shared(value: Any) -> Cutter:
    return lambda _: value


def along(value: Any, offsets: Sequence[int], axis: int = 0) -> Cutter:
    """Cuts a tensor or a list in which row i has the entries offsets[i] to offsets[i + 1]."""

    def cut(rows: slice) -> Any:
        start, stop = offsets[rows.start], offsets[rows.stop]
        if isinstance(value, torch.Tensor):
            return value.narrow(axis, start, stop - start)
        return value[start:stop]

    return cut


def is_multimodal_position(name: Name, value: Any, rows: int) -> bool:
    """Whether an input is position ids of the shape (3 or 4, rows, tokens), as for M-RoPE."""
    return (
        name == "position_ids"
        and isinstance(value, torch.Tensor)
        and value.ndim == 3
        and value.shape[0] in (3, 4)
        and value.shape[1] == rows
    )
