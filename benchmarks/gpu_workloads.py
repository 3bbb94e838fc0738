"""Times one workload of gpu.py, which gives it a process of its own and judges the figures.

Training keeps float32 master weights, and has dropout and AdamW. The contenders share the process,
so that they can share weights made on the GPU. Memory is the peak of each one's own allocator.
"""

import copy
import dataclasses
import functools
import gc
import json
import time
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gpu_models
import numpy as np
import torch
import transformers
from gpu_models import Machine, OurTraining, TheirTraining
from harness import compare

import blockspread as bs
from blockspread import _core
from blockspread._devices import exchange

LEARNING_RATE = 1e-5
NEW_TOKENS = {"full": 32, "small": 32, "tiny": 4}
SHORT_PROMPT = 8
TRANSFER_BYTES, TRANSFERS_IN_A_ROUND = {"full": 64 << 20, "small": 64 << 20, "tiny": 4096}, 10
WARM_UP_ROUNDS = 3  # the third captures CUDA graphs
# How far the contenders' first loss and gradient norm may be apart.
TOLERANCES = (0.005, 0.05)


class Contender(NamedTuple):
    """`step` does the work that is timed, and returns its peak of device memory."""

    step: Callable[[], int]
    # The loss and the gradient norm without dropout, on which all contenders must agree.
    answer: tuple[float, ...] = ()
    # What the contender has found wrong with its own result.
    problem: str | None = None


class Race(NamedTuple):
    """Makers of the contenders, "ours" first.

    Their rounds alternate if they fit on the GPU together.
    """

    model: str
    makers: dict[str, Callable[[], Contender]]
    in_turns: bool = True


def _our_step(model: bs.Model, work: Callable[[], object]) -> int:
    work()
    return sum(model.peak_bytes().values())


def _their_step(machine: Machine, resting_bytes: int, work: Callable[[], object]) -> int:
    if machine.simulated:
        work()
        return resting_bytes
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return int(resting_bytes + torch.cuda.max_memory_allocated() - before)


def _synchronize(machine: Machine) -> None:
    torch.get_device_module(machine.torch_device).synchronize()


