"""Runs the passes of a batch's micro-batches on threads, in the order of a schedule."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator

from torch import nn

from ..._runtime import tracing
from ..._util.signals import scope, shielded_scope
from .. import _compiled, _random
from .._hooks import Call, Layout, blocks_in
from . import _attributes, _threads
from ._accumulation import AccumulatingMode, GradientAccumulators
from ._slots import BACKWARD, FORWARD, WEIGHTS, MicroBatchRunner, SharedSchedule, SlotTaker


class MicroBatch:
    """What lasts from a micro-batch's forward pass to its backward pass."""

    def __init__(
        self, index: int, layout: Layout, sums: GradientAccumulators, is_alone: bool
    ) -> None:
        self.index, self.seed = index, _random.draw_seed()
        self.runner = MicroBatchRunner(layout, index)
        self.attributes: _attributes.Values = {}
        self._layout, self._is_alone = layout, is_alone
        self._accumulating = AccumulatingMode(sums, self.runner)

    @scope
    def running(self, schedule: SharedSchedule, state: _threads.CallerState) -> Iterator[None]:
        """Wraps the passes that this thread runs in one schedule."""
        self._state = state
        with (
            state.adopted(),
            _random.own_stream(self.seed),
            _attributes.own_values(self.attributes),
            self.runner.following(schedule),
        ):
            yield

    @scope
    def forward(self) -> Iterator[Call]:
        self.runner.start_forward()
        with (
            self._state.for_forward(),
            contextlib.nullcontext() if self._is_alone else self._accumulating,
            Call(self._layout, self.runner).in_progress() as call,
        ):
            yield call

    @scope
    def backward(self) -> Iterator[None]:
        self.runner.start_backward()
        with self._accumulating.backward():
            yield


class Pipeline:
    """The micro-batches of one batch. Each has its own values of the module's `attributes`."""

    def __init__(
        self,
        module: nn.Module,
        layout: Layout,
        count: int,
        schedule: str,
        attributes: Collection[_attributes.Attribute],
    ) -> None:
        self._attributes = attributes
        self._module, self._layout, self._schedule = module, layout, schedule
        self._accumulators = GradientAccumulators()
        self._micro_batches = [
            MicroBatch(index, layout, self._accumulators, count == 1) for index in range(count)
        ]

    @property
    def has_begun_backward(self) -> bool:
        return self._accumulators.backward_began

    @shielded_scope
    def _prepared(self, has_backward: bool) -> Iterator[None]:
        """Changes the module and PyTorch as the threads need, and changes them back."""
        module = self._module
        with (
            self._accumulators.all_or_none(module) if has_backward else contextlib.nullcontext(),
            _random.allowing_own_streams,
            _compiled.in_pipeline(module, blocks_in(module, self._layout)),
            _attributes.kept_per_thread(module, self._attributes),
        ):
            yield

    def run(
        self,
        work: Callable[[MicroBatch], None],
        phases: Collection[int] = (FORWARD, BACKWARD, WEIGHTS),
    ) -> None:
        """Calls `work` for each micro-batch, which must enter the passes that `phases` names."""
        layout, count = self._layout, len(self._micro_batches)
        schedule = SharedSchedule(layout, count, self._schedule, phases, tracing.is_tracing())
        state = _threads.CallerState(layout.devices)

        # Threads are reused because malloc keeps a heap for each thread, so a new thread could not
        # use the memory that an earlier thread had freed.
        def run_some(first: int) -> None:
            for micro_batch in self._micro_batches[first :: schedule.max_in_flight]:
                with micro_batch.running(schedule, state):
                    work(micro_batch)

        def run_deferred(actions: list[tuple[int, int, int]]) -> None:
            taker = SlotTaker(schedule)
            with state.adopted():
                for stage, phase, index in actions:
                    taker.begin_slot((stage, phase, index))
                    self._accumulators.run_deferred(stage, index, schedule)
                    taker.end_slot()

        tasks = [
            *(functools.partial(run_some, first) for first in range(schedule.max_in_flight)),
            *(functools.partial(run_deferred, each) for each in schedule.deferred),
        ]
        lock = _threads.step_lock(layout) if BACKWARD in phases else contextlib.nullcontext()
        with lock, self._prepared(BACKWARD in phases):
            _threads.run_all(tasks, schedule)
        if FORWARD in phases:
            _attributes.assign(self._module, self._micro_batches[-1].attributes)
        tracing.record([str(name) for name in layout.names], schedule.spans)
