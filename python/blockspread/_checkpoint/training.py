"""Saves and loads a training run's state, so that it resumes as if it had never stopped.

docs/training.md has the format. Nothing in a checkpoint depends on the devices.
"""

import dataclasses
import functools
import json
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from .._io import folders
from .._io.safetensors_file import Outgoing, open_safetensors, write_with_checksum
from .._io.stored import Stored
from .._loading.base import Base
from .._loading.definition import Adapter, ModelDefinition, check_shapes
from .._loading.family import Family
from .._runtime.buffers import WEIGHTS
from .._runtime.optimizer import OptimizerState
from .._runtime.placed_model import PlacedModel
from .._runtime.state import DropoutState, ModelState
from .._util.arguments import integer, listing, number, strings
from .._util.limits import LORA_RANK, NUMBER, check_nesting
from ..errors import CheckpointError, warn
from . import bases, manifests, packed_rows, shards
from .manifests import MANIFEST, OPTIMIZER_FILE, WEIGHTS_FILE
from .pretrained import readable_generation_config, with_masters

_LOADING = "load_checkpoint"


def _describe_model(state: ModelState) -> dict[str, Any]:
    build_options = state.definition.build_options
    return {
        "name": state.name if state.repository else None,
        "config": state.definition.family.config,
        "generation_config": readable_generation_config(state),
        "task": state.definition.family.task,
        "dtype": state.definition.build_options.dtype,
        "frozen": sorted(build_options.frozen),
        "adapters": {
            name: dataclasses.asdict(each) for name, each in build_options.adapters.items()
        },
        "adapter_config": build_options.adapter_config,
        "beside_adapter": sorted(build_options.beside_adapter),
        "has_new_adapter": build_options.has_new_adapter,
        "trained_tokens": {
            name: [ids.start, ids.stop] for name, ids in build_options.trained_tokens.items()
        },
        "kept_tokens": build_options.kept_tokens,
        "untied": sorted(build_options.untied),
        "dropout": dataclasses.asdict(state.dropout),
        "loss_scale": {"scale": state.loss_scale.scale, "good_steps": state.loss_scale.good_steps},
    }


def _weights(state: ModelState, left_out: Collection[str]) -> dict[str, shards.Entry]:
    definition, masters = state.definition, with_masters(state)
    return {
        name: shards.Entry(
            name, WEIGHTS, shape, "float32" if name in masters else definition.dtype_of(name)
        )
        for name, shape in definition.shapes.items()
        if name not in left_out
    }


def _optimizer_entries(
    optimizer: OptimizerState, definition: ModelDefinition
) -> dict[str, shards.Entry]:
    return {
        f"{part}.{name}": shards.Entry(name, buffer_id, shape, "float32")
        for part, buffer_id in optimizer.buffer_ids.items()
        for name, shape in optimizer.shapes(definition, part).items()
    }


def _write_whole(
    path: Path, entries: Mapping[str, shards.Entry], placed: PlacedModel
) -> dict[str, Any]:
    read = placed.param_buffers.read
    tensors = {
        key: Outgoing(shape, dtype, functools.partial(read, name, buffer_id, shape))
        for key, (name, buffer_id, shape, dtype) in entries.items()
    }
    return write_with_checksum(path, tensors)


def _describe_optimizer(optimizer: OptimizerState, placed: PlacedModel) -> dict[str, Any]:
    return {
        "kind": optimizer.rule.op,
        "settings": optimizer.settings(),
        "steps": optimizer.steps,
        "skipped_steps": optimizer.skipped_steps,
        "updates": {
            part: placed.param_buffers.read_updates(buffer_id)
            for part, buffer_id in optimizer.buffer_ids.items()
        },
    }


