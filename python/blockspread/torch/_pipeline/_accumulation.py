"""Accumulates each micro-batch's weight gradients in place.

Autograd would allocate a new gradient for each micro-batch, only to add it and free it. For an
embedding lookup of a hundred rows that is a whole matrix of zeros, and on a CPU the page faults
cost more than the pipeline gains.

An accumulator is kept out of `.grad` until the step ends, since autograd may add to `.grad` from
another thread. Each accumulator belongs to one device, whose actions have a fixed order, so it
needs no lock.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..._util.signals import scope, uninterrupted
from ...errors import warn
from .._compiled import EagerMode
from . import _saved_hooks
from ._slots import MicroBatchRunner, SharedSchedule


class _Term:
    """``total += left @ right``. Like autograd, it refuses factors that have changed meanwhile."""

    def __init__(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        self._total, self._factors = total, (left, right)
        self._versions = left._version, right._version

    def add(self) -> None:
        if tuple(each._version for each in self._factors) != self._versions:
            raise RuntimeError(
                "a linear layer's input or gradient was changed in place, by a hook or a custom "
                "backward, while the zero-bubble schedule still needed it for the weight's "
                'gradient. Pass schedule="1f1b"'
            )
        self._total.addmm_(*self._factors)


class GradientGuard:
    """Clears the gradients of a backward pass that failed, or an optimizer would use half a batch.

    Make it before the pass.
    """

    def __init__(self, weights: Iterable[Tensor]) -> None:
        self._weights = list(weights)
        self._had_some = self._has_some()

    def _has_some(self) -> bool:
        return any(weight.grad is not None for weight in self._weights)

    def clear(self) -> None:
        with uninterrupted():
            for weight in self._weights:
                weight.grad = None
        if self._had_some:
            warn("the step stopped half way, so the gradients from before it were cleared too")

    @scope
    def watching(self, has_begun: Callable[[], bool] = lambda: True) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if has_begun() and self._has_some():  # an inner guard may have cleared them
                self.clear()
            raise


class GradientAccumulators:
    """Weight-gradient accumulators for one step."""

    def __init__(self) -> None:
        # By stage and micro-batch: the GEMMs that are deferred to a weight-gradient pass.
        self.deferred: dict[tuple[int, int], list[_Term]] = {}
        # By its id: each weight, and the device that used it first.
        self._weights: dict[int, tuple[nn.Parameter, int]] = {}
        self._totals: dict[tuple[int, int], Tensor] = {}
        self._lock, self.backward_began = threading.Lock(), False

    def expect(self, weight: nn.Parameter, device: int) -> None:
        with self._lock:
            self._weights.setdefault(id(weight), (weight, device))

    def begin_backward(self) -> None:
        """Before the first backward pass, each earlier gradient becomes an accumulator."""
        with self._lock:
            for weight, device in () if self.backward_began else self._weights.values():
                if (own := weight.grad) is not None and own.layout == torch.strided:
                    self._totals[id(weight), device], weight.grad = own, None
            self.backward_began = True

    def of(self, weight: nn.Parameter, device: int) -> Tensor:
        if (key := (id(weight), device)) not in self._totals:
            self._totals[key] = torch.zeros_like(weight)
        return self._totals[key]

    @torch.no_grad()
    def run_deferred(self, stage: int, micro_batch: int, schedule: SharedSchedule) -> None:
        gemms = self.deferred.pop((stage, micro_batch), [])[::-1]
        while gemms:
            schedule.check()
            gemms.pop().add()

    @scope
    def all_or_none(self, module: nn.Module) -> Iterator[None]:
        """Wraps the step. A failure before any backward pass leaves the gradients as they were."""
        guard, self.backward_began = GradientGuard(module.parameters()), False
        try:
            yield
            self._move_to_grads()
        except BaseException:
            self.deferred.clear()
            self._totals.clear()
            if self.backward_began:
                guard.clear()
            raise

    @torch.no_grad()
    def _move_to_grads(self) -> None:
        self.deferred.clear()
        for key in sorted(self._totals):
            weight, total = self._weights[key[0]][0], self._totals.pop(key)
            weight.grad = total if weight.grad is None else total.add_(weight.grad)


class _Gemm(torch.autograd.Function):
    """``rows @ weight + bias``, or with `is_linear`, ``rows @ weight.T + bias``."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        is_linear: bool,
        mode: "AccumulatingMode",
    ) -> Tensor:
        ctx.save_for_backward(rows, weight)
        ctx.is_linear, ctx.mode, ctx.weight = is_linear, mode, weight
        matrix = weight.T if is_linear else weight
        return rows.mm(matrix) if bias is None else torch.addmm(bias, rows, matrix)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        left, right = (gradient.T, rows) if ctx.is_linear else (rows.T, gradient)
        if (total := ctx.mode.accumulator_of(ctx.weight)) is not None:
            ctx.mode.add_or_defer(_Term(total, left, right))
        return (
            gradient.mm(weight if ctx.is_linear else weight.T) if ctx.needs_input_grad[0] else None,
            left.mm(right) if total is None else None,
            gradient.sum(0) if ctx.needs_input_grad[2] else None,
            None,
            None,
        )


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, ids: Tensor, weight: Tensor, padding: int | None, mode: "AccumulatingMode"
    ) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.shape, ctx.padding, ctx.mode, ctx.weight = weight.shape, padding, mode, weight
        return functional.embedding(ids, weight, padding)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ids, rows = ctx.saved_tensors[0].reshape(-1), gradient.reshape(-1, ctx.shape[1])
        if ctx.padding is not None:
            rows = rows.masked_fill((ids == ctx.padding % ctx.shape[0]).unsqueeze(1), 0)
        if (total := ctx.mode.accumulator_of(ctx.weight)) is None:
            return None, rows.new_zeros(ctx.shape).index_add(0, ids, rows), None, None
        # On each kind of device, use the op that adds in a fixed order.
        if total.is_cuda:
            total.index_put_((ids.long(),), rows, accumulate=True)
        else:
            total.index_add_(0, ids, rows)
        return None, None, None, None


