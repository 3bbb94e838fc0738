"""An optimizer's state and a weight's quantization state move with the weight."""

import functools

import pytest
import torch
from transformers import AutoModelForCausalLM

import blockspread as bs
from blockspread.torch import _transfer
from support import architectures, homemade, large_models  # noqa: F401

FORWARDS, BACKWARDS = {0: [0, 1], 1: [2, 3]}, {1: [0, 1], 0: [2, 3]}


def update(module, optimizer):
    module(**architectures.batch("llama")).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def devices_of(module, optimizer):
    state = [tensor for own in optimizer.state.values() for tensor in own.values()]
    gradients = [weight.grad for weight in module.parameters()]
    return [tensor.device for tensor in (*module.parameters(), *gradients, *state)]


@pytest.mark.parametrize(
    "make", [torch.optim.AdamW, functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9)]
)
def test_training_goes_on_after_spreading_again_and_gathering(apart, make):
    module, plain = architectures.module("llama"), architectures.module("llama")
    optimizer, reference = make(module.parameters()), make(plain.parameters())
    for device_map in (FORWARDS, BACKWARDS):
        bs.spread_on_devices(module, apart(2), device_map=device_map, optimizer=optimizer)
        update(module, optimizer)
    update(bs.gather(module, "cpu", optimizer=[optimizer]), optimizer)
    for _ in range(3):
        update(plain, reference)
    torch.testing.assert_close(
        module.state_dict(), plain.state_dict(), check_device=False, atol=1e-4, rtol=0
    )


def test_a_failure_in_the_optimizers_state_moves_everything_back(apart, monkeypatch):
    module = bs.spread_on_devices(architectures.module("llama"), apart(2), device_map=FORWARDS)
    optimizer = torch.optim.AdamW(module.parameters())
    module(**architectures.batch("llama")).loss.backward()
    optimizer.step()
    before, plan, copy = devices_of(module, optimizer), bs.torch.get_plan(module), _transfer.copy
    last = optimizer.state[module.lm_head.weight]["exp_avg_sq"]

    def failing(tensor, *arguments):
        if tensor is last:
            raise torch.OutOfMemoryError
        return copy(tensor, *arguments)

    monkeypatch.setattr(_transfer, "copy", failing)
    with pytest.raises(torch.OutOfMemoryError):
        bs.spread_on_devices(module, apart(2), device_map=BACKWARDS, optimizer=optimizer)
    assert devices_of(module, optimizer) == before
    assert bs.torch.get_plan(module) is plan
    update(module, optimizer)


def test_a_wrong_optimizer_is_refused():
    module = homemade.sequential()
    with pytest.raises(TypeError, match="must be a torch.optim.Optimizer"):
        bs.gather(module, optimizer="adamw")
    with pytest.raises(ValueError, match="none of this module's parameters"):
        bs.gather(module, optimizer=torch.optim.SGD(homemade.sequential().parameters()))


def quantized_parts(layer):
    """The weight, and every tensor that bitsandbytes keeps beside it."""
    state = getattr(layer.weight, "quant_state", None)
    holders = [layer.weight, getattr(layer, "state", None), state, state and state.state2]
    values = (value for holder in holders if holder is not None for value in vars(holder).values())
    return [layer.weight, *(value for value in values if isinstance(value, torch.Tensor))]


@pytest.fixture
def folder(tmp_path):
    pytest.importorskip("bitsandbytes")
    architectures.module(
        "llama", hidden_size=64, intermediate_size=128, head_dim=32, num_key_value_heads=2
    ).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize("quantize", ["nf4", "int8"])
def test_quantization_state_moves_with_its_weight(apart, folder, quantize):
    plain, module = (
        bs.gather(
            bs.torch.from_pretrained(AutoModelForCausalLM, folder, ["cpu"], quantize=quantize)
        ).train()
        for _ in range(2)
    )
    inputs = architectures.batch("llama")
    expected = plain(**inputs).logits
    moves = [
        functools.partial(bs.spread_on_devices, devices=apart(2), device_map=BACKWARDS),
        functools.partial(bs.spread_on_devices, devices=apart(2), device_map=FORWARDS),
        bs.gather,
    ]
    for move in moves:
        move(module)
        for block in module.model.layers:
            parts = quantized_parts(block.mlp.up_proj)
            assert len(parts) > 2
            assert {part.device for part in parts} == {block.input_layernorm.weight.device}
            assert len({part.data_ptr() for part in parts if part.numel() > 4000}) == 1
        torch.testing.assert_close(module(**inputs).logits, expected, check_device=False)


@pytest.mark.slow
@pytest.mark.parametrize("quantize", ["nf4", "int8"])
def test_a_quantized_model_is_planned_in_its_real_bytes(folder, quantize):
    model = bs.torch.from_pretrained(AutoModelForCausalLM, folder, ["cpu"] * 2, quantize=quantize)
    model.save_pretrained(folder / "quantized")
    again = bs.torch.from_pretrained(AutoModelForCausalLM, folder / "quantized", ["cpu"] * 2)
    tables = ("quant_map", "quant_state", "weight_format")
    held = sum(
        t.nbytes for name, t in model.state_dict().items() if not any(n in name for n in tables)
    )
    work = bs.Workload(optimizer=None)
    for plan in (*map(bs.torch.get_plan, (model, again)), bs.plan(model, ["cpu"], workload=work)):
        assert sum(plan.weight_bytes.values()) == pytest.approx(held, rel=0.005)
    ids = torch.tensor([[3, 4]])
    torch.testing.assert_close(again(ids).logits, model(ids).logits)
    with pytest.raises(ValueError, match="quantizes no weight on the host"):
        bs.plan(model, ["cpu"], offload="disk")
