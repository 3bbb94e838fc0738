"""Reads examples that are Python objects: sequences, iterators, datasets and tables of columns."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from ..._util.arguments import listing
from .examples import ClassNames, Record, Source

_BATCH_ROWS = 256


def class_names_in(feature: Any, name: str = "", *, is_list: bool = False) -> dict[str, ClassNames]:
    """Finds each `ClassLabel` in a dataset's features, or in their JSON, by its column's name."""
    if isinstance(feature, list) and feature:
        return class_names_in(feature[0], name, is_list=True)
    fields = feature if isinstance(feature, Mapping) else getattr(feature, "__dict__", {})
    if name and "feature" in fields:
        return class_names_in(fields["feature"], name, is_list=True)
    if name and isinstance(fields.get("names"), list):
        return {name: ClassNames([*map(str, fields["names"])], is_list)}
    found: dict[str, ClassNames] = {}
    for key, inner in feature.items() if isinstance(feature, Mapping) else ():
        found |= class_names_in(inner, f"{name}.{key}" if name else key, is_list=is_list)
    return found


def _rows(columns: Mapping[Any, Any]) -> Iterator[dict[Any, Any]]:
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def _items(data: Any, name: str) -> tuple[Iterable[Any], int]:
    """The examples, and their number, or 0 if it is not known."""
    if isinstance(data, Mapping):
        columns = data.values()
        lists = all(isinstance(each, Sized) and not isinstance(each, str) for each in columns)
        splits = any(isinstance(each, Mapping) or hasattr(each, "num_rows") for each in columns)
        if not lists or splits or len(sizes := {len(column) for column in columns}) != 1:
            raise ValueError(
                f"{name} is a mapping of {listing([*map(repr, data)])}, which are not columns of "
                "one length. Pass one split of a dataset, or a list of examples"
            )
        return _rows(data), sizes.pop()
    size = operator.length_hint(data)
    starts = range(0, size, _BATCH_ROWS)
    if hasattr(data, "iterrows"):  # a pandas DataFrame, which is indexed by column
        batches = (data.iloc[start : start + _BATCH_ROWS].to_dict("records") for start in starts)
        return itertools.chain.from_iterable(batches), size
    # A datasets.Dataset is much faster in batches. A format or a transform might pad them.
    if size and hasattr(data, "with_format") and data.format["type"] is None:
        batches = (_rows(data[start : start + _BATCH_ROWS]) for start in starts)
        return itertools.chain.from_iterable(batches), size
    if not isinstance(data, bytes):
        if hasattr(data, "__iter__"):
            return data, size
        if isinstance(data, Sized) and hasattr(data, "__getitem__"):
            return (data[index] for index in range(size)), size
    raise TypeError(f"{name} must be a path or a sequence of examples, not {type(data).__name__}")


def read_sequence(data: Any, name: str) -> Source:
    items, size = _items(data, name)
    read = 0

    def records() -> Iterator[Record]:
        nonlocal read
        for item in items:
            read += 1
            yield f"{name}[{read - 1}]", item

    names = class_names_in(getattr(data, "features", None))
    return Source(records(), lambda: min(read / size, 1.0) if size else None, names)
