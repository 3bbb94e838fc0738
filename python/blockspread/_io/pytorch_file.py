"""Reads a file that torch.save wrote, a few rows at a time, without PyTorch.

Since PyTorch 1.6 it is a zip of uncompressed members: `<root>/data.pkl`, and `<root>/data/<key>`
for each storage. Before, it was five pickles (a magic number, a version, facts about the system,
the state dict, the storages' keys) and then each storage after its 64-bit count of elements.
"""

import functools
import io
import math
import struct
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from .. import _core
from .._util.limits import PICKLE_BYTES
from ..errors import CheckpointError
from .checksums import crc_of
from .open_file import OpenFile
from .pickle_data import Refusal, damaged
from .pytorch_pickle import Pickles, View
from .stored import Stored
from .strided import StridedRows

_PRE_ZIP_MAGIC, _PRE_ZIP_VERSION = 0x1950A86A20F9469CFC6C, 1001
_ZIP_MAGIC, _LFS_MAGIC = b"PK\x03\x04", b"version https://git-lfs"
# What precedes a member's data: the magic, then the lengths of the name and padding that follow.
_MEMBER_HEADER = struct.Struct("<4s22xHH")
_BIG_ENDIAN = "holds big-endian data; load and save it again on a little-endian machine"
# With strides of 0, four bytes can claim to be a tensor that would take years to read.
_MOST_REPEATED_ELEMENTS = 1 << 22


class _Place(NamedTuple):
    """Where a storage starts in the file, and a function that raises if its bytes are damaged."""

    start: int
    verify: Callable[[], None] = lambda: None


# The tensors by name, and the storages by key.
_Contents = tuple[dict[str, View], dict[str, _Place]]


def _member_start(file: OpenFile, member: zipfile.ZipInfo) -> int:
    name = member.filename
    if member.compress_type != zipfile.ZIP_STORED:
        raise Refusal(f"has a compressed member, {name!r}; load it and torch.save it again")
    if not 0 <= member.header_offset <= file.size - _MEMBER_HEADER.size:
        raise damaged(f"{name!r} starts outside the file")
    header = file.read(member.header_offset, _MEMBER_HEADER.size, np.uint8)
    magic, name_bytes, padding = _MEMBER_HEADER.unpack(header)
    start: int = member.header_offset + _MEMBER_HEADER.size + name_bytes + padding
    if magic != _ZIP_MAGIC or member.compress_size != member.file_size:
        raise damaged(f"the header of {name!r} is wrong")
    if start + member.file_size > file.size:
        raise damaged(f"{name!r} ends outside the file")
    return start


def _member_bytes(file: OpenFile, member: zipfile.ZipInfo) -> bytes:
    start = _member_start(file, member)
    if member.file_size > PICKLE_BYTES:
        raise damaged(f"{member.filename!r} is longer than {PICKLE_BYTES} bytes")
    data: bytes = file.read(start, member.file_size, np.uint8).tobytes()
    # PyTorch can be told to leave the checksums out.
    if member.CRC not in (0, zlib.crc32(data)):
        raise damaged(f"{member.filename!r} fails its checksum")
    return data


def _place(file: OpenFile, member: zipfile.ZipInfo) -> _Place:
    """A storage is verified at its first read, since planning opens a file and reads no weight."""
    start = _member_start(file, member)

    @functools.cache
    def verify() -> None:
        if member.CRC and crc_of(file, start, start + member.file_size) != member.CRC:
            refusal = damaged(f"{member.filename!r} fails its checksum")
            raise CheckpointError(f"{file.path} {refusal}")

    return _Place(start, verify)


