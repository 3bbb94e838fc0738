"""Optimizers. Their arithmetic and their state are in the core, beside the weights."""

import fnmatch
import math
import weakref
from collections.abc import Callable, Iterable

import numpy as np

from . import _trace
from ._arguments import number
from ._model import Model
from ._spread import Spread
from .errors import warn


class AdamW:
    """PyTorch's AdamW for a `Model`. Each device updates its own weights, all at once.

    `lr` is a number, or a function of how many steps have been taken. Weights whose name contains
    an entry of `no_decay`, or matches it as a glob, are not decayed. `max_grad_norm` clips the norm
    of all the gradients together.

    >>> optimizer = bs.AdamW(model, lr=1e-4, no_decay=["layer_norm"], max_grad_norm=1.0)
    >>> model.forward_backward(**batch)
    >>> optimizer.step()
    >>> optimizer.zero_grad()
    """

    def __init__(
        self,
        model: Model,
        lr: float | Callable[[int], float] = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        no_decay: Iterable[str] = (),
        max_grad_norm: float | None = None,
    ) -> None:
        if not isinstance(model, Model):
            raise TypeError(f"AdamW takes a blockspread.Model, not {type(model).__name__}")
        if not isinstance(betas, tuple | list) or len(betas) != 2:
            raise ValueError(f"betas must be two numbers, not {betas!r}")
        self._model = model
        self.lr = lr if callable(lr) else number("lr", lr)
        self._betas = [number("each of betas", beta, below=1) for beta in betas]
        self._eps = number("eps", eps)
        unclipped = max_grad_norm is None or max_grad_norm == math.inf
        self._max_norm = math.inf if unclipped else number("max_grad_norm", max_grad_norm)
        if self._max_norm == 0:
            raise ValueError("max_grad_norm=0 would zero every gradient; None turns clipping off")

        patterns = [no_decay] if isinstance(no_decay, str) else list(no_decay)
        names = list(model._blueprint.shapes)
        exempt = np.zeros(len(names), bool)
        for pattern in patterns:
            matches = [pattern in name or fnmatch.fnmatchcase(name, pattern) for name in names]
            if not any(matches):
                warn(f"no_decay's {pattern!r} matches no weight; they have names like {names[1]!r}")
            exempt |= matches
        self._decay = np.where(exempt, 0.0, number("weight_decay", weight_decay))
        # The core counts an update as it makes it, so that Ctrl-C cannot come between the two.
        self._steps = np.zeros(1, np.int64)
        self._planes: list[int] = []
        weakref.finalize(self, model._abandoned_planes.extend, self._planes)

    def _state(self, spread: Spread) -> tuple[int, int]:
        """The two moments, which are allocated at the first step."""
        while len(self._planes) < 2:
            self._planes.append(spread.core.add_plane())
        return self._planes[0], self._planes[1]

    def step(self) -> float:
        """Updates the weights, and returns the gradients' norm before clipping.

        With no gradients it does nothing. If they are not finite it warns, and skips the update.
        """
        rate = number("lr", self.lr(int(self._steps[0])) if callable(self.lr) else self.lr)
        with self._model._on_devices() as spread:
            if not spread.core.has_gradients():
                return 0.0
            norm, spans = spread.core.adamw(
                rate=rate,
                beta1=self._betas[0],
                beta2=self._betas[1],
                epsilon=self._eps,
                max_norm=self._max_norm,
                weight_decay=self._decay,
                steps=self._steps,
                planes=self._state(spread),
                trace=_trace.is_tracing(),
            )
            _trace.record([str(name) for name in spread.names], spans)
        if not math.isfinite(norm):
            warn(f"the gradients' norm is {norm}, so this update was skipped")
        return norm

    def zero_grad(self) -> None:
        """Clears the model's gradients."""
        self._model.zero_grad()
