"""Saves a model as a folder that transformers can load."""

import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._io import bitsandbytes_tensors, folders
from .._io.safetensors_file import Outgoing, write_safetensors
from .._io.stored import Stored
from .._io.tuned import ADAPTER_CONFIG
from .._loading import experts, lora, quantization_config
from .._loading.definition import ModelDefinition
from .._loading.family import Family
from .._runtime.state import ModelState
from .._tokenizer import Tokenizer, check_tokenizer
from .._tokenizer_loading import REPLACED_FILES, save_files
from .._util.arguments import float_type, listing
from .._util.sizes import parse_size
from ..errors import CheckpointError, warn
from . import bases, quantized

_MODEL_FILES = re.compile(
    r"model(-\d{5}-of-\d{5}(-b)?)?\.safetensors|model\.safetensors\.index\.json|generation_config\.json"
)
_HALF = ("float16", "bfloat16")


def with_masters(state: ModelState) -> set[str]:
    """The trained half-precision weights, which have float32 master weights."""
    definition = state.definition
    if not state.placed or not state.placed.param_buffers.has_masters:
        return set()
    return {name for name in definition.trained if definition.dtype_of(name) != "float32"}


def readable_generation_config(state: ModelState) -> dict[str, Any] | None:
    """Damage to the file that it comes from must not stop a checkpoint's or an adapter's save."""
    try:
        return state.generation_config if state.definition.family.generates else None
    except CheckpointError:
        return None


def _lossless_type(state: ModelState, name: str) -> str:
    """The dtype in which a weight without a master is saved exactly.

    Small weights are held in float32, but their values may all fit the model's dtype.
    """
    dtype = state.definition.build_options.dtype
    if state.definition.dtype_of(name) == dtype:
        return dtype
    values = state.read_weight(name)
    rounded = _core.to_float32(_core.wrap(_core.to_half(values, dtype), dtype))
    return dtype if np.array_equal(rounded, values.ravel()) else "float32"


def _split_experts(family: Family, name: str, stacked: Outgoing) -> dict[str, Outgoing]:
    """The parts are written in order. The whole is read for the first, and freed by the last."""
    parts = experts.parts_of(family, name, stacked.shape)
    read_whole = functools.cache(stacked.fetch)

    def read(index: int, shape: tuple[int, ...]) -> NDArray[np.float32]:
        part: NDArray[np.float32] = read_whole().reshape(-1, *shape)[index]
        if index == len(parts) - 1:
            read_whole.cache_clear()
        return part

    return {
        part: Outgoing(shape, stacked.dtype, functools.partial(read, index, shape))
        for index, (part, shape) in enumerate(parts.items())
    }


def _as_stored(family: Family, tensors: Mapping[str, Outgoing]) -> dict[str, Outgoing]:
    stored: dict[str, Outgoing] = {}
    for name, tensor in tensors.items():
        stored |= _split_experts(family, name, tensor) if len(tensor.shape) == 3 else {name: tensor}
    return {family.stored_name(name): tensor for name, tensor in stored.items()}


def _tensors(state: ModelState, dtype: str | None, kept: list[str] | None) -> dict[str, Outgoing]:
    """`kept` are the weights that stay quantized, or None for an exact copy in floats."""
    definition, options = state.definition, state.definition.build_options
    # Most of a small change would be lost in rounding it to 16 bits.
    types = dict.fromkeys(with_masters(state).union(lora.adapted_weights(definition)), "float32")
    # A decoded weight that is rounded to the model's type still quantizes to the same codes.
    types |= dict.fromkeys(options.quantized, "float32" if kept is None else options.dtype)
    tensors: dict[str, Outgoing] = {}
    for name in lora.own_weights(definition):
        if kept and name in kept:
            tensors |= quantized.tensors_of(state, name)
            continue
        tensors[name] = Outgoing(
            definition.shapes[name],
            dtype or types.get(name) or _lossless_type(state, name),
            functools.partial(lora.merged, definition, name, state.read_weight),
        )
    family = definition.family
    # Where each stack has its own embedding, transformers still expects the shared embedding.
    tensors.setdefault(family.embedding, next(iter(tensors.values())))
    if family.bias_names and family.head_weight not in definition.ties:
        bias = next(tensors[name] for name in family.bias_names if name in tensors)
        tensors |= dict.fromkeys(family.bias_names, bias)
    return _as_stored(family, tensors) | _carried(definition, dtype)


def _carried_type(definition: ModelDefinition, source: Stored) -> str:
    if source.packed:
        return definition.build_options.dtype
    return source.dtype if source.dtype in _HALF else "float32"


