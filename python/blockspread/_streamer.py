"""Prints text as it is generated."""

from typing import Any, TextIO

from ._devices.inputs import read_ids
from ._tokenizer import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"  # what the first bytes of a character decode to


class TextStreamer:
    """Prints one row's text to `file` (by default standard output) as soon as it is final.

    Special tokens are left out, and a character that spans several tokens waits for the last.

    >>> streamer = bs.TextStreamer(tokenizer, skip_prompt=True)
    >>> ids = model.generate(**tokenizer("Once upon a time"), streamer=streamer)
    """

    def __init__(
        self, tokenizer: Tokenizer, *, skip_prompt: bool = False, file: TextIO | None = None
    ) -> None:
        self._tokenizer = tokenizer
        self._skip_prompt = skip_prompt
        self._file = file
        self._reset()

    def _reset(self) -> None:
        self._expects_prompt = True
        # `tokenizers.DecodeStream` is not used, because it raises an error when a model generates
        # invalid UTF-8. A token's leading space depends on whether anything comes before it, so
        # the last ids that were printed are decoded again with the new ones.
        self._context: list[int] = []
        self._pending: list[int] = []
        self._printed = 0  # characters, of the text of both lists

    def put(self, ids: Any) -> None:
        """Takes the prompt, of shape [1, length], and from then on each new token, of shape [1].

        >>> streamer.put([[7454, 2402]])
        >>> streamer.put([257])
        """
        array = read_ids(ids, "ids")
        if array.ndim not in (1, 2) or len(array) != 1:
            raise ValueError(
                "a TextStreamer prints one row, so ids must have the shape [1, length] or [1], "
                f"not {array.shape}"
            )
        is_prompt, self._expects_prompt = self._expects_prompt, False
        if is_prompt and self._skip_prompt:
            return
        pending = self._pending + array.ravel().tolist()
        text = self._tokenizer.decode(self._context + pending)
        self._pending = pending
        final = text.rstrip(_INCOMPLETE)
        if len(final) <= self._printed:
            return
        print(final[self._printed :], end="", file=self._file, flush=True)
        self._printed = len(final)
        if final == text:  # so that a token's cost does not grow with the text
            self._context, self._pending = pending, []
            self._printed = len(self._tokenizer.decode(pending))

    def end(self) -> None:
        """Ends the line, and resets the streamer for another prompt.

        A character that was never completed is printed as U+FFFD, as `decode` gives it.

        >>> streamer.end()
        """
        rest = self._tokenizer.decode(self._context + self._pending)[self._printed :]
        self._reset()
        print(rest, file=self._file, flush=True)
