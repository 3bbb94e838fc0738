"""Finds a table's header and separator in its first lines. docs/data.md states the rules."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ...errors import warn
from .columns import choose_columns
from .examples import SAMPLE_ROWS, Layout
from .files import suffix_of

_SEPARATORS = ",;\t|"
# The separator of a table with one column. No decoded text holds this half of a character.
NO_SEPARATOR = "\ud800"
_EXCEL_HINT = re.compile(r'"?sep=([^"\s]|\t)"?\s*', re.IGNORECASE)
_MOST_TITLE_ROWS = 30
# What two columns without a header stand for, where they are not a source and a target.
_PAIR_NAMES = {"token-classification": ["words", "tags"], "masked-lm": ["text", "label"]}


def width_of(cells: list[str]) -> int:
    """The number of cells, without the empty ones at the end."""
    return max((number for number, cell in enumerate(cells, 1) if cell.strip()), default=0)


class Header(NamedTuple):
    """A row of the table, as it would serve as the header."""

    separator: str
    # Its first and last line, which are 0 if the file has no header.
    line: int
    end: int
    cells: list[str]
    # The fewest and the most cells that a row may have.
    fewest: int = 0
    most: int = 0
    # Why these names do not show which columns to use, if they do not.
    problem: str = ""
    ends_with_target: bool = False
    holds_translations: bool = False

    @property
    def names(self) -> list[str]:
        # The quotes are still there if a space came before them.
        return [cell.replace('"', "").strip() for cell in self.cells]

    @property
    def is_padded(self) -> bool:
        """Whether spaces line the columns up. Otherwise they are part of the text."""
        return any(cell.startswith(" ") for cell in self.cells[1:]) or all(
            cell.endswith(" ") for cell in self.cells
        )

    def takes(self, cells: list[str]) -> bool:
        """Whether a row has the right length, so that no text has spilled out of its field.

        A spill leaves an empty cell at the end only if the last column was empty, which a target
        seldom is, and a comma in a sentence leaves a space at the start of a cell.
        """
        if len(cells) < self.fewest or width_of(cells) > width_of(self.cells):
            return False
        is_sentence = any(cell.startswith(" ") for cell in cells[1:] if cell.strip())
        return len(cells) <= self.most or (self.ends_with_target and not is_sentence)


def _rows(sample: list[str], separator: str, after: int = 0) -> Iterator[Header]:
    """The rows after the line `after` that are not empty."""
    reader = csv.reader(sample[after:], delimiter=separator)
    line = after + 1
    for cells in reader:
        end = after + reader.line_num
        if width_of(cells):
            yield Header(separator, line, end, cells)
        line = end + 1


def _rows_below(header: Header, sample: list[str]) -> list[Header]:
    """The sample's last row may be cut short, so it is left out."""
    return [row for row in _rows(sample, header.separator, header.end) if row.end < SAMPLE_ROWS]


def _judged(row: Header, layout: Layout) -> Header:
    names, size = row.names, len(row.cells)
    try:
        used = choose_columns(names, layout).roles
    except ValueError as error:
        if "translation" in names and layout.task in ("seq2seq", "causal-lm"):
            fewest = names.index("translation") + 1
            if layout.source_lang or layout.target_lang or width_of(names) == 1:
                return row._replace(fewest=fewest, most=size, holds_translations=True)
        return row._replace(problem=str(error))
    places = [*map(names.index, used.values())]
    return row._replace(fewest=1 + max(places), most=size, ends_with_target=places[-1] == size - 1)


def _with_trailing_separators(header: Header, sample: list[str]) -> Header:
    """Some programs end every row but the header with a separator.

    A comma in a sentence makes a row longer too, but a space follows it.
    """
    rows = _rows_below(header, sample)
    sizes = {len(row.cells) for row in rows}
    could_be_spills = len(rows) < 2 or all(row.is_padded > header.is_padded for row in rows)
    if len(sizes) == 1 and not could_be_spills:
        return header._replace(most=max(header.most, *sizes))
    return header


def _fits(header: Header, sample: list[str]) -> bool:
    rows = _rows_below(header, sample)
    return bool(rows) and all(header.takes(row.cells) for row in rows)


