"""Training and generation on one GPU, in bfloat16, beside transformers; and copies beside CUDA's.

Training keeps float32 master weights, and has dropout and AdamW. The contenders share a process, so
that they can share weights made on the card; memory is what each one's allocator had at its peak.
It needs no network. docs/cuda.md has the targets. It exits with 1 if one is missed.
"""

import argparse
import copy
import gc
import json
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from harness import compare

import blockspread as bs
from blockspread import _core, _exchange
from train import CONFIG, Batch

CARD = "cuda:0"
T5_LARGE = CONFIG | {"d_model": 1024, "d_ff": 2816, "num_heads": 16, "num_layers": 24}
GPT2_MEDIUM = {"model_type": "gpt2", "n_embd": 1024, "n_head": 16, "n_layer": 24}
T5_ROWS, SOURCE, TARGET, NEW_TOKENS = 16, 512, 128, 32
GPT2_ROWS, GPT2_LENGTH = 8, 1024
TRANSFER_BYTES, TRANSFERS_IN_A_ROUND = 64 << 20, 10
WARM_UP_ROUNDS = 3  # the third captures CUDA graphs
TARGETS = {
    "train": {"transformers": 1.6, "torch.compile": 1.1},
    "ragged": {"transformers": 2.5, "torch.compile": 1.7},
    "gpt2": {"transformers": 1.3, "torch.compile": 1.0},
    "generate-1": {"transformers": 5},
    "generate-16": {"transformers": 5},
    "twice": {"one device": 1 / 1.05},
    "upload": {"CUDA's copy": 0.95},
    "within-card": {"CUDA's copy": 0.95},
}
MEMORY_TARGETS = {("train", "transformers"): 0.6}


class DisagreementError(Exception):
    """The contenders' results differ, so their times would mean nothing."""


def make_module(settings: dict[str, Any]) -> Any:
    """transformers' model, with random weights, on the card."""
    torch.manual_seed(0)
    config, is_t5 = transformers.AutoConfig.for_model(**settings), settings["model_type"] == "t5"
    kind = transformers.AutoModelForSeq2SeqLM if is_t5 else transformers.AutoModelForCausalLM
    with torch.device(CARD):
        module = kind.from_config(config)
        if is_t5:  # a separate head, with logits of a trained model's size
            head = torch.randn_like(module.lm_head.weight) * config.d_model**-0.5
            module.lm_head.weight = torch.nn.Parameter(head)
    return module.eval()


def make_batch(workload: str, words: int) -> Batch:
    random = np.random.default_rng(0)
    if workload == "gpt2":
        ids = random.integers(2, words, (GPT2_ROWS, GPT2_LENGTH))
        return {"input_ids": ids, "labels": ids}

    def padded(length: int, filler: int) -> Any:
        shortest = length // 8 if workload == "ragged" else length
        kept = np.arange(length) < random.integers(shortest, length + 1, (T5_ROWS, 1))
        return np.where(kept, random.integers(2, words, kept.shape), filler)

    ids = padded(SOURCE, 0)
    return {"input_ids": ids, "attention_mask": np.sign(ids), "labels": padded(TARGET, -100)}


def on_card(array: Any) -> Any:
    return torch.as_tensor(np.asarray(array), device=CARD)


def spread(module: Any, settings: dict[str, Any], devices: int) -> bs.Model:
    model = bs.load(module.state_dict(), config=settings, dtype="bfloat16")
    return model.spread_on_devices(["cuda:0"] * devices, device_map="even")


class OurTraining:
    """`first` is the loss and the gradient's norm without dropout, which all must agree on."""

    def __init__(self, model: bs.Model, batch: Batch, **options: Any) -> None:
        self.model, self.inputs = model, batch | options
        self.optimizer = bs.AdamW(model, lr=1e-5)
        self.first = float(model.forward_backward(**self.inputs).loss), self.optimizer.step()
        model.train(seed=0).zero_grad()

    def step(self) -> int:
        """Returns the peak of memory."""
        self.model.forward_backward(**self.inputs)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return sum(self.model.peak_bytes().values())


