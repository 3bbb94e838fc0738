"""Two replicas of one core each against one, on the training step. Each has the whole batch."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from harness import Row, compare

import blockspread as bs
from train import LENGTH, make_batch

TARGET, STAGES = 1.8, (0, 3)


def stepper(model: bs.Model) -> Callable[[], float]:
    optimizer, batch = bs.AdamW(model, lr=1e-4), make_batch(LENGTH)

    def step() -> float:
        loss = float(model.forward_backward(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def race(folder: Path, rounds: int) -> None:
    """In each process of the job. The memory is what the library counts."""
    mesh = bs.Mesh(data=2)
    cores = sorted(os.sched_getaffinity(0))  # only one, if the launcher has bound this process
    os.sched_setaffinity(0, [cores[mesh.rank % len(cores)]])
    models = {"one": bs.spread_on_devices(folder, ["cpu"])}
    for zero in STAGES:
        models[f"zero={zero}"] = bs.spread_on_devices(folder, ["cpu"], mesh=mesh, zero=zero)
    steps = {name: stepper(model) for name, model in models.items()}
    losses = [step() for step in steps.values()]
    if max(losses) - min(losses) > 1e-4 * losses[0]:
        raise SystemExit(f"the contenders disagree: {losses}")
    for model in models.values():
        model.train(seed=0)

    steps["one"] = steps["one"] if mesh.rank == 0 else float
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds + 1):
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            seconds[name].append(max(mesh.gather(time.perf_counter() - start)))
    results = {
        name: {"seconds": seconds[name][1:], "peak_bytes": max(model.peak_bytes().values())}
        for name, model in models.items()
    }
    if mesh.rank == 0:
        (folder / "replicas.json").write_text(json.dumps(results))


def rows(folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    launcher = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
    subprocess.check_call(
        [launcher, "-n", "2", sys.executable, __file__, folder, str(options.rounds)]
    )
    results = json.loads((folder / "replicas.json").read_text())
    one = results.pop("one")
    one["seconds"] = [2 * each for each in one["seconds"]]
    for name, two in results.items():
        target = TARGET if name == "zero=0" else None
        workload = f"Train, 2 replicas of one core, `{name}`"
        yield Row(workload, "ours, one core for both batches", compare(two, one), None, target)


if __name__ == "__main__":
    race(Path(sys.argv[1]), int(sys.argv[2]))
