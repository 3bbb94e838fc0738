"""Decides what a sequence classifier's labels mean: one class, several classes, or numbers."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util.arguments import listing, suggestion
from .classes import Head, folded, numbered
from .data import Labelled
from .options import MULTI_LABEL, REGRESSION, SINGLE_LABEL

_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_INTEGER = re.compile(r"[+-]?[0-9]{1,9}")
_DECIMAL_COMMA = re.compile(r"[+-]?[0-9]+,[0-9]+")
_SEPARATOR = re.compile(r"[,;|]")
_LARGEST = float(np.finfo(np.float32).max)
# Labels are doubted as classes if they have more values than this, and most are seen only once.
_MANY_CLASSES = 20


def _whole(label: str) -> int | None:
    """A spreadsheet or pandas may write the class 1 as 1.0."""
    is_whole = _NUMBER.fullmatch(label) and abs(float(label)) < 1e9 and float(label).is_integer()
    return int(float(label)) if is_whole else None


def _items(label: str | tuple[str, ...], problem_type: str | None) -> tuple[str, ...]:
    if not isinstance(label, str):
        return label
    parts = _SEPARATOR.split(label) if problem_type == MULTI_LABEL else [label]
    return tuple(part.strip() for part in parts if part.strip())


def _ambiguous(where: str, what: str, *problem_types: str, otherwise: str = "") -> ValueError:
    flags = " or ".join(f"--problem-type {each}" for each in problem_types)
    return ValueError(f"{where}: {what}; {otherwise}{', or ' * bool(otherwise)}pass {flags}")


@dataclass(frozen=True)
class Labels:
    """How labels become a model's targets."""

    problem_type: str
    names: list[str]
    # Whether each label gives a number for every class. Otherwise it names classes.
    is_dense: bool = False

    @cached_property
    def _numbers(self) -> dict[str | int, int]:
        """Finds a class by its name, by another spelling of its name, or by an integer.

        An integer is a class's name if all names are integers, and otherwise its position.
        """
        wholes = [_whole(name) for name in self.names]
        integers = range(len(wholes)) if None in wholes else wholes
        spellings: list[Iterable[Any]] = [integers, map(folded, self.names), self.names]
        return {key: number for keys in spellings for number, key in enumerate(keys)}

    def find(self, label: str) -> int | None:
        keys = (label, folded(label), _whole(label))
        return next((self._numbers[key] for key in keys if key in self._numbers), None)

    def _class(self, label: str) -> int:
        if (number := self.find(label)) is None:
            raise ValueError(
                f"the label {label!r} is not one of {listing(self.names)}."
                f"{suggestion(label, self.names)}"
            )
        return number

    def encode(self, label: str | tuple[str, ...]) -> NDArray[Any]:
        items = _items(label, self.problem_type)
        wanted = 1 if self.problem_type == SINGLE_LABEL else len(self.names)
        if len(items) != wanted and (self.is_dense or self.problem_type == SINGLE_LABEL):
            raise ValueError(f"{self.problem_type} needs {wanted} values here, not {len(items)}")
        if self.problem_type == SINGLE_LABEL:
            return np.array([self._class(items[0])], np.int32)
        if not self.is_dense:
            return np.isin(range(wanted), [*map(self._class, items)]).astype(np.float32)
        for item in items:
            if not _NUMBER.fullmatch(item) or abs(float(item)) > _LARGEST:
                raise ValueError(f"regression needs a number such as 1.5, not {item!r}")
        return np.array([*map(float, items)], np.float32)


def _first_places(examples: Sequence[Labelled], problem_type: str | None) -> dict[str, str]:
    """Each distinct value among the labels, and where it first appears."""
    places: dict[str, str] = {}
    for example in examples:
        for item in _items(example.label, problem_type):
            places.setdefault(item, example.where)
    return places


def _are_vectors(examples: Sequence[Labelled], problem_type: str | None) -> bool:
    """Whether the labels are lists of numbers, all of one length above 1."""
    lengths = {len(_items(example.label, problem_type)) for example in examples}
    values = _first_places(examples, problem_type)
    return len(lengths) == 1 and min(lengths) > 1 and all(map(_NUMBER.fullmatch, values))


def _problem_of_lists(examples: Sequence[Labelled], head: Head) -> str:
    values, where = _first_places(examples, None), examples[0].where
    if not _are_vectors(examples, None) or all(_whole(each) in (0, 1) for each in values):
        return MULTI_LABEL
    if head.problem_type in (MULTI_LABEL, REGRESSION):
        return head.problem_type
    are_classes = all(map(_INTEGER.fullmatch, values))
    if not are_classes and not all(0 <= float(each) <= 1 for each in values):
        return REGRESSION
    meaning = "the classes that apply" if are_classes else "each class's probability"
    what = f"these lists could be {meaning}, or numbers to predict"
    raise _ambiguous(where, what, MULTI_LABEL, REGRESSION)


def _check_are_names(values: dict[str, str]) -> None:
    for value, where in values.items():
        if _DECIMAL_COMMA.fullmatch(value):
            what = f"the label {value!r} could be a number, two classes or a name"
            raise _ambiguous(
                where, what, MULTI_LABEL, SINGLE_LABEL, otherwise="write numbers as 1.5"
            )
        parts = _items(value, MULTI_LABEL)
        if len(parts) > 1 and any(part in values for part in parts):
            what = f"the label {value!r} could be one class or several"
            raise _ambiguous(where, what, SINGLE_LABEL, MULTI_LABEL)
    numbers = [value for value in values if _NUMBER.fullmatch(value)]
    if numbers:
        names = [value for value in values if not _NUMBER.fullmatch(value)]
        odd = min(names, numbers, key=len)[0]
        what = (
            f"some labels are names ({listing(names, 3)}) and some numbers ({listing(numbers, 3)})"
        )
        raise _ambiguous(values[odd], what, SINGLE_LABEL, otherwise=f"correct {odd!r}")


