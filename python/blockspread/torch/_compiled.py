"""Lets torch.compile trace a spread module, and keeps compiled blocks compiled in a pipeline.

Wrappers and torch function modes keep Python state, which the compiler cannot trace. So while it
traces, they step aside. A compiled block gets a second wrapper, outside its compiled code.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from .._util.signals import shielded_scope
from ..errors import warn
from . import _transfer

_ADVICE = "Compile its blocks instead: for block in bs.get_block_list(module): block.compile()"
_SHARED_GENERATORS = "graphsafe_rng_functionalization"


class EagerMode(TorchFunctionMode):
    """A mode that sees only the ops that are not compiled."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **(kwargs or {}))
        return self.run(function, args, kwargs or {})

    def run(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


@torch.library.custom_op("blockspread::move", mutates_args=())
def _move(tensor: torch.Tensor, device: torch.device, transport: str) -> torch.Tensor:
    """The checked copy, as an op that a compiled graph can hold."""
    return _transfer.copy(tensor.contiguous(), device, transport)


def _note_the_way_back(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.way_back = inputs[0].device, inputs[2]


_move.register_fake(lambda tensor, device, transport: tensor.new_empty(tensor.shape, device=device))
_move.register_autograd(
    lambda ctx, gradient: (_move(gradient, *ctx.way_back), None, None),
    setup_context=_note_the_way_back,
)


def moved(value: Any, device: torch.device, transport: str) -> Any:
    """Moves the tensors in `value`, in a way that the compiler can trace."""

    def move(tensor: torch.Tensor) -> torch.Tensor:
        return tensor if tensor.device == device else _move(tensor, device, transport)

    return tree_map_only(torch.Tensor, move, value)


@torch.compiler.assume_constant_result
def warn_of_a_whole_graph() -> bool:
    """The compiler calls this while it traces, so it does not break the graph."""
    warn(f"a module that is compiled as a whole is not pipelined. {_ADVICE}")
    return True


def _is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def _source(module: nn.Module) -> nn.Module:
    return module._modules.get("_orig_mod", module)


def eagerly(module: nn.Module) -> contextlib.AbstractContextManager[Any]:
    """Forces eager mode, if anything in the module is compiled."""
    is_compiled = any(map(_is_compiled, module.modules()))
    return torch.compiler.set_stance("force_eager") if is_compiled else contextlib.nullcontext()


@functools.cache
def _lend_device_guard() -> None:
    """Without a GPU, PyTorch 2.11 keeps an object of the first thread that compiles anything.

    It crashes once that thread has ended, so the first must not be a micro-batch's.
    """
    with FakeTensorMode():
        pass


@shielded_scope
def in_pipeline(module: nn.Module, blocks: Collection[nn.Module]) -> Iterator[None]:
    """Sets the compiler up for the micro-batches' threads."""
    compiled, ids = list(filter(_is_compiled, module.modules())), set(map(id, blocks))
    if compiled or threading.current_thread() is threading.main_thread():
        _lend_device_guard()
    with contextlib.ExitStack() as stack:
        # A graph that holds several blocks would hide the boundaries between stages.
        if any(sum(id(inner) in ids for inner in _source(each).modules()) > 1 for each in compiled):
            warn(f"a module that is compiled as a whole runs uncompiled in a pipeline. {_ADVICE}")
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        # With this setting, a checkpoint inside a graph would rewind a GPU's shared generator.
        if compiled and hasattr(torch._functorch.config, _SHARED_GENERATORS):
            stack.enter_context(torch._functorch.config.patch({_SHARED_GENERATORS: False}))
        yield
