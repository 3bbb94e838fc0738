"""Finds whether a call can be split by rows, by running a few rows both whole and split.

Nothing in a module says that its rows are independent, or where they are in its inputs and results.
So before the first call of each kind is split, a sample is run forward both ways. The outermost
calls whose results agree are pipelined, and the rest is replayed on the whole batch.
"""

import contextlib
import dataclasses
import math
import pickle
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..._util.signals import scope, shielded, shielded_scope
from .. import _random
from .._batches import Batch
from .._hooks import Call, Layout, blocks_in
from .._nested import replaced, tensors_in, version_of
from . import _attributes, _formulas, _joining, _side_effects
from ._attributes import Attribute
from ._formulas import Tracer
from ._joining import Join, Mismatch
from ._replay import Path, Replayer, Tracker

# Most models need only their outermost results, and keeping every block's would take more memory.
_DEPTHS = (0, 2, math.inf)


@dataclasses.dataclass(frozen=True)
class Function:
    """A function of a batch, which calls a spread module."""

    run: Callable[[Batch], Any]
    # Tells this function from others, even if it is made anew for each call.
    kind: Hashable
    module: nn.Module
    layout: Layout
    # It ends with the user's own loss, which must see the whole batch unless it is a known mean.
    has_users_loss: bool = False

    def run_whole(self, batch: Batch) -> Any:
        with Call(self.layout).in_progress() as call:
            return replaced(self.run(batch.changed(call.bring_in)), call.hand_over)


@dataclasses.dataclass(frozen=True)
class Finding:
    """How calls of one kind are split."""

    # The calls that are pipelined, and how the results of each are joined.
    joins: Mapping[Path, Join] = dataclasses.field(default_factory=dict)
    # The attributes in which the call keeps tensors of its rows, and their joins if they have any.
    attributes: Mapping[Attribute, Join | None] = dataclasses.field(default_factory=dict)
    # Why the call must run whole, if it must.
    obstacle: str | None = None
    # The result is a loss whose micro-batches can be weighted before they have all run.
    is_countable: bool = False


def batch_norms(module: nn.Module) -> dict[str, nn.Module]:
    """The layers that normalize by the statistics of each batch, and keep running ones."""
    return {
        name: layer
        for name, layer in module.named_modules()
        if isinstance(layer, nn.modules.batchnorm._BatchNorm)
        and layer.training
        and layer.running_mean is not None
    }


def _tolerance(module: nn.Module, layout: Layout) -> float:
    """The relative error that rounding can explain, since kernels differ with the row count."""
    kinds = {device.type for device in layout.devices}
    is_coarse = any(weight.element_size() < 4 for weight in module.parameters())
    if is_coarse or any(map(torch.is_autocast_enabled, kinds)):
        return 0.1
    return 1e-2 if "cuda" in kinds else 2e-4  # a GPU may multiply in TF32


def _is_close(tolerance: float, expected: Tensor, found: Tensor) -> bool:
    expected, found = expected.detach(), found.detach().to(expected.device)
    if not (expected.is_floating_point() or expected.is_complex()):
        return torch.equal(expected, found)
    # Masks put infinities, or the lowest number, among the values.
    limit = torch.finfo(expected.dtype).max / 4
    pair = [each.masked_fill(~(each.abs() < limit), 0) for each in (expected, found)]
    wide = torch.promote_types(expected.dtype, torch.float32)
    error, size = (torch.linalg.vector_norm(t, dtype=wide) for t in (pair[0] - pair[1], pair[0]))
    return bool(error <= tolerance * size)


@shielded_scope
def _in_evaluation(layers: Sequence[nn.Module]) -> Iterator[None]:
    training = [layer for layer in layers if layer.training]
    try:
        for layer in training:
            layer.training = False
        yield
    finally:
        for layer in training:
            layer.training = True


def _is_uniform(tensor: Tensor) -> bool:
    """Whether all the vectors along the last axis are equal."""
    vectors = tensor.detach().flatten(0, -2) if tensor.ndim > 1 else tensor.detach().flatten()
    return bool((vectors == vectors[:1]).all())


def _numpy_state() -> bytes:
    return pickle.dumps(np.random.get_state())


