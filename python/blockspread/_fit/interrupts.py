"""Lets Ctrl-C, or a scheduler's signal, stop a run only where a checkpoint can be made."""

import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from .._distributed.group import SINGLE_PROCESS, ProcessGroup
from .._util.native_handlers import NativeHandler
from .._util.signals import scope

_STOPS = (signal.SIGINT, signal.SIGTERM)
# A closed terminal and schedulers' warnings. Libraries also use these for their own purposes.
_WARNINGS = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
# MPICH and UCX take SIGUSR1 and SIGHUP for diagnostics, and would swallow a scheduler's warning.
_MPI_LIBRARIES = ("libmpi", "libucs")


def _can_take(number: int) -> bool:
    """Python reports a handler that C code has set, such as faulthandler's, as the default."""
    handler = signal.getsignal(number)
    if handler == signal.SIG_DFL and number in _WARNINGS:
        library = NativeHandler(number).library()
        return library is None or library.startswith(_MPI_LIBRARIES)
    return handler not in (signal.SIG_IGN, None)


class Interrupts:
    """Handles the signals that end a job. One acts at once, even inside the core, unless held.

    It calls the program's own handler, or else raises SystemExit with the status that a shell would
    report. Once a signal has raised, all later signals are held, so that nothing disturbs the
    checkpoint that follows. In a mesh, a signal is held until all ranks call `check_pending`.
    """

    def __init__(self, group: ProcessGroup = SINGLE_PROCESS) -> None:
        self._group = group
        self._handlers: dict[int, Any] = {}
        self._native: dict[int, NativeHandler] = {}
        self._holding = False
        self._pending: list[int] = []

    def __enter__(self) -> "Interrupts":
        # Only the main thread gets signals.
        if threading.current_thread() is threading.main_thread():
            for number in filter(_can_take, (*_STOPS, *_WARNINGS)):
                self._handlers[number] = signal.getsignal(number)
                self._native[number] = NativeHandler(number)
                signal.signal(number, self._handle)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._handlers.items():
            if signal.getsignal(number) == self._handle:  # a callback may have set another
                signal.signal(number, handler)
                self._native[number].restore()

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._holding or self._group.size > 1:
            self._pending.append(number)
        else:
            self._act(number, frame)

    def _has_handler(self, number: int) -> bool:
        return callable(self._handlers.get(number))

    def _act(self, number: int, frame: FrameType | None) -> None:
        self._holding = True
        if not self._has_handler(number):
            raise SystemExit(128 + number)
        self._handlers[number](number, frame)
        self._holding = False  # the program's own handler chose to carry on

    def hold(self) -> None:
        """Holds all signals from now on, or until the end of the next `held` block."""
        self._holding = True

    @scope
    def held(self) -> Iterator[None]:
        self._holding = True
        yield
        self._holding = False
        if self._group.size == 1:
            self.check_pending()

    def check_pending(self) -> None:
        """Acts on the signals that any rank is holding. All ranks must call this together."""
        pending, self._pending = self._pending, []
        own = [(number, self._has_handler(number)) for number in pending]
        held = [
            each for rank in self._group.all_gather("a check for signals", own) for each in rank
        ]
        fatal = {number for number, has_handler in held if not has_handler}
        for number in dict.fromkeys(number for number, _ in held):
            # A signal that only its own rank has a handler for must not end the other ranks.
            if number in fatal or self._has_handler(number):
                self._act(number, None)
