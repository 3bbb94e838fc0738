"""Finds the reader for a path, by the file's name and the task."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from ..._util.arguments import listing, suggestion
from ..._util.signals import scope
from ...errors import warn
from .arrow_files import read_arrow
from .conll import read_conll
from .examples import PROMPTS, READS_DOCUMENTS, Layout, Source, spellings_of
from .files import TextFile, suffix_of
from .json_files import read_json
from .line_files import find_parallel, read_parallel, read_plain_text
from .tables import read_table

_JSON = (".jsonl", ".json", ".ndjson")
_TABLES = (".csv", ".tsv", ".tab")
_ARROW = (".parquet", ".pq", ".arrow", ".feather")
_TEXT = (".txt", ".text", ".md", ".raw")
_CONLL = (".conll", ".conllu", ".iob", ".iob2", ".bio")
# The sources of parallel files, which need no targets beside them to be read as prompts.
_SOURCES = (".source", ".src")


def _check_path(path: Path, layout: Layout) -> None:
    if path.is_dir():
        names = listing(sorted(entry.name for entry in path.iterdir())) or "nothing"
        raise ValueError(f"{path} is a folder; name a file in it. It holds {names}")
    if not path.exists():
        beside = [entry.name for entry in path.parent.glob("*")]
        hub = " To use a data set from the hub, save it as a file first." * (not path.suffix)
        raise ValueError(f"there is no file {path}.{suggestion(path.name, beside) or hub}")
    if suffix_of(path) in (".xlsx", ".xls", ".ods"):
        raise ValueError(f"{path} is a spreadsheet; save the sheet as CSV in UTF-8")
    if layout.task == PROMPTS:
        lines = (*_TEXT, *_SOURCES, *(f".{each}" for each in spellings_of(layout.source_lang)))
        if suffix_of(path) not in (*_JSON, *_TABLES, *_ARROW, *lines):
            raise ValueError(
                f"{path}: the name does not say which format this is. Use .txt for a prompt on "
                "each line, or .jsonl, .json, .csv, .tsv or .parquet"
            )
    elif suffix_of(path) not in (*_JSON, *_TABLES, *_ARROW, *_TEXT, *_CONLL):
        raise ValueError(
            f"{path}: the name does not say which format this is. Use .jsonl, .json, .csv, .tsv, "
            ".parquet, .arrow, .txt or .conll; or .source beside .target; or two languages' codes, "
            "with --source-lang and --target-lang"
        )


def _read_text(
    file: TextFile, layout: Layout, most: int | None, opened: contextlib.ExitStack
) -> Source:
    suffix, task = suffix_of(file.path), layout.task
    columns = [name for name in (layout.source_column, layout.target_column) if name]
    if suffix in _JSON:
        return Source(read_json(file, layout), file.share_read)
    # In a .txt file, columns with names, or with numbers and --no-header, are a table's.
    is_conll = suffix in _CONLL or not columns or (layout.header and "".join(columns).isdecimal())
    if suffix not in _TABLES and task == "token-classification" and is_conll:
        return read_conll(file, layout)
    if suffix in _CONLL and not columns:
        message = f"{file.path} holds tags; to learn them, pass --task token-classification"
        if task != "causal-lm":
            raise ValueError(message)
        warn(message)
    if suffix not in _TABLES and task in (*READS_DOCUMENTS, PROMPTS) and not columns:
        return Source(read_plain_text(file, layout), file.share_read)
    # Spreadsheets save TSV as .txt, and no other text format holds pairs or labels.
    records = read_table(file, layout, most)
    return Source(opened.enter_context(contextlib.closing(records)), file.share_read)


@scope
def open_file(path: Path, layout: Layout, most: int | None) -> Iterator[Source]:
    """`most` is how many examples are wanted, for the readers that must look ahead."""
    with contextlib.ExitStack() as opened:

        def text_file(path: Path) -> TextFile:
            return opened.enter_context(contextlib.closing(TextFile(path, layout.encoding)))

        if layout.task != PROMPTS and (parallel := find_parallel(path, layout)):
            source, target = map(text_file, parallel)
            yield Source(read_parallel(source, target), source.share_read)
            return
        _check_path(path, layout)
        if suffix_of(path) in _ARROW:
            yield read_arrow(path, opened)
        else:
            yield _read_text(text_file(path), layout, most, opened)
