"""Reads JSON Lines, and JSON documents that hold a list of examples, under either suffix."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from ..._util.limits import NESTING
from .examples import Layout, Record
from .files import TextFile, check_held, suffix_of
from .messages import is_message

_SPACE = re.compile(r"[\s\ufeff]*")
# A number, a word or an escape that is this near to the end of the text so far may be cut short.
_MARGIN = 32
# An example that is a list, and not a chat, has at most two texts and a label.
_LONGEST_EXAMPLE = 3


class _Number(float):
    """A float that prints as it was written, so that a target such as 1.50 keeps its zero."""

    def __init__(self, written: str) -> None:
        self._written = written

    def __str__(self) -> str:
        return self._written


class _Scanner:
    """Takes JSON values from a file one at a time, and holds little more than the next value."""

    def __init__(self, file: TextFile) -> None:
        self._path, self._pieces = str(file.path), file.pieces()
        self._decode = json.JSONDecoder(parse_float=_Number).raw_decode
        self._text, self._at = "", 0
        # The line of the position `_counted`, and the column at which `_text` starts.
        self._line, self._counted, self._column = 1, 0, 0

    def where(self) -> str:
        self._line += self._text.count("\n", self._counted, self._at)
        self._counted = self._at
        return f"{self._path}, line {self._line}"

    def _read_more(self) -> bool:
        """Doubles the text that is ahead, so that a long value is parsed only a few times."""
        ahead, size, more = len(self._text) - self._at, 0, []
        for piece in self._pieces:
            more.append(piece)
            if (size := size + len(piece)) > ahead:
                break
        if more:
            check_held(self.where(), ahead)
            self._column = self._column_of(self._at)
            self._text = "".join([self._text[self._at :], *more])
            self._at = self._counted = 0
        return bool(more)

    def _column_of(self, position: int) -> int:
        newline = self._text.rfind("\n", 0, position)
        return position - newline - 1 if newline >= 0 else self._column + position

    def peek(self) -> str:
        """Skips spaces, and returns the next character, or "" at the end of the file."""
        while True:
            self._at = at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if at < len(self._text):
                return self._text[at]
            if not self._read_more():
                return ""

    def _invalid(self, cause: str, position: int) -> ValueError:
        where, below = self.where(), self._text.count("\n", self._at, position)
        line = f"line {self._line + below}, " * bool(below)
        column = self._column_of(position) + 1
        return ValueError(f"{where}: this is not valid JSON ({cause} at {line}column {column})")

    def value(self) -> Any:
        """Takes the value that `peek` has found."""
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                is_cut = error.pos + _MARGIN > len(self._text) or "Unterminated" in error.msg
                if is_cut and self._read_more():
                    continue
                raise self._invalid(error.msg.removesuffix(" at"), error.pos) from error
            except RecursionError as error:
                raise ValueError(
                    f"{self.where()}: this JSON is nested more than {NESTING} levels deep"
                ) from error
            except ValueError as error:
                raise ValueError(f"{self.where()}: this JSON cannot be read: {error}") from error
            if end + _MARGIN <= len(self._text) or not self._read_more():
                self._at = end
                return value

    def items(self) -> Iterator[Any]:
        """Takes the items of the list that `peek` has found."""
        self._at += 1
        mark = self.peek()
        while mark != "]":
            yield self.value()
            if (mark := self.peek()) == ",":
                self._at += 1
                self.peek()
            elif mark != "]":
                raise self._invalid("Expecting ',' or ']'", self._at)
        self._at += 1


def _is_index(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and all(map(str.isdecimal, value))


def _rows_of_object(value: dict[str, Any]) -> Iterable[Any] | None:
    """The examples in {"data": [...]}, or in any of the objects that pandas' `to_json` writes."""
    parts = list(value.values())
    lists = [each for each in parts if isinstance(each, list) and each]
    if any(is_message(each[0]) for each in lists):
        return None
    if len(lists := [each for each in lists if isinstance(each[0], dict)]) == 1:
        return lists[0]
    if _is_index(value):
        return parts
    if parts and all(_is_index(each) and each.keys() == parts[0].keys() for each in parts):
        return ({name: column[row] for name, column in value.items()} for row in parts[0])
    match value:
        case {"columns": [*names], "data": [*rows]} if all(
            isinstance(row, list) and len(row) == len(names) for row in rows
        ):
            return (dict(zip(map(str, names), row, strict=True)) for row in rows)
    return None


def _rows_of(value: Any, file: TextFile, layout: Layout) -> Iterable[Any] | None:
    """The examples in a file's only value, or None if that value is itself an example."""
    if isinstance(value, dict):
        return _rows_of_object(value)
    if not isinstance(value, list) or (value and is_message(value[0]) and not layout.source_column):
        return None
    are_texts = all(isinstance(each, str) for each in value)
    return None if are_texts and suffix_of(file.path) != ".json" else value


def _numbered(file: TextFile, items: Iterable[Any]) -> Iterator[Record]:
    prefix = f"{file.path}, item "
    return ((f"{prefix}{number}", item) for number, item in enumerate(items, 1))


def read_json(file: TextFile, layout: Layout) -> Iterator[Record]:
    scanner = _Scanner(file)
    if not (mark := scanner.peek()):
        return
    where = scanner.where()
    if mark == "[":
        items = scanner.items()
        first = list(itertools.islice(items, _LONGEST_EXAMPLE + 1))
        if len(first) > _LONGEST_EXAMPLE and _rows_of(first, file, layout):
            yield from _numbered(file, itertools.chain(first, items))
            if scanner.peek():
                raise ValueError(f"{scanner.where()}: more JSON follows the list of examples")
            return
        first += items
    else:
        first = scanner.value()
    if not scanner.peek() and (rows := _rows_of(first, file, layout)) is not None:
        yield from _numbered(file, rows)
        return
    yield where, first
    while scanner.peek():
        yield scanner.where(), scanner.value()
