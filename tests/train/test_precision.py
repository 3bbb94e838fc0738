"""Half-precision models give the right numbers, keep master weights, and survive overflow."""

import contextlib
import re
import warnings

import numpy as np
import pytest
import torch

import blockspread as bs
from blockspread._runtime import loss_scale
from support import families, models, reference
from support.harness import HALF_DTYPES, rounded
from support.models import relative_error

# For a whole model's results, when its activations are rounded too.
TOLERANCE = {"float16": 0.01, "bfloat16": 0.06}


def flat(grads):
    return np.concatenate([grads[name].ravel() for name in sorted(grads)])


@contextlib.contextmanager
def skipping_quietly():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the gradients' norm is")
        yield


def settle(model, inputs):
    """Lets float16's loss scale fall until the gradients are finite."""
    optimizer = bs.SGD(model, lr=0)
    with skipping_quietly():
        while not optimizer.steps and optimizer.skipped_steps < 24:
            model.forward_backward(**inputs)
            optimizer.step()
            optimizer.zero_grad()
    assert optimizer.steps, "the gradients never became finite"
    return model


def with_our_weights(module, model):
    module.load_state_dict({k: torch.from_numpy(v) for k, v in model.state_dict().items()})
    return module


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("name", families.TRAINED)
def test_a_step_is_that_of_the_rounded_weights(devices, name, dtype):
    # Rounding moves a few inputs across ReLU's corner, which changes a tiny model's gradient a lot.
    module = families.module(name, **{"feed_forward_proj": "gelu"} if name == "t5" else {})
    model, inputs = families.ours(name, module, devices(2), dtype=dtype), families.batch(name)
    for key, weight in model.state_dict().items():
        is_large = weight.ndim == 2 and "bias" not in key
        np.testing.assert_array_equal(
            weight, rounded(module.state_dict()[key].numpy(), dtype if is_large else "float32")
        )
    tolerance = 1e-4 if devices(1) == ["cpu"] else TOLERANCE[dtype]
    families.assert_same_outputs(name, model, with_our_weights(module, model), tolerance)
    found, expected = models.step(settle(model, inputs), inputs), reference.step(module, inputs)
    assert found[0] == pytest.approx(expected[0], rel=tolerance)
    assert relative_error(flat(found[1]), flat(expected[1])) < 3 * tolerance


@pytest.mark.parametrize("quantize", [None, "nf4"])
@pytest.mark.parametrize("name", ["bart", "llama 3"])
def test_bfloat16_matmuls_on_a_cpu_are_as_close_as_a_gpus(name, quantize):
    module, inputs = families.module(name), families.batch(name)
    options = {"dtype": "bfloat16", "quantize": quantize, "bfloat16_matmuls": True}
    model = families.ours(name, module, ["cpu"], **options)
    families.assert_same_outputs(
        name, model, with_our_weights(module, model), TOLERANCE["bfloat16"]
    )
    if not quantize:
        found, expected = models.step(model, inputs), reference.step(module, inputs)
        assert relative_error(flat(found[1]), flat(expected[1])) < 3 * TOLERANCE["bfloat16"]


@pytest.mark.parametrize("name", ["t5", "bart", "llama 3"])
def test_gpus_and_cpus_together_with_lora(gpus, name):
    listed, inputs = [gpus(1)[0], "cpu", gpus(2)[1]], families.batch(name)
    found, expected = (
        families.ours(name, families.module(name), each, dtype="float16", device_map="even")
        .add_lora(target_modules="all-linear", lora_dropout=0.1)
        .unfreeze()
        for each in (listed, ["cpu"])
    )
    steps = [
        models.step(settle(model, inputs).train(seed=0), inputs) for model in (found, expected)
    ]
    assert relative_error(flat(steps[0][1]), flat(steps[1][1])) < 0.03


