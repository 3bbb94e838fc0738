"""Runs a forward pass on the meta device, to find the bytes of each unit's activations.

Every tensor that an op makes is charged to the unit that is running, or that ran last. The tensors
that are alive after the pass are what autograd, a cache or the result keeps.
"""

import collections
import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ..._util.signals import shielded_scope
from .._nested import as_tensor, replaced, tensors_in
from ._cost_model import CostModel

# A call's positional and keyword arguments.
Inputs = tuple[tuple[Any, ...], dict[str, Any]]


class Activations(NamedTuple):
    """A unit's bytes for one row of a batch."""

    kept: float = 0
    # What the unit needs beyond that while it runs, forward or backward.
    working: float = 0
    # The part of `kept` that the unit returns, which is all that checkpointing keeps.
    returned: float = 0


class _Allocation(NamedTuple):
    unit: str
    size: int
    watcher: weakref.ref[torch.UntypedStorage]


class _Allocations(TorchDispatchMode):
    """Counts each unit's bytes. A value that the model's code asks for reads as zero."""

    def __init__(self, first: str) -> None:
        super().__init__()
        self.unit = first
        self.order: dict[str, None] = {}
        self.alive: collections.Counter[str] = collections.Counter()
        self.peak: collections.Counter[str] = collections.Counter()
        self.largest: collections.Counter[str] = collections.Counter()
        self.returned: collections.Counter[str] = collections.Counter()
        # Both are by the storage's id.
        self._allocations: dict[int, _Allocation] = {}
        self._freed: dict[int, object] = {}

    def enter(self, unit: str, module: nn.Module, inputs: Any) -> None:
        self.unit = unit
        self.order.setdefault(unit)

    def leave(self, unit: str, module: nn.Module, inputs: Any, output: Any) -> None:
        self.subtract_freed()
        for storage in {tensor.untyped_storage() for tensor in tensors_in(output)}:
            if (made := self._allocations.get(id(storage))) and made.unit == unit:
                self.returned[unit] += storage.nbytes()

    def subtract_freed(self) -> None:
        while self._freed:
            freed = self._allocations.pop(self._freed.popitem()[0])
            self.alive[freed.unit] -= freed.size

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if op is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return torch.zeros((), dtype=args[0].dtype, device="cpu").item()
        result = op(*args, **(kwargs or {}))
        self.subtract_freed()
        operands = {tensor.untyped_storage() for tensor in tensors_in((args, kwargs))}
        for storage in {tensor.untyped_storage() for tensor in tensors_in(result)} - operands:
            unit, size = self.unit, storage.nbytes()
            # The callback runs no Python code, in which a Ctrl-C would be ignored.
            watcher = weakref.ref(storage, functools.partial(self._freed.__setitem__, id(storage)))
            self._allocations[id(storage)] = _Allocation(unit, size, watcher)
            self.alive[unit] += size
            self.peak[unit] = max(self.peak[unit], self.alive[unit])
            self.largest[unit] = max(self.largest[unit], size)
        return result


class _FusedAttention(torch.autograd.Function):
    """Keeps what a fused attention kernel keeps, which does not include the scores."""

    @staticmethod
    def forward(context: Any, query: Any, key: Any, value: Any, mask: Any) -> torch.Tensor:
        *batch, heads, length, _ = query.shape
        output = query.new_empty(*batch, length, heads, value.shape[-1]).transpose(-2, -3)
        context.save_for_backward(query, key, value, mask, output)
        return output


class _Kernels(TorchFunctionMode):
    """Fuses attention where a real device would. The meta device never does."""

    def __init__(self, on_gpus: bool) -> None:
        super().__init__()
        self._on_gpus = on_gpus

    def _attend(
        self,
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: float = 0,
        *_: Any,
        **__: Any,
    ) -> torch.Tensor | None:
        has_mask = attn_mask is not None
        needs_scores = dropout_p > 0 or (has_mask and attn_mask.requires_grad)
        if query.ndim != 4 or (needs_scores and not self._on_gpus):
            return None
        return _FusedAttention.apply(query, key, value, attn_mask.to(query) if has_mask else None)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_attention = function is nn.functional.scaled_dot_product_attention
        fused = self._attend(*args, **(kwargs or {})) if is_attention else None
        return function(*args, **(kwargs or {})) if fused is None else fused


