"""A LoRA checkpoint leaves its frozen weights to its base, and restores what a full one would."""

import hashlib
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import blockspread as bs
from blockspread._checkpoint import fingerprints
from blockspread._io.safetensors_file import open_safetensors
from blockspread._runtime.buffers import ParamBuffers
from support import families, models

pytestmark = pytest.mark.filterwarnings("ignore:Spare devices")
NAME = "gpt2"
LAST = "transformer.h.1.mlp.c_fc.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    families.module(NAME).save_pretrained(folder)
    return folder


@pytest.fixture
def base(original, tmp_path):
    return shutil.copytree(original, tmp_path / "base")


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def start(source, name=NAME, **options):
    """A model in the middle of a LoRA run, and its optimizer."""
    model = bs.load(source, **options).spread_on_devices(["cpu", "cpu"]).train(seed=1)
    optimizer = bs.AdamW(model.add_lora(r=2, lora_dropout=0.1), 0.01)
    families.train(name, model, optimizer, range(2))
    return model, optimizer


def manifest(run):
    return json.loads((run / "checkpoint.json").read_text())


def held(run):
    """The base model's weights that a checkpoint has its own copy of."""
    names = open_safetensors(run / "weights.safetensors")
    return {name for name in names if ".lora_" not in name}


def make_sibling(base, folder):
    """A model that differs from `base` in one bit of one element."""
    weights = load_file(base / "model.safetensors")
    weights[LAST].view(np.uint32)[5, 3] ^= 1
    shutil.copytree(base, folder)
    save_file(weights, folder / "model.safetensors")
    return folder


def assert_restores(run, other, weights):
    bs.load_checkpoint(run, other)
    assert models.same_bits(other.state_dict(), weights)


def test_the_files_hold_the_adapter_its_state_and_the_bases_digests(base, run):
    model, optimizer = start(base)
    bs.save_checkpoint(run, model, optimizer)
    size = sum(each.size for each in load_file(run / "weights.safetensors").values())
    size += sum(each.size for each in load_file(run / "optimizer.safetensors").values())
    assert size == 3 * model.num_parameters(only_trainable=True)
    described = manifest(run)["base"]
    assert (manifest(run)["version"], described["name"]) == (3, str(base))
    assert {name: each["sha256"] for name, each in described["weights"].items()} == {
        name: hashlib.sha256(values.tobytes()).hexdigest()
        for name, values in load_file(base / "model.safetensors").items()
    }


@pytest.mark.parametrize(
    ("name", "dtype"), [("gpt2", "bfloat16"), ("bart", "float32"), ("mixtral", "float16")]
)
@pytest.mark.filterwarnings("ignore:the gradients' norm is")
def test_it_resumes_bit_for_bit_on_any_model_of_the_shape(tmp_path, run, name, dtype):
    families.module(name).save_pretrained(tmp_path / "base")

    def go_on(model, optimizer):  # the base's weights need the same master weights too
        history = families.train(name, model.train(), optimizer, [2])
        return history + families.train(name, model.unfreeze(), optimizer, [3])

    model, optimizer = start(tmp_path / "base", name, dtype=dtype)
    bs.save_checkpoint(run, model, optimizer)
    assert not held(run)
    expected, weights = go_on(model, optimizer), model.state_dict()
    for other in bs.load(tmp_path / "base", dtype=dtype), bs.init(model.config, dtype=dtype), model:
        its_optimizer = bs.AdamW(other.spread_on_devices(["cpu", "cpu"]), 0.01)
        bs.load_checkpoint(run, other, its_optimizer)
        bs.save_checkpoint(tmp_path / "again", other)
        assert manifest(tmp_path / "again")["base"] == manifest(run)["base"]
        np.testing.assert_array_equal(go_on(other, its_optimizer), expected)
        assert models.same_bits(other.state_dict(), weights)


def train_once(model, optimizer, folder):
    families.train(NAME, model.unfreeze(LAST), optimizer, [5])
    model.freeze(LAST)


def load_an_adapter(model, optimizer, folder):
    donor = start(folder / "base")
    train_once(*donor, folder)
    donor[0].save_adapter(folder / "adapter")
    model.load_adapter(folder / "adapter")


def load_a_full_checkpoint(model, optimizer, folder):
    sibling, _ = start(make_sibling(folder / "base", folder / "sibling"))
    bs.save_checkpoint(folder / "full", sibling, self_contained=True)
    bs.load_checkpoint(folder / "full", model)


def shrink_and_grow(model, optimizer, folder):
    model.resize_token_embeddings(models.VOCAB_SIZE - 1).resize_token_embeddings(models.VOCAB_SIZE)


