"""Pipelines an ordinary call of a module."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Pipelining:
    micro_batches: int
    split: Any = None


def from_options(micro_batches: Any, split: Any) -> Pipelining | None:
    """Checks the options of `spread_on_devices`."""
    return None if micro_batches is None and split is None else Pipelining(micro_batches, split)