class Workloads:
    """The races of one family's model."""

    def __init__(self, machine: Machine, family: str) -> None:
        self._machine, self._family = machine, family
        self._shape = gpu_models.SHAPES[machine.size][family]
        self._module = gpu_models.make_module(self._shape, machine.torch_device)
        self._vocab_size = self._module.config.vocab_size
        self._weight_bytes = sum(weight.nbytes for weight in self._module.parameters())

    def _load(self, quantize: str | None = None) -> bs.Model:
        weights, dtype = self._module.state_dict(), self._machine.dtype
        return bs.load(weights, config=self._shape.config, dtype=dtype, quantize=quantize)

    def _load_nf4(self) -> bs.Model:
        """Also gives the module the decoded weights, so that every contender has the same ones."""
        model = self._load("nf4").spread_on_devices(["cuda:0"])
        decoded = {name: torch.as_tensor(each) for name, each in model.state_dict().items()}
        self._module.load_state_dict(decoded, strict=False)
        return model

    def _our_training(
        self, model: bs.Model, devices: list[str], ragged: bool = False, **options: Any
    ) -> Contender:
        batch = gpu_models.make_batch(self._shape, self._vocab_size, ragged=ragged)
        model.spread_on_devices(devices, device_map="even")
        training = OurTraining(model, batch, LEARNING_RATE, **options)
        answer = training.measured_step()
        training.model.train(seed=0)
        return Contender(functools.partial(_our_step, training.model, training.step), answer)

    def _their_training(self, ragged: bool, compiled: bool) -> Contender:
        batch = gpu_models.make_batch(self._shape, self._vocab_size, ragged=ragged)
        module = copy.deepcopy(self._module)
        training = TheirTraining(module, batch, LEARNING_RATE, self._machine.dtype)
        answer = training.measured_step()
        training.module = torch.compile(module.train()) if compiled else module.train()
        resting_bytes = 3 * self._weight_bytes  # with AdamW's state
        step = functools.partial(_their_step, self._machine, resting_bytes, training.step)
        return Contender(step, answer)

    def training(self, compiled: bool, ragged: bool = False) -> Race:
        makers = {
            "ours": lambda: self._our_training(self._load(), ["cuda:0"], ragged),
            "transformers": lambda: self._their_training(ragged, compiled=False),
        }
        if compiled:
            makers["torch.compile"] = lambda: self._their_training(ragged, compiled=True)
        return Race(self._shape.name, makers, in_turns=self._family != "llama" and not compiled)

    def pipeline(self, devices: list[str]) -> Race:
        def make(listed: list[str]) -> Contender:
            return self._our_training(self._load(), listed, micro_batches=4)

        makers = {"ours": lambda: make(devices), "one device": lambda: make(["cuda:0"])}
        return Race(self._shape.name, makers)

    def _against_16_bits(self, make: Callable[[bs.Model], Contender]) -> Race:
        """NF4 beside our own 16-bit model, which is made second."""
        makers = {"ours": lambda: make(self._load_nf4()), "our 16 bits": lambda: make(self._load())}
        return Race(self._shape.name, makers)

    def qlora(self) -> Race:
        lora: dict[str, Any] = {"r": 16, "lora_alpha": 16, "target_modules": "all-linear"}
        return self._against_16_bits(
            lambda model: self._our_training(model.add_lora(**lora), ["cuda:0"])
        )

    def _prompts(self, rows: int) -> Any:
        """They have the length that T5's encoder trains on."""
        shape = dataclasses.replace(gpu_models.SHAPES[self._machine.size]["t5"], rows=rows)
        return gpu_models.make_batch(shape, self._vocab_size)["input_ids"]

    def _our_generation(self, model: bs.Model, prompts: Any, count: int) -> Contender:
        model.spread_on_devices(["cuda:0"], device_map="even")
        generate = functools.partial(
            model.generate, prompts, min_new_tokens=count, max_new_tokens=count
        )
        shortfall = gpu_models.greedy_shortfall(self._module, prompts, generate(), count)
        is_right = shortfall < gpu_models.SHORTFALL_LIMITS[self._machine.dtype]
        problem = f"our tokens' logits are {shortfall:.2f} standard deviations below the best"
        step = functools.partial(_our_step, model, generate)
        return Contender(step, problem=None if is_right else problem)

    def nf4_generation(self, rows: int) -> Race:
        """The prompts are short, so that nearly all the time is decoding."""
        prompts, count = self._prompts(rows)[:, :SHORT_PROMPT], NEW_TOKENS[self._machine.size]
        return self._against_16_bits(lambda model: self._our_generation(model, prompts, count))

    def generation(self, rows: int) -> Race:
        machine, prompts, count = self._machine, self._prompts(rows), NEW_TOKENS[self._machine.size]
        lengths = {"min_new_tokens": count, "max_new_tokens": count}

        def ours() -> Contender:
            return self._our_generation(self._load(), prompts, count)

        def theirs() -> Contender:
            peer = copy.deepcopy(self._module).to(getattr(torch, machine.dtype))
            ids = torch.as_tensor(prompts, device=peer.device)
            generate = functools.partial(peer.generate, ids, **lengths)
            return Contender(
                functools.partial(_their_step, machine, self._weight_bytes // 2, generate)
            )

        return Race(self._shape.name, {"ours": ours, "transformers": theirs})


def transfer(machine: Machine, from_gpu: bool) -> Race:
    """Both sides wait for each copy, and PyTorch's is one cudaMemcpyAsync. The host's memory is
    pageable, as a checkpoint's is."""
    data = np.random.default_rng(0).integers(0, 256, TRANSFER_BYTES[machine.size], np.uint8)

    def ours() -> Contender:
        source = exchange.borrow(data, "data")
        source = exchange.copy_to(source, 0) if from_gpu else source
        target = exchange.copy_to(exchange.borrow(np.zeros_like(data), "zeros"), 0)

        def step() -> int:
            for _ in range(TRANSFERS_IN_A_ROUND):
                exchange.copy_into(target, source)
            return 0

        step()
        is_right = np.array_equal(exchange.to_numpy(target), data)
        return Contender(step, problem=None if is_right else "our copy delivered other bytes")

    def theirs() -> Contender:
        source = torch.from_numpy(data).to(machine.torch_device if from_gpu else "cpu")
        target = torch.empty_like(source, device=machine.torch_device)

        def step() -> int:
            for _ in range(TRANSFERS_IN_A_ROUND):
                target.copy_(source)
                _synchronize(machine)
            return 0

        return Contender(step)

    return Race(f"{len(data):,} bytes", {"ours": ours, "CUDA's copy": theirs})


def make_race(workload: str, machine: Machine, compiled: bool) -> Race:
    races: dict[str, Callable[[], Race]] = {
        "train": lambda: Workloads(machine, "t5").training(compiled),
        "ragged": lambda: Workloads(machine, "t5").training(compiled, ragged=True),
        "gpt2": lambda: Workloads(machine, "gpt2").training(compiled),
        "llama": lambda: Workloads(machine, "llama").training(compiled),
        "generate-1": lambda: Workloads(machine, "t5").generation(1),
        "generate-16": lambda: Workloads(machine, "t5").generation(16),
        "llama-generate-1": lambda: Workloads(machine, "llama").generation(1),
        "llama-generate-16": lambda: Workloads(machine, "llama").generation(16),
        "qlora": lambda: Workloads(machine, "llama").qlora(),
        "nf4-generate-1": lambda: Workloads(machine, "llama").nf4_generation(1),
        "nf4-generate-16": lambda: Workloads(machine, "llama").nf4_generation(16),
        "twice": lambda: Workloads(machine, "t5").pipeline(["cuda:0", "cuda:0"]),
        "two-gpus": lambda: Workloads(machine, "t5").pipeline(["cuda:0", "cuda:1"]),
        "upload": lambda: transfer(machine, from_gpu=False),
        "within-gpu": lambda: transfer(machine, from_gpu=True),
    }
    return races[workload]()


def time_alternately(
    machine: Machine, contenders: dict[str, Contender], rounds: int
) -> dict[str, Any]:
    """Each contender's answer, its seconds in each round, and its last round's counts."""
    results: dict[str, Any] = {
        name: {"seconds": [], "answer": each.answer, "problem": each.problem}
        for name, each in contenders.items()
    }
    for round_number in range(-WARM_UP_ROUNDS, rounds):
        for name, contender in contenders.items():
            graphs, start = _core.launched_graphs(), time.perf_counter()
            results[name]["peak_bytes"] = contender.step()
            _synchronize(machine)
            if round_number >= 0:
                results[name]["seconds"].append(time.perf_counter() - start)
            results[name]["graphs"] = _core.launched_graphs() - graphs
    return results


def find_disagreement(ours: dict[str, Any], peer: dict[str, Any]) -> str | None:
    if ours["answer"] and not np.allclose(ours["answer"], peer["answer"], TOLERANCES, atol=0):
        return f"our loss and gradient norm are {ours['answer']}, and the peer's {peer['answer']}"
    return ours["problem"]


def profile_kernels(step: Callable[[], int]) -> list[dict[str, Any]]:
    """Each kernel's launches and time in one step, the longest first."""
    with torch.profiler.profile(acc_events=True) as profile:
        step()
    launches: Counter[str] = Counter()
    microseconds: Counter[str] = Counter()
    for event in profile.events():
        if event.device_type.name == "CUDA":
            launches[event.name] += 1
            microseconds[event.name] += event.time_range.elapsed_us()
    return [
        {"kernel": name, "launches": launches[name], "seconds": spent / 1e6}
        for name, spent in microseconds.most_common()
    ]


def _time_all(machine: Machine, race: Race, rounds: int) -> tuple[dict[str, Any], Contender]:
    """Returns all results, and our contender, which stays on the GPU for profiling."""
    makers, results = dict(race.makers), {}
    for name in [] if race.in_turns else list(makers)[1:]:
        results |= time_alternately(machine, {name: makers.pop(name)()}, rounds)
        gc.collect()
        torch.cuda.empty_cache()
    contenders = {name: make() for name, make in makers.items()}
    return results | time_alternately(machine, contenders, rounds), contenders["ours"]


def measure(workload: str, path: Path, *, rounds: int, compiled: bool, profile: bool) -> None:
    """Writes the figures to `path`, first without the profile, in case the profiler crashes."""
    machine = Machine.find()
    figures: dict[str, Any] = {"machine": dataclasses.asdict(machine), "rows": [], "warnings": []}
    figures["machine"] |= {"torch": torch.__version__, "transformers": transformers.__version__}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", bs.Warning)  # such as that a plain kernel was timed
        race = make_race(workload, machine, compiled)
        results, contender = _time_all(machine, race, rounds)
    figures["warnings"] = [str(each.message) for each in caught if each.category is bs.Warning]
    ours = results.pop("ours")
    for peer, theirs in results.items():
        row = {"workload": workload, "model": race.model, "peer": peer, **compare(ours, theirs)}
        row |= {"in_turns": race.in_turns, "our_graph_launches": ours["graphs"]}
        figures["rows"].append(row | {"disagreement": find_disagreement(ours, theirs)})
    path.write_text(json.dumps(figures))
    if profile:
        path.write_text(json.dumps(figures | {"profile": profile_kernels(contender.step)}))
