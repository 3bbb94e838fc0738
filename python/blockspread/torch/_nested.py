"""Finds and replaces tensors inside tuples, lists, dicts and dataclasses, but no other objects."""

import copy
import dataclasses
import operator
from collections import UserDict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from .._devices.tensor import Tensor

_DICTS = (dict, UserDict)
# Pairs of a list or dict and its changed copy.
Copies = list[tuple[Any, Any]]


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type | torch.nn.Module)


def items_of(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, tuple | list):
        return list(enumerate(value))
    if isinstance(value, _DICTS):
        return list(value.items())
    return list(getattr(value, "__dict__", {}).items()) if _is_record(value) else []


def tensors_in(value: Any, depth: int = 8) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth:  # the depth limit also ends a cycle
        for _, item in items_of(value):
            yield from tensors_in(item, depth - 1)


def version_of(tensor: torch.Tensor) -> int:
    """The count of a tensor's changes in place, which an inference tensor does not keep."""
    return 0 if tensor.is_inference() else tensor._version


def rebuilt(value: Any, items: dict[Any, Any]) -> Any:
    """A copy of a container or an object, with new items under the same keys."""
    if isinstance(value, tuple):
        new = items.values()
        return type(value)(*new) if hasattr(value, "_fields") else type(value)(list(new))
    result = copy.copy(value)
    for key, item in items.items():
        if isinstance(value, (list, *_DICTS)):
            result[key] = item
        else:
            vars(result)[key] = item
    return result


def replaced(
    value: Any, change: Callable[[Any], Any], copies: Copies | None = None, depth: int = 8
) -> Any:
    """The value with `change` applied to its leaves. Anything unchanged stays the same object.

    With `copies`, the lists and dicts that were copied are recorded there, and dataclasses are left
    alone, since their owner may be waiting for them to be filled in.
    """
    is_left_alone = copies is not None and not isinstance(value, (tuple, list, *_DICTS))
    items = [] if isinstance(value, torch.Tensor) or is_left_alone or not depth else items_of(value)
    if not items:
        return change(value)
    new = [replaced(item, change, copies, depth - 1) for _, item in items]
    if all(map(operator.is_, new, (item for _, item in items))):
        return value
    result = rebuilt(value, {key: item for (key, _), item in zip(items, new, strict=True)})
    if copies is not None and not isinstance(value, tuple):
        copies.append((value, result))
    return result


class ConvertedArguments:
    """A call's arguments, with `change` applied to their tensors.

    The callee may modify the copied lists and dicts. `finish` repeats those modifications on the
    caller's originals.
    """

    def __init__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], change: Callable[[Any], Any]
    ) -> None:
        copies: Copies = []
        self.args = replaced(args, change, copies)
        self.kwargs = {key: replaced(value, change, copies) for key, value in kwargs.items()}
        self._copies = [
            (own, converted, items_of(own), items_of(converted)) for own, converted in copies
        ]

    def finish(self) -> None:
        for own, converted, before, given in self._copies:
            originals = {id(new): old for (_, old), (_, new) in zip(before, given, strict=True)}
            after = [(key, originals.get(id(item), item)) for key, item in items_of(converted)]
            if [(key, id(item)) for key, item in after] == [
                (key, id(item)) for key, item in before
            ]:
                continue
            own.clear()
            if isinstance(own, list):
                own.extend(item for _, item in after)
            else:
                own.update(after)


def as_tensor(value: Any) -> Any:
    """Converts a NumPy array or a `bs.Tensor` to PyTorch. Anything else is returned as it is."""
    if isinstance(value, Tensor):
        return torch.from_dlpack(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        # A copy, which PyTorch may write to, and which has no negative strides.
        return torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))
    return value
