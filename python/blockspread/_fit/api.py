"""`fit`, which checks everything, trains, and saves."""

import contextlib
import dataclasses
import datetime
import os
from collections.abc import Callable, Iterator
from typing import Any

from .._api import check_before_loading
from .._distributed.group import ProcessGroup
from .._distributed.mesh import Mesh, group_of
from .._model import Model
from .._placement import advice
from .._util.signals import scope
from . import evaluation, metrics, models, resuming, tensorboard
from .config_file import read_call
from .flags import translating_flags
from .folder import Folder
from .job import prepare
from .options import SPECS, Options, describe
from .ranking import choose_ranking
from .result import FitResult
from .resuming import Resumed
from .run import Callback, Run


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
    check_before_loading(settings.devices, settings.device_map, settings.max_memory)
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
            for source in resuming.folders_behind(model):
                own.check_keeps(source)
        yield resumed


def _fit(
    model: Model | str | os.PathLike[str],
    train: Any,
    eval: Any,
    callback: Callback | None,
    settings: Options,
    mesh: Mesh | None,
    folder: Folder | None,
    resumed: Resumed | None,
) -> FitResult:
    with resuming.advising_on_moved_model(model, resumed):
        family = models.read_family(model, settings)
    models.check_quantization(model, family, settings)
    as_released = resumed is not None and "tokenization" not in resumed.state.data
    started = (resumed and resumed.state.started) or datetime.datetime.now().isoformat()
    first_start = datetime.datetime.fromisoformat(group_of(mesh).broadcast("fit", started))
    job = prepare(
        model, family, train, eval, settings, as_released=as_released, started=first_start
    )
    names = evaluation.metric_names(job.final_family, job.corpus, settings)
    ranking = choose_ranking(settings, names)
    replicas = group_of(mesh).data
    step = models.largest_step(job.corpus, job.final_family, settings, replicas)

    opened = models.open_model(model, job.family, settings)
    was_training = opened.training
    try:
        run = Run(opened, job, settings, folder, mesh, ranking)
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
