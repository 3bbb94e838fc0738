"""Turns a weight's source into the core's quantized rows, a piece at a time, and back."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._devices import exchange
from .._io.stored import Stored, block_ranges
from .definition import ModelDefinition

# A flat matrix's type, rows, width, codes and scales.
_Flat = tuple[str, int, int, NDArray[np.uint8], NDArray[np.float32]]


def _matrices(source: Stored, is_transposed: bool) -> Iterator[Iterator[_core.Tensor]]:
    """The weight, or each of its experts, in pieces that start a block."""
    if is_transposed:
        yield iter([_core.wrap(np.ascontiguousarray(source.array().T), "float32")])
    elif len(source.shape) == 3:
        yield from (iter([source.read_rows(at, at + 1)]) for at in range(source.shape[0]))
    else:
        yield (source.read_rows(first, end) for first, end in block_ranges(source.shape))


def _quantized(definition: ModelDefinition, name: str, values: _core.Tensor) -> _Flat:
    dtype, model_dtype = definition.dtype_of(name), definition.build_options.dtype
    width = definition.matrix_shape(name)[1]
    flat = _core.quantize(exchange.on_host(values), dtype, width, model_dtype)
    if np.isfinite(flat[-1]).all():
        return flat
    cause = "a value that is not finite"
    if np.isfinite(exchange.to_float32(values)).all():
        remedy = "leave it in floats" if dtype == "int8" else 'use dtype="bfloat16"'
        cause = f"a value that is too large for float16, to which it is rounded first; {remedy}"
    raise ValueError(f"{name} cannot be quantized to {dtype}, because it holds {cause}")


def _with_rounded_scales(pieces: list[_Flat]) -> Iterator[_Flat]:
    """Double quantization depends on the mean of the whole matrix's scales."""
    scales = _core.round_scales(np.concatenate([piece[-1] for piece in pieces]))
    for dtype, rows, width, codes, own in pieces:
        yield dtype, rows, width, codes, scales[: own.size]
        scales = scales[own.size :]


def pieces(definition: ModelDefinition, name: str, source: Stored) -> Iterator[NDArray[np.uint8]]:
    """A quantized weight's packed rows, in order. A source of the same type is taken as it is."""
    dtype = definition.dtype_of(name)
    if source.packed and source.packed.dtype == dtype:
        yield from source.packed.pieces()
        return
    rounds_scales = definition.build_options.rounds_scales and dtype != "int8"
    for matrix in _matrices(source, definition.family.is_transposed(name)):
        flat = (_quantized(definition, name, values) for values in matrix)
        yield from map(_core.pack, _with_rounded_scales(list(flat)) if rounds_scales else flat)


def decode(definition: ModelDefinition, name: str, rows: NDArray[np.uint8]) -> NDArray[np.float32]:
    """All of a quantized weight's packed rows, as floats in the shape that checkpoints give it."""
    values = _core.dequantize(rows, definition.dtype_of(name), definition.matrix_shape(name)[1])
    if definition.family.is_transposed(name):
        return values.T.copy()
    return values.reshape(definition.shapes[name])
