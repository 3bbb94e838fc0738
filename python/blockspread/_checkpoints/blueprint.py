"""A model before it is on any device: its config, its graph, and where each weight comes from."""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from .. import _core
from .._arguments import listing
from .._families import Family, family_of
from ..errors import CheckpointError, warn
from .stored import Stored, normal


@dataclass
class Blueprint:
    family: Family
    config: dict[str, Any]
    # Each tied name, and the name of the weight that it is.
    ties: dict[str, str]
    # One for each of the graph's weights. Emptied once they are on their devices.
    sources: list[Stored]

    @functools.cached_property
    def graph(self) -> _core.Graph:
        return _core.Graph(self.family.builder, self.family.settings(self.config), self.ties)

    def write_weights(self, spread: _core.Spread) -> None:
        for index, source in enumerate(self.sources):
            first = 0
            for piece in source.pieces():
                spread.write(index, first, piece)
                first += piece.size


def _read_config(config: Any) -> tuple[Family, dict[str, Any]]:
    if hasattr(config, "to_dict"):
        config = config.to_dict()
    if not isinstance(config, Mapping):
        raise TypeError(f"config must be a dict or have to_dict(), not {type(config).__name__}")
    family = family_of(config)
    if config.get("quantization_config"):
        raise CheckpointError("the config has a quantization_config; we read only plain floats")
    try:
        return family, family.complete(config)
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"the config is wrong: {error}") from error


def fresh(config: Any, seed: int) -> Blueprint:
    family, config = _read_config(config)
    tied = family.tied_names[:-1] if family.has_own_head(config) else family.tied_names
    blueprint = Blueprint(family, config, dict.fromkeys(tied, family.embedding), [])
    blueprint.sources = [
        normal(shape, *family.initial(config, name), seed=(seed, index))
        for index, (name, shape) in enumerate(blueprint.graph.weights())
    ]
    return blueprint


def _is_weight(tensor: Stored) -> bool:
    return "float" in tensor.dtype and len(tensor.shape) > 0


def _find_ties(family: Family, tensors: dict[str, Stored]) -> dict[str, str]:
    """Ties each name that is not stored, or is stored with the embedding's values.

    The config's flag says nothing: transformers 5 writes it as true for every T5. The embedding may
    be stored under any of its names, and is added to `tensors` under the one that is kept.
    """
    stored = [name for name in (family.embedding, *family.tied_names) if name in tensors]
    if not stored or not all(_is_weight(tensors[name]) for name in stored):
        tied = [name for name in family.tied_names if name not in stored]
    else:
        embedding = tensors[family.embedding] = tensors[stored[0]]
        tied = [
            name
            for name in family.tied_names
            if name not in stored[1:] or tensors[name].equals(embedding)
        ]
    return dict.fromkeys(tied, family.embedding)


def _check_weights(blueprint: Blueprint, tensors: Mapping[str, Stored], origin: str) -> None:
    expected = dict(blueprint.graph.weights())
    missing = [name for name in expected if name not in tensors]
    problems = [f"{len(missing)} missing: {listing(missing)}"] if missing else []
    wrong = [
        f"{name} is {tensors[name].dtype} {list(tensors[name].shape)}, not float {list(shape)}"
        for name, shape in expected.items()
        if name in tensors and (tensors[name].shape != shape or not _is_weight(tensors[name]))
    ]
    if wrong:
        problems.append(f"{len(wrong)} of the wrong shape or type: {listing(wrong)}")
    if problems:
        raise CheckpointError(
            f"{origin} does not have the weights that the config needs. " + ". ".join(problems)
        )

    known = {*expected, *blueprint.ties, *blueprint.family.junk, blueprint.family.embedding}
    if unused := [name for name in tensors if name not in known]:
        warn(f"{origin} holds tensors that the config has no use for: {listing(unused)}")


def _check_head(
    family: Family, config: dict[str, Any], names: Collection[str], origin: str
) -> None:
    """A model with its own head needs two tables. Tying one in silence would be another model."""
    head = family.tied_names[-1]
    stored = [name for name in (family.embedding, *family.tied_names) if name in names]
    if not family.has_own_head(config) or not stored or (head in stored and len(stored) > 1):
        return
    absent = family.embedding if head in stored else head
    problem = f"the config suggests a separate head, but {origin} has no {absent}"
    if absent != head and config.get("tie_word_embeddings") is False:
        raise CheckpointError(f"{problem}: it is incomplete")
    warn(f"{problem}; the head and the embedding are tied instead")


def from_tensors(config: Any, fetch: Callable[[], dict[str, Stored]], origin: str) -> Blueprint:
    """The tensors are fetched only if the config is sound. `origin` names them in messages."""
    family, config = _read_config(config)
    tensors = fetch()
    _check_head(family, config, tensors, origin)
    blueprint = Blueprint(family, config, _find_ties(family, tensors), [])
    _check_weights(blueprint, tensors, origin)
    blueprint.sources = [tensors[name] for name, _ in blueprint.graph.weights()]
    return blueprint
