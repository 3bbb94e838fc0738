"""LoRA as in PEFT: which layers get an adapter, how it is initialized, and how it is merged."""

import dataclasses
import math
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._io.stored import Stored, in_memory, normal
from .._util.arguments import integer, listing, number
from .._util.limits import LORA_RANK
from ..errors import warn
from .definition import Adapter, ModelDefinition

_TASK_TYPES = {
    "seq2seq": "SEQ_2_SEQ_LM",
    "causal-lm": "CAUSAL_LM",
    "masked-lm": None,
    "sequence-classification": "SEQ_CLS",
    "encoder": "FEATURE_EXTRACTION",
    "token-classification": "TOKEN_CLS",
}


def module_of(weight: str) -> str:
    return weight.rpartition(".")[0]


def factors_of(weight: str) -> tuple[str, str]:
    """The names of A and B in a weight's adapter."""
    return f"{module_of(weight)}.lora_A.weight", f"{module_of(weight)}.lora_B.weight"


def own_weights(definition: ModelDefinition) -> list[str]:
    """The base model's weights, without the adapter's factors."""
    factors = {factor for name in definition.build_options.adapters for factor in factors_of(name)}
    return [name for name in definition.shapes if name not in factors]


def save_with_adapter(definition: ModelDefinition, names: Iterable[str]) -> None:
    whole = definition.build_options.beside_adapter.union(names)
    definition.build_options = dataclasses.replace(definition.build_options, beside_adapter=whole)


def check_present(definition: ModelDefinition, verb: str) -> None:
    if not definition.build_options.adapters:
        raise ValueError(f"there is no adapter to {verb}; add_lora or load_adapter gives one")


def note_update(definition: ModelDefinition) -> None:
    """Marks trained base weights to be saved with the adapter, even if they are frozen later."""
    if definition.build_options.adapters:
        save_with_adapter(definition, set(own_weights(definition)) & set(definition.trained))


def _names(argument: str, value: Any) -> list[str]:
    names = sorted(value, key=str) if isinstance(value, Iterable) else [value]
    if isinstance(value, str) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{argument} must be a list of modules' names, not {value!r}")
    return names


def _projection_kinds(definition: ModelDefinition) -> list[str]:
    uses = definition.uses
    return sorted({name.split(".")[-2] for name in uses if uses[name] == "projection"})


def make_config(
    definition: ModelDefinition,
    rank: Any,
    alpha: Any,
    dropout: Any,
    targets: Any,
    use_rslora: bool,
    modules_to_save: Any,
) -> dict[str, Any]:
    """Checks `add_lora`'s arguments, and returns them as adapter_config.json has them."""
    family = definition.family
    if targets is None:
        targets = family.lora_targets
    elif isinstance(targets, str) and targets == "all-linear":
        targets = _projection_kinds(definition)
    whole = [] if modules_to_save is None else _names("modules_to_save", modules_to_save)
    whole += [module for module in family.classifiers if module not in whole]
    alpha = number("lora_alpha", alpha)
    return {
        "peft_type": "LORA",
        "task_type": _TASK_TYPES[family.task],
        "r": integer("r", rank, 1, LORA_RANK),
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": number("lora_dropout", dropout, below=1),
        "target_modules": targets
        if isinstance(targets, str)
        else _names("target_modules", targets),
        "use_rslora": bool(use_rslora),
        "modules_to_save": whole or None,
        "fan_in_fan_out": any(map(family.is_transposed, definition.shapes)),
        "bias": "none",
        "inference_mode": True,
    }


def _find_targets(definition: ModelDefinition, targets: str | list[str]) -> list[str]:
    matrices = {name: name for name, use in definition.uses.items() if use != "other"}
    matrices |= definition.ties
    found: set[str] = set()
    idle = []
    for target in [targets] if isinstance(targets, str) else targets:
        try:
            pattern = re.compile(target if target is targets else rf"(.*\.)?{re.escape(target)}")
        except re.error as error:
            raise ValueError(f"target_modules is not a regular expression: {error}") from error
        matches = {name for name in matrices if pattern.fullmatch(module_of(name))}
        idle += [] if matches else [target]
        found |= matches
    if outside := [
        module_of(name) for name in found if definition.uses[matrices[name]] != "projection"
    ]:
        raise ValueError(
            f"target_modules matches {listing(sorted(outside))}, but only the linear layers inside "
            "blocks take adapters; modules_to_save or unfreeze() trains a layer whole"
        )
    known = f"the blocks' linear layers are named {listing(_projection_kinds(definition))}"
    if not found:
        hint = ". A string must match a whole name; a list matches the ends of names"
        raise ValueError(
            f"target_modules={targets!r} matches nothing; {known}{hint * isinstance(targets, str)}"
        )
    if idle:
        warn(f"target_modules has {listing(idle)}, which matches nothing; {known}")
    return [name for name in matrices if name in found]


