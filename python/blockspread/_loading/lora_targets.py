"""Finds the weights that PEFT's `target_modules` and `target_parameters` name.

transformers holds experts and routers as bare parameters, which `target_parameters` names. They
were linear layers once, so PEFT also lets `target_modules` name them, and so do we.
"""

import re
from collections.abc import Collection, Iterable

from .._util.arguments import listing
from ..errors import warn
from . import experts
from .definition import ModelDefinition


def module_of(weight: str) -> str:
    """The layer that an adapter of this weight is named after. A stack of experts is its own."""
    return weight.removesuffix(".weight")


def stacks(definition: ModelDefinition) -> list[str]:
    return [name for name, use in definition.uses.items() if use == "experts"]


def bare_parameters(definition: ModelDefinition) -> set[str]:
    """The weights that take adapters, but that are not in a linear layer in transformers."""
    return {each for name in stacks(definition) for each in (name, experts.router_of(name))}


def adaptable(definition: ModelDefinition) -> list[str]:
    bare = bare_parameters(definition)
    return [name for name, use in definition.uses.items() if use == "projection" or name in bare]


def _layers_in(definition: ModelDefinition, name: str) -> list[str]:
    """What `target_modules` calls a weight. A stack has a name for each of its projections."""
    if definition.uses.get(name) != "experts":
        return [module_of(name)]
    module = name.rpartition(".")[0]
    return [f"{module}.{part}" for part in experts.projections_in(definition.family, name)]


def layer_kinds(definition: ModelDefinition) -> list[str]:
    """The last parts of the names of all the layers that take adapters."""
    layers = (layer for name in adaptable(definition) for layer in _layers_in(definition, name))
    return sorted({layer.rpartition(".")[2] for layer in layers})


def _is_matched(
    definition: ModelDefinition, name: str, layer: str, pattern: re.Pattern[str]
) -> bool:
    if pattern.fullmatch(layer):
        return True
    if definition.uses.get(name) != "experts":
        return False
    module, _, part = layer.rpartition(".")
    numbers = range(definition.family.experts)
    matches = [bool(pattern.fullmatch(f"{module}.{number}.{part}")) for number in numbers]
    if any(matches) != all(matches):
        raise ValueError(
            f"target_modules matches only some of the experts in {module}, but they take adapters "
            f"together; name {part!r} without a number"
        )
    return all(matches)


def _match_modules(
    definition: ModelDefinition, targets: str | Iterable[str], whole: Collection[str]
) -> tuple[list[str], list[str]]:
    """The matching weights that are not in `whole`, and the targets that match nothing."""
    bare = bare_parameters(definition)
    matrices = [name for name, use in definition.uses.items() if use != "other" or name in bare]
    layers = {name: _layers_in(definition, name) for name in (*matrices, *definition.ties)}
    matched: set[str] = set()
    idle = []
    for target in [targets] if isinstance(targets, str) else targets:
        try:
            pattern = re.compile(target if target is targets else rf"(.*\.)?{re.escape(target)}")
        except re.error as error:
            raise ValueError(f"target_modules is not a regular expression: {error}") from error
        matches = {
            layer
            for name, own in layers.items()
            for layer in own
            if _is_matched(definition, name, layer, pattern)
        }
        idle += [] if matches else [target]
        matched |= matches
    found = [name for name in layers if matched.intersection(layers[name]) and name not in whole]
    for name in found:
        if not matched.issuperset(layers[name]):
            both = " and ".join(experts.projections_in(definition.family, name))
            raise ValueError(
                f"target_modules must match both of the experts' {both} or neither, because they "
                f"are one weight, {name}"
            )
    return found, idle


def match_parameters(definition: ModelDefinition, targets: Iterable[str]) -> list[str]:
    """The weights that `target_parameters` names."""
    endings = tuple(f".{target}" for target in targets)
    found = [
        name for name in (*definition.shapes, *definition.ties) if f".{name}".endswith(endings)
    ]
    if transposed := [name for name in found if definition.family.is_transposed(name)]:
        raise ValueError(
            f"target_parameters matches {listing(transposed)}, whose inputs and outputs PEFT would "
            "exchange; name the layers in target_modules"
        )
    return found


def _check_adaptable(definition: ModelDefinition, argument: str, names: Iterable[str]) -> None:
    if outside := sorted(map(module_of, set(names).difference(adaptable(definition)))):
        raise ValueError(
            f"{argument} matches {listing(outside)}, but only the linear layers inside blocks take "
            "adapters. To train a layer whole, list it among the modules_to_save"
        )


def in_modules(
    definition: ModelDefinition, targets: str | list[str], whole: Collection[str]
) -> list[str]:
    """The weights to adapt for `target_modules`, but for those that are trained `whole`."""
    found, idle = _match_modules(definition, targets, whole)
    _check_adaptable(definition, "target_modules", found)
    known = f"the blocks' linear layers are named {listing(layer_kinds(definition), 12)}"
    if isinstance(targets, str) and idle:
        known += ". A string must match a whole name; a list matches the ends of names"
    if idle and (isinstance(targets, str) or len(idle) == len(targets)):
        raise ValueError(f"target_modules={targets!r} matches nothing; {known}")
    if idle:
        warn(f"target_modules has {listing(idle)}, which matches nothing; {known}")
    return found


def in_parameters(
    definition: ModelDefinition, targets: list[str], whole: Collection[str]
) -> list[str]:
    """The weights to adapt for `target_parameters`, but for those that are trained `whole`."""
    if idle := [target for target in targets if not match_parameters(definition, [target])]:
        endings = {".".join(name.split(".")[-2:]) for name in adaptable(definition)}
        raise ValueError(
            f"target_parameters has {listing(idle)}, which matches nothing; the weights that take "
            f"adapters end with {listing(sorted(endings), 12)}"
        )
    found = [name for name in match_parameters(definition, targets) if name not in whole]
    _check_adaptable(definition, "target_parameters", found)
    return found
