"""Decides which of a model's weights are quantized, and to which types."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from .._io import bitsandbytes_tensors
from .._util.arguments import choice, listing, suggestion
from ..errors import warn
from . import experts
from . import quantization_config as configs
from .definition import ModelDefinition
from .lora_targets import module_of
from .quantization_config import TYPES, BitsAndBytes

_ADD_LORA = "call add_lora() to train adapters over them, or freeze() them to train only the rest"


def _candidates(definition: ModelDefinition) -> list[str]:
    """The large weights, but for a classifier's head, which is small and has to be trained."""
    family = definition.family
    return [
        name
        for name, use in definition.uses.items()
        if use != "other"
        and name not in (*family.buffers, *definition.drawn)
        and name.partition(".")[0] not in family.classifiers
    ]


def is_linear_layer(definition: ModelDefinition, name: str) -> bool:
    """Whether transformers is able to hold this weight quantized."""
    is_linear = definition.uses[name] in ("projection", "head")
    return is_linear and not definition.family.is_never_quantized(name)


def _like_transformers(definition: ModelDefinition, config: BitsAndBytes) -> dict[str, str]:
    """The linear layers that transformers would quantize, and the experts."""
    family, uses = definition.family, definition.uses
    return {
        name: config.dtype
        for name in _candidates(definition)
        if (is_linear_layer(definition, name) or uses[name] == "experts")
        and (uses[name] != "head" or config.skipped is not None)
        and not any(config.skips(module_of(each)) for each in (name, family.stored_name(name)))
    }


def _stored_types(definition: ModelDefinition) -> dict[str, str]:
    """The types that the checkpoint decided, as opposed to an earlier `quantize=`."""
    sources, present = definition.sources, definition.build_options.quantized
    if definition.family.quantization and not sources:  # they have been read
        return dict(present)
    return {
        name: dtype for name, dtype in present.items() if name in sources and sources[name].packed
    }


def _by_config(definition: ModelDefinition, config: BitsAndBytes) -> ModelDefinition:
    """As in transformers, a checkpoint that is quantized already keeps its linear layers."""
    stored, wanted = _stored_types(definition), _like_transformers(definition, config)
    if stored:
        if config.dtype not in stored.values():
            own = next(iter(stored.values()))
            warn(
                f"the model is quantized to {own} already, and keeps that instead of {config.dtype}"
            )
        stacks = (name for name in wanted if definition.uses[name] == "experts")
        wanted = {name: config.dtype for name in stacks if name not in stored}
    if not wanted:
        return definition
    types = {**definition.build_options.quantized, **wanted}
    return definition.updated(quantized=types, rounds_scales=config.rounds_scales)


def _by_globs(definition: ModelDefinition, globs: Mapping[Any, Any]) -> dict[str, str]:
    candidates, stored = _candidates(definition), _stored_types(definition)
    chosen: dict[str, str | None] = dict(definition.build_options.quantized)
    for pattern, dtype in globs.items():
        if not isinstance(pattern, str):
            raise TypeError(f"quantize's keys must be globs for module names, not {pattern!r}")
        if dtype is not None:
            choice(f"quantize[{pattern!r}]", dtype, TYPES)
        if not (matches := definition.matching(pattern)):
            modules = [module_of(name) for name in (*definition.shapes, *definition.ties)]
            nearest = suggestion(pattern, modules)
            if any(module.endswith(f".{pattern}") for module in modules):
                nearest = f" Did you mean {f'*.{pattern}'!r}?"
            raise ValueError(
                f"{pattern!r} in quantize matches no module. It is a glob for a whole name, such "
                f"as {module_of(candidates[1])!r}.{nearest}"
            )
        if dtype is not None and matches.isdisjoint(candidates):
            raise ValueError(
                f"{pattern!r} in quantize matches only weights that stay floats, as norms, "
                "biases, routers and a classifier's head do"
            )
        chosen |= dict.fromkeys(matches, dtype)
    quantized = {name: dtype for name in candidates if (dtype := chosen.get(name))}
    if twice := [name for name, dtype in quantized.items() if stored.get(name, dtype) != dtype]:
        warn(
            f"{listing(twice, 3)} were quantized to another type already, so they are rounded "
            "twice; quantizing the original model would be more exact"
        )
    return quantized


