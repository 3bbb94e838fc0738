"""Each family's checkpoints load as they are published."""

import json
from types import MappingProxyType

import numpy as np
import pytest
import torch
import transformers

import blockspread as bs
from blockspread import _core
from blockspread._loading.family import read_config
from support import families, models, reference


def assert_same_model(source, module, **options):
    found = bs.spread_on_devices(source, ["cpu"], **options).state_dict()
    assert models.same_bits(found, families.used_weights(module))


@pytest.mark.parametrize("name", families.FAMILIES)
def test_a_saved_folder_tells_its_own_task(tmp_path, name):
    module = families.module(name)
    module.save_pretrained(tmp_path)
    assert_same_model(tmp_path, module)


@pytest.mark.parametrize(
    ("name", "prefix", "junk"),
    [
        ("gpt2", "transformer.", ["h.0.attn.bias", "h.1.attn.masked_bias"]),
        ("bart", "model.", ["encoder.version", "decoder.version"]),
        ("llama 3", "model.", ["layers.0.self_attn.rotary_emb.inv_freq"]),
    ],
)
def test_no_prefix_junk_and_a_tied_matrix_under_each_name_in_turn(name, prefix, junk):
    module = families.module(name)
    tensors = {key.removeprefix(prefix): tensor for key, tensor in module.state_dict().items()}
    tensors |= dict.fromkeys(junk, np.ones((1, 1, 2, 2), bool))
    embedding = tensors["lm_head.weight"]
    aliases = [
        key
        for key in tensors
        if key not in junk and tensors[key].data_ptr() == embedding.data_ptr()
    ]
    others = {key: tensor for key, tensor in tensors.items() if key not in aliases}
    for alias in aliases:
        assert_same_model({**others, alias: embedding}, module, config=module.config)
    with pytest.raises(bs.CheckpointError, match="1 missing: "):
        bs.load(others, config=module.config)


def test_a_missing_logits_bias_is_zero_but_a_missing_separate_head_is_an_error():
    bart, llama = families.module("bart"), families.module("llama")
    bart.final_logits_bias.zero_()
    assert_same_model(bart.model.state_dict(), bart, config=bart.config)
    with pytest.raises(bs.CheckpointError, match="1 missing: lm_head.weight"):
        bs.load(llama.model.state_dict(), config=llama.config)


def test_an_encoder_and_a_tagger_from_a_whole_t5():
    whole, inputs = families.module("t5"), families.batch("t5 encoder")
    expected = reference.forward(whole.encoder, inputs).last_hidden_state[
        inputs["attention_mask"] == 1
    ]
    encoder = bs.load(whole.state_dict(), config=whole.config, task="encoder")
    with pytest.warns(bs.Warning, match="has no classifier"):
        tagger = bs.load(
            whole.state_dict(), config=whole.config, task="token-classification", num_labels=7
        )
    for model in (encoder, tagger):
        out = model.spread_on_devices(["cpu"])(**inputs)
        assert (
            models.relative_error(
                out.last_hidden_state.numpy()[inputs["attention_mask"] == 1], expected
            )
            < 1e-4
        )
    assert out.logits.shape == (5, 14, 7)


