"""Fault injection at the n-th injection point, and counts of the resources the process holds.

Each kind of fault is a context manager. Its argument `after` is the number of injection points to
skip before the fault; -1 injects nothing and only counts them. It yields a `Tally`, which is
complete once the block has ended.
"""

import collections
import contextlib
import ctypes
import dataclasses
import errno
import functools
import gc
import io
import os
import random
import signal
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any, NamedTuple

import pytest

import blockspread as bs
import simulated_cuda
from blockspread._devices.opening import shared_device
from support.effort import THOROUGH

_ALLOCATIONS, _THREADS = range(2)
_PACKAGE = os.path.dirname(bs.__file__)


@dataclasses.dataclass
class Tally:
    """Counts the injection points that a block passed."""

    after: Any
    injection_points: int = 0

    @property
    def injected(self):
        return 0 <= self.after < self.injection_points

    @property
    def points(self):
        """The values of `after` that a sweep takes."""
        return range(self.injection_points)

    def is_due(self):
        self.injection_points += 1
        return self.injection_points == self.after + 1


class _Visit(NamedTuple):
    """An injection point in Python. Unlike a count, it does not depend on how long a wait took."""

    site: tuple
    earlier_visits: int
    stack: str

    def __repr__(self):
        return f"{self.stack} (visit {self.earlier_visits})"


class _PythonTally(Tally):
    """Most points only repeat a loop, so a sweep takes the first and last of each call stack."""

    def __init__(self, after):
        super().__init__(after)
        self._visits, self._first, self._last, self._is_hit = collections.Counter(), {}, {}, False

    @property
    def injected(self):
        return self._is_hit

    @property
    def points(self):
        both = {*self._first.items(), *self._last.items()}
        return [_Visit(site, n, _describe(at)) for at, (_, site, n) in sorted(both, key=_order)]

    def is_due_at(self, frame, event):
        site = frame.f_code, frame.f_lasti, event
        earlier = self._visits[site]
        self._visits[site] += 1
        self.injection_points += 1
        if self.after == -1:
            stack = tuple((each.f_code, each.f_lasti, each.f_lineno) for each in _stack(frame))
            self._last[stack] = self.injection_points, site, earlier
            self._first.setdefault(stack, self._last[stack])
        if isinstance(self.after, _Visit):
            is_due = (site, earlier) == self.after[:2]
        else:
            is_due = self.injection_points == self.after + 1
        self._is_hit |= is_due
        return is_due


def _order(entry):
    return entry[1][0]


def _stack(frame):
    """The frame, and the package's frames that led to it."""
    yield frame
    while frame := frame.f_back:
        if frame.f_code.co_filename.startswith(_PACKAGE):
            yield frame


def _describe(stack):
    return " < ".join(f"{os.path.basename(at.co_filename)}:{line}" for at, _, line in stack)


@functools.cache
def _hooks():
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name("hooks.c"), Path(folder, "hooks.so")
        flags = ("-std=c11", "-D_GNU_SOURCE", "-Icsrc", "-O1", "-shared", "-fPIC", "-pthread")
        simulated_cuda.run_tool(os.environ.get("CC", "cc"), *flags, source, "-ldl", "-o", built)
        library = ctypes.CDLL(str(built))
    library.hook.argtypes = ctypes.c_void_p, ctypes.c_bool
    library.plan.argtypes = ctypes.c_int, ctypes.c_int64, ctypes.c_bool
    library.delay_copies.argtypes = ctypes.c_void_p, ctypes.c_uint
    library.call_count.restype = library.live_count.restype = ctypes.c_int64
    return library


@contextlib.contextmanager
def hooked():
    """Installs hooks.c. The core's allocations and threads can be failed and counted only here."""
    core = ctypes.CDLL(bs._core.__file__)._handle
    gc.freeze()  # so that nothing older is freed meanwhile, and collections have little to look at
    assert _hooks().hook(core, True) > 0
    try:
        yield
    finally:
        _hooks().hook(core, False)
        gc.unfreeze()


@contextlib.contextmanager
def delayed_copies(microseconds, *, gpu=None):
    """Delays each copy between stages by a random time of less than `microseconds`.

    That holds on all CPU devices, and on all GPUs if `gpu` is the ordinal of any of them.
    """
    objects = [shared_device(ordinal) for ordinal in {None, gpu}]
    # A Device object holds its bs_device pointer right after the object's header.
    devices = [ctypes.c_void_p.from_address(id(each) + object.__basicsize__) for each in objects]
    for device in devices:
        _hooks().delay_copies(device, microseconds)
    try:
        yield
    finally:
        for device in devices:
            _hooks().delay_copies(device, 0)


