"""Builds on the meta device the model that transformers' `from_pretrained` would load."""

import contextlib
import copy
import inspect
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..._io.repository import Repository
from ..._util.signals import shielded
from ...errors import CheckpointError
from . import _meta

# The keywords of `from_pretrained` that say where its files are.
_WHERE = (
    "cache_dir",
    "force_download",
    "proxies",
    "token",
    "revision",
    "local_files_only",
    "subfolder",
)
# The keywords that would replace a config's field of the same name, but do not mean that field.
_NOT_FIELDS = ("config", "dtype", "torch_dtype", "quantization_config")


def _base_of(name: Any, where: Mapping[str, Any]) -> Any:
    """The name of the base model if `name` is a PEFT adapter's, and otherwise None."""
    from transformers.utils import find_adapter_config_file

    if Path(name, where.get("subfolder", ""), "config.json").exists():
        return None
    file = find_adapter_config_file(str(name), **where)
    return file and json.loads(Path(file).read_text())["base_model_name_or_path"]


def _config(auto_class: Any, name: Any, keywords: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The config, and the keywords that it has not taken."""
    from transformers import AutoConfig

    given = keywords.get("config")
    rest = {key: value for key, value in keywords.items() if key not in _NOT_FIELDS}
    if hasattr(given, "to_dict"):
        return copy.deepcopy(given), rest
    if given is None and (given := _base_of(name, {k: v for k, v in rest.items() if k in _WHERE})):
        rest = {key: value for key, value in rest.items() if key not in ("revision", "subfolder")}
    reader = getattr(auto_class, "config_class", None) or AutoConfig
    return reader.from_pretrained(given or name, return_unused_kwargs=True, **rest)


def _dtype(config: Any, keywords: Mapping[str, Any], name: str) -> torch.dtype:
    """Without a dtype, transformers 5 keeps the checkpoint's, and transformers 4 uses float32."""
    import transformers

    default = torch.get_default_dtype()
    unsaid = default if transformers.__version__.startswith("4.") else "auto"
    given = keywords.get("dtype") or keywords.get("torch_dtype") or unsaid
    given = given.get("", default) if isinstance(given, Mapping) else given
    return _meta.read_dtype(given) or _meta.read_dtype(getattr(config, name)) or default


def _count_stored_head(model: Any, name: Any, keywords: Mapping[str, Any]) -> None:
    """A checkpoint may store a head of its own though its config ties it, as Flan-T5's does.

    transformers decides by comparing the two, which it must find on one device. So the tie stays,
    and the embedding gets the bytes of a second matrix.
    """
    head = getattr(model.get_output_embeddings(), "weight", None)
    tied = {key for key, p in model.named_parameters(remove_duplicate=False) if p is head}
    if head is None or len(tied) < 2:
        return
    with contextlib.suppress(CheckpointError):  # transformers has other ways to find a checkpoint
        stored = tied.intersection(Repository(name, keywords.get("revision")).tensor_names() or ())
        owners = [model.get_submodule(key.rpartition(".")[0]) for key in stored]
        if len(owners) > 1 and model.get_output_embeddings() in owners:
            second = nn.Embedding(*head.shape, dtype=head.dtype, device="meta")
            model.get_input_embeddings().add_module("stored_head", second)


def build(auto_class: Any, name: Any, keywords: Mapping[str, Any]) -> nn.Module:
    """`keywords` are those of `from_pretrained`. A quantized checkpoint gets its layers."""
    config, rest = _config(auto_class, name, keywords)
    dtype_name = "dtype" if hasattr(config, "dtype") else "torch_dtype"
    passed = ("attn_implementation", "experts_implementation")
    settings = {key: keywords[key] for key in passed if key in keywords}
    settings[dtype_name] = _dtype(config, keywords, dtype_name)
    with shielded(torch.device("meta")):
        if hasattr(auto_class, "_from_config"):
            own = inspect.signature(auto_class).parameters.keys() & rest.keys()
            model = auto_class._from_config(config, **settings, **{key: rest[key] for key in own})
        else:
            remote = {
                k: v for k, v in keywords.items() if k in ("trust_remote_code", "code_revision")
            }
            model = auto_class.from_config(config, **settings, **remote)
    _count_stored_head(model, name, keywords)
    if stored := getattr(config, "quantization_config", None):
        _meta.replace_quantized_layers(model, stored, is_stored_so=True)
    return model
