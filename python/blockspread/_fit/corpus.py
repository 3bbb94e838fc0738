"""Turns the user's data into rows for the model. It needs no weights."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._tokenizer import Tokenizer
from .._util.arguments import is_integer, listing
from ..errors import warn
from . import encoding, preview
from .classes import Head, choose_classes
from .collating import Collator
from .data import Preference, Text, Tokenized
from .encoding import Encoder, MaskedEncoder, SequenceEncoder, Setting, TagEncoder, Tally
from .labels import Labels, choose_labels
from .languages import language_id
from .masking import Masker
from .options import SINGLE_LABEL, Options
from .ordering import Groups, shuffled
from .progress import Progress
from .rows import Row, Rows
from .splits import Split

# The rules by which text becomes tokens. A checkpoint of version 0.1.0 has no such number.
TOKENIZATION = 2


@dataclass(frozen=True)
class Corpus:
    setting: Setting
    train: Rows
    eval: list[Row]  # which may be empty
    groups: Groups
    tallies: dict[str, Tally]
    collator: Collator
    # Whether the rows come in twos: a chosen answer, and then a rejected one.
    has_preferences: bool
    # The ids with which the rows teach a causal model to stop.
    end_ids: list[int]
    masker: Masker | None
    # A classifier's classes, and what a sequence classifier's labels are.
    classes: list[str]
    problem_type: str | None
    eval_fingerprint: str | None

    @property
    def vocabulary(self) -> int:
        return self.setting.vocabulary

    def training_rows(self, group: int, epoch: int) -> list[Row]:
        rows = [(self.train[index], index) for index in self.groups.rows_of(group)]
        return [self.masker.mask(row, at, epoch) if self.masker else row for row, at in rows]

    def identity(self) -> dict[str, Any]:
        """What must not change when a run is resumed."""
        identity: dict[str, Any] = {"rows": len(self.train)}
        if self.setting.as_released:
            identity["sha256"] = self.train.released_fingerprint()
        else:
            identity |= {"sha256": self.train.fingerprint(), "tokenization": TOKENIZATION}
        more = {
            "language": self.collator.language,
            "packs": len(self.groups) if self.collator.flattens else None,
            # The reference's scores of these rows are in the checkpoint too.
            "eval_sha256": self.eval_fingerprint if self.has_preferences else None,
        }
        return identity | {name: value for name, value in more.items() if value is not None}

    def show_first(self) -> str:
        """The first example as the model sees it."""
        rows = self.train[: 1 + self.has_preferences]
        rows = [self.masker.mask(rows[0], 0, 0)] if self.masker else rows
        task, tokenizer = self.setting.family.task, self.setting.tokenizer
        shown = [preview.show_row(row, task, tokenizer, self.classes) for row in rows]
        what = "chosen answer" if self.has_preferences else "example"
        heading = f"The first {what}, with the scored part in {preview.OPEN} {preview.CLOSE}:\n"
        return heading + "\nThe rejected answer:\n".join(shown)


def _encoder_for(split: Split, setting: Setting) -> Encoder:
    by_task: dict[str, type[Encoder]] = {
        "sequence-classification": SequenceEncoder,
        "token-classification": TagEncoder,
        "masked-lm": MaskedEncoder,
    }
    task = setting.family.task
    if task in by_task:
        return by_task[task](setting)
    if isinstance(split.first, Tokenized):
        return encoding.TokenizedEncoder(setting)
    if task == "seq2seq":
        return encoding.Seq2SeqEncoder(setting)
    causal = encoding.ReleasedCausalEncoder if setting.as_released else encoding.CausalEncoder
    return causal(setting)


def _hold_out(count: int, options: Options) -> tuple[Any, Any]:
    """Divides range(count) into the indices to train on and the indices to evaluate on."""
    held = math.ceil(count * options.validation_split_percentage / 100)
    if held == count:
        raise ValueError("validation_split_percentage leaves nothing to train on")
    order = shuffled(count, options.seed)
    return order[held:], order[:held][: options.max_eval_samples]


class _Part:
    """The rows of "train" or "eval", with the encoder that made them."""

    def __init__(self, encoder: Encoder, rows: Rows, tally: Tally) -> None:
        self.encoder, self.rows, self.tally = encoder, rows, tally

    def divided(self, options: Options, *, by_rows: bool) -> list["_Part"]:
        """The parts to train and to evaluate on. One document can only be divided `by_rows`."""
        log, parts = self.encoder.log, []
        keys = np.arange(len(self.rows)) if by_rows else self.rows.examples()
        for chosen in _hold_out(len(keys) if by_rows else log.examples, options):
            rows = self.rows.select(np.isin(keys, chosen))
            if not rows:
                raise ValueError("validation_split_percentage leaves a part with no label to count")
            size = {"rows": len(rows), "tokens": int(rows.token_counts().sum())}
            tally = dataclasses.replace(self.tally, **size) if by_rows else log.tally(rows, chosen)
            parts.append(_Part(self.encoder, rows, tally))
        return parts


def _encode(splits: dict[str, Split], setting: Setting) -> dict[str, _Part]:
    options, parts = setting.options, {}
    for name, split in splits.items():
        encoder = _encoder_for(split, setting)
        rows = encoder.encode(Progress(options).stream(split.examples(), split.share_read, name))
        parts[name] = _Part(encoder, rows, encoder.log.tally(rows))
        parts[name].tally.report(name, setting.family.task, has_one_limit=encoder.has_one_limit)
    if options.validation_split_percentage:
        by_rows = isinstance(splits["train"].first, Text)
        parts["train"], parts["eval"] = parts["train"].divided(options, by_rows=by_rows)
    return parts


def _label_sequences(
    parts: dict[str, _Part], given: list[str] | None, head: Head, options: Options
) -> Labels:
    encoders: list[Any] = [*dict.fromkeys(part.encoder for part in parts.values())]
    places = {
        count: where for each in encoders[::-1] for count, where in each.first_by_texts.items()
    }
    if len(places) > 1:
        raise ValueError(f"{places[2]} has two texts, but {places[1]} has only one")
    distinct = [example for each in encoders for example in each.distinct]
    count = sum(each.log.examples for each in encoders)
    labels = choose_labels(distinct, count, options.problem_type, given, head)
    if labels.problem_type != SINGLE_LABEL and (options.label_smoothing or options.z_loss):
        raise ValueError(
            f"label_smoothing and z_loss are for {SINGLE_LABEL}, but this is {labels.problem_type}"
        )
    seen = {}
    for name, part in parts.items():
        assert isinstance(part.encoder, SequenceEncoder)
        part.rows = part.encoder.with_targets(part.rows, labels)
        seen[name] = {int(row.labels[0]) for row in part.rows.one_for_each_label()}
    if labels.problem_type == SINGLE_LABEL and (unseen := seen.get("eval", set()) - seen["train"]):
        names = listing([repr(labels.names[number]) for number in sorted(unseen)])
        warn(f"the eval examples have labels that no train example has: {names}")
    return labels


def _label_tokens(
    parts: dict[str, _Part], given: list[str] | None, head: Head, options: Options
) -> list[str]:
    encoders: dict[str, Any] = {name: part.encoder for name, part in parts.items()}
    classes = choose_classes({tag for each in encoders.values() for tag in each.tags}, given, head)
    for name, part in parts.items():
        # Accuracy is measured per word, even if training labels every token.
        every = options.label_all_tokens and name == "train"
        part.rows = encoders[name].with_targets(part.rows, classes, label_all_tokens=every)
    return classes


def _collator(setting: Setting) -> Collator:
    family, options = setting.family, setting.options
    pad: Any = family.text_config.get("pad_token_id")
    is_usable = is_integer(pad) and 0 <= pad < family.vocabulary
    language = language_id(family, options.source_lang)
    return Collator(pad if is_usable else 0, language, flattens=options.packing)


def vocabulary_size(size: int, tokenizer: Tokenizer | None, options: Options) -> int:
    return max(size, len(tokenizer)) if tokenizer and options.resize_token_embeddings else size


def make_corpus(splits: dict[str, Split], setting: Setting, head: Head) -> Corpus:
    options, task = setting.options, setting.family.task
    parts = _encode(splits, setting)
    given = options.label_list or splits["train"].class_names
    classes, problem_type, masker = [], None, None
    if task == "token-classification":
        classes = _label_tokens(parts, given, head, options)
    elif task == "sequence-classification":
        labels = _label_sequences(parts, given, head, options)
        classes, problem_type = labels.names, labels.problem_type
    for part in parts.values():
        masker = masker or part.encoder.masker

    train, encoder = parts["train"].rows, parts["train"].encoder
    held = list(parts["eval"].rows) if "eval" in parts else []
    if masker is not None:  # every evaluation has the same masks, so that their losses compare
        held = [masker.mask(row, index, None) for index, row in enumerate(held)]
    has_preferences = isinstance(splits["train"].first, Preference)
    return Corpus(
        setting=setting,
        train=train,
        eval=held,
        groups=Groups.packed(train, encoder.row_limit)
        if options.packing
        else Groups.of_every(1 + has_preferences, train),
        tallies={name: part.tally for name, part in parts.items()},
        collator=_collator(setting),
        has_preferences=has_preferences,
        end_ids=encoder.end_ids,
        masker=masker,
        classes=classes,
        problem_type=problem_type,
        eval_fingerprint=parts["eval"].rows.fingerprint() if held else None,
    )
