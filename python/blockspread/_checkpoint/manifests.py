"""A training checkpoint's manifest, and the check that its files are those that were saved.

docs/training.md has the format.
"""

import math
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .._distributed.group import SINGLE_PROCESS, ProcessGroup
from .._io import checksums, folders, tuned
from .._io.open_file import OpenFile
from .._io.repository import read_object
from .._io.safetensors_file import open_safetensors
from .._util.arguments import integer
from .._util.limits import MANIFEST_BYTES
from .._util.threads import map_in_threads
from ..errors import CheckpointError
from . import packed_rows, shards

# A single process writes full tensors, as version 1. Several ranks write shards, as version 2.
# Version 3 is either layout, for a checkpoint that names its base or has quantized weights.
FORMAT, _VERSION = "blockspread-checkpoint", 3
MANIFEST, WEIGHTS_FILE = tuned.CHECKPOINT, "weights.safetensors"
OPTIMIZER_FILE = "optimizer.safetensors"
_CALL = "verifying a checkpoint"


class DamagedError(CheckpointError):
    """A checkpoint's files are not what was saved. Being unreadable or too new is not damage."""


def holds_tensors(name: str) -> bool:
    """Whether a checkpoint's tensors may be in a file of this name."""
    names = (WEIGHTS_FILE, OPTIMIZER_FILE, packed_rows.FILE)
    return name in names or bool(shards.FILES.fullmatch(name))


def find(folder: Path, name: str) -> Path:
    path = folders.current(folder, name)
    if path is None:
        raise DamagedError(f"{folder} is not a whole checkpoint: it has no {name}")
    return path


def _as_damage(error: CheckpointError) -> CheckpointError:
    return error if isinstance(error.__cause__, OSError) else DamagedError(str(error))


def read(folder: Path) -> dict[str, Any]:
    """The manifest, of a format and a version that this blockspread knows."""
    path = find(folder, MANIFEST)
    try:
        manifest = read_object(path, MANIFEST_BYTES)
    except CheckpointError as error:
        raise _as_damage(error) from error.__cause__
    if manifest.get("format") != FORMAT:
        raise CheckpointError(f"{path} is not a blockspread checkpoint")
    if manifest.get("version") not in range(1, _VERSION + 1):
        raise CheckpointError(
            f"{path} has the format version {manifest.get('version')!r}, and this blockspread "
            f"reads up to {_VERSION}; upgrade it"
        )
    return manifest


class _Block(NamedTuple):
    file: OpenFile
    start: int
    crc: int


def _tensor_files(manifest: Mapping[str, Any]) -> Iterable[str]:
    if "checksums" in manifest:
        if not all(map(holds_tensors, manifest["checksums"])):
            raise ValueError("it has a checksum for a file that no checkpoint has")
        return list(manifest["checksums"])
    if manifest["version"] > 1 and manifest["parts"] is not None:
        count = integer("the number of parts", manifest["parts"]["count"], 1)
        return (shards.file_name(rank, count) for rank in range(count))
    return [WEIGHTS_FILE] + [OPTIMIZER_FILE] * bool(manifest["optimizer"])


def _blocks(path: Path, described: Mapping[str, Any]) -> list[_Block]:
    file, size = OpenFile(path), integer("a file's size", described["bytes"], 0)
    if file.size != size:
        raise DamagedError(f"{path} has {file.size} bytes, but was saved with {size}")
    crcs = [integer("a checksum", crc, 0) for crc in described["crc32"]]
    if len(crcs) != math.ceil(size / checksums.BLOCK_BYTES):
        raise ValueError(f"it has {len(crcs)} checksums for {size} bytes")
    return [_Block(file, at * checksums.BLOCK_BYTES, crc) for at, crc in enumerate(crcs)]


def _open_blocks(folder: Path, with_optimizer: bool) -> list[_Block]:
    """Checks all that can be checked without reading the tensors."""
    manifest, blocks = read(folder), []
    try:
        for name in _tensor_files(manifest):
            if with_optimizer or name != OPTIMIZER_FILE:
                open_safetensors(path := find(folder, name))
                if "checksums" in manifest:
                    blocks += _blocks(path, manifest["checksums"][name])
    except CheckpointError as error:
        raise _as_damage(error) from error.__cause__
    except (KeyError, TypeError, ValueError) as error:
        raise DamagedError(f"{folder / MANIFEST} is damaged: {error!r}") from error
    return blocks


def _is_sound(block: _Block, stop: threading.Event) -> bool:
    end = min(block.start + checksums.BLOCK_BYTES, block.file.size)
    return stop.is_set() or checksums.crc_of(block.file, block.start, end) == block.crc


def verify(
    folder: Path, group: ProcessGroup = SINGLE_PROCESS, *, with_optimizer: bool = True
) -> None:
    """Raises `DamagedError` unless the files of tensors are those that the manifest was saved with.

    It reads each file once. The ranks of `group` call it together, and divide the reading. A
    checkpoint from before there were checksums is only checked for missing and truncated files.
    """
    problem = None
    try:
        blocks = _open_blocks(folder, with_optimizer)[group.rank :: group.size]
        for block, is_sound in zip(blocks, map_in_threads(_is_sound, blocks), strict=True):
            if not is_sound:
                raise DamagedError(
                    f"{block.file.path} fails its checksum, so it is damaged or from another save"
                )
    except DamagedError as error:
        problem = str(error)
    if problem := next(filter(None, group.all_gather(_CALL, problem)), None):
        raise DamagedError(problem)
