"""Times contenders in alternating rounds, each in its own process."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from floors import Rates, measure_rates
from numpy.typing import NDArray

# A time within this multiple of the floor also meets a speed target.
FLOOR_MARGIN = 1.1


class Contender(Protocol):
    """One implementation of a workload.

    Its memory is what `prepare` and `step` add to the process after its imports. It may set
    `bytes_elsewhere` to add another process's memory, or `counted_bytes` to replace its resident
    size, or `note` to report something of each round.
    """

    def prepare(self) -> Any:
        """Loads the model, and returns what all must agree on: a loss, tokens or logits."""

    def step(self) -> object:
        """Does the work that is timed."""


def memory(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def _serve(pipe: Connection, make: Callable[[], Contender]) -> None:
    contender = make()
    after_imports = memory("VmRSS")
    pipe.send(contender.prepare())
    while pipe.recv():
        start = time.perf_counter()
        contender.step()
        seconds, more = time.perf_counter() - start, getattr(contender, "bytes_elsewhere", 0)
        resident = memory("VmHWM") - after_imports + more
        counted = getattr(contender, "counted_bytes", resident)
        pipe.send((seconds, counted, getattr(contender, "note", None)))


def _are_equal(answers: NDArray[Any]) -> bool:
    return np.allclose(answers, answers[0], rtol=1e-4 * (answers.dtype.kind == "f"), atol=0)


def race(
    makers: Sequence[Callable[[], Contender]],
    rounds: int,
    agree: Callable[[NDArray[Any]], bool] = _are_equal,
    warm_ups: int = 1,
    *,
    with_rates: bool = False,
) -> list[dict[str, Any]]:
    """For each contender: the seconds of each round after the warm-up, and its peak memory.

    `with_rates` adds the machine's rates, which are measured in each round since they drift.
    """
    context = multiprocessing.get_context("spawn")
    pipes, processes = [], []
    for make in makers:
        ours, theirs = context.Pipe()
        pipes.append(ours)
        processes.append(context.Process(target=_serve, args=(theirs, make), daemon=True))
        processes[-1].start()
        theirs.close()
    answers = np.array([pipe.recv() for pipe in pipes])
    if not agree(answers):
        raise SystemExit(f"the contenders disagree: {answers}")

    rates: list[Rates] = []
    results: list[dict[str, Any]] = [{"seconds": [], "notes": [], "rates": rates} for _ in makers]
    for round_number in range(warm_ups + rounds):
        if with_rates and round_number >= warm_ups:
            rates.append(measure_rates())
        for pipe, result in zip(pipes, results, strict=True):
            pipe.send(True)
            seconds, result["peak_bytes"], note = pipe.recv()
            if round_number >= warm_ups:
                result["seconds"].append(seconds)
                result["notes"].append(note)
    for pipe, process in zip(pipes, processes, strict=True):
        pipe.send(False)
        process.join()
    return results


def compare(ours: dict[str, Any], peer: dict[str, Any]) -> dict[str, float]:
    """Only ratios within one round mean anything on a shared machine."""
    ratios = [theirs / own for own, theirs in zip(ours["seconds"], peer["seconds"], strict=True)]
    return {
        "our_seconds": statistics.median(ours["seconds"]),
        "peer_seconds": statistics.median(peer["seconds"]),
        "ratio": statistics.median(ratios),
        "lowest": min(ratios),
        "highest": max(ratios),
        "our_bytes": ours["peak_bytes"],
        "peer_bytes": peer["peak_bytes"],
    }


class Row(NamedTuple):
    """One workload against one peer. A target is the least speed-up."""

    workload: str
    peer: str
    figures: dict[str, float]
    floor_seconds: float | None = None
    target: float | None = None
    # The maximum share of the peer's memory.
    memory_target: float | None = None

    @property
    def verdict(self) -> str:
        figures = self.figures
        if self.memory_target and figures["our_bytes"] > self.memory_target * figures["peer_bytes"]:
            return "MISSED in memory"
        if self.target is None or figures["ratio"] >= self.target:
            return "met" if self.target else ""
        is_near = figures["our_seconds"] <= FLOOR_MARGIN * (self.floor_seconds or 0)
        return "met by the floor" if is_near else "MISSED"
