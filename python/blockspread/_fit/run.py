"""One run of `fit`, from an opened model and checked data to the saved result."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from .._api import load_checkpoint
from .._checkpoint import adapter, bases
from .._distributed.group import ProcessGroup
from .._distributed.mesh import Mesh, group_of
from .._model import Model, state_of
from .._placement.workload import Workload
from .._util.arguments import counted, listing
from .._util.signals import scope, shielded
from ..errors import warn
from . import evaluation, models, resuming, tensorboard
from .checkpoints import Checkpoints
from .evaluation import Evaluator
from .folder import ADAPTER, PREDICTIONS, RESULTS, Folder
from .interrupts import Interrupts
from .job import Job
from .objectives import Objective, make_objective
from .options import Options
from .progress import Progress
from .ranking import Ranking
from .result import FitResult
from .resuming import Resumed
from .state import State, binding_options, to_json
from .trainer import Ending, Trainer, total_steps

# The options that decide which collectives run when. All ranks must agree on these, as well as on
# the options that a resumed run must keep.
_PACING = (
    "batch_size",
    "eval_batch_size",
    "eval_steps",
    "save_steps",
    "save_each_epoch",
    "predict_with_generate",
    "logging_steps",
    "eval_on_start",
    "load_best_model_at_end",
)
Callback = Callable[[dict[str, Any]], object]


@dataclass
class Run:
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
            started=corpus.setting.started.isoformat(),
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
        callback: Callback | None,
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
        progress.say(self._introduction(state, objective))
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

        with (
            shielded(Interrupts(self.group)) as interrupts,
            self._reporting(state, callback) as report,
        ):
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
    def _reporting(self, state: State, callback: Callback | None) -> Iterator[Callback | None]:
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

    def _introduction(self, state: State, objective: Objective) -> str:
        corpus, options = self.job.corpus, self.options
        tally = corpus.tallies["train"]
        size = min(len(corpus.groups), options.update_size)
        unit = "pair" if corpus.has_preferences else "pack" if options.packing else "row"
        model, group = self.model, self.group
        replicas = f", in each of {group.data} replicas" * (group.data > 1)
        types = " and ".join(dict.fromkeys(model.quantization.values()))
        frozen = f", over {types} weights," * bool(types)
        kind, classes = corpus.problem_type or model.task, corpus.classes
        outputs = f", with the outputs {listing(classes)}" * bool(classes)
        outputs += objective.describe()
        return (
            f"Training {model.num_parameters(only_trainable=True):,} of {model.num_parameters():,} "
            f"parameters in {model.dtype}{frozen} on {', '.join(model.plan.modules)}{replicas}\n"
            f"{counted(tally.rows, 'row')} of {counted(tally.tokens, 'token')} in all; "
            f"{counted(state.total_steps, 'step')} of {counted(size, unit)}\n"
            f"The task is {kind}{outputs}"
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

    def _save_model(self, folder: Folder) -> None:
        """An adapter that was trained over this folder's old model must not name the merged one."""
        model, base = self.model, state_of(self.model).definition.base
        keeps_base = (
            model.has_adapter and base and folder.is_at(base.folder) and not self.group.rank
        )
        if base and keeps_base:
            bases.mark(base)
        model.save_pretrained(folder.path, tokenizer=self.job.tokenizer, dtype=_saved_type(model))
        if keeps_base:
            adapter.name_base(folder.path / ADAPTER, bases.last_kept(folder.path))

    def _save(self, folder: Folder, result: FitResult, model_folder: str) -> None:
        model = self.model
        # The adapter gets a subfolder. Beside config.json, transformers would apply it twice.
        # It is saved first, since the merged model may be far more than the disk has space for.
        if model.has_adapter:
            model.save_adapter(folder.path / ADAPTER, tokenizer=self.job.tokenizer)
        if not self.options.save_adapter_only:
            self._save_model(folder)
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
