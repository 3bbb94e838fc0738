"""The command line: ``blockspread devices`` and ``blockspread demo``."""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from typing import Any

from . import __version__, _cpu, _demo, _devices, _topology
from ._sizes import format_size
from .errors import Error


def _list_devices(devices: Any, say: Callable[[str], None]) -> dict[str, Any]:
    problem = _devices.why_no_cuda()
    if devices is None:
        devices = ["cpu"] * len(_topology.nodes())
        devices = devices if problem else [*_devices.devices(), *devices]
    names = _devices.name_all(devices)
    opened = _devices.open_all(names)
    rows = []
    for name, device in zip(names, opened, strict=True):
        model, total, free = device.describe()[:3]
        if name.card is None:
            model, free = f"{model}, {_cpu.load_blas()}", _topology.available_memory() or free
        rows.append({"name": str(name), "model": model, "total_bytes": total, "free_bytes": free})
        say(f"{name!s:<9} {model}; {format_size(free)} free of {format_size(total)}")
    if problem:
        say(f"CUDA is unavailable: {problem}")
    return {"devices": rows, "cuda_unavailable": problem}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="blockspread", description="Spread a transformer over devices, and keep them all busy."
    )
    parser.add_argument("--version", action="version", version=f"blockspread {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, function, summary in [
        ("devices", _list_devices, "list the devices, and say why if CUDA is unavailable"),
        ("demo", _demo.run, f"spread {_demo.MODEL}, and time a naive and a pipelined step"),
    ]:
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument("--devices", help="for example cpu,cpu or 0,1")
        command.add_argument("--json", action="store_true", help="print JSON, for scripts")
        command.set_defaults(function=function)
    options = parser.parse_args(arguments)

    try:
        result = options.function(options.devices, (lambda line: None) if options.json else print)
    except (Error, ValueError) as error:
        print(f"blockspread: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    if options.json:
        print(json.dumps(result, indent=2))
    return 0
