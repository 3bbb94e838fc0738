"""Reads and writes a placed model's parameter buffers, in transformers' names and layouts."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._distributed.group import ProcessGroup
from .._io.stored import Stored
from .._loading import packing
from .._loading.definition import ModelDefinition
from .._util.signals import scope
from ..errors import CheckpointError

WEIGHTS: int = _core.Buffer.WEIGHTS
GRADIENTS: int = _core.Buffer.GRADIENTS
MASTERS: int = _core.Buffer.MASTERS

# The broadcast that tells the other ranks that there are no more tensors to read.
_NO_READ: tuple[int, int, int] | None = None

_Send = Callable[[int, int, int, NDArray[np.float32]], None]


class ParamBuffers:
    """A placed model's weights, gradients, master weights and optimizer state.

    In a mesh, all ranks read together and get full tensors. Each rank writes the shards that it
    holds.
    """

    def __init__(
        self,
        core: _core.PlacedModel,
        definition: ModelDefinition,
        group: ProcessGroup,
        identity: Mapping[str, int],
    ) -> None:
        self.core, self.definition, self.group = core, definition, group
        self.identity = identity
        # Ranks free optimizer state at different times, so buffer ids differ and labels are
        # compared.
        self.labels = {WEIGHTS: "weights", GRADIENTS: "gradients", MASTERS: "masters"}
        self.has_masters = False
        self._is_saving = False

    def take_over(self, old: "ParamBuffers") -> None:
        """Takes over `old`'s buffers, except for the weights that have sources of their own."""
        new, numbers = self.definition, old.definition.numbers
        origins = [-1 if name in new.sources else numbers[name] for name in new.shapes]
        missing = self.core.take_over(old.core, np.array(origins, np.intc))
        self.has_masters, self.labels = old.has_masters, dict(old.labels)
        buffer_ids = {label: buffer_id for buffer_id, label in self.labels.items()}
        # All-zero gradients need not be moved, and some rank may have had no memory for them.
        idle = None if old.core.has_gradients() else GRADIENTS
        own = set(buffer_ids), {(self.labels[at], *rest) for at, *rest in missing if at != idle}
        held, wanted = zip(
            *old.group.all_gather("moving the model", own, old.identity), strict=True
        )
        # An optimizer that was collected on any rank can never take another step.
        usable = set.intersection(*held)
        for label, number, count in sorted(set.union(*wanted)):
            if label in usable:
                whole = old.collect(buffer_ids[label], origins[number], count)
                self.core.write(buffer_ids[label], number, 0, whole)

    def free_number(self) -> int:
        return next(buffer_id for buffer_id in itertools.count() if buffer_id not in self.labels)

    def add_state(self, buffer_id: int, label: str, factored: bool) -> None:
        """Allocates a buffer of optimizer state.

        The optimizer records `buffer_id` before this call, so that Ctrl-C cannot leak the buffer.
        The label is the same on every rank.
        """
        self.labels[buffer_id] = label
        self.core.add_param_buffer(buffer_id, factored)

    def free_state(self, buffer_id: int) -> None:
        self.core.free_param_buffer(buffer_id)
        self.labels.pop(buffer_id, None)

    @scope
    def overwriting(self, call: str, states: Iterable[int] = ()) -> Iterator[None]:
        """Marks the weights and `states` as half written until all ranks finish the block."""
        buffer_ids = [WEIGHTS, *states]
        for buffer_id in buffer_ids:
            self.core.mark_incomplete(buffer_id, f"{call}()")
        yield
        self.group.barrier(call)
        for buffer_id in reversed(buffer_ids):
            self.core.mark_incomplete(buffer_id, "")

    @scope
    def adding_a_batch(self) -> Iterator[None]:
        """Invalidates the gradients if the block fails after adding to them.

        The caller will run the batch again, and it must not count twice.
        """
        additions = self.core.additions()
        try:
            yield
        # Ctrl-C came just as a completed step left the block, perhaps long ago.
        except GeneratorExit:
            raise
        except BaseException:
            if self.core.additions() != additions:
                self.core.mark_incomplete(GRADIENTS, "")
            raise

    def is_transposed(self, name: str, shape: tuple[int, ...]) -> bool:
        """Whether the core stores a tensor of this name and shape transposed."""
        return len(shape) == 2 and self.definition.family.is_transposed(name)

    def owned_range(self, name: str, buffer_id: int) -> tuple[int, int]:
        """The start and length of the shard that this rank owns, in the core's element order."""
        return self.core.shard_ranges(buffer_id, self.definition.numbers[name])[0]

    def read_owned(self, name: str, buffer_id: int) -> NDArray[np.float32]:
        first, count = self.owned_range(name, buffer_id)
        array = np.empty(count, np.float32)
        self.core.read(buffer_id, self.definition.numbers[name], first, array)
        return array

    def collect(
        self, buffer_id: int, number: int, size: int, *, only_first: bool = False
    ) -> NDArray[np.float32]:
        with self.group.propagating_errors("reading a tensor"):
            array = np.empty(size, np.float32)
            first, count = self.core.shard_ranges(buffer_id, number)[0]
            if count:
                self.core.read(buffer_id, number, first, array[first : first + count])
            same = {**self.identity, "its kind": self.labels[buffer_id], "its number": number}
            self.group.gather_shards(array, (first, count), same, to_first_only=only_first)
        return array

    def read(
        self, name: str, buffer_id: int = WEIGHTS, shape: tuple[int, ...] | None = None
    ) -> NDArray[np.float32]:
        """Returns a full tensor on the host.

        Sum the gradients over the replicas before reading them.

        `shape` is for a buffer whose tensors do not have the weight's shape.
        """
        if name in self.definition.build_options.quantized:
            return packing.decode(self.definition, name, self.read_packed(name))
        shape = shape or self.definition.shapes[name]
        array = self._read_elements(buffer_id, name, math.prod(shape))
        if self.is_transposed(name, shape):
            return array.reshape(shape[::-1]).T.copy()
        return array.reshape(shape)

    def read_packed(self, name: str) -> NDArray[np.uint8]:
        """Returns all of a quantized weight's rows. The core hands their bytes over as float32."""
        rows, width = self.definition.matrix_shape(name)
        size = rows * _core.row_bytes(self.definition.dtype_of(name), width) // 4
        return self._read_elements(WEIGHTS, name, size).view(np.uint8).reshape(rows, -1)

    def _read_elements(self, buffer_id: int, name: str, size: int) -> NDArray[np.float32]:
        wanted = buffer_id, self.definition.numbers[name], size
        if self._is_saving:
            self.group.broadcast("saving", wanted)
        return self.collect(*wanted, only_first=self._is_saving)

    def serve(self, work: Callable[[], None]) -> None:
        """Rank 0 runs `work`, while the other ranks send their shards of what it reads."""
        group = self.group
        with group.propagating_errors("saving"):
            if group.rank == 0:
                self._is_saving = True
                try:
                    work()
                finally:
                    self._is_saving = False
            while wanted := group.broadcast("saving", _NO_READ):
                self.collect(*wanted, only_first=True)

    def _send(self, send: _Send, buffer_id: int, name: str, source: Stored) -> None:
        """Sends `source` to the core. Of floats, only this rank's shard is read."""
        number, width = self.definition.numbers[name], math.prod(source.shape[1:])
        first, count = self.core.shard_ranges(buffer_id, number)[1]
        if not count:
            return
        pieces: Iterable[NDArray[np.float32]]
        if name in self.definition.build_options.quantized:
            packed = packing.pieces(self.definition, name, source)
            first, pieces = 0, (rows.view(np.float32) for rows in packed)
        # only a block's own matrices are ever transposed
        elif self.is_transposed(name, source.shape):
            first, pieces = 0, [np.ascontiguousarray(source.array().T)]
        else:
            pieces = source.pieces(first // width, -(-(first + count) // width))
            first -= first % width
        for piece in pieces:
            send(buffer_id, number, first, piece)
            first += piece.size

    def write(self, sources: Mapping[str, Stored], buffer_id: int = WEIGHTS) -> None:
        if buffer_id == WEIGHTS:
            self.definition.unchanged.difference_update(sources)
        for name, source in sources.items():
            self._send(self.core.write, buffer_id, name, source)
            if buffer_id == WEIGHTS:
                self.definition.unrounded.pop(name, None)

    def allocate_masters(self) -> None:
        """Allocates the master weights, which start as copies of the weights."""
        if not self.has_masters:
            try:
                with self.group.propagating_errors("allocating the master weights"):
                    self.core.allocate(MASTERS)
            except BaseException:  # either all ranks have master weights, or none does
                self.core.free_param_buffer(MASTERS)
                raise
            self.has_masters = True

    def add_masters(self) -> None:
        """Gives each trained half-precision weight a float32 master, from its unrounded source.

        A master that started from the rounded weight would lie half a rounding step from the next
        half-precision value, so the first small updates would not change the computed weight.
        """
        self.allocate_masters()
        unrounded = self.definition.unrounded
        for name in self.definition.trained if unrounded else ():
            if name in unrounded:
                with contextlib.suppress(CheckpointError):  # the file was truncated or rewritten
                    self._send(self.core.refine, WEIGHTS, name, unrounded[name])
                del unrounded[name]

    def read_updates(self, buffer_id: int) -> dict[str, int]:
        counts = np.zeros(len(self.definition.shapes), np.int64)
        self.core.updates(buffer_id, counts, False)
        return {
            name: int(counts[self.definition.numbers[name]]) for name in self.definition.trained
        }

    def write_updates(self, buffer_id: int, updates: Mapping[str, int]) -> None:
        counts = np.array([updates.get(name, 0) for name in self.definition.shapes], np.int64)
        self.core.updates(buffer_id, counts, True)
