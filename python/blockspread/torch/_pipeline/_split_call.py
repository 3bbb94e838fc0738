"""One call of a module, with its micro-batches and what the self-test found about it."""

import contextlib
import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._util.signals import shielded_scope
from ...errors import warn
from .. import _offloading, _random
from .._batches import Batch
from .._hooks import Call, Layout
from .._splitting import _row_axes, _rows
from . import _selftest, _side_effects, _threads
from ._attributes import Attribute
from ._selftest import Finding, Function

# The self-test's parts have at most this many rows.
_SAMPLE_ROWS = 2
# The sample starts at one of this many rows.
_SAMPLE_CHOICES = 64


@dataclasses.dataclass
class Notes:
    """What is known about a module's calls of one kind."""

    finding: Finding | None = None
    # For steps that have no self-test: the attributes in which each micro-batch stores a tensor.
    attributes: Collection[Attribute] | None = None
    allows_single_rows: bool = False


# Each module's notes, and the layout that they hold for. Its copies share the layout.
_notes: "weakref.WeakKeyDictionary[nn.Module, tuple[Layout, dict[Hashable, Notes]]]" = (
    weakref.WeakKeyDictionary()
)


def _kind(whole: Any, part: Any) -> Any:
    """All that may change how an input is split or what the model does with it, but no sizes."""
    if isinstance(whole, Tensor):
        return whole.ndim, whole.dtype, part is whole
    if isinstance(whole, Mapping) and isinstance(part, Mapping):
        return tuple((key, _kind(value, part.get(key))) for key, value in whole.items())
    return whole if isinstance(whole, bool | str) else (type(whole), part is whole)


def _variety(first: Batch, second: Batch) -> tuple[int, int]:
    """How many tensors two parts have, such as images, and how many differ in their means."""
    means = [
        {
            name: float(value.detach().float().mean())
            for name, value in part.entries.items()
            if isinstance(value, Tensor) and value.numel() and not value.is_complex()
        }
        for part in (first, second)
    ]
    return sum(map(len, means)), len(means[0].items() - means[1].items())


def as_batch(value: Any, origin: str) -> Batch:
    """A micro-batch that the user made: a dict, a tuple of positional inputs, or one tensor."""
    if isinstance(value, Mapping):
        positions = sorted(key for key in value if isinstance(key, int))
        named = {key: item for key, item in value.items() if not isinstance(key, int)}
        return Batch(tuple(value[position] for position in positions), named)
    if isinstance(value, tuple | list):
        return Batch(tuple(value), {})
    if hasattr(value, "shape"):
        return Batch((value,), {})
    raise TypeError(f"{origin} must give dicts or tuples of inputs, not {type(value).__name__}")


def _split_by(
    split: Callable[..., Any], module: nn.Module, batch: Batch, count: int
) -> list[Batch]:
    """Calls the user's function. Positional inputs go by their parameters' names."""
    names = _row_axes.positional_names(module, len(batch.args))
    positions = {name: position for position, name in enumerate(names)}
    given = batch.by_name(names)
    takes_count = len(inspect.signature(split).parameters) > 1
    parts = split(given, count) if takes_count else split(given)
    if isinstance(parts, Mapping | Tensor) or not (parts := list(parts or ())):
        raise TypeError("split must return a list of micro-batches, with at least one")
    return [
        as_batch(
            {positions.get(k, k): v for k, v in part.items()}
            if isinstance(part, Mapping)
            else part,
            "split",
        )
        for part in parts
    ]


@shielded_scope
def _noting_entries(layers: Mapping[str, nn.Module], entered: list[str]) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(
                layer.register_forward_pre_hook(lambda *_, name=name: entered.append(name))
            )
        yield


