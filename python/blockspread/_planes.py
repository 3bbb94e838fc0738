"""A model's numbers on its devices, by transformers' names and in transformers' layouts."""

import contextlib
from collections.abc import Callable, Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from . import _core
from ._checkpoints.blueprint import Blueprint
from ._checkpoints.stored import Stored
from .errors import CheckpointError

# The core's numbers for its planes. Those of an optimizer's state follow.
WEIGHTS, GRADIENTS = 0, 1

_Send = Callable[[int, int, int, NDArray[np.float32]], None]


class Planes:
    def __init__(self, core: _core.Spread, blueprint: Blueprint) -> None:
        self._core, self._blueprint = core, blueprint
        self.has_masters = False

    def take_over(self, old: "Planes") -> None:
        """Takes all but the weights that have sources of their own."""
        new, numbers = self._blueprint, old._blueprint.numbers
        origins = [-1 if name in new.sources else numbers[name] for name in new.shapes]
        self._core.take_over(old._core, np.array(origins, np.intc))
        self.has_masters = old.has_masters

    def _is_transposed(self, name: str, shape: tuple[int, ...]) -> bool:
        return len(shape) == 2 and self._blueprint.family.is_transposed(name)

    def read(
        self, name: str, plane: int = WEIGHTS, shape: tuple[int, ...] | None = None
    ) -> NDArray[np.float32]:
        """`shape` is for a plane that does not have the weight's own."""
        shape = shape or self._blueprint.shapes[name]
        transposed = self._is_transposed(name, shape)
        array = np.empty(shape[::-1] if transposed else shape, np.float32)
        self._core.read(plane, self._blueprint.numbers[name], 0, array)
        return array.T.copy() if transposed else array

    def _send(self, send: _Send, plane: int, name: str, source: Stored) -> None:
        pieces: Iterable[NDArray[np.float32]] = source.pieces()
        if self._is_transposed(name, source.shape):  # only a block's own matrices ever are
            pieces = [np.ascontiguousarray(source.array().T)]
        first = 0
        for piece in pieces:
            send(plane, self._blueprint.numbers[name], first, piece)
            first += piece.size

    def write(self, sources: Mapping[str, Stored], plane: int = WEIGHTS) -> None:
        for name, source in sources.items():
            self._send(self._core.write, plane, name, source)
            if plane == WEIGHTS:
                self._blueprint.unrounded.pop(name, None)

    def add_masters(self) -> None:
        """Gives each trained weight of 16 bits a float32 master, with its source's own digits.

        Masters that started from the rounded weights would all lie half a step from the next
        number, so the first small updates would change nothing that is computed.
        """
        self._core.add_masters()
        self.has_masters = True
        unrounded = self._blueprint.unrounded
        for name in self._blueprint.trained if unrounded else ():
            if name in unrounded:
                with contextlib.suppress(CheckpointError):  # the file has been cut short since
                    self._send(self._core.refine, WEIGHTS, name, unrounded[name])
                del unrounded[name]

    def read_updates(self, plane: int) -> dict[str, int]:
        counts = np.zeros(len(self._blueprint.shapes), np.int64)
        self._core.updates(plane, counts, False)
        return {
            name: int(counts[self._blueprint.numbers[name]]) for name in self._blueprint.trained
        }

    def write_updates(self, plane: int, updates: Mapping[str, int]) -> None:
        counts = np.array([updates.get(name, 0) for name in self._blueprint.shapes], np.int64)
        self._core.updates(plane, counts, True)