class TheirTraining:
    """With autocast, its default attention, no cache, and fused AdamW."""

    def __init__(self, module: Any, batch: Batch, compiled: bool) -> None:
        self.model = copy.deepcopy(module)
        self.batch = {name: on_card(array) for name, array in batch.items()}
        weights = list(self.model.parameters())
        self.optimizer = torch.optim.AdamW(weights, lr=1e-5, fused=True)
        loss = self.forward_backward()
        self.first = loss.item(), torch.nn.utils.get_total_norm([w.grad for w in weights]).item()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.resting_bytes = 3 * sum(weight.nbytes for weight in weights)  # with AdamW's state
        self.model = torch.compile(self.model.train()) if compiled else self.model.train()

    def forward_backward(self) -> Any:
        with torch.autocast(torch.device(CARD).type, torch.bfloat16):
            loss = self.model(**self.batch, use_cache=False).loss
        loss.backward()
        return loss

    def step(self) -> int:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self.forward_backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return int(self.resting_bytes + torch.cuda.max_memory_allocated() - before)


Steps = dict[str, Callable[[], int]]


def training(workload: str, module: Any, settings: dict[str, Any], compiled: bool) -> Steps:
    batch = make_batch(workload, module.config.vocab_size)
    sides: dict[str, OurTraining | TheirTraining]
    if workload == "twice":
        sides = {
            name: OurTraining(spread(module, settings, devices), batch, micro_batches=4)
            for name, devices in [("ours", 2), ("one device", 1)]
        }
    else:
        sides = {"ours": OurTraining(spread(module, settings, 1), batch)}
        sides["transformers"] = TheirTraining(module, batch, compiled=False)
        if compiled:
            sides["torch.compile"] = TheirTraining(module, batch, compiled=True)
    answers = np.array([side.first for side in sides.values()])
    if not np.allclose(answers, answers[0], rtol=[0.002, 0.02], atol=0):
        raise DisagreementError(f"the losses or the gradients' norms disagree: {answers}")
    return {name: side.step for name, side in sides.items()}


def generation(rows: int, module: Any, settings: dict[str, Any]) -> Steps:
    ids = make_batch("train", module.config.vocab_size)["input_ids"][:rows]
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    model, peer = spread(module, settings, 1), copy.deepcopy(module).to(torch.bfloat16)

    # Rounding decides near ties, so our tokens need only be as good as the best in float32.
    tokens = on_card(model.generate(ids, **lengths).tolist())
    with torch.no_grad():
        logits = module(input_ids=on_card(ids), decoder_input_ids=tokens[:, :-1]).logits
    shortfall = logits.amax(-1) - logits.gather(-1, tokens[:, 1:, None])[..., 0]
    if not shortfall.mean() < 0.05:
        raise DisagreementError(f"our tokens' logits are {shortfall.mean():.2f} short of the best")

    def ours() -> int:
        model.generate(ids, **lengths)
        return sum(model.peak_bytes().values())

    def theirs() -> int:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        peer.generate(on_card(ids), **lengths)
        return int(peer.get_memory_footprint() + torch.cuda.max_memory_allocated() - before)

    return {"ours": ours, "transformers": theirs}


def transfer(workload: str) -> Steps:
    """Both sides wait for each copy. PyTorch's is one cudaMemcpyAsync. The host's memory is
    ordinary, as a checkpoint's is."""
    data = np.random.default_rng(0).integers(0, 256, TRANSFER_BYTES, np.uint8)
    source, their_source = _exchange.borrow(data, "data"), torch.from_numpy(data)
    if workload == "within-card":
        source, their_source = _exchange.copy_to(source, 0), their_source.to(CARD)
    target = _exchange.copy_to(_exchange.borrow(np.zeros_like(data), "zeros"), 0)
    their_target = torch.empty_like(their_source, device=CARD)

    def ours() -> int:
        for _ in range(TRANSFERS_IN_A_ROUND):
            _exchange.copy_into(target, source)
        return 0

    def theirs() -> int:
        for _ in range(TRANSFERS_IN_A_ROUND):
            their_target.copy_(their_source)
            torch.cuda.synchronize()
        return 0

    ours()
    if not np.array_equal(_exchange.to_numpy(target), data):
        raise DisagreementError("our copy delivered other bytes")
    return {"ours": ours, "CUDA's copy": theirs}