def save(
    directory: str | os.PathLike[str],
    state: ModelState,
    optimizer: OptimizerState | None,
    extra: Mapping[str, Any] | None,
    self_contained: bool,
    add_files: Callable[[Path], object] = lambda folder: None,
) -> None:
    """Rank 0 calls `add_files` with a folder, whose files are committed with the checkpoint's."""
    group = state.group
    with group.propagating_errors("save_checkpoint"), state.on_devices() as placed:
        try:
            check_nesting("it", {"extra": dict(extra or {})})  # as it will be read
            extra = json.loads(json.dumps(dict(extra or {})))
        except (TypeError, ValueError) as error:
            raise TypeError(f"extra must be a dict that JSON can hold: {error}") from error
        # A resumed run must get the same master weights as this run would.
        if optimizer is not None and state.definition.unrounded.keys() & state.definition.trained:
            placed.param_buffers.add_masters()
        group.barrier("save_checkpoint", {**placed.identity, "self_contained": self_contained})
        base = None if self_contained else bases.describe(state)
        named, quantized = base["weights"] if base else {}, state.definition.build_options.quantized
        weights = _weights(state, {*named, *quantized})
        packed = [name for name in quantized if name not in named]
        moments = _optimizer_entries(optimizer, state.definition) if optimizer else {}
        manifest = {
            "format": manifests.FORMAT,
            "version": 1 if group.size == 1 else 2,
            "model": _describe_model(state),
            "optimizer": optimizer and _describe_optimizer(optimizer, placed),
            "extra": extra,
        }
        if base or quantized:
            quantization = packed_rows.describe(state.definition)
            manifest |= {"version": 3, "base": base, "quantization": quantization, "parts": None}
        if group.size == 1:
            with folders.replacing(directory, manifests.holds_tensors) as partial:
                add_files(partial)
                checksums = _write_whole(partial / WEIGHTS_FILE, weights, placed)
                checksums |= packed_rows.write(partial, placed.param_buffers, packed)
                if optimizer is not None:
                    checksums |= _write_whole(partial / OPTIMIZER_FILE, moments, placed)
                folders.write_object(partial / MANIFEST, manifest | {"checksums": checksums})
            return
        group.barrier(
            "save_checkpoint", {**placed.identity, "the number of state tensors": len(moments)}
        )
        entries = {f"weights.{name}": entry for name, entry in weights.items()} | moments
        buffers, is_ours = placed.param_buffers, manifests.holds_tensors
        with shards.written(directory, is_ours, group, buffers, entries) as (folder, found):
            found["checksums"] |= packed_rows.write(folder, buffers, packed)
            if folder is not None:
                add_files(folder)
                folders.write_object(folder / MANIFEST, manifest | found)


