"""Splits a batch into micro-batches."""

import itertools
from typing import Any

import torch
from torch import nn

from ._batches import Batch
from ._nested import replaced, tensors_in

# The only transformers input whose first axis is not the batch.
_NOT_BY_ROW = "cache_position"


class Rows:
    """A batch as a sequence of rows, which micro-batches take in order."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        inputs = (batch.args, {key: v for key, v in batch.kwargs.items() if key != _NOT_BY_ROW})
        main = [batch.kwargs.get(key) for key in ("input_ids", "inputs_embeds", "labels")]
        first = next((t for t in tensors_in((batch.args, main, inputs)) if t.ndim), None)
        self._count = 0 if first is None else len(first)

    def __len__(self) -> int:
        return self._count

    def cuts(self, count: int) -> list[slice]:
        """The rows of each of `count` micro-batches, where 1 <= count <= len(self)."""
        ends = [-(-len(self) * index // count) for index in range(count + 1)]
        return list(itertools.starmap(slice, itertools.pairwise(ends)))

    def take(self, cut: slice) -> Batch:
        """Cuts every value that has one entry for each row. Other values are kept whole."""
        args, kwargs = self._batch.args, self._batch.kwargs
        return Batch(
            tuple(self._part(value, cut) for value in args),
            {k: v if k == _NOT_BY_ROW else self._part(v, cut) for k, v in kwargs.items()},
        )

    def _part(self, value: Any, cut: slice) -> Any:
        rows = len(self)
        if isinstance(value, torch.Tensor):
            return value[cut] if value.ndim and len(value) == rows else value
        # A list of per-row tensors, such as one for each layer, is split tensor by tensor.
        by_row = (
            [t.ndim > 1 and len(t) == rows for t in value if isinstance(t, torch.Tensor)]
            if isinstance(value, list)
            else []
        )
        if isinstance(value, list) and len(value) == rows and not (by_row and all(by_row)):
            return value[cut]
        return replaced(
            value, lambda leaf: self._part(leaf, cut) if isinstance(leaf, torch.Tensor) else leaf
        )


def rows_of(module: nn.Module, batch: Batch, axes: Any = None) -> Rows:
    """Finds the rows of a batch that is given to `module`."""
    return Rows(batch)