@pytest.mark.parametrize(
    ("change", "changed"),
    [
        (train_once, LAST),
        (load_an_adapter, LAST),
        (load_a_full_checkpoint, ""),
        (shrink_and_grow, "wte"),
        (lambda model, *_: model.merge_adapter().add_lora(target_modules=["c_fc"]), "c_attn.w"),
    ],
)
def test_weights_that_left_the_base_are_held_and_undone(base, run, tmp_path, change, changed):
    model, optimizer = start(base)
    bs.save_checkpoint(tmp_path / "before", model)
    before = model.state_dict()
    change(model, optimizer, tmp_path)
    bs.save_checkpoint(run, model)
    stored = {name for name in load_file(base / "model.safetensors") if changed in name}
    assert held(run) - {"transformer.wte.token_delta.weight"} == stored
    other = bs.load(base)
    assert_restores(run, other, model.state_dict())
    bs.save_checkpoint(tmp_path / "again", other)
    assert held(tmp_path / "again") == held(run)
    assert_restores(tmp_path / "before", model, before)


def test_a_change_to_a_model_that_is_not_spread_yet_is_undone(base, run):
    model, _ = start(base)
    bs.save_checkpoint(run, model)
    other = bs.load(base)
    shrink_and_grow(other, None, None)
    assert_restores(run, other, model.state_dict())


@pytest.mark.filterwarnings("ignore:.* has no classifier")
def test_a_drawn_classifier_and_a_larger_vocabulary_are_held(base, run):
    def load():
        return bs.load(base, task="token-classification").resize_token_embeddings(200)

    model = load().add_lora().freeze("classifier")
    bs.save_checkpoint(run, model)
    assert held(run) == {
        "classifier.weight",
        "classifier.bias",
        "transformer.wte.weight",
        "transformer.wte.token_delta.weight",
    }
    assert_restores(run, load(), model.state_dict())
    assert_restores(run, bs.init(model.config, task=model.task), model.state_dict())
    with pytest.raises(bs.CheckpointError, match="another model, whose vocabulary has 200"):
        bs.load_checkpoint(run, bs.load(base, task=model.task))


@pytest.mark.parametrize(
    ("saved", "loaded"), [("bfloat16", "float32"), ("float32", "float16"), ("float16", "bfloat16")]
)
@pytest.mark.filterwarnings("ignore:the gradients' norm is")
def test_another_type_gets_what_a_full_checkpoint_gives(base, run, tmp_path, saved, loaded):
    model, _ = start(base, dtype=saved)
    bs.save_checkpoint(run, model)
    bs.save_checkpoint(tmp_path / "full", model, self_contained=True)
    expected, other = bs.init(model.config, dtype=loaded), bs.load(base, dtype=loaded)
    bs.load_checkpoint(tmp_path / "full", expected)
    assert_restores(run, other, expected.state_dict())
    bs.save_checkpoint(run, other)
    assert_restores(run, bs.load(base, dtype=loaded), expected.state_dict())


def test_the_base_may_move_and_change_its_files(base, run, tmp_path):
    model, _ = start(base)
    bs.save_checkpoint(run, model)
    config, plain = model.config, bs.load(base)
    plain.save_pretrained(tmp_path / "shards", max_shard_size="10kB")
    (tmp_path / "bin").mkdir()
    torch.save(families.module(NAME).state_dict(), tmp_path / "bin/pytorch_model.bin")
    early = [bs.load(base), bs.load(base).spread_on_devices(["cpu"])]
    moved = base.rename(tmp_path / "moved")
    late = [bs.load(tmp_path / name, config=config) for name in (moved, "shards", "bin")]
    for other in model, *early, *late, bs.load(plain.state_dict(), config=config):
        assert_restores(run, other, model.state_dict())


def test_a_sibling_gets_the_bases_weights_or_is_refused(base, run, tmp_path):
    model, optimizer = start(base)
    bs.save_checkpoint(run, model, optimizer)
    sibling = make_sibling(base, tmp_path / "sibling")
    with pytest.warns(bs.Warning, match=f"trained over {base}, whose frozen weights now replace"):
        assert_restores(run, bs.load(sibling), model.state_dict())

    other = bs.load(sibling)
    its_optimizer, before = bs.AdamW(other, 0.01), other.state_dict()
    moved = base.rename(tmp_path / "moved")
    for cause in "there is no folder", f"there now has other values for {LAST}":
        message = f"base model, {base}. This model's {LAST}.*{cause}.*a copy"
        with pytest.raises(bs.CheckpointError, match=message):
            bs.load_checkpoint(run, other, its_optimizer)
        shutil.copytree(sibling, base, dirs_exist_ok=True)
    assert models.same_bits(other.state_dict(), before)
    assert its_optimizer.steps == 0
    assert_restores(run, bs.load(moved), model.state_dict())


