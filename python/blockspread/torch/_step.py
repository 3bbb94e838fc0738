"""A pipelined training step of a PyTorch module.

If the loss is a known mean or sum, each micro-batch's weight in it is known at the start. Its
backward pass can then follow its forward pass at once, and a stage holds few activations. Any other
loss is computed on the whole batch, by `_pipelining`.
"""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._runtime.outputs import Output
from .._util.arguments import number
from ..errors import warn
from . import _offloading, _spreading
from ._batches import Batch, Counting, guess_counting
from ._hooks import Call
from ._nested import as_tensor
from ._pipeline import _attributes, _formulas, _loss_functions, _pipelining
from ._pipeline._accumulation import GradientGuard
from ._pipeline._attributes import Attribute
from ._pipeline._formulas import Tracer
from ._pipeline._joining import Mismatch
from ._pipeline._micro_batches import MicroBatch, Pipeline
from ._pipeline._selftest import Function
from ._pipeline._split_call import SplitCall, as_batch


@dataclasses.dataclass(frozen=True)
class Scaling:
    """What a batch's loss is multiplied by."""

    # The count that replaces the batch's own, to accumulate gradients over several batches.
    total: float | None = None
    # The number of batches in an update, for a `Trainer`. They count equally, unless the loss is a
    # mean over labels, which is all that a `Trainer`'s total counts.
    batches: int | None = None
    grad_scaler: Any = None

    def shares(self, counting: Counting, counts: Sequence[float]) -> list[float]:
        total = self.total if counting.by_label or self.batches is None else None
        own = [1 if counting.is_sum else each / (total or sum(counts) or 1) for each in counts]
        return [each / (1 if total else self.batches or 1) for each in own]

    def backward(self, loss: Tensor, share: float) -> Tensor:
        """Runs the backward pass of a share of the loss, and returns that share."""
        loss = loss.to(torch.promote_types(loss.dtype, torch.float32)) * share
        (self.grad_scaler.scale(loss) if self.grad_scaler else loss).backward()
        return loss.detach()


def _given_weights(loss_weight: Any, call: SplitCall) -> list[float]:
    if callable(loss_weight):
        weights = [float(loss_weight(part.kwargs)) for part in call.parts]
    else:
        by_row = torch.as_tensor(as_tensor(loss_weight)).detach().cpu().double()
        if by_row.ndim == 0 or len(by_row) != sum(call.row_counts):
            raise ValueError(
                "loss_weight must be a function, or have an entry for each of the "
                f"{sum(call.row_counts)} rows, but its shape is {tuple(by_row.shape)}"
            )
        weights = [float(each.sum()) for each in by_row.split(call.row_counts)]
    if not np.isfinite(weights).all() or min(weights) < 0:
        raise ValueError(f"loss_weight must be finite and not negative, but gives {weights}")
    return weights


def _counts(counting: Counting, call: SplitCall) -> list[float]:
    """Each micro-batch's labels, or else its share of the rows."""
    counts = list(map(counting.count, call.parts, call.row_counts))
    scale = 1 if counting.by_label else sum(call.row_counts) / (sum(counts) or 1)
    return [count * scale for count in counts]


def _output(loss: Tensor, counting: Counting, counts: Sequence[float]) -> Output:
    return Output(loss=loss, num_tokens=round(sum(counts)) if counting.by_label else None)


