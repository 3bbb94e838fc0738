"""Finds which images, videos and audio clips belong to each row of a transformers batch.

A processor lists the items of all rows in turn, and puts placeholder tokens for each item into
`input_ids`. The model fills the placeholders in order, so they show which row an item belongs to:

                     first row              second row   third row
    input_ids        a * * b * * * *        c d e        f * * g
    image_grid_thw   (1, 2, 4), (1, 4, 4)                (1, 2, 4)
    pixel_values     patches 0 to 23                     patches 24 to 31

An item is an entry of the grid, or else of the pixels. So it can also be a tile or a frame.
"""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from .._nested import tensors_in
from . import _placeholders
from ._cutters import Cutter, Cutters, Inputs, InseparableError, Name, along
from ._placeholders import Placeholders

# The names of each modality's inputs. The first pattern that matches decides.
_MODALITIES = {
    "video": "video|second_per_grid",
    "image": "pixel|image|grid|patches|spatial_shapes|target_sizes",
    "audio": "audio|input_features|input_values|feature_attention_mask|padding_mask",
}
# Inputs that hold the items themselves. A vision tower, which takes no text, has only the grid.
_CONTENT = "pixel_values|image_patches|input_features|input_values|^grid_thw"
# Inputs that hold each item's extent along each of its axes.
_GRID = "grid_t?hw|spatial_shapes|target_sizes|image_sizes"
# Inputs that mark the padding of each item.
_PADDING = "position_ids|features?_(attention_)?mask|padding_mask"
# Inputs that count the images of each row, or the frames of each video.
_GROUPS = ("batch_num_images", "num_frames_per_video")


def _named(pattern: str, names: Iterable[Name]) -> list[str]:
    return [name for name in names if isinstance(name, str) and re.search(pattern, name)]


def _on_host(value: Any) -> Any:
    return value.cpu() if isinstance(value, torch.Tensor) else value


def _running_sum(counts: Iterable[Any]) -> list[int]:
    return [0, *itertools.accumulate(map(int, _on_host(counts)))]


def _indices(wanted: list[int], offsets: list[int]) -> list[int] | None:
    """Where each wanted offset is among `offsets`. None if any is missing."""
    index = {offset: at for at, offset in enumerate(offsets)}
    return [index[offset] for offset in wanted] if {*wanted} <= index.keys() else None


def _unmatched(name: Name) -> InseparableError:
    return InseparableError(f"its {name} cannot be matched to its rows")


