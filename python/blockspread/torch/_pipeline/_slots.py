"""Runs micro-batches in the order of the core's schedule, each in a thread while it is in flight.

A micro-batch's thread runs the model's whole `forward` and then one whole `backward`. It waits
at each stage boundary until its slot comes up in the action list of that stage's device:

    thread 0   F0 | F1 B1 | B0
    thread 1     . F0 | .. F1 B1 | B0

On one thread, autograd runs its nodes in the reverse of their creation order. So a hook on a tensor
that crosses a boundary fires just when the later stage's backward pass is over. The graph is never
cut, so any other tensor that crosses, in a cache or a closure, still gets its gradient.
"""

import collections
import ctypes
import functools
import itertools
import threading
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from ... import _core
from ..._devices import opening
from ..._placement.workload import SCHEDULES
from ..._util.signals import scope
from .._hooks import Layout, Place, is_recomputing
from .._nested import tensors_in

FORWARD: int = _core.Phase.FORWARD
BACKWARD: int = _core.Phase.BACKWARD
WEIGHTS: int = _core.Phase.WEIGHTS
# The weight gradients' share of the backward pass.
_WEIGHTS_SHARE = 0.4

# A stage, a phase and a micro-batch.
_Action = tuple[int, int, int]


class Stopped(BaseException):
    """Unwinds a micro-batch after another has failed. No `except Exception` in a model stops it."""


@functools.cache
def _openmp() -> int:
    """The address of GOMP_parallel in the OpenMP that PyTorch uses, or 0."""
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return (function and ctypes.cast(function, ctypes.c_void_p).value) or 0


class SharedSchedule:
    """The action lists that a pipeline's threads share. The first error wins and wakes them all.

    It has only the actions of `phases`, so that the forward passes can run without the others.
    """

    def __init__(
        self,
        layout: Layout,
        micro_batches: int,
        schedule: str,
        phases: Collection[int],
        is_traced: bool,
    ) -> None:
        self.layout, self.phases, self.is_traced = layout, phases, is_traced
        self.cores = {
            name: group.cores for name, group in opening.core_groups(layout.names).items()
        }
        self.spans: list[tuple[str, str, int, int, float, float]] = []
        self.error: BaseException | None = None
        self._actions: dict[int, collections.deque[_Action]] = collections.defaultdict(
            collections.deque
        )
        self.defers = schedule == "zero-bubble"
        stages = tuple(
            (device, forward, backward - (late := backward * self._share(stage)), late)
            for stage, (device, forward, backward) in enumerate(layout.stages)
        )
        for device, stage, phase, part in _core.schedule_actions(
            stages, micro_batches, SCHEDULES[schedule]
        ):
            if phase in phases:
                self._actions[device].append((stage, phase, part))
        first = (phase for stage, phase, _ in self._actions[layout.stages[0][0]] if stage == 0)
        held = itertools.accumulate(1 if phase == FORWARD else -1 for phase in first)
        self.max_in_flight = max(held) if FORWARD in phases else micro_batches
        # The weight-gradient actions of each device that has any, in order.
        self.deferred = [
            own
            for actions in self._actions.values()
            if (own := [action for action in actions if action[1] == WEIGHTS])
        ]
        self._changed = threading.Condition()

    def _share(self, stage: int) -> float:
        return _WEIGHTS_SHARE * (self.defers and stage > 0)

    def is_deferred(self, stage: int) -> bool:
        return self._share(stage) * self.layout.stages[stage][2] > 0

    def wait_for(self, device: int, action: _Action) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.error or self._actions[device][0] == action)
        self.check()

    def finish(self, device: int) -> None:
        with self._changed:
            self._actions[device].popleft()
            self._changed.notify_all()

    def stop(self, error: BaseException) -> None:
        with self._changed:
            self.error = self.error or error
            self._changed.notify_all()

    def check(self) -> None:
        if self.error is not None:
            raise Stopped


