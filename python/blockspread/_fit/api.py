"""`fit`, which checks everything, trains, and saves."""

import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .._api import load_checkpoint
from .._devices import opening
from .._distributed.group import ProcessGroup
from .._distributed.mesh import Mesh, group_of
from .._loading.family import Family
from .._model import Model
from .._placement import advice
from .._placement.workload import Workload
from .._tokenizer import Tokenizer
from .._util.arguments import listing
from ..errors import warn
from . import models
from .classes import Head
from .corpus import Corpus
from .evaluation import Evaluator, import_sacrebleu
from .folder import ADAPTER, PREDICTIONS, RESULTS, Folder, find_resumed
from .interrupts import Interrupts
from .job import prepare
from .options import SPECS, Options, describe, read_options
from .progress import Progress
from .state import State, binding_options, for_json, read_state, to_json
from .trainer import Trainer, total_steps

# The options that decide which collectives run when. All ranks must agree on these, as well as on
# the options that a resumed run must keep.
_PACING = ("batch_size", "eval_batch_size", "eval_steps", "save_steps", "predict_with_generate")


@dataclass(frozen=True)
class FitResult:
    """What `fit` returns. A resumed run's figures include the part before its checkpoint.

    >>> result = bs.fit("google/flan-t5-small", "train.csv", "test.csv")
    >>> result.metrics["eval_loss"], result.data["train"]["truncated_sources"]
    """

    model: Model = field(repr=False)
    tokenizer: Tokenizer | None = field(repr=False)
    # The number of updates, and how many of them were skipped because their gradients overflowed.
    steps: int
    skipped_steps: int
    # The last "loss" of training, and the last evaluation's "eval_loss", "eval_bleu" and so on.
    metrics: dict[str, float]
    # Each entry has "step" and "epoch", and the figures of either training or an evaluation.
    history: list[dict[str, Any]] = field(repr=False)
    # For "train" and "eval": counts of examples, rows and tokens, and of what was truncated.
    data: dict[str, dict[str, int]]
    # The time that the updates took.
    seconds: float
    tokens_per_second: float
    # What the last evaluation generated.
    predictions: list[str] | None = field(repr=False)
    output_dir: str | None

    def to_dict(self) -> dict[str, Any]:
        """Returns the figures, ready for JSON. This is what results.json holds.

        >>> json.dumps(result.to_dict())
        """
        left_out = ("model", "tokenizer", "predictions")
        return dict(for_json({name: v for name, v in vars(self).items() if name not in left_out}))


def fit(
    model: Model | str | os.PathLike[str],
    train: Any,
    eval: Any = None,
    *,
    callback: Callable[[dict[str, Any]], object] | None = None,
    **options: Any,
) -> FitResult:
    """Fine-tunes a `Model`, hub name or folder on `train`, and evaluates it on `eval`.

    `train` and `eval` are each a file (JSON Lines, JSON, CSV, TSV, .source beside .target, plain
    text or CoNLL) or any sequence of dicts, pairs or strings. Dicts with `input_ids` and `labels`
    need no tokenizer. Mistakes are reported before training starts.

    With `output_dir` it saves checkpoints, also on Ctrl-C, and finally the model. ``resume=True``
    continues from the last checkpoint, and matches an uninterrupted run bit for bit. `callback` is
    called with each entry of the history.

    Under ``mpiexec`` or ``srun``, each batch is divided among the replicas, and every rank gets the
    result. Only rank 0 prints progress and calls `callback`.

    >>> pairs = [("Good morning", "Guten Morgen"), ("Thank you", "Danke")]
    >>> result = bs.fit("google/flan-t5-small", pairs, learning_rate=3e-4, output_dir="tuned")
    >>> result.model.generate(**result.tokenizer("Thank you"))
    >>> reviews = [{"text": "A joy", "label": "good"}, {"text": "Dull", "label": "bad"}]
    >>> bs.fit("distilbert/distilbert-base-uncased", reviews, task="sequence-classification")

    The options are the flags of ``blockspread finetune``:
    """
    # The cheapest checks come first: no weight is downloaded until the data has been checked.
    settings = read_options(options)
    mesh = models.find_mesh(model, settings)
    group = group_of(mesh)
    settings = dataclasses.replace(settings, quiet=settings.quiet or group.rank > 0)
    with group.propagating_errors("fit"):
        return _fit(model, train, eval, callback, settings, mesh)


def _fit(
    model: Model | str | os.PathLike[str],
    train: Any,
    eval: Any,
    callback: Callable[[dict[str, Any]], object] | None,
    settings: Options,
    mesh: Mesh | None,
) -> FitResult:
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function, not {type(callback).__name__}")
    opening.check_early(settings.devices)
    if settings.predict_with_generate:
        import_sacrebleu()
    resumed = find_resumed(settings)
    saved = None if resumed is None else read_state(resumed)
    folder = None if settings.output_dir is None else Folder(settings.output_dir)
    if folder is not None and group_of(mesh).rank == 0:
        folder.check_writable()
        if not settings.overwrite_output_dir:
            folder.check_free(resumed, saved.step if saved else 0)

    family = models.read_family(model, settings)
    models.check_quantization(model, family, settings)
    job = prepare(model, family, train, eval, settings)
    replicas = group_of(mesh).data
    step = models.largest_step(job.corpus, job.final_family, settings, replicas)

    opened = models.open_model(model, job.family, settings)
    was_training = opened.training
    try:
        run = _Run(
            opened, job.final_family, job.head, job.tokenizer, job.corpus, settings, folder, mesh
        )
        with advice.for_reader(
            spelling="arguments",
            largest_step=step,
            replicas=replicas,
            update_size=settings.update_size,
        ):
            return run.finish(resumed, saved, callback, step)
    except BaseException:
        if opened is not model:  # nobody else could free its devices
            opened.close()
        raise
    finally:
        opened.train(was_training)