def _find_whole(definition: ModelDefinition, modules: Iterable[str]) -> set[str]:
    found = set()
    for module in modules:
        names = [
            name for name in (*definition.shapes, *definition.ties) if f".{module}." in f".{name}"
        ]
        if not names:
            raise ValueError(f"modules_to_save has {module!r}, which is not one of the modules")
        check_untied(definition, names)
        found.update(names)
    return found


def check_untied(definition: ModelDefinition, names: Iterable[str]) -> None:
    if tied := [
        name for name in names if name in definition.ties or name in definition.ties.values()
    ]:
        raise ValueError(
            f"modules_to_save covers the tied weight {tied[0]}, which PEFT would untie and "
            "blockspread cannot. To train it tied, call unfreeze() on it after add_lora()"
        )


def describe(config: Mapping[str, Any], rank: int, alpha: float) -> Adapter:
    scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    return Adapter(rank, scale, config.get("lora_dropout") or 0.0)


def with_adapters(
    definition: ModelDefinition,
    config: Mapping[str, Any],
    adapters: Mapping[str, Adapter],
    whole: Collection[str],
) -> ModelDefinition:
    """Adds the adapters, and freezes all base weights but `whole`.

    The factors have no sources yet.
    """
    bare = without_adapters(definition)
    return bare.changed(
        adapters=adapters,
        adapter_config=config,
        frozen=frozenset(bare.shapes).difference(whole),
        beside_adapter=bare.build_options.beside_adapter.union(whole),
    )


def without_adapters(definition: ModelDefinition) -> ModelDefinition:
    frozen = definition.build_options.frozen.intersection(own_weights(definition))
    return definition.changed(adapters={}, adapter_config={}, frozen=frozen)


def zeros(shape: tuple[int, ...]) -> Stored:
    return normal(shape, 0.0, 0.0, seed=(0,))


def adapted(definition: ModelDefinition, config: Mapping[str, Any]) -> ModelDefinition:
    """Adds the adapters that a config asks for. Their factors have no sources yet."""
    if definition.build_options.adapters:
        raise ValueError("the model has an adapter already; merge_adapter() makes room for another")
    whole = _find_whole(definition, config["modules_to_save"] or ())
    targets = [
        name for name in _find_targets(definition, config["target_modules"]) if name not in whole
    ]
    if not targets:
        raise ValueError("modules_to_save covers every layer that target_modules matches")
    adapter = describe(config, config["r"], config["lora_alpha"])
    return with_adapters(definition, config, dict.fromkeys(targets, adapter), whole)


def add(definition: ModelDefinition, config: Mapping[str, Any], seed: int) -> ModelDefinition:
    """Adds and initializes adapters. B starts at zero, so the model's results do not change yet."""
    new = adapted(definition, config)
    for a, b in map(factors_of, new.build_options.adapters):
        bound = new.shapes[a][1] ** -0.5
        generator = np.random.default_rng([seed, zlib.crc32(a.encode())])
        new.sources[a] = in_memory(generator.uniform(-bound, bound, new.shapes[a]), a)
        new.sources[b] = zeros(new.shapes[b])
    return new


def merged(
    definition: ModelDefinition, name: str, read: Callable[[str], NDArray[np.float32]]
) -> NDArray[np.float32]:
    """A weight, with its adapter added if it has one."""
    weight = read(name)
    if adapter := definition.build_options.adapters.get(name):
        a, b = map(read, factors_of(name))
        change = (adapter.scale * b) @ a
        weight += change.T if definition.family.is_transposed(name) else change
    return weight
