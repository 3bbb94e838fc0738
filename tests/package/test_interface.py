"""The public names, signatures and flags are pinned, since a released one must keep working.

After adding to them, run this file as a script to write interface.txt again. Each release keeps a
copy of that file, and a test checks that today's interface still keeps every promise in it.
"""

import argparse
import ast
import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import blockspread as bs
import blockspread.torch
from blockspread import cli
from blockspread._fit import options
from blockspread._runtime import generation_fields
from blockspread.torch import _loading, _spreading, _step

PINNED = Path(__file__).with_name("interface.txt")
RELEASED = sorted(PINNED.parent.parent.glob("checkpoint/releases/*/interface.txt"))
PROTOCOLS = {"__call__", "__enter__", "__array__", "__float__", "__dlpack__", "__dlpack_device__"}


def signature(function):
    found = inspect.signature(function).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in found if each.name != "self"]
    return str(inspect.Signature(plain))


def describe_class(name, kind):
    if issubclass(kind, Exception):
        yield f"{name} is a {', '.join(base.__name__ for base in kind.__bases__)}"
        return
    is_made_by_users = kind in (
        bs.Mesh,
        bs.Workload,
        bs.TextStreamer,
        *bs.Optimizer.__subclasses__(),
    )
    yield name + (signature(kind) if is_made_by_users else "")
    fields = (
        [each.name for each in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    )
    if kind is bs.Mesh:
        fields = vars(bs.Mesh())
    for member in sorted({*dir(kind), *fields}):
        if not member.startswith("_") or member in PROTOCOLS:
            value = getattr(kind, member, None)
            yield f"{name}.{member}" + (signature(value) if inspect.isfunction(value) else "")


def describe_module(prefix, module):
    for name in sorted(module.__all__):
        value, name = getattr(module, name), f"{prefix}.{name}"
        yield from (
            describe_class(name, value) if inspect.isclass(value) else [name + signature(value)]
        )


def commands():
    (found,) = (a for a in cli.make_parser()._actions if isinstance(a, argparse._SubParsersAction))
    return sorted(found.choices.items())


def describe_commands():
    for name, command in commands():
        spellings = (" ".join(each.option_strings) or each.dest for each in command._actions)
        yield from sorted(f"blockspread {name} {each}" for each in spellings)


def describe_switches():
    """A flag that gained or lost its value would break a command line as surely as a lost flag."""
    for name, command in commands():
        switches = (each for each in command._actions if each.nargs == 0)
        yield from sorted(f"blockspread {name} {s.option_strings[0]} is a switch" for s in switches)


def describe_options():
    """What a signature's ``**options`` stands for, with each default."""
    for_modules = {
        "bs.spread_on_devices": _spreading.spread,
        "bs.forward_backward": _step.forward_backward,
        "bs.plan": _loading._Request,
    }
    for name, function in for_modules.items():
        for each in inspect.signature(function).parameters.values():
            if each.kind == each.KEYWORD_ONLY:
                yield f"{name} of a module takes {each.name}={each.default!r}"
    for name, defaults in {
        "bs.Model.generate": generation_fields.DEFAULTS,
        "bs.fit": options.DEFAULTS,
    }.items():
        yield from (f"{name} takes {key}={value!r}" for key, value in sorted(defaults.items()))
    aliases = {*options.NAMES, *options.SHORTHANDS} - options.DEFAULTS.keys()
    yield from (f"bs.fit takes {alias}" for alias in sorted(aliases))


def interface():
    return [
        *describe_module("bs", bs),
        *describe_module("bs.torch", blockspread.torch),
        *describe_commands(),
        *describe_switches(),
        *describe_options(),
    ]


def test_the_interface_is_the_pinned_one():
    assert interface() == PINNED.read_text().splitlines()


def _parameters(signature):
    """Promises: each parameter's position, its use by name, its default, and whether it has one."""
    found = ast.parse(f"def f{signature}: pass").body[0].args
    ordered = found.posonlyargs + found.args
    defaults = [None] * (len(ordered) - len(found.defaults)) + found.defaults + found.kw_defaults
    for at, (each, default) in enumerate(zip(ordered + found.kwonlyargs, defaults, strict=True)):
        yield from [f"{each.arg} at {at}"] * (at < len(ordered))
        yield from [f"{each.arg} by name"] * (each not in found.posonlyargs)
        yield f"{each.arg}={ast.unparse(default)}" if default else f"{each.arg} is required"
    yield from ["*args"] * bool(found.vararg) + ["**options"] * bool(found.kwarg)


def promises(lines):
    """Splits each line into the things that a program may rely on."""
    found, switches = set(), {line for line in lines if line.endswith(" is a switch")}
    for line in lines:
        if line.startswith("blockspread ") and line not in switches:
            _, command, *spellings = line.split()
            found |= {f"{command} {each}" for each in spellings}
            if switches and spellings[0].startswith("-"):
                is_switch = f"blockspread {command} {spellings[0]} is a switch" in switches
                kind = "is a switch" if is_switch else "has a value"
                found |= {f"{command} {each} {kind}" for each in spellings}
        elif call := re.fullmatch(r"([\w.]+)(\(.*\))", line):
            found |= {call[1], *(f"{call[1]}: {each}" for each in _parameters(call[2]))}
        elif line not in switches:
            name, _, bases = line.partition(" is a ")
            found |= {name, *(f"{name} is a {each}" for each in bases.split(", ") if each)}
    return found


def broken_promises(released, today):
    then, now = promises(released), promises(today)
    lost = {each for each in then - now if not each.endswith(" is required")}
    demanded = {e for e in now - then if e.endswith(" is required") and e.split(":")[0] in then}
    return sorted(lost | demanded)


@pytest.mark.parametrize("released", RELEASED, ids=lambda path: path.parent.name)
def test_each_releases_interface_is_kept(released):
    assert broken_promises(released.read_text().splitlines(), interface()) == []


@pytest.mark.parametrize(
    ("released", "today", "broken"),
    [
        ("bs.f(a, *, b=1)", "bs.f(a=0, c=2, *, b=1, d=3)", []),
        ("bs.f(a, b=1)", "bs.f(a, c=2, b=1)", ["bs.f: b at 1"]),
        ("bs.f(a, b=1)", "bs.f(a, b=2)", ["bs.f: b=1"]),
        ("bs.f(a)", "bs.f(a, /)", ["bs.f: a by name"]),
        ("bs.f(a)", "bs.f(a, b)", ["bs.f: b is required"]),
        ("bs.E is a Error, OSError", "bs.E is a Error", ["bs.E is a OSError"]),
        ("blockspread plan --a --b", "blockspread plan --a\nblockspread plan --b --c", []),
        ("blockspread plan --a --b", "blockspread plan --a", ["plan --b"]),
        (
            "blockspread plan --a\nblockspread plan --a is a switch",
            "blockspread plan --a\nblockspread plan -h is a switch",
            ["plan --a is a switch"],
        ),
    ],
)
def test_a_broken_promise_is_noticed(released, today, broken):
    assert broken_promises(released.splitlines(), today.splitlines()) == broken


def test_the_api_page_has_every_name_and_every_method_of_a_model(request):
    page = (request.config.rootpath / "docs/api.md").read_text()
    documented = set(re.findall(r"\w+", " ".join(re.findall(r"`(.*?)`", page))))
    methods = [name for name in dir(bs.Model) if not name.startswith("_")]
    assert {*bs.__all__, *blockspread.torch.__all__, *methods} - documented == set()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in interface()))
