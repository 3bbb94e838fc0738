"""Reads CSV and TSV, as programs write them and as spreadsheets save them."""

import contextlib
import csv
import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .columns import choose_columns, plain
from .examples import Layout, Record
from .files import read_text, suffix_of

_SEPARATORS = ",;\t|"
_MOST_TITLE_ROWS = 30
# What two columns without a header stand for, where they are not a source and a target.
_PAIR_NAMES = {"token-classification": ["words", "tags"], "masked-lm": ["text", "label"]}

_Row = tuple[int, list[str]]  # the line that it starts on, and its cells


class _Header(NamedTuple):
    separator: str
    line: int  # 0 if the file has none
    cells: list[str]
    # The fewest cells that a row must have, and why this row cannot be the header, if it cannot.
    needed: int
    problem: str = ""

    @property
    def names(self) -> list[str]:
        return [cell.strip() for cell in self.cells]

    @property
    def is_padded(self) -> bool:
        """Whether spaces line the columns up. Otherwise they are part of the text."""
        return any(cell.startswith(" ") for cell in self.cells[1:]) or all(
            cell.endswith(" ") for cell in self.cells
        )


class _Table:
    def __init__(self, path: Path, layout: Layout) -> None:
        self._path, self._layout = path, layout
        self._text = read_text(path, layout.encoding)

    def _rows(self, separator: str, after: int = 0, **dialect: Any) -> Iterator[_Row]:
        """Yields the non-empty rows after the line `after`."""
        lines = itertools.islice(io.StringIO(self._text, newline=None), after, None)
        reader = csv.reader(lines, delimiter=separator, **dialect)
        line = after + 1
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells):
                    yield line, cells
                line = after + reader.line_num + 1
        except csv.Error as error:
            raise ValueError(
                f"{self._path}, line {line}: a quoted field does not end where it should "
                f"({error}). Inside quotes, write a quotation mark twice"
            ) from error

    def _judge(self, separator: str, line: int, cells: list[str]) -> _Header:
        # The quotes are still there if a space came before them.
        cells = [cell.replace('"', "") for cell in cells]
        header = _Header(separator, line, cells, 0)
        try:
            columns = choose_columns(header.names, self._layout)
        except ValueError as error:
            return header._replace(problem=str(error))
        return header._replace(needed=1 + max(header.names.index(n) for n in columns if n))

    def _candidates(self, separator: str) -> Iterator[_Header]:
        for line, cells in itertools.islice(self._rows(separator), _MOST_TITLE_ROWS + 1):
            yield self._judge(separator, line, cells)

    def _headers(self, separators: str) -> list[_Header]:
        """The header is the first row that names the columns, and it shows the separator."""
        candidates = [header for each in separators for header in self._candidates(each)]
        if usable := [header for header in candidates if not header.problem]:
            # A title may be a usable name on its own, as "Text" is.
            first = min(usable, key=lambda header: (len(header.cells) == 1, header.line))
            return [each for each in usable if (each.line, each.cells) == (first.line, first.cells)]
        if not candidates:
            return []
        # Report the likeliest header: the first row of the shape that most rows have.
        shapes = [(header.separator, len(header.cells)) for header in candidates]
        split = [shape for shape in shapes if shape[1] > 1] or shapes
        likeliest = candidates[shapes.index(max(split, key=shapes.count))]
        raise ValueError(
            f"{self._path}, line {likeliest.line}: {likeliest.problem.rstrip('.')}"
            f"{'' if likeliest.problem.endswith('?') else '.'} If no row names the columns, pass "
            "--no-header"
        )

    def _numbered_headers(self, separators: str) -> list[_Header]:
        """Without a header, the columns are named 1, 2, ..., and a row of two cells is a pair."""
        layout, headers = self._layout, []
        for separator in separators:
            for _, cells in itertools.islice(self._rows(separator), 1):
                names = [str(number + 1) for number in range(len(cells))]
                if not layout.source_column and not layout.target_column and len(names) <= 2:
                    pair = _PAIR_NAMES.get(layout.task, ["source", "target"])
                    names = pair if len(names) == 2 else ["text"]
                headers.append(self._judge(separator, 0, names))
        if layout.task == "masked-lm" and headers and len(headers[0].cells) > 1:
            del headers[1:]  # another separator would make the whole row one text
        headers.sort(key=lambda header: len(header.cells) == 1)
        usable = [header for header in headers if not header.problem]
        if headers and not usable:
            raise ValueError(f"{self._path}, whose columns go by number: {headers[0].problem}")
        return [each for each in usable if len(each.cells) == len(usable[0].cells)]

    def _records(self, header: _Header, **dialect: Any) -> list[Record]:
        names, records = header.names, []
        again = [plain(name) for name in names]
        padded = header.is_padded
        for line, cells in self._rows(
            header.separator, header.line, skipinitialspace=padded, strict=True, **dialect
        ):
            where = f"{self._path}, line {line}"
            # Text to the right of the last named column has spilled out of its field.
            spilled = any(cell.strip() for cell in cells[_width(names) :])
            if spilled or len(cells) < header.needed:
                raise ValueError(
                    f"{where}: expected {_width(names)} fields but found {len(cells)}. A text "
                    f"that holds {header.separator!r} or a line break must be in quotes"
                )
            if header.line and all(plain(a) == b for a, b in zip(cells, again, strict=False)):
                continue  # a repeated header, where two files were joined
            values = [cell.strip() for cell in cells] if padded else cells
            records.append(Record(where, dict(itertools.zip_longest(names, values[: len(names)]))))
        return records

    def _read_under(self, header: _Header) -> list[Record]:
        """Reads a TSV with and without quoting: spreadsheets quote fields, most corpora do not."""
        literal = None
        has_tabs = len(header.cells) > 1 or suffix_of(self._path) != ".csv"
        if header.separator == "\t" and has_tabs and '"' in self._text:
            with contextlib.suppress(ValueError):
                literal = self._records(header, quoting=csv.QUOTE_NONE)
        try:
            quoted = self._records(header)
        except ValueError:
            if literal is None:
                raise
            return literal
        swallowed_rows = literal and len(header.cells) > 1 and len(literal) > len(quoted)
        return literal if literal and swallowed_rows else quoted

    def read(self) -> list[Record]:
        usual = "," if suffix_of(self._path) == ".csv" else "\t"
        separators = usual + _SEPARATORS.replace(usual, "")
        find = self._headers if self._layout.header else self._numbered_headers
        errors = []
        for header in find(separators):  # several only if the header leaves the separator open
            try:
                return self._read_under(header)
            except ValueError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return []


def _width(names: list[str]) -> int:
    return 1 + max(index for index, name in enumerate(names) if name)


def read_table(path: Path, layout: Layout) -> list[Record]:
    limit = csv.field_size_limit(2**31 - 1)  # a document may be longer than the usual 128 KiB
    try:
        return _Table(path, layout).read()
    finally:
        csv.field_size_limit(limit)
