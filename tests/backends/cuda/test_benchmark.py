"""benchmarks/gpu.py runs, at a tiny size: our side on the simulator, and PyTorch's on the CPU."""

import importlib
import json
import sys

import pytest
import torch

from simulated_cuda import ROOT


@pytest.mark.simulated
@pytest.mark.unsanitized
def test_every_workload_is_checked_and_reported(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    for name in ("gpu", "harness", "train"):  # the last is also the name of a folder of tests
        monkeypatch.setitem(sys.modules, name, None)
        del sys.modules[name]
    gpu = importlib.import_module("gpu")
    small_t5 = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_heads": 2, "num_layers": 1}
    small_gpt2 = {"n_embd": 16, "n_head": 2, "n_layer": 1}
    sizes = {
        "CARD": "cpu",
        "T5_LARGE": gpu.T5_LARGE | small_t5 | {"vocab_size": 64},
        "GPT2_MEDIUM": gpu.GPT2_MEDIUM | small_gpt2 | {"vocab_size": 64},
        **dict.fromkeys(("SOURCE", "TARGET", "GPT2_LENGTH"), 8),
        **dict.fromkeys(("T5_ROWS", "GPT2_ROWS", "NEW_TOKENS"), 2),
        "TRANSFER_BYTES": 4096,
        "WARM_UP_ROUNDS": 0,
    }
    for name, value in sizes.items():
        monkeypatch.setattr(gpu, name, value)
    for name in (
        "synchronize",
        "reset_peak_memory_stats",
        "memory_allocated",
        "max_memory_allocated",
    ):
        monkeypatch.setattr(torch.cuda, name, lambda: 0)
    monkeypatch.setattr(gpu, "release_memory", lambda: None)

    options = gpu.make_parser().parse_args(["--rounds", "1", "--json", str(tmp_path / "gpu.json")])
    gpu.run_all(options, {"card": "simulated"})
    report = json.loads(options.json.read_text())
    assert (report["failures"], report["warnings"]) == ({}, [])
    assert [row["workload"] for row in report["rows"]] == list(gpu.TARGETS)
    assert all(row["ratio"] > 0 for row in report["rows"])

    options.rounds = 3
    assert [row["our_graph_launches"] for row in gpu.run("gpt2", options)] == [2]
