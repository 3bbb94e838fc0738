"""Compares a run's tokenizer with the model's own, and starts the rows of the tokens it adds."""

import numpy as np

from .._io.stored import in_memory
from .._loading import tokens
from .._model import Model, state_of
from .._tokenizer import Tokenizer, vocabulary_of
from .._tokenizer_loading import load_tokenizer, was_given_tokens
from ..errors import CheckpointError, warn
from .options import Options


def in_spare_rows(model: Model, tokenizer: Tokenizer | None, options: Options) -> range:
    """The tokens that were added to the model's own tokenizer, and that need no resizing.

    Some models, such as Qwen and T5, have more rows than tokens. It warns of a tokenizer that does
    more than add tokens.
    """
    state = state_of(model)
    if not (tokenizer and state.repository and (options.tokenizer or was_given_tokens(tokenizer))):
        return range(0)
    source, revision = state.repository.origin
    try:
        own = load_tokenizer(source, revision=revision)
    except CheckpointError:  # the model has no tokenizer to compare with
        return range(0)
    before, now = vocabulary_of(own), vocabulary_of(tokenizer)
    # Renaming a few reserved tokens is usual.
    if 2 * (changed := len(before.items() - now.items())) > len(before):
        warn(
            f"the tokenizer gives {changed:,} of the model's own {len(before):,} tokens another id "
            "or none, so the model must learn its vocabulary anew. If that is not meant, leave out "
            "--tokenizer"
        )
        return range(0)
    return range(len(own), min(len(tokenizer), state.definition.family.vocabulary))


def start_at_mean(model: Model, ids: range) -> None:
    """Spare rows were never trained, or only away from every text. They start as new rows would."""
    state = state_of(model)
    with state.collectively("fit"):
        old, sources = state.definition, {}
        for name in tokens.vocabulary_matrices(old):
            adapted = old.build_options.trained_tokens.get(name)
            if not adapted and name not in old.trained:
                continue
            matrix = state.read_weight(name).copy()
            mean = matrix[: ids.start].mean(0, np.float64)
            if adapted:  # the adapter holds the difference, so the matrix stays the base's
                delta = state.read_weight(target := tokens.delta_of(name)).copy()
                delta[np.subtract(ids, adapted.start)] = mean - matrix[ids]
                sources[target] = in_memory(delta, target)
            else:
                matrix[ids] = mean
                sources[name] = in_memory(matrix, name)
        if sources:
            new = old.changed()
            new.sources |= sources
            state.redefine(new)