_FACTORS = {"short_factor": [1.0, 1.2, 1.5], "long_factor": [2.0, 5.0, 9.0]}
_OLD_FORMS = [
    ("llama", {"rope_theta": 100.0, "rope_scaling": {"rope_type": "linear", "factor": 3.0}}),
    ("llama", {"rope_theta": 100.0, "rope_scaling": {"type": "linear", "factor": 3.0}}),
    (
        "qwen3",
        {
            "rope_theta": 30,
            "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 20},
            "sliding_window": None,
        },
    ),
    ("qwen2", {"use_sliding_window": False, "sliding_window": 2, "max_window_layers": 0}),
    ("gemma", {"hidden_act": "gelu"}),
    ("gemma2", {"hidden_act": "gelu_pytorch_tanh", "cache_implementation": "hybrid"}),
    (
        "gemma3_text",
        {
            "rope_theta": 900.0,
            "rope_local_base_freq": 20.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            "sliding_window_pattern": 2,
        },
    ),
    (
        "phi3 long",
        {"partial_rotary_factor": 0.75, "rope_scaling": {"type": "longrope", **_FACTORS}},
    ),
    ("phi3 short", {"partial_rotary_factor": 0.75, "rope_scaling": {"type": "su", **_FACTORS}}),
    ("gpt_neox", {"rotary_pct": 0.75, "rotary_emb_base": 40}),
    ("marian", {"normalize_before": False, "static_position_embeddings": True}),
    ("bert", {"position_embedding_type": "absolute", "gradient_checkpointing": False}),
]


@pytest.mark.parametrize(("name", "fields"), _OLD_FORMS, ids=[name for name, _ in _OLD_FORMS])
def test_a_config_as_transformers_4_wrote_it(tmp_path, name, fields):
    module, path = families.module(name), tmp_path / "config.json"
    module.save_pretrained(tmp_path)
    config = json.loads(path.read_text())
    for key in ("rope_parameters", "layer_types", "_sliding_window_pattern"):
        config.pop(key, None)
    path.write_text(json.dumps(config | fields))
    model, expected = bs.spread_on_devices(tmp_path, ["cpu"]), families.from_folder(name, tmp_path)
    families.assert_same_outputs(name, model, expected)
    model.save_pretrained(tmp_path / "again")
    families.assert_same_outputs(name, model, families.from_folder(name, tmp_path / "again"))


@pytest.mark.parametrize("model_type", _core.families())
def test_keys_that_are_left_out_take_transformers_defaults(model_type):
    config = transformers.AutoConfig.for_model(model_type).to_dict()
    bare, full = (read_config(each, None, None) for each in ({"model_type": model_type}, config))
    assert bare.settings == full.settings


@pytest.mark.parametrize("name", families.FAMILIES)
def test_fresh_weights_have_transformers_names_and_scale(name):
    module = families.module(name)
    model = bs.init(module.config, task=families.task_of(name))
    found = model.spread_on_devices(["cpu"]).state_dict()
    torch.manual_seed(0)
    expected = families.used_weights(type(module)(module.config))
    torch.manual_seed(1)
    again = families.used_weights(type(module)(module.config))
    assert found.keys() == expected.keys()
    for key, tensor in expected.items():
        if np.array_equal(tensor, again[key]):  # zeros, ones and sinusoids
            np.testing.assert_allclose(found[key], tensor, atol=1e-5, err_msg=key)
        else:
            size, noise = np.sqrt(np.square(tensor).mean()), max(0.2, 4 / np.sqrt(tensor.size))
            assert np.sqrt(np.square(found[key]).mean()) == pytest.approx(size, rel=noise), key


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gpt2", "add_cross_attention": True}, "add_cross_attention is True"),
        ({"model_type": "llama", "is_causal": False}, "is_causal is False"),
        ({"model_type": "gpt2", "n_head": 7}, r"n_head \(7\) must divide n_embd"),
        (
            {"model_type": "llama", "rope_scaling": {"type": "proportional"}},
            "rope_type must be.*not 'proportional'",
        ),
        ({"model_type": "bert", "is_decoder": True}, "is_decoder is True"),
        (
            {"model_type": "roberta", "position_embedding_type": "relative_key"},
            "position_embedding_type must be.*not 'relative_key'",
        ),
        ({"model_type": "xlm", "causal": True}, "causal is True"),
        ({"model_type": "xlm", "asm": True}, "asm is True"),
        (
            {"model_type": "gemma3_text", "use_bidirectional_attention": True},
            "use_bidirectional_attention is True",
        ),
        (
            {"model_type": "opt", "layer_norm_elementwise_affine": False},
            "layer_norm_elementwise_affine is False",
        ),
        (
            {"model_type": "qwen3", "num_hidden_layers": 1, "layer_types": ["linear_attention"]},
            "layer_types must be.*not 'linear_attention'",
        ),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "num_experts_per_tok must be"),
        (
            {"model_type": "llama", "rope_parameters": {"rope_type": "linear"}},
            "factor must be a number",
        ),
        ({"model_type": "llama", "partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "llama", "head_dim": 5}, "head_dim must be even"),
        ({"model_type": "qwen2", "num_key_value_heads": 5}, "num_key_value_heads.*must divide"),
    ],
    ids=str,
)
def test_an_option_that_we_do_not_compute_is_refused_by_name(config, message):
    with pytest.raises(bs.CheckpointError, match=message):
        bs.init(config)


