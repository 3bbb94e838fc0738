"""`fit` trains adapters over quantized weights, and saves what transformers and PEFT load."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers

import blockspread as bs
from blockspread import cli
from support import models, tuning

PAIRS = tuning.pairs(8)
QLORA = {"quantize": "nf4", "lora_r": 2, "max_steps": 4, "batch_size": 4}


@pytest.fixture
def base(tmp_path):
    return tuning.save_model(tmp_path / "base", "causal-lm")


def test_the_folder_has_the_merged_model_and_an_adapter_for_the_quantized_base(base, tmp_path):
    result = tuning.fit(base, PAIRS, output_dir=tmp_path / "out", **QLORA)
    assert set(result.model.quantization.values()) == {"nf4"}
    ids = np.array([tuning.ids("say one two =")])
    expected = result.model.eval()(ids).logits.numpy()

    bs.load(base, quantize="nf4").save_pretrained(tmp_path / "decoded", dtype="float32")
    load = transformers.AutoModelForCausalLM.from_pretrained
    decoded = load(tmp_path / "decoded")
    with torch.no_grad():
        assert np.abs(decoded(torch.tensor(ids)).logits.numpy() - expected).max() > 1e-3
        adapted = peft.PeftModel.from_pretrained(decoded, tmp_path / "out/adapter")
        for module in (load(tmp_path / "out"), adapted):
            assert module(torch.tensor(ids)).logits.numpy() == pytest.approx(expected, abs=1e-5)


def test_a_bfloat16_run_saves_its_merged_model_in_bfloat16(base, tmp_path):
    tuning.fit(base, PAIRS, output_dir=tmp_path / "out", bf16=True, **QLORA)
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert (config["dtype"], "quantization_config" in config) == ("bfloat16", False)


def test_every_way_to_ask_trains_the_same_model(base, tmp_path):
    def history(model, **changes):
        return tuning.fit(model, PAIRS, **QLORA | changes).history

    bs.load(base, quantize="nf4").save_pretrained(tmp_path / "nf4")
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    expected = history(base)
    assert history(base, quantize=None) != expected
    assert history(base, quantize=None, quantization_config=config) == expected
    assert history(base, quantize="transformer.h=nf4") == expected
    assert history(bs.load(base)) == expected
    assert history(bs.load(base, quantize="nf4"), quantize=None) == expected
    assert history(tmp_path / "nf4", quantize=None) == expected


def test_a_run_resumes_only_with_the_same_types(base, tmp_path):
    options = QLORA | {"output_dir": tmp_path / "out", "lr_scheduler_type": "constant"}
    tuning.fit(base, PAIRS, **options | {"max_steps": 2})
    with pytest.raises(bs.CheckpointError, match="in nf4, but this model has it in fp4"):
        tuning.fit(base, PAIRS, resume=True, **options | {"quantize": "fp4"})
    resumed = tuning.fit(base, PAIRS, resume=True, **options).model.state_dict()
    whole = tuning.fit(base, PAIRS, **options | {"output_dir": None}).model.state_dict()
    assert all(np.array_equal(resumed[name], whole[name]) for name in whole)


def test_a_run_that_saved_over_its_quantized_base_resumes_as_advised(base, tmp_path):
    bs.load(base, quantize="nf4").save_pretrained(folder := tmp_path / "nf4")
    options = QLORA | {"quantize": None, "lr_scheduler_type": "constant"}
    whole = tuning.fit(folder, PAIRS, **options).model.state_dict()
    options["output_dir"] = folder
    with pytest.warns(bs.Warning, match="old files are kept"):
        tuning.fit(folder, PAIRS, overwrite_output_dir=True, **options | {"max_steps": 2})
    with pytest.raises(bs.CheckpointError, match="quantize= of that run, which used nf4"):
        tuning.fit(folder, PAIRS, resume=True, **options)
    with pytest.warns(bs.Warning, match="rounding it to 4 bits can undo"):
        resumed = tuning.fit(folder, PAIRS, resume=True, **options | {"quantize": "nf4"})
    assert models.same_bits(resumed.model.state_dict(), whole)


def test_self_contained_checkpoints_need_no_base(base, tmp_path):
    out = tmp_path / "out"
    tuned = tuning.fit(base, PAIRS, output_dir=out, self_contained_checkpoints=True, **QLORA).model
    shutil.rmtree(base)
    other = bs.init(tuned.config, quantize="nf4").spread_on_devices(["cpu"])
    bs.load_checkpoint(out / "checkpoint-4", other)
    assert models.same_bits(other.state_dict(), tuned.state_dict())


def test_a_quantized_checkpoint_is_not_advised_to_quantize(tmp_path):
    base = tuning.save_model(tmp_path / "base", "causal-lm", n_embd=192)
    bs.load(base, quantize="int8").save_pretrained(tmp_path / "int8")
    size = (tmp_path / "int8/model.safetensors").stat().st_size
    with pytest.raises(bs.PlacementError) as caught:
        tuning.fit(tmp_path / "int8", PAIRS, lora_r=2, devices=["cpu"], max_memory=size)
    assert "quantize=" not in str(caught.value)


def test_training_without_lora_is_refused_before_the_data_is_read(base, tmp_path, capsys):
    bs.load(base, quantize="int8").save_pretrained(tmp_path / "int8")
    for model, options in [(base, {"quantize": "nf4"}), (tmp_path / "int8", {})]:
        with pytest.raises(ValueError, match="cannot be trained; pass lora_rank=8 to"):
            tuning.fit(model, "absent.csv", **options)
    files = ["--train=absent.csv", f"--output-dir={tmp_path}/out", "--devices=cpu"]
    assert cli.main(["finetune", str(base), *files, "--quantize=nf4"]) == 1
    assert "pass --lora-r 8 to" in capsys.readouterr().err
    with pytest.raises(ValueError, match="h.1.* cannot be trained"):
        tuning.fit(base, PAIRS, quantize="nf4", freeze="transformer.h.0")
    assert tuning.fit(base, PAIRS, quantize="nf4", freeze="transformer.h", max_steps=1).steps == 1


def test_generate_takes_the_same_flags(base, capsys):
    flags = ["--devices=cpu", "--max-new-tokens=8", "--json", "--bf16", "--quantize=*=fp4"]
    assert cli.main(["generate", str(base), "say one", *flags]) == 0
    model = bs.load(base, dtype="bfloat16", quantize={"*": "fp4"}).spread_on_devices(["cpu"])
    expected = model.generate([tuning.ids("say one")], max_new_tokens=8).tolist()
    assert [json.loads(capsys.readouterr().out)["ids"]] == expected


def test_an_adapter_alone_is_saved_and_generates_over_the_quantized_base(base, tmp_path, capsys):
    options = QLORA | {"learning_rate": 0.3, "output_dir": tmp_path / "out"}
    tuned = tuning.fit(base, PAIRS, save_adapter_only=True, **options).model.eval()
    assert not list((tmp_path / "out").glob("*.safetensors"))

    def generate(*flags):
        common = ["--devices=cpu", "--max-new-tokens=8", "--json", "--quantize=NF4"]
        assert cli.main(["generate", str(base), "say one", *common, *flags]) == 0
        return [json.loads(capsys.readouterr().out)["ids"]]

    expected = tuned.generate([tuning.ids("say one")], max_new_tokens=8).tolist()
    assert generate(f"--adapter={tmp_path}/out/adapter") == expected != generate()
