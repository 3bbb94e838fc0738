"""`OptimizerState`: an optimizer's settings, step count and buffers on the devices."""

import fnmatch
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._loading.definition import ModelDefinition
from .._util.arguments import number
from .._util.signals import uninterrupted
from .placed_model import PlacedModel

Rate = float | Callable[[int], float]


def matches_no_decay(name: str, pattern: str) -> bool:
    return pattern in name or fnmatch.fnmatchcase(name, pattern)


@dataclass(frozen=True)
class UpdateRule:
    """What distinguishes AdamW, SGD and Adafactor."""

    # The op's name in csrc/graph/ops.h, and its settings.
    op: str
    settings: Mapping[str, float]
    # The parts of its state, from "mean" and "squares", and whether each is factored.
    parts: Mapping[str, bool]
    # Further fields of bs_optimizer.
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def needs_whole_tensors(self) -> bool:
        """Factored state sums over rows and columns, so ZeRO may not cut a matrix."""
        return any(self.parts.values())

    @property
    def workload_name(self) -> str:
        """The value of `Workload.optimizer` that has the same state."""
        return self.op + "-momentum" * ("mean" in self.parts and self.op != "adamw")


class OptimizerState:
    def __init__(
        self,
        rule: UpdateRule,
        lr: Rate,
        weight_decay: float,
        no_decay: Sequence[str],
        max_norm: float,
    ) -> None:
        self.rule, self.lr, self.max_norm = rule, lr, max_norm
        self.weight_decay, self.no_decay = weight_decay, no_decay
        # The serial number among the model's optimizers, which is the same on every rank.
        self.number = 0
        # The core increments the counter during an update, so Ctrl-C cannot separate the two.
        self.step_counter = np.zeros(1, np.int64)
        self.skipped_steps = 0
        # The id of the parameter buffer for each part of the state.
        self.buffer_ids: dict[str, int] = {}
        self._decay_names: list[str] = []
        self._decay = np.zeros(0)

    @property
    def steps(self) -> int:
        return int(self.step_counter[0])

    @property
    def current_lr(self) -> float:
        if self.rule.options.get("relative_step"):
            step = self.steps + 1
            limit = 1e-6 * step if self.rule.options["warmup_init"] else 1e-2
            return min(limit, 1 / math.sqrt(step))
        return number("lr", self.lr(self.steps) if callable(self.lr) else self.lr)

    def settings(self) -> dict[str, Any]:
        """The settings that a checkpoint records, and that all ranks must share."""
        return {
            **({} if callable(self.lr) else {"lr": self.current_lr}),
            "weight_decay": self.weight_decay,
            "max_grad_norm": None if self.max_norm == math.inf else self.max_norm,
            **self.rule.settings,
            **self.rule.options,
        }

    def decay_by_weight(self, definition: ModelDefinition) -> NDArray[np.float64]:
        if self._decay_names != (names := list(definition.shapes)):
            exempt = [any(matches_no_decay(name, each) for each in self.no_decay) for name in names]
            self._decay_names, self._decay = names, np.where(exempt, 0.0, self.weight_decay)
        return self._decay

    def shapes(self, definition: ModelDefinition, part: str) -> dict[str, tuple[int, ...]]:
        """The shape of one part of the state, for each trained weight."""
        shapes = {name: definition.shapes[name] for name in definition.trained}
        if self.rule.parts[part]:
            # Each matrix of a stack has its own rows and columns.
            return {
                name: (math.prod(shape[:-2]) * sum(shape[-2:]),) for name, shape in shapes.items()
            }
        return shapes

    def prepare(self, placed: PlacedModel) -> None:
        """Allocates everything that an update needs."""
        placed.param_buffers.add_masters()
        self.allocate(placed)

    def allocate(self, placed: PlacedModel) -> None:
        """If any rank fails, all free the state, so that a smaller optimizer can still fit."""
        if self.buffer_ids or not self.rule.parts:
            return
        try:
            with placed.placement_options.group.propagating_errors("making the optimizer's state"):
                for part, is_factored in self.rule.parts.items():
                    buffer_id = self.buffer_ids[part] = placed.param_buffers.free_number()
                    placed.param_buffers.add_state(buffer_id, f"{part} {self.number}", is_factored)
        except BaseException:
            self.release(placed)
            raise

    def release(self, placed: PlacedModel) -> None:
        with uninterrupted():
            while self.buffer_ids:
                placed.param_buffers.free_state(self.buffer_ids.popitem()[1])
