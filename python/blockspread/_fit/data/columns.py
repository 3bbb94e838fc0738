"""Decides which fields of a record hold the source and the target."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ..._util.arguments import listing, suggestion
from ...errors import warn
from .examples import Layout, spellings_of

# The column names that are recognized without an option, as `plain` spells them.
_SOURCES = (
    *("source", "src", "source_text", "input", "inputs", "input_text", "prompt", "question"),
    *("instruction", "context", "text", "document", "article", "dialogue"),
)
_TARGETS = (
    *("target", "tgt", "target_text", "targets", "output", "outputs", "output_text"),
    *("completion", "response", "answer", "summary", "highlights"),
)
_WORDS = ("tokens", "words")
_TAGS = ("tags", "ner_tags", "pos_tags", "chunk_tags", "upos", "labels")
_PAIRS = (
    *(("sentence1", "sentence2"), ("sentence_1", "sentence_2"), ("question1", "question2")),
    *(("text1", "text2"), ("text_1", "text_2"), ("text_a", "text_b"), ("premise", "hypothesis")),
)
_FIRST_TEXTS = (*_SOURCES, "sentence", "review", *(first for first, _ in _PAIRS))
_SECOND_TEXTS = ("text_pair", *(second for _, second in _PAIRS))
# A text with one of these names seldom stands alone.
_HALVES = ("question", "context", "prompt", *(first for first, _ in _PAIRS))
_ROW_NAMES = ("", "id", "idx", "index")
_LABELS = ("labels", "class", "category", "sentiment", "target", "score", "rating")


class Columns(NamedTuple):
    source: str
    target: str | None  # None for documents
    text_pair: str | None = None


def plain(name: str) -> str:
    """Normalizes a column name, so that "Source Text" and "source_text" are the same."""
    return re.sub(r"[\s_-]+", "_", name.strip()).casefold()


def _shown(names: Sequence[str]) -> str:
    return listing([repr(name if len(name) < 40 else name[:37] + "...") for name in names if name])


def _one(matches: Sequence[str], role: str) -> str | None:
    if len(matches) > 1:
        twice = len(set(matches)) == 1
        advice = "rename one" if twice else f"choose with --{role}-column"
        raise ValueError(f"the {role} could be any of {_shown(matches)}; {advice}")
    return matches[0] if matches else None


def _given(names: Sequence[str], wanted: str, role: str) -> str:
    """Finds the column `wanted`.

    A nested field, such as "translation.en", matches its last part.
    """
    found = _one(
        [name for name in names if name == wanted]
        or [name for name in names if plain(name) == plain(wanted)]
        or [name for name in names if plain(name).endswith("." + plain(wanted))],
        role,
    )
    if found is None:
        raise ValueError(
            f"there is no {wanted!r} among {_shown(names)}.{suggestion(wanted, names)}"
        )
    return found


def _usual(names: Sequence[str], usual: Sequence[str], role: str, taken: str | None) -> str | None:
    return _one([name for name in names if plain(name) in usual and name != taken], role)


def names_language(names: Sequence[str], language: str | None) -> str | None:
    """The spelling of the language that is a field's name, if any is."""
    last_parts = {part for name in names for part in (plain(name), plain(name).rpartition(".")[2])}
    return next((each for each in spellings_of(language) if plain(each) in last_parts), None)


def _named(names: Sequence[str], column: str | None, language: str | None, role: str) -> str | None:
    """A language need not name a field, since it may be meant for the tokenizer alone."""
    wanted = column or names_language(names, language)
    if not wanted and language and any(plain(name).startswith("translation.") for name in names):
        raise ValueError(
            f"there is no {language!r} among {_shown(names)}. If the language's field has another "
            f"name, give that with --{role}-column"
        )
    return _given(names, wanted, role) if wanted else None


