"""QLoRA equals PEFT on the float model that holds bitsandbytes' decoded weights."""

import numpy as np
import peft
import pytest
import torch

import blockspread as bs
from support import families, models, quantized, reference
from support.adapters import plain_names
from support.effort import THOROUGH
from support.models import assert_step_matches

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
KINDS = ["t5", "gpt2", "gemma3", "gpt_neox", "mixtral", "bert classifier"]
NAMES = [n for n in families.FAMILIES if families.task_of(n) != "encoder"] if THOROUGH else KINDS
# The weights that share a GEMM differ in type.
MIXED = {"*": "nf4", "lm_head": "int8", "*.k_proj": "int8", "*.gate_proj": None}


def tuned(name, devices, folder, quantize="nf4", changes=None, **options):
    """Our model with a trained adapter, and PEFT's with the same adapter."""
    base = families.module(name, **changes or {})
    model = families.ours(name, base, devices, quantize=quantize, **options)
    model.add_lora(r=2, lora_alpha=5, target_modules="all-linear")
    families.train(name, model, bs.AdamW(model, lr=0.05), [0])
    model.save_adapter(folder)
    decoded = families.module(name, **changes or {})
    if quantized.bnb:
        quantized.rounded_like(decoded, model.quantization)
    else:  # test_weights.py shows that these are the same weights
        own = model.state_dict()
        quantized.holding(decoded, {key: torch.from_numpy(own[key]) for key in model.quantization})
    return model, peft.PeftModel.from_pretrained(decoded, folder, is_trainable=True).eval()


def assert_same_step(name, model, peer, **options):
    inputs = families.batch(name, seed=1)
    expected = plain_names(reference.step(peer, inputs), peer)
    assert_step_matches(models.step(model, inputs, micro_batches=2, **options), expected)


@pytest.mark.parametrize("name", NAMES)
def test_logits_loss_and_gradients(name, devices, tmp_path):
    model, peer = tuned(name, devices(2), tmp_path)
    families.assert_same_outputs(name, model, peer)
    assert_same_step(name, model, peer)


@pytest.mark.parametrize("quantize", [{"*": "fp4"}, {"*": "int8"}, MIXED], ids=str)
@pytest.mark.parametrize("changes", [{}, quantized.WHOLE_BLOCKS], ids=["ragged", "whole"])
def test_every_type_with_the_embedding_and_the_head(quantize, changes, devices, tmp_path):
    model, peer = tuned("qwen2", devices(2), tmp_path, quantize, changes)
    families.assert_same_outputs("qwen2", model, peer)
    assert_same_step("qwen2", model, peer)
    prompt = np.array([[5, 9, 4, 11]])
    settings = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "num_beams": 2}
    expected = peer.generate(input_ids=torch.from_numpy(prompt), pad_token_id=0, **settings)
    np.testing.assert_array_equal(model.generate(prompt, **settings).numpy(), expected)


def test_every_schedule_with_recomputation_and_offload(devices, tmp_path):
    model, peer = tuned("qwen2", devices(2), tmp_path, MIXED, quantized.WHOLE_BLOCKS)
    for offload in (None, ["weights", "optimizer"]):
        model.spread_on_devices(devices(3), offload=offload)
        for schedule in ("naive", "gpipe", "1f1b", "zero-bubble"):
            assert_same_step("qwen2", model, peer, schedule=schedule)
        model.gradient_checkpointing_enable()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bits_are_as_near_as_with_float_weights(dtype, devices, tmp_path):
    model, _ = tuned("qwen2", devices(2), tmp_path, changes=quantized.WHOLE_BLOCKS, dtype=dtype)
    weights = {key: value for key, value in model.state_dict().items() if "lora_" not in key}

    def gradients(model):
        found = models.step(model, families.batch("qwen2"))[1]
        return np.concatenate([found[name].ravel() for name in sorted(found)])

    def of_floats(devices, dtype):
        floats = bs.spread_on_devices(weights, devices, config=model.config, dtype=dtype)
        return gradients(floats.load_adapter(tmp_path))

    exact = of_floats(devices(1), "float32")
    usual_error = models.relative_error(of_floats(devices(2), dtype), exact)
    assert models.relative_error(gradients(model), exact) < 1.5 * usual_error


def test_the_adapter_loads_over_bitsandbytes_own_model(tmp_path):
    model, _ = tuned("llama 3", ["cpu"], tmp_path / "adapter")
    families.module("llama 3").save_pretrained(tmp_path)
    base = quantized.load("llama 3", tmp_path, quantization_config=quantized.config("nf4"))
    for layer in base.modules():
        layer.support_avx512bf16_for_cpu = False  # that kernel rounds the activations
    peer = peft.PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True).eval()
    assert_same_step("llama 3", model, peer)


def test_saving_merges_exactly_and_merging_rounds_again(tmp_path):
    model, peer = tuned("gpt2", ["cpu"] * 2, tmp_path / "adapter")
    model.save_pretrained(tmp_path / "merged")
    saved = families.from_folder("gpt2", tmp_path / "merged")
    families.assert_same_outputs("gpt2", model, saved)

    with pytest.warns(bs.Warning, match="rounding it to 4 bits can undo"):
        bs.load(tmp_path / "merged", quantize="nf4")

    with pytest.warns(bs.Warning, match="merging must quantize .* again.*save_pretrained"):
        model.merge_adapter()
    assert not model.has_adapter
    families.assert_same_outputs("gpt2", model, quantized.rounded_like(saved, model.quantization))
    with pytest.raises(AssertionError):
        families.assert_same_outputs("gpt2", model, peer)


def test_a_quantized_weight_cannot_be_trained():
    model = families.ours("llama 3", families.module("llama 3"), ["cpu"], quantize={"*": "nf4"})
    inputs, refused = families.batch("llama 3"), "quantized, and so cannot be trained; "
    with pytest.raises(ValueError, match=f"{refused}call add_lora"):
        model.forward_backward(**inputs)
    with pytest.raises(ValueError, match=f"layers.1.mlp.down_proj.weight is {refused}"):
        model.unfreeze("*.1.mlp.down_proj")
    with pytest.raises(ValueError, match=f"{refused}leave them out of modules_to_save"):
        model.add_lora(modules_to_save=["o_proj"])

    model.freeze(model.quantization)
    decoded = quantized.rounded_like(families.module("llama 3"), model.quantization)
    loss, gradients = reference.step(decoded, inputs)
    floats = {name: each for name, each in gradients.items() if each.ndim == 1}
    assert_step_matches(models.step(model, inputs), (loss, floats))


def test_a_quantized_embedding_keeps_its_rows_when_it_is_resized():
    model = families.ours("llama 3", families.module("llama 3"), ["cpu"], quantize={"*": "int8"})
    before = model.state_dict()["model.embed_tokens.weight"]
    after = model.resize_token_embeddings(len(before) + 3).state_dict()["model.embed_tokens.weight"]
    np.testing.assert_allclose(after[:-3], before, 1e-6)
    np.testing.assert_allclose(after[-1], before.mean(axis=0), atol=1e-3)
