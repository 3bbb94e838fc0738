"""The options of `fit`, which are also the flags of ``blockspread finetune``.

Names and defaults follow transformers' Trainer and example scripts where possible.
"""

# ruff: noqa: RUF009  (`_option` makes a dataclass field)

import dataclasses
import functools
import json
import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from .._distributed.mesh import Mesh
from .._loading import quantization_config
from .._util.arguments import choice, integer, is_integer, number, suggestion
from .foreign import FOREIGN, PEFT_DEFAULTS, translate


@dataclass(frozen=True)
class Kind:
    """An option's type.

    `check` validates a value. `parse` reads a flag, and is None for a switch.
    """

    check: Callable[[str, Any], Any]
    parse: Callable[[str], Any] | None = str
    metavar: str = "TEXT"


def _instance(kind: Any, described: str) -> Callable[[str, Any], Any]:
    def check(name: str, value: Any) -> Any:
        if not isinstance(value, kind):
            raise TypeError(f"{name} must be {described}, not {value!r}")
        return value

    return check


def _names(name: str, value: Any) -> list[str]:
    _instance(Iterable, "a list of strings")(name, value)
    items = value.split(",") if isinstance(value, str) else value
    return [_instance(str, "a string")(f"each of {name}", item).strip() for item in items]


def _offloaded(name: str, value: Any) -> list[str]:
    return [choice(name, kind, ("optimizer", "weights")) for kind in _names(name, value)]


def _reporters(name: str, value: Any) -> list[str]:
    chosen = [choice(name, each, ("tensorboard", "none")) for each in _names(name, value)]
    return [each for each in chosen if each != "none"]


def _overrides(name: str, value: Any) -> dict[str, Any]:
    """Takes a dict, a JSON object, or "a=1,b=text"."""
    try:
        if isinstance(value, str) and value.lstrip().startswith("{"):
            value = json.loads(value)
        elif isinstance(value, str):
            items = (each.split("=") for each in value.split(","))
            value = {key.strip(): scalar(text.strip()) for key, text in items}
        return dict(json.loads(json.dumps({**value})))  # as a checkpoint will hold it
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a dict or read like a=1,b=2, not {value!r}") from error


