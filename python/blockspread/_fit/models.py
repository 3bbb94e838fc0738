"""Prepares the model, its tokenizer and its optimizer from the options."""

import dataclasses
import math
import os
from typing import Any

from .._api import load
from .._checkpoint.opening import config_of
from .._distributed.mesh import Mesh, group_of
from .._distributed.startup import launched_processes
from .._io.repository import Repository
from .._io.stored import in_memory
from .._loading import quantization, tasks, tokens, whole_modules
from .._loading.definition import ModelDefinition
from .._loading.family import Family, read_config
from .._loading.lora_targets import module_of
from .._model import Model, state_of
from .._optim import SGD, Adafactor, AdamW, Optimizer
from .._placement import advice
from .._placement.options import PlacementOptions
from .._placement.workload import USUAL_LORA_RANK, Workload
from .._planning import read_model
from .._runtime.generation_settings import end_ids
from .._runtime.lr_schedules import lr_schedule
from .._tokenizer import Tokenizer, named_id, token_of
from .._tokenizer_loading import load_tokenizer, with_settings
from .._util.arguments import is_integer, listing, suggestion
from .._util.limits import TOKENS
from ..errors import CheckpointError, warn
from . import new_tokens
from .classes import Head, name_classes, saved_task
from .corpus import Corpus
from .encoding import generation_length, needs_spaces
from .languages import generation_settings_for, with_languages
from .options import Options


def find_mesh(model: Any, options: Options) -> Mesh | None:
    """The mesh in the options, else the model's mesh, else a mesh of all launched processes."""
    mesh = options.mesh
    if mesh is None or mesh is True:
        mesh = model.mesh if isinstance(model, Model) else None
    stages = options.pipeline_parallel
    if mesh is None and (launched_processes() > 1 or stages):
        return Mesh(pipeline=stages)
    mesh = mesh or None
    if stages not in (None, (count := group_of(mesh).pipeline)):
        raise ValueError(f"pipeline_parallel is {stages}, but the mesh's is {count}")
    return mesh


def with_overrides(family: Family, options: Options) -> Family:
    overrides = options.config_overrides or {}
    for key in overrides:
        if key not in family.text_config:
            raise ValueError(f"the config has no {key!r}.{suggestion(key, family.text_config)}")
    return family.with_config(**overrides) if overrides else family


def read_family(model: Any, options: Options) -> Family:
    """The model's config with the overrides. For a hub name or a folder, it reads nothing else."""
    family = with_overrides(_own_family(model, options), options)
    if fields := family.untrainable_fields():
        settings = " and ".join(f"{field}={family.text_config[field]}" for field in fields)
        zeros = dict.fromkeys(fields, 0)
        raise ValueError(
            f"the config has {settings}, which blockspread does not compute in training. To train "
            f"without that, pass --config-overrides {','.join(f'{field}=0' for field in fields)}, "
            f"or in Python config_overrides={zeros}"
        )
    return family


def _own_family(model: Any, options: Options) -> Family:
    if isinstance(model, str | os.PathLike):
        return read_config(config_of(Repository(model, options.revision)), options.task, None)
    if not isinstance(model, Model):
        raise TypeError(
            f"fit takes a blockspread.Model, a hub name or a folder, not {type(model).__name__}"
        )
    if (ranks := state_of(model).definition.build_options.tensor_parallel) > 1:
        raise ValueError(
            f"fit cannot train a model that is spread with tensor_parallel={ranks}; call "
            "spread_on_devices() without tensor_parallel first"
        )
    for name, own in [("task", model.task), ("dtype", model.dtype), ("revision", None)]:
        if getattr(options, name) not in (None, "auto", own):
            raise ValueError(f"the model is loaded already; pass {name} to bs.load instead")
    return state_of(model).definition.family


def _refuse_quantized_training(definition: ModelDefinition) -> None:
    rank = advice.spell("lora_rank", USUAL_LORA_RANK)
    quantization.check_trainable(definition, f"pass {rank} to train adapters over them")


