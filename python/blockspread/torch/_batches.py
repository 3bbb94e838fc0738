"""The inputs of one call of a module, and what a loss over them is a mean of."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._devices.inputs import IGNORED
from ._nested import replaced


@dataclasses.dataclass(frozen=True)
class Batch:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def entries(self) -> dict[int | str, Any]:
        """Every input, by its position or its name."""
        return dict([*enumerate(self.args), *self.kwargs.items()])

    def by_name(self, names: Sequence[Any]) -> dict[Any, Any]:
        """Every input, given the names of the positional ones."""
        return dict([*zip(names, self.args, strict=True), *self.kwargs.items()])

    def changed(self, change: Callable[[Any], Any]) -> "Batch":
        return Batch(*replaced((self.args, self.kwargs), change))

    def copied(self) -> "Batch":
        """The batch with copies of its tensors, which a model may then change in place."""
        return self.changed(lambda leaf: leaf.clone() if isinstance(leaf, torch.Tensor) else leaf)


@dataclasses.dataclass(frozen=True)
class Counting:
    """What a loss is a mean over, in a form that counts any batch without running the model."""

    # The batch's entry that holds the loss's targets. Without one, the loss is a mean over rows.
    entry: int | str | None = None
    # The columns at the start of each row that are not targets: 1 for a causal language model.
    skipped: int = 0
    # The label that is not counted. It is None unless the targets are class indices.
    ignored: int | None = None
    class_weights: torch.Tensor | None = dataclasses.field(default=None, compare=False)
    # The loss is a sum, so the micro-batches' losses simply add up.
    is_sum: bool = False
    # It is a sum that the user's code took, whose terms may have been divided by their number.
    needs_test: bool = False

    @property
    def by_label(self) -> bool:
        return self.ignored is not None

    def count(self, batch: Batch, rows: int) -> float:
        if self.entry is None:
            return float(rows)
        targets = batch.entries[self.entry]
        targets = targets[..., self.skipped :] if self.skipped else targets
        if self.ignored is None:
            return float(targets.numel())
        return float(count_labels(targets.cpu(), self.ignored, self.class_weights))


def count_labels(labels: torch.Tensor, ignored: int, weights: torch.Tensor | None) -> torch.Tensor:
    """The divisor of a mean cross-entropy. It makes the host wait for no GPU."""
    is_counted = labels != ignored
    if weights is None:
        return is_counted.sum()
    return (weights.detach().to(labels.device)[labels.long() * is_counted] * is_counted).sum()


def guess_counting(module: torch.nn.Module, batch: Batch) -> Counting:
    """transformers' convention, for a loss that does not show what it counts."""
    labels = batch.kwargs.get("labels")
    if not isinstance(labels, torch.Tensor) or labels.is_floating_point():
        return Counting()
    config = getattr(module, "config", None)
    generates = callable(getattr(module, "can_generate", None)) and module.can_generate()
    is_causal = generates and not getattr(config, "is_encoder_decoder", False)
    return Counting("labels", int(is_causal and labels.ndim > 1), IGNORED)
