"""Digests of weights' values, which do not depend on the files that hold the values."""

import hashlib
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._distributed.group import ProcessGroup
from .._io.stored import Stored
from .._util.threads import map_in_threads

# A few weights are compared first, so that another model is seldom read in full.
_FIRST_COMPARED = 8


def digest(pieces: Iterable[NDArray[Any]], stop: threading.Event | None = None) -> str:
    """The SHA-256 of the pieces' bytes. It is meaningless once `stop` is set."""
    state = hashlib.sha256()
    for piece in pieces:
        if stop and stop.is_set():
            break
        state.update(np.ascontiguousarray(piece).data)
    return state.hexdigest()


def complete(
    known: dict[str, str], sources: Mapping[str, Stored], names: Sequence[str], group: ProcessGroup
) -> None:
    """Adds the digests of `names` to `known`. The ranks divide the reading among themselves."""
    share = names[group.rank :: group.size]
    missing = [name for name in share if name not in known]
    digests = map_in_threads(lambda name, stop: digest(sources[name].pieces(), stop), missing)
    known.update(zip(missing, digests, strict=True))
    for found in group.all_gather("reading the base model", {name: known[name] for name in share}):
        known.update(found)


def find_difference(
    expected: Mapping[str, str],
    known: dict[str, str],
    sources: Mapping[str, Stored],
    group: ProcessGroup,
) -> str | None:
    """The name of a weight that does not have its expected digest, if there is one."""
    names = sorted(expected)
    for batch in (names[:: max(1, len(names) // _FIRST_COMPARED)], names):
        complete(known, sources, batch, group)
        if other := next((name for name in batch if known[name] != expected[name]), None):
            return other
    return None
