"""The true size of a quantized weight, and how its layer moves.

bitsandbytes keeps a weight's scales in attributes of the weight or of its layer, where PyTorch does
not see them. Other libraries use buffers, or a tensor subclass that wraps several tensors.
"""

from typing import Any

import torch
from torch import nn

_FLOAT32_BYTES = 4
# bitsandbytes has a scale for each 64 weights, and with double quantization one for 256 scales.
_BLOCK, _SCALES_BLOCK = 64, 256


def is_subclassed(tensor: torch.Tensor) -> bool:
    return type(tensor) not in (torch.Tensor, nn.Parameter)


def shape_of(weight: torch.Tensor) -> torch.Size:
    """The shape before any packing."""
    return getattr(getattr(weight, "quant_state", None), "shape", weight.shape)


def stored_bytes(tensor: Any) -> int:
    """The bytes of a tensor with its scales, or those it will have once it has been quantized."""
    count = shape_of(tensor).numel()
    if hasattr(tensor, "quant_state"):
        scales = count // _BLOCK
        if tensor.compress_statistics:
            return count // 2 + scales + _FLOAT32_BYTES * (scales // _SCALES_BLOCK)
        return count // 2 + _FLOAT32_BYTES * scales
    if hasattr(tensor, "SCB") and not tensor.has_fp16_weights:
        return count + _FLOAT32_BYTES * len(tensor)
    if hasattr(tensor, "__tensor_flatten__"):
        return sum(stored_bytes(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return count * tensor.element_size()


def is_quantized_linear(module: nn.Module) -> bool:
    """Whether the module is a linear layer whose weight is not an ordinary tensor of floats."""
    if not hasattr(module, "in_features") or not hasattr(module, "out_features") or module._modules:
        return False
    weight = module._parameters.get("weight")
    return weight is None or is_subclassed(weight) or weight.element_size() == 1


def move_layer(layer: Any, device: torch.device) -> None:
    """Calls `layer.to`, with the steps that bitsandbytes' layers need around it."""
    weight = layer._parameters.get("weight")
    if getattr(getattr(weight, "quant_state", None), "packing_format_for_cpu", False):
        layer.state_dict()  # undoes the packing for a CPU's kernel, which a GPU would misread
    is_int8 = hasattr(layer, "init_8bit_state")
    if is_int8 and weight.CB is not None:
        layer.init_8bit_state()  # as the first call does; before that, `to` leaves the scales
    layer.to(device)
    if is_int8 and layer.state.CB is not None and not layer.state.has_fp16_weights:
        layer.state.CB = layer.weight.data  # `to` has made two copies of the weight
