"""A run's checkpoints: it saves them, removes old ones, and keeps the best one.

In a mesh, all ranks make these calls together, and rank 0 decides.
"""

import contextlib
import functools
import shutil
from pathlib import Path
from typing import Any

from .._checkpoint import pretrained, training
from .._io import folders
from .._model import Model, state_of
from .._optim import Optimizer, optimizer_state_of
from .._tokenizer import Tokenizer
from ..errors import CheckpointError
from .folder import Folder
from .options import Options
from .ranking import Ranking
from .state import State, read_state

_CALL = "a checkpoint"


class Checkpoints:
    def __init__(
        self,
        folder: Folder,
        model: Model,
        optimizer: Optimizer,
        tokenizer: Tokenizer | None,
        state: State,
        options: Options,
        ranking: Ranking | None,
    ) -> None:
        self.folder, self._model, self._tokenizer = folder, state_of(model), tokenizer
        self._optimizer = optimizer_state_of(optimizer)
        self._state, self._options, self._ranking = state, options, ranking
        self._group = self._model.group
        # For a resumed run: the best checkpoint that it came with, and the steps of better
        # evaluations that have no checkpoint.
        self._inherited: dict[int, Path] = {}
        self.lost: list[int] = []

    def _ranked(self) -> list[dict[str, Any]]:
        return self._ranking.best_first(self._state) if self._ranking else []

    def best(self) -> dict[str, Any] | None:
        """The best evaluation, but for any whose weights the run needs and has lost."""
        return next((each for each in self._ranked() if each["step"] not in self.lost), None)

    def inherit_best(self, resumed: Path) -> None:
        """Looks for the best checkpoint beside the one that the run is resumed from."""
        if not self._options.load_best_model_at_end:
            return
        for step in (each["step"] for each in self._ranked()):
            path = resumed if step == self._state.step else Folder(resumed.parent).checkpoint(step)
            if self._group.broadcast(_CALL, self._is_of_this_run(path, step)):
                self._inherited[step] = path
                return
            self.lost.append(step)

    def _is_of_this_run(self, checkpoint: Path, step: int) -> bool:
        try:
            saved = read_state(checkpoint)
        except CheckpointError:
            return False
        return saved.step == step and self._state.follows(saved)

    def _has(self, step: int) -> bool:
        return self._group.broadcast(_CALL, step in self.folder.own_steps())

    def find(self, step: int) -> Path | None:
        return self.folder.checkpoint(step) if self._has(step) else self._inherited.get(step)

    def save(self) -> Path:
        """Saves the present step, unless it has been saved, and obeys `save_total_limit`."""
        step, is_first = self._state.step, self._group.rank == 0
        with self._group.propagating_errors(_CALL):
            if not self._has(step):
                # The other ranks write wherever rank 0 does.
                with self.folder.saving(step) if is_first else contextlib.nullcontext("") as path:
                    self._write(path)
            if is_first:
                self._tidy()
        return self.folder.checkpoint(step)

    def _write(self, path: Path | str) -> None:
        training.save(
            path,
            self._model,
            self._optimizer,
            self._state.to_extra(),
            self._options.self_contained_checkpoints,
            functools.partial(
                pretrained.write_without_weights, state=self._model, tokenizer=self._tokenizer
            ),
        )

    def _tidy(self) -> None:
        best = entry["step"] if (entry := self.best()) else None
        if best in self._inherited and best not in self.folder.own_steps():
            _copy(self._inherited[best], self.folder.checkpoint(best))
        if self._options.save_total_limit:
            self.folder.keep_last(self._options.save_total_limit, best)


def _copy(checkpoint: Path, target: Path) -> None:
    with folders.as_saved(checkpoint) as source, folders.replacing(target, bool) as partial:
        for path in filter(Path.is_file, source.iterdir()):
            shutil.copyfile(path, partial / path.name)
