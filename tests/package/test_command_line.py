"""``python -m blockspread``, and what importing the package brings in."""

import json

import pytest

import blockspread as bs
from support import models, processes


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


@pytest.mark.unsanitized
@pytest.mark.simulated
def test_the_demo_without_a_hub_or_a_gpu_says_so_and_carries_on(tmp_path):
    result = command(
        "demo", HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path), SIMULATED_CUDA_DEVICES="0"
    )
    assert result.returncode == 0, result.stderr
    for words in ("two CPU devices", "seeded random model", "lm_head", "naive: ", "pipelined: "):
        assert words in result.stdout
    assert result.stdout.count("% busy") == 4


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


def test_the_native_path_never_imports_pytorch():
    loaded = processes.script(f"""
        import sys, blockspread as bs
        model = bs.init({models.config()}).spread_on_devices(["cpu", 0], device_map="even")
        model.forward_backward([[1]], labels=[[1]])
        bs.AdamW(model).step()
        print([*{{"torch", "transformers", "huggingface_hub"}} & sys.modules.keys()])
    """)
    assert loaded == "[]"
