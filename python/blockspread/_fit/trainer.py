"""The training loop: updates, and between them logging, evaluations and checkpoints."""

import math
import statistics
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._api import save_checkpoint
from .._model import Model, state_of
from .._optim import Optimizer
from ..errors import Error, OutOfMemoryError, Warning
from .corpus import Corpus
from .evaluation import Evaluator
from .folder import Folder
from .interrupts import Interrupts
from .options import Options
from .progress import Progress
from .rows import Row, epoch_batches, in_parts
from .state import State

# A loss scale needs far fewer halvings than this to come down from any start.
_MOST_SKIPS_IN_A_ROW = 50


def steps_per_epoch(rows: int, options: Options) -> int:
    return math.ceil(rows / options.update_size)


def total_steps(rows: int, options: Options) -> int:
    exact = options.num_train_epochs * steps_per_epoch(rows, options)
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
        evaluator: Evaluator | None,
        folder: Folder | None,
        progress: Progress,
        callback: Callable[[dict[str, Any]], object] | None,
    ) -> None:
        self._model, self._optimizer, self._corpus = model, optimizer, corpus
        self._state, self._options = state, options
        self._evaluator, self._folder = evaluator, folder
        self._progress, self._callback = progress, callback
        self._group = state_of(model).group
        self._interrupts = Interrupts(self._group)
        self._epoch_steps = steps_per_epoch(len(corpus.train), options)
        self._epoch, self._batches = -1, list[Any]()
        self._saved_step = state.step
        self._skips_in_a_row = 0

    def run(self) -> None:
        state = self._state
        with self._interrupts, self._progress.training(state.step, state.total_steps):
            try:
                with self._group.propagating_errors("fit"):
                    self._model.zero_grad()
                    self._between_updates()
                    while state.step < state.total_steps:
                        self._update()
                        self._interrupts.check_pending()
                        self._between_updates()
            except (KeyboardInterrupt, SystemExit, OutOfMemoryError):
                # The update that was under way is dropped, and a resumed run starts with it.
                self._model.zero_grad()
                if self._folder is not None and state.step:
                    path = self._save(announce=True)
                    self._progress.say(f"Stopped at step {state.step}; --resume continues {path}")
                raise

    def _next_rows(self) -> list[Row]:
        """An update's rows do not depend on how it is divided into batches."""
        options, size = self._options, self._options.update_size
        epoch, index = divmod(self._state.step, self._epoch_steps)
        rows = self._corpus.train
        if epoch != self._epoch:
            self._epoch, by_length = epoch, options.group_by_length
            self._batches = (
                epoch_batches(rows, size, options.seed, epoch, by_length=by_length)
                if options.shuffle
                else list(in_parts(range(len(rows)), size))
            )
        return [self._corpus.training_row(at, epoch) for at in self._batches[index]]

    def _backward(self, part: list[Row], labels: int) -> float:
        """Adds the gradients of a part of an update that has `labels` labels in all."""
        options, family = self._options, state_of(self._model).definition.family
        # A row of float labels is counted even where it only keeps a replica in the collectives.
        counted = max(labels, self._group.data) if part[0].has_float_labels else labels
        share = sum(row.num_labels for row in part) / labels
        out = self._model.forward_backward(
            **self._corpus.collator.own_batch(part, self._group, counted / labels),
            label_smoothing=options.label_smoothing,
            z_loss=options.z_loss,
            num_items_in_batch=counted,
            micro_batches=options.micro_batches,
            router_aux_loss_coef=family.balance_weight * share,
        )
        return float(out["loss"])

    def _update(self) -> None:
        state, options, started = self._state, self._options, time.perf_counter()
        rows = self._next_rows()
        labels, tokens = sum(row.num_labels for row in rows), sum(row.num_tokens for row in rows)
        # Dropout is reseeded for each update, so an update that is dropped halfway leaves no trace.
        self._model.train(seed=state.step << 32 | options.seed)
        loss = 0.0
        for part in in_parts(rows, options.batch_size):
            loss += self._backward(part, labels)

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
        self._progress.advance(loss, tokens, seconds)
        self._skips_in_a_row = 0 if math.isfinite(norm) else self._skips_in_a_row + 1
        if self._skips_in_a_row == _MOST_SKIPS_IN_A_ROW:
            raise Error(
                f"training has diverged: the {_MOST_SKIPS_IN_A_ROW} updates up to step "
                f"{state.step} all had gradients that are not finite, and the loss is {loss}. Try "
                "a lower --learning-rate" + ", or --bf16" * (self._model.dtype == "float16")
            )

    def _between_updates(self) -> None:
        """Logs, saves and evaluates if due.

        It skips what an interrupted run has already recorded.
        """
        state, options = self._state, self._options

        def is_due(interval: int) -> bool:
            return state.step > 0 and (
                state.step % interval == 0 or state.step == state.total_steps
            )

        def is_recorded(name: str) -> bool:
            return any(name in each and each["step"] == state.step for each in state.history[-2:])

        if is_due(options.logging_steps) and not is_recorded("loss"):
            self._record(
                loss=statistics.fmean(state.losses or [math.nan]),
                grad_norm=statistics.fmean(state.norms or [math.nan]),
                learning_rate=state.rate,
            )
        # Save before evaluating, which may take long or run out of memory.
        if self._folder is not None and options.save_steps and is_due(options.save_steps):
            with self._interrupts.held():
                self._save()
        wanted = is_due(options.eval_steps or self._epoch_steps)
        wanted |= state.step == 0 and options.eval_on_start
        if self._evaluator is not None and wanted and not is_recorded("eval_loss"):
            self._record(**self._evaluator.run(self._progress, self._interrupts))

    def _record(self, **values: float) -> None:
        state = self._state
        entry = {"step": state.step, "epoch": state.step / self._epoch_steps, **values}
        with self._interrupts.held():
            state.history.append(entry)
            if "loss" in values:
                state.losses, state.norms = [], []
        self._progress.show(entry)
        if self._callback is not None and self._group.rank == 0:
            self._callback(dict(entry))

    def _save(self, *, announce: bool = False) -> Path:
        assert self._folder is not None
        state = self._state
        path = self._folder.checkpoint(state.step)
        is_saved = state.step == self._saved_step and state.step in self._folder.complete_steps()
        if not self._group.broadcast("a checkpoint", is_saved):
            if announce:
                self._progress.say(f"Saving {path}")
            save_checkpoint(
                path,
                self._model,
                self._optimizer,
                extra=state.to_extra(),
                self_contained=self._options.self_contained_checkpoints,
            )
            self._saved_step = state.step
            if self._options.save_total_limit and self._group.rank == 0:
                self._folder.keep_last(self._options.save_total_limit)
        return path
