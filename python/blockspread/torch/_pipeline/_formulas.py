"""Traces how a model computes its scalars, so that the whole batch's can be computed from them.

A loss is a few sums and means over the rows, and then some arithmetic on scalars:

    -log_probs.sum() / mask.sum().clamp(min=1)

The micro-batches' losses cannot be averaged in general. But their sums add up, their means can be
weighted by their divisors, and the arithmetic can be done again on the results.
"""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from .._batches import Batch, Counting, count_labels
from .._compiled import EagerMode
from .._nested import replaced, tensors_in, version_of

_CLASSIFYING: set[Any] = {functional.cross_entropy, functional.nll_loss}
_WEIGHTED_BY_ELEMENT: set[Any] = {
    functional.binary_cross_entropy,
    functional.binary_cross_entropy_with_logits,
}
_LOSSES: dict[Any, inspect.Signature] = {
    function: inspect.signature(function)
    for function in (
        *_CLASSIFYING,
        *_WEIGHTED_BY_ELEMENT,
        functional.ctc_loss,
        functional.huber_loss,
        functional.l1_loss,
        functional.mse_loss,
        functional.smooth_l1_loss,
    )
}
_SUMS, _MEANS = {torch.sum, Tensor.sum}, {torch.mean, Tensor.mean}
# Ops that keep every element, whatever the data.
_CASTS = {"to", "float", "double", "long", "type_as", "clone", "contiguous", "detach"}
_RESHAPES = {"view", "reshape", "flatten", "squeeze", "unsqueeze", "transpose", "permute"}
_ADDITIONS = {"add", "radd", "iadd"}
_SCALINGS = {"mul", "rmul", "imul", "div", "truediv", "itruediv", "neg"}


def _name(function: Any) -> str:
    return getattr(function, "__name__", "").strip("_")


class Reduction:
    """A sum or a mean of many terms, in one micro-batch."""

    def __init__(
        self, function: Any, value: Tensor, divisor: Any, counting: Counting | None
    ) -> None:
        self.function, self.value = function, value
        # A number or a tensor in proportion to a mean's divisor, or None for a sum.
        self.divisor = divisor
        # How to find the divisor without running the model, if that is possible.
        self.counting = counting
        # The reduced tensor, and then the other operands. Only the self-test keeps them.
        self.operands: tuple[Tensor, ...] = ()


