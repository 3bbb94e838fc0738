"""CRC-32 checksums of files, which find accidental damage at about the speed of a disk."""

import zlib
from typing import Any

import numpy as np

from .open_file import OpenFile

# Each block of a file has its own checksum, so that threads and ranks can divide the reading.
BLOCK_BYTES = 1 << 26
# Small enough to stay in cache between being read and being summed.
_PIECE_BYTES = 1 << 20


class Checksum:
    """A file's size and the CRC-32 of each of its blocks, computed as the file is written."""

    def __init__(self) -> None:
        self._size, self._blocks = 0, list[int]()

    def update(self, data: bytes | memoryview) -> None:
        rest = np.frombuffer(data, np.uint8).data
        while rest:
            used = self._size % BLOCK_BYTES
            piece, rest = rest[: BLOCK_BYTES - used], rest[BLOCK_BYTES - used :]
            self._blocks.append(zlib.crc32(piece, self._blocks.pop() if used else 0))
            self._size += len(piece)

    def describe(self) -> dict[str, Any]:
        return {"bytes": self._size, "crc32": self._blocks}


def crc_of(file: OpenFile, start: int, end: int) -> int:
    crc = 0
    for first in range(start, end, _PIECE_BYTES):
        crc = zlib.crc32(file.read(first, min(_PIECE_BYTES, end - first), np.uint8), crc)
    return crc
