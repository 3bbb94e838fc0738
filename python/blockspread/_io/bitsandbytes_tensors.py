"""Reads and writes the tensors in which bitsandbytes stores a quantized weight.

A 4-bit "<module>.weight" has "<module>.weight.absmax" and others beside it, and an 8-bit one has
"<module>.SCB". Both are flat, in the sense of csrc/base/quantize.h.
"""

import functools
import json
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._devices import exchange
from .._util.arguments import choice, integer
from ..errors import CheckpointError
from .safetensors_file import Outgoing
from .stored import Packed, Stored, block_ranges

_COMPANION = re.compile(
    r"(.+)\.(?:weight\.(?:(?:nested_)?(?:absmax|quant_map)|quant_state\.bitsandbytes__(\w+))"
    r"|(SCB)|weight_format)"
)
_MOST_STATE_BYTES = 4096

# Gives the codes and scales of rows [first, end), of which the first starts a block.
_ReadFlat = Callable[[int, int], tuple[NDArray[np.uint8], NDArray[np.float32]]]


def is_companion(name: str) -> bool:
    """Whether this tensor only describes a quantized weight."""
    return _COMPANION.fullmatch(name) is not None


def types_in(names: Collection[str]) -> dict[str, str]:
    """The type of each quantized weight, going by a checkpoint's tensor names."""
    matches = filter(None, map(_COMPANION.fullmatch, names))
    return {f"{match[1]}.weight": match[2] or "int8" for match in matches if match[2] or match[3]}


def _raw(tensor: Stored, first: int, end: int) -> NDArray[np.uint8]:
    return exchange.on_host(tensor.read_rows(first, end)).array().ravel().view(np.uint8)


def _floats(tensor: Stored, first: int, end: int) -> NDArray[np.float32]:
    return exchange.to_float32(tensor.read_rows(first, end)).ravel()


def _take(tensors: Mapping[str, Stored], name: str, kind: str, *shape: int) -> Stored:
    """`kind` is a part of the type's name."""
    if name not in tensors:
        raise ValueError(f"{name} is missing")
    tensor = tensors[name]
    if kind not in tensor.dtype or (shape and tensor.shape != shape):
        raise ValueError(f"{name} is {tensor.dtype} {list(tensor.shape)}, not {kind} {list(shape)}")
    return tensor