def inputs_of(sample: Any) -> Inputs:
    """Reads the option `sample`, which is a dict, a tuple or one input."""
    if isinstance(sample, Mapping):
        return (), dict(sample)
    return tuple(sample) if isinstance(sample, tuple | list) else (sample,), {}


def rows_in(sample: Any) -> int:
    tensors = tensors_in(replaced(inputs_of(sample), as_tensor))
    return next((len(tensor) for tensor in tensors if tensor.ndim), 1)


def has_source(module: nn.Module) -> bool:
    return bool(getattr(getattr(module, "config", None), "is_encoder_decoder", False))


def token_inputs(module: nn.Module, length: int, target_length: int, generates: bool) -> Inputs:
    """One padded row of tokens, for a module that takes tokens."""
    tokens = functools.partial(torch.empty, 1, dtype=torch.long, device="meta")
    parameters = inspect.signature(module.forward).parameters
    if "input_ids" not in parameters:
        if not any(isinstance(layer, nn.Embedding) for layer in module.modules()):
            raise TypeError("it does not take tokens")
        return (tokens(length),), {}
    offered = {"input_ids": tokens(length), "attention_mask": tokens(length)}
    if has_source(module):
        offered["decoder_input_ids"] = tokens(target_length)
    if generates:
        offered |= {"use_cache": True, "logits_to_keep": 1}
    return (), {name: value for name, value in offered.items() if name in parameters}


def _on_meta(value: Any) -> Any:
    tensor = as_tensor(value)
    return torch.empty_like(tensor, device="meta") if isinstance(tensor, torch.Tensor) else value


def _loss_of(output: Any) -> Any:
    """What a cross-entropy keeps, for a module that was given no labels and so computed none."""
    logits = output if isinstance(output, torch.Tensor) else getattr(output, "logits", None)
    if logits is None or getattr(output, "loss", None) is not None:
        return None
    return logits.float().log_softmax(-1)


@shielded_scope
def _counting(
    cost_model: CostModel, counts: _Allocations, trains: bool, on_gpus: bool
) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for unit in cost_model.all:
            enter, leave = (functools.partial(f, unit.name) for f in (counts.enter, counts.leave))
            for module in cost_model.modules_of(unit):
                hooks.enter_context(module.register_forward_pre_hook(enter))
                hooks.enter_context(module.register_forward_hook(leave))
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(trains),
            torch.compiler.set_stance("force_eager"),
            torch.device("meta"),
            _Kernels(on_gpus),
            counts,
        ):
            yield


def run(
    cost_model: CostModel, inputs: Inputs, rows: int, *, trains: bool, on_gpus: bool
) -> dict[str, Activations]:
    """Returns the activations of the units that ran, in order. The module must be a meta copy."""
    root, counts = cost_model.root.train(trains), _Allocations(cost_model.all[0].name)
    for layer in root.modules():
        if vars(layer).get("gradient_checkpointing"):
            layer.gradient_checkpointing = False
    args, kwargs = replaced(inputs, _on_meta)
    with _counting(cost_model, counts, trains, on_gpus):
        results = [root(*args, **kwargs)]
        results.append(_loss_of(results[0]) if trains else None)
    counts.subtract_freed()

    blocks = (unit.name for unit in cost_model.all if unit.kind == "block")
    hidden_states = min(filter(None, map(counts.returned.get, blocks)), default=0)

    def activations(unit: str) -> Activations:
        # A backward op holds the gradients of its output and of its input. Without a backward pass,
        # a unit's input and the embeddings are alive beside its own tensors.
        working = counts.peak[unit] - counts.alive[unit]
        if trains:
            working = max(working, 2 * counts.largest[unit])
        else:
            working += 2 * hidden_states
        return Activations(counts.alive[unit] / rows, working / rows, counts.returned[unit] / rows)

    return {unit: activations(unit) for unit in counts.order}
