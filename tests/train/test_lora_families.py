"""Every family's adapters are PEFT's, on classifiers and on experts too."""

import json

import numpy as np
import peft
import pytest
import torch
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as PEFT_DEFAULTS
from safetensors.numpy import load_file, save_file

import blockspread as bs
from support import families, models, reference
from support.adapters import adapted, base, plain_names
from support.effort import THOROUGH
from support.models import assert_step_matches

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
NAMES = list(families.FAMILIES) if THOROUGH else families.KINDS
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
WEIGHTS = "adapter_model.safetensors"


def assert_same_step(name, model, peer):
    inputs = families.batch(name)
    families.assert_same_outputs(name, model, peer)
    if model.task != "encoder":
        expected = plain_names(reference.step(peer, inputs), peer)
        assert_step_matches(models.step(model, inputs, micro_batches=2), expected)


def load_in_peft(module, folder):
    """Also asserts that the file has every tensor that PEFT makes, and no other."""
    peer = peft.PeftModel.from_pretrained(module, folder, is_trainable=True).eval()
    saved = peft.get_peft_model_state_dict(peer, save_embedding_layers=False)
    assert saved.keys() == load_file(folder / WEIGHTS).keys()
    return peer


def assert_same_merge(model, peer):
    merged = peer.merge_and_unload().state_dict()
    for key, weight in model.merge_adapter().state_dict().items():
        np.testing.assert_allclose(weight, merged[key], atol=1e-6)


@pytest.mark.filterwarnings("ignore:.*for modules that blockspread does not run")
@pytest.mark.parametrize("name", NAMES)
def test_pefts_adapter_on_all_linear_layers(name, tmp_path):
    # Unless it is told to train these heads whole, PEFT adapts their last layers.
    children = dict(families.module(name).named_children())
    heads = [
        head
        for head in ("classifier", "score", "classification_head", "sequence_summary")
        if head in children
    ]
    peer = adapted(name, tmp_path, target_modules="all-linear", modules_to_save=heads or None)
    model = base(name, ["cpu"] * 2).load_adapter(tmp_path)
    assert_same_step(name, model, peer)

    ours = base(name, ["cpu"]).add_lora(r=3, target_modules="all-linear")
    assert ours.grads().keys() == model.grads().keys()
    assert_same_merge(model, peer)


@pytest.mark.parametrize("name", [name for name in NAMES if families.task_of(name) != "encoder"])
@pytest.mark.parametrize("targets", [None, "all-linear"])
def test_our_adapter_loads_in_peft(name, targets, tmp_path):
    model = base(name, ["cpu"]).add_lora(r=2, lora_alpha=5, target_modules=targets)
    families.train(name, model, bs.AdamW(model, lr=0.05), [0, 1])
    model.save_adapter(tmp_path)
    assert_same_step(name, model, load_in_peft(families.module(name), tmp_path))
    again = base(name, ["cpu"]).load_adapter(tmp_path)
    assert models.same_bits(again.state_dict(), model.state_dict())


def test_the_default_targets_are_pefts():
    for task, config in families.FAMILIES.values():
        if expected := PEFT_DEFAULTS.get(config["model_type"]):
            model = bs.init({"vocab_size": 67, **config}, task=task)
            assert list(model._state.definition.family.lora_targets) == expected


