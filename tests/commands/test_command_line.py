"""``python -m blockspread``, and what importing the package brings in."""

import fcntl
import io
import json
import os
import pty
import re
import signal
import struct
import subprocess
import sys
import termios

import pytest
import transformers

import blockspread as bs
from blockspread import cli
from blockspread._fit.options import SPECS
from support import models, processes, tuning, vocabularies


def command(*arguments, **environment):
    return processes.run("-m", "blockspread", *arguments, **environment)


def test_devices_lists_the_gpus_and_the_cpu():
    listed = json.loads(command("devices", "--json").stdout)
    assert [device["name"] for device in listed["devices"]][: len(bs.devices()) + 1] == [
        *bs.devices(),
        "cpu:0",
    ]
    assert listed["cuda_unavailable"] is None
    assert all(0 < device["free_bytes"] <= device["total_bytes"] for device in listed["devices"])
    lines = command("devices", "--devices", "cpu,0,cpu").stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["cpu:0", "cuda:0", "cpu:1"]


@pytest.mark.simulated
def test_devices_says_why_cuda_is_unavailable(tmp_path):
    result = command("devices", BLOCKSPREAD_CUDA_LIBRARIES=str(tmp_path))
    assert result.returncode == 0
    assert result.stdout.startswith("cpu:0")
    assert "CUDA is unavailable: the CUDA driver could not be loaded" in result.stdout

    result = command("demo", "--devices", "0", SIMULATED_CUDA_DEVICES="0")
    assert result.returncode == 1
    assert result.stderr.startswith("blockspread: cuda:0 is not available: ")

    result = command("plan", "any", "--devices", "0", SIMULATED_CUDA_DEVICES="0")
    assert result.stderr.endswith("give their size, as in --max-memory 24GiB\n")


@pytest.mark.unsanitized
@pytest.mark.simulated
def test_the_demo_without_a_hub_or_a_gpu_says_so_and_carries_on(tmp_path):
    """On eight rows. `make test-install` runs it at its full size."""
    code = "from blockspread import cli; cli.demo._REPEATS = 1; exit(cli.main(['demo']))"
    result = processes.run(
        "-c", code, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path), SIMULATED_CUDA_DEVICES="0"
    )
    assert result.returncode == 0, result.stderr
    for phrase in ("two CPU devices", "seeded random model", "lm_head", "naive: ", "pipelined: "):
        assert phrase in result.stdout
    assert result.stdout.count("% busy") == 4
    assert re.findall(r"^(\S+) holds .* of weights", result.stdout, re.M) == ["cpu:0", "cpu:1"]
    assert "Training with AdamW" not in result.stdout  # a plan's heading, for an assumed workload


def test_a_closed_pipe_ends_a_command_quietly():
    reading, writing = os.pipe()
    os.close(reading)
    line = [sys.executable, "-m", "blockspread", "devices", "--devices=cpu"]
    result = subprocess.run(line, stdout=writing, stderr=subprocess.PIPE, check=False)
    os.close(writing)
    assert (result.returncode, result.stderr) == (141, b"")


def test_a_lone_dash_is_standard_input_and_no_command_gets_the_help(tmp_path, capsys, monkeypatch):
    command = ["generate", str(tuning.save_model(tmp_path, "causal-lm")), "--devices=cpu"]
    monkeypatch.setattr("sys.stdin", io.StringIO("one two\n"))
    assert cli.main([*command, "-"]) == cli.main([*command, "one two"]) == 0
    piped, typed = capsys.readouterr().out.splitlines()
    assert piped == typed
    with pytest.raises(SystemExit, match="2"):
        cli.main([])
    assert "train a model on a data file" in capsys.readouterr().err


@pytest.mark.hub
def test_generate_streams_its_answer():
    name, text = "google-t5/t5-small", "translate English to German: The house is wonderful."
    models.from_hub(name)
    assert (
        command("generate", name, text, "--devices", "cpu,cpu").stdout
        == "Das Haus ist wunderbar.\n"
    )
    result = command(
        "generate", name, text, "--devices=cpu", "--num_beams=2", "--max-new-tokens=2", "--json"
    )
    assert json.loads(result.stdout)["text"] == "Das Haus"


@pytest.fixture
def finetune(tmp_path):
    """The start of a command that trains a tiny model on a spreadsheet's export."""
    rows = [("English", "Echo"), *tuning.pairs(12)]
    (tmp_path / "data.csv").write_text("".join(f"{a};{b}\r\n" for a, b in rows), "utf-8-sig")
    return [
        *[
            "finetune",
            "--model_name_or_path",
            str(tuning.save_model(tmp_path / "model", "seq2seq")),
        ],
        *[f"--train_file={tmp_path}/data.csv", f"--output-dir={tmp_path}/out", "--devices=cpu"],
        *["--source-column", "english", "--target_column", "echo"],
    ]


@pytest.mark.filterwarnings("always::blockspread.Warning")
def test_finetune_takes_transformers_spellings_and_does_what_fit_does(finetune, tmp_path, capsys):
    flags = "--do_train --per_device_train_batch_size 5 --num-train-epochs 2 --adafactor --json"
    flags += " --label_smoothing_factor 0.1 --no-group-by-length --max-target-length 5"
    assert cli.main([*finetune, *flags.split(), f"--validation-file={tmp_path}/data.csv"]) == 0
    printed, said = capsys.readouterr()
    assert re.match(r"blockspread: warning: of the 12 train examples, \d+ targets were trunc", said)
    assert re.search(r"step 6/6: epoch 2, loss .* tokens/s, 0:00:00 left", said)
    options = {"batch_size": 5, "epochs": 2, "optim": "adafactor", "label_smoothing": 0.1}
    options |= {"group_by_length": False, "max_target_length": 5, "devices": "cpu"}
    with pytest.warns(bs.Warning, match="truncated"):
        expected = bs.fit(tmp_path / "model", tuning.pairs(12), tuning.pairs(12), **options)
    assert json.loads(printed)["history"] == expected.history