def _apply(definition: ModelDefinition, quantize: Any, quantization_config: Any) -> ModelDefinition:
    if quantization_config is None and not configs.is_config(quantize):
        if isinstance(quantize, Mapping):
            return definition.updated(quantized=_by_globs(definition, quantize))
        return _by_config(definition, BitsAndBytes(choice("quantize", quantize, TYPES)))
    config = configs.from_argument(quantization_config if quantize is None else quantize)
    wanted = config.compute_dtype
    if wanted in ("bfloat16", "float16") and definition.build_options.dtype == "float32":
        warn(
            f"the model computes in float32, since bnb_4bit_compute_dtype does not set its type; "
            f"pass dtype={wanted!r} as well"
        )
    return _by_config(definition, config)


def quantized(
    definition: ModelDefinition, quantize: Any = None, quantization_config: Any = None
) -> ModelDefinition:
    """Checks and applies the user's arguments."""
    if quantize is None and quantization_config is None:
        return definition
    if quantize is not None and quantization_config is not None:
        raise ValueError("pass quantize or quantization_config, not both")
    new = _apply(definition, quantize, quantization_config)
    has_4_bits = bool(set(new.build_options.quantized.values()) - {"int8"})
    if has_4_bits and definition.family.source_config.get(configs.MERGED):
        warn(
            "this model is a quantized base with an adapter merged in, and rounding it to 4 bits "
            "can undo nearly all that the adapter learnt. Quantize the base model, and load the "
            "adapter over it"
        )
    return new


def as_stored(definition: ModelDefinition, origin: str) -> ModelDefinition:
    """Keeps the types of the sources that are quantized. The small ones are decoded."""
    sources = definition.sources
    if definition.family.quantization and not any(each.packed for each in sources.values()):
        warn(f"the config has a quantization_config, but {origin} holds floats, which stay floats")
    found = {name: sources[name].packed for name in _candidates(definition)}
    return definition.updated(quantized={name: at.dtype for name, at in found.items() if at})


def as_saved(definition: ModelDefinition, tensor_names: Collection[str] | None) -> ModelDefinition:
    """What `as_stored` would give, going by a checkpoint's tensor names or else by its config."""
    family = definition.family
    if tensor_names is None:
        types = _like_transformers(definition, family.quantization) if family.quantization else {}
        kept = {name: dtype for name, dtype in types.items() if definition.uses[name] != "experts"}
        return definition.updated(quantized=kept)
    stored = bitsandbytes_tensors.types_in(tensor_names)
    types = {family.full_name(name): dtype for name, dtype in stored.items()}
    for name, shape in definition.shapes.items():
        if definition.uses[name] == "experts":
            own = {types.get(part, "") for part in experts.parts_of(family, name, shape)}
            types[name] = own.pop() if len(own) == 1 else ""
    kept = {name: dtype for name in _candidates(definition) if (dtype := types.get(name))}
    return definition.updated(quantized=kept)


def refuse_to_train(definition: ModelDefinition, names: Iterable[str], advice: str) -> None:
    """Raises an error if any of these weights is quantized."""
    wanted = set(names)
    if found := [name for name in definition.build_options.quantized if name in wanted]:
        verb = "is" if len(found) == 1 else "are"
        raise ValueError(
            f"{listing(found, 3)} {verb} quantized, and so cannot be trained; {advice}"
        )


def check_trainable(
    definition: ModelDefinition,
    advice: str = _ADD_LORA,
) -> None:
    """Training must not pass over quantized weights that the user has not frozen."""
    refuse_to_train(definition, definition.shapes.keys() - definition.build_options.frozen, advice)
