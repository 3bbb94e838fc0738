"""Two devices can share a head by tokens, and train as one device does."""

import numpy as np
import pytest
import transformers

import blockspread as bs
from support import models

SIZES = {"vocab_size": 53, "num_hidden_layers": 2, "hidden_size": 16, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 24}
CONFIGS = {
    "untied": {"model_type": "llama", **SIZES},
    "tied and capped": {"model_type": "gemma2", "num_key_value_heads": 1, "head_dim": 8, **SIZES},
    "biased": {"model_type": "bert", "architectures": ["BertForMaskedLM"], **SIZES},
    "encoder-decoder": models.config(vocab_size=53),
}
CPUS = ["cpu", "cpu"]


def batch(name, lengths=(9, 2, 14, 3, 6)):
    inputs = models.batch(lengths, lengths[::-1], vocab_size=53)
    if name != "encoder-decoder":
        inputs["labels"] = np.where(inputs["attention_mask"], inputs["input_ids"], -100)
    return inputs


def sharing(model, eighths):
    """The first device has all but the head, and some eighths of that."""
    head = model._state.definition.graph.units()[-1][0]
    return {"": 0, head: 1} | {f"{head}.part.{part}": 0 for part in range(eighths)}


def pair(name, devices=CPUS, eighths=3, dtype="float32", **options):
    """The model with a shared head, and the same model on one of the devices."""
    shared, alone = (bs.init(CONFIGS[name], dtype=dtype) for _ in range(2))
    shared.spread_on_devices(devices, device_map=sharing(shared, eighths), **options)
    return shared.train(seed=0), alone.spread_on_devices(devices[:1]).train(seed=0)


def assert_alike(shared, alone, inputs, **options):
    found, expected = models.step(shared, inputs, **options), models.step(alone, inputs)
    models.assert_step_matches(found, expected)


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("eighths", [1, 3, 7])
def test_every_schedule_gives_one_devices_loss_and_gradients(name, eighths):
    """Some micro-batches have so few tokens that the first device gets none of them."""
    shared, alone = pair(name, eighths=eighths)
    assert f"on tokens 0/8 to {eighths}/8" in shared.explain(**batch(name))
    for schedule, count in ("naive", 1), ("gpipe", 2), ("1f1b", 5), ("zero-bubble", 5):
        assert_alike(shared, alone, batch(name), schedule=schedule, micro_batches=count)


def test_a_device_that_gets_no_token_in_a_step_adds_no_gradient():
    shared, alone = pair("untied", eighths=1)
    for lengths in (14, 14), (3,):
        assert_alike(shared, alone, batch("untied", lengths))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.gradient_checkpointing_enable(),
        lambda model: model.add_lora(r=2),
        lambda model: model.add_lora(r=2).resize_token_embeddings(56),
        lambda model: model.freeze("model.*"),
    ],
    ids=["recomputation", "lora", "new tokens", "only the head trained"],
)
def test_a_changed_model(change):
    shared, alone = pair("untied")
    change(shared), change(alone)
    assert_alike(shared, alone, batch("untied"), micro_batches=3)


@pytest.mark.parametrize(
    ("kinds", "dtype", "tolerance"),
    [
        ("cuda cuda", "float32", 1e-4),
        ("cuda cuda", "bfloat16", 3e-2),
        ("cpu cuda", "bfloat16", 3e-2),
    ],
)
def test_updates_on_gpus(gpus, kinds, dtype, tolerance):
    devices = [
        gpu if kind == "cuda" else kind for kind, gpu in zip(kinds.split(), gpus(2), strict=True)
    ]
    name, curves = "tied and capped", []
    for model in pair(name, devices, dtype=dtype):
        optimizer, curve = bs.SGD(model, lr=0.3), []
        for _ in range(3):
            curve.append(float(model.forward_backward(**batch(name), micro_batches=2).loss))
            curve.append(optimizer.step())
            optimizer.zero_grad()
        curves.append(curve)
    np.testing.assert_allclose(*curves, rtol=tolerance)


def test_forward_and_generation_use_the_heads_own_device():
    shared, alone = (model.eval() for model in pair("untied"))
    ids = batch("untied")["input_ids"][:1, :4]
    np.testing.assert_allclose(shared(ids).logits, alone(ids).logits, atol=1e-5)
    tokens = [np.asarray(model.generate(ids, max_new_tokens=3)) for model in (shared, alone)]
    np.testing.assert_array_equal(*tokens)


def test_the_plan_counts_the_copy_and_its_map_can_be_passed_back():
    shared, _ = pair("untied", workload=bs.Workload(4, 12))
    shared.forward_backward(**batch("untied", [12] * 4))
    bs.AdamW(shared).step()
    assert shared.peak_bytes() == shared.plan.peak_bytes
    assert [name for name in shared.device_map if ".part." in name] == [
        f"lm_head.part.{part}" for part in range(3)
    ]
    again = bs.init(CONFIGS["untied"]).spread_on_devices(CPUS, device_map=shared.device_map)
    assert again.device_map == shared.device_map


def test_transformers_names_and_modules_do_without_the_parts():
    shared, _ = pair("untied")
    module = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
    assert {*shared.hf_device_map} <= {*dict(module.named_modules())}
    bs.spread_on_devices(module, CPUS, device_map=shared.device_map)
    assert module.hf_device_map["lm_head"] == shared.device_map["lm_head"] == "cpu:1"


def test_a_part_on_a_third_device_is_refused():
    device_map = {"": 0, "lm_head": 1, "lm_head.part.0": 2}
    with pytest.raises(bs.PlacementError, match=r"put lm_head\.part\.0 on the device of lm_head"):
        bs.init(CONFIGS["untied"]).spread_on_devices(["cpu"] * 3, device_map=device_map)


def test_the_search_shares_only_a_head_that_is_more_than_a_devices_share():
    """The head is 36% of the FLOPs: more than a fair share of four devices, but not of two."""
    config = {"model_type": "gpt2", "n_layer": 8, "n_embd": 512, "n_head": 8, "vocab_size": 30000}
    options = {"max_memory": "8GiB", "workload": bs.Workload(32, 256)}
    two, four = (bs.plan(config, ["cpu"] * count, **options) for count in (2, 4))
    assert "lm_head.part.0" not in two.device_map
    assert four.device_map["lm_head.part.0"] != four.device_map["lm_head"]
    assert max(four.time_share.values()) < 0.28
