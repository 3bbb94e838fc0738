"""Runs the self-test's forward passes, and undoes what they do to the module."""

import contextlib
import random
from collections.abc import Callable, Collection, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from ..._util.signals import scope, shielded, shielded_scope
from .. import _compiled, _random
from .._nested import tensors_in
from . import _attributes
from ._attributes import Attribute

# A larger buffer of integers is a mask or a quantized weight, which is not worth a copy.
_MOST_INTEGERS = 1 << 16


def _refuse_to_unpack(nothing: None) -> Tensor:
    raise RuntimeError(
        "a backward pass reached a tensor from blockspread's self-test, which keeps no "
        "activations. A model that caches such tensors, or takes gradients in its forward pass, "
        "needs micro_batches=1, or loss_weight= in bs.forward_backward"
    )


@shielded_scope
def unrecorded_pass() -> Iterator[None]:
    """Wraps a pass that keeps no activations, and leaves the random generators as they were."""
    states = random.getstate(), np.random.get_state(), torch.default_generator.get_state()
    try:
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, _refuse_to_unpack):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.default_generator.set_state(states[2])


class _State:
    """A snapshot of a module's attributes, and of the contents of its buffers."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.values = _attributes.snapshot(module)
        self._contents = {
            at: value.detach().clone()
            for at, value in self.values.items()
            if at.name == "_buffers" and isinstance(value, Tensor) and not value.is_meta
            if value.is_floating_point() or value.numel() <= _MOST_INTEGERS
        }

    def changed(self) -> set[Attribute]:
        now, before = _attributes.snapshot(self._module), self.values
        rebound = {at for at in now.keys() & before.keys() if now[at] is not before[at]}
        written = {at for at, old in self._contents.items() if not torch.equal(before[at], old)}
        return (now.keys() ^ before.keys()) | rebound | written

    def restore(self, attributes: Collection[Attribute]) -> None:
        _attributes.restore(self._module, attributes, self.values)
        for at in self._contents.keys() & attributes:
            # An earlier call's graph may be watching the buffer's version.
            self.values[at].data = self._contents[at]


@scope
def undone(module: nn.Module, warm_up: Callable[[], object]) -> Iterator[_attributes.Values]:
    """Runs `warm_up`, which is a forward pass, and then the block's passes. It undoes them all.

    What only the warm-up changes was set up on first use, perhaps together with a weight, so it
    stays. The exception is a cached tensor whose graph has no activations; the block gets those.
    """
    before, warm = _State(module), None
    cached: _attributes.Values = {}

    @shielded_scope
    def restoring() -> Iterator[None]:
        try:
            with _compiled.eagerly(module):
                yield
        finally:
            before.restore((warm or before).changed() | cached.keys())

    with restoring():
        with (
            unrecorded_pass(),
            shielded(_random.allowing_own_streams),
            shielded(_random.own_stream(_random.draw_seed())),
            contextlib.suppress(Exception),  # the block's passes will meet it too
        ):
            warm_up()
        now = _State(module)
        cached = {
            at: value
            for at, value in now.values.items()
            if value is not before.values.get(at) and any(t.grad_fn for t in tensors_in(value))
        }
        warm = now
        yield cached