class _Run(Tracker):
    """One forward pass, with the results of all its calls down to a depth."""

    def __init__(self, tracer: Tracer, depth: float) -> None:
        super().__init__()
        self._tracer, self._depth = tracer, depth
        self.results: dict[Path, Any] = {}
        # Every call, in the order of their starts, with the random draws before and after it.
        self.draws: dict[Path, tuple[int, int]] = {}
        # For each call, the tracer's statistics when it ended.
        self.statistics: dict[Path, frozenset[int]] = {}
        self._versions: dict[Path, list[int]] = {}
        self.output: Any = None
        # The tensors that the pass stored in attributes, and the same with formulas.
        self.stored: _attributes.Values = {}
        self.attributes: _attributes.Values = {}
        self.error: Exception | None = None

    def visit(self, path: Path, run: Callable[[], Any]) -> Any:
        before = _random.constant_draw_count()
        self.draws[path] = before, before
        result = run()
        self.draws[path] = before, _random.constant_draw_count()
        if len(path) <= self._depth:
            self.results[path] = self._tracer.with_formulas(result)
            self.statistics[path] = frozenset(self._tracer.statistics)
            self._versions[path] = self._versions_of(path)
        return result

    def _versions_of(self, path: Path) -> list[int]:
        return list(map(version_of, _joining.result_tensors(self.results[path])))

    def drop_changed(self) -> None:
        """Forgets the results that later code has changed in place, as a replay would again."""
        for path, versions in self._versions.items():
            if self._versions_of(path) != versions:
                del self.results[path]


class _SelfTest:
    def __init__(self, function: Function, whole: Batch, parts: Sequence[Batch]) -> None:
        self._function, self._module, self._layout = function, function.module, function.layout
        self._whole, self._parts = whole, parts
        self._tolerance = _tolerance(function.module, function.layout)
        self.compares_values = True
        self.draws_from_numpy = self._reseeds = False

    def _is_close(self, expected: Tensor, found: Tensor) -> bool:
        return not self.compares_values or _is_close(self._tolerance, expected, found)

    @scope
    def _pass(self, batch: Batch) -> Iterator[tuple[Call, Batch]]:
        with (
            _side_effects.unrecorded_pass(),
            _random.constant_draws(),
            Call(self._layout).in_progress() as call,
        ):
            before = _numpy_state()
            yield call, batch.copied().changed(call.bring_in)
            self.draws_from_numpy |= _numpy_state() != before
            self._reseeds |= _random.is_reseeded()

    def _run(self, batch: Batch, depth: float) -> _Run:
        with (
            self._pass(batch) as (call, inputs),
            shielded(Tracer(inputs, is_self_test=True)) as tracer,
        ):
            run = call.interceptor = _Run(tracer, depth)
            before = _attributes.snapshot(self._module)
            try:
                run.output = run.visit((), lambda: self._function.run(inputs))
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # A part may have got far enough.
                run.error = error.with_traceback(None)
            run.stored = _attributes.tensors_set(self._module, before)
            run.attributes = tracer.with_formulas(run.stored)
        run.drop_changed()
        return run

    def _is_blank(self, result: Any) -> bool:
        """Whether a result ignores its varied inputs, as a head whose weights are zero does."""
        outputs = (t for t in _joining.result_tensors(result) if t.requires_grad and t.numel() > 1)
        inputs = list(tensors_in(self._whole.entries))
        has_vectors = (t for t in outputs if t.ndim == 1 or t.numel() > t.shape[-1])
        return any(map(_is_uniform, has_vectors)) and not all(map(_is_uniform, inputs[:1]))

    def _may_be_split(self, path: Path, whole: _Run, parts: Sequence[_Run]) -> bool:
        """Whether a call's results, if they agree, show that its rows are independent."""
        if not all(path in each.results for each in (whole, *parts)):
            return False
        if any(part.statistics[path] != whole.statistics[path] for part in parts):
            return False
        if path:
            return not self._is_blank(whole.results[path])
        return not self._function.has_users_loss or bool(_formulas.counting_of(whole.results[path]))

    def _joins(
        self, whole: _Run, parts: Sequence[_Run], below_root: bool = False
    ) -> dict[Path, Join]:
        joins: dict[Path, Join] = {}
        drawn = 0
        for path, (before, after) in list(whole.draws.items())[below_root:]:
            if any(path[:length] in joins for length in range(len(path))):
                continue
            # The replay would draw other numbers than those that this call's inputs came from.
            if before > drawn and not below_root:
                break
            if self._may_be_split(path, whole, parts):
                with contextlib.suppress(Mismatch):
                    results = [each.results[path] for each in parts]
                    joins[path] = _joining.learn(whole.results[path], results, self._is_close)
                    drawn = after
        return joins

    def _attribute_joins(self, whole: _Run, parts: Sequence[_Run]) -> dict[Attribute, Join | None]:
        """The attributes that the passes set, unless to one value, such as a normalized weight."""
        joins: dict[Attribute, Join | None] = {}
        for at, value in whole.stored.items():
            others = [part.stored[at] for part in parts if at in part.stored]
            is_fixed = all(value.ndim and torch.equal(value, other) for other in others)
            if not (is_fixed or at.is_entry):
                joins[at] = None
                with contextlib.suppress(Mismatch):
                    values = [part.attributes.get(at) for part in parts]
                    joins[at] = _joining.learn(whole.attributes[at], values, self._is_close)
        return joins

    def _cover_the_blocks(self, joins: Mapping[Path, Join], whole: _Run) -> bool:
        """Whether most of the work would be pipelined."""
        blocks = set(map(id, blocks_in(self._module, self._layout)))
        covered = [
            any(path[:length] in joins for length in range(len(path) + 1))
            for path in whole.draws
            if path and path[-1][0] in blocks
        ]
        return 2 * sum(covered) > len(covered)

    def _replays(self, finding: Finding, whole: _Run, parts: Sequence[_Run]) -> bool:
        """Whether a replay gives the whole result, although it skips the calls' side effects."""

        def joined(joins: Mapping[Any, Join | None], values: Sequence[Any]) -> dict[Any, Any]:
            return {
                key: join and join([each.get(key) for each in values], lambda tensor: tensor)
                for key, join in joins.items()
            }

        try:
            with self._pass(self._whole) as (call, inputs):
                attributes = joined(finding.attributes, [part.attributes for part in parts])
                _attributes.assign(self._module, attributes)
                call.interceptor = Replayer(joined(finding.joins, [part.results for part in parts]))
                found = self._function.run(inputs)
        except torch.OutOfMemoryError:
            raise
        except Exception:
            return False
        return _joining.agree(whole.output, found, self._is_close)

    def examine(self) -> Finding:
        for depth in _DEPTHS:
            whole = self._run(self._whole, depth)
            if whole.error:
                return _failure(whole.error)
            # Reformer keeps each layer's seed for the backward pass, where another micro-batch's
            # seed would have replaced it.
            if self._reseeds:
                return Finding(obstacle="it seeds PyTorch's generator, which its rows share")
            parts = [self._run(part, depth) for part in self._parts]
            with Call(self._layout).in_progress():
                finding = Finding(self._joins(whole, parts), self._attribute_joins(whole, parts))
            if () in finding.joins:
                # Blank results agree, whatever the blocks have done to the rows.
                if self._is_blank(whole.results[()]) and not self._cover_the_blocks(
                    self._joins(whole, parts, below_root=True), whole
                ):
                    continue
                counting = _formulas.counting_of(whole.results[()])
                return dataclasses.replace(finding, is_countable=counting is not None)
            if self._cover_the_blocks(finding.joins, whole) and self._replays(
                finding, whole, parts
            ):
                return finding
        error = next((part.error for part in parts if part.error), None)
        differs = Finding(obstacle="some of its rows gave other results alone than together")
        return _failure(error) if error else differs


