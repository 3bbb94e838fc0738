"""The training loop: updates, and between them logging, evaluations and checkpoints."""

import itertools
import math
import statistics
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from .._api import load_checkpoint
from .._model import Model, state_of
from .._optim import Optimizer
from ..errors import Error, OutOfMemoryError, SaveError, Warning, warn
from .checkpoints import Checkpoints
from .corpus import Corpus
from .evaluation import Evaluator
from .interrupts import Interrupts
from .objectives import Objective
from .options import Options
from .ordering import Epoch
from .progress import Progress
from .ranking import Ranking
from .state import State

# A loss scale needs far fewer halvings than this to come down from any start.
_MOST_SKIPS_IN_A_ROW = 50
# The output folder then has a checkpoint, so a changed command alone would be refused.
_AFTER_NO_MEMORY = (
    "If you change only the batch's division, the devices, offload or gradient checkpointing, also "
    "pass --resume. For any other change, start again with --overwrite-output-dir"
)
# Why a run ended.
FINISHED, EARLY_STOPPING, CALLBACK = "finished", "early_stopping", "callback"


class _DivergedError(Error):
    """No update has been finite for a long time."""


class Ending(NamedTuple):
    reason: str
    # The step whose weights the model has, and what it generates.
    step: int
    predictions: list[str] | None
    best_step: int | None
    best_metric: float | None
    best_checkpoint: Path | None


def steps_per_epoch(corpus: Corpus, options: Options) -> int:
    return math.ceil(len(corpus.groups) / options.update_size)


def total_steps(corpus: Corpus, options: Options) -> int:
    exact = options.num_train_epochs * steps_per_epoch(corpus, options)
    return options.max_steps or max(1, math.ceil(round(exact, 6)))


