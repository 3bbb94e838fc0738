"""Checkpoints load as transformers loads them, and damaged ones are refused by name."""

import json
import os
import warnings
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch

import blockspread as bs
from support import models, processes, reference

ENCODER, DECODER, HEAD = (
    "encoder.embed_tokens.weight",
    "decoder.embed_tokens.weight",
    "lm_head.weight",
)


def save(folder, settings, tensors, dtype=torch.float32):
    (folder / "config.json").write_text(json.dumps(settings))
    converted = {name: torch.tensor(array).to(dtype) for name, array in tensors.items()}
    safetensors.torch.save_file(converted, folder / "model.safetensors", {"format": "pt"})
    return folder


def assert_same_model(model, module):
    inputs = models.batch()
    models.assert_step_matches(models.step(model, inputs), reference.step(module, inputs))
    assert models.same_bits(
        model.state_dict(), {k: v.numpy() for k, v in module.state_dict().items()}
    )


@pytest.mark.parametrize("shard_size", ["1GB", "10KB"])
@pytest.mark.parametrize("kind", models.CONFIGS)
def test_a_folder_that_transformers_saved(devices, tmp_path, kind, shard_size):
    module = reference.module(models.config(kind))
    module.save_pretrained(tmp_path, max_shard_size=shard_size)
    assert (tmp_path / "model.safetensors.index.json").exists() == (shard_size == "10KB")
    assert_same_model(bs.spread_on_devices(tmp_path, devices(2)), module)


FLOAT_TYPES = [torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_weights_stored_in_any_float_type(tmp_path, dtype):
    tensors = models.weights(models.config())
    stored = {name: torch.tensor(array).to(dtype) for name, array in tensors.items()}
    for source in (str(save(tmp_path, models.config(), tensors, dtype)), stored):
        found = bs.spread_on_devices(source, ["cpu"], config=models.config()).state_dict()
        for name, tensor in stored.items():
            np.testing.assert_array_equal(found[name], tensor.float().numpy())


def test_a_mapping_of_tensors_of_any_kind_in_many_pieces(devices):
    settings = models.config("flan", vocab_size=60_000)
    tensors = models.weights(settings)
    kinds = [
        np.asfortranarray,
        lambda array: torch.tensor(array.T.copy()).t().requires_grad_(),
        lambda array: bs.transfer(array, "cuda:0"),
        lambda array: array.astype(">f8"),
    ]
    for shift in range(len(kinds)):
        mapping = {
            name: kinds[(i + shift) % 4](array) for i, (name, array) in enumerate(tensors.items())
        }
        found = bs.spread_on_devices(
            mapping, devices(2), config=settings, device_map="even"
        ).state_dict()
        assert models.same_bits({name: found[name] for name in tensors}, tensors)


@pytest.mark.parametrize("kind", models.CONFIGS)
def test_a_modules_own_state_dict_and_config(kind):
    module = reference.module(models.config(kind))
    assert_same_model(
        bs.spread_on_devices(module.state_dict(), ["cpu"], config=module.config), module
    )


@pytest.mark.parametrize("head", ["absent", "equal", "different"])
@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"tie_word_embeddings": False},
        {"tie_word_embeddings": True, "scale_decoder_outputs": False},
        {"tie_word_embeddings": False, "scale_decoder_outputs": True},
        {"model_type": "mt5", "feed_forward_proj": "relu", "tie_word_embeddings": True},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:the config suggests a separate head")
def test_the_tensors_decide_the_tie_and_the_config_decides_the_scale(tmp_path, flags, head):
    tensors = models.weights(models.config())
    if head != "absent":
        tensors[HEAD] = tensors["shared.weight"].copy()
        tensors[HEAD][-1, -1] += head == "different"
    model = bs.spread_on_devices(save(tmp_path, models.config(**flags), tensors), ["cpu", "cpu"])
    assert (HEAD in model.grads()) == (head == "different")
    assert_same_model(model, reference.pretrained(tmp_path))


@pytest.mark.parametrize("flag", ["tie_word_embeddings", "scale_decoder_outputs"])
def test_a_model_with_its_own_head_is_never_tied_in_silence(flag):
    tensors, settings = models.weights(models.config()), models.config(**{flag: False})
    message = rf"\({flag} is false\).* has no {HEAD}; the head and the embedding are tied"
    with pytest.warns(bs.Warning, match=f"{message}.*store the same values as {HEAD}"):
        bs.load(tensors, config=settings)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        bs.load(tensors | {HEAD: tensors["shared.weight"]}, config=settings)
    tensors[HEAD] = tensors.pop("shared.weight")
    certain = flag == "tie_word_embeddings"
    expectation = partial(pytest.raises, bs.CheckpointError) if certain else pytest.warns
    with expectation(match="has no shared.weight"):
        bs.load(tensors, config=settings)


@pytest.mark.parametrize("name", [ENCODER, DECODER, HEAD])
def test_a_tied_matrix_under_each_of_its_names(tmp_path, name):
    tensors = models.weights(models.config())
    tensors[name] = tensors.pop("shared.weight")
    model = bs.spread_on_devices(save(tmp_path, models.config(), tensors), ["cpu", "cpu"])
    assert_same_model(model, reference.module(models.config()))


def test_with_only_the_decoders_embedding_and_a_head_the_encoder_uses_the_embedding():
    tensors = models.weights(models.config("flan"))
    tensors[DECODER] = tensors.pop("shared.weight")
    model = bs.spread_on_devices(tensors, ["cpu"], config=models.config("flan"))
    assert_same_model(model, reference.module(models.config("flan")))


