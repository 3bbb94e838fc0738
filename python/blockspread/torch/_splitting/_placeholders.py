"""Finds the tokens of `input_ids` that a transformers model replaces with media features."""

import dataclasses
import itertools
from collections.abc import Sequence

import torch
from torch import nn

_ROLES = ("image", "video", "audio", "video_start", "video_end")


@dataclasses.dataclass(frozen=True)
class Placeholders:
    """The placeholders of one modality. Each offset counts the placeholders before some point."""

    # The offset of each row, and then the total.
    rows: list[int]
    # The offset of each unbroken run of placeholders, and then the total.
    runs: list[int]

    @property
    def is_used(self) -> list[bool]:
        """Whether each row has any placeholders."""
        return [start < stop for start, stop in itertools.pairwise(self.rows)]


def token_ids(module: nn.Module) -> dict[str, int]:
    """The special tokens that the module's configs name. The outermost config decides."""
    configs = {id(each.config): each.config for each in module.modules() if hasattr(each, "config")}
    found: dict[str, int] = {}
    for config, role, suffix in itertools.product(configs.values(), _ROLES, ("id", "index")):
        if isinstance(token := getattr(config, f"{role}_token_{suffix}", None), int):
            found.setdefault(role, token)
    return found


def find(
    modality: str, input_ids: torch.Tensor, special: dict[str, int], offsets: Sequence[int]
) -> Placeholders | None:
    """`offsets` has the first token of each row in the flattened `input_ids`, and then the end."""
    ids = input_ids.flatten().cpu()
    nowhere = torch.zeros_like(ids, dtype=torch.bool)
    at = {role: ids == special[role] if role in special else nowhere for role in _ROLES}
    # GLM gives a video's frames the placeholder of images, between two tokens that mark the video.
    frames = at["image"] & (at["video_start"].cumsum(0) > at["video_end"].cumsum(0))
    at |= {"image": at["image"] & ~frames, "video": (at["video"] & ~at["image"]) | frames}

    before = nn.functional.pad(at[modality].cumsum(0), (1, 0))
    rows = before[list(offsets)].tolist()
    runs = sorted({*rows, *before[:-1][~at[modality]].tolist()})
    return Placeholders(rows, runs) if rows[-1] else None
