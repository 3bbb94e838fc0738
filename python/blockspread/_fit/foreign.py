"""Options of transformers, TRL, PEFT and LLaMA-Factory that are more than another name for ours.

A value is accepted only if the run then does what it says, or if it cannot change what the run
makes. Any other value is refused with advice.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from .._loading.lora import TASK_TYPES


class Foreign(NamedTuple):
    # What to do instead of any value that has no translation.
    advice: str
    # For each accepted value, the options of ours that mean the same. None is an option's default.
    translations: Mapping[bool | str, Mapping[str, Any]] = {}
    # Whether every value is accepted, and means nothing.
    is_ignored: bool = False

    @property
    def is_switch(self) -> bool:
        return bool(self.translations) and all(isinstance(v, bool) for v in self.translations)


# With use_peft, these defaults of TRL replace ours.
PEFT_DEFAULTS = {"lora_r": 16, "lora_alpha": 32.0, "lora_dropout": 0.05}

_OFF: Mapping[bool | str, Mapping[str, Any]] = {False: {}}
_IGNORED = Foreign("leave it out", is_ignored=True)
_IGNORED_SWITCH = Foreign("leave it out", {True: {}, False: {}})
_NO_EVALUATION = {"eval": None, "validation_split_percentage": None}
_EVAL_STRATEGY = Foreign(
    "evaluation comes after each epoch, or as often as eval_steps=500 says",
    {"no": _NO_EVALUATION, "epoch": {"eval_steps": None}, "steps": {}},
)
_DATASET = Foreign('save the examples in a file, and pass train="FILE"')
_SHARDING = Foreign("leave it out, or under mpiexec pass zero=2")
_PLOTS = 'for plots, pass report_to="tensorboard"'
_LORA_TARGETS = 'pass lora_r=8, and name the modules as in lora_target_modules="q_proj,v_proj"'


def _each(names: str, foreign: Foreign) -> dict[str, Foreign]:
    return dict.fromkeys(names.split(), foreign)


FOREIGN: dict[str, Foreign] = {
    # The model.
    "use_peft": Foreign("pass lora_r=16", {True: {}, False: dict.fromkeys(PEFT_DEFAULTS)}),
    "finetuning_type": Foreign(
        'for LoRA pass lora_r=8 with lora_alpha=16 and lora_target_modules="all-linear"',
        {"full": dict.fromkeys(PEFT_DEFAULTS)},
    ),
    "lora_target": Foreign(_LORA_TARGETS, {"all": {"lora_target_modules": ["all-linear"]}}),
    "lora_target_parameters": Foreign(_LORA_TARGETS),
    "lora_task_type": Foreign(
        "leave it out, since the model's task decides",
        {kind: {"task": task} for task, kind in TASK_TYPES.items() if kind and task != "encoder"},
    ),
    "adapter": Foreign("to train an adapter further, pass its folder as the model"),
    "quantization_bit": Foreign(
        'pass quantize="nf4" or "int8"', {"4": {"quantize": "nf4"}, "8": {"quantize": "int8"}}
    ),
    "bnb_4bit_quant_type": Foreign(
        'in place of it and load_in_4bit, pass quantize="fp4"', {"nf4": {}}
    ),
    **_each(
        "use_bnb_nested_quant bnb_4bit_use_double_quant double_quantization",
        Foreign("leave it out, since rounding the scales saves no memory here", _OFF),
    ),
    "bnb_4bit_compute_dtype": Foreign('pass dtype="bfloat16"'),
    "trust_remote_code": Foreign("leave it out, since a model's own code is never run", _OFF),
    **_each("use_cpu no_cuda", Foreign('pass devices="cpu"', {True: {"devices": "cpu"}, **_OFF})),
    **_each("deepspeed fsdp fsdp_config", _SHARDING),
    # The data.
    **_each("dataset dataset_name dataset_dir data_path", _DATASET),
    "eval_dataset": Foreign('save the examples in a file, and pass eval="FILE"'),
    **_each(
        "dataset_config dataset_config_name dataset_train_split dataset_test_split",
        Foreign("leave it out, since each split is a file"),
    ),
    "max_samples": Foreign("pass max_train_samples=1000"),
    "val_size": Foreign("pass a percentage, as in validation_split_percentage=10"),
    "template": Foreign("leave it out, since chats go through the model's own template"),
    "stage": Foreign("leave it out, since the data's columns decide the objective"),
    "assistant_only_loss": Foreign(
        "to score every turn, pass train_on_prompt=True", {True: {"train_on_prompt": False}}
    ),
    "completion_only_loss": Foreign(
        "to score the prompt too, pass train_on_prompt=True",
        {True: {"train_on_prompt": False}, False: {"train_on_prompt": True}},
    ),
    "loss_type": Foreign(
        "leave it out, since DPO's sigmoid loss is the only one", {"sigmoid": {}, "nll": {}}
    ),
    "packing_strategy": Foreign("leave it out, since packs are filled by best fit", {"bfd": {}}),
    "eos_token": Foreign("leave it out, since the template's end-of-turn token is learnt"),
    # The run.
    "do_train": Foreign("leave it out, since every run trains", {True: {}}),
    "do_eval": Foreign('pass eval="FILE"', {True: {}, False: _NO_EVALUATION}),
    **_each("eval_strategy evaluation_strategy", _EVAL_STRATEGY),
    "save_strategy": Foreign(
        "to keep the best checkpoint, pass load_best_model_at_end=True",
        {"steps": {}, "epoch": {"save_each_epoch": True}, "no": {"save_steps": 0}},
    ),
    "logging_strategy": Foreign("pass logging_steps=50", {"steps": {}}),
    "logging_dir": Foreign(_PLOTS),
    "plot_loss": Foreign(_PLOTS, _OFF),
    "data_seed": Foreign("pass seed=42, which also orders the data"),
    "auto_find_batch_size": Foreign("leave it out, since a batch is split until it fits", _OFF),
    "tf32": Foreign("leave it out, and set BLOCKSPREAD_TF32=1 in the environment", _OFF),
    "push_to_hub": Foreign("leave it out, and upload the output folder afterwards", _OFF),
    **_each(
        "use_dora use_rslora do_predict save_only_model",
        Foreign("leave it out, since blockspread does not have it", _OFF),
    ),
    **_each(
        "neftune_noise_alpha lr_scheduler_kwargs optim_args",
        Foreign("leave it out, since blockspread does not have it"),
    ),
    "save_safetensors": Foreign("leave it out, since only safetensors are written", {True: {}}),
    # These tune how PyTorch, datasets or a logger works, or act only with push_to_hub.
    **_each(
        "attn_implementation flash_attn gradient_checkpointing_kwargs dataloader_num_workers "
        "dataloader_prefetch_factor dataset_num_proc preprocessing_num_workers ddp_timeout "
        "eval_accumulation_steps torch_empty_cache_steps log_level run_name hub_model_id "
        "hub_strategy",
        _IGNORED,
    ),
    **_each(
        "torch_compile use_liger_kernel overwrite_cache dataloader_pin_memory padding_free "
        "pad_to_max_length dataloader_persistent_workers ddp_find_unused_parameters "
        "remove_unused_columns",
        _IGNORED_SWITCH,
    ),
}


def translate(name: str, value: Any) -> Mapping[str, Any]:
    """The options of ours that mean the same."""
    advice, translations, is_ignored = FOREIGN[name]
    if is_ignored:
        return {}
    key = value if isinstance(value, bool) else str(value)
    if key not in translations:
        what = f"{name} is not an option" if not translations else f"{name} cannot be {value!r}"
        raise ValueError(f"{what} here; {advice}")
    return translations[key]