@pytest.mark.parametrize("name", ["t5", "llama 3"])
def test_generation_from_16_bit_weights_and_caches(devices, name):
    module, prompt = families.module(name), families.batch(name)["input_ids"][:1, :6]
    model = families.ours(name, module, devices(2), dtype="float16")
    settings = {"max_new_tokens": 5, "num_beams": 2, "pad_token_id": 1}
    expected = with_our_weights(module, model).generate(torch.from_numpy(prompt), **settings)
    assert model.generate(prompt, **settings).tolist() == expected.tolist()


def test_the_weights_take_half_the_memory(devices):
    settings = models.config(d_model=256)
    whole, half = (
        sum(bs.init(settings, dtype=dtype).spread_on_devices(devices(1)).peak_bytes().values())
        for dtype in ("float32", torch.bfloat16)
    )
    assert 0.5 < half / whole < 0.54


def test_updates_too_small_for_16_bits_add_up_in_the_masters(devices):
    inputs = models.batch()
    model = models.tiny(devices(3), dtype="bfloat16")
    start, gradient = model.state_dict(), models.step(model, inputs)[1]
    optimizer = bs.SGD(model, lr=1e-3)
    for _ in range(10):
        optimizer.step()
    name = "shared.weight"
    assert np.mean(rounded(start[name] - 1e-3 * gradient[name], "bfloat16") == start[name]) > 0.98
    assert relative_error(start[name] - model.state_dict()[name], 1e-2 * gradient[name]) < 0.02

    # Every copy on every device is the rounded master, also after a move.
    for listed in (devices(3), devices(2)):
        fresh = bs.spread_on_devices(
            model.state_dict(), listed, config=models.config(), dtype="bfloat16"
        )
        masters = model.state_dict()
        assert model(**inputs).logits.tolist() == fresh(**inputs).logits.tolist()
        assert models.same_bits(model.spread_on_devices(devices(2)).state_dict(), masters)


