"""Runs a batch through the pipeline: forward, or forward and backward."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .._core import TraceDetail
from .._devices.inputs import IGNORED
from .._loading import quantization
from .._placement.workload import SCHEDULES
from .._util.arguments import choice, integer, number
from . import global_batch, rebalancing, tracing
from .batches import Batch, LossOptions, warn_of_left_padding
from .outputs import Output, make_output
from .placed_model import PlacedModel
from .state import ModelState

# The core's arguments that must be equal on all ranks.
_SHARED_ARGUMENTS = ("schedule", "micro_batches", "dropout", "routers", "loss")


@dataclass(frozen=True)
class Step:
    """One call of `forward` or `forward_backward`."""

    batch: Batch
    loss: LossOptions
    micro_batches: int | None
    schedule: str = "auto"
    backward: bool = False
    returns_logits: bool = False
    returns_last_hidden: bool = True
    returns_hidden_states: bool = False
    # `output_router_logits`; None leaves it to the config.
    balances: bool | None = None
    # `router_aux_loss_coef`; None leaves it to the config.
    balance_weight: float | None = None
    # For `score`: dropout is off.
    only_scores: bool = False

    @property
    def keeps_last_hidden(self) -> bool:
        return bool(self.returns_last_hidden or self.returns_hidden_states)

    def has_dropout(self, state: ModelState) -> bool:
        return state.is_training and not self.only_scores


def _check(state: ModelState, step: Step) -> None:
    family = state.definition.family
    if step.has_dropout(state) and (field := family.untrainable_by):
        zeros = ", ".join(f"{each!r}: 0" for each in family.untrainable_fields())
        raise ValueError(
            f"{field} is {family.text_config[field]}, which blockspread does not compute in "
            f"training mode. Call eval(), or load the model with config={{**model.config, {zeros}}}"
        )
    has_logits = step.returns_logits and family.classes
    if not (step.keeps_last_hidden or has_logits) and step.batch.labels is None:
        raise ValueError(
            "with return_hidden_state=False, a call without labels or logits would return nothing"
        )
    if step.balances and not (family.experts and family.task == "causal-lm"):
        raise ValueError("output_router_logits is for a language model that has experts")
    if step.batch.targets is not None and (step.loss.label_smoothing or step.loss.z_loss):
        raise ValueError("label_smoothing and z_loss are for labels that each name one class")


def _core_arguments(state: ModelState, step: Step) -> dict[str, Any]:
    _check(state, step)
    runs_base = state.runs_base()
    if runs_base and step.backward:
        raise ValueError(
            "forward_backward cannot run inside disable_adapter(), since the base model has "
            "nothing to train; call it after the block"
        )
    balances = state.definition.family.balances if step.balances is None else step.balances
    count = 0 if step.micro_batches is None else integer("micro_batches", step.micro_batches, 1)
    return {
        "batch": step.batch.arrays(),
        "schedule": SCHEDULES[choice("schedule", step.schedule, list(SCHEDULES))],
        "micro_batches": min(count, 2**31),
        "backward": step.backward,
        "logits": step.returns_logits,
        "hidden": step.keeps_last_hidden,
        "states": step.returns_hidden_states,
        "routers": bool(balances),
        "loss": int(step.batch.loss),
        "dropout": step.has_dropout(state),
        "without_adapters": runs_base,
        "seed": state.dropout.step_seed(),
        "label_smoothing": step.loss.label_smoothing,
        "z_loss": step.loss.z_loss,
    }


def _describe_workload(state: ModelState, step: Step) -> dict[str, Any]:
    """Returns the step as a `Workload`'s fields."""
    source_ids, (rows, length) = step.batch.source_ids, step.batch.target_ids.shape
    optimizers = [optimizer.rule.workload_name for optimizer in state.optimizers] or ["adamw"]
    return {
        "batch_size": rows,
        "seq_len": length if source_ids is None else source_ids.shape[1],
        "target_len": length,
        "optimizer": optimizers[0] if step.backward else None,
        "micro_batches": step.micro_batches,
        "schedule": step.schedule,
    }


def _prepare_optimizers(state: ModelState, placed: PlacedModel) -> None:
    """Allocates the state of the optimizers that are still alive on every rank."""
    alive = {optimizer.number: optimizer for optimizer in state.optimizers}
    for key in sorted(set.intersection(*state.group.all_gather("forward_backward", set(alive)))):
        alive[key].prepare(placed)