def _no_header(path: Path, row: Header, also: str = "") -> ValueError:
    problem = row.problem if row.problem.endswith(("?", ".")) else f"{row.problem}."
    return ValueError(
        f"{path}, line {row.line}: {problem} If no row names the columns, pass --no-header{also}"
    )


def _above(header: Header, rows: list[Header]) -> list[Header]:
    return [row for row in rows if row.separator == header.separator and row.line < header.line]


def _check_title(path: Path, header: Header, rows: list[Header]) -> None:
    """A title is narrower than the table, is a comment, or has spaces after its commas."""
    above = _above(header, rows)
    wide = [
        row
        for row in above
        if width_of(row.cells) >= width_of(header.cells)
        and row.is_padded <= header.is_padded
        and not row.cells[0].startswith("# ")
    ]
    if wide and above[-1].end + 1 == header.line:
        also = f". If line {header.line} is the header, put an empty line above it"
        raise _no_header(path, wide[0], also)
    if wide:
        warn(
            f"{path}: line {header.line} is read as the header, and the lines above it as a title. "
            "If they are a title, remove them; if not, name the columns in the first line"
        )


def _named_header(
    path: Path, sample: list[str], layout: Layout, separators: str, skipped: int
) -> Header | None:
    rows = [
        _judged(row, layout)
        for separator in separators
        for row in itertools.islice(_rows(sample, separator, skipped), _MOST_TITLE_ROWS + 1)
    ]
    if not rows:
        return None
    usable = sorted(
        (row for row in rows if not row.problem), key=lambda row: (row.line, len(row.cells) == 1)
    )
    if not usable:
        # Report the likeliest header: the first row of the shape that most rows have.
        shapes = [(row.separator, len(row.cells)) for row in rows]
        split = [shape for shape in shapes if shape[1] > 1] or shapes
        raise _no_header(path, rows[shapes.index(max(split, key=shapes.count))])
    header = usable[0]
    if len(header.cells) == 1:
        # A title may be a usable name on its own, as "Text" is, if a wider table follows at once.
        wider = (row for row in usable if len(row.cells) > 1)
        tables = (row for row in wider if _fits(row._replace(fewest=len(row.cells)), sample))
        below = (
            row for row in tables if [each.line for each in _above(row, rows)][-1:] == [header.line]
        )
        header = next(below, header)
    _check_title(path, header, rows)
    return header


def _numbered_header(
    path: Path, sample: list[str], layout: Layout, separators: str, skipped: int
) -> Header | None:
    """The columns are named 1, 2, ..., and a row of two cells is a pair."""
    headers = []
    for separator in separators:
        for row in itertools.islice(_rows(sample, separator, skipped), 1):
            names = [str(number + 1) for number in range(len(row.cells))]
            if not layout.source_column and not layout.target_column and len(names) <= 2:
                pair = _PAIR_NAMES.get(layout.task, ["source", "target"])
                names = pair if len(names) == 2 else ["text"]
            headers.append(_judged(Header(separator, 0, skipped, names), layout))
    if layout.task == "masked-lm" and headers and len(headers[0].cells) > 1:
        del headers[1:]  # another separator would make the whole row one text
    headers.sort(key=lambda header: len(header.cells) == 1)
    usable = [header for header in headers if not header.problem]
    if headers and not usable:
        raise ValueError(f"{path}, whose columns go by number: {headers[0].problem}")
    alike = [header for header in usable if len(header.cells) == len(usable[0].cells)]
    return next((header for header in alike if _fits(header, sample)), alike[0] if alike else None)


def find_header(path: Path, sample: list[str], layout: Layout) -> Header | None:
    """`sample` is the file's first lines. Returns None if they are all empty."""
    usual = "," if suffix_of(path) == ".csv" else "\t"
    hint = _EXCEL_HINT.fullmatch(sample[0]) if sample else None
    separators = hint[1] if hint else usual + _SEPARATORS.replace(usual, "")
    find = _named_header if layout.header else _numbered_header
    header = find(path, sample, layout, separators, skipped=1 if hint else 0)
    if header is not None and len(header.cells) == 1:
        return header._replace(separator=NO_SEPARATOR)
    return header and _with_trailing_separators(header, sample)
