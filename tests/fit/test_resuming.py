"""An interrupted `fit` resumes exactly, and never overwrites earlier work unasked."""

import json
import shutil
import signal

import pytest
from safetensors.numpy import load_file

import blockspread as bs
from support import models, tuning

TRAIN, EVAL = tuning.pairs(18), tuning.pairs(3, seed=1)
# An epoch has five updates, of two calls each except for one update. Dropout is on.
OPTIONS = {"batch_size": 2, "gradient_accumulation_steps": 2, "epochs": 2, "logging_steps": 4}


@pytest.fixture
def fit(saved, tmp_path):
    def fit(train=TRAIN, **options):
        options = {**OPTIONS, "warmup_steps": 2, "output_dir": tmp_path, **options}
        return tuning.fit(saved["seq2seq"], train, EVAL, **options)

    return fit


def checkpoints(folder):
    return sorted(int(path.name.partition("-")[2]) for path in folder.glob("checkpoint-*"))


def assert_same_run(found, expected):
    assert found.history == expected.history
    assert models.same_bits(found.model.state_dict(), expected.model.state_dict())


def signal_after(patch, owner, method, calls, number=signal.SIGINT):
    original, made = getattr(owner, method), []

    def patched(*arguments, **options):
        result = original(*arguments, **options)
        made.append(None)
        if len(made) >= calls:  # again and again, as an impatient user presses it
            signal.raise_signal(number)
        return result

    patch.setattr(owner, method, patched)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"optim": "adafactor", "fp16": True},
        {"lora_r": 2, "lora_dropout": 0.2, "bf16": True},
        {"lora_r": 2, "quantize": "nf4"},
    ],
    ids=str,
)
def test_a_resumed_run_repeats_the_uninterrupted_one_bit_for_bit(fit, tmp_path, options):
    whole = fit(save_steps=3, **options)
    assert checkpoints(tmp_path) == [3, 6, 9, 10]
    for step in (3, 6):
        resume, folder = tmp_path / f"checkpoint-{step}", tmp_path / str(step)
        assert_same_run(fit(resume=resume, output_dir=folder, **options), whole)
    assert_same_run(fit(resume=True, **options), whole)


@pytest.mark.parametrize(
    ("owner", "method", "calls", "step"),
    [
        (bs.Model, "forward_backward", 5, 2),
        (bs.Optimizer, "step", 4, 4),
        (bs.Model, "forward", 1, 5),
        (bs.Model, "zero_grad", 8, 7),
    ],
    ids=["in mid-accumulation", "in an update", "in an evaluation", "and again as it saves"],
)
def test_ctrl_c_leaves_a_checkpoint_that_resumes_exactly(fit, tmp_path, owner, method, calls, step):
    with pytest.MonkeyPatch.context() as patch:
        signal_after(patch, owner, method, calls)
        with pytest.raises(KeyboardInterrupt):
            fit()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert [path.name for path in tmp_path.iterdir()] == [f"checkpoint-{step}"]
    assert_same_run(fit(resume=True), fit(output_dir=None))


def test_a_lora_run_that_replaced_its_base_can_be_extended(saved, tmp_path):
    def fit(model, **options):
        return tuning.fit(model, TRAIN, lora_r=2, lr_scheduler_type="constant", **options)

    folder = shutil.copytree(saved["seq2seq"], tmp_path / "model")
    with pytest.warns(bs.Warning, match="old files are kept"):
        fit(folder, max_steps=2, output_dir=folder, overwrite_output_dir=True)
    weights = load_file(folder / "checkpoint-2/weights.safetensors")
    assert all(".lora_" in name for name in weights)
    found = fit(folder, max_steps=4, output_dir=folder, resume=True).model.state_dict()
    assert models.same_bits(found, fit(saved["seq2seq"], max_steps=4).model.state_dict())