def test_finetune_explains_a_wrong_command(finetune, capsys):
    assert cli.main([*finetune, "--source-column=german"]) == 1
    assert re.match(
        r"blockspread: .*data.csv, line 1: there is no 'german'", capsys.readouterr().err
    )
    assert cli.main(["finetune", "model", "--train=data.csv"]) == 1
    assert "needs --output-dir DIR" in capsys.readouterr().err
    assert cli.main([*finetune, "--train=" + "x" * 300]) == 1
    assert capsys.readouterr().err.startswith("blockspread: ")
    with pytest.raises(SystemExit, match="2"):
        cli.main([*finetune, "--learning-rat=1"])
    assert "Did you mean '--learning-rate'?" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "head", "flags"),
    [
        ("qwen3", "Qwen3ForCausalLM", "--max-new-tokens=8"),
        ("gemma3", "Gemma3ForConditionalGeneration", "--lora-rank=8"),
        ("mixtral", "MixtralForCausalLM", "--lora-rank=8"),
        ("qwen3_moe", "Qwen3MoeForCausalLM", "--optimizer=none"),
        ("bert", "BertForMaskedLM", "--task=sequence-classification --num-labels=5"),
        ("marian", "MarianMTModel", "--num-beams=4 --max-new-tokens=8"),
    ],
)
def test_plan_needs_only_a_full_size_config(tmp_path, capsys, kind, head, flags):
    config = transformers.AutoConfig.for_model(kind, architectures=[head])
    config.to_json_file(tmp_path / "config.json")
    flags += " --devices=cpu --max-memory=1000GiB --batch-size=1 --seq-len=8 --json"
    assert cli.main(["plan", str(tmp_path / "config.json"), *flags.split()]) == 0
    assert json.loads(capsys.readouterr().out)["fits"]


@pytest.mark.filterwarnings("always::blockspread.Warning")
@pytest.mark.parametrize(
    ("name", "kind", "flags", "status"),
    [
        ("qwen3", "Qwen2", "--source-column=text", 0),
        ("qwen3_moe", "Qwen2", "--source-column=text --lora-r=2", 0),
        ("mixtral", "GPT2", "--source-column=text", 0),
        ("bert", "Bert", "--source-column=text", 1),
        ("bert", "Bert", "--task=sequence-classification", 1),
    ],
)
def test_what_finetune_saves_can_be_planned_and_generates_if_its_task_does(
    tmp_path, capsys, name, kind, flags, status
):
    base, out = vocabularies.save_model(tmp_path / "base", name, kind), str(tmp_path / "out")
    (tmp_path / "t.csv").write_text("text,label\nthe quick fox,good\na lazy dog,bad\n")
    files = [f"--train={tmp_path}/t.csv", f"--output-dir={out}", "--devices=cpu"]
    assert cli.main(["finetune", str(base), *files, *flags.split()]) == 0
    assert cli.main(["plan", out, "--devices=cpu", "--seq-len=8"]) == 0
    assert cli.main(["generate", out, "the", "--devices=cpu", "--max-new-tokens=2"]) == status
    assert ("which generates no text" in capsys.readouterr().err) == bool(status)


def test_the_help_and_the_manual_have_every_option(request, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["finetune", "--help"])
    pages = (request.config.rootpath / f"docs/{name}.md" for name in ("finetuning", "data", "runs"))
    for text in (capsys.readouterr().out, "".join(page.read_text() for page in pages)):
        listed = re.findall(r"--(?:no-)?([a-z0-9-]+)", text)
        assert {name.replace("_", "-") for name in SPECS} - set(listed) == set()


@pytest.mark.slow
@pytest.mark.unsanitized
def test_ctrl_c_at_the_progress_bar_saves_a_checkpoint_and_exits_with_130(finetune, tmp_path):
    terminal, screen = pty.openpty()
    fcntl.ioctl(screen, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    endless = [*finetune, "--lr-scheduler-type=constant", "--max-steps=1000000"]
    with subprocess.Popen(
        [sys.executable, "-m", "blockspread", *endless], stderr=screen
    ) as process:
        os.close(screen)
        shown = b""
        while not re.search(rb"left, loss [\d.]+, [\d,]+ tokens/s", shown):
            shown += os.read(terminal, 4096)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    os.close(terminal)
    (checkpoint,) = (tmp_path / "out").iterdir()
    steps = int(checkpoint.name.partition("-")[2]) + 2
    assert cli.main([*endless, f"--max-steps={steps}", "--resume"]) == 0
    assert (tmp_path / f"out/checkpoint-{steps}").is_dir()


def test_the_native_path_never_imports_pytorch():
    loaded = processes.script(f"""
        import sys, blockspread as bs
        model = bs.init({models.config()}).spread_on_devices(["cpu", 0], device_map="even")
        model.forward_backward([[1]], labels=[[1]])
        bs.AdamW(model).step()
        slow = {{"torch", "transformers", "huggingface_hub", "tqdm", "sacrebleu"}}
        print([*slow & sys.modules.keys()])
    """)
    assert loaded == "[]"