def _execute(
    state: ModelState, placed: PlacedModel, step: Step, arguments: dict[str, Any]
) -> Output:
    group, loss, labels = state.group, step.loss, step.batch.labels
    family = state.definition.family
    shift = int(family.task == "causal-lm")  # no position predicts the first label
    has_gradients = placed.core.has_gradients()
    balance_weight = family.balance_weight
    if step.balance_weight is not None:
        balance_weight = number("router_aux_loss_coef", step.balance_weight)

    same = {name: arguments[name] for name in _SHARED_ARGUMENTS} | loss.settings() | placed.identity
    same |= {"return_logits": step.returns_logits, "router_aux_loss_coef": balance_weight}
    same |= {"output_hidden_states": step.returns_hidden_states}
    same |= {"return_hidden_state": step.keeps_last_hidden}
    same |= {"being inside disable_adapter()": arguments["without_adapters"]}
    same |= {"having labels": labels is not None, "having gradients": has_gradients}
    joined = global_batch.join(
        group,
        "forward_backward" if step.backward else "score" if step.only_scores else "forward",
        step.batch,
        seed=arguments["seed"],
        labels=0 if labels is None else int((labels[:, shift:] != IGNORED).sum()),
        same=same,
    )
    arguments["seed"] = joined.seed
    scale = 0.0 if labels is None else loss.scale(joined.labels, is_global=group.data > 1)

    # Do this first, so that the core chooses micro-batches for the memory that is really left.
    if step.backward and placed.placement_options.workload:
        _prepare_optimizers(state, placed)
    loss_scale = state.loss_scale.for_backward(has_gradients)
    is_timed = step.backward and rebalancing.wants_times(placed)
    detail = tracing.detail(placed)
    spans, losses, balance_loss, *results = placed.core.step(
        **arguments,
        gradient_scale=scale * loss_scale,
        balance_scale=balance_weight * loss_scale,
        output_device=placed.output_index,
        trace=TraceDetail.OPS if is_timed else detail,
        explain=False,
        first_sample=joined.rows_before,
        leaves_results=placed.placement_options.leaves_results
        and not (step.returns_hidden_states or arguments["routers"]),
    )
    passes, ops = spans
    tracing.record_call(placed, (passes, ops if detail == TraceDetail.OPS else []))

    total, count = None, None
    if labels is not None:
        losses = (
            losses[:, 0] if family.task == "sequence-classification" else np.roll(losses, shift, 1)
        )
        losses = global_batch.join_losses(group, losses, each=loss.reduction == "none")
        reduced = loss.reduce(losses, scale, plus=balance_weight * balance_loss)
        total, count = placed.deliver_from_host(reduced), joined.labels
    aux_loss = (
        placed.deliver_from_host(np.asarray(balance_loss, np.float32))
        if arguments["routers"]
        else None
    )
    if step.backward:
        rebalancing.note_step(state, step.batch, ops)
    return make_output(
        total, count, aux_loss, [(kind, placed.deliver(raw)) for kind, raw in results]
    )


def run(state: ModelState, step: Step) -> Output:
    with state.lock:
        arguments = _core_arguments(state, step)
        warn_of_left_padding(state.definition.family, step.batch)
        if step.backward:
            quantization.check_trainable(state.definition)
        if step.backward and not state.definition.trained:
            raise ValueError("every weight is frozen; call unfreeze() or add_lora() first")
        workload = _describe_workload(state, step)
        if step.backward:
            state.last_workload = workload
            rebalancing.rebalance_if_due(state)
        with (
            state.on_devices() as placed,
            placed.param_buffers.adding_a_batch(),
            state.advising(placed, workload),
            placed.running(),
        ):
            output = _execute(state, placed, step, arguments)
        state.dropout.steps += arguments["dropout"]
        return output


def explain(state: ModelState, step: Step) -> str:
    """Returns the step's op list, schedule and memory plan, and runs nothing."""
    arguments = _core_arguments(state, step)
    with state.on_devices() as placed:
        same = placed.identity | {name: arguments[name] for name in _SHARED_ARGUMENTS}
        global_batch.join(state.group, "explain", step.batch, seed=0, same=same)
        return str(
            placed.core.step(
                **arguments,
                gradient_scale=1.0,
                balance_scale=1.0,
                output_device=placed.output_index,
                trace=TraceDetail.NOTHING,
                explain=True,
            )
        )
