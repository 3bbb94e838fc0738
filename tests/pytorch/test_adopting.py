"""A model that was loaded with a device map is spread where it lies."""

import io

import accelerate
import pytest
import torch
from transformers import AutoModelForCausalLM

import blockspread as bs
from blockspread.torch import _offloading
from support import architectures, strict
from support.architectures import pipelined_step, plain_step
from support.models import assert_step_matches

LAYERS = [f"model.layers.{index}" for index in range(4)]
PARTS = ["self_attn", "input_layernorm", "post_attention_layernorm", "mlp"]


@pytest.fixture
def two_devices():
    """Only in the strict mode can accelerate put weights on "cpu:N", as it would on GPUs."""
    with strict.separate_cpus():
        yield "cpu:0", "cpu:1"


def dispatched(device_map, name="llama"):
    return accelerate.dispatch_model(architectures.module(name), device_map)


def places(module):
    return {name: (weight.device, weight.data_ptr()) for name, weight in module.named_parameters()}


@pytest.mark.slow
def test_no_weight_moves_even_in_a_cut_block_and_the_step_is_pipelined(two_devices):
    first, second = two_devices
    device_map = {"model.embed_tokens": first, "model.rotary_emb": first, LAYERS[0]: first}
    device_map |= dict.fromkeys([*LAYERS[2:], "model.norm", "lm_head"], second)
    inside = [first, first, second, second]
    device_map |= {f"{LAYERS[1]}.{part}": at for part, at in zip(PARTS, inside, strict=True)}
    module, inputs = dispatched(device_map), architectures.batch("llama")
    before, expected = places(module), plain_step(architectures.module("llama"), inputs)
    with bs.trace() as trace:
        assert_step_matches(pipelined_step(module, inputs, micro_batches=2), expected)
    assert {event.device for event in trace.events} >= {first, second}
    assert not any(hasattr(each, "_hf_hook") for each in module.modules())

    bs.spread_on_devices(module, micro_batches=2)
    assert_step_matches(plain_step(module, inputs), expected)
    assert places(module) == before
    assert bs.torch.get_plan(module).device_map[LAYERS[2]] == second

    bs.gather(module)
    assert not any("forward" in vars(each) for each in module.modules())
    assert_step_matches(plain_step(module, inputs), expected)


def test_a_tied_head_runs_where_its_weight_is(two_devices):
    first, second = two_devices
    names = ["transformer.wte", "transformer.wpe", "transformer.h.0", "transformer.h.1", "lm_head"]
    rest = ["transformer.h.2", "transformer.h.3", "transformer.ln_f"]
    module = dispatched(dict.fromkeys(names, first) | dict.fromkeys(rest, second), "gpt2")
    inputs = architectures.batch("gpt2")
    bs.spread_on_devices(module, micro_batches=2)
    assert module.lm_head.weight is module.transformer.wte.weight
    assert_step_matches(
        plain_step(module, inputs), plain_step(architectures.module("gpt2"), inputs)
    )
    torch.save(module, io.BytesIO())


def test_asking_only_for_micro_batches_keeps_our_own_placement():
    module = bs.spread_on_devices(architectures.module("llama"), ["cpu"] * 3)
    plan = bs.torch.get_plan(module)
    assert bs.torch.get_plan(bs.spread_on_devices(module, micro_batches=2)) is plan


@pytest.fixture
def offloaded(tmp_path):
    architectures.module("llama").save_pretrained(tmp_path)
    resident = ["model.embed_tokens", "model.rotary_emb", *LAYERS[:2], "model.norm"]
    device_map = dict.fromkeys(resident, "cpu") | dict.fromkeys([*LAYERS[2:], "lm_head"], "disk")
    return AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device_map)


def test_offloaded_blocks_keep_their_hooks_and_calls_run_whole(offloaded):
    inputs, device_map, rows = architectures.batch("llama"), offloaded.hf_device_map, []
    offloaded.lm_head.register_forward_pre_hook(lambda _, given: rows.append(len(given[0])))
    for _ in range(2):
        with pytest.warns(bs.Warning, match="offloaded weights, so its batches run whole"):
            bs.spread_on_devices(offloaded, micro_batches=4)
    torch.testing.assert_close(
        offloaded(**inputs).logits, architectures.module("llama")(**inputs).logits
    )
    assert rows == [len(inputs["input_ids"])]
    assert offloaded.lm_head.weight.is_meta
    assert offloaded.hf_device_map == device_map
    assert bs.torch.get_plan(offloaded).modules["disk"] == [*LAYERS[2:], "lm_head"]


def test_an_offloaded_weight_is_not_trained_in_silence(offloaded):
    inputs, plain = architectures.batch("llama"), architectures.module("llama")
    bs.spread_on_devices(offloaded)
    with pytest.raises(ValueError, match="an offloaded weight cannot be trained"):
        offloaded(**inputs).loss.backward()
    for weight, other in zip(offloaded.parameters(), plain.parameters(), strict=True):
        weight.requires_grad = other.requires_grad = not weight.is_meta
    assert_step_matches(plain_step(offloaded, inputs), plain_step(plain, inputs))


@pytest.mark.parametrize("move", [bs.gather, lambda m: bs.spread_on_devices(m, ["cpu"] * 2)])
def test_an_offloaded_module_cannot_be_moved(offloaded, move):
    with pytest.raises(bs.PlacementError, match="offloaded.*with no devices or map"):
        move(offloaded)
    bs.spread_on_devices(offloaded)


@pytest.mark.parametrize("keeps_offload", [True, False])
def test_weights_that_accelerate_holds_on_the_host(keeps_offload):
    """A torch.device stands in for a GPU. `from_pretrained` unhooks a CPU that is to compute."""
    on_host = ["transformer.wte", "transformer.wpe", "transformer.h.0", "lm_head"]
    others = ["transformer.h.1", "transformer.h.2", "transformer.h.3", "transformer.ln_f"]
    device_map = dict.fromkeys(on_host, "cpu") | dict.fromkeys(others, torch.device("cpu"))
    module, inputs = dispatched(device_map, "gpt2"), architectures.batch("gpt2")
    _offloading.remove_hooks(module, keeps_offload=keeps_offload)
    plan = bs.torch.get_plan(bs.spread_on_devices(module))
    assert keeps_offload or module.lm_head.weight is module.transformer.wte.weight
    assert module.lm_head.weight.is_meta == keeps_offload
    assert plan.modules.get("cpu", []) == on_host * keeps_offload
    torch.testing.assert_close(module(**inputs).loss, architectures.module("gpt2")(**inputs).loss)


def test_a_module_that_is_wholly_offloaded_and_has_no_map():
    module, inputs = architectures.module("llama"), architectures.batch("llama")
    expected = module(**inputs).loss
    accelerate.cpu_offload(module, torch.device("cpu"))
    torch.testing.assert_close(bs.forward(module, **inputs).loss, expected)
    assert module.hf_device_map["lm_head"] == "cpu"


def test_a_step_over_frozen_offloaded_weights_runs_whole(offloaded):
    inputs, plain = architectures.batch("llama"), architectures.module("llama")
    for weight, other in zip(offloaded.parameters(), plain.parameters(), strict=True):
        weight.requires_grad = other.requires_grad = not weight.is_meta
    with pytest.warns(bs.Warning, match="runs whole.*offloaded weights"):
        found = pipelined_step(offloaded, inputs, micro_batches=4)
    assert_step_matches(found, plain_step(plain, inputs))
