"""The routers of a mixture of experts, and the loss that balances them."""

import numpy as np
import pytest

import blockspread as bs
from support import families, models, reference
from support.models import assert_step_matches, relative_error


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_the_balancing_loss_is_the_whole_batchs_however_it_is_split(devices, name):
    module = families.module(name, router_aux_loss_coef=0.9)
    model = families.ours(name, module, devices(2))
    inputs, asked = families.batch(name, "left"), {"output_router_logits": True}
    expected = reference.forward(module, inputs, **asked)
    found, kept = model(**inputs, **asked, micro_batches=3), inputs["attention_mask"] == 1
    assert relative_error(found.aux_loss, expected.aux_loss) < 1e-5
    assert relative_error(found.loss, expected.loss) < 1e-5
    for ours, theirs in zip(found.router_logits, expected.router_logits, strict=True):
        assert (
            relative_error(ours.numpy().reshape(theirs.shape)[kept.ravel()], theirs[kept.ravel()])
            < 1e-4
        )

    module.config.output_router_logits = True
    step = reference.step(module, inputs)
    for options in ({"micro_batches": 1}, {"micro_batches": 4, "schedule": "zero-bubble"}):
        assert_step_matches(models.step(model, inputs, **asked, **options), step)


def test_a_call_can_turn_the_configs_balancing_off():
    module, inputs = families.module("qwen3_moe balanced"), families.batch("qwen3_moe balanced")
    model = families.ours("qwen3_moe balanced", module, ["cpu"])
    module.config.output_router_logits = False
    assert_step_matches(
        models.step(model, inputs, output_router_logits=False), reference.step(module, inputs)
    )
    assert model(**inputs, output_router_logits=False).aux_loss is None


def test_both_passes_of_a_balanced_step_have_the_same_dropout():
    module = families.module("qwen3_moe balanced", attention_dropout=0.4)
    model, inputs = families.ours("qwen3_moe balanced", module, ["cpu"]), families.batch("qwen3")
    forward = model.train(seed=3)(**inputs).aux_loss
    assert relative_error(model.train(seed=3).forward_backward(**inputs).aux_loss, forward) < 1e-6


def test_an_expert_that_gets_no_token_has_a_zero_gradient(devices):
    module, inputs = families.module("mixtral"), {"input_ids": [[5, 6]], "labels": [[5, 6]]}
    found = models.step(families.ours("mixtral", module, devices(1)), inputs)
    assert_step_matches(found, reference.step(module, inputs))
    used = np.abs(found[1]["model.layers.2.mlp.experts.down_proj"]).sum((1, 2)) > 0
    assert used.sum() == 2


@pytest.mark.parametrize(
    ("name", "field"),
    [("mixtral", "router_jitter_noise"), ("bart", "decoder_layerdrop"), ("opt", "layerdrop")],
)
def test_noise_that_we_lack_is_refused_only_in_training_and_the_advice_works(tmp_path, name, field):
    module, inputs = families.module(name, **{field: 0.1}), families.batch(name)
    module.save_pretrained(tmp_path)
    model = bs.spread_on_devices(tmp_path, ["cpu"])
    assert_step_matches(models.step(model, inputs), reference.step(module, inputs))
    with pytest.raises(ValueError, match=f"{field} is 0.1.*config=.*'{field}': 0"):
        model.train().forward_backward(**inputs)
    model = bs.spread_on_devices(tmp_path, ["cpu"], config={**model.config, field: 0})
    assert np.isfinite(float(model.train().forward_backward(**inputs).loss))


def test_a_dense_model_has_no_router_logits():
    with pytest.raises(ValueError, match="output_router_logits is for a language model that has"):
        families.ours("qwen3", families.module("qwen3"), ["cpu"])([[1]], output_router_logits=True)
