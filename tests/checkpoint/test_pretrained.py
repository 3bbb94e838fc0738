"""What we save, transformers loads."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import blockspread as bs
from support import families, models, reference


def stored(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


@pytest.mark.parametrize("name", families.FAMILIES)
def test_train_save_and_load(name, tmp_path):
    module = families.module(name)
    module.save_pretrained(tmp_path / "theirs")
    model = bs.spread_on_devices(tmp_path / "theirs", ["cpu"] * 3)
    if model.task != "encoder":
        families.train(name, model, bs.AdamW(model, lr=0.01), [0, 1])
    model.save_pretrained(tmp_path / "ours")
    ours, theirs = (set(stored(tmp_path / who)) for who in ("ours", "theirs"))
    # transformers leaves out Marian's sinusoids, but reads them if they are there.
    assert {key for key in ours if "marian" not in name or "embed_positions" not in key} == theirs
    loaded = families.from_folder(name, tmp_path / "ours")
    assert loaded.config.architectures == [type(module).__name__]
    families.assert_same_outputs(name, model, loaded)
    assert models.same_bits(
        bs.spread_on_devices(tmp_path / "ours", ["cpu"]).state_dict(), model.state_dict()
    )


@pytest.mark.parametrize("kind", models.CONFIGS)
def test_a_separate_head_stays_separate(devices, kind, tmp_path):
    model = models.tiny(devices(2), kind)
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert (
        config["tie_word_embeddings"]
        == ("lm_head.weight" not in stored(tmp_path))
        == (kind == "t5")
    )
    families.assert_same_outputs("t5", model, families.from_folder("t5", tmp_path))


def test_a_bart_whose_stacks_have_their_own_embeddings(tmp_path):
    model = families.ours("bart", families.module("bart", tie_word_embeddings=False), ["cpu"])
    model.save_pretrained(tmp_path)
    families.assert_same_outputs("bart", model, families.from_folder("bart", tmp_path))


def test_rotary_settings_are_written_for_transformers_4_too(tmp_path):
    families.ours("llama 3", families.module("llama 3"), ["cpu"]).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["rope_theta"], config["rope_scaling"]["factor"]) == (500, 8)


def test_shards_replace_what_was_there_and_nothing_else(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for seed, size in enumerate(["5GB", "20KB", "20KB", 9000, "1GB"]):
        model = bs.init(models.config(), seed=seed).spread_on_devices(["cpu"])
        model.save_pretrained(tmp_path, max_shard_size=size)
        families.assert_same_outputs("t5", model, families.from_folder("t5", tmp_path))
        files = list(tmp_path.glob("*.safetensors"))
        assert sum(len(load_file(path)) for path in files) == len(model.grads())
        assert (
            (len(files) > 2)
            == (tmp_path / "model.safetensors.index.json").exists()
            == (0 < seed < 4)
        )
        assert seed != 3 or all(
            sum(t.nbytes for t in load_file(path).values()) <= 9000 for path in files
        )
    assert {path.name for path in tmp_path.iterdir()} == {
        "notes.txt",
        "config.json",
        "generation_config.json",
        "model.safetensors",
    }


def test_the_generation_config_and_the_tokenizer_come_along(tmp_path):
    source = tmp_path / "source"
    bs.init(models.config()).save_pretrained(source)
    (source / "generation_config.json").write_text('{"num_beams": 3}')
    (source / "spiece.model").write_bytes(b"pieces")
    model = bs.load(source)
    model.generation_config["max_length"] = 7
    for folder in (tmp_path / "copy", source):
        model.save_pretrained(folder)
        assert bs.load(folder).generation_config == {"num_beams": 3, "max_length": 7}
        assert (folder / "spiece.model").read_bytes() == b"pieces"
    assert models.same_bits(model.state_dict(), bs.init(models.config()).state_dict())


def test_numpys_numbers_are_saved_as_numbers(tmp_path):
    model = bs.init(models.config(eos_token_id=np.int64(3), layer_norm_epsilon=np.float32(0.25)))
    model.generation_config["suppress_tokens"] = np.arange(2)
    model.save_pretrained(tmp_path)
    loaded = bs.load(tmp_path)
    assert (loaded.config["eos_token_id"], loaded.config["layer_norm_epsilon"]) == (3, 0.25)
    assert loaded.generation_config["suppress_tokens"] == [0, 1]


def test_nothing_is_rounded_unless_a_type_is_asked_for(devices, tmp_path):
    def types(model, **options):
        model.save_pretrained(tmp_path, **options)
        config = json.loads((tmp_path / "config.json").read_text())
        if not options:
            assert models.same_bits(
                bs.spread_on_devices(tmp_path, ["cpu"]).state_dict(), model.state_dict()
            )
        return config["dtype"], {tensor.dtype for tensor in stored(tmp_path).values()}

    model = families.ours("gpt2", families.module("gpt2").bfloat16(), devices(2), dtype="bfloat16")
    assert types(model) == ("bfloat16", {torch.bfloat16})
    families.train("gpt2", model, bs.AdamW(model), [0])
    assert types(model) == ("float32", {torch.float32})
    assert types(model, dtype=torch.float16) == ("float16", {torch.float16})
    name = "transformer.h.0.mlp.c_fc.weight"
    assert stored(tmp_path)[name].equal(torch.from_numpy(model.state_dict()[name]).half())


@pytest.mark.parametrize(
    "choose",
    [bs.Model.add_lora, lambda model: model.freeze().unfreeze("*.ln_*")],
    ids=["an adapter", "only norms"],
)
def test_small_changes_to_a_16_bit_model_reach_transformers(choose, tmp_path):
    model = families.ours("gpt2", families.module("gpt2").bfloat16(), ["cpu"], dtype="bfloat16")
    families.train("gpt2", choose(model), bs.AdamW(model), range(2))
    model.save_pretrained(tmp_path)
    families.assert_same_outputs("gpt2", model, families.from_folder("gpt2", tmp_path), 1e-5)


@pytest.mark.parametrize("vocab_size", [60, 71])
@pytest.mark.parametrize("name", ["t5", "bart", "gpt2 with options"])
def test_a_resized_vocabulary(devices, name, vocab_size, tmp_path):
    module = families.module(name)
    model = families.ours(name, module, devices(2)).resize_token_embeddings(vocab_size)
    module.resize_token_embeddings(vocab_size)
    assert model.grads().keys() == dict(module.named_parameters()).keys()
    for key, weight in module.state_dict().items():
        np.testing.assert_allclose(model.state_dict()[key], weight, atol=1e-4)
    inputs = {
        "input_ids": [[vocab_size - 1, 5, vocab_size - 2]],
        "labels": [[3, vocab_size - 1, 4]],
    }
    model.save_pretrained(tmp_path)
    expected = reference.step(families.from_folder(name, tmp_path), inputs)
    models.assert_step_matches(models.step(model, inputs), expected)


def test_resizing_keeps_flans_head_separate():
    model = bs.init(models.config("flan"))
    head = bs.init(models.config("flan")).state_dict()["lm_head.weight"]
    assert model.resize_token_embeddings(68, pad_to_multiple_of=8).config["vocab_size"] == 72
    np.testing.assert_array_equal(model.state_dict()["lm_head.weight"][:67], head)


def test_a_model_is_saved_although_the_file_with_its_vision_weights_was_overwritten(tmp_path):
    module = families.module("gemma3")
    module.save_pretrained(tmp_path / "base")
    model = bs.spread_on_devices(tmp_path / "base", ["cpu"])
    (tmp_path / "base/model.safetensors").write_bytes(b"something else")
    with pytest.warns(bs.Warning, match="saved without model.*which it does not use"):
        model.save_pretrained(tmp_path / "tuned")
    families.assert_same_outputs(
        "gemma3", bs.spread_on_devices(tmp_path / "tuned", ["cpu"]), module
    )
