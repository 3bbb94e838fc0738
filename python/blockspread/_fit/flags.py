"""The options of `fit` as flags. Each flag is spelt with dashes or with underscores."""

import argparse
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from .._util.signals import scope
from ..errors import OutOfMemoryError
from .config_file import TRUTHS, read_arguments
from .foreign import FOREIGN
from .options import NAMES, SHORTHANDS, SOURCES, SPECS, describe, is_switch

_FILES = {"train": "the examples to learn from", "eval": "the examples to evaluate on"}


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


def add(group: Any, names: Sequence[str], help: str | None, **details: Any) -> None:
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


def add_option(command: argparse.ArgumentParser, name: str, help: str | None = None) -> None:
    """Adds an option of finetune to another command. The help leaves out its aliases."""
    add(command, [name], help or describe(name), **_details(name))
    add(command, SPECS[name].aliases or [name], None, dest=name, **_details(name))
    for shorthand, (meant, _) in SHORTHANDS.items():
        if meant == name:
            add(command, [shorthand], None, action=argparse.BooleanOptionalAction)


class _OneFile(argparse.Action):
    """As with any flag the last value wins, but a file is not dropped in silence."""

    def __call__(self, parser: Any, flags: Any, value: Any, option_string: Any = None) -> None:
        if getattr(flags, self.dest) not in (None, value):
            note = f"{option_string} takes one file, so only {value} is used; join the files"
            print(f"blockspread: warning: {note}", file=sys.stderr)
        setattr(flags, self.dest, value)


def add_flags(command: argparse.ArgumentParser, *, hidden: bool = False) -> None:
    """Adds the flags of finetune that the command lacks. With `hidden` the help omits them."""
    add(command, ["model_name_or_path"], None)
    for name, help in _FILES.items():
        add(
            command,
            [name, *SOURCES[name]],
            None if hidden else help,
            metavar="FILE",
            action=_OneFile,
        )
    add(command, ["config"], "a YAML or JSON file of options; flags win over it", metavar="FILE")

    group: Any = command
    for name, spec in SPECS.items():
        group = command.add_argument_group(spec.heading) if spec.heading and not hidden else group
        if name != "devices":  # which every command has
            add(group, [name, *spec.aliases], None if hidden else describe(name), **_details(name))
    # A foreign flag that is refused whatever its value is left unknown; see `advice_for`.
    accepted = (name for name, each in FOREIGN.items() if each.translations or each.is_ignored)
    for name in (*SHORTHANDS, *accepted):
        action = argparse.BooleanOptionalAction if is_switch(name) else "store"
        add(command, [name], None, action=action)


def _name_of(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def advice_for(flag: str) -> str | None:
    """What to pass to finetune instead of another tool's flag."""
    foreign = FOREIGN.get(_name_of(flag))
    return None if foreign is None else foreign.advice


def with_plain_switches(words: Sequence[str]) -> list[str]:
    """Respells ``--packing True`` and ``--packing=false``, which transformers' scripts take."""
    result, rest = [], list(words)
    while rest:
        word = rest.pop(0)
        flag, equals, value = word.partition("=")
        truth = TRUTHS.get((value if equals else "".join(rest[:1])).lower())
        if flag.startswith("--") and is_switch(_name_of(flag)) and truth is not None:
            word = flag if truth else f"--no-{flag[2:]}"
            rest = rest if equals else rest[1:]
        result.append(word)
    return result


def given_options(flags: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `fit` that the command line has."""
    known = {*NAMES, *SHORTHANDS, *FOREIGN}
    return {name: v for name, v in vars(flags).items() if name in known and v is not None}


def with_file(flags: argparse.Namespace, **replaced: Any) -> dict[str, Any]:
    """The arguments of `fit` from the flags and from their --config."""
    if flags.model and flags.model_name_or_path:
        raise ValueError(
            f"there are two models: {flags.model} and {flags.model_name_or_path}. A flag with "
            "several values takes them with commas"
        )
    return read_arguments(given_options(flags) | replaced, flags.config)


def read_flags(flags: argparse.Namespace) -> dict[str, Any]:
    """The arguments for `fit`."""
    arguments = with_file(flags)
    needed = {"model": "MODEL", "train": "--train FILE", "output_dir": "--output-dir DIR"}
    if missing := [flag for name, flag in needed.items() if name not in arguments]:
        raise ValueError(f"finetune needs {' and '.join(missing)}")
    return arguments


@scope
def translating_flags() -> Iterator[None]:
    """Notes on an error that advises flags how `fit` spells them."""
    try:
        yield
    except (ValueError, OutOfMemoryError) as error:
        named = dict.fromkeys(re.findall(r"(?<![\w-])--[a-z][\w-]*", str(error)))
        if pairs := [f"{flag} is {each}" for flag in named if (each := _as_argument(flag))]:
            error.__notes__ = [f"In Python, {', and '.join(pairs)}."]
        raise


def _as_argument(flag: str) -> str | None:
    name = _name_of(flag)
    if name in NAMES:
        return f"{name}=True" if is_switch(name) or name == "resume" else f"{name}="
    return f"{name[3:]}=False" if name.startswith("no_") and is_switch(name[3:]) else None
