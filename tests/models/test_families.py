"""Every family and task gives transformers' numbers."""

import numpy as np
import pytest
import torch

import blockspread as bs
from support import families, masks, models, reference
from support.models import assert_step_matches, relative_error

TRAINABLE = [name for name in families.FAMILIES if families.task_of(name) != "encoder"]
STATES = ("hidden_states", "encoder_hidden_states", "decoder_hidden_states")


def assert_forward_matches(model, module, inputs):
    found = model(**inputs, output_hidden_states=True, micro_batches=2)
    expected = reference.forward(module, inputs, output_hidden_states=True)
    source = inputs["attention_mask"].astype(bool)
    target = ... if "decoder_hidden_states" in expected else source
    for name in ("loss", "logits"):
        assert (found[name] is None) == (name not in expected)
    if "loss" in expected:
        assert relative_error(found.loss, expected.loss) < 1e-4
    if "logits" in expected:
        kept = target if expected.logits.ndim == 3 else ...
        assert relative_error(found.logits.numpy()[kept], expected.logits[kept]) < 1e-4
    for name in STATES:
        kept = source if name == "encoder_hidden_states" else target
        for ours, theirs in zip(found[name] or (), expected.get(name, ()), strict=True):
            assert relative_error(ours.numpy()[kept], theirs[kept]) < 1e-4
    assert found.last_hidden_state is (found.hidden_states or found.decoder_hidden_states)[-1]


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("name", families.FAMILIES)
def test_left_and_right_padding(devices, name, count):
    module = families.module(name)
    model = families.ours(name, module, devices(count))
    assert models.same_bits(model.state_dict(), families.used_weights(module))
    for side in ("right", "left"):
        inputs = families.batch(name, side)
        assert_forward_matches(model, module, inputs)
        if name in TRAINABLE:
            assert_step_matches(
                models.step(model, inputs, micro_batches=3), reference.step(module, inputs)
            )


@pytest.mark.parametrize("name", ["gpt2", "bart", "llama with biases", "t5 tagger"])
def test_masked_positions_that_are_scored_and_an_empty_row(devices, name):
    module, inputs = families.module(name), families.batch(name)
    inputs["input_ids"][:, 0] = module.config.pad_token_id or 0  # whose row may get no gradient
    inputs["attention_mask"][0, :2] = inputs["attention_mask"][2, 3:6] = inputs["attention_mask"][
        1
    ] = 0
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = reference.step(module, inputs)
    assert_step_matches(models.step(families.ours(name, module, devices(2)), inputs), expected)


def assert_dropout_matches(name, devices, monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "dropout", masks.as_torch_dropout(seed=7))
    module, inputs = families.module(name, "eager").train(), families.batch(name)
    model = families.ours(name, module, devices).train(seed=7)
    assert_step_matches(models.step(model, inputs, micro_batches=3), reference.step(module, inputs))


@pytest.mark.parametrize("name", TRAINABLE)
def test_dropout_is_applied_where_transformers_applies_it(monkeypatch, name):
    assert_dropout_matches(name, ["cpu", "cpu"], monkeypatch)


@pytest.mark.parametrize(
    "name", ["gpt2", "bart with options", "llama with biases", "t5 tagger", "bert classifier"]
)
def test_dropout_on_cuda(gpus, monkeypatch, name):
    assert_dropout_matches(name, gpus(2), monkeypatch)


@pytest.mark.parametrize("name", ["bert", "roberta", "xlm", "opt", "m2m_100"])
def test_ids_and_labels_alone(name):
    module, inputs = families.module(name), families.batch(name)
    pad = module.config.pad_token_id
    ids = np.where(
        inputs["attention_mask"] & (inputs["input_ids"] != pad), inputs["input_ids"], pad
    )
    ids = np.take_along_axis(ids, np.argsort(ids == pad, kind="stable"), 1)
    inputs = {"input_ids": ids, "labels": np.where(ids == pad, -100, ids)}
    model = families.ours(name, module, ["cpu", "cpu"])
    loss, gradients = reference.step(module, inputs)
    unread = {key: np.zeros_like(g) for key, g in model.grads().items() if "lang_" in key}
    assert_step_matches(models.step(model, inputs), (loss, unread | gradients))


@pytest.mark.smoke
@pytest.mark.parametrize("name", ["gpt2", "llama 3"])
def test_position_ids(devices, name):
    module, inputs = families.module(name), families.batch(name, "left")
    model = families.ours(name, module, devices(2))
    for positions in (inputs["attention_mask"].cumsum(1) * 2, np.arange(14)[None, ::-1].copy()):
        inputs["position_ids"] = positions
        assert_forward_matches(model, module, inputs)
        assert_step_matches(models.step(model, inputs), reference.step(module, inputs))