def check_quantization(model: Any, family: Family, options: Options) -> None:
    """Finds mistakes in `quantize`, and a lack of LoRA, before any data or weight is read."""
    if isinstance(model, Model):
        definition = state_of(model).with_quantization(options.quantize, None)
    elif options.quantize is not None or family.quantization:
        definition, _ = read_model(model, None, options.revision, family=family)
        definition = quantization.quantized(definition, options.quantize)
    else:
        return
    if not (options.lora_r or options.freeze or options.freeze_embeds):
        _refuse_quantized_training(definition)


def find_tokenizer(model: Any, options: Options, *, needed: bool) -> Tokenizer | None:
    if isinstance(options.tokenizer, Tokenizer):
        return options.tokenizer
    if isinstance(options.tokenizer, str | os.PathLike):
        return load_tokenizer(options.tokenizer)
    if options.tokenizer is not None:
        raise TypeError(
            "tokenizer must be a blockspread.Tokenizer, a hub name or a folder, not "
            f"{type(options.tokenizer).__name__}"
        )
    if not needed:
        return None
    remedy = "pass --tokenizer, or examples that have input_ids and labels"
    if not isinstance(model, Model):
        source, revision = model, options.revision
    elif (repository := state_of(model).repository) is None:
        raise ValueError(f"a model that was not loaded from files has no tokenizer; {remedy}")
    else:
        source, revision = repository.origin
    try:
        return load_tokenizer(source, revision=revision)
    except CheckpointError as error:
        raise type(error)(f"{error}; {remedy}") from error


def _agree_on_padding(
    family: Family, tokenizer: Tokenizer | None
) -> tuple[Family, Tokenizer | None]:
    """A decoder's classifier reads the last token that is not the config's pad_token_id.

    So the config and the tokenizer both need that id: the tokenizer's pad, else the config's, else
    an EOS.
    """
    config = family.text_config
    own = None if tokenizer is None else named_id(tokenizer, "pad")
    ends = config.get("eos_token_id")
    choices = [own, config.get("pad_token_id"), tokenizer.eos_token_id if tokenizer else None]
    choices += ends if isinstance(ends, list) else [ends]
    size = min(family.vocabulary, len(tokenizer)) if tokenizer else family.vocabulary
    pad = next((id for id in choices if is_integer(id) and id in range(size)), None)
    if pad is None:
        raise ValueError(
            "this classifier needs a pad token, but the model has neither that nor an EOS; choose "
            "one with --config-overrides pad_token_id=N"
        )
    if tokenizer is not None and pad != own:
        tokenizer = with_settings(tokenizer, pad_token=token_of(tokenizer, pad))
    return family.with_config(pad_token_id=pad), tokenizer


def suit_each_other(
    family: Family, tokenizer: Tokenizer | None, options: Options
) -> tuple[Family, Tokenizer | None]:
    """Gives the config and the tokenizer the settings that the task needs. Both are saved so."""
    if tokenizer is not None:
        languages = options.source_lang, options.target_lang
        tokenizer = with_languages(tokenizer, *languages, needs_target=family.task == "seq2seq")
        if family.task == "token-classification" and needs_spaces(tokenizer):
            # Not every class has this setting. `Encoder` then adds the spaces itself.
            spaced = with_settings(tokenizer, add_prefix_space=True)
            tokenizer = tokenizer if needs_spaces(spaced) else spaced
    return _agree_on_padding(family, tokenizer) if family.pools_last_token else (family, tokenizer)


def final_family(family: Family, corpus: Corpus) -> Family:
    """The config with the classes that the data has."""
    if not corpus.classes:
        return family
    changes: dict[str, Any] = {"num_labels": len(corpus.classes)}
    name_classes(changes, corpus.classes)
    if corpus.problem_type:
        changes["problem_type"] = corpus.problem_type
    return family.with_config(**changes)


def open_model(model: Any, family: Family, options: Options) -> Model:
    """Loads the model. Its weight files are found, but not read yet."""
    if isinstance(model, Model):
        state = state_of(model)
        with state.locked():
            if (new := state.with_quantization(options.quantize, None)) is not state.definition:
                state.redefine(new)
        return model
    return load(
        model,
        config=family.source_config,
        task=family.task,
        dtype=options.dtype or "float32",
        revision=options.revision,
        quantize=options.quantize,
    )


