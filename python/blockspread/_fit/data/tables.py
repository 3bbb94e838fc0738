"""Reads CSV and TSV, as programs write them and as spreadsheets save them.

docs/data.md states the rules. headers.py finds the header and the separator.
"""

import csv
import io
import itertools
from collections.abc import Generator, Iterator
from typing import Any

from ..._util.signals import shielded_scope
from ...errors import warn
from .cells import parse
from .columns import plain
from .examples import SAMPLE_ROWS, Layout, LeftOut, Record
from .files import TextFile, suffix_of
from .headers import NO_SEPARATOR, Header, find_header, width_of

_REPEATED = LeftOut("which repeat the header")


class _RowError(ValueError):
    def __init__(self, file: TextFile, line: int, cause: str) -> None:
        super().__init__(f"{file.path}, line {line}: {cause}")
        self.line = line


def _lines(file: TextFile) -> Iterator[str]:
    """Lines with their endings, as `csv` needs them."""
    return itertools.chain.from_iterable(io.StringIO(each, newline="") for each in file.blocks())


def _rows(
    file: TextFile, lines: Iterator[str], header: Header, *, is_quoted: bool
) -> Iterator[tuple[int, list[str]]]:
    """Yields each row under the header that is not empty, with the line that it starts on."""
    reader = csv.reader(
        itertools.islice(lines, header.end, None),
        delimiter=header.separator,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=header.is_padded,
        strict=True,
    )
    width, first = width_of(header.cells), header.end + 1
    line = first
    try:
        for cells in reader:
            if cells and (cells[0].strip() or "".join(cells).strip()):
                if len(cells) != width and not header.takes(cells):
                    raise _RowError(
                        file,
                        line,
                        f"expected {width} fields but found {len(cells)}. A text that holds "
                        f"{header.separator!r} or a line break must be in quotes",
                    )
                yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        cause = str(error).replace(NO_SEPARATOR, "\\n")
        raise _RowError(
            file,
            line,
            f"a quoted field does not end where it should ({cause}). Inside quotes, write a "
            "quotation mark twice",
        ) from error


def _is_quoted(file: TextFile, header: Header, most: int | None) -> bool:
    """Spreadsheets and `csv.writer` quote a TSV's cells, but in most corpora a quote is text.

    Only all the rows together show which it is, so they are read beforehand.
    """

    def rows(header: Header, *, is_quoted: bool) -> Iterator[tuple[int, list[str]]]:
        found = _rows(file, _lines(file), header, is_quoted=is_quoted)
        return itertools.islice(found, most and max(most, SAMPLE_ROWS))

    def fails_at(header: Header) -> int | None:
        try:
            for _ in rows(header, is_quoted=False):
                pass
        except _RowError as error:
            return error.line
        return None

    # Most corpora have no quotes at all, which is quick to see.
    if most is None and not any('"' in piece for piece in file.pieces()):
        return False
    spanning = None
    try:
        for line, cells in rows(header, is_quoted=True):
            if "\t" in (text := "".join(cells)) and "\n" in text and spanning is None:
                spanning = line
    except _RowError as error:
        # If neither way reads the file, report the mistake of the way that gets further.
        literal = fails_at(header)
        return literal is not None and literal <= error.line
    whole_rows = header._replace(fewest=len(header.cells))
    if spanning and header.separator == "\t" and fails_at(whole_rows) is None:
        warn(
            f"{file.path}, line {spanning}: a quoted cell holds a tab and a line break, and is "
            "read as one cell. If these lines are separate rows, put each cell that has a "
            "quotation mark in quotes, and write that mark twice"
        )
    return True


@shielded_scope
def _long_fields() -> Iterator[None]:
    limit = csv.field_size_limit(2**31 - 1)  # a document may be longer than the usual 128 KiB
    try:
        yield
    finally:
        csv.field_size_limit(limit)


def _translations(where: str, cell: str) -> Any:
    """`datasets` writes a translation's texts into one cell, as a dict."""
    try:
        return parse(cell, "the translation") if cell.strip() else None
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from error


def read_table(file: TextFile, layout: Layout, most: int | None) -> Generator[Record, None, None]:
    with _long_fields():
        lines = _lines(file)
        sample = list(itertools.islice(lines, SAMPLE_ROWS))
        if (header := find_header(file.path, sample, layout)) is None:
            return
        is_tsv = header.separator == "\t" or (
            header.separator == NO_SEPARATOR and suffix_of(file.path) != ".csv"
        )
        # A pipe cannot be read twice.
        is_quoted = not is_tsv or not file.path.is_file() or _is_quoted(file, header, most)
        prefix, names, is_padded = f"{file.path}, line ", header.names, header.is_padded
        last = header.fewest - 1
        mark, again = names[last].casefold() if header.line else None, [*map(plain, names)]
        for line, cells in _rows(file, itertools.chain(sample, lines), header, is_quoted=is_quoted):
            where = f"{prefix}{line}"
            if cells[last].strip().casefold() == mark and [*map(plain, cells)] == again:
                # Two files were joined here. It is less sure if the row could well be data.
                if len(cells) == 1 or [*map(str.strip, cells)] != names:
                    yield where, _REPEATED
                continue
            row: dict[str, Any] = dict(
                zip(names, map(str.strip, cells) if is_padded else cells, strict=False)
            )
            if header.holds_translations:
                row["translation"] = _translations(where, row.get("translation", ""))
            yield where, row
