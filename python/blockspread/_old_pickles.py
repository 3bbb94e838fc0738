"""Lets pickles from earlier releases find their classes.

A pickle names the module of each class in it, private modules too. So when a class or function
that users can pickle moves, its old place is listed here for good.
"""

import sys
import types
from typing import Any

from ._api import load_checkpoint, save_checkpoint
from ._devices.naming import DeviceName
from ._devices.opening import devices
from ._devices.tensor import Tensor, rebuild, transfer
from ._distributed.mesh import Mesh
from ._io.hub import Hub
from ._io.repository import Repository
from ._model import Block
from ._optim import SGD, Adafactor, AdamW, Optimizer
from ._placement.plans import Plan
from ._placement.workload import Workload
from ._runtime.lr_schedules import lr_schedule
from ._runtime.outputs import Output
from ._runtime.tracing import Event, Trace, trace
from ._streamer import TextStreamer
from ._tokenizer import Tokenizer, vocabulary_of
from ._tokenizer_loading import from_pipeline, load_tokenizer
from .errors import CheckpointError


class _Attributes:
    """Holds the attributes of an object whose class no longer exists."""


def _convert(codec: dict[str, Any], repository: Repository) -> Tokenizer:
    """Only transformers can convert a SentencePiece model, and it needs the model's files."""
    if "_pipeline" in codec:
        return from_pipeline(codec["_pipeline"], codec["opening"], codec["closing"], repository)
    source, revision = repository.origin
    tokenizer = load_tokenizer(source, revision=revision)
    if not codec["_ids"].items() <= vocabulary_of(tokenizer).items():
        raise CheckpointError(f"the tokenizer in {source} has changed since it was pickled")
    return tokenizer


class _OldTokenizer:
    """Becomes a `Tokenizer`. Version 0.1.0 pickled its own conversion of the files."""

    def __setstate__(self, old: dict[str, Any]) -> None:
        tokenizer = _convert(vars(old.pop("_codec")), old["_repository"])
        vars(self).update(vars(tokenizer) | old)
        self.__class__ = Tokenizer  # type: ignore[assignment]


def _named(*members: Any) -> dict[str, object]:
    return {member.__name__: member for member in members}


_PLACES_IN_0_1_0: dict[str, dict[str, object]] = {
    "_checkpoints.hub": _named(Hub),
    "_checkpoints.repository": _named(Repository),
    "_devices": _named(DeviceName, devices),
    "_mesh.mesh": _named(Mesh),
    "_optimizers": _named(SGD, Adafactor, AdamW, Optimizer),
    "_output": _named(Output),
    "_placed": _named(Block),
    "_plan": _named(Plan),
    "_rates": _named(lr_schedule),
    "_saving.checkpoint": _named(load_checkpoint, save_checkpoint),
    "_tensor": {"_rebuild": rebuild, **_named(Tensor, transfer)},
    "_tokenizer.pieces": {"Pieces": _Attributes},
    "_tokenizer.pipeline": {"Pipeline": _Attributes},
    "_tokenizer.settings": {"AddedToken": _Attributes},
    "_tokenizer.streamer": _named(TextStreamer),
    "_tokenizer.tokenizer": {"Tokenizer": _OldTokenizer, **_named(load_tokenizer)},
    "_trace": _named(Event, Trace, trace),
    "_workload": _named(Workload),
}


def register() -> None:
    for place, members in _PLACES_IN_0_1_0.items():
        name = f"blockspread.{place}"
        vars(sys.modules.setdefault(name, types.ModuleType(name))).update(members)