@pytest.mark.parametrize(
    ("name", "pretrained"),
    [
        ("bert classifier", "bert"),
        ("distilbert multi-label", "distilbert"),
        ("bart classifier", "bart"),
        ("xlm classifier", "xlm"),
        ("gpt2 tagger", "gpt2"),
    ],
)
def test_whatever_the_base_model_lacks_is_trained_and_saved(name, pretrained, tmp_path):
    """transformers draws other weights than we do for what the base model lacks."""
    families.module(pretrained).save_pretrained(tmp_path / "base")
    task = families.task_of(name)

    def load():
        with pytest.warns(bs.Warning, match="starts from random weights"):
            return bs.load(tmp_path / "base", task=task, num_labels=5).spread_on_devices(["cpu"])

    model = load().add_lora()
    auto_class = families.AUTO_CLASSES[task]
    module, report = auto_class.from_pretrained(
        tmp_path / "base", num_labels=5, output_loading_info=True
    )
    assert {key for key in model.grads() if ".lora_" not in key} == set(report["missing_keys"])
    families.train(name, model, bs.AdamW(model, lr=0.05), [0])
    model.save_adapter(tmp_path / "ours")
    families.assert_same_outputs(name, model, load_in_peft(module, tmp_path / "ours"))
    families.assert_same_outputs(name, load().load_adapter(tmp_path / "ours"), module)

    if name in ("bert classifier", "bart classifier"):  # PEFT leaves out the pooler, or the head
        adapted(name, tmp_path / "theirs")
        with pytest.warns(bs.Warning, match="neither the base model nor the adapter.*dense.bias"):
            load().load_adapter(tmp_path / "theirs").save_adapter(tmp_path / "again")
        assert any("dense.bias" in key for key in load_file(tmp_path / "again" / WEIGHTS))


def test_adapters_of_modules_that_are_not_run_are_reported(tmp_path):
    adapted("gemma3", tmp_path, target_modules=["q_proj"])
    with pytest.warns(bs.Warning, match="has model.vision_tower.*does not run"):
        base("gemma3", ["cpu"]).load_adapter(tmp_path)


def test_an_adapter_on_a_classifiers_last_layer_is_refused(tmp_path):
    adapted("bart classifier", tmp_path, target_modules=["out_proj"])
    with pytest.raises(bs.CheckpointError, match="has classification_head.out_proj.lora_A"):
        base("bart classifier", ["cpu"]).load_adapter(tmp_path)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mixtral", {"target_parameters": STACKS[:1]}),
        ("mixtral", {"target_parameters": STACKS[1:], "target_modules": ["q_proj"]}),
        ("mixtral", {"target_modules": ["w1", "w3", "gate"], "use_rslora": True}),
        ("qwen3_moe", {"target_modules": r".*\.(down|k)_proj", "modules_to_save": ["gate"]}),
        ("qwen3_moe balanced", {"target_parameters": [*STACKS, "gate.weight", "o_proj.weight"]}),
    ],
    ids=str,
)
def test_adapters_on_experts_and_routers(name, options, tmp_path):
    peer = adapted(name, tmp_path / "theirs", **options)
    model = base(name, ["cpu"] * 3).load_adapter(tmp_path / "theirs")
    assert_same_step(name, model, peer)
    model.save_adapter(tmp_path / "again")
    theirs, again = (load_file(tmp_path / who / WEIGHTS) for who in ("theirs", "again"))
    assert models.same_bits(again, theirs)
    model.save_pretrained(tmp_path / "merged")
    families.assert_same_outputs(name, model, families.from_folder(name, tmp_path / "merged"))

    ours = base(name, ["cpu"]).add_lora(r=3, **options)
    assert (
        ours._state.definition.build_options.adapters
        == model._state.definition.build_options.adapters
    )
    ours.save_adapter(tmp_path / "ours")
    save_file(theirs, tmp_path / "ours" / WEIGHTS)
    assert_same_step(name, model, load_in_peft(families.module(name), tmp_path / "ours"))
    assert_same_merge(model, peer)


def test_adapters_on_experts_on_each_back_end(devices, tmp_path):
    name = "qwen3_moe balanced"
    peer = adapted(name, tmp_path, target_modules="all-linear")
    model = base(name, devices(2)).load_adapter(tmp_path).gradient_checkpointing_enable()
    assert_same_step(name, model, peer)
    prompt = families.batch(name)["input_ids"][:1, :5]
    settings = {"max_new_tokens": 4, "pad_token_id": 1}
    expected = peer.generate(
        input_ids=torch.from_numpy(prompt), output_router_logits=False, **settings
    )
    assert model.generate(prompt, **settings).tolist() == expected.tolist()


