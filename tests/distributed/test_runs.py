"""Under mpiexec, a run stops, ranks its evaluations and guards its files as one process does."""

import signal

import pytest

import blockspread as bs
from blockspread._fit.folder import Folder
from blockspread._util.native_handlers import NativeHandler
from support import models, tuning
from support.meshes import Shape

OPTIONS = {"max_steps": 6, "eval_steps": 1, "batch_size": 4, "devices": "cpu", "quiet": True}
OPTIONS |= {"learning_rate": 1e-2, "adam_epsilon": 1e-4}
SHAPE = Shape(2, 1, zero=3)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tuning.save_model(tmp_path_factory.mktemp("model"), "seq2seq")
    return folder, tuning.pairs(13), tuning.pairs(3, seed=1)


def fit(shape, job, at_step_2=None, **options):
    def callback(entry):
        return at_step_2() if at_step_2 and entry["step"] == 2 else None

    try:
        result = bs.fit(*job, callback=callback, zero=shape.zero, **OPTIONS | options)
    except (bs.Error, ValueError, SystemExit) as error:
        return f"{type(error).__name__}: {error}"
    return result.stop_reason, result.steps, result.best_step, result.metrics


def stop():
    return False


def fail():
    raise ValueError("mine")


def hang_up():
    signal.raise_signal(signal.SIGHUP)


def checkpoints(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))


def test_all_ranks_stop_early_and_end_with_the_best(on, job, tmp_path):
    options = {"greater_is_better": True, "early_stopping_patience": 2, "save_total_limit": 1}
    options |= {"load_best_model_at_end": True, "overwrite_output_dir": True}
    expected = fit(Shape(), job, output_dir=tmp_path, **options)
    weights = bs.load(tmp_path).state_dict()
    for found in on(SHAPE, fit, job, output_dir=tmp_path, **options):
        assert found == ("early_stopping", 3, 1, pytest.approx(expected[3], rel=1e-4))
    assert checkpoints(tmp_path) == ["checkpoint-1", "checkpoint-3"]
    for name, found in bs.load(tmp_path).state_dict().items():
        assert found == pytest.approx(weights[name], abs=1e-4)


def test_the_callback_of_rank_0_stops_all(on, job, tmp_path):
    found = on(SHAPE, fit, job, stop, output_dir=tmp_path / "stopped")
    assert [each[:2] for each in found] == [("callback", 2)] * 2
    found = on(SHAPE, fit, job, fail, output_dir=tmp_path / "failed")
    assert all(each.endswith("ValueError: mine") for each in found)
    weights = [at / "checkpoint-2" for at in (tmp_path / "stopped", tmp_path / "failed")]
    loaded = [bs.load(job[0]).spread_on_devices(["cpu"]) for _ in weights]
    list(map(bs.load_checkpoint, weights, loaded))
    assert models.same_bits(*(model.state_dict() for model in loaded))


def with_a_handler_on_rank_0(shape, job, folder):
    handler = (lambda *_: None) if bs.Mesh().rank == 0 else signal.SIG_DFL
    before = signal.signal(signal.SIGHUP, handler)
    try:
        carried_on = fit(shape, job, hang_up)[:2]
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        return carried_on, fit(shape, job, hang_up, output_dir=folder)
    finally:
        signal.signal(signal.SIGHUP, before)


def test_a_signal_ends_all_ranks_unless_its_rank_handles_it(on, job, tmp_path):
    found = on(SHAPE, with_a_handler_on_rank_0, job, tmp_path)
    assert found == [(("finished", 6), "SystemExit: 129")] * 2
    assert checkpoints(tmp_path) == ["checkpoint-3"]


def warned(shape, job, number, folder):
    before = NativeHandler(number).library()
    found = fit(shape, job, lambda: signal.raise_signal(number), output_dir=folder)
    assert NativeHandler(number).library() == before
    return found


def test_mpis_own_handler_does_not_swallow_a_schedulers_warning(on, job, tmp_path):
    assert on(SHAPE, warned, job, signal.SIGUSR1, tmp_path) == ["SystemExit: 138"] * 2
    assert checkpoints(tmp_path) == ["checkpoint-3"]


def test_a_held_folder_is_refused(on, job, tmp_path):
    with Folder(tmp_path).held():
        assert all("another run" in each for each in on(SHAPE, fit, job, output_dir=tmp_path))


@pytest.mark.parametrize("rank", [0, 1])
def test_every_rank_learns_of_a_part_from_another_step(on, job, tmp_path, rank):
    expected = on(SHAPE, fit, job, output_dir=tmp_path, save_steps=3)
    name = f"part-0000{rank}-of-00002.safetensors"
    (tmp_path / "checkpoint-6" / name).write_bytes((tmp_path / "checkpoint-3" / name).read_bytes())
    for found in on(SHAPE, fit, job, output_dir=tmp_path, resume=True):
        assert f"{name} fails its checksum" in found
        assert found.endswith(f"--resume {tmp_path}/checkpoint-3")
    assert on(SHAPE, fit, job, output_dir=tmp_path, resume=tmp_path / "checkpoint-3") == expected


@pytest.mark.slow
def test_entities_are_counted_over_all_replicas(on, tmp_path):
    tags = {"one": "B-X", "two": "I-X", "three": "B-Y"}
    sentences = [target.split() for _, target in tuning.pairs(33)]
    rows = [{"tokens": row, "ner_tags": [tags.get(w, "O") for w in row]} for row in sentences]
    classes = {"id2label": dict(enumerate(["O", *tags.values()]))}
    job = tuning.save_model(tmp_path, "token-classification", **classes), rows[:16], rows[16:]
    options = {"max_steps": 24, "eval_steps": 24}
    expected = fit(Shape(), job, **options)[3]
    assert 0 < expected["eval_f1"] < 1
    for found in on(SHAPE, fit, job, **options):
        assert found[3] == pytest.approx(expected, rel=1e-4)
