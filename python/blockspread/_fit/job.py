"""Settles a run's config, tokenizer and rows. `fit` and ``blockspread plan`` both start here."""

from typing import Any, NamedTuple

from .._loading.family import Family
from .._model import Model
from .._runtime import batches
from .._tokenizer import Tokenizer
from . import models
from .classes import Head
from .corpus import Corpus, make_corpus, needs_tokenizer, read_splits
from .options import Options


class Job(NamedTuple):
    # The config to load the model with, and the config that has the data's classes too.
    family: Family
    final_family: Family
    # The classifier that the model comes with.
    head: Head
    tokenizer: Tokenizer | None
    corpus: Corpus


def prepare(model: Any, family: Family, train: Any, eval: Any, options: Options) -> Job:
    """Reads and checks the data. It reads no weight."""
    options.check_fits(family.task)
    splits = read_splits(train, eval, family.task, options)
    tokenizer = models.find_tokenizer(model, options, needed=needs_tokenizer(splits, options))
    family, tokenizer = models.suit_each_other(family, tokenizer, options)
    head = Head.of(family, is_loaded=isinstance(model, Model))
    corpus = make_corpus(splits, train, family, tokenizer, options, head)
    final = models.final_family(family, corpus)
    batches.read_batch(final, **corpus.collator.batch(corpus.train[:1]))  # it may lack an id
    return Job(family, final, head, tokenizer, corpus)
