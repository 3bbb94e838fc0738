"""The options of `fit` as flags. Each flag is spelt with dashes or with underscores."""

import argparse
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from .options import SHORTHANDS, SPECS, describe

# The data files, which are `fit`'s own arguments.
_FILES = {
    "train": ("the examples to learn from", "train_file"),
    "eval": ("the examples to evaluate on", "validation_file", "eval_file"),
}


def spellings(names: Iterable[str]) -> list[str]:
    """The flags for these names, starting with the dashed spelling of the first name."""
    return [
        *dict.fromkeys(f"--{each}" for name in names for each in (name.replace("_", "-"), name))
    ]


def _details(name: str) -> dict[str, Any]:
    """How argparse reads an option's flag."""
    kind = SPECS[name].kind
    if kind.parse is None:
        return {"action": argparse.BooleanOptionalAction}
    details: dict[str, Any] = {"type": kind.parse, "metavar": kind.metavar}
    if name == "resume":
        details |= {"nargs": "?", "const": True}
    elif name == "offload":  # a repeated flag adds to the list
        details |= {"action": "extend", "type": lambda text: text.split(",")}
    return details


def _add(group: Any, names: Sequence[str], help: str | None, **details: Any) -> None:
    """Adds a flag in all its spellings, with one entry in the help, or with none.

    A spelling that the command has already keeps its meaning.
    """
    free = [each for each in spellings(names) if each not in known_flags(group)]
    details = {"dest": names[0], **details}
    if help is not None:
        also = ", ".join(spellings([alias])[0] for alias in names[1:])
        group.add_argument(free.pop(0), help=f"{help}; also {also}" if also else help, **details)
    if free:
        group.add_argument(*free, help=argparse.SUPPRESS, **details)


def known_flags(command: argparse.ArgumentParser) -> Collection[str]:
    return command._option_string_actions  # noqa: SLF001 (there is no public list)


def add_option(
    command: argparse.ArgumentParser, name: str, *aliases: str, help: str | None = None
) -> None:
    """Adds an option to another command than finetune, under its name or else these aliases."""
    command.add_argument(
        *spellings(aliases or [name]), dest=name, help=help or describe(name), **_details(name)
    )
    for shorthand, (meant, _) in SHORTHANDS.items():
        if meant == name:
            _add(command, [shorthand], None, action="store_true")


def add_flags(command: argparse.ArgumentParser, *, hidden: bool = False) -> None:
    """Adds the flags of finetune that the command lacks. With `hidden` the help omits them."""
    _add(command, ["model_name_or_path"], None)
    # transformers' example scripts need these flags. They are accepted and ignored.
    for name in ("do_train", "do_eval"):
        _add(command, [name], None, action="store_true")
    for name, (help, *aliases) in _FILES.items():
        _add(command, [name, *aliases], None if hidden else help, metavar="FILE")

    group: Any = command
    for name, spec in SPECS.items():
        group = command.add_argument_group(spec.heading) if spec.heading and not hidden else group
        if name != "devices":  # which every command has
            _add(group, [name, *spec.aliases], None if hidden else describe(name), **_details(name))
    for name in SHORTHANDS:
        _add(command, [name], None, action="store_true")


def given_options(flags: argparse.Namespace) -> dict[str, Any]:
    """The values of the options that the command has, as `read_options` takes them."""
    return {name: value for name, value in vars(flags).items() if name in SPECS | SHORTHANDS}


def model_of(flags: argparse.Namespace) -> str | None:
    if flags.model and flags.model_name_or_path:
        raise ValueError(f"there are two models: {flags.model} and {flags.model_name_or_path}")
    model: str | None = flags.model or flags.model_name_or_path
    return model


def read_flags(flags: argparse.Namespace) -> dict[str, Any]:
    """The arguments for `fit`."""
    model = model_of(flags)
    needed = {"MODEL": model, "--train FILE": flags.train, "--output-dir DIR": flags.output_dir}
    if missing := [name for name, value in needed.items() if value is None]:
        raise ValueError(f"finetune needs {' and '.join(missing)}")
    return {"model": model, "train": flags.train, "eval": flags.eval} | given_options(flags)
