"""What the rest of the package needs to know about a model family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

Config = dict[str, Any]

# transformers' names for the activations, and their numbers in csrc/graph/ops.h.
ACTIVATIONS = {
    "relu": 0,
    "gelu": 1,
    "gelu_new": 2,
    "gelu_fast": 2,
    "gelu_pytorch_tanh": 2,
    "silu": 3,
    "swish": 3,
}


@dataclass(frozen=True)
class Family:
    # The builder's name in csrc/models/models.c.
    builder: str
    # Checks a config, and returns it with every default filled in.
    complete: Callable[[Mapping[str, Any]], Config]
    # The numbers that the builder reads, from a complete config.
    settings: Callable[[Config], dict[str, float]]
    # The mean and standard deviation of a fresh weight, by its name.
    initial: Callable[[Config, str], tuple[float, float]]
    # Whether the config suggests a head of its own. With a checkpoint, its tensors decide.
    has_own_head: Callable[[Config], bool]
    # The name that a tied embedding keeps, and the weights that may be tied to it, head last.
    embedding: str
    tied_names: tuple[str, ...]
    # Tensors that checkpoints may hold, and that mean nothing.
    junk: frozenset[str]
    # Modules that are not units. A map's entry for one places these units.
    module_units: Mapping[str, tuple[str, ...]]
    # Modules that hold no weight. They run with this unit, whatever a map says.
    weightless: Mapping[str, str]
