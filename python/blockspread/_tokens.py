"""Tokenizes many texts at once, and finds which tokens hold a range of a text's characters."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

# A text is tokenized in windows of this size, since that takes over 100 bytes for each character.
WINDOW_CHARACTERS = 2**17
# Each window repeats this much of the last, because a token depends on the text around it.
_CONTEXT_CHARACTERS = 2**10


class Tokens(Protocol):
    """One text's tokens, without special tokens around them. A `tokenizers.Encoding` is one."""

    @property
    def ids(self) -> list[int]: ...
    def __len__(self) -> int: ...
    def token_to_chars(self, index: int, /) -> tuple[int, int]: ...


class _SlowTokens:
    """Stands in for an `Encoding`, for the tokenizers that are written in Python."""

    def __init__(self, inner: Any, text: str, side: str) -> None:
        self._inner, self._text, self._side = inner, text, side
        self.ids = self._encode(text)

    def _encode(self, text: str) -> list[int]:
        batch = self._inner(**{self._side: [text]}, add_special_tokens=False, verbose=False)
        return list(batch["input_ids"][0])

    def __len__(self) -> int:
        return len(self.ids)

    def _end(self, index: int) -> int:
        """There are no offsets, so a token ends with the shortest text that also has it."""

        def shared(length: int) -> int:
            pairs = zip(self.ids, self._encode(self._text[:length]), strict=False)
            return len([*itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)])

        return bisect.bisect_right(range(len(self._text)), index, key=shared)

    def token_to_chars(self, index: int, /) -> tuple[int, int]:
        return self._end(index - 1), self._end(index)


def tokenize(inner: Any, texts: Sequence[str], side: str = "text") -> Sequence[Tokens]:
    """`inner` is transformers' tokenizer, and `side` is "text" or "text_target"."""
    if not inner.is_fast:
        return [_SlowTokens(inner, text, side) for text in texts]
    encodings: list[Tokens] = inner.backend_tokenizer.encode_batch(texts, add_special_tokens=False)
    return encodings


def count_before(tokens: Tokens, character: int) -> int:
    """How many tokens lie wholly before a character."""
    find = tokens.token_to_chars
    return bisect.bisect_right(range(len(tokens)), character, key=lambda at: find(at)[1])


def token_range(tokens: Tokens, start: int, end: int) -> tuple[int, int]:
    """The tokens that hold any of the characters [start, end)."""
    first, last = count_before(tokens, start), count_before(tokens, end)
    return first, last + (last < len(tokens) and start < end > tokens.token_to_chars(last)[0])


def tokenize_long(inner: Any, text: str) -> Iterator[list[int]]:
    """Yields, part by part, the ids that the whole text would get."""
    size = WINDOW_CHARACTERS if inner.is_fast else len(text)
    start = done = 0  # where the window starts, and up to where its tokens have been yielded
    while True:
        (tokens,) = tokenize(inner, [text[start : done + size + _CONTEXT_CHARACTERS]])
        first = count_before(tokens, done - start) if done else 0
        if done + size + _CONTEXT_CHARACTERS >= len(text):
            yield tokens.ids[first:]
            return
        done += size
        yield tokens.ids[first : count_before(tokens, done - start)]
        # The next window starts between two tokens, so that it soon splits the text alike.
        earlier = count_before(tokens, done - start - _CONTEXT_CHARACTERS)
        start += tokens.token_to_chars(earlier - 1)[1] if earlier else 0
