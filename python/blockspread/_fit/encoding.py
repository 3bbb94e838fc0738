"""Tokenizes examples into rows that fit the model, and counts what was truncated."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._devices.inputs import IGNORED
from .._loading.family import Family
from .._tokenizer import Tokenizer, encode_pair, has_token_types, plain_ids, special_ids
from .classes import number_tags
from .data import Example, Labelled, Pair, Tagged, Text, Tokenized
from .labels import Labels
from .masking import Masker
from .options import Options
from .progress import Progress
from .rows import Ids, Row, in_parts

_USUAL_LENGTH = 1024
USUAL_TARGET_LENGTH = 128
# The tokenizer needs over 100 bytes for each character that it is given at once.
_PIECE_CHARACTERS = 2**20
_LINE_END = re.compile(r"(?<=\S)\n")


@dataclass
class Tally:
    """Counts of what happened to a set of examples."""

    examples: int = 0
    rows: int = 0
    tokens: int = 0
    truncated_sources: int = 0
    truncated_targets: int = 0
    truncated_tokens: int = 0
    # Examples with no label to count, which are left out.
    unlabelled: int = 0
    # Examples whose target has a character that the tokenizer cannot spell.
    unknown_targets: int = 0


def _pieces(text: str) -> Iterator[str]:
    start = 0
    while end := _LINE_END.search(text, start + _PIECE_CHARACTERS):
        yield text[start : end.start()]
        start = end.start()
    yield text[start:]


def needs_spaces(tokenizer: Tokenizer) -> bool:
    """Whether a word is spelt differently after a space, as in byte-level BPE."""
    one, two = plain_ids(tokenizer, "one"), plain_ids(tokenizer, "two")
    return one + two != plain_ids(tokenizer, "one two") == one + plain_ids(tokenizer, " two")


class Encoder:
    """Turns examples into rows.

    `vocabulary` is the model's vocabulary size during training. `classes` are a token classifier's
    class names, and `labels` describes a sequence classifier's.
    """

    def __init__(
        self,
        family: Family,
        tokenizer: Tokenizer | None,
        options: Options,
        vocabulary: int,
        *,
        classes: Sequence[str],
        labels: Labels | None,
        masker: Masker | None,
    ) -> None:
        self._family, self._labels, self._masker = family, labels, masker
        self._task, self._options, self._tokenizer = family.task, options, tokenizer
        self._vocabulary = vocabulary
        self._classes = {name: number for number, name in enumerate(classes)}
        self._tally = Tally()
        tags_words = family.task == "token-classification"
        self._space = " " * bool(tags_words and tokenizer and needs_spaces(tokenizer))
        self._opening, self._closing = special_ids(tokenizer) if tokenizer else ([], [])
        end = None if tokenizer is None else tokenizer.eos_token_id
        # The model must learn to stop, so targets get an EOS even if the tokenizer adds none.
        self._ending = self._closing or ([] if end is None else [end])
        # A seq2seq model's targets may have special ids of their own.
        opening, closing = special_ids(tokenizer, is_target=True) if tokenizer else ([], [])
        self._target_opening, self._target_ending = opening, closing or self._ending

        positions = family.positions

        def limit(name: str, usual: int) -> int:
            given: int | None = getattr(options, name)
            if given is not None and given > positions:
                raise ValueError(f"{name} is {given}, but the model has only {positions} positions")
            special = len(self._opening) + len(self._ending)
            if given is not None and given <= special:
                raise ValueError(f"{name} is {given}, which leaves room only for special tokens")
            return given or int(min(usual, positions))

        self._row_limit = limit("max_seq_length", _USUAL_LENGTH)
        causal = self._task == "causal-lm"
        self._source_limit = limit("max_source_length", self._row_limit)
        self._target_limit = limit(
            "max_target_length", self._row_limit if causal else USUAL_TARGET_LENGTH
        )

    def encode(self, examples: Sequence[Example]) -> tuple[list[Row], Tally]:
        rows: list[Row] = []
        self._tally = tally = Tally(len(examples))
        for example in Progress(self._options).track(examples, "tokenizing"):
            try:
                made = [row for row in self._rows(example) if row.num_labels]
            except ValueError as error:
                raise ValueError(f"{example.where}: {error}") from error
            tally.unlabelled += not made
            rows += made
        if not rows:
            raise ValueError(f"no example has a label to count; the first is {examples[0].where}")
        tally.rows, tally.tokens = len(rows), sum(row.num_tokens for row in rows)
        return rows, tally

    def _rows(self, example: Example) -> Sequence[Row]:
        if isinstance(example, Text):
            return self._blocks(example.text)
        if isinstance(example, Tagged):
            return [self._words(example)]
        if isinstance(example, Tokenized):
            return [self._ready(example)]
        if isinstance(example, Labelled):
            return [self._labelled(example)]
        return [
            self._translation(example) if self._task == "seq2seq" else self._completion(example)
        ]

    def _ids(self, text: str, *, is_target: bool = False) -> list[int]:
        assert self._tokenizer is not None
        return plain_ids(self._tokenizer, text, is_target=is_target)

    def _row(self, ids: Any, labels: Any, prompt: int = 0, reference: str | None = None) -> Row:
        if not len(ids):
            raise ValueError("the model's input has no tokens")
        inputs = np.asarray(ids, np.int32)
        targets = inputs if labels is ids else np.asarray(labels, np.int32)
        # No position predicts a causal model's first label.
        counted = int((targets[self._task == "causal-lm" :] != IGNORED).sum())
        tokens = len(inputs) + len(targets) * (self._task == "seq2seq")
        return Row(inputs, targets, counted, tokens, prompt, reference)

    def _count_cuts(self, source_excess: int, target_excess: int = 0) -> None:
        self._tally.truncated_sources += source_excess > 0
        self._tally.truncated_targets += target_excess > 0
        self._tally.truncated_tokens += max(source_excess, 0) + max(target_excess, 0)

    def _count_unknown(self, target: list[int]) -> None:
        assert self._tokenizer is not None
        # GPT-2's unknown token is its EOS, and never replaces a character.
        unknown = self._tokenizer.unk_token_id
        self._tally.unknown_targets += unknown in target and unknown not in self._ending

    def _translation(self, pair: Pair) -> Row:
        source, target = (
            self._ids(self._options.source_prefix + pair.source),
            self._ids(pair.target, is_target=True),
        )
        source_capacity = self._source_limit - len(self._opening) - len(self._closing)
        target_capacity = self._target_limit - len(self._target_opening) - len(self._target_ending)
        self._count_cuts(len(source) - source_capacity, len(target) - target_capacity)
        self._count_unknown(target)
        ids = self._opening + source[:source_capacity] + self._closing
        labels = self._target_opening + target[:target_capacity] + self._target_ending
        return self._row(ids, labels, len(ids), pair.target)

    def _completion(self, pair: Pair) -> Row:
        """Tokenizes the prompt on its own, as it will be at inference."""
        text = self._options.source_prefix + pair.source
        prompt, whole = self._ids(text), self._ids(text + pair.target)
        splits_cleanly = whole[: len(prompt)] == prompt
        target = (whole[len(prompt) :] if splits_cleanly else self._ids(pair.target)) + self._ending
        self._count_unknown(target)

        # If both are long, each gets half of the row. A prompt is truncated on the left, because
        # its end asks for the answer. A truncated completion gets no EOS.
        row = self._row_limit - len(self._opening)
        wanted = min(len(prompt), self._source_limit - len(self._opening))
        target_kept = min(len(target), self._target_limit, row - min(wanted, row // 2))
        prompt_kept = min(wanted, row - target_kept)
        self._count_cuts(len(prompt) - prompt_kept, len(target) - target_kept)
        start, target = self._opening + prompt[len(prompt) - prompt_kept :], target[:target_kept]
        return self._row(start + target, [IGNORED] * len(start) + target, len(start), pair.target)

    def _blocks(self, text: str) -> list[Row]:
        """Splits a document into as many rows as it needs."""
        if self._options.source_prefix:
            raise ValueError("source_prefix is for prompts, but this is a document")
        if self._masker is not None:
            return self._framed_blocks(text, self._masker)
        parts = [self._opening, *(self._ids(piece) for piece in _pieces(text)), self._ending]
        ids = np.concatenate([np.array(part, np.int32) for part in parts])
        return [self._row(block, block) for block in in_parts(ids, self._row_limit)]

    def _framed_blocks(self, text: str, masker: Masker) -> list[Row]:
        """An encoder expects its special tokens around every row."""
        ids = np.concatenate([np.array(self._ids(piece), np.int32) for piece in _pieces(text)])
        capacity = self._row_limit - len(self._opening) - len(self._closing)
        return [
            masker.unmasked_row(np.array([*self._opening, *block, *self._closing], np.int32))
            for block in in_parts(ids, capacity)
        ]

    def _labelled(self, example: Labelled) -> Row:
        assert self._labels is not None
        _, text, second, label = example
        ids: Any
        types: Any = None
        if isinstance(text, Tokenized):
            ids, types = self._ready_inputs(text)
        elif second is None:
            plain = self._ids(text)
            capacity = self._row_limit - len(self._opening) - len(self._closing)
            self._count_cuts(len(plain) - capacity)
            ids = self._opening + plain[:capacity] + self._closing
        else:
            assert self._tokenizer is not None
            ids, types, excess = encode_pair(self._tokenizer, text, second, self._row_limit)
            self._count_cuts(excess)
            types = self._token_types(types if has_token_types(self._tokenizer) else None)
        if not len(ids):
            raise ValueError("the model's input has no tokens")
        end = self._family.text_config.get("eos_token_id")
        if self._family.has_source and end not in ids:
            raise ValueError(f"the input lacks the eos_token_id ({end}), where the model reads it")
        targets = self._labels.encode(label)
        return Row(np.asarray(ids, np.int32), targets, 1, len(ids), token_types=types)

    def _words(self, tagged: Tagged) -> Row:
        """Puts each word's label on its first token."""
        ids: list[int] = []
        labels: list[int] = []
        tags = number_tags(tagged.tags, self._classes)
        self._check_range("the tags", np.array(tags), len(self._classes), "classes")
        for word, tag in zip(tagged.words, tags, strict=True):
            tokens = self._ids(self._space + word if ids else word)
            later = self._continuing(tag) if self._options.label_all_tokens else IGNORED
            ids += tokens
            labels += [later if index else tag for index in range(len(tokens))]
        capacity = self._row_limit - len(self._opening) - len(self._closing)
        self._count_cuts(len(ids) - capacity)
        return self._row(
            self._opening + ids[:capacity] + self._closing,
            [IGNORED] * len(self._opening) + labels[:capacity] + [IGNORED] * len(self._closing),
        )

    def _continuing(self, tag: int) -> int:
        """The rest of a word that begins an entity (B-PER) is inside it (I-PER)."""
        name = "" if tag == IGNORED else list(self._classes)[tag]
        return self._classes.get("I-" + name[2:], tag) if name.startswith("B-") else tag

    @staticmethod
    def _check_range(name: str, ids: Any, size: int, what: str) -> None:
        wrong = ids[((ids < 0) | (ids >= size)) & ((ids != IGNORED) | name.endswith("_ids"))]
        if wrong.size:
            raise ValueError(f"{name} hold {wrong[0]}, but the model's {what} are 0 to {size - 1}")

    def _token_types(self, given: Any) -> Ids | None:
        """As in transformers, a model that has no token types ignores them."""
        if given is None or not self._family.token_types:
            return None
        types = np.asarray(given)
        self._check_range("token_type_ids", types, self._family.token_types, "token types")
        return types.astype(np.int32)

    def _ready_inputs(self, example: Tokenized) -> tuple[Ids, Ids | None]:
        """The ids and token types, truncated. A row without labels keeps a special last token."""
        ids = example.input_ids
        self._check_range("input_ids", ids, self._vocabulary, "ids")
        self._count_cuts(len(ids) - self._row_limit)
        kept = np.arange(min(len(ids), self._row_limit))
        ends = (*self._closing, self._family.text_config.get("eos_token_id"))
        if example.labels is None and len(ids) > len(kept) and int(ids[-1]) in ends:
            kept[-1] = len(ids) - 1
        types = None if example.token_types is None else example.token_types[kept]
        return ids[kept].astype(np.int32), self._token_types(types)

    def _ready(self, example: Tokenized) -> Row:
        _, ids, labels, _ = example
        if labels is None:
            assert self._masker is not None
            return self._masker.unmasked_row(*self._ready_inputs(example))
        family = self._family
        if self._classes:
            self._check_range("labels", labels, len(self._classes), "classes")
        else:
            is_shared = family.classes == family.vocabulary
            self._check_range(
                "labels", labels, self._vocabulary if is_shared else family.classes, "ids"
            )
        if self._task != "seq2seq":
            inputs, types = self._ready_inputs(example)
            return self._row(inputs, labels[: self._row_limit])._replace(token_types=types)
        self._check_range("input_ids", ids, self._vocabulary, "ids")
        self._count_cuts(len(ids) - self._source_limit, len(labels) - self._target_limit)
        ids, reference = ids[: self._source_limit], None
        if self._tokenizer and self._options.predict_with_generate:
            reference = self._tokenizer.decode(labels)
        return self._row(ids, labels[: self._target_limit], len(ids), reference)
