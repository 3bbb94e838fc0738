"""A run's progress, which `fit` keeps in a checkpoint beside the model and the optimizer."""

import base64
import contextlib
import dataclasses
import datetime
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._checkpoint import manifests
from ..errors import CheckpointError, warn
from .options import DEFAULTS, SPECS, Options

# Raise this when a field changes its meaning, or when the same options give other batches.
_VERSION = 1
# The fields that the first release did not save.
_LATER_FIELDS = (
    "model_folder",
    "evaluation",
    "ranked_from",
    "figures",
    "reference_scores",
    "started",
)


@dataclass
class State:
    # A resumed run must have the same options and data.
    options: dict[str, Any]
    data: dict[str, Any]
    total_steps: int
    # The batches and their dropout follow from the step alone.
    step: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)
    # The losses and norms of the updates since the history's last entry, and the last learning
    # rate.
    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)
    rate: float = 0.0
    # Likewise, the objective's other figures.
    figures: dict[str, list[float]] = field(default_factory=dict)
    tokens: int = 0
    seconds: float = 0.0
    # When the run was first started, in ISO format.
    started: str = ""
    # Where the model was loaded from, if that was a folder.
    model_folder: str = ""
    # What the metrics depend on besides the weights, and the first entry of the history since that
    # last changed. Earlier evaluations cannot be compared with later ones.
    evaluation: dict[str, Any] = field(default_factory=dict)
    ranked_from: int = 0
    # For DPO: the log-likelihoods under the reference model. They are saved as base64.
    reference_scores: NDArray[np.float64] = field(default_factory=lambda: np.empty(0))

    def to_extra(self) -> dict[str, Any]:
        scores = base64.b64encode(self.reference_scores.astype("<f8").tobytes()).decode()
        return {"fit": {"version": _VERSION, **for_json(vars(self)), "reference_scores": scores}}

    def follows(self, earlier: "State") -> bool:
        """Whether this run has been in the state `earlier`."""
        history = for_json(self.history[: len(earlier.history)])
        same = (self.options, self.data, history)
        return same == (earlier.options, earlier.data, for_json(earlier.history))

    def continuing(self, saved: "State", path: Path) -> "State":
        """The state in which this new run goes on from `saved`, if it may."""
        self._check_continues(saved, path)
        is_comparable = saved.evaluation in ({}, self.evaluation)
        return dataclasses.replace(
            saved,
            total_steps=self.total_steps,
            model_folder=self.model_folder,
            evaluation=self.evaluation,
            ranked_from=saved.ranked_from if is_comparable else len(saved.history),
        )

    def _check_continues(self, saved: "State", path: Path) -> None:
        before = {**DEFAULTS, **saved.options}  # an option may be newer than the checkpoint
        changed = [
            f"{name} was {before.get(name)!r} and is now {value!r}"
            for name, value in self.options.items()
            if before.get(name) != value
        ]
        if saved.data != self.data:
            rows = saved.data["rows"], self.data["rows"]
            how = f"had {rows[0]} rows and now has {rows[1]}"
            what = "training or evaluation" if "eval_sha256" in self.data else "training"
            changed.append(
                f"the {what} data {'has other tokens' if rows[0] == rows[1] else how} (the "
                "file, the tokenizer or an option about them has changed)"
            )
        if changed:
            raise ValueError(
                f"{path} is from another run: {'; '.join(changed)}. To start a new run from a "
                "trained model, pass its folder as the model"
            )
        if saved.step > self.total_steps:
            raise ValueError(f"{path} is beyond this run's last step, which is {self.total_steps}")
        depends = self.options["lr_scheduler_type"] != "constant" or self.options["warmup_ratio"]
        if saved.total_steps != self.total_steps and depends:
            warn(
                f"{path} was to run for {saved.total_steps} steps; the learning rate now follows "
                f"the schedule for {self.total_steps}"
            )


def binding_options(options: Options, dtype: str) -> dict[str, Any]:
    """The options that a resumed run must keep.

    Only the rows per update count, so that the batch size can be lowered after memory runs out.
    """
    marked = {name: getattr(options, name) for name, spec in SPECS.items() if spec.binding}
    size = {"batch_size * gradient_accumulation_steps": options.update_size}
    return {**marked, **size, "dtype": dtype}


def for_json(value: Any) -> Any:
    """JSON has no infinity or NaN, so they become None."""
    if isinstance(value, Mapping):
        return {key: for_json(each) for key, each in value.items()}
    if isinstance(value, list):
        return [for_json(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def to_json(value: Any) -> str:
    return json.dumps(for_json(value), indent=2, allow_nan=False)


def _is_entry(entry: Any) -> bool:
    has_step = isinstance(entry, dict) and isinstance(entry.get("step"), int)
    return has_step and all(isinstance(each, int | float | None) for each in entry.values())


def _is_sound(name: str, value: Any) -> bool:
    """Whether a field of the right type also holds what a run needs."""
    if name == "history":
        return all(map(_is_entry, value))
    if name in ("losses", "norms"):
        return all(isinstance(each, float) for each in value)
    if name == "started" and value:
        with contextlib.suppress(ValueError):
            return bool(datetime.datetime.fromisoformat(value))
        return False
    if name == "figures":
        return all(isinstance(each, list) and _is_sound("losses", each) for each in value.values())
    if name == "data":
        return "rows" in value
    return not isinstance(value, int) or 0 <= value < 2**63


def read_state(checkpoint: Path) -> State:
    """Reads `fit`'s state from a checkpoint's manifest, and no weights."""
    extra = manifests.read(checkpoint).get("extra")
    saved = extra.get("fit") if isinstance(extra, dict) else None
    if not isinstance(saved, dict):
        raise CheckpointError(f"{checkpoint} was not saved by fit, so it has no place in the data")
    if (version := saved.pop("version", None)) != _VERSION:
        raise CheckpointError(
            f"{checkpoint} has version {version} of fit's state, but this blockspread reads "
            f"version {_VERSION}; resume with the blockspread that saved it"
        )
    if "reference_scores" in saved:
        with contextlib.suppress(TypeError, ValueError):  # which the check below reports
            scores = base64.b64decode(saved["reference_scores"])
            saved["reference_scores"] = np.frombuffer(scores, "<f8")
    blank = State({}, {}, 0)
    saved = {name: getattr(blank, name) for name in _LATER_FIELDS} | saved
    for each in dataclasses.fields(State):
        value = saved.get(each.name)
        if not isinstance(value, type(getattr(blank, each.name))) or not _is_sound(
            each.name, value
        ):
            raise manifests.DamagedError(
                f"{checkpoint} is damaged: fit's {each.name!r} is missing or wrong"
            )
    state = State(**{each.name: saved[each.name] for each in dataclasses.fields(State)})
    state.history = [
        {name: math.nan if value is None else value for name, value in entry.items()}
        for entry in state.history
    ]
    return state
