"""Words advice on memory in the terms of its reader: as arguments, as calls, or as flags."""

import contextvars
import dataclasses
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from .._util.signals import shielded_scope
from .._util.sizes import format_size
from .workload import Workload

NO_REMEDY = "No setting would make it fit; it needs larger devices."


@dataclass(frozen=True)
class Remedy:
    """Changes that have been planned, and that make a workload fit."""

    # Each key is an argument of `bs.plan` or a field of `Workload`. "devices" is a count.
    settings: Mapping[str, Any]
    host_bytes: int
    # The share of a step that the devices would wait, if the remedy keeps them from overlapping.
    idle_share: float | None


@dataclass(frozen=True)
class Reader:
    """What the code that will show any advice knows about the job, and about its user."""

    # "calls" is for the user of a placed model, whose methods change what it trains.
    spelling: Literal["arguments", "calls", "flags"] | None = None
    # One replica's largest training step, if the job is known to have larger ones than the next.
    largest_step: Workload | None = None
    # The user's batch size counts the rows of this many replicas.
    replicas: int = 1
    # The rows in an update, which gradient accumulation can keep when the batch shrinks.
    update_size: int | None = None
    # The settings that must go back to these defaults if the optimizer changes.
    optimizer_resets: Mapping[str, Any] = dataclasses.field(default_factory=dict)


_reader: contextvars.ContextVar[Reader | None] = contextvars.ContextVar("reader", default=None)


def reader() -> Reader:
    return _reader.get() or Reader()


@shielded_scope
def for_reader(**known: Any) -> Iterator[None]:
    """Sets fields of the `Reader`. The outermost caller knows the user, so its spelling stays."""
    outer = reader()
    known["spelling"] = outer.spelling or known.get("spelling")
    token = _reader.set(dataclasses.replace(outer, **known))
    try:
        yield
    finally:
        _reader.reset(token)


_CALLS = {
    "batch_size": "a batch of {}",
    "lora_rank": "add_lora(r={})",
    "gradient_checkpointing": "gradient_checkpointing_enable()",
    "freeze_embeds": "freeze_embeds()",
    "optimizer": "bs.Adafactor",
}
_FLAGS = {"lora_rank": "--lora-r", "optimizer": "--optim"}


def spell(name: str, value: Any) -> str:
    """One setting, as the reader would type it."""
    if name == "devices":
        return f"{value} such devices"
    if reader().spelling == "flags":
        flag = _FLAGS.get(name, f"--{name.replace('_', '-')}")
        if value is None:
            return f"{flag} none" if name == "optimizer" else f"no {flag}"
        text = ",".join(value) if isinstance(value, list) else value
        return flag if value is True else f"{flag} {text}"
    if reader().spelling == "calls" and name in _CALLS:
        return _CALLS[name].format(value)
    return f"{name}={json.dumps(value) if isinstance(value, str | list) else value}"


def _with_whole_batch(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Turns one replica's batch into the user's, and keeps the rows in an update if it can."""
    if "batch_size" not in settings:
        return dict(settings)
    rows, update = settings["batch_size"] * reader().replicas, reader().update_size
    steps = {"gradient_accumulation_steps": update // rows} if update and not update % rows else {}
    return {**settings, "batch_size": rows, **steps}


def _listed(settings: Mapping[str, Any]) -> str:
    resets = reader().optimizer_resets if "optimizer" in settings else {}
    spelt = [spell(name, v) for name, v in {**_with_whole_batch(settings), **resets}.items()]
    if reader().spelling == "flags":  # they can be pasted as they are
        flags = " ".join(each for each in spelt if each.startswith("--"))
        spelt = [*filter(None, [flags]), *(each for each in spelt if not each.startswith("--"))]
    return " and ".join(filter(None, [", ".join(spelt[:-1]), spelt[-1]]))


def sentence(remedy: Remedy, outcome: str = "It would fit") -> str:
    clauses = [f"{outcome} with {_listed(remedy.settings)}"]
    if remedy.host_bytes:
        clauses.append(f"and take {format_size(remedy.host_bytes)} of the host's memory")
    if remedy.idle_share is not None:
        clauses.append(f"but the devices would be idle about {remedy.idle_share:.0%} of the time")
    return ", ".join(clauses) + "."
