"""Values that are cheap to compute again are not kept where memory matters, to the same bits."""

import re

import numpy as np
import pytest

import blockspread as bs
from support import families, models

LLAMA = {"model_type": "llama", "vocab_size": 32, "hidden_size": 64, "intermediate_size": 128}
LLAMA |= {"num_hidden_layers": 4, "num_attention_heads": 2, "max_position_embeddings": 2**16}


def ops(explanation, phases):
    """The names of the ops in these phases' passes."""
    runs = re.findall(rf"^[{phases}]\d+ on device.*\n((?:    .*\n)+)", explanation, re.MULTILINE)
    return re.findall(r"= (\w+)\(", "".join(runs))


def assert_a_tight_step_recomputes(devices, name, schedule, dtype="float32", **lora):
    """With the micro-batches and the schedule fixed, a step has no other way to take less."""

    def spread(**options):
        model = bs.init(families.module(name).config.to_dict(), task=task, dtype=dtype)
        if lora:
            model.add_lora(r=2, target_modules="all-linear", **lora).unfreeze()
        # A tied embedding's terms come in an order that depends on the passes' estimated times.
        return model.freeze_embeds().spread_on_devices(devices, device_map="even", **options)

    task = families.task_of(name)
    inputs, roomy = families.batch(name) | {"micro_batches": 4, "schedule": schedule}, spread()
    loss, grads = models.step(roomy.train(seed=3), inputs)
    tight = spread(max_memory={i: peak - 1 for i, peak in enumerate(roomy.peak_bytes().values())})
    again = models.step(tight.train(seed=3), inputs)
    assert again[0] == loss
    assert models.same_bits(again[1], grads)
    assert "norm" not in ops(roomy.explain(**inputs), "BW")
    assert {"norm", "activate"} <= set(ops(tight.explain(**inputs), "BW"))
    return tight.explain(**inputs)


@pytest.mark.parametrize("name", ["t5", "gpt2", "bart", "qwen3", "gemma2", "mixtral"])
@pytest.mark.parametrize("schedule", ["1f1b", "zero-bubble"])
def test_a_step_that_is_short_of_memory_gives_the_same_bits(name, schedule):
    text = assert_a_tight_step_recomputes(["cpu", "cpu"], name, schedule)
    assert ("activate" in ops(text, "W")) == (schedule == "zero-bubble")
    assert ("qk_norm" in ops(text, "B")) == (name == "qwen3")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_with_adapters_and_their_dropout(devices, dtype):
    assert_a_tight_step_recomputes(devices(2), "t5", "zero-bubble", dtype, lora_dropout=0.2)


def test_only_long_sequences_are_recomputed_unasked():
    model = bs.init(LLAMA).spread_on_devices(["cpu", "cpu"])
    short, long = np.ones((512, 128), int), np.ones((2, 2**15), int)
    assert "norm" not in ops(model.explain(short, labels=short), "BW")
    assert "norm" in ops(model.explain(long, labels=long), "BW")


def test_an_adapters_wide_gradient_is_not_kept_for_a_deferred_pass():
    model = bs.init(LLAMA).add_lora(r=2, target_modules="all-linear")
    ids = np.ones((4, 8), int)
    text = model.spread_on_devices(["cpu", "cpu"], device_map="even").explain(
        ids, labels=ids, micro_batches=4, schedule="zero-bubble"
    )
    # Each stage has 14 adapters, and the second defers the gradient of each one's first matrix.
    counts = [ops(text, phase).count("linear_backward_weight") for phase in "BW"]
    assert counts == [3 * 14, 14]
