"""Finishes on the whole batch what micro-batches cannot compute alone.

A contrastive loss or a router's balancing loss needs every row. The micro-batches then run only as
far as the last submodule whose results can be joined. After that the model's own code runs once on
the whole batch, and each such submodule returns its joined results without computing anything.
"""

import collections
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import nn

from ._formulas import Tracer

# A call of a submodule: for it and each call around it, the module's id and how many calls of that
# module its caller had made before. The empty path is the outermost function.
Path = tuple[tuple[int, int], ...]


class Finished(BaseException):
    """Ends a micro-batch that has every result that is wanted of it."""


class Tracker:
    """Gives each call of a submodule its path. It is a `_hooks.Interceptor`."""

    def __init__(self) -> None:
        self._path: Path = ()
        self._counts: collections.Counter[tuple[Path, int]] = collections.Counter()

    def intercept(self, module: nn.Module, run: Callable[[], Any]) -> Any:
        outer = self._path
        self._path = (*outer, (id(module), self._counts[outer, id(module)]))
        self._counts[outer, id(module)] += 1
        try:
            return self.visit(self._path, run)
        finally:
            self._path = outer

    def visit(self, path: Path, run: Callable[[], Any]) -> Any:
        raise NotImplementedError


class Recorder(Tracker):
    """Keeps the results of the wanted calls, with formulas in place of their scalars."""

    def __init__(self, tracer: Tracer, wanted: Collection[Path]) -> None:
        super().__init__()
        self._tracer, self._wanted = tracer, wanted
        self.results: dict[Path, Any] = {}

    def visit(self, path: Path, run: Callable[[], Any]) -> Any:
        result = run()
        if path in self._wanted:
            self.results[path] = self._tracer.with_formulas(result)
            if len(self.results) == len(self._wanted):
                raise Finished
        return result


class Replayer(Tracker):
    """Returns the given results of some calls, and runs the other calls."""

    def __init__(self, results: Mapping[Path, Any]) -> None:
        super().__init__()
        self._results = dict(results)

    def visit(self, path: Path, run: Callable[[], Any]) -> Any:
        return self._results.pop(path) if path in self._results else run()
