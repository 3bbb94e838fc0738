"""One optimizer step, and reading and clearing the gradients that it uses."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._core import NO_BUFFER
from .._loading import lora
from .._util.signals import uninterrupted
from ..errors import warn
from . import tracing
from .buffers import GRADIENTS
from .optimizer import OptimizerState
from .state import ModelState


def read_gradients(state: ModelState) -> dict[str, NDArray[np.float32]]:
    with state.on_devices() as placed, state.group.propagating_errors("grads"):
        same = {**placed.identity, "having gradients": placed.core.has_gradients()}
        state.group.barrier("grads", same)
        placed.core.sum_gradients()
        arrays = {
            name: placed.param_buffers.read(name, GRADIENTS) for name in state.definition.trained
        }
        for array in arrays.values():
            array /= state.loss_scale.in_gradients
        return arrays


def zero_gradients(state: ModelState) -> None:
    with state.locked():
        if state.placed:
            state.placed.core.zero_grad()


def apply(state: ModelState, optimizer: OptimizerState, read_lr: Callable[[], float]) -> float:
    """Returns the gradients' norm. `read_lr` may run the user's code, and so may raise."""
    rule, loss_scale = optimizer.rule, state.loss_scale
    with (
        state.group.propagating_errors("optimizer.step"),
        state.on_devices() as placed,
        state.advising(placed, state.last_workload | {"optimizer": rule.workload_name}),
        placed.running(),
    ):
        lr, has_gradients = read_lr(), placed.core.has_gradients()
        same: dict[str, Any] = {
            **placed.identity,
            "the optimizer's serial number": optimizer.number,
        }
        same |= {"kind": rule.op, "steps": optimizer.steps, "lr": lr}
        same |= {"no_decay": optimizer.no_decay, "having gradients": has_gradients}
        state.group.barrier("optimizer.step", same | optimizer.settings())
        if not has_gradients:
            return 0.0
        optimizer.prepare(placed)
        lora.note_update(state.definition)
        state.definition.unchanged.difference_update(state.definition.trained)
        settings = {"gradient_scale": 1.0, **rule.settings, "step_size": lr}
        settings["gradient_scale"] /= loss_scale.in_gradients
        detail = tracing.detail(placed)
        with uninterrupted():
            norm, spans = placed.core.update(
                op=rule.op,
                settings=settings,
                max_norm=optimizer.max_norm,
                weight_decay=optimizer.decay_by_weight(state.definition),
                steps=optimizer.step_counter,
                param_buffers=(
                    optimizer.buffer_ids.get("mean", NO_BUFFER),
                    optimizer.buffer_ids.get("squares", NO_BUFFER),
                ),
                trace=detail,
                **rule.options,
            )
            loss_scale.adjust(math.isfinite(norm))
            optimizer.skipped_steps += not math.isfinite(norm)
        tracing.record_call(placed, spans)
    if not math.isfinite(norm):
        rescaled = f", and the loss scale lowered to {loss_scale.scale:g}" * loss_scale.is_dynamic
        warn(f"the gradients' norm is {norm}, so this update was skipped{rescaled}")
    return norm
