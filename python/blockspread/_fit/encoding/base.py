"""What all encoders share: tokenizing a stream in batches, special tokens, and length limits."""

import datetime
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..._devices.inputs import IGNORED
from ..._loading.family import Family
from ..._tokenizer import Tokenizer, special_ids, token_of, tokenize, tokenize_long
from ..._tokens import WINDOW_CHARACTERS, Tokens
from ..._util.garbage import uncollected
from ..data import Example, Instruction, Pair, Tokenized
from ..data.chats import joined
from ..masking import Masker
from ..options import Options
from ..rows import Ids, Row, Rows, Store
from .tally import Log

_USUAL_LENGTH = 1024
_USUAL_TARGET_LENGTH = 128
# The most examples in one call of the tokenizer.
_BATCH_EXAMPLES = 1024
# Version 0.1.0 tokenized a long document in parts of at least this size.
_RELEASED_PART = re.compile(rf".{{{2**20}}}.*?(?<=\S)(?=\n)|.+", re.DOTALL)


@dataclass(frozen=True)
class Setting:
    family: Family
    tokenizer: Tokenizer | None
    options: Options
    # The size of the model's vocabulary during training.
    vocabulary: int
    # Whether to tokenize as version 0.1.0 did, so that a run that it started can be resumed.
    as_released: bool
    # When the run was first started. Some chat templates write the date.
    started: datetime.datetime


class Draft(NamedTuple):
    """An example that waits for the tokenizer.

    `finish` takes the tokens of each of `texts` and then of `targets`, and stores the rows.
    """

    finish: Callable[..., None]
    texts: Sequence[str] = ()
    targets: Sequence[str] = ()


def generation_length(options: Options) -> int:
    """The most tokens that an evaluation generates, if the model has positions for them."""
    return options.generation_max_length or options.max_target_length or _USUAL_TARGET_LENGTH


def plain_prompt(family: Family, *fields: str) -> str:
    """An instruction as a model without a template gets it. A causal model continues this text."""
    return joined(*fields) + ("" if family.has_source else "\n\n")


def as_pair(example: Instruction, family: Family) -> Pair:
    prompt = plain_prompt(family, example.system, example.instruction, example.input)
    return Pair(example.where, prompt, example.output)


def check_range(name: str, ids: Any, size: int, what: str) -> None:
    wrong = ids[((ids < 0) | (ids >= size)) & ((ids != IGNORED) | name.endswith("_ids"))]
    if wrong.size:
        raise ValueError(f"{name} hold {wrong[0]}, but the model's {what} are 0 to {size - 1}")


class Frame:
    """The special ids around a text. A text that has them already does not get them twice."""

    def __init__(self, setting: Setting, opening: list[int], closing: list[int]) -> None:
        self.opening, self.closing, self.size = opening, closing, len(opening) + len(closing)
        self._looks = not setting.as_released
        tokenizer = setting.tokenizer
        self._starts, self._ends = (
            tuple(token_of(tokenizer, id) for id in ids) if tokenizer else ()
            for ids in (opening, closing)
        )

    def strip(self, text: str) -> str:
        """The text without the special tokens at its ends."""
        if not self._looks:
            return text
        return self.tidy(text).removeprefix("".join(self._starts)).removesuffix("".join(self._ends))

    def tidy(self, text: str) -> str:
        """Spaces after a text's own end token would hide that token."""
        return bare if self._looks and (bare := text.rstrip()).endswith(self._ends) else text

    def inside(self, ids: Sequence[int]) -> slice:
        """The ids without the special ids that the text itself has at its ends."""
        start, stop = 0, len(ids)
        while self._looks and start < min(stop, len(self.opening)) and ids[start] in self.opening:
            start += 1
        least = max(start, stop - len(self.closing))
        while self._looks and stop > least and ids[stop - 1] in self.closing:
            stop -= 1
        return slice(start, stop)

    def bare(self, tokens: Tokens) -> list[int]:
        ids = tokens.ids
        return ids[self.inside(ids)]

    def around(self, ids: list[int], limit: int) -> tuple[list[int], int]:
        """The framed ids, truncated on the right, and by how many ids they were too long."""
        capacity = limit - self.size
        return self.opening + ids[:capacity] + self.closing, len(ids) - capacity


