"""Respells the arguments in a message, such as ``quantize="nf4"``, as a command's flags."""

import re
import shlex
from collections.abc import Collection

_VALUE = r"""(?:"[^"\s]*"|'[^'\s]*'|True|False|-?\d+(?:\.\d+)?(?:e-?\d+)?)(?![\w/=]|[.,]\w)"""
# An argument is a word of its own, so a part of a path, a call or a quotation is left alone.
_ARGUMENT = re.compile(rf"(?<!\S)(\w+)=({_VALUE}(?: or {_VALUE})*)")


def as_flags(message: str, known: Collection[str]) -> str:
    """`known` has the command's flags. An argument that is not among them stays as it is."""

    def flag(name: str, value: str) -> str:
        if value in ("True", "False"):
            return f"--{name}" if value == "True" else f"--no-{name}"
        return shlex.join([f"--{name}", value.strip("\"'")])

    def respell(argument: re.Match[str]) -> str:
        name, values = argument[1].replace("_", "-"), argument[2].split(" or ")
        flags = [flag(name, value) for value in values]
        return " or ".join(flags) if all(f.split()[0] in known for f in flags) else argument[0]

    return _ARGUMENT.sub(respell, message)