def _read_zip(file: OpenFile, stream: BinaryIO) -> _Contents:
    try:
        with zipfile.ZipFile(stream) as archive:
            listed = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError) as error:
        raise damaged(f"its zip directory cannot be read: {error}") from error
    members = {member.filename.partition("/")[2]: member for member in listed}
    if "data.pkl" not in members:
        raise Refusal("is a zip without a data.pkl, so it is damaged or not from torch.save")
    if "byteorder" in members and _member_bytes(file, members["byteorder"]) != b"little":
        raise Refusal(_BIG_ENDIAN)

    pickles, places = Pickles(), {}
    views = pickles.state_dict(io.BytesIO(_member_bytes(file, members["data.pkl"])))
    for key, storage in pickles.storages.items():
        member = members.get(f"data/{key}")
        if member is None:
            raise damaged(f"storage {key!r} is missing")
        places[key] = _place(file, member)
        if member.file_size != storage.bytes:
            raise damaged(f"storage {key!r} has {member.file_size} bytes, not {storage.bytes}")
    return views, places


def _read_pre_zip(file: OpenFile, stream: BinaryIO) -> _Contents:
    pickles, places = Pickles(), {}
    if pickles.value(stream) != _PRE_ZIP_MAGIC or pickles.value(stream) != _PRE_ZIP_VERSION:
        raise Refusal("lacks PyTorch's magic number, so it is damaged or not from torch.save")
    system = pickles.value(stream)
    if not isinstance(system, dict) or "little_endian" not in system:
        raise damaged("it does not give its byte order")
    if not system["little_endian"]:
        raise Refusal(_BIG_ENDIAN)
    views, keys = pickles.state_dict(stream), pickles.value(stream)
    if not (
        isinstance(keys, list)
        and all(isinstance(key, str) for key in keys)
        and len(keys) == len(pickles.storages)
        and set(keys) == set(pickles.storages)
    ):
        raise damaged("the storages that it lists are not those that its tensors use")

    end = stream.tell()
    for key in keys:
        storage, start = pickles.storages[key], end + 8
        places[key], end = _Place(start), start + storage.bytes
        if end > file.size:
            raise damaged(f"storage {key!r} ends outside the file")
        count = int(file.read(start - 8, 1, "<i8")[0])
        if count != storage.count:
            raise damaged(f"storage {key!r} has {count} elements, not {storage.count}")
    return views, places


def _stored(file: OpenFile, name: str, view: View, place: _Place) -> Stored:
    shape, dtype, element = view.shape, view.element.name, view.element.raw
    held = view.storage.bytes // element.itemsize
    reach = sum((size - 1) * stride for size, stride in zip(shape, view.strides, strict=True))
    if min((view.offset, *view.strides)) < 0 or (all(shape) and view.offset + reach >= held):
        raise damaged(
            f"{name!r} reaches outside its storage of {held} elements, with offset {view.offset}, "
            f"shape {list(shape)} and strides {list(view.strides)}"
        )
    # An empty axis counts as 1, because the other axes are still walked.
    claimed = math.prod(max(1, size) for size in shape)
    if "float" in dtype and claimed > max(held, _MOST_REPEATED_ELEMENTS):
        raise Refusal(
            f"stretches {held} elements to the shape {list(shape)} for {name!r}; if that is meant, "
            "save tensor.contiguous() instead"
        )
    start = place.start + view.offset * element.itemsize
    rows = StridedRows(file, start, shape, view.strides, element)

    def read_rows(first: int, end: int) -> _core.Tensor:
        place.verify()
        return _core.wrap(rows.read(first, end), dtype)

    return Stored(shape, dtype, read_rows)


def open_pytorch(path: Path) -> dict[str, Stored]:
    try:
        file = OpenFile(path)
        with file.stream() as stream:
            opening = stream.read(len(_LFS_MAGIC))
            if opening == _LFS_MAGIC:
                raise Refusal("is a Git LFS pointer, not the weights; run `git lfs pull`")
            stream.seek(0)
            read = _read_zip if opening.startswith(_ZIP_MAGIC) else _read_pre_zip
            views, places = read(file, stream)
        return {
            name: _stored(file, name, view, places[view.storage.key])
            for name, view in views.items()
        }
    except OSError as error:
        raise CheckpointError(f"could not open {path}: {error}") from error
    except Refusal as refusal:
        raise CheckpointError(f"{path} {refusal}") from refusal