class _Items:
    """The inputs of one modality."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs, self._content = inputs, min(_named(_CONTENT, inputs), key=len)
        grid = next((_on_host(inputs[name]) for name in _named(_GRID, inputs)), ())
        self._areas = [int(torch.as_tensor(extents).prod()) for extents in grid]
        self._count = len(self._areas or inputs[self._content])

    def cutters(self, placeholders: Placeholders) -> Cutters:
        offsets = self._row_offsets(placeholders)
        if offsets is None:
            raise _unmatched(self._content)
        cutters = {name: self._cutter(name, offsets) for name in self._inputs}
        # A grid stays even if it is empty, since Qwen2-VL gives padding other positions without it.
        grids = _named("grid_thw", cutters)
        return {
            name: cutter if name in grids else _none_if_absent(cutter, placeholders)
            for name, cutter in cutters.items()
        }

    def _row_offsets(self, placeholders: Placeholders) -> list[int] | None:
        """The index of each row's first item, and then the number of items."""
        is_used = placeholders.is_used
        if sum(is_used) == self._count:
            return _running_sum(is_used)
        if self._is_padded_by_row(is_used):
            return list(range(len(is_used) + 1))
        if sum(is_used) == 1:
            return _running_sum(used * self._count for used in is_used)
        counts = _on_host(self._inputs.get("batch_num_images", ()))
        if sum(counts) == self._count and [count > 0 for count in counts] == is_used:
            return _running_sum(counts)
        if len(placeholders.runs) == self._count + 1:
            return _indices(placeholders.rows, placeholders.runs)
        return _indices(placeholders.rows, self._shares(placeholders.runs))

    def _is_padded_by_row(self, is_used: list[bool]) -> bool:
        """Whether there is an entry for each row, which is blank if the row has no item."""
        content = self._inputs[self._content]
        if self._areas or len(content) != len(is_used) or not isinstance(content, torch.Tensor):
            return False
        return content.reshape(len(content), -1).any(1).tolist() == is_used

    def _sizes(self) -> Iterable[int]:
        if self._areas:
            return self._areas
        for name in _named(_PADDING, self._inputs):
            marks = torch.as_tensor(self._inputs[name])
            is_real = marks >= 0 if "position_ids" in name else marks != 0
            return is_real.reshape(len(marks), -1).sum(1)
        return [1] * self._count

    def _shares(self, runs: list[int]) -> list[int]:
        """Shares out the placeholders by the items' sizes. Returns offsets, if they fit exactly."""
        sizes, total = _running_sum(self._sizes()), runs[-1]
        if len(sizes) != self._count + 1 or not sizes[-1]:
            return []
        offsets, remainders = zip(*(divmod(size * total, sizes[-1]) for size in sizes), strict=True)
        # Either a run holds whole items, such as tiles, or an item has whole runs, such as frames.
        is_nested = {*runs} <= {*offsets} or {*offsets} <= {*runs}
        return list(offsets) if is_nested and not any(remainders) else []

    def _cutter(self, name: Name, offsets: list[int]) -> Cutter:
        """Cuts an input that has an entry for each group of items, item, or part of an item."""
        value = self._inputs[name]
        if name in _GROUPS:
            groups = _running_sum(value)
            by_row = range(len(groups)) if groups == offsets else _indices(offsets, groups)
            if by_row is None:
                raise _unmatched(name)
            return along(value, by_row)
        if name == "pixel_values_local" and "num_local_patches" in self._inputs:
            parts = _running_sum(self._inputs["num_local_patches"])
        elif len(value) == self._count:
            return along(value, offsets)
        else:
            parts = _running_sum(self._areas)
        # MiniCPM lays all patches side by side, in a single strip of pixels.
        is_strip = "target_sizes" in self._inputs and getattr(value, "ndim", 0) == 4
        axis, width, length = (3, *value.shape[2:]) if is_strip else (0, 1, len(value))
        if len(parts) != self._count + 1 or length != parts[-1] * width:
            raise _unmatched(name)
        return along(value, [parts[item] * width for item in offsets], axis)


def _none_if_absent(cutter: Cutter, placeholders: Placeholders) -> Cutter:
    """Models take None for a modality that is absent, and most fail on an empty tensor."""
    is_used = placeholders.is_used

    def cut(rows: slice) -> Any:
        part = cutter(rows)
        return part if any(is_used[rows]) and len(part) else None

    return cut


def _by_modality(inputs: Inputs) -> dict[str, Inputs]:
    left = {
        name: value
        for name, value in inputs.items()
        if (isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0) and len(value)
    }
    found: dict[str, Inputs] = {
        modality: {name: left.pop(name) for name in _named(pattern, left)}
        for modality, pattern in _MODALITIES.items()
    }
    return {modality: members for modality, members in found.items() if _named(_CONTENT, members)}


def media_cutters(module: nn.Module, inputs: Inputs, offsets: Sequence[int]) -> Cutters:
    """Cuts the media that fill placeholders. Other media must have an entry for each row.

    `offsets` has the first token of each row in the flattened `input_ids`, and then the end.
    """
    if list(tensors_in(inputs.get("mm_encoder_outputs"))):
        raise _unmatched("mm_encoder_outputs")
    media, ids = _by_modality(inputs), inputs.get("input_ids")
    has_ids = isinstance(ids, torch.Tensor) and ids.numel() == offsets[-1]
    has_text = has_ids or "inputs_embeds" in inputs
    # With cross-attention nothing is filled in, and each row attends to its own images.
    may_fill = media and has_text and "cross_attention_mask" not in inputs
    special = _placeholders.token_ids(module) if may_fill else {}
    cutters: Cutters = {}
    for modality, members in media.items():
        found = _placeholders.find(modality, ids, special, offsets) if special and has_ids else None
        if found is not None:
            cutters |= _Items(members).cutters(found)
            continue
        for name in _named(_CONTENT, members):
            if len(members[name]) != len(offsets) - 1 or (modality in special and not has_ids):
                raise _unmatched(name)
    return cutters
