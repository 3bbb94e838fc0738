"""Rows for a causal model: documents, completions, chats and preferences.

Each text is tokenized once and whole, as the model will meet it. The scored part is then found by
the tokens' offsets, and a token that crosses the border is scored. A row's labels are stored as the
borders of its scored ranges.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._chat_template import ChatTemplate, lacks_text
from ..._devices.inputs import IGNORED
from ..._tokenizer import chat_template_of, token_of
from ..._tokens import Tokens, count_before, token_range
from ...errors import warn
from ..chat_templates import NO_TEMPLATE
from ..data import Chat, Instruction, Pair, Preference, Text
from ..data.chats import joined
from ..rows import Ids, Row, in_parts
from .base import Draft, Encoder, Frame, Setting, as_pair

_Range = tuple[int, int]


class _Scored(NamedTuple):
    """A text, and the ranges of its characters that are scored."""

    text: str
    ranges: list[_Range]
    drops_text: bool = False


class CausalEncoder(Encoder):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._frame = Frame(setting, self._frame.opening, self._ending)
        self.end_ids = self._ending[-1:]

    def _draft(self, example: Pair | Instruction | Chat | Preference | Text) -> Draft:
        if isinstance(example, Preference):
            return self._preference(*map(self._as_wanted, example[1:]))
        if isinstance(example, Text):
            if self._options.source_prefix:
                raise ValueError("source_prefix is for prompts, but this is a document")
            return self._document(example.text, self._keep_blocks)
        example = self._as_wanted(example)
        if isinstance(example, Pair):
            return self._completion(example)
        chat = self._render(example)
        return Draft(functools.partial(self._keep_chat, chat), [chat.text])

    def _as_wanted(self, example: Pair | Instruction | Chat) -> Pair | Chat:
        """Instructions go through a template if there is one, and pairs if one was asked for."""
        prefix = self._options.source_prefix
        if isinstance(example, Pair) and not self._options.chat_template:
            return example
        if isinstance(example, Chat):
            if prefix:
                raise ValueError("source_prefix is for prompts, but this is a chat")
            return example
        system = ""
        if isinstance(example, Instruction):
            if self._tokenizer.chat_template is None:
                return as_pair(example, self._family)
            system, question = example.system, joined(example.instruction, example.input)
            example = Pair(example.where, question, example.output)
        texts = {"system": system, "user": prefix + example.source, "assistant": example.target}
        return Chat(example.where, [{"role": r, "content": t} for r, t in texts.items() if t])

    def _row(self, ids: Ids, stored: Ids) -> Row:
        labels = np.full_like(ids, IGNORED)
        for start, end in stored.reshape(-1, 2).tolist():
            labels[start:end] = ids[start:end]
        return super()._row(ids, labels)

    def _keep_scored(
        self, ids: list[int], ranges: Sequence[_Range], reference: tuple[int, str] | None = None
    ) -> None:
        """`ranges` are in order. Nothing is stored unless some token after the first is scored."""
        if ranges and ranges[-1][1] > max(ranges[-1][0], 1):
            self._keep(ids, [border for each in ranges for border in each], (), reference)

    # Documents and completions

    def _keep_blocks(self, ids: Ids) -> None:
        frame = self._frame
        whole = np.concatenate(
            [np.array(frame.opening, np.int32), ids, np.array(frame.closing, np.int32)]
        )
        for block in in_parts(whole, self.row_limit):
            self._keep_scored(block.tolist(), [(0, len(block))])

    def _completion(self, pair: Pair) -> Draft:
        prompt = self._options.source_prefix + pair.source
        text = self._frame.tidy(prompt + pair.target)

        def finish(tokens: Tokens) -> None:
            ids, border = tokens.ids, count_before(tokens, len(prompt))
            inside, reference = self._frame.inside(ids), pair.target
            if self._options.predict_with_generate and border < len(ids):
                reference = text[min(len(prompt), tokens.token_to_chars(border)[0]) :]
            self._keep_completion(ids[inside.start : border], ids[border : inside.stop], reference)

        return Draft(finish, [text])

    def _keep_completion(self, prompt: list[int], target: list[int], reference: str) -> None:
        """If both are long, each gets half of the row.

        A prompt is truncated on the left, because its end asks for the answer. A truncated
        completion gets no EOS.
        """
        opening, target = self._frame.opening, target + self._ending
        self._note_unknown(target)
        row = self.row_limit - len(opening)
        wanted = min(len(prompt), self._source_limit - len(opening))
        if wanted < len(prompt) or len(target) > min(self._target_limit, row - wanted):
            target_kept = min(len(target), self._target_limit, row - min(wanted, row // 2))
            excess = len(prompt) - min(wanted, row - target_kept)
            self.log.note("source_excess", excess)
            self.log.note("target_excess", len(target) - target_kept)
            prompt, target = prompt[excess:], target[:target_kept]
        ids, start = opening + prompt + target, len(opening) + len(prompt)
        scored = 0 if self._options.train_on_prompt else start, len(ids)
        self._keep_scored(ids, [scored], (start, reference))

    # Chats

    def _use_one_limit(self, what: str) -> None:
        self.has_one_limit = True
        for name in ("max_source_length", "max_target_length"):
            if getattr(self._options, name):
                raise ValueError(f"{name} does not apply to {what}; use --max-seq-length")

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        if self._tokenizer.chat_template is None:
            raise ValueError(f"this is a chat, but {NO_TEMPLATE}")
        self._use_one_limit("chats")
        template = chat_template_of(self._tokenizer, self._setting.started)
        self.end_ids = template.end_ids or self.end_ids
        if not template.end_ids:
            warn(
                "the chat template ends the assistant's turns with no special token, so the model "
                "learns to stop only from an EOS that is added after each chat's last turn"
            )
        return template

    @functools.cached_property
    def _end_tokens(self) -> tuple[str, ...]:
        """What may end a chat's last turn. The template's own tokens come first."""
        ids = (*(self._template.end_ids or self._ending[-1:]), *self._ending)
        return tuple(token_of(self._tokenizer, id) for id in ids)

    def _render(self, chat: Chat) -> _Scored:
        messages, template = chat.messages, self._template
        text, turns = template.find_turns(messages, **chat.variables or {})
        endings = self._end_tokens
        # In some templates, only the next message ends a turn.
        if turns and endings and not text[: turns[-1].end].endswith(endings):
            is_call = "tool_calls" in messages[turns[-1].message]
            if not (is_call and template.end_ids):  # a call may have an end token of its own
                text = text[: turns[-1].end] + endings[0]
                turns[-1] = turns[-1]._replace(end=len(text))
        turns = [
            turn
            for turn in turns
            if turn.message >= chat.prompt_length and messages[turn.message].get("weight") != 0
        ]
        drops = any(lacks_text(messages[at], text[start:end]) for at, start, end in turns)
        return _Scored(text, [turn[1:] for turn in turns], drops)

    def _within_row(self, ids: list[int], ranges: list[_Range]) -> tuple[list[int], list[_Range]]:
        """Truncates on the right, which keeps the template's opening and the system's message."""
        limit = self.row_limit
        self.log.note("target_excess", len(ids) - limit)
        ranges = [(start, min(end, limit)) for start, end in ranges if start < min(end, limit)]
        self._note_unknown([id for start, end in ranges for id in ids[start:end]])
        return ids[:limit], ranges

    def _keep_chat(self, chat: _Scored, tokens: Tokens) -> None:
        self.log.note("dropped_text", chat.drops_text)
        whole = [token_range(tokens, *each) for each in chat.ranges]
        ids, ranges = self._within_row(tokens.ids, whole)
        reference = None
        if ranges and self._options.predict_with_generate:  # the last turn that starts in the row
            start = ranges[-1][0]
            reference = start, self._tokenizer.decode(tokens.ids[start : dict(whole)[start]])
        self._keep_scored(
            ids, [(0, len(ids))] if self._options.train_on_prompt else ranges, reference
        )

    # Preferences

    def _preference(self, *answers: Pair | Chat) -> Draft:
        """As in TRL, an answer's likelihood includes whatever the template writes after it."""
        self._use_one_limit("preferences")
        both = []
        for answer in answers:
            if isinstance(answer, Chat):
                text, ranges, drops = self._render(answer)
            else:
                prompt = self._options.source_prefix + answer.source
                text, drops = self._frame.tidy(prompt + answer.target), False
                ranges = [(len(prompt), len(text))]
            if not ranges:
                raise ValueError("an answer has no turn of the assistant's to score")
            both.append(_Scored(text, [*ranges[:-1], (ranges[-1][0], len(text))], drops))
        is_framed = isinstance(answers[0], Chat)
        finish = functools.partial(self._keep_answers, both, is_framed)
        return Draft(finish, [each.text for each in both])

    def _keep_answers(self, answers: list[_Scored], is_framed: bool, *both: Tokens) -> None:
        """Both rows are scored from the same token on, so that they have the same context."""
        pairs = list(zip(answers, both, strict=True))
        border = min(count_before(tokens, answer.ranges[0][0]) for answer, tokens in pairs)
        rows = []
        for answer, tokens in pairs:
            self.log.note("dropped_text", answer.drops_text)
            ids, ranges = tokens.ids, [token_range(tokens, *each) for each in answer.ranges]
            ranges[0] = border, ranges[0][1]
            if not is_framed:
                inside, opening = self._frame.inside(ids), self._frame.opening
                ids = opening + ids[inside] + self._ending
                ranges = [(len(opening) + max(border - inside.start, 0), len(ids))]
            rows.append(self._within_row(ids, ranges))
        is_cut_alike = rows[0] == rows[1] and len(rows[0][0]) == self.row_limit
        if all(ranges and len(ids) > 1 for ids, ranges in rows) and not is_cut_alike:
            for ids, ranges in rows:
                self._keep_scored(ids, ranges)


class ReleasedCausalEncoder(CausalEncoder):
    """Version 0.1.0 kept the tokens that a prompt has on its own."""

    def _completion(self, pair: Pair) -> Draft:
        def finish(prompt: Tokens, whole: Tokens, alone: Tokens) -> None:
            splits_cleanly = whole.ids[: len(prompt)] == prompt.ids
            target = whole.ids[len(prompt) :] if splits_cleanly else alone.ids
            self._keep_completion(prompt.ids, target, pair.target)

        text = self._options.source_prefix + pair.source
        return Draft(finish, [text, text + pair.target, pair.target])
