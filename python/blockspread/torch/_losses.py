"""The core's losses as autograd functions.

Their results and gradients are PyTorch's own tensors. The core's stream waits for PyTorch's current
stream before it reads or writes them, and has finished when the call returns.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from .._devices import exchange
from .._devices.opening import shared_device
from .._losses import read_labels
from .._runtime import batches
from ._transfer import move


def _run(
    op: str,
    inputs: Sequence[torch.Tensor | None],
    wanted: Sequence[bool],
    labels: torch.Tensor,
    options: batches.LossOptions,
    scale: float,
    weights: torch.Tensor | None = None,
) -> tuple[torch.Tensor, list[torch.Tensor | None]]:
    """Returns each row's loss and the wanted gradients. All but the first gradient are float32."""
    losses = torch.zeros(labels.shape, dtype=torch.float32, device=labels.device)
    gradients = [
        torch.zeros_like(tensor, dtype=torch.float32 if position else None) if is_wanted else None
        for position, (tensor, is_wanted) in enumerate(zip(inputs, wanted, strict=True))
    ]
    if len(labels):
        gpu = labels.device.index if labels.is_cuda else None
        operands = (
            tuple(None if t is None else exchange.borrow(t, "an operand") for t in side)
            for side in ((losses, *gradients), (*inputs, labels, weights))
        )
        settings = {"label_smoothing": options.label_smoothing, "z_loss": options.z_loss}
        settings |= {"scale": 1.0, "gradient_scale": scale}
        shared_device(gpu, for_ops=True).run(op, next(operands), next(operands), settings)
    return losses, gradients


class _Loss(torch.autograd.Function):
    """A reduced loss gets its gradients in the forward pass. Per-row losses need a second pass."""

    @staticmethod
    def forward(
        context: Any,
        op: str,
        labels: torch.Tensor,
        options: batches.LossOptions,
        scale: float,
        needs_gradients: bool,
        *inputs: Any,
    ) -> torch.Tensor:
        context.wanted = [needs_gradients and each for each in context.needs_input_grad[5:]]
        context.by_row = (op, options) if options.reduction == "none" else None
        wanted = [each and not context.by_row for each in context.wanted]
        losses, gradients = _run(op, inputs, wanted, labels, options, scale)
        context.save_for_backward(*((labels, *inputs) if context.by_row else gradients))
        return losses if context.by_row else (losses.sum(dtype=torch.float64) * scale).float()

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if context.by_row:
            (op, options), (labels, *inputs) = context.by_row, context.saved_tensors
            weights = gradient.float().reshape(-1).contiguous()[:, None]
            gradients = _run(op, inputs, context.wanted, labels, options, 1.0, weights)[1]
        else:
            gradients = [
                None if each is None else each * gradient for each in context.saved_tensors
            ]
        return (None,) * 5 + tuple(gradients)


def _matrix(
    tensor: Any, name: str, dtype: torch.dtype, device: torch.device | None = None
) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point():
        found = (
            getattr(tensor, "dtype", None)
            if isinstance(tensor, torch.Tensor)
            else type(tensor).__name__
        )
        raise TypeError(f"{name} must be a PyTorch tensor of floats, not {found}")
    if tensor.ndim == 0 or tensor.shape[-1] == 0:
        raise ValueError(
            f"{name} needs a last axis that is not empty; its shape is {tuple(tensor.shape)}"
        )
    if device not in (None, tensor.device):
        tensor = move(tensor, device, "auto")
    return tensor.to(dtype).contiguous().view(-1).view(-1, tensor.shape[-1])


def _loss(
    op: str,
    inputs: Sequence[Any],
    shape: torch.Size,
    vocab_size: int,
    labels: Any,
    ignore_index: int,
    options: batches.LossOptions,
) -> torch.Tensor:
    column = read_labels(labels, tuple(shape), vocab_size, ignore_index)
    scale = options.scale(int((column >= 0).sum()))
    on_device = torch.from_numpy(column).to(inputs[0].device)
    loss = _Loss.apply(op, on_device, options, scale, torch.is_grad_enabled(), *inputs)
    return loss.view(shape) if options.reduction == "none" else loss


def cross_entropy(
    logits: torch.Tensor,
    labels: Any,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    reduction: str = "mean",
) -> torch.Tensor:
    """`bs.cross_entropy`, differentiable by PyTorch. The classes are the last axis of `logits`.

    >>> blockspread.torch.cross_entropy(logits, labels, z_loss=1e-4).backward()
    """
    options = batches.LossOptions(label_smoothing, z_loss, reduction)
    rows = _matrix(logits, "logits", torch.float32)
    return _loss(
        "cross_entropy", [rows], logits.shape[:-1], rows.shape[1], labels, ignore_index, options
    )


def _gemm_dtype(hidden: Any, weight: Any) -> torch.dtype:
    """bfloat16 on a GPU whose autocast or hidden states are bfloat16, and otherwise float32.

    In float16 the logits' gradient would underflow, because it is computed before any loss scale is
    known.
    """
    is_gpu = isinstance(weight, torch.Tensor) and weight.is_cuda
    autocasts = torch.is_autocast_enabled("cuda")
    dtype = torch.get_autocast_dtype("cuda") if autocasts else getattr(hidden, "dtype", None)
    return torch.bfloat16 if is_gpu and dtype == torch.bfloat16 else torch.float32


def linear_cross_entropy(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    labels: Any,
    *,
    bias: torch.Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    reduction: str = "mean",
) -> torch.Tensor:
    """`bs.linear_cross_entropy`, differentiable by PyTorch: the loss of a head, without its logits.

    >>> blockspread.torch.linear_cross_entropy(hidden, module.lm_head.weight, labels).backward()
    """
    options = batches.LossOptions(label_smoothing, z_loss, reduction)
    dtype = _gemm_dtype(hidden, weight)
    matrix = _matrix(weight, "weight", dtype)
    rows = _matrix(hidden, "hidden", dtype, matrix.device)
    vocab_size = max(len(matrix), 1)
    batches.check_shape(
        "weight", tuple(weight.shape), "[vocabulary, hidden size]", (vocab_size, rows.shape[1])
    )
    if bias is not None:
        bias = _matrix(bias, "bias", torch.float32, matrix.device)
        batches.check_shape("bias", tuple(bias.shape), "the vocabulary", (1, vocab_size))
    return _loss(
        "head_loss",
        [rows, matrix, bias],
        hidden.shape[:-1],
        vocab_size,
        labels,
        ignore_index,
        options,
    )