def _carried(definition: ModelDefinition, dtype: str | None) -> dict[str, Outgoing]:
    """The tensors that the model does not use. Their loss must not stop a tuned model's save."""
    try:
        for source in definition.carried.values():
            source.read_rows(0, 1)
    except CheckpointError:
        warn(
            f"the model is saved without {listing(list(definition.carried))}, which it does not "
            "use, because the file that held them has changed since it was loaded"
        )
        return {}
    return {
        definition.family.stored_name(name): Outgoing(
            source.shape,
            dtype or _carried_type(definition, source),
            source.array,
        )
        for name, source in definition.carried.items()
    }


def _write_weights(partial: Path, tensors: Mapping[str, Outgoing], most_bytes: int) -> None:
    shards: list[dict[str, Outgoing]] = [{}]
    used = 0
    for name, tensor in tensors.items():
        may_start = shards[-1] and not bitsandbytes_tensors.is_companion(name)
        if may_start and used + tensor.bytes > most_bytes:
            shards.append({})
            used = 0
        shards[-1][name] = tensor
        used += tensor.bytes
    if len(shards) == 1:
        write_safetensors(partial / "model.safetensors", tensors)
        return
    stems = [f"model-{index:05}-of-{len(shards):05}" for index in range(1, len(shards) + 1)]
    # Shards in use are never overwritten, so renaming the index switches all shards at once.
    is_taken = (partial.parent / f"{stems[0]}.safetensors").exists()
    weight_map: dict[str, str] = {}
    for stem, shard in zip(stems, shards, strict=True):
        file = f"{stem}{'-b' * is_taken}.safetensors"
        write_safetensors(partial / file, shard)
        weight_map |= dict.fromkeys(shard, file)
    index = {
        "metadata": {"total_size": sum(tensor.bytes for tensor in tensors.values())},
        "weight_map": weight_map,
    }
    folders.write_object(partial / "model.safetensors.index.json", index)


def _write_settings(folder: Path, state: ModelState, config: Mapping[str, Any]) -> None:
    folders.write_object(folder / "config.json", dict(sorted(config.items())))
    if state.definition.family.generates:
        folders.write_object(folder / "generation_config.json", state.generation_config)


def write_without_weights(folder: Path, state: ModelState, tokenizer: Tokenizer | None) -> None:
    """Writes the config, the generation config and the tokenizer's files, as for a checkpoint."""
    definition, dtype = state.definition, state.definition.build_options.dtype
    if (source := state.repository if tokenizer is None else tokenizer) is not None:
        save_files(source, folder)
    config = definition.family.saved_config(definition.ties)
    _write_settings(folder, state, config | {"dtype": dtype, "torch_dtype": dtype})


def _write(
    directory: str | os.PathLike[str],
    state: ModelState,
    dtype: Any,
    max_shard_size: Any,
    tokenizer: Any,
) -> None:
    dtype = None if dtype is None else float_type(dtype)
    most_bytes = parse_size("max_shard_size", max_shard_size)
    source = state.repository if tokenizer is None else check_tokenizer(tokenizer)
    definition = state.definition
    config = definition.family.saved_config(definition.ties)
    is_decoded = dtype or definition.build_options.adapters
    kept = None if is_decoded else quantized.kept_weights(definition)
    if kept:
        config["quantization_config"] = quantized.config_for(definition, kept)
    elif definition.build_options.quantized and definition.build_options.adapters:
        config[quantization_config.MERGED] = True
    tensors = _tensors(state, dtype, kept)
    # transformers rounds every weight to this type as it loads.
    weights = (at for name, at in tensors.items() if not bitsandbytes_tensors.is_companion(name))
    widest = max(weights, key=lambda tensor: tensor.element_bytes)
    config["dtype"] = config["torch_dtype"] = widest.dtype
    copied: list[str] = []

    def is_ours(name: str) -> bool:
        return bool(_MODEL_FILES.fullmatch(name) or (copied and name in REPLACED_FILES))

    with folders.replacing(directory, is_ours) as partial:
        copied = [] if source is None else save_files(source, partial)
        _write_settings(partial, state, config)
        _write_weights(partial, tensors, most_bytes)
        bases.keep(partial.parent)
    if (partial.parent / ADAPTER_CONFIG).exists():
        warn(
            f"{os.fspath(directory)} also holds an adapter, which transformers would apply on top "
            "of the model; save the two in different folders"
        )


def save(
    directory: str | os.PathLike[str],
    state: ModelState,
    dtype: Any,
    max_shard_size: Any,
    tokenizer: Any,
) -> None:
    with state.locked():
        state.run_on_first_rank(lambda: _write(directory, state, dtype, max_shard_size, tokenizer))
