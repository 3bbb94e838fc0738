"""The settings that choose the CPU's kernels and its BLAS."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import blockspread as bs
from blockspread import _core, cli
from support import models, processes


@pytest.mark.parametrize("name", _core.instruction_sets())
def test_an_instruction_set_can_be_forced(monkeypatch, name):
    expected = models.step(models.tiny(["cpu"]), models.batch())
    monkeypatch.setenv("BLOCKSPREAD_ISA", name)
    model = models.tiny(["cpu"])
    assert model._state.placed.devices[0].describe()[0].endswith(name)
    models.assert_step_matches(models.step(model, models.batch()), expected)


def test_an_instruction_set_that_the_processor_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("BLOCKSPREAD_ISA", "altivec")
    with pytest.raises(bs.DeviceError, match=r"'altivec', but this processor has only.*plain"):
        bs.init(models.config()).spread_on_devices(["cpu"])


def test_an_unknown_blas_is_refused():
    result = processes.run("-m", "blockspread", "devices", BLOCKSPREAD_BLAS="atlas")
    assert result.returncode == 1
    assert 'BLOCKSPREAD_BLAS must be "mkl" or "openblas"' in result.stderr


IDS = np.arange(60).reshape(3, 20) % 17 + 2
GPT2 = {"model_type": "gpt2", "n_layer": 1, "n_embd": 48, "n_head": 2, "vocab_size": 40}


def cpu_info(*words):
    return all(word in Path("/proc/cpuinfo").read_text().split() for word in words)


IS_FASTER = cpu_info("avx512_bf16", "AuthenticAMD") or cpu_info("amx_bf16")
HAS_BFLOAT16 = cpu_info("avx512_bf16") or cpu_info("bf16")


@pytest.mark.parametrize(
    ("dtype", "variable", "argument", "rounds"),
    [
        ("float32", "", None, False),
        ("float16", "", None, False),
        ("bfloat16", "", None, IS_FASTER),
        ("bfloat16", "", False, False),
        ("bfloat16", "0", None, False),
        ("bfloat16", "1", False, False),
        ("float32", "1", None, HAS_BFLOAT16),
        ("float32", "0", True, HAS_BFLOAT16),
    ],
)
def test_when_matmuls_round_to_bfloat16(monkeypatch, dtype, variable, argument, rounds):
    monkeypatch.setenv("BLOCKSPREAD_BFLOAT16", variable)
    model = bs.init(GPT2, dtype=dtype).spread_on_devices(["cpu"], bfloat16_matmuls=argument)
    model.add_lora(r=2)  # which places it again
    weights = {name: array for name, array in model.state_dict().items() if "lora" not in name}
    exact = bs.spread_on_devices(weights, ["cpu"], config=GPT2, bfloat16_matmuls=False)
    found, expected = (each.forward(IDS).logits.numpy() for each in (model, exact))
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    assert 1e-4 < error < 2e-2 if rounds else error < 1e-6


@pytest.mark.parametrize("rounds", [False, True])
def test_a_move_keeps_the_choice_of_rounding(monkeypatch, rounds):
    monkeypatch.setenv("BLOCKSPREAD_BFLOAT16", "0" if rounds else "1")
    model = bs.init(GPT2, dtype="bfloat16").spread_on_devices(["cpu"], bfloat16_matmuls=rounds)
    expected = model(IDS).logits.numpy()
    np.testing.assert_array_equal(model.spread_on_devices(["cpu"])(IDS).logits, expected)


def test_fit_changes_the_rounding_of_a_model_where_it_is():
    model = bs.init(GPT2).spread_on_devices(["cpu"] * 2, device_map={"": 0, "lm_head": 1})
    device_map, exact = model.device_map, model(IDS).logits.numpy()
    rows = [{"input_ids": row} for row in IDS.tolist()]
    bs.fit(model, rows, max_steps=1, learning_rate=0.0, quiet=True, bfloat16_matmuls=True)
    assert model.device_map == device_map
    assert (np.abs(model.eval()(IDS).logits.numpy() - exact).max() > 1e-5) == HAS_BFLOAT16


def test_a_bfloat16_run_resumes_exactly_with_the_default_rounding(monkeypatch, tmp_path):
    monkeypatch.setenv("BLOCKSPREAD_BFLOAT16", "")
    rows = [{"input_ids": row} for row in IDS.tolist()]
    options = {"devices": ["cpu"], "dtype": "bfloat16", "max_steps": 4, "quiet": True}
    bs.init(GPT2).save_pretrained(tmp_path / "base")
    whole = bs.fit(tmp_path / "base", rows, output_dir=tmp_path / "a", save_steps=2, **options)
    options["resume_from_checkpoint"] = tmp_path / "a" / "checkpoint-2"
    resumed = bs.fit(tmp_path / "base", rows, output_dir=tmp_path / "b", **options)
    assert models.same_bits(resumed.model.state_dict(), whole.model.state_dict())


@pytest.mark.parametrize("flags", [[], ["--no-bfloat16-matmuls"]])
def test_finetune_can_decline_the_rounding(monkeypatch, tmp_path, flags):
    monkeypatch.setenv("BLOCKSPREAD_BFLOAT16", "")
    monkeypatch.chdir(tmp_path)
    bs.init(GPT2).save_pretrained("model")
    Path("rows.jsonl").write_text("".join(f'{{"input_ids": {row}}}\n' for row in IDS.tolist()))
    command = "finetune model --train rows.jsonl --output-dir out --devices cpu --bf16"
    with mock.patch.object(
        _core, "choose_instruction_set", wraps=_core.choose_instruction_set
    ) as choose:
        assert cli.main([*command.split(), *flags]) == 0
    assert any(call.args[1] for call in choose.call_args_list) == (IS_FASTER and not flags)


def test_a_wrong_choice_of_bfloat16_is_refused(monkeypatch):
    with pytest.raises(TypeError, match="bfloat16_matmuls must be true or false"):
        bs.init(GPT2).spread_on_devices(["cpu"], bfloat16_matmuls="no")
    monkeypatch.setenv("BLOCKSPREAD_BFLOAT16", "yes")
    with pytest.raises(bs.DeviceError, match="BLOCKSPREAD_BFLOAT16 must be 0 or 1, not 'yes'"):
        bs.init(GPT2).spread_on_devices(["cpu"])
