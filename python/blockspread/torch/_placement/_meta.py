"""Copies a module to the meta device, as it will be once it is loaded and prepared for a workload.

A copy has shapes and no values, and changing or running it leaves the module as it was.
"""

import copy
import functools
import re
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ..._placement.workload import Workload
from ..._util.arguments import choice
from ..._util.signals import shielded
from .. import _embeddings
from .._blocks import prefixes_of
from . import _quantized

# The attributes through which a wrapper or a hook would reach the original module.
_WRAPPERS = ("forward", "generate", "_old_forward", "_hf_hook", "_compiled_call_impl")


class QuantizedLinear(nn.Module):
    """Takes as many bytes as a quantized linear layer, and has the activations of a frozen one."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.in_features, self.out_features = layer.in_features, layer.out_features
        tensors = (*layer.parameters(), *layer.buffers())
        size = sum(map(_quantized.stored_bytes, tensors))
        self.register_buffer("weight", torch.empty(size, dtype=torch.uint8, device="meta"))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        shape = (self.in_features, self.out_features)
        x.new_empty(shape)  # the decoded weight, which lasts for this call only
        return x @ x.new_empty(()).expand(shape)


class _Copier:
    def __init__(self, dtype: torch.dtype | None) -> None:
        self._dtype = dtype
        self._copies: dict[int, Any] = {}

    def __call__(self, value: Any) -> Any:
        """Copies modules, tensors and the containers around them. Shared ones stay shared."""
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, nn.Module):
            return self._module(value)
        if isinstance(value, torch.Tensor):
            return self._copies.setdefault(id(value), self._tensor(value))
        if isinstance(value, types.MethodType) and isinstance(value.__self__, nn.Module):
            return types.MethodType(value.__func__, self(value.__self__))
        if type(value) in (list, tuple, set):
            return type(value)(map(self, value))
        if isinstance(value, dict):
            result = copy.copy(value)
            result.update({key: self(item) for key, item in value.items()})
            return result
        return value

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        is_weight = isinstance(tensor, nn.Parameter)
        dtype = self._dtype if is_weight and tensor.is_floating_point() else None
        empty = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device="meta")
        return nn.Parameter(empty, tensor.requires_grad) if is_weight else empty

    def _module(self, module: nn.Module) -> nn.Module:
        if _quantized.is_quantized_linear(module):
            return self._copies.setdefault(id(module), QuantizedLinear(module))
        result = self._copies[id(module)] = object.__new__(type(module))
        hooks = {key: type(value)() for key, value in vars(nn.Module()).items() if "hooks" in key}
        own = {k: v for k, v in vars(module).items() if k not in hooks and k not in _WRAPPERS}
        vars(result).update(hooks | {key: self(value) for key, value in own.items()})
        if "_orig_mod" in module._modules:  # from torch.compile
            vars(result)["forward"] = result._modules["_orig_mod"]
        return result


def read_dtype(dtype: Any) -> torch.dtype | None:
    """None and "auto" keep the dtype that the weights have."""
    found = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if dtype not in (None, "auto") and getattr(found, "is_floating_point", None) is not True:
        raise ValueError(
            f'dtype must be a float type, such as "bfloat16", or "auto", not {dtype!r}'
        )
    return None if dtype == "auto" else found


def dtype_of(module: nn.Module) -> torch.dtype:
    """The dtype of the largest weight that is not quantized."""
    floats = (
        p for p in module.parameters() if p.is_floating_point() and not _quantized.is_subclassed(p)
    )
    return max(floats, key=torch.numel, default=torch.empty(0)).dtype


def read_quantization(quantize: Any, quantization_config: Any, dtype: Any) -> Any:
    """The config for transformers that either option stands for, or None."""
    if quantize is not None and quantization_config is not None:
        raise ValueError("pass quantize or quantization_config, but not both")
    if not isinstance(quantize, str):
        return quantization_config if quantize is None else quantize
    from transformers import BitsAndBytesConfig

    if choice("quantize", quantize, ("nf4", "fp4", "int8")) == "int8":
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=quantize,
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )


def can_quantize(module: nn.Module) -> bool:
    return hasattr(type(module), "_from_config") and not is_quantized(module)


def is_quantized(module: nn.Module) -> bool:
    return any(map(_quantized.is_quantized_linear, module.modules()))


def replace_quantized_layers(module: Any, config: Any, *, is_stored_so: bool = False) -> None:
    """Has transformers replace the layers of an empty model, as it does before it loads one."""
    from transformers.quantizers import AutoHfQuantizer

    quantizer = AutoHfQuantizer.from_config(config, pre_quantized=is_stored_so)
    quantizer.validate_environment(device_map=None, weights_only=True)
    module.config = copy.deepcopy(module.config)
    with shielded(torch.device("meta")):
        quantizer.preprocess_model(
            module, device_map=None, keep_in_fp32_modules=module._keep_in_fp32_modules
        )


def as_loaded(module: nn.Module, dtype: torch.dtype | None, quantization_config: Any) -> nn.Module:
    """`quantization_config` may also be a value of `quantize`."""
    result = _Copier(dtype)(module)
    if quantization_config is None:
        return result
    if not can_quantize(module):
        raise ValueError(
            "only a transformers model that is not yet quantized can be planned with quantize or "
            "quantization_config"
        )
    replace_quantized_layers(result, read_quantization(quantization_config, None, dtype))
    return _Copier(None)(result)


def has_adapters(module: nn.Module) -> bool:
    return any("lora_" in name for name, _ in module.named_parameters())


def _features(layer: Any) -> tuple[int, ...]:
    """A linear layer's input and output sizes. GPT-2's layers store their weight transposed."""
    if isinstance(layer, nn.Linear | QuantizedLinear):
        return layer.in_features, layer.out_features
    return tuple(layer.weight.shape) if type(layer).__name__ == "Conv1D" else ()


def _targets(
    module: nn.Module, wanted: str | Sequence[str] | None, blocks: Sequence[str]
) -> list[Any]:
    """The linear layers whose names match, as in PEFT."""

    def matches(name: str) -> bool:
        if wanted is None or wanted == "all-linear":
            return f"{name}.".startswith(prefixes)
        if isinstance(wanted, str):
            return re.fullmatch(wanted, name) is not None
        return any(f".{name}".endswith(f".{each}") for each in wanted)

    prefixes = prefixes_of(blocks)
    return [layer for name, layer in module.named_modules() if _features(layer) and matches(name)]


def can_adapt(module: nn.Module, blocks: Sequence[str]) -> bool:
    return bool(_targets(module, None, blocks))


def _run_adapter(layer: Any, inputs: tuple[torch.Tensor, ...], output: Any) -> torch.Tensor:
    linear = nn.functional.linear
    update = linear(linear(inputs[0].float(), layer.lora_A), layer.lora_B)
    return (output + update).to(output.dtype)


def prepare(module: nn.Module, workload: Workload, blocks: Sequence[str]) -> None:
    """Freezes a copy and adds adapters to it, as the workload says. PEFT's are in float32."""
    if workload.freeze_embeds:
        _embeddings.freeze(module)
    if workload.lora_rank is None or has_adapters(module):
        return
    wanted = workload.lora_target_modules
    if not (targets := _targets(module, wanted, blocks)):
        raise ValueError(f"lora_target_modules={wanted!r} matches no linear layer of this module")
    module.requires_grad_(False)
    empty = functools.partial(torch.empty, dtype=torch.float32, device="meta")
    for layer in targets:
        inputs, outputs = _features(layer)
        layer.lora_A = nn.Parameter(empty(workload.lora_rank, inputs))
        layer.lora_B = nn.Parameter(empty(outputs, workload.lora_rank))
        layer.register_forward_hook(_run_adapter)
