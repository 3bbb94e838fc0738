"""What each release saved over a base model must open, and go on to the same numbers.

A release's tuning/ has two base models, and the adapters, checkpoints and jobs that name them. Each
test works in a copy, as a user would who has moved them all. `expected.json` has the results of the
runs that were not stopped.
"""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

import blockspread as bs
from blockspread import cli
from blockspread._commands.answer_file import AnswerFile
from checkpoint.test_releases import IDS, OPTIMIZERS, RELEASES, digest, loss_of, train
from support import jobs, tuning
from support.data_files import json_lines

LLAMA = {"model_type": "llama", "vocab_size": 13, "hidden_size": 4, "intermediate_size": 6}
LLAMA |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
LLAMA |= {"initializer_range": 0.5, "attention_dropout": 0.1, "eos_token_id": 1}
MIXTRAL = {**LLAMA, "model_type": "mixtral", "num_hidden_layers": 1, "num_local_experts": 3}
QUANTIZE = {"*": "nf4", "*.mlp.*": "int8"}
# For each checkpoint of version 3: its base's quantization, and whether it holds every weight.
CHECKPOINTS = {
    "lora": (None, False),
    "qlora": (QUANTIZE, False),
    "self-contained": (QUANTIZE, True),
    "parts": (QUANTIZE, True),
}
PAIRS = [{"prompt": f"{word} ", "chosen": word, "rejected": "six"} for word in tuning.DIGITS[:4]]
RUN = """model: base
train_file: pairs.jsonl
lora_r: 1
lora_target_modules: [v_proj]
max_steps: 4
per_device_train_batch_size: 2
learning_rate: 5e-2
adam_epsilon: 1e-4
logging_steps: 1
save_adapter_only: true
quiet: true
devices: cpu
"""
GENERATE = ["generate", "base", "--input=prompts.txt", "--output=answers.jsonl", "--resume"]
GENERATE += ["--devices=cpu", "--max-new-tokens=3", "--max-rows=1"]
# A partial file of answers knows its model's files by their dates, which git does not keep.
DATE = 10**9


@pytest.fixture(params=sorted(RELEASES.glob("*/tuning")), ids=lambda path: path.parent.name)
def expected(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "moved"))
    os.utime("base/model.safetensors", (DATE, DATE))
    return json.loads(Path("expected.json").read_text())


def rewrite(path, change):
    contents = json.loads(Path(path).read_text())
    change(contents)
    Path(path).write_text(json.dumps(contents))


def figures_of(result):
    return [entry[name] for entry in result.history for name in ("loss", "rewards/margins")]


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_resumes(expected, devices, name):
    model = bs.load("base", quantize=CHECKPOINTS[name][0])
    optimizer = OPTIMIZERS["adamw"](adapted(model).spread_on_devices(devices(2), device_map="even"))
    assert bs.load_checkpoint(name, model, optimizer) == {"epoch": 3}
    assert (digest(model), optimizer.steps) == (expected[name]["digest"], 2)
    assert train(model, optimizer, 3) == pytest.approx(expected[name]["losses"], rel=1e-5)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_opens_as_a_model(expected, name):
    if not CHECKPOINTS[name][1]:
        with pytest.raises(bs.CheckpointError, match=r"Set base\.name in"):
            bs.load(name)
        rewrite(f"{name}/checkpoint.json", lambda found: found["base"].update(name="base"))
    assert digest(bs.spread_on_devices(name, ["cpu"])) == expected[name]["digest"]


@pytest.mark.parametrize("name", ["experts-adapter", "quantized", "finished"])
def test_a_model_opens(expected, name):
    model = bs.spread_on_devices(name, ["cpu"])
    assert digest(model) == expected[name]["digest"]
    assert loss_of(model) == pytest.approx(expected[name]["loss"], rel=1e-5)


def test_an_adapter_brings_its_new_tokens(expected):
    """The file holds their rows, so their adapter comes back only up to rounding."""
    for model in (bs.load("adapter"), bs.load("base").load_adapter("adapter")):
        logits = model.spread_on_devices(["cpu"])([[3, 14]]).logits.numpy()[0, 1]
        assert logits == pytest.approx(expected["adapter"], abs=1e-5)


def test_a_run_of_dpo_resumes_from_its_file_of_options(expected):
    result = bs.fit(config="run.yaml", output_dir="stopped", resume=True)
    assert figures_of(result) == pytest.approx(expected["fit"], rel=1e-4, abs=1e-6)
    assert loss_of(result.model) == pytest.approx(expected["finished"]["loss"], rel=1e-4)


def test_answers_resume(expected, capsys):
    assert cli.main(GENERATE) == 0
    assert "resuming after 2 of 4" in capsys.readouterr().err
    assert Path("answers.jsonl").read_text() == expected["answers"]
    assert cli.main(GENERATE) == 0
    assert "is complete already" in capsys.readouterr().err


