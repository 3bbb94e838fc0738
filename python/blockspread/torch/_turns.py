"""Keeps micro-batches, each in a thread while it is under way, to the core's timetable.

A micro-batch's thread runs the model's whole `forward` and then one whole `backward`. It is parked
at each stage border until that stage's device has reached it in its list of actions:

    thread 0   F0 | F1 B1 | B0
    thread 1     . F0 | .. F1 B1 | B0

On one thread, autograd runs its nodes in the reverse of the order that made them. So a hook on a
tensor that crosses a border fires just when the later stage's backward pass is over. The graph is
never cut, and whatever else crosses, in a cache or a closure, gets its gradient all the same.
"""

import collections
import ctypes
import functools
import itertools
import threading
import time
from typing import Any

import torch

from .. import _core, _devices
from ._hooks import Layout, Place, is_recomputing
from ._nested import tensors_in


class Stopped(BaseException):
    """Unwinds a micro-batch after another has failed. No `except Exception` in a model stops it."""


@functools.cache
def _openmp() -> int:
    """The address of GOMP_parallel in the OpenMP that PyTorch uses, or 0."""
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return (function and ctypes.cast(function, ctypes.c_void_p).value) or 0


class Timetable:
    """The first error wins, and wakes every thread that is waiting."""

    def __init__(self, layout: Layout, micro_batches: int, kind: int, is_traced: bool) -> None:
        self.layout, self.is_traced = layout, is_traced
        self.cores = {
            name: group.cores for name, group in _devices.core_groups(layout.names).items()
        }
        self.spans: list[tuple[str, str, int, int, float, float]] = []
        self.error: BaseException | None = None
        self._actions: dict[int, collections.deque[tuple[int, bool, int]]] = (
            collections.defaultdict(collections.deque)
        )
        for device, stage, backward, part in _core.timetable(layout.stages, micro_batches, kind):
            self._actions[device].append((stage, backward, part))
        first = (action for action in self._actions[layout.stages[0][0]] if action[0] == 0)
        self.most_under_way = max(itertools.accumulate(-1 if each[1] else 1 for each in first))
        self._changed = threading.Condition()

    def wait_for(self, device: int, action: tuple[int, bool, int]) -> None:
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


class Traveller:
    """One micro-batch's way up the stages and down again. It is a `_hooks.Follower`.

    It takes every turn, even in a stage whose blocks the model skipped. A unit that is called out
    of order runs on its own device, within the current turn.
    """

    def __init__(self, timetable: Timetable, index: int) -> None:
        self._timetable, self._index = timetable, index
        self._stage_count = len(timetable.layout.stages)
        # Turns count from 0 to 2 * stages - 1.
        self._turn = -1
        self.device, self._since = -1, 0.0
        self._cores: tuple[int, ...] = ()
        self._block_names = {block[0] for block in timetable.layout.blocks}
        self._is_past_a_block = False

    def enter(self, place: Place, inputs: Any) -> None:
        self._timetable.check()
        # What was taken for a head but runs before any block must not use up every turn.
        self._is_past_a_block = self._is_past_a_block or place.name in self._block_names
        if not self._is_past_a_block:
            return
        if place.stage is None or place.stage <= self._turn or is_recomputing():
            return
        back = functools.partial(self._on_gradient, 2 * self._stage_count - 1 - self._turn)
        for tensor in tensors_in(inputs):
            if tensor.grad_fn is not None:
                tensor.register_hook(back)
        self._go_to(place.stage)

    def _on_gradient(self, turn: int, gradient: torch.Tensor) -> None:
        if self._turn >= self._stage_count:  # and not a gradient that the forward pass asks for
            self._go_to(turn)

    def start(self) -> None:
        self._go_to(0)

    def turn_round(self) -> None:
        self._go_to(self._stage_count)

    def finish(self) -> None:
        self._go_to(2 * self._stage_count)

    def _action(self) -> tuple[int, bool, int]:
        backward = self._turn >= self._stage_count
        return (
            2 * self._stage_count - 1 - self._turn if backward else self._turn,
            backward,
            self._index,
        )

    def _go_to(self, turn: int) -> None:
        while self._turn < turn:
            if self._turn >= 0:
                self._end_turn()
            self._turn += 1
            if self._turn < 2 * self._stage_count:
                self._begin_turn()

    def _begin_turn(self) -> None:
        timetable, action = self._timetable, self._action()
        self.device = timetable.layout.stages[action[0]][0]
        timetable.wait_for(self.device, action)
        cores = timetable.cores.get(timetable.layout.names[self.device], self._cores)
        if cores != self._cores:
            if torch.get_num_threads() != len(cores):
                torch.set_num_threads(len(cores))
            _core.pin_team(_openmp(), cores)
            self._cores = cores
        self._since = time.perf_counter()

    def _end_turn(self) -> None:
        timetable, (stage, backward, index) = self._timetable, self._action()
        if timetable.is_traced:
            if (device := timetable.layout.devices[self.device]).type == "cuda":
                torch.cuda.current_stream(device).synchronize()
            name, kind = (
                str(timetable.layout.names[self.device]),
                "backward" if backward else "forward",
            )
            timetable.spans.append((name, kind, stage, index, self._since, time.perf_counter()))
        timetable.finish(self.device)