class Trainer:
    def __init__(
        self,
        model: Model,
        optimizer: Optimizer,
        corpus: Corpus,
        state: State,
        options: Options,
        *,
        objective: Objective,
        evaluator: Evaluator | None,
        ranking: Ranking | None,
        checkpoints: Checkpoints | None,
        progress: Progress,
        interrupts: Interrupts,
        callback: Callable[[dict[str, Any]], object] | None,
    ) -> None:
        """Rank 0 calls `callback` with each new entry of the history."""
        self._model, self._optimizer, self._corpus = model, optimizer, corpus
        self._state, self._options, self._objective = state, options, objective
        self._evaluator, self._ranking, self._checkpoints = evaluator, ranking, checkpoints
        self._progress, self._interrupts, self._callback = progress, interrupts, callback
        self._group = state_of(model).group
        self._epoch_steps = steps_per_epoch(corpus, options)
        self._epoch: Epoch | None = None
        self._skips_in_a_row = 0
        self._stop_reason: str | None = None
        # By step, what the last evaluation and the best one generated.
        self._predictions: dict[int, list[str] | None] = {}

    def run(self) -> None:
        """Trains until there is a reason to stop, and leaves signals held."""
        state = self._state
        with self._progress.training(state.step, state.total_steps):
            try:
                with self._group.propagating_errors("fit"):
                    self._model.zero_grad()
                    self._objective.prepare(state, self._progress, self._interrupts)
                    self._between_updates()
                    self._report_lost_best()
                    while self._stop_reason is None:
                        self._update()
                        self._interrupts.check_pending()
                        self._between_updates()
                    self._interrupts.hold()
            except BaseException as error:
                self._interrupts.hold()
                self._save_after(error)
                raise

    def end(self) -> Ending:
        """Call this after `run`. It loads the best weights if the options ask for them."""
        assert self._stop_reason is not None
        step, say = self._state.step, self._progress.say
        if self._stop_reason != FINISHED:
            cause = "the callback" if self._stop_reason == CALLBACK else "early stopping"
            say(f"Stopped at step {step} of {self._state.total_steps} by {cause}")
        best_step = value = path = None
        if self._ranking is not None and (best := self._best()):
            best_step, value = best["step"], best[self._ranking.metric]
            path = self._checkpoints.find(best_step) if self._checkpoints else None
            say(f"The best {self._ranking.metric} is {value:.4g}, at step {best_step}")
        if self._options.load_best_model_at_end and best_step != step and self._load(path):
            step = best_step or step
        return Ending(self._stop_reason, step, self._predictions_at(step), best_step, value, path)

    def _load(self, best: Path | None) -> bool:
        """A failure only warns, so that the last update's weights are not lost too."""
        problem = "no evaluation has both a finite metric and a checkpoint"
        if best is not None:
            try:
                load_checkpoint(best, self._model)
                return True
            except Error as error:
                problem = str(error)
        if self._group.rank == 0:
            warn(f"the model is that of the last update, and not the best one: {problem}")
        return False

    def _predictions_at(self, step: int) -> list[str] | None:
        """A resumed run generates again what was evaluated before its checkpoint."""
        is_missing = step not in self._predictions and self._options.predict_with_generate
        if self._evaluator is not None and is_missing:
            self._evaluator.run(self._progress, Interrupts())  # signals wait for the final save
            return self._evaluator.predictions
        return self._predictions.get(step)

    def _save_after(self, error: BaseException) -> None:
        """The update that was under way is dropped, and a resumed run starts with it."""
        state, checkpoints, say = self._state, self._checkpoints, self._progress.say
        try:
            with self._group.propagating_errors("fit"):
                self._model.zero_grad()
                # A diverged run's checkpoint would push a good one out of save_total_limit.
                is_futile = isinstance(error, SaveError | _DivergedError)
                if any(self._group.all_gather("stopping", is_futile)):
                    return
                if checkpoints is not None and state.step:
                    say(f"Saving {checkpoints.folder.checkpoint(state.step)}")
                    say(f"Stopped at step {state.step}; --resume continues {checkpoints.save()}")
                    if isinstance(error, OutOfMemoryError):
                        error.args = (f"{str(error).removesuffix('.')}. {_AFTER_NO_MEMORY}",)
        except Error as failure:
            if not isinstance(error, Exception):  # a signal's status would claim a checkpoint
                raise
            say(f"Stopped at step {state.step}, and could not save: {failure}")

    def _next_batch(self, epoch: int, index: int) -> list[int]:
        """An update's groups do not depend on how it is divided into batches."""
        options = self._options
        if self._epoch is None or index == 0:
            seed = options.seed if options.shuffle else None
            size, by_length = options.update_size, options.group_by_length
            self._epoch = Epoch(self._corpus.groups, size, seed, epoch, by_length=by_length)
        return self._epoch.batch(index)

    def _update(self) -> None:
        state, started = self._state, time.perf_counter()
        epoch, index = divmod(state.step, self._epoch_steps)
        indices = self._next_batch(epoch, index)
        groups = [self._corpus.training_rows(at, epoch) for at in indices]
        tokens = sum(row.num_tokens for group in groups for row in group)
        # Dropout is reseeded for each update, so an update that is dropped halfway leaves no trace.
        figures = self._objective.backward(indices, groups, state.step << 32 | self._options.seed)
        loss = figures.pop("loss")

        with self._interrupts.held():
            state.rate = self._optimizer.current_lr
            with warnings.catch_warnings():  # skipped updates are reported together, at the end
                warnings.simplefilter("ignore", Warning)
                norm = self._optimizer.step()
            self._optimizer.zero_grad()
            seconds = time.perf_counter() - started
            state.step += 1
            state.tokens, state.seconds = state.tokens + tokens, state.seconds + seconds
            state.losses += [loss] * math.isfinite(loss)
            state.norms += [norm] * math.isfinite(norm)
            for name, value in figures.items():
                if math.isfinite(value):
                    state.figures.setdefault(name, []).append(value)
        self._progress.advance(loss, tokens, seconds)
        self._skips_in_a_row = 0 if math.isfinite(norm) else self._skips_in_a_row + 1
        if self._skips_in_a_row == _MOST_SKIPS_IN_A_ROW:
            raise _DivergedError(
                f"training has diverged: the {_MOST_SKIPS_IN_A_ROW} updates up to step "
                f"{state.step} all had gradients that are not finite, and the loss is {loss}. Try "
                "a lower --learning-rate" + ", or --bf16" * (self._model.dtype == "float16")
            )

    def _between_updates(self) -> None:
        """Logs, saves and evaluates if due, and decides whether the run ends here."""
        state = self._state
        if state.step == state.total_steps:
            self._stop_reason = FINISHED
        self._do_what_is_due()
        may_stop = self._stop_reason is None and self._is_evaluated()
        if may_stop and self._ranking is not None and self._ranking.has_stalled(state):
            self._stop_reason = EARLY_STOPPING
        if self._stop_reason not in (None, FINISHED):  # this has turned out to be the last step
            self._do_what_is_due()

    def _do_what_is_due(self) -> None:
        """It skips what is recorded already, as after an interruption."""
        state, options = self._state, self._options

        def is_due(interval: int) -> bool:
            return state.step > 0 and (state.step % interval == 0 or self._stop_reason is not None)

        if is_due(options.logging_steps) and not self._is_recorded("loss"):
            self._log()
        # Save before evaluating, which may take long or run out of memory.
        intervals = options.save_steps, self._epoch_steps * options.save_each_epoch
        if any(map(is_due, filter(None, intervals))):
            self._save()
        wanted = is_due(options.eval_steps or self._epoch_steps)
        wanted |= state.step == 0 and options.eval_on_start
        if self._evaluator is not None and wanted and not self._is_evaluated():
            metrics = self._evaluator.run(self._progress, self._interrupts)
            # Ranks that differed in a last digit could disagree on whether to stop.
            self._record(**self._group.broadcast("an evaluation", metrics))
            self._keep_if_best(self._evaluator.predictions)

    def _is_recorded(self, name: str) -> bool:
        state = self._state
        recent = itertools.takewhile(
            lambda each: each["step"] == state.step, reversed(state.history)
        )
        return any(name in each for each in recent)

    def _is_evaluated(self) -> bool:
        """An evaluation of other data, from before a resume, does not count."""
        state = self._state
        return self._is_recorded("eval_loss") and any(
            "eval_loss" in each for each in state.history[state.ranked_from :]
        )

    def _log(self) -> None:
        state = self._state
        logged = next((each["step"] for each in reversed(state.history) if "loss" in each), 0)
        skipped = state.step - logged - len(state.norms)
        self._record(
            loss=statistics.fmean(state.losses or [math.nan]),
            grad_norm=statistics.fmean(state.norms or [math.nan]),
            learning_rate=state.rate,
            **{name: statistics.fmean(values) for name, values in state.figures.items()},
            **({"skipped_steps": skipped} if skipped else {}),
        )

    def _record(self, **values: float) -> None:
        state = self._state
        entry = {"step": state.step, "epoch": state.step / self._epoch_steps, **values}
        with self._interrupts.held():
            state.history.append(entry)
            if "loss" in values:
                state.losses, state.norms, state.figures = [], [], {}
        self._progress.show(entry)
        callback = self._callback if self._group.rank == 0 else None
        stops = callback is not None and callback(dict(entry)) is False
        if self._group.broadcast("the callback", stops) and self._stop_reason is None:
            self._stop_reason = CALLBACK

    def _best(self) -> dict[str, Any] | None:
        """The history's entry for the best evaluation, if the run ranks them."""
        if self._checkpoints is not None:
            return self._checkpoints.best()
        return next(iter(self._ranking.best_first(self._state) if self._ranking else ()), None)

    def _keep_if_best(self, predictions: list[str] | None) -> None:
        step, best = self._state.step, entry["step"] if (entry := self._best()) else None
        kept = {at: texts for at, texts in self._predictions.items() if at == best}
        self._predictions = kept | {step: predictions}
        if self._options.load_best_model_at_end and step == best:
            self._save()

    def _report_lost_best(self) -> None:
        """Call this once the first step is evaluated, since that may be the best after all."""
        if self._ranking is None or self._checkpoints is None or self._group.rank:
            return
        ranked = self._ranking.best_first(self._state)
        if ranked and ranked[0]["step"] in self._checkpoints.lost:
            warn(
                f"the best evaluation so far, at step {ranked[0]['step']}, has no checkpoint, so "
                "load_best_model_at_end chooses among the others"
            )

    def _save(self) -> None:
        if self._checkpoints is not None:
            with self._interrupts.held():
                self._checkpoints.save()
