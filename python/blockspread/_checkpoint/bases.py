"""Names a checkpoint's base model, finds it again, and keeps it from being overwritten.

docs/training.md has the rules. In a mesh, all ranks make these calls together and decide alike.
"""

import contextlib
import functools
import itertools
import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from .. import _core
from .._devices import exchange
from .._distributed.group import SINGLE_PROCESS, ProcessGroup
from .._io import folders
from .._io.repository import Repository
from .._io.stored import Stored
from .._loading import packing
from .._loading.base import Base, stored_type
from .._loading.definition import ModelDefinition, from_tensors, note_base
from .._loading.family import Family
from .._loading.quantization_config import TYPES
from .._runtime.state import ModelState
from .._util.arguments import choice, integer
from ..errors import CheckpointError, Error, warn
from . import fingerprints, packed_rows

_CALL = "finding the base model"
# The subfolders in which `keep` puts a base's files are numbered from 1.
_KEPT = "base-"
# An empty file in a model's folder, which tells every process that checkpoints need that model.
_MARK = ".blockspread-base"


def _open(name: str, revision: str | None, family: Family) -> tuple[Base, dict[str, Stored]]:
    repository = Repository(name, revision)
    definition = from_tensors(family, repository.tensors(), name, "float32", report=lambda _: None)
    note_base(definition, repository)
    assert definition.base is not None
    return definition.base, {**definition.sources, **definition.carried}


def _reopen(base: Base, group: ProcessGroup) -> dict[str, Stored] | None:
    """The base's weights, or None if any rank's files are no longer those that it loaded."""
    sources = None
    with contextlib.suppress(CheckpointError):
        found, weights = _open(str(base.folder), None, base.family)
        sources = weights if found.stamps == base.stamps else None
    return sources if all(group.all_gather(_CALL, sources is not None)) else None


def digest_of(base: Base, name: str) -> str | None:
    """One rank may call this alone. It gives None if the base's files have changed."""
    if name not in base.digests and (sources := _reopen(base, SINGLE_PROCESS)):
        base.digests[name] = fingerprints.digest(sources[name].pieces())
    return base.digests.get(name)


def mark(base: Base) -> None:
    """A read-only folder needs no mark, and nor does the hub's cache."""
    if base.revision is None:
        with contextlib.suppress(OSError):
            (base.folder / _MARK).touch()


def describe(state: ModelState) -> dict[str, Any] | None:
    """The manifest's entry for the weights that need not be saved, or None if all must be."""
    definition, group = state.definition, state.group
    base, options = definition.base, definition.build_options
    is_tuned_lightly = bool(options.adapters or options.quantized)
    own = definition.unchanged.difference(definition.trained) if is_tuned_lightly else set()
    names = sorted(set.intersection(*group.all_gather(_CALL, own)))
    if base is None or not names:
        return None
    sources = _reopen(base, group)
    if sources is None:
        warn(
            f"the checkpoint holds every weight, because the base model's files in {base.folder} "
            "have changed since they were loaded, or cannot be read"
        )
        return None
    fingerprints.complete(base.digests, sources, names, group)
    mark(base)
    return {
        "name": base.name,
        "revision": base.revision,
        "config": base.family.config,
        "task": base.family.task,
        "weights": {
            name: {
                "shape": base.shapes[name],
                "dtype": base.dtypes[name],
                "sha256": base.digests[name],
            }
            for name in names
        },
    }


def last_kept(folder: Path) -> Path:
    numbered = (path for path in folder.glob(f"{_KEPT}*") if path.name[len(_KEPT) :].isdecimal())
    return max(numbered, key=lambda path: int(path.name[len(_KEPT) :]))


def keep(folder: Path) -> None:
    """Call this before `folder`'s model is replaced. It keeps files that checkpoints need."""
    if not (folder / _MARK).exists():
        return
    try:
        (repository := Repository(folder)).tensors()
    except CheckpointError:  # the model is gone or damaged already
        return
    kept = next(p for i in itertools.count(1) if not os.path.lexists(p := folder / f"{_KEPT}{i}"))
    with folders.replacing(kept, lambda name: False) as partial:
        for name in (*repository.stamps, "config.json"):
            if path := folders.current(folder, name):
                try:
                    os.link(path.resolve(), partial / name)
                except OSError:  # a file system without hard links
                    shutil.copyfile(path, partial / name)
    (folder / _MARK).unlink()
    warn(
        f"checkpoints or an adapter take their frozen weights from the model in {folder}, so its "
        f"old files are kept in {kept}. Delete that folder when you no longer need them"
    )


