"""A training step: forward, backward and AdamW, with dropout."""

import argparse
import json
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from floors import floor_seconds
from harness import Row, compare, race
from numpy.typing import NDArray
from pipelining import Pipelining
from safetensors.numpy import save_file

import blockspread as bs

CONFIG: dict[str, Any] = {
    "model_type": "t5",
    "architectures": ["T5ForConditionalGeneration"],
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
GPT2_ROWS, GPT2_LENGTH = 8, 256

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


def gemm_flops(batch: Batch) -> float:
    """The FLOPs of the step's GEMMs, without padding."""
    source, target = batch["attention_mask"].sum(1), (batch["labels"] >= 0).sum(1)
    hidden, inner = CONFIG["d_model"], CONFIG["num_heads"] * CONFIG["d_kv"]
    block = 4 * hidden * inner + 3 * hidden * CONFIG["d_ff"]
    linear = (source + target) * (block + 2 * hidden * inner)
    attention = 2 * inner * (source**2 + target**2 / 2 + source * target)
    head = target * hidden * CONFIG["vocab_size"]
    return float(6 * (CONFIG["num_layers"] * (linear + attention) + head).sum())


def save_model(folder: Path) -> None:
    with bs.init(CONFIG).spread_on_devices(["cpu"]) as model:
        weights = {k: v for k, v in model.state_dict().items() if "embed_tokens" not in k}
    weights["lm_head.weight"] *= CONFIG["d_model"] ** -0.5  # logits of a trained model's size
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(CONFIG))


def save_gpt2(folder: Path) -> float:
    """Saves GPT-2 small. Returns the FLOPs of its step's GEMMs."""
    with bs.init({"model_type": "gpt2"}).spread_on_devices(["cpu"]) as model:
        model.save_pretrained(folder)
        hidden, blocks, vocab_size = (
            model.config[key] for key in ("n_embd", "n_layer", "vocab_size")
        )
    each_token = blocks * (12 * hidden**2 + hidden * GPT2_LENGTH) + hidden * vocab_size
    return 6.0 * GPT2_ROWS * (GPT2_LENGTH - 1) * each_token


def transformers_class(folder: Path) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    return getattr(transformers, name)


class Ours:
    spreading: ClassVar[dict[str, Any]] = {}

    def __init__(
        self, folder: Path, batch: Batch, devices: Sequence[str] = ("cpu", "cpu"), **options: Any
    ) -> None:
        self.folder, self.batch, self.devices, self.options = folder, batch, devices, options

    def load(self) -> bs.Model:
        return bs.load(self.folder)

    def prepare(self) -> float:
        self.model = self.load().spread_on_devices(self.devices, **self.spreading)
        self.optimizer = bs.AdamW(self.model, lr=1e-4)
        loss = self.model.forward_backward(**self.batch, **self.options).loss
        self.model.train(seed=0).zero_grad()
        return float(loss)

    def step(self) -> None:
        self.model.forward_backward(**self.batch, **self.options)
        self.optimizer.step()
        self.optimizer.zero_grad()


class OursInBfloat16(Ours):
    """Its loss is checked in float32, like the others'. Spreading again then takes the setting."""

    def prepare(self) -> float:
        loss = super().prepare()
        self.model.spread_on_devices(["cpu", "cpu"], bfloat16_matmuls=True)
        rounded = float(self.model.eval().forward(**self.batch, return_logits=False).loss)
        if abs(rounded - loss) > 1e-2 * loss:
            raise SystemExit(f"the loss is {rounded} in bfloat16, and {loss} in float32")
        self.model.train()
        return loss


class Traced(Ours):
    def step(self) -> None:
        with bs.trace() as trace:
            super().step()
        self.note = min(trace.busy.values())


