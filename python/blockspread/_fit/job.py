"""Settles a run's config, tokenizer and rows. `fit` and ``blockspread plan`` both start here."""

import datetime
from typing import Any, NamedTuple

from .._loading.family import Family
from .._model import Model
from .._runtime import batches
from .._tokenizer import Tokenizer
from . import models
from .chat_templates import with_template
from .classes import Head
from .corpus import Corpus, make_corpus, vocabulary_size
from .data import Pair, Preference
from .encoding import Setting
from .options import Options
from .splits import needs_tokenizer, open_splits


class Job(NamedTuple):
    # The config to load the model with, and the config that has the data's classes too.
    family: Family
    final_family: Family
    # The classifier that the model comes with.
    head: Head
    tokenizer: Tokenizer | None
    corpus: Corpus
    # What was made of the data, to show before training.
    description: str


def prepare(
    model: Any,
    family: Family,
    train: Any,
    eval: Any,
    options: Options,
    *,
    as_released: bool = False,
    started: datetime.datetime | None = None,
) -> Job:
    """Reads and checks the data. It reads no weight. `Setting` explains the keywords."""
    options.check_fits(family.task)
    splits = open_splits(train, eval, family.task, options, as_released=as_released)
    tokenizer = models.find_tokenizer(model, options, needed=needs_tokenizer(splits, options))
    if tokenizer is not None and options.chat_template:
        tokenizer = with_template(tokenizer, options.chat_template)
    family, tokenizer = models.suit_each_other(family, tokenizer, options)
    head = Head.of(family, is_loaded=isinstance(model, Model))
    vocabulary = vocabulary_size(family.vocabulary, tokenizer, options)
    started = started or datetime.datetime.now()
    setting = Setting(family, tokenizer, options, vocabulary, as_released, started)
    corpus = make_corpus(splits, setting, head)
    final = models.final_family(family, corpus)
    first: dict[str, Any] = {"attention_mask": None, **corpus.collator.batch(corpus.train[:1])}
    batches.read_batch(final, **first)  # the config may lack an id that the batch needs
    columns = {name: split.describe_columns() for name, split in splits.items()}
    lines = [f"The {name} data: {text}" for name, text in columns.items() if text]
    example = splits["train"].first
    example = example.chosen if isinstance(example, Preference) else example
    is_plain = isinstance(example, Pair) and not options.chat_template
    if is_plain and family.task == "causal-lm" and tokenizer and tokenizer.chat_template:
        lines.append("The model's chat template is not used; --chat-template auto would apply it")
    return Job(family, final, head, tokenizer, corpus, "\n".join([*lines, corpus.show_first()]))
