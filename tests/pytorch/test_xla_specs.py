"""What `XlaFsdpTrainerMixin` decides without torch-xla. `make test-xla` runs the rest."""

import sys
import types

import pytest
import torch
import transformers
from torch import nn
from transformers.modeling_outputs import Seq2SeqLMOutput

import blockspread as bs
from blockspread.torch import _xla


@pytest.fixture
def t5():
    sizes = {"vocab_size": 64, "d_model": 16, "d_kv": 4, "d_ff": 32, "num_heads": 4}
    config = transformers.T5Config(**sizes, num_layers=2, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config)


def by_shape(specs):
    return [(tuple(tensor.shape), spec) for tensor, spec in specs]


def test_torch_xla_is_not_imported():
    assert bs.torch.shard_output is _xla.shard_output
    assert "torch_xla" not in sys.modules


@pytest.mark.parametrize("form", [lambda output: output, Seq2SeqLMOutput.to_tuple, dict])
def test_every_output_but_the_loss_is_sharded_by_rows(form):
    output = Seq2SeqLMOutput(
        loss=torch.ones(()),
        logits=torch.ones(8, 6, 64),
        decoder_attentions=(None, torch.ones(8, 4, 6, 6)),
    )
    assert by_shape(_xla.output_specs(form(output))) == [
        ((8, 6, 64), ("fsdp", None, None)),
        ((8, 4, 6, 6), ("fsdp", None, None, None)),
    ]


def test_what_has_no_batch_axis_is_passed_over():
    position_bias = torch.ones(1, 4, 6, 6)
    output = (None, 3, "text", position_bias, torch.ones(0, 2), [{"scores": torch.ones(8)}])
    assert by_shape(_xla.output_specs(output)) == [((8,), ("fsdp",))]
    assert _xla.output_specs(None) == []


def test_a_mesh_needs_an_fsdp_axis():
    with pytest.raises(ValueError, match=r"axis named 'fsdp', but has \('data',\)"):
        bs.torch.shard_output(torch.ones(8), types.SimpleNamespace(axis_names=("data",)))


def test_weights_are_sharded_along_their_longest_axis():
    layer = nn.Linear(8, 4)
    layer.scale = nn.Parameter(torch.ones(()))
    assert by_shape(_xla.weight_specs(layer)) == [((4, 8), (None, "fsdp")), ((4,), ("fsdp",))]


def test_the_blocks_are_those_of_get_block_list(t5):
    blocks = [*t5.encoder.block, *t5.decoder.block]
    assert _xla.blocks_to_wrap(t5, {"min_num_params": 0}) == bs.get_block_list(t5) == blocks


def test_the_blocks_of_a_plain_module_are_found():
    stack = nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 2, 8), 3)
    assert _xla.blocks_to_wrap(stack, {}) == list(stack.layers)
    assert _xla.blocks_to_wrap(nn.Linear(2, 2), {}) == []


def test_named_classes_replace_the_blocks(t5):
    blocks = _xla.blocks_to_wrap(t5, {"transformer_layer_cls_to_wrap": ["T5LayerFF"]})
    assert blocks == [block.layer[-1] for block in bs.get_block_list(t5)]
    with pytest.raises(ValueError, match="has 'T5Blok'.* Did you mean 'T5Block'"):
        _xla.blocks_to_wrap(t5, {"transformer_layer_cls_to_wrap": ["T5Blok"]})


def test_moving_keeps_tied_weights_tied(t5):
    """The meta device replaces parameters, as an XLA device does."""
    names = [name for name, _ in t5.named_parameters()]
    _xla.move_keeping_ties(t5, torch.device("meta"))
    assert [name for name, weight in t5.named_parameters() if weight.is_meta] == names
    assert t5.lm_head.weight is t5.shared.weight


def test_only_calls_that_can_be_recomputed_are_checkpointed():
    block, hidden = nn.Identity(), torch.ones(2, 2)
    _xla.check_recomputable(block, (hidden,), {"cache": None}, (hidden, None, hidden))
    for output in ({"hidden": hidden}, [hidden], (hidden, (hidden,))):
        with pytest.raises(ValueError, match="Identity, which returns neither"):
            _xla.check_recomputable(block, (hidden,), {}, output)
    with pytest.raises(ValueError, match="append to its cache twice"):
        _xla.check_recomputable(block, (hidden,), {"cache": transformers.DynamicCache()}, hidden)


def test_without_xla_the_mixin_changes_nothing(t5, tmp_path):
    class Trainer(bs.torch.XlaFsdpTrainerMixin, transformers.Trainer):
        pass

    args = transformers.TrainingArguments(
        str(tmp_path), max_steps=1, use_cpu=True, save_strategy="no", report_to=[]
    )
    stock = transformers.Trainer.get_optimizer_cls_and_kwargs(args)
    assert Trainer.get_optimizer_cls_and_kwargs(args) == stock
    data = [{"input_ids": [3, 4, 1], "labels": [5, 1]}]
    assert Trainer(model=t5, args=args, train_dataset=data).train().global_step == 1
    assert not t5._forward_hooks
