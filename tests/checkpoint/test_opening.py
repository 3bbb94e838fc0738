"""An adapter's or a checkpoint's folder loads as the model that was saved there."""

import json
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import transformers

import blockspread as bs
from blockspread import cli
from support import families, models, tuning
from support.adapters import adapted

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
IDS = np.array([[3, 4, 5, 6], [7, 8, 9, 10]])
RELEASE = Path(__file__).with_name("releases") / "0.1.0"


@pytest.fixture
def base(tmp_path):
    return tuning.save_model(tmp_path / "base", "causal-lm")


def trained(model):
    optimizer = bs.AdamW(model.spread_on_devices(["cpu"] * 2, device_map="even"), lr=0.05)
    model.forward_backward(IDS, labels=IDS)
    optimizer.step()
    return model


def assert_same_model(source, model, **options):
    found = bs.load(source, **options)
    assert "not spread yet" in repr(found)
    logits = found.spread_on_devices(["cpu"])(IDS).logits
    np.testing.assert_allclose(logits, model.eval()(IDS).logits, atol=1e-5)
    for name in ("task", "dtype", "quantization", "has_adapter"):
        assert getattr(found, name) == getattr(model, name)
    work = bs.Workload(2, 4, optimizer=None if model.quantization else "adamw")
    assert str(bs.plan(source, ["cpu"], max_memory="1GiB", workload=work, **options)) == str(
        bs.plan(bs.load(source, **options), ["cpu"], max_memory="1GiB", workload=work)
    )
    return found


def edit(path, change):
    contents = json.loads(path.read_text())
    change(contents)
    path.write_text(json.dumps(contents))


TUNINGS = {
    "whole": lambda base: bs.load(base).freeze_embeds(),
    "lora": lambda base: bs.load(base).add_lora(),
    "qlora": lambda base: bs.load(base, dtype="bfloat16", quantize={"*": "nf4"}).add_lora(),
    "new tokens": lambda base: (
        bs.load(base, quantize="int8").add_lora().resize_token_embeddings(20)
    ),
    "untied": lambda base: bs.load(base).add_lora(modules_to_save=["lm_head"]),
}


@pytest.mark.parametrize("kind", TUNINGS)
def test_a_checkpoint_and_an_adapter_give_the_trained_model(base, kind, tmp_path):
    model = trained(TUNINGS[kind](base))
    model.generation_config = {"eos_token_id": 7}
    bs.save_checkpoint(tmp_path / "checkpoint", model)
    bs.save_checkpoint(tmp_path / "self-contained", model, self_contained=True)
    if model.has_adapter:
        model.save_adapter(tmp_path / "adapter")
    for name in ["checkpoint", "self-contained", *["adapter"] * model.has_adapter]:
        found = assert_same_model(tmp_path / name, model, dtype="auto")
        assert found.generation_config == {"eos_token_id": 7}
        assert found.num_parameters(True) == model.num_parameters(model.has_adapter)
        found.save_pretrained(tmp_path / "again")
        assert (tmp_path / "again" / "tokenizer.json").exists()
        if model.has_adapter and name != "self-contained":
            trained(found).save_adapter(tmp_path / "further")
            assert_same_model(tmp_path / "further", found, dtype="auto")


def test_a_whole_checkpoint_takes_another_head_and_serves_as_a_base(base, tmp_path):
    bs.save_checkpoint(tmp_path / "run", model := trained(bs.load(base)))
    shutil.rmtree(base)
    with pytest.warns(bs.Warning, match="has no classifier"):
        tagger = bs.load(tmp_path / "run", task="token-classification", num_labels=11)
    name = "transformer.ln_f.weight"
    assert np.array_equal(trained(tagger.add_lora()).state_dict()[name], model.state_dict()[name])
    over = trained(bs.load(tmp_path / "run").add_lora())
    over.save_adapter(tmp_path / "adapter")
    assert_same_model(tmp_path / "adapter", over)