class _LeanStep:
    """Runs each micro-batch's backward pass as soon as the schedule allows.

    `settle` gets what the first loss shows of its counting, before any backward pass, and returns
    the counting to use.
    """

    def __init__(
        self,
        call: SplitCall,
        scaling: Scaling,
        weights: list[float] | None,
        settle: Callable[[Counting | None], Counting],
    ) -> None:
        self._call, self._scaling, self._settle = call, scaling, settle
        self._weights = weights
        self._counting, self._counts, self._shares = Counting(), [0.0], [0.0]
        self._seen: dict[int, Counting | None] = {}
        self._losses: dict[int, Tensor] = {}
        # If this is not None, it gets the attributes in which each micro-batch stores a tensor.
        self._stored: list[set[Attribute]] | None = None

    def _learn(self, counting: Counting | None) -> None:
        """Finds the weights from the first micro-batch, whose loss comes first."""
        if self._weights is None:
            self._counting = self._settle(counting)
            self._counts = _counts(self._counting, self._call)
        else:
            self._counts = self._weights
        self._shares = self._scaling.shares(self._counting, self._counts)

    def _run_one(self, micro_batch: MicroBatch) -> None:
        index, module = micro_batch.index, self._call.module
        before = {} if self._stored is None else _attributes.snapshot(module)
        with micro_batch.forward() as own:
            part = self._call.part(index, own)
            with Tracer(part) as tracer:
                loss = self._call.function.run(part)
            self._seen[index] = _formulas.counting_of(tracer.with_formulas(loss))
        if self._stored is not None:
            self._stored.append(set(_attributes.tensors_set(module, before)))
        del own, tracer, part, before
        if index == 0:
            self._learn(self._seen[0])
        with micro_batch.backward():
            # The mean of no labels is NaN, which no weight would make zero.
            if self._counts[index] > 0:
                self._losses[index] = self._scaling.backward(loss, self._shares[index])

    def run(self, schedule: str, attributes: Collection[Attribute] = ()) -> Output:
        call = self._call
        # Zero-bubble takes more memory, and nothing tells whether a GPU has enough to spare.
        is_on_cpus = all(device.type == "cpu" for device in call.layout.devices)
        if schedule == "auto" and len(call.parts) > 1 and is_on_cpus:
            schedule = "zero-bubble"
        if _offloading.is_offloaded(call.module):  # accelerate's hooks serve one thread at a time
            schedule = "naive"
        pipeline = Pipeline(call.module, call.layout, len(call.parts), schedule, attributes)
        guard = GradientGuard(call.module.parameters() if call.leaves else ())
        # An input may come from the module's own weights, as inputs_embeds does.
        with guard.watching(lambda: pipeline.has_begun_backward):
            pipeline.run(self._run_one)
            if pairs := [(own, leaf.grad) for own, leaf in call.leaves if leaf.grad is not None]:
                torch.autograd.backward(*zip(*pairs, strict=True))
        if not self._losses:
            warn("no label in this batch is counted, so its loss and its gradients are zero")
        elif self._weights is None and len({self._seen[i] for i in (0, *self._losses)}) > 1:
            warn(
                f"{type(call.module).__name__} computed its loss in another way for some "
                "micro-batches, but all were weighted as the first one's asks. Pass loss_weight=, "
                "or micro_batches=1 for the whole batch's result"
            )
        losses = [self._losses[index] for index in sorted(self._losses)]
        loss = torch.stack(losses).sum() if losses else torch.zeros(())
        return _output(Call(call.layout).hand_over(loss), self._counting, self._counts)

    def run_untested(self, schedule: str) -> Output:
        """Like `run`, where no self-test has found the attributes that threads must not share.

        The first step of each kind finds them itself, by running one micro-batch at a time.
        """
        call = self._call
        call.check_batch_norm()
        if len(call.parts) == 1 or call.notes.attributes is not None:
            return self.run(schedule, call.notes.attributes or ())
        self._stored = []
        output = self.run("naive")
        call.notes.attributes = [at for at in set.intersection(*self._stored) if not at.is_entry]
        return output


def _require(counting: Counting | None) -> Counting:
    if counting is None:
        raise Mismatch
    return counting


def lean_step(call: SplitCall, scaling: Scaling, schedule: str) -> Output | None:
    """Runs the step if its loss is a known mean or sum. Otherwise it adds no gradient."""
    if call.obstacle:
        return None
    if len(call.parts) == 1:
        guess = guess_counting(call.module, call.batch)
        return _LeanStep(call, scaling, None, lambda counting: counting or guess).run(schedule)
    if not (finding := call.finding()).is_countable:
        return None
    call.check_batch_norm()
    try:
        return _LeanStep(call, scaling, None, _require).run(schedule, finding.attributes)
    except Mismatch:  # The loss has changed since the self-test.
        call.notes.finding = None
        return None


