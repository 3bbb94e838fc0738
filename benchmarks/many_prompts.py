"""Greedy answers to 200 prompts in SmolLM2-135M's shape, on two CPU devices.

Prompts and answers have unlike lengths, which do not depend on each other. Random weights never
choose an end id, so each prompt has its own `max_new_tokens`. A peer runs each batch to its longest
answer, and cuts the others.
"""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import families
import numpy as np
from floors import Rates, floor_seconds
from harness import Row, compare, race
from numpy.typing import NDArray

import blockspread as bs
from train import transformers_class

CONFIG: dict[str, Any] = families.DECODER | {"model_type": "llama"}
PROMPTS, BATCH = 200, 16
# The medians of log-normal lengths, and the longest.
PROMPT, LONGEST_PROMPT, ANSWER, LONGEST_ANSWER = 48, 256, 32, 128


def workload(count: int) -> tuple[list[NDArray[np.int64]], NDArray[np.int64]]:
    """The prompts, and the length of each one's answer."""
    generator = np.random.default_rng(0)
    lengths, answers = (
        generator.lognormal(np.log(median), 0.7, count).clip(4, most).astype(np.int64)
        for median, most in ((PROMPT, LONGEST_PROMPT), (ANSWER, LONGEST_ANSWER))
    )
    return [generator.integers(3, CONFIG["vocab_size"], length) for length in lengths], answers


class Ours:
    def __init__(self, folder: Path, count: int) -> None:
        self.folder = folder
        self.prompts, self.limits = workload(count)

    def load(self) -> Any:
        return bs.spread_on_devices(self.folder, ["cpu", "cpu"])

    def answer(self, prompts: list[NDArray[np.int64]], limits: NDArray[np.int64]) -> list[Any]:
        settings = {"max_new_tokens": limits, "eos_token_id": [], "progress": False}
        return list(self.model.generate_batch(prompts, **settings))

    def prepare(self) -> list[Any]:
        """This also warms up, so that no whole round has to."""
        self.model = self.load()
        prompts = self.prompts[:BATCH]
        return self.answer(prompts, np.full(len(prompts), 4))

    def step(self) -> list[Any]:
        return self.answer(self.prompts, self.limits)


class InBatches(Ours):
    """Our `generate`, in batches that are sorted by the prompts' lengths."""

    def order(self, prompts: list[NDArray[np.int64]], limits: NDArray[np.int64]) -> NDArray[Any]:
        return np.argsort([len(each) for each in prompts], kind="stable")

    def generate(self, ids: NDArray[np.int64], mask: NDArray[np.int64], new: int) -> Any:
        return self.model.generate(ids, mask, max_new_tokens=new, eos_token_id=[]).tolist()

    def answer(self, prompts: list[NDArray[np.int64]], limits: NDArray[np.int64]) -> list[Any]:
        answers: list[Any] = [None] * len(prompts)
        for batch in np.split(self.order(prompts, limits), range(BATCH, len(prompts), BATCH)):
            width = max(len(prompts[index]) for index in batch)
            ids = np.stack([np.pad(prompts[at], (width - len(prompts[at]), 0)) for at in batch])
            found = self.generate(ids, (ids > 0).astype(np.int64), int(limits[batch].max()))
            for index, row in zip(batch, found, strict=True):
                answers[index] = row[width : width + limits[index]]
        return answers


class InBatchesByAnswer(InBatches):
    """It sorts by the answers' lengths, which a real caller would not know."""

    def order(self, prompts: list[NDArray[np.int64]], limits: NDArray[np.int64]) -> NDArray[Any]:
        return np.argsort(limits, kind="stable")


class Transformers(InBatches):
    def __init__(self, folder: Path, count: int) -> None:
        import torch

        super().__init__(folder, count)
        self.kind, self.tensor = transformers_class(folder), torch.from_numpy

    def load(self) -> Any:
        model = self.kind.from_pretrained(self.folder)
        model.generation_config.update(eos_token_id=None, pad_token_id=0)
        return model

    def generate(self, ids: NDArray[np.int64], mask: NDArray[np.int64], new: int) -> Any:
        inputs = {"input_ids": self.tensor(ids), "attention_mask": self.tensor(mask)}
        return self.model.generate(**inputs, max_new_tokens=new).tolist()


def floor(rates: list[Rates], count: int) -> float:
    """The least possible seconds: every token's GEMMs, with the head only for the new tokens."""
    prompts, limits = workload(count)
    weights = families.weights_read(CONFIG, CONFIG["intermediate_size"])
    blocks = weights - CONFIG["hidden_size"] * CONFIG["vocab_size"]
    return floor_seconds(
        rates, 2 * ((sum(map(len, prompts)) - count) * blocks + limits.sum() * weights)
    )


def rows(folder: Path, options: argparse.Namespace, count: int = PROMPTS) -> Iterator[Row]:
    folder /= "many prompts"
    families.save(folder, CONFIG)
    sides = (Ours, Transformers, InBatches, InBatchesByAnswer)
    makers = [partial(side, folder, count) for side in sides]
    ours, transformers, by_prompt, by_answer = race(
        makers, options.rounds, warm_ups=0, with_rates=True
    )
    name, least = "Many prompts", floor(ours["rates"], count)
    yield Row(name, "transformers, batches of 16", compare(ours, transformers), least, 3.0, 1.0)
    yield Row(name, "our generate, batches of 16", compare(ours, by_prompt), least, 1.3, 1.0)
    yield Row(name, "the same, sorted by answer", compare(ours, by_answer), least)
