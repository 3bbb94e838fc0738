"""LoRA gives PEFT's results, and reads and writes PEFT's files."""

import json

import numpy as np
import peft
import pytest
import torch
from safetensors.numpy import load_file

import blockspread as bs
from blockspread._io.stored import uniform
from support import families, models, reference
from support.adapters import adapted, base, plain_names
from support.models import assert_step_matches

pytestmark = pytest.mark.filterwarnings("ignore:::peft")


@pytest.mark.parametrize("name", families.TRAINED)
def test_pefts_adapter_gives_its_logits_and_gradients(devices, name, tmp_path):
    targets = ["k", "o", "wi_1"] if name == "t5 tagger" else "all-linear"
    peer, inputs = adapted(name, tmp_path, target_modules=targets), families.batch(name)
    model = base(name, devices(3)).load_adapter(tmp_path)
    families.assert_same_outputs(name, model, peer)
    assert_step_matches(models.step(model, inputs), plain_names(reference.step(peer, inputs)))
    if name != "t5 tagger":
        prompt = inputs["input_ids"][:1, :5]
        settings = {"max_new_tokens": 6, "num_beams": 2, "pad_token_id": 1}
        expected = peer.generate(input_ids=torch.from_numpy(prompt), **settings)
        assert model.generate(prompt, **settings).tolist() == expected.tolist()

    assert not model.merge_adapter().has_adapter
    merged = peer.merge_and_unload().state_dict()
    assert model.state_dict().keys() == merged.keys()
    for key, weight in model.state_dict().items():
        np.testing.assert_allclose(weight, merged[key], atol=1e-6)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (
            "t5",
            {
                "use_rslora": True,
                "rank_pattern": {"v": 5},
                "alpha_pattern": {"EncDecAttention.q": 2},
            },
        ),
        ("llama", {"layers_to_transform": [1], "modules_to_save": ["lm_head", "norm"]}),
        ("bart", {"bias": "lora_only"}),
        ("gpt2", {"bias": "all"}),
    ],
)
def test_pefts_options_survive_a_round_trip(name, options, tmp_path):
    peer, inputs = adapted(name, tmp_path / "theirs", **options), families.batch(name)
    model = base(name, ["cpu"]).load_adapter(tmp_path / "theirs")
    assert_step_matches(models.step(model, inputs), plain_names(reference.step(peer, inputs)))
    model.save_adapter(tmp_path / "ours")
    theirs, ours = (
        load_file(tmp_path / who / "adapter_model.safetensors") for who in ("theirs", "ours")
    )
    assert models.same_bits(ours, theirs)


@pytest.mark.parametrize("name", families.TRAINED)
def test_our_adapter_trains_and_loads_in_peft(name, tmp_path):
    model = base(name, ["cpu"] * 2)
    optimizer = bs.AdamW(model, lr=0.02)
    before = model.state_dict()
    model.add_lora(r=3, lora_alpha=5, lora_dropout=0.1)
    families.assert_same_outputs(name, model, families.module(name))
    defaults = plain_names(reference.step(adapted(name, tmp_path / "theirs"), families.batch(name)))
    assert {k: g.shape for k, g in model.grads().items()} == {
        k: g.shape for k, g in defaults[1].items()
    }

    history = families.train(name, model, optimizer, [0] * 4)
    assert history[-1][0] < history[0][0]
    after = model.state_dict()
    assert all(np.array_equal(after[k], before[k]) or "classifier" in k for k in before)
    model.save_adapter(tmp_path / "ours")
    peer = peft.PeftModel.from_pretrained(families.module(name), tmp_path / "ours")
    families.assert_same_outputs(name, model, peer)

    model.save_pretrained(tmp_path / "merged")
    families.assert_same_outputs(name, model, families.from_folder(name, tmp_path / "merged"))
    assert model.has_adapter


def test_lora_a_starts_as_in_peft_and_depends_only_on_the_seed(gpus):
    first = bs.init(models.config()).add_lora(r=64).spread_on_devices(["cpu"]).state_dict()
    second = bs.init(models.config()).spread_on_devices(gpus(2)).add_lora(r=64).state_dict()
    assert models.same_bits(first, second)
    name = "encoder.block.0.layer.0.SelfAttention.{}.lora_A.weight"
    a, bound = first[name.format("q")], 19**-0.5
    assert 0.99 * bound < abs(a).max() <= bound
    assert a.std() == pytest.approx(bound / 3**0.5, rel=0.05)
    assert not np.array_equal(a, first[name.format("v")])
    other = bs.init(models.config()).add_lora(r=64, seed=1).state_dict()
    assert not np.array_equal(a, other[name.format("q")])


def test_lora_a_is_one_stream_however_it_is_read():
    whole = np.random.default_rng([3, 7]).uniform(-0.5, 0.5, (5, 3, 4)).astype(np.float32)
    np.testing.assert_array_equal(next(uniform((5, 3, 4), 0.5, (3, 7)).pieces(2, 4)), whole[2:4])


