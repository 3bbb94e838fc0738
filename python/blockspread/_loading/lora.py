"""LoRA as in PEFT: an adapter's config, how it is initialized, and how it is merged."""

import dataclasses
import math
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._io.stored import uniform, zeros
from .._util.arguments import integer, listing, number
from .._util.limits import LORA_RANK, NUMBER
from . import experts, lora_targets, quantization, tokens, whole_modules
from .definition import Adapter, ModelDefinition
from .lora_targets import module_of

TASK_TYPES = {
    "seq2seq": "SEQ_2_SEQ_LM",
    "causal-lm": "CAUSAL_LM",
    "masked-lm": None,
    "sequence-classification": "SEQ_CLS",
    "encoder": "FEATURE_EXTRACTION",
    "token-classification": "TOKEN_CLS",
}


def factors_of(weight: str) -> tuple[str, str]:
    """The names of A and B in a weight's adapter."""
    return f"{module_of(weight)}.lora_A.weight", f"{module_of(weight)}.lora_B.weight"


def own_weights(definition: ModelDefinition) -> list[str]:
    """The base model's weights, without the adapter's."""
    options = definition.build_options
    added = {factor for name in options.adapters for factor in factors_of(name)}
    added.update(map(tokens.delta_of, options.trained_tokens))
    return [name for name in definition.shapes if name not in added]


def adapted_weights(definition: ModelDefinition) -> dict[str, str]:
    """Maps each weight that merging changes to the weight whose zeros would end that change."""
    options = definition.build_options
    factors = {name: factors_of(name)[1] for name in options.adapters}
    return factors | {name: tokens.delta_of(name) for name in options.trained_tokens}


def save_with_adapter(definition: ModelDefinition, names: Iterable[str]) -> None:
    whole = definition.build_options.beside_adapter.union(names)
    definition.build_options = dataclasses.replace(definition.build_options, beside_adapter=whole)


def saved_whole(definition: ModelDefinition) -> list[str]:
    """The base weights that are part of the adapter: they are or were trained, or came with it."""
    changed = definition.build_options.beside_adapter.union(definition.trained)
    return [name for name in own_weights(definition) if name in changed]


def check_can_disable(definition: ModelDefinition) -> None:
    check_present(definition, "disable")
    if whole := saved_whole(definition):
        raise ValueError(
            f"disable_adapter() cannot give the base model, because the adapter includes "
            f"{listing(whole, 4)} in full, and the base's values are not kept. Load the base as a "
            "second model, or compute its results before training"
        )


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
        raise TypeError(f"{argument} must be a list of names, not {value!r}")
    return names


def _head_modules(definition: ModelDefinition) -> list[str]:
    """A classifier's head, and any module before it that the base model's files lack."""
    family = definition.family
    inner = [
        module
        for module in family.head_modules
        if f"{module}.weight" in definition.drawn
        and module.partition(".")[0] not in family.classifiers
    ]
    return [*inner, *family.classifiers]


def make_config(
    definition: ModelDefinition,
    rank: Any,
    alpha: Any,
    dropout: Any,
    targets: Any,
    use_rslora: bool,
    modules_to_save: Any,
    target_parameters: Any = None,
    token_indices: Any = None,
    ensure_weight_tying: bool = False,
) -> dict[str, Any]:
    """Checks `add_lora`'s arguments, and returns them as adapter_config.json has them."""
    family = definition.family
    parameters = [] if target_parameters is None else _names("target_parameters", target_parameters)
    if targets is None:
        targets = () if parameters else family.lora_targets
    elif isinstance(targets, str) and targets == "all-linear":
        targets = lora_targets.layer_kinds(definition)
    whole = [] if modules_to_save is None else _names("modules_to_save", modules_to_save)
    whole += [module for module in _head_modules(definition) if module not in whole]
    alpha = number("lora_alpha", alpha)
    return {
        "peft_type": "LORA",
        "task_type": TASK_TYPES[family.task],
        "r": integer("r", rank, 1, LORA_RANK),
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": number("lora_dropout", dropout, below=1),
        "target_modules": targets
        if isinstance(targets, str)
        else _names("target_modules", targets),
        **({"target_parameters": parameters} if parameters else {}),
        "use_rslora": bool(use_rslora),
        "modules_to_save": whole or None,
        **({"ensure_weight_tying": True} if ensure_weight_tying else {}),
        **({} if token_indices is None else {"trainable_token_indices": token_indices}),
        "fan_in_fan_out": any(map(family.is_transposed, definition.shapes)),
        "bias": "none",
        "inference_mode": True,
    }


