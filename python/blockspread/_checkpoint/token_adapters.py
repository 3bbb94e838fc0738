"""Converts between token adapters and PEFT's files, which hold the trained rows themselves."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._io.safetensors_file import Outgoing
from .._io.stored import Stored, deferred
from .._loading import lora, tokens, whole_modules
from .._loading.definition import ModelDefinition, check_shapes
from .._loading.lora_targets import module_of
from .._util.arguments import is_integer
from .bases import as_held

SETTING = "trainable_token_indices"
_ROWS = ".token_adapter.trainable_tokens_delta"


def holds_rows(key: str) -> bool:
    return key.endswith(_ROWS)


def as_rows(definition: ModelDefinition) -> Mapping[str, range]:
    """The token adapters that PEFT's files can hold. The others are saved as whole matrices.

    PEFT gives a token adapter to every module that the model ties, even to one that it has copied,
    and where embeddings are tied to each other, it may miss some.
    """
    options, family = definition.build_options, definition.family
    has_several = family.has_source or set(family.tied_names) - {family.head_weight}
    return {} if options.untied or has_several else options.trained_tokens


def folded(definition: ModelDefinition) -> dict[str, list[int]]:
    """The ids in each matrix that is saved whole only because of its token adapter."""
    whole = {*as_rows(definition), *lora.saved_whole(definition)}
    ranges = definition.build_options.trained_tokens
    return {name: list(ids) for name, ids in ranges.items() if name not in whole}


def unfold(
    ids_by_name: Any, tensors: dict[str, Stored]
) -> tuple[dict[str, Any], dict[str, Stored]]:
    """Takes `folded`'s matrices out of `tensors`. Returns them as PEFT's setting and rows."""

    def pick(matrix: Stored, ids: list[int]) -> NDArray[np.float32]:
        return matrix.array()[ids]

    indices, rows = {}, {}
    for name, ids in dict(ids_by_name).items():
        if matrix := tensors.pop(name, None):
            shape = (len(ids), *matrix.shape[1:])
            indices[module_of(name)] = ids
            rows[module_of(name) + _ROWS] = deferred(shape, functools.partial(pick, matrix, ids))
    return {SETTING: indices}, rows


def settings(definition: ModelDefinition) -> dict[str, Any]:
    """What adapter_config.json says of the token adapters."""
    ranges, head = as_rows(definition), definition.family.head_weight
    if head is not None and definition.family.has_source and head in folded(definition):
        # Resizing Flan-T5 in transformers ties its separate head. PEFT's copy is separate again.
        listed = whole_modules.listed_in(definition.build_options.adapter_config)
        is_listed = whole_modules.covers(listed, head)
        return {} if is_listed else {"modules_to_save": [*listed, module_of(head)]}
    if list(ranges) == [embedding := definition.family.input_embedding]:
        return {SETTING: list(ranges[embedding])}
    return {SETTING: {module_of(name): list(ids) for name, ids in ranges.items()}} if ranges else {}


def least_vocabulary(config: Mapping[str, Any]) -> int:
    """The tokens that a model needs for a config's ids. Damage is left to `incoming`."""
    given = config.get(SETTING)
    lists = given.values() if isinstance(given, dict) else [given]
    ids = (id for each in lists if isinstance(each, list) for id in each if is_integer(id))
    return int(max(ids, default=-1)) + 1


def outgoing(
    definition: ModelDefinition, read: Callable[[str], NDArray[np.float32]]
) -> dict[str, Outgoing]:
    def rows(name: str, ids: range) -> NDArray[np.float32]:
        return read(name)[ids.start : ids.stop] + read(tokens.delta_of(name))

    return {
        module_of(name) + _ROWS: Outgoing(
            definition.shapes[tokens.delta_of(name)], "float32", functools.partial(rows, name, ids)
        )
        for name, ids in as_rows(definition).items()
    }


def _difference(rows: Stored, matrix: Stored, ids: list[int], span: range) -> NDArray[np.float32]:
    before = np.concatenate(list(matrix.pieces(span.start, span.stop))).reshape(len(span), -1)
    after = before.copy()
    after[np.array(ids) - span.start] = rows.array()
    after -= before
    return after


def incoming(
    definition: ModelDefinition,
    config: Mapping[str, Any],
    tensors: Mapping[str, Stored],
    source_of: tokens.SourceOf,
) -> ModelDefinition:
    """Adds a config's token adapters to a model that has none. `tensors` are their rows."""
    indices = tokens.read_indices(definition, config.get(SETTING))
    expected = {
        module_of(name) + _ROWS: (len(ids), definition.shapes[name][1])
        for name, ids in indices.items()
    }
    # A tied matrix's rows may be stored under any of its names.
    found = dict(tensors)
    for alias, name in definition.ties.items():
        if rows := found.pop(module_of(alias) + _ROWS, None):
            found.setdefault(module_of(name) + _ROWS, rows)
    if unknown := sorted(found.keys() - expected.keys()):
        raise ValueError(f"it has {unknown[0]}, but its {SETTING} has no ids for that")
    check_shapes(expected, found, f"the adapter's tensors do not fit its own {SETTING}")

    spans = {name: tokens.span(ids) for name, ids in indices.items()}
    new = tokens.with_trained(definition, spans, source_of)
    for name, ids in indices.items():
        rows, matrix = found[module_of(name) + _ROWS], as_held(new, name, source_of(name))
        subtract = functools.partial(_difference, rows, matrix, ids, spans[name])
        new.sources[tokens.delta_of(name)] = deferred(new.shapes[tokens.delta_of(name)], subtract)
    return new
