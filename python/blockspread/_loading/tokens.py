"""The matrices that have a row for each token: resizing them, and adapters for some of their rows.

A token adapter is PEFT's `trainable_token_indices`. PEFT holds the trained rows themselves. We hold
their difference from the matrix, which can then stay frozen, quantized or offloaded.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._io.stored import Stored, deferred, zeros
from .._util.arguments import integer
from ..errors import warn
from .definition import ModelDefinition
from .lora_targets import module_of

# Gives a weight's present values. In a mesh, all ranks call it together.
SourceOf = Callable[[str], Stored]


def latest(definition: ModelDefinition, source_of: SourceOf) -> SourceOf:
    """Gives the values that weights will have in `definition`, which is not the model's yet."""
    return lambda name: definition.sources.get(name) or source_of(name)


def delta_of(weight: str) -> str:
    """The name of a matrix's token adapter."""
    return f"{module_of(weight)}.token_delta.weight"


def vocabulary_matrices(definition: ModelDefinition) -> list[str]:
    """The embeddings and the head that `vocab_size` sizes. A tied matrix is listed once."""
    family, shapes = definition.family, definition.shapes
    size = family.text_config["vocab_size"]
    return [name for name in family.token_matrices if shapes.get(name, (0,))[0] == size]


def _named_matrices(definition: ModelDefinition, module: Any) -> set[str]:
    names = (
        name
        for name in definition.family.token_matrices
        if f".{name}".endswith(f".{module}.weight")
    )
    found = {definition.ties.get(name, name) for name in names}.intersection(definition.shapes)
    if not found:
        raise ValueError(
            f"trainable_token_indices has {module!r}, which is neither the tokens' embedding nor "
            "the head"
        )
    return found


def read_indices(definition: ModelDefinition, indices: Any) -> dict[str, list[int]]:
    """The ids that `trainable_token_indices` gives each matrix. A list is for the embedding."""
    if indices is None:
        return {}
    if not isinstance(indices, Mapping):
        indices = {module_of(definition.family.input_embedding): indices}
    found: dict[str, list[int]] = {}
    for module, given in indices.items():
        if isinstance(given, str) or not isinstance(given, Collection):
            raise TypeError(f"trainable_token_indices must have lists of ids, not {given!r}")
        for name in sorted(_named_matrices(definition, module)):
            last = definition.shapes[name][0] - 1
            ids = [integer("each of trainable_token_indices", id, 0, last) for id in given]
            if found.setdefault(name, ids) != ids:
                raise ValueError(
                    f"trainable_token_indices has different ids for layers that share {name}"
                )
    return {name: ids for name, ids in found.items() if ids}


def span(ids: Collection[int]) -> range:
    """The ids from the least to the greatest, since an adapter's rows are adjacent."""
    whole = range(min(ids), max(ids) + 1)
    if len(whole) > len(set(ids)):
        warn(
            f"the adapter's tokens run from {whole.start} to {whole[-1]} with gaps. Its results "
            "are exact, but it has a row for every id in that range, and training changes them all"
        )
    return whole


def _moved(source: Stored, old: range, new: range) -> NDArray[np.float32]:
    rows = np.zeros((len(new), source.shape[1]), np.float32)
    if both := range(max(old.start, new.start), min(old.stop, new.stop)):
        kept = source.array()[both.start - old.start : both.stop - old.start]
        rows[both.start - new.start : both.stop - new.start] = kept
    return rows


def with_trained(
    definition: ModelDefinition, ranges: Mapping[str, range], source_of: SourceOf
) -> ModelDefinition:
    """Makes these the model's token adapters. Rows keep what they learnt, and new ones add zero."""
    old = definition.build_options.trained_tokens
    if ranges == old:
        return definition
    gone = {delta_of(name) for name in old if name not in ranges}
    new = definition.changed(trained_tokens=ranges, frozen=definition.build_options.frozen - gone)
    for name, ids in ranges.items():
        delta = delta_of(name)
        if name not in old:
            new.sources[delta] = zeros(new.shapes[delta])
        elif ids != old[name]:
            move = functools.partial(_moved, latest(definition, source_of)(delta), old[name], ids)
            new.sources[delta] = deferred(new.shapes[delta], move)
    return new


def train_new(
    definition: ModelDefinition, source_of: SourceOf, but: Collection[str] = ()
) -> ModelDefinition:
    """Has the adapter, if there is one, train the rows that resizing added to frozen matrices."""
    options = definition.build_options
    if options.kept_tokens is None or not options.adapters:
        return definition
    matrices = set(vocabulary_matrices(definition))
    whole = matrices.intersection(definition.trained)
    new_ids = range(options.kept_tokens, definition.family.text_config["vocab_size"])
    ranges = dict(options.trained_tokens)
    for name in sorted(matrices.difference(whole, but)) if new_ids else ():
        ranges[name] = span([*ranges.get(name, ()), *new_ids])
    definition = definition.updated(beside_adapter=options.beside_adapter | whole)
    return with_trained(definition, ranges, source_of)


def _extended(source: Stored, shape: tuple[int, ...], adds_zeros: bool) -> NDArray[np.float32]:
    old, new = source.array(), np.empty(shape, np.float32)
    new[:] = 0 if adds_zeros else old.mean(axis=0, dtype=np.float64)
    shared = tuple(slice(size) for size in np.minimum(old.shape, shape))
    new[shared] = old[shared]
    return new


def resized(definition: ModelDefinition, size: int, source_of: SourceOf) -> ModelDefinition:
    """The model with `size` tokens. A new row is the mean of the old rows."""
    family, options = definition.family, definition.build_options
    if size == (before := family.text_config["vocab_size"]):
        return definition
    matrices = vocabulary_matrices(definition)
    clipped = {
        name: range(ids.start, min(ids.stop, size)) if name in matrices else ids
        for name, ids in options.trained_tokens.items()
    }
    old = with_trained(definition, {name: ids for name, ids in clipped.items() if ids}, source_of)
    new = old.changed(family.with_config(vocab_size=size))
    names = [name for name, shape in new.shapes.items() if shape != old.shapes[name]]
    # An adapter brings the matrices' new rows, but has no other way to bring a resized bias.
    new = new.changed(
        beside_adapter=options.beside_adapter.union(set(names).difference(matrices)),
        kept_tokens=min(size, before, options.kept_tokens or before),
    )
    has_tied_head = family.head_weight in old.ties
    for name in names:
        # As in transformers, only a separate head's bias is extended by its mean.
        adds_zeros = name in family.buffers or (has_tied_head and len(new.shapes[name]) == 1)
        extend = functools.partial(_extended, source_of(name), new.shapes[name], adds_zeros)
        new.sources[name] = deferred(new.shapes[name], extend)
    return new
