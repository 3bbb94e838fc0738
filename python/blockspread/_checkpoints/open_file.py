"""A weight file that is read piece by piece, and never mapped."""

import io
import os
import weakref
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..errors import CheckpointError

# More than any table of contents. A parser that asks for more has believed a damaged length.
_LONGEST_PARSED_READ = 1 << 25


class _Stream(io.BufferedReader):
    def read(self, size: int | None = -1, /) -> bytes:
        is_modest = size is not None and 0 <= size <= _LONGEST_PARSED_READ
        return super().read(size if is_modest else _LONGEST_PARSED_READ)


class OpenFile:
    """Stays open until its weights have been read, so replacing the file meanwhile is harmless."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.size = os.fstat(self._descriptor).st_size

    def stream(self) -> BinaryIO:
        """The same file, for a parser. Closing the stream leaves the file open."""
        return _Stream(io.FileIO(self._descriptor, closefd=False))

    def read(self, offset: int, count: int, dtype: Any) -> Any:
        array = np.empty(count, dtype)
        rest = array.view(np.uint8).data
        while len(rest):
            try:
                done = os.preadv(self._descriptor, [rest], offset)
            except OSError as error:
                raise CheckpointError(f"could not read {self.path}: {error}") from error
            if done == 0:
                raise CheckpointError(f"{self.path} has been truncated since it was opened")
            rest, offset = rest[done:], offset + done
        return array
