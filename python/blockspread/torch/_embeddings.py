"""Finds the token and position embeddings of any module."""

import re

from torch import nn

_POSITION_TABLE = re.compile(r"pos(ition(al)?)?_?(emb|enc)")


def freeze(module: nn.Module) -> nn.Module:
    """As for native models, an attention's table of biases is not among them; nor is an adapter."""
    tables = [
        parameter
        for name, layer in module.named_modules()
        for key, parameter in layer.named_parameters(recurse=False)
        if (isinstance(layer, nn.Embedding) and "bias" not in name) or _POSITION_TABLE.match(key)
    ]
    if not tables:
        raise ValueError(f"{type(module).__name__} has no token or position embeddings to freeze")
    for table in tables:
        table.requires_grad_(False)
        table.grad = None
    return module