def test_a_scheduler_can_stop_a_run_and_start_it_again_with_the_same_options(fit, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        signal_after(patch, bs.Optimizer, "step", 2, signal.SIGTERM)
        with pytest.raises(SystemExit, match="143"):
            fit(resume=True)
    assert checkpoints(tmp_path) == [2]
    moved = fit(resume=True, devices=["cpu"] * 3, gradient_checkpointing=True, offload="optimizer")
    assert moved.model.plan.host_bytes > 0
    assert moved.metrics == pytest.approx(fit(output_dir=None).metrics, rel=1e-4)


def test_a_run_that_ran_out_of_memory_goes_on_in_smaller_calls(fit, tmp_path):
    def run_out(entry):
        raise bs.OutOfMemoryError

    with pytest.raises(bs.OutOfMemoryError, match="pass --resume.*with --overwrite-output-dir"):
        fit(callback=run_out)
    assert checkpoints(tmp_path) == [4]
    assert fit(resume=True, batch_size=1, gradient_accumulation_steps=4).steps == 10


def test_ctrl_c_waits_for_the_finished_model_to_be_saved(fit, tmp_path, monkeypatch):
    signal_after(monkeypatch, bs.Model, "save_pretrained", 1)
    with pytest.raises(KeyboardInterrupt):
        fit(save_steps=0)
    assert (tmp_path / "results.json").exists()
    assert checkpoints(tmp_path) == []


def test_only_the_last_checkpoints_are_kept_and_a_run_can_be_extended(fit, tmp_path):
    fit(save_steps=2, save_total_limit=2)
    assert checkpoints(tmp_path) == [8, 10]
    (tmp_path / "checkpoint-12").mkdir()  # as a kill in mid-save may leave it
    with pytest.warns(bs.Warning, match="was to run for 10 steps.* schedule for 12"):
        assert fit(resume=True, max_steps=12).steps == 12


def test_another_run_cannot_be_resumed(fit, tmp_path):
    fit()
    for options, message in [
        ({"learning_rate": 0.5, "seed": 1}, "seed was 42 and is now 1; learning_rate was 0.01"),
        ({"bf16": True}, "dtype was 'float32' and is now 'bfloat16'"),
        ({"train": TRAIN[1:]}, "the training data had 18 rows and now has 17"),
        ({"train": TRAIN[::-1]}, "the training data has other tokens"),
        ({"source_prefix": "say "}, "the training data has other tokens"),
        ({"batch_size": 3}, "gradient_accumulation_steps was 4 and is now 6"),
        ({"epochs": 1}, "beyond this run's last step"),
        ({"resume": tmp_path / "checkpoint-7"}, "is not a complete checkpoint"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(**{"resume": True, **options})

    path = tmp_path / "checkpoint-10/checkpoint.json"
    stored = json.loads(path.read_text())
    state = stored["extra"]["fit"]
    for extra, message in [
        ({"fit": {**state, "version": 2}}, "has version 2 of fit's state"),
        ({"fit": {**state, "step": None}}, "damaged: fit's 'step'"),
        ({"fit": {**state, "step": -1}}, "damaged: fit's 'step'"),
        ({"fit": {**state, "history": [1]}}, "damaged: fit's 'history'"),
        ({"fit": {**state, "losses": [None]}}, "damaged: fit's 'losses'"),
        ({"fit": {**state, "data": {}}}, "damaged: fit's 'data'"),
        ({}, "was not saved by fit"),
    ]:
        path.write_text(json.dumps({**stored, "extra": extra}))
        with pytest.raises(bs.CheckpointError, match=message):
            fit(resume=True)


def test_earlier_work_is_replaced_only_on_request(fit, saved, tmp_path):
    fit(save_steps=4, lora_r=2)
    (tmp_path / "notes.txt").touch()
    with pytest.raises(ValueError, match="has checkpoint-4, checkpoint-8, .* Pass --resume"):
        fit()
    with pytest.raises(ValueError, match="has checkpoint-8, checkpoint-10. Resume from the last"):
        fit(resume=tmp_path / "checkpoint-4")
    with pytest.raises(ValueError, match="already has a model"):
        fit(output_dir=saved["seq2seq"], resume=True)
    with pytest.raises(ValueError, match="holds no examples"):
        fit([], overwrite_output_dir=True)
    assert checkpoints(tmp_path) == [4, 8, 10]

    fit(overwrite_output_dir=True, max_steps=3)
    assert checkpoints(tmp_path) == [3]
    assert (tmp_path / "notes.txt").exists()
    assert not (tmp_path / "adapter").exists()
