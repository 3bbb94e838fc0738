"""Pads rows of different lengths into one matrix."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


def mask_of(rows: Sequence[Any], side: str = "right") -> NDArray[np.bool_]:
    """[rows, longest], which is False at the padding. `side` says where the padding is."""
    lengths = np.array([len(row) for row in rows])
    mask: NDArray[np.bool_] = np.arange(lengths.max()) < lengths[:, None]
    return mask if side == "right" else mask[:, ::-1].copy()


def pad(
    rows: Sequence[Any], filler: int, side: str = "right", dtype: DTypeLike = np.int64
) -> NDArray[Any]:
    mask = mask_of(rows, side)
    padded = np.full(mask.shape, filler, dtype)
    padded[mask] = np.concatenate(rows)
    return padded