def test_a_damaged_checkpoint_is_refused(base, tmp_path):
    bs.save_checkpoint(tmp_path, trained(bs.load(base)))
    path = tmp_path / "weights.safetensors"
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    with pytest.raises(bs.CheckpointError, match="checksum"):
        bs.load(tmp_path)


@pytest.mark.parametrize("key", ["model", "base", "quantization"])
@pytest.mark.parametrize("value", [3, {"config": 3, "sha256": 3, "types": 3}], ids=str)
def test_a_damaged_record_is_named(base, key, value, tmp_path):
    model = bs.load(base).add_lora()
    model.save_adapter(tmp_path / "adapter")
    path = tmp_path / "adapter" / "blockspread.json"
    named = {"as_named": str(base)} if isinstance(value, dict) else None
    edit(path, lambda record: record.update({key: value | named if named else value}))
    with pytest.raises(bs.CheckpointError, match=r"blockspread\.json is damaged"):
        bs.load(tmp_path / "adapter")


@pytest.mark.parametrize("name", ["whole", "parts", "fit", "stopped/checkpoint-1"])
def test_the_first_releases_checkpoints(name):
    manifest = json.loads((RELEASE / name / "checkpoint.json").read_text())
    resumed = bs.init(manifest["model"]["config"]).spread_on_devices(["cpu"])
    bs.load_checkpoint(RELEASE / name, resumed)
    found = bs.spread_on_devices(RELEASE / name, ["cpu"])
    assert models.same_bits(found.state_dict(), resumed.state_dict())


