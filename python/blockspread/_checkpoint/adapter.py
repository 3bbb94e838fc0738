"""Reads and writes LoRA adapters in PEFT's format."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._io import folders
from .._io.repository import Repository, read_object
from .._io.safetensors_file import Outgoing, write_safetensors
from .._io.stored import Stored
from .._io.tuned import ADAPTER_CONFIG, ADAPTER_RECORD, SUBFOLDER, Tuned, find_tuned
from .._loading import lora, lora_targets, tokens, whole_modules
from .._loading.definition import ModelDefinition, check_shapes
from .._loading.family import Family, unwrapped
from .._runtime.state import ModelState
from .._tokenizer import check_tokenizer
from .._tokenizer_loading import REPLACED_FILES, save_files
from .._util.arguments import integer, listing, number, strings
from .._util.limits import CLASSES
from ..errors import CheckpointError, warn
from . import adapter_record, expert_adapters, token_adapters

_PREFIX = "base_model.model."
# What PEFT's wrappers add to a base weight's name. Before a factor, it tells two stacks apart.
_WRAPPERS = re.compile(r"(\.token_adapter)?\.base_layer(?!\.lora_[AB]\.)")
# PEFT may also store a module of `modules_to_save` a second time, and the module that it replaces.
_SPARE = re.compile(r"\.(modules_to_save|original_module)\.")
# PEFT's variants of LoRA, which are unsupported. Any other option that starts with "use_" or ends
# with "_config" is taken for a variant too.
_NOT_COMPUTED = {"lora_bias", "layer_replication", "alora_invocation_tokens"}
_HARMLESS = {"use_rslora", "eva_config", "runtime_config"}
# The other initializations also change the base model's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def _stored_name(definition: ModelDefinition, name: str) -> str:
    """PEFT wraps an adapted layer, whose own weights are then those of its "base_layer"."""
    if definition.uses.get(name) == "experts":
        return expert_adapters.stored_name(definition, name)
    module, _, kind = name.rpartition(".")
    weight, options = f"{module}.weight", definition.build_options
    if definition.ties.get(weight, weight) in token_adapters.as_rows(definition):
        return f"{module}.token_adapter.base_layer.{kind}"
    return f"{module}.base_layer.{kind}" if weight in options.adapters else name


def _outgoing(
    definition: ModelDefinition, read: Callable[[str], NDArray[np.float32]]
) -> dict[str, Outgoing]:
    """The factors, the trained tokens, and in full any base weight that is part of the adapter."""

    def whole(name: str) -> Outgoing:
        return Outgoing(definition.shapes[name], "float32", functools.partial(read, name))

    options, changed = definition.build_options, set(lora.saved_whole(definition))
    tensors = {}
    for name in lora.own_weights(definition):
        if name in changed:
            tensors[_stored_name(definition, name)] = whole(name)
        if name in options.adapters and definition.uses[name] == "experts":
            tensors |= expert_adapters.outgoing(definition, name, read)
        elif name in options.adapters:
            tensors |= {factor: whole(factor) for factor in lora.factors_of(name)}
    for name in sorted(options.trained_tokens.keys() - token_adapters.as_rows(definition).keys()):
        merge = functools.partial(lora.merged, definition, name, read)
        tensors[name] = Outgoing(definition.shapes[name], "float32", merge)
    # PEFT reads each module that it has copied under that module's own name, even a tied one.
    copied = whole_modules.listed_in(options.adapter_config)
    for alias, name in definition.ties.items():
        if name in changed and whole_modules.covers(copied, alias):
            tensors[alias] = whole(name)
    return tensors | token_adapters.outgoing(definition, read)


def _write(directory: str | os.PathLike[str], state: ModelState, tokenizer: Any) -> None:
    definition = state.definition
    tokenizer = None if tokenizer is None else check_tokenizer(tokenizer)
    tensors = {_PREFIX + key: at for key, at in _outgoing(definition, state.read_weight).items()}
    config = {**definition.build_options.adapter_config, **token_adapters.settings(definition)}

    if definition.family.has_source:  # PEFT cannot tie its copies there, but they are equal
        config.pop("ensure_weight_tying", None)

    def is_ours(name: str) -> bool:
        return tokenizer is not None and name in REPLACED_FILES

    with folders.replacing(directory, is_ours) as partial:
        if tokenizer is not None:
            save_files(tokenizer, partial)
        write_safetensors(partial / "adapter_model.safetensors", tensors)
        folders.write_object(partial / ADAPTER_CONFIG, config)
        folders.write_object(partial / ADAPTER_RECORD, adapter_record.describe(state))


def name_base(directory: Path, base: Path) -> None:
    """Tells a saved adapter where its base has moved to."""
    config, record = (read_object(directory / name) for name in (ADAPTER_CONFIG, ADAPTER_RECORD))
    config["base_model_name_or_path"] = name = str(base.resolve())
    record["base"] |= {"name": name, "as_named": name}
    with folders.replacing(directory, lambda name: False) as partial:
        folders.write_object(partial / ADAPTER_CONFIG, config)
        folders.write_object(partial / ADAPTER_RECORD, record)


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


def _with_ties(
    definition: ModelDefinition,
    config: Mapping[str, Any],
    tensors: Mapping[str, Stored],
    source_of: tokens.SourceOf,
) -> tuple[ModelDefinition, dict[str, Any], dict[str, Stored]]:
    """Unties what PEFT would untie. Returns the config and the tensors that suit the result."""
    modules = whole_modules.listed_in(config)
    names = {*definition.ties, *definition.ties.values()}
    is_copy = {name: whole_modules.covers(modules, name) for name in tensors if name in names}
    embedding = tensors.get(definition.family.embedding)
    # PEFT passes over this setting for some names, such as GPT-2's "wte", so the tensors decide.
    stays_tied = config.get("ensure_weight_tying") and all(
        embedding and name in tensors and tensors[name].equals(embedding)
        for name, weight in definition.ties.items()
        if weight == definition.family.embedding
    )
    if stays_tied:
        new, config = definition, whole_modules.with_tied_modules(definition, config)
    else:
        new = whole_modules.untie(definition, modules, source_of)
    # A tensor that is not a copy's belongs to all the names that still share the base's weight.
    found = {name: tensor for name, tensor in tensors.items() if name not in names}
    for name in sorted(is_copy, key=is_copy.__getitem__):
        weight = definition.ties.get(name, name)
        sharing = [each for each in names if definition.ties.get(each, each) == weight]
        takers = [name] if is_copy[name] else sharing
        found |= {new.ties.get(each, each): tensors[name] for each in takers}
    found = {name: at for name, at in found.items() if name in new.shapes or name not in names}
    return new, dict(config), found


def _adapted(
    config: Mapping[str, Any], tensors: Mapping[str, Stored], definition: ModelDefinition
) -> tuple[ModelDefinition, dict[str, Stored]]:
    """The tensors say which layers have an adapter, and the config says what kind.

    Also returns the tensors in the graph's names and layouts.
    """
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
    modules = whole_modules.listed_in(config)
    whole = [name for name in tensors if whole_modules.covers(modules, name)]
    if config.get("bias", "none") != "none":
        whole += [name for name in tensors if "bias" in name]
    config = {key: value for key, value in config.items() if key != token_adapters.SETTING}
    return lora.with_adapters(definition, config, adapters, whole), tensors


def read_tensors(repository: Repository, family: Family) -> dict[str, Stored]:
    """The adapter's tensors, under the graph's names."""
    return {
        family.full_name(_WRAPPERS.sub("", unwrapped(key).removeprefix(_PREFIX))): tensor
        for key, tensor in repository.tensors(of_adapter=True).items()
        if not _SPARE.search(key)
    }


def _without_unused(
    tensors: Mapping[str, Stored], family: Family, origin: str
) -> dict[str, Stored]:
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
            "they are not what the adapter was trained with, and must be trained again"
        )


def vocabulary_size(family: Family, tuned: Tuned, tensors: Mapping[str, Stored]) -> int:
    """The number of tokens that the adapter was trained with, as far as its files show."""
    own: int = family.text_config["vocab_size"]
    has_one_vocabulary = family.vocabulary == family.source_vocabulary
    names = family.token_matrices if has_one_vocabulary else [family.input_embedding]
    stored = [size for name in names if name in tensors for size in tensors[name].shape[:1]]
    size = next(iter(stored), None) or tuned.model.get("resized_to")
    size = size or max(own, token_adapters.least_vocabulary(tuned.settings))
    return integer("the vocabulary's size", size, 1, CLASSES)


def _check_fits(
    new: ModelDefinition, tensors: Mapping[str, Stored], config: Mapping[str, Any], origin: str
) -> None:
    unknown = [name for name in tensors if name not in new.shapes]
    if unknown or not new.build_options.adapters:
        raise CheckpointError(
            f"the adapter in {origin} is not for the linear layers of this model's blocks. It was "
            f"made for {config.get('base_model_name_or_path') or 'another model'}, and has "
            f"{listing(unknown or list(tensors), 4) or 'no tensors'}"
        )
    own = set(lora.own_weights(new))
    check_shapes(
        {name: shape for name, shape in new.shapes.items() if name in tensors or name not in own},
        tensors,
        f"the adapter in {origin} does not fit this model",
    )


def _applied(
    definition: ModelDefinition, tuned: Tuned, source_of: tokens.SourceOf
) -> ModelDefinition:
    family, origin = definition.family, tuned.repository.name
    _check_is_plain(tuned.settings)
    tensors = _without_unused(read_tensors(tuned.repository, family), family, origin)
    rows = {name: tensors.pop(name) for name in list(tensors) if token_adapters.holds_rows(name)}

    size = vocabulary_size(family, tuned, tensors)
    if definition.build_options.kept_tokens is not None:  # the user's own new tokens stay
        size = max(size, family.text_config["vocab_size"])
    new = tokens.resized(definition, size, source_of)
    config = dict(tuned.settings)
    if tuned.model.get("ensure_weight_tying"):
        config["ensure_weight_tying"] = True
    if folded := tuned.model.get("folded_tokens"):
        setting, rows = token_adapters.unfold(folded, tensors)
        config |= setting
    new, config, tensors = _with_ties(new, config, tensors, tokens.latest(new, source_of))
    new, tensors = _adapted(config, tensors, new)
    _check_fits(new, tensors, config, origin)
    _warn_of_gaps(definition, tensors, origin)
    own = set(lora.own_weights(new))
    new = new.changed(
        beside_adapter=new.build_options.beside_adapter.union(own.intersection(tensors), new.drawn)
    )
    new.sources |= tensors
    new = token_adapters.incoming(new, config, rows, tokens.latest(new, source_of))
    return tokens.train_new(new, source_of, but=tensors)


@contextlib.contextmanager
def blaming(tuned: Tuned) -> Iterator[None]:
    """Reports a wrong setting as a fault of the adapter's files."""
    try:
        yield
    except CheckpointError:
        raise
    except (TypeError, ValueError) as error:
        origin = tuned.repository.name
        raise CheckpointError(f"the adapter in {origin} cannot be used: {error}") from error


def applied(
    definition: ModelDefinition, tuned: Tuned, source_of: tokens.SourceOf
) -> ModelDefinition:
    """The model with this adapter in place of its own. The adapter's values are read later."""
    with blaming(tuned):
        return _applied(definition, tuned, source_of)


def _open(source: str | os.PathLike[str], revision: str | None) -> Tuned:
    repository = Repository(source, revision)
    if repository.is_folder and not repository.find(ADAPTER_CONFIG):
        within = Path(repository.origin[0], SUBFOLDER)
        inner = find_tuned(Repository(within)) if within.is_dir() else None
        if inner and not inner.is_checkpoint:
            return inner
    return Tuned(repository, repository.require(ADAPTER_CONFIG))


def save(directory: str | os.PathLike[str], state: ModelState, tokenizer: Any = None) -> None:
    with state.collectively("save_adapter"):
        lora.check_present(state.definition, "save")
        state.run_on_first_rank(lambda: _write(directory, state, tokenizer))


def load(source: str | os.PathLike[str], revision: str | None, state: ModelState) -> None:
    with state.collectively("load_adapter"):
        state.redefine(applied(state.definition, _open(source, revision), state.source_of))
