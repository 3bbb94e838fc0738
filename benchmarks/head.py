"""The head and its loss, with both gradients, on all the cores."""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from floors import floor_seconds
from harness import Row, compare, race

import blockspread as bs

TOKENS, HIDDEN_SIZE, VOCABULARIES = 2048, 512, (32128, 250112)
TARGET, MOST_SCRATCH = 1.4, 0.15


class Ours:
    def __init__(self, vocab_size: int) -> None:
        random = np.random.default_rng(0)
        self.hidden = random.standard_normal((TOKENS, HIDDEN_SIZE), np.float32)
        self.weight = random.standard_normal((vocab_size, HIDDEN_SIZE), np.float32)
        self.weight *= HIDDEN_SIZE**-0.5
        self.labels = random.integers(vocab_size, size=TOKENS)

    def prepare(self) -> float:
        return self.step()

    def step(self) -> float:
        loss, *_ = bs.linear_cross_entropy(self.hidden, self.weight, self.labels, return_grad=True)
        return float(loss)


class PyTorch(Ours):
    def __init__(self, vocab_size: int, chunked: bool) -> None:
        import torch

        super().__init__(vocab_size)
        self.torch = torch
        self.options = torch.nn.LinearCrossEntropyOptions() if chunked else None

    def step(self) -> float:
        torch = self.torch
        inputs = [torch.from_numpy(each).requires_grad_() for each in (self.hidden, self.weight)]
        labels = torch.from_numpy(self.labels)
        loss = torch.nn.functional.linear_cross_entropy(*inputs, labels, options=self.options)
        loss.backward()
        return loss.item()


def rows(folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    for vocab_size in VOCABULARIES:
        peers = {"PyTorch": False, "PyTorch, chunked": True}
        makers = [
            partial(Ours, vocab_size),
            *(partial(PyTorch, vocab_size, each) for each in peers.values()),
        ]
        ours, *others = race(makers, options.rounds, with_rates=True)
        floor = floor_seconds(ours["rates"], 6.0 * TOKENS * HIDDEN_SIZE * vocab_size)
        most = 4 * (
            MOST_SCRATCH * TOKENS * vocab_size + (TOKENS + vocab_size) * HIDDEN_SIZE
        )  # with the gradients
        for name, theirs in zip(peers, others, strict=True):
            targets = TARGET, most / theirs["peak_bytes"]
            yield Row(
                f"Head and loss, vocabulary of {vocab_size:,}",
                name,
                compare(ours, theirs),
                floor,
                *targets,
            )
