"""Turns rows into a model's arguments, and divides them among the replicas."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._devices.inputs import IGNORED
from .._distributed.group import ProcessGroup
from .._util.padding import mask_of, pad
from .rows import Row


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
    # Whether a causal model's rows are joined into one, in which the positions restart.
    flattens: bool = False

    def _flattened(self, rows: Sequence[Row]) -> dict[str, Any]:
        positions = np.concatenate([np.arange(len(row.input_ids)) for row in rows])
        labels = np.concatenate([row.labels for row in rows])
        return {
            "input_ids": np.concatenate([row.input_ids for row in rows])[None],
            "labels": np.where(positions, labels, IGNORED)[None],
            "position_ids": positions[None],
        }

    def batch(self, rows: Sequence[Row]) -> dict[str, Any]:
        """Pads on the right, so that every row starts at position 0."""
        if self.flattens:
            return self._flattened(rows)
        ids, labels = [row.input_ids for row in rows], [row.labels for row in rows]
        batch = {
            "input_ids": pad(ids, self.pad_id),
            "attention_mask": mask_of(ids),
            "labels": pad(labels, IGNORED, dtype=labels[0].dtype),
        }
        if any(row.token_types is not None for row in rows):
            types = [0 * r.input_ids if r.token_types is None else r.token_types for r in rows]
            batch["token_type_ids"] = pad(types, 0)
        if self.language is not None:
            batch["langs"] = np.full_like(batch["input_ids"], self.language)
        return batch

    def own_batch(
        self, groups: Sequence[Sequence[Row]], ranks: ProcessGroup, weight: float = 1.0
    ) -> dict[str, Any]:
        """This replica's share of the groups of rows.

        A replica without rows runs a row that adds no loss, to join the collectives. Float labels
        cannot be ignored, so that row has the weight 0, and the others `weight`.
        """
        own, rows = [row for group in own_part(groups, ranks) for row in group], groups[-1]
        if rows[0].has_float_labels:
            weights = np.full(len(own), weight) if own else np.zeros(1)
            return self.batch(own or rows[-1:]) | {"label_weights": weights}
        return self.batch(own or [rows[-1]._replace(labels=np.full_like(rows[-1].labels, IGNORED))])
