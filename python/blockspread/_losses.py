"""The loss on its own, computed on the device that has the logits or the hidden states."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import _core
from ._devices import exchange
from ._devices.inputs import check_positions, read_ids, shape_of
from ._devices.opening import shared_device
from ._devices.tensor import Tensor, borrow, device_of, transfer
from ._runtime import batches
from ._util.limits import VOCAB_SIZE


def _as_matrix(tensor: _core.Tensor) -> _core.Tensor:
    width = tensor.shape[-1]
    return tensor.view(0, [math.prod(tensor.shape[:-1]), width], [width, 1])


def _check_classes(count: int) -> None:
    if count > VOCAB_SIZE:
        raise ValueError(f"a loss may have at most {VOCAB_SIZE:,} classes, not {count:,}")


def _check_size(name: str, shape: tuple[int, ...]) -> None:
    if shape and shape[-1] > VOCAB_SIZE:
        raise ValueError(
            f"{name} may have a last axis of at most {VOCAB_SIZE:,}; its shape is {shape}"
        )
    if name == "weight":
        _check_classes(math.prod(shape[:-1]))
    check_positions(name, math.prod(shape[:-1]))


def _borrow_floats(value: Any, name: str) -> _core.Tensor:
    _check_size(name, shape_of(value))  # since borrowing copies a NumPy view or a list
    tensor = borrow(value, name)
    if not exchange.is_float(tensor):
        raise TypeError(f"{name} must hold floats, not {tensor.dtype}")
    if not tensor.shape or tensor.shape[-1] == 0:
        raise ValueError(f"{name} needs a last axis that is not empty; its shape is {tensor.shape}")
    _check_size(name, tensor.shape)
    return tensor


def _operand(tensor: _core.Tensor, gpu: int | None) -> _core.Tensor:
    """The tensor as a float32 matrix on this GPU. It is copied only if necessary."""
    if tensor.dtype != "float32" or not tensor.compact:
        tensor = _core.wrap(exchange.to_float32(tensor), "float32")
    return _as_matrix(tensor if tensor.gpu == gpu else exchange.copy_to(tensor, gpu))


def read_labels(value: Any, shape: tuple[int, ...], vocab_size: int, ignore_index: int) -> Any:
    """The labels as an int32 column, with -1 for those that are ignored."""
    _check_classes(vocab_size)
    labels = read_ids(value, "labels")
    batches.check_shape("labels", labels.shape, "the input's leading axes", shape)
    ignored = labels == batches.read_ignore_index(ignore_index)
    wrong = ~ignored & ((labels < 0) | (labels >= vocab_size))
    if wrong.any():
        place = tuple(int(index) for index in np.argwhere(wrong)[0])
        raise ValueError(
            f"labels{list(place)} is {labels[place]}, which is out of range: there are "
            f"{vocab_size} classes, and ignore_index is {ignore_index}"
        )
    return np.where(ignored, -1, labels).astype(np.int32).reshape(-1, 1)


def _run(
    op: str,
    inputs: Sequence[_core.Tensor | None],
    device_name: str,
    labels: Any,
    options: batches.LossOptions,
    return_grad: bool,
) -> Any:
    """Runs an op whose outputs are the losses and then the gradient of each float input."""
    first = inputs[0]
    assert first is not None
    device = shared_device(first.gpu, for_ops=True)
    scale = options.scale(int((labels >= 0).sum()))
    losses = device.zeros(labels.shape, "float32")
    gradients = [
        # The op sets the first gradient, and adds to the others.
        (device.zeros if position else device.empty)(tensor.shape, "float32")
        for position, tensor in enumerate(inputs)
        if tensor is not None and return_grad
    ]
    if len(labels):
        device.run(
            op,
            (losses, *map(_as_matrix, gradients)),
            (
                *(None if tensor is None else _operand(tensor, first.gpu) for tensor in inputs),
                exchange.copy_to(_core.wrap(labels, "int32"), first.gpu),
            ),
            {
                "scale": 1.0,
                "label_smoothing": options.label_smoothing,
                "z_loss": options.z_loss,
                "gradient_scale": scale,
            },
        )
    each = exchange.to_float32(losses).reshape(first.shape[:-1])
    loss = transfer(options.reduce(each, scale), device_name)
    return (loss, *(Tensor(raw, device_name) for raw in gradients)) if return_grad else loss


def cross_entropy(
    logits: Any,
    labels: Any,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    reduction: str = "mean",
    return_grad: bool = False,
) -> Any:
    """The cross-entropy of `logits` [..., classes] against `labels` [...], on any devices.

    It is computed in float32 on the logits' device. `z_loss` is the weight of each counted label's
    squared log-sum-exp. With `return_grad` the result is ``(loss, d_logits)``; for
    ``reduction="none"``, `d_logits` is the gradient of the summed losses.

    >>> float(bs.cross_entropy([[0.0, 0.0]], [1]))
    0.6931471824645996
    """
    options = batches.LossOptions(label_smoothing, z_loss, reduction)
    raw = _borrow_floats(logits, "logits")
    column = read_labels(labels, raw.shape[:-1], raw.shape[-1], ignore_index)
    return _run("cross_entropy", [raw], device_of(logits, raw), column, options, return_grad)


def linear_cross_entropy(
    hidden: Any,
    weight: Any,
    labels: Any,
    *,
    bias: Any = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    reduction: str = "mean",
    return_grad: bool = False,
) -> Any:
    """`cross_entropy` of ``hidden @ weight.T + bias``, without materializing all the logits.

    `weight` is [vocabulary, hidden size], and the work is done on its device. With `return_grad`
    the result is ``(loss, d_hidden, d_weight)``, followed by ``d_bias`` if there is a bias.

    >>> loss, d_hidden, d_weight = bs.linear_cross_entropy(h, w, labels, return_grad=True)
    """
    options = batches.LossOptions(label_smoothing, z_loss, reduction)
    raw_hidden, raw_weight = _borrow_floats(hidden, "hidden"), _borrow_floats(weight, "weight")
    vocab_size = raw_weight.shape[0]
    expected = (max(vocab_size, 1), raw_hidden.shape[-1])
    batches.check_shape("weight", raw_weight.shape, "[vocabulary, hidden size]", expected)
    raw_bias = None if bias is None else _borrow_floats(bias, "bias")
    if raw_bias is not None and raw_bias.shape != (1, vocab_size):
        batches.check_shape("bias", raw_bias.shape, "the vocabulary", (vocab_size,))
    column = read_labels(labels, raw_hidden.shape[:-1], vocab_size, ignore_index)
    if raw_hidden.gpu != raw_weight.gpu:
        raw_hidden = exchange.copy_to(raw_hidden, raw_weight.gpu)
    inputs = [raw_hidden, raw_weight, raw_bias]
    return _run("head_loss", inputs, device_of(weight, raw_weight), column, options, return_grad)
