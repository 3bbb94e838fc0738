"""Opens an adapter's or a training checkpoint's folder as the model that was saved there.

Like any other model, it reads its weights only when it is spread.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from .._io.repository import Repository
from .._io.stored import zeros
from .._io.tuned import ADAPTER_RECORD, Tuned, find_tuned, tokenizer_of
from .._loading import lora, quantization, tasks
from .._loading.definition import BuildOptions, ModelDefinition, from_tensors, note_base, own_dtype
from .._loading.family import Family, read_config
from .._loading.quantization_config import TYPES
from .._runtime.state import ModelState
from .._util.arguments import choice, flag, float_type, listing
from ..errors import CheckpointError
from . import adapter, adapter_record, manifests, training

# Gives the definition, without weights, of the whole model in a repository.
_Describe = Callable[[Repository, Family], ModelDefinition]


@contextlib.contextmanager
def _reading(tuned: Tuned) -> Iterator[None]:
    """Reports a record that has the wrong form as damage."""
    try:
        yield
    except CheckpointError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        path = tuned.path if tuned.is_checkpoint else tuned.path.with_name(ADAPTER_RECORD)
        raise CheckpointError(f"{path} is damaged: {error!r}") from error


def _with_task(config: Mapping[str, Any], task: str | None) -> dict[str, Any]:
    if task is None:
        return dict(config)
    name = tasks.class_name(config.get("model_type", ""), tasks.find_task(config, task))
    return {**config, "architectures": [name]}


def _pefts_config(tuned: Tuned, base: Mapping[str, Any]) -> dict[str, Any]:
    """PEFT records only the task, so the numbers of tokens and classes come from the tensors."""
    kinds = {kind: task for task, kind in lora.TASK_TYPES.items() if kind}
    config = _with_task(base, kinds.get(str(tuned.settings.get("task_type"))))
    mapping = tuned.settings.get("auto_mapping")
    if not tuned.settings.get("task_type") and isinstance(mapping, dict):
        config["architectures"] = [mapping.get("base_model_class")]
    family = read_config(config, None, None)
    tensors = adapter.read_tensors(tuned.repository, family)
    with adapter.blaming(tuned):
        family = family.with_config(vocab_size=adapter.vocabulary_size(family, tuned, tensors))
        head = tensors.get(f"{family.head_modules[-1]}.weight") if family.classifies else None
        if head and head.shape[:1] not in [(), (family.classes,)]:
            family = family.with_config(id2label=None, label2id=None, num_labels=head.shape[0])
    return family.source_config


def tuned_config(tuned: Tuned) -> dict[str, Any]:
    """The config of the model that an adapter or a checkpoint makes."""
    if tuned.is_checkpoint:
        manifests.read(tuned.path.parent)  # a newer format is not damage
    elif not tuned.model:
        return _pefts_config(tuned, config_of(_open_base(tuned)))
    with _reading(tuned):
        return _with_task(tuned.model["config"], tuned.model["task"])


def config_of(repository: Repository) -> dict[str, Any]:
    """The config of a whole model, or of the model that an adapter or a checkpoint makes."""
    return tuned_config(tuned) if (tuned := find_tuned(repository)) else repository.config()


def _open_base(tuned: Tuned) -> Repository:
    base = tuned.open_base()
    if (inner := find_tuned(base)) and (not inner.is_checkpoint or inner.model.get("adapters")):
        raise tuned.refusal(f"{base.name} has an adapter of its own")
    return base


def _dtype(tuned: Tuned, family: Family, asked: str) -> str:
    if asked != "auto":
        return asked
    with _reading(tuned):
        return float_type(tuned.model["dtype"]) if tuned.model else own_dtype(family)


def _quantization(tuned: Tuned) -> dict[str, Any]:
    """The build options that quantize a model as the saved one was."""
    with _reading(tuned):
        if not (saved := tuned.record.get("quantization")):
            return {}
        types = {name: choice("a type", dtype, TYPES) for name, dtype in saved["types"].items()}
        return {"quantized": types, "rounds_scales": flag("it", saved["double_quantization"])}


def _as_family(saved: ModelDefinition, family: Family, origin: str) -> ModelDefinition:
    """A checkpoint's model under the caller's config, which may have another head."""
    options, new = saved.build_options, saved.changed(family)
    if not (different := sorted({name for name, _ in new.shapes.items() ^ saved.shapes.items()})):
        return new
    if options.adapters or options.quantized:
        raise CheckpointError(
            f"the checkpoint in {origin} has other weights than this task and config need, such as "
            f"{listing(different, 3)}. Load it as it is, call save_pretrained, and load that folder"
        )
    return from_tensors(family, saved.sources, origin, options.dtype)


def _from_checkpoint(
    tuned: Tuned, family: Family, dtype: str, *, with_weights: bool
) -> ModelDefinition:
    folder, name = Path(tuned.repository.origin[0]), tuned.repository.name
    if with_weights:
        manifests.verify(folder, with_optimizer=False)
    own = read_config(tuned_config(tuned), None, None)
    with _reading(tuned):
        stored = training.stored_names(folder)
    tied = [name for name in own.tied_names if name not in stored]
    state = ModelState(
        ModelDefinition(own, tied, BuildOptions(dtype, **_quantization(tuned))), name
    )
    saved, base = training.read_lazily(folder, state)
    if base and with_weights:
        state.definition = saved
        if isinstance(found := base.search(state, folder), str):
            raise tuned.refusal(f"{base.name} no longer gives it: {found}")
        saved.sources |= found.writes
        saved.base, saved.carried = found.base, found.carried
    if not saved.build_options.adapters:  # what the run froze is no part of the model
        saved = saved.changed(frozen=frozenset())
    return _as_family(saved, family, name)


def _base_family(family: Family, base: Mapping[str, Any]) -> Family:
    """The tuned model's config, with the vocabulary and the quantization of the base's files."""
    size = read_config(base, family.task, None).text_config["vocab_size"]
    config = {**family.source_config, "quantization_config": base.get("quantization_config")}
    return Family(config, family.task).with_config(vocab_size=size)


def _read_base(tuned: Tuned, repository: Repository, family: Family, dtype: str) -> ModelDefinition:
    """The adapter may bring a classifier that the base lacks, or has for other classes."""
    own = adapter.read_tensors(tuned.repository, family) if family.classifies else {}
    tensors = {
        name: tensor
        for name, tensor in repository.tensors().items()
        if own.get(family.full_name(name), tensor).shape == tensor.shape
        or family.full_name(name).rpartition(".")[0] != family.head_modules[-1]
    }
    base = from_tensors(family, tensors, repository.name, dtype, report=lambda _: None)
    note_base(base, repository)
    return quantization.as_stored(base, repository.name)


def _with_adapter(tuned: Tuned, base: ModelDefinition) -> ModelDefinition:
    options = _quantization(tuned)
    if options:
        large = {name for name, use in base.uses.items() if use != "other"}
        options["quantized"] = {k: v for k, v in options["quantized"].items() if k in large}
    base = base.updated(**options)
    return adapter.applied(
        base, tuned, lambda name: base.sources.get(name) or zeros(base.shapes[name])
    )


def _from_adapter(tuned: Tuned, family: Family, dtype: str) -> ModelDefinition:
    repository = _open_base(tuned)
    family = _base_family(family, config_of(repository))
    if inner := find_tuned(repository):
        base = _from_checkpoint(inner, family, dtype, with_weights=True)
    else:
        base = _read_base(tuned, repository, family, dtype)
    with _reading(tuned):
        adapter_record.check_base(tuned, base, repository.name)
    return _with_adapter(tuned, base)


def _files_beside_weights(tuned: Tuned) -> Repository:
    """Where the tokenizer is. A checkpoint that holds every weight can do without its base."""
    try:
        return tokenizer_of(tuned.repository)
    except CheckpointError:
        return tuned.repository


def _generation_config(tuned: Tuned) -> dict[str, Any] | None:
    if isinstance(saved := tuned.model.get("generation_config"), dict):
        return saved
    if tuned.repository.find_optional("generation_config.json"):
        return tuned.repository.generation_config()
    return None if tuned.is_checkpoint else tuned.open_base().generation_config()


def open_model(tuned: Tuned, family: Family, dtype: str) -> ModelState:
    """`family` has the config that `config_of` gives, or the caller's own."""
    dtype = _dtype(tuned, family, dtype)
    if tuned.is_checkpoint:
        definition = _from_checkpoint(tuned, family, dtype, with_weights=True)
    else:
        definition = _from_adapter(tuned, family, dtype)
    state = ModelState(definition, tuned.repository.name, _files_beside_weights(tuned))
    if family.generates and (settings := _generation_config(tuned)) is not None:
        state.generation_config = settings
    return state


def describe(tuned: Tuned, family: Family, dtype: str, describe_base: _Describe) -> ModelDefinition:
    """The definition that `open_model` would give, for a plan. It needs no weight of the base."""
    dtype = _dtype(tuned, family, dtype)
    if tuned.is_checkpoint:
        definition = _from_checkpoint(tuned, family, dtype, with_weights=False)
    else:
        repository = _open_base(tuned)
        base = describe_base(repository, _base_family(family, config_of(repository)))
        definition = _with_adapter(tuned, base.updated(dtype=dtype))
    definition.sources = {}
    return definition