def take_turns(steps: Steps, rounds: int) -> Iterator[tuple[str, dict[str, float]]]:
    results: dict[str, Any] = {name: {"seconds": []} for name in steps}
    for round_number in range(-WARM_UP_ROUNDS, rounds):
        for name, step in steps.items():
            graphs, start = _core.launched_graphs(), time.perf_counter()
            results[name]["peak_bytes"] = step()
            torch.cuda.synchronize()
            if round_number >= 0:
                results[name]["seconds"].append(time.perf_counter() - start)
            results[name]["graphs"] = _core.launched_graphs() - graphs
    ours = results.pop("ours")
    graphs_used = {"our_graph_launches": ours["graphs"]}  # in the last round
    return ((name, compare(ours, theirs) | graphs_used) for name, theirs in results.items())


def print_kernels(step: Callable[[], int]) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
    events = [event for event in profile.events() if event.device_type.name == "CUDA"]
    counts = Counter(event.name for event in events)
    microseconds: Counter[str] = Counter()
    for event in events:
        microseconds[event.name] += event.time_range.elapsed_us()
    print(f"{microseconds.total() / 1e3:10.2f} ms {len(events):6}  in all")
    for name, spent in microseconds.most_common(28):
        print(f"{spent / 1e3:10.2f} ms {counts[name]:6}  {name[:70]}")


def make_steps(workload: str, compiled: bool) -> Steps:
    if workload in ("upload", "within-card"):
        return transfer(workload)
    settings = GPT2_MEDIUM if workload == "gpt2" else T5_LARGE
    if workload.startswith("generate"):
        return generation(int(workload.split("-")[1]), make_module(settings), settings)
    return training(workload, make_module(settings), settings, compiled)


def run(workload: str, options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Prints a workload's rows, and yields them."""
    steps = make_steps(workload, options.compile)
    for peer, row in take_turns(steps, options.rounds):
        target, share = TARGETS[workload][peer], MEMORY_TARGETS.get((workload, peer))
        met = row["ratio"] >= target and (
            not share or row["our_bytes"] <= share * row["peer_bytes"]
        )
        memory = f" in {share}x the memory" if share else ""
        print(
            f"{workload:<12}{peer:<14}"
            f"{row['our_seconds'] * 1e3:6.1f} {row['peer_seconds'] * 1e3:6.1f} ms  "
            f"{row['ratio']:.2f}x ({row['lowest']:.2f}-{row['highest']:.2f})  "
            f"{row['our_bytes'] / 2**30:5.1f} /{row['peer_bytes'] / 2**30:5.1f} GiB  "
            f"{row['our_graph_launches']:6}  "
            f"{target:.3g}x{memory} {'met' if met else 'MISSED'}",
            flush=True,
        )
        verdict = {"target": target, "memory_target": share, "met": met}
        yield {"workload": workload, "peer": peer} | row | verdict
    if options.profile:
        print_kernels(steps["ours"])


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def run_all(options: argparse.Namespace, machine: dict[str, str]) -> bool:
    """Returns whether every target was met. A workload that fails does not cost the others."""
    report: dict[str, Any] = machine | {"rows": [], "failures": {}, "warnings": []}
    start = time.perf_counter()
    print(
        "workload    peer            ours   peer     speed-up (range)   device memory     "
        "graphs  target"
    )
    for workload in options.workloads:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", bs.Warning)
            try:
                report["rows"] += run(workload, options)
            except (DisagreementError, bs.Error, torch.OutOfMemoryError) as error:
                report["failures"][workload] = str(error)
                print(f"{workload:<12}FAILED: {error}", flush=True)
        for warning in caught:
            if warning.category is bs.Warning:  # such as that a plain kernel was timed
                report["warnings"].append(str(warning.message))
                print(f"{workload:<12}warning: {warning.message}", flush=True)
        report["seconds"] = time.perf_counter() - start
        if options.json:
            options.json.write_text(json.dumps(report, indent=2))
        release_memory()
    return not report["failures"] and all(row["met"] for row in report["rows"])


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--compile", action="store_true", help="also race torch.compile (slow)")
    parser.add_argument("--profile", action="store_true", help="also list our kernels' times")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    return parser


def main() -> int:
    parser = make_parser()
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU, and a build of PyTorch that can use it")

    transformers.logging.set_verbosity_error()
    machine = {
        "card": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }
    print("{card}, PyTorch {torch}, transformers {transformers}".format(**machine))
    return int(not run_all(options, machine))


if __name__ == "__main__":
    sys.exit(main())