def _failure(error: Exception) -> Finding:
    line = str(error).strip().partition("\n")[0]
    return Finding(obstacle=f"a few of its rows alone raised {type(error).__name__} ({line})")


def _examine(test: _SelfTest, module: nn.Module) -> Finding:
    finding = test.examine()
    if not (finding.obstacle and test.draws_from_numpy and module.training):
        return finding
    # NumPy's draws, as for SpecAugment, cannot be held constant. So values are compared in
    # evaluation, and only shapes in training.
    with _in_evaluation(list(module.modules())):
        if test.examine().obstacle:
            return finding
    test.compares_values = False
    return test.examine()


def examine(function: Function, whole: Batch, parts: Sequence[Batch]) -> Finding:
    """Compares a function's results on a batch, and on the parts that make it up."""
    module = function.module
    with (
        # Batch norm is split all the same, with a warning, as data parallelism splits it.
        _in_evaluation(list(batch_norms(module).values())),
        _side_effects.undone(module, lambda: function.run_whole(whole.copied())) as cached,
    ):
        finding = _examine(_SelfTest(function, whole, parts), module)
        now = _attributes.snapshot(module)
        for at, value in cached.items():
            if now.get(at) is value and not finding.obstacle:
                return Finding(obstacle=f"it caches {at.name}, which needs a gradient")
        return finding