def holdings(simulator):
    """Counts the live resources. A count that differs from an earlier one shows a leak."""
    gc.collect()
    held = {
        "allocations": _hooks().live_count(_ALLOCATIONS),
        "threads": _hooks().live_count(_THREADS),
        "descriptors": len(os.listdir("/proc/self/fd")),
    }
    if simulator:
        held["GPU bytes"] = sum(map(simulator.allocated_bytes, range(4)))
        held["streams and events"] = simulator.live_streams_and_events()
        held["graphs"] = simulator.live_graphs()
        held["communicators"] = simulator.live_communicators()
    return held


def choose(points, sample, seed, thorough=None):
    """An evenly spread sample of the points, which may be given by their count.

    A thorough run takes them all, or a sample of the size `thorough`.
    """
    points = range(points) if isinstance(points, int) else points
    count, draw = len(points), random.Random(seed).randrange
    sample = thorough or count if THOROUGH else sample
    if count <= sample:
        return points
    return [points[draw(count * i // sample, count * (i + 1) // sample)] for i in range(sample)]


@contextlib.contextmanager
def _in_the_core(kind, presses_ctrl_c, after):
    tally = Tally(after)
    _hooks().plan(kind, after, presses_ctrl_c)
    try:
        yield tally
    finally:
        tally.injection_points = _hooks().call_count(kind)
        _hooks().plan(kind, -1, False)


failed_allocation = functools.partial(_in_the_core, _ALLOCATIONS, False)
failed_thread = functools.partial(_in_the_core, _THREADS, False)
ctrl_c_at_an_allocation = functools.partial(_in_the_core, _ALLOCATIONS, True)


@contextlib.contextmanager
def failed_call(simulator, after):
    """Fails one call to the simulated driver, cuBLAS, NVRTC or NCCL."""
    tally, never = Tally(after), 2**62
    simulator.fail_any_call(never if after < 0 else after)
    try:
        yield tally
    finally:
        left = simulator.calls_before_failure()
        tally.injection_points = (never if after < 0 else after) - left
        simulator.reset()


@contextlib.contextmanager
def ctrl_c_in_python(after):
    """Raises SIGINT where Python runs signal handlers: on function entry and after a C call.

    It does so in the package, and in contextlib and PyTorch's context managers when it uses them.
    """
    tally = _PythonTally(after)

    def watch(frame, event, _):
        is_entry = event == "call" and not frame.f_code.co_flags & 0x20  # not a generator
        if (is_entry or event == "c_return") and _is_ours(frame) and tally.is_due_at(frame, event):
            signal.raise_signal(signal.SIGINT)

    sys.setprofile(watch)
    try:
        yield tally
    finally:
        sys.setprofile(None)


@functools.cache
def _is_a_context_managers(code):
    is_torchs = f"{os.sep}torch{os.sep}" in code.co_filename
    return code.co_filename == contextlib.__file__ or (
        is_torchs and code.co_name in ("__enter__", "__exit__")
    )


def _is_ours(frame):
    while frame and not frame.f_code.co_filename.startswith(_PACKAGE):
        if not _is_a_context_managers(frame.f_code):
            return False
        frame = frame.f_back
    return frame is not None


@contextlib.contextmanager
def failed_python_thread(after):
    """Fails the start of one Python thread, as a process at its limit of threads does."""
    tally, start = Tally(after), threading.Thread.start

    def failing(thread):
        if tally.is_due():
            raise RuntimeError("can't start new thread")
        start(thread)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threading.Thread, "start", failing)
        yield tally


@contextlib.contextmanager
def failed_file_call(after):
    """Fails one file operation with ENOSPC. Every write is also short, as POSIX allows."""
    tally, real_open = Tally(after), Path.open

    def failing(function):
        def call(*arguments, **options):
            if tally.is_due():
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return function(*arguments, **options)

        return call

    class File(io.FileIO):
        @failing
        def write(self, data):
            return super().write(memoryview(data).cast("B")[:3001])

    def open_path(path, mode="r", buffering=-1, *arguments, **options):
        if mode[0] not in "wa":
            return real_open(path, mode, buffering, *arguments, **options)
        raw = failing(File)(path, mode[0])
        file = io.BufferedWriter(raw) if buffering else raw
        return file if "b" in mode else io.TextIOWrapper(file)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("open", "mkdir", "fsync", "rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, failing(getattr(os, name)))
        patch.setattr(Path, "open", open_path)
        yield tally
