"""Other families: LoRA on three decoders, a BERT classifier, and a mixture of experts."""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from floors import floor_seconds
from harness import Row, compare, race

import blockspread as bs
import generate
import train
from train import Batch, race_peers

# SmolLM2-135M's shape.
DECODER = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
GEMMA3 = {"model_type": "gemma3_text", "sliding_window": 512, "query_pre_attn_scalar": 64}
LORA: dict[str, Any] = {"r": 16, "lora_alpha": 16, "target_modules": "all-linear"}
EXPERTS: dict[str, Any] = {
    "model_type": "qwen3_moe",
    "vocab_size": train.CONFIG["vocab_size"],
    "hidden_size": 512,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 256,
    "norm_topk_prob": True,
}


class OursWithLora(train.Ours):
    def load(self) -> bs.Model:
        return super().load().add_lora(**LORA)


class Peft(train.Transformers):
    def __init__(self, folder: Path, batch: Batch) -> None:
        import peft

        super().__init__(folder, batch)
        self.adapt = partial(peft.get_peft_model, peft_config=peft.LoraConfig(**LORA))

    def load(self) -> Any:
        return self.adapt(super().load())


class OursInBfloat16(OursWithLora):
    def load(self) -> bs.Model:
        return bs.load(self.folder, dtype="bfloat16").add_lora(**LORA)


class OursWithoutRounding(OursInBfloat16):
    spreading: ClassVar = {"bfloat16_matmuls": False}


class PeftInBfloat16(Peft):
    def load(self) -> Any:
        return self.adapt(self.kind.from_pretrained(self.folder, use_cache=False, dtype="bfloat16"))


def save(folder: Path, config: dict[str, Any], task: str | None = None) -> dict[str, Any]:
    """Returns the config with its defaults filled in."""
    with bs.init(config, task=task).spread_on_devices(["cpu"]) as model:
        model.save_pretrained(folder)
        return dict(model.config)


def text_batch(config: dict[str, Any], rows: int, length: int) -> Batch:
    ids = np.random.default_rng(0).integers(3, config["vocab_size"], (rows, length))
    return {"input_ids": ids, "labels": ids}


def weights_read(config: dict[str, Any], mlp_size: int) -> int:
    """The elements of a decoder's matrices that one token is multiplied by."""
    heads = config["num_attention_heads"] + config["num_key_value_heads"]
    block = 2 * heads * config["head_dim"] + 3 * mlp_size
    return int(config["hidden_size"] * (config["num_hidden_layers"] * block + config["vocab_size"]))


def attention_flops(config: dict[str, Any], length: int) -> float:
    """For one row, forward and backward. Five of Gemma 3's blocks in six have the window."""
    seen = np.arange(1, length + 1)
    pairs = (seen.sum() + 5 * seen.clip(max=config.get("sliding_window") or length).sum()) / 6
    inner = config["num_attention_heads"] * config["head_dim"]
    return float(12 * config["num_hidden_layers"] * inner * pairs)


def lora_flops(config: dict[str, Any], length: int) -> float:
    """For one row."""
    return 4 * length * weights_read(config, config["intermediate_size"]) + attention_flops(
        config, length
    )


def _lora_row(
    name: str, folder: Path, family: dict[str, Any], shape: tuple[int, int], rounds: int
) -> Row:
    config = DECODER | family
    save(folder, config)
    batch, (rows, length) = text_batch(config, *shape), shape
    ours, theirs = race(
        [partial(side, folder, batch) for side in (OursWithLora, Peft)], rounds, with_rates=True
    )
    workload = f"LoRA on {name}, {rows} × {length:,}"
    floor = floor_seconds(ours["rates"], rows * lora_flops(config, length))
    return Row(workload, "PEFT", compare(ours, theirs), floor)


def decoders(folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    measure = partial(_lora_row, folder=folder / "decoder", rounds=options.rounds)
    for shape in (8, 256), (2, 2048):
        llama = measure("Llama", family={"model_type": "llama"}, shape=shape)
        yield llama._replace(target=1.45, memory_target=0.4)
        qwen3 = measure("Qwen3", family={"model_type": "qwen3"}, shape=shape)
        yield qwen3._replace(target=0.95 * llama.figures["ratio"])
    yield measure("Gemma 3", family=GEMMA3, shape=(2, 2048))._replace(target=1.5)


def bfloat16(folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    """It means something only on a processor that has bfloat16 instructions."""
    config = save(folder := folder / "decoder", DECODER | {"model_type": "llama"})
    sides = OursInBfloat16, OursWithoutRounding, PeftInBfloat16
    makers = [partial(side, folder, text_batch(config, 8, 256)) for side in sides]
    ours, exact, theirs = race(makers, options.rounds, lambda losses: np.ptp(losses) < 0.02)
    yield Row("LoRA in bfloat16, 8 × 256", "ours with float32 matmuls", compare(ours, exact))
    yield Row("LoRA in bfloat16, 8 × 256", "PEFT in bfloat16", compare(ours, theirs))


def bert(folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    config = save(folder := folder / "bert", {"model_type": "bert"}, "sequence-classification")
    batch, random = text_batch(config, 32, 128), np.random.default_rng(0)
    lengths = random.integers(16, 129, 32)
    batch["attention_mask"] = (np.arange(128) < lengths[:, None]).astype(np.int64)
    batch["input_ids"] *= batch["attention_mask"]
    batch["labels"] = random.integers(0, 2, 32)
    hidden = config["hidden_size"]
    block = (lengths * (12 * hidden**2 + 2 * hidden * lengths)).sum()
    flops = 6.0 * config["num_hidden_layers"] * block
    peers: train.Peers = {"transformers": (partial(train.Transformers, folder, batch), 2.2, None)}
    return race_peers("Train a BERT classifier", folder, batch, flops, peers, options)


def experts(folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    save(folder := folder / "experts", EXPERTS)
    batch = text_batch(EXPERTS, 8, 256)
    active = weights_read(
        EXPERTS, EXPERTS["num_experts_per_tok"] * EXPERTS["moe_intermediate_size"]
    )
    flops = 8 * (6 * 256 * active + attention_flops(EXPERTS, 256))
    peers: train.Peers = {"transformers": (partial(train.Transformers, folder, batch), 1.6, None)}
    yield from race_peers("Train experts", folder, batch, flops, peers, options)

    makers = [partial(side, folder, 1, 1) for side in (generate.Ours, generate.Transformers)]
    ours, theirs = race(makers, 2 * options.rounds - 1, with_rates=True)
    floor = floor_seconds(ours["rates"], 2 * generate.NEW * active, 4 * generate.NEW * active)
    yield Row("Generate with experts, 1 row", "transformers", compare(ours, theirs), floor, 3)
