"""The forward and backward pass of transformers' own module, in Flan-T5-small's shape."""

import argparse
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from harness import Row, compare, race

import blockspread as bs
from train import CONFIG, LENGTH, make_batch

STEP_TARGET, CALL_TARGET, HOOKS_TARGET = 1.7, 1.5, 0.03


class Module:
    """Unsplit on all the cores, without `spreading`; otherwise on two CPU devices.

    With `stepping` it takes steps by `bs.forward_backward`, and otherwise by ordinary calls.
    """

    def __init__(
        self, folder: Path, spreading: dict[str, Any] | None, stepping: dict[str, Any] | None
    ) -> None:
        import torch
        from transformers import T5ForConditionalGeneration, logging

        logging.set_verbosity_error()
        logging.disable_progress_bar()
        self.load = partial(T5ForConditionalGeneration.from_pretrained, folder)
        self.batch = {name: torch.from_numpy(array) for name, array in make_batch(LENGTH).items()}
        self.spreading, self.stepping = spreading, stepping

    def prepare(self) -> float:
        self.module = self.load()
        if self.spreading is not None:
            bs.spread_on_devices(self.module, ["cpu", "cpu"], **self.spreading)
        loss = self.step()
        self.module.train()
        return loss

    def step(self) -> float:
        self.module.zero_grad()
        if self.stepping is not None:
            return float(
                bs.forward_backward(
                    self.module, **self.batch, use_cache=False, **self.stepping
                ).loss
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
    plain, placed = (transformers.T5ForConditionalGeneration(config) for _ in range(2))
    layout = _spreading.ensure_spread(bs.spread_on_devices(placed, ["cpu", "cpu"]))
    ids, best = torch.ones(1, 2, dtype=torch.int64), [1.0, 1.0]
    for _ in range(100):
        for index, module in enumerate((plain, placed)):
            start, call = time.perf_counter(), _hooks.Call(layout)
            call.routes = module is placed
            with call.in_progress():
                loss = module(ids, labels=ids, use_cache=False).loss
            loss.backward()
            best[index] = min(best[index], time.perf_counter() - start)
    return best[1] - best[0]


def rows(folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    ways = [({}, {}), ({"micro_batches": 8}, None), ({}, {"schedule": "naive"}), (None, None)]
    ours, call, naive, unsplit = race(
        [partial(Module, folder, *way) for way in ways], options.rounds
    )
    workload, peer = "PyTorch module", "the same, one stage at a time"
    yield Row(workload, peer, compare(ours, naive), None, STEP_TARGET)
    yield Row(f"{workload}, any loss", peer, compare(call, naive), None, CALL_TARGET)
    yield Row(workload, "the same, unsplit on all the cores", compare(ours, unsplit))
    hooks = hook_seconds()
    hooked = {**unsplit, "seconds": [each + hooks for each in unsplit["seconds"]]}
    workload += f", unsplit with {1e3 * hooks:.0f} ms of hooks"
    yield Row(workload, "without them", compare(hooked, unsplit), None, 1 / (1 + HOOKS_TARGET))