class Operation:
    """An op on scalars. A formula stands in `arguments` for each operand that has one."""

    def __init__(self, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.function, self.arguments = function, (args, kwargs)


Formula = Reduction | Operation


def _sizes(values: Iterable[Any]) -> Iterator[int]:
    """The number of terms of each reduction in some formulas."""
    for value in values:
        if isinstance(value, Reduction):
            yield value.operands[0].numel()
        elif isinstance(value, Operation):
            yield from _sizes(tree_leaves(value.arguments))


def combine(values: Sequence[Tensor], divisors: Sequence[Any]) -> Tensor:
    """The whole batch's sum or mean, from those of its micro-batches."""
    stacked = torch.stack(list(values))
    if divisors[0] is None:
        return stacked.sum(dtype=stacked.dtype)
    wide = torch.promote_types(stacked.dtype, torch.float32)
    weights = torch.stack([stacked.new_zeros((), dtype=wide) + each for each in divisors])
    # The mean of nothing is NaN, which no weight would make zero.
    total = (stacked.masked_fill(weights == 0, 0) * weights).sum()
    return (total / weights.sum()).to(stacked.dtype)


def counting_of(formula: Any) -> Counting | None:
    """How a loss is counted, if it is one sum, or a multiple of one mean with a known divisor."""
    is_scaled = False
    while isinstance(formula, Operation):
        name, args = _name(formula.function), formula.arguments[0]
        inner = [each for each in args if isinstance(each, Formula)]
        if len(inner) != 1:
            return None
        adds_zero = name in _ADDITIONS and any(type(a) in (int, float) and a == 0 for a in args)
        is_linear = name in _CASTS | _RESHAPES | _SCALINGS and (
            inner[0] is args[0] or "mul" in name
        )
        if not (is_linear or adds_zero):
            return None
        formula, is_scaled = inner[0], is_scaled or name in _SCALINGS
    # A sum's factor may be one over a count that the model has taken to the host.
    if not isinstance(formula, Reduction) or (is_scaled and formula.divisor is None):
        return None
    return formula.counting


class _Traced(NamedTuple):
    tensor: Tensor
    # These change when an op that is not traced, such as a custom autograd function, takes over.
    state: tuple[Any, int]
    meaning: Any


class Tracer(EagerMode):
    """Finds the formula of each scalar that one micro-batch computes.

    It also follows the batch's entries through reshapes and shifts, to see which of them a loss has
    as its targets. No list of models could say which models shift their labels, ignore another
    label, or weight their classes.
    """

    def __init__(self, batch: Batch, is_self_test: bool = False) -> None:
        super().__init__()
        self._is_self_test = is_self_test
        # In the self-test, the sizes of the sums and means that other tensors were computed from.
        # If they change with the number of rows, then the rows depend on each other.
        self.statistics: set[int] = set()
        # By a tensor's id: its formula, or the Counting of the entry that it is a view of.
        self._known: dict[int, _Traced] = {}
        for name, value in batch.entries.items():
            if isinstance(value, Tensor) and value.ndim:
                self._note(value, Counting(name))
        self._batch = batch

    def with_formulas(self, value: Any) -> Any:
        """Replaces each traced scalar in a result with its formula."""
        return replaced(value, lambda leaf: self._meaning(leaf, Formula) or leaf)

    def _note(self, tensor: Tensor, meaning: Any) -> None:
        self._known[id(tensor)] = _Traced(tensor, (tensor.grad_fn, version_of(tensor)), meaning)

    def _meaning(self, value: Any, kind: Any) -> Any:
        traced = self._known.get(id(value))
        if traced is None or not isinstance(traced.meaning, kind):
            return None
        return traced.meaning if traced.state == (value.grad_fn, version_of(value)) else None

    def run(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        first = args[0] if args else None
        # An op in place changes its operand, so its formula is taken first.
        is_small = not isinstance(first, Tensor) or first.ndim <= 1
        operation = self._operation(function, args, kwargs) if is_small else None
        result = function(*args, **kwargs)
        if not isinstance(result, Tensor):
            return result
        if self._is_self_test and not operation and _name(function) != "getitem":
            formulas = tree_leaves(self.with_formulas((args, kwargs)))
            self.statistics.update(_sizes(formulas) if result.is_floating_point() else ())
        if operation:
            self._note(result, operation)
        elif result.ndim == 0:
            if reduction := self._reduction(function, args, kwargs, result):
                self._note(result, reduction)
        elif id(first) in self._known and (origin := self._origin(function, args, kwargs)):
            self._note(result, origin)
        return result

    def _operation(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Operation | None:
        operands = list(tensors_in((args, kwargs)))
        others = [each for each in operands if not self._meaning(each, Formula)]
        if len(others) == len(operands) or any(each.ndim for each in others):
            return None
        if others and others[0] is operands[0] and not others[0].requires_grad:  # total += loss
            args = replaced(args, lambda leaf: leaf.clone() if leaf is others[0] else leaf)
        return Operation(function, *self.with_formulas((args, kwargs)))

    def _origin(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Counting | None:
        origin, name = self._meaning(args[0], Counting), _name(function)
        if origin is None or name in _CASTS | _RESHAPES:
            return origin
        # Labels are shifted as labels[..., 1:], or pad(labels, (0, 1), value=-100)[..., 1:].
        shape = self._batch.entries[origin.entry].shape
        if len(shape) < 2 or args[0].shape[:-1] != shape[:-1]:
            return None
        if function is functional.pad:
            is_ignored = tuple(args[1]) == (0, 1) and (kwargs.get("value") or 0) < 0
            return origin if is_ignored else None
        index = args[1] if name == "getitem" and isinstance(args[1], tuple) else ()
        if len(index) == 2 and all(isinstance(each, slice) or each is ... for each in index):
            is_last_axis = index[0] is ... or (len(shape) == 2 and index[0] == slice(None))
            if is_last_axis and index[1] == slice(1, None):
                return dataclasses.replace(origin, skipped=origin.skipped + 1)
        return None

    def _reduction(
        self, function: Any, args: Any, kwargs: dict[str, Any], result: Tensor
    ) -> Reduction | None:
        if function in _LOSSES:
            bound = _LOSSES[function].bind(*args, **kwargs)
            bound.apply_defaults()
            found = self._loss_divisor(function, bound.arguments)
        elif function in _SUMS:
            found = None, Counting(is_sum=True, needs_test=True)
        else:
            found = (args[0].numel(), None) if function in _MEANS and args else None
        operands = tuple(tensors_in((args, kwargs)))
        if found is None or operands[0].ndim == 0:
            return None
        reduction = Reduction(function, result.clone(), *found)
        reduction.operands = operands if self._is_self_test else ()
        return reduction

    def _loss_divisor(self, function: Any, call: dict[str, Any]) -> tuple[Any, Any] | None:
        if (call.get("size_average"), call.get("reduce")) != (None, None):  # deprecated options
            return None
        target, weights = call.get("target"), call.get("weight")
        counting = self._meaning(target, Counting)
        if function is functional.ctc_loss:
            divisor, counting = len(call["input_lengths"]), Counting()
        elif function in _CLASSIFYING and not call["target"].is_floating_point():
            ignored = call["ignore_index"]
            divisor = count_labels(target, ignored, weights)
            if counting:
                counting = dataclasses.replace(counting, ignored=ignored, class_weights=weights)
        elif call["input"].shape == call["target"].shape and (
            weights is None or function in _CLASSIFYING | _WEIGHTED_BY_ELEMENT
        ):
            divisor = call["input"].numel()
        else:
            return None
        if call["reduction"] == "sum":
            return None, dataclasses.replace(counting or Counting(), is_sum=True)
        return divisor, counting
