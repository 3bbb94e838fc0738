"""Finds the checkpoint that a run continues from, and says what to do if it cannot be used."""

import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .._checkpoint.manifests import DamagedError, verify
from .._util.signals import scope
from ..errors import CheckpointError
from .folder import Folder, is_ours
from .options import Options
from .state import State, read_state


class Resumed(NamedTuple):
    path: Path
    state: State


def find_resumed(options: Options) -> Resumed | None:
    """A folder of checkpoints means the last checkpoint in it. No weight is read."""
    if options.resume is False:
        return None
    folder = Folder(options.output_dir if options.resume is True else options.resume)
    places = [folder.path] * (options.resume is not True)
    places += map(folder.checkpoint, reversed(folder.steps()))
    if path := next(filter(is_ours, places), None):
        with advising_on_damage(path):
            return Resumed(path, read_state(path))
    if options.resume is not True:
        raise CheckpointError(f"{folder.path} is not a complete checkpoint, and holds none")
    return None


@scope
def advising_on_damage(path: Path) -> Iterator[None]:
    """Adds the way on to the error about a damaged checkpoint."""
    try:
        yield
    except DamagedError as error:
        folder = Folder(path.parent)
        others = (at for at in map(folder.checkpoint, reversed(folder.steps())) if at != path)
        whole = next((at for at in others if _can_resume(at)), None)
        advice = (
            "No whole checkpoint is beside it. To start again, run the same command without "
            "--resume and with --overwrite-output-dir"
        )
        if whole is not None:
            advice = (
                f"The last whole checkpoint is {whole.name}. To continue from it, run the same "
                f"command with --resume {shlex.quote(str(whole))}"
            )
        error.args = (f"{str(error).removesuffix('; download or save it again')}. {advice}",)
        raise


def _can_resume(checkpoint: Path) -> bool:
    try:
        read_state(checkpoint)
        verify(checkpoint)
    except CheckpointError:
        return False
    return True


def folder_of(model: Any) -> str:
    """The absolute path if `model` names a folder, and otherwise an empty string."""
    is_folder = isinstance(model, str | os.PathLike) and os.path.isdir(os.path.expanduser(model))
    return os.path.abspath(os.path.expanduser(model)) if is_folder else ""


@scope
def advising_on_moved_model(model: Any, resumed: Resumed | None) -> Iterator[None]:
    """A relative path that is no longer a folder is taken for a name on the hub."""
    try:
        yield
    except CheckpointError as error:
        if resumed is None or not isinstance(model, str | os.PathLike) or folder_of(model):
            raise
        then = resumed.state.model_folder
        if not then or Path(then).name != Path(model).name:
            raise
        raise CheckpointError(
            f"there is no folder {model}. The run in {resumed.path} started from the model in "
            f"{then}; pass the folder where that model is now"
        ) from error
