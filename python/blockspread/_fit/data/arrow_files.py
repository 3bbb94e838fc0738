"""Reads Parquet and Arrow files in batches, with the class names that `datasets` stores in them."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .examples import ClassNames, Record, Source
from .files import suffix_of
from .sequences import class_names_in

_BATCH_ROWS = 256
_BUFFER_BYTES = 2**20


def _import_pyarrow(path: Path) -> Any:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise ImportError(
            f"reading {path} needs pyarrow: pip install 'blockspread[parquet]'"
        ) from error
    return pyarrow


def _class_names(schema: Any) -> dict[str, ClassNames]:
    match json.loads((schema.metadata or {}).get(b"huggingface", "{}")):
        case {"info": {"features": features}}:
            return class_names_in(features)
    return {}


def _holds_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json" or any(
        _holds_json(kind.field(index).type) for index in range(kind.num_fields)
    )


def _decoded(value: Any, kind: Any) -> Any:
    """`datasets` stores objects of mixed shapes as JSON, which pyarrow returns as text."""
    if isinstance(value, dict) and _holds_json(kind):
        return {field.name: _decoded(value[field.name], field.type) for field in kind}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decoded(each, kind.value_type) for each in value]
    return json.loads(value) if isinstance(value, str) and _holds_json(kind) else value


class _ArrowFile:
    def __init__(self, path: Path, opened: contextlib.ExitStack) -> None:
        self._path, self._arrow = path, _import_pyarrow(path)
        self._share = 0.0
        with self._naming_errors():
            self._file = opened.enter_context(self._arrow.OSFile(bytes(path)))
            schema, self._batches = self._open()
            self._json_columns = [field for field in schema if _holds_json(field.type)]
            self.class_names = _class_names(schema)

    @contextlib.contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, OverflowError, self._arrow.ArrowException) as error:
            raise ValueError(f"{self._path} could not be read: {error}") from error

    def _open(self) -> tuple[Any, Iterator[tuple[Any, float]]]:
        """Returns the schema, and each batch with the share of the file that ends with it."""
        arrow, file = self._arrow, self._file
        if suffix_of(self._path) in (".parquet", ".pq"):
            table = arrow.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            batches = enumerate(table.iter_batches(_BATCH_ROWS, use_threads=False), 1)
            step = _BATCH_ROWS / max(table.metadata.num_rows, 1)
            return table.schema_arrow, ((batch, min(n * step, 1.0)) for n, batch in batches)
        # Arrow has a format for files, which is also Feather, and the stream that `datasets` saves.
        is_stream = file.read(6) != b"ARROW1"
        file.seek(0)
        if is_stream:
            stream = arrow.ipc.open_stream(file)
            return stream.schema, ((batch, file.tell() / file.size()) for batch in stream)
        table = arrow.ipc.open_file(file)
        count = table.num_record_batches
        return table.schema, ((table.get_batch(n), (n + 1) / count) for n in range(count))

    def share_read(self) -> float:
        return self._share

    def records(self) -> Iterator[Record]:
        prefix, number = f"{self._path}, row ", 0
        with self._naming_errors():
            for batch, share in self._batches:
                self._share = share
                batch.validate(full=True)  # or a damaged offset would crash the interpreter
                for start in range(0, len(batch), _BATCH_ROWS):
                    for row in batch.slice(start, _BATCH_ROWS).to_pylist():
                        number += 1
                        for field in self._json_columns:
                            row[field.name] = _decoded(row[field.name], field.type)
                        yield f"{prefix}{number}", row


def read_arrow(path: Path, opened: contextlib.ExitStack) -> Source:
    file = _ArrowFile(path, opened)
    return Source(file.records(), file.share_read, file.class_names)
