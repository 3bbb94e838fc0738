"""Training and generation on a GPU beside transformers, and copies beside CUDA's.

Each workload has a process and a time limit of its own, so a kernel fault or a hang costs only that
one. It needs no network. docs/gpu-report.md has the method. The targets are for an H100. It exits
with 1 if a workload fails, the contenders disagree, or a target is missed.
"""

import argparse
import json
import multiprocessing
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import blockspread as bs

# The minimum speed-up over each peer, and the maximum share of the peer's memory.
TARGETS: dict[str, dict[str, float]] = {
    "train": {"transformers": 2, "torch.compile": 1.2},
    "ragged": {"transformers": 2.5, "torch.compile": 1.7},
    "gpt2": {"transformers": 1.3, "torch.compile": 1.0},
    "llama": {"transformers": 1.5, "torch.compile": 1.05},
    "generate-1": {"transformers": 8},
    "generate-16": {"transformers": 8},
    "llama-generate-1": {"transformers": 8},
    "llama-generate-16": {"transformers": 8},
    "qlora": {"our 16 bits": 1 / 1.15},
    "nf4-generate-1": {"our 16 bits": 1.3},
    "nf4-generate-16": {},
    "twice": {"one device": 1 / 1.05},
    "two-gpus": {},
    "upload": {"CUDA's copy": 0.95},
    "within-gpu": {"CUDA's copy": 0.95},
}
MEMORY_TARGETS = {("train", "transformers"): 0.6}
LISTED_KERNELS = 28


def _measure(workload: str, path: Path, options: argparse.Namespace) -> None:
    import gpu_workloads  # and with it PyTorch, which only a workload's own process needs

    gpu_workloads.measure(
        workload, path, rounds=options.rounds, compiled=options.compile, profile=options.profile
    )


def measure_apart(workload: str, options: argparse.Namespace) -> tuple[dict[str, Any], str | None]:
    """Runs a workload in its own process. Returns its figures and, if it failed, the reason."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "figures.json")
        process = multiprocessing.get_context("spawn").Process(
            target=_measure, args=(workload, path, options)
        )
        process.start()
        try:
            process.join(options.time_limit)
            status = process.exitcode
        finally:
            process.kill()
        figures = json.loads(path.read_text()) if path.exists() else {}
    if status is None:
        return figures, f"it was stopped after {options.time_limit:g} s"
    return figures, f"its process ended with status {status}" if status else None


def judge(row: dict[str, Any], size: str) -> dict[str, Any]:
    """Smaller shapes have no targets."""
    target = TARGETS[row["workload"]].get(row["peer"]) if size == "full" else None
    if target is None:
        return {"target": None, "memory_target": None, "met": None}
    share = MEMORY_TARGETS.get((row["workload"], row["peer"]))
    fits = share is None or row["our_bytes"] <= share * row["peer_bytes"]
    return {"target": target, "memory_target": share, "met": row["ratio"] >= target and fits}


def print_heading(machine: dict[str, Any]) -> None:
    print("{gpu}, {dtype}, PyTorch {torch}, transformers {transformers}".format(**machine))
    if machine["simulated"]:
        print("The GPU is simulated and PyTorch is on the CPU, so these times mean nothing.")
    print(
        f"{'workload':<18}{'model':<16}{'peer':<14}{'ours':>8}{'peer':>8}     "
        f"{'speed-up (range)':<21}{'device memory':<18}graphs  target"
    )


def print_row(row: dict[str, Any]) -> None:
    verdict = "none"
    if row["target"]:
        memory = f" in {row['memory_target']}x the memory" if row["memory_target"] else ""
        verdict = f"{row['target']:.3g}x{memory}: {'met' if row['met'] else 'MISSED'}"
    speed_up = "{ratio:.2f}x ({lowest:.2f}-{highest:.2f})".format(**row)
    print(
        f"{row['workload']:<18}{row['model']:<16}{row['peer']:<14}"
        f"{row['our_seconds'] * 1e3:8.1f}{row['peer_seconds'] * 1e3:8.1f} ms  {speed_up:<21}"
        f"{row['our_bytes'] / 2**30:4.1f} /{row['peer_bytes'] / 2**30:5.1f} GiB   "
        f"{row['our_graph_launches']:6}  {verdict}"
    )


def print_profile(kernels: list[dict[str, Any]]) -> None:
    total = {key: sum(kernel[key] for kernel in kernels) for key in ("seconds", "launches")}
    for each in [{**total, "kernel": "all that the profiler saw"}, *kernels[:LISTED_KERNELS]]:
        print(f"{each['seconds'] * 1e3:10.2f} ms {each['launches']:6}  {each['kernel'][:70]}")


def run(workload: str, options: argparse.Namespace, report: dict[str, Any]) -> None:
    """Prints one workload's results, and adds them to the report."""
    if workload == "two-gpus" and len(bs.devices()) < 2:
        print(f"{workload:<18}skipped: it needs two GPUs")
        return
    figures, failure = measure_apart(workload, options)
    if figures and "gpu" not in report:
        report |= figures["machine"]
        print_heading(figures["machine"])
    for row in figures.get("rows", []):
        report["rows"].append(row | judge(row, report["size"]))
        print_row(report["rows"][-1])
        failure = failure or row["disagreement"]
    if "profile" in figures:
        report["profiles"][workload] = figures["profile"]
        print_profile(figures["profile"])
    for warning in figures.get("warnings", []):
        report["warnings"].append(warning)
        print(f"{workload:<18}warning: {warning}")
    if failure:
        report["failures"][workload] = failure
        print(f"{workload:<18}FAILED: {failure}")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--workloads",
        nargs="+",
        type=lambda name: name.replace("within-card", "within-gpu"),
        choices=TARGETS,
        default=list(TARGETS),
    )
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--compile", action="store_true", help="also race torch.compile (slow)")
    parser.add_argument("--profile", action="store_true", help="also list our kernels' times")
    parser.add_argument("--allow-misses", action="store_true", help="a missed target is no failure")
    parser.add_argument(
        "--time-limit", type=float, default=900, metavar="SECONDS", help="for each workload"
    )
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    return parser


def main() -> int:
    parser = make_parser()
    options = parser.parse_args()
    if options.rounds < 1 or not options.time_limit > 0:
        parser.error("--rounds and --time-limit must be positive")
    if not bs.devices()[0].startswith("cuda"):
        parser.error("this benchmark needs a GPU; `blockspread devices` says why there is none")

    report: dict[str, Any] = {"rows": [], "profiles": {}, "failures": {}, "warnings": []}
    start = time.perf_counter()
    for workload in options.workloads:
        run(workload, options, report)
        sys.stdout.flush()
        report["seconds"] = time.perf_counter() - start
        if options.json:
            options.json.write_text(json.dumps(report, indent=2))
    is_missed = any(row["met"] is False for row in report["rows"])
    return int(bool(report["failures"]) or (is_missed and not options.allow_misses))


if __name__ == "__main__":
    sys.exit(main())
