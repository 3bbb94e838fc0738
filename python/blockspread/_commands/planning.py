"""``blockspread plan``, which takes the flags of ``blockspread finetune`` as well as its own."""

import argparse
import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._checkpoint.opening import config_of
from .._devices import opening
from .._fit import flags, models
from .._fit.job import Job, prepare
from .._fit.options import Options, read_options
from .._io.repository import Repository, read_object
from .._loading import quantization
from .._loading.family import Family, read_config
from .._model import Model, state_of
from .._placement import advice
from .._placement.options import PlacementOptions, read_offload, read_sharding
from .._placement.search import trains_quantized
from .._placement.workload import OPTIMIZERS, SCHEDULES, Workload
from .._planning import plan_definition, read_model
from .._runtime.state import ModelState
from .._util.sizes import UNLIMITED
from ..errors import DeviceError

# The flags that only this command has, and that are fields of a `Workload`.
_OWN_FIELDS = ("seq_len", "target_len", "schedule", "max_new_tokens")
# With any of these flags, the user has described a workload.
_OF_WORKLOAD = (
    *_OWN_FIELDS,
    *("train", "batch_size", "micro_batches", "optim", "num_beams"),
    "predict_with_generate",
    *("max_seq_length", "max_source_length", "max_target_length"),
    *("lora_r", "freeze", "freeze_embeds", "gradient_checkpointing"),
)
# The values that only a plan takes for finetune's options.
_OWN_VALUES = {"task": ("encoder",), "optim": ("none", "adafactor-momentum", "sgd-momentum")}
# The options of finetune that matter most to a plan. The help leaves out the others.
_SHOWN_OPTIONS = (
    *("device_map", "revision", "dtype", "quantize", "offload", "micro_batches"),
    *("lora_r", "lora_target_modules", "zero", "gradient_checkpointing", "freeze_embeds"),
)
_COUNTS = {
    "seq_len": "tokens in a row or a source; by default the data's longest, or 128",
    "target_len": "tokens in a target; by default the data's longest, or as --seq-len",
    "max_new_tokens": "also plan to generate this many tokens",
    "data_parallel": "replicas; --devices and --batch-size are then one replica's",
    "tensor_parallel": "devices that share each block; plans inference",
    "num_labels": "the classes of a new classifier",
}


def add_flags(command: argparse.ArgumentParser) -> None:
    command.usage = "%(prog)s MODEL [options]"
    command.epilog = (
        "Every flag of 'blockspread finetune' is accepted, so a command that fine-tunes can be "
        "planned by changing its verb."
    )
    command.add_argument(
        "model", nargs="?", metavar="MODEL", help="a hub name, a folder or a config file"
    )
    command.add_argument("--check", action="store_true", help="exit with 1 if it does not fit")
    command.add_argument("--train", metavar="FILE", help="plan for the longest rows of this data")
    command.add_argument("--task", help="by default the config's")
    flags.add_option(
        command, "max_memory", help="each device's size, such as 24GiB; the devices need not exist"
    )
    flags.add_option(command, "batch_size", help="rows in a forward and backward pass (default: 8)")
    flags.add_option(command, "num_beams", help="for --max-new-tokens (default: 1)")
    for name in _SHOWN_OPTIONS:
        flags.add_option(command, name)
    command.add_argument(
        "--optimizer",
        dest="optim",
        metavar="{" + ",".join([*OPTIMIZERS, "none"]) + "}",
        help="none is inference; also --optim",
    )
    command.add_argument("--schedule", choices=list(SCHEDULES), help="by default auto")
    for name, meaning in _COUNTS.items():
        flags.add(command, [name], meaning, type=int, metavar="N")
    flags.add_flags(command, hidden=True)


def _read_flags(flags_given: argparse.Namespace) -> tuple[argparse.Namespace, Options]:
    """The flags with those of their --config filled in, and finetune's options among them."""
    own = {n: v for n, values in _OWN_VALUES.items() if (v := getattr(flags_given, n)) in values}
    arguments = flags.with_file(flags_given, **dict.fromkeys(own))
    given = argparse.Namespace(**vars(flags_given) | arguments | own)
    # --max-new-tokens is finetune's option if that generates, and otherwise a workload's field.
    if given.predict_with_generate:
        given.max_new_tokens = None
    elif given.max_new_tokens is not None:
        del arguments["generation_max_length"]
    return given, read_options(arguments)