def _open_scales(
    tensors: Mapping[str, Stored], name: str, state: Mapping[str, Any], count: int
) -> Callable[[int, int], NDArray[np.float32]]:
    if "nested_offset" not in state:
        return functools.partial(_floats, _take(tensors, f"{name}.absmax", "float", count))
    group = integer("nested_blocksize", state["nested_blocksize"], 1)
    codes = _take(tensors, f"{name}.absmax", "uint8", count)
    reaches = _take(tensors, f"{name}.nested_absmax", "float", -(-count // group))
    levels = _take(tensors, f"{name}.nested_quant_map", "float", 256)
    mean = np.float32(float(state["nested_offset"]))

    def read(first: int, end: int) -> NDArray[np.float32]:
        groups = np.arange(first, end) // min(group, count)
        reach = _floats(reaches, int(groups[0]), int(groups[-1]) + 1)[groups - groups[0]]
        scales: NDArray[np.float32] = levels.array()[_raw(codes, first, end)] * reach + mean
        return scales

    return read


def _open_4_bit(
    tensors: Mapping[str, Stored], name: str, dtype: str
) -> tuple[tuple[int, int], _ReadFlat]:
    text = _take(tensors, f"{name}.quant_state.bitsandbytes__{dtype}", "uint8")
    if len(text.shape) != 1 or not 0 < text.shape[0] <= _MOST_STATE_BYTES:
        raise ValueError(f"its quant_state has the shape {list(text.shape)}")
    state = json.loads(_raw(text, 0, text.shape[0]).tobytes())
    levels = _core.levels(choice("its type", dtype, ("nf4", "fp4")))
    stored_levels = _take(tensors, f"{name}.quant_map", "float", len(levels)).array()
    if state["quant_type"] != dtype or not np.allclose(stored_levels, levels, 2**-8, 0):
        raise ValueError(f"its quant_type or quant_map is not that of {dtype}")
    rows, width = (integer("its shape", size, 1) for size in state["shape"])
    block = integer("blocksize", state["blocksize"], 1, 2**30)
    if block % _core.BLOCK_WEIGHTS:
        raise ValueError(
            f"it has blocks of {block} weights, and blockspread reads multiples of "
            f"{_core.BLOCK_WEIGHTS}; load the original model with quantize={dtype!r}"
        )
    read_scales = _open_scales(tensors, name, state, -(-rows * width // block))
    # With bnb_4bit_quant_storage, the bytes are disguised as another type.
    codes = _take(tensors, name, "")
    element = np.dtype(exchange.RAW_TYPES.get(codes.dtype, codes.dtype)).itemsize
    _take(tensors, name, codes.dtype, -(-rows * width // (2 * element)), 1)

    def read(first: int, end: int) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
        start, stop = first * width // 2, -(-end * width // 2)
        blocks = np.arange(first * width, end * width, _core.BLOCK_WEIGHTS) // block
        scales = read_scales(int(blocks[0]), int(blocks[-1]) + 1)[blocks - blocks[0]]
        return _raw(codes, start // element, -(-stop // element))[: stop - start], scales

    return (rows, width), read


def _open_8_bit(tensors: Mapping[str, Stored], name: str) -> tuple[tuple[int, int], _ReadFlat]:
    module, codes = name.removesuffix(".weight"), _take(tensors, name, "int8")
    rows, width = (integer("its shape", size, 1) for size in codes.shape)
    if codes.dtype != "int8":
        raise ValueError(f"it is {codes.dtype}, not int8")
    scales = _take(tensors, f"{module}.SCB", "float", rows)
    if (order := tensors.get(f"{module}.weight_format")) and _raw(order, 0, 1).any():
        raise ValueError(
            "its weight_format is tiled for one GPU; save it with a newer bitsandbytes"
        )
    return (rows, width), lambda first, end: (_raw(codes, first, end), _floats(scales, first, end))


def _as_stored(dtype: str, shape: tuple[int, int], read: _ReadFlat, lasts: bool) -> Stored:
    width = shape[1]

    def pack(first: int, end: int) -> NDArray[np.uint8]:
        return _core.pack((dtype, end - first, width, *read(first, end)))

    def pieces() -> Iterator[NDArray[np.uint8]]:
        return (pack(first, end) for first, end in block_ranges(shape))

    def decode(first: int, end: int) -> _core.Tensor:
        skipped = first % _core.BLOCK_WEIGHTS
        rows = pack(first - skipped, end)[skipped:]
        return _core.wrap(_core.dequantize(rows, dtype, width), "float32")

    return Stored(shape, "float32", decode, lasts, Packed(dtype, pieces))


def join(tensors: Mapping[str, Stored], origin: str) -> dict[str, Stored]:
    """Replaces each quantized weight's tensors by one [outputs, inputs] tensor, still unread."""
    joined = {name: tensor for name, tensor in tensors.items() if not is_companion(name)}
    for name, dtype in types_in(tensors).items():
        try:
            is_8_bit = f"{name.removesuffix('.weight')}.SCB" in tensors
            shape, read = (
                _open_8_bit(tensors, name) if is_8_bit else _open_4_bit(tensors, name, dtype)
            )
        except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
            cause = f"its quant_state lacks {error}" if isinstance(error, KeyError) else error
            raise CheckpointError(
                f"the quantized weight {name} in {origin} cannot be read: {cause}"
            ) from error
        joined[name] = _as_stored(dtype, shape, read, tensors[name].lasts)
    for name in tensors.keys() - joined.keys():
        weight = f"{name.rpartition('.weight')[0]}.weight"
        if weight in joined and not joined[weight].packed and not name.endswith("_format"):
            raise CheckpointError(f"{origin} has {name}, but not that weight's quant_state")
    return joined


def _constant(values: NDArray[Any]) -> Outgoing:
    return Outgoing(values.shape, values.dtype.name, lambda: values)


def split(
    name: str,
    dtype: str,
    shape: tuple[int, ...],
    float_type: str,
    read: Callable[[], NDArray[np.uint8]],
) -> dict[str, Outgoing]:
    """The tensors that store a weight of [outputs, inputs], whose packed rows `read` gives."""
    count = math.prod(shape)

    def codes() -> NDArray[np.uint8]:
        return _core.unpack(read(), dtype, shape[1])[3]

    def scales() -> NDArray[np.float32]:
        return _core.unpack(read(), dtype, shape[1])[4]

    if dtype == "int8":
        module = name.removesuffix(".weight")
        return {
            name: Outgoing(shape, "int8", codes),
            f"{module}.SCB": Outgoing(shape[:1], "float32", scales),
            f"{module}.weight_format": _constant(np.zeros((), np.uint8)),
        }
    block = _core.BLOCK_WEIGHTS
    state = {"quant_type": dtype, "blocksize": block, "dtype": float_type, "shape": shape}
    return {
        name: Outgoing((-(-count // 2), 1), "uint8", codes),
        f"{name}.absmax": Outgoing((-(-count // block),), "float32", scales),
        f"{name}.quant_map": _constant(_core.levels(dtype)),
        f"{name}.quant_state.bitsandbytes__{dtype}": _constant(
            np.frombuffer(json.dumps(state).encode(), np.uint8)
        ),
    }
