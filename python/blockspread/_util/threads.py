"""Reads files on several threads."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# More threads than this wait for the disk.
_MOST_THREADS = 8


def map_in_threads(
    work: Callable[[_Item, threading.Event], _Result], items: Sequence[_Item]
) -> list[_Result]:
    """Calls `work` on each item. Its event is set once an error has made the result needless."""
    stop = threading.Event()
    with ThreadPoolExecutor(min(_MOST_THREADS, len(os.sched_getaffinity(0)))) as pool:
        try:
            try:
                results = pool.map(lambda item: work(item, stop), items)
            except RuntimeError:  # an exit handler may save a checkpoint, but cannot start threads
                return [work(item, stop) for item in items]
            return list(results)
        finally:
            stop.set()
