"""Generation in Flan-T5-small's shape, on one CPU device, from 64 tokens to exactly 32 new ones."""

import argparse
import json
import os
import types
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from floors import Rates, floor_seconds
from harness import Row, compare, race

import blockspread as bs
from train import CONFIG, transformers_class

# Rows, beams, and the target against transformers.
WORKLOADS = {"1 row": (1, 1, 3.5), "8 rows": (8, 1, 3.2), "1 row, 4 beams": (1, 4, 3.0)}
SOURCE, NEW = 64, 32


class Ours:
    def __init__(self, folder: Path, rows: int, beams: int) -> None:
        self.folder = folder
        self.ids = np.random.default_rng(0).integers(2, CONFIG["vocab_size"], (rows, SOURCE))
        self.settings = {"num_beams": beams, "min_new_tokens": NEW, "max_new_tokens": NEW}

    def prepare(self) -> list[int]:
        self.model = bs.spread_on_devices(self.folder, ["cpu"])
        return self.step()

    def step(self) -> list[int]:
        return self.model.generate(self.ids, **self.settings).tolist()


class Transformers(Ours):
    def __init__(self, folder: Path, rows: int, beams: int) -> None:
        import torch

        super().__init__(folder, rows, beams)
        self.kind, self.ids = transformers_class(folder), torch.from_numpy(self.ids)

    def prepare(self) -> list[int]:
        self.model = self.kind.from_pretrained(self.folder)
        return self.step()


class CTranslate2(Ours):
    """Its tokens are the ids, as text."""

    def __init__(self, folder: Path, rows: int, beams: int) -> None:
        import ctranslate2

        super().__init__(folder / "ctranslate2", rows, beams)
        self.kind, self.beams = ctranslate2.Translator, beams

    def prepare(self) -> list[int]:
        threads = len(os.sched_getaffinity(0))
        self.model = self.kind(str(self.folder), compute_type="float32", intra_threads=threads)
        return self.step()

    def step(self) -> list[int]:
        lengths = {"min_decoding_length": NEW, "max_decoding_length": NEW}
        sources = self.ids.astype(str).tolist()
        results = self.model.translate_batch(sources, beam_size=self.beams, **lengths)
        return [[0, *map(int, each.hypotheses[0])] for each in results]


def convert(folder: Path, quantization: str | None = None) -> None:
    from ctranslate2.converters import TransformersConverter
    from transformers import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()

    size = json.loads((folder / "config.json").read_text())["vocab_size"]
    tokens = [str(each) for each in range(size)]
    tokenizer = types.SimpleNamespace(pad_token="0", bos_token="0", eos_token="1", unk_token="2")
    tokenizer.get_vocab = lambda: {token: int(token) for token in tokens}
    tokenizer.convert_ids_to_tokens = tokens.__getitem__
    converter = TransformersConverter(str(folder))
    converter.load_tokenizer = lambda *arguments, **options: tokenizer
    converter.convert(str(folder / "ctranslate2"), quantization=quantization)


def floor(rates: list[Rates], rows: int, beams: int) -> float:
    """The least possible seconds: the encoder's GEMMs, then a read of the decoder per token."""
    hidden, inner = CONFIG["d_model"], CONFIG["num_heads"] * CONFIG["d_kv"]
    weights = CONFIG["num_layers"] * (6 * hidden * inner + 3 * hidden * CONFIG["d_ff"])
    each_token = weights + hidden * CONFIG["vocab_size"]
    tokens = floor_seconds(rates, 2 * NEW * rows * beams * each_token, 4 * NEW * each_token)
    return floor_seconds(rates, 2 * rows * SOURCE * weights) + tokens


def rows(folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    convert(folder)
    for name, (count, beams, target) in WORKLOADS.items():
        makers = [partial(side, folder, count, beams) for side in (Ours, Transformers, CTranslate2)]
        ours, first, second = race(makers, 2 * options.rounds - 1, with_rates=True)
        workload, least = f"Generate, {name}", floor(ours["rates"], count, beams)
        yield Row(workload, "transformers", compare(ours, first), least, target)
        yield Row(workload, "CTranslate2", compare(ours, second), least, 1.1)
