"""Groups the rows that must stay together, and puts the groups into each epoch's batches."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .rows import Rows

# Groups are sorted by length among the groups of this many batches, as transformers does it.
_SORTED_BATCHES = 50


def shuffled(count: int, *seeds: int) -> NDArray[Any]:
    # Unlike NumPy's newer generators, this one is promised never to change.
    return np.random.RandomState(seeds).permutation(count)


@dataclass(frozen=True)
class Groups:
    """What a batch size counts: single rows, a preference's two rows, or packs of rows."""

    # Group `n` has the rows members[borders[n] : borders[n + 1]].
    members: range | NDArray[Any]
    borders: range | NDArray[Any]
    tokens: NDArray[np.int32]

    @classmethod
    def of_every(cls, size: int, rows: Rows) -> "Groups":
        tokens = rows.token_counts().reshape(-1, size).sum(1, np.int32)
        return cls(range(len(rows)), range(0, len(rows) + 1, size), tokens)

    @classmethod
    def packed(cls, rows: Rows, capacity: int) -> "Groups":
        lengths = rows.token_counts().astype(np.int32)
        packs = _core.pack_sequences(lengths, capacity)
        borders = np.concatenate([[0], np.bincount(packs).cumsum()])
        tokens = np.bincount(packs, lengths).astype(np.int32)
        return cls(np.argsort(packs, kind="stable"), borders, tokens)

    def __len__(self) -> int:
        return len(self.tokens)

    def rows_of(self, group: int) -> list[int]:
        return [*map(int, self.members[self.borders[group] : self.borders[group + 1]])]


class Epoch:
    """An epoch's batches of `size` groups, which depend on nothing but the arguments."""

    def __init__(
        self, groups: Groups, size: int, seed: int | None, epoch: int, *, by_length: bool
    ) -> None:
        """Without a `seed`, the groups keep their order."""
        count, self._size = len(groups), size
        self._order = np.arange(count) if seed is None else shuffled(count, seed, epoch)
        self._starts = np.arange(0, count, size)
        if seed is None or not by_length:
            return
        # At least four stretches, or a small set would make the same batches in every epoch.
        stretch = size * max(1, min(_SORTED_BATCHES, count // (4 * size)))
        for start in range(0, count, stretch):
            part = self._order[start : start + stretch]
            part[:] = part[np.argsort(-groups.tokens[part], kind="stable")]
        tokens = np.add.reduceat(groups.tokens[self._order], self._starts, dtype=np.int64)
        order = shuffled(len(tokens), seed, epoch, 1)
        # The largest goes first, so that memory runs out at once if it ever will.
        largest = int(np.argmax(tokens[order]))
        order[[0, largest]] = order[[largest, 0]]
        self._starts = self._starts[order]

    def batch(self, index: int) -> list[int]:
        start = self._starts[index]
        return list(self._order[start : start + self._size].tolist())
