"""Finds which images, videos and audio clips belong to each row of a transformers batch.

A processor lists the items of all rows in turn, and puts placeholder tokens for each item into
`input_ids`. The model fills the placeholders in order, so they show which row an item belongs to:

    input_ids        a * * b * * * *      c d e      f * * g
    placeholders     0 to 6               none       6 to 8
    image_grid_thw   (1, 2, 4) (1, 4, 4)             (1, 2, 4)
    pixel_values     0 to 24              none       24 to 32

An item is an entry of the grid, or else of the pixels. So it can also be a tile or a frame.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ._cutters import Cutter, Cutters, Inputs, InseparableError, Name, along
from ._nested import tensors_in

# The names of each modality's inputs. The first pattern that matches decides.
_MODALITIES = {
    "video": "video|second_per_grid",
    "image": "pixel|image|grid|patches|spatial_shapes|target_sizes",
    "audio": "audio|input_features|input_values|feature_attention_mask|padding_mask",
}
# Inputs that hold the items themselves.
_CONTENT = "pixel_values|input_features|input_values|image_patches"
# Inputs that hold each item's extent along each of its axes.
_GRID = "grid_t?hw|spatial_shapes|target_sizes|image_sizes"
# Inputs that count the items of each row, or the frames of each video.
_GROUPS = ("batch_num_images", "num_frames_per_video")


def _modality(name: Name) -> str | None:
    return next((kind for kind, names in _MODALITIES.items() if re.search(names, str(name))), None)


def _named(pattern: str, inputs: Inputs) -> list[Name]:
    return [name for name in inputs if re.search(pattern, str(name))]


def _running_sum(counts: Any) -> list[int]:
    return [0, *torch.as_tensor(counts).cumsum(0).tolist()]


def _token_id(module: nn.Module, role: str) -> int | None:
    configs = {id(each.config): each.config for each in module.modules() if hasattr(each, "config")}
    found = (
        getattr(config, f"{role}_token_{suffix}", None)
        for config in configs.values()
        for suffix in ("id", "index")
    )
    return next((token for token in found if isinstance(token, int)), None)


def _placeholders(module: nn.Module, kind: str, ids: torch.Tensor) -> torch.Tensor:
    def where(role: str) -> torch.Tensor:
        token = _token_id(module, role)
        return torch.zeros_like(ids, dtype=torch.bool) if token is None else ids == token

    if kind == "audio":
        return where(kind)
    # GLM fills a video's frames into image placeholders, between two tokens that mark the video.
    image, in_video = where("image"), where("video_start").cumsum(0) > where("video_end").cumsum(0)
    return image & ~in_video if kind == "image" else (where(kind) & ~image) | (image & in_video)


class _Items:
    """The inputs of one modality."""

    def __init__(self, inputs: Inputs) -> None:
        self.inputs = inputs
        grids = [torch.as_tensor(inputs[name]) for name in _named(_GRID, inputs)]
        self._areas = next((grid.cpu().prod(1) for grid in grids if grid.ndim == 2), None)
        self.name = min(_named(_CONTENT, inputs), key=lambda name: len(str(name)))
        self._count = len(inputs[self.name] if self._areas is None else self._areas)

    def _sizes(self) -> torch.Tensor:
        """A number for each item, to which its placeholders may be proportional."""
        if self._areas is not None:
            return self._areas
        for name in _named("position_ids|features?_(attention_)?mask|padding_mask", self.inputs):
            value = self.inputs[name].cpu()
            is_real = value >= 0 if "position_ids" in str(name) else value != 0
            return is_real.reshape(len(value), -1).sum(1)
        return torch.ones(self._count, dtype=torch.int64)

    def is_padded_by_row(self, is_used: torch.Tensor) -> bool:
        """Whether the content has an entry for each row, which is blank if the row has no item."""
        content = self.inputs[self.name]
        if self._areas is not None or not isinstance(content, torch.Tensor) or is_used.all():
            return False
        return content.reshape(len(content), -1).any(1).cpu().equal(is_used)

    def offsets(self, is_placeholder: torch.Tensor, tokens: Sequence[int]) -> list[int] | None:
        """The index of each row's first item, and then the number of items."""
        before = torch.cat([torch.zeros(1, dtype=torch.int64), is_placeholder.cumsum(0)])
        rows = before[list(tokens)]
        is_used = rows.diff() > 0
        if is_used.sum() == self._count:
            return _running_sum(is_used)
        if self.is_padded_by_row(is_used):
            return list(range(len(tokens)))
        if is_used.sum() == 1:
            return _running_sum(is_used * self._count)
        counts = torch.as_tensor(self.inputs.get("batch_num_images", ())).cpu()
        if counts.sum() == self._count and (counts > 0).equal(is_used):
            return _running_sum(counts)
        # From here on, a place is given as the number of placeholders before it.
        runs = sorted({*before[:-1][~is_placeholder].tolist(), *rows.tolist()})
        items = runs if len(runs) == self._count + 1 else self._proportional_bounds(runs)
        return _indices(rows.tolist(), items)

    def _proportional_bounds(self, runs: list[int]) -> list[int]:
        """Shares the placeholders among the items by size. Empty unless they fit exactly."""
        sizes, total = _running_sum(self._sizes()), runs[-1]
        if len(sizes) != self._count + 1 or not sizes[-1]:
            return []
        if any(size * total % sizes[-1] for size in sizes):
            return []
        bounds = [size * total // sizes[-1] for size in sizes]
        # Either a run holds whole items, such as tiles, or an item has whole runs, such as frames.
        return bounds if {*runs} <= {*bounds} or {*bounds} <= {*runs} else []

    def cutter(self, name: Name, offsets: list[int]) -> Cutter | None:
        """Cuts an input that has an entry for each item, group of items, or part of an item."""
        value = self.inputs[name]
        if name in _GROUPS:
            groups = _running_sum(value)
            found = range(len(groups)) if groups == offsets else _indices(offsets, groups)
            return along(value, found) if found else None
        if name == "pixel_values_local" and "num_local_patches" in self.inputs:
            parts = _running_sum(self.inputs["num_local_patches"])
        elif len(value) == self._count:
            return along(value, offsets)
        elif self._areas is not None and isinstance(value, torch.Tensor):
            parts = _running_sum(self._areas)
        else:
            return None
        # MiniCPM lays the patches side by side, in a single strip of pixels.
        is_strip = name == self.name and len(value) == 1 and value.ndim == 4
        axis, width = (3, value.shape[2]) if is_strip else (0, 1)
        if len(parts) != self._count + 1 or value.shape[axis] != parts[-1] * width:
            return None
        return along(value, [parts[item] * width for item in offsets], axis)


def _indices(wanted: list[int], bounds: list[int]) -> list[int] | None:
    index = {bound: at for at, bound in enumerate(bounds)}
    return [index[bound] for bound in wanted] if {*wanted} <= index.keys() else None


def _unless_empty(cutter: Cutter, placeholders: list[int]) -> Cutter:
    """Models take None for a modality that is absent, and most fail on an empty tensor."""

    def cut(rows: slice) -> Any:
        part = cutter(rows) if placeholders[rows.start] < placeholders[rows.stop] else ()
        return part if len(part) else None

    return cut


def _modalities(inputs: Inputs) -> Iterator[tuple[str, Inputs]]:
    kinds = {
        name: _modality(name)
        for name, value in inputs.items()
        if isinstance(value, list | tuple) or getattr(value, "ndim", 0)
    }
    for kind in _MODALITIES:
        members = {name: inputs[name] for name in kinds if kinds[name] == kind}
        if _named(f"{_CONTENT}|grid_thw", members):
            yield kind, members


def _unmatched(name: Name) -> InseparableError:
    return InseparableError(f"its {name} cannot be matched to its rows")


def media_cutters(module: nn.Module, inputs: Inputs, tokens: Sequence[int]) -> Cutters:
    """Cuts the media inputs, except where they simply have an entry for each row.

    `tokens` has the offset of each row in the flattened `input_ids`, and then their length.
    """
    if any(True for _ in tensors_in(inputs.get("mm_encoder_outputs"))):
        raise _unmatched("mm_encoder_outputs")
    cutters: Cutters = {}
    for kind, members in _modalities(inputs):
        is_placeholder = _find_placeholders(module, kind, inputs, tokens[-1])
        contents = _named(f"{_CONTENT}|grid_thw", members)
        if is_placeholder is None or not _named(_CONTENT, members):
            is_hidden = "inputs_embeds" in inputs and _token_id(module, kind) is not None
            for name in contents:
                if is_hidden or len(members[name]) != len(tokens) - 1:
                    raise _unmatched(name)
            continue
        items, before = (
            _Items(members),
            torch.tensor(_running_sum(is_placeholder))[list(tokens)].tolist(),
        )
        offsets = items.offsets(is_placeholder, tokens)
        if offsets is None:
            raise _unmatched(items.name)
        for name in members:
            if (cutter := items.cutter(name, offsets)) is None:
                raise _unmatched(name)
            # Without a grid, even an empty grid, Qwen2-VL gives padding other positions.
            is_kept = str(name).endswith("grid_thw")
            cutters[name] = cutter if is_kept else _unless_empty(cutter, before)
    return cutters


def _find_placeholders(
    module: nn.Module, kind: str, inputs: Inputs, tokens: int
) -> torch.Tensor | None:
    ids = inputs.get("input_ids")
    # A model with cross-attention does not fill placeholders. Each row attends to its own images.
    if not isinstance(ids, torch.Tensor) or "cross_attention_mask" in inputs:
        return None
    if ids.numel() != tokens or all(_token_id(module, role) is None for role in (kind, "image")):
        return None
    found = _placeholders(module, kind, ids.flatten().cpu())
    return found if found.any() else None
