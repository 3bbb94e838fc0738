"""Turns the user's data into rows for the model. It needs no weights."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .._loading.family import Family
from .._tokenizer import Tokenizer
from .._util.arguments import is_integer, listing
from ..errors import warn
from .classes import Head, choose_classes, names_in_dataset
from .data import Example, Labelled, Layout, Text, Tokenized, read_examples
from .encoding import Encoder, Tally
from .flags import spellings
from .labels import Labels, choose_labels, label_names_in_dataset, with_names
from .languages import language_id
from .masking import Masker
from .options import SINGLE_LABEL, SPECS, Options
from .rows import Collator, Row, fingerprint, shuffled

_NEEDS_EVAL = ("eval_steps", "eval_on_start", "predict_with_generate")


@dataclass(frozen=True)
class Corpus:
    train: list[Row]
    eval: list[Row]  # which may be empty
    tallies: dict[str, Tally]
    # A classifier's classes, and the size that the model's vocabulary must have.
    classes: list[str]
    vocabulary: int
    # What a sequence classifier's labels are.
    problem_type: str | None
    collator: Collator
    masker: Masker | None

    def training_row(self, index: int, epoch: int) -> Row:
        row = self.train[index]
        return row if self.masker is None else self.masker.mask(row, index, epoch)

    def identity(self) -> dict[str, Any]:
        """What must not change when a run is resumed."""
        language = {} if self.collator.language is None else {"language": self.collator.language}
        return {"rows": len(self.train), "sha256": fingerprint(self.train), **language}


def _hold_out(items: Sequence[Any], options: Options) -> tuple[list[Any], list[Any]]:
    count = math.ceil(len(items) * options.validation_split_percentage / 100)
    if count == len(items):
        raise ValueError("validation_split_percentage leaves nothing to train on")
    order = shuffled(len(items), options.seed).tolist()
    held = sorted(order[:count][: options.max_eval_samples])
    return [items[index] for index in sorted(order[count:])], [items[index] for index in held]


def read_splits(train: Any, eval: Any, task: str, options: Options) -> dict[str, list[Example]]:
    if eval is not None and options.validation_split_percentage:
        raise ValueError("validation_split_percentage is for when there is no data to evaluate on")
    for name in _NEEDS_EVAL:
        if getattr(options, name) and eval is None and not options.validation_split_percentage:
            raise ValueError(f"{name} needs --eval, or --validation-split-percentage")
    given = {each.name: getattr(options, each.name) for each in dataclasses.fields(Layout)}
    layout = Layout(**{**given, "task": task})

    def read(data: Any, name: str, most: int | None) -> list[Example]:
        examples = read_examples(data, layout, name, most)
        # A label_list renames a dataset's classes by their positions.
        names = None if options.label_list else label_names_in_dataset(data, options.target_column)
        return [with_names(e, names) if names and isinstance(e, Labelled) else e for e in examples]

    splits = {"train": read(train, "train", options.max_train_samples)}
    if eval is not None:
        splits["eval"] = read(eval, "eval", options.max_eval_samples)
    elif options.validation_split_percentage and not isinstance(splits["train"][0], Text):
        splits["train"], splits["eval"] = _hold_out(splits["train"], options)
    return splits


def _needs_masks(example: Example) -> bool:
    return isinstance(example, Text) or (isinstance(example, Tokenized) and example.labels is None)


def _is_ready(example: Example) -> bool:
    inputs = example.text if isinstance(example, Labelled) else example
    return isinstance(inputs, Tokenized) and not _needs_masks(example)


def needs_tokenizer(splits: dict[str, list[Example]], options: Options) -> bool:
    has_text = not all(_is_ready(example) for examples in splits.values() for example in examples)
    return has_text or options.predict_with_generate or options.resize_token_embeddings


def _vocabulary(family: Family, tokenizer: Tokenizer | None, options: Options) -> int:
    size: int = family.vocabulary
    if tokenizer is None or len(tokenizer) <= size:
        return size
    if not options.resize_token_embeddings:
        raise ValueError(
            f"the tokenizer has {len(tokenizer)} tokens, but the model's vocabulary only {size}. "
            "If it is the right tokenizer, pass --resize-token-embeddings"
        )
    return len(tokenizer)


def _report(name: str, tally: Tally, task: str) -> None:
    among = f"of the {tally.examples} {name} examples"
    if tally.truncated_tokens:
        limits = [
            spellings([limit])[0]
            for limit in ("max_seq_length", "max_source_length", "max_target_length")
            if task in SPECS[limit].tasks
        ]
        cut = {"sources": tally.truncated_sources, "targets": tally.truncated_targets}
        warn(
            f"{among}, {' and '.join(f'{count} {side}' for side, count in cut.items() if count)} "
            f"were truncated, by {tally.truncated_tokens} tokens in all; see "
            f"{', '.join(limits)}"
        )
    if tally.unlabelled:
        warn(f"{among}, {tally.unlabelled} have no label to count, and are left out")
    if tally.unknown_targets:
        warn(
            f"{among}, {tally.unknown_targets} have a target with characters that the tokenizer "
            "lacks, and that the model can therefore never write"
        )


def _choose_labels(
    splits: dict[str, list[Example]], train: Any, head: Head, options: Options
) -> Labels:
    everything = [each for part in splits.values() for each in part if isinstance(each, Labelled)]
    texts = {e.text_pair is None: e.where for e in everything[::-1] if isinstance(e.text, str)}
    if len(texts) > 1:
        raise ValueError(f"{texts[False]} has two texts, but {texts[True]} has only one")
    given = options.label_list or label_names_in_dataset(train, options.target_column)
    labels = choose_labels(everything, options.problem_type, given, head)
    if labels.problem_type != SINGLE_LABEL and (options.label_smoothing or options.z_loss):
        raise ValueError(
            f"label_smoothing and z_loss are for {SINGLE_LABEL}, but this is {labels.problem_type}"
        )
    return labels


def _report_unseen(train: list[Row], eval: list[Row], classes: list[str]) -> None:
    unseen = {int(row.labels[0]) for row in eval} - {int(row.labels[0]) for row in train}
    if unseen:
        names = listing([repr(classes[number]) for number in sorted(unseen)])
        warn(f"the eval examples have labels that no train example has: {names}")


def _collator(family: Family, options: Options) -> Collator:
    pad: Any = family.text_config.get("pad_token_id")
    is_usable = is_integer(pad) and 0 <= pad < family.vocabulary
    return Collator(pad if is_usable else 0, language_id(family, options.source_lang))


def make_corpus(
    splits: dict[str, list[Example]],
    train: Any,
    family: Family,
    tokenizer: Tokenizer | None,
    options: Options,
    head: Head,
) -> Corpus:
    everything = [example for examples in splits.values() for example in examples]
    classes: list[str] = []
    labels, masker = None, None
    if family.task == "token-classification":
        given = options.label_list or names_in_dataset(train, options.target_column)
        classes = choose_classes(everything, given, head)
    elif family.task == "sequence-classification":
        labels = _choose_labels(splits, train, head, options)
        classes = labels.names
    elif family.task == "masked-lm" and tokenizer and any(map(_needs_masks, everything)):
        masker = Masker(tokenizer, options.mlm_probability, options.seed)
    vocabulary = _vocabulary(family, tokenizer, options)

    rows: dict[str, list[Row]] = {"eval": []}
    tallies = {}
    for name, examples in splits.items():
        # Accuracy is measured per word, even if training labels every token.
        own = options if name == "train" else dataclasses.replace(options, label_all_tokens=False)
        encoder = Encoder(
            family, tokenizer, own, vocabulary, classes=classes, labels=labels, masker=masker
        )
        rows[name], tallies[name] = encoder.encode(examples)
        _report(name, tallies[name], family.task)
    if options.validation_split_percentage and "eval" not in splits:
        # There may be just one document, so hold out rows rather than examples.
        rows["train"], rows["eval"] = _hold_out(rows["train"], options)
        for name, part in rows.items():
            size = {"rows": len(part), "tokens": sum(row.num_tokens for row in part)}
            tallies[name] = dataclasses.replace(tallies["train"], **size)
    if masker is not None:  # every evaluation has the same masks, so that their losses compare
        rows["eval"] = [masker.mask(row, index, None) for index, row in enumerate(rows["eval"])]
    problem_type = None if labels is None else labels.problem_type
    if problem_type == SINGLE_LABEL:
        _report_unseen(rows["train"], rows["eval"], classes)
    collator = _collator(family, options)
    return Corpus(
        rows["train"], rows["eval"], tallies, classes, vocabulary, problem_type, collator, masker
    )