def test_the_base_is_found_from_another_directory(base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = trained(bs.load("base").add_lora())
    model.save_adapter("adapter")
    monkeypatch.chdir(base)
    assert_same_model(tmp_path / "adapter", model)


def test_the_advice_on_a_missing_base_works(base, tmp_path):
    model = trained(bs.load(base).add_lora())
    model.save_adapter(tmp_path / "adapter")
    bs.save_checkpoint(tmp_path / "run", model)
    moved = str(base.rename(tmp_path / "moved"))
    with pytest.raises(bs.CheckpointError, match="Set base_model_name_or_path in .*adapter_config"):
        bs.load(tmp_path / "adapter")
    edit(
        tmp_path / "adapter" / "adapter_config.json",
        lambda config: config.update(base_model_name_or_path=moved),
    )
    assert_same_model(tmp_path / "adapter", model)
    with pytest.raises(bs.CheckpointError, match=r"Set base\.name in .*checkpoint\.json"):
        bs.load(tmp_path / "run")
    edit(tmp_path / "run" / "checkpoint.json", lambda saved: saved["base"].update(name=moved))
    assert_same_model(tmp_path / "run", model)


def test_an_adapter_is_never_put_on_a_base_that_it_was_not_trained_over(base, tmp_path):
    tuned = trained(bs.load(base))
    tuned.save_pretrained(tmp_path / "tuned")
    trained(tuned.add_lora()).save_adapter(tmp_path / "second")
    with pytest.raises(bs.CheckpointError, match="it was trained over another"):
        bs.load(tmp_path / "second")
    edit(
        tmp_path / "second" / "adapter_config.json",
        lambda config: config.update(base_model_name_or_path=str(tmp_path / "tuned")),
    )
    assert_same_model(tmp_path / "second", tuned)

    model = trained(bs.load(base).add_lora())
    model.save_adapter(tmp_path / "adapter")
    model.save_pretrained(base)
    with pytest.raises(bs.CheckpointError, match="now has other values for"):
        bs.load(tmp_path / "adapter")


@pytest.mark.parametrize("name", ["t5", "bert", "bert classifier", "llama reward model"])
def test_an_adapter_that_peft_made(name, tmp_path):
    peer = adapted(name, tmp_path / "adapter")
    module = families.module(name)
    if name == "bert classifier":  # the base has neither the classifier nor its size
        module = module.bert
        module.config.num_labels = 2
    module.save_pretrained(tmp_path / "base")
    module.config.save_pretrained(tmp_path / "adapter")  # as some trainers do
    edit(
        tmp_path / "adapter" / "adapter_config.json",
        lambda config: config.update(base_model_name_or_path=str(tmp_path / "base")),
    )
    families.assert_same_outputs(name, bs.spread_on_devices(tmp_path / "adapter", ["cpu"]), peer)


@pytest.mark.slow
@pytest.mark.parametrize("spare_rows", [0, 1, 4])
def test_fit_trains_added_tokens_and_every_folder_of_the_run_loads(spare_rows, tmp_path, capsys):
    size, out = len(tuning.VOCABULARY), tmp_path / "out"
    base = tuning.save_model(tmp_path / "base", "causal-lm", vocab_size=size + spare_rows)
    larger = shutil.copytree(base, tmp_path / "larger")
    tuning.write_tokenizer(larger, [*tuning.VOCABULARY, "<a>", "<b>"])
    data, options = (
        [("say <a> = ", "<b> one")] * 2,
        {"lora_r": 2, "quantize": "nf4", "max_steps": 2},
    )
    options |= {"tokenizer": larger, "resize_token_embeddings": True, "save_steps": 2}
    model = tuning.fit(base, data, output_dir=out, save_adapter_only=True, **options).model
    assert model.state_dict()["transformer.wte.token_delta.weight"].all(1).tolist() == [True] * 2
    for folder in (out, out / "adapter", out / "checkpoint-2"):
        assert_same_model(folder, model)
        assert bs.load_tokenizer(folder).encode("<b>") == [size + 1]
        assert cli.main(["generate", str(folder), "say <a>", "--devices=cpu"]) == 0
        assert cli.main(["plan", str(folder), "--devices=cpu"]) == 0
        assert tuning.fit(folder, data, max_steps=1).model.quantization == model.quantization
    assert transformers.AutoTokenizer.from_pretrained(out / "adapter").encode("<b>") == [size + 1]
    peft.AutoPeftModelForCausalLM.from_pretrained(out / "adapter")


def test_fit_keeps_whole_modules_tied_and_a_classifiers_names(base, tmp_path):
    options = {"lora_r": 2, "max_steps": 1, "save_adapter_only": True}
    whole = {"lora_modules_to_save": ["wte"], "output_dir": tmp_path / "whole"}
    model = tuning.fit(base, tuning.pairs(2), **options, **whole).model
    assert "transformer.wte.weight" in model.grads()
    weights = assert_same_model(tmp_path / "whole", model).state_dict()
    assert weights["lm_head.weight"] is weights["transformer.wte.weight"]

    rows = [{"text": word, "label": word} for word in ("one", "two", "three")]
    options |= {"task": "sequence-classification", "output_dir": tmp_path / "classes"}
    with pytest.warns(bs.Warning, match="has no classifier"):
        model = tuning.fit(base, rows, **options).model
    found = assert_same_model(tmp_path / "classes", model)
    assert sorted(found.config["id2label"].values()) == ["one", "three", "two"]


def test_an_adapter_without_a_tokenizer_has_its_bases(base, tmp_path):
    bs.load(base).add_lora().save_adapter(tmp_path / "bare")
    bs.load(base).add_lora().save_adapter(tmp_path / "own", tokenizer=bs.load_tokenizer(base))
    for name in ("bare", "own"):
        tokenizer = bs.load_tokenizer(tmp_path / name)
        assert (tokenizer.encode("one two"), tokenizer.padding_side) == ([4, 5], "left")
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "own")


def test_an_unfinished_run_names_its_checkpoint(base, tmp_path):
    for step in (9, 10):
        bs.save_checkpoint(tmp_path / "out" / f"checkpoint-{step}", trained(bs.load(base)))
    with pytest.raises(bs.CheckpointError, match=r"load one of them, such as .*checkpoint-10$"):
        bs.load(tmp_path / "out")