def _reconfigure(
    model: Model, family: Family, head: Head, corpus: Corpus, options: Options
) -> None:
    """Gives the model its final config, and a last layer that means the data's classes.

    The model's own layer is kept or reordered if it can be, and is otherwise drawn afresh.
    """
    state = state_of(model)
    with state.collectively("fit"):
        old = state.definition
        rows = head.rows_for(corpus.classes, renames=options.label_list is not None)
        renews = family.classifies and rows is None
        if family.config == old.family.config and not renews:
            return
        new = old.changed(family)
        last = [name for name in new.shapes if name.rpartition(".")[0] in family.head_modules[-1:]]
        fresh = last if renews else []
        changed = {name for name, _ in new.shapes.items() ^ old.shapes.items()}
        if others := sorted(changed.difference(fresh)):
            raise ValueError(f"config_overrides would change the weights {listing(others, 3)}")
        new.sources |= {name: new.draw(name, seed=0) for name in fresh}
        if rows and rows != sorted(rows):
            new.sources |= {name: in_memory(state.read_weight(name)[rows], name) for name in last}
        if renews and head.names:
            warn(
                f"the model's classes are {listing(head.names)}, but the data's are "
                f"{listing(corpus.classes)}, so the classifier starts from random weights"
            )
        elif renews and saved_task(family.config) in tasks.CLASSIFYING:
            warn("the model's classifier is for another task, so it starts from random weights")
        state.redefine(new)


def _set_generation(model: Model, settings: dict[str, Any]) -> None:
    # With "_from_model_config", transformers may take the settings from config.json instead.
    merged = model.generation_config | settings | {"_from_model_config": None}
    model.generation_config = {key: each for key, each in merged.items() if each is not None}


def adapt(
    model: Model,
    family: Family,
    head: Head,
    corpus: Corpus,
    tokenizer: Tokenizer | None,
    options: Options,
    *,
    resuming: bool,
) -> None:
    """Resizes, freezes and adds adapters. No weight moves if the model has not been spread yet."""
    if options.lora_r and model.has_adapter and not resuming:
        raise ValueError("the model has adapters already; leave out lora_r to train those")
    _reconfigure(model, family, head, corpus, options)
    if settings := generation_settings_for(family, tokenizer):
        _set_generation(model, settings)
    ends = end_ids(model.generation_config) if corpus.end_ids else []
    if taught := [id for id in corpus.end_ids if id not in ends]:
        _set_generation(model, {"eos_token_id": ends + taught})
    # A model that was trained in this process may have learnt the added tokens already.
    definition = state_of(model).definition
    matrices = tokens.vocabulary_matrices(definition)
    is_untuned = not (resuming or model.has_adapter) and all(map(definition.holds_base, matrices))
    if corpus.vocabulary != family.vocabulary:
        model.resize_token_embeddings(corpus.vocabulary)
    added = new_tokens.in_spare_rows(model, tokenizer, options)
    choose_trained(model, options, added)
    if added and is_untuned:
        new_tokens.start_at_mean(model, added)
    _refuse_quantized_training(state_of(model).definition)
    if not model.num_parameters(only_trainable=True):
        raise ValueError("every weight is frozen, so there is nothing to train")


def _rows_to_train(
    definition: ModelDefinition, whole: list[str], ids: range
) -> dict[str, range] | None:
    frozen = set(tokens.vocabulary_matrices(definition)) - whole_modules.find(definition, whole)
    return {module_of(name): ids for name in sorted(frozen)} if ids else None


def _covers_a_tie(definition: ModelDefinition, whole: list[str]) -> bool:
    return not whole_modules.find(definition, whole).isdisjoint(definition.ties.values())


def choose_trained(model: Model, options: Options, added: range = range(0)) -> None:
    """Adds adapters, freezes weights, and turns on recomputation. It reads no weight."""
    if options.lora_r and not model.has_adapter:
        targets, whole = options.lora_target_modules, options.lora_modules_to_save or []
        model.add_lora(
            r=options.lora_r,
            lora_alpha=options.lora_alpha,
            lora_dropout=options.lora_dropout,
            target_modules="all-linear" if targets == ["all-linear"] else targets,
            modules_to_save=whole,
            trainable_token_indices=_rows_to_train(state_of(model).definition, whole, added),
            ensure_weight_tying=_covers_a_tie(state_of(model).definition, whole),
            seed=options.seed,
        )
    if options.freeze_embeds:
        model.freeze_embeds()
    for pattern in options.freeze or ():
        model.freeze(pattern)
    if options.gradient_checkpointing:
        model.gradient_checkpointing_enable()


