"""Loads a random Llama-3-8B as NF4 on two CPU devices, takes a LoRA step, and generates.

It needs 16 GB of disk, and exits with 1 if the peak resident size reaches 8 GiB.
"""

import argparse
import multiprocessing
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import memory

import blockspread as bs

CONFIG = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
}
ROWS, LENGTH, NEW, MOST_BYTES = 2, 128, 16, 8 * 2**30


def save(folder: Path) -> None:
    bs.init(CONFIG, dtype="bfloat16").save_pretrained(folder, dtype="bfloat16")


def run(folder: Path) -> None:
    last = time.perf_counter()

    def report(stage: str) -> None:
        nonlocal last
        seconds, last = time.perf_counter() - last, time.perf_counter()
        print(f"| {stage} | {seconds:.1f} | {memory('VmHWM') / 2**30:.2f} |", flush=True)

    print("| Stage | Seconds | Peak resident size so far, GiB |\n|---|---|---|")
    model = bs.load(folder, dtype="bfloat16", quantize="nf4").spread_on_devices(["cpu", "cpu"])
    report("Load and quantize")
    model.add_lora(r=16, target_modules="all-linear").gradient_checkpointing_enable()
    optimizer = bs.AdamW(model, lr=1e-4)
    ids = np.random.default_rng(0).integers(0, model.config["vocab_size"], (ROWS, LENGTH))
    loss = float(model.forward_backward(ids, labels=ids).loss)
    optimizer.step()
    report(f"A LoRA step on {ROWS} × {LENGTH} tokens, with a loss of {loss:.2f}")
    model.generate(ids[:1, :4], min_new_tokens=NEW, max_new_tokens=NEW)
    report(f"Generate {NEW} tokens")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="keep the checkpoint here, for the next run")
    with tempfile.TemporaryDirectory() as temporary:
        folder = parser.parse_args().folder or Path(temporary)
        if not (folder / "config.json").exists():
            with multiprocessing.get_context("spawn").Pool(1) as pool:  # its memory is not counted
                pool.apply(save, [folder])
        run(folder)
    return int(memory("VmHWM") >= MOST_BYTES)


if __name__ == "__main__":
    sys.exit(main())
