"""Pipelined steps for transformers' Trainer."""

from typing import Any

import torch

from . import _step
from ._batches import Batch


class PipelinedTrainerMixin:
    """Makes `Trainer` or `Seq2SeqTrainer` take each step with `bs.forward_backward`.

    Each micro-batch goes through `compute_loss`, which must give a mean. `micro_batches` and
    `schedule` are attributes that a subclass or an instance may set.

    >>> class Pipelined(PipelinedTrainerMixin, transformers.Trainer):
    ...     micro_batches = 8
    >>> Pipelined(model=bs.spread_on_devices(module), args=args, train_dataset=data).train()
    """

    micro_batches: int | None = None
    schedule: str = "auto"

    def training_step(
        self: Any, model: torch.nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None
    ) -> torch.Tensor:
        if self.args.world_size > 1:
            raise ValueError(
                "PipelinedTrainerMixin is for one process, whose devices the model spans"
            )
        model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        steps = getattr(
            self, "current_gradient_accumulation_steps", self.args.gradient_accumulation_steps
        )
        scaler = self.accelerator.scaler

        def compute(part: Batch) -> tuple[torch.Tensor, Any]:
            with self.compute_loss_context_manager():
                return self.compute_loss(model, dict(part.kwargs), return_outputs=True)

        output = _step.run(
            model,
            Batch((), dict(self._prepare_inputs(inputs))),
            compute,
            micro_batches=self.micro_batches,
            schedule=self.schedule,
            scale=scaler and scaler.scale,
            num_items_in_batch=num_items_in_batch,
            accumulated=steps,
        )
        return torch.as_tensor(output.loss).to(self.args.device)
