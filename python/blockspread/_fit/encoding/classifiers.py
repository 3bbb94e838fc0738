"""Rows for the classifiers.

The classes are known only once all the labels have been seen. So a row stores each label's number
among the distinct labels, and `with_targets` later says what those numbers mean.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._devices.inputs import IGNORED
from ..._tokenizer import Tokenizer, encode_pair, has_token_types, plain_ids
from ..._tokens import Tokens
from ..classes import number_tags
from ..data import Labelled, Tagged, Tokenized
from ..labels import Labels
from ..rows import Ids, Row, Rows
from .base import Draft, Encoder, Setting, check_range


def needs_spaces(tokenizer: Tokenizer) -> bool:
    """Whether a word is spelt differently after a space, as in byte-level BPE."""
    one, two = plain_ids(tokenizer, "one"), plain_ids(tokenizer, "two")
    return one + two != plain_ids(tokenizer, "one two") == one + plain_ids(tokenizer, " two")


class SequenceEncoder(Encoder):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._numbers: dict[Any, int] = {}
        # The first example with each label, without its text.
        self.distinct: list[Labelled] = []
        # Where the first example with one text is, and the first with two.
        self.first_by_texts: dict[int, str] = {}

    def _draft(self, example: Labelled) -> Draft:
        where, text, second, label = example
        if (number := self._numbers.setdefault(label, len(self.distinct))) == len(self.distinct):
            self.distinct.append(Labelled(where, "", None, label))
        if isinstance(text, Tokenized):
            return Draft(lambda: self._keep_labelled(number, *self._given_inputs(text)))
        self.first_by_texts.setdefault(1 if second is None else 2, where)
        if second is None:
            return Draft(functools.partial(self._keep_text, number), [self._frame.tidy(text)])
        return Draft(functools.partial(self._keep_texts, number, text, second))

    def _keep_text(self, number: int, tokens: Tokens) -> None:
        ids, excess = self._frame.around(self._frame.bare(tokens), self.row_limit)
        self.log.note("source_excess", excess)
        self._keep_labelled(number, ids, [])

    def _keep_texts(self, number: int, *texts: str) -> None:
        tokenizer = self._tokenizer
        first, second = map(self._frame.strip, texts)
        ids, types, excess = encode_pair(tokenizer, first, second, self.row_limit)
        self.log.note("source_excess", excess)
        self._keep_labelled(
            number, ids, self._token_types(types if has_token_types(tokenizer) else None)
        )

    def _keep_labelled(self, number: int, ids: list[int], token_types: list[int]) -> None:
        end = self._family.text_config.get("eos_token_id")
        if ids and self._family.has_source and end not in ids:
            raise ValueError(f"the input lacks the eos_token_id ({end}), where the model reads it")
        self._keep(ids, [number], token_types)

    def with_targets(self, rows: Rows, labels: Labels) -> Rows:
        targets = []
        for example in self.distinct:
            try:
                targets.append(labels.encode(example.label))
            except ValueError as error:
                raise ValueError(f"{example.where}: {error}") from error
        table = np.array(targets)

        def make(ids: Ids, stored: Ids) -> Row:
            return Row(ids, table[stored[0]], 1, len(ids))

        return dataclasses.replace(rows, make=make, meanings=table.tobytes())


class TagEncoder(Encoder):
    """A word's first token stores twice its tag's number, and its other tokens one more."""

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        tokenizer = setting.tokenizer
        self._space = " " * bool(tokenizer and needs_spaces(tokenizer))
        # Each tag's number, and where it first appears. The first number means no tag.
        self.tags: dict[str | int, tuple[int, str]] = {IGNORED: (0, "")}

    def _numbered(self, tags: Sequence[str | int], where: str) -> list[int]:
        known = self.tags
        return [2 * (known.get(t) or known.setdefault(t, (len(known), where)))[0] for t in tags]

    def _draft(self, example: Tagged | Tokenized) -> Draft:
        if isinstance(example, Tokenized):
            assert example.labels is not None
            numbers = self._numbered(example.labels.tolist(), example.where)
            return Draft(lambda: self._keep_tags(numbers, *self._given_inputs(example)))
        words = [self._space * bool(at) + word for at, word in enumerate(example.words)]
        numbers = self._numbered(example.tags, example.where)
        return Draft(functools.partial(self._keep_words, numbers), words)

    def _keep_words(self, numbers: list[int], *words: Tokens) -> None:
        ids = [id for word in words for id in word.ids]
        tags = [
            n + bool(at) for n, word in zip(numbers, words, strict=True) for at in range(len(word))
        ]
        frame, inside = self._frame, self._frame.inside(ids)
        ids, excess = frame.around(ids[inside], self.row_limit)
        self.log.note("source_excess", excess)
        kept = tags[inside][: len(ids) - frame.size]
        self._keep_tags([0] * len(frame.opening) + kept + [0] * len(frame.closing), ids, [])

    def _keep_tags(self, numbers: list[int], ids: list[int], token_types: list[int]) -> None:
        numbers = numbers[: len(ids)]
        if not ids or max(numbers) > 1:
            self._keep(ids, numbers, token_types)

    def with_targets(self, rows: Rows, classes: list[str], *, label_all_tokens: bool) -> Rows:
        numbers = {name: number for number, name in enumerate(classes)}
        targets = []
        for tag, (_, where) in self.tags.items():
            try:
                (first,) = number_tags([tag], numbers)
                check_range("the tags", np.array([first]), len(classes), "classes")
            except ValueError as error:
                raise ValueError(f"{where}: {error}") from error
            # The rest of a word that begins an entity (B-PER) is inside it (I-PER).
            name = "" if first == IGNORED else classes[first]
            later = numbers.get("I-" + name[2:], first) if name.startswith("B-") else first
            targets += [first, later if label_all_tokens else IGNORED]
        table = np.array(targets, np.int32)
        return dataclasses.replace(
            rows, make=lambda ids, stored: self._row(ids, table[stored]), meanings=table.tobytes()
        )