def test_the_base_is_read_once_and_is_not_written_again(base, run, monkeypatch):
    model, _ = start(base)
    bs.save_checkpoint(run, model)
    written, write = [], ParamBuffers.write
    monkeypatch.setattr(fingerprints, "digest", None)
    monkeypatch.setattr(ParamBuffers, "write", lambda *a: written.extend(a[1]) or write(*a))
    bs.save_checkpoint(run, model)
    bs.load_checkpoint(run, model)
    assert written
    assert all(".lora_" in name for name in written)


def rewrite_in_place(base):
    sibling = make_sibling(base, base.with_name("sibling"))
    (base / "model.safetensors").write_bytes((sibling / "model.safetensors").read_bytes())


@pytest.mark.parametrize("has_saved", [False, True])
@pytest.mark.parametrize("lose", [shutil.rmtree, rewrite_in_place])
def test_once_the_base_is_lost_every_weight_is_saved(base, run, lose, has_saved):
    model, _ = start(base)
    if has_saved:
        bs.save_checkpoint(run, model)
    lose(base)
    if has_saved:
        assert_restores(run, model, model.state_dict())
    with pytest.warns(bs.Warning, match=f"every weight, because the base model's files in {base}"):
        bs.save_checkpoint(run, model)
    assert_restores(run, bs.init(model.config), model.state_dict())


def test_which_checkpoints_need_no_base(base, run):
    model, _ = start(base)
    for other, options in [
        (model, {"self_contained": True}),
        (bs.load(base).freeze("*.h.0"), {}),
        (bs.load(families.module(NAME)).add_lora(), {}),
        (bs.init(model.config, seed=3).add_lora(), {}),
    ]:
        bs.save_checkpoint(run, other, **options)
        assert manifest(run)["version"] == 1
        assert_restores(run, bs.init(model.config), other.state_dict())


@pytest.mark.parametrize("has_links", [True, False])
def test_saving_over_the_base_keeps_what_checkpoints_need(base, run, monkeypatch, has_links):
    def refuse(*arguments):
        raise PermissionError

    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    bs.load(base).save_pretrained(base, max_shard_size="10kB")
    assert not (base / "base-1").exists()
    model, _ = start(base)
    bs.save_checkpoint(run, model)
    with pytest.warns(bs.Warning, match=f"old files are kept in {base / 'base-1'}"):
        model.save_pretrained(base)
    model.save_pretrained(base)
    assert [path.name for path in base.glob("base-*")] == ["base-1"]
    for other in bs.load(base), bs.init(model.config):
        assert_restores(run, other, model.state_dict())
    assert_restores(run, bs.load(base.rename(base.with_name("moved"))), model.state_dict())


def test_the_base_is_kept_for_checkpoints_that_this_process_never_saw(base, run, tmp_path):
    model, _ = start(base)
    bs.save_checkpoint(run, model)
    copy = shutil.copytree(base, tmp_path / "copy")  # with new dates and inodes
    shutil.rmtree(base)
    with pytest.warns(bs.Warning, match="old files are kept"):
        bs.init(model.config).save_pretrained(copy)
    assert_restores(run, bs.load(copy), model.state_dict())


def test_a_load_that_stopped_halfway_can_be_repeated(base, run, tmp_path, monkeypatch):
    model, _ = start(base)
    weights = model.state_dict()
    bs.save_checkpoint(run, model)
    bs.save_checkpoint(tmp_path / "other", bs.init(model.config).add_lora(r=2, lora_dropout=0.1))
    with monkeypatch.context() as patch:
        patch.setattr("blockspread._checkpoint.training.DropoutState", None)
        with pytest.raises(TypeError):
            bs.load_checkpoint(tmp_path / "other", model)
    assert_restores(run, model, weights)


@pytest.mark.slow
@pytest.mark.unsanitized
def test_an_exit_handler_can_save_the_first_checkpoint(base, run):
    code = (
        "import atexit, sys, blockspread as bs; model = bs.load(sys.argv[1]).add_lora(); "
        "atexit.register(bs.save_checkpoint, sys.argv[2], model.spread_on_devices(['cpu']))"
    )
    subprocess.run([sys.executable, "-c", code, base, run], check=True)
    assert not held(run)
    assert_restores(run, bs.load(base), bs.load(base).add_lora().state_dict())
