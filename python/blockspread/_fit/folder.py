"""A run's output folder: who holds it, which checkpoints it has, and what may be replaced.

An earlier run's files stay until the new run has a whole save. So its first checkpoint is written
in a hidden folder, beside a list of the files that it replaces. Once that checkpoint is whole, they
are removed and it is moved into place. If the process dies in between, the next run finishes that.
"""

import contextlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from .._checkpoint import manifests
from .._io import folders, locks, tuned
from .._util.arguments import listing
from .._util.signals import scope, shielded_scope
from ..errors import CheckpointError, warn
from .state import read_state

RESULTS, PREDICTIONS, ADAPTER = "results.json", "generated_predictions.txt", tuned.SUBFOLDER
_LOCK, _STAGING, _REMOVING = ".blockspread-run", ".blockspread-next", ".blockspread-removing"
_REPLACED = "replaced.json"


def is_complete(checkpoint: Path) -> bool:
    """Whether a save was committed there. Its files may have been damaged since."""
    return folders.current(checkpoint, manifests.MANIFEST) is not None


def is_ours(checkpoint: Path) -> bool:
    """Whether blockspread saved it, even if it has lost its manifest."""
    names = (each.name for each in checkpoint.glob("*"))
    return is_complete(checkpoint) or any(map(manifests.holds_tensors, names))


def problem_of(checkpoint: Path) -> CheckpointError | None:
    """Why it cannot be resumed, if it cannot. It reads the whole checkpoint."""
    try:
        read_state(checkpoint)
        manifests.verify(checkpoint)
    except CheckpointError as error:
        return error
    return None


def _is_damaged(checkpoint: Path) -> bool:
    return is_ours(checkpoint) and isinstance(problem_of(checkpoint), manifests.DamagedError)


