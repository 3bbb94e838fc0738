"""`fit`, which checks everything, trains, and saves."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from .._api import load_checkpoint
from .._devices import opening
from .._distributed.group import ProcessGroup
from .._distributed.mesh import Mesh, group_of
from .._model import Model
from .._placement import advice
from .._placement.workload import Workload
from .._tokenizer import Tokenizer
from .._util.arguments import listing
from .._util.signals import scope
from ..errors import warn
from . import evaluation, metrics, models, resuming, tensorboard
from .checkpoints import Checkpoints
from .config_file import read_call
from .evaluation import Evaluator
from .flags import translating_flags
from .folder import ADAPTER, PREDICTIONS, RESULTS, Folder
from .interrupts import Interrupts
from .job import Job, prepare
from .objectives import make_objective
from .options import SPECS, Options, describe
from .progress import Progress
from .ranking import Ranking, choose_ranking
from .resuming import Resumed
from .state import State, binding_options, for_json, to_json
from .trainer import FINISHED, Ending, Trainer, total_steps

# The options that decide which collectives run when. All ranks must agree on these, as well as on
# the options that a resumed run must keep.
_PACING = (
    "batch_size",
    "eval_batch_size",
    "eval_steps",
    "save_steps",
    "predict_with_generate",
    "logging_steps",
    "eval_on_start",
    "load_best_model_at_end",
)
_Callback = Callable[[dict[str, Any]], object]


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
    # With `load_best_model_at_end`, the model, these metrics and the predictions are the best's.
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
    # "finished", "early_stopping" or "callback".
    stop_reason: str = FINISHED
    # If an option ranks the evaluations: the best one's step, metric and any checkpoint.
    best_step: int | None = None
    best_metric: float | None = None
    best_checkpoint: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """Returns the figures, ready for JSON. This is what results.json holds.

        >>> json.dumps(result.to_dict())
        """
        left_out = ("model", "tokenizer", "predictions")
        return dict(for_json({name: v for name, v in vars(self).items() if name not in left_out}))


def fit(
    model: Model | str | os.PathLike[str] | None = None,
    train: Any = None,
    eval: Any = None,
    *,
    config: str | os.PathLike[str] | None = None,
    callback: Callable[[dict[str, Any]], object] | None = None,
    **options: Any,
) -> FitResult:
    """Fine-tunes a `Model`, hub name or folder on `train`, and evaluates it on `eval`.

    `train` and `eval` are each a file (JSON Lines, JSON, CSV, TSV, Parquet, .source beside .target,
    plain text or CoNLL) or any sequence of dicts, pairs or strings. Rows with `messages` go through
    the chat template, and rows with `chosen` and `rejected` are trained by DPO. Dicts with
    `input_ids` and `labels` need no tokenizer. Mistakes are reported before training starts.

    With `output_dir` it saves checkpoints, also on Ctrl-C or an error, and finally the model.
    ``resume=True`` continues from the last checkpoint, and matches an uninterrupted run bit for
    bit. `callback` is called with each entry of the history, and ends the run by returning False.

    `config` is a YAML or JSON file of options, which may also name the model and the data. An
    argument wins over the file.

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
    model, train, eval, settings = read_call(model, train, eval, config, options)
    mesh = models.find_mesh(model, settings)
    group = group_of(mesh)
    settings = dataclasses.replace(settings, quiet=settings.quiet or group.rank > 0)
    folder = None if settings.output_dir is None else Folder(settings.output_dir)
    with translating_flags(), group.propagating_errors("fit"):
        _check_early(callback, settings)
        with _claiming(folder, model, settings, group) as resumed:
            return _fit(model, train, eval, callback, settings, mesh, folder, resumed)


def _check_early(callback: Any, settings: Options) -> None:
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function, not {type(callback).__name__}")
    for name in ("load_best_model_at_end", "report_to"):
        if getattr(settings, name) and settings.output_dir is None:
            raise ValueError(f"{name} needs an output_dir to write to")
    opening.check_early(settings.devices)
    if settings.predict_with_generate:
        metrics.import_sacrebleu()
    if settings.report_to:
        tensorboard.check_installed()


@scope
def _claiming(
    folder: Folder | None, model: Any, settings: Options, group: ProcessGroup
) -> Iterator[Resumed | None]:
    """Holds the output folder, and yields the checkpoint to continue from."""
    own = folder if group.rank == 0 else None
    with own.held() if own else contextlib.nullcontext():
        group.barrier("fit", {"having an output_dir": folder is not None})
        resumed = resuming.find_resumed(settings)
        if own is not None:
            path, step = (resumed.path, resumed.state.step) if resumed else (None, 0)
            own.claim(path, step, overwrite=settings.overwrite_output_dir)
            if source := resuming.folder_of(model):
                own.check_spares(source)
        yield resumed