class SplitCall:
    """A call of `function` on a batch that is split into `parts`.

    The inputs that need gradients are replaced by leaves, so that each micro-batch's backward pass
    ends there.
    """

    def __init__(self, function: Function, batch: Batch, count: int, split: Any) -> None:
        self.function, self.layout = function, function.layout
        self.module = module = function.module
        self.given = batch
        # Each input that needs a gradient, and the leaf that replaces it.
        self.leaves: list[tuple[Tensor, Tensor]] = []
        self.batch = batch.changed(self._detached)
        self._rows: _rows.Rows | None = None
        if callable(split):
            self.parts = _split_by(split, module, self.batch, count)
            self.row_counts = [len(_rows.rows_of(module, part)) for part in self.parts]
        else:
            rows = self._rows = _rows.rows_of(module, self.batch, split)
            cuts = rows.cuts(min(count, len(rows))) if len(rows) > 1 else []
            self.parts = [rows.take(cut) for cut in cuts] if len(cuts) > 1 else [self.batch]
            self.row_counts = [cut.stop - cut.start for cut in cuts] or [len(rows)]
        self.obstacle = self._rows.obstacle if self._rows is not None and count > 1 else None
        if len(self.parts) > 1 and _offloading.is_offloaded(module):
            self.obstacle = "each micro-batch would read its offloaded weights again"

    @property
    def is_padding_free(self) -> bool:
        return self._rows is not None and self._rows.is_padding_free

    def part(self, index: int, call: Call) -> Batch:
        """A micro-batch on the first device. A model may change it in place, so it is no view."""

        def own(value: Any) -> Any:
            moved = call.bring_in(value)
            return moved.clone() if isinstance(moved, Tensor) and moved._is_view() else moved

        return self.parts[index].changed(own)

    def _detached(self, value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()):
            return value
        self.leaves.append((value, value.detach().requires_grad_()))
        return self.leaves[-1][1]

    @functools.cached_property
    def notes(self) -> Notes:
        if _notes.get(self.module, [None])[0] is not self.layout:
            _notes[self.module] = self.layout, {}
        kind = (
            self.function.kind,
            _kind(self.batch.entries, self.parts[0].entries),
            min(self.row_counts) > 1,
            self.is_padding_free,
            tuple(layer.training for layer in self.module.modules()),
            torch.is_grad_enabled(),
        )
        return _notes[self.module][1].setdefault(kind, Notes())

    def _sample(self) -> tuple[Batch, Sequence[Batch]]:
        """A few rows, and their two parts. The more the parts differ, the more they show."""
        if (rows := self._rows) is None:
            return self.batch, self.parts
        first, second = (min(pick(self.row_counts), _SAMPLE_ROWS) for pick in (min, max))
        ranges = (0, first + second), (0, first), (first, first + second)
        samples = (
            [rows.take(slice(start + a, start + b)) for a, b in ranges]
            for start in range(min(len(rows) - first - second + 1, _SAMPLE_CHOICES))
        )
        whole, *parts = max(samples, key=lambda sample: _variety(*sample[1:]))
        return whole, parts

    def finding(self, *, in_full: bool = False) -> Finding:
        """Runs the self-test for the first call of this kind, or again on all the rows."""
        if in_full or self.notes.finding is None:
            sample = (self.batch, self.parts) if in_full else self._sample()
            with _threads.step_lock(self.layout):
                self.notes.finding = _selftest.examine(self.function, *sample)
        return self.notes.finding

    def check_batch_norm(self) -> None:
        """Says that batch norm sees each micro-batch alone, or that it cannot."""
        layers = _selftest.batch_norms(self.module)
        if not layers or len(self.parts) == 1:
            return
        start = f"{type(self.module).__name__} cannot be split by rows: its batch norm"
        if min(self.row_counts) == 1 and not self.notes.allows_single_rows:
            if name := self._layer_with_one_value(layers):
                raise ValueError(
                    f"{start} ({name}) needs two rows in training, but {sum(self.row_counts)} rows "
                    f"in {len(self.parts)} micro-batches leave one alone. Pass micro_batches="
                    f"{max(sum(self.row_counts) // 2, 1)} or fewer, or call eval() on the layer"
                )
            self.notes.allows_single_rows = True
        warn(
            f"{start} ({next(iter(layers))}) depends on the whole batch, but will see each of "
            f"{len(self.parts)} micro-batches alone. micro_batches=1 gives the whole batch's result"
        )

    def _layer_with_one_value(self, layers: Mapping[str, nn.Module]) -> str | None:
        entered: list[str] = []
        alone = self.parts[self.row_counts.index(1)]

        def run() -> None:
            self.function.run_whole(alone.copied())

        try:
            with (
                _noting_entries(layers, entered),
                _side_effects.undone(self.module, run),
                _side_effects.unrecorded_pass(),
                _random.constant_draws(),
            ):
                run()
        except ValueError as error:
            return entered[-1] if "more than 1 value per channel" in str(error) else None
        return None
