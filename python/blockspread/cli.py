"""The command line: ``blockspread devices``, ``demo``, ``plan``, ``generate`` and ``finetune``."""

import argparse
import dataclasses
import functools
import json
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from . import __version__
from ._api import load
from ._commands import demo
from ._commands.check import listing, report
from ._devices import opening
from ._fit import fit, flags, languages
from ._io.repository import read_object
from ._model import Model, state_of
from ._placement.workload import OPTIMIZERS, SCHEDULES, Workload
from ._planning import plan
from ._tokenizer import TextStreamer, Tokenizer, language_codes, load_tokenizer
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


_GENERATE_FLAGS = {
    "max_new_tokens": int,
    "min_new_tokens": int,
    "max_length": int,
    "min_length": int,
    "length_penalty": float,
    "num_beams": int,
    "temperature": float,
    "top_k": int,
    "top_p": float,
    "repetition_penalty": float,
    "no_repeat_ngram_size": int,
    "seed": int,
}


def _choose_languages(
    model: Model, tokenizer: Tokenizer, source: str | None, target: str | None
) -> tuple[Tokenizer, dict[str, Any]]:
    """The tokenizer, and the settings that generate the target language."""
    if (source or target) and not language_codes(tokenizer):
        raise ValueError("the model's tokenizer has no language codes, so it takes no languages")
    tokenizer = languages.with_languages(
        tokenizer, source, target, needs_target=True, stored_too=True
    )
    return tokenizer, languages.generation_settings_for(
        state_of(model).definition.family, tokenizer
    )


def _generate(options: argparse.Namespace, say: Callable[[str], None]) -> dict[str, Any]:
    opening.check_early(options.devices)
    model = load(options.model)
    if not state_of(model).definition.family.generates:
        raise ValueError(f"{options.model} is a model for {model.task}, which generates no text")
    tokenizer, settings = _choose_languages(
        model, load_tokenizer(options.model), options.source_lang, options.target_lang
    )
    given = {key: getattr(options, key) for key in (*_GENERATE_FLAGS, "do_sample")}
    settings |= {key: value for key, value in given.items() if value is not None}
    streams = not options.json and {**model.generation_config, **settings}.get("num_beams", 1) == 1
    streamer = TextStreamer(tokenizer) if streams else None
    with model.spread_on_devices(options.devices):
        (ids,) = model.generate(**tokenizer(options.text), streamer=streamer, **settings).tolist()
    if not streams:
        say(tokenizer.decode(ids))
    return {"text": tokenizer.decode(ids), "ids": ids}


def _add_generate_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", metavar="MODEL", help="a hub name or a folder")
    command.add_argument("text", metavar="TEXT")
    command.add_argument("--do-sample", "--do_sample", action=argparse.BooleanOptionalAction)
    for names in (("source_lang", "src_lang"), ("target_lang", "tgt_lang")):
        command.add_argument(*flags.spellings(names), metavar="CODE", help="for mBART or NLLB")
    for key, kind in _GENERATE_FLAGS.items():
        command.add_argument(*flags.spellings([key]), type=kind)


def _finetune(options: argparse.Namespace, say: Callable[[str], None]) -> dict[str, Any] | None:
    result = fit(**flags.read_flags(options))
    mesh = result.model.mesh
    result.model.close()
    if mesh is not None and mesh.rank > 0:
        return None
    for name, value in result.metrics.items():
        say(f"{name:<18}{value:.4f}")
    return result.to_dict()


def _plan(options: argparse.Namespace, say: Callable[[str], None]) -> dict[str, Any]:
    given = {key: value for key, value in vars(options).items() if value is not None}
    work = {
        field.name: given[field.name]
        for field in dataclasses.fields(Workload)
        if field.name in given
    }
    if work.get("optimizer") == "none":
        work["optimizer"] = None
    source = read_object(Path(options.model)) if os.path.isfile(options.model) else options.model
    others = {
        key: given[key]
        for key in (*_PLAN_OPTIONS, "data_parallel", "zero", "num_labels")
        if key in given
    }
    result = plan(source, options.devices, workload=Workload(**work) if work else None, **others)
    say(str(result))
    return result.to_dict()


_PLAN_OPTIONS = {
    "max_memory": "each device's size, such as 24GiB; with it the devices need not exist",
    "device_map": "auto, even, balanced, balanced_low_0, sequential or v",
    "dtype": "float32, bfloat16, float16 or auto",
    "offload": "optimizer or weights",
    "task": "by default the config's",
    "revision": "of a model on the hub",
}


def _add_plan_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", metavar="MODEL", help="a hub name, a folder or a config file")
    for key, meaning in _PLAN_OPTIONS.items():
        command.add_argument(
            *flags.spellings([key]), help=meaning, action="append" if key == "offload" else "store"
        )
    command.add_argument("--optimizer", choices=[*OPTIMIZERS, "none"], help="none is inference")
    command.add_argument("--schedule", choices=list(SCHEDULES))
    for key in (
        "batch_size",
        "seq_len",
        "target_len",
        "micro_batches",
        "lora_rank",
        "max_new_tokens",
        "num_beams",
        "data_parallel",
        "zero",
        "num_labels",
    ):
        command.add_argument(*flags.spellings([key]), type=int, metavar="N")
    for key in ("gradient_checkpointing", "freeze_embeds"):
        command.add_argument(*flags.spellings([key]), action="store_true", default=None)


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    """Prints a warning without its source line, which means nothing to the command's user."""
    print(f"blockspread: warning: {message}", file=sys.stderr)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="blockspread", description="Spread a transformer over devices, and keep them all busy."
    )
    parser.add_argument("--version", action="version", version=f"blockspread {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, function, summary in [
        ("devices", _list_devices, "list the devices, and say why if CUDA is unavailable"),
        ("plan", _plan, "say whether a model and a workload fit, without reading a weight"),
        ("generate", _generate, "generate from a text, and print the tokens as they come"),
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
    _add_generate_flags(commands.choices["generate"])
    _add_plan_flags(commands.choices["plan"])
    flags.add_flags(commands.choices["finetune"])
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options, unknown = make_parser().parse_known_args(arguments)
    if unknown:
        flags = options.command._option_string_actions  # noqa: SLF001 (there is no public list)
        nearest = suggestion(unknown[0].partition("=")[0], flags)
        options.command.error(f"unrecognized arguments: {' '.join(unknown)}.{nearest}")

    say = (lambda line: None) if options.json else functools.partial(print, flush=True)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            result = options.function(options, say)
    except (Error, ImportError, OSError, ValueError) as error:
        print(f"blockspread: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    if options.json and result is not None:
        print(json.dumps(result, indent=2))
    return 1 if result and result.get("failures") else 0
