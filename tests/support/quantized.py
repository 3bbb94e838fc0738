"""The reference for quantized models: bitsandbytes' own weights, held by a float model."""

import importlib.util

import torch
import transformers
from transformers.pytorch_utils import Conv1D

import blockspread as bs
from support import families

# A stock GPU image lacks it, and must still collect every test and run those that use a GPU.
bnb = (
    importlib.import_module("bitsandbytes.functional")
    if importlib.util.find_spec("bitsandbytes")
    else None
)

CONFIGS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "fp4": {"load_in_4bit": True},
    "nf4 twice": {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
    },
    "int8": {"load_in_8bit": True},
}
# A Llama whose widths are whole blocks, unlike those of the usual tiny models.
WHOLE_BLOCKS = {
    "hidden_size": 64,
    "intermediate_size": 192,
    "head_dim": 16,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
}


def on_cpu(source, **options):
    return bs.load(source, **options).spread_on_devices(["cpu"])


def config(kind, **changes):
    return transformers.BitsAndBytesConfig(**CONFIGS[kind], **changes)


def round_trip(weight, dtype):
    """A [outputs, inputs] tensor, after bitsandbytes has quantized and decoded it."""
    weight = weight.contiguous()
    if dtype == "int8":
        return bnb.int8_vectorwise_dequant(*bnb.int8_vectorwise_quant(weight.half())[:2])
    codes, state = bnb.quantize_4bit(weight.float(), quant_type=dtype)
    return bnb.dequantize_4bit(codes, state).reshape(weight.shape)


def load(name, folder, **options):
    """transformers' quantized model, from a float folder with a config or from a quantized one."""
    return families.from_folder(
        name, folder, device_map="cpu", **{"dtype": torch.float32} | options
    )


def decoded_weights(module):
    """The weights that transformers holds quantized, as a float model has them."""
    weights = {}
    for name, layer in module.named_modules():
        weight = getattr(layer, "weight", None)
        if (state := getattr(weight, "quant_state", None)) is not None:
            values = bnb.dequantize_4bit(weight.data, state).reshape(state.shape)
        elif (scales := getattr(weight, "SCB", None)) is not None:
            values = bnb.int8_vectorwise_dequant(weight.data, scales)
        else:
            continue
        weights[f"{name}.weight"] = values.T if issubclass(layer.source_cls, Conv1D) else values
    return weights


def holding(reference, weights):
    """The float model, with these weights in place of its own."""
    assert not reference.load_state_dict(weights, strict=False).unexpected_keys
    return reference


def rounded_like(reference, types):
    """The float model after bitsandbytes has rounded each named weight, or each of its experts."""
    state, weights = reference.state_dict(), {}
    for name, dtype in types.items():
        weight, layer = state[name], reference.get_submodule(name.rpartition(".")[0])
        if weight.ndim == 3:
            weights[name] = torch.stack([round_trip(expert, dtype) for expert in weight])
        elif isinstance(layer, Conv1D):
            weights[name] = round_trip(weight.T, dtype).T
        else:
            weights[name] = round_trip(weight, dtype)
    return holding(reference, weights)
