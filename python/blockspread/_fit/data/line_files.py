"""Reads plain text, and pairs of parallel files."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from ...errors import warn
from .examples import Layout, Record, spellings_of
from .files import TextFile, check_held


def _filled_lines(file: TextFile) -> Iterator[Record]:
    prefix = f"{file.path}, line "
    lines = enumerate(map(str.strip, file.lines()), 1)
    return ((f"{prefix}{number}", line) for number, line in lines if line)


def _warn_if_structured(path: Path, first_line: str) -> None:
    cells = first_line.split("\t")
    if first_line.startswith("-DOCSTART-"):
        advice = "it holds tags, pass --task token-classification"
    elif len(cells) > 1 and all(re.fullmatch(r"\w+", cell.strip()) for cell in cells):
        advice = "it is a table, rename it to end in .tsv"
    else:
        return
    warn(f"{path} is learnt as one document of prose. If {advice}")


def read_plain_text(file: TextFile, layout: Layout) -> Iterator[Record]:
    """Reads one document, inner empty lines included, or with `line_by_line` one for each line."""
    if layout.line_by_line:
        return _filled_lines(file)
    check_held(file.path, file.path.stat().st_size)
    text = "".join(file.blocks())
    _warn_if_structured(file.path, text[:200].partition("\n")[0])
    start = text.rfind("\n", 0, len(text) - len(text.lstrip())) + 1
    end = text.find("\n", len(text.rstrip()))
    return iter([(str(file.path), text[start : end if end >= 0 else None])])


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


def _count_lines(file: TextFile) -> tuple[int, int]:
    """The number of the last line that has text, and how many lines have text."""
    last = filled = 0
    for number, line in enumerate(file.lines(), 1):
        if line.strip():
            last, filled = number, filled + 1
    return last, filled


def _empty_lines_count(source: TextFile, target: TextFile, line: int, empty: TextFile) -> bool:
    """Decides what it means that `line` is empty in only one file.

    If the files are equally long, a pair lacks one side. If they have equally many lines of text,
    the empty lines are only spacing.
    """
    (length, filled), (other_length, other_filled) = _count_lines(source), _count_lines(target)
    if length == other_length and filled == other_filled:
        other = target if empty is source else source
        raise ValueError(
            f"{empty.path}, line {line}: it is empty, and the same line of {other.path} is not. "
            "Later the reverse happens, so the lines between may be out of step; remove the empty "
            "lines, or the pairs that have one"
        )
    if length != other_length and filled != other_filled:
        raise ValueError(
            f"{source.path} has {length} lines, but {target.path} has {other_length}; each source "
            "needs its target on the same line"
        )
    return length == other_length


def read_parallel(source: TextFile, target: TextFile) -> Iterator[Record]:
    """Pairs line n of `source` with line n of `target`."""
    prefix, paired, is_decided = f"{source.path}, line ", 0, False
    sides = (map(str.strip, file.lines()) for file in (source, target))
    for number, pair in enumerate(itertools.zip_longest(*sides, fillvalue=""), 1):
        if all(pair):
            paired += 1
        elif any(pair) and not is_decided:
            is_decided = True
            if not _empty_lines_count(source, target, number, target if pair[0] else source):
                break
        yield f"{prefix}{number}", pair
    else:
        return
    filled = zip(_filled_lines(source), _filled_lines(target), strict=True)
    for (where, first), (_, second) in itertools.islice(filled, paired, None):
        yield where, (first, second)
