"""bitsandbytes' checkpoints load as they are, and ours load in transformers."""

import functools
import json
import warnings

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import blockspread as bs
from support import families, models, quantized
from support.effort import THOROUGH
from support.quantized import bnb, on_cpu

NAMES = list(families.FAMILIES) if THOROUGH else ["t5", "gpt2", *families.KINDS]
UP = "model.layers.0.mlp.up_proj.weight"
STATE = f"{UP}.quant_state.bitsandbytes__nf4"
SAVED_AS_FLOATS = pytest.mark.filterwarnings("ignore:transformers cannot load")


def save_quantized(folder, name="llama 3", kind="nf4", changes=None, **settings):
    """Returns transformers' quantized model, which is also saved in `folder`."""
    families.module(name, **changes or {}).save_pretrained(folder / "floats")
    config = quantized.config(kind, **settings)
    peer = quantized.load(name, folder / "floats", quantization_config=config)
    peer.save_pretrained(folder)
    return peer


def edit(folder, change):
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def assert_holds(model, expected):
    found = model.state_dict()
    for name, weight in expected.items():
        np.testing.assert_array_equal(found[name], weight, name)


@pytest.mark.parametrize("kind", quantized.CONFIGS)
@pytest.mark.parametrize(
    ("name", "changes"),
    [("t5", {}), ("gpt2", {}), ("llama 3", quantized.WHOLE_BLOCKS | {"intermediate_size": 320})],
)
def test_a_checkpoint_of_bitsandbytes_loads_as_it_is(name, changes, kind, tmp_path):
    expected = quantized.decoded_weights(peer := save_quantized(tmp_path, name, kind, changes))
    for source in (tmp_path, peer):
        model = on_cpu(source)
        assert model.quantization == dict.fromkeys(expected, kind.split()[0])
        assert_holds(model, expected)
    assert "quantization_config" not in model.config
    families.assert_same_outputs(
        name, model, quantized.holding(families.module(name, **changes), expected)
    )

    floats = on_cpu(tmp_path, quantize={"*": None})
    assert floats.quantization == {}
    assert_holds(floats, expected)


@pytest.mark.parametrize("storage", ["bfloat16", "float32"])
def test_codes_that_are_stored_as_another_type(storage, tmp_path):
    changes = quantized.WHOLE_BLOCKS
    peer = save_quantized(tmp_path, changes=changes, bnb_4bit_quant_storage=storage)
    assert_holds(on_cpu(tmp_path), quantized.decoded_weights(peer))


def as_saved(name, weight, **options):
    codes, state = bnb.quantize_4bit(weight, quant_type="nf4", **options)
    tensors = {f"{name}.{key}": value for key, value in state.as_dict(packed=True).items()}
    decoded = bnb.dequantize_4bit(codes, state).reshape(weight.shape)
    return {name: codes, **{key: value.clone() for key, value in tensors.items()}}, decoded


def test_larger_blocks_in_a_pytorch_file(tmp_path):
    reference = families.module("llama 3")
    reference.config.save_pretrained(tmp_path)
    tensors, decoded = as_saved(UP, reference.state_dict()[UP], blocksize=256)
    torch.save(reference.state_dict() | tensors, tmp_path / "pytorch_model.bin")
    model = on_cpu(tmp_path)
    assert model.quantization == {UP: "nf4"}  # though it shares a GEMM with the gate's floats
    families.assert_same_outputs("llama 3", model, quantized.holding(reference, {UP: decoded}))


def test_experts_and_routers_that_were_quantized_one_by_one(tmp_path):
    """transformers 4 had a linear layer for each."""
    on_cpu(families.module("mixtral")).save_pretrained(tmp_path)
    floats = load_file(tmp_path / "model.safetensors")
    parts = {k: as_saved(k, v) for k, v in floats.items() if "block_sparse_moe" in k}
    edit(tmp_path, lambda tensors: [tensors.update(saved) for saved, _ in parts.values()])
    model = on_cpu(tmp_path)
    decoded = floats | {name: values for name, (_, values) in parts.items()}
    assert models.same_bits(model.state_dict(), on_cpu(decoded, config=model.config).state_dict())
    assert model.quantization.keys() == {k for k, v in model.state_dict().items() if v.ndim == 3}


