"""No run loses or mixes up another's work, or its own."""

import errno
import faulthandler
import fcntl
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from safetensors import safe_open

import blockspread as bs
from blockspread import cli
from blockspread._fit.evaluation import Evaluator
from blockspread._fit.folder import Folder
from support import models, tuning

TRAIN, EVAL = tuning.pairs(18), tuning.pairs(3, seed=1)
OPTIONS = {"max_steps": 6, "logging_steps": 1, "devices": ["cpu"]}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "runs of mine" / "out"


@pytest.fixture
def fit(saved, out):
    def fit(model=saved["seq2seq"], train=TRAIN, **options):
        return tuning.fit(model, train, **{**OPTIONS, "output_dir": out, **options})

    return fit


def checkpoints(folder):
    return sorted(int(path.name.partition("-")[2]) for path in folder.glob("checkpoint-*"))


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def at_step(step, action, *arguments):
    def callback(entry):
        if entry["step"] == step:
            action(*arguments)

    return callback


def throw(error):
    raise error


def assert_same_run(found, expected):
    assert found.history == expected.history
    assert models.same_bits(found.model.state_dict(), expected.model.state_dict())


@pytest.mark.parametrize("options", [{}, {"resume": True}, {"overwrite_output_dir": True}], ids=str)
def test_a_second_run_is_refused(fit, out, tmp_path, options):
    def start_another():
        (tmp_path / "link").symlink_to(out)
        with pytest.raises(
            ValueError, match=rf"another run \(process {os.getpid()} on .* is using"
        ):
            fit(output_dir=tmp_path / "link", **options)

    fit(callback=at_step(1, start_another))
    assert (tmp_path / "link/model.safetensors").exists()
    assert not [*out.glob(".*")]


HOLDER = """import sys, blockspread as bs
try:
    bs.fit(sys.argv[1], [{"input_ids": [3, 4]}], output_dir=sys.argv[2], devices="cpu", quiet=True,
           logging_steps=1, callback=lambda entry: (print("training", flush=True), input()))
except ValueError as error:
    print(error)
"""


@pytest.mark.slow
def test_one_of_two_processes_gets_the_folder_until_it_is_killed(fit, saved, out):
    command = [sys.executable, "-c", HOLDER, saved["causal-lm"], out]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as one, subprocess.Popen(command, **pipes) as other:
        lines = sorted(each.stdout.readline() for each in (one, other))
        one.kill()
        other.kill()
    assert [line.split()[0] for line in lines] == ["another", "training"]
    assert fit().steps == 6
    assert not [*out.glob(".*")]


def test_a_run_that_never_starts_leaves_nothing(fit, tmp_path):
    with pytest.raises(ValueError, match="holds no examples"):
        fit(train=[])
    assert not [*tmp_path.iterdir()]


def test_a_file_system_without_locks(fit, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: throw(OSError(errno.ENOLCK, "No locks")))
    with pytest.warns(bs.Warning, match="cannot be locked"):
        assert fit().steps == 6


def zero_half(path):
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))


