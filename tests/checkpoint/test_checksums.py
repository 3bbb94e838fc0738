"""Damage that leaves a file readable is found by its checksum, before any weight changes."""

import json
import shutil
import zlib

import numpy as np
import pytest

import blockspread as bs
from blockspread._io import checksums
from support import models

IDS = np.arange(8).reshape(2, 4)
GPT2 = {"model_type": "gpt2", "n_layer": 1, "n_embd": 64, "n_head": 2, "vocab_size": 9}
GPT2 |= {"n_positions": 4}


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(checksums, "BLOCK_BYTES", 1000)


@pytest.fixture
def run(tmp_path):
    """A model with files of all three kinds, saved after each of three steps."""
    model = bs.init(GPT2, quantize="nf4").add_lora(r=2).spread_on_devices(["cpu"])
    optimizer = bs.AdamW(model)
    for step in "123":
        model.forward_backward(IDS, labels=IDS)
        optimizer.step()
        bs.save_checkpoint(tmp_path / step, model, optimizer)
    return model, optimizer


def zero_half(path):
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))


def flip_last_bit(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def swap(path):
    shutil.copy(path.parent.parent / "1" / path.name, path)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        *((name, how) for name in ("weights", "optimizer") for how in (zero_half, swap)),
        ("quantized", flip_last_bit),
    ],
)
def test_damage_is_refused_and_changes_nothing(run, tmp_path, name, damage):
    model, optimizer = run
    before = model.state_dict()
    damage(tmp_path / f"2/{name}.safetensors")
    with pytest.raises(bs.CheckpointError, match=f"{name}.safetensors fails its checksum"):
        bs.load_checkpoint(tmp_path / "2", model, optimizer)
    assert models.same_bits(model.state_dict(), before)
    assert optimizer.steps == 3


def test_the_weights_load_without_the_optimizers_file(run, tmp_path):
    (tmp_path / "2/optimizer.safetensors").unlink()
    bs.load_checkpoint(tmp_path / "2", run[0])


def test_the_checksums_are_as_documented(run, tmp_path):
    described = json.loads((tmp_path / "1/checkpoint.json").read_text())["checksums"]
    for path in (tmp_path / "1").glob("*.safetensors"):
        data = path.read_bytes()
        crcs = [zlib.crc32(data[at : at + 1000]) for at in range(0, len(data), 1000)]
        assert described.pop(path.name) == {"bytes": len(data), "crc32": crcs}
    assert not described


def test_a_pytorch_file_with_a_wrong_crc_is_refused(tmp_path):
    import torch

    model = bs.init(GPT2).spread_on_devices(["cpu"])
    weights = {name: torch.from_numpy(each) for name, each in model.state_dict().items()}
    (tmp_path / "config.json").write_text(json.dumps(GPT2))
    torch.save(weights, path := tmp_path / "pytorch_model.bin")
    bs.spread_on_devices(tmp_path, ["cpu"])
    row = weights["transformer.h.0.mlp.c_fc.weight"][-1].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(row, bytes(len(row))))
    with pytest.raises(bs.CheckpointError, match="pytorch_model.bin .* fails its checksum"):
        bs.spread_on_devices(tmp_path, ["cpu"])
