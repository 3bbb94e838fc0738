"""Reads and writes LoRA adapters in PEFT's format."""

import functools
import os
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._io import folders
from .._io.repository import Repository, read_object
from .._io.safetensors_file import Outgoing, write_safetensors
from .._io.stored import Stored
from .._loading import lora, lora_targets
from .._loading.definition import ModelDefinition, check_shapes
from .._runtime.state import ModelState
from .._util.arguments import listing, number, strings
from ..errors import CheckpointError, warn
from . import expert_adapters

_CONFIG, _PREFIX = "adapter_config.json", "base_model.model."
# What PEFT's wrappers add to a base weight's name. Before a factor, it tells two stacks apart.
_WRAPPERS = re.compile(r"\.base_layer(?!\.lora_[AB]\.)")
# PEFT's variants of LoRA, which are unsupported. Any other option that starts with "use_" or ends
# with "_config" is taken for a variant too.
_NOT_COMPUTED = {
    "lora_bias",
    "layer_replication",
    "trainable_token_indices",
    "alora_invocation_tokens",
}
_HARMLESS = {"use_rslora", "eva_config", "runtime_config"}
# The other initializations also change the base model's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def _stored_name(definition: ModelDefinition, name: str) -> str:
    """PEFT wraps an adapted layer, whose own weights are then those of its "base_layer"."""
    if definition.uses[name] == "experts":
        return expert_adapters.stored_name(definition, name)
    module, _, kind = name.rpartition(".")
    is_wrapped = f"{module}.weight" in definition.build_options.adapters
    return f"{module}.base_layer.{kind}" if is_wrapped else name


def _write(
    directory: str | os.PathLike[str],
    definition: ModelDefinition,
    read: Callable[[str], NDArray[np.float32]],
) -> None:
    """Saves the factors, and in full any base weight that was trained with them or resized."""

    def whole(name: str) -> Outgoing:
        return Outgoing(definition.shapes[name], "float32", functools.partial(read, name))

    build_options = definition.build_options
    changed = set(lora.saved_whole(definition))
    tensors = {}
    for name in lora.own_weights(definition):
        if name in changed:
            tensors[_stored_name(definition, name)] = whole(name)
        if name in build_options.adapters and definition.uses[name] == "experts":
            tensors |= expert_adapters.outgoing(definition, name, read)
        elif name in build_options.adapters:
            tensors |= {factor: whole(factor) for factor in lora.factors_of(name)}
    with folders.replacing(directory, lambda name: False) as partial:
        prefixed = {_PREFIX + key: tensor for key, tensor in tensors.items()}
        write_safetensors(partial / "adapter_model.safetensors", prefixed)
        folders.write_object(partial / _CONFIG, build_options.adapter_config)


def _check_is_plain(config: Mapping[str, Any]) -> None:
    if config.get("peft_type") != "LORA":
        raise ValueError(f"its peft_type is {config.get('peft_type')!r}, and not 'LORA'")
    for key, value in config.items():
        is_variant = key in _NOT_COMPUTED or key.startswith("use_") or key.endswith("_config")
        if (is_variant and key not in _HARMLESS and value) or (
            key == "init_lora_weights" and value not in _PLAIN_STARTS
        ):
            raise ValueError(f"it sets {key} to {value!r}, which blockspread does not compute")
    number("lora_dropout", config.get("lora_dropout") or 0, below=1)