def test_trained_experts_go_with_their_adapter(tmp_path):
    model = base("mixtral", ["cpu"]).add_lora(target_modules="all-linear").unfreeze("*.mlp")
    families.train("mixtral", model, bs.AdamW(model, lr=0.05), [0, 1])
    model.save_adapter(tmp_path)
    peer = peft.PeftModel.from_pretrained(families.module("mixtral"), tmp_path)
    families.assert_same_outputs("mixtral", model, peer)
    again = base("mixtral", ["cpu"]).load_adapter(tmp_path)
    assert models.same_bits(again.state_dict(), model.state_dict())


def write_separate_adapters(folder, **config):
    """Writes an adapter for Mixtral as transformers 4 had it, and returns the merged model."""
    families.module("mixtral").save_pretrained(folder / "merged")
    weights, factors = load_file(folder / "merged/model.safetensors"), {}
    random = np.random.default_rng(0)
    config = {"peft_type": "LORA", "r": 3, "lora_alpha": 5, **config}
    config["target_modules"] = ["w1", "w2", "w3", "gate", "q_proj"]
    for key, weight in weights.items():
        if key.split(".")[-2] in config["target_modules"]:
            a = random.normal(0, 0.2, (3, weight.shape[1])).astype(np.float32)
            b = random.normal(0, 0.2, (len(weight), 3)).astype(np.float32)
            stem = f"base_model.model.{key.removesuffix('.weight')}"
            factors |= {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
            weight += 5 / (3**0.5 if config.get("use_rslora") else 3) * b @ a
    save_file(weights, folder / "merged/model.safetensors", {"format": "pt"})
    save_file(factors, folder / WEIGHTS)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return families.from_folder("mixtral", folder / "merged")


@pytest.mark.parametrize("use_rslora", [False, True])
def test_an_adapter_for_each_expert_is_joined(use_rslora, tmp_path):
    merged = write_separate_adapters(tmp_path, use_rslora=use_rslora)
    model = base("mixtral", ["cpu"]).load_adapter(tmp_path)
    families.assert_same_outputs("mixtral", model, merged)
    model.save_adapter(tmp_path / "ours")
    assert_same_step("mixtral", model, load_in_peft(families.module("mixtral"), tmp_path / "ours"))


@pytest.mark.parametrize(
    ("config", "lost", "message"),
    [
        ({"lora_dropout": 0.1}, None, "set lora_dropout to 0"),
        ({"alpha_pattern": {"w3": 2}}, None, "alphas differ among the projections in model.lay"),
        ({}, "experts.4.w3", "2 missing: model.layers.0.mlp.experts.4.w3.lora_A.weight"),
    ],
)
def test_separate_adapters_that_cannot_be_joined_are_refused(config, lost, message, tmp_path):
    write_separate_adapters(tmp_path, **config)
    tensors = load_file(tmp_path / WEIGHTS)
    save_file({k: v for k, v in tensors.items() if f".{lost}." not in k}, tmp_path / WEIGHTS)
    with pytest.raises(bs.CheckpointError, match=message):
        base("mixtral", ["cpu"]).load_adapter(tmp_path)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mixtral", {"target_modules": ["w1"]}, "both of the experts' w1 and w3 or neither"),
        ("mixtral", {"target_modules": ["experts.1.w2"]}, "only some of the experts"),
        ("mixtral", {"target_modules": ["up_proj"]}, "are named gate, k_proj.*w1, w2, w3"),
        ("mixtral", {"target_modules": ["gate"], "lora_dropout": 0.1}, "set lora_dropout to 0"),
        ("mixtral", {"target_parameters": ["w2"]}, "end with experts.down_proj"),
        ("mixtral", {"target_parameters": ["norm.weight"]}, "matches model.norm, but only"),
        ("mixtral", {"target_modules": []}, "target_modules is empty"),
        ("gpt2", {"target_parameters": ["c_proj.weight"]}, "name the layers in target_modules"),
    ],
    ids=str,
)
def test_targets_that_cannot_be_adapted_are_named(name, options, message):
    with pytest.raises(ValueError, match=message):
        base(name, ["cpu"]).add_lora(**options)