def test_masters_start_from_the_files_own_digits(devices, tmp_path):
    def masters(model):
        return settle(model, families.batch("gpt2")).state_dict()

    module = families.module("gpt2")
    module.save_pretrained(tmp_path)
    exact = {name: tensor.numpy() for name, tensor in module.state_dict().items()}
    model, other = (bs.spread_on_devices(tmp_path, devices(2), dtype="bfloat16") for _ in range(2))
    assert not models.same_bits(model.state_dict(), exact)
    assert models.same_bits(masters(model), exact)

    # A file that has been overwritten since loading is not trusted.
    before, path = other.state_dict(), tmp_path / "model.safetensors"
    path.write_bytes(bytes(path.stat().st_size // 2))
    assert models.same_bits(masters(other), before)


def overflowing_t5(scaled):
    """Its feed-forward layers give far more than 65,504, as published T5s' do."""
    settings = models.config("flan")
    tensors = models.weights(settings)
    for name, tensor in tensors.items():
        tensor *= scaled.get(name.split(".")[-2], 1)
    return settings, tensors


@pytest.mark.parametrize(
    "scaled", [{"wi_1": 300, "wo": 1000}, {"wi_0": 300, "wi_1": 300}], ids=["output", "inside"]
)
def test_t5_stays_finite_in_float16(devices, scaled):
    (settings, tensors), inputs = overflowing_t5(scaled), models.batch()
    module = reference.module(settings, tensors)
    states = reference.forward(module, inputs, output_hidden_states=True).encoder_hidden_states
    assert states[1].abs().max() > 2 * 65504
    expected = reference.step(module, inputs)

    model = bs.spread_on_devices(tensors, devices(2), config=settings, dtype="float16")
    found = models.step(settle(model, inputs), inputs)
    assert found[0] == pytest.approx(expected[0], rel=0.02)
    assert relative_error(flat(found[1]), flat(expected[1])) < 0.05


def test_it_is_the_float32_residual_that_keeps_t5_finite(gpus):
    (settings, tensors), inputs = overflowing_t5({"wi_1": 300, "wo": 1000}), models.batch()
    model = bs.spread_on_devices(tensors, gpus(2), config=settings, dtype="float16")
    ops = model.explain(inputs["input_ids"], labels=inputs["labels"])
    assert re.search(r"v\d+:float16, v\d+ = attention\(v\d+\S*:float16", ops)
    assert re.search(r"v\d+:float16 = linear\(v\d+:float16, w\d+:float16\)", ops)
    assert np.isfinite(float(model(**inputs).loss))
    model._state.update_options(half_precision_residual=True)
    assert not np.isfinite(float(model(**inputs).loss))


def test_an_overflow_skips_the_update_and_halves_the_scale_which_grows_again(gpus, monkeypatch):
    monkeypatch.setattr(loss_scale, "_GROWTH_INTERVAL", 2)
    model, inputs = models.tiny(gpus(2), dtype="float16"), models.batch()
    before, optimizer = model.state_dict(), bs.AdamW(model)
    assert model.loss_scale == 2**16
    model.forward_backward(**inputs, reduction="sum")
    with pytest.warns(bs.Warning, match="update was skipped, and the loss scale lowered to 32768"):
        optimizer.step()
    optimizer.zero_grad()
    assert (optimizer.steps, optimizer.skipped_steps) == (0, 1)
    assert models.same_bits(model.state_dict(), before)

    # Gradients that are kept across a change of the loss scale accumulate in their old scale.
    optimizer, quiet = bs.SGD(model, lr=0), {**inputs, "num_items_in_batch": 1000}
    once = models.step(model, quiet)[1]
    norms = [optimizer.step(), optimizer.step()]
    assert model.loss_scale == 2**16
    model.forward_backward(**quiet)
    assert relative_error(flat(model.grads()), 2 * flat(once)) < 1e-6
    assert norms == pytest.approx([np.linalg.norm(flat(once))] * 2, rel=1e-5)


def test_auto_is_the_checkpoints_own_type(tmp_path):
    module = families.module("llama").bfloat16()
    module.save_pretrained(tmp_path)
    assert bs.load(tmp_path).dtype == "float32"
    assert bs.load(tmp_path, dtype="auto").dtype == "bfloat16"
    config = {**module.config.to_dict(), "dtype": None}
    assert bs.load(module.half().state_dict(), config=config, dtype="auto").dtype == "float16"


def test_a_weight_that_float16_cannot_hold_is_named():
    tensors = models.weights(models.config())
    tensors["shared.weight"][3, 4] = -70000
    with pytest.raises(ValueError, match="shared.weight holds -70000, which is too large"):
        bs.spread_on_devices(tensors, ["cpu"], config=models.config(), dtype=np.float16)


@pytest.mark.hub
def test_flan_t5_base_trains_in_16_bits_as_in_float32(request):
    """The simulated GPUs are too slow for it."""
    name, listed = (
        "google/flan-t5-base",
        bs.devices() if request.config.getoption("--gpu") else ["cpu"] * 2,
    )
    models.from_hub(name)
    inputs = bs.load_tokenizer(name)(
        ["Translate to German: The house is wonderful.", "What is the capital of France?"],
        text_target=["Das Haus ist ganz wunderbar.", "It is the city of Paris."],
    )

    def losses(dtype):
        with bs.spread_on_devices(name, listed, dtype=dtype) as model:
            optimizer = bs.Adafactor(model, 5e-5, scale_parameter=False, relative_step=False)
            by_step = {}
            while optimizer.steps < 4 and optimizer.skipped_steps < 16:
                by_step[optimizer.steps] = float(model.forward_backward(**inputs).loss)
                with skipping_quietly():
                    optimizer.step()
                optimizer.zero_grad()
            return list(by_step.values())

    expected = losses("float32")
    assert expected[-1] < 0.9 * expected[0]
    for dtype in HALF_DTYPES:
        assert losses(dtype) == pytest.approx(expected, rel=0.02)
