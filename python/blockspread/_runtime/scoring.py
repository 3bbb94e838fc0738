"""`Model.score`: sorts pairs of id lists into batches, and sums each continuation's losses."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._devices.inputs import IGNORED, check_total_length, read_ids
from .._loading.family import Family
from .._util.padding import mask_of, pad
from ..errors import OutOfMemoryError
from . import steps
from .batches import Batch, LossOptions, read_batch
from .state import ModelState

# This many tokens are enough to fill a pipeline, and keep the padded arrays of a batch small.
_BATCH_TOKENS = 16384


class _Pair(NamedTuple):
    place: int
    prompt: NDArray[np.int64]
    continuation: NDArray[np.int64]

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.continuation)


# A replica that has run out of pairs scores this one, so that it still joins the collectives.
_FILLER = _Pair(-1, np.zeros(1, np.int64), np.zeros(1, np.int64))


def _read_lists(name: str, lists: Any, vocabulary: int) -> list[NDArray[np.int64]]:
    wanted = f"{name} must be a list of lists of token ids"
    if isinstance(lists, str | Mapping) or not isinstance(lists, Iterable):
        raise TypeError(f"{wanted}, not {type(lists).__name__}")
    check_total_length(name, lists)
    rows = []
    for index, row in enumerate(lists):
        if isinstance(row, str):
            raise TypeError(f"{wanted}, not of texts; pass tokenizer.encode(text) for each text")
        ids = read_ids(row, f"{name}[{index}]")
        if ids.ndim != 1:
            hint = "; wrap a single sequence in a list" if ids.ndim == 0 else ""
            raise ValueError(f"{wanted}, but {name}[{index}] has the shape {ids.shape}{hint}")
        if (wrong := ids[(ids < 0) | (ids >= vocabulary)]).size:
            raise ValueError(
                f"{name}[{index}] has the id {wrong[0]}, but the model takes 0 to {vocabulary - 1}"
            )
        rows.append(ids)
    return rows


def _read_pairs(family: Family, prompts: Any, continuations: Any) -> list[_Pair]:
    if not family.generates:
        raise ValueError(f"a model whose task is {family.task!r} cannot score continuations")
    firsts = _read_lists("prompts", prompts, family.source_vocabulary)
    seconds = _read_lists("continuations", continuations, family.classes)
    if len(firsts) != len(seconds):
        raise ValueError(f"there are {len(firsts)} prompts, but {len(seconds)} continuations")
    pairs = [_Pair(place, *both) for place, both in enumerate(zip(firsts, seconds, strict=True))]
    for pair in pairs:
        if not len(pair.prompt):
            raise ValueError(
                f"prompts[{pair.place}] is empty, so nothing predicts its continuation's first "
                "token; give it at least one id, such as the tokenizer's bos or eos token"
            )
        longest = max(map(len, pair[1:])) if family.has_source else pair.length
        if longest > family.positions:
            raise ValueError(
                f"prompts[{pair.place}] and its continuation need {longest} positions, but the "
                f"model has only {family.positions}; truncate them"
            )
    return pairs


def _split(family: Family, pairs: Iterable[_Pair]) -> list[list[_Pair]]:
    """Batches of similar lengths, longest first, so that the first one sets the memory's size."""
    batches: list[list[_Pair]] = []
    for pair in sorted(pairs, key=lambda each: -each.length):
        width = batches[-1][0].length if batches else _BATCH_TOKENS
        # One long row would give its whole batch the long rotary frequencies.
        is_first_short = pair.length <= family.short_positions < width
        if not batches or is_first_short or (len(batches[-1]) + 1) * width > _BATCH_TOKENS:
            batches.append([])
        batches[-1].append(pair)
    return batches


def _make_batch(family: Family, pairs: Sequence[_Pair]) -> Batch:
    rows = [pair.prompt if family.has_source else np.concatenate(pair[1:]) for pair in pairs]
    ids, mask = pad(rows, 0), mask_of(rows)
    if family.has_source:
        targets = [pair.continuation for pair in pairs]
        labels, target_mask = pad(targets, IGNORED), mask_of(targets)
    else:
        is_scored = np.arange(ids.shape[1]) >= np.array([[len(pair.prompt)] for pair in pairs])
        labels, target_mask = np.where(mask & is_scored, ids, IGNORED), None
    return read_batch(
        family,
        input_ids=ids,
        attention_mask=mask,
        labels=labels,
        decoder_attention_mask=target_mask,
    )


def _run(state: ModelState, pairs: Sequence[_Pair]) -> NDArray[np.float64]:
    batch = _make_batch(state.definition.family, pairs)
    step = steps.Step(
        batch,
        LossOptions(0.0, 0.0, "none"),
        None,
        returns_last_hidden=False,
        balances=False,
        only_scores=True,
    )
    try:
        return np.asarray(-steps.run(state, step).loss.numpy().sum(1, dtype=np.float64))
    except OutOfMemoryError:
        if len(pairs) == 1 or state.group.size > 1:  # a mesh's ranks must all take the same steps
            raise
    half = len(pairs) // 2
    return np.concatenate([_run(state, pairs[:half]), _run(state, pairs[half:])])


def score(state: ModelState, prompts: Any, continuations: Any) -> NDArray[np.float64]:
    """See `Model.score`."""
    with state.locked():
        family = state.definition.family
        pairs = _read_pairs(family, prompts, continuations)
        batches = _split(family, (pair for pair in pairs if len(pair.continuation)))
        scores = np.zeros(len(pairs))
        most = max(state.group.all_gather("score", len(batches)))
        for batch in batches:
            scores[[pair.place for pair in batch]] = _run(state, batch)
        for _ in range(most - len(batches)):
            _run(state, [_FILLER])
        return scores
