"""transformers' `quantization_config`: reads that of bitsandbytes, and refuses the others."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from .._io.repository import LOAD_THE_ORIGINAL
from .._util.arguments import choice, flag, strings, suggestion
from ..errors import CheckpointError

TYPES = ("nf4", "fp4", "int8")

# A config field of ours. It marks floats that are decoded weights plus a small update.
MERGED = "merged_over_quantized_weights"

_KEYS = (
    "quant_method",
    "load_in_4bit",
    "load_in_8bit",
    "_load_in_4bit",
    "_load_in_8bit",
    "bnb_4bit_quant_type",
    "bnb_4bit_use_double_quant",
    "llm_int8_skip_modules",
    "llm_int8_has_fp16_weight",
    # These only say how bitsandbytes multiplies, and where and how it holds the bytes.
    "bnb_4bit_compute_dtype",
    "bnb_4bit_quant_storage",
    "llm_int8_threshold",
    "llm_int8_enable_fp32_cpu_offload",
)
_METHOD_NAMES = {"gptq": "GPTQ", "awq": "AWQ", "fp8": "FP8", "fbgemm_fp8": "FP8", "gguf": "GGUF"}
_FOREIGN_TENSORS = {
    "qweight": "GPTQ or AWQ",
    "weight_scale_inv": "FP8",
    "weight_scale": "FP8 or compressed-tensors",
}


@dataclass(frozen=True)
class BitsAndBytes:
    """The settings of a `BitsAndBytesConfig` that matter here."""

    dtype: str
    rounds_scales: bool = False
    # The modules that stay floats. None stands for the head and the tied weights.
    skipped: tuple[str, ...] | None = None
    # The type that bitsandbytes would multiply in. Here the model's own type decides that.
    compute_dtype: str = "float32"

    def skips(self, module: str) -> bool:
        """An entry is the end of a name, or a regular expression for a module or a parent."""
        parents = [module[: dot.start()] for dot in re.finditer(r"\.|$", module)]
        return any(
            module.endswith(entry) or any(re.fullmatch(entry.rstrip("."), at) for at in parents)
            for entry in self.skipped or ()
        )


def is_config(value: Any) -> bool:
    """Whether a value of `quantize=` is a quantization config, rather than a mapping of globs."""
    if not isinstance(value, Mapping):
        return hasattr(value, "to_dict")
    return any(str(key).startswith(("quant_method", "load_in_", "bnb_", "llm_")) for key in value)


def _foreign_method(fields: Mapping[str, Any]) -> str | None:
    method = fields.get("quant_method") or "bitsandbytes"
    method = str(getattr(method, "value", method)).lower()
    return None if method == "bitsandbytes" else _METHOD_NAMES.get(method, method)


def _read(fields: Mapping[str, Any]) -> BitsAndBytes:
    four, eight = (flag(key, fields.get(key)) for key in ("load_in_4bit", "load_in_8bit"))
    if four == eight:
        raise ValueError("exactly one of load_in_4bit and load_in_8bit must be true")
    if eight and flag("llm_int8_has_fp16_weight", fields.get("llm_int8_has_fp16_weight")):
        raise ValueError("llm_int8_has_fp16_weight keeps the weights in floats; leave it out")
    listed = fields.get("llm_int8_skip_modules")
    skipped = None if listed is None else tuple(strings("each of llm_int8_skip_modules", listed))
    for entry in skipped or ():
        try:
            re.compile(entry.rstrip("."))
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(
                f"{entry!r} in llm_int8_skip_modules is no pattern: {error}"
            ) from error
    if eight:
        return BitsAndBytes("int8", skipped=skipped)
    dtype = choice("bnb_4bit_quant_type", fields.get("bnb_4bit_quant_type", "fp4"), TYPES[:2])
    twice = flag("bnb_4bit_use_double_quant", fields.get("bnb_4bit_use_double_quant"))
    compute_dtype = str(fields.get("bnb_4bit_compute_dtype")).removeprefix("torch.")
    return BitsAndBytes(dtype, twice, skipped, compute_dtype)


def from_argument(value: Any) -> BitsAndBytes:
    """Reads a `BitsAndBytesConfig` or its dict."""
    fields = value.to_dict() if hasattr(value, "to_dict") else value
    if not isinstance(fields, Mapping):
        raise TypeError(
            f"quantization_config must be a BitsAndBytesConfig or its dict, not {value!r}"
        )
    if method := _foreign_method(fields):
        raise ValueError(f'blockspread cannot quantize with {method}; use quantize="nf4" or "int8"')
    for key in fields:
        if key not in _KEYS:
            raise ValueError(f"a BitsAndBytesConfig has no {key!r}.{suggestion(str(key), _KEYS)}")
    return _read(fields)


def from_model_config(fields: Any) -> BitsAndBytes | None:
    """Reads the member `quantization_config` of a model's config."""
    if not fields:
        return None
    fields = fields.to_dict() if hasattr(fields, "to_dict") else fields
    is_known = isinstance(fields, Mapping) and is_config(fields)
    if method := _foreign_method(fields) if is_known else "a method that its config does not name":
        raise CheckpointError(f"the model is quantized with {method}. {LOAD_THE_ORIGINAL}")
    try:
        return _read(fields)
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"the config's quantization_config is wrong: {error}") from error


def refuse_foreign_tensors(names: Collection[str], origin: str) -> None:
    """Catches another method's checkpoint whose config does not declare it."""
    for name in names:
        if method := _FOREIGN_TENSORS.get(name.rpartition(".")[2]):
            raise CheckpointError(f"{origin} has {name}, so it is in {method}. {LOAD_THE_ORIGINAL}")


def to_model_config(dtype: str, float_type: str, skipped: Collection[str]) -> dict[str, Any]:
    four_bits = {
        "bnb_4bit_quant_type": dtype,
        "bnb_4bit_use_double_quant": False,
        "bnb_4bit_compute_dtype": float_type,
    }
    return {
        "quant_method": "bitsandbytes",
        "load_in_4bit": dtype != "int8",
        "load_in_8bit": dtype == "int8",
        **({} if dtype == "int8" else four_bits),
        "llm_int8_skip_modules": sorted(skipped),
    }