class Encoder:
    """Turns one stream of examples into rows. A subclass says how, for its task."""

    def __init__(self, setting: Setting) -> None:
        self._setting, self._options, self._family = setting, setting.options, setting.family
        self.log, self._store = Log(), Store()
        # The ids with which the rows teach a causal model to stop.
        self.end_ids: list[int] = []
        # Whether only max_seq_length limits a row, which is then truncated on the right.
        self.has_one_limit = False
        self.masker: Masker | None = None
        tokenizer = setting.tokenizer
        self._frame = Frame(setting, *(special_ids(tokenizer) if tokenizer else ([], [])))
        end = None if tokenizer is None else tokenizer.eos_token_id
        # The model must learn to stop, so targets get an EOS even if the tokenizer adds none.
        self._ending = self._frame.closing or ([] if end is None else [end])
        self._may_overflow = tokenizer is not None and len(tokenizer) > setting.vocabulary
        # GPT-2's unknown token is its EOS, and never replaces a character.
        unknown = tokenizer and tokenizer.unk_token_id
        self._unknown_id = None if unknown in self._ending else unknown

        self.row_limit = self._limit("max_seq_length", _USUAL_LENGTH)
        self._source_limit = self._limit("max_source_length", self.row_limit)
        usual = self.row_limit if self._family.task == "causal-lm" else _USUAL_TARGET_LENGTH
        self._target_limit = self._limit("max_target_length", usual)

    def _limit(self, name: str, usual: int) -> int:
        given: int | None = getattr(self._options, name)
        positions = self._family.positions
        if given is not None and given > positions:
            raise ValueError(f"{name} is {given}, but the model has only {positions} positions")
        if given is not None and given <= len(self._frame.opening) + len(self._ending):
            raise ValueError(f"{name} is {given}, which leaves room only for special tokens")
        return given or int(min(usual, positions))

    @property
    def _tokenizer(self) -> Tokenizer:
        if self._setting.tokenizer is None:
            raise ValueError(
                "this example needs a tokenizer, but the first did not; pass --tokenizer"
            )
        return self._setting.tokenizer

    def _draft(self, example: Any) -> Draft:
        raise NotImplementedError

    def _row(self, ids: Ids, stored: Ids) -> Row:
        """Makes a row from its ids, and from the labels as `_keep` was given them."""
        # No position predicts a causal model's first label.
        counted = np.count_nonzero(stored[self._family.task == "causal-lm" :] != IGNORED)
        return Row(ids, stored, int(counted), len(ids) + len(stored) * self._has_targets)

    @property
    def _has_targets(self) -> bool:
        return self._family.task == "seq2seq"

    def encode(self, examples: Iterator[Example]) -> Rows:
        first = next(examples)
        examples, goes_on = itertools.chain([first], examples), True
        while goes_on:
            # A batch's objects would live long enough to cause many full collections.
            with uncollected():
                goes_on = self._encode_batch(examples)
        if not self._store:
            within = f" in the {self.row_limit} tokens of --max-seq-length" * self.has_one_limit
            raise ValueError(f"no example has a label to count{within}; the first is {first.where}")
        return Rows(self._store, self._row, has_targets=self._has_targets)

    def _encode_batch(self, examples: Iterator[Example]) -> bool:
        """Returns False if there were no more examples."""
        batch: list[tuple[str, Draft]] = []
        characters = 0
        for example in itertools.islice(examples, _BATCH_EXAMPLES):
            try:
                batch.append((example.where, draft := self._draft(example)))
            except ValueError as error:
                raise ValueError(f"{example.where}: {error}") from error
            characters += sum(map(len, draft.texts)) + sum(map(len, draft.targets))
            if characters > WINDOW_CHARACTERS:
                break
        texts = self._tokenize([text for _, draft in batch for text in draft.texts], False)
        targets = self._tokenize([text for _, draft in batch for text in draft.targets], True)
        for where, (finish, own_texts, own_targets) in batch:
            tokens = itertools.islice(texts, len(own_texts))
            try:
                finish(*tokens, *itertools.islice(targets, len(own_targets)))
            except ValueError as error:
                raise ValueError(f"{where}: {error}") from error
            self.log.examples += 1
        return bool(batch)

    def _tokenize(self, texts: list[str], is_target: bool) -> Iterator[Tokens]:
        return iter(tokenize(self._tokenizer, texts, is_target=is_target) if texts else ())

    def _keep(
        self,
        ids: list[int],
        labels: Sequence[int],
        token_types: Sequence[int] = (),
        reference: tuple[int, str] | None = None,
    ) -> None:
        """Stores a row. `reference` is its prompt's length, and the text that should follow."""
        if not ids:
            raise ValueError("the model's input has no tokens")
        self._check_known(ids)
        wanted = reference if self._options.predict_with_generate else None
        self._store.append(self.log.examples, ids, labels, token_types, wanted)

    def _check_known(self, ids: list[int]) -> None:
        """Some published tokenizers have a token that their model lacks, and seldom use it."""
        if self._may_overflow and (id := max(ids, default=0)) >= self._setting.vocabulary:
            raise ValueError(
                f"the text has the token {token_of(self._tokenizer, id)!r}, whose id is {id}. The "
                f"tokenizer has {len(self._tokenizer)} tokens, but the model's vocabulary only "
                f"{self._setting.vocabulary}. If it is the right tokenizer, pass "
                "--resize-token-embeddings"
            )

    def _note_unknown(self, target: list[int]) -> None:
        if self._unknown_id is not None:
            self.log.note("unknown_target", self._unknown_id in target)

    def _document(self, text: str, store: Callable[[Ids], None]) -> Draft:
        """Calls `store` with the ids of a text of any length, without its special ids."""

        def finish(*tokens: Tokens) -> None:
            if tokens:
                parts: Iterable[list[int]] = [tokens[0].ids]
            elif self._setting.as_released:
                pieces = (each[0] for each in _RELEASED_PART.finditer(text))
                parts = (next(self._tokenize([piece], False)).ids for piece in pieces)
            else:
                parts = tokenize_long(self._tokenizer, text)
            ids = np.concatenate([np.array(part, np.int32) for part in parts])
            store(ids[self._frame.inside(ids)])  # type: ignore[arg-type]

        text = self._frame.tidy(text)
        return Draft(finish, [text] * (len(text) <= WINDOW_CHARACTERS))

    def _token_types(self, given: Any) -> list[int]:
        """As in transformers, a model that has no token types ignores them."""
        if given is None or not self._family.token_types:
            return []
        types = np.asarray(given)
        check_range("token_type_ids", types, self._family.token_types, "token types")
        return list(types.tolist())

    def _given_inputs(self, example: Tokenized) -> tuple[list[int], list[int]]:
        """The ids and token types, truncated. A row without labels keeps a special last token."""
        ids = example.input_ids
        check_range("input_ids", ids, self._setting.vocabulary, "ids")
        self.log.note("source_excess", len(ids) - self.row_limit)
        kept = np.arange(min(len(ids), self.row_limit))
        ends = (*self._frame.closing, self._family.text_config.get("eos_token_id"))
        if example.labels is None and len(ids) > len(kept) and int(ids[-1]) in ends:
            kept[-1] = len(ids) - 1
        types = None if example.token_types is None else example.token_types[kept]
        return ids[kept].tolist(), self._token_types(types)