def _problem_type(
    examples: Sequence[Labelled], count: int, given: list[str] | None, head: Head
) -> str:
    lists = [example for example in examples if not isinstance(example.label, str)]
    if len(lists) == len(examples):
        return _problem_of_lists(examples, head)
    if lists:
        single = next(example for example in examples if isinstance(example.label, str))
        what = f"this label is a list, but that of {single.where} is not"
        raise _ambiguous(lists[0].where, what, MULTI_LABEL)
    values, where = _first_places(examples, None), examples[0].where
    are_numbers = all(map(_NUMBER.fullmatch, values))
    if are_numbers and len(given or head.names) == 1:
        return REGRESSION
    if given:
        return SINGLE_LABEL
    has_classes = head.has_real_names and _covers(head.names, values)
    if has_classes or (head.problem_type == MULTI_LABEL and _covers(head.names, values)):
        return MULTI_LABEL if head.problem_type == MULTI_LABEL else SINGLE_LABEL
    if not are_numbers:
        _check_are_names(values)
    elif any(_whole(value) is None for value in values):
        return REGRESSION
    elif odd := [value for value in values if not _INTEGER.fullmatch(value)]:
        what = f"whole numbers written like {odd[0]} could be classes, or numbers to predict"
        raise _ambiguous(values[odd[0]], what, SINGLE_LABEL, REGRESSION)
    if len(values) > max(_MANY_CLASSES, count // 2):
        what = f"{count} examples have {len(values)} different labels, which is many classes"
        choices = (SINGLE_LABEL, REGRESSION) if are_numbers else (SINGLE_LABEL,)
        raise _ambiguous(where, what, *choices, otherwise="choose another --target-column")
    return SINGLE_LABEL


def _covers(names: list[str], values: Iterable[str]) -> bool:
    labels = Labels(SINGLE_LABEL, names)
    return bool(names) and all(labels.find(value) is not None for value in values)


def _new_names(values: dict[str, str]) -> list[str]:
    integers = {number: where for v, where in values.items() if (number := _whole(v)) is not None}
    if integers and all(_whole(value) is not None for value in values):
        if min(integers) < 0 and 0 in integers:
            listed = ",".join(map(str, sorted(integers)[:_MANY_CLASSES]))
            raise ValueError(
                f"{integers[min(integers)]}: the label {min(integers)} could be a class, or mark a "
                f"row that has no label; remove such rows, or pass --label-list={listed}"
            )
        # Classes that count from 0 keep their numbers, even if a few do not occur.
        counts = min(integers) == 0 and max(integers) < 2 * len(integers) + _MANY_CLASSES
        return [*map(str, range(max(integers) + 1) if counts else sorted(integers))]
    seen: dict[str, str] = {}
    for value, where in values.items():
        if (other := seen.setdefault(folded(value), value)) != value:
            raise ValueError(
                f"{where}: the labels {value!r} and {other!r} look like one class. Correct one, or "
                "name the classes with --label-list, in which one spelling stands for both"
            )
    return sorted(values)


def choose_labels(
    examples: Sequence[Labelled],
    count: int,
    problem_type: str | None,
    given: list[str] | None,
    head: Head,
) -> Labels:
    """The classes are `given`, else the model's if they cover the labels, else the data's.

    Of the `count` examples, `examples` need only have the first with each label.
    """
    problem_type = problem_type or _problem_type(examples, count, given, head)
    values = _first_places(examples, problem_type)
    is_dense = problem_type == REGRESSION or (
        problem_type == MULTI_LABEL
        and _are_vectors(examples, problem_type)
        and all(0 <= float(value) <= 1 for value in values)
    )
    if given:
        names = given
    elif is_dense:
        width = max(1, len(_items(examples[0].label, problem_type)))
        names = head.names if len(head.names) == width else numbered(width)
    elif len(head.names) > 1 and _covers(head.names, values):
        names = head.names
    else:
        names = _new_names(values)
    if len(names) < 1 + (problem_type == SINGLE_LABEL):
        raise ValueError(
            f"the labels name {f'only the class {names[0]!r}' if names else 'no class'}; name all "
            "the classes with --label-list"
        )
    head.check_takes(names)
    return Labels(problem_type, names, is_dense)


def with_names(example: Labelled, names: list[str]) -> Labelled:
    """A datasets.Dataset stores each class's position, even where the names are numbers too."""

    def name(item: str) -> str:
        return names[int(item)] if item.isdecimal() and int(item) < len(names) else item

    label = example.label
    return example._replace(label=name(label) if isinstance(label, str) else (*map(name, label),))


def score_rows(problem_type: str, logits: NDArray[Any], labels: NDArray[Any]) -> dict[str, float]:
    """The metrics of [rows, classes] logits, against labels as `Labels.encode` gives them."""
    if problem_type == SINGLE_LABEL:
        return {"accuracy": float(np.mean(logits.argmax(-1) == labels[:, 0]))}
    if problem_type == REGRESSION:
        errors = logits.astype(np.float64) - labels
        return {"mse": float(np.mean(errors**2)), "mae": float(np.mean(abs(errors)))}
    guessed, true = logits > 0, labels > 0.5
    either = int(guessed.sum() + true.sum())
    return {
        "accuracy": float(np.mean((guessed == true).all(-1))),
        "f1": 2 * int((guessed & true).sum()) / either if either else math.nan,
    }
