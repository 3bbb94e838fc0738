"""Reads CoNLL and CoNLL-U: a word and its tags on each line, and a gap after each sentence."""

import collections
import itertools
import re
from collections.abc import Iterable, Iterator

from .columns import plain
from .examples import SAMPLE_ROWS, Layout, Record, Source
from .files import TextFile

UNIVERSAL = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
# Besides a word's index, CoNLL-U has 1-2 for a contraction and 1.1 for an elided word.
_INDEX = re.compile(r"[0-9]+([-.][0-9]+)?")
# Any other line that starts with # may be a word, unless words are numbered.
_COMMENT = re.compile(r"# (id |[\w. ]+ = )")
_WORD_HEADINGS = ("word", "words", "token", "tokens")
_TAG_HEADINGS = ("tag", "tags", "label", "labels", "ner", "ner_tag", "ner_tags", "pos")

_Line = tuple[int, str]


def _is_heading(line: str) -> bool:
    *first, last = map(plain, line.split())
    return last in _TAG_HEADINGS and any(name in _WORD_HEADINGS for name in first)


def _lines(file: TextFile) -> Iterator[_Line]:
    """Yields stripped lines, without a heading, and with document marks as empty lines."""
    is_first = True
    for number, line in enumerate(map(str.strip, file.lines()), 1):
        is_mark = line.startswith("-DOCSTART-") or (is_first and line and _is_heading(line))
        is_first = is_first and not line
        yield number, "" if is_mark else line


def _sentences(
    file: TextFile, lines: Iterable[_Line], names: list[str], *, is_indexed: bool
) -> Iterator[Record]:
    where, rows = "", list[list[str]]()
    for number, line in itertools.chain(lines, [(0, "")]):
        if not line:
            if rows:
                yield where, dict(zip(names, zip(*rows, strict=True), strict=True))
            rows = []
            continue
        if line[0] == "#" and (is_indexed or (not rows and _COMMENT.match(line))):
            continue
        cells = line.split()
        if len(cells) != len(names) and line.count("\t") == len(names) - 1:
            cells = line.split("\t")  # a word has a space in it
        if len(cells) != len(names):
            raise ValueError(
                f"{file.path}, line {number}: expected {len(names)} fields, for a word and its "
                f"tags, but found {len(cells)}"
            )
        if is_indexed and not cells[0].isdecimal():
            if _INDEX.fullmatch(cells[0]):
                continue
            raise ValueError(
                f"{file.path}, line {number}: the lines above start with the word's number, but "
                f"this line starts with {cells[0]!r}"
            )
        if not rows:
            where = f"{file.path}, line {number}"
        rows.append(cells)


def read_conll(file: TextFile, layout: Layout) -> Source:
    """The columns are named 1, 2, ..., or as in CoNLL-U if there are ten and the first counts."""
    lines = _lines(file)
    sample = list(itertools.islice(lines, SAMPLE_ROWS))
    rows = [line.split() for _, line in sample if line and line[0] != "#"]
    widths = collections.Counter(map(len, rows))
    width = max(2, max(widths, key=widths.__getitem__, default=0))
    is_indexed = width > 2 and all(_INDEX.fullmatch(row[0]) for row in rows)
    numbers = [str(number + 1) for number in range(width)]
    is_universal = is_indexed and width == len(UNIVERSAL)
    names = [*UNIVERSAL] if is_universal else numbers
    if is_indexed and width > 3 and not is_universal and not layout.target_column:
        raise ValueError(
            f"{file.path}: after the word's number and the word, any of the columns 3 to {width} "
            f"could hold the tags, as in {' '.join(rows[0])!r}; choose with --target-column"
        )
    words = layout.source_column or names[is_indexed]
    tags = layout.target_column or ("upos" if is_universal else names[-1])
    by_number = dict(zip(numbers, names, strict=True))
    records = _sentences(file, itertools.chain(sample, lines), names, is_indexed=is_indexed)
    columns = by_number.get(words, words), by_number.get(tags, tags)
    return Source(records, file.share_read, columns=columns)
