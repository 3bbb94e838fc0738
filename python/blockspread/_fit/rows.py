"""Tokenized rows, and how they are padded, batched and shuffled."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._devices.inputs import IGNORED
from .._distributed.group import ProcessGroup

Ids = NDArray[np.int32]
# Rows are sorted by length among the rows of this many batches, as transformers does it.
_SORTED_BATCHES = 50


class Row(NamedTuple):
    input_ids: Ids
    # An id for each token; or for the whole row, one class or a float for each class.
    labels: NDArray[Any]
    # How many labels the loss counts, and how many tokens the model reads.
    num_labels: int
    num_tokens: int
    # For scoring generation: how many of the ids are the prompt, and the reference text.
    prompt_length: int = 0
    reference: str | None = None
    token_types: Ids | None = None
    # Whether the labels are only the candidates, of which a `Masker` will pick `num_labels`.
    needs_masking: bool = False

    @property
    def has_float_labels(self) -> bool:
        return self.labels.dtype == np.float32


def pad(rows: Sequence[Ids], filler: int, *, left: bool = False) -> Ids:
    padded = np.full((len(rows), max(map(len, rows))), filler, rows[0].dtype)
    for target, row in zip(padded, rows, strict=True):
        (target[len(target) - len(row) :] if left else target[: len(row)])[:] = row
    return padded


def inputs_of(ids: Sequence[Ids], pad_id: int = 0, *, left: bool = False) -> dict[str, Any]:
    """Pads the ids and makes their mask."""
    mask = pad([np.ones_like(row) for row in ids], 0, left=left)
    return {"input_ids": pad(ids, pad_id, left=left), "attention_mask": mask}


def own_part(items: Sequence[Any], group: ProcessGroup) -> Sequence[Any]:
    """This replica's share of the items, in order. With too few, the last replicas get none."""
    each, more = divmod(len(items), group.data)
    first = group.data_rank * each + min(group.data_rank, more)
    return items[first : first + each + (group.data_rank < more)]


@dataclass(frozen=True)
class Collator:
    """Turns rows into a model's arguments."""

    # The mask hides the padding, but some classifiers find a row's end by this id.
    pad_id: int = 0
    # The id of every token's language, for a model that embeds languages.
    language: int | None = None

    def batch(self, rows: Sequence[Row]) -> dict[str, Any]:
        """Pads on the right, so that every row starts at position 0."""
        batch = inputs_of([row.input_ids for row in rows], self.pad_id)
        batch["labels"] = pad([row.labels for row in rows], IGNORED)
        if any(row.token_types is not None for row in rows):
            types = [0 * r.input_ids if r.token_types is None else r.token_types for r in rows]
            batch["token_type_ids"] = pad(types, 0)
        if self.language is not None:
            batch["langs"] = np.full_like(batch["input_ids"], self.language)
        return batch

    def own_batch(
        self, rows: Sequence[Row], group: ProcessGroup, weight: float = 1.0
    ) -> dict[str, Any]:
        """A replica without rows runs a row that adds no loss, to join the collectives.

        Float labels cannot be ignored, so that row has the weight 0, and the others `weight`.
        """
        own = own_part(rows, group)
        if rows[0].has_float_labels:
            weights = np.full(len(own), weight) if own else np.zeros(1)
            return self.batch(own or rows[-1:]) | {"label_weights": weights}
        return self.batch(own or [rows[-1]._replace(labels=np.full_like(rows[-1].labels, IGNORED))])


def in_parts(items: Any, size: int) -> Iterator[Any]:
    return (items[start : start + size] for start in range(0, len(items), size))


def shuffled(count: int, *seeds: int) -> NDArray[Any]:
    # Unlike NumPy's newer generators, this one is promised never to change.
    return np.random.RandomState(seeds).permutation(count)


def epoch_batches(
    rows: Sequence[Row], size: int, seed: int, epoch: int, *, by_length: bool
) -> list[NDArray[Any]]:
    """The indices in each of an epoch's batches, which depend on nothing but the arguments."""
    order = shuffled(len(rows), seed, epoch)
    if not by_length:
        return list(in_parts(order, size))
    lengths = np.array([row.num_tokens for row in rows])
    # At least four groups, or a small set would make the same batches in every epoch.
    group = size * max(1, min(_SORTED_BATCHES, len(rows) // (4 * size)))
    batches = [
        batch
        for indices in in_parts(order, group)
        for batch in in_parts(indices[np.argsort(-lengths[indices], kind="stable")], size)
    ]
    batches = [batches[index] for index in shuffled(len(batches), seed, epoch, 1)]
    # The largest goes first, so that memory runs out at once if it ever will.
    largest = int(np.argmax([lengths[batch].sum() for batch in batches]))
    batches[0], batches[largest] = batches[largest], batches[0]
    return batches


def fingerprint(rows: Sequence[Row]) -> str:
    digest = hashlib.sha256()
    for row in rows:
        for ids in (row.input_ids, row.labels, row.token_types):
            if ids is not None:
                words = ids.view(np.int32).astype("<i4")  # a float label counts by its bits
                digest.update(len(ids).to_bytes(4, "little") + words.tobytes())
    return digest.hexdigest()
