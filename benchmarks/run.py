"""`make bench`: every CPU workload beside its peers, as a table and as JSON.

docs/performance.md has the method and the figures. It exits with 1 if a target is missed.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import families
import finetuning
import growth
import head
import many_prompts
import modules
import prefill
import quantized
import replicas
from harness import Row

import generate
import tensor_parallel
import train

GROUPS = {
    "train": train.full,
    "overlap": train.overlap,
    "ragged": train.ragged,
    "bfloat16": train.bfloat16,
    "gpt2": train.gpt2,
    "decoders": families.decoders,
    "bfloat16-lora": families.bfloat16,
    "bert": families.bert,
    "experts": families.experts,
    "qlora": quantized.qlora,
    "chats": finetuning.chats,
    "large-file": finetuning.large_file,
    "quantized": quantized.generation,
    "modules": modules.rows,
    "replicas": replicas.rows,
    "generate": generate.rows,
    "tensor-parallel": tensor_parallel.rows,
    "prefill": prefill.rows,
    "many-prompts": many_prompts.rows,
    "head": head.rows,
    "growth": growth.rows,
}
COLUMNS = (
    "Workload | Peer | Ours, s | Peer's | Floor | Speed-up (range) | Target | GiB, ours / peer's"
)


def line(row: Row) -> str:
    found = row.figures
    cells = [
        row.workload,
        row.peer,
        *(
            f"{each:.3g}" if each else ""
            for each in (found["our_seconds"], found["peer_seconds"], row.floor_seconds)
        ),
        f"{found['ratio']:.2f} ({found['lowest']:.2f}–{found['highest']:.2f})",
        f"{row.target:.3g}: {row.verdict}" if row.target else "",
        f"{found['our_bytes'] / 2**30:.2f} / {found['peer_bytes'] / 2**30:.2f}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = [name for name in GROUPS if "bfloat16" not in name]  # which few processors have
    parser.add_argument("--only", nargs="+", choices=list(GROUPS), default=usual)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--compile", action="store_true", help="also race torch.compile (slow)")
    parser.add_argument("--llama-cpp", action="store_true", help="also race llama.cpp")
    parser.add_argument("--json", type=Path, default=Path("build/bench.json"))
    options = parser.parse_args()

    rows: list[Row] = []
    options.json.parent.mkdir(parents=True, exist_ok=True)
    print(f"| {COLUMNS} |\n{'|---' * (COLUMNS.count('|') + 1)}|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        train.save_model(Path(folder))
        for name in options.only:
            for row in GROUPS[name](Path(folder), options):
                print(line(row), flush=True)
                rows.append(row)
                records = [{**each._asdict(), "verdict": each.verdict} for each in rows]
                options.json.write_text(json.dumps(records, indent=2))
    return int(any(row.verdict.startswith("MISSED") for row in rows))


if __name__ == "__main__":
    sys.exit(main())
