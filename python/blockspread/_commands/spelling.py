"""Respells the arguments in a message, such as ``quantize="nf4"``, as a command's flags."""

import re
import shlex
from collections.abc import Collection

_TEXT = r"""(?:"[^"\s]*"|'[^'\s]*')"""
_NUMBER = r"-?\d+(?:\.\d+)?(?:e-?\d+)?"
_ENDS = r"(?![\w/=]|[.,]\w)"
_VALUE = rf"(?:{_TEXT}|\[{_TEXT}(?:, {_TEXT})*\]|True|False|{_NUMBER}){_ENDS}"
# An argument is a word of its own, so a part of a path, a call or a quotation is left alone.
_ARGUMENT = re.compile(rf"(?<!\S)(\w+)=({_VALUE}(?: or {_VALUE})*)")
# A name without a value is respelt only in advice. Elsewhere it may be the key of some file.
_ADVISED = re.compile(
    rf"((?:[Pp]ass|[Rr]aise|[Ll]ower|without|needs|leave out) )([a-z]+(?:_[a-z]+)+){_ENDS}"
)


def as_flags(message: str, known: Collection[str]) -> str:
    """`known` has the command's flags. An argument that is not among them stays as it is."""

    def flag(name: str, value: str) -> str:
        if value in ("True", "False"):
            return f"--{name}" if value == "True" else f"--no-{name}"
        return shlex.join(
            [f"--{name}", ",".join(each.strip("[]\"'") for each in value.split(", "))]
        )

    def respell(argument: re.Match[str]) -> str:
        name, values = argument[1].replace("_", "-"), argument[2].split(" or ")
        flags = [flag(name, value) for value in values]
        return " or ".join(flags) if all(f.split()[0] in known for f in flags) else argument[0]

    def respell_name(advice: re.Match[str]) -> str:
        name = f"--{advice[2].replace('_', '-')}"
        return advice[1] + name if name in known else advice[0]

    return _ADVISED.sub(respell_name, _ARGUMENT.sub(respell, message))