def _is_ordinary(weight: Any, *others: Any) -> bool:
    """Whether our own autograd function can replace PyTorch's without any visible difference.

    A hook must see each gradient. Checkpointing needs the same ops when it recomputes, which
    happens outside this mode.
    """
    return (
        type(weight) is nn.Parameter
        and weight.requires_grad
        and weight.ndim == 2
        and weight.layout == torch.strided
        and weight.is_floating_point()
        and not (weight._backward_hooks or weight._post_accumulate_grad_hooks)
        and all(
            type(each) in (Tensor, nn.Parameter)
            and each.layout == torch.strided
            and not each.is_nested
            and each.numel() > 0
            for each in others
            if each is not None
        )
        and torch.is_grad_enabled()
        and not _saved_hooks.are_active()
        and not torch._C._are_functorch_transforms_active()
        and torch.autograd.forward_ad._current_level < 0
    )


class AccumulatingMode(EagerMode):
    """Redirects one micro-batch's linear layers and embeddings to the step's accumulators."""

    def __init__(self, accumulators: GradientAccumulators, runner: MicroBatchRunner) -> None:
        super().__init__()
        self._accumulators, self._runner = accumulators, runner
        self._is_backward = False

    @scope
    def backward(self) -> Iterator[None]:
        """Wraps the backward pass. Gradients that the model's own code asks for are not added."""
        self._accumulators.begin_backward()
        self._is_backward = True
        try:
            yield
        finally:
            self._is_backward = False

    def accumulator_of(self, weight: nn.Parameter) -> Tensor | None:
        return (
            self._accumulators.of(weight, self._runner.taker.device) if self._is_backward else None
        )

    def add_or_defer(self, gemm: _Term) -> None:
        stage, _, micro_batch = self._runner.taker.action
        if self._runner.taker.schedule.is_deferred(stage):
            self._accumulators.deferred.setdefault((stage, micro_batch), []).append(gemm)
        else:
            gemm.add()

    def _gemm(self, rows: Any, weight: Any, bias: Any, is_linear: bool) -> Tensor | None:
        if not _is_ordinary(weight, rows, bias) or torch.is_autocast_enabled(weight.device.type):
            return None
        width, result_width = reversed(weight.shape) if is_linear else weight.shape
        if rows.shape[-1:] != (width,) or (bias is not None and bias.shape != (result_width,)):
            return None
        self._accumulators.expect(weight, self._runner.taker.device)
        result = _Gemm.apply(rows.reshape(-1, width), weight, bias, is_linear, self)
        return result.view(*rows.shape[:-1], result_width)

    def run(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        result = None
        if function is functional.linear and len(args) >= 2 and kwargs.keys() <= {"bias"}:
            bias = args[2] if len(args) > 2 else kwargs.get("bias")
            result = self._gemm(args[0], args[1], bias, True)
        elif function is torch.addmm and len(args) == 3 and not kwargs:  # GPT-2's layers
            result = self._gemm(args[1], args[2], args[0], False)
        elif (
            function is functional.embedding
            and len(args) == 2
            and kwargs.get("max_norm") is None
            and not (kwargs.get("scale_grad_by_freq") or kwargs.get("sparse"))
            and _is_ordinary(args[1], args[0])
        ):
            self._accumulators.expect(args[1], self._runner.taker.device)
            result = _Lookup.apply(*args, kwargs.get("padding_idx"), self)
        return function(*args, **kwargs) if result is None else result
