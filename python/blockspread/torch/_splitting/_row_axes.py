"""Names a batch's inputs, and applies the row axes that a user gives for them with `split=`."""

import inspect
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..._util.arguments import listing
from .._nested import replaced, tensors_in
from ._cutters import Cutter, Cutters, Inputs, Name, shared


def _parameters(module: nn.Module) -> list[inspect.Parameter]:
    """The named parameters of the forward pass, seen through wrappers that only pass inputs on."""
    module = getattr(module, "_orig_mod", module)
    try:
        parameters = inspect.signature(module.forward).parameters.values()
    except ValueError:  # a built-in
        return []
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if not named and hasattr(type(module), "get_base_model"):  # PEFT's
        return _parameters(module.get_base_model())
    return named


def positional_names(module: nn.Module, count: int) -> list[Name]:
    """The names of the first `count` positional inputs."""
    names = [p.name for p in _parameters(module) if p.kind != p.KEYWORD_ONLY] if count else []
    return [*names[:count], *range(len(names), count)]


def _is_integer(value: Any) -> bool:
    return hasattr(value, "__index__") and not isinstance(value, bool)


def checked_axes(axes: Any) -> dict[Name, int | None]:
    """Checks all that can be checked of `split=` without a batch."""
    if not isinstance(axes, Mapping):
        raise TypeError(
            f"split must be a dict from an input's name to its row axis, not {type(axes).__name__}"
        )
    for name, axis in axes.items():
        if not isinstance(name, str) and not (type(name) is int and name >= 0):
            raise TypeError(f"split's keys must be inputs' names or positions, not {name!r}")
        if axis is not None and not _is_integer(axis):
            raise TypeError(
                f"split[{name!r}] must be an axis, or None for an input that all rows share, "
                f"not {axis!r}"
            )
    return {name: None if axis is None else operator.index(axis) for name, axis in axes.items()}


def _by_name(module: nn.Module, axes: Any, given: list[Name]) -> dict[Name, int | None]:
    # A parameter may be missing from this batch, as labels are from some.
    known = list(dict.fromkeys([*given, *(p.name for p in _parameters(module))]))
    named: dict[Name, int | None] = {}
    for key, axis in checked_axes(axes).items():
        name = key if isinstance(key, str) else positional_names(module, key + 1)[key]
        if name not in known:
            raise ValueError(
                f"split names {key!r}, which is neither a parameter of {type(module).__name__}."
                f"forward nor in the batch. The batch has {listing([repr(n) for n in given])}"
            )
        if name in named:
            raise ValueError(f"split names {name!r} twice, by its name and by its position")
        named[name] = axis
    return named


def _cutter(name: Name, value: Any, axis: int) -> tuple[Cutter, set[int]]:
    """Also returns the lengths that the input's tensors have along the axis."""
    if isinstance(value, list) and axis == 0:
        return value.__getitem__, {len(value)}
    tensors = list(tensors_in(value))
    if not tensors or any(not -tensor.ndim <= axis < tensor.ndim for tensor in tensors):
        found = listing([f"the shape {tuple(tensor.shape)}" for tensor in tensors[:3]])
        raise ValueError(
            f"split gives {name!r} the row axis {axis}, but that input has {found or 'no tensor'}"
        )

    def cut(rows: slice) -> Any:
        def part(leaf: Any) -> Any:
            is_tensor = isinstance(leaf, torch.Tensor)
            return leaf.narrow(axis, rows.start, rows.stop - rows.start) if is_tensor else leaf

        return replaced(value, part)

    return cut, {tensor.shape[axis] for tensor in tensors}


def given_cutters(module: nn.Module, inputs: Inputs, axes: Any) -> tuple[Cutters, int | None]:
    """Cuts the inputs that `axes` names. Also returns the number of rows, if they show it."""
    cutters: Cutters = {}
    lengths: dict[int, Name] = {}
    for name, axis in _by_name(module, axes, list(inputs)).items():
        if axis is None or inputs.get(name) is None:
            cutters[name] = shared(inputs.get(name))
        else:
            cutters[name], found = _cutter(name, inputs[name], axis)
            lengths |= dict.fromkeys(found, name)
    if len(lengths) > 1:
        counts = listing([f"{length} in {name!r}" for length, name in lengths.items()])
        raise ValueError(f"the axes that split names must have one length, but have {counts}")
    return cutters, next(iter(lengths), None)
