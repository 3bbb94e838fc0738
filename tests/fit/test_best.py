"""`fit` stops early or when its callback says so, and can end with its best weights."""

import json
import shutil
import signal
from types import SimpleNamespace

import numpy as np
import pytest

import blockspread as bs
from blockspread._fit.options import read_options
from blockspread._fit.ranking import choose_ranking
from blockspread._fit.state import State
from support import models, tuning

TRAIN, EVAL = tuning.pairs(18), tuning.pairs(4, seed=1)
OPTIONS = {"max_steps": 8, "eval_steps": 2, "lr_scheduler_type": "constant", "devices": ["cpu"]}
# The loss falls, so the first evaluation is then the best.
FIRST_IS_BEST = {"greater_is_better": True, "load_best_model_at_end": True}
GENERATING = {"predict_with_generate": True, "generation_max_length": 3}


@pytest.fixture
def fit(saved, tmp_path):
    def fit(eval=EVAL, model=saved["seq2seq"], **options):
        return tuning.fit(model, TRAIN, eval, **{**OPTIONS, "output_dir": tmp_path, **options})

    return fit


def checkpoints(folder):
    return sorted(int(path.name.partition("-")[2]) for path in folder.glob("checkpoint-*"))


def interrupt_at(step):
    return lambda entry: (entry["step"] == step and signal.raise_signal(signal.SIGINT)) or None


def assert_same_model(found, expected):
    assert models.same_bits(found.model.state_dict(), expected.model.state_dict())
    assert found.metrics["eval_loss"] == expected.metrics["eval_loss"]
    assert found.predictions == expected.predictions


@pytest.mark.parametrize("rises", [False, True])
def test_the_best_step_and_the_stop_are_those_of_transformers(rises):
    from transformers import EarlyStoppingCallback, Trainer, TrainerControl, TrainerState

    random = np.random.default_rng(0)
    for _ in range(200):
        patience, threshold = int(random.integers(1, 4)), float(random.choice([0, 0.25, 0.5]))
        options = {"early_stopping_patience": patience, "early_stopping_threshold": threshold}
        ranking = choose_ranking(read_options({**options, "greater_is_better": rises}), ["loss"])
        arguments = {"metric_for_best_model": "loss", "save_strategy": "steps"}
        theirs = SimpleNamespace(
            args=SimpleNamespace(**arguments, greater_is_better=rises), state=TrainerState()
        )
        callback, control, ours = (
            EarlyStoppingCallback(**options),
            TrainerControl(),
            State({}, {}, 0),
        )
        while not control.should_training_stop:
            theirs.state.global_step += 1
            metrics = {"eval_loss": random.integers(12) / 4}
            callback.on_evaluate(theirs.args, theirs.state, control, metrics)
            Trainer._determine_best_metric(theirs, metrics, None)
            ours.history.append({"step": theirs.state.global_step, **metrics})
            assert ranking.has_stalled(ours) == control.should_training_stop
            assert ranking.best_first(ours)[0]["step"] == theirs.state.best_global_step


def test_errors_should_fall_and_scores_should_rise():
    names = ["loss", "perplexity", "mse", "mae", "accuracy", "f1", "rougeL"]
    chosen = [choose_ranking(read_options({"metric_for_best_model": n}), names) for n in names]
    assert [each.greater_is_better for each in chosen] == [False] * 4 + [True] * 3


def test_an_early_stop_is_reported_and_lasts_through_a_resume(fit, tmp_path):
    options = {"greater_is_better": True, "early_stopping_patience": 2, "eval_on_start": True}
    for result in (fit(**options), fit(resume=True, **options)):
        assert (result.steps, result.stop_reason, result.best_step) == (6, "early_stopping", 2)
        assert (result.best_checkpoint, checkpoints(tmp_path)) == (None, [6])
        assert result.metrics["eval_loss"] < result.best_metric
    assert json.loads((tmp_path / "results.json").read_text())["stop_reason"] == "early_stopping"
    patient = fit(resume=True, **{**options, "early_stopping_patience": 9})
    assert patient.stop_reason == "finished"
    assert_same_model(patient, fit(output_dir=None))
    assert fit(output_dir=None, **options).steps == 6