def _quantization(name: str, value: Any) -> str | dict[str, Any]:
    """Takes what `bs.load` does, a JSON object, or "*=nf4,lm_head=int8". The result is JSON."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            value = json.loads(value)
        except ValueError as error:
            raise ValueError(f"{name} starts like JSON, but is not: {error}") from error
    if name == "quantization_config" or quantization_config.is_config(value):
        quantization_config.from_argument(value)
        fields = value if isinstance(value, Mapping) else value.to_dict()
        return dict(json.loads(json.dumps({**fields}, default=str)))
    if isinstance(value, Mapping):
        return dict(value)
    if not isinstance(value, str) or "=" not in value:
        return choice(
            name, value.lower() if isinstance(value, str) else value, quantization_config.TYPES
        )
    globs: dict[str, Any] = {}
    for pair in value.split(","):
        pattern, _, dtype = (each.strip() for each in pair.rpartition("="))
        if not pattern:
            raise ValueError(f"{name} must read like *=nf4,lm_head=int8, but has {pair!r}")
        choice(f"the type of {pattern!r} in {name}", dtype, (*quantization_config.TYPES, "none"))
        globs.pop(pattern, None)  # the last match wins
        globs[pattern] = None if dtype == "none" else dtype
    return globs


def scalar(text: str) -> Any:
    """The JSON value, truth value or None that the text spells, and otherwise the text."""
    words = {"none": None, "null": None, "true": True, "false": False}
    try:
        return words[text.lower()] if text.lower() in words else json.loads(text)
    except ValueError:
        return text


def _count(least: int, most: int = 2**31) -> Kind:
    return Kind(functools.partial(integer, least=least, most=most), int, "N")


def _steps(name: str, value: Any) -> int | None:
    """transformers writes -1 for no limit."""
    return None if is_integer(value) and value == -1 else integer(name, value, 1, 2**31)


def _integer_or_fraction(text: str) -> float:
    value = float(text)
    return int(value) if value.is_integer() else value


def _real(below: float = math.inf, most: float = math.inf) -> Kind:
    return Kind(functools.partial(number, below=below, most=most), float, "X")


def _one_of(*choices: str, **synonyms: str) -> Kind:
    def check(name: str, value: Any) -> str:
        text = str(value).removeprefix("torch.")
        return choice(name, synonyms.get(text, text), choices)

    return Kind(check, str, "{" + ",".join(choices) + "}")


_STEPS = Kind(_steps, int, "N")
_WARMUP = Kind(_count(0).check, _integer_or_fraction, "N")
_TEXT = Kind(_instance(str, "a string"))
_NAMES = Kind(_names, metavar="A,B")
_OFFLOAD = Kind(_offloaded, metavar="optimizer,weights")
_SWITCH = Kind(_instance(bool, "True or False"), None)
_PATH = Kind(_instance(str | os.PathLike, "a path"), metavar="DIR")
_RESUME = Kind(_instance(bool | str | os.PathLike, "True or a path"), metavar="CHECKPOINT")
_COLUMN = Kind(lambda name, value: str(_instance(str | int, "a name")(name, value)), metavar="NAME")
_MESH = Kind(_instance(bool | Mesh, "a bs.Mesh, or False"), None)
_ANY = Kind(lambda name, value: value)  # checked by the call that receives it

_CAUSAL = ("causal-lm",)
_GENERATIVE = ("seq2seq", "causal-lm")
_TAGGING = ("token-classification",)
_SEQUENCES = ("sequence-classification",)
TASKS = (*_GENERATIVE, "masked-lm", *_TAGGING, *_SEQUENCES)
# The names of transformers' pipelines.
_TASK_SYNONYMS = {
    "text-classification": "sequence-classification",
    "text-generation": "causal-lm",
    "fill-mask": "masked-lm",
    "ner": "token-classification",
}
_ADAMW_SYNONYMS = ("adamw_torch", "adamw_torch_fused", "paged_adamw_32bit")
SINGLE_LABEL, MULTI_LABEL = "single_label_classification", "multi_label_classification"
REGRESSION = "regression"


@dataclass(frozen=True)
class Spec:
    kind: Kind
    help: str
    aliases: tuple[str, ...]
    tasks: tuple[str, ...]
    # Whether the option affects the trained weights, so that a resumed run must keep its value.
    # Data options are not marked, because the resulting tokens are compared instead.
    binding: bool
    # The heading of the help section that starts at this option.
    heading: str


def _option(
    default: Any,
    kind: Kind,
    help: str,
    *aliases: str,
    tasks: tuple[str, ...] = TASKS,
    binding: bool = False,
    heading: str = "",
) -> Any:
    spec = Spec(kind, help, aliases, tasks, binding, heading)
    return dataclasses.field(default=default, metadata={"spec": spec})


_binding = functools.partial(_option, binding=True)


@dataclass(frozen=True, repr=False, eq=False)
class Options:
    """The checked options of a run. `read_options` makes them."""

    task: str | None = _option(
        None, _one_of(*TASKS, **_TASK_SYNONYMS), "by default the config's", heading="model"
    )
    revision: str | None = _option(None, _TEXT, "the model's branch or commit", "model_revision")
    dtype: str | None = _binding(
        None,
        _one_of("float32", "bfloat16", "float16", "auto"),
        "by default float32; transformers' switches fp16 and bf16 are accepted too",
        "torch_dtype",
    )
    quantize: Any = _option(
        None,
        Kind(_quantization, metavar="TYPE"),
        "hold frozen weights in nf4, fp4 or int8, or by globs, as in '*=nf4,lm_head=int8'",
        "quantization_config",
    )
    config_overrides: dict[str, Any] | None = _binding(
        None, Kind(_overrides, metavar="A=1,B=2"), "fields that replace those of the model's config"
    )
    tokenizer: Any = _option(
        None, _ANY, "a tokenizer to use instead of the model's", "tokenizer_name"
    )
    resize_token_embeddings: bool = _option(
        False, _SWITCH, "grow the vocabulary to the tokenizer's", "resize_vocab"
    )
    devices: Any = _option(None, _ANY, "for example cpu,cpu or 0,1; by default every GPU")
    device_map: Any = _option(
        None, _ANY, "auto, measured, even, balanced, balanced_low_0, sequential or v"
    )
    max_memory: Any = _option(None, _ANY, "a cap for each device, such as 20GiB")
    offload: Any = _option(None, _OFFLOAD, "keep the optimizer, frozen weights or both on the host")
    bfloat16_matmuls: bool | None = _option(
        None, _SWITCH, "on CPUs; by default for a bfloat16 model, where they are faster"
    )
    mesh: Any = _option(None, _MESH, "use every process that mpiexec or srun started (the default)")
    pipeline_parallel: int | None = _option(None, _count(1), "processes in each replica")
    zero: int | None = _option(None, _count(0, 3), "the ZeRO stage, from 0 to 3")

    source_column: str | None = _option(
        None,
        _COLUMN,
        "the field with the source, prompt, text or words",
        "text_column",
        "text_column_name",
        "dataset_text_field",
        heading="data",
    )
    target_column: str | None = _option(
        None,
        _COLUMN,
        "the field with the target, completion, tags or label",
        "summary_column",
        "label_column_name",
        "label_column",
        tasks=(*_GENERATIVE, *_TAGGING, *_SEQUENCES),
    )
    text_pair_column: str | None = _option(
        None, _COLUMN, "the field with a classifier's second text", tasks=_SEQUENCES
    )
    source_lang: str | None = _option(
        None, _TEXT, "the source's language: its field, file suffix or tokenizer's code", "src_lang"
    )
    target_lang: str | None = _option(
        None,
        _TEXT,
        "the target's language: its field, file suffix or tokenizer's code",
        "tgt_lang",
        tasks=(*_GENERATIVE, *_TAGGING),
    )
    header: bool = _option(True, _SWITCH, "a table names its columns; otherwise they are 1, 2, ...")
    line_by_line: bool = _option(
        False, _SWITCH, "each line of plain text is a document", tasks=("causal-lm", "masked-lm")
    )
    encoding: str = _option("utf-8", _TEXT, "the files' encoding")
    source_prefix: str = _option("", _TEXT, "goes before every source or prompt", tasks=_GENERATIVE)
    chat_template: Any = _option(
        None,
        Kind(_instance(str | os.PathLike, "a string or a path"), metavar="TEMPLATE"),
        "a Jinja file or text, or a model to take it from; auto is the model's own. Prompts and "
        "completions then go through it too",
        "chat_template_path",
        tasks=_CAUSAL,
    )
    train_on_prompt: bool = _option(
        False, _SWITCH, "also score the prompt, and every turn of a chat", tasks=_CAUSAL
    )
    max_source_length: int | None = _option(
        None,
        _count(1),
        "tokens kept of a source or prompt; for seq2seq 1024",
        "max_prompt_length",
        tasks=_GENERATIVE,
    )
    max_target_length: int | None = _option(
        None,
        _count(1),
        "tokens kept of a target or completion; for seq2seq 128",
        "max_completion_length",
        tasks=_GENERATIVE,
    )
    max_seq_length: int | None = _option(
        None,
        _count(2),
        "tokens in a row of any model but seq2seq; by default 1024",
        "block_size",
        "max_length",
        "cutoff_len",
        tasks=TASKS[1:],
    )
    label_list: list[str] | None = _option(
        None,
        _NAMES,
        "the classes' names, in order; by default the data's",
        tasks=_TAGGING + _SEQUENCES,
    )
    problem_type: str | None = _option(
        None,
        _one_of(SINGLE_LABEL, MULTI_LABEL, REGRESSION),
        "what the labels are; by default the labels themselves show it",
        tasks=_SEQUENCES,
    )
    mlm_probability: float = _binding(
        0.15, _real(most=1), "the share of each row's tokens to predict", tasks=("masked-lm",)
    )
    label_all_tokens: bool = _option(
        False, _SWITCH, "train on every token of a word, not just its first", tasks=_TAGGING
    )
    max_train_samples: int | None = _option(None, _count(1), "train on the first examples only")
    max_eval_samples: int | None = _option(None, _count(1), "evaluate on the first examples only")
    validation_split_percentage: float = _option(
        0.0, _real(below=100), "hold out this much of the training data to evaluate on"
    )

    num_train_epochs: float = _option(
        3.0, _real(), "passes over the data", "epochs", heading="training"
    )
    max_steps: int | None = _option(None, _STEPS, "updates to make; overrides the epochs")
    batch_size: int = _option(
        8,
        _count(1),
        "rows in a forward and backward pass, over all devices and replicas",
        "per_device_train_batch_size",
        "train_batch_size",
    )
    gradient_accumulation_steps: int = _option(1, _count(1), "batches in an update")
    micro_batches: int | None = _option(None, _count(1), "parts of a batch; more take less memory")
    shuffle: bool = _binding(True, _SWITCH, "a new order for each epoch; otherwise the data's own")
    group_by_length: bool = _binding(True, _SWITCH, "put rows of similar length in one batch")
    packing: bool = _binding(
        False, _SWITCH, "fill each row with examples, up to max_seq_length", tasks=_CAUSAL
    )
    seed: int = _binding(42, _count(0, 2**32 - 1), "seeds the order, masking, dropout and LoRA")
    optim: str = _binding(
        "adamw",
        _one_of("adamw", "adafactor", "sgd", **dict.fromkeys(_ADAMW_SYNONYMS, "adamw")),
        "the optimizer",
        "optimizer",
    )
    learning_rate: float = _binding(5e-5, _real(), "the peak learning rate", "lr")
    lr_scheduler_type: str = _binding(
        "linear",
        _one_of("linear", "cosine", "constant", constant_with_warmup="constant"),
        "the learning rate schedule after the warm-up",
    )
    warmup_steps: int = _binding(0, _WARMUP, "updates over which the rate rises from 0")
    warmup_ratio: float = _binding(0.0, _real(most=1), "the warm-up, as a share of all updates")
    weight_decay: float = _binding(0.0, _real(), "for all but norms and biases")
    adam_beta1: float = _binding(0.9, _real(below=1), "for adamw")
    adam_beta2: float = _binding(0.999, _real(below=1), "for adamw")
    adam_epsilon: float = _binding(1e-8, _real(), "for adamw")
    momentum: float = _binding(0.0, _real(), "for sgd")
    max_grad_norm: float = _binding(1.0, _real(), "clips the gradient norm; 0 turns clipping off")
    label_smoothing: float = _binding(0.0, _real(most=1), "as in PyTorch", "label_smoothing_factor")
    z_loss: float = _binding(0.0, _real(), "the weight of the squared log-sum-exp")
    beta: float = _binding(
        0.1,
        _real(),
        "for preferences: how closely DPO holds to the reference",
        "pref_beta",
        tasks=_GENERATIVE,
    )
    dpo_reference: str | None = _binding(
        None,
        _one_of("base", "start"),
        "for a model that has an adapter already: the model without it (the default), or with it",
        tasks=_GENERATIVE,
    )
    freeze_embeds: bool = _binding(False, _SWITCH, "leave token and position embeddings unchanged")
    freeze: list[str] | None = _binding(None, _NAMES, "globs of other weights to leave unchanged")
    lora_r: int | None = _binding(None, _count(1), "train only adapters of this rank", "lora_rank")
    lora_alpha: float = _binding(8.0, _real(), "the adapters are scaled by this over the rank")
    lora_dropout: float = _binding(0.0, _real(below=1), "dropout on the adapters' input")
    lora_target_modules: list[str] | None = _binding(
        None, _NAMES, "name suffixes, or all-linear", "target_modules"
    )
    lora_modules_to_save: list[str] | None = _binding(
        None,
        _NAMES,
        "modules to train in full, and to save with the adapters",
        "modules_to_save",
        "additional_target",
    )
    gradient_checkpointing: bool = _option(False, _SWITCH, "recompute blocks, to save memory")

    eval_steps: int | None = _option(
        None, _count(1), "updates between evaluations; by default an epoch", heading="evaluation"
    )
    eval_on_start: bool = _option(False, _SWITCH, "also evaluate before the first update")
    eval_batch_size: int | None = _option(
        None,
        _count(1),
        "by default batch_size, but generation chooses its own",
        "per_device_eval_batch_size",
    )
    predict_with_generate: bool = _option(
        False, _SWITCH, "also generate, for BLEU, chrF, ROUGE and exact matches", tasks=_GENERATIVE
    )
    num_beams: int | None = _option(
        None, _count(1), "by default the model's", "generation_num_beams", tasks=_GENERATIVE
    )
    generation_max_length: int | None = _option(
        None,
        _count(1),
        "tokens to generate; by default max_target_length, or 128",
        "val_max_target_length",
        "max_new_tokens",
        tasks=_GENERATIVE,
    )
    metric_for_best_model: str | None = _option(
        None, _TEXT, "the metric that says which evaluation is best; by default loss"
    )
    greater_is_better: bool | None = _option(
        None, _SWITCH, "whether that metric should rise; by default its name decides"
    )
    early_stopping_patience: int | None = _option(
        None, _count(1), "stop after this many evaluations without a better metric"
    )
    early_stopping_threshold: float = _option(0.0, _real(), "the least change that is better")
    load_best_model_at_end: bool = _option(
        False, _SWITCH, "end with the weights of the best evaluation, not of the last update"
    )

    output_dir: Any = _option(None, _PATH, "for the model and checkpoints", heading="output")
    overwrite_output_dir: bool = _option(False, _SWITCH, "replace an earlier run in output_dir")
    resume: Any = _option(
        False,
        _RESUME,
        "continue from the last checkpoint in output_dir, or from this one",
        "resume_from_checkpoint",
    )
    save_steps: int = _option(
        500, _count(0), "updates between checkpoints; 0 saves only when needed"
    )
    save_each_epoch: bool = _option(False, _SWITCH, "also save a checkpoint after each epoch")
    save_total_limit: int | None = _option(None, _count(1), "keep only the last checkpoints")
    save_adapter_only: bool = _option(False, _SWITCH, "at the end, save no merged model")
    self_contained_checkpoints: bool = _option(
        False, _SWITCH, "also save a LoRA or quantized run's frozen weights in each checkpoint"
    )
    logging_steps: int = _option(50, _count(1), "updates between lines of the history")
    report_to: list[str] | None = _option(
        None, Kind(_reporters, metavar="tensorboard"), "also log to TensorBoard, in output_dir/runs"
    )
    disable_tqdm: bool = _option(False, _SWITCH, "print lines, but no progress bar")
    quiet: bool = _option(False, _SWITCH, "print nothing but warnings")

    @property
    def optimizer_resets(self) -> dict[str, Any]:
        """The defaults of the options that were changed, and that only this optimizer takes."""
        own = (name for name in SPECS if name.startswith(("adam_", "momentum")))
        return {name: DEFAULTS[name] for name in own if getattr(self, name) != DEFAULTS[name]}

    @property
    def update_size(self) -> int:
        """The rows in an update."""
        return self.batch_size * self.gradient_accumulation_steps

    def check_fits(self, task: str) -> None:
        """Refuses any option that the task would ignore."""
        if task not in TASKS:
            raise ValueError(f"the task {task!r} has no loss to train on; pass --task with another")
        for name, spec in SPECS.items():
            if task not in spec.tasks and getattr(self, name) != DEFAULTS[name]:
                other = f", and pass max_source_length={self.max_seq_length}"
                instead = "leave it out" + other * (name == "max_seq_length")
                raise ValueError(
                    f"{name} is for {' and '.join(spec.tasks)}, not for {task}; {instead}"
                )


SPECS: dict[str, Spec] = {each.name: each.metadata["spec"] for each in dataclasses.fields(Options)}
DEFAULTS = {each.name: each.default for each in dataclasses.fields(Options)}
# Switches that stand for another option's value.
SHORTHANDS = {
    "fp16": ("dtype", "float16"),
    "bf16": ("dtype", "bfloat16"),
    "adafactor": ("optim", "adafactor"),
    "load_in_4bit": ("quantize", "nf4"),
    "load_in_8bit": ("quantize", "int8"),
}
# `fit`'s positional arguments, with their aliases.
SOURCES = {
    "model": ("model_name_or_path",),
    "train": ("train_file",),
    "eval": ("validation_file", "eval_file"),
}
_ALIASES = SOURCES | {name: spec.aliases for name, spec in SPECS.items()}
# Our name for each spelling.
NAMES = {alias: name for name, aliases in _ALIASES.items() for alias in (name, *aliases)}


def is_switch(spelling: str) -> bool:
    if spelling in FOREIGN:
        return FOREIGN[spelling].is_switch
    name = NAMES.get(spelling)
    return spelling in SHORTHANDS or (name in SPECS and SPECS[name].kind.parse is None)


def meaning(spelling: str, value: Any) -> Mapping[str, Any]:
    """Checks one argument, and returns what it sets under our names. None means the default."""
    if spelling == "warmup_steps" and isinstance(value, float) and 0 < value < 1:
        return {"warmup_ratio": value}  # as transformers 5 reads it
    if spelling in NAMES:
        name = NAMES[spelling]
        is_checked = name in SPECS and value is not None
        return {name: SPECS[name].kind.check(spelling, value) if is_checked else value}
    if spelling in SHORTHANDS:
        is_on = value is not None and _SWITCH.check(spelling, value)
        return dict([SHORTHANDS[spelling]]) if is_on else {}
    if spelling in FOREIGN:
        return {} if value is None else translate(spelling, value)
    nearest = suggestion(spelling, [*NAMES, *SHORTHANDS, *FOREIGN])
    raise TypeError(f"fit has no option {spelling!r}.{nearest}")


def resolve(given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments under our names, without those that are left at None."""
    values: dict[str, Any] = {}
    spelt: dict[str, str] = {}
    faults = []
    for spelling, value in given.items():
        try:
            meant = meaning(spelling, value)
        except ValueError as error:
            faults.append(str(error))
            continue
        for name in meant if value is not None else ():
            if name in values and values[name] != meant[name]:
                faults.append(
                    f"{spelt[name]} and {spelling} give {name} different values; pass one of them"
                )
            values[name], spelt[name] = meant[name], spelling
    if faults:
        raise ValueError("\n".join(faults))
    for name in ("eval_strategy", "evaluation_strategy"):
        if given.get(name) == "steps" and not values.get("eval_steps"):
            raise ValueError(f"{name} is 'steps', so pass eval_steps=500 or another interval")
    if given.get("use_peft"):
        values = PEFT_DEFAULTS | values
    return {name: value for name, value in values.items() if value is not None}


