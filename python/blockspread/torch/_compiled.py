"""Keeps torch.compile and the pipeline out of each other's way."""

import contextlib
from typing import Any

import torch
from torch import nn


def eagerly(module: nn.Module) -> contextlib.AbstractContextManager[Any]:
    """Forces eager mode, if anything in the module is compiled."""
    is_compiled = any(
        "_orig_mod" in each._modules or each._compiled_call_impl for each in module.modules()
    )
    return torch.compiler.set_stance("force_eager") if is_compiled else contextlib.nullcontext()
