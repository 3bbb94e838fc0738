"""Runs tasks on threads that inherit the caller's PyTorch state, and joins them all."""

import contextlib
import contextvars
import functools
import os
import queue
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch.overrides import _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils import _python_dispatch

from ..._util.signals import scope, shielded_scope
from ...errors import DeviceError
from .._hooks import Layout
from . import _saved_hooks
from ._slots import SharedSchedule, Stopped

_step_locks: "weakref.WeakKeyDictionary[Layout, threading.RLock]" = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_step_locks.clear)


def step_lock(layout: Layout) -> contextlib.AbstractContextManager[bool]:
    """Steps of one module run one at a time, since a step takes over the weights' gradients."""
    return _step_locks.setdefault(layout, threading.RLock())


class CallerState:
    """A snapshot of the calling thread's PyTorch state: streams, autocast, modes and hooks."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        gpus = {device for device in devices if device.type == "cuda"}
        self._streams = [torch.cuda.current_stream(gpu) for gpu in gpus]
        self._gpu = torch.cuda.current_device() if gpus else None
        self._autocasts = [
            (kind, torch.get_autocast_dtype(kind))
            for kind in ("cpu", "cuda")
            if torch.is_autocast_enabled(kind)
        ]
        self._has_grad = torch.is_grad_enabled()
        self._is_inference = torch.is_inference_mode_enabled()
        self._function_modes = _get_current_function_mode_stack()
        self._dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack()
        self._saving = _saved_hooks.for_other_threads()

    @scope
    def adopted(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for stream in self._streams:
                torch.cuda.set_stream(stream)
            if self._gpu is not None:
                torch.cuda.set_device(self._gpu)
            for mode in self._function_modes:
                _push_mode(mode)
                stack.callback(_pop_mode)
            for mode in self._dispatch_modes:
                _python_dispatch._push_mode(mode)
                stack.callback(_python_dispatch._pop_mode)
            if self._saving:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*self._saving))
            # Otherwise a GPU's backward pass would run on a thread that all micro-batches share.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            yield

    @scope
    def for_forward(self) -> Iterator[None]:
        """Applies the caller's grad mode and autocast.

        The autocast cache is turned off, because it would join the micro-batches' graphs.
        """
        before = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        with contextlib.ExitStack() as stack:
            stack.callback(torch.set_autocast_cache_enabled, before)
            if self._is_inference:
                stack.enter_context(torch.inference_mode())
            stack.enter_context(torch.set_grad_enabled(self._has_grad))
            for kind, dtype in self._autocasts:
                stack.enter_context(torch.autocast(kind, dtype))
            yield


@shielded_scope
def _running(tasks: Sequence[Callable[[], None]], schedule: SharedSchedule) -> Iterator[None]:
    """Starts a thread for each task, and joins them. An error in the block stops them first."""
    threads, thread_count = [], torch.get_num_threads()
    try:
        for index, task in enumerate(tasks):
            thread = threading.Thread(
                target=contextvars.copy_context().run, args=(task,), name=f"blockspread-{index}"
            )
            try:
                thread.start()
            except RuntimeError as error:
                raise DeviceError(
                    f"the pipeline needs {len(tasks)} threads, but only {index} could be started "
                    f"({error}). Raise the process's limit, or pass fewer micro_batches"
                ) from error
            threads.append(thread)
        yield
    except BaseException as error:
        schedule.stop(error)
        raise
    finally:
        for thread in threads:
            thread.join()
        # Setting a stage's thread count also changed the default for new threads.
        torch.set_num_threads(thread_count)


def run_all(tasks: Sequence[Callable[[], None]], schedule: SharedSchedule) -> None:
    """Runs each task on its own thread, and raises the first error or Ctrl-C."""
    # Ctrl-C could leave a Semaphore's lock held, because that class is written in Python.
    ended: queue.SimpleQueue[None] = queue.SimpleQueue()

    def guarded(task: Callable[[], None]) -> None:
        try:
            task()
        except Stopped:
            pass
        except BaseException as error:
            schedule.stop(error)
        finally:
            ended.put(None)

    try:
        with _running([functools.partial(guarded, task) for task in tasks], schedule):
            left = len(tasks)
            while left:
                # With a timeout, because the signal may be delivered to another thread.
                with contextlib.suppress(queue.Empty):
                    ended.get(timeout=0.05)
                    left -= 1
        if schedule.error is not None:
            raise schedule.error
    finally:
        # Otherwise the traceback, with its activations, would be in a reference cycle.
        schedule.error = None