def _adapted(
    config: Mapping[str, Any], tensors: Mapping[str, Stored], definition: ModelDefinition
) -> tuple[ModelDefinition, dict[str, Stored]]:
    """The tensors say which layers have an adapter, and the config says what kind.

    Also returns the tensors in the graph's names and layouts.
    """
    _check_is_plain(config)
    parameters = lora_targets.match_parameters(
        definition, strings("each of target_parameters", config.get("target_parameters") or ())
    )
    of_stacks, tensors, has_separate = expert_adapters.incoming(definition, config, tensors)
    adapters = {
        name: of_stacks.get(name)
        or lora.describe(config, name if name in parameters else lora_targets.module_of(name))
        for name in lora_targets.adaptable(definition)
        if any(factor in tensors for factor in lora.factors_of(name))
    }
    if has_separate:
        config = lora.spelled_out(definition, config, adapters)
    modules = strings("each of modules_to_save", config.get("modules_to_save") or ())
    whole = [name for name in tensors if any(f".{module}." in f".{name}" for module in modules)]
    lora.check_untied(definition, whole)
    if config.get("bias", "none") != "none":
        whole += [name for name in tensors if "bias" in name]
    return lora.with_adapters(definition, config, adapters, whole), tensors


def _read_tensors(
    repository: Repository, definition: ModelDefinition, origin: str
) -> dict[str, Stored]:
    """The adapter's tensors, but for those of modules that the model does not run."""
    family = definition.family
    tensors = {
        family.full_name(_WRAPPERS.sub("", key.removeprefix(_PREFIX))): tensor
        for key, tensor in repository.tensors(of_adapter=True).items()
    }
    if unused := [name for name in tensors if family.is_carried(name)]:
        warn(
            f"the adapter in {origin} has {listing(unused, 4)}, for modules that blockspread does "
            "not run. They are left out, also of whatever is saved from this model"
        )
    return {name: tensor for name, tensor in tensors.items() if not family.is_carried(name)}


def _warn_of_gaps(definition: ModelDefinition, loaded: Collection[str], origin: str) -> None:
    """Reports the base weights that differ from the base model's files, and are not `loaded`."""
    if definition.build_options.adapters and (
        left := definition.build_options.beside_adapter.difference(loaded, definition.drawn)
    ):
        warn(
            f"the former adapter's changes to {listing(sorted(left), 4)} stay, because the one in "
            f"{origin} does not replace them; load the base model again to be rid of them"
        )
    if lacking := sorted(definition.drawn.difference(loaded)):
        warn(
            f"neither the base model nor the adapter in {origin} has {listing(lacking, 4)}, so "
            "they are not what the adapter was trained with; unfreeze() and train them"
        )


def _read(
    source: str | os.PathLike[str], revision: str | None, definition: ModelDefinition
) -> ModelDefinition:
    repository, origin = Repository(source, revision), os.fspath(source)
    config = read_object(repository.require(_CONFIG))
    tensors = _read_tensors(repository, definition, origin)
    try:
        new, tensors = _adapted(config, tensors, definition)
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"the adapter in {origin} cannot be used: {error}") from error

    tensors = {new.ties.get(name, name): tensor for name, tensor in tensors.items()}
    if (
        unknown := [name for name in tensors if name not in new.shapes]
    ) or not new.build_options.adapters:
        raise CheckpointError(
            f"the adapter in {origin} is not for the linear layers of this model's blocks. It was "
            f"made for {config.get('base_model_name_or_path') or 'another model'}, and has "
            f"{listing(unknown or list(tensors), 4) or 'no tensors'}"
        )
    own = set(lora.own_weights(new))
    check_shapes(
        {name: shape for name, shape in new.shapes.items() if name in tensors or name not in own},
        tensors,
        f"the adapter in {origin} does not fit this model (if its vocabulary was resized, call "
        "resize_token_embeddings first)",
    )
    _warn_of_gaps(definition, tensors, origin)
    saved = new.build_options.beside_adapter.union(own.intersection(tensors), new.drawn)
    new = new.changed(beside_adapter=saved)
    new.sources |= tensors
    return new


def save(directory: str | os.PathLike[str], state: ModelState) -> None:
    with state.collectively("save_adapter"):
        lora.check_present(state.definition, "save")
        state.run_on_first_rank(lambda: _write(directory, state.definition, state.read_weight))


def load(source: str | os.PathLike[str], revision: str | None, state: ModelState) -> None:
    with state.collectively("load_adapter"):
        state.redefine(_read(source, revision, state.definition))