def _check_combination(options: Options, given: Iterable[str]) -> None:
    needs = {
        "lora_": ("lora_r", options.lora_r),
        "adam_": ("optim='adamw'", options.optim == "adamw"),
        "momentum": ("optim='sgd'", options.optim == "sgd"),
        "overwrite_output_dir": ("output_dir", options.output_dir),
        "early_stopping_threshold": ("early_stopping_patience", options.early_stopping_patience),
    }
    for name in given:
        for start, (other, is_met) in needs.items():
            if name.startswith(start) and getattr(options, name) != DEFAULTS[name] and not is_met:
                raise ValueError(f"{name} has no effect without {other}")
    if options.warmup_steps and options.warmup_ratio:
        raise ValueError("warmup_steps and warmup_ratio both set the warm-up; pass one of them")
    if not options.num_train_epochs and not options.max_steps:
        raise ValueError("num_train_epochs must be above 0")
    for name in ("mlm_probability", "beta"):
        if not getattr(options, name):
            raise ValueError(f"{name} must be above 0")
    if options.resume is True and options.output_dir is None:
        raise ValueError("resume=True needs the output_dir that has the checkpoints")
    if options.output_dir == "":
        raise ValueError("output_dir is empty; the working directory is '.'")


def read_options(given: Mapping[str, Any]) -> Options:
    """Checks `fit`'s keyword arguments. None means an option's default."""
    values = {name: value for name, value in resolve(given).items() if name not in SOURCES}
    options = Options(**values)
    _check_combination(options, values)
    return options


def describe(name: str) -> str:
    """An option's help, with its default."""
    default = DEFAULTS[name]
    is_plain = default is None or default is False or default == ""
    return SPECS[name].help + ("" if is_plain else f" (default: {default})")