def _fit(
    model: Model | str | os.PathLike[str],
    train: Any,
    eval: Any,
    callback: _Callback | None,
    settings: Options,
    mesh: Mesh | None,
    folder: Folder | None,
    resumed: Resumed | None,
) -> FitResult:
    with resuming.advising_on_moved_model(model, resumed):
        family = models.read_family(model, settings)
    models.check_quantization(model, family, settings)
    as_released = resumed is not None and "tokenization" not in resumed.state.data
    job = prepare(model, family, train, eval, settings, as_released=as_released)
    names = evaluation.metric_names(job.final_family, job.corpus, settings)
    ranking = choose_ranking(settings, names)
    replicas = group_of(mesh).data
    step = models.largest_step(job.corpus, job.final_family, settings, replicas)

    opened = models.open_model(model, job.family, settings)
    was_training = opened.training
    try:
        run = _Run(opened, job, settings, folder, mesh, ranking)
        with advice.for_reader(
            spelling="arguments",
            largest_step=step,
            replicas=replicas,
            update_size=settings.update_size,
            optimizer_resets=settings.optimizer_resets,
        ):
            return run.finish(resuming.folder_of(model), resumed, callback, step)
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
    job: Job
    options: Options
    folder: Folder | None
    mesh: Mesh | None
    ranking: Ranking | None

    @property
    def group(self) -> ProcessGroup:
        return group_of(self.mesh)

    def _first_state(self, model_folder: str, resumed: Resumed | None) -> State:
        corpus, options = self.job.corpus, self.options
        state = State(
            binding_options(options, self.model.dtype),
            corpus.identity(),
            total_steps(corpus, options),
            model_folder=model_folder,
            evaluation=evaluation.identity(corpus, options),
        )
        if resumed:
            state = state.continuing(resumed.state, resumed.path)
        same = {name: getattr(options, name) for name in _PACING} | state.options
        same |= {"the data": state.data, "the step to start from": state.step}
        same |= {"the steps": state.total_steps, "the rows to evaluate": len(corpus.eval or ())}
        same |= {"the metrics": evaluation.metric_names(self.job.final_family, corpus, options)}
        self.group.barrier("fit", same | {"the ranking": self.ranking and vars(self.ranking)})
        return state

    def finish(
        self,
        model_folder: str,
        resumed: Resumed | None,
        callback: _Callback | None,
        largest_step: Workload | None,
    ) -> FitResult:
        model, corpus, options, folder = self.model, self.job.corpus, self.options, self.folder
        state = self._first_state(model_folder, resumed)
        models.adapt(
            model,
            self.job.final_family,
            self.job.head,
            corpus,
            self.job.tokenizer,
            options,
            resuming=resumed is not None,
        )
        if options.save_adapter_only and not model.has_adapter:  # the model may come with one
            raise ValueError("save_adapter_only has no effect without lora_r")
        objective = make_objective(model, corpus, options)
        evaluator = (
            Evaluator(model, self.job.tokenizer, corpus, options, objective)
            if corpus.eval
            else None
        )
        optimizer = models.make_optimizer(model, state.total_steps, options)

        progress = Progress(options)
        progress.say(self.job.description)
        models.place(model, self.mesh, options, largest_step)
        progress.say(self._introduction(state))
        for each in evaluation.optional_metrics(self.job.final_family, corpus, options):
            if not each.is_installed():
                progress.say(each.advice())
        checkpoints = None
        if folder is not None:
            checkpoints = Checkpoints(
                folder, model, optimizer, self.job.tokenizer, state, options, self.ranking
            )
        if resumed:
            with resuming.advising_on_damage(resumed.path):
                load_checkpoint(resumed.path, model, optimizer)
            progress.say(f"Resuming {resumed.path}")
            if self.ranking and state.ranked_from > resumed.state.ranked_from:
                progress.say("The evaluation has changed, so the earlier ones are not ranked")
            if checkpoints:
                checkpoints.inherit_best(resumed.path)
        elif options.resume:
            progress.say(f"{options.output_dir} has no checkpoint, so this run starts afresh")

        with Interrupts(self.group) as interrupts, self._reporting(state, callback) as report:
            trainer = Trainer(
                model,
                optimizer,
                corpus,
                state,
                options,
                objective=objective,
                evaluator=evaluator,
                ranking=self.ranking,
                checkpoints=checkpoints,
                progress=progress,
                interrupts=interrupts,
                callback=report,
            )
            trainer.run()
            with interrupts.held():
                ending = trainer.end()
                result = self._result(state, optimizer.skipped_steps, ending)
                if folder is not None:
                    self._save(folder, result, model_folder)
                    progress.say(f"Saved the model in {folder.path}")
        if result.skipped_steps and self.group.rank == 0:
            skipped = (
                f"{result.skipped_steps} of {result.steps} updates were skipped, because their "
                "gradients were not finite"
            )
            # A few skips are normal while float16 finds its loss scale.
            is_usual = model.dtype == "float16" and 2 * result.skipped_steps < result.steps
            (progress.say if is_usual else warn)(skipped)
        return result

    @scope
    def _reporting(self, state: State, callback: _Callback | None) -> Iterator[_Callback | None]:
        """Yields a callback that also logs to TensorBoard, whose curves start at step 0."""
        if not self.options.report_to or self.folder is None or self.group.rank:
            yield callback
            return
        with tensorboard.writing(self.folder.path) as write:
            for entry in state.history:
                write(entry)

            def report(entry: dict[str, Any]) -> object:
                write(entry)
                return callback(entry) if callback is not None else None

            yield report

    def _introduction(self, state: State) -> str:
        tally, options = self.job.corpus.tallies["train"], self.options
        corpus = self.job.corpus
        size = min(len(corpus.groups), options.update_size)
        unit = "pairs" if corpus.has_preferences else "packs" if options.packing else "rows"
        model, group = self.model, self.group
        replicas = f", in each of {group.data} replicas" * (group.data > 1)
        types = " and ".join(dict.fromkeys(model.quantization.values()))
        frozen = f", over {types} weights," * bool(types)
        kind, classes = self.job.corpus.problem_type or model.task, self.job.corpus.classes
        outputs = f", with the outputs {listing(classes)}" * bool(classes)
        outputs += ", by DPO" * corpus.has_preferences
        return (
            f"Training {model.num_parameters(only_trainable=True):,} of {model.num_parameters():,} "
            f"parameters in {model.dtype}{frozen} on {', '.join(model.plan.modules)}{replicas}\n"
            f"{tally.rows:,} rows of {tally.tokens:,} tokens in all; {state.total_steps:,} steps "
            f"of {size} {unit}\nThe task is {kind}{outputs}"
        )

    def _result(self, state: State, skipped: int, ending: Ending) -> FitResult:
        losses = [{"loss": entry["loss"]} for entry in state.history if "loss" in entry]
        evaluated = [e for e in state.history if e["step"] == ending.step and "eval_loss" in e]
        last = {name: value for e in losses[-1:] + evaluated[-1:] for name, value in e.items()}
        return FitResult(
            model=self.model,
            tokenizer=self.job.tokenizer,
            steps=state.step,
            skipped_steps=skipped,
            metrics={name: last[name] for name in last if name.startswith(("loss", "eval_"))},
            history=state.history,
            data={name: vars(tally) for name, tally in self.job.corpus.tallies.items()},
            seconds=state.seconds,
            tokens_per_second=state.tokens / state.seconds if state.seconds else 0.0,
            predictions=ending.predictions,
            output_dir=None if self.folder is None else str(self.folder.path),
            stop_reason=ending.reason,
            best_step=ending.best_step,
            best_metric=ending.best_metric,
            best_checkpoint=str(ending.best_checkpoint) if ending.best_checkpoint else None,
        )

    def _save(self, folder: Folder, result: FitResult, model_folder: str) -> None:
        model = self.model
        # The adapter gets a subfolder. Beside config.json, transformers would apply it twice.
        # It is saved first, since the merged model may be far more than the disk has space for.
        if model.has_adapter:
            model.save_adapter(folder.path / ADAPTER, tokenizer=self.job.tokenizer)
        if not self.options.save_adapter_only:
            model.save_pretrained(
                folder.path, tokenizer=self.job.tokenizer, dtype=_saved_type(model)
            )
        texts = {RESULTS: to_json(result.to_dict()) + "\n"}
        if result.predictions is not None:
            lines = (text.replace("\r", "\\r").replace("\n", "\\n") for text in result.predictions)
            texts[PREDICTIONS] = "".join(f"{line}\n" for line in lines)
        if self.group.rank == 0:
            folder.remove_replaced(RESULTS, *[ADAPTER] * model.has_adapter)
            folder.write(texts)
            is_other = folder.has_model() and not folder.is_at(model_folder)
            if self.options.save_adapter_only and is_other:
                warn(f"{folder.path} still has an earlier model; this run's is in {ADAPTER}/")


def _saved_type(model: Model) -> str | None:
    """A model is saved in the type that it ran in. None leaves each weight as it is."""
    if model.quantization:  # without an adapter to merge, the weights stay quantized
        return model.dtype if model.has_adapter else None
    return None if model.dtype == "float32" else model.dtype