def test_a_newer_version_of_each_format_is_refused(expected, capsys):
    rewrite("lora/checkpoint.json", lambda found: found.update(version=99))
    rewrite("adapter/blockspread.json", lambda found: found.update(version=99))
    rewrite(
        "stopped/checkpoint-2/checkpoint.json", lambda at: at["extra"]["fit"].update(version=99)
    )
    for call in [
        lambda: bs.load("lora"),
        lambda: bs.load_checkpoint("lora", bs.load("base")),
        lambda: bs.load("adapter"),
        lambda: bs.load("base").load_adapter("adapter"),
        lambda: bs.fit(config="run.yaml", output_dir="stopped", resume=True),
    ]:
        with pytest.raises(bs.CheckpointError, match=r"version 99.* this blockspread reads"):
            call()
    partial = Path("answers.jsonl.partial")
    partial.write_text(newer := partial.read_text().replace('"version": 1', '"version": 99'))
    assert cli.main(GENERATE) == 1
    assert "has version 99, but this blockspread reads" in capsys.readouterr().err
    assert partial.read_text() == newer


def adapted(model):
    return model.add_lora(r=1, target_modules=["v_proj"])


def save_checkpoint(name, **placement):
    quantize, is_whole = CHECKPOINTS[name]
    model = adapted(bs.load("base", quantize=quantize)).spread_on_devices(["cpu"], **placement)
    optimizer = OPTIMIZERS["adamw"](model.train(seed=1))
    train(model, optimizer, 2)
    bs.save_checkpoint(name, model, optimizer, extra={"epoch": 3}, self_contained=is_whole)
    return {"digest": digest(model), "losses": train(model, optimizer, 3)}


def described(model):
    return {"digest": digest(model), "loss": loss_of(model)}


def save_models():
    expected = {}
    model = adapted(bs.spread_on_devices("base", ["cpu"]))
    model.resize_token_embeddings(15)
    optimizer = OPTIMIZERS["adamw"](model)
    model.forward_backward(IDS + 4, labels=IDS + 4)
    optimizer.step()
    model.save_adapter("adapter")
    expected["adapter"] = model([[3, 14]]).logits.numpy()[0, 1].tolist()

    model = bs.spread_on_devices("experts", ["cpu"])
    model.add_lora(r=1, target_modules=["v_proj"], target_parameters=["gate_up_proj", "down_proj"])
    train(model, OPTIMIZERS["adamw"](model), 2)
    model.save_adapter("experts-adapter")
    expected["experts-adapter"] = described(model)

    model = bs.spread_on_devices("experts", ["cpu"], quantize={"*.self_attn.*": "nf4"})
    model.save_pretrained("quantized")
    return expected | {"quantized": described(model)}


def save_fit():
    def stop(entry):
        if entry["step"] == 2:
            signal.raise_signal(signal.SIGINT)

    Path("run.yaml").write_text(RUN)
    Path("pairs.jsonl").write_text(json_lines(PAIRS))
    result = bs.fit(config="run.yaml", output_dir="finished")
    with pytest.raises(KeyboardInterrupt):
        bs.fit(config="run.yaml", output_dir="stopped", callback=stop)
    return {"fit": figures_of(result), "finished": described(result.model)}


def save_answers(patch):
    def add_two(file, record):
        if len(file.answers) == 2:
            raise KeyboardInterrupt
        add(file, record)

    Path("prompts.txt").write_text("one two\nthree\nfour five six\nseven\n")
    assert cli.main(GENERATE) == 0
    answers, add = Path("answers.jsonl").read_text(), AnswerFile.add
    Path("answers.jsonl").unlink()
    patch.setattr(AnswerFile, "add", add_two)
    assert cli.main(GENERATE) == 130
    return {"answers": answers}


def save_tuning(folder):
    folder.mkdir()
    bs.init(MIXTRAL).save_pretrained(folder / "experts")
    bs.init(LLAMA).save_pretrained(folder / "base")
    tuning.write_tokenizer(folder / "base", tuning.VOCABULARY[:13])
    os.utime(folder / "base/model.safetensors", (DATE, DATE))
    status, output, errors = jobs.run(2, __file__, folder)
    assert status == 0, errors
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        expected = {name: save_checkpoint(name) for name in CHECKPOINTS if name != "parts"}
        expected |= {"parts": json.loads(output)} | save_models() | save_fit() | save_answers(patch)
    (folder / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")


if __name__ == "__main__":  # one of the two processes that write a checkpoint in parts
    os.chdir(sys.argv[1])
    mesh = bs.Mesh(pipeline=2)
    found = save_checkpoint("parts", mesh=mesh, device_map="even")
    if mesh.rank == 0:
        print(json.dumps(found))
