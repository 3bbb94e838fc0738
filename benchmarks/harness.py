"""Times contenders in turns, each in a process of its own."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Protocol

import numpy as np


class Contender(Protocol):
    """Its module's imports are not counted as its memory; `prepare` is."""

    def prepare(self) -> Any:
        """Loads the model, and returns what all must agree on: a loss, or tokens."""

    def step(self) -> object:
        """Does the work that is timed."""


def _memory(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def _serve(pipe: Connection, make: Callable[[], Contender]) -> None:
    contender = make()
    after_imports = _memory("VmRSS")
    pipe.send(contender.prepare())
    while pipe.recv():
        start = time.perf_counter()
        contender.step()
        pipe.send((time.perf_counter() - start, _memory("VmHWM") - after_imports))


def race(makers: Sequence[Callable[[], Contender]], rounds: int) -> list[dict[str, Any]]:
    """For each contender: the seconds of each round after a warm-up, and its peak memory."""
    context = multiprocessing.get_context("spawn")
    pipes, processes = [], []
    for make in makers:
        ours, theirs = context.Pipe()
        pipes.append(ours)
        processes.append(context.Process(target=_serve, args=(theirs, make), daemon=True))
        processes[-1].start()
        theirs.close()
    answers = np.array([pipe.recv() for pipe in pipes])
    if not np.allclose(answers, answers[0], rtol=1e-4 * (answers.dtype.kind == "f"), atol=0):
        raise SystemExit(f"the contenders disagree: {answers}")

    results: list[dict[str, Any]] = [{"seconds": []} for _ in makers]
    for round_number in range(rounds + 1):
        for pipe, result in zip(pipes, results, strict=True):
            pipe.send(True)
            seconds, result["peak_bytes"] = pipe.recv()
            if round_number:
                result["seconds"].append(seconds)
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


def sgemm_rate() -> float:
    """The best FLOP/s of a large float32 product on all the cores."""
    matrix = np.ones((3072, 3072), np.float32)
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        matrix @ matrix.copy()
        seconds.append(time.perf_counter() - start)
    return 2 * len(matrix) ** 3 / min(seconds)