class Weight(NamedTuple):
    """A weight that a checkpoint leaves to its base. `dtype` is its type in the base's files."""

    shape: tuple[int, ...]
    dtype: str
    sha256: str

    def has_form(self, shape: tuple[int, ...] | None, dtype: str | None) -> bool:
        """Any float type can hold the same weight, but floats would be quantized anew."""
        return shape == self.shape and (
            dtype == self.dtype or {dtype, self.dtype}.isdisjoint(TYPES)
        )


@dataclass
class Found:
    """How a model gets the weights that a checkpoint leaves to its base."""

    # The weights that the model does not hold already.
    writes: dict[str, Stored] = field(default_factory=dict)
    # The model's base from then on, if it has one with those weights, and their sources in it.
    base: Base | None = None
    sources: Mapping[str, Stored] = field(default_factory=dict)
    # See `ModelDefinition.carried`.
    carried: Mapping[str, Stored] = field(default_factory=dict)


def _spelt(name: str, revision: str | None) -> str:
    return f"{name} at revision {revision}" if revision else name


def _first_of_ranks(group: ProcessGroup, problem: str | None) -> str | None:
    return next((each for each in group.all_gather(_CALL, problem) if each), None)


def _text(what: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a string, not {value!r}")
    return value


def as_held(saved: ModelDefinition, name: str, source: Stored) -> Stored:
    """A weight, rounded or quantized as this model holds it."""
    dtype = saved.dtype_of(name)
    if dtype == "float32":
        return source
    if dtype in TYPES:
        return packed_rows.as_source(
            saved, name, functools.partial(packing.pieces, saved, name, source)
        )

    def read_rows(first: int, end: int) -> _core.Tensor:
        values = exchange.to_float32(source.read_rows(first, end))
        return _core.wrap(_core.to_half(values, dtype), dtype)

    return Stored(source.shape, dtype, read_rows)


class Record:
    """A checkpoint's description of its base. Damage raises the errors of a wrong argument."""

    def __init__(self, described: Mapping[str, Any], dtype: Any) -> None:
        """`dtype` is the type of the model that was saved."""
        self.name, revision = _text("the base's name", described["name"]), described["revision"]
        self.revision = None if revision is None else _text("the base's revision", revision)
        self.family = Family(described["config"], described["task"])
        self.dtype = choice("dtype", dtype, ("float32", "bfloat16", "float16"))
        self.weights = {
            name: Weight(
                tuple(integer("a size", size, 1) for size in each["shape"]),
                _text("a dtype", each["dtype"]),
                _text("a digest", each["sha256"]),
            )
            for name, each in described["weights"].items()
        }

    def _difference(
        self, base: Base, sources: Mapping[str, Stored], group: ProcessGroup
    ) -> str | None:
        """The name of a weight that `base` lacks, or has with other values."""
        lacking = [
            name
            for name, weight in self.weights.items()
            if not weight.has_form(base.shapes.get(name), base.dtypes.get(name))
        ]
        if other := _first_of_ranks(group, lacking[0] if lacking else None):
            return other
        expected = {name: weight.sha256 for name, weight in self.weights.items()}
        return fingerprints.find_difference(expected, base.digests, sources, group)

    def _to_round(self, definition: ModelDefinition) -> list[str]:
        """The weights for which this model would round the base otherwise than the saved one."""
        own, quantized = definition.build_options.dtype, definition.build_options.quantized

        def differs(name: str, stored: str) -> bool:
            if name in quantized:  # floats are rounded to the model's type, and then quantized
                return stored != quantized[name] and not {self.dtype, own} <= {"float32", stored}
            is_large = definition.uses.get(name, "other") != "other"
            return is_large and self.dtype not in ("float32", stored)

        weights = self.weights.items() if own != self.dtype else ()
        return [name for name, weight in weights if differs(name, weight.dtype)]

    def _take(
        self, state: ModelState, base: Base, sources: Mapping[str, Stored], held: set[str]
    ) -> Found:
        rounded = {}
        if to_round := self._to_round(state.definition):
            saved = state.definition.changed(dtype=self.dtype)
            rounded = {name: as_held(saved, name, sources[name]) for name in to_round}
        exact = {name: sources[name] for name in self.weights if name not in rounded}
        writes = {name: source for name, source in exact.items() if name not in held} | rounded
        mark(base)
        carried = {name: at for name, at in sources.items() if self.family.is_carried(name)}
        return Found(writes, base, exact, carried)

    def _in_own_base(self, state: ModelState) -> tuple[Found | None, set[str]]:
        """Looks in the model's own base. Also returns the weights that are known to be right."""
        definition, group = state.definition, state.group
        base = definition.base
        if not all(group.all_gather(_CALL, base is not None)) or base is None:
            return None, set()
        own = {name for name in self.weights if definition.holds_base(name)}
        sources = _reopen(base, group)
        if sources is not None and self._difference(base, sources, group) is None:
            held = set.intersection(*group.all_gather(_CALL, own))
            return self._take(state, base, sources, held), held
        own = {name for name in own if base.digests.get(name) == self.weights[name].sha256}
        return None, set.intersection(*group.all_gather(_CALL, own))

    def _is_in_model(self, state: ModelState, name: str) -> bool:
        definition, weight = state.definition, self.weights[name]
        source, shape = definition.sources.get(name), definition.shapes.get(name)
        dtype = stored_type(source) if source else definition.build_options.quantized.get(name)
        if not weight.has_form(shape, dtype):
            return False
        try:
            pieces = source.pieces() if source else [state.read_weight(name)]
            return fingerprints.digest(pieces) == weight.sha256
        except Error:  # the weights are half written, or their file was rewritten
            return False

    def _places(self, state: ModelState) -> Iterator[tuple[str, str | None]]:
        yield self.name, self.revision
        own = state.definition.base
        near = [Path(self.name)] * (self.revision is None) + ([own.folder] if own else [])
        for folder in dict.fromkeys(near):
            with contextlib.suppress(OSError):
                yield from ((str(path), None) for path in sorted(folder.glob(f"{_KEPT}[0-9]*")))

    def search(self, state: ModelState, checkpoint: Path) -> Found | str:
        """Looks under the recorded name. Returns what is wrong if the base is not there."""
        group, problems = state.group, []
        for name, revision in group.broadcast(_CALL, list(self._places(state))):
            problem = None
            try:
                base, sources = _open(name, revision, self.family)
            except CheckpointError as error:
                problem = str(error)
            if problem := _first_of_ranks(group, problem):
                problems.append(problem)
            elif other := self._difference(base, sources, group):
                problems.append(f"the model that is there now has other values for {other}")
            else:
                own = state.definition.base
                if own and own.folder not in (base.folder, base.folder.parent):
                    warn(
                        f"the checkpoint in {checkpoint} was trained over "
                        f"{_spelt(name, revision)}, whose frozen weights now replace those that "
                        f"this model had from {_spelt(own.name, own.revision)}"
                    )
                return self._take(state, base, sources, set())
        return problems[0]

    def find(self, state: ModelState, checkpoint: Path) -> Found:
        """Looks in the model's own base, in the model, and under the recorded name, in that order.

        Nothing changes, except that digests are remembered.
        """
        found, held = self._in_own_base(state)
        if found is not None:
            return found
        unproven = (n for n in self.weights if n not in held and not self._is_in_model(state, n))
        wrong = next(itertools.chain(self._to_round(state.definition), unproven), None)
        if wrong is None:
            return Found()
        found_there = self.search(state, checkpoint)
        if isinstance(found_there, Found):
            return found_there
        recorded = _spelt(self.name, self.revision)
        raise CheckpointError(
            f"the checkpoint in {checkpoint} takes {len(self.weights)} frozen weights from its "
            f"base model, {recorded}. This model's {wrong} could not be matched to it, "
            f"and that name no longer gives the base: {found_there}. Load the model from a "
            "copy of that base, or make the base available under that name again"
        )
