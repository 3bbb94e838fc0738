"""Each way of training works for each kind of model. `make test-thorough` takes every family."""

import numpy as np
import pytest
import torch
import transformers

import blockspread as bs
from support import families, models, reference
from support.effort import THOROUGH
from support.harness import HALF_DTYPES
from support.models import assert_step_matches, relative_error

TRAINABLE = [name for name in families.FAMILIES if families.task_of(name) != "encoder"]
each_kind = pytest.mark.parametrize("name", TRAINABLE if THOROUGH else families.KINDS)
# Between them, these have every op and type rule that the GPU's passes treat in its own way.
ON_GPUS = ["gemma3", "gemma2", "qwen3_moe balanced", "gpt_neox", "bert classifier", "xlm"]


def spread(name, devices, **options):
    with models.ignoring_spare_devices():
        return families.ours(name, families.module(name), devices, **options)


def flat(grads):
    return np.concatenate([grads[name].ravel() for name in sorted(grads)])


def cut_after_each_attention(name):
    units = spread(name, ["cpu"])._state.definition.graph.units()
    return {unit: int(kind == "mlp") for unit, kind in units if kind != "head_part"}


@each_kind
def test_schedules_cuts_and_recomputation(name):
    module, inputs = families.module(name), families.batch(name)
    expected = reference.step(module, inputs)
    for device_map in ("v", cut_after_each_attention(name)):
        model = families.ours(name, module, ["cpu"] * 2, device_map=device_map)
        for schedule in ("naive", "gpipe", "1f1b", "zero-bubble"):
            assert_step_matches(
                models.step(model, inputs, micro_batches=3, schedule=schedule), expected
            )
        # Other schedules may reorder the stages that add to a tied weight's gradient.
        options = {"micro_batches": 3, "schedule": "naive"}
        kept = models.step(model.train(seed=3), inputs, **options)
        again = models.step(model.gradient_checkpointing_enable().train(seed=3), inputs, **options)
        assert again[0] == kept[0]
        assert models.same_bits(again[1], kept[1])
        options["schedule"] = "zero-bubble"
        assert_step_matches(models.step(model.train(seed=3), inputs, **options), kept)


@each_kind
def test_adafactor_follows_transformers(name):
    """Adafactor turns the noise in a gradient that should be zero into real steps, so both take
    our gradients."""
    module, options = families.module(name), {"beta1": 0.5, "weight_decay": 0.1}
    model = families.ours(name, module, ["cpu"] * 2)
    ours = bs.Adafactor(model, **options)
    theirs = transformers.Adafactor(module.parameters(), **options)
    before = model.state_dict()
    for seed in range(3):
        for key, gradient in models.step(model, families.batch(name, seed=seed))[1].items():
            module.get_parameter(key).grad = torch.from_numpy(gradient)
        ours.step()
        theirs.step()
    expected = module.state_dict()
    for key, weight in model.state_dict().items():
        assert relative_error(weight - before[key], expected[key].numpy() - before[key]) < 1e-4, key


@each_kind
def test_what_is_exempt_from_decay_is_what_trainer_exempts(name):
    module, model = families.module(name), spread(name, ["cpu"])
    decayed = transformers.Trainer.get_decay_parameter_names(None, module)
    aliases = {id(each) for key, each in module.named_parameters() if key in decayed}
    exempt = {key for key in model.grads() if id(module.get_parameter(key)) not in aliases}
    assert exempt == set(model.norm_and_bias_names()).intersection(model.grads())


@pytest.mark.parametrize("name", ["marian", "pegasus", "m2m_100"])
def test_sinusoids_are_never_trained(name):
    model = spread(name, ["cpu"]).unfreeze()
    tables = {k: v for k, v in model.state_dict().items() if "embed_positions" in k}
    families.train(name, model, bs.AdamW(model, lr=0.1, weight_decay=0.5), [0])
    assert not any("embed_positions" in key for key in model.grads())
    assert models.same_bits({key: model.state_dict()[key] for key in tables}, tables)


@pytest.mark.parametrize(
    ("name", "frozen"),
    [
        ("qwen3_moe balanced", ["*.experts"]),
        ("qwen3_moe balanced", ["*.gate", "*.gate_up_proj", "*.q_norm"]),
        ("qwen3_moe balanced", ["*.embed_tokens", "*.0.*", "*.1.self_attn", "*norm"]),
        ("gpt_neox", ["*.query_key_value.weight"]),
        ("bert", ["*.word_embeddings", "cls.predictions.bias"]),
        ("bert classifier", ["bert.e*"]),
    ],
    ids=str,
)
def test_freezing_leaves_the_other_gradients_as_they_were(name, frozen):
    model, inputs = spread(name, ["cpu"] * 2), families.batch(name)
    loss, everything = models.step(model, inputs, micro_batches=2)
    found = models.step(model.freeze(frozen), inputs, micro_batches=2)
    assert 0 < len(found[1]) < len(everything)
    assert_step_matches(found, (loss, {key: everything[key] for key in found[1]}))


