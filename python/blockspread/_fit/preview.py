"""Shows a row as the model sees it, with the scored part marked."""

import itertools
import textwrap
from collections.abc import Sequence

import numpy as np

from .._devices.inputs import IGNORED
from .._tokenizer import Tokenizer
from .rows import Ids, Row

OPEN, CLOSE = "⟦", "⟧"
# A longer run of scored or of unscored text loses its middle, and a row with more runs its end.
_MOST_CHARACTERS, _MOST_RUNS = 240, 40


def _shortened(text: str) -> str:
    half = _MOST_CHARACTERS // 2
    left_out = len(text) - 2 * half
    return text if left_out < 40 else f"{text[:half]} … {left_out:,} characters … {text[-half:]}"


def _decode(ids: Ids, tokenizer: Tokenizer | None) -> str:
    if tokenizer is None:
        return "".join(f"{id} " for id in ids.tolist())
    return tokenizer.decode(ids, skip_special_tokens=False)


def _marked(ids: Ids, marks: Sequence[str | None], tokenizer: Tokenizer | None) -> str:
    """Brackets each run of tokens that have a mark, and adds the mark to the run."""
    pieces, end, shown = [], 0, 0
    # Tokens that have tags are bracketed one by one.
    runs = itertools.groupby(enumerate(marks), lambda each: each[1] and each)
    for _, run in itertools.islice(runs, _MOST_RUNS):
        places = [at for at, _ in run]
        # A token's leading space depends on what comes before it, so decode from the start.
        end, mark = places[-1] + 1, marks[places[0]]
        text = _decode(ids[:end], tokenizer)
        piece, shown = _shortened(text[shown:]), len(text)
        pieces.append(piece if mark is None else f"{OPEN}{piece}{mark}{CLOSE}")
    return "".join(pieces) + " …" * (end < len(ids))


def show_row(row: Row, task: str, tokenizer: Tokenizer | None, classes: Sequence[str]) -> str:
    ids, labels = row.input_ids, row.labels.tolist()
    whole = _shortened(_decode(ids, tokenizer))
    if task == "seq2seq":
        marks = [None if label == IGNORED else "" for label in labels]
        text = f"{whole}\n→ {_marked(np.maximum(row.labels, 0), marks, tokenizer)}"
    elif task == "sequence-classification":
        names = [f"{name}={value:g}" for name, value in zip(classes, labels, strict=False)]
        label = _shortened(", ".join(names)) if row.has_float_labels else classes[labels[0]]
        text = f"{whole}\n→ {OPEN}{label}{CLOSE}"
    else:
        if task == "causal-lm":  # no position predicts the first label
            labels[0] = IGNORED
        marks = [None if n == IGNORED else f"/{classes[n]}" if classes else "" for n in labels]
        text = _marked(ids, marks, tokenizer)
    # A terminal would obey the control characters.
    visible = "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
    return textwrap.indent(visible, "  | ", lambda line: True)
