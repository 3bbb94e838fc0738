"""Converts between the adapters of stacked experts and PEFT's files.

With E experts and the rank r, a graph has A [E, r, in] and B [E, out, r]. PEFT stores two matrices
under the experts' module: A [E * r, in], and B [out, r * E] with the experts varying fastest. It
wraps that module once for each adapted stack, and each wrapper adds a "base_layer" to the names
inside it. Files from transformers 4 have an ordinary adapter for each projection of each expert.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._io.safetensors_file import Outgoing
from .._io.stored import Stored, in_memory
from .._loading import experts, lora, lora_targets
from .._loading.definition import Adapter, ModelDefinition, check_shapes

_MISFIT = "the adapter's tensors for the experts do not fit this model and its own config"


def _module(stack: str) -> str:
    return stack.rpartition(".")[0]


def _siblings(definition: ModelDefinition, stack: str) -> list[str]:
    """The stacks in the same module, from the outermost wrapper's inwards."""
    stacks = reversed(lora_targets.stacks(definition))
    return [name for name in stacks if _module(name) == _module(stack)]


def _inside(module: str, wrappers: int) -> str:
    return module + ".base_layer" * wrappers


def _flat_shapes(shape: tuple[int, ...], rank: int) -> tuple[tuple[int, int], tuple[int, int]]:
    count, outputs, inputs = shape
    return (count * rank, inputs), (outputs, rank * count)


def _wrapped(definition: ModelDefinition, stack: str) -> list[str]:
    adapters = definition.build_options.adapters
    return [name for name in _siblings(definition, stack) if name in adapters]


def stored_name(definition: ModelDefinition, stack: str) -> str:
    """The name of a base model's stack in an adapter's file."""
    module, _, kind = stack.rpartition(".")
    return f"{_inside(module, len(_wrapped(definition, stack)))}.{kind}"


def outgoing(
    definition: ModelDefinition, stack: str, read: Callable[[str], NDArray[np.float32]]
) -> dict[str, Outgoing]:
    """One stack's factors, in PEFT's names and layout."""
    a, b = lora.factors_of(stack)
    rank = definition.build_options.adapters[stack].rank
    a_shape, b_shape = _flat_shapes(definition.shapes[stack], rank)
    keys = lora.factors_of(_inside(_module(stack), _wrapped(definition, stack).index(stack)))
    return {
        keys[0]: Outgoing(a_shape, "float32", lambda: read(a).reshape(a_shape)),
        keys[1]: Outgoing(b_shape, "float32", lambda: read(b).transpose(1, 2, 0).reshape(b_shape)),
    }


def _find_wrapper(
    definition: ModelDefinition, stack: str, tensors: Mapping[str, Stored]
) -> tuple[str, str] | None:
    """The names of a stack's factors in PEFT's layout, if the file has them."""
    outer, inner = (lora.factors_of(_inside(_module(stack), wrappers)) for wrappers in (0, 1))
    if any(key in tensors for key in inner):
        return (outer, inner)[_siblings(definition, stack).index(stack)]
    if not all(key in tensors for key in outer):
        return None
    # A single wrapper has the same names for either stack, so the sizes decide.
    sizes = (*tensors[outer[1]].shape[:1], *tensors[outer[0]].shape[1:])
    return outer if sizes == definition.shapes[stack][1:] else None


def _unflatten(
    shape: tuple[int, ...], rank: int, keys: tuple[str, str], tensors: Mapping[str, Stored]
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    check_shapes(dict(zip(keys, _flat_shapes(shape, rank), strict=True)), tensors, _MISFIT)
    a, b = (tensors[key].array() for key in keys)
    return a.reshape(shape[0], rank, -1), b.reshape(-1, rank, shape[0]).transpose(2, 0, 1).copy()


def _join(
    shape: tuple[int, ...],
    rank: int,
    parts: Mapping[str, tuple[int, ...]],
    tensors: Mapping[str, Stored],
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Joins separate adapters. The ranks of one expert's add up, and its B is block-diagonal."""
    pairs = [lora.factors_of(part) for part in parts]
    (count, _, inputs), (outputs, _) = shape, next(iter(parts.values()))
    expected = {a: (rank, inputs) for a, _ in pairs} | {b: (outputs, rank) for _, b in pairs}
    check_shapes(expected, tensors, _MISFIT)
    a, blocks = (
        np.stack([tensors[key].array() for key in keys]) for keys in zip(*pairs, strict=True)
    )
    each = len(parts) // count
    b = np.zeros((count, each, outputs, each, rank), np.float32)
    for index in range(each):
        b[:, index, :, index] = blocks[index::each]
    return a.reshape(count, -1, inputs), b.reshape(count, -1, each * rank)


def incoming(
    definition: ModelDefinition, config: Mapping[str, Any], tensors: Mapping[str, Stored]
) -> tuple[dict[str, Adapter], dict[str, Stored], bool]:
    """Returns the stacks' adapters, the tensors with those in the graph's names and layout, and
    whether any were separate."""
    family, converted, adapters, has_separate = definition.family, dict(tensors), {}, False
    for stack in lora_targets.stacks(definition):
        shape = definition.shapes[stack]
        parts = experts.parts_of(family, stack, shape)
        used = [key for part in parts for key in lora.factors_of(part) if key in tensors]
        if used:
            layers = (family.stored_name(lora_targets.module_of(part)) for part in parts)
            one, *others = {lora.describe(config, layer) for layer in layers}
            if others:
                raise ValueError(f"its ranks or alphas differ among the projections in {stack}")
            factors, has_separate = _join(shape, one.rank, parts, tensors), True
            adapters[stack] = Adapter(factors[0].shape[1], one.scale, one.dropout)
        elif keys := _find_wrapper(definition, stack, tensors):
            adapters[stack], used = lora.describe(config, stack), list(keys)
            factors = _unflatten(shape, adapters[stack].rank, keys, tensors)
        else:
            continue
        for key in used:
            del converted[key]
        for name, factor in zip(lora.factors_of(stack), factors, strict=True):
            converted[name] = in_memory(factor, name)
    return adapters, converted, has_separate
