"""The output of ``blockspread generate --input``, and the partial file that lets it resume.

Answers end in any order, so each is appended at once to OUTPUT.partial. That file is JSON Lines: a
header with the format's version and the job's identity, and then the answers. When all are there,
they are written to OUTPUT in order, and the partial file is removed.
"""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from .._io import folders, locks
from .._util.signals import shielded_scope, uninterrupted

Record = dict[str, Any]

_VERSION = 1
_RESTART = "pass --overwrite to start again"


def as_line(record: Mapping[str, Any]) -> str:
    """A value that JSON lacks, such as a date, becomes text. Half of a character is escaped."""
    line = json.dumps(record, ensure_ascii=False, default=str) + "\n"
    return line.encode(errors="backslashreplace").decode()


def _read_lines(path: Path) -> Iterator[Record]:
    """A line that a crash has cut short is skipped, so its answer is generated again."""
    for line in path.read_bytes().splitlines():
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(record := json.loads(line), dict):
                yield record


class AnswerFile:
    """Use it inside `held`. `answers` has the records so far, by their prompts' indices."""

    def __init__(self, name: str, *, resume: bool, overwrite: bool) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(name)))
        if self.path.suffix.lower() not in (".jsonl", ".ndjson") or self.path.is_dir():
            raise ValueError(f"--output is a file of JSON Lines, so end its name in .jsonl: {name}")
        if resume and overwrite:
            raise ValueError("pass only one of --resume and --overwrite")
        self.partial = self.path.with_name(f"{self.path.name}.partial")
        self.answers: dict[int, Record] = {}
        self._resume, self._overwrite = resume, overwrite
        self._file: BinaryIO | None = None

    @shielded_scope
    def held(self) -> Iterator[None]:
        """Locks the output, and refuses to replace an earlier run's work unless that was asked."""
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(locks.holding(self.path.with_name(f".{self.path.name}.lock")))
            except locks.HeldError as error:
                raise ValueError(f"another run ({error}) is writing {self.path}") from None
            if self.partial.exists() and not (self._resume or self._overwrite):
                raise ValueError(
                    f"{self.partial} holds an unfinished run; pass --resume to continue it, or "
                    "--overwrite to start again"
                )
            if self.path.exists() and not (self._resume or self._overwrite):
                raise ValueError(f"{self.path} exists; {_RESTART}")
            stack.callback(lambda: self._file and self._file.close())
            yield

    def is_complete(self, run: str, count: int) -> bool:
        """Whether the run that is to be resumed has finished, with its `count` answers."""
        if not self._resume or self.partial.exists() or not self.path.exists():
            return False
        if [record.get("run") for record in _read_lines(self.path)] != [run] * count:
            raise ValueError(
                f"{self.path} is not the output of these prompts, settings and weights; {_RESTART}"
            )
        return True

    def start(self, identity: Mapping[str, Any], is_sound: Callable[[Record], bool]) -> None:
        """`identity` names what the answers depend on. A resumed run must have the same.

        An earlier answer that is not sound is generated again.
        """
        self._header = json.loads(as_line({"version": _VERSION, "identity": identity}))
        if not (self._resume and self.partial.exists()):
            return
        header, *records = [*_read_lines(self.partial)] or [self._header]
        if isinstance(version := header.get("version"), int) and version > _VERSION:
            raise ValueError(
                f"{self.partial} has version {version}, but this blockspread reads version "
                f"{_VERSION}; resume with the blockspread that wrote it, or {_RESTART}"
            )
        if version != _VERSION or not isinstance(header.get("identity"), dict):
            raise ValueError(f"{self.partial} is not a partial file of this version; {_RESTART}")
        own, earlier = self._header["identity"], header["identity"]
        if other := [name for name in own | earlier if own.get(name) != earlier.get(name)]:
            raise ValueError(
                f"{self.partial} differs from this run in its {' and '.join(other)}; resume "
                f"with the same, or {_RESTART}"
            )
        self.answers = {record["index"]: record for record in records if is_sound(record)}

    def _write_whole(self, path: Path, records: list[Record]) -> None:
        staged = path.with_name(f".{path.name}.new")
        try:
            staged.write_text("".join(map(as_line, records)), "utf-8")
            folders.flush(staged)
            staged.replace(path)
        finally:
            staged.unlink(missing_ok=True)

    def add(self, record: Record) -> None:
        """The partial file is replaced only with the first answer, so a refused run keeps it."""
        with uninterrupted():
            if self._file is None:
                self._write_whole(self.partial, [self._header, *self.answers.values()])
                self._file = self.partial.open("ab")
            self._file.write(as_line(record).encode())
            self._file.flush()
            self.answers[record["index"]] = record

    def finish(self) -> None:
        self._write_whole(self.path, [self.answers[index] for index in sorted(self.answers)])
        self.partial.unlink()
