"""Weights that were saved through PyTorch's wrappers load, and other names get a short error."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper

import blockspread as bs
from support import families, models
from support.adapters import adapted, base


def compiled_and_checkpointed(module):
    blocks = module.model.layers
    blocks[0] = torch.compile(blocks[0])
    blocks[1] = checkpoint_wrapper.checkpoint_wrapper(blocks[1])
    return dict(torch.nn.DataParallel(torch.compile(module)).named_parameters())


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "_orig_mod.module."])
@pytest.mark.parametrize("name", ["gpt2", "t5", "mixtral"])
def test_a_wrappers_prefix_is_dropped(name, prefix, tmp_path):
    module = families.module(name)
    module.config.save_pretrained(tmp_path)
    tensors = {prefix + key: tensor for key, tensor in module.state_dict().items()}
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    model = bs.spread_on_devices(tmp_path, ["cpu"], task=families.task_of(name))
    assert models.same_bits(model.state_dict(), families.used_weights(module))


@pytest.mark.slow
def test_wrappers_inside_the_model_are_dropped_too():
    module = families.module("llama")
    expected = families.used_weights(module)
    tensors = {key: each.detach() for key, each in compiled_and_checkpointed(module).items()}
    assert any("._checkpoint_wrapped_module." in key for key in tensors)
    model = bs.spread_on_devices(tensors, ["cpu"], config=module.config)
    assert models.same_bits(model.state_dict(), expected)


@pytest.mark.filterwarnings("ignore:::peft")
def test_an_adapter_saved_through_a_wrapper(tmp_path):
    peer, path = adapted("llama", tmp_path), tmp_path / "adapter_model.safetensors"
    save_file({f"module.{key}": each.clone() for key, each in load_file(path).items()}, path)
    families.assert_same_outputs("llama", base("llama", ["cpu"]).load_adapter(tmp_path), peer)


def test_another_prefix_is_named_in_a_short_error():
    module = families.module("t5", num_layers=12)
    tensors = {f"lit.net.{key}": tensor for key, tensor in module.state_dict().items()}
    with pytest.raises(
        bs.CheckpointError, match=r"names start with 'lit\.net\.'; remove"
    ) as caught:
        bs.load(tensors, config=module.config)
    assert len(str(caught.value)) < 600
    bs.load({key.removeprefix("lit.net."): at for key, at in tensors.items()}, config=module.config)
