"""Simulated busy shares of 4 and 8 devices, training Llama-3-8B's and mT5-XL's shapes.

Nothing runs on a device. Each figure is a plan's: the real placement search and the real schedule,
timed by the cost model. It includes the update, but not the transfers between stages.
"""

import argparse
import itertools
from typing import Any

import blockspread as bs
from placement import MODELS

# A name, a config, and the lengths of the input and the target.
JOBS = [
    ("Llama-3-8B, 2,048", MODELS["Llama-3-8B"], (2048, None)),
    ("mT5-XL, 1,024 + 256", MODELS["mT5-XL"], (1024, 256)),
    ("mT5-XL, 512 + 512", MODELS["mT5-XL"], (512, 512)),
]
METHODS: dict[str, dict[str, Any]] = {
    "full": {},
    "LoRA": {"lora_rank": 16, "lora_target_modules": "all-linear"},
}
# The kind of device, its memory and the model's type.
KINDS = {"gpu": ("80GiB", "bfloat16"), "cpu": ("128GiB", "float32")}
ROWS = (16, 64, 256, 1024)


def busy_shares(plan: bs.Plan) -> list[float]:
    """Each device's share of a step in which it computes."""
    assert plan.idle_share is not None
    count = sum(share > 0 for share in plan.time_share.values())
    return [share * count * (1 - plan.idle_share) for share in plan.time_share.values()]


def cell(plan: bs.Plan, *, each: bool) -> str:
    if not plan.fits:
        return "does not fit"
    shares = [100 * share for share in busy_shares(plan)]
    spread = " ".join(f"{x:.0f}" for x in shares) if each else f"least {min(shares):.0f}"
    return f"{sum(shares) / len(shares):.1f} ({spread}; {plan.micro_batches})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kind", choices=list(KINDS), default="gpu")
    parser.add_argument("--rows", type=int, nargs="+", default=ROWS)
    parser.add_argument("--each", action="store_true", help="print every device's share")
    options = parser.parse_args()
    memory, dtype = KINDS[options.kind]
    print("Simulated mean busy share in percent, with the devices' own and the micro-batches.\n")
    print(
        f"| Model, tokens | Devices | Trained | {' | '.join(f'{n} rows' for n in options.rows)} |"
    )
    print("|---" * (3 + len(options.rows)) + "|")
    for (name, config, lengths), count, method in itertools.product(JOBS, (4, 8), METHODS):
        devices = ["cpu"] * count if options.kind == "cpu" else range(count)
        works = (bs.Workload(rows, *lengths, **METHODS[method]) for rows in options.rows)
        plans = (
            bs.plan(config, devices, max_memory=memory, dtype=dtype, workload=work)
            for work in works
        )
        cells = " | ".join(cell(plan, each=options.each) for plan in plans)
        print(f"| {name} | {count} | {method} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
