"""Text to ids and back: a thin wrapper over transformers' `AutoTokenizer`.

transformers is imported when the first tokenizer is loaded, because importing it takes seconds.
"""

# ruff: noqa: SLF001  (the functions here give the package what a Tokenizer keeps from users)

import copy
import datetime
import functools
import inspect
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import _tokens
from ._chat_template import ChatTemplate, Rendering
from ._devices.inputs import IGNORED, read_ids
from ._io.repository import Repository
from ._util.arguments import choice, counted, integer, is_integer, strings, suggestion
from ._util.padding import mask_of, pad
from .errors import warn

# The arguments with which transformers takes a source and a target.
_SIDES = ("text", "text_target")
LANGUAGES = dict(zip(_SIDES, ("src_lang", "tgt_lang"), strict=True))
# transformers pads and truncates by changing the tokenizer's state, which other threads would see.
_changing_state = threading.Lock()


def _read_texts(value: Any, name: str) -> list[str]:
    is_many = isinstance(value, Iterable) and not isinstance(value, str | bytes | dict)
    texts = list(value) if is_many else [value]
    if not texts:
        raise ValueError(f"{name} must hold at least one string")
    for text in texts:
        if not isinstance(text, str):
            raise TypeError(f"{name} must be one or more strings, not {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"{name} is not valid Unicode: {error}") from error
    return texts


def _padding_side(model_type: str) -> str:
    """A decoder-only model continues from the last position, so it is padded on the left."""
    from transformers.models.auto.modeling_auto import (
        MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    )

    # BART and BERT are also listed as causal models, but they have an encoder.
    has_encoder = (
        model_type in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
        or model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    )
    is_causal = model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return "left" if is_causal and not has_encoder else "right"


def _find_frame(inner: Any, **sample: str) -> tuple[list[int], list[int]]:
    """The special ids before and after a text. transformers has no call that lists them."""
    encoded = inner(**sample, return_special_tokens_mask=True, verbose=False)
    ids, is_special = encoded["input_ids"], encoded["special_tokens_mask"]
    return ids[: is_special.index(0)], ids[len(ids) - is_special[::-1].index(0) :]


class EncodedPair(NamedTuple):
    ids: list[int]
    token_types: list[int]
    # How many tokens were truncated.
    excess: int


def find_language_codes(inner: Any) -> list[str]:
    """The codes of a tokenizer that marks each text with its language; otherwise nothing."""
    if not hasattr(inner, "set_src_lang_special_tokens"):
        return []
    if codes := getattr(inner, "lang_code_to_id", None):
        return list(codes)
    named = [token for token in inner.special_tokens_map.values() if isinstance(token, str)]
    return [token for token in inner.get_added_vocab() if token not in named]


class Tokenizer:
    """Turns text into batches of ids, and ids into text. `load_tokenizer` creates a tokenizer.

    `bos_token_id`, `eos_token_id`, `unk_token_id` and `pad_token_id` are None where there is no
    such token, except that a model with no pad token pads with its EOS. ``len(tokenizer)`` is one
    more than its highest id.

    >>> tokenizer = bs.load_tokenizer("google-t5/t5-small")
    >>> tokenizer.batch_decode(tokenizer(["Hello", "Hello world"])["input_ids"])
    ['Hello', 'Hello world']
    """

    # The settings that replace tokenizer_config.json's, also in a saved model.
    _settings: Mapping[str, Any] = {}
    # The sides whose language is only a default of the tokenizer's class.
    _assumed_languages: tuple[str, ...] = ()

    def __init__(self, inner: Any, config: dict[str, Any], repository: Repository) -> None:
        self._inner = inner
        self._repository = repository
        vocabulary = inner.get_vocab()
        self._size: int = max(vocabulary.values()) + 1
        self.bos_token_id: int | None = inner.bos_token_id
        self.eos_token_id: int | None = inner.eos_token_id
        self.unk_token_id: int | None = inner.unk_token_id
        # A bare tokenizer.json does not say which token is the EOS, but the model's config does.
        nested = config.get("text_config")
        eos = {**config, **(nested if isinstance(nested, dict) else {})}.get("eos_token_id")
        if self.eos_token_id is None and is_integer(eos) and eos in range(self._size):
            self.eos_token_id = eos
        own_pad: int | None = inner.pad_token_id
        self.pad_token_id = self.eos_token_id if own_pad is None else own_pad
        model_type = config.get("model_type")
        self.padding_side = _padding_side(str(model_type)) if model_type else inner.padding_side

        if find_language_codes(inner) and inner.tgt_lang is None:
            inner.tgt_lang = inner.src_lang  # some classes do this themselves, and others fail
        # A translation model may frame a target with other ids, such as another language's code.
        sample = f"a {max(vocabulary, key=vocabulary.get)}"
        self._frames = {side: _find_frame(inner, **{side: sample}) for side in _SIDES}

    @functools.cached_property
    def _decoded_size(self) -> int:
        """A translation model may write with a vocabulary of its own."""
        if getattr(self._inner, "separate_vocabs", False):
            return int(max(self._inner.target_encoder.values())) + 1
        return self._size

    def __repr__(self) -> str:
        return f"<blockspread.Tokenizer {self._repository.name}, {self._size:,} tokens>"

    def __len__(self) -> int:
        return self._size

    @property
    def padding_side(self) -> str:
        """Where short rows are padded: "left" for decoder-only families, and otherwise "right".

        To train a decoder-only model, pad on the right, so that every row starts at position 0.

        >>> tokenizer.padding_side = "right"
        """
        return self._padding_side

    @padding_side.setter
    def padding_side(self, side: str) -> None:
        self._padding_side = choice("padding_side", side, ("left", "right"))

    def _warn_of_language(self, side: str) -> None:
        if side in self._assumed_languages:
            name = LANGUAGES[side]
            warn(
                f"the tokenizer marks {side} with a language, and none was named, so it uses "
                f"{getattr(self._inner, name)!r}; pass {name}= to load_tokenizer"
            )

    def _pair(self, first: str, second: str, max_length: int | None, special: bool) -> EncodedPair:
        """Truncates the longer text first, as transformers does."""
        if special:
            self._warn_of_language("text")
        # In lists, since transformers takes a lone empty string for no second text.
        encoded = self._inner(
            [first],
            [second],
            add_special_tokens=bool(special),
            return_special_tokens_mask=True,
            return_token_type_ids=True,
            verbose=False,
        )
        ids, types = encoded["input_ids"][0], encoded["token_type_ids"][0]
        places = [at for at, mark in enumerate(encoded["special_tokens_mask"][0]) if not mark]
        framing = len(ids) - len(places)
        if max_length is None or len(ids) <= integer("max_length", max_length, max(framing, 1)):
            return EncodedPair(ids, types, 0)
        border, capacity = len(self._rows(None, False, text=[first])[0]), max_length - framing
        shorter, longer = sorted([places[:border], places[border:]], key=len)
        kept = min(len(shorter), capacity // 2)
        cut = {*shorter[kept:], *longer[capacity - kept :]}
        left = [at for at in range(len(ids)) if at not in cut]
        return EncodedPair([ids[at] for at in left], [types[at] for at in left], len(cut))

    def _rows(self, max_length: int | None, special: bool, **texts: list[str]) -> list[list[int]]:
        """`texts` is either `text` or `text_target`."""
        if special:
            self._warn_of_language(next(iter(texts)))
        batch = self._inner(**texts, add_special_tokens=bool(special), verbose=False)
        rows: list[list[int]] = batch["input_ids"]
        if max_length is None:
            return rows
        prefix, suffix = self._frames[next(iter(texts))] if special else ([], [])
        most = integer("max_length", max_length, max(len(prefix) + len(suffix), 1))
        return [row if len(row) <= most else row[: most - len(suffix)] + suffix for row in rows]

    def __call__(
        self,
        text_or_texts: str | Iterable[str],
        text_pair: str | Iterable[str] | None = None,
        *,
        text_target: str | Iterable[str] | None = None,
        max_length: int | None = None,
        add_special_tokens: bool = True,
        return_token_type_ids: bool | None = None,
        **options: Any,
    ) -> dict[str, NDArray[np.int64]]:
        """Returns `input_ids` and `attention_mask`, each [rows, length], padded to the longest row.

        `text_pair` gives each row a second text. Pairs also get `token_type_ids` if the tokenizer's
        model takes them, unless `return_token_type_ids` says otherwise. `text_target` adds
        `labels`, padded on the right with -100.

        Nothing is truncated unless `max_length` is given. Long texts and targets are then truncated
        on the right, the longer text of a pair first, and keep their special tokens.

        Other `options` go to transformers, such as `truncation`, `truncation_side`,
        `is_split_into_words` and `return_offsets_mapping`. The result is then its `BatchEncoding`.

        >>> tokenizer(["Hello", "Hello world"])["input_ids"].tolist()
        [[8774, 1, 0], [8774, 296, 1]]
        >>> out = model.forward(**tokenizer("Hello", text_target="Hallo"))
        """
        if options:
            options = {"truncation": max_length is not None, **options, "max_length": max_length}
            options["add_special_tokens"] = add_special_tokens
            options["return_token_type_ids"] = return_token_type_ids
            return self._pass_on(text_or_texts, text_pair, text_target, options)
        texts = _read_texts(text_or_texts, "text")

        def one_for_each(value: Any, name: str) -> list[str]:
            if len(others := _read_texts(value, name)) != len(texts):
                raise ValueError(
                    f"{name} has {counted(len(others), 'row')}, but text has {len(texts)}"
                )
            return others

        if text_pair is None:
            rows = self._rows(max_length, add_special_tokens, text=texts)
            types = [[0] * len(row) for row in rows]
        else:
            pairs = [
                self._pair(first, second, max_length, add_special_tokens)
                for first, second in zip(texts, one_for_each(text_pair, "text_pair"), strict=True)
            ]
            rows, types = [pair.ids for pair in pairs], [pair.token_types for pair in pairs]
        # The mask hides the padding, so any id serves where there is neither a pad nor an EOS.
        batch = {
            "input_ids": pad(rows, self.pad_token_id or 0, self.padding_side),
            "attention_mask": mask_of(rows, self.padding_side).astype(np.int64),
        }
        if return_token_type_ids is None:
            return_token_type_ids = text_pair is not None and has_token_types(self)
        if return_token_type_ids:
            batch["token_type_ids"] = pad(types, 0, self.padding_side)
        if text_target is not None:
            targets = one_for_each(text_target, "text_target")
            labels = self._rows(max_length, add_special_tokens, text_target=targets)
            batch["labels"] = pad(labels, IGNORED)
        return batch

    @functools.cached_property
    def _changeable(self) -> Any:
        """A copy of transformers' tokenizer, for the calls that change its state."""
        inner = copy.deepcopy(self._inner)
        inner.pad_token = token_of(self, self.pad_token_id or 0)
        return inner

    def _pass_on(
        self, text: Any, pair: Any, target: Any, options: dict[str, Any]
    ) -> dict[str, Any]:
        known = [*inspect.signature(self._inner.__call__).parameters, "truncation_side"]
        for name in options:
            if name not in known:  # transformers would ignore it
                raise TypeError(f"a tokenizer has no option {name!r}.{suggestion(name, known)}")
        side = choice("truncation_side", options.pop("truncation_side", "right"), ("left", "right"))
        usual = {"padding": True, "padding_side": self.padding_side, "return_tensors": "np"}
        options = {**usual, "verbose": False, **options}
        if options["add_special_tokens"]:
            self._warn_of_language("text")
        with _changing_state:
            self._changeable.truncation_side = side
            batch: dict[str, Any] = self._changeable(text, pair, **options)
            if target is not None:
                fixed = {"padding": True, "padding_side": "right", "return_attention_mask": True}
                labels = self._changeable(text_target=target, **options | fixed)
                batch["labels"] = np.where(labels["attention_mask"], labels["input_ids"], IGNORED)
        return batch

    @property
    def chat_template(self) -> str | dict[str, str] | None:
        """The Jinja template that turns messages into text, or None. A few models name several.

        >>> print(tokenizer.chat_template)
        None
        """
        return self._inner.chat_template or None

    def apply_chat_template(
        self,
        conversation: Sequence[Any],
        *,
        tokenize: bool = True,
        return_dict: bool = True,
        return_assistant_tokens_mask: bool = False,
        **options: Any,
    ) -> Any:
        """Renders a list of messages, or a list of such lists, as transformers does.

        The result is a padded batch; or text with ``tokenize=False``; or lists of ids with
        ``return_dict=False``. The `options` are transformers', such as `add_generation_prompt` and
        `tools`, or the template's own variables. `return_assistant_tokens_mask` adds
        `assistant_masks`, which is 1 for the assistant's turns and their end tokens, whether or not
        the template marks them.

        >>> messages = [{"role": "user", "content": "Name a colour."}]
        >>> prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        """
        if not isinstance(conversation, list | tuple) or not conversation:
            raise TypeError("conversation must be a list of messages, each with a role and content")
        is_batch = isinstance(conversation[0], list | tuple)
        template = ChatTemplate(self._inner, options.pop("chat_template", None))
        names = ("padding", "truncation", "max_length", "return_tensors")
        shape = {name: options.pop(name) for name in names if name in options}
        chats: Sequence[Any] = conversation if is_batch else [conversation]
        if return_assistant_tokens_mask:
            if not (tokenize and return_dict):
                raise ValueError("return_assistant_tokens_mask needs tokenize and return_dict")
            found = [template.find_turns(chat, **options) for chat in chats]
            return self._with_masks(found, shape)
        texts = [template.render(chat, **options) for chat in chats]
        if tokenize and return_dict:
            return self(texts, add_special_tokens=False, **shape)
        rows: Any = texts
        if tokenize:
            lists = {"padding": False, "return_tensors": None, **shape}
            rows = self(texts, add_special_tokens=False, **lists)["input_ids"]
        return rows if is_batch else rows[0]

    def _with_masks(self, chats: list[Rendering], shape: dict[str, Any]) -> Any:
        texts = [chat.text for chat in chats]
        batch = self(texts, add_special_tokens=False, **shape)
        is_token = np.asarray(batch["attention_mask"]) != 0
        batch["assistant_masks"] = masks = np.zeros(is_token.shape, np.int64)
        for row, (chat, tokens) in enumerate(zip(chats, tokenize(self, texts), strict=True)):
            columns = np.flatnonzero(is_token[row])
            for turn in chat.turns:
                masks[row, columns[slice(*_tokens.token_range(tokens, turn.start, turn.end))]] = 1
        return batch

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Returns one text's ids, by default with the special tokens that the model expects.

        >>> tokenizer.encode("Hello world")
        [8774, 296, 1]
        """
        if not isinstance(text, str):
            raise TypeError(f"text must be a string, not {type(text).__name__}")
        return self._rows(None, add_special_tokens, text=_read_texts(text, "text"))[0]

    def decode(self, ids: Any, skip_special_tokens: bool = True) -> str:
        """Decodes one row of ids: a list, a NumPy array, a `Tensor` or a DLPack tensor.

        It skips -100, and ids beyond the tokenizer, which a model with a padded vocabulary can
        produce.

        >>> tokenizer.decode([8774, 296, 1, -100])
        'Hello world'
        """
        row = read_ids(ids, "ids")
        if row.ndim > 1:
            raise ValueError(f"ids must be one row, but its shape is {row.shape}; use batch_decode")
        row = row[(row != IGNORED) & (row < self._decoded_size)]
        if (row < 0).any():
            raise ValueError(f"ids holds {row.min()}; the only negative id is {IGNORED}")
        text: str = self._inner.decode(
            row.tolist(),
            skip_special_tokens=bool(skip_special_tokens),
            clean_up_tokenization_spaces=False,
        )
        return text

    @property
    def mask_token_id(self) -> int | None:
        """The id that a masked language model fills in, or None.

        >>> print(tokenizer.mask_token_id)
        None
        """
        return named_id(self, "mask")

    def convert_ids_to_tokens(self, ids: Any) -> list[str]:
        """The vocabulary's entry for each id of one row, as for showing a token's class.

        >>> tokenizer.convert_ids_to_tokens([8774, 296, 1])
        ['▁Hello', '▁world', '</s>']
        """
        row = read_ids(ids, "ids")
        if row.ndim != 1 or ((row < 0) | (row >= self._size)).any():
            raise ValueError(f"ids must be one row of ids from 0 to {self._size - 1}")
        return [token_of(self, id) for id in row.tolist()]

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        """The id of an entry of the vocabulary, such as a language's code, or a list of such ids.

        An unknown token raises an error, where transformers would give the id of "<unk>".

        >>> tokenizer.convert_tokens_to_ids("</s>")
        1
        """
        if not isinstance(tokens, str):
            return [self.convert_tokens_to_ids(each) for each in strings("a token", tokens)]
        id = self._inner.convert_tokens_to_ids(tokens)
        if id is None or token_of(self, id) != tokens:
            raise ValueError(f"{tokens!r} is not one token of the vocabulary; see encode")
        return id

    def batch_decode(self, rows: Any, skip_special_tokens: bool = True) -> list[str]:
        """Decodes each row of a [rows, length] tensor, or of a list of rows of any lengths.

        >>> tokenizer.batch_decode([[8774, 1], [8774, 296, 1]])
        ['Hello', 'Hello world']
        """
        each = rows if isinstance(rows, list | tuple) else np.atleast_1d(read_ids(rows, "rows"))
        for index, row in enumerate(each):
            if row is None:
                raise ValueError(f"rows[{index}] is None, as a skipped prompt's result is")
            if isinstance(row, list | tuple) and row and isinstance(row[0], list | tuple):
                raise ValueError(
                    f"rows[{index}] holds several sequences; decode each prompt's own, as in "
                    "[tokenizer.batch_decode(each) for each in rows]"
                )
        arrays = [read_ids(row, "rows") for row in each]
        if wrong := [row.ndim + 1 for row in arrays if row.ndim != 1]:
            hint = "for one row, use decode" if wrong[0] == 1 else f"it has {wrong[0]} axes"
            raise ValueError(f"rows must have the shape [rows, length]; {hint}")
        return [self.decode(row, skip_special_tokens) for row in arrays]


def check_tokenizer(tokenizer: object) -> Tokenizer:
    if not isinstance(tokenizer, Tokenizer):
        raise TypeError(
            f"tokenizer must come from bs.load_tokenizer, not {type(tokenizer).__name__}"
        )
    return tokenizer


def special_ids(tokenizer: Tokenizer, *, is_target: bool = False) -> tuple[list[int], list[int]]:
    """The special ids that the tokenizer puts before a text, and those that it puts after it."""
    prefix, suffix = tokenizer._frames[_SIDES[is_target]]
    return list(prefix), list(suffix)


def plain_ids(tokenizer: Tokenizer, text: str, *, is_target: bool = False) -> list[int]:
    """The ids of a text, without the special ids around it."""
    return tokenizer._rows(None, False, **{_SIDES[is_target]: [text]})[0]


def tokenize(
    tokenizer: Tokenizer, texts: Sequence[str], *, is_target: bool = False
) -> Sequence[_tokens.Tokens]:
    return _tokens.tokenize(tokenizer._inner, texts, _SIDES[is_target])


def tokenize_long(tokenizer: Tokenizer, text: str) -> Iterator[list[int]]:
    return _tokens.tokenize_long(tokenizer._inner, text)


def chat_template_of(tokenizer: Tokenizer, now: datetime.datetime | None = None) -> ChatTemplate:
    return ChatTemplate(tokenizer._inner, now=now)


def encode_pair(tokenizer: Tokenizer, first: str, second: str, max_length: int) -> EncodedPair:
    return tokenizer._pair(first, second, max_length, True)


def has_token_types(tokenizer: Tokenizer) -> bool:
    return "token_type_ids" in tokenizer._inner.model_input_names


def named_id(tokenizer: Tokenizer, role: str) -> int | None:
    """The id of the token that the tokenizer's files name for a role, such as "mask" or "pad"."""
    id: int | None = getattr(tokenizer._inner, f"{role}_token_id")
    return id


def all_special_ids(tokenizer: Tokenizer) -> list[int]:
    return sorted({*tokenizer._inner.all_special_ids})


def token_of(tokenizer: Tokenizer, id: int) -> str:
    return str(tokenizer._inner.convert_ids_to_tokens(id))


def language_codes(tokenizer: Tokenizer) -> list[str]:
    return find_language_codes(tokenizer._inner)


def language_of(tokenizer: Tokenizer, *, is_target: bool, stored_too: bool) -> str | None:
    """The language that `load_tokenizer` was given, or with `stored_too` that the files name."""
    side = _SIDES[is_target]
    if stored_too and side not in tokenizer._assumed_languages:
        return getattr(tokenizer._inner, LANGUAGES[side], None)
    return tokenizer._settings.get(LANGUAGES[side])


def inner_of(tokenizer: Tokenizer) -> Any:
    """transformers' tokenizer, which must not be changed."""
    return tokenizer._inner


def vocabulary_of(tokenizer: Tokenizer) -> dict[str, int]:
    return dict(tokenizer._inner.get_vocab())