def _classifier_columns(
    names: Sequence[str], layout: Layout, text: str | None, label: str | None
) -> Columns:
    second = layout.text_pair_column and _given(names, layout.text_pair_column, "text-pair")
    if second and second in (text, label):
        raise ValueError(f"{second!r} is named as the second text, and as the first or the label")

    def usual(role: str, *choices: Sequence[str]) -> str | None:
        free = [name for name in names if name not in (text, second, label)]
        return next(filter(None, (_usual(free, each, role, None) for each in choices)), None)

    label = label or usual("target", ["label"], _LABELS)
    second = second or usual("text-pair", _SECOND_TEXTS)
    is_guess = text is None
    try:
        text = text or usual("source", ["text"], _FIRST_TEXTS)
    except ValueError as error:
        raise ValueError(f"{error}, and a second text with --text-pair-column") from None
    if text is None or label is None:
        what, flag = ("text", "source") if text is None else ("label", "target")
        raise ValueError(
            f"found {_shown(names)}, with no usual name for the {what}; choose with --{flag}-column"
        )
    others = [name for name in names if name not in (text, label) and plain(name) not in _ROW_NAMES]
    if is_guess and second is None and plain(text) in _HALVES and others:
        raise ValueError(
            f"{text!r} could be the first of two texts, beside {_shown(others)}. Name the second "
            "with --text-pair-column, or the only text with --source-column"
        )
    return Columns(text, label, second)


def _ignored_labels(names: Sequence[str], layout: Layout, usual: Sequence[str]) -> str | None:
    """A base model's task is language modelling, so a forgotten --task would ignore the labels."""
    labels = [name for name in names if plain(name) in usual]
    if not labels or layout.source_column:
        return None
    return (
        f"the task is {layout.task}, which would ignore {_shown(labels)}. To learn the labels, "
        "pass --task sequence-classification or --task token-classification. To learn the text "
        "alone, name it with --source-column"
    )


def warn_of_labels(names: Sequence[str], layout: Layout) -> None:
    """Documents that have a label are accepted for a causal model, but not in silence."""
    if message := _ignored_labels(names, layout, ["label"]):
        warn(message)


def choose_columns(names: Sequence[str], layout: Layout) -> Columns:
    """Raises a ValueError, which says what to pass, unless there is just one sensible choice."""
    source = _named(names, layout.source_column, layout.source_lang, "source")
    target = _named(names, layout.target_column, layout.target_lang, "target")
    if source is not None and source == target:
        raise ValueError(f"{source!r} is named as both the source and the target")
    if layout.task == "sequence-classification":
        return _classifier_columns(names, layout, source, target)
    if layout.task == "masked-lm":
        if message := _ignored_labels(names, layout, ("label", *_LABELS, *_TAGS)):
            raise ValueError(message)
        source = source or _usual(names, ["text"], "source", None)
        source = source or _usual(names, _FIRST_TEXTS, "source", None)
        if source is None:
            raise ValueError(f"found {_shown(names)}; choose the text with --source-column")
        return Columns(source, None)

    languages = [name for name in names if plain(name).startswith("translation.")]
    if len(languages) == 2 and (source in languages) != (target in languages):
        (other,) = set(languages) - {source, target}
        source, target = source or other, target or other
    tagging = layout.task == "token-classification"
    target = target or _usual(names, _TAGS if tagging else _TARGETS, "target", source)
    if layout.task == "causal-lm" and target is None:
        # Beside a document's text, "source" says where it came from.
        source = source or _usual(names, ["text"], "source", None)
        if source is not None:
            return Columns(source, None)
    source = source or _usual(names, _WORDS if tagging else _SOURCES, "source", target)
    if source is not None and target is not None:
        return Columns(source, target)

    if languages:
        found = _shown([name.partition(".")[2] for name in languages])
        raise ValueError(f"the languages are {found}; choose with --source-lang and --target-lang")
    roles = [role for role, name in [("source", source), ("target", target)] if name is None]
    flags = " and ".join(f"--{role}-column" for role in roles)
    documents = ", or the text to learn with --source-column alone" * (layout.task == "causal-lm")
    raise ValueError(
        f"found {_shown(names)}, with no usual name for the {' or the '.join(roles)}; "
        f"choose with {flags}{documents}"
    )
