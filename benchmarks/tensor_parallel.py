"""Decoding one row in Llama-3.2-1B's shape on two CPU devices that share every block."""

import argparse
import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import families
import numpy as np
import quantized_peers as peers
from harness import Row, compare, race
from numpy.typing import NDArray
from quantized import DECODE, ONE_BILLION, one_billion

import blockspread as bs


class Ours(peers.Generator):
    def __init__(self, folder: Path, count: int, **options: Any) -> None:
        super().__init__(folder, DECODE)
        self.devices, self.options = ["cpu"] * count, options

    def prepare(self) -> NDArray[np.float32]:
        options = {"dtype": "bfloat16", **self.options}
        self.model = bs.spread_on_devices(self.folder, self.devices, **options)
        return self.model([peers.CHECKED_IDS]).logits.numpy()[0, -1]

    def step(self) -> None:
        self.model.generate([self.ids], min_new_tokens=self.new, max_new_tokens=self.new)


class Reading:
    """Only reads as many bytes, on all the cores. Their bandwidth changes from round to round."""

    def prepare(self) -> NDArray[np.float32]:
        weights = families.weights_read(ONE_BILLION, ONE_BILLION["intermediate_size"])
        self.matrix = np.ones((weights // 2 // 1024, 1024), np.float32)
        return np.zeros(ONE_BILLION["vocab_size"], np.float32)

    def step(self) -> None:
        for _ in range(DECODE[1]):
            self.matrix @ self.matrix[0]


def _agree(answers: NDArray[np.float32]) -> bool:
    logits = answers[:-1]  # the last side is `Reading`
    return bool(np.abs(logits - logits[0]).max() <= 1e-4 * np.abs(logits).max())


def rows(folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    side = partial(Ours, one_billion(folder))
    makers = [partial(side, 2), partial(side, 1), partial(side, 2, tensor_parallel=2), Reading]
    split, whole, shared, reading = race(makers, 2 * options.rounds - 1, _agree)
    workload, floor = "Tensor-parallel, decode 1B", statistics.median(reading["seconds"])
    yield Row(workload, "our layer split", compare(shared, split), floor, 1.7)
    yield Row(workload, "one device with all the cores", compare(shared, whole), floor)
    yield Row(workload, "only reading the weights", compare(shared, reading), floor)
