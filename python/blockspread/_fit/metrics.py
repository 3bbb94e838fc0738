"""Scores generated texts and tagged entities, with the libraries that papers use for them."""

import importlib
import itertools
import re
import statistics
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

_INSTALL = "pip install 'blockspread[metrics]'"
# These scripts put no spaces between words, so each character counts as a word.
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "HALFWIDTH KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")
_SENTENCE_END = re.compile(r"(?<=[.!?؟।])\s+|(?<=[。！？])")
_ENTITY_TAG = re.compile(r"[BIESLUM](-.+)?")
# BILOU and BMES have other letters for the same places in an entity.
_AS_IOBES = {"L": "E", "U": "S", "M": "I"}


class OptionalMetrics(NamedTuple):
    """Metrics that are left out if their package is missing."""

    names: tuple[str, ...]
    title: str
    package: str
    module: str

    def is_installed(self) -> bool:
        try:
            importlib.import_module(self.module)
        except ImportError:
            return False
        return True

    def advice(self) -> str:
        return f"{self.title} needs {self.package}: {_INSTALL}"


OF_TEXTS = ("bleu", "chrf", "exact_match", "gen_len")
ROUGE = OptionalMetrics(
    ("rouge1", "rouge2", "rougeL", "rougeLsum"), "ROUGE", "rouge-score", "rouge_score.rouge_scorer"
)
ENTITIES = OptionalMetrics(
    ("precision", "recall", "f1"), "Entity F1", "seqeval", "seqeval.metrics.sequence_labeling"
)


def import_sacrebleu() -> Any:
    try:
        import sacrebleu
    except ImportError as error:
        raise ValueError(f"predict_with_generate needs sacrebleu: {_INSTALL}") from error
    return sacrebleu


def score_texts(
    predictions: Sequence[str], references: Sequence[str], language: str | None
) -> dict[str, float]:
    """BLEU and chrF are out of 100, as sacrebleu gives them."""
    sacrebleu = import_sacrebleu()
    # Japanese and Korean have tokenizers too, but those need other packages.
    tokenize = "zh" if (language or "").startswith("zh") else "13a"
    bleu = sacrebleu.BLEU(tokenize=tokenize, force=True)
    same = [first == second for first, second in zip(predictions, references, strict=True)]
    return {
        "bleu": bleu.corpus_score(predictions, [references]).score,
        "chrf": sacrebleu.CHRF().corpus_score(predictions, [references]).score,
        "exact_match": sum(same) / len(same),
    }


def _spaced(character: str) -> str:
    if unicodedata.category(character)[0] not in "LMN":  # letters, marks and numbers
        return " "
    return f" {character} " if unicodedata.name(character, "").startswith(_UNSPACED) else character


class _Words:
    """rouge-score's tokenizer drops all but a-z and 0-9. This one leaves only such words to it."""

    def __init__(self) -> None:
        from rouge_score.tokenizers import DefaultTokenizer

        self._stem = DefaultTokenizer(use_stemmer=True).tokenize

    def tokenize(self, text: str) -> list[str]:
        words = "".join(map(_spaced, unicodedata.normalize("NFC", text).lower())).split()
        return [*itertools.chain(*(self._stem(w) if w.isascii() else [w] for w in words))]


def score_rouge(predictions: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """The mean F-measures, out of 100."""
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(ROUGE.names, tokenizer=_Words())
    # ROUGE-Lsum takes a sentence from each line. The library's own splitter downloads data.
    scores = [
        scorer.score(_SENTENCE_END.sub("\n", reference), _SENTENCE_END.sub("\n", prediction))
        for prediction, reference in zip(predictions, references, strict=True)
    ]
    return {
        name: 100 * statistics.fmean(each[name].fmeasure for each in scores) for name in ROUGE.names
    }


def entity_tags(classes: Sequence[str]) -> list[str] | None:
    """Each class as seqeval should read it, or None if the classes do not mark entities."""
    is_bare = {"B", "I"} <= set(classes) <= set("BIOESLUM")
    if not is_bare and not any(name.startswith(("B-", "I-")) for name in classes):
        return None
    return [
        _AS_IOBES.get(name[0], name[0]) + name[1:] if _ENTITY_TAG.fullmatch(name) else "O"
        for name in classes
    ]


def score_entities(
    guesses: Sequence[Sequence[int]], labels: Sequence[Sequence[int]], tags: Sequence[str]
) -> dict[str, float]:
    """Each sentence has a class for each word. An entity is right if its type and span are."""
    from seqeval.metrics.sequence_labeling import precision_recall_fscore_support

    true, guessed = ([[tags[at] for at in row] for row in rows] for rows in (labels, guesses))
    *scores, _ = precision_recall_fscore_support(true, guessed, average="micro", zero_division=0)
    return dict(zip(ENTITIES.names, map(float, scores), strict=True))
