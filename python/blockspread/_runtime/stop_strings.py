"""Gives the core the bytes of `stop_strings`, and the bytes that each token adds to a text."""

import json
import re
import reprlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._io.repository import Repository
from .._tokenizer import Tokenizer, inner_of
from .._tokenizer_loading import load_from
from .._util.arguments import strings
from .._util.limits import STOP_BYTES
from ..errors import CheckpointError
from .token_rules import offsets_of

# Bytes, and the offsets that divide them.
_Packed = tuple[NDArray[np.uint8], NDArray[np.int32]]

# The text of an id that the tokenizer lacks. UTF-8 never has this byte, so no match spans it.
_NO_TOKEN = b"\xff"
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# A byte-level vocabulary writes a printable byte as itself, and numbers the others from U+0100.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}

# Reading a large vocabulary takes about a second, so it is done once for each tokenizer.
_own_tokenizers: weakref.WeakKeyDictionary[Repository, Any] = weakref.WeakKeyDictionary()
_texts: weakref.WeakKeyDictionary[Any, tuple[tuple[int, int], _Packed]]
_texts = weakref.WeakKeyDictionary()


def _pack(texts: Sequence[bytes]) -> _Packed:
    return np.frombuffer(b"".join(texts), np.uint8), offsets_of(texts)


def _decoder_types(decoder: Any) -> Iterator[str]:
    yield decoder["type"]
    for each in decoder.get("decoders", ()):
        yield from _decoder_types(each)


def _byte_reader(inner: Any) -> Callable[[str], bytes | None]:
    """Reads the tokens that stand for raw bytes, which may be only part of a character."""
    decoder = getattr(getattr(inner, "backend_tokenizer", None), "decoder", None)
    types = set() if decoder is None else {*_decoder_types(json.loads(decoder.__getstate__()))}

    def read(token: str) -> bytes | None:
        if "ByteFallback" in types:
            return bytes.fromhex(byte[1]) if (byte := _FALLBACK_BYTE.fullmatch(token)) else None
        if "ByteLevel" in types and _BYTE_OF.keys() >= set(token):
            return bytes(map(_BYTE_OF.__getitem__, token))
        return None

    return read


def _read_texts(inner: Any, vocabulary: int) -> _Packed:
    """A token is decoded after a word, since a decoder drops the space at the start of a text."""
    read_bytes, word = _byte_reader(inner), inner.tokenize("a")
    start = inner.convert_tokens_to_string(word)
    has_own_target = getattr(inner, "separate_vocabs", False)
    texts = [_NO_TOKEN] * vocabulary
    for token, id in (inner.target_encoder if has_own_target else inner.get_vocab()).items():
        if id >= vocabulary:
            continue
        if (text := read_bytes(token)) is None:
            both = inner.convert_tokens_to_string([*word, token])
            text = both.removeprefix(start).encode()
        texts[id] = text
    return _pack(texts)


def _token_texts(tokenizer: Any, vocabulary: int) -> _Packed:
    inner = inner_of(tokenizer) if isinstance(tokenizer, Tokenizer) else tokenizer
    if not hasattr(inner, "convert_tokens_to_string"):
        raise TypeError(
            "tokenizer must come from bs.load_tokenizer or from transformers, not "
            + type(tokenizer).__name__
        )
    sizes = len(inner), vocabulary  # tokens may have been added since the last call
    if (known := _texts.get(inner)) is None or known[0] != sizes:
        _texts[inner] = known = sizes, _read_texts(inner, vocabulary)
    return known[1]


def _own_tokenizer(repository: Repository | None) -> Any:
    """Returns transformers' tokenizer, since ours would keep the repository alive."""
    remedy = "stop_strings needs a tokenizer; pass tokenizer= to generate"
    if repository is None:
        raise ValueError(f"{remedy}, since this model was not loaded from a folder or the hub")
    if repository not in _own_tokenizers:
        try:
            _own_tokenizers[repository] = inner_of(load_from(repository))
        except CheckpointError as error:
            raise ValueError(f"{remedy}, since the model's own cannot be read: {error}") from error
    return _own_tokenizers[repository]


def _encode(given: Any) -> list[bytes]:
    try:
        encoded = [each.encode() for each in strings("each of stop_strings", given)]
    except UnicodeEncodeError as error:
        raise ValueError(f"stop_strings is not valid Unicode: {error}") from error
    if not all(encoded):
        raise ValueError("stop_strings must not hold an empty string")
    if (size := sum(map(len, encoded))) > STOP_BYTES:
        raise ValueError(f"stop_strings has {size:,} bytes in all, but the most is {STOP_BYTES:,}")
    return encoded


def for_core(
    given: Any, tokenizer: Any, repository: Repository | None, vocabulary: int
) -> dict[str, _Packed | None]:
    """The core's options. Without a `tokenizer`, the one in the model's `repository` is used."""
    encoded = [] if given is None else _encode(given)
    if not encoded:
        return {"stop_strings": None, "token_texts": None}
    texts = _token_texts(_own_tokenizer(repository) if tokenizer is None else tokenizer, vocabulary)
    if not any(last in texts[0] for last in {each[-1] for each in encoded}):
        raise ValueError(
            f"stop_strings={reprlib.repr(given)} can never match, since no token of the "
            "vocabulary has the last character of any of them"
        )
    return {"stop_strings": _pack(encoded), "token_texts": texts}
