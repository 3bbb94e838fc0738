"""An answer in a chat. It is printed as it comes, and kept even if it is stopped."""

from typing import Any, TextIO

from .._streamer import TextStreamer
from .speaker import Speaker


class Answer:
    """One answer. It is printed to `file`, unless that is None."""

    def __init__(self, speaker: Speaker, file: TextIO | None) -> None:
        self._speaker, self._ends = speaker, speaker.end_ids
        self._printer = file and TextStreamer(speaker.tokenizer, file=file)
        # The new ids so far, with the end token if it has come.
        self.ids: list[int] = []

    @property
    def text(self) -> str:
        """The end token is left out by its id, since a tokenizer may not count it as special."""
        return self._speaker.tokenizer.decode([id for id in self.ids if id not in self._ends])

    def generate(self, prompt: list[int]) -> None:
        if self._speaker.streams:
            self._speaker.generate(prompt, self)
            return
        for id in self._speaker.generate(prompt)[len(prompt) :]:
            self._add(id)
        self.end()

    def _add(self, id: int) -> None:
        self.ids.append(id)
        if self._printer and id not in self._ends:
            self._printer.put([id])

    def put(self, ids: Any) -> None:
        if ids.ndim == 1:  # the prompt has two dimensions
            self._add(int(ids[0]))

    def end(self) -> None:
        if self._printer:
            self._printer.end()
