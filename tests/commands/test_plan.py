"""``blockspread plan`` takes finetune's command, and both give advice that can be pasted."""

import json
import re

import pytest

import blockspread as bs
from blockspread import cli
from blockspread._fit import flags
from support import tuning
from support.published import LLAMA_8B, MT5_XL


@pytest.fixture
def plan(tmp_path, capsys):
    """Plans a config with some flags, and returns the JSON."""

    def run(config, flags):
        (path := tmp_path / "config.json").write_text(json.dumps(config))
        assert cli.main(["plan", str(path), "--json", *flags.split()]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def job(tmp_path):
    """A fine-tuning command without its verb. Its rows are all as long, so a plan is exact."""
    model = tuning.save_model(tmp_path / "model", "seq2seq", num_layers=2, d_model=128, d_ff=512)
    row = {"input_ids": [3, 4] * 4, "labels": [5, 6] * 2}
    (tmp_path / "data.jsonl").write_text(f"{json.dumps(row)}\n" * 8)
    files = [str(model), f"--train={tmp_path}/data.jsonl", f"--output-dir={tmp_path}/out"]
    return [*files, "--devices=cpu,cpu", "--max-steps=2", "--overwrite-output-dir", "--quiet"]


def advised(text):
    """The flags of each sentence of advice."""
    return [each.split() for each in re.findall(r"It would fit with (--[^.]*?)(?:\.|, |$)", text)]


def test_generation_is_planned_with_or_without_data(job, capsys):
    def peak(*flags):
        assert cli.main(["plan", *flags, "--optimizer=none", "--json"]) == 0
        return sum(json.loads(capsys.readouterr().out)["peak_bytes"].values())

    assert peak(*job, "--max-new-tokens=500") > peak(*job)
    bare = [job[0], "--devices=cpu", "--seq-len=8"]
    generating = peak(*bare, "--predict-with-generate", "--generation-max-length=500")
    assert generating == peak(*bare, "--max-new-tokens=500") > peak(*bare)


def test_a_config_keeps_its_quantization_under_overrides(plan):
    config = LLAMA_8B | {"quantization_config": {"load_in_4bit": True}}
    flags = "--devices 0 --max-memory 24GiB --optimizer none"
    overridden = plan(config, f"{flags} --config-overrides rms_norm_eps=0.001")
    assert overridden["memory"] == plan(config, flags)["memory"]


def test_plan_has_every_flag_of_finetune():
    def flags_of(*command):
        return set(flags.known_flags(cli.make_parser().parse_args(command).command))

    assert flags_of("finetune") <= flags_of("plan")


@pytest.mark.parametrize(
    ("given", "arguments", "fields"),
    [
        ("--batch_size 4 --freeze-embeds", {}, {"batch_size": 4, "freeze_embeds": True}),
        ("--optimizer sgd-momentum --seq-len 9", {}, {"optimizer": "sgd-momentum", "seq_len": 9}),
        ("--optim sgd --momentum 0.9 --lr 1", {}, {"optimizer": "sgd-momentum"}),
        (
            "--adafactor --per-device-train-batch-size 2",
            {},
            {"optimizer": "adafactor", "batch_size": 2},
        ),
        ("--max-source-length 64 --max-target-length 8", {}, {"seq_len": 64, "target_len": 8}),
        (
            "--bf16 --lora-r 4 --lora-target-modules all-linear --gradient-checkpointing",
            {"dtype": "bfloat16"},
            {"lora_rank": 4, "lora_target_modules": "all-linear", "gradient_checkpointing": True},
        ),
        (
            "--lora-rank 4 --offload weights --offload optimizer --data-parallel 2 --zero 1",
            {"offload": ["weights", "optimizer"], "data_parallel": 2, "zero": 1},
            {"lora_rank": 4},
        ),
        (
            "--optimizer none --max-new-tokens 5 --num-beams 2 --device-map even",
            {"device_map": "even"},
            {"optimizer": None, "max_new_tokens": 5, "num_beams": 2},
        ),
        ("--quantize nf4 --lora-r 2", {"quantize": "nf4"}, {"lora_rank": 2}),
        (
            "--quantize *=fp4,lm_head=int8,encoder.*=none",
            {"quantize": {"*": "fp4", "lm_head": "int8", "encoder.*": None}},
            None,
        ),
        ('--quantization-config {"load_in_8bit":true}', {"quantize": "int8"}, None),
        ("--no-gradient-checkpointing", {}, None),
    ],
)
def test_the_flags_mean_what_the_arguments_do(plan, given, arguments, fields):
    work = fields and bs.Workload(**fields)
    expected = bs.plan(MT5_XL, [0, 1], max_memory="80GiB", workload=work, **arguments)
    assert plan(MT5_XL, f"--devices 0,1 --max-memory 80GiB {given}") == expected.to_dict()


def test_a_plans_advice_is_flags_that_work(plan):
    given = "--devices 0,1 --max-memory 24GiB --batch-size 4 --max-seq-length 2048 --dtype float32"
    first, *_ = advised(" ".join(plan(LLAMA_8B, given)["advice"]))
    assert first == ["--dtype", "bfloat16", "--lora-r", "8"]
    assert plan(LLAMA_8B, " ".join([given, *first]))["fits"]


@pytest.mark.parametrize(
    "more", [[], ["--bf16", "--lora-r=2", "--lora-dropout=0.1", "--quantize=nf4"]]
)
def test_a_plan_with_the_data_has_the_peak_of_the_run(job, capsys, more):
    job = [*job, *more, "--device-map=even"]
    assert cli.main(["plan", *job, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert "8 × 8 source and 4 target tokens" in found["summary"]
    options = flags.read_flags(cli.make_parser().parse_args(["finetune", *job]))
    assert bs.fit(**options).model.peak_bytes() == pytest.approx(found["peak_bytes"], rel=0.01)


@pytest.mark.parametrize("share", [0.23, 0.4, 0.9])
def test_finetune_runs_with_each_change_that_it_or_a_plan_advises(job, capsys, share):
    """The weights do not fit; a step runs out of memory; and an update does."""
    assert (
        cli.main(["plan", *job, "--json", "--check", "--micro-batches=8", "--schedule=naive"]) == 0
    )
    needed = sum(json.loads(capsys.readouterr().out)["peak_bytes"].values()) / 2
    job = [*job, f"--max-memory={int(share * needed)}"]
    assert (cli.main(["plan", *job]), cli.main(["plan", *job, "--check"])) == (0, 1)
    capsys.readouterr()
    assert cli.main(["plan", *job, "--json"]) == 0
    planned = advised(" ".join(json.loads(capsys.readouterr().out)["advice"]))
    assert cli.main(["finetune", *job]) == 1
    error = capsys.readouterr().err
    assert advised(error) == planned != [], error
    for changes in planned:
        assert cli.main(["plan", *job, *changes, "--check"]) == 0
        assert cli.main(["finetune", *job, *changes]) == 0, capsys.readouterr().err


def test_fit_spells_its_advice_as_its_own_arguments(job):
    options = flags.read_flags(cli.make_parser().parse_args(["finetune", *job]))
    options |= {"devices": "cpu", "micro_batches": 1, "lora_r": 2}
    options["max_memory"] = bs.fit(**options | {"batch_size": 2}).model.peak_bytes()["cpu:0"]
    with pytest.raises(bs.OutOfMemoryError) as caught:
        bs.fit(**options)
    assert "fit with micro_batches=None." in str(caught.value)
    assert "fit with batch_size=2 and gradient_accumulation_steps=4" in str(caught.value)


def test_mistakes_are_named(job, tmp_path, capsys):
    config = f"{job[0]}/config.json"
    for arguments, message in [
        ([], "plan needs MODEL"),
        ([config, job[1]], "needs --tokenizer"),
        ([*job, "--lora-alpha=2"], "has no effect without --lora-r"),
        ([*job, "--quantize=nf4"], "pass --lora-r 8 to train adapters over them, or --optim none"),
        ([*job, "--quantize=q4"], "must be one of 'nf4', 'fp4', 'int8'"),
        ([*job, "--quantize=*=nf4,int8"], "must read like *=nf4,lm_head=int8"),
        ([*job, "--quantize=head=nf4"], "matches no module"),
        ([*job, "--pipeline-parallel=3"], "all 3 processes"),
        ([*job, "--freeze=*"], "every weight is frozen"),
        ([*job, f"--train={tmp_path}/absent.csv"], "absent.csv"),
    ]:
        assert cli.main(["plan", *arguments]) == 1
        assert message in capsys.readouterr().err
