"""Everything that worked on a PyTorch module still works after it is spread."""

import copy
import functools
import inspect
import io

import accelerate
import numpy as np
import peft
import pytest
import torch
import transformers

import blockspread as bs
from blockspread.torch import _transfer
from support import architectures, families, homemade, processes
from support.architectures import pipelined_step, plain_step
from support.models import assert_step_matches

pytestmark = pytest.mark.filterwarnings("ignore:::peft")


def pair(name, devices, **changes):
    placed = bs.spread_on_devices(architectures.module(name, **changes), devices, device_map="even")
    return placed, architectures.module(name, **changes), architectures.batch(name)


def assert_same_weights(found, expected, tolerance=1e-5):
    assert found.state_dict().keys() == expected.state_dict().keys()
    for name, weight in expected.state_dict().items():
        np.testing.assert_allclose(
            found.state_dict()[name].cpu(), weight.cpu(), atol=tolerance, err_msg=name
        )


@pytest.mark.slow
def test_inputs_from_anywhere_and_the_loss_on_the_first_device(apart):
    module, plain, inputs = pair("llama", apart(2))
    expected = plain_step(plain, {**inputs, "num_items_in_batch": 50})
    first, last = (block.mlp.up_proj.weight.device for block in module.model.layers[::3])
    for place in (lambda t: t.numpy(), lambda t: t.to(first), lambda t: t.to(last)):
        given = {k: place(v) for k, v in {**inputs, "num_items_in_batch": torch.tensor(50)}.items()}
        assert_step_matches(plain_step(module, given), expected)
        assert_step_matches(pipelined_step(module, given), expected)
        assert (
            bs.forward(module, **given).loss.device
            == bs.forward_backward(module, **given).loss.device
            == first
        )
        module.zero_grad()

    bs.spread_on_devices(module, apart(2), device_map={0: [0], 1: [1, 2, 3]}, output_device="last")
    output = module(**inputs)
    assert (output.loss.device, output.logits.device) == (first, last)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_tensor_that_several_blocks_read_moves_once(apart, mode, monkeypatch):
    module, inputs = architectures.module("t5", num_decoder_layers=4), architectures.batch("t5")
    bs.spread_on_devices(module, apart(2), device_map={"encoder": 0, "decoder": 1})
    inputs["labels"], moved, original = inputs["labels"][:, :5].contiguous(), [], _transfer.copy
    monkeypatch.setattr(
        _transfer, "copy", lambda t, *rest: moved.append((t.shape, rest[0])) or original(t, *rest)
    )
    with mode():
        module(**inputs)
    assert moved.count(((5, 14, 16), module.decoder.final_layer_norm.weight.device)) == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_tensor_that_has_changed_moves_again(apart, mode):
    class Changing(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = homemade.sequential(3)[1:4]

        def forward(self, x):
            total = self.blocks[1](x)
            x[0].mul_(2)
            return total + self.blocks[2](x)

    module = bs.spread_on_devices(Changing(), apart(2), device_map={0: [0], 1: [1, 2]})
    with mode():
        torch.testing.assert_close(module(torch.ones(2, 8)).cpu(), Changing()(torch.ones(2, 8)))


@pytest.mark.parametrize("name", ["t5", "bart", "gpt2", "llama"])
def test_generate(apart, name):
    module, plain, inputs = pair(name, apart(3))
    inputs = {key: inputs[key].flip(1) for key in ("input_ids", "attention_mask")}
    for beams in (1, 4):
        settings = {"num_beams": beams, "max_new_tokens": 3, "min_new_tokens": 3}
        found = module.generate(**{key: value.numpy() for key, value in inputs.items()}, **settings)
        assert found.tolist() == plain.generate(**inputs, **settings).tolist()


def test_a_tied_head_on_the_last_device_with_clipping_and_saving(apart, tmp_path):
    module, plain, inputs = pair("t5", apart(3))
    optimizers = [
        torch.optim.AdamW(each.parameters(), lr=0.01, eps=1e-4) for each in (module, plain)
    ]
    bs.spread_on_devices(
        module,
        apart(3),
        device_map={
            "shared": 0,
            "encoder.block.0": 0,
            "encoder.block.1": 1,
            "decoder.block": 2,
            "lm_head": 2,
        },
    )
    for step in range(5):
        bs.forward_backward(module, **inputs) if step % 2 else module(**inputs).loss.backward()
        plain(**inputs).loss.backward()
        norms = [
            torch.nn.utils.clip_grad_norm_(each.parameters(), 0.1).item()
            for each in (module, plain)
        ]
        assert norms[0] == pytest.approx(norms[1], rel=1e-4)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert module.lm_head.weight is module.shared.weight
    module.save_pretrained(tmp_path)
    assert_same_weights(type(module).from_pretrained(tmp_path), plain, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_dropout(apart, reentrant):
    module, _, inputs = pair("t5", apart(3), dropout_rate=0.1)
    inputs["use_cache"] = False

    def steps(seed=0):
        torch.manual_seed(seed)
        return pipelined_step(module.train(), inputs, micro_batches=4)

    expected = steps()
    assert steps(1)[0] != expected[0]
    torch.manual_seed(0)
    expected_plain = plain_step(module, inputs)
    module.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_step_matches(steps(), expected)
    torch.manual_seed(0)
    assert_step_matches(plain_step(module, inputs), expected_plain)


def test_autocast(apart):
    module, plain, inputs = pair("llama", apart(2))
    seen, kind = [], module.model.layers[0].mlp.up_proj.weight.device.type
    module.model.layers[0].mlp.up_proj.register_forward_hook(lambda m, x, y: seen.append(y.dtype))
    with torch.autocast(kind, torch.bfloat16):
        losses = [step(module, inputs)[0] for step in (plain_step, pipelined_step)]
    assert set(seen) == {torch.bfloat16}
    assert losses == pytest.approx([plain_step(plain, inputs)[0]] * 2, rel=0.01)


def test_resizing(apart):
    module, plain, inputs = pair("llama", apart(2))
    bs.spread_on_devices(module, apart(2), device_map={0: [0, 1], 1: [2, 3]})
    for each in (module, plain):
        each.resize_token_embeddings(80, mean_resizing=False)
    plain.load_state_dict({name: weight.cpu() for name, weight in module.state_dict().items()})
    inputs["labels"][:, 1] = inputs["input_ids"][:, 1] = 79
    assert_step_matches(plain_step(module, inputs), plain_step(plain, inputs))
    assert_step_matches(pipelined_step(module, inputs), plain_step(plain, inputs))


def test_copies_are_independent_and_gather_undoes_everything():
    module, plain, inputs = pair("t5", ["cpu"] * 2)
    assert inspect.signature(module.forward) == inspect.signature(plain.forward)
    torch.save(module, file := io.BytesIO())
    copies = [copy.deepcopy(module), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    module.shared.weight.data.zero_()
    for each in copies:
        assert_step_matches(pipelined_step(each, inputs), plain_step(plain, inputs))

    module.generate(inputs["input_ids"], max_new_tokens=1)
    assert bs.gather(module, "cpu") is module
    for ours, theirs in zip(module.modules(), plain.modules(), strict=True):
        assert {
            key for key in vars(ours).keys() - vars(theirs).keys() if "capturing" not in key
        } == set()


def test_moving_and_gathering_take_gradients_along(apart):
    module, plain, inputs = pair("bart", apart(3))
    loss = module(**inputs).loss
    loss.backward()
    bs.spread_on_devices(module, apart(2)[::-1], device_map={0: [0], 1: [1]})
    assert all(p.grad.device == p.device for p in module.parameters())
    bs.gather(module, "cpu")
    assert len({tensor.device for tensor in module.state_dict().values()}) == 1
    assert_step_matches((loss.item(), architectures.gradients(module)), plain_step(plain, inputs))


def test_a_model_that_accelerate_has_dispatched():
    module, inputs = architectures.module("llama"), architectures.batch("llama")
    expected = plain_step(module, inputs)
    accelerate.dispatch_model(module, {"model": "cpu", "lm_head": "cpu"}, force_hooks=True)
    bs.spread_on_devices(module, ["cpu"] * 2)
    assert not any(hasattr(each, "_hf_hook") for each in module.modules())
    assert_step_matches(pipelined_step(module, inputs), expected)


@pytest.mark.parametrize("order", ["before", "after"])
def test_peft(apart, order):
    def adapt(model):
        config = peft.LoraConfig(
            task_type="CAUSAL_LM", init_lora_weights=False, modules_to_save=["lm_head"]
        )
        return peft.get_peft_model(model, config).eval()

    def spread(model):
        return bs.spread_on_devices(model, apart(2), device_map={0: [0, 1], 1: [2, 3]})

    plain, inputs = adapt(architectures.module("llama")), architectures.batch("llama")
    module = architectures.module("llama")
    module = spread(adapt(module)) if order == "before" else adapt(spread(module))
    module.load_state_dict(plain.state_dict())
    for block in bs.get_block_list(module):
        assert len({parameter.device for parameter in block.parameters()}) == 1
    assert len(set(module.hf_device_map.values())) == 2
    assert_step_matches(plain_step(module, inputs), plain_step(plain, inputs))
    assert_step_matches(pipelined_step(module, inputs), plain_step(plain, inputs))
    assert_same_weights(module.merge_and_unload(), plain.merge_and_unload())


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("t5", {"shared.weight"}),
        ("gpt2", {"transformer.wte.weight", "transformer.wpe.weight"}),
        (
            "bart",
            {
                "model.shared.weight",
                *(f"model.{s}coder.embed_positions.weight" for s in ("en", "de")),
            },
        ),
        ("vit", {"vit.embeddings.position_embeddings"}),
    ],
)
def test_freeze_embeds(name, expected):
    module = bs.freeze_embeds(bs.spread_on_devices(architectures.module(name), ["cpu"] * 2))
    trained_names = pipelined_step(module, architectures.batch(name))[1].keys()
    assert dict(module.named_parameters()).keys() - trained_names == expected


@pytest.mark.parametrize("name", ["t5", "gpt2", "bart", "llama 3", "t5 encoder", "t5 tagger"])
def test_a_module_becomes_a_native_model(name):
    module = families.module(name)
    if name == "gpt2":
        module.generation_config.num_beams = 3
    model = bs.load(bs.spread_on_devices(module, ["cpu"] * 2)).spread_on_devices(["cpu"])
    families.assert_same_outputs(name, model, module)
    assert (model.generation_config.get("num_beams") == 3) == (name == "gpt2")


def test_other_modules_cannot_become_native_models():
    config = architectures.module("gpt2").config
    for module, message in [
        (homemade.sequential(), "Sequential is not a transformers model"),
        (architectures.module("vit"), "has the model_type 'vit'"),
        (transformers.GPT2ForQuestionAnswering(config), "no head like GPT2ForQuestion"),
        (peft.get_peft_model(architectures.module("gpt2"), peft.LoraConfig()), "has PEFT's layers"),
    ]:
        with pytest.raises(bs.CheckpointError, match=message):
            bs.load(module)


def test_importing_blockspread_does_not_import_pytorch():
    assert processes.script("import sys, blockspread; print('torch' in sys.modules)") == "False"


def test_another_librarys_wrapper_outlives_spreading_again_and_gathering(apart):
    """As accelerate wraps `forward` for mixed precision."""
    module, x = bs.spread_on_devices(homemade.sequential(), apart(2)), torch.ones(3, 5)
    expected, inner = homemade.sequential()(x), module.forward
    module.forward = functools.wraps(inner)(lambda *arguments: -inner(*arguments))
    torch.testing.assert_close(bs.spread_on_devices(module, apart(3))(x).cpu(), -expected)
    torch.testing.assert_close(bs.gather(module, "cpu")(x).cpu(), -expected)