class Folder:
    """In a mesh, only rank 0 holds and changes the folder."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        # The working directory may change during the run.
        self.path = Path(os.path.expanduser(path)).absolute()
        # The names of an earlier run's files, which go once this run has a whole save.
        self._replaced: list[str] = []

    def checkpoint(self, step: int) -> Path:
        return self.path / f"checkpoint-{step}"

    def is_at(self, path: str | Path) -> bool:
        return bool(path) and Path(path).resolve() == self.path.resolve()

    def has_model(self) -> bool:
        return folders.current(self.path, "config.json") is not None

    def steps(self) -> list[int]:
        """The step of every checkpoint in the folder, even if another program wrote it."""
        names = (re.fullmatch(r"checkpoint-(0|[1-9]\d*)", e.name) for e in self.path.glob("*"))
        return sorted(int(name[1]) for name in names if name)

    def own_steps(self) -> list[int]:
        """The steps of this run's complete checkpoints."""
        paths = {step: self.checkpoint(step) for step in self.steps()}
        return [s for s, at in paths.items() if at.name not in self._replaced and is_complete(at)]

    @shielded_scope
    def held(self) -> Iterator[None]:
        """Keeps other runs out. A run that saves nothing leaves nothing."""
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(locks.holding(self.path / _LOCK))
                tempfile.TemporaryFile(dir=self.path).close()
            except locks.HeldError as holder:
                raise ValueError(
                    f"another run ({holder}) is using {self.path}. Wait for it to end, or choose "
                    "another --output-dir"
                ) from None
            except OSError as error:
                nearest = next(at for at in (self.path, *self.path.parents) if os.path.lexists(at))
                cause = error.strerror if nearest.is_dir() else "Not a directory"
                raise ValueError(
                    f"the output folder {self.path} cannot be written: {nearest}: {cause}"
                ) from error
            self._finish_replacing()
            yield

    def claim(self, resumed: Path | None, step: int, *, overwrite: bool) -> None:
        """Refuses another run's work, or with `overwrite` marks it as replaced. It changes nothing.

        The run is `resumed` at `step`. Its own later checkpoints are replaced if they are damaged.
        """
        is_resumed_here = resumed is not None and self.is_at(resumed.parent)
        foreign = [self.checkpoint(at) for at in self.steps() if at > step or not is_resumed_here]
        self._replaced = [each.name for each in foreign]
        has_adapter = folders.current(self.path / ADAPTER, tuned.ADAPTER_CONFIG) is not None
        if overwrite:
            self._replaced += [RESULTS, PREDICTIONS] + [ADAPTER] * has_adapter
            return
        # Hidden files from a killed save do not count.
        used = [each for each in foreign if is_complete(each) or any(each.glob("[!.]*"))]
        if is_resumed_here:
            used = [each for each in used if not _is_damaged(each)]
        if used:
            advice = "Pass --resume to continue that run"
            if not all(map(is_ours, used)):
                advice = "They are not all blockspread's. Choose another folder"
            elif resumed:
                advice = "Resume from the last"
            raise ValueError(
                f"{self.path} already has {listing([each.name for each in used], 4)}. {advice}, "
                "or pass --overwrite-output-dir to delete the old checkpoints"
            )
        if not is_resumed_here and (has_adapter or self.has_model()):
            raise ValueError(
                f"{self.path} already has a model. Choose another folder, or pass "
                "--overwrite-output-dir to replace it"
            )

    def check_keeps(self, model_folder: str) -> None:
        """A run reads the files of the model that it started from until its last save."""
        source = Path(model_folder).resolve()
        if self.is_at(source.parent) and source.name in self._replaced:
            raise ValueError(
                f"--overwrite-output-dir would delete {source}, which the model to train needs. "
                "Choose another --output-dir"
            )

    @scope
    def saving(self, step: int) -> Iterator[Path]:
        """Yields the path at which to save the checkpoint of `step`."""
        if not self._replaced:
            yield self.checkpoint(step)
            return
        staging = self.path / _STAGING
        try:
            with folders.replacing(staging, lambda name: False) as partial:
                folders.write_object(partial / _REPLACED, self._replaced)
            yield staging / self.checkpoint(step).name
        finally:
            self._finish_replacing()

    def _finish_replacing(self) -> None:
        staging = self.path / _STAGING
        try:
            for checkpoint in filter(is_complete, list(staging.glob("checkpoint-*"))):
                self._replaced = json.loads((staging / _REPLACED).read_text())
                self.remove_replaced()
                folders.flush(self.path)
                checkpoint.rename(self.path / checkpoint.name)
        except OSError as error:
            raise folders.save_error(self.path, error) from error
        for name in (_STAGING, _REMOVING):
            shutil.rmtree(self.path / name, ignore_errors=True)

    def remove_replaced(self, *rewritten: str) -> None:
        """Call this once a save is whole. An earlier run's model stays until it is overwritten."""
        for entry in list(self.path.iterdir()):
            if entry.name in self._replaced and entry.name not in rewritten:
                self._remove(entry)
        self._replaced = []

    def _remove(self, entry: Path) -> None:
        if entry.is_symlink() or not entry.is_dir():
            entry.unlink()
            return
        # It is hidden first, so that a kill cannot leave what looks like a damaged checkpoint.
        shutil.rmtree(self.path / _REMOVING, ignore_errors=True)
        shutil.rmtree(entry.rename(self.path / _REMOVING))

    def keep_last(self, count: int, best: int | None) -> None:
        """The last checkpoint and the `best` one count, and stay even if `count` is 1."""
        steps = self.own_steps()
        removable = [step for step in steps[:-1] if step != best]
        for step in removable[: max(0, len(steps) - count)]:
            try:
                self._remove(self.checkpoint(step))
            except OSError as error:
                warn(f"{self.checkpoint(step)} could not be removed: {error}")

    def write(self, texts: Mapping[str, str]) -> None:
        with folders.replacing(self.path, PREDICTIONS.__eq__) as partial:
            for name, text in texts.items():
                (partial / name).write_text(text, encoding="utf-8")
