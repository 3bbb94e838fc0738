"""`ModelState`: everything that a model keeps between calls, and the lock that guards it."""

import contextlib
import copy
import itertools
import os
import secrets
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._distributed.group import SINGLE_PROCESS, ProcessGroup
from .._distributed.mesh import Mesh, group_of
from .._io.repository import Repository
from .._io.stored import Stored, in_memory
from .._loading import lora, packing, quantization
from .._loading.definition import ModelDefinition
from .._placement import advice
from .._placement.options import PlacementOptions, read_offload, read_sharding
from .._placement.planner import Planner
from .._placement.workload import Workload
from .._util.signals import scope, uninterrupted
from .._util.sizes import format_size
from ..errors import CheckpointError, DeviceError, OutOfMemoryError
from .generation_settings import from_model_config
from .loss_scale import LossScale
from .optimizer import OptimizerState
from .placed_model import PlacedModel


@dataclass
class DropoutState:
    """Dropout is counter-based, so these two numbers determine all future masks."""

    seed: int = field(default_factory=lambda: secrets.randbits(64))
    steps: int = 0

    def step_seed(self) -> int:
        seeds = np.random.SeedSequence(self.seed, spawn_key=[self.steps])
        return int(seeds.generate_state(1, np.uint64)[0])


class ModelState:
    """A model's definition, placement, random state, loss scale and optimizers.

    Steps, tuning and saving are functions of this object. They hold its lock through `locked`,
    `collectively` or `on_devices`.
    """

    def __init__(
        self, definition: ModelDefinition, name: str, repository: Repository | None = None
    ) -> None:
        self.definition, self.name, self.repository = definition, name, repository
        self.placed: PlacedModel | None = None
        self.is_closed = False
        self.is_training = False
        self.dropout = DropoutState()
        self.loss_scale = LossScale.for_dtype(definition.build_options.dtype)
        self.optimizers: weakref.WeakSet[OptimizerState] = weakref.WeakSet()
        # The last training step, as a `Workload`'s fields, for advice if memory runs out.
        self.last_workload: dict[str, Any] = {}

        self._lock = threading.RLock()
        # True if a thread that will never run again was in the middle of a call.
        self._is_stranded = False
        self._disabling_blocks: set[object] = set()
        self._optimizer_numbers = itertools.count(1)
        # The buffers of collected optimizers. A finalizer cannot take the lock to free them.
        self._abandoned_buffer_ids: list[int] = []
        self._generation_config: dict[str, Any] | None = None
        if repository and repository.is_folder:
            # Read it before the folder can be overwritten. Damage is reported at first use.
            with contextlib.suppress(CheckpointError):
                self._generation_config = self._read_generation_config()
        _live_states[id(self)] = self

    def __repr__(self) -> str:
        where = "closed" if self.is_closed else "not spread yet"
        if self.placed:
            where = "on " + ", ".join(map(str, self.placed.names))
        return f"<blockspread.Model {self.name}, {where}>"

    @property
    def group(self) -> ProcessGroup:
        return self.placed.placement_options.group if self.placed else SINGLE_PROCESS

    @property
    def generation_config(self) -> dict[str, Any]:
        if self._generation_config is None:
            self._generation_config = self._read_generation_config()
        return self._generation_config

    @generation_config.setter
    def generation_config(self, settings: dict[str, Any]) -> None:
        self._generation_config = settings

    def _read_generation_config(self) -> dict[str, Any]:
        saved = self.repository.generation_config() if self.repository else None
        family = self.definition.family
        return saved if saved is not None else from_model_config(family.text_config | family.config)

    def add_optimizer(self, optimizer: OptimizerState) -> None:
        """The optimizer's buffers move with the model, and are freed once it has been collected."""
        optimizer.number = next(self._optimizer_numbers)
        finalizer = weakref.finalize(
            optimizer, self._abandoned_buffer_ids.extend, optimizer.buffer_ids.values()
        )
        finalizer.atexit = False  # another exit handler may still save the state
        with self.lock:
            self.optimizers.add(optimizer)

    def read_weight(self, name: str) -> NDArray[np.float32]:
        """Reads a weight, even if the model is not placed. The caller holds the lock."""
        if self.placed:
            return self.placed.param_buffers.read(name)
        if name in self.definition.build_options.quantized:
            return packing.decode(self.definition, name, self.read_packed(name))
        return self.definition.sources[name].array()

    def source_of(self, name: str) -> Stored:
        """Like `read_weight`, but reads nothing yet unless the weight is on the devices."""
        if self.placed:
            return in_memory(self.read_weight(name), name)
        return self.definition.sources[name]

    def read_packed(self, name: str) -> NDArray[np.uint8]:
        """Like `read_weight`, for a quantized weight's rows as the core holds them."""
        if self.placed:
            return self.placed.param_buffers.read_packed(name)
        source = self.definition.sources[name]
        return np.concatenate(list(packing.pieces(self.definition, name, source)))

    def run_on_first_rank(self, save: Callable[[], None]) -> None:
        """Rank 0 calls `save`, while the other ranks serve its `read_weight` calls."""
        if self.placed:
            self.placed.param_buffers.serve(save)
        else:
            save()

    # Running the base model

    @property
    def can_disable_adapter(self) -> bool:
        """Whether there is an adapter, and leaving it out gives the base, now and after updates."""
        definition = self.definition
        return bool(definition.build_options.adapters) and not lora.saved_whole(definition)

    @scope
    def disabling_adapter(self) -> Iterator[None]:
        """See `Model.disable_adapter`. Blocks may nest, and other threads' may end in any order."""
        block = object()
        try:
            with self.locked():
                lora.check_can_disable(self.definition)
                self._disabling_blocks.add(block)
            yield
        finally:
            self._disabling_blocks.discard(block)

    def runs_base(self) -> bool:
        """Whether a call must leave the adapter out. The caller holds the lock."""
        if is_disabled := bool(self._disabling_blocks):
            lora.check_can_disable(self.definition)  # the model may have changed inside the block
        return is_disabled

    # Locking

    @property
    def lock(self) -> contextlib.AbstractContextManager[bool]:
        if sys.is_finalizing():
            self.reclaim_lock()
        return self._lock

    def reclaim_lock(self) -> None:
        """Call this when no other thread will run again: after a fork, or at interpreter exit."""
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock, self._is_stranded = threading.RLock(), self.placed is not None

    @scope
    def locked(self) -> Iterator[None]:
        """Holds the lock, and refuses a model that can no longer be used."""
        with self.lock:
            if self.is_closed:
                raise ValueError("the model is closed")
            if self._is_stranded:
                raise DeviceError(
                    "another thread was using the model when this process was forked or began to "
                    'exit; load the model in the child, or start children with "spawn"'
                )
            while self.placed and self._abandoned_buffer_ids:
                self.placed.param_buffers.free_state(self._abandoned_buffer_ids.pop())
            try:
                yield
            except OutOfMemoryError as error:
                error.args = (f"{error}{self.describe_other_models()}",)
                raise

    @scope
    def collectively(self, call: str) -> Iterator[None]:
        """`locked`, for a call that all ranks make. An error on one rank is raised on all."""
        with self.locked(), self.group.propagating_errors(call):
            yield

    @scope
    def on_devices(self) -> Iterator[PlacedModel]:
        """`locked`, after placing the model on the default devices if it is on none."""
        with self.lock:
            if self.placed is None:
                self.place()
            with self.locked():
                assert self.placed is not None
                if self.group.size == 1:  # a mesh never continues after an abort
                    self.placed.connect()
                yield self.placed

    # Placement

    def place(
        self,
        devices: Any = None,
        *,
        device_map: Any = "auto",
        max_memory: Any = None,
        workload: Workload | None = None,
        output_device: Any = None,
        transport: str = "auto",
        offload: Any = None,
        mesh: Mesh | None = None,
        zero: int = 0,
        quantize: Any = None,
        quantization_config: Any = None,
        tensor_parallel: int = 1,
        bfloat16_matmuls: bool | None = None,
        expected: Workload | None = None,
    ) -> None:
        """See `Model.spread_on_devices`, and `PlacementOptions` for `expected`."""
        group = group_of(mesh)
        with self.locked(), self.group_for_move(group).propagating_errors("spread_on_devices"):
            build_options = {"offload": read_offload(offload), **read_sharding(group.data, zero)}
            if bfloat16_matmuls is None and self.placed:  # a move must not change the precision
                bfloat16_matmuls = self.placed.placement_options.bfloat16_matmuls
            placement_options = PlacementOptions(
                devices,
                device_map,
                max_memory,
                output_device,
                transport,
                workload,
                mesh,
                expected,
                tensor_parallel,
                bfloat16_matmuls,
            )
            build_options["tensor_parallel"] = placement_options.tensor_parallel
            definition = self.with_quantization(quantize, quantization_config)
            self._move(definition.updated(**build_options), placement_options)

    def with_quantization(self, quantize: Any, quantization_config: Any) -> ModelDefinition:
        """The definition with the user's quantization, which applies as the weights are read."""
        old = self.definition
        new = quantization.quantized(old, quantize, quantization_config)
        if new is old:
            return old
        if self.placed:
            raise ValueError(
                "the model's weights are on its devices already; load it again with quantize="
            )
        if old.build_options.adapters:
            quantization.check_trainable(new)
        return new

    def group_for_move(self, target: ProcessGroup) -> ProcessGroup:
        """A move into or out of a mesh involves all of the mesh's ranks."""
        return target if target.size > 1 else self.group

    def redefine(self, definition: ModelDefinition) -> None:
        """Switches to another definition, or fails and changes nothing. The caller holds the lock.

        Weights that are still trained keep their gradients and optimizer state.
        """
        if self.placed:
            self._move(definition, self.placed.placement_options)
        else:
            self.definition = definition

    def update_options(self, **options: Any) -> None:
        """Redefines the model with other build options, unless it has them already."""
        with self.locked():
            if (definition := self.definition.updated(**options)) is not self.definition:
                self.redefine(definition)

    def set_bfloat16_matmuls(self, rounds: bool) -> None:
        """Opens a placed model's devices again with this setting, and keeps the other options."""
        with self.locked():
            assert self.placed is not None
            options = copy.copy(self.placed.placement_options)
            if options.bfloat16_matmuls != rounds:
                options.bfloat16_matmuls = rounds
                self._move(self.definition, options, self.placed.placement)

    def move_to(self, placement: list[int]) -> None:
        """Moves a placed model among its own devices, or fails and changes nothing."""
        assert self.placed is not None
        self._move(self.definition, self.placed.placement_options, placement)

    def _move(
        self,
        definition: ModelDefinition,
        placement_options: PlacementOptions,
        wanted: list[int] | None = None,
    ) -> None:
        old, group = self.placed, self.group_for_move(placement_options.group)
        try:
            with group.propagating_errors("moving the model"):
                # Ranks collect a dropped optimizer at different times, so they must agree.
                is_needed = any(each.rule.needs_whole_tensors for each in self.optimizers)
                if (
                    any(group.all_gather("spread_on_devices", is_needed))
                    and definition.build_options.zero
                ):
                    definition = definition.updated(shards_whole=True)
                new = PlacedModel(definition, placement_options, old, wanted)
        except BaseException:
            # Reconnect now, while all ranks are here: a single rank may make the next call.
            if old and old.placement_options.group.size > 1 and old.uses_nccl:
                with contextlib.suppress(Exception), group.propagating_errors("reconnecting"):
                    old.connect()  # if this fails, so does the next call
            raise
        # If the weights' sources were kept, the next move would undo all training.
        with uninterrupted():
            self.placed, self.definition = new, definition
            definition.note_written()
            if old:
                old.close()

    def close(self) -> None:
        with self.lock:
            if self.placed and not self._is_stranded:
                self.placed.close()
            self.placed, self.is_closed = None, True
            self.definition.sources, self.definition.unrounded = {}, {}

    # Running out of memory

    @scope
    def advising(self, placed: PlacedModel, workload: Mapping[str, Any]) -> Iterator[None]:
        """Adds advice to an `OutOfMemoryError`. `workload` holds a `Workload`'s fields."""
        try:
            yield
        except OutOfMemoryError as error:
            if not workload["optimizer"] and self.last_workload and self.definition.trained:
                # A plan for inference would leave out the gradients and optimizer state.
                held = "Training's gradients and any optimizer state are held too"
                smaller = "batch"
                if (reader := advice.reader()).largest_step:  # `fit` is evaluating
                    smaller = (
                        "--eval-batch-size" if reader.spelling == "flags" else "eval_batch_size"
                    )
                error.args = (f"{error}. {held}; try a smaller {smaller}",)
                raise
            with (
                contextlib.suppress(ValueError, MemoryError),  # the workload is too large to plan
                advice.for_reader(spelling="calls"),
            ):
                planner = Planner(self.definition, placed.placement_options, placed.capacities)
                work = advice.reader().largest_step if workload["optimizer"] else None
                found = planner.advice_after_failure(work or Workload(**workload), placed.placement)
                error.args = (f"{error}. {' '.join(found)}".removesuffix(" ").removesuffix("."),)
            raise

    def describe_other_models(self) -> str:
        others = [
            f"{state!r} holds {format_size(sum(placed.held_bytes().values()))}"
            for state in _all_states()
            if state is not self and (placed := state.placed)
        ]
        if not others:
            return ""
        return f". Other models are alive, and close() would free them: {'; '.join(others)}"


_live_states: weakref.WeakValueDictionary[int, ModelState] = weakref.WeakValueDictionary()


def _all_states() -> list[ModelState]:
    """`valuerefs` takes a snapshot. Iterating would fail if another thread loaded a model."""
    return [state for reference in _live_states.valuerefs() if (state := reference()) is not None]


def _reclaim_locks() -> None:
    for state in _all_states():
        state.reclaim_lock()


os.register_at_fork(after_in_child=_reclaim_locks)
