"""Finds the saved-tensor hooks of the calling thread, such as checkpointing's or `save_on_cpu`."""

from collections.abc import Callable
from typing import Any

import torch

from ..._util.signals import uninterrupted
from ...errors import warn

Hooks = tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]]

_QUERY = "_top_saved_tensors_default_hooks"


def are_active() -> bool:
    """Before 2.8 PyTorch has no query, but it refuses to disable hooks while some are active."""
    if hasattr(torch._C._autograd, _QUERY):
        return _innermost() is not None
    try:
        with uninterrupted(), torch.autograd.graph.disable_saved_tensors_hooks("a query"):
            return False
    except RuntimeError:
        return True


def _innermost() -> Hooks | None:
    query = getattr(torch._C._autograd, _QUERY, None)
    return query and query(True)


def is_checkpointing() -> bool:
    """Whether the caller is inside a checkpoint, which will repeat its ops in the backward pass."""
    # A reentrant checkpoint is an autograd function, inside which forward-mode autograd is off.
    if not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
        return True
    hooks = _innermost()
    # Before PyTorch 2.8, any hooks may be a checkpoint's.
    return hooks[0].__module__ == "torch.utils.checkpoint" if hooks else are_active()


def for_other_threads() -> Hooks | None:
    """The innermost pack and unpack hooks, if there are any and PyTorch can return them."""
    if not are_active():
        return None
    if hooks := _innermost():
        return hooks
    warn(
        "the saved-tensor hooks around this step, such as save_on_cpu's, do not apply to its "
        "micro-batches, which run on other threads. That needs PyTorch 2.8 or later"
    )
    return None
