"""A training step (forward, backward and AdamW, with dropout) in Flan-T5-small's shape.

docs/performance.md has the method and the figures. It exits with 1 if a CPU target is missed.
"""

import argparse
import json
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from harness import compare, race, sgemm_rate
from numpy.typing import NDArray
from safetensors.numpy import save_file

import blockspread as bs

CONFIG: dict[str, Any] = {
    "model_type": "t5",
    "vocab_size": 32128,
    "d_model": 512,
    "d_ff": 1024,
    "d_kv": 64,
    "num_heads": 6,
    "num_layers": 8,
    "feed_forward_proj": "gated-gelu",
    "tie_word_embeddings": False,
    "dropout_rate": 0.1,
    "decoder_start_token_id": 0,
}
ROWS, LENGTH = 16, 128
TARGETS = {("train", "naive"): 1.5, ("train", "transformers"): 1.3}

Batch = dict[str, NDArray[np.int64]]


def make_batch(shortest: int) -> Batch:
    random = np.random.default_rng(0)
    ids, labels = random.integers(2, CONFIG["vocab_size"], (2, ROWS, LENGTH))
    source, target = np.arange(LENGTH) < random.integers(shortest, LENGTH + 1, (2, ROWS, 1))
    return {
        "input_ids": ids * source,
        "attention_mask": source.astype(np.int64),
        "labels": np.where(target, labels, -100),
    }


def product_flops(batch: Batch) -> float:
    """The arithmetic in the step's matrix products, padding left out."""
    source, target = batch["attention_mask"].sum(1), (batch["labels"] >= 0).sum(1)
    width, inner = CONFIG["d_model"], CONFIG["num_heads"] * CONFIG["d_kv"]
    block = 4 * width * inner + 3 * width * CONFIG["d_ff"]
    linear = (source + target) * (block + 2 * width * inner)
    attention = 2 * inner * (source**2 + target**2 / 2 + source * target)
    head = target * width * CONFIG["vocab_size"]
    return float(6 * (CONFIG["num_layers"] * (linear + attention) + head).sum())


def save_model(folder: Path) -> None:
    with bs.init(CONFIG).spread_on_devices(["cpu"]) as model:
        weights = {k: v for k, v in model.state_dict().items() if "embed_tokens" not in k}
    weights["lm_head.weight"] *= CONFIG["d_model"] ** -0.5  # logits of a trained model's size
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(CONFIG))


class Ours:
    def __init__(self, folder: Path, batch: Batch, devices: list[str], **options: Any) -> None:
        self.folder, self.batch, self.devices, self.options = folder, batch, devices, options

    def prepare(self) -> float:
        self.model = bs.spread_on_devices(self.folder, self.devices)
        self.optimizer = bs.AdamW(self.model, lr=1e-4)
        loss = self.model.forward_backward(**self.batch, **self.options).loss
        self.model.train(seed=0).zero_grad()
        return float(loss)

    def step(self) -> None:
        self.model.forward_backward(**self.batch, **self.options)
        self.optimizer.step()
        self.optimizer.zero_grad()


class Transformers:
    """On all the cores or on one GPU, with its default attention, no cache, and fused AdamW."""

    def __init__(self, folder: Path, batch: Batch, device: str, compiled: bool) -> None:
        import torch
        from transformers import T5ForConditionalGeneration, logging

        logging.set_verbosity_error()
        logging.disable_progress_bar()
        self.torch, self.compiled = torch, compiled
        self.load = lambda: T5ForConditionalGeneration.from_pretrained(folder).to(device)
        self.batch = {name: torch.from_numpy(array).to(device) for name, array in batch.items()}

    def prepare(self) -> float:
        model = self.load()
        with self.torch.no_grad():
            loss = model(**self.batch, use_cache=False).loss.item()
        self.optimizer = self.torch.optim.AdamW(model.train().parameters(), lr=1e-4, fused=True)
        self.model = self.torch.compile(model) if self.compiled else model
        return loss

    def step(self) -> None:
        loss = self.model(**self.batch, use_cache=False).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        loss.item()  # waits for a GPU


def run(folder: Path, workload: str, options: argparse.Namespace) -> list[dict[str, Any]]:
    batch, devices = make_batch(LENGTH if workload == "train" else 16), options.devices.split(",")
    peer = partial(Transformers, folder, batch, devices[0])
    peers = {"transformers": partial(peer, compiled=False)}
    if workload == "train":
        peers["naive"] = partial(Ours, folder, batch, devices, schedule="naive", micro_batches=1)
    if options.compile:
        peers["torch.compile"] = partial(peer, compiled=True)
    ours, *others = race([partial(Ours, folder, batch, devices), *peers.values()], options.rounds)
    floor = None if "cuda" in options.devices else product_flops(batch) / sgemm_rate()
    return [
        {"workload": workload, "peer": name, **compare(ours, theirs), "floor_seconds": floor}
        for name, theirs in zip(peers, others, strict=True)
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", default="cpu,cpu")
    parser.add_argument(
        "--workloads", nargs="+", choices=["train", "ragged"], default=["train", "ragged"]
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--compile", action="store_true", help="also race torch.compile (slow)")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options = parser.parse_args()

    rows, missed = [], False
    print("workload peer            ours    peer   floor  speed-up (range)     host memory  target")
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder))
        for workload in options.workloads:
            for row in run(Path(folder), workload, options):
                floor = row["floor_seconds"]
                target = TARGETS.get((workload, row["peer"])) if floor else None
                met = target is None or row["ratio"] >= target
                print(
                    f"{workload:<9}{row['peer']:<13}"
                    f"{row['our_seconds']:6.2f}s {row['peer_seconds']:6.2f}s "
                    f"{f'{floor:.2f}s' if floor else '':>7}  "
                    f"{row['ratio']:.2f}x ({row['lowest']:.2f}-{row['highest']:.2f})  "
                    f"{row['our_bytes'] / 2**30:.2f} / {row['peer_bytes'] / 2**30:.2f} GiB  "
                    + (f"{target}x {'met' if met else 'MISSED'}" if target else ""),
                    flush=True,
                )
                rows.append(row)
                missed |= not met
    if options.json:
        options.json.write_text(json.dumps(rows, indent=2))
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