def make_optimizer(model: Model, total_steps: int, options: Options) -> Optimizer:
    warmup = options.warmup_steps or math.ceil(total_steps * options.warmup_ratio)
    shared: dict[str, Any] = {
        "lr": lr_schedule(
            options.lr_scheduler_type,
            options.learning_rate,
            warmup_steps=warmup,
            total_steps=total_steps,
        ),
        "weight_decay": options.weight_decay,
        "no_decay": model.norm_and_bias_names(),
        "max_grad_norm": options.max_grad_norm or None,
    }
    if options.optim == "adafactor":  # as in the Trainer, only the schedule sets the rate
        return Adafactor(model, scale_parameter=False, relative_step=False, **shared)
    if options.optim == "sgd":
        return SGD(model, momentum=options.momentum, **shared)
    betas = options.adam_beta1, options.adam_beta2
    return AdamW(model, betas=betas, eps=options.adam_epsilon, **shared)


def optimizer_name(options: Options) -> str:
    """The name that a `Workload` has for the optimizer."""
    return "sgd-momentum" if options.momentum else options.optim


def largest_step(
    corpus: Corpus, family: Family, options: Options, replicas: int
) -> Workload | None:
    """One replica's share of a batch of the longest rows; None if that is too large to plan."""
    rows, groups = corpus.train, corpus.groups
    seq_len = int((groups.tokens if options.packing else rows.input_lengths()).max())
    target_len = int(rows.target_lengths().max()) or None
    batch_size = math.ceil(min(options.batch_size, len(groups)) / replicas)
    batch_size *= 1 + corpus.has_preferences
    if batch_size * max(seq_len, target_len or 0) > TOKENS:
        return None
    micro_batches = options.micro_batches and min(options.micro_batches, batch_size)
    return Workload(batch_size, seq_len, target_len, optimizer_name(options), micro_batches)


def with_generation(work: Workload, family: Family, options: Options) -> Workload:
    """Adds what `predict_with_generate` generates, as far as the model has positions for it."""
    if not options.predict_with_generate:
        return work
    room = family.positions - (1 if family.has_source else work.seq_len)
    return dataclasses.replace(work, max_new_tokens=int(min(generation_length(options), room)))


def place(model: Model, mesh: Mesh | None, options: Options, expected: Workload | None) -> None:
    """Spreads the model. A placed model stays where it is, unless the options set a placement."""
    names = ("devices", "device_map", "max_memory", "offload", "zero")
    given = {name: getattr(options, name) for name in names}
    given = {name: value for name, value in given.items() if value is not None}
    state, group = state_of(model), group_of(mesh)
    changes_ranks = state.group is not group and state.group_for_move(group).size > 1
    if given or state.placed is None or changes_ranks:
        before = state.placed and state.placed.placement_options
        given.setdefault("zero", state.definition.build_options.zero)
        expected = expected and with_generation(expected, state.definition.family, options)
        state.place(
            mesh=mesh, expected=expected, bfloat16_matmuls=options.bfloat16_matmuls, **given
        )
        if before and state.placed and not changes_ranks:
            _warn_of_lost_options(before, state.placed.placement_options, options)
    elif options.bfloat16_matmuls is not None:
        state.set_bfloat16_matmuls(options.bfloat16_matmuls)


def _warn_of_lost_options(old: PlacementOptions, new: PlacementOptions, given: Options) -> None:
    """Placing a model anew returns every option that is not given to its default."""
    lost = []
    if given.devices is None and old.own != new.own:
        lost.append(f"devices={[str(name) for name in old.own]}")
    if given.max_memory is None and min(old.limits) < min(new.limits):
        lost.append("max_memory")
    if lost:
        warn(
            f"fit placed the model anew, on {', '.join(map(str, new.own))}, without its earlier "
            f"{' and '.join(lost)}. To keep an earlier option, pass it to fit too"
        )
