"""Estimates the bytes that each unit of a module needs for a workload."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..._placement.workload import OPTIMIZERS, SCHEDULES, Workload
from ..._util.arguments import listing
from . import _dry_run, _meta, _quantized
from ._cost_model import CostModel, Demand, Step, Unit
from ._dry_run import Activations

_FLOAT32_BYTES = 4


def _optimizer_bytes(weight: torch.Tensor, optimizer: str) -> int:
    """PyTorch's optimizers keep their state in the weight's dtype."""
    op, has_mean = OPTIMIZERS[optimizer]
    size = _quantized.stored_bytes(weight) * (has_mean + (op == "adamw"))
    if op != "adafactor":
        return size
    if weight.ndim < 2:
        return size + _FLOAT32_BYTES * weight.numel()
    return size + _FLOAT32_BYTES * weight.shape[:-2].numel() * sum(weight.shape[-2:])


def _by_widths(modules: list[nn.Module], tokens: int, trains: bool) -> Activations:
    """A rough guess: each matrix keeps its input and its output, for each token."""
    widths = [
        (layer.in_features + layer.out_features) * _FLOAT32_BYTES
        if isinstance(layer, _meta.QuantizedLinear)
        else sum(sorted(weight.shape)[-2:]) * weight.element_size()
        for module in modules
        for layer in module.modules()
        if not isinstance(layer, nn.Embedding)
        for weight in (*layer.parameters(False), *layer.buffers(False))
        if isinstance(layer, _meta.QuantizedLinear) or weight.ndim > 1
    ] or [0]
    return Activations(
        tokens * sum(widths) * trains, 2 * tokens * max(widths), tokens * min(widths) / 2
    )


class Demands:
    """A meta copy of a module, prepared for a workload, and what its units need.

    It also serves workloads that differ in their rows, optimizer or checkpointing.
    """

    def __init__(
        self, cost_model: CostModel, copy: nn.Module, workload: Workload, sample: Any, on_gpus: bool
    ) -> None:
        self._workload, self._sample, self._on_gpus = workload, sample, on_gpus
        self.checkpoints = any(vars(m).get("gradient_checkpointing") for m in copy.modules())
        self.assumptions: list[str] = []
        if workload.lora_rank and not workload.lora_target_modules and not _meta.has_adapters(copy):
            self.assumptions.append("LoRA is taken to adapt every linear layer of the blocks.")
        _meta.prepare(copy, workload, cost_model.block_names)
        self.cost_model = cost_model.of_copy(copy)
        self._runs: dict[tuple[bool, bool], Mapping[str, Activations]] = {}

    def of_state(self, optimizer: str | None) -> list[Demand]:
        """Each unit's weights, gradients and optimizer state. This needs no dry run."""

        def demand(unit: Unit) -> Demand:
            weights = sum(map(_quantized.stored_bytes, unit.tensors))
            if optimizer is None:
                return Demand(weights)
            trained = [tensor for tensor in unit.tensors if tensor.requires_grad]
            sizes = list(map(_quantized.stored_bytes, trained))
            state = sum(_optimizer_bytes(tensor, optimizer) for tensor in trained)
            # Autograd makes each gradient whole before it adds it to `.grad`.
            return Demand(weights, sum(sizes), state, working=max(sizes, default=0))

        return [demand(unit) for unit in self.cost_model.all]

    def activations(self, *, trains: bool, generates: bool) -> Mapping[str, Activations]:
        """Each unit's bytes for one row, in running order."""
        if (key := (trains, generates)) not in self._runs:
            self._runs[key] = self._run(trains, generates)
        return self._runs[key]

    def _run(self, trains: bool, generates: bool) -> Mapping[str, Activations]:
        work, cost_model = self._workload, self.cost_model
        target = work.max_new_tokens if generates else work.target_len or work.seq_len
        try:
            if self._sample is None:
                inputs, rows = (
                    _dry_run.token_inputs(cost_model.root, work.seq_len, target, generates),
                    1,
                )
            else:
                inputs, rows = _dry_run.inputs_of(self._sample), _dry_run.rows_in(self._sample)
            found = _dry_run.run(cost_model, inputs, rows, trains=trains, on_gpus=self._on_gpus)
        except Exception as error:  # the model's own code may raise anything
            reason = str(error).partition("\n")[0][:120].rstrip(".")
            self._assume(
                "Activations are a rough guess from the sizes of the matrices, because the module "
                f"did not run on the meta device ({reason})."
                + " Pass sample=, a batch of its inputs."
                * (self._sample is None)
            )
            return {
                unit.name: _by_widths(cost_model.modules_of(unit), work.seq_len, trains)
                for unit in cost_model.all
            }
        if idle := [u.name for u in cost_model.all if u.kind == "block" and u.name not in found]:
            self._assume(
                f"No activations are counted for {listing(idle, 3)}, which did not run. Pass "
                "sample=, a batch of the inputs that reach them."
            )
        return found

    def _assume(self, sentence: str) -> None:
        self.assumptions += [sentence] * (sentence not in self.assumptions)

    def of_workload(self, workload: Workload, step: Step) -> list[Demand]:
        demands = self.of_state(workload.optimizer)
        if workload.optimizer or not workload.max_new_tokens:
            demands = self._with_calls(demands, workload, step)
        return self._with_generation(demands, workload) if workload.max_new_tokens else demands

    def _with_calls(self, demands: list[Demand], workload: Workload, step: Step) -> list[Demand]:
        trains, rows = workload.optimizer is not None, -(-workload.batch_size // step[0])
        found = self.activations(trains=trains, generates=False)
        checkpoints = trains and (workload.gradient_checkpointing or self.checkpoints)
        joins = step[0] > 1 and step[1] == SCHEDULES["gpipe"]

        def added(unit: Unit, demand: Demand) -> Demand:
            kept, working, returned = found.get(unit.name, Activations())
            if checkpoints and unit.kind == "block":
                kept, working = returned, kept + working
            # A split call joins its micro-batches' results, and the loss then sees them whole.
            if joins and not trains:
                kept *= 2
            elif joins and unit.kind == "head":
                kept, working = kept + returned, working * step[0]
            working = demand.working + round(rows * working)
            return demand._replace(kept=round(rows * kept), working=working)

        return list(map(added, self.cost_model.all, demands))

    def _with_generation(self, demands: list[Demand], workload: Workload) -> list[Demand]:
        """A decoder alone is run on its prompt, and one with a source on all its new tokens."""
        found = self.activations(trains=False, generates=True)
        rows, new = workload.batch_size * workload.num_beams, workload.max_new_tokens
        has_source = _dry_run.has_source(self.cost_model.root)
        cache_growth, logits_share = (1, 1 / new) if has_source else (1 + new / workload.seq_len, 1)

        def added(unit: Unit, demand: Demand) -> Demand:
            kept, working, _ = found.get(unit.name, Activations())
            kept *= logits_share if unit.kind == "head" else cache_growth
            working = max(demand.working, round(rows * working))
            return demand._replace(lasting=round(rows * kept), working=working)

        return list(map(added, self.cost_model.all, demands))