def _report_changes(owner: str, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    if differences := [
        f"{key} was {then[key]} and is {now[key]}"
        for key in now
        if then.get(key, now[key]) != now[key]
    ]:
        warn(f"the {owner} keeps its own settings, though {'; '.join(differences)}")


def _read_tokens(saved: Mapping[str, Any], model: ModelDefinition) -> dict[str, Any]:
    """The build options of the embeddings and the head, which older checkpoints lack."""
    matrices, ranges = model.family.token_matrices, {}
    for name, (start, stop) in saved.get("trained_tokens", {}).items():
        rows = model.shapes.get(model.ties.get(name, name), (0,))[0] if name in matrices else 0
        if integer("a token's id", start, 0) < integer("a token's id", stop, 1) <= rows:
            ranges[name] = range(start, stop)  # any other is of another model, as the shapes show
    kept = saved.get("kept_tokens")
    return {
        "trained_tokens": ranges,
        "kept_tokens": None if kept is None else integer("kept_tokens", kept, 1),
        "untied": frozenset(strings("an untied name", saved.get("untied", ()))),
    }


class _Saved:
    """A checkpoint that has been checked against a model and an optimizer, and not yet applied."""

    def __init__(self, folder: Path, state: ModelState, optimizer: OptimizerState | None) -> None:
        self._folder = folder
        manifest = manifests.read(folder)
        try:
            self.extra: dict[str, Any] = dict(manifest["extra"])
            version = manifest["version"]
            is_whole = version == 1 or (version == 3 and manifest["parts"] is None)
            self._parts = None if is_whole else shards.open_parts(self._find, manifest["parts"])
            base = manifest["base"] if version == 3 else None
            self.base = None if base is None else bases.Record(base, manifest["model"]["dtype"])
            quantization = manifest["quantization"] if version == 3 else None
            self._read_model(manifest["model"], quantization, state)
            if optimizer is not None:
                self._read_placement(manifest["model"])
                self._read_optimizer(manifest["optimizer"], optimizer)
        except CheckpointError:
            raise
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise CheckpointError(f"{folder / MANIFEST} is damaged: {error!r}") from error

    def _find(self, name: str) -> Path:
        return manifests.find(self._folder, name)

    def _tensors(self, file: str) -> dict[str, Stored]:
        if self._parts is None:
            return open_safetensors(self._find(file))
        return {
            key.removeprefix("weights."): tensor
            for key, tensor in self._parts.items()
            if key.startswith("weights.") == (file == WEIGHTS_FILE)
        }

    def _read_model(
        self, saved: Mapping[str, Any], quantization: Mapping[str, Any] | None, state: ModelState
    ) -> None:
        self.dropout = [integer(key, saved["dropout"][key], 0) for key in ("seed", "steps")]
        self.scale = number("the loss scale", saved["loss_scale"]["scale"], most=NUMBER)
        self.good_steps = integer("good_steps", saved["loss_scale"]["good_steps"], 0)
        self.has_scale = saved["dtype"] == "float16" and self.scale > 0
        adapters = {
            name: Adapter(
                integer("rank", each["rank"], 1, LORA_RANK),
                number("scale", each["scale"], most=NUMBER),
                number("dropout", each["dropout"], below=1),
            )
            for name, each in saved["adapters"].items()
        }
        self.definition: ModelDefinition = state.definition.changed(
            frozen=frozenset(strings("a frozen weight", saved["frozen"])),
            adapters=adapters,
            adapter_config=dict(saved["adapter_config"]),
            beside_adapter=frozenset(strings("a weight's name", saved["beside_adapter"])),
            **_read_tokens(saved, state.definition),
        )
        self._read_weights(saved["config"], quantization)
        # Some settings, such as the number of heads, do not show in any shape.
        family = self.definition.family
        _report_changes("model", Family(saved["config"], family.task).settings, family.settings)

    def _read_placement(self, saved: Mapping[str, Any]) -> None:
        """Training resumes, so the model must be placed as the saved model was."""
        if saved.get("has_new_adapter") is True:
            self.definition = self.definition.updated(has_new_adapter=True)

    def _read_weights(
        self, config: Mapping[str, Any], quantization: Mapping[str, Any] | None
    ) -> None:
        self.weights = self._tensors(WEIGHTS_FILE)
        complaint = f"the checkpoint in {self._folder} is of another model"
        size = config.get("vocab_size")
        if size != self.definition.family.config.get("vocab_size"):
            complaint += f", whose vocabulary has {size} tokens"
        named = self.base.weights if self.base else {}
        shapes, quantized = self.definition.shapes, quantization["types"] if quantization else {}
        if unknown := [name for name in (*self.weights, *named, *quantized) if name not in shapes]:
            raise CheckpointError(f"{complaint}. This one has no {listing(unknown, 4)}")
        if other := [name for name, each in named.items() if each.shape != shapes[name]]:
            raise CheckpointError(f"{complaint}. This one has other shapes for {listing(other, 4)}")
        packed_rows.check_alike(quantization, self.definition, self._folder)
        if packed := [name for name in quantized if name not in named]:
            path = self._find(packed_rows.FILE)
            self.weights |= packed_rows.open_sources(path, self.definition, packed)
        if both := sorted(named.keys() & {*self.weights, *self.definition.trained}):
            raise ValueError(f"it leaves {listing(both, 4)} to its base, but the run changed them")
        held = {name: shape for name, shape in shapes.items() if name not in named}
        check_shapes(held, self.weights, complaint)

    def _read_optimizer(self, saved: Mapping[str, Any] | None, optimizer: OptimizerState) -> None:
        where = f"the checkpoint in {self._folder}"
        if saved is None or saved["kind"] != optimizer.rule.op:
            found = "no optimizer" if saved is None else f"the state of {saved['kind']}"
            raise CheckpointError(
                f"{where} has {found}, but was given {optimizer.rule.op}; leave the optimizer "
                "out to load the weights alone"
            )
        self.steps = [integer(key, saved[key], 0, 2**62) for key in ("steps", "skipped_steps")]
        self.updates = {
            part: {name: integer("updates", count, 0, 2**62) for name, count in counts.items()}
            for part, counts in saved["updates"].items()
        }
        if self.updates and set(self.updates) != set(optimizer.rule.parts):
            raise CheckpointError(
                f"{where} and this optimizer differ in whether they have momentum"
            )
        tensors = self._tensors(OPTIMIZER_FILE)
        self.optimizer_state: dict[str, dict[str, Stored]] = {}
        for part in self.updates:
            shapes = optimizer.shapes(self.definition, part)
            expected = {f"{part}.{name}": shape for name, shape in shapes.items()}
            check_shapes(expected, tensors, f"the optimizer's state in {self._folder} is damaged")
            self.optimizer_state[part] = {name: tensors[f"{part}.{name}"] for name in shapes}
        _report_changes("optimizer", saved["settings"], optimizer.settings())


def _naming_base(saved: ModelDefinition, base: Base, own: ModelDefinition) -> ModelDefinition:
    """The base may have moved since the save, and an adapter must say where it is now."""
    key, config = "base_model_name_or_path", saved.build_options.adapter_config
    as_given = own.build_options.adapter_config.get(key) if base is own.base else None
    return saved.updated(adapter_config={**config, key: as_given or base.name}) if config else saved


def _reshape_and_restore(
    saved: _Saved, found: bases.Found, state: ModelState, optimizer: OptimizerState | None
) -> None:
    """Applies the checkpoint's adapters and frozen weights, and then restores the tensors.

    If only the first step succeeds, the weights are marked as half written.
    """
    old, new = state.definition, saved.definition
    added = [name for name, shape in new.shapes.items() if old.shapes.get(name) != shape]
    weights = saved.weights | found.writes
    new.sources |= {name: weights[name] for name in added}
    try:
        if new.build_options != old.build_options:
            state.redefine(new)
        with state.on_devices() as placed:
            _restore(saved, found, state, optimizer, placed)
    except BaseException:
        if state.placed is None:
            state.definition = old
        elif new.build_options != old.build_options and state.definition is not old:
            state.placed.core.mark_incomplete(WEIGHTS, f"{_LOADING}()")
        raise


def _restore(
    saved: _Saved,
    found: bases.Found,
    state: ModelState,
    optimizer: OptimizerState | None,
    placed: PlacedModel,
) -> None:
    """Allocates all the device memory that it needs before it overwrites anything."""
    definition = state.definition
    # A weight that is unfrozen later must get the same master as in an uninterrupted run.
    still_unrounded = {
        name: source
        for name, source in definition.unrounded.items()
        if name in definition.build_options.frozen
    }
    if any(saved.weights[name].dtype != definition.dtype_of(name) for name in definition.trained):
        placed.param_buffers.allocate_masters()
    if optimizer is not None and saved.optimizer_state:
        optimizer.allocate(placed)
    with placed.param_buffers.overwriting(
        _LOADING, optimizer.buffer_ids.values() if optimizer else ()
    ):
        placed.core.zero_grad()
        placed.param_buffers.write(saved.weights | found.writes)
        definition.unrounded = still_unrounded
        if found.base is not None:
            definition.adopt(found.base, found.sources)
        state.dropout = DropoutState(*saved.dropout)
        if saved.has_scale and state.loss_scale.is_dynamic:
            state.loss_scale.scale, state.loss_scale.good_steps = saved.scale, saved.good_steps
        if optimizer is None:
            return
        if not saved.optimizer_state:
            optimizer.release(placed)
        for part, tensors in saved.optimizer_state.items():
            placed.param_buffers.write(tensors, optimizer.buffer_ids[part])
            placed.param_buffers.write_updates(optimizer.buffer_ids[part], saved.updates[part])
        optimizer.step_counter[0], optimizer.skipped_steps = saved.steps


def load(
    directory: str | os.PathLike[str], state: ModelState, optimizer: OptimizerState | None
) -> dict[str, Any]:
    """Returns the checkpoint's `extra`."""
    with state.group.propagating_errors(_LOADING), state.locked():
        folder = Path(directory).expanduser()
        manifests.verify(folder, state.group, with_optimizer=optimizer is not None)
        saved = _Saved(folder, state, optimizer)
        steps = optimizer and saved.steps
        same = {"the checkpoint's dropout state": saved.dropout, "its steps": steps}
        state.group.barrier(_LOADING, same | {"its base": saved.base and saved.base.name})
        found = saved.base.find(state, folder) if saved.base else bases.Found()
        if found.base is not None:
            saved.definition = _naming_base(saved.definition, found.base, state.definition)
        _reshape_and_restore(saved, found, state, optimizer)
    return saved.extra


def stored_names(folder: Path) -> set[str]:
    """The weights that the saved model had, wherever the checkpoint keeps them."""
    manifest = manifests.read(folder)
    if parts := manifest.get("parts"):
        keys = (key for key in parts["shapes"] if key.startswith("weights."))
        names = {key.removeprefix("weights.") for key in keys}
    else:
        names = set(open_safetensors(manifests.find(folder, WEIGHTS_FILE)))
    base, quantization = manifest.get("base") or {}, manifest.get("quantization") or {}
    return names.union(base.get("weights", ()), quantization.get("types", ()))


def read_lazily(folder: Path, state: ModelState) -> tuple[ModelDefinition, bases.Record | None]:
    """The saved model, with sources for all the weights but those that it leaves to its base.

    `state` has that model's config and types, and no weights.
    """
    saved = _Saved(folder, state, None)
    saved.definition.sources = saved.weights
    return saved.definition, saved.base
