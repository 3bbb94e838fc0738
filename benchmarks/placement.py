"""Our placement beside accelerate's "balanced" map, for models that are too large to load.

Both maps are costed by the same plan, so no weight or GPU is needed. The figures are estimates.
"""

import logging
import sys
import time
from typing import Any

import accelerate
import transformers

import blockspread as bs

T5 = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "d_kv": 64, "num_layers": 24}
LLAMA = {"model_type": "llama", "vocab_size": 128256, "num_key_value_heads": 8}
MODELS: dict[str, dict[str, Any]] = {
    "mT5-XL": {
        **T5,
        "model_type": "mt5",
        "d_model": 2048,
        "d_ff": 5120,
        "num_heads": 32,
        "vocab_size": 250112,
    },
    "Flan-T5-XXL": {**T5, "model_type": "t5", "d_model": 4096, "d_ff": 10240, "num_heads": 64},
    "Llama-3-8B": {**LLAMA, "intermediate_size": 14336},
}
LLAMA_70B = {
    **LLAMA,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
LLAMA_405B = {
    **LLAMA,
    "hidden_size": 16384,
    "intermediate_size": 53248,
    "num_hidden_layers": 126,
    "num_attention_heads": 128,
}
WORK = bs.Workload(batch_size=32, seq_len=256, micro_batches=32, schedule="1f1b")
# So large that neither side's choice is forced.
GPU_BYTES = 2**40


def accelerates_map(config: dict[str, Any], count: int) -> dict[str, int]:
    kind = (
        transformers.AutoModelForCausalLM
        if config["model_type"] == "llama"
        else transformers.AutoModelForSeq2SeqLM
    )
    with accelerate.init_empty_weights():
        module = kind.from_config(transformers.AutoConfig.for_model(**config))
        if config["model_type"] != "llama":  # as loading these checkpoints leaves it
            module.tie_weights()
            module.lm_head = type(module.lm_head)(
                module.config.d_model, module.config.vocab_size, False
            )
    options = {"no_split_module_classes": list(module._no_split_modules)}
    sizes = dict.fromkeys(range(count), GPU_BYTES)
    sizes = accelerate.utils.get_balanced_memory(module, sizes, **options)
    return dict(accelerate.infer_auto_device_map(module, sizes, clean_result=False, **options))


def whole_modules(device_map: dict[str, int], plan: bs.Plan) -> dict[str, int]:
    """The same map, by the names of our units."""
    units = [name for modules in plan.modules.values() for name in modules]
    entries = [(f"{key}.", device) for key, device in device_map.items()]
    return {
        unit: next(
            at for key, at in entries if f"{unit}.".startswith(key) or key.startswith(f"{unit}.")
        )
        for unit in units
    }


def seconds_to_plan(config: dict[str, Any], count: int, size: str, work: bs.Workload) -> float:
    start = time.process_time()
    bs.plan(config, range(count), max_memory=size, workload=work)
    return time.process_time() - start


def main() -> int:
    logging.disable(logging.WARNING)  # accelerate misses the GPUs
    print("                     slowest stage, over an even share   fullest device, GiB")
    print("model        devices      auto  balanced  accelerate      auto  balanced  accelerate")
    for name, config in MODELS.items():
        for count in (2, 4, 8):
            options = {"max_memory": GPU_BYTES, "workload": WORK}
            plans = [
                bs.plan(config, range(count), device_map=each, **options)
                for each in ("auto", "balanced")
            ]
            theirs = whole_modules(accelerates_map(config, count), plans[0])
            plans.append(bs.plan(config, range(count), device_map=theirs, **options))
            slowest = "".join(f"{count * max(plan.time_share.values()):10.2f}" for plan in plans)
            fullest = "".join(f"{max(plan.peak_bytes.values()) / 2**30:10.1f}" for plan in plans)
            print(f"{name:<13}{count:7}{slowest}  {fullest}")

    small = bs.Workload(batch_size=4, seq_len=128, freeze_embeds=True)
    times = [
        ("mT5-XL on 4 x 16 GiB", seconds_to_plan(MODELS["mT5-XL"], 4, "16GiB", small), 1),
        (
            "mT5-XL on 2 x 24 GiB, with advice",
            seconds_to_plan(MODELS["mT5-XL"], 2, "24GiB", small),
            1,
        ),
        (
            "Llama-70B on 8 x 80 GiB, with advice",
            seconds_to_plan(LLAMA_70B, 8, "80GiB", bs.Workload()),
            2,
        ),
        (
            "Llama-405B on 16 x 80 GiB, 640 rows of 2,048, with advice",
            seconds_to_plan(LLAMA_405B, 16, "80GiB", bs.Workload(640, 2048)),
            3,
        ),
    ]
    for name, seconds, target in times:
        print(
            f"planning {name}: {seconds:.2f} s; "
            f"{target} s is {'met' if seconds < target else 'MISSED'}"
        )
    return int(any(seconds >= target for _, seconds, target in times))


if __name__ == "__main__":
    sys.exit(main())