class SlotTaker:
    """Waits for one thread's slots in the schedule, and runs each on its device's cores."""

    def __init__(self, schedule: SharedSchedule) -> None:
        self.schedule = schedule
        self.device, self._since = -1, 0.0
        self.action: _Action = (0, FORWARD, 0)
        self._cores: tuple[int, ...] = ()

    def begin_slot(self, action: _Action) -> None:
        schedule = self.schedule
        self.device, self.action = schedule.layout.stages[action[0]][0], action
        schedule.wait_for(self.device, action)
        cores = schedule.cores.get(schedule.layout.names[self.device], self._cores)
        if cores != self._cores:
            if torch.get_num_threads() != len(cores):
                torch.set_num_threads(len(cores))
            _core.pin_openmp_threads(_openmp(), cores)
            self._cores = cores
        self._since = time.perf_counter()

    def end_slot(self) -> None:
        schedule, (stage, phase, index) = self.schedule, self.action
        if schedule.is_traced:
            if (device := schedule.layout.devices[self.device]).type == "cuda":
                torch.cuda.current_stream(device).synchronize()
            name, now = str(schedule.layout.names[self.device]), time.perf_counter()
            schedule.spans.append((name, _core.PHASE_NAMES[phase], stage, index, self._since, now))
        schedule.finish(self.device)


class MicroBatchRunner:
    """Takes one micro-batch forward through the stages and back. It is a `_hooks.UnitObserver`.

    It takes every slot, even in a stage whose blocks the model skipped. A unit that is called out
    of order runs on its own device, within the current slot.
    """

    def __init__(self, layout: Layout, index: int) -> None:
        self._index, self._stage_count = index, len(layout.stages)
        self._block_names = {block[0] for block in layout.blocks}
        self._is_past_a_block = False
        # The slots of the forward pass count from 0, and those of the backward pass go on from
        # the number of stages. This is None outside them.
        self._slot: int | None = None
        self.taker: SlotTaker

    @scope
    def following(self, schedule: SharedSchedule) -> Iterator[None]:
        """Wraps the micro-batch's passes in one schedule, and takes the slots that they leave."""
        self.taker = SlotTaker(schedule)
        try:
            yield
            self._go_to(self._stage_count * (2 if BACKWARD in schedule.phases else 1) - 1)
            self.taker.end_slot()
        finally:
            self._slot = None

    def start_forward(self) -> None:
        self._begin(0)

    def start_backward(self) -> None:
        if self._slot is None:
            self._begin(self._stage_count)
        self._go_to(self._stage_count)

    def enter(self, place: Place, inputs: Any) -> Callable[[], None] | None:
        self.taker.schedule.check()
        # A unit that was taken for a head but runs before any block must not use up every slot.
        self._is_past_a_block = self._is_past_a_block or place.name in self._block_names
        if not self._is_past_a_block or is_recomputing() or self._slot is None:
            return None
        computed = [tensor for tensor in tensors_in(inputs) if tensor.grad_fn is not None]
        if place.stage is None or place.stage <= self._slot:
            # This hook stops a backward pass at the next block, after Ctrl-C or a failure.
            for tensor in computed[:1]:
                tensor.register_hook(self._check)
            return None
        back = functools.partial(self._on_gradient, 2 * self._stage_count - 1 - self._slot)
        for tensor in computed:
            tensor.register_hook(back)
        self._go_to(place.stage)
        return back

    def _check(self, gradient: torch.Tensor | None) -> None:
        if self._slot is None:
            raise RuntimeError(
                "the loss uses a tensor from inside one micro-batch of a pipelined call, such as "
                "one that a forward hook kept. Have the module return that tensor, as with "
                "output_hidden_states=True, or spread the module without micro_batches"
            )
        self.taker.schedule.check()

    def _on_gradient(self, slot: int, gradient: torch.Tensor | None = None) -> None:
        self._check(gradient)
        # Ignore a gradient that the forward pass itself asks for.
        if self._slot is not None and self._slot >= self._stage_count:
            self._go_to(slot)

    def _begin(self, slot: int) -> None:
        is_forward = slot < self._stage_count
        stage = slot if is_forward else 2 * self._stage_count - 1 - slot
        self._slot = slot
        self.taker.begin_slot((stage, FORWARD if is_forward else BACKWARD, self._index))

    def _go_to(self, slot: int) -> None:
        while self._slot is not None and self._slot < slot:
            self.taker.end_slot()
            self._begin(self._slot + 1)
