"""Pipelines the backward pass of a call whose results the user's code has already seen.

Each micro-batch has its own autograd graph, which the user's graph does not reach directly:

    micro-batch's result -> _Anchor        weights, inputs -> _Pipeline -> _Tap -> user's loss

The user's backward pass leaves a gradient at each `_Tap`. `_Pipeline` comes after them all, and
runs each micro-batch's backward pass from its anchors, on its own thread.
"""

import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._util.signals import shielded_scope
from ...errors import warn
from ._accumulation import GradientGuard
from ._joining import result_tensors


class _Anchor(torch.autograd.Function):
    """Keeps a result's graph without its memory, and starts it from the gradient in `box`."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, box: list[Tensor]) -> Tensor:
        ctx.box = box
        return result.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.box.pop(), None


class _Boxes:
    """The gradients that one backward pass has left for a call's results, by the results' ids."""

    def __init__(self, anchors: Sequence["Anchors"]) -> None:
        self.by_id = {key: box for each in anchors for key, box in each.boxes.items()}
        # Each GPU has its own autograd thread.
        self._lock, self._pass = threading.Lock(), -1

    def add(self, key: int, gradient: Tensor | None) -> None:
        with self._lock:
            # An earlier pass that failed, and kept its graph, may have left gradients behind.
            if (current := torch._C._current_graph_task_id()) != self._pass:
                for box in self.by_id.values():
                    box.clear()
                self._pass = current
            if gradient is not None:
                box = self.by_id[key]
                box.append(box.pop() + gradient if box else gradient)


class _Tap(torch.autograd.Function):
    """Gives a result to the user's graph, and leaves its gradient in its box."""

    @staticmethod
    def forward(ctx: Any, token: Tensor, value: tuple[Tensor], boxes: _Boxes) -> Tensor:
        ctx.boxes, ctx.key = boxes, id(value[0])
        ctx.set_materialize_grads(False)
        return value[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor, None, None]:
        ctx.boxes.add(ctx.key, gradient)
        return torch.zeros((), device="cpu"), None, None


class Anchors:
    """The results of one micro-batch that need gradients. Make it on that micro-batch's thread."""

    def __init__(self, results: Any) -> None:
        self.boxes: dict[int, list[Tensor]] = {}
        self._anchors: list[Tensor] = []
        for tensor in result_tensors(results) if torch.is_grad_enabled() else ():
            if tensor.requires_grad:
                box = self.boxes.setdefault(id(tensor), [])
                self._anchors.append(_Anchor.apply(tensor, box))

    def backward(self, keeps_graph: bool) -> None:
        pairs = zip(self._anchors, self.boxes.values(), strict=True)
        roots = [anchor for anchor, box in pairs if box]
        if not keeps_graph:
            self._anchors = []
        torch.autograd.backward(roots, retain_graph=keeps_graph)


@shielded_scope
def _collecting(leaves: Sequence[Tensor]) -> Iterator[dict[int, Tensor | None]]:
    """Gives the gradients that the block adds to some leaves, and leaves their `.grad` as it was.

    Their hooks are suspended, so that they later see the whole batch's gradient, and only that.
    """
    tables = [
        table
        for leaf in leaves
        for table in (leaf._backward_hooks, leaf._post_accumulate_grad_hooks)
        if table
    ]
    hooks, earlier = [dict(table) for table in tables], [leaf.grad for leaf in leaves]
    collected: dict[int, Tensor | None] = {}
    try:
        for table in tables:
            table.clear()
        for leaf in leaves:
            leaf.grad = None
        yield collected
    finally:
        for leaf, before in zip(leaves, earlier, strict=True):
            collected[id(leaf)], leaf.grad = leaf.grad, before
        for table, own in zip(tables, hooks, strict=True):
            table.update(own)


class _Pipeline(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, run: Callable[[bool], None], leaves: list[Tensor], *sources: Tensor
    ) -> Tensor:
        ctx.run, ctx.leaves = run, leaves
        ctx.is_weight = [leaf is source for leaf, source in zip(leaves, sources, strict=True)]
        return torch.zeros((), device="cpu")

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "a pipelined call has no second derivative, which create_graph=True asks for. "
                "Spread the module without micro_batches"
            )
        if ctx.run is None:
            raise RuntimeError(
                "this pipelined call's activations were freed by an earlier backward pass. Pass "
                "retain_graph=True to that pass"
            )
        run, keeps_graph = ctx.run, torch._C._autograd._get_current_graph_task_keep_graph()
        ctx.run = run if keeps_graph else None
        # Under a plain backward(), gradients accumulate straight into .grad, which saves a copy.
        is_plain = torch.autograd._is_checkpoint_valid()
        returned = [
            leaf
            for leaf, is_weight in zip(ctx.leaves, ctx.is_weight, strict=True)
            if not (is_plain and is_weight)
            or leaf._backward_hooks
            or leaf._post_accumulate_grad_hooks
        ]
        weights = itertools.compress(ctx.leaves, ctx.is_weight) if is_plain else ()
        with GradientGuard(weights).watching():
            with _collecting(returned) as gradients:
                run(keeps_graph)
            return None, None, *(gradients.pop(id(leaf), None) for leaf in ctx.leaves)


class HookWatcher:
    """Notices a hook on a joined result that will miss gradients from the other results.

    The micro-batches' logits come from their hidden states, but the joined logits do not come from
    the joined hidden states.
    """

    def __init__(self) -> None:
        self._results: list[weakref.ref[Tensor]] = []
        self._reached: set[int] = set()

    def watch(self, result: Any) -> None:
        for index, tensor in enumerate(t for t in result_tensors(result) if t.grad_fn):
            self._results.append(weakref.ref(tensor))
            tensor.grad_fn.register_prehook(lambda _, index=index: self._reached.add(index))

    def check(self) -> None:
        results = (each() for each in self._results)
        if any(
            tensor is not None and (tensor._backward_hooks or tensor.retains_grad)
            for index, tensor in enumerate(results)
            if self._reached - {index}
        ):
            warn(
                "a result of a pipelined call has a hook or retains its gradient, but does not get "
                "the gradient that flows back from the call's other results. Spread the module "
                "without micro_batches to see or change that gradient"
            )


def connect(
    anchors: Sequence[Anchors],
    run: Callable[[bool], None],
    weights: Sequence[Tensor],
    inputs: Sequence[tuple[Tensor, Tensor]],
) -> Callable[[Tensor], Tensor]:
    """Returns the function that gives a micro-batch's result to the user's graph.

    `run` runs all the backward passes, and is told whether to keep their graphs. `inputs` pairs the
    user's inputs with the leaves that the micro-batches saw.
    """
    boxes = _Boxes(anchors)
    if not boxes.by_id:
        return lambda tensor: tensor
    # This leaf makes the token need a gradient, even if only a tensor in a closure does.
    own = torch.zeros((), device="cpu", requires_grad=True)
    pairs = [*inputs, *((weight, weight) for weight in (*weights, own))]
    token = _Pipeline.apply(run, [leaf for _, leaf in pairs], *(source for source, _ in pairs))
    return lambda t: _Tap.apply(token, (t,), boxes) if t.requires_grad else t
