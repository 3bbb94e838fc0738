"""Renders conversations with a tokenizer's chat template, and finds the assistant's turns.

A turn is what the model would write: it starts after the generation prompt, and ends with the first
end-of-turn token. Few templates mark that, and many render a turn differently once another follows
it, so comparing the renderings of a conversation's prefixes does not find it either. Instead, the
conversation is rendered a second time with marks around the *other* messages' texts:

    <user>«Hi»<end><assistant>Hello<end><user>«Bye»<end>
              └─── bridge ───┘└─ turn ─┘

The bridge is what the template writes after the same message when it is asked for an answer.
"""

import datetime
import functools
import itertools
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

_Message = Mapping[str, Any]
# Unicode reserves the noncharacters for this kind of use.
_MARK = re.compile("\ufdd0([0-9]+)([\ufdd1\ufdd2])")
_OPENS, _CLOSES = "\ufdd1", "\ufdd2"
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])([^"']*)\1\s*\)""")
_UNFINISHED_TAG = re.compile(r"<[^<>]*\Z")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


class Turn(NamedTuple):
    """An assistant's message is characters [start, end) of the text, with its end token."""

    message: int
    start: int
    end: int


class Rendering(NamedTuple):
    text: str
    turns: list[Turn]


@functools.lru_cache(maxsize=8)
def _at_time(template: str, now: datetime.datetime) -> str:
    """Replaces the template's looks at the clock. transformers has no argument for the time."""
    return _CLOCK.sub(lambda call: repr(now.strftime(call[2])), template)


def _marked(message: _Message, index: int) -> _Message:
    """The marks go inside any surrounding spaces, which a template may trim."""
    text = message["content"]
    inner = text.strip()
    start = len(text) - len(text.lstrip())
    inside = f"\ufdd0{index}{_OPENS}{inner}\ufdd0{index}{_CLOSES}"
    return {**message, "content": text[:start] + inside + text[start + len(inner) :]}


def _gaps(rendering: str) -> dict[int, tuple[int, int]]:
    """For each marked message, the unmarked text's range from its end to the next mark."""
    pieces = _MARK.split(rendering)
    places = list(itertools.accumulate(map(len, pieces[::3])))
    marks = enumerate(zip(pieces[1::3], pieces[2::3], strict=True))
    return {int(i): (places[at], places[at + 1]) for at, (i, kind) in marks if kind == _CLOSES}


def _shared(text: str, start: int, other: str) -> int:
    """Where `text`, from `start` on, stops being like `other`."""
    if text.startswith(other, start):
        return start + len(other)
    return start + len(os.path.commonprefix([text[start : start + len(other)], other]))  # noqa: RUF071


def _names(functions: Any) -> Iterator[str]:
    """The names of tools or of calls, with or without OpenAI's wrapper."""
    for each in functions or ():
        inner = each.get("function", each) if isinstance(each, Mapping) else None
        if isinstance(inner, Mapping) and isinstance(name := inner.get("name"), str):
            yield name


def _texts(message: _Message) -> list[str]:
    """An assistant's reasoning and then its answer, in the order that templates write them."""
    inline, _, answer = message["content"].rpartition("</think>")
    texts = [*map(message.get, _REASONING_FIELDS), inline.rpartition("<think>")[2], answer]
    return [text.strip() for text in texts if isinstance(text, str) and text.strip()]


def lacks_text(message: _Message, turn: str) -> bool:
    """Whether the template has dropped some of an assistant's message, such as its reasoning."""
    return any("".join(text.split()) not in "".join(turn.split()) for text in _texts(message))


class ChatTemplate:
    """The chat template of `inner`, which is transformers' tokenizer, or else `template`."""

    def __init__(
        self, inner: Any, template: str | None = None, now: datetime.datetime | None = None
    ) -> None:
        """A template that writes the date always gets `now`, which is by default the present."""
        if not (template or inner.chat_template):
            raise ValueError("the tokenizer has no chat template; pass one as chat_template=")
        self._inner = inner
        self._template, self._now = template, now or datetime.datetime.now()
        self._bridges: dict[tuple[str, str], str] = {}

    def render(self, messages: Sequence[_Message], **variables: Any) -> str:
        try:
            source = self._inner.get_chat_template(self._template, variables.get("tools"))
            variables |= {"chat_template": _at_time(source, self._now), "tokenize": False}
            return str(self._inner.apply_chat_template(list(messages), **variables))
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # a template is a program, and may raise anything
            raise ValueError(f"the chat template refuses this conversation: {error}") from error

    @functools.cached_property
    def _sample(self) -> str:
        roles = ("user", "assistant") * 2
        return self.render([{"role": role, "content": f"{role}\ufdd3"} for role in roles])

    def written_tokens(self) -> list[str]:
        """The added tokens that the template writes in any chat, in the order of their ids."""
        added = self._inner.get_added_vocab()
        return sorted((t for t in added if t.strip() and t in self._sample), key=added.get)

    @functools.cached_property
    def end_tokens(self) -> dict[str, int]:
        """The added tokens that the template writes directly after the assistant's text."""
        added: dict[str, int] = self._inner.get_added_vocab()
        found = {}
        for rest in self._sample.split("assistant\ufdd3")[1:]:
            starts = [token for token in added if token.strip() and rest.lstrip().startswith(token)]
            if token := max(starts, key=len, default=None):
                found[token] = added[token]
        return found

    @property
    def end_ids(self) -> list[int]:
        return list(self.end_tokens.values())

    @functools.cached_property
    def _end(self) -> re.Pattern[str]:
        tokens = filter(None, [*self.end_tokens, self._inner.eos_token])
        return re.compile("|".join(map(re.escape, tokens)) or "(?!)")

    @functools.cached_property
    def _header(self) -> str:
        """What opens an assistant's turn. It is empty for templates such as Mistral's."""
        question = [{"role": "user", "content": "?"}]
        prompt = self.render(question, add_generation_prompt=True)
        return prompt[_shared(prompt, 0, self.render(question)) :]

    def _after(self, index: int, marked: Sequence[_Message], **variables: Any) -> str:
        """What follows the text of message `index`, in the rendering of `marked`."""
        return self.render(marked, **variables).rpartition(f"\ufdd0{index}{_CLOSES}")[2]

    def _turn_start(
        self, text: str, at: int, marked: Sequence[_Message], variables: Mapping[str, Any]
    ) -> int:
        """Crosses the bridge that starts at `at`, after the last of the `marked` messages."""
        key = marked[-1]["role"], repr([each for each in variables.items() if each[0] != "tools"])
        bridge = self._bridges.get(key)
        if bridge is None or not text.startswith(bridge, at):
            bridge = self._after(len(marked) - 1, marked, add_generation_prompt=True, **variables)
            if text.startswith(bridge, at):
                self._bridges[key] = bridge
        shared = bridge[: _shared(text, at, bridge) - at]
        # An answer that opens with "<table>" has not begun the prompt's "<think>".
        return at + len(shared if shared == bridge else _UNFINISHED_TAG.sub("", shared))

    def _turn_end(self, text: str, start: int, limit: int, message: _Message) -> int | None:
        """The end of the first end token that is not a part of the message itself."""
        for own in _texts(message):
            if (found := text.find(own, start, limit)) >= 0:
                start = found + len(own)
        quoted = len(self._end.findall(repr(message.get("tool_calls"))))
        ends = itertools.islice(self._end.finditer(text, start, limit), quoted, None)
        return next((end.end() for end in ends), None)

    def _without_end(self, message: _Message) -> _Message:
        """The template adds an end token, so a text that has one loses its own."""
        text = message["content"].rstrip()
        if message["role"] == "assistant":
            for token in self.end_tokens:
                if text.endswith(token):
                    return {**message, "content": text.removesuffix(token)}
        return message

    def _mark(
        self, text: str, messages: Sequence[_Message], variables: Mapping[str, Any]
    ) -> tuple[list[_Message], str]:
        """The messages with marks, and their rendering, which is `text` apart from the marks.

        A message stays unmarked if the template reads its text, as some do to find "/no_think".
        """

        def with_marks(indices: Collection[int]) -> tuple[list[_Message], str] | None:
            marked = [_marked(m, at) if at in indices else m for at, m in enumerate(messages)]
            rendering = self.render(marked, **variables)
            return (marked, rendering) if _MARK.sub("", rendering) == text else None

        others = [at for at, message in enumerate(messages) if message["role"] != "assistant"]
        found = with_marks(others) or with_marks([at for at in others if with_marks([at])])
        return found or (list(messages), text)

    def find_turns(self, messages: Sequence[_Message], **variables: Any) -> Rendering:
        """Renders a conversation whose contents are strings.

        It refuses a conversation of which the template leaves out a message, a tool or a call.
        """
        messages = [*map(self._without_end, messages)]
        text = self.render(messages, **variables)
        marked, rendering = self._mark(text, messages, variables)
        gaps = _gaps(rendering)
        turns: list[Turn] = []
        # The last marked message, and what remains of the text between it and the next.
        before, (at, limit) = -1, (0, len(text))
        for index, message in enumerate(messages):
            if index in gaps:
                before, (at, limit) = index, gaps[index]
            elif marked[index] is not message:
                raise _left_out(f"message {index + 1}, whose role is {message['role']!r}")
            if message["role"] != "assistant":
                continue
            if before == index - 1 >= 0:
                start = self._turn_start(text, at, marked[:index], variables)
            else:
                start = self._lone_start(text, at, limit, message)
            if (end := self._turn_end(text, start, limit, message)) is None:
                # Without an end token, the turn ends where a chat that stopped there would.
                alone = self._after(before, marked[: index + 1], **variables)
                shared = _shared(text, gaps[before][0] if before >= 0 else 0, alone)
                end = max(start, len(text[:shared].rstrip()))
            for name in _names(message.get("tool_calls")):
                if name not in text[start:end]:
                    raise _left_out(f"the call of {name!r} in message {index + 1}")
            turns.append(Turn(index, start, at := end))
        for name in _names(variables.get("tools")):
            if name not in text:
                raise _left_out(f"the tool {name!r}")
        return Rendering(text, turns)

    def _lone_start(self, text: str, at: int, limit: int, message: _Message) -> int:
        """Finds a turn that no marked message leads to, by its header or else by its own text."""
        header = self._header.lstrip().partition("<think>")[0]
        if header and (found := text.find(header, at, limit)) >= 0:
            return found + len(header)
        return max(at, text.find(message["content"].strip(), at, limit))


def _left_out(what: str) -> ValueError:
    return ValueError(
        f"the chat template leaves out {what}, so the model would never see it. Remove it, move "
        "its text into a user's message, or pass a --chat-template that renders it"
    )
