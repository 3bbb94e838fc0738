"""Finds the weights that `modules_to_save` trains in full, and unties those that PEFT would."""

from collections.abc import Iterable, Mapping
from typing import Any

from .._util.arguments import strings
from .definition import ModelDefinition
from .tokens import SourceOf


def covers(modules: Iterable[str], weight: str) -> bool:
    return any(f".{module}." in f".{weight}" for module in modules)


def listed_in(config: Mapping[str, Any]) -> list[str]:
    return strings("each of modules_to_save", config.get("modules_to_save") or ())


def find(definition: ModelDefinition, modules: Iterable[str]) -> set[str]:
    """The modules' weights. A tied weight is trained if any of its names is covered."""
    names, found = {name: name for name in definition.shapes} | definition.ties, set()
    for module in modules:
        own = {weight for name, weight in names.items() if covers([module], name)}
        if not own:
            raise ValueError(f"modules_to_save has {module!r}, which is not one of the modules")
        found |= own
    return found


def untie(definition: ModelDefinition, modules: list[str], source_of: SourceOf) -> ModelDefinition:
    """PEFT copies each of these modules, so none of them shares a weight with another module."""
    options = definition.build_options
    parted = {
        name: weight
        for name, weight in definition.ties.items()
        if covers(modules, name) or covers(modules, weight)
    }
    if not parted:
        return definition
    types = {name: options.quantized.get(weight) for name, weight in parted.items()}
    frozen_types = {name: to for name, to in types.items() if to and not covers(modules, name)}
    new = definition.changed(
        untied=options.untied.union(parted), quantized={**options.quantized, **frozen_types}
    )
    new.sources |= {name: source_of(weight) for name, weight in parted.items()}
    return new


def with_tied_modules(definition: ModelDefinition, config: Mapping[str, Any]) -> dict[str, Any]:
    """Lists every module that shares a weight with a listed one.

    PEFT then gives the same results, even where it does not follow `ensure_weight_tying`.
    """
    modules, ties = listed_in(config), definition.ties
    shared = {to for name, to in ties.items() if covers(modules, name) or covers(modules, to)}
    for name in (*sorted(shared), *(name for name, to in ties.items() if to in shared)):
        if not covers(modules, name):
            modules.append(name.rpartition(".")[0])
    return {**config, "modules_to_save": modules or None}
