"""Turns a record into an example, and checks its values."""

import ast
import contextlib
import math
import numbers
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._devices.inputs import IGNORED, read_ids
from ..._runtime.batches import check_shape
from ..._util.arguments import is_integer
from ..._util.limits import check_nesting
from .columns import Columns, choose_columns, names_language, warn_of_labels
from .examples import (
    READS_DOCUMENTS,
    Example,
    Labelled,
    Layout,
    Pair,
    Record,
    Tagged,
    Text,
    Tokenized,
)

_KINDS = {
    "causal-lm": "a mapping, a pair or a string",
    "masked-lm": "a mapping or a string",
    "sequence-classification": "a mapping, or one or two texts and a label",
}


def _is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, Mapping | list | tuple):
        return all(map(_is_empty, value.values() if isinstance(value, Mapping) else value))
    return value is None or (isinstance(value, float) and math.isnan(value))  # as pandas has it


def _flatten(fields: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _text(value: Any, name: str) -> str:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, str):
        raise ValueError(f"{name} must be text, not {type(value).__name__}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} holds {value[error.start]!r}, half of a character") from error
    return value


def _items(value: Any, name: str) -> list[Any]:
    """Reads a list.

    A CSV cell holds a list as Python prints it, or with spaces between the items.
    """
    if isinstance(value, str):
        if re.fullmatch(r"""\s*\[(['"].*['"]|-?\d+(, *-?\d+)*)\]\s*""", value):
            if re.search(r"""['"]\s+['"]""", value) and "," not in value:
                raise ValueError(f"{name} is a list with no commas between its items")
            # Python's parser raises RecursionError or MemoryError if an expression is too deep.
            with contextlib.suppress(
                ValueError, TypeError, SyntaxError, RecursionError, MemoryError
            ):
                return list(ast.literal_eval(value.strip()))
        return value.split()
    items = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(items, list | tuple):
        raise ValueError(f"{name} must be a list, not {type(value).__name__}")
    return list(items)


def _tag(value: Any) -> str | int:
    if is_integer(value) or (isinstance(value, str) and re.fullmatch(r"-100|[0-9]{1,9}", value)):
        return int(value)
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"a tag must be a name or an integer, not {value!r}")
    return value.strip()


def _tagged(where: str, words: Any, tags: Any) -> Tagged:
    words, tags = _items(words, "the words"), _items(tags, "the tags")
    if len(words) != len(tags):
        raise ValueError(f"there are {len(words)} words, but {len(tags)} tags")
    return Tagged(where, [_text(word, "each word") for word in words], [_tag(tag) for tag in tags])


def _ids(fields: Mapping[str, Any], name: str) -> NDArray[np.int64]:
    ids = read_ids(fields[name], name)
    if ids.ndim == 2 and len(ids) == 1:  # as a tokenizer gives one text
        ids = ids[0]
    if ids.ndim != 1:
        raise ValueError(f"{name} must be one row of integers, but its shape is {ids.shape}")
    return ids


def _label_text(value: Any) -> str:
    if not isinstance(value, str | numbers.Real) or _is_empty(value):
        raise ValueError(f"a label must be a name, a number or a list of them, not {value!r}")
    return unicodedata.normalize("NFC", _text(str(value), "the label").strip())


def _label(value: Any) -> str | tuple[str, ...] | None:
    """Returns None for a missing label. An empty list says that no class applies."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str) and re.fullmatch(r"\s*\[.*\]\s*", value, re.DOTALL):
        # A cell holds a list as Python or JSON prints it. Python would join 'a' 'b' into one name.
        cell, value = value.strip(), None
        if not re.search(r"""['"]\s+['"]""", cell):
            with contextlib.suppress(
                ValueError, TypeError, SyntaxError, RecursionError, MemoryError
            ):
                value = ast.literal_eval(cell)
        if not isinstance(value, list):
            raise ValueError(
                f"the label {cell[:40]!r} looks like a list, but is not written as ['a', 'b'] or "
                "[0, 1] are"
            )
    if isinstance(value, list | tuple):
        items = (each.item() if hasattr(each, "item") else each for each in value)
        # Booleans in a list say which classes apply, and are not the classes' names.
        return tuple(_label_text(int(each) if isinstance(each, bool) else each) for each in items)
    return None if _is_empty(value) else _label_text(value)


