"""Rows for an encoder-decoder: a source, and a target as the labels."""

import functools

from ..._tokenizer import special_ids
from ..._tokens import Tokens
from ..data import Instruction, Pair, Preference
from .base import Draft, Encoder, Frame, Setting, as_pair


class Seq2SeqEncoder(Encoder):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        # The targets may have special ids of their own.
        opening, closing = special_ids(self._tokenizer, is_target=True)
        self._target_frame = Frame(setting, opening, closing or self._ending)

    def _draft(self, example: Pair | Instruction | Preference) -> Draft:
        if isinstance(example, Instruction):
            example = as_pair(example, self._family)
        pairs = example[1:] if isinstance(example, Preference) else [example]
        if not all(isinstance(pair, Pair) for pair in pairs):
            raise ValueError("a chat is for a causal-lm model; a seq2seq model takes texts")
        source = self._frame.tidy(self._options.source_prefix + pairs[0].source)  # type: ignore[union-attr]
        targets = [self._target_frame.tidy(pair.target) for pair in pairs]  # type: ignore[union-attr]
        return Draft(functools.partial(self._keep_pairs, targets), [source], targets)

    def _keep_pairs(self, texts: list[str], source: Tokens, *targets: Tokens) -> None:
        ids, excess = self._frame.around(self._frame.bare(source), self._source_limit)
        self.log.note("source_excess", excess)
        for text, tokens in zip(texts, targets, strict=True):
            target = self._target_frame.bare(tokens)
            labels, excess = self._target_frame.around(target, self._target_limit)
            self.log.note("target_excess", excess)
            self._note_unknown(target)
            if self._family.classes == self._family.vocabulary:
                self._check_known(labels)
            self._keep(ids, labels, reference=(len(ids), text))
