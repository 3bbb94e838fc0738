"""One prompt of 1,024 tokens in Llama-3.2-1B's shape, on a layer split over two CPU devices."""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from harness import Row, compare, race
from numpy.typing import NDArray
from quantized import ONE_BILLION, one_billion

import blockspread as bs

LENGTH = 1024


class Ours:
    def __init__(self, folder: Path, workload: bs.Workload | None, chunk_size: int | None) -> None:
        self.folder, self.workload, self.chunk_size = folder, workload, chunk_size
        self.ids = np.random.default_rng(0).integers(3, ONE_BILLION["vocab_size"], (1, LENGTH))

    def prepare(self) -> NDArray[np.float32]:
        """The sides are compared with float32 matmuls, whose rounding is far smaller."""
        self.model = bs.load(self.folder, dtype="bfloat16")
        self.model.spread_on_devices(["cpu"] * 2, workload=self.workload, bfloat16_matmuls=False)
        logits = self.step()
        self.model.spread_on_devices(["cpu"] * 2, workload=self.workload)
        return logits

    def step(self) -> NDArray[np.float32]:
        output = self.model.generate(
            self.ids,
            max_new_tokens=1,
            prefill_chunk_size=self.chunk_size,
            return_dict_in_generate=True,
            output_logits=True,
        )
        return output.logits[0].numpy()[0]


def _agree(logits: NDArray[np.float32]) -> bool:
    return bool(np.abs(logits - logits[0]).max() <= 1e-4 * np.abs(logits).max())


def rows(folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    """Without a workload the model is placed for training, where the head costs several blocks."""
    side = partial(Ours, one_billion(folder))
    work = bs.Workload(1, LENGTH, optimizer=None, max_new_tokens=1)
    makers = [partial(side, work, LENGTH), partial(side, work, None), partial(side, None, None)]
    whole, planned, usual = race(makers, options.rounds, _agree)
    name, peer = "Prompt 1B, 1,024 tokens", "ours in one chunk"
    yield Row(name, peer, compare(planned, whole), target=1.6)
    yield Row(f"{name}, placed without a workload", peer, compare(usual, whole))
