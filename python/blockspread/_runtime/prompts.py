"""Reads the prompts of `generate_batch`: lists of ids, or a tokenizer's batch with its mask."""

import reprlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._devices.inputs import check_total_length, read_array, read_ids
from .._util.arguments import integer
from ..errors import warn
from .token_rules import as_list

_Ids = NDArray[np.int64]


def _rows(given: Any, name: str) -> Iterable[Any]:
    check_total_length(name, given)
    given = given if isinstance(given, Iterable) else as_list(given)
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        raise TypeError(f"{name} must be lists of token ids, not {reprlib.repr(given)}")
    return given


def _read_row(given: Any, name: str) -> _Ids:
    if isinstance(given, str):
        raise TypeError(f"{name} is text, not token ids; pass tokenizer(texts)")
    if isinstance(given, list) and given and isinstance(given[0], Mapping):
        raise TypeError(
            f"{name} is a chat, not token ids; pass "
            "tokenizer.apply_chat_template(chats, add_generation_prompt=True)"
        )
    ids = read_ids(list(given) if isinstance(given, Iterator) else given, name)
    if ids.ndim != 1:
        hint = "; wrap a single prompt in a list" * (ids.ndim == 0)
        raise ValueError(f"{name} must be a list of token ids, but has the shape {ids.shape}{hint}")
    return ids


def _unpadded(rows: list[_Ids], attention_mask: Any) -> list[_Ids]:
    masks = [read_array(each, "attention_mask") for each in _rows(attention_mask, "attention_mask")]
    if [mask.shape for mask in masks] != [row.shape for row in rows]:
        raise ValueError("attention_mask must have the shape of the prompts' ids")
    for index, mask in enumerate(masks):
        kept = np.flatnonzero(mask)
        if not np.isin(mask, (0, 1)).all() or (kept.size and np.ptp(kept) >= kept.size):
            raise ValueError(
                f"attention_mask[{index}] must be 1 for the prompt, and 0 only before or after it"
            )
    return [row[mask != 0] for row, mask in zip(rows, masks, strict=True)]


def _warn_of_padding(rows: list[_Ids], fillers: Collection[int]) -> None:
    """Padded rows are equally long, and start or end with unequal runs of pad or end ids."""
    if len({len(row) for row in rows}) != 1:
        return
    is_text = ~np.isin(rows, list(fillers))
    runs = is_text.argmax(1) + is_text[:, ::-1].argmax(1)
    if runs.min() < runs.max():
        warn(
            f"prompts[{runs.argmax()}] seems to be padded, and its padding is read as text. Pass "
            "the attention_mask too, as in generate_batch(**tokenizer(texts))"
        )


def _read_skipped(skip: Any, count: int) -> set[int]:
    if not isinstance(skip, Iterable):
        raise TypeError(f"skip must hold indices of prompts, not be {reprlib.repr(skip)}")
    return {integer("an index in skip", index, 0, count - 1) for index in as_list(skip)}


def _fault_of(ids: _Ids, vocabulary: int) -> str | None:
    """What is wrong with a prompt, as words that follow its name."""
    if (wrong := np.flatnonzero((ids < 0) | (ids >= vocabulary))).size:
        return (
            f"[{wrong[0]}] is {ids[wrong[0]]}, which is out of range: the model takes 0 to "
            f"{vocabulary - 1}. Is the tokenizer this model's own?"
        )
    return None if ids.size else " is empty"


def read_prompts(
    given: Any, attention_mask: Any, skip: Any, vocabulary: int, fillers: Collection[int]
) -> tuple[_Ids, _Ids, set[int]]:
    """Returns all the prompts' ids end to end, the prompts' bounds among them, and the skipped.

    `fillers` are the ids that a tokenizer may have padded with.
    """
    if isinstance(given, Mapping) and "input_ids" in given and attention_mask is None:
        given, attention_mask = given["input_ids"], given.get("attention_mask")
    rows = [_read_row(each, f"prompts[{i}]") for i, each in enumerate(_rows(given, "prompts"))]
    if attention_mask is not None:
        rows = _unpadded(rows, attention_mask)
    skipped = _read_skipped(skip, len(rows))
    for index, ids in enumerate(rows):
        if fault := _fault_of(ids, vocabulary):
            if index not in skipped:
                raise ValueError(f"prompts[{index}]{fault}")
            rows[index] = np.zeros(1, np.int64)  # the core takes only valid prompts
    if attention_mask is None:
        _warn_of_padding(rows, fillers)
    starts = np.cumsum([0, *map(len, rows)], dtype=np.int64)
    return np.concatenate([np.empty(0, np.int64), *rows]), starts, skipped
