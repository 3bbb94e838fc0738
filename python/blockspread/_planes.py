"""A model's numbers on its devices, by transformers' names and in transformers' layouts."""

import contextlib
import math
from collections.abc import Callable, Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from . import _core
from ._checkpoints.blueprint import Blueprint
from ._checkpoints.stored import Stored
from ._mesh import Mesh
from .errors import CheckpointError

# The core's numbers for its planes. Those of an optimizer's state follow.
WEIGHTS, GRADIENTS, MASTERS = 0, 1, 2

_Send = Callable[[int, int, int, NDArray[np.float32]], None]


class Planes:
    """In a mesh, all processes read together and get whole tensors. Each writes what it holds."""

    def __init__(self, core: _core.Spread, blueprint: Blueprint, mesh: Mesh) -> None:
        self._core, self._blueprint, self._mesh = core, blueprint, mesh
        self.has_masters = False
        self._leads = False

    def take_over(self, old: "Planes") -> None:
        """Takes all but the weights that have sources of their own."""
        new, numbers = self._blueprint, old._blueprint.numbers
        origins = [-1 if name in new.sources else numbers[name] for name in new.shapes]
        missing = self._core.take_over(old._core, np.array(origins, np.intc))
        self.has_masters = old.has_masters
        everyone = old._mesh._meet("moving the model", own=missing)
        for plane, number, count in sorted({each for theirs in everyone for each in theirs}):
            self._core.write(plane, number, 0, old._collect(plane, origins[number], count))

    def is_transposed(self, name: str, shape: tuple[int, ...]) -> bool:
        """Whether the core's rows are the columns of that shape."""
        return len(shape) == 2 and self._blueprint.family.is_transposed(name)

    def answered(self, name: str, plane: int) -> tuple[int, int]:
        """The first element that this process answers for, in the core's order, and how many."""
        return self._core.portions(plane, self._blueprint.numbers[name])[0]

    def read_answered(self, name: str, plane: int) -> NDArray[np.float32]:
        first, count = self.answered(name, plane)
        array = np.empty(count, np.float32)
        self._core.read(plane, self._blueprint.numbers[name], first, array)
        return array

    def _collect(
        self, plane: int, number: int, size: int, *, only_first: bool = False
    ) -> NDArray[np.float32]:
        with self._mesh._together("reading a tensor"):
            array = np.empty(size, np.float32)
            first, count = self._core.portions(plane, number)[0]
            if count:
                self._core.read(plane, number, first, array[first : first + count])
            if world := self._mesh._world:
                same = {"its kind": plane, "its number": number}
                parts = world.meet("reading a tensor", same, (first, count))
                world.join(array, parts, only_first=only_first)
        return array

    def read(
        self, name: str, plane: int = WEIGHTS, shape: tuple[int, ...] | None = None
    ) -> NDArray[np.float32]:
        """`shape` is for a plane that does not have the weight's own. Sum gradients first."""
        shape = shape or self._blueprint.shapes[name]
        wanted = plane, self._blueprint.numbers[name], math.prod(shape)
        if self._leads:
            self._mesh._meet("saving", own=wanted)
        array = self._collect(*wanted, only_first=self._leads)
        if self.is_transposed(name, shape):
            return array.reshape(shape[::-1]).T.copy()
        return array.reshape(shape)

    def serve(self, work: Callable[[], None]) -> None:
        """Only the first process does the work. The others send it what it reads."""
        mesh = self._mesh
        with mesh._together("saving"):
            if mesh.rank == 0:
                self._leads = True
                try:
                    work()
                finally:
                    self._leads = False
            while wanted := mesh._meet("saving")[0]:
                self._collect(*wanted, only_first=True)

    def _send(self, send: _Send, plane: int, name: str, source: Stored) -> None:
        """It reads only the rows that this process holds a part of."""
        number, width = self._blueprint.numbers[name], math.prod(source.shape[1:])
        first, count = self._core.portions(plane, number)[1]
        if not count:
            return
        pieces: Iterable[NDArray[np.float32]]
        if self.is_transposed(name, source.shape):  # only a block's own matrices ever are
            first, pieces = 0, [np.ascontiguousarray(source.array().T)]
        else:
            pieces = source.pieces(first // width, -(-(first + count) // width))
            first -= first % width
        for piece in pieces:
            send(plane, number, first, piece)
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
        self._core.allocate(MASTERS)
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
