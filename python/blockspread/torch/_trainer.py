"""Pipelined steps for transformers' Trainer."""

from collections.abc import Iterator
from typing import Any

import torch

from .._util.signals import scope
from ..errors import warn
from . import _compiled, _hooks, _spreading, _step
from ._batches import Batch
from ._pipeline import _loss_functions, _pipelining
from ._pipeline._selftest import Function


class PipelinedTrainerMixin:
    """Pipelines the training and evaluation of a `Trainer`, or of any subclass such as TRL's.

    Where the loss is the model's own and a known mean, a step is taken as by `bs.forward_backward`.
    Otherwise the trainer takes its own step, in which each call of the model is pipelined.
    `micro_batches`, `schedule` and `split` are attributes that a subclass or an instance may set.

    >>> class Pipelined(PipelinedTrainerMixin, transformers.Trainer):
    ...     micro_batches = 8
    >>> Pipelined(model=bs.spread_on_devices(module), args=args, train_dataset=data).train()
    """

    micro_batches: int | None = None
    schedule: str = "auto"
    split: Any = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        earlier = cls.__mro__[: cls.__mro__.index(PipelinedTrainerMixin)]
        if any(each.__module__ == "transformers.trainer" for each in earlier):
            warn(
                f"{cls.__name__} is not pipelined, because the trainer comes before "
                "PipelinedTrainerMixin in its bases. Put the mixin first"
            )

    @scope
    def _pipelining(self: Any, model: torch.nn.Module) -> Iterator[None]:
        layout = _spreading.ensure_spread(model)
        options = _pipelining.for_step(layout, self.micro_batches, self.split, self.schedule)
        blocks = _hooks.blocks_in(model, layout)
        with _compiled.in_pipeline(model, blocks), _hooks.pipelined(layout, options):
            yield

    def _uses_the_models_loss(self: Any) -> bool:
        """Whether the step is the plain one. Other code must see whole batches, and only once."""
        from transformers import Trainer

        later = super(PipelinedTrainerMixin, type(self))
        return (
            getattr(self.compute_loss, "__func__", None) is Trainer.compute_loss
            and later.training_step is Trainer.training_step  # type: ignore[attr-defined]
            and self.compute_loss_func is None
            and self.label_smoother is None
        )

    def _lean_step(
        self: Any, model: torch.nn.Module, inputs: dict[str, Any], num_items_in_batch: Any
    ) -> Any:
        model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()

        def compute(part: Batch) -> torch.Tensor:
            with self.compute_loss_context_manager():
                return _loss_functions.checked(self.compute_loss(model, dict(part.kwargs)))

        call = _step.split_step(
            Function(compute, PipelinedTrainerMixin, model, _spreading.ensure_spread(model)),
            Batch((), dict(self._prepare_inputs(inputs))),
            micro_batches=self.micro_batches,
            schedule=self.schedule,
            split=self.split,
        )
        batches = getattr(
            self, "current_gradient_accumulation_steps", self.args.gradient_accumulation_steps
        )
        total = _step.total_of(num_items_in_batch)
        scaling = _step.Scaling(total, batches, self.accelerator.scaler)
        return _step.lean_step(call, scaling, self.schedule)

    def training_step(
        self: Any, model: torch.nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None
    ) -> torch.Tensor:
        if self.args.world_size > 1:
            raise ValueError(
                "PipelinedTrainerMixin is for one process, whose devices the model spans"
            )
        if self._uses_the_models_loss():
            output = self._lean_step(model, inputs, num_items_in_batch)
            if output is not None:
                return output.loss.to(self.args.device)
        with self._pipelining(model):
            return super().training_step(model, inputs, num_items_in_batch)  # type: ignore[misc]

    def prediction_step(self: Any, model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        with self._pipelining(model):
            return super().prediction_step(model, *args, **kwargs)  # type: ignore[misc]
