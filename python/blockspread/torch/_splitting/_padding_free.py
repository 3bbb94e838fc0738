"""Cuts a padding-free batch, whose one row holds several sequences, between its sequences."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from ..._devices.inputs import IGNORED
from .._nested import tensors_in
from ._cutters import (
    Cutter,
    Cutters,
    Inputs,
    InseparableError,
    Name,
    along,
    is_multimodal_position,
    shared,
)

# FlashAttention's offsets of the sequences, and the length of the longest sequence.
_BOUNDS, _LONGEST = ("cu_seq_lens_q", "cu_seq_lens_k"), ("max_length_q", "max_length_k")


def _marked_starts(inputs: Inputs, tokens: int) -> list[set[int]]:
    """For each input that marks sequences, the tokens at which it says that a sequence starts."""
    marks = [set(inputs[name].tolist()) for name in _BOUNDS if name in inputs]
    for name in ("position_ids", "seq_idx"):
        value = inputs.get(name)
        if not isinstance(value, torch.Tensor) or value.shape[-1:] != (tokens,):
            continue
        value = value.cpu().reshape(-1, tokens)
        # Positions start at 2 in RoBERTa, and an image's positions repeat on some of their axes.
        starts = value.diff() != 0 if name == "seq_idx" else value[:, 1:] == value.min()
        marks.append(set((starts.all(0).nonzero().flatten() + 1).tolist()))
    return marks


def sequence_offsets(inputs: Inputs, tokens: int) -> list[int] | None:
    """The tokens at which a single row can be cut, from 0 to `tokens`. None if it is not packed."""
    marks = _marked_starts(inputs, tokens)
    starts = sorted(set.intersection(*marks) - {0, tokens}) if marks else []
    mask: Any = inputs.get("attention_mask")
    labels: Any = inputs.get("labels")
    # The positions of padding can look like the starts of sequences.
    if not starts or (_is_by_token(mask, tokens) and mask.ndim == 2 and not mask.all()):
        return None
    if _is_by_token(labels, tokens) and "shift_labels" not in inputs:
        # A causal model predicts a sequence's first label from the sequence before it.
        is_ignored = (labels[0].cpu()[starts] == IGNORED).reshape(len(starts), -1).all(1)
        starts = list(itertools.compress(starts, is_ignored.tolist()))
        if not starts:
            raise InseparableError(f"the first label of each packed sequence is not {IGNORED}")
    return [0, *starts, tokens]


def _is_by_token(value: Any, tokens: int) -> bool:
    return isinstance(value, torch.Tensor) and value.shape[:2] == (1, tokens)


def token_cutter(name: Name, value: Any, offsets: Sequence[int]) -> Cutter:
    """Cuts an input of a single row along its tokens."""
    tokens = offsets[-1]
    if name == "logits_to_keep" and (isinstance(value, torch.Tensor) or value):
        raise InseparableError("its logits_to_keep picks tokens from all of its packed sequences")
    if not any(tensor.ndim for tensor in tensors_in(value)):
        return shared(value)
    if name == "cache_position":
        return lambda rows: value[: offsets[rows.stop] - offsets[rows.start]]
    if is_multimodal_position(name, value, 1):
        return along(value, offsets, axis=2)
    if _is_by_token(value, tokens) and (name != "attention_mask" or value.ndim == 2):
        return along(value, offsets, axis=1)
    raise InseparableError(f"its input {name} cannot be matched to its packed sequences")


def marker_cutters(inputs: Inputs, offsets: Sequence[int]) -> Cutters:
    """Rebuilds the inputs that describe packed sequences, so that they count from the cut.

    `offsets` counts the tokens of all rows in turn, as these inputs do if there are several rows.
    """
    cutters: Cutters = {}
    for name, longest in zip(_BOUNDS, _LONGEST, strict=True):
        if name in inputs:
            cutters[name], cutters[longest] = _bound_cutters(name, inputs[name], offsets)
    index = inputs.get("seq_idx")
    if isinstance(index, torch.Tensor) and index.ndim == 2 and index.numel() == offsets[-1]:
        cutters["seq_idx"] = _index_cutter(index, offsets)
    return cutters


def _bound_cutters(name: str, given: torch.Tensor, offsets: Sequence[int]) -> tuple[Cutter, Cutter]:
    bounds = sorted(set(given.tolist()))  # TRL pads the list with empty sequences
    if not set(offsets) <= set(bounds) or bounds[-1] != offsets[-1]:
        raise InseparableError(f"its {name} cannot be matched to its tokens")

    def within(rows: slice) -> list[int]:
        start, stop = offsets[rows.start], offsets[rows.stop]
        return [bound - start for bound in bounds if start <= bound <= stop]

    return (
        lambda rows: given.new_tensor(within(rows)),
        lambda rows: max(stop - start for start, stop in itertools.pairwise(within(rows))),
    )


def _index_cutter(index: torch.Tensor, offsets: Sequence[int]) -> Cutter:
    flat = along(index.flatten(), offsets)

    def cut(rows: slice) -> torch.Tensor:
        part = flat(rows).view(min(len(index), rows.stop - rows.start), -1)
        return part - part.min().clamp(min=0)  # -1 marks padding

    return cut
