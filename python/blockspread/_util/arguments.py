"""Checks of plain arguments, with messages that name them."""

import math
import numbers
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def integer(name: str, value: Any, least: int, most: int | None = None) -> int:
    if not is_integer(value):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < least or (most is not None and value > most):
        bounds = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} must be {bounds}, not {value}")
    return int(value)


def number(name: str, value: Any, *, below: float = math.inf, most: float = math.inf) -> float:
    """A finite number that is not negative."""
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, not {value!r}")
    try:
        size = float(value)
    except OverflowError:
        size = math.inf
    if not (0 <= size < below and size <= most):
        upper = f"below {below}" if below < most else f"at most {most}"
        upper = "finite" if math.isinf(min(below, most)) else upper
        raise ValueError(f"{name} must be at least 0 and {upper}, not {value}")
    return size


def flag(name: str, value: Any) -> bool:
    """None is False. Text is refused, since "false" would count as true."""
    if value is not None and not (isinstance(value, numbers.Real | np.bool_) and value in (0, 1)):
        found = f"the string {value!r}" if isinstance(value, str) else repr(value)
        raise TypeError(f"{name} must be true or false, not {found}")
    return bool(value)


def choice(name: str, value: object, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def float_type(value: Any, *others: str) -> str:
    """The name of a model's type, from a string, a NumPy type or a PyTorch one."""
    name = np.dtype(value).name if isinstance(value, type) else str(value).removeprefix("torch.")
    return choice("dtype", name, ("float32", "bfloat16", "float16", *others))


def _edits(first: str, second: str) -> int:
    """How many insertions, deletions, changes and swaps of neighbours turn one into the other."""
    rows = [list(range(len(second) + 1))]
    for i, a in enumerate(first, 1):
        row = [i]
        for j, b in enumerate(second, 1):
            best = min(row[j - 1] + 1, rows[-1][j] + 1, rows[-1][j - 1] + (a != b))
            if i > 1 and j > 1 and (a, b) == (second[j - 2], first[i - 2]):
                best = min(best, rows[-2][j - 2] + 1)
            row.append(best)
        rows.append(row)
    return rows[-1][-1]


def _words(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W_]+", name.casefold()))


def _nearest(word: str, known: Iterable[str]) -> str | None:
    names: dict[tuple[str, ...], str] = {}
    for name in known:
        names.setdefault(_words(name), name)
    if not (words := _words(word)):
        return None
    letters = "".join(words)
    most = 0 if len(letters) < 3 else 1 if len(letters) < 12 else 2
    typos = {
        name: _edits(letters, other)
        for each, name in names.items()
        if abs(len(other := "".join(each)) - len(letters)) <= most
    }
    if typos and typos[best := min(typos, key=typos.__getitem__)] <= most:
        return best
    size = len(words)
    longer = [
        name
        for each, name in names.items()
        if words in (each[:size], each[-size:])
        or (size == len(each) > 1 and "".join(each).startswith(letters))
    ]
    reordered = [name for each, name in names.items() if sorted(each) == sorted(words)]
    return next((found[0] for found in (reordered, longer) if len(found) == 1), None)


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers a known name if one is close, and otherwise nothing.

    A name is close if, apart from case and punctuation, it differs by a typo (by two, if it is
    long), has the same words in another order, or is the only one to start or end with these words.
    """
    nearest = _nearest(word, known)
    return "" if nearest is None else f" Did you mean {nearest!r}?"


def listing(items: Sequence[str], most: int = 12) -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more


def counted(count: int, noun: str) -> str:
    """As in "1 row" and "1,200 rows"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def strings(name: str, value: Any) -> list[str]:
    """Reads one string or an iterable of strings. Errors call a single item `name`."""
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    for item in items:
        if not isinstance(item, str):
            raise TypeError(f"{name} must be a string, not {item!r}")
    return items
