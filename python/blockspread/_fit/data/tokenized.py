"""Builds an example from a row that is token ids already."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._devices.inputs import IGNORED, read_ids
from ..._runtime.batches import check_shape
from .cells import as_label, as_list, is_empty
from .examples import READS_DOCUMENTS, Labelled, LeftOut, Tokenized

_Ids = NDArray[np.int64]


def _ids(fields: Mapping[str, Any], name: str) -> _Ids | None:
    value = fields.get(name)
    if value is None or (isinstance(value, str | float) and is_empty(value)):
        return None
    ids = read_ids(as_list(value, name) if isinstance(value, str) else value, name)
    if ids.ndim == 2 and len(ids) == 1:  # as a tokenizer gives one text
        ids = ids[0]
    if ids.ndim != 1:
        raise ValueError(f"{name} must be one row of integers, but its shape is {ids.shape}")
    return ids


def _packed_by(fields: Mapping[str, Any], mask: _Ids | None, positions: _Ids | None) -> str | None:
    """The field that shows the row to be several sequences, if any does."""
    if (lengths := _ids(fields, "seq_lengths")) is not None and len(lengths) > 1:
        return "seq_lengths"
    if positions is not None and (np.diff(positions) != 1).any():
        return "position_ids"
    return "attention_mask" if mask is not None and mask.max(initial=0) > 1 else None


def make_tokenized(
    where: str, fields: Mapping[str, Any], task: str
) -> Tokenized | Labelled | LeftOut:
    ids = _ids(fields, "input_ids")
    if ids is None or not len(ids):
        return LeftOut("whose input_ids are empty")

    def column(name: str, kept: Any) -> _Ids | None:
        if name not in fields or (found := _ids(fields, name)) is None:
            return None
        check_shape(name, found.shape, "input_ids", ids.shape)
        return found[kept]  # type: ignore[no-any-return]

    mask = column("attention_mask", slice(None))
    kept = slice(None) if mask is None else mask != 0
    if name := _packed_by(fields, mask, column("position_ids", kept)):
        raise ValueError(
            f"by its {name}, this row is several sequences packed together, which would attend to "
            "each other. Give each sequence a row of its own"
        )
    inputs = Tokenized(where, ids[kept], None, column("token_type_ids", kept))
    if task == "sequence-classification":
        if (label := as_label(fields.get("labels"))) is not None:
            return Labelled(where, inputs, None, label)
        labels = None
    elif task != "seq2seq":
        labels = column("labels", kept)
    elif (labels := _ids(fields, "labels")) is not None:
        labels = labels[: len(np.trim_zeros(labels != IGNORED, "b"))]
    if labels is None and task not in READS_DOCUMENTS:
        if "labels" in fields:
            return LeftOut("whose labels are missing")
        raise ValueError("there are input_ids, but no labels")
    if task == "causal-lm":
        labels = inputs.input_ids if labels is None else labels
        for name in ("completion_mask", "assistant_masks"):
            if (scored := column(name, kept)) is not None:
                labels = np.where(scored != 0, labels, IGNORED)
            elif name in fields:
                return LeftOut(f"whose {name} is missing")
    return Tokenized(where, inputs.input_ids, labels, inputs.token_types)
