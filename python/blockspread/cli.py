"""The command line: ``blockspread devices``, ``demo``, ``plan``, ``generate`` and ``finetune``."""

import argparse
import functools
import json
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from . import __version__
from ._api import load
from ._commands import demo, planning
from ._commands.check import listing, report
from ._devices import opening
from ._fit import fit, flags, languages
from ._fit.options import read_options
from ._model import Model, state_of
from ._placement import advice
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


# The options that generate shares with finetune and plan.
_MODEL_OPTIONS = ("revision", "dtype", "quantize", "device_map", "max_memory", "offload")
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
    shared = read_options(
        {name: getattr(options, name) for name in (*_MODEL_OPTIONS, "fp16", "bf16")}
    )
    model = load(
        options.model,
        dtype=shared.dtype or "float32",
        revision=shared.revision,
        quantize=shared.quantize,
    )
    if options.adapter:
        model.load_adapter(options.adapter)
    if not state_of(model).definition.family.generates:
        raise ValueError(f"{options.model} is a model for {model.task}, which generates no text")
    tokenizer, settings = _choose_languages(
        model, load_tokenizer(options.model), options.source_lang, options.target_lang
    )
    given = {key: getattr(options, key) for key in (*_GENERATE_FLAGS, "do_sample")}
    settings |= {key: value for key, value in given.items() if value is not None}
    streams = not options.json and {**model.generation_config, **settings}.get("num_beams", 1) == 1
    streamer = TextStreamer(tokenizer) if streams else None
    placement = {"max_memory": shared.max_memory, "offload": shared.offload}
    with model.spread_on_devices(
        options.devices, device_map=shared.device_map or "auto", **placement
    ):
        (ids,) = model.generate(**tokenizer(options.text), streamer=streamer, **settings).tolist()
    if not streams:
        say(tokenizer.decode(ids))
    return {"text": tokenizer.decode(ids), "ids": ids}


def _add_generate_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", metavar="MODEL", help="a hub name or a folder")
    command.add_argument("text", metavar="TEXT")
    command.add_argument("--adapter", metavar="NAME", help="a LoRA adapter's folder or hub name")
    for name in _MODEL_OPTIONS:
        flags.add_option(command, name)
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
        ("plan", planning.run, "say whether a model and a workload fit, without reading a weight"),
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
    planning.add_flags(commands.choices["plan"])
    finetune = commands.choices["finetune"]
    finetune.usage = "%(prog)s MODEL --train FILE --output-dir DIR [options]"
    finetune.add_argument("model", nargs="?", metavar="MODEL", help="a hub name or a folder")
    flags.add_flags(finetune)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options, unknown = make_parser().parse_known_args(arguments)
    if unknown:
        nearest = suggestion(unknown[0].partition("=")[0], flags.known_flags(options.command))
        options.command.error(f"unrecognized arguments: {' '.join(unknown)}.{nearest}")

    say = (lambda line: None) if options.json else functools.partial(print, flush=True)
    try:
        with warnings.catch_warnings(), advice.for_reader(spelling="flags"):
            warnings.showwarning = _show_warning
            result = options.function(options, say)
    except (Error, ImportError, OSError, ValueError) as error:
        print(f"blockspread: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    if options.json and result is not None:
        print(json.dumps(result, indent=2))
    if options.function is planning.run:
        return int(options.check and not result["fits"])
    return 1 if result and result.get("failures") else 0
