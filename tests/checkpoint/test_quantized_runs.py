"""A run over quantized weights resumes bit for bit, and only into a model quantized alike."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import blockspread as bs
from support import families, models
from support.quantized import bnb

pytestmark = pytest.mark.filterwarnings("ignore:merging must quantize")
DOUBLE = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
MERGED = "transformer.h.0.attn.c_attn.weight"


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    for name in "gpt2", "mixtral":
        families.module(name).save_pretrained(folder / name)
    bs.load(folder / "gpt2", quantize="fp4").save_pretrained(folder / "gpt2 in fp4")
    return folder


def on_cpu(model):
    return model.spread_on_devices(["cpu"])


def merged(base, **options):
    """A model whose attention has left its base, and which has another adapter."""
    model = on_cpu(bs.load(base, **options)).add_lora(r=2)
    families.train(base.name.split()[0], model, bs.SGD(model, 1.0), [0])
    return model.merge_adapter().add_lora(r=2, seed=1)


def assert_resumes(name, model, others, folder, **options):
    optimizer = bs.AdamW(model.train(seed=1), 0.01)
    families.train(name, model, optimizer, [1])
    bs.save_checkpoint(folder, model, optimizer, **options)
    expected = families.train(name, model, optimizer, [2, 3])
    for other in others:
        its_optimizer = bs.AdamW(on_cpu(other).train(), 0.01)
        bs.load_checkpoint(folder, other, its_optimizer)
        assert families.train(name, other, its_optimizer, [2, 3]) == expected
        assert models.same_bits(other.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("base", "quantize", "dtype"),
    [
        ("gpt2", DOUBLE, "bfloat16"),
        ("gpt2", {"*": "int8", "*.mlp": "fp4"}, "float32"),
        ("gpt2 in fp4", "fp4", "float32"),
        ("mixtral", "nf4", "float32"),
    ],
)
def test_qlora_resumes(bases, tmp_path, base, quantize, dtype):
    name, options = base.split()[0], {"quantize": quantize, "dtype": dtype}
    model = on_cpu(bs.load(bases / base, **options)).add_lora(r=2, lora_dropout=0.1)
    others = [merged(bases / base, **options), bs.init(model.config, **options)]
    assert_resumes(name, model, [bs.load(bases / base, **options), *others], tmp_path)
    assert all(".lora_" in key for key in load_file(tmp_path / "weights.safetensors"))
    assert not (tmp_path / "quantized.safetensors").exists()

    model = merged(bases / base, **options)
    assert_resumes(name, model, [bs.load(bases / base, **options)], tmp_path)
    adapted = {key.replace(".lora_A", "") for key in model.grads() if ".lora_A" in key}
    assert load_file(tmp_path / "quantized.safetensors").keys() == adapted

    assert_resumes(name, model, [bs.init(model.config, **options)], tmp_path, self_contained=True)
    assert json.loads((tmp_path / "checkpoint.json").read_text())["base"] is None


def test_a_run_without_an_adapter_resumes(bases, tmp_path):
    model = on_cpu(bs.load(bases / "gpt2", quantize="nf4")).freeze().unfreeze("*.ln_*")
    assert_resumes("gpt2", model, [bs.load(bases / "gpt2", quantize="nf4")], tmp_path)
    assert load_file(tmp_path / "weights.safetensors").keys() == model.grads().keys()


@pytest.mark.parametrize(("saved", "loaded"), [("bfloat16", "float32"), ("float32", "bfloat16")])
def test_another_dtype_gets_the_same_quantized_weights(devices, bases, tmp_path, saved, loaded):
    model = merged(bases / "gpt2", quantize="nf4", dtype=saved)
    bs.save_checkpoint(tmp_path, model)
    other = bs.load(bases / "gpt2", quantize="nf4", dtype=loaded).spread_on_devices(devices(2))
    bs.load_checkpoint(tmp_path, other)
    found, expected = (
        {key: values for key, values in each.state_dict().items() if ".h." in key}
        for each in (other, model)
    )
    assert models.same_bits(found, expected)


@pytest.mark.parametrize(
    ("saved", "loaded", "message"),
    [
        ("nf4", "fp4", "in nf4, but this model has it in fp4. Load .* which used nf4"),
        ("nf4", None, "in nf4, but this model has it in floats"),
        (None, "int8", "in floats, but this model has it in int8. Load the model without quantize"),
        ("nf4", {"*": "nf4"}, "wte.weight in floats, but this model has it in nf4"),
        (DOUBLE, "nf4", "bnb_4bit_use_double_quant=True"),
    ],
)
def test_other_types_are_refused(bases, tmp_path, saved, loaded, message):
    bs.save_checkpoint(tmp_path, on_cpu(bs.load(bases / "gpt2", quantize=saved)).add_lora())
    other = on_cpu(bs.load(bases / "gpt2", quantize=loaded))
    with pytest.raises(bs.CheckpointError, match=message):
        bs.load_checkpoint(tmp_path, other)
    assert not other.has_adapter


def decode(rows, dtype, width):
    """Follows docs/training.md. Saved files depend on this layout, so it must not change."""
    if dtype == "int8":
        scales = rows[:, -(-width // 16) * 16 :].view("<f4")[:, :1]
        return rows[:, :width].view(np.int8) * scales / 127
    count = (width + 126) // 64 if width % 64 else width // 64
    words = rows[:, : 32 * count].view("<u4").reshape(-1, count, 1, 8)
    codes = words >> 4 * np.arange(8).reshape(8, 1) & 15
    scales = rows[:, 32 * count : 36 * count].view("<f4").reshape(-1, count, 1, 1)
    values = (bnb.get_4bit_type(dtype, "cpu").numpy()[codes] * scales).reshape(len(rows), -1)
    firsts = rows[:, 36 * count :].view("<i4")[:, :1] if width % 64 else 0
    return values[np.arange(len(rows))[:, None], firsts + np.arange(width)]


@pytest.mark.parametrize("dtype", ["nf4", "fp4", "int8"])
def test_the_rows_have_the_documented_layout(tmp_path, dtype):
    config = {"model_type": "gpt2", "n_layer": 1, "n_embd": 42, "n_head": 2, "n_inner": 128}
    model = on_cpu(bs.init({**config, "vocab_size": 9}, quantize=dtype))
    bs.save_checkpoint(tmp_path, model)
    weights, stored = model.state_dict(), load_file(tmp_path / "quantized.safetensors")
    assert len(stored) == 4
    for name, rows in stored.items():
        np.testing.assert_allclose(decode(rows, dtype, len(weights[name])).T, weights[name], 1e-6)


def test_damaged_rows_are_refused(bases, tmp_path):
    model, path = merged(bases / "gpt2", quantize="nf4"), tmp_path / "quantized.safetensors"
    bs.save_checkpoint(tmp_path, model)
    manifest = json.loads((tmp_path / "checkpoint.json").read_text())
    del manifest["checksums"]  # which would refuse the file first
    (tmp_path / "checkpoint.json").write_text(json.dumps(manifest))
    stored, before = load_file(path), model.state_dict()
    save_file(stored | {MERGED: stored[MERGED][1:]}, path)
    with pytest.raises(bs.CheckpointError, match=f"does not have {MERGED} as uint8"):
        bs.load_checkpoint(tmp_path, model)
    save_file(stored | {MERGED: stored[MERGED] | 64}, path)
    with pytest.raises(bs.CheckpointError, match=f"a row of {MERGED} starts outside its block"):
        bs.load_checkpoint(tmp_path, model)
    path.unlink()
    with pytest.raises(bs.CheckpointError, match="it has no quantized.safetensors"):
        bs.load_checkpoint(tmp_path, model)
    assert models.same_bits(model.state_dict(), before)
