"""Hides tokens for a masked language model to predict, as BERT's training does."""

import numpy as np

from .._devices.inputs import IGNORED
from .._tokenizer import Tokenizer, all_special_ids, special_ids
from .rows import Ids, Row

# Of the tokens to predict, these shares are replaced by the mask token and by a random token. The
# rest stay as they are.
_MASKED, _RANDOM = 0.8, 0.1


class Masker:
    def __init__(
        self, tokenizer: Tokenizer, vocabulary: int, probability: float, seed: int
    ) -> None:
        mask_id = tokenizer.mask_token_id
        if mask_id is not None and mask_id >= vocabulary:
            raise ValueError(
                f"the mask token's id is {mask_id}, but the model's vocabulary has only "
                f"{vocabulary} tokens; pass --resize-token-embeddings"
            )
        if mask_id is None:
            raise ValueError(
                "the tokenizer has no mask token; pass a --tokenizer that has one, or examples "
                "that have input_ids and labels"
            )
        self._mask_id, self._probability, self._seed = mask_id, probability, seed
        opening, closing = special_ids(tokenizer)
        self._is_ordinary = np.ones(len(tokenizer), bool)
        self._is_ordinary[[*all_special_ids(tokenizer), *opening, *closing]] = False
        self._ordinary = np.flatnonzero(self._is_ordinary[:vocabulary])

    def has_candidate(self, ids: list[int]) -> bool:
        return any(id >= len(self._is_ordinary) or self._is_ordinary[id] for id in ids)

    def unmasked_row(self, ids: Ids) -> Row:
        """A row in which any token but a special one may be picked."""
        is_candidate = self._is_ordinary.take(ids, mode="clip") | (ids >= len(self._is_ordinary))
        candidates = int(is_candidate.sum())
        count = min(candidates, max(1, round(candidates * self._probability)))
        labels = np.where(is_candidate, ids, IGNORED).astype(np.int32)
        return Row(ids, labels, count, len(ids), needs_masking=True)

    def mask(self, row: Row, index: int, epoch: int | None) -> Row:
        """The masks depend only on the seed and the arguments. Evaluation has no `epoch`."""
        if not row.needs_masking:
            return row
        # Unlike NumPy's newer generators, this one is promised never to change.
        random = np.random.RandomState([self._seed, 0 if epoch is None else epoch + 1, index, 2])
        picked = random.permutation(np.flatnonzero(row.labels != IGNORED))[: row.num_labels]
        ids, labels = row.input_ids.copy(), np.full_like(row.labels, IGNORED)
        labels[picked] = ids[picked]
        draws = random.random_sample(len(picked))
        others = self._ordinary[random.randint(len(self._ordinary), size=len(picked))]
        ids[picked] = np.select(
            [draws < _MASKED, draws < _MASKED + _RANDOM], [self._mask_id, others], ids[picked]
        )
        return row._replace(input_ids=ids, labels=labels, needs_masking=False)
