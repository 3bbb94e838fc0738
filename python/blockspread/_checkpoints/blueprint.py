"""A model before it is on any device: its config, its graph, and where each weight comes from."""

from collections.abc import Collection, Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._arguments import listing
from .._families import Family
from ..errors import CheckpointError, warn
from .stored import Stored, normal

_HEAD = "lm_head.weight"


class Blueprint:
    def __init__(self, family: Family, tied: Iterable[str]) -> None:
        self.family = family
        # Each tied name, and the name of the weight that it is.
        self.ties = dict.fromkeys(tied, family.embedding)
        self.graph = _core.Graph(family.builder, family.settings, self.ties)
        # The graph's weights, in order, with the shapes that checkpoints give them.
        self.shapes = {
            name: shape[::-1] if family.is_transposed(name) else shape
            for name, shape in self.graph.weights()
        }
        # Emptied once the weights are on their devices.
        self.sources: dict[str, Stored] = {}

    def draw(self, name: str, seed: int) -> Stored:
        index = list(self.shapes).index(name)
        return normal(self.shapes[name], *self.family.initial(name), seed=(seed, index))

    def write_weights(self, spread: _core.Spread) -> None:
        for index, (name, shape) in enumerate(self.shapes.items()):
            pieces: Iterable[NDArray[np.float32]] = self.sources[name].pieces()
            if self.family.is_transposed(name):  # only a block's own matrices ever are
                whole = np.concatenate([piece.ravel() for piece in pieces]).reshape(shape)
                pieces = [np.ascontiguousarray(whole.T)]
            first = 0
            for piece in pieces:
                spread.write(index, first, piece)
                first += piece.size

    def read_weights(
        self, spread: _core.Spread, *, gradients: bool
    ) -> dict[str, NDArray[np.float32]]:
        arrays = {}
        for index, (name, shape) in enumerate(self.graph.weights()):
            if not (gradients and name in self.family.buffers):
                array = np.empty(shape, np.float32)
                spread.read(array, index, gradients)
                arrays[name] = array.T.copy() if self.family.is_transposed(name) else array
        return arrays


def fresh(family: Family, seed: int) -> Blueprint:
    blueprint = Blueprint(family, family.default_ties())
    blueprint.sources = {name: blueprint.draw(name, seed) for name in blueprint.shapes}
    return blueprint


def _is_weight(tensor: Stored) -> bool:
    return "float" in tensor.dtype and len(tensor.shape) > 0


def _check_head(family: Family, stored: Collection[str], origin: str) -> None:
    """A model with its own head needs two tables. Tying one in silence would be another model."""
    if not family.has_own_head or not stored or (_HEAD in stored and len(stored) > 1):
        return
    absent = family.embedding if _HEAD in stored else _HEAD
    problem = f"the config suggests a separate head, but {origin} has no {absent}"
    if absent != _HEAD and family.config.get("tie_word_embeddings") is False:
        raise CheckpointError(f"{problem}: it is incomplete")
    warn(f"{problem}; the head and the embedding are tied instead")


def _find_ties(family: Family, tensors: dict[str, Stored], origin: str) -> list[str]:
    """The names that are not stored, or are stored with the embedding's values.

    The embedding may be stored under any of its names, and is added to `tensors` under its own.
    """
    if family.trusts_config_on_ties and family.has_own_head:
        return []
    stored = [name for name in (family.embedding, *family.tied_names) if name in tensors]
    _check_head(family, stored, origin)
    if not stored or not all(_is_weight(tensors[name]) for name in stored):
        return [name for name in family.tied_names if name not in stored]
    embedding = tensors[family.embedding] = tensors[stored[0]]
    return [
        name
        for name in family.tied_names
        if name not in stored[1:] or tensors[name].equals(embedding)
    ]


def _check_weights(blueprint: Blueprint, tensors: Mapping[str, Stored], origin: str) -> None:
    expected, family = blueprint.shapes, blueprint.family
    missing = [name for name in expected if name not in tensors]
    problems = [f"{len(missing)} missing: {', '.join(missing)}"] if missing else []
    wrong = [
        f"{name} is {tensors[name].dtype} {list(tensors[name].shape)}, not float {list(shape)}"
        for name, shape in expected.items()
        if name in tensors and (tensors[name].shape != shape or not _is_weight(tensors[name]))
    ]
    if wrong:
        problems.append(f"{len(wrong)} of the wrong shape or type: {', '.join(wrong)}")
    if problems:
        raise CheckpointError(
            f"{origin} does not have the weights that the config needs. " + ". ".join(problems)
        )

    known = {*expected, *blueprint.ties, family.embedding}
    if unused := [name for name in tensors if name not in known and not family.is_junk(name)]:
        warn(f"{origin} holds tensors that the config has no use for: {listing(unused)}")


def from_tensors(family: Family, stored: Mapping[str, Stored], origin: str) -> Blueprint:
    """`origin` says where the tensors came from, for messages."""
    tensors = {family.full_name(name): tensor for name, tensor in stored.items()}
    blueprint = Blueprint(family, _find_ties(family, tensors, origin))
    fresh_names = [name for name in family.buffers if name not in tensors]
    classifier = [name for name in blueprint.shapes if name.startswith("classifier.")]
    if classifier and not any(name in tensors for name in classifier):
        warn(f"{origin} has no classifier, so it starts from random weights and must be trained")
        fresh_names += classifier
    tensors |= {name: blueprint.draw(name, seed=0) for name in fresh_names}
    _check_weights(blueprint, tensors, origin)
    blueprint.sources = {name: tensors[name] for name in blueprint.shapes}
    return blueprint
