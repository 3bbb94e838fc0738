"""The forward and backward pass of transformers' own module, in Flan-T5-small's shape.

docs/performance.md has the method and the figures. It exits with 1 if a target is missed.
"""

import argparse
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

from harness import compare, race

import blockspread as bs
from train import CONFIG, LENGTH, make_batch, save_model

OVERLAP_TARGET, HOOKS_TARGET = 1.55, 0.03


class Module:
    """Unsplit on all the cores, without `options`; otherwise on two CPU devices."""

    def __init__(self, folder: Path, options: dict[str, Any] | None) -> None:
        import torch
        from transformers import T5ForConditionalGeneration, logging

        logging.set_verbosity_error()
        logging.disable_progress_bar()
        self.load = partial(T5ForConditionalGeneration.from_pretrained, folder)
        self.batch = {name: torch.from_numpy(array) for name, array in make_batch(LENGTH).items()}
        self.options = options

    def prepare(self) -> float:
        self.module = self.load()
        if self.options is not None:
            bs.spread_on_devices(self.module, ["cpu", "cpu"])
        loss = self.step()
        self.module.train()
        return loss

    def step(self) -> float:
        self.module.zero_grad()
        if self.options is not None:
            return float(
                bs.forward_backward(self.module, **self.batch, use_cache=False, **self.options).loss
            )
        loss = self.module(**self.batch, use_cache=False).loss
        loss.backward()
        return float(loss.detach())


def hook_seconds() -> float:
    """What spreading adds to one forward and backward pass, with every op routed as between GPUs.

    It is far below a real step's noise, so it is timed on the same model with tiny tensors.
    """
    import torch
    import transformers

    from blockspread.torch import _hooks, _spreading

    settings = {**CONFIG, "vocab_size": 8, "d_model": 4, "d_ff": 4, "d_kv": 2}
    config = transformers.AutoConfig.for_model(**settings)
    plain, spread = (transformers.T5ForConditionalGeneration(config) for _ in range(2))
    layout = _spreading.ensure_spread(bs.spread_on_devices(spread, ["cpu", "cpu"]))
    ids, best = torch.ones(1, 2, dtype=torch.int64), [1.0, 1.0]
    for _ in range(100):
        for index, module in enumerate((plain, spread)):
            start, call = time.perf_counter(), _hooks.Call(layout)
            call.routes = module is spread
            with call.in_progress():
                loss = module(ids, labels=ids, use_cache=False).loss
            loss.backward()
            best[index] = min(best[index], time.perf_counter() - start)
    return best[1] - best[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    peers = {"one stage at a time": {"schedule": "naive"}, "unsplit, on all the cores": None}
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder))
        ours, *others = race(
            [partial(Module, Path(folder), each) for each in ({}, *peers.values())], rounds
        )
    naive, unsplit = rows = [compare(ours, theirs) for theirs in others]
    print("peer                        ours    peer  speed-up (range)   host memory")
    for name, row in zip(peers, rows, strict=True):
        print(
            f"{name:<26}{row['our_seconds']:5.2f}s {row['peer_seconds']:6.2f}s  "
            f"{row['ratio']:.2f}x ({row['lowest']:.2f}-{row['highest']:.2f})  "
            f"{row['our_bytes'] / 2**30:.2f} / {row['peer_bytes'] / 2**30:.2f} GiB"
        )
    hooks = hook_seconds()
    share = hooks / unsplit["peer_seconds"]
    met = [naive["ratio"] >= OVERLAP_TARGET, share < HOOKS_TARGET]
    verdicts = ["met" if each else "MISSED" for each in met]
    print(f"overlap: the target of {OVERLAP_TARGET}x is {verdicts[0]}")
    print(
        f"hooks: {1e3 * hooks:.1f} ms a call, {share:.2%} of a step; "
        f"{HOOKS_TARGET:.0%} is {verdicts[1]}"
    )
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
