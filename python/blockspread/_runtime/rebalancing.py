"""Times the first training steps of a model with `device_map="measured"`, and then moves it."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Final

import numpy as np

from .._devices.inputs import IGNORED
from .._placement import reshaping, timings
from .._placement.search import Search
from .._placement.timings import TimedStep, Timings
from .._placement.workload import Workload
from ..errors import OutOfMemoryError, PlacementError, warn
from .batches import Batch
from .placed_model import PlacedModel
from .state import ModelState

if TYPE_CHECKING:
    from .._core import _OpSpan

_CALL = "forward_backward"
_MICRO_BATCH: Final = 5  # its index in an `_OpSpan`


def wants_times(placed: PlacedModel) -> bool:
    return placed.timings is not None and placed.timings.times_next_step


def _mean_lengths(batch: Batch) -> tuple[int, int]:
    """The tokens that a sequence has on average, on its input side and on its target side."""
    kept, labels = batch.target_mask, batch.labels
    kept = np.ones(batch.target_ids.shape, np.bool_) if kept is None else kept
    if batch.source_ids is not None and labels is not None and labels.shape == kept.shape:
        # A decoder stops at its last label.
        kept = kept & np.logical_or.accumulate((labels != IGNORED)[:, ::-1], axis=1)[:, ::-1]
    source = target = int(kept.sum())
    if batch.source_ids is not None:
        mask = batch.source_mask
        source = batch.source_ids.size if mask is None else int(mask.sum())
    count = batch.count_sequences()
    return max(1, round(source / count)), max(1, round(target / count))


def _padded_shape(batch: Batch, fields: Mapping[str, Any], positions: float) -> Workload:
    """With `position_ids`, a row may hold several sequences, and more tokens than the model has
    `positions`. A workload's rows cannot, so its rows are then as long as the longest sequence."""
    count = fields["micro_batches"] and min(fields["micro_batches"], batch.count_sequences())
    changes = {"micro_batches": count}
    if batch.positions is not None:
        length = int(min(batch.longest_sequence(), positions))
        rows = math.ceil(batch.target_ids.size / length)
        changes |= {"batch_size": rows, "seq_len": length, "target_len": length}
    return Workload(**{**fields, **changes})


def note_step(state: ModelState, batch: Batch, ops: Sequence["_OpSpan"]) -> None:
    """Records the training step that has just run, if the model is still being measured."""
    placed = state.placed
    if placed is None or placed.timings is None:
        return
    shape, step = _padded_shape(batch, state.last_workload, state.definition.family.positions), None
    if placed.timings.times_next_step:
        source, target = _mean_lengths(batch)
        size = dataclasses.replace(
            shape,
            batch_size=batch.count_sequences(),
            seq_len=min(source, shape.seq_len),
            target_len=min(target, shape.target_len or target),
            micro_batches=max((op[_MICRO_BATCH] + 1 for op in ops), default=None),
        )
        times = (
            (device, (name, is_on_source), end - start)
            for device, name, is_on_source, *_, start, end in ops
        )
        step = TimedStep(size, timings.tally([str(name) for name in placed.names], times))
    placed.timings.add(shape, step)


def _of_replica(ranks: Sequence[Timings]) -> list[TimedStep]:
    """Joins the steps of a pipeline's ranks. It leaves out steps that had nothing to compute."""
    joined = []
    for parts in zip(*(rank.steps for rank in ranks), strict=True):
        if sizes := [part.size for part in parts if part.size.micro_batches]:
            joined.append(TimedStep(sizes[0], [own for part in parts for own in part.seconds]))
    return joined


def _move_if_faster(state: ModelState, placed: PlacedModel, own: Timings) -> None:
    group, options = state.group, placed.placement_options
    everyone: list[Timings] = group.all_gather(_CALL, own)
    replicas = [_of_replica(everyone[rank :: group.data]) for rank in range(group.data)]
    if not (steps := [step for replica in replicas for step in replica]):
        placed.timings = Timings(own.moves)
        return
    search = Search(state.definition, options, placed.capacities)
    search = reshaping.corrected(search, placed.placement, replicas)
    largest = timings.largest_shape([shape for rank in everyone for shape in rank.shapes])
    typical = dataclasses.replace(
        timings.mean_size([step.size for step in steps]), micro_batches=largest.micro_batches
    )
    faster = reshaping.faster_than(search, placed.placement, typical, largest)
    placed.settle(search.capacities)
    if faster == placed.placement:
        return
    try:
        state.move_to(faster)
    except (OutOfMemoryError, PlacementError) as error:
        if placed.core.has_incomplete_gradients():  # the move failed while it summed them
            raise
        warn(f'device_map="measured" found a faster placement, but could not move to it: {error}')
        return
    assert state.placed is not None
    state.placed.timings = Timings(own.moves + 1) if own.moves + 1 < timings.MOST_MOVES else None


def rebalance_if_due(state: ModelState) -> None:
    """Call this before a training step, with the model's lock. In a mesh, all ranks call it."""
    placed = state.placed
    if placed and placed.timings and placed.timings.is_complete:
        with state.collectively(_CALL):
            _move_if_faster(state, placed, placed.timings)
