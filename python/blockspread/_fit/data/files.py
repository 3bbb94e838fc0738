"""Streams a data file's text, in pieces or in lines."""

import codecs
import contextlib
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from ..._util.limits import DATA_BYTES, UNPACKED_BYTES, UNPACKED_RATIO
from ..._util.sizes import format_size

_PIECE = 2**16
_LINE_END = re.compile(r"\r(?<!\r\r)\r*\n")


def suffix_of(path: Path) -> str:
    """The suffix that gives the file's format: ".jsonl" for train.JSONL.gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def check_held(where: object, size: int) -> None:
    """Checks the size of a line, a JSON value or a document, each of which is held whole."""
    if size > DATA_BYTES:
        raise ValueError(
            f"{where} has {format_size(size)} in one example, and the most is "
            f"{format_size(DATA_BYTES)}; split it into several"
        )


def _advice(start: bytes, bad: str) -> str:
    """`start` is the file's first bytes. They only choose the advice, never the decoding."""
    for name, marks in [
        ("utf-32", (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)),
        ("utf-16", (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)),
    ]:
        if start.startswith(marks):
            return f"The file starts with {name.upper()}'s byte-order mark; pass --encoding {name}"
    if bad == "\0" and b"\0" not in start:
        return "Remove it from the file"
    likely = "cp1252" if bad != "\0" else "utf-16-le" if start[0] else "utf-16-be"
    return f"Save the file as UTF-8, or name its encoding, as in --encoding {likely}"


def _find_non_text(piece: str) -> int:
    """The index of the first NUL or undecoded byte, or -1."""
    try:
        piece.encode()
    except UnicodeEncodeError as error:
        return error.start
    return piece.find("\0")


def _normalized(text: str) -> str:
    if "\r" in text:
        text = _LINE_END.sub("\n", text)
    # Concatenating files leaves a byte-order mark where each file began.
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n")


class TextFile:
    """Each call of `pieces`, `blocks` or `lines` reads from the start. `close` ends them all."""

    def __init__(self, path: Path, encoding: str) -> None:
        self.path, self._encoding = path, encoding
        self._opened = contextlib.ExitStack()
        self._share: float | None = None

    def close(self) -> None:
        self._opened.close()

    def share_read(self) -> float | None:
        return self._share

    def pieces(self) -> Iterator[str]:
        """Yields the text as it is, cut anywhere."""
        try:
            yield from self._decode()
        except (OSError, EOFError, zlib.error) as error:
            cause = getattr(error, "strerror", None) or error
            raise ValueError(f"{self.path} could not be read: {cause}") from error
        except LookupError as error:
            raise ValueError(
                f"{self._encoding!r} is not a text encoding that Python knows"
            ) from error
        except UnicodeError as error:
            raise ValueError(
                f"{self.path} is not {self._encoding} text ({error}). Name its encoding, as in "
                "--encoding utf-8 or --encoding utf-16-le"
            ) from error

    def _decode(self) -> Iterator[str]:
        stored = self._opened.enter_context(self.path.open("rb"))
        size, is_packed = self.path.stat().st_size, self.path.suffix.lower() == ".gz"
        most = max(UNPACKED_BYTES, UNPACKED_RATIO * size)
        binary = gzip.GzipFile(fileobj=stored) if is_packed else stored
        start = binary.peek(4)[:4]
        # Undecodable bytes are let through to be refused below, where their line is known.
        text = io.TextIOWrapper(binary, self._encoding, "surrogateescape", newline="")
        self._opened.enter_context(text)
        line = 1
        while piece := text.read(_PIECE):
            if (at := _find_non_text(piece)) >= 0:
                line += piece.count("\n", 0, at)
                raise ValueError(
                    f"{self.path}, line {line}: the byte {ord(piece[at]) & 0xFF:#04x} is not "
                    f"{self._encoding} text. {_advice(start, piece[at])}"
                )
            if is_packed and binary.tell() > most:
                raise ValueError(
                    f"{self.path} has {format_size(size)} but unpacks to more than "
                    f"{format_size(most)}; if that is meant, unpack it first"
                )
            line += piece.count("\n")
            self._share = min(stored.tell() / size, 1.0) if size else None
            yield piece

    def blocks(self) -> Iterator[str]:
        """Yields runs of whole lines, without byte-order marks, with "\\n" as the line ending.

        A lone CR ends a line only in a file without any LF. Elsewhere it is a stray character, and
        breaking the line there would misalign a pair of parallel files.
        """
        unended: list[str] = []
        lone_cr = "\n"
        for piece in self.pieces():
            ended, newline, rest = piece.rpartition("\n")
            if newline:
                yield _normalized("".join([*unended, ended, newline]))
                unended, lone_cr = [], "\r"
            unended.append(rest)
            check_held(self.path, (len(unended) - 1) * _PIECE)
        if last := "".join(unended):
            yield _normalized(last.replace("\r", lone_cr))

    def lines(self) -> Iterator[str]:
        """Splits at "\\n" only. `str.splitlines` also breaks at characters that text may hold."""
        return itertools.chain.from_iterable(
            block.removesuffix("\n").split("\n") for block in self.blocks()
        )
