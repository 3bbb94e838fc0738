"""Renders conversations with a tokenizer's chat template, and finds the assistant's turns.

A turn is what the model would write: it starts after the generation prompt, and ends with the first
end-of-turn token. Few templates mark that, and many render a turn differently once another follows
it, so comparing the renderings of a conversation's prefixes does not find it either. Instead, the
conversation is rendered a second time with marks around the *other* messages' texts:

    <user>«Hi»<end><assistant>Hello<end><user>«Bye»<end>
              └─── bridge ───┘└─ turn ─┘

The bridge is what the template writes after the same message when it is asked for an answer.
"""

import functools
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

_Message = Mapping[str, Any]
# Unicode reserves the noncharacters for this kind of use.
_MARK = re.compile("\ufdd0([0-9]+)([\ufdd1\ufdd2])")
_OPENS, _CLOSES = "\ufdd1", "\ufdd2"
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


class Turn(NamedTuple):
    """An assistant's message is characters [start, end) of the text, with its end token."""

    message: int
    start: int
    end: int


class Rendering(NamedTuple):
    text: str
    turns: list[Turn]


def _marked(message: _Message, index: int) -> _Message:
    """The marks go inside any surrounding spaces, which a template may trim."""
    if message["role"] == "assistant":
        return message
    text = message["content"]
    inner = text.strip()
    start = len(text) - len(text.lstrip())
    inside = f"\ufdd0{index}{_OPENS}{inner}\ufdd0{index}{_CLOSES}"
    return {**message, "content": text[:start] + inside + text[start + len(inner) :]}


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


def lacks_reasoning(message: _Message, turn: str) -> bool:
    """Whether the template has dropped the reasoning of an assistant's message from its turn."""
    inline = message["content"].rpartition("</think>")[0].rpartition("<think>")[2]
    thoughts = [inline, *(message.get(name) for name in _REASONING_FIELDS)]
    return any(isinstance(each, str) and each.strip() not in turn for each in thoughts)


class ChatTemplate:
    """The chat template of `inner`, which is transformers' tokenizer, or else `template`."""

    def __init__(self, inner: Any, template: str | None = None) -> None:
        if not (template or inner.chat_template):
            raise ValueError("the tokenizer has no chat template; pass one as chat_template=")
        self._inner = inner
        self._apply = functools.partial(inner.apply_chat_template, chat_template=template)
        self._bridges: dict[tuple[str, str], str] = {}

    def render(self, messages: Sequence[_Message], **variables: Any) -> str:
        try:
            return str(self._apply(list(messages), tokenize=False, **variables))
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # a template is a program, and may raise anything
            raise ValueError(f"the chat template refuses this conversation: {error}") from error

    @functools.cached_property
    def end_tokens(self) -> dict[str, int]:
        """The added tokens that the template writes directly after the assistant's text."""
        roles = ("user", "assistant") * 2
        text = self.render([{"role": role, "content": f"{role}\ufdd3"} for role in roles])
        added: dict[str, int] = self._inner.get_added_vocab()
        found = {}
        for rest in text.split("assistant\ufdd3")[1:]:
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
        return _shared(text, at, bridge)

    def _without_end(self, message: _Message) -> _Message:
        """The template adds an end token, so a text that has one loses its own."""
        text = message["content"].rstrip()
        if message["role"] == "assistant":
            for token in self.end_tokens:
                if text.endswith(token):
                    return {**message, "content": text.removesuffix(token)}
        return message

    def _find_marks(
        self, text: str, marked: Sequence[_Message], variables: Mapping[str, Any]
    ) -> dict[int, tuple[int, int]]:
        """For each marked message: where its text ends, and where the next marked text starts."""
        pieces = _MARK.split(self.render(marked, **variables))
        if "".join(pieces[::3]) != text:
            raise ValueError(
                "the assistant's turns cannot be found, because the chat template renders this "
                "conversation differently when the other messages' texts change; pass "
                "--train-on-prompt, or another --chat-template"
            )
        places = list(itertools.accumulate(map(len, pieces[::3])))
        marks = enumerate(zip(pieces[1::3], pieces[2::3], strict=True))
        return {int(i): (places[at], places[at + 1]) for at, (i, kind) in marks if kind == _CLOSES}

    def find_turns(self, messages: Sequence[_Message], **variables: Any) -> Rendering:
        """Renders a conversation whose contents are strings.

        It refuses a conversation of which the template leaves out a message, a tool or a call.
        """
        messages = [*map(self._without_end, messages)]
        text = self.render(messages, **variables)
        marked = [*map(_marked, messages, itertools.count())]
        gaps = self._find_marks(text, marked, variables)
        turns: list[Turn] = []
        # The text between the last marked message and the next, which holds the turns between.
        before, (at, limit) = -1, (0, len(text))
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                if index not in gaps:
                    raise _left_out(f"message {index + 1}, whose role is {message['role']!r}")
                before, (at, limit) = index, gaps[index]
                continue
            if before == index - 1 >= 0:
                start = self._turn_start(text, at, marked[:index], variables)
            else:  # the turn opens the conversation, or follows another of the assistant's
                start = self._lone_start(text, at, limit, message)
            inside = len(self._end.findall(message["content"]))
            if end := next(
                itertools.islice(self._end.finditer(text, start, limit), inside, None), None
            ):
                at = end.end()
            else:
                origin = gaps[before][0] if before >= 0 else 0
                alone = self._after(before, marked[: index + 1], **variables)
                at = max(start, len(text[: _shared(text, origin, alone)].rstrip()))
            for name in _names(message.get("tool_calls")):
                if name not in text[start:at]:
                    raise _left_out(f"the call of {name!r} in message {index + 1}")
            turns.append(Turn(index, start, at))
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
        f"the chat template leaves out {what}, so the model would never see it; remove it, or pass "
        "a --chat-template that renders it"
    )
