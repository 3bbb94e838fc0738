"""Whether ten times the batch, or the length, costs more time or memory than it should."""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from harness import Row, compare, race

import train
from train import CONFIG, Batch, Ours, gemm_flops

ROWS, LENGTH = 2, 64
# Slightly below 1, to allow for the noise of a round.
TARGET = 0.95
MEMORY_TARGET = 1.5


def make_batch(rows: int, length: int) -> Batch:
    ids = np.random.default_rng(0).integers(2, CONFIG["vocab_size"], (rows, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": ids}


class Pass(Ours):
    """Forward and backward. The memory is what the library counts beyond weights and gradients."""

    def prepare(self) -> float:
        super().prepare()
        return 0.0

    def step(self) -> None:
        self.model.forward_backward(**self.batch, **self.options)
        lasting = sum(own["weights"] + own["gradients"] for own in self.model.plan.memory.values())
        self.counted_bytes = sum(self.model.peak_bytes().values()) - lasting


def _against(base: dict[str, Any], times: float, memory: float) -> dict[str, Any]:
    """The base's figures, scaled to stand as the peer."""
    seconds = [times * each for each in base["seconds"]]
    return {"seconds": seconds, "peak_bytes": memory * base["peak_bytes"]}


def _batch_row(name: str, batch: Batch, base: dict[str, Any], large: dict[str, Any]) -> Row:
    peer = "{} × {} tokens: 10 × its time, and its memory".format(*batch["labels"].shape)
    return Row(name, peer, compare(large, _against(base, 10, 1)), None, TARGET, MEMORY_TARGET)


def _from_a_small_batch(folder: Path, rounds: int) -> Iterator[Row]:
    """Its two rows are two micro-batches, each far smaller than the default's bound."""
    small, longer = make_batch(ROWS, LENGTH), make_batch(ROWS, 10 * LENGTH)
    larger = partial(Pass, folder, make_batch(10 * ROWS, LENGTH))
    makers = [partial(Pass, folder, small), larger, partial(larger, micro_batches=10 * ROWS)]
    base, default, by_row, long = race([*makers, partial(Pass, folder, longer)], rounds)
    yield _batch_row("Ten times the batch", small, base, default)
    yield _batch_row("Ten times the batch, a row at a time", small, base, by_row)
    growth = gemm_flops(longer) / gemm_flops(small)
    peer = f"{ROWS} × {LENGTH} tokens: {growth:.1f} × its time, 10 × its memory"
    figures = compare(long, _against(base, growth, 10))
    yield Row("Ten times the length", peer, figures, None, TARGET, 1.0)


def _from_a_full_pipeline(folder: Path, rounds: int) -> Row:
    batches = [make_batch(times * train.ROWS, train.LENGTH) for times in (1, 10)]
    base, large = race([partial(Pass, folder, batch) for batch in batches], rounds)
    return _batch_row("Ten times the Train batch", batches[0], base, large)


def rows(folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    yield from _from_a_small_batch(folder, options.rounds)
    yield _from_a_full_pipeline(folder, options.rounds)