@pytest.mark.parametrize("options", [{}, {"lora_r": 2, "bf16": True}], ids=str)
def test_the_result_and_the_folder_are_the_best_model(fit, devices, tmp_path, options):
    options = {**options, "devices": devices(2)}
    result = fit(save_steps=3, save_total_limit=1, **FIRST_IS_BEST, **options)
    expected = fit(max_steps=2, output_dir=tmp_path / "short", **options)
    assert (result.steps, result.best_step, checkpoints(tmp_path)) == (8, 2, [2, 8])
    assert result.best_checkpoint == str(tmp_path / "checkpoint-2")
    assert result.best_metric == result.metrics["eval_loss"]
    assert_same_model(result, expected)
    for file in (tmp_path / "short").glob("[!c]*/*.safetensors"):
        assert (tmp_path / "adapter" / file.name).read_bytes() == file.read_bytes()
    weights = [(at / "model.safetensors").read_bytes() for at in (tmp_path, tmp_path / "short")]
    assert weights[0] == weights[1]


def test_a_better_evaluation_frees_the_former_best(fit, tmp_path):
    result = fit(save_steps=0, save_total_limit=1, load_best_model_at_end=True)
    assert (result.best_step, checkpoints(tmp_path)) == (8, [8])


@pytest.mark.slow
def test_the_best_survives_resumes_even_into_another_folder(fit, tmp_path):
    options = {**FIRST_IS_BEST, **GENERATING, "save_steps": 0, "save_total_limit": 1}
    first, second = tmp_path / "first", tmp_path / "second"
    with pytest.raises(KeyboardInterrupt):
        fit(output_dir=first, callback=interrupt_at(4), **options)
    with pytest.raises(KeyboardInterrupt):
        fit(output_dir=second, resume=first, callback=interrupt_at(6), **options)
    shutil.rmtree(first)
    assert checkpoints(second) == [2, 6]
    expected = fit(max_steps=2, output_dir=None, **GENERATING)
    assert_same_model(fit(output_dir=second, resume=True, **options), expected)
    assert_same_model(fit(**options), expected)


def test_a_best_that_is_gone_or_damaged_is_reported(fit, tmp_path):
    fit(max_steps=4)
    with pytest.warns(bs.Warning, match="at step 2, has no checkpoint"):
        result = fit(resume=True, **FIRST_IS_BEST)
    assert_same_model(result, fit(max_steps=4, output_dir=None))
    (tmp_path / "checkpoint-4/weights.safetensors").write_bytes(b"")
    with pytest.warns(bs.Warning) as caught:
        result = fit(resume=True, **FIRST_IS_BEST)
    assert "that of the last update, and not the best" in str(caught[-1].message)
    assert_same_model(result, fit(output_dir=None))


def test_evaluations_of_other_data_are_not_compared(fit):
    fit(max_steps=4, **FIRST_IS_BEST)
    assert fit(EVAL[:2], resume=True, **FIRST_IS_BEST).best_step == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric_for_best_model": "eval_los"}, "metrics are loss. Did you mean 'loss'"),
        ({"metric_for_best_model": "bleu"}, "needs --predict-with-generate"),
        ({"early_stopping_patience": 1, "eval": None, "eval_steps": None}, "patience needs --eval"),
        ({"load_best_model_at_end": True, "output_dir": None}, "needs an output_dir"),
    ],
)
def test_a_mistake_is_refused_before_the_model_changes(fit, saved, tmp_path, options, message):
    model = bs.load(saved["seq2seq"])
    with pytest.raises(ValueError, match=message):
        fit(model=model, lora_r=2, **options)
    assert not model.has_adapter
    assert not [*tmp_path.iterdir()]


def test_a_callback_ends_the_run_by_returning_false(fit, tmp_path):
    result = fit(logging_steps=1, callback=lambda entry: entry["step"] < 3)
    assert (result.steps, result.stop_reason, checkpoints(tmp_path)) == (3, "callback", [3])
    assert_same_model(result, fit(max_steps=3, output_dir=None))
    assert models.same_bits(bs.load(tmp_path).state_dict(), result.model.state_dict())
    assert_same_model(fit(resume=True, callback=lambda entry: 0), fit(output_dir=None))
    assert fit(output_dir=None, eval_on_start=True, callback=lambda entry: False).steps == 0
