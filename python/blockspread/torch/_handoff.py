"""Moves a micro-batch's tensors across a stage boundary, forward and backward.

A copy must start in the sender's slot, or it would queue behind the sender's next micro-batch. The
receiver's stream must wait for it only in the receiver's slot, or the wait would hold up earlier
micro-batches. So the copies start, the thread pauses for its next slot, and the stream then waits.

Each tensor passes a `_Gate` and then a `_Send`. Autograd runs later nodes first, so all the
gradients are sent before the first gate pauses, and no op sees a gradient before its gate.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from . import _transfer
from ._copies import Wait

# Waits for the receiver's slot. It may return a function that does so for the backward pass.
Pause = Callable[[], Callable[[], None] | None]


@dataclass
class _Crossing:
    """The state that one tensor's `_Gate` and `_Send` share."""

    source: torch.device
    target: torch.device
    transport: str
    wait: Wait | None = None
    pause_backward: Callable[[], None] | None = None

    def start(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        result, self.wait = _transfer.start_copy(tensor, device, self.transport)
        return result

    def finish(self) -> None:
        wait, self.wait = self.wait, None  # it refers to the copy, which must not outlive its use
        if wait:
            wait()


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, crossing: _Crossing) -> torch.Tensor:
        context.crossing = crossing
        return tensor.detach()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        if context.crossing.pause_backward:
            context.crossing.pause_backward()
        context.crossing.finish()
        return gradient, None


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, crossing: _Crossing) -> torch.Tensor:
        context.crossing = crossing
        return crossing.start(tensor, crossing.target)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        crossing = context.crossing
        # `create_graph` needs a differentiable copy, and anomaly detection reads it at once.
        if torch.is_grad_enabled() or torch.is_anomaly_enabled():
            return _transfer.move(gradient, crossing.source, crossing.transport), None
        return crossing.start(gradient, crossing.source), None


def hand_off(
    tensors: Sequence[torch.Tensor], device: torch.device, transport: str, pause: Pause
) -> list[torch.Tensor]:
    """Moves plain tensors differentiably, and calls `pause` while the copies are under way."""
    crossings = [_Crossing(tensor.device, device, transport) for tensor in tensors]
    gated = list(map(_Gate.apply, tensors, crossings))
    moved = list(map(_Send.apply, gated, crossings))
    try:
        pause_backward = pause()
    finally:
        for crossing in crossings:
            crossing.finish()
    for crossing in crossings:
        crossing.pause_backward = pause_backward
    return moved