def test_each_labels_loss_and_weight_are_at_the_labels_position():
    module, inputs = families.module("gpt2"), families.batch("gpt2", "left")
    weights = np.random.default_rng(0).random(inputs["labels"].shape)
    out = families.ours("gpt2", module, ["cpu"])(**inputs, reduction="none", label_weights=weights)
    logits, labels = reference.forward(module, inputs).logits, torch.from_numpy(inputs["labels"])
    each = torch.nn.functional.cross_entropy(
        logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none"
    )
    assert relative_error(out.loss, np.pad(each, [(0, 0), (1, 0)]) * weights) < 1e-4
    assert out.num_tokens == (labels[:, 1:] != -100).sum()


def test_bart_with_no_labels_decodes_the_shifted_source():
    module, inputs = families.module("bart"), families.batch("bart")
    del inputs["labels"]
    assert_forward_matches(families.ours("bart", module, ["cpu"]), module, inputs)


@pytest.mark.parametrize(
    ("name", "device_map"),
    [
        (
            "gpt2",
            {
                "transformer.h.0": 0,
                "transformer.h.1": 1,
                "transformer.h.2": 1,
                "transformer.ln_f": 0,
                "transformer.wpe": 1,
            },
        ),
        (
            "bart",
            {
                "model.encoder": 0,
                "model.decoder": 1,
                "final_logits_bias": 0,
                "lm_head": 0,
                "model.shared": 1,
            },
        ),
        (
            "llama",
            {"model.layers.0": 1, "model.layers.1": 0, "model.layers.2": 0, "model.rotary_emb": 1},
        ),
        ("bart", {0: [0], 1: [1]}),
        ("bart", "even"),
        ("gpt2", "balanced"),
    ],
    ids=str,
)
def test_other_modules_on_another_device_than_their_blocks(devices, name, device_map):
    module, inputs = families.module(name), families.batch(name)
    model = families.ours(name, module, devices(2), device_map=device_map)
    assert_step_matches(models.step(model, inputs, micro_batches=2), reference.step(module, inputs))


@pytest.mark.parametrize("name", ["gpt2", "bart", "llama 3", "t5 tagger"])
def test_training_follows_pytorch(devices, name):
    module, inputs = families.module(name), families.batch(name)
    model = families.ours(name, module, devices(3))
    ours, theirs = (
        bs.AdamW(model, lr=1e-3, max_grad_norm=0.1),
        torch.optim.AdamW(module.parameters(), lr=1e-3),
    )
    for _ in range(5):
        assert models.step(model, inputs)[0] == pytest.approx(
            reference.step(module, inputs)[0], rel=1e-3
        )
        norm = torch.nn.utils.clip_grad_norm_(module.parameters(), 0.1).item()
        assert ours.step() == pytest.approx(norm, rel=1e-3)
        theirs.step()
    if name == "bart":
        np.testing.assert_array_equal(
            model.state_dict()["final_logits_bias"], module.final_logits_bias
        )


def test_a_batch_that_is_all_padding_gives_zeros(devices):
    model = families.ours("gpt2", families.module("gpt2"), devices(2))
    assert model([[1, 2]], [[0, 0]]).logits.tolist() == [[[0] * models.VOCAB_SIZE] * 2]


@pytest.mark.parametrize(
    ("name", "inputs", "message"),
    [
        (
            "gpt2",
            {"input_ids": [[1] * 41]},
            "input_ids has 41 positions, but the model has only 40",
        ),
        ("bart", {"labels": [[1] * 41]}, "decoder_input_ids has 41 positions"),
        ("gpt2", {"position_ids": [[0, 40]]}, r"position_ids\[0, 1\] is 40"),
        ("llama", {"position_ids": [[-1, 0]]}, r"position_ids\[0, 0\] is -1"),
        ("gpt2", {"position_ids": [[0]]}, "position_ids has the shape"),
        ("gpt2", {"labels": [[1]]}, "labels has the shape.*match input_ids"),
        ("gpt2", {"decoder_input_ids": [[1]]}, "'causal-lm' takes no decoder_input_ids"),
        ("bart", {"position_ids": [[0, 1]]}, "'seq2seq' takes no position_ids"),
        ("gemma3", {"token_type_ids": [[0, 1]]}, "token_type_ids marks an image's tokens"),
        ("t5 encoder", {"labels": [[1, 1]]}, "'encoder' takes no labels"),
        ("t5 tagger", {"labels": [[1, 5]]}, r"labels\[0, 1\] is 5.*0 to 4"),
    ],
)
def test_input_that_the_model_cannot_take_is_named(name, inputs, message):
    with pytest.raises(ValueError, match=message):
        families.ours(name, families.module(name), ["cpu"])(**{"input_ids": [[1, 2]], **inputs})
