"""Moves an op's operands to one device, wherever a model's code has left them.

A module's arguments can be moved as it is called. But code between the blocks mixes tensors too,
and code inside them can reach any tensor through a cache or an attribute. So every op is tried as
it is, and an op that fails on operands from several devices is run again on one device. PyTorch
checks devices before it changes anything, and the ops that it allows across devices keep working.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from . import _handoff, _transfer
from ._compiled import EagerMode
from ._nested import replaced, tensors_in, version_of

_IN_PLACE_OPERATORS = {
    f"__{name}__"
    for name in [
        "setitem",
        "iadd",
        "isub",
        "imul",
        "idiv",
        "itruediv",
        "ifloordiv",
        "imod",
        "ipow",
        "iand",
        "ior",
        "ixor",
    ]
}


def _written(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor | None:
    """The tensor that an op changes, if any."""
    name = getattr(function, "__name__", "")
    is_in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    changed = args[:1] if is_in_place or kwargs.get("inplace") else kwargs.get("out")
    return next(tensors_in(changed), None)


def _state(tensor: torch.Tensor) -> tuple[int, bool]:
    return version_of(tensor), tensor.requires_grad and torch.is_grad_enabled()


def _is_elsewhere(value: Any, device: torch.device) -> bool:
    return isinstance(value, torch.Tensor) and value.device != device and not value.is_meta


class Router(EagerMode):
    """Moves tensors for one call of a model. A tensor goes to each device at most once."""

    def __init__(self, transport: str, first: torch.device) -> None:
        super().__init__()
        self._transport = transport
        # Where the latest unit ran, and whether it is still running.
        self.device, self.is_in_unit = first, False
        # For each moved tensor: its state when it moved, and each copy with the copy's version.
        self._copies = WeakIdKeyDictionary()
        # Inference tensors have no version counter, so in-place ops on them must be intercepted.
        self._has_inference_tensors = False
        self._is_moving = False

    def move(self, value: Any, device: torch.device) -> Any:
        """Moves a tensor to `device`. Any other value is returned as it is."""
        if not _is_elsewhere(value, device):
            return value
        was_moving, self._is_moving = self._is_moving, True
        try:
            found = self._nearest(value, device)
            if found.device != device:
                found = _transfer.move(found, device, self._transport)
                self._remember(value, found)
            return found
        finally:
            self._is_moving = was_moving

    def hand_off(self, arguments: Any, device: torch.device, pause: _handoff.Pause) -> None:
        """Sends a unit's arguments ahead, around a call of `pause`, for `move` to find."""
        missing: dict[torch.Tensor, torch.Tensor] = {}

        def note(value: Any) -> Any:
            if _is_elsewhere(value, device) and _transfer.is_plain(value):
                nearest = self._nearest(value, device)
                if nearest.device != device:
                    missing[value] = nearest
            return value

        was_moving, self._is_moving = self._is_moving, True
        try:
            replaced(arguments, note, copies=[])
            moved = _handoff.hand_off([*missing.values()], device, self._transport, pause)
            for tensor, copy in zip(missing, moved, strict=True):
                self._remember(tensor, copy)
        finally:
            self._is_moving = was_moving

    def _current_copies(self, tensor: torch.Tensor) -> list[tuple[torch.Tensor, int]]:
        """The tensor's copies that still equal it, oldest first."""
        then, copies = self._copies.get(tensor, (None, []))
        if then != _state(tensor):
            return []
        return [(copy, version) for copy, version in copies if version_of(copy) == version]

    def _nearest(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        """The tensor's copy on `device`, or else the best source for that copy.

        The latest copy is best: in a pipeline the first device has gone on to other work.
        """
        known = [tensor, *(copy for copy, _ in self._current_copies(tensor))]
        return next((each for each in known if each.device == device), known[-1])

    def _remember(self, tensor: torch.Tensor, copy: torch.Tensor) -> None:
        self._has_inference_tensors |= torch.is_inference_mode_enabled() or tensor.is_inference()
        copies = [*self._current_copies(tensor), (copy, version_of(copy))]
        self._copies[tensor] = (_state(tensor), copies)

    def _forget(self, changed: torch.Tensor) -> None:
        def memory(tensor: torch.Tensor) -> int:
            return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0

        for tensor, (_, copies) in list(self._copies.items()):
            if memory(changed) in {memory(tensor), *(memory(copy) for copy, _ in copies)}:
                del self._copies[tensor]

    def _common_device(self, operands: list[torch.Tensor]) -> torch.device:
        """The device to run an op on.

        Inside a unit it is the unit's device, unless the largest operand is a weight. Between units
        it is the largest operand's device.
        """
        largest = max(operands, key=lambda tensor: (tensor.numel(), tensor.device == self.device))
        stays = not self.is_in_unit or isinstance(largest, torch.nn.Parameter)
        return largest.device if stays else self.device

    def _to_another_gpu(
        self, tensor: torch.Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> torch.Tensor:
        """Makes a model's own ``to`` use our checked copy, rather than an untested direct copy."""
        for argument in (*args, kwargs.get("device")):
            device = argument.device if isinstance(argument, torch.Tensor) else argument
            if isinstance(device, torch.device) and device.type == tensor.device.type:
                return tensor if device.index is None else self.move(tensor, device)
        return tensor

    def run(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if self._is_moving:
            return function(*args, **kwargs)
        if function is torch.Tensor.to:
            args = (self._to_another_gpu(args[0], args[1:], kwargs), *args[1:])
        elif (
            self._has_inference_tensors
            and (changed := _written(function, args, kwargs)) is not None
        ):
            self._forget(changed)
        try:
            return function(*args, **kwargs)
        except (RuntimeError, ValueError) as error:
            operands = [tensor for tensor in tensors_in((args, kwargs)) if not tensor.is_meta]
            if len({tensor.device for tensor in operands}) < 2 or isinstance(
                error, torch.OutOfMemoryError
            ):
                raise
        changed = _written(function, args, kwargs)
        device = self._common_device(operands) if changed is None else changed.device
        args, kwargs = replaced((args, kwargs), lambda value: self.move(value, device))
        return function(*args, **kwargs)
