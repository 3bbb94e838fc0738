"""Reads a safetensors file a few rows at a time, and writes one a tensor at a time.

The safetensors library checks the file. It cannot hand NumPy a bfloat16 or float8 tensor, and it
maps the file, which would count the model twice in resident memory and crash if the file shrank. So
the bytes are read here, at the offsets in the checked header. Its writer needs every tensor in host
memory at once.
"""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from .. import _core
from .._devices.exchange import RAW_TYPES
from ..errors import CheckpointError
from .checksums import Checksum
from .open_file import OpenFile
from .stored import Stored

_TYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "I8": "int8",
    "U8": "uint8",
}


def _stored(file: OpenFile, entry: dict[str, Any], data_start: int) -> Stored:
    shape = tuple(entry["shape"])
    dtype = _TYPES.get(entry["dtype"], entry["dtype"])

    def read_rows(first: int, end: int) -> _core.Tensor:
        element, width = np.dtype(RAW_TYPES.get(dtype, dtype)), math.prod(shape[1:])
        offset = data_start + entry["data_offsets"][0] + first * width * element.itemsize
        return _core.wrap(file.read(offset, (end - first) * width, element), dtype)

    return Stored(shape, dtype, read_rows)


def open_safetensors(path: Path) -> dict[str, Stored]:
    try:
        file = OpenFile(path)
        with safetensors.safe_open(path, framework="numpy"):
            pass
    except OSError as error:
        raise CheckpointError(f"could not open {path}: {error}") from error
    except safetensors.SafetensorError as error:
        raise CheckpointError(
            f"{path} ({path.stat().st_size} bytes) is truncated or is not a safetensors file "
            f"({error}); download or save it again"
        ) from error
    header_bytes = int(file.read(0, 1, "<u8")[0])
    header = json.loads(file.read(8, header_bytes, np.uint8).tobytes())
    header.pop("__metadata__", None)
    return {name: _stored(file, entry, 8 + header_bytes) for name, entry in header.items()}


@dataclass(frozen=True)
class Outgoing:
    """A tensor that is fetched only when it is written, and is rounded to `dtype`.

    For an 8-bit `dtype`, `fetch` gives the bytes themselves.
    """

    shape: tuple[int, ...]
    dtype: str
    fetch: Callable[[], NDArray[Any]]

    @property
    def element_bytes(self) -> int:
        return np.dtype(RAW_TYPES.get(self.dtype, self.dtype)).itemsize

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.element_bytes


def _pieces(tensors: Mapping[str, Outgoing]) -> Iterator[bytes | memoryview]:
    codes = {dtype: code for code, dtype in _TYPES.items()}
    # The widest types come first, so that every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].element_bytes)
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in ordered:
        span = [end, end := end + tensor.bytes]
        header[name] = {"dtype": codes[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name, tensor in ordered:
        values = np.ascontiguousarray(tensor.fetch())
        data = _core.to_half(values, tensor.dtype) if tensor.element_bytes == 2 else values
        if tensor.dtype == "float16" and (np.isinf(data) & np.isfinite(values)).any():
            raise ValueError(f'{name} is too large for float16; save it as "bfloat16"')
        yield data.data


def write_safetensors(path: Path, tensors: Mapping[str, Outgoing]) -> None:
    with path.open("wb") as file:
        file.writelines(_pieces(tensors))


def write_with_checksum(path: Path, tensors: Mapping[str, Outgoing]) -> dict[str, Any]:
    """`write_safetensors`, which also returns the file's checksum under the file's name."""
    checksum = Checksum()
    with path.open("wb") as file:
        for piece in _pieces(tensors):
            checksum.update(piece)
            file.write(piece)
    return {path.name: checksum.describe()}
