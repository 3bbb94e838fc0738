"""A training checkpoint's quantized weights, which are saved as the core holds them.

Decoding them and quantizing them again would not always give the same bits.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._io.safetensors_file import Outgoing, open_safetensors, write_with_checksum
from .._io.stored import Packed, Stored, block_ranges
from .._loading import packing
from .._loading.definition import ModelDefinition
from .._loading.quantization_config import TYPES
from .._runtime.buffers import ParamBuffers
from .._util.arguments import choice
from ..errors import CheckpointError

FILE = "quantized.safetensors"


def _shape(definition: ModelDefinition, name: str) -> tuple[int, int]:
    rows, width = definition.matrix_shape(name)
    return rows, _core.row_bytes(definition.dtype_of(name), width)


def write(folder: Path | None, param_buffers: ParamBuffers, names: Iterable[str]) -> dict[str, Any]:
    """All ranks call this. Rank 0 has the folder, writes, and gets the file's checksum."""
    definition, read = param_buffers.definition, param_buffers.read_packed
    tensors = {
        name: Outgoing(_shape(definition, name), "uint8", functools.partial(read, name))
        for name in names
    }
    checksums: dict[str, Any] = {}

    def work() -> None:
        assert folder is not None
        checksums.update(write_with_checksum(folder / FILE, tensors))

    if tensors:
        param_buffers.serve(work)
    return checksums


def as_source(
    definition: ModelDefinition, name: str, pieces: Callable[[], Iterator[NDArray[np.uint8]]]
) -> Stored:
    """A source from which a quantized weight takes these rows as they are."""

    def read_rows(first: int, end: int) -> _core.Tensor:
        whole = packing.decode(definition, name, np.concatenate(list(pieces())))
        return _core.wrap(whole[first:end], "float32")

    packed = Packed(definition.dtype_of(name), pieces)
    return Stored(definition.shapes[name], "float32", read_rows, packed=packed)


def _pieces(rows: Stored) -> Iterator[NDArray[np.uint8]]:
    for first, end in block_ranges(rows.shape):
        yield rows.read_rows(first, end).array().reshape(end - first, -1)


def _has_sound_phases(rows: Stored, dtype: str, width: int) -> bool:
    """Kernels index a ragged row by its phase. Other rows have none."""
    if not (word := _core.phase_offset(dtype, width) // 4):
        return True
    return all((piece.view("<u4")[:, word] < _core.BLOCK_WEIGHTS).all() for piece in _pieces(rows))


def open_sources(path: Path, definition: ModelDefinition, names: list[str]) -> dict[str, Stored]:
    tensors = open_safetensors(path)
    for name in names:
        shape, rows = _shape(definition, name), tensors.get(name)
        if rows is None or (rows.dtype, rows.shape) != ("uint8", shape):
            raise CheckpointError(f"{path} does not have {name} as uint8 {list(shape)}")
        if not _has_sound_phases(rows, definition.dtype_of(name), definition.matrix_shape(name)[1]):
            raise CheckpointError(f"{path} is damaged: a row of {name} starts outside its block")
    return {
        name: as_source(definition, name, functools.partial(_pieces, tensors[name]))
        for name in names
    }


def describe(definition: ModelDefinition) -> dict[str, Any] | None:
    """The manifest's entry. Double quantization does not apply to int8."""
    options = definition.build_options
    is_double = options.rounds_scales and set(options.quantized.values()) != {"int8"}
    described = {"types": dict(options.quantized), "double_quantization": is_double}
    return described if options.quantized else None


def check_alike(saved: Mapping[str, Any] | None, definition: ModelDefinition, folder: Path) -> None:
    """Refuses a model that is quantized otherwise than the saved model was."""
    own = describe(definition)
    then, now = {} if saved is None else saved["types"], definition.build_options.quantized
    kinds = {choice("a quantized type", dtype, TYPES) for dtype in then.values()}
    if name := next((name for name in (*then, *now) if then.get(name) != now.get(name)), None):
        advice = "without quantize=, from a base that is not quantized"
        if saved is not None:
            advice = (
                f"with the quantize= of that run, which used {' and '.join(sorted(kinds))}; "
                "quantization.types in checkpoint.json has each weight's type"
            )
        raise CheckpointError(
            f"the checkpoint in {folder} has {name} in {then.get(name, 'floats')}, but this model "
            f"has it in {now.get(name, 'floats')}. Load the model {advice}"
        )
    if saved and own and saved["double_quantization"] != own["double_quantization"]:
        was_double = not own["double_quantization"]
        raise CheckpointError(
            f"the checkpoint in {folder} and this model differ in double quantization. Load the "
            f"model with a quantization_config that has bnb_4bit_use_double_quant={was_double}"
        )
