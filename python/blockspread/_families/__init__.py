"""The model families. Each has a builder in csrc/models, and a description of its names here."""

from collections.abc import Mapping
from typing import Any

from ..errors import CheckpointError
from .family import Family
from .t5 import T5

__all__ = ["Family", "family_of"]

_BY_MODEL_TYPE = {"t5": T5, "mt5": T5}


def family_of(config: Mapping[str, Any]) -> Family:
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in _BY_MODEL_TYPE:
        found = "has no model_type" if model_type is None else f"has the model_type {model_type!r}"
        raise CheckpointError(f"the config {found}; blockspread runs {', '.join(_BY_MODEL_TYPE)}")
    return _BY_MODEL_TYPE[model_type]