def _for_layer(config: Mapping[str, Any], key: str, patterns: str, layer: str) -> Any:
    """The value under the first of `patterns` that matches the layer, or the setting `key`."""
    special = config.get(patterns) or {}
    if not isinstance(special, dict):
        raise ValueError(f"its {patterns} must map modules to values, not be {special!r}")
    for pattern, value in special.items():
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", layer):
                return value
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"{pattern!r} in its {patterns} is not a pattern: {error}") from error
    return config.get(key, 8)


def _divisor(config: Mapping[str, Any], rank: int) -> float:
    return math.sqrt(rank) if config.get("use_rslora") else rank


def describe(config: Mapping[str, Any], layer: str) -> Adapter:
    """The adapter that a config gives to the module or the parameter of this name."""
    rank = integer("r", _for_layer(config, "r", "rank_pattern", layer), 1, LORA_RANK)
    alpha = _for_layer(config, "lora_alpha", "alpha_pattern", layer)
    scale = number("lora_alpha", alpha, most=NUMBER) / _divisor(config, rank)
    return Adapter(rank, scale, config.get("lora_dropout") or 0.0)


def spelled_out(
    definition: ModelDefinition, config: Mapping[str, Any], adapters: Mapping[str, Adapter]
) -> dict[str, Any]:
    """A config that names each adapted weight in full, so that PEFT adapts exactly those."""
    bare = lora_targets.bare_parameters(definition)
    layers = {name: name if name in bare else module_of(name) for name in adapters}
    usual = describe({**config, "rank_pattern": None, "alpha_pattern": None}, "")
    special = {re.escape(layers[name]): own for name, own in adapters.items() if own != usual}
    named = {
        "target_modules": [layer for name, layer in layers.items() if name not in bare],
        "target_parameters": [name for name in adapters if name in bare],
        "rank_pattern": {layer: own.rank for layer, own in special.items()},
        "alpha_pattern": {
            layer: own.scale * _divisor(config, own.rank) for layer, own in special.items()
        },
    }
    kept = {key: value for key, value in config.items() if key not in named}
    return kept | {key: value for key, value in named.items() if value or key == "target_modules"}


def with_adapters(
    definition: ModelDefinition,
    config: Mapping[str, Any],
    adapters: Mapping[str, Adapter],
    whole: Collection[str],
) -> ModelDefinition:
    """Adds the adapters, and freezes all base weights but `whole`.

    The factors have no sources yet.
    """
    for name in sorted(lora_targets.bare_parameters(definition).intersection(adapters)):
        if adapters[name].dropout:
            raise ValueError(
                f"lora_dropout is {adapters[name].dropout}, but as in PEFT the adapters of experts "
                f"and routers, such as {name}, have no dropout; set lora_dropout to 0"
            )
    advice = "leave them out of modules_to_save, or load them as floats"
    quantization.refuse_to_train(definition, whole, advice)
    bare = without_adapters(definition)
    return bare.changed(
        adapters=adapters,
        adapter_config=config,
        frozen=frozenset(bare.shapes).difference(whole),
        beside_adapter=bare.build_options.beside_adapter.union(whole),
    )


def without_adapters(definition: ModelDefinition) -> ModelDefinition:
    frozen = definition.build_options.frozen.intersection(own_weights(definition))
    return definition.changed(adapters={}, trained_tokens={}, adapter_config={}, frozen=frozen)


