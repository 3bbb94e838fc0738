"""Finds the checkpoint that a run continues from, and says what to do if it cannot be used."""

import contextlib
import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .._checkpoint.manifests import DamagedError
from .._io.repository import Repository
from .._io.tuned import find_tuned
from .._model import Model, state_of
from .._util.signals import scope
from ..errors import CheckpointError
from .folder import Folder, is_ours, problem_of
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
        whole = next((at for at in others if problem_of(at) is None), None)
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


def folder_of(model: Any) -> str:
    """The absolute path if `model` names a folder, and otherwise an empty string."""
    is_folder = isinstance(model, str | os.PathLike) and os.path.isdir(os.path.expanduser(model))
    return os.path.abspath(os.path.expanduser(model)) if is_folder else ""


def folders_behind(model: Any) -> list[str]:
    """The folders that `model` is read from: its own or its adapter's, and its base's."""
    if isinstance(model, Model):
        state = state_of(model)
        repository, base = state.repository, state.definition.base
        places = [repository and repository.origin[0], base and base.folder]
        return [*filter(None, map(folder_of, places))]
    found = [folder_of(model)] if folder_of(model) else []
    with contextlib.suppress(CheckpointError):  # loading the model reports that
        if found and (tuned := find_tuned(Repository(found[0]))):
            found.append(folder_of(tuned.repository.origin[0]))
            found.append(folder_of(tuned.open_base().origin[0]))
    return [folder for folder in found if folder]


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
