"""Plans count quantized weights exactly, and say that QLoRA fits consumer GPUs."""

import numpy as np
import pytest

import blockspread as bs
from support import families
from support.published import LLAMA_8B, LLAMA_70B

GIB = 2**30
NF4 = {"dtype": "bfloat16", "quantize": "nf4"}
LORA = {"lora_rank": 16, "lora_target_modules": "all-linear", "gradient_checkpointing": True}
SMALL = {
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 200,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "vocab_size": 100,
}


def test_llama_8b_trains_in_8_gib():
    plan = bs.plan(LLAMA_8B, [0], max_memory="8GiB", workload=bs.Workload(2, 2048, **LORA), **NF4)
    assert plan.fits
    assert sum(plan.memory["cuda:0"].values()) <= 8 * GIB
    assert plan.host_bytes == 0


def test_llama_70b_trains_on_two_gpus_of_24_gib_with_both_at_work():
    work = bs.Workload(2, 512, **LORA)
    plan = bs.plan(LLAMA_70B, [0, 1], max_memory="24GiB", workload=work, **NF4)
    assert (plan.fits, plan.micro_batches, plan.schedule, plan.advice) == (True, 2, "1f1b", [])
    assert all(sum(memory.values()) <= 24 * GIB for memory in plan.memory.values())
    assert plan.idle_share < 0.35  # taking turns would be 0.5


def test_the_weights_take_four_and_a_half_bits():
    inference = bs.Workload(1, 1, optimizer=None)
    plan = bs.plan(LLAMA_8B, ["cpu"], max_memory="1TiB", workload=inference, **NF4)
    linear, embeddings = 6_979_321_856, 2 * 128256 * 4096  # as transformers counts them
    assert plan.weight_bytes["cpu:0"] == pytest.approx(linear * 4.5 / 8 + 2 * embeddings, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "quantize", "dtype"),
    [
        ("t5", "fp4", "float32"),
        ("gpt2", {"*": "int8"}, "bfloat16"),
        ("mixtral", {"*": "nf4", "lm_head": "int8"}, "bfloat16"),
    ],
)
def test_a_plan_has_the_peak_of_the_run(name, quantize, dtype):
    config, options = families.module(name).config, {"dtype": dtype, "quantize": quantize}
    work = bs.Workload(4, 12, **LORA)
    plan = bs.plan(config, ["cpu", "cpu"], device_map="even", workload=work, **options)
    model = bs.init(config, **options).add_lora(r=16, target_modules="all-linear")
    model.gradient_checkpointing_enable().train()
    model.spread_on_devices(["cpu", "cpu"], device_map="even")
    ids, optimizer = np.arange(48).reshape(4, 12), bs.AdamW(model)
    for _ in range(2):
        model.forward_backward(ids, labels=ids)
        optimizer.step()
    assert model.peak_bytes() == pytest.approx(plan.peak_bytes, rel=0.01)


def test_a_quantized_checkpoint_is_planned_in_its_types(tmp_path):
    def plan(source, **options):
        return bs.plan(source, ["cpu"], workload=bs.Workload(optimizer=None), **options).peak_bytes

    with bs.init(SMALL, quantize="nf4").spread_on_devices(["cpu"]) as model:
        model.save_pretrained(tmp_path)
    config = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    expected = plan(SMALL, quantize="nf4")
    assert plan(tmp_path) == plan(bs.load(tmp_path)) == expected != plan(SMALL)
    assert plan(SMALL, quantization_config=config) == expected
    assert plan(SMALL | {"quantization_config": config}) == expected


def test_plans_name_the_types():
    quantize = {"*": "nf4", "lm_head": "int8"}
    plan = bs.plan(SMALL, ["cpu"], quantize=quantize)
    for shown in (plan.summary, " ".join(repr(plan).split()), plan._repr_html_()):
        assert "in float32 with nf4 and int8 weights" in shown
    model = bs.init(SMALL, quantize=quantize).spread_on_devices(["cpu"])
    assert model.plan.summary.startswith("Inference, with nf4 and int8 weights")
    assert model.add_lora().plan.summary.startswith("Training with AdamW, with nf4")


def test_without_a_workload_it_assumes_lora_or_else_inference():
    config = LLAMA_70B | {"vocab_size": 100}  # inference has all the logits
    roomy, tight = (bs.plan(config, [0], max_memory=size, **NF4) for size in ("48GiB", "37.5GiB"))
    assert (roomy.fits, "LoRA of rank 8" in roomy.summary) == (True, True)
    assert (tight.fits, tight.summary[:9]) == (True, "Inference")
    assert "LoRA would not fit" in tight.assumptions[-1]


def test_training_quantized_weights_is_refused_with_the_arguments_that_help():
    with pytest.raises(ValueError, match="cannot be trained; pass lora_rank=8 .* optimizer=None"):
        bs.plan(SMALL, ["cpu"], workload=bs.Workload(), quantize="int8")
    model = bs.init(SMALL, quantize="int8").freeze("model.layers")
    assert bs.plan(model, ["cpu"], workload=bs.Workload()).memory["cpu:0"]["gradients"]
