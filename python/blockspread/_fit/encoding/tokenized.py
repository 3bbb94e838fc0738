"""Rows from `input_ids` and `labels`, for the language models."""

import functools

import numpy as np

from ..._devices.inputs import IGNORED
from ..data import Tokenized
from .base import Draft, Encoder, check_range


class TokenizedEncoder(Encoder):
    def _draft(self, example: Tokenized) -> Draft:
        return Draft(functools.partial(self._keep_given, example))

    def _keep_given(self, example: Tokenized) -> None:
        _, ids, labels, _ = example
        assert labels is not None
        family, vocabulary = self._family, self._setting.vocabulary
        is_shared = family.classes == family.vocabulary
        check_range("labels", labels, vocabulary if is_shared else family.classes, "ids")
        reference = None
        if self._has_targets:
            check_range("input_ids", ids, vocabulary, "ids")
            self.log.note("source_excess", len(ids) - self._source_limit)
            self.log.note("target_excess", len(labels) - self._target_limit)
            inputs, types = ids[: self._source_limit].tolist(), list[int]()
            if self._options.predict_with_generate:
                reference = len(inputs), self._tokenizer.decode(labels)
            labels = labels[: self._target_limit]
        else:
            (inputs, types), labels = self._given_inputs(example), labels[: self.row_limit]
        is_causal = family.task == "causal-lm"
        if not inputs or np.any(labels[is_causal:] != IGNORED):
            self._keep(inputs, labels.tolist(), types, reference)
        if is_causal and not self.end_ids:
            self.end_ids = [id for id in self._ending if id in labels[1:]]
