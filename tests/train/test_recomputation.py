"""Recomputing blocks saves memory and changes no gradient."""

import pytest

import blockspread as bs
from support import families, models


def step_with_dropout(model, name):
    return models.step(model.train(seed=3), families.batch(name), micro_batches=3)


def assert_recomputing_changes_nothing(model, name):
    loss, grads = step_with_dropout(model, name)
    assert loss != float(model.eval()(**families.batch(name)).loss)
    assert model.gradient_checkpointing_enable().is_gradient_checkpointing
    again = step_with_dropout(model, name)
    assert again[0] == loss
    assert models.same_bits(again[1], grads)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "name", ["t5", "gpt2", "bart with options", "llama with biases", "t5 tagger"]
)
def test_the_gradients_are_the_same_to_the_bit(devices, name, dtype):
    model = families.ours(name, families.module(name), devices(2), dtype=dtype)
    assert_recomputing_changes_nothing(model, name)


def assert_pairs_change_nothing(devices, name, dtype, **layers):
    """With the micro-batches and the schedule fixed, a step has no other way to take less."""

    def spread(**options):
        model = bs.init(families.module(name).config.to_dict() | layers, dtype=dtype)
        model.gradient_checkpointing_enable()
        return model.spread_on_devices(devices, device_map="even", **options)

    def step(model):
        return models.step(model.train(seed=3), inputs, micro_batches=2, schedule="1f1b")

    inputs, roomy = families.batch(name), spread()
    loss, grads = step(roomy)
    tight = spread(max_memory={i: peak - 1 for i, peak in enumerate(roomy.peak_bytes().values())})
    again = step(tight)
    assert again[0] == loss
    assert models.same_bits(again[1], grads)


def test_a_step_that_is_short_of_memory_recomputes_in_pairs_to_the_same_bits(devices):
    assert_pairs_change_nothing(devices(2), "t5", "bfloat16", num_layers=9, num_decoder_layers=9)


@pytest.mark.parametrize("name", ["gpt2", "mixtral"])
def test_other_blocks_are_recomputed_in_pairs_too(name):
    layers = {"n_layer" if name == "gpt2" else "num_hidden_layers": 19}
    assert_pairs_change_nothing(["cpu", "cpu"], name, "float32", **layers)


def test_a_frozen_first_stage_with_lora_later(devices):
    model = models.tiny(devices(2), device_map={"encoder": 0, "decoder": 1})
    model.add_lora(lora_dropout=0.1, target_modules=r"decoder\..*\.(q|v|wo)")
    families.train("t5", model, bs.SGD(model, lr=1), [0])  # so that B is not zero
    assert all(gradient.any() for gradient in step_with_dropout(model, "t5")[1].values())
    assert_recomputing_changes_nothing(model, "t5")


def test_recomputing_keeps_far_fewer_activations():
    def activations(model):
        before = sum(model.peak_bytes().values())
        model.forward_backward(**models.batch((200,) * 4, (200,) * 4), micro_batches=1)
        return sum(model.peak_bytes().values()) - before

    plain, recomputing = (models.tiny(["cpu"], changes={"num_layers": 12}) for _ in range(2))
    assert activations(recomputing.gradient_checkpointing_enable()) < 0.35 * activations(plain)
    assert not recomputing.gradient_checkpointing_disable().is_gradient_checkpointing