def _optimizer(given: argparse.Namespace, options: Options) -> str | None:
    if given.optim is None and (given.tensor_parallel or 1) > 1:
        return None
    if given.optim not in _OWN_VALUES["optim"]:
        return models.optimizer_name(options)
    return None if given.optim == "none" else str(given.optim)


def _workload(
    given: argparse.Namespace,
    options: Options,
    optimizer: str | None,
    family: Family,
    job: Job | None,
) -> Workload | None:
    if all(getattr(given, name) is None or getattr(given, name) is False for name in _OF_WORKLOAD):
        return None
    if job is None:
        lengths = options.max_seq_length, options.max_source_length, Workload.seq_len
        work = Workload(options.batch_size, next(filter(None, lengths)), options.max_target_length)
    elif (step := models.largest_step(job.corpus, job.family, options, 1)) is None:
        raise ValueError("a batch of the longest rows is too large to plan; lower --batch-size")
    else:
        work = step
    fields = {name: value for name in _OWN_FIELDS if (value := getattr(given, name)) is not None}
    work = dataclasses.replace(
        work,
        optimizer=optimizer,
        micro_batches=options.micro_batches,
        num_beams=options.num_beams or 1,
        freeze_embeds=options.freeze_embeds,
        **fields,
    )
    return models.with_generation(work, family, options)


def _read_job(given: argparse.Namespace, name: str, family: Family, options: Options) -> Job | None:
    if given.train is None:
        return None
    if os.path.isfile(name) and options.tokenizer is None:
        raise ValueError(f"{name} is only a config, so --train needs --tokenizer as well")
    return prepare(name, family, given.train, given.eval, dataclasses.replace(options, quiet=True))


def _check_devices(placement: PlacementOptions) -> None:
    """A device whose size is not given is measured, so it must exist."""
    if UNLIMITED in placement.limits:
        try:
            opening.open_all(placement.names)
        except DeviceError as error:
            raise DeviceError(
                f"{error}. To plan for GPUs that this machine lacks, give their size, as in "
                "--max-memory 24GiB"
            ) from error


def run(given: argparse.Namespace, say: Callable[[str], None]) -> dict[str, Any]:
    given, options = _read_flags(given)
    if (name := given.model) is None:
        raise ValueError("plan needs MODEL")
    optimizer = _optimizer(given, options)
    placement_options = functools.partial(
        PlacementOptions,
        options.devices,
        options.device_map or "auto",
        options.max_memory,
        None,
        "auto",
        tensor_parallel=1 if given.tensor_parallel is None else given.tensor_parallel,
    )
    _check_devices(placement_options())  # before anything is downloaded
    is_config = os.path.isfile(name) and not name.lower().endswith(".gguf")
    source: Any = read_object(Path(name)) if is_config else name
    config = config_of(Repository(name, options.revision)) if source is name else source
    classes = len(options.label_list) if options.label_list else given.num_labels
    family = models.with_overrides(read_config(config, given.task, classes), options)
    if job := _read_job(given, name, family, options):
        family = job.final_family
        if job.corpus.vocabulary != family.vocabulary:
            family = family.with_config(vocab_size=job.corpus.vocabulary)

    definition, assumptions = read_model(source, options.dtype, options.revision, family=family)
    model = Model(ModelState(quantization.quantized(definition, options.quantize), name))
    models.choose_trained(model, options)
    replicas = 1 if given.data_parallel is None else given.data_parallel
    definition = state_of(model).definition.updated(
        offload=read_offload(options.offload), **read_sharding(replicas, options.zero or 0)
    )
    work = _workload(given, options, optimizer, family, job)
    if work and work.optimizer and not (definition.trained or trains_quantized(definition)):
        raise ValueError("every weight is frozen, so there is nothing to train")
    placement = placement_options(work)
    processes = options.pipeline_parallel or 1
    if len(placement.names) % processes:
        raise ValueError(
            f"--devices must list the devices of all {processes} processes of --pipeline-parallel"
        )
    with advice.for_reader(
        update_size=options.update_size if optimizer else None,
        optimizer_resets=options.optimizer_resets,
    ):
        plan = plan_definition(definition, placement, assumptions, processes=processes, held={})
    say(str(plan))
    return plan.to_dict()