def test_embeddings_stored_with_different_values_stay_separate(tmp_path):
    tensors = models.weights(models.config())
    tensors[DECODER] = tensors["shared.weight"][::-1].copy()
    model = bs.spread_on_devices(save(tmp_path, models.config(), tensors), ["cpu", "cpu"])
    assert_same_model(model, reference.pretrained(tmp_path))


def test_known_junk_is_skipped_and_other_tensors_are_reported():
    tensors = models.weights(models.config())
    tensors["decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"] = np.ones(3)
    bs.load(tensors, config=models.config())
    with pytest.warns(bs.Warning, match="no use for: encoder.block.1.layer.0"):
        bs.load(tensors, config=models.config(num_layers=1))


def test_one_error_lists_everything_missing_or_misshapen(tmp_path):
    tensors = models.weights(models.config())
    del tensors["shared.weight"], tensors["decoder.final_layer_norm.weight"]
    name = "encoder.block.1.layer.0.SelfAttention.q.weight"
    tensors[name] = tensors[name].T.copy()
    with pytest.raises(bs.CheckpointError) as caught:
        bs.load(save(tmp_path, models.config(), tensors))
    assert "2 missing: shared.weight, decoder.final_layer_norm.weight" in str(caught.value)
    assert f"{name} is float32 [19, 15], not float [15, 19]" in str(caught.value)


def test_integer_weights_are_refused(tmp_path):
    with pytest.raises(bs.CheckpointError, match=r"shared\.weight is int8"):
        bs.load(save(tmp_path, models.config(), models.weights(models.config()), torch.int8))


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_file(tmp_path, kept):
    path = save(tmp_path, models.config(), models.weights(models.config())) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(bs.CheckpointError, match=r"model\.safetensors .* is truncated"):
        bs.load(tmp_path)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_pipe_in_place_of_the_weights(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(models.config()))
    os.mkfifo(tmp_path / name)
    with pytest.raises(bs.CheckpointError, match=name):
        bs.load(tmp_path)


def test_an_incomplete_folder(tmp_path):
    reference.module(models.config()).save_pretrained(tmp_path, max_shard_size="10KB")
    index, shard = tmp_path / "model.safetensors.index.json", min(tmp_path.glob("model-*"))
    for damage, message in [
        (
            lambda: safetensors.torch.save_file({}, shard),
            "lists tensors that its shards lack: .*weight",
        ),
        (shard.unlink, f"incomplete: it has no {shard.name}"),
        (
            lambda: index.write_text('{"weight_map": {"a": "../b"}}'),
            "'../b', which is not a file in",
        ),
        (lambda: index.write_text("{}"), "has no weight_map"),
        (index.unlink, "has neither model.safetensors nor"),
        (lambda: (tmp_path / "config.json").write_text('{"a": '), "could not be read as JSON"),
        ((tmp_path / "config.json").unlink, "it has no config.json"),
    ]:
        damage()
        with pytest.raises(bs.CheckpointError, match=message):
            bs.load(tmp_path)
    with pytest.raises(bs.CheckpointError, match="there is no folder"):
        bs.load(tmp_path / "absent")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bloom"}, "the model_type 'bloom'; blockspread runs t5, mt5, "),
        ({"num_layers": 10**9}, "num_layers must be from 1 to 512"),
        ({"quantization_config": {"bits": 8}}, "a method that its config does not name"),
        ({"d_model": "512"}, "d_model must be an integer"),
        ({"feed_forward_proj": "gated-mish"}, "activation must be one of.*not 'mish'"),
        ({"dropout_rate": 1}, "dropout_rate must be at least 0 and below 1"),
        ({"relative_attention_max_distance": 4}, "max_distance must be at least 5"),
        ({"decoder_start_token_id": 67}, "decoder_start_token_id must be from 0 to 66"),
    ],
)
def test_a_config_that_we_cannot_compute_is_refused_by_name(changes, message):
    with pytest.raises(bs.CheckpointError, match=message):
        bs.init(models.config(**changes))


def test_generic_config_names_are_honoured():
    model = bs.init({"model_type": "mt5", "hidden_size": 8, "num_hidden_layers": 3, "head_dim": 4})
    assert [model.config[key] for key in ("d_model", "d_kv", "d_ff")] == [8, 4, 1024]
    assert len(model.get_block_list()) == 6


def test_fresh_weights_have_transformers_scale_and_depend_only_on_the_seed(devices):
    settings = models.config(
        "flan", vocab_size=300, d_model=64, d_ff=256, relative_attention_num_buckets=20
    )
    settings |= {"num_heads": 32, "d_kv": 4, "initializer_factor": 0.5}
    found = bs.init(settings, seed=1).spread_on_devices(devices(2)).state_dict()
    assert models.same_bits(
        found, bs.init(settings, seed=1).spread_on_devices(["cpu"]).state_dict()
    )
    assert not models.same_bits(
        found, bs.init(settings, seed=2).spread_on_devices(["cpu"]).state_dict()
    )
    assert not np.array_equal(found["shared.weight"], found[HEAD])

    torch.manual_seed(0)
    module = reference.module(settings)
    for name, parameter in type(module)(module.config).named_parameters():
        expected = parameter.detach().square().mean().sqrt().item()
        assert np.sqrt(np.square(found[name]).mean()) == pytest.approx(expected, rel=0.15), name


@pytest.mark.slow
@pytest.mark.unsanitized
def test_loading_makes_no_second_copy_of_the_model(tmp_path):
    settings = models.config("flan", vocab_size=100_000, d_model=256)
    save(tmp_path, settings, models.weights(settings))
    growth = processes.script(f"""
        import blockspread as bs
        peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
        before = peak()
        bs.spread_on_devices({str(tmp_path)!r}, ["cpu", "cpu"])
        print(peak() - before)
    """)
    assert 0.9 < int(growth) / (tmp_path / "model.safetensors").stat().st_size < 1.25
