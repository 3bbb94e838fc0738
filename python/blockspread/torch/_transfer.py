"""Moves PyTorch's tensors with the core's checked copies."""

from typing import Any

import torch

from .._devices.naming import DeviceName
from . import _copies


def torch_device(name: DeviceName) -> torch.device:
    """The CPU devices all share one memory."""
    return torch.device("cpu") if name.gpu is None else torch.device("cuda", name.gpu)


def is_plain(tensor: torch.Tensor) -> bool:
    """Sparse, quantized and subclassed tensors know best how to move themselves."""
    is_ordinary = (
        type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    )
    is_dense = is_ordinary and not (tensor.is_quantized or tensor.is_nested)
    is_transformed = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return is_dense and not is_transformed and tensor.numel() > 0


def start_copy(
    tensor: torch.Tensor, device: torch.device, transport: str, in_step: bool = True
) -> tuple[torch.Tensor, _copies.Wait | None]:
    """Like `copy`, but if a `Wait` is returned too, the caller calls it before using the result."""
    if not is_plain(tensor):
        return tensor.detach().to(device), None
    source = tensor.detach().resolve_conj().resolve_neg()
    if in_step and source.is_cuda and device.type == "cuda":
        return _copies.send(source, device, transport)
    return _copies.copy_and_block(source, device, transport, in_step), None


def copy(
    tensor: torch.Tensor, device: torch.device, transport: str, in_step: bool = True
) -> torch.Tensor:
    """Copies a tensor without tracking gradients, for use on the device's current stream.

    In a step, a copy between GPUs is only queued. Any other copy is done when the call returns.
    """
    result, wait = start_copy(tensor, device, transport, in_step)
    if wait:
        wait()
    return result


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, tensor: torch.Tensor, device: torch.device, transport: str
    ) -> torch.Tensor:
        context.way_back = (tensor.device, transport)
        return copy(tensor, device, transport)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return move(gradient, *context.way_back), None, None


def move(tensor: torch.Tensor, device: torch.device, transport: str) -> torch.Tensor:
    """Moves a tensor differentiably. Its gradient comes back by the same route."""
    return _Move.apply(tensor, device, transport) if is_plain(tensor) else tensor.to(device)
