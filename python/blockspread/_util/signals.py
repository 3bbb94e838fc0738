"""Keeps Ctrl-C from leaving work half done."""

import functools
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, TypeVar

from .. import _core

_P = ParamSpec("_P")
_T = TypeVar("_T")


def scope(function: Callable[_P, Iterator[_T]]) -> Callable[_P, AbstractContextManager[_T]]:
    """`contextlib.contextmanager`, except that Ctrl-C cannot leave the generator suspended."""

    @functools.wraps(function)
    def begin(*arguments: _P.args, **options: _P.kwargs) -> AbstractContextManager[_T]:
        return _core.Scope(function(*arguments, **options))

    return begin


class _Gate:
    """A handler of SIGINT that passes the signal on while it is open, and otherwise keeps it."""

    def __init__(self, handler: Any) -> None:
        self._handler, self.is_open = handler, False
        self._kept: tuple[Any, ...] | None = None

    def __call__(self, *arguments: Any) -> None:
        self._kept = arguments
        if self.is_open:
            self.pass_on()

    def pass_on(self) -> None:
        kept, self._kept = self._kept, None
        if kept is not None:
            self._handler(*kept)


@scope
def _gated() -> Iterator[_Gate]:
    is_main = threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGINT) if is_main else None
    gate = _Gate(handler)
    if not callable(handler):
        yield gate
        return
    signal.signal(signal.SIGINT, gate)
    try:
        yield gate
    finally:
        if signal.getsignal(signal.SIGINT) is gate:  # the block may have set its own handler
            signal.signal(signal.SIGINT, handler)
        gate.is_open = True  # such a handler may call this one
        gate.pass_on()


def uninterrupted() -> AbstractContextManager[object]:
    """Defers a Ctrl-C that arrives inside the block until the block ends."""
    return _gated()


@scope
def shielded(manager: AbstractContextManager[_T]) -> Iterator[_T]:
    """Defers Ctrl-C while `manager` is entered and left, but not in the block.

    A manager that is written in Python needs this if it must not stop half way. An `uninterrupted`
    block inside its `finally` would not do, since Ctrl-C can arrive just before that block.
    """
    with _gated() as gate, manager as value:
        try:
            gate.is_open = True
            gate.pass_on()
            yield value
        finally:
            gate.is_open = False


def shielded_scope(
    function: Callable[_P, Iterator[_T]],
) -> Callable[_P, AbstractContextManager[_T]]:
    """A `scope` that is always `shielded`. The code around its `yield` must not take long."""

    @functools.wraps(function)
    def begin(*arguments: _P.args, **options: _P.kwargs) -> AbstractContextManager[_T]:
        return shielded(_core.Scope(function(*arguments, **options)))

    return begin
