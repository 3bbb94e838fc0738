"""Generation in Flan-T5-small's shape, on one CPU device, from 64 tokens to exactly 32 new ones.

docs/performance.md has the method and the figures. It exits with 1 if the target is missed.
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from harness import compare, race

import blockspread as bs
from train import CONFIG, save_model

WORKLOADS = {"1 row, greedy": (1, 1), "8 rows, greedy": (8, 1), "1 row, 4 beams": (1, 4)}
SOURCE, NEW, TARGET = 64, 32, 1.7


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
    def prepare(self) -> list[int]:
        import torch
        from transformers import T5ForConditionalGeneration, logging

        logging.set_verbosity_error()
        logging.disable_progress_bar()
        self.model = T5ForConditionalGeneration.from_pretrained(self.folder)
        self.ids = torch.from_numpy(self.ids)
        return self.step()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds, missed = parser.parse_args().rounds, False
    print("workload        tokens/s: ours  transformers  speed-up (range)   target")
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder))
        for name, (rows, beams) in WORKLOADS.items():
            makers = [partial(side, Path(folder), rows, beams) for side in (Ours, Transformers)]
            row = compare(*race(makers, rounds))
            missed |= row["ratio"] < TARGET
            print(
                f"{name:<24}{rows * NEW / row['our_seconds']:6.0f}"
                f"{rows * NEW / row['peer_seconds']:14.0f}  "
                f"{row['ratio']:.2f}x ({row['lowest']:.2f}-{row['highest']:.2f})  "
                f"{TARGET}x {'MISSED' if row['ratio'] < TARGET else 'met'}",
                flush=True,
            )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
