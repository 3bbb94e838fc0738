"""Turns a module, and the user's `loss_fn` if there is one, into a function from batch to loss."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from ..._util.arguments import listing
from .._batches import Batch


def _own_loss(output: Any) -> Any:
    if isinstance(output, Mapping):
        return output.get("loss")
    if hasattr(output, "loss"):
        return output.loss
    results = output if isinstance(output, tuple | list) else [output]
    # A single row's single prediction is also one number, but it has axes.
    return next((r for r in results if isinstance(r, torch.Tensor) and r.ndim == 0), output)


def _no_loss(value: Any) -> ValueError:
    is_tensor = isinstance(value, torch.Tensor)
    found = f"the shape {tuple(value.shape)}" if is_tensor else type(value).__name__
    return ValueError(
        f"expected one number as the loss, but found {found}. Pass labels to a module that "
        "computes its own, or a loss_fn= that returns one number"
    )


def _wanted_by(loss_fn: Callable[..., Any], kwargs: Mapping[str, Any]) -> list[str]:
    """The names of the batch's entries that are passed to `loss_fn` after the output."""
    try:
        parameters = list(
            inspect.signature(getattr(loss_fn, "forward", loss_fn)).parameters.values()
        )
    except ValueError:  # a built-in
        return ["labels"] if "labels" in kwargs else []
    positional = (
        p for p in parameters[1:] if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    )
    wanted: list[str] = []
    for parameter in positional:
        if parameter.default is not parameter.empty:
            break
        name = parameter.name if parameter.name in (*kwargs, "batch") else "labels"
        if name in wanted or name not in (*kwargs, "batch"):
            raise TypeError(
                f"loss_fn takes {parameter.name!r}, but the batch has only "
                f"{listing(list(kwargs)) or 'positional inputs'}"
            )
        wanted.append(name)
    return wanted


def checked(loss: Any) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        raise _no_loss(loss)
    if not loss.requires_grad:
        raise ValueError("the loss needs no gradient: every weight that it depends on is frozen")
    return loss.reshape(()) if loss.ndim else loss


def kind_of(loss_fn: Any) -> tuple[Any, ...]:
    """Tells loss functions apart, but is the same for a lambda that is made anew for each step."""
    inner = getattr(loss_fn, "func", loss_fn)  # functools.partial
    return getattr(inner, "__code__", type(inner)), getattr(inner, "reduction", None)


def computation(module: nn.Module, loss_fn: Any, batch: Batch) -> Callable[[Batch], torch.Tensor]:
    if loss_fn is not None and not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function, not {type(loss_fn).__name__}")
    wanted = [] if loss_fn is None else _wanted_by(loss_fn, batch.kwargs)
    parameters = inspect.signature(module.forward).parameters
    takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
    offered = {*batch.kwargs} if "batch" in wanted and not takes_any else {*wanted}
    withheld = offered - parameters.keys()

    def compute(part: Batch) -> torch.Tensor:
        output = module(*part.args, **{k: v for k, v in part.kwargs.items() if k not in withheld})
        if loss_fn is not None:
            entries = {"batch": part.kwargs, **part.kwargs}
            return checked(loss_fn(output, *(entries[name] for name in wanted)))
        loss = _own_loss(output)
        if loss is output and isinstance(loss, torch.Tensor) and loss.ndim > 1:
            raise _no_loss(loss)
        return checked(loss)

    return compute
