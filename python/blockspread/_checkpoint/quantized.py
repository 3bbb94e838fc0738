"""Chooses what a saved model keeps quantized, which is as much as transformers can load."""

import collections
import functools
import math
from typing import Any

from .._io import bitsandbytes_tensors
from .._io.safetensors_file import Outgoing
from .._loading import quantization_config
from .._loading.definition import ModelDefinition
from .._loading.quantization import is_linear_layer
from .._runtime.state import ModelState
from .._util.arguments import listing
from ..errors import warn


def kept_weights(definition: ModelDefinition) -> list[str]:
    """The linear layers of the type that has the most weights, since a config names only one."""
    quantized = definition.build_options.quantized
    linear = [name for name in quantized if is_linear_layer(definition, name)]
    sizes: collections.Counter[str] = collections.Counter()
    for name in linear:
        sizes[quantized[name]] += math.prod(definition.shapes[name])
    kept = [name for name in linear if quantized[name] == sizes.most_common(1)[0][0]]
    if decoded := sorted(quantized.keys() - kept):
        warn(
            f"transformers cannot load {listing(decoded, 3)} quantized as in this model, so the "
            "decoded values are saved as floats. To quantize them again, load the folder with the "
            "same quantize="
        )
    return kept


def tensors_of(state: ModelState, name: str) -> dict[str, Outgoing]:
    definition = state.definition
    return bitsandbytes_tensors.split(
        name,
        definition.dtype_of(name),
        definition.matrix_shape(name),
        definition.build_options.dtype,
        functools.partial(state.read_packed, name),
    )


def config_for(definition: ModelDefinition, kept: list[str]) -> dict[str, Any]:
    """transformers expects every linear layer that the config does not list to be quantized."""
    shapes = definition.shapes | {name: each.shape for name, each in definition.carried.items()}
    shapes |= {alias: shapes[name] for alias, name in definition.ties.items()}
    floats = (name for name in shapes.keys() - kept if len(shapes[name]) > 1)
    modules = {name.rpartition(".")[0] for name in floats} - {""}
    dtype = definition.dtype_of(kept[0])
    return quantization_config.to_model_config(dtype, definition.build_options.dtype, modules)
