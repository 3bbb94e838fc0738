"""Finds the reader for a path or a sequence, and gathers its examples."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..._util.arguments import listing, suggestion
from ...errors import warn
from .examples import Example, Layout, Record
from .files import suffix_of
from .json_files import read_json
from .line_files import find_parallel, read_conll, read_parallel, read_plain_text
from .records import Interpreter
from .tables import read_table

_READERS = {
    **dict.fromkeys([".jsonl", ".json", ".ndjson"], read_json),
    **dict.fromkeys([".csv", ".tsv", ".tab"], read_table),
}
_TEXT_SUFFIXES = (".txt", ".text", ".md", ".raw", ".conll", ".iob", ".bio")
# For seq2seq a .txt file is read as a table: spreadsheets save TSV as .txt, and no other text
# format holds pairs.
_TEXT_READERS = {
    "causal-lm": read_plain_text,
    "masked-lm": read_plain_text,
    "token-classification": read_conll,
    "sequence-classification": read_table,
    "seq2seq": read_table,
}


def _file_records(path: Path, layout: Layout) -> Iterable[Record]:
    if parallel := find_parallel(path, layout):
        return read_parallel(*parallel, layout)
    if path.is_dir():
        names = listing(sorted(entry.name for entry in path.iterdir())) or "nothing"
        raise ValueError(f"{path} is a folder; name a file in it. It holds {names}")
    if not path.exists():
        beside = [entry.name for entry in path.parent.glob("*")]
        raise ValueError(f"there is no file {path}.{suggestion(path.name, beside)}")
    suffix = suffix_of(path)
    if suffix in (".conll", ".iob", ".bio") and layout.task == "masked-lm":
        raise ValueError(f"{path} holds tags; to learn them, pass --task token-classification")
    if suffix in _TEXT_SUFFIXES:
        has_columns = layout.source_column or layout.target_column
        return (read_table if has_columns else _TEXT_READERS[layout.task])(path, layout)
    if suffix not in _READERS:
        raise ValueError(
            f"{path}: the name does not say which format this is. Use .jsonl, .json, .csv, .tsv, "
            ".txt or .conll; or .source beside .target; or two languages' codes, with "
            "--source-lang and --target-lang"
        )
    return _READERS[suffix](path, layout)


def _items(data: Any, name: str) -> Iterable[Any]:
    if hasattr(data, "iterrows"):  # a pandas DataFrame, which is indexed by column
        return list(data.to_dict("records"))
    if isinstance(data, Mapping):
        columns = data.values()
        lists = all(hasattr(each, "__len__") and not isinstance(each, str) for each in columns)
        splits = any(isinstance(each, Mapping) or hasattr(each, "features") for each in columns)
        if not lists or splits or len({len(column) for column in columns}) != 1:
            raise ValueError(
                f"{name} is a mapping of {listing([*map(repr, data)])}, which are not columns of "
                "one length. Pass one split of a dataset, or a list of examples"
            )
        return (dict(zip(data, row, strict=True)) for row in zip(*columns, strict=True))
    if not isinstance(data, bytes):
        if hasattr(data, "__iter__"):
            return data  # type: ignore[no-any-return]
        if hasattr(data, "__len__") and hasattr(data, "__getitem__"):
            return (data[index] for index in range(len(data)))
    raise TypeError(f"{name} must be a path or a sequence of examples, not {type(data).__name__}")


def read_examples(data: Any, layout: Layout, name: str, most: int | None = None) -> list[Example]:
    """The first `most` examples of a file or a sequence, all of one kind.

    Messages refer to a sequence as `name`. An example that lacks its source or its target is left
    out, with a warning.
    """
    if isinstance(data, str | os.PathLike):
        name = os.fspath(data)
        records = _file_records(Path(os.path.expanduser(name)), layout)
    else:
        records = (Record(f"{name}[{at}]", item) for at, item in enumerate(_items(data, name)))
    interpreter = Interpreter(layout)
    examples = list(itertools.islice(filter(None, map(interpreter.example, records)), most))
    incomplete = interpreter.incomplete
    is_classifier = layout.task == "sequence-classification"
    source, target = ("text", "label") if is_classifier else ("source", "target")
    if not examples:
        raise ValueError(
            f"{name} holds no examples" + f" with a {source} and a {target}" * bool(incomplete)
        )
    for example in examples:
        if type(example) is not type(examples[0]):
            raise ValueError(
                f"{example.where}: this is another kind of example ({type(example).__name__}) "
                f"than {examples[0].where} ({type(examples[0]).__name__})"
            )
    if incomplete:
        warn(
            f"left out {len(incomplete)} of {len(incomplete) + len(examples)} examples, whose "
            f"{source} or {target} is empty; the first is {incomplete[0]}"
        )
    return examples


class Reader:
    """Yields the first `most` examples of a file or a sequence, all of one kind, once."""

    def __init__(self, data: Any, layout: Layout, name: str, most: int | None = None) -> None:
        self._arguments = data, layout, name, most
        # Each role's column, such as {"source": "question"}, and the columns that are not used.
        self.used_columns: dict[str, str] = {}
        self.unused_columns: list[str] = []
        # The names behind a column of class numbers, if the data has them.
        self.class_names: list[str] | None = None

    def __iter__(self) -> Iterator[Example]:
        return iter(read_examples(*self._arguments))

    def share_read(self) -> float | None:
        """How much has been read, from 0 to 1, if that is known."""
        return None