def check_half_precision(name, devices, dtype, tolerance, rounding=0.0):
    """`rounding` is how far the activations' type may move a value of about 1."""
    module, inputs = families.module(name), families.batch(name)
    model = families.ours(name, module, devices, dtype=dtype)
    model._state.loss_scale.scale = min(model.loss_scale, 64.0)
    weights = {key: torch.from_numpy(weight) for key, weight in model.state_dict().items()}
    module.load_state_dict(weights, strict=False)
    for layer in module.modules():  # Gemma rounds this factor to the weights' type
        if isinstance(getattr(layer, "embed_scale", None), torch.Tensor):
            layer.embed_scale = layer.embed_scale.to(getattr(torch, dtype)).float()
    loss, grads = models.step(model, inputs, micro_batches=2)
    expected = list(reference.steps_around_relu(module, inputs, rounding))
    assert loss == pytest.approx(expected[0][0], rel=tolerance)
    assert min(relative_error(flat(grads), flat(each)) for _, each in expected) < 3 * tolerance


@each_kind
def test_a_half_precision_step_is_that_of_the_rounded_weights(name):
    for dtype in HALF_DTYPES:
        check_half_precision(name, ["cpu"] * 2, dtype, 1e-4)


@pytest.mark.parametrize("name", TRAINABLE if THOROUGH else ON_GPUS)
def test_float16_activations(gpus, name):
    check_half_precision(name, gpus(2), "float16", 0.01, torch.finfo(torch.float16).eps)


def test_gemmas_residual_stream_may_be_too_large_for_float16(gpus):
    """The norms after Gemma 3's sub-layers have large weights in published models."""
    module, inputs = families.module("gemma3_text"), families.batch("gemma3_text")
    for key, weight in module.state_dict().items():
        weight *= 4e5 if "post_" in key else 1
    expected = reference.forward(module, inputs, output_hidden_states=True)
    assert expected.hidden_states[1].abs().max() > 2 * 65504
    model = families.ours("gemma3_text", module, gpus(1), dtype="float16")
    assert float(model(**inputs).loss) == pytest.approx(expected.loss.item(), rel=0.01)


def test_adapters_on_experts_with_half_precision_activations(gpus):
    """Every token takes every expert, so that rounding cannot change a route."""
    name, inputs = "qwen3_moe balanced", families.batch("qwen3_moe balanced")
    module = families.module(name, num_experts=3, moe_intermediate_size=16, num_hidden_layers=1)
    steps = []
    for devices in (gpus(1), ["cpu"]):
        model = families.ours(name, module, devices, dtype="bfloat16")
        model.add_lora(target_modules="all-linear").gradient_checkpointing_enable()
        families.train(name, model, bs.SGD(model, lr=1), [1])  # so that B is not zero
        steps.append(models.step(model, inputs, micro_batches=2, schedule="zero-bubble")[1])
    errors = [relative_error(steps[0][key], gradient) for key, gradient in steps[1].items()]
    assert max(errors) < 0.18


@each_kind
def test_offloading_changes_nothing(name):
    def train(offload):
        model = spread(name, ["cpu"] * 2, offload=offload, device_map="even")
        model.add_lora(r=2, target_modules="all-linear")
        return families.train(name, model, bs.Adafactor(model), range(2)), model.state_dict()

    found, expected = train(["weights", "optimizer"]), train(None)
    assert found[0] == expected[0]
    assert models.same_bits(found[1], expected[1])


@each_kind
@pytest.mark.parametrize("has_adapter", [False, True], ids=["whole", "lora"])
def test_a_run_resumes_to_the_bit(name, has_adapter, tmp_path):
    model, resumed = (spread(name, ["cpu"] * 2, dtype="bfloat16").train(seed=2) for _ in range(2))
    if has_adapter:
        model.add_lora(r=2, target_modules="all-linear")
    optimizers = [bs.Adafactor(each, beta1=0.5) for each in (model, resumed)]
    families.train(name, model, optimizers[0], [0])
    bs.save_checkpoint(tmp_path, model, optimizers[0])
    bs.load_checkpoint(tmp_path, resumed, optimizers[1])
    expected = families.train(name, model, optimizers[0], [1, 2])
    assert families.train(name, resumed, optimizers[1], [1, 2]) == expected
    assert models.same_bits(resumed.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    "name",
    TRAINABLE if THOROUGH else [*families.KINDS, "marian with two vocabularies", "bert untied"],
)
def test_a_resized_vocabulary_is_transformers(name, tmp_path):
    module = families.module(name)
    model = families.ours(name, module, ["cpu"]).resize_token_embeddings(73)
    module.resize_token_embeddings(73)
    expected = module.state_dict()
    for key, weight in model.state_dict().items():
        np.testing.assert_allclose(weight, expected[key], atol=1e-4, err_msg=key)
    model.save_pretrained(tmp_path)
    inputs = families.batch(name)
    inputs["input_ids"][0, 0] = 72
    loss, gradients = reference.step(families.from_folder(name, tmp_path), inputs)
    # from_pretrained makes sinusoids trainable, against their own module's wish.
    fixed = {key for key, each in module.named_parameters() if not each.requires_grad}
    gradients = {key: gradient for key, gradient in gradients.items() if key not in fixed}
    assert_step_matches(models.step(model, inputs), (loss, gradients))