def test_a_checkpoints_own_quantization_wins_over_a_type(tmp_path):
    expected = quantized.decoded_weights(
        save_quantized(tmp_path, llm_int8_skip_modules=["lm_head", "v_proj"])
    )
    assert on_cpu(tmp_path, quantize="nf4").quantization.keys() == expected.keys()
    with pytest.warns(bs.Warning, match="quantized to nf4 already, and keeps that instead of int8"):
        assert_holds(on_cpu(tmp_path, quantize="int8"), expected)
    with pytest.warns(bs.Warning, match="rounded twice"):
        assert on_cpu(tmp_path, quantize={"*": "int8"}).quantization[UP] == "int8"


@SAVED_AS_FLOATS
@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, "nf4") for name in NAMES), ("gpt2", "int8"), ("t5", "fp4")]
)
def test_what_we_save_loads_in_transformers(name, dtype, tmp_path):
    reference = families.module(name)
    model = families.ours(name, reference, ["cpu"] * 2, quantize=dtype)
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    peer = quantized.load(name, tmp_path)
    decoded, ours = quantized.decoded_weights(peer), model.state_dict()
    assert decoded.keys() == {key for key in model.quantization if ours[key].ndim == 2}
    theirs = peer.state_dict() | decoded
    assert_holds(model, {key: theirs[key] for key in ours})

    again = on_cpu(tmp_path, task=model.task, quantize=dtype)
    assert again.quantization == model.quantization
    assert models.same_bits(again.state_dict(), ours)


def test_transformers_computes_with_what_we_save(tmp_path):
    reference = families.module("llama 3", tie_word_embeddings=False, **quantized.WHOLE_BLOCKS)
    model = bs.load(reference, quantize={"model.layers": "nf4", "lm_head": "nf4"})
    model.save_pretrained(tmp_path)  # before it is on any device
    model.spread_on_devices(["cpu"])
    peer = quantized.load("llama 3", tmp_path)
    for layer in peer.modules():
        layer.support_avx512bf16_for_cpu = False  # that kernel rounds the activations
    families.assert_same_outputs("llama 3", model, peer)


def test_what_transformers_cannot_hold_quantized_is_saved_as_floats(tmp_path):
    globs = {"*": "nf4", "*.down_proj": "int8"}
    model = on_cpu(families.module("llama 3").bfloat16(), dtype="bfloat16", quantize=globs)
    with pytest.warns(bs.Warning, match="cannot load .*embed_tokens.*the same quantize="):
        model.save_pretrained(tmp_path)
    assert quantized.load("llama 3", tmp_path, dtype="auto").dtype == torch.bfloat16
    assert set(on_cpu(tmp_path).quantization.values()) == {"nf4"}
    again = on_cpu(tmp_path, dtype="auto", quantize=globs)
    assert models.same_bits(again.state_dict(), model.state_dict())


def test_a_dtype_saves_the_decoded_weights(tmp_path):
    model = on_cpu(families.module("gpt2"), quantize="int8")
    model.save_pretrained(tmp_path, dtype="float32")
    assert_holds(model, families.from_folder("gpt2", tmp_path).state_dict())


