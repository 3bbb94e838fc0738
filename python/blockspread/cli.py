"""The command line: it parses the arguments, runs a command, and shows its result or error."""

import argparse
import functools
import json
import os
import re
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from . import __version__
from ._commands import chat, demo, generate, planning, speaker
from ._commands.check import listing, report
from ._commands.spelling import as_flags
from ._devices import opening
from ._fit import fit, flags
from ._placement import advice
from ._util.arguments import suggestion
from .errors import Error


def _list_devices(options: argparse.Namespace, say: Callable[[str], None]) -> dict[str, Any]:
    devices = options.devices
    if devices is None:  # a GPU that lacks its libraries is a failure of the check
        devices = listing.everything(gpus_too=options.check or not opening.why_no_cuda())
    run = report.run if options.check else listing.run
    return run(opening.name_all(devices), say)


def _run_demo(options: argparse.Namespace, say: Callable[[str], None]) -> dict[str, Any]:
    return demo.run(options.devices, say)


def _finetune(options: argparse.Namespace, say: Callable[[str], None]) -> dict[str, Any] | None:
    result = fit(**flags.read_flags(options))
    mesh = result.model.mesh
    result.model.close()
    if mesh is not None and mesh.rank > 0:
        return None
    for name, value in result.metrics.items():
        say(f"{name:<18}{value:.4f}")
    return result.to_dict()


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="blockspread", description="Spread a transformer over devices, and keep them all busy."
    )
    parser.add_argument("--version", action="version", version=f"blockspread {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, function, summary in [
        ("devices", _list_devices, "list the devices, and say why if CUDA is unavailable"),
        ("plan", planning.run, "say whether a model and a workload fit, without reading a weight"),
        (
            "generate",
            generate.run,
            "generate from a text as the tokens come, or from a file of prompts",
        ),
        ("chat", chat.run, "converse with a model, through its chat template"),
        ("finetune", _finetune, "train a model on a data file, and save it"),
        ("demo", _run_demo, f"spread {demo.MODEL}, and time a naive and a pipelined step"),
    ]:
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.add_argument("--devices", help="for example cpu,cpu or 0,1")
        command.add_argument("--json", action="store_true", help="print JSON, for scripts")
        command.set_defaults(function=function, command=command)
    commands.choices["devices"].add_argument(
        "--check", action="store_true", help="try every op and transfer, and print a report"
    )
    generate.add_flags(commands.choices["generate"])
    speaker.add_flags(commands.choices["chat"])
    planning.add_flags(commands.choices["plan"])
    finetune = commands.choices["finetune"]
    finetune.usage = "%(prog)s MODEL --train FILE --output-dir DIR [options]"
    finetune.add_argument("model", nargs="?", metavar="MODEL", help="a hub name or a folder")
    flags.add_flags(finetune)
    return parser


def _refusal(unknown: Sequence[str], command: argparse.ArgumentParser) -> str:
    """Names the arguments that the command lacks, with a line of help for each that has any."""
    known, lines = flags.known_flags(command), [f"unrecognized arguments: {' '.join(unknown)}"]
    for flag in (word.partition("=")[0] for word in unknown if word.startswith("-")):
        if "--train" in known and (pointer := flags.advice_for(flag)):
            lines.append(f"{flag}: {as_flags(pointer, known)}")
        elif nearest := suggestion(flag, known):
            lines.append(f"{flag}:{nearest}")
    if not unknown[0].startswith("-"):
        lines.append("Put a text in quotes, and commas between the values of one flag.")
    return "\n  ".join(lines)


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    if arguments and arguments[0] in ("finetune", "plan"):
        arguments = flags.with_plain_switches(arguments)
    parser = make_parser()
    if not arguments:
        parser.exit(2, parser.format_help())
    options, unknown = parser.parse_known_args(arguments)
    if "settings" in options:
        options.settings = [word for word in unknown if re.match(r"\w+=", word)]
        unknown = [word for word in unknown if word not in options.settings]
    if unknown:
        options.command.error(_refusal(unknown, options.command))
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(sys.argv[1:] if arguments is None else arguments)

    def show(message: object, kind: str = "") -> None:
        text = as_flags(str(message), flags.known_flags(options.command))
        print(f"blockspread: {kind}{text}", file=sys.stderr)

    say = (lambda line: None) if options.json else functools.partial(print, flush=True)
    try:
        with warnings.catch_warnings(), advice.for_reader(spelling="flags"):
            # A warning's source line would mean nothing to the command's user.
            warnings.showwarning = lambda message, *details, **more: show(message, "warning: ")
            result = options.function(options, say)
    except BrokenPipeError:  # a reader such as `head` has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it at exit
        return 128 + signal.SIGPIPE
    except (Error, ImportError, MemoryError, OSError, TypeError, ValueError) as error:
        show(str(error) or type(error).__name__)
        return 1
    except KeyboardInterrupt:
        return 130
    if options.json and result is not None:
        print(json.dumps(result, indent=2))
    if options.function is planning.run:
        return int(options.check and not result["fits"])
    return 1 if result and result.get("failures") else 0
