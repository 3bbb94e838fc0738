"""Reads files without named fields: plain text, pairs of parallel files, and CoNLL."""

import itertools
from pathlib import Path

from .examples import Layout, Record, spellings_of
from .files import read_lines


def read_plain_text(path: Path, layout: Layout) -> list[Record]:
    """Reads one document, inner empty lines included, or with `line_by_line` one for each line."""
    lines = read_lines(path, layout.encoding)
    filled = [index for index, line in enumerate(lines) if line.strip()]
    if layout.line_by_line or not filled:
        return [Record(f"{path}, line {index + 1}", lines[index].strip()) for index in filled]
    return [Record(str(path), "\n".join(lines[filled[0] : filled[-1] + 1]))]


def find_parallel(path: Path, layout: Layout) -> tuple[Path, Path] | None:
    """Finds parallel files, such as train.source and train.target, from either or their stem."""
    name, packed = path.name.removesuffix(".gz"), ".gz" * (path.suffix == ".gz")
    endings = [("source", "target"), ("src", "tgt")]
    endings += itertools.product(spellings_of(layout.source_lang), spellings_of(layout.target_lang))
    for first, second in endings:
        stem, _, ending = name.rpartition(".")
        is_one = bool(stem) and ending in (first, second)
        source, target = (
            path.parent / f"{stem if is_one else name}.{each}{packed}" for each in (first, second)
        )
        if is_one or (not path.is_file() and (source.exists() or target.exists())):
            return source, target
    return None


def read_parallel(source: Path, target: Path, layout: Layout) -> list[Record]:
    """Pairs line n of `source` with line n of `target`."""
    sides = [
        [line.strip() for line in read_lines(path, layout.encoding)] for path in (source, target)
    ]
    for lines in sides:
        while lines and not lines[-1]:
            lines.pop()
    filled = [[index for index, line in enumerate(lines) if line] for lines in sides]
    same_length, same_count = len(sides[0]) == len(sides[1]), len(filled[0]) == len(filled[1])
    if same_length and same_count and filled[0] != filled[1]:
        first = min(set(filled[0]) ^ set(filled[1]))
        empty, other = (target, source) if sides[0][first] else (source, target)
        raise ValueError(
            f"{empty}, line {first + 1}: it is empty, and the same line of {other} is not. Later "
            "the reverse happens, so the lines between may be out of step; remove the empty "
            "lines, or the pairs that have one"
        )
    if not same_length and not same_count:
        raise ValueError(
            f"{source} has {len(sides[0])} lines, but {target} has {len(sides[1])}; each source "
            "needs its target on the same line"
        )
    first_lines, second_lines = (range(len(sides[0])),) * 2 if same_length else filled
    return [
        Record(f"{source}, line {first + 1}", (sides[0][first], sides[1][second]))
        for first, second in zip(first_lines, second_lines, strict=True)
    ]


def read_conll(path: Path, layout: Layout) -> list[Record]:
    """A word on each line, with its tag last, and an empty line after each sentence."""
    rows = [
        (number, [] if line.startswith("-DOCSTART-") else line.split())
        for number, line in enumerate(read_lines(path, layout.encoding), 1)
    ]
    width = next((len(cells) for _, cells in rows if cells), 0)
    for number, cells in rows:
        if cells and len(cells) != max(width, 2):
            raise ValueError(
                f"{path}, line {number}: expected {max(width, 2)} fields, the word first and its "
                f"tag last, but found {len(cells)}"
            )
    groups = itertools.groupby(rows, lambda row: bool(row[1]))
    return [
        Record(
            f"{path}, line {sentence[0][0]}",
            ([cells[0] for _, cells in sentence], [cells[-1] for _, cells in sentence]),
        )
        for sentence in (list(group) for is_sentence, group in groups if is_sentence)
    ]