class SideBySide:
    """Two separate models, each with half the cores and a whole batch, so it takes two steps."""

    def __init__(self, folder: Path, batch: Batch) -> None:
        cores = sorted(os.sched_getaffinity(0))
        halves = cores[: len(cores) // 2], cores[len(cores) // 2 :]
        self.runs = [Ours(folder, batch, ["cpu"]) for _ in halves]
        self.threads = [
            ThreadPoolExecutor(1, "", os.sched_setaffinity, (0, each)) for each in halves
        ]

    def _on_both(self, work: Callable[[Ours], Any]) -> list[Any]:
        pairs = zip(self.threads, self.runs, strict=True)
        return [job.result() for job in [thread.submit(work, run) for thread, run in pairs]]

    def prepare(self) -> float:
        return float(self._on_both(Ours.prepare)[0])

    def step(self) -> None:
        self._on_both(Ours.step)


class Transformers:
    """On all the cores, with its default attention, no cache, and fused AdamW."""

    def __init__(
        self, folder: Path, batch: Batch, compiled: bool = False, autocast: bool = False
    ) -> None:
        import torch

        self.torch, self.compiled, self.autocast = torch, compiled, autocast
        self.kind, self.folder = transformers_class(folder), folder
        self.batch = {name: torch.from_numpy(array) for name, array in batch.items()}

    def load(self) -> Any:
        return self.kind.from_pretrained(self.folder, use_cache=False)

    def prepare(self) -> float:
        model = self.load()
        with self.torch.no_grad():
            loss = model(**self.batch).loss.item()
        trained = [each for each in model.train().parameters() if each.requires_grad]
        self.optimizer = self.torch.optim.AdamW(trained, lr=1e-4, fused=True)
        self.model = self.torch.compile(model) if self.compiled else model
        return loss

    def step(self) -> None:
        with self.torch.autocast("cpu", self.torch.bfloat16, enabled=self.autocast):
            loss = self.model(**self.batch).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


# Each peer's maker, the target against it, and the one for memory.
Peers = dict[str, tuple[Any, float | None, float | None]]


def race_peers(
    workload: str,
    folder: Path,
    batch: Batch,
    flops: float,
    peers: Peers,
    options: argparse.Namespace,
) -> Iterator[Row]:
    if options.compile:
        peers["torch.compile"] = partial(Transformers, folder, batch, compiled=True), None, None
    makers = [partial(Ours, folder, batch), *(maker for maker, _, _ in peers.values())]
    ours, *others = race(makers, options.rounds, with_rates=True)
    floor = floor_seconds(ours["rates"], flops)
    for (name, (_, *targets)), theirs in zip(peers.items(), others, strict=True):
        yield Row(workload, name, compare(ours, theirs), floor, *targets)


def full(folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    batch = make_batch(LENGTH)
    peers: Peers = {"transformers": (partial(Transformers, folder, batch), 1.8, 0.3)}
    return race_peers("Train", folder, batch, gemm_flops(batch), peers, options)


def overlap(folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    sides = Traced, partial(Ours, schedule="naive", micro_batches=1), SideBySide
    makers = [partial(side, folder, make_batch(LENGTH)) for side in sides]
    ours, naive, apart = race(makers, options.rounds)
    computing = [
        seconds * busy for seconds, busy in zip(ours["seconds"], ours["notes"], strict=True)
    ]
    halved = [seconds / 2 for seconds in apart["seconds"]]
    yield Row("Overlap", "ours, one stage at a time", compare(ours, naive))
    peers = {
        "its idlest device's computing time": ours | {"seconds": computing},
        "two separate runs side by side, for each step": apart | {"seconds": halved},
    }
    yield from (
        Row("Overlap", name, compare(ours, peer), target=0.95) for name, peer in peers.items()
    )


def bfloat16(folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    """It means something only on a processor that has such instructions."""
    batch = make_batch(LENGTH)
    sides = OursInBfloat16, Ours, partial(Transformers, autocast=True)
    ours, exact, theirs = race([partial(side, folder, batch) for side in sides], options.rounds)
    yield Row("Train, bfloat16 GEMMs", "ours in float32", compare(ours, exact))
    yield Row("Train, bfloat16 GEMMs", "transformers with autocast", compare(ours, theirs))


def ragged(folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    batch = make_batch(16)
    peers: Peers = {"transformers": (partial(Transformers, folder, batch), 3.2, None)}
    return race_peers("Train, ragged", folder, batch, gemm_flops(batch), peers, options)


def gpt2(folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    flops = save_gpt2(folder := folder / "gpt2")
    ids = np.random.default_rng(0).integers(2, 50000, (GPT2_ROWS, GPT2_LENGTH))
    batch = {"input_ids": ids, "labels": ids}
    peers: Peers = {
        "transformers": (partial(Transformers, folder, batch), 1.5, None),
        "torch.distributed.pipelining": (partial(Pipelining, folder, ids), 1.5, None),
    }
    return race_peers("Train GPT-2 small", folder, batch, flops, peers, options)
