"""Replaces the times that `device_map="measured"` sees, so that no test depends on real time."""

import collections
import contextlib
from unittest import mock

from blockspread._runtime import rebalancing


class Clock:
    """An op takes a second for each FLOP and byte, times `slowdown(device, op, step)`."""

    def __init__(self, slowdown):
        self.slowdown = slowdown
        # For each timed step, each device's seconds.
        self.loads = []

    def retime(self, ops):
        load, retimed = collections.Counter(), []
        for device, name, *middle, flops, moved, _, _ in ops:
            seconds = (flops + moved) * 1e-9 * self.slowdown(device, name, len(self.loads))
            load[device] += seconds
            retimed.append((device, name, *middle, flops, moved, 0.0, seconds))
        self.loads += [load] if ops else []
        return retimed


@contextlib.contextmanager
def injected(slowdown):
    clock, note_step = Clock(slowdown), rebalancing.note_step

    def note_retimed(state, batch, ops):
        note_step(state, batch, clock.retime(ops))

    with mock.patch.object(rebalancing, "note_step", note_retimed):
        yield clock
