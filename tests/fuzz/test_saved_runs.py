"""What a run has saved, once damaged, opens as a model that works or gives one of our errors."""

import json
import shutil

import pytest
from huggingface_hub import constants

import blockspread as bs
from blockspread import cli
from support import job_scenarios, tuning
from support.fuzzing import ODD_VALUES, damaged_bytes, damaged_json, rounds
from support.scenarios import Scenario

pytestmark = pytest.mark.unsanitized

IDS = [[3, 4, 5]]
SAVED = ["decoder on cpus", "experts on cpus", "classifier on cpus", "quantized on cpus"]
PEFT_KEYS = ["trainable_token_indices", "target_parameters", "ensure_weight_tying", "task_type"]
PEFT_KEYS += ["modules_to_save", "auto_mapping", "revision", "rank_pattern", "fan_in_fan_out"]


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)  # a damaged name may look like the hub's


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    return job_scenarios.prepare(tmp_path_factory.mktemp("jobs"))


def use(outcomes, case, folder, scratch):
    """Opens a folder, and then runs and saves the model, which reads each of its settings."""
    model = None
    with outcomes.of(case, bs.CheckpointError):
        model = bs.load(folder, dtype="auto")
    if model is None:
        return
    with outcomes.of(case, ValueError, TypeError, bs.OutOfMemoryError), model:
        if model.num_parameters() < 10**5:
            model.spread_on_devices(["cpu"])(IDS)
            model.save_adapter(scratch) if model.has_adapter else model.save_pretrained(scratch)
        bs.plan(folder, ["cpu"], max_memory="1GiB", workload=bs.Workload(1, 1, optimizer=None))


@pytest.mark.parametrize("layout", SAVED)
def test_an_adapter_with_new_tokens(outcomes, tmp_path, layout):
    folder = Scenario(tmp_path, layout, ()).folder / "adapter"
    paths = folder / "adapter_config.json", folder / "blockspread.json"
    config, record = (json.loads(path.read_text()) for path in paths)
    for rng in rounds(10):
        case = rng.choice(
            [
                (config, damaged_json(rng, record)),
                (config, damaged_json(rng, record)),
                (damaged_json(rng, config, PEFT_KEYS * 2), record),
                (damaged_json(rng, config, PEFT_KEYS * 2), None),  # as PEFT saves it
            ]
        )
        for path, contents in zip(paths, case, strict=True):
            path.write_text(json.dumps(contents)) if contents else path.unlink(missing_ok=True)
        use(outcomes, case, folder, tmp_path / "again")
    outcomes.check()


@pytest.mark.parametrize("layout", SAVED)
def test_a_checkpoint_that_is_opened_as_a_model(outcomes, tmp_path, layout):
    scenario = Scenario(tmp_path, layout, ("open_adapter", "spread", "save_checkpoint"))
    path = scenario.folder / "saved/checkpoint.json"
    original = json.loads(path.read_text())
    for rng in rounds(10):
        # The base's digests are most of the fields.
        keys = rng.choice([["model"], ["model"], ["quantization", "parts", "version"], original])
        changes = damaged_json(rng, {key: original[key] for key in keys})
        path.write_text(json.dumps(original | changes))
        use(outcomes, changes, path.parent, tmp_path / "again")
    outcomes.check()


def test_the_state_of_fit(outcomes, jobs, tmp_path):
    data, first, out = jobs / "preferences.jsonl", tmp_path / "first", tmp_path / "out"
    options = {"max_steps": 3, "batch_size": 2, "logging_steps": 2, "devices": ["cpu"]}
    options |= {"eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True}
    tuning.fit(jobs / "model", data, data, output_dir=first, **options)
    shutil.rmtree(first / "checkpoint-3")
    for rng in rounds(15):
        shutil.rmtree(out, ignore_errors=True)
        name = rng.choice(["checkpoint-1", "checkpoint-2"])
        path = shutil.copytree(first / name, out / name) / "checkpoint.json"
        manifest = json.loads(path.read_text())
        state = manifest["extra"]["fit"]
        keys = state.keys() - rng.choice([set(), {"options"}, {"options", "data", "evaluation"}])
        state |= (changes := damaged_json(rng, {key: state[key] for key in sorted(keys)}))
        path.write_text(json.dumps(manifest))
        with outcomes.of(changes, ValueError, says="checkpoint"):
            tuning.fit(jobs / "model", data, data, output_dir=out, resume=True, **options)
    outcomes.check()


def test_a_partial_file_of_answers(outcomes, jobs, tmp_path, monkeypatch):
    """A run that is not refused answers each prompt once."""
    output, partial = tmp_path / "a.jsonl", tmp_path / "a.jsonl.partial"
    words = [jobs / "model", "--input", jobs / "prompts.jsonl", "--output", output, "--resume"]
    words += ["--devices=cpu", "--max-new-tokens=2", "--no-chat"]
    given = cli.make_parser().parse_args(["generate", *map(str, words)])
    with monkeypatch.context() as patch:
        patch.setattr("blockspread._commands.answer_file.AnswerFile.finish", lambda _: None)
        given.function(given, print)
    lines = partial.read_bytes().splitlines(keepends=True)[:-1]
    pieces = [json.dumps(each).encode() for each in ODD_VALUES] + [b"\n", b"[" * 2000]
    for rng in rounds(20):
        records = damaged_json(rng, [*map(json.loads, lines)])
        changed = "".join(f"{json.dumps(each)}\n" for each in records).encode()
        partial.write_bytes(rng.choice([changed, damaged_bytes(rng, b"".join(lines), pieces)]))
        output.unlink(missing_ok=True)
        with outcomes.of(partial.read_bytes(), ValueError, says=str(partial)):
            given.function(given, print)
            answers = [*map(json.loads, output.read_bytes().splitlines())]
            assert [(each["index"], each["input"]) for each in answers] == [
                *enumerate(job_scenarios.DATA["prompts"])
            ]
            assert all(isinstance(each["text"], str) and each["ids"] for each in answers)
            given.function(given, print)  # which must find the file complete
    outcomes.check()