DAMAGE = {
    "truncated weights": lambda at: os.truncate(at / "weights.safetensors", 5000),
    "a zeroed optimizer": lambda at: zero_half(at / "optimizer.safetensors"),
    "earlier weights": lambda at: shutil.copy(at.parent / "checkpoint-2/weights.safetensors", at),
    "no optimizer": lambda at: (at / "optimizer.safetensors").unlink(),
    "a truncated manifest": lambda at: os.truncate(at / "checkpoint.json", 100),
    "no manifest": lambda at: (at / "checkpoint.json").unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_the_advice_on_a_damaged_checkpoint_works(fit, out, damage):
    whole = fit(save_steps=2)
    DAMAGE[damage](out / "checkpoint-6")
    DAMAGE["a zeroed optimizer"](out / "checkpoint-4")
    with pytest.raises(bs.CheckpointError, match="last whole checkpoint is checkpoint-2") as caught:
        fit(resume=True)
    assert_same_run(fit(resume=shlex.split(str(caught.value).rpartition("--resume")[2])[0]), whole)
    assert checkpoints(out) == [2, 6]
    assert_same_run(fit(resume=True), whole)


def test_the_advice_works_on_the_command_line(saved, out, tmp_path, capsys):
    data = tmp_path / "pairs.jsonl"
    data.write_text("".join(json.dumps({"source": a, "target": b}) + "\n" for a, b in TRAIN))
    flags = "--devices cpu --max-steps 2 --save-steps 1 --quiet".split()  # noqa: SIM905
    command = ["finetune", str(saved["seq2seq"]), f"--train={data}", f"--output-dir={out}", *flags]
    assert cli.main(command) == 0
    DAMAGE["truncated weights"](out / "checkpoint-2")
    assert cli.main([*command, "--resume"]) == 1
    advice = capsys.readouterr().err.partition("the same command with ")[2]
    assert cli.main([*command, "--resume", *shlex.split(advice)]) == 0

    for step in (1, 2):
        DAMAGE["truncated weights"](out / f"checkpoint-{step}")
    assert cli.main([*command, "--resume"]) == 1
    assert "without --resume and with --overwrite-output-dir" in capsys.readouterr().err
    assert cli.main([*command, "--overwrite-output-dir"]) == 0


@pytest.fixture
def handle():
    """Sets signals' handlers for one test, whatever the test runner inherited."""
    before = {}
    yield lambda number, handler: before.setdefault(number, signal.signal(number, handler))
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU"])
def test_a_signal_saves_first(fit, out, handle, name):
    handle(number := getattr(signal, name), signal.SIG_DFL)
    with pytest.raises(SystemExit, match=str(128 + number)):
        fit(callback=at_step(2, signal.raise_signal, number))
    assert [path.name for path in out.iterdir()] == ["checkpoint-2"]
    assert signal.getsignal(number) == signal.SIG_DFL


def test_the_programs_own_handlers_keep_working(fit, out, handle, tmp_path):
    def send(*numbers):
        for number in numbers:
            signal.raise_signal(number)

    seen = []
    handle(signal.SIGUSR1, lambda number, frame: seen.append(number))
    handle(signal.SIGHUP, signal.SIG_IGN)  # as under nohup
    with (tmp_path / "stacks").open("w") as stacks:
        faulthandler.register(signal.SIGUSR2, stacks)
        try:
            result = fit(callback=at_step(2, send, signal.SIGUSR1, signal.SIGHUP, signal.SIGUSR2))
        finally:
            faulthandler.unregister(signal.SIGUSR2)
    assert (result.steps, seen) == (6, [signal.SIGUSR1])
    assert "in callback" in (tmp_path / "stacks").read_text()


def test_an_error_in_the_callback_or_an_evaluation_saves_first(fit, out, monkeypatch):
    options = {"eval": EVAL, "eval_steps": 4}
    with pytest.raises(KeyError, match="mine"):
        fit(callback=at_step(2, throw, KeyError("mine")), **options)
    with monkeypatch.context() as patch:
        patch.setattr(Evaluator, "run", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            fit(resume=True, **options)
    assert checkpoints(out) == [2, 4]
    assert_same_run(fit(resume=True, **options), fit(output_dir=None, **options))


def test_a_failed_save_does_not_hide_the_error(fit, out, capsys):
    def fail():
        (out / "checkpoint-2").touch()
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        fit(callback=at_step(2, fail), quiet=False)
    assert "Stopped at step 2, and could not save" in capsys.readouterr().err


@pytest.mark.parametrize("failing", ["the first step", "the first save"])
def test_overwriting_keeps_the_old_run_until_a_new_save_is_whole(fit, out, monkeypatch, failing):
    fit(save_steps=2, lora_r=2)
    before = contents(out)
    if failing == "the first step":
        monkeypatch.setattr(
            bs.Model, "forward_backward", lambda *_, **__: throw(bs.OutOfMemoryError)
        )
    else:
        monkeypatch.setattr(os, "fsync", lambda _: throw(OSError(errno.ENOSPC, "No space")))
    with pytest.raises((bs.OutOfMemoryError, bs.SaveError)):
        fit(save_steps=2, overwrite_output_dir=True)
    assert contents(out) == before


@pytest.mark.parametrize("removals", [0, 2, 5])
def test_a_kill_while_the_old_run_is_removed_never_mixes_the_two(fit, out, tmp_path, removals):
    """The copy is the folder as a kill would leave it."""
    fit(save_steps=2, lora_r=2, max_steps=8)
    remove, calls = Folder._remove, []

    def copying(folder, entry):
        if len(calls) == removals:
            shutil.copytree(out, tmp_path / "killed")
        calls.append(remove(folder, entry))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Folder, "_remove", copying)
        whole = fit(save_steps=4, overwrite_output_dir=True)
    assert_same_run(fit(output_dir=tmp_path / "killed", resume=True), whole)
    assert sorted(os.listdir(tmp_path / "killed")) == sorted(os.listdir(out))
    assert checkpoints(out) == [4, 6]


def test_a_final_save_also_replaces_the_old_run(fit, out):
    fit(lora_r=2)
    with pytest.warns(bs.Warning, match="still has an earlier model"):
        fit(save_steps=0, overwrite_output_dir=True, lora_r=3, save_adapter_only=True)
    assert json.loads((out / "adapter/adapter_config.json").read_text())["r"] == 3
    assert checkpoints(out) == []
    (out / "config.json").unlink()
    with pytest.raises(ValueError, match="already has a model"):
        fit()
    with pytest.raises(ValueError, match="would delete .*adapter, which the model to train needs"):
        fit(out / "adapter", overwrite_output_dir=True)
    fit(save_steps=0, overwrite_output_dir=True)
    assert not (out / "adapter").exists()


def test_relative_paths_do_not_follow_the_working_directory(fit, tmp_path, monkeypatch):
    def moving_away():
        monkeypatch.chdir(tmp_path / "elsewhere")
        yield from TRAIN

    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    first = fit(output_dir="a", save_steps=2, callback=at_step(3, os.chdir, "elsewhere"))
    monkeypatch.chdir(tmp_path)
    assert_same_run(fit(train=moving_away(), output_dir="b", resume="a/checkpoint-2"), first)
    assert (checkpoints(tmp_path / "a"), checkpoints(tmp_path / "b")) == ([2, 4, 6], [6])
    assert first.output_dir == str(tmp_path / "a")
    assert not [*(tmp_path / "elsewhere").iterdir()]


def test_skipped_updates_are_in_the_log_and_the_history(fit, capsys, monkeypatch):
    original, calls = bs.Model.forward_backward, []

    def overflowing(model, **batch):
        calls.append(None)
        if 1 < len(calls) <= 4:  # the gradients add up to infinity, though each loss is finite
            for _ in range(9):
                original(model, **batch, label_weights=np.full(batch["labels"].shape, 3e38))
        return original(model, **batch)

    monkeypatch.setattr(bs.Model, "forward_backward", overflowing)
    with pytest.warns(bs.Warning, match="3 of 6 updates were skipped"):
        result = fit(logging_steps=4, quiet=False)
    assert [entry.get("skipped_steps") for entry in result.history] == [3, None]
    assert "skipped_steps 3" in capsys.readouterr().err


def size(*paths):
    return sum(path.stat().st_size for path in paths)


@pytest.mark.parametrize("lora_r", [None, 2])
def test_a_bfloat16_run_saves_bfloat16_and_exact_adapters(fit, out, lora_r):
    import torch
    from transformers import AutoModelForSeq2SeqLM

    weights = fit(bf16=True, lora_r=lora_r).model.state_dict()
    with safe_open(out / "model.safetensors", "pt") as file:
        names = file.keys()
        assert {file.get_tensor(name).dtype for name in names} == {torch.bfloat16}
    assert AutoModelForSeq2SeqLM.from_pretrained(out).dtype == torch.bfloat16
    if lora_r:
        adapted = bs.load(out).load_adapter(out / "adapter").state_dict()
        assert all(np.array_equal(adapted[key], weights[key]) for key in weights if "lora_" in key)
        # The adapter and AdamW's two moments.
        adapter = size(out / "adapter/adapter_model.safetensors")
        assert 2 * adapter < size(*out.glob("checkpoint-6/*.safetensors")) <= 3 * adapter


def test_a_checkpoint_has_the_tokenizer_and_the_configs(fit, out):
    result = fit()
    assert bs.load_tokenizer(out / "checkpoint-6").encode("one") == result.tokenizer.encode("one")
    for name in ("config.json", "generation_config.json"):
        assert (out / "checkpoint-6" / name).read_text() == (out / name).read_text()


def test_a_run_resumes_on_a_base_that_has_moved(fit, saved, out, tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(saved["seq2seq"], "base")
    whole = fit("base", lora_r=2)
    os.rename("base", "moved")
    with pytest.raises(
        bs.CheckpointError, match="^there is no folder base. .* where that model is"
    ):
        fit("base", lora_r=2, resume=True)
    assert_same_run(fit("moved", lora_r=2, resume=True), whole)
    config = json.loads((out / "adapter/adapter_config.json").read_text())
    assert os.path.samefile(config["base_model_name_or_path"], "moved")
