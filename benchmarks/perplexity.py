"""Prints a published model's perplexity and size with each type of weights."""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import blockspread as bs

TWICE = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
TYPES = {
    "bfloat16": None,
    "int8": "int8",
    "int8, with the embedding and head": {"*": "int8"},
    "NF4": "nf4",
    "NF4 with double quantization": TWICE,
    "NF4, with an int8 embedding and head": {"*": "nf4", "lm_head": "int8"},
    "NF4, with the embedding and head": {"*": "nf4"},
    "FP4": "fp4",
}
ROWS, LENGTH = 16, 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="by default, the topics of Python's help()")
    options = parser.parse_args()
    text = options.text.read_text() if options.text else "\n".join(topics.values())
    ids = np.array(bs.load_tokenizer(options.model).encode(text))
    # Rows from all over the text, which do not overlap.
    rows = ids[: len(ids) // ROWS * ROWS].reshape(ROWS, -1)[:, :LENGTH]

    print("| Weights | MiB | Perplexity |\n|---|---|---|")
    for name, quantize in TYPES.items():
        with bs.spread_on_devices(
            options.model, ["cpu"], dtype="bfloat16", quantize=quantize
        ) as model:
            size = sum(model.peak_bytes().values())
            loss = float(model(rows, labels=rows, return_logits=False).loss)
        print(f"| {name} | {size / 2**20:.0f} | {math.exp(loss):.2f} |", flush=True)


if __name__ == "__main__":
    main()
