"""Keeps two processes from working in one folder. The system frees a killed process's lock."""

import contextlib
import fcntl
import itertools
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from .._util.signals import shielded_scope
from ..errors import warn


class HeldError(Exception):
    """Another process or thread has the lock. The message says which."""


def _lock(descriptor: int, path: Path) -> bool:
    """Returns False if the last holder removed the file between our opening and locking it."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        holder = os.read(descriptor, 256).decode(errors="replace")
        raise HeldError(holder or "just started") from None
    except OSError as error:
        warn(f"{path.parent} cannot be locked ({error.strerror}), so start no other run in it")
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


@shielded_scope
def holding(path: Path) -> Iterator[None]:
    """Locks the file `path`, and finally removes it and any empty folders that were made for it."""
    made = list(itertools.takewhile(lambda folder: not os.path.lexists(folder), path.parents))
    try:
        while True:
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                file = open(path, "a+b", buffering=0)  # noqa: SIM115 (the `with` is below)
            except FileNotFoundError:
                if path.is_symlink():
                    raise
                continue  # the last holder has just removed the folder
            with file:
                file.seek(0)
                if not _lock(file.fileno(), path):
                    continue
                try:
                    file.truncate()
                    file.write(f"process {os.getpid()} on {socket.gethostname()}".encode())
                    yield
                finally:
                    # A forked child may keep the lock, but not on the file that others will open.
                    with contextlib.suppress(OSError):
                        path.unlink()
                return
    finally:
        with contextlib.suppress(OSError):
            for folder in made:
                folder.rmdir()
