"""Rows for a masked language model. The masks are drawn later, for each epoch."""

from ..data import Text, Tokenized
from ..masking import Masker
from ..rows import Ids, Row, in_parts
from .base import Draft
from .tokenized import TokenizedEncoder


class MaskedEncoder(TokenizedEncoder):
    """A row that is stored without labels is to be masked."""

    def _draft(self, example: Text | Tokenized) -> Draft:
        if isinstance(example, Text):
            return self._document(example.text, self._keep_blocks)
        if example.labels is None:
            return Draft(lambda: self._keep_unmasked(*self._given_inputs(example)))
        return super()._draft(example)

    def _keep_blocks(self, ids: Ids) -> None:
        """An encoder expects its special tokens around every row."""
        for block in in_parts(ids, self.row_limit - self._frame.size):
            self._keep_unmasked(self._frame.around(block.tolist(), self.row_limit)[0], [])

    def _keep_unmasked(self, ids: list[int], token_types: list[int]) -> None:
        if self.masker is None:
            options, vocabulary = self._options, self._setting.vocabulary
            self.masker = Masker(self._tokenizer, vocabulary, options.mlm_probability, options.seed)
        if self.masker.has_candidate(ids):
            self._keep(ids, (), token_types)

    def _row(self, ids: Ids, stored: Ids) -> Row:
        if self.masker is None or len(stored):
            return super()._row(ids, stored)
        return self.masker.unmasked_row(ids)
