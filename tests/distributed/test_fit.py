"""`fit` and ``blockspread finetune`` under mpiexec give the results of one process."""

import json
import signal
import sys

import numpy as np
import pytest

import blockspread as bs
from support import jobs
from support.meshes import Shape

# The last batch has one row, so a replica gets none.
OPTIONS = {"batch_size": 4, "epochs": 2, "logging_steps": 1, "eval_batch_size": 3, "quiet": True}
OPTIONS |= {"learning_rate": 1e-2, "adam_epsilon": 1e-4}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    from support import tuning

    folder = tuning.save_model(tmp_path_factory.mktemp("model"), "seq2seq")
    return folder, tuning.pairs(13), tuning.pairs(4, seed=1)


def fit(shape, job, stop_at=None, **options):
    def callback(entry):
        seen.append(entry)
        if entry["step"] == stop_at:
            signal.raise_signal(signal.SIGTERM)

    seen = []
    if shape.size > 1:
        options |= {"pipeline_parallel": shape.pipeline, "zero": shape.zero}
    try:
        with pytest.MonkeyPatch.context() as patch:
            # Importing it would take each process longer than the run.
            patch.setitem(sys.modules, "rouge_score.rouge_scorer", None)
            result = bs.fit(*job, callback=callback, devices="cpu", **OPTIONS, **options)
    except SystemExit as stop:
        return stop.code
    return result.history, result.predictions, len(seen)


def assert_same_history(found, expected, atol=0):
    assert [entry.keys() for entry in found] == [entry.keys() for entry in expected]
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(list(ours.values()), list(theirs.values()), 1e-4, atol)


@pytest.mark.parametrize("shape", [Shape(2, 1), Shape(2, 2, zero=3)], ids=str)
def test_the_run_matches_that_of_one_process(on, job, shape, tmp_path):
    options = {"predict_with_generate": True, "generation_max_length": 4}
    expected = fit(Shape(), job, **options)
    found = on(shape, fit, job, output_dir=tmp_path, save_steps=3, save_total_limit=1, **options)
    for history, predictions, _ in found:
        assert_same_history(history, expected[0])
        assert predictions == expected[1]
    assert [calls for _, _, calls in found] == [len(expected[0])] + [0] * (shape.size - 1)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-8"]
    assert json.loads((tmp_path / "results.json").read_text())["steps"] == 8


def test_a_signal_to_one_process_stops_all_at_a_checkpoint_that_any_mesh_resumes(on, job, tmp_path):
    assert on(Shape(2, 1, zero=2), fit, job, 2, output_dir=tmp_path) == [143, 143]
    assert on(Shape(2, 2, zero=1), fit, job, 5, output_dir=tmp_path, resume=True) == [143] * 4
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-3", "checkpoint-6"]
    resumed = fit(Shape(), job, output_dir=tmp_path, resume=True)
    assert_same_history(resumed[0], fit(Shape(), job)[0])


def test_a_signal_does_not_wait_for_an_evaluation(on, job, tmp_path):
    assert on(Shape(2, 1), fit, job, 1, output_dir=tmp_path, eval_steps=1) == [143, 143]
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-1"]


def other_data(shape, job):
    rows = job[1][bs.Mesh().rank :]
    with pytest.raises(bs.MismatchError, match="the data's rows is 13 in process 0, but 12"):
        bs.fit(job[0], rows, **OPTIONS)
    return bs.fit(job[0], rows, mesh=False, devices="cpu", **OPTIONS).steps


def test_processes_share_one_set_of_data_unless_they_are_told_to_work_alone(on, job):
    assert on(Shape(2, 1), other_data, job) == [8, 6]


@pytest.mark.slow
def test_the_command_reports_once(job, tmp_path):
    data = tmp_path / "pairs.jsonl"
    data.write_text("".join(json.dumps({"source": a, "target": b}) + "\n" for a, b in job[1]))
    command = ["-m", "blockspread", "finetune", job[0], "--output-dir", tmp_path / "out", "--json"]
    flags = ["--devices", "cpu", "--zero", "3", "--max-steps", "2"]
    status, output, errors = jobs.run(2, *command, *flags, "--train", data)
    assert status == 0, errors
    assert json.loads(output)["steps"] == 2
    assert errors.count("in each of 2 replicas") == errors.count("Saved the model") == 1
    bs.load(tmp_path / "out")

    status, _, errors = jobs.run(2, *command, *flags, "--train", data)
    assert status != 0
    assert errors.count("already has") == 2


@pytest.mark.parametrize("kind", ["preferences", "packs"])
def test_preferences_and_packs_are_divided_among_the_replicas(on, kind, tmp_path):
    from support import chats, tuning

    data, options = tuning.pairs(13), {"packing": True, "max_seq_length": 20, "lora_r": 2}
    if kind == "preferences":
        data, options = [{"prompt": p, "chosen": c, "rejected": "ten"} for p, c in data[:5]], {}
    job = chats.save_model(tmp_path), data, data[:4]
    expected = fit(Shape(), job, **options)
    for history, _, _ in on(Shape(2, 2), fit, job, **options):
        assert_same_history(history, expected[0], atol=1e-5)
