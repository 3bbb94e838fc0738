"""Moves a module's tensors, with their gradients, quantization state and optimizer state."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ..._devices import exchange
from ..._util.signals import shielded, uninterrupted
from .. import _transfer
from .._nested import replaced
from . import _quantized


def read_optimizers(module: nn.Module, given: Any) -> list[torch.optim.Optimizer]:
    """Checks the option `optimizer`, which is one optimizer, a list of them, or None."""
    optimizers = [] if given is None else given if isinstance(given, list | tuple) else [given]
    own = set(map(id, module.parameters()))
    for optimizer in optimizers:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(
                "optimizer must be a torch.optim.Optimizer or a list of them, "
                f"not {type(optimizer).__name__}"
            )
        if own.isdisjoint(id(p) for group in optimizer.param_groups for p in group["params"]):
            raise ValueError("the optimizer has none of this module's parameters")
    return list(optimizers)


def _move_in_place(tensor: torch.Tensor, device: torch.device, transport: str) -> None:
    gradient = tensor.grad if tensor.is_leaf else None
    moved = [
        t if t is None else _transfer.copy(t, device, transport, False) for t in (tensor, gradient)
    ]
    tensor.data = moved[0]
    if gradient is not None:
        gradient.data = moved[1]


def _move_layer(
    layer: nn.Module, source: torch.device, target: torch.device, transport: str
) -> None:
    """A tensor subclass is copied by PyTorch, so it goes through the host if the route needs to."""
    is_between_gpus = source.type == target.type == "cuda" and source != target
    if is_between_gpus and not exchange.is_route_direct(source.index, target.index, transport):
        _quantized.move_layer(layer, torch.device("cpu"))
    _quantized.move_layer(layer, target)


def _move_state(state: dict[str, Any], key: str, device: torch.device, transport: str) -> None:
    def move(value: Any) -> Any:
        # bitsandbytes' paged state is in memory that every GPU can reach.
        stays = not isinstance(value, torch.Tensor) or getattr(value, "is_paged", False)
        if stays or value.device == device:
            return value
        return _transfer.copy(value, device, transport, False)

    state[key] = replaced(state[key], move)


def _states(
    optimizers: Sequence[torch.optim.Optimizer],
) -> Iterable[tuple[torch.Tensor, dict[str, Any], str]]:
    """Each parameter's entries. PyTorch counts steps on the host, unless the update is fused."""
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            counts_on_device = group.get("fused") or group.get("capturable")
            for parameter in group["params"]:
                state = optimizer.state.get(parameter, {})
                yield from (
                    (parameter, state, key) for key in state if key != "step" or counts_on_device
                )


def relocate(
    module: nn.Module,
    homes: Mapping[int, torch.device],
    transport: str,
    optimizers: Sequence[torch.optim.Optimizer],
    finish: Callable[[], None],
) -> None:
    """Moves each tensor to the home of its `id`, and calls `finish`. A failure moves them all back.

    Tensors move in place, so that ties and optimizers stay valid. Offloaded weights stay as they
    are.
    """
    origins = {id(parameter): parameter.device for parameter in module.parameters()}
    with shielded(contextlib.ExitStack()) as undo:
        # Outermost layers first, since `to` also moves the layers inside them.
        for layer in module.modules():
            for tensor in (*layer.parameters(False), *layer.buffers(False)):
                source, target = tensor.device, homes.get(id(tensor), tensor.device)
                if source == target or tensor.is_meta or not _quantized.is_subclassed(tensor):
                    continue
                with uninterrupted():
                    undo.callback(_move_layer, layer, target, source, transport)
                    _move_layer(layer, source, target, transport)
        for tensor in (*module.parameters(), *module.buffers()):
            source, target = tensor.device, homes.get(id(tensor), tensor.device)
            if source != target and not tensor.is_meta:
                with uninterrupted():
                    _move_in_place(tensor, target, transport)
                    undo.callback(_move_in_place, tensor, source, transport)
        for parameter, state, key in _states(optimizers):
            if id(parameter) in origins:
                with uninterrupted():
                    _move_state(state, key, parameter.device, transport)
                    undo.callback(_move_state, state, key, origins[id(parameter)], transport)
        with uninterrupted():
            finish()
            undo.pop_all()