def test_a_task_that_the_family_lacks_is_refused():
    with pytest.raises(ValueError, match="task of a gpt2 model must be one of 'causal-lm', "):
        bs.init({"model_type": "gpt2"}, task="encoder")
    with pytest.raises(ValueError, match="num_labels is for"):
        bs.init({"model_type": "t5"}, num_labels=3)


@pytest.mark.parametrize("model_type", _core.families())
def test_each_task_is_saved_as_the_class_that_transformers_has_for_it(model_type):
    for task in _core.families()[model_type][1]:
        saved = read_config({"model_type": model_type}, task, None).saved_config(ties=())
        (architecture,) = saved["architectures"]
        assert getattr(transformers, architecture).config_class.model_type == model_type
        assert read_config(saved, None, None).task == task


def test_a_config_may_hold_numpy_scalars_and_any_mapping():
    rope = MappingProxyType({"rope_type": "linear", "factor": np.float32(2)})
    config = {"model_type": "llama", "max_position_embeddings": np.int64(8), "rope_scaling": rope}
    family = read_config(config | {"mlp_bias": np.True_, 5: object()}, None, None)
    assert (family.positions, family.settings["mlp_bias"]) == (16, True)
    assert json.dumps(family.config["max_position_embeddings"]) == "8"


def test_saving_leaves_the_models_nested_fields_as_they_were():
    family = read_config({"model_type": "qwen2", "rope_scaling": {"type": "default"}}, None, None)
    saved = family.saved_config(ties=())
    assert saved["rope_parameters"]["rope_theta"] == saved["rope_theta"] == 10000
    assert saved["rope_scaling"] is None
    assert family.config["rope_scaling"] == {"type": "default"}


def test_null_means_the_default_except_where_it_has_a_meaning():
    nulls = dict.fromkeys(["hidden_size", "num_key_value_heads", "sliding_window", "eos_token_id"])
    family = read_config({"model_type": "mistral", **nulls}, None, None)
    assert [family.config[key] for key in nulls] == [4096, 32, None, None]
    assert "sliding_window" not in family.settings


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n_embd": 768.0}, r"n_embd must be an integer, not 768\.0"),
        ({"n_embd": True}, "n_embd must be an integer, not True"),
        ({"n_embd": [768]}, "n_embd must be an integer, not a list"),
        ({"n_embd": b"768"}, "n_embd must be an integer, not of type bytes"),
        ({"hidden_size": None}, "hidden_size must be a value for n_embd, not None"),
        ({"attn_pdrop": "0"}, "attn_pdrop must be a number, not '0'"),
        ({"attn_pdrop": float("nan")}, "attn_pdrop must be at least 0 and below 1, not nan"),
        ({"activation_function": "gelu\0"}, r"must be one of 'relu', .*not 'gelu\\x00'"),
    ],
    ids=str,
)
def test_a_field_of_the_wrong_type_is_named_with_its_value(changes, message):
    with pytest.raises(bs.CheckpointError, match=message):
        bs.init({"model_type": "gpt2", **changes})