def _exact_step(call: SplitCall, scaling: Scaling) -> Output:
    loss = _pipelining.run(call, lambda: call.function.run_whole(call.given))
    counting = guess_counting(call.module, call.batch)
    counts = [counting.count(call.batch, sum(call.row_counts))]
    share = counts[0] / scaling.total if scaling.total else 1
    with GradientGuard(call.module.parameters()).watching():
        loss = scaling.backward(loss, share)
    return _output(loss, counting, counts)


def _listed_step(call: SplitCall, scaling: Scaling, schedule: str) -> Output:
    """The user's own micro-batches make up no whole batch that a loss could be computed on."""

    def settle(counting: Counting | None) -> Counting:
        if counting and not counting.needs_test:
            return counting
        counting = guess_counting(call.module, call.parts[0])
        if len(call.parts) > 1:
            warn(
                f"{type(call.module).__name__}'s loss is not a known mean, so each of the given "
                f"micro-batches is weighted by its {'labels' if counting.by_label else 'rows'}. "
                "Pass loss_weight= to choose the weights, or the whole batch for its exact loss"
            )
        return counting

    return _LeanStep(call, scaling, None, settle).run_untested(schedule)


def split_step(
    function: Function, batch: Batch, *, micro_batches: Any, schedule: str, split: Any
) -> SplitCall:
    """Checks a step's options, and splits its batch."""
    if not torch.is_grad_enabled():
        raise ValueError("forward_backward was called under no_grad or inference_mode")
    batch = batch.changed(as_tensor)
    options = _pipelining.for_step(function.layout, micro_batches, split, schedule)
    count = options.count(function.module, function.layout, batch)
    call = SplitCall(function, batch, count, options.split)
    if min(call.row_counts) == 0:
        raise ValueError("the batch needs a tensor that has at least one row")
    return call


def _listed(micro_batches: Sequence[Any], has_others: bool) -> list[Batch]:
    if has_others:
        raise ValueError("a list of micro_batches holds all the inputs; pass no others, nor split=")
    if not micro_batches:
        raise ValueError("micro_batches is an empty list")
    return [as_batch(each, "micro_batches") for each in micro_batches]


def forward_backward(
    module: nn.Module,
    /,
    *args: Any,
    micro_batches: int | Sequence[Any] | None = None,
    split: Any = None,
    schedule: str = "auto",
    loss_fn: Callable[..., Tensor] | None = None,
    loss_weight: Any = None,
    num_items_in_batch: Any = None,
    grad_scaler: Any = None,
    **kwargs: Any,
) -> Output:
    """`bs.forward_backward`, for a module."""
    batch = first = Batch(args, kwargs)
    is_listed = isinstance(micro_batches, list | tuple)
    if isinstance(micro_batches, list | tuple):
        parts = _listed(micro_batches, bool(args or kwargs or split))
        batch, first = Batch((), {"parts": [part.entries for part in parts]}), parts[0]
        micro_batches, split = len(parts), lambda given: given["parts"]
    compute = _loss_functions.computation(module, loss_fn, first)
    kind = _loss_functions.kind_of(loss_fn)
    layout = _spreading.ensure_spread(module)
    function = Function(compute, kind, module, layout, has_users_loss=loss_fn is not None)
    call = split_step(function, batch, micro_batches=micro_batches, schedule=schedule, split=split)
    scaling = Scaling(total_of(num_items_in_batch), grad_scaler=grad_scaler)
    if loss_weight is not None:
        weights = _given_weights(loss_weight, call)
        return _LeanStep(call, scaling, weights, _require).run_untested(schedule)
    if is_listed:
        return _listed_step(call, scaling, schedule)
    output = lean_step(call, scaling, schedule)
    return _exact_step(call, scaling) if output is None else output


def total_of(num_items_in_batch: Any) -> float | None:
    if num_items_in_batch is None:
        return None
    return number("num_items_in_batch", torch.as_tensor(num_items_in_batch).item())
