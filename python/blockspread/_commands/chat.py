"""``blockspread chat``, a conversation on standard input and output."""

import argparse
import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from .answers import Answer
from .speaker import Message, Speaker, TooLongError, note, open_speaker, opening_messages

_KEYS = "/clear forgets the chat, Ctrl-C stops an answer, and /exit or Ctrl-D ends"


class Conversation:
    def __init__(self, speaker: Speaker, opening: list[Message], file: TextIO | None) -> None:
        self._speaker, self._opening, self._file = speaker, opening, file
        self.clear()

    def clear(self) -> None:
        # Each turn is a user's message and its answer. The model no longer sees the first few.
        self._turns: list[tuple[Message, Message]] = []
        self._forgotten = 0

    def messages(self, first_turn: int = 0) -> list[Message]:
        return [*self._opening, *(each for turn in self._turns[first_turn:] for each in turn)]

    def _prompt(self, question: Message) -> list[int]:
        """Forgets the oldest turns until there is room for an answer."""
        first = self._forgotten
        while first < len(self._turns) and self._speaker.excess([*self.messages(first), question]):
            first += 1
        prompt = self._speaker.chat_prompt([*self.messages(first), question])
        if first > self._forgotten:
            turns = "turn is" if first == 1 else f"{first} turns are"
            positions = self._speaker.family.positions
            note(f"the chat has outgrown {positions} positions, so its first {turns} dropped")
        self._forgotten = first
        return prompt

    def reply_to(self, text: str) -> None:
        """An answer that Ctrl-C stops stays in the chat as far as it came."""
        question, answer = {"role": "user", "content": text}, Answer(self._speaker, self._file)
        try:
            answer.generate(self._prompt(question))
        except KeyboardInterrupt:
            note("the answer was stopped")
            if not answer.ids:
                return
        self._turns.append((question, {"role": "assistant", "content": answer.text}))


def _typed_lines(file: TextIO) -> Iterator[str]:
    """Lines from a terminal. As in a shell, Ctrl-C discards the line that is being typed."""
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (with it, `input` has line editing and a history)
    note(_KEYS)
    while True:
        try:
            with contextlib.redirect_stdout(file):
                line = input("> ")
        except KeyboardInterrupt:
            print(file=file)
        except EOFError:
            print(file=file)
            return
        else:
            yield line


def run(given: argparse.Namespace, say: Callable[[str], None]) -> dict[str, Any]:
    is_typed = sys.stdin.isatty()
    screen = sys.stderr if given.json else sys.stdout
    with open_speaker(given, chats=True) as speaker:
        file = screen if is_typed or not given.json else None
        conversation = Conversation(speaker, opening_messages(given), file)
        for line in _typed_lines(screen) if is_typed else sys.stdin:
            if (text := line.strip()) in ("/exit", "/quit"):
                break
            if text == "/clear":
                conversation.clear()
            elif re.fullmatch(r"/\w+", text):
                note(f"there is no {text}; {_KEYS}")
            elif text:
                try:
                    conversation.reply_to(text)
                except TooLongError as error:
                    if not is_typed:
                        raise
                    note(str(error))
    return {"messages": conversation.messages()}