def test_dropout_acts_on_the_adapters_input_alone(tmp_path):
    inputs = families.batch("llama")  # which has no dropout of its own
    model = base("llama", ["cpu"]).add_lora(lora_dropout=0.5)
    assert float(model.train()(**inputs).loss) == float(model.eval()(**inputs).loss)
    adapted("llama", tmp_path, lora_dropout=0.5)
    model.load_adapter(tmp_path)
    assert float(model.train()(**inputs).loss) != float(model.eval()(**inputs).loss)


def test_resized_and_unfrozen_weights_go_with_the_adapter(tmp_path):
    model = base("gpt2", ["cpu"]).resize_token_embeddings(70).add_lora().unfreeze("*.c_attn.bias")
    families.train("gpt2", model, bs.AdamW(model, lr=0.05), [0, 1])
    model.save_adapter(tmp_path)
    module = families.module("gpt2")
    module.resize_token_embeddings(70, mean_resizing=False)
    families.assert_same_outputs("gpt2", model, peft.PeftModel.from_pretrained(module, tmp_path))
    for again in (base("gpt2", ["cpu"]), base("gpt2", ["cpu"]).resize_token_embeddings(70)):
        found = again.load_adapter(tmp_path).state_dict()
        for key, weight in model.state_dict().items():
            np.testing.assert_allclose(found[key], weight, atol=1e-7)


def test_an_adapter_in_pytorchs_format(tmp_path):
    peer = adapted("t5", tmp_path / "new")
    peer.save_pretrained(tmp_path / "old", safe_serialization=False)
    families.assert_same_outputs("t5", base("t5", ["cpu"]).load_adapter(tmp_path / "old"), peer)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "sets use_dora to True"),
        ({"init_lora_weights": "pissa"}, "sets init_lora_weights to 'pissa'"),
        ({"peft_type": "IA3"}, "its peft_type is 'IA3'"),
        ({"r": 4}, r"lora_A.weight is float32 \[3, 19\], not float \[4, 19\]"),
        ({"lora_alpha": "x"}, "lora_alpha must be a number"),
    ],
)
def test_an_adapter_that_we_would_get_wrong_is_refused(change, message, tmp_path):
    adapted("t5", tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    model = base("t5", ["cpu"])
    with pytest.raises(bs.CheckpointError, match=message):
        model.load_adapter(tmp_path)
    assert model.num_parameters(True) == model.num_parameters()


def test_mistakes_are_named(tmp_path):
    model = bs.init(models.config())
    for options, message in [
        (
            {"target_modules": ["q_proj"]},
            "matches nothing; the blocks' linear layers are named k, o",
        ),
        ({"target_modules": "q"}, "A string must match a whole name"),
        ({"target_modules": "("}, "not a regular expression"),
        ({"target_modules": ["lm_head"]}, "matches lm_head, but only the linear layers inside"),
        ({"modules_to_save": ["score"]}, "not one of the modules"),
        ({"r": 0}, "r must be from 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.add_lora(**options)
    with pytest.raises(ValueError, match="there is no adapter to save"):
        model.save_adapter(tmp_path)
    with pytest.warns(bs.Warning, match="has query, which matches nothing"):
        model.add_lora(target_modules=["q", "query"])
    with pytest.raises(ValueError, match="has an adapter already"):
        model.add_lora()

    adapted("llama", tmp_path)
    with pytest.raises(bs.CheckpointError, match="not for the linear layers of this model"):
        model.load_adapter(tmp_path)
    with pytest.raises(bs.CheckpointError, match="needs its base model, but does not name it"):
        bs.load(tmp_path)


def test_what_was_trained_goes_with_the_adapter_though_it_is_frozen_again(tmp_path):
    model = base("gpt2", ["cpu"]).add_lora().unfreeze().freeze("*.wte")
    families.train("gpt2", model, bs.AdamW(model, lr=0.05), [0])
    model.freeze().save_adapter(tmp_path)
    assert not any("wte" in key for key in load_file(tmp_path / "adapter_model.safetensors"))
    again = base("gpt2", ["cpu"]).load_adapter(tmp_path)
    assert models.same_bits(again.state_dict(), model.state_dict())


def test_what_a_replaced_adapter_leaves_behind_is_reported(tmp_path):
    adapted("llama", tmp_path / "with head", modules_to_save=["lm_head"])
    adapted("llama", tmp_path / "plain")
    model = base("llama", ["cpu"])
    for name in ("plain", "with head", "with head"):
        model.load_adapter(tmp_path / name)
    with pytest.warns(bs.Warning, match="former adapter's changes to lm_head.weight stay"):
        model.load_adapter(tmp_path / "plain")
