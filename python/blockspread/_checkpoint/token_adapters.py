"""Converts between token adapters and PEFT's files, which hold the trained rows themselves."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._io.safetensors_file import Outgoing
from .._io.stored import Stored, deferred
from .._loading import tokens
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
    and in some encoder-decoders it misses a tied module.
    """
    options = definition.build_options
    return {} if options.untied or definition.family.has_source else options.trained_tokens


def settings(definition: ModelDefinition) -> dict[str, Any]:
    """What adapter_config.json says of the token adapters."""
    ranges = as_rows(definition)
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
