"""Sharded training checkpoints, in which each rank saves the elements that it owns.

docs/training.md has the format.
"""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import _core
from .._devices import exchange
from .._distributed.group import ProcessGroup
from .._io import folders
from .._io.safetensors_file import Outgoing, open_safetensors, write_with_checksum
from .._io.stored import Stored
from .._runtime.buffers import ParamBuffers
from .._util.arguments import integer
from .._util.signals import scope
from ..errors import CheckpointError, SaveError

FILES = re.compile(r"part-\d{5,}-of-\d{5,}\.safetensors")
_CALL = "save_checkpoint"


class Entry(NamedTuple):
    """One weight's tensor in one parameter buffer."""

    name: str
    buffer_id: int
    shape: tuple[int, ...]
    dtype: str


def file_name(rank: int, count: int) -> str:
    return f"part-{rank:05}-of-{count:05}.safetensors"


def _not_shared(folder: Path) -> SaveError:
    return SaveError(f"{folder} is not on a file system that all processes share")


def _write_own(
    path: Path, param_buffers: ParamBuffers, entries: Mapping[str, Entry]
) -> dict[str, Any]:
    own = {}
    for key, (name, buffer_id, _, dtype) in entries.items():
        first, count = param_buffers.owned_range(name, buffer_id)
        if count:
            fetch = functools.partial(param_buffers.read_owned, name, buffer_id)
            own[f"{key}@{first}"] = Outgoing((count,), dtype, fetch)
    if not path.parent.is_dir():
        raise _not_shared(path.parent.parent)
    try:
        checksum = write_with_checksum(path, own)
        folders.flush(path)
    except OSError as error:
        raise folders.save_error(path.parent.parent, error) from error
    return checksum


@scope
def written(
    directory: Any,
    is_ours: Callable[[str], object],
    group: ProcessGroup,
    param_buffers: ParamBuffers,
    entries: Mapping[str, Entry],
) -> Iterator[tuple[Path | None, dict[str, Any]]]:
    """Writes this rank's shard, and yields when every rank's shard is on disk.

    It yields the folder for the manifest (None except on rank 0) and the manifest's entries for the
    shards. Nothing is committed unless every rank, and the caller's block, succeeds.
    """
    with group.propagating_errors(_CALL), contextlib.ExitStack() as stack:
        partial = None if group.rank else stack.enter_context(folders.replacing(directory, is_ours))
        shared = group.broadcast(_CALL, partial.absolute() if partial else Path())
        own = _write_own(shared / file_name(group.rank, group.size), param_buffers, entries)
        checksums = dict(item for each in group.all_gather(_CALL, own) for item in each.items())
        if partial and not all((partial / name).exists() for name in checksums):
            raise _not_shared(partial.parent)
        transposed = [
            k for k, each in entries.items() if param_buffers.is_transposed(each.name, each.shape)
        ]
        shapes = {key: each.shape for key, each in entries.items()}
        parts = {"count": group.size, "shapes": shapes, "transposed": transposed}
        yield partial, {"parts": parts, "checksums": checksums}


def _joined(shape: tuple[int, ...], parts: Mapping[int, Stored], transposed: bool) -> Stored:
    """Presents the shards as one tensor. `parts` maps each flat shard's offset to the shard."""

    def elements(first: int, end: int) -> Any:
        spans = (
            (part, max(first - at, 0), min(end - at, part.shape[0])) for at, part in parts.items()
        )
        return np.concatenate(
            [exchange.to_float32(part.read_rows(a, b)).ravel() for part, a, b in spans if a < b]
        )

    def read_rows(first: int, end: int) -> _core.Tensor:
        if transposed:
            whole = elements(0, math.prod(shape)).reshape(shape[::-1])
            return _core.wrap(np.ascontiguousarray(whole.T[first:end]), "float32")
        width = math.prod(shape[1:])
        return _core.wrap(elements(first * width, end * width), "float32")

    return Stored(shape, next(iter(parts.values())).dtype, read_rows)


def _is_whole(shape: Sequence[int], parts: Mapping[int, Stored]) -> bool:
    end = 0
    for first, part in parts.items():
        if first != end or len(part.shape) != 1 or "float" not in part.dtype:
            return False
        end += part.shape[0]
    return end == math.prod(shape) > 0


def open_parts(find: Callable[[str], Path], described: Mapping[str, Any]) -> dict[str, Stored]:
    """Returns the full tensors of a sharded checkpoint. Their data is read on demand."""
    count = integer("the number of parts", described["count"], 1)
    found: dict[str, dict[int, Stored]] = {key: {} for key in described["shapes"]}
    for rank in range(count):
        for label, part in open_safetensors(find(file_name(rank, count))).items():
            key, _, first = label.rpartition("@")
            found[key][int(first)] = part
    tensors, transposed = {}, set(described["transposed"])
    for key, listed in described["shapes"].items():
        shape = tuple(integer("a size", size, 1) for size in listed)
        parts = dict(sorted(found[key].items()))
        if not _is_whole(shape, parts):
            folder = find(file_name(0, count)).parent
            raise CheckpointError(f"the parts in {folder} do not add up to {key}")
        tensors[key] = _joined(shape, parts, key in transposed)
    return tensors
