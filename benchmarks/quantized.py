"""Quantized weights: a QLoRA step, and decoding and a prompt in Llama-3.2-1B's shape."""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import families
import numpy as np
import quantized_peers as peers
from floors import Rates, floor_seconds
from harness import Row, compare, race
from numpy.typing import NDArray

import blockspread as bs

ONE_BILLION: dict[str, Any] = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "rope_theta": 500000.0,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}
TYPES = {"int8": {"*": "int8"}, "NF4": {"*": "nf4", "lm_head": "int8"}}
# The tokens of the prompt, and the new ones.
DECODE, PROMPT = (1, 32), (128, 1)


class PeftWithBitsAndBytes(families.Peft):
    def load(self) -> Any:
        # In eval mode, bitsandbytes may repack its weights for a kernel that cannot train.
        return self.adapt(
            self.kind.from_pretrained(self.folder, device_map="cpu", use_cache=False)
        ).train()


def qlora(folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    """The float model holds the decoded weights, so all three sides compute the same loss."""
    config = families.DECODER | {"model_type": "llama"}
    with bs.init(config, quantize="nf4") as model:
        model.save_pretrained(folder / "nf4")
        model.save_pretrained(folder / "decoded", dtype="float32")
    for rows, length in (8, 256), (2, 2048):
        batch = families.text_batch(config, rows, length)
        ours = partial(families.OursWithLora, folder / "nf4", batch)
        workload = f"QLoRA, {rows} × {length:,}"
        # Each race has two sides, because three might not fit in memory.
        theirs = partial(PeftWithBitsAndBytes, folder / "nf4", batch)
        pair = race([ours, theirs], options.rounds, with_rates=True)
        floor = floor_seconds(pair[0]["rates"], rows * families.lora_flops(config, length))
        yield Row(workload, "PEFT with bitsandbytes", compare(*pair), floor, 1.5)
        floats = partial(families.OursWithLora, folder / "decoded", batch)
        pair = race([ours, floats], options.rounds)
        yield Row(workload, "ours in float32", compare(*pair), target=1 / 1.1)


class Ours(peers.Generator):
    def __init__(self, folder: Path, lengths: tuple[int, int], quantize: Any = None) -> None:
        super().__init__(folder, lengths)
        self.quantize = quantize

    def prepare(self) -> NDArray[np.float32]:
        options = {"dtype": "bfloat16", "quantize": self.quantize}
        self.model = bs.spread_on_devices(self.folder, ["cpu"], **options)
        return self.model([peers.CHECKED_IDS]).logits.numpy()[0, -1]

    def step(self) -> None:
        self.model.generate([self.ids], min_new_tokens=self.new, max_new_tokens=self.new)


def _are_alike(logits: NDArray[np.float32]) -> bool:
    """Each side rounds the weights differently. The logits of other weights correlate at 0."""
    return bool(np.corrcoef(logits)[0].min() > 0.8)


def _decode_floor(rates: list[Rates], quantize: Any) -> float:
    """Each new token reads all the weights."""
    weights = families.weights_read(ONE_BILLION, ONE_BILLION["intermediate_size"])
    head = ONE_BILLION["vocab_size"] * ONE_BILLION["hidden_size"]
    size = head + (weights - head) * (4.5 / 8 if quantize["*"] == "nf4" else 1)
    return DECODE[1] * floor_seconds(rates, 2 * weights, size)


def _race_on(
    name: str, lengths: tuple[int, int], folder: Path, targets: dict[Any, float], rounds: int
) -> Iterator[Row]:
    """`targets` has the least speed-up of each of our types over each peer."""
    makers: dict[str, Any] = {kind: partial(Ours, quantize=globs) for kind, globs in TYPES.items()}
    makers |= {"ours in bfloat16": Ours, **peers.MAKERS}
    sides = dict.fromkeys(side for pair in targets for side in pair)
    found = race(
        [partial(makers[side], folder, lengths) for side in sides],
        rounds,
        _are_alike,
        with_rates=True,
    )
    results = dict(zip(sides, found, strict=True))
    for (kind, peer), target in targets.items():
        figures = compare(results[kind], results[peer])
        # A prompt's matmuls may be in bfloat16, and then the float32 rate is no floor.
        floor = _decode_floor(found[0]["rates"], TYPES[kind]) if lengths == DECODE else None
        yield Row(f"{name}, {kind}", peer, figures, floor, target)


def one_billion(folder: Path) -> Path:
    """Saves the model, unless an earlier workload has, and returns its folder."""
    if not (folder := folder / "1b").exists():
        with bs.init(ONE_BILLION, dtype="bfloat16") as model:
            model.save_pretrained(folder, dtype="bfloat16")
    return folder


def generation(folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    folder = one_billion(folder)
    peers.convert_for_ctranslate2(folder)
    decode = {
        ("int8", "ours in bfloat16"): 1.7,
        ("int8", "CTranslate2 int8"): 1.1,
        ("NF4", "ours in bfloat16"): 2.2,
    }
    prompt = {(kind, "ours in bfloat16"): 0.9 for kind in TYPES}
    if options.llama_cpp:
        peers.convert_for_llama_cpp(folder, ONE_BILLION)
        decode["NF4", "llama.cpp Q4_0"] = 1.1
        prompt |= {("int8", "llama.cpp Q8_0"): 1.1, ("NF4", "llama.cpp Q4_0"): 1.1}
    yield from _race_on("Decode 1B", DECODE, folder, decode, 2 * options.rounds - 1)
    yield from _race_on("Prompt 1B", PROMPT, folder, prompt, 2 * options.rounds - 1)