def with_state(**changes):
    def change(tensors):
        state = json.loads(tensors[STATE].numpy().tobytes()) | changes
        text = json.dumps({key: value for key, value in state.items() if value is not None})
        tensors[STATE] = torch.tensor(list(text.encode()), dtype=torch.uint8)

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(f"{UP}.absmax"), "absmax is missing"),
        (lambda t: t.pop(f"{UP}.nested_absmax"), "nested_absmax is missing"),
        (lambda t: t.pop(UP), "up_proj.weight is missing"),
        (lambda t: t.pop(STATE), "but not that weight's quant_state"),
        (lambda t: t.update({UP: t[UP][1:]}), r"is uint8 \[347, 1\], not uint8 \[348, 1\]"),
        (lambda t: t[f"{UP}.quant_map"].mul_(0.9), "quant_map is not that of nf4"),
        (lambda t: t[STATE].zero_(), "cannot be read"),
        (with_state(blocksize=32), "blocks of 32 weights.*quantize='nf4'"),
        (with_state(shape=[24, 29]), r"is float32 \[24, 29\], not float \[29, 24\]"),
        (with_state(shape=None), "lacks 'shape'"),
        (with_state(nested_offset=None), "absmax is uint8"),
    ],
)
def test_a_damaged_weight_is_refused(change, message, tmp_path):
    reference = families.module("llama 3")
    tensors = reference.state_dict()
    tensors |= as_saved(UP, tensors[UP], compress_statistics=True)[0]
    change(tensors)
    with pytest.raises(bs.CheckpointError, match=message):
        on_cpu(tensors, config=reference.config)


def test_int8_in_a_gpus_own_layout_is_refused(tmp_path):
    save_quantized(tmp_path, kind="int8")
    edit(tmp_path, lambda tensors: tensors[f"{UP}_format"].fill_(2))
    with pytest.raises(bs.CheckpointError, match="weight_format is tiled"):
        on_cpu(tmp_path)


@pytest.mark.parametrize(
    ("method", "name"),
    [
        ("gptq", "GPTQ"),
        ("awq", "AWQ"),
        ("fp8", "FP8"),
        ("compressed-tensors", "compressed-tensors"),
    ],
)
def test_other_methods_are_refused_by_name(method, name):
    config = {"model_type": "llama", "quantization_config": {"quant_method": method, "bits": 4}}
    for call in (bs.init, bs.plan):
        with pytest.raises(
            bs.CheckpointError, match=f'^the model is quantized with {name}.*quantize="nf4"'
        ):
            call(config)


@pytest.mark.parametrize(
    ("tensor", "name"), [("qweight", "GPTQ or AWQ"), ("weight_scale_inv", "FP8")]
)
def test_other_methods_are_recognized_without_their_config(tensor, name):
    reference = families.module("llama 3")
    tensors = reference.state_dict() | {UP.replace("weight", tensor): torch.ones(1, 1)}
    with pytest.raises(bs.CheckpointError, match=f"so it is in {name}"):
        on_cpu(tensors, config=reference.config)


def test_gguf_is_refused_by_name(tmp_path):
    (tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    for has_config in (False, True):
        if has_config:
            families.module("llama 3").config.save_pretrained(tmp_path)
        for source in (tmp_path, tmp_path / "model-Q4_K_M.gguf"):
            with pytest.raises(bs.CheckpointError, match="is in GGUF"):
                on_cpu(source)


def test_floats_under_a_leftover_quantization_config_stay_floats():
    reference = families.module("llama 3")
    config = reference.config.to_dict() | {"quantization_config": quantized.config("nf4").to_dict()}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert on_cpu(reference.state_dict(), config=config).quantization == {}
    assert "holds floats, which stay floats" in str(caught[0].message)


@pytest.mark.hub
def test_a_published_model_that_bitsandbytes_quantized(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    models.from_hub(name)
    load = functools.partial(
        transformers.AutoModelForCausalLM.from_pretrained, name, dtype=torch.float32
    )
    peer = load(quantization_config=quantized.config("nf4 twice"), device_map="cpu")
    peer.save_pretrained(tmp_path)
    ids = torch.tensor([bs.load_tokenizer(name).encode("The kettle is on, and the tea is green.")])
    with torch.no_grad():
        expected = quantized.holding(load(), quantized.decoded_weights(peer))(ids).logits
    assert models.relative_error(on_cpu(tmp_path)(ids).logits, expected) < 1e-4