def _tokenized(where: str, fields: Mapping[str, Any], task: str) -> Tokenized | Labelled:
    ids = _ids(fields, "input_ids")

    def column(name: str) -> NDArray[np.int64] | None:
        if fields.get(name) is None:
            return None
        check_shape(name, (found := _ids(fields, name)).shape, "input_ids", ids.shape)
        return found

    mask, types = column("attention_mask"), column("token_type_ids")
    kept = np.ones(len(ids), bool) if mask is None else mask != 0
    inputs = Tokenized(where, ids[kept], None, None if types is None else types[kept])
    if task == "sequence-classification":
        label = _label(fields.get("labels", fields.get("label")))
        if label is not None:
            return Labelled(where, inputs, None, label)
    elif task == "seq2seq" and fields.get("labels") is not None:
        labels = _ids(fields, "labels")
        return inputs._replace(labels=labels[: len(np.trim_zeros(labels != IGNORED, "b"))])
    elif (given := column("labels")) is not None:
        return inputs._replace(labels=given[kept])
    if task not in READS_DOCUMENTS:
        raise ValueError("there are input_ids, but no labels")
    return inputs._replace(labels=inputs.input_ids if task == "causal-lm" else None)


class Interpreter:
    """Reads the records of one file or sequence."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._columns: dict[tuple[str, ...], Columns] = {}
        # The locations of the records that have a source or a target, but not both.
        self.incomplete: list[str] = []

    def example(self, record: Record) -> Example | None:
        """Returns None for a record with nothing to learn."""
        try:
            check_nesting("the example", record.value)
            return None if _is_empty(record.value) else self._interpret(*record)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{record.where}: {error}") from error

    def _interpret(self, where: str, value: Any) -> Example | None:
        layout = self._layout
        if isinstance(value, Mapping):
            fields = dict(_flatten(value))
            names = tuple(fields)
            if "input_ids" in value and not (
                layout.source_column or names_language(names, layout.source_lang)
            ):
                return _tokenized(where, value, layout.task)
            if names not in self._columns:
                self._columns[names] = choose_columns(names, layout)
                if self._columns[names].target is None and len(self._columns) == 1:
                    warn_of_labels(names, layout)
            source, target, second = self._columns[names]
            if target is not None and layout.task == "sequence-classification":
                texts = [fields[name] for name in (source, second) if name is not None]
                return self._labelled(where, texts, fields[target])
            if target is not None:
                return self._pair(where, fields[source], fields[target])
            text = fields[source]
            return None if _is_empty(text) else Text(where, _text(text, repr(source)))
        size = len(value) if isinstance(value, list | tuple) else None
        if layout.task == "sequence-classification" and size in (2, 3):
            return self._labelled(where, value[:-1], value[-1])
        if layout.task != "masked-lm" and size == 2:
            return self._pair(where, *value)
        if isinstance(value, str) and layout.task in READS_DOCUMENTS:
            return Text(where, _text(value, "the text"))
        raise ValueError(
            f"an example for {layout.task} must be {_KINDS.get(layout.task, 'a mapping or a pair')}"
            f", not a {type(value).__name__}{'' if size is None else f' of {size}'}"
            + ". To learn labels, pass a --task"
            * (layout.task == "masked-lm")
        )

    def _labelled(self, where: str, texts: Sequence[Any], value: Any) -> Labelled | None:
        label = _label(value)
        if label is None or any(map(_is_empty, texts)):
            self.incomplete.append(where)
            return None
        first, *second = (_text(text, "the text") for text in texts)
        return Labelled(where, first, second[0] if second else None, label)

    def _pair(self, where: str, source: Any, target: Any) -> Example | None:
        if _is_empty(source) or _is_empty(target):
            self.incomplete.append(where)
            return None
        if self._layout.task == "token-classification":
            return _tagged(where, source, target)
        if is_integer(source) and is_integer(target):
            raise ValueError('two integers are not a pair of texts; give ids as {"input_ids": ...}')
        return Pair(where, _text(source, "the source"), _text(target, "the target"))