def _find_adapters(
    definition: ModelDefinition, config: Mapping[str, Any], whole: Collection[str]
) -> dict[str, Adapter]:
    modules, parameters = config["target_modules"], config.get("target_parameters", [])
    if not parameters and modules == []:
        raise ValueError("target_modules is empty, so no layer would get an adapter")
    usual = describe(config, "")
    adapters = dict.fromkeys(lora_targets.in_parameters(definition, parameters, whole), usual)
    adapters |= dict.fromkeys(named := lora_targets.in_modules(definition, modules, whole), usual)
    # A stack that is named by its projections gets the rank and the alpha of all of them together.
    for name in set(named).intersection(lora_targets.stacks(definition)):
        count = len(experts.projections_in(definition.family, name))
        joined = {key: count * config[key] for key in ("r", "lora_alpha")}
        adapters[name] = describe({**config, **joined}, name)
    if not adapters:
        raise ValueError("modules_to_save covers every layer that target_modules matches")
    return {name: adapters[name] for name in definition.shapes if name in adapters}


def adapted(definition: ModelDefinition, config: Mapping[str, Any]) -> ModelDefinition:
    """Adds the adapters that a config asks for. Their factors have no sources yet."""
    if definition.build_options.adapters:
        raise ValueError("the model has an adapter already; merge_adapter() makes room for another")
    whole = whole_modules.find(definition, config["modules_to_save"] or ())
    adapters = _find_adapters(definition, config, whole)
    # PEFT would read short names more widely in a model that has experts, or unused modules.
    if definition.family.experts or definition.carried or "target_parameters" in config:
        config = spelled_out(definition, config, adapters)
    return with_adapters(definition, config, adapters, whole)


def _with_tokens(
    definition: ModelDefinition, indices: Any, source_of: tokens.SourceOf
) -> ModelDefinition:
    ranges = {}
    for name, ids in tokens.read_indices(definition, indices).items():
        ranges[name] = range(min(ids), max(ids) + 1)
        if name in definition.trained:
            raise ValueError(
                f"modules_to_save trains all of {name}, so leave it out of trainable_token_indices"
            )
        if len(set(ids)) < len(ranges[name]):
            raise ValueError(f"trainable_token_indices must have no gaps; pass {ranges[name]}")
    return tokens.train_new(tokens.with_trained(definition, ranges, source_of), source_of)


def add(
    definition: ModelDefinition, config: Mapping[str, Any], seed: int, source_of: tokens.SourceOf
) -> ModelDefinition:
    """Adds and initializes adapters. B starts at zero, so the model's results do not change yet."""
    config = dict(config)
    indices = config.pop("trainable_token_indices", None)  # `trained_tokens` takes its place
    if config.get("ensure_weight_tying"):
        config = whole_modules.with_tied_modules(definition, config)
    else:
        definition = whole_modules.untie(definition, whole_modules.listed_in(config), source_of)
    new = adapted(definition, config)
    for a, b in map(factors_of, new.build_options.adapters):
        bound = new.shapes[a][-1] ** -0.5
        new.sources[a] = uniform(new.shapes[a], bound, (seed, zlib.crc32(a.encode())))
        new.sources[b] = zeros(new.shapes[b])
    return _with_tokens(new, indices, source_of)


def merged(
    definition: ModelDefinition, name: str, read: Callable[[str], NDArray[np.float32]]
) -> NDArray[np.float32]:
    """A weight, with its adapter added if it has one."""
    weight = read(name)
    if adapter := definition.build_options.adapters.get(name):
        a, b = map(read, factors_of(name))
        change = (adapter.scale * b) @ a
        weight += change.T if definition.family.is_transposed(name) else change
    if ids := definition.build_options.trained_tokens.get(name):
        weight[ids.start : ids.stop] += read(tokens.delta_of(name))
    return weight
