"""Two replicas of one core each against one, on the training step. Each has the whole batch.

docs/performance.md has the method and the figures. It exits with 1 if the target is missed.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from harness import compare

import blockspread as bs
from train import LENGTH, make_batch, save_model

TARGET = 1.8


def stepper(model: bs.Model) -> Callable[[], float]:
    optimizer, batch = bs.AdamW(model, lr=1e-4), make_batch(LENGTH)

    def step() -> float:
        loss = float(model.forward_backward(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def race(folder: Path, stages: list[int], rounds: int) -> int:
    mesh = bs.Mesh(data=2)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[mesh.rank :][:1])
    models = {"two apart": bs.spread_on_devices(folder, ["cpu"])}
    for zero in stages:
        models[f"zero={zero}"] = bs.spread_on_devices(folder, ["cpu"], mesh=mesh, zero=zero)
    steps = {name: stepper(model) for name, model in models.items()}
    losses = [step() for step in steps.values()]
    if max(losses) - min(losses) > 1e-4 * losses[0]:
        raise SystemExit(f"the contenders disagree: {losses}")
    for model in models.values():
        model.train(seed=0)

    steps["one"] = steps["two apart"] if mesh.rank == 0 else float
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds + 1):
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            seconds[name].append(max(mesh.gather(time.perf_counter() - start)))
    if mesh.rank:
        return 0

    print("two processes   a step   one's  tokens a second, over one's  bytes held")
    missed, one = False, {"seconds": seconds["one"][1:], "peak_bytes": 0}
    for name, model in models.items():
        row = compare({"seconds": seconds[name][1:], "peak_bytes": 0}, one)
        is_met = 2 * row["ratio"] >= TARGET
        missed |= name == "zero=0" and not is_met
        print(
            f"{name:<14}{row['our_seconds']:7.2f}s{row['peer_seconds']:7.2f}s  "
            f"{2 * row['ratio']:.2f}x ({2 * row['lowest']:.2f}-{2 * row['highest']:.2f})"
            f"{max(model.peak_bytes().values()) / 2**30:16.2f} GiB  "
            + f"{TARGET}x {'met' if is_met else 'MISSED'}"
            * (name == "zero=0")
        )
    return int(missed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--zero", type=int, nargs="+", choices=range(4), default=[0, 3])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--model", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.model:
        return race(options.model, options.zero, options.rounds)
    launcher = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder))
        return subprocess.call([launcher, "-n", "2", sys.executable, *sys.argv, "--model", folder])


if __name__ == "__main__":
    sys.exit(main())
