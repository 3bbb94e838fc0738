"""Opens the data to train and to evaluate on, and checks that the options suit its kind."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from .._util.arguments import listing
from .data import Example, Labelled, Layout, Preference, Reader, Text, Tokenized
from .labels import with_names
from .options import DEFAULTS, Options

_NEEDS_EVAL = ("eval_steps", "eval_on_start", "predict_with_generate")
_PROMPTS = ("chat_template", "train_on_prompt")
# For a kind of example: what it is called, and the options that it would ignore.
_UNSUITED: dict[type, tuple[str, tuple[str, ...]]] = {
    Text: ("documents", _PROMPTS),
    Tokenized: ("token ids", _PROMPTS),
    Preference: (
        "preferences",
        (
            "packing",
            "train_on_prompt",
            "predict_with_generate",
            "label_smoothing",
            "z_loss",
        ),
    ),
}


class Split:
    """A stream of examples, of which only the `first` has been read."""

    def __init__(self, reader: Reader, options: Options) -> None:
        self._reader, self._rest = reader, iter(reader)
        self.first = next(self._rest)
        self.share_read = reader.share_read
        # A label_list renames a dataset's classes by their positions.
        self.class_names = None if options.label_list else reader.class_names

    def examples(self) -> Iterator[Example]:
        examples: Iterator[Any] = itertools.chain([self.first], self._rest)
        if (names := self.class_names) and isinstance(self.first, Labelled):
            return (with_names(example, names) for example in examples)
        return examples

    @property
    def is_tokenized(self) -> bool:
        """Whether the examples are ready for the model. Ids without labels may need masking."""
        first = self.first
        if isinstance(first, Labelled):
            return isinstance(first.text, Tokenized)
        return isinstance(first, Tokenized) and first.labels is not None

    def describe_columns(self) -> str | None:
        used, unused = self._reader.used_columns, self._reader.unused_columns
        roles = [repr(name) + f" as the {role}" * (role != name) for role, name in used.items()]
        left = f"; leaving out {listing([*map(repr, unused)], 12)}" * bool(unused)
        return f"using {', '.join(roles)}{left}" if used else None


def _check_suits(splits: dict[str, Split], options: Options) -> None:
    first = splits["train"].first
    what, names = _UNSUITED.get(type(first), ("", ()))
    for name in names:
        if getattr(options, name):
            raise ValueError(f"{name} does not apply to {what}, which {first.where} has")
    for name in ("beta", "dpo_reference"):
        if getattr(options, name) != DEFAULTS[name] and not isinstance(first, Preference):
            raise ValueError(f"{name} is for preferences, which have a prompt, chosen and rejected")
    if len({isinstance(split.first, Preference) for split in splits.values()}) > 1:
        raise ValueError(
            f"of {first.where} and {splits['eval'].first.where}, only one has preferences; the "
            "train and eval data must be alike in that"
        )


def open_splits(
    train: Any, eval: Any, task: str, options: Options, *, as_released: bool
) -> dict[str, Split]:
    if eval is not None and options.validation_split_percentage:
        raise ValueError("validation_split_percentage is for when there is no data to evaluate on")
    for name in _NEEDS_EVAL:
        if getattr(options, name) and eval is None and not options.validation_split_percentage:
            raise ValueError(f"{name} needs --eval, or --validation-split-percentage")
    given = {each.name: getattr(options, each.name) for each in dataclasses.fields(Layout)}
    layout = Layout(**{**given, "task": task})

    def open_split(data: Any, name: str, most: int | None) -> Split:
        split = Split(reader := Reader(data, layout, name, most), options)
        # Version 0.1.0 read an instruction and its output as a pair, whatever was beside them.
        if as_released and (source := reader.used_columns.get("instruction")):
            as_pairs = dataclasses.replace(layout, source_column=source)
            return Split(Reader(data, as_pairs, name, most), options)
        return split

    splits = {"train": open_split(train, "train", options.max_train_samples)}
    if eval is not None:
        splits["eval"] = open_split(eval, "eval", options.max_eval_samples)
    _check_suits(splits, options)
    return splits


def needs_tokenizer(splits: dict[str, Split], options: Options) -> bool:
    has_text = not all(split.is_tokenized for split in splits.values())
    return has_text or options.predict_with_generate or options.resize_token_embeddings
