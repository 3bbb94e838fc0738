"""The times of real training steps, which `device_map="measured"` places by."""

import collections
import dataclasses
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .workload import Workload

# A placement's first step loads kernels and touches new memory, so it is not timed.
WARM_UP_STEPS, TIMED_STEPS = 1, 3
# A move shows how fast each device runs the ops that are new to it, so the model is timed again.
MOST_MOVES = 3

# An op's name, and whether it works on the source's tokens.
OpClass = tuple[str, bool]


class TimedStep(NamedTuple):
    # The step's sequences with their mean lengths, and the micro-batches that it chose.
    size: Workload
    # For each device, the seconds that it spent in each class of op.
    seconds: Sequence[Mapping[OpClass, float]]


@dataclasses.dataclass
class Timings:
    """One rank's record of the training steps on one placement."""

    moves: int = 0
    steps_seen: int = 0
    steps: list[TimedStep] = dataclasses.field(default_factory=list)
    # The padded shapes of the steps, which a new placement must have room for.
    shapes: list[Workload] = dataclasses.field(default_factory=list)

    @property
    def times_next_step(self) -> bool:
        return self.steps_seen >= WARM_UP_STEPS

    @property
    def is_complete(self) -> bool:
        return len(self.steps) >= TIMED_STEPS

    def add(self, shape: Workload, step: TimedStep | None) -> None:
        self.steps_seen += 1
        self.shapes.append(shape)
        self.steps += [step] if step else []


def tally(
    devices: Sequence[str], ops: Iterable[tuple[str, OpClass, float]]
) -> list[dict[OpClass, float]]:
    """Sums ops, each given as its device, class and seconds."""
    sums = {device: collections.defaultdict[OpClass, float](float) for device in devices}
    for device, op_class, seconds in ops:
        sums[device][op_class] += seconds
    return [dict(own) for own in sums.values()]


def mean_size(works: Sequence[Workload]) -> Workload:
    fields = ("batch_size", "seq_len", "target_len")
    means: dict[str, Any] = {
        name: round(statistics.mean(getattr(work, name) for work in works)) for name in fields
    }
    return dataclasses.replace(works[-1], **means)


def largest_shape(works: Sequence[Workload]) -> Workload:
    return max(works, key=lambda work: work.batch_size * (work.seq_len + (work.target_len or 0)))