if fit.__doc__:
    fit.__doc__ += "".join(f"\n    {name}: {describe(name)}" for name in SPECS)


@dataclass
class _Run:
    model: Model
    # The config that the model is to have, and the classifier that it came with.
    family: Family
    head: Head
    tokenizer: Tokenizer | None
    corpus: Corpus
    options: Options
    folder: Folder | None
    mesh: Mesh | None

    @property
    def group(self) -> ProcessGroup:
        return group_of(self.mesh)

    def finish(
        self,
        resumed: Path | None,
        saved: State | None,
        callback: Callable[[dict[str, Any]], object] | None,
        largest_step: Workload | None,
    ) -> FitResult:
        model, corpus, options, folder = self.model, self.corpus, self.options, self.folder
        state = State(
            binding_options(options, model.dtype),
            corpus.identity(),
            total_steps(len(corpus.train), options),
        )
        if resumed and saved:
            state.check_continues(saved, resumed)
            state = dataclasses.replace(saved, total_steps=state.total_steps)
        same = {name: getattr(options, name) for name in _PACING} | state.options
        same |= {"the data": state.data, "the step to start from": state.step}
        same |= {"the steps": state.total_steps, "the rows to evaluate": len(corpus.eval or ())}
        self.group.barrier("fit", same | {"having an output_dir": folder is not None})
        is_first = self.group.rank == 0
        models.adapt(
            model,
            self.family,
            self.head,
            corpus,
            self.tokenizer,
            options,
            resuming=resumed is not None,
        )
        evaluator = Evaluator(model, self.tokenizer, corpus, options) if corpus.eval else None
        optimizer = models.make_optimizer(model, state.total_steps, options)

        progress = Progress(options)
        models.place(model, self.mesh, options, largest_step)
        progress.say(self._introduction(state))
        if resumed:
            load_checkpoint(resumed, model, optimizer)
            progress.say(f"Resuming {resumed}")
        elif options.resume:
            progress.say(f"{options.output_dir} has no checkpoint, so this run starts afresh")
        if folder is not None and options.overwrite_output_dir and is_first:
            folder.clear(resumed, state.step)

        Trainer(
            model,
            optimizer,
            corpus,
            state,
            options,
            evaluator=evaluator,
            folder=folder,
            progress=progress,
            callback=callback,
        ).run()
        predictions = evaluator.predictions if evaluator else None
        result = self._result(state, optimizer.skipped_steps, predictions)
        if folder is not None:
            with Interrupts(self.group) as interrupts, interrupts.held():
                self._save(folder, result)
                progress.say(f"Saved the model in {folder.path}")
        if result.skipped_steps and is_first:
            skipped = (
                f"{result.skipped_steps} of {result.steps} updates were skipped, because their "
                "gradients were not finite"
            )
            # A few skips are normal while float16 finds its loss scale.
            is_usual = model.dtype == "float16" and 2 * result.skipped_steps < result.steps
            (progress.say if is_usual else warn)(skipped)
        return result

    def _introduction(self, state: State) -> str:
        tally, options = self.corpus.tallies["train"], self.options
        size = min(tally.rows, options.update_size)
        model, group = self.model, self.group
        replicas = f", in each of {group.data} replicas" * (group.data > 1)
        types = " and ".join(dict.fromkeys(model.quantization.values()))
        frozen = f", over {types} weights," * bool(types)
        kind, classes = self.corpus.problem_type or model.task, self.corpus.classes
        outputs = f", with the outputs {listing(classes)}" * bool(classes)
        return (
            f"Training {model.num_parameters(only_trainable=True):,} of {model.num_parameters():,} "
            f"parameters in {model.dtype}{frozen} on {', '.join(model.plan.modules)}{replicas}\n"
            f"{tally.rows:,} rows of {tally.tokens:,} tokens in all; {state.total_steps:,} steps "
            f"of {size} rows\nThe task is {kind}{outputs}"
        )

    def _result(self, state: State, skipped: int, predictions: list[str] | None) -> FitResult:
        last = {name: value for entry in state.history for name, value in entry.items()}
        return FitResult(
            model=self.model,
            tokenizer=self.tokenizer,
            steps=state.step,
            skipped_steps=skipped,
            metrics={name: last[name] for name in last if name.startswith(("loss", "eval_"))},
            history=state.history,
            data={name: vars(tally) for name, tally in self.corpus.tallies.items()},
            seconds=state.seconds,
            tokens_per_second=state.tokens / state.seconds,
            predictions=predictions,
            output_dir=None if self.folder is None else str(self.folder.path),
        )

    def _save(self, folder: Folder, result: FitResult) -> None:
        model, dtype = self.model, None
        # The adapter gets a subfolder. Beside config.json, transformers would apply it twice.
        # It is saved first, since the merged model may be far more than the disk has space for.
        if model.has_adapter:
            model.save_adapter(folder.path / ADAPTER)
            # Rounding to 16 bits changes a weight far less than quantizing it did.
            dtype = model.dtype if model.quantization else None
        if not self.options.save_adapter_only:
            model.save_pretrained(folder.path, tokenizer=self.tokenizer, dtype=dtype)
        texts = {RESULTS: to_json(result.to_dict()) + "\n"}
        if result.predictions is not None:
            lines = (text.replace("\r", "\\r").replace("\n", "\\n") for text in result.predictions)
            texts[PREDICTIONS] = "".join(f"{line}\n" for line in lines)
        if self.group.rank == 0:
            folder.write(texts)
