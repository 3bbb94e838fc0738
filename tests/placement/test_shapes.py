"""The search shortens a training step by its cuts and its shape. These figures are simulated."""

import dataclasses
import itertools

import pytest

import blockspread as bs
from blockspread._runtime.buffers import ParamBuffers
from support.published import LLAMA_8B

SMALL = {"model_type": "gpt2", "n_layer": 12, "n_embd": 256, "n_head": 4, "vocab_size": 1000}
CPUS = ["cpu", "cpu"]
LORA = {"r": 16, "target_modules": "all-linear"}
WITH_LARGE_HEAD = SMALL | {"vocab_size": 16000}


def stages(device_map):
    inner = (at for name, at in device_map.items() if ".h." in name or name == "lm_head")
    return len(list(itertools.groupby(inner)))


def plan(work, **options):
    return bs.plan(SMALL, CPUS, max_memory="8GiB", workload=work, **options)


def test_eight_gpus_are_over_90_percent_busy_with_llama_8b():
    """Whole MLPs leave a chain of eight stages 10% uneven, before any bubble."""
    options = {"max_memory": "80GiB", "dtype": "bfloat16", "workload": bs.Workload(64, 2048)}
    assert bs.plan(LLAMA_8B, range(8), **options).idle_share < 0.1


def test_two_micro_batches_are_interleaved_unless_the_model_also_generates():
    work = bs.Workload(2, 512, lora_rank=4)
    found, chain = plan(work), plan(dataclasses.replace(work, max_new_tokens=1))
    assert (stages(found.device_map) > 3, stages(chain.device_map)) == (True, 2)
    assert found.idle_share < 0.5 * chain.idle_share


def test_no_other_cut_of_a_chain_gives_a_shorter_step():
    work = bs.Workload(4, 256, micro_batches=4, max_new_tokens=1)
    others = (
        plan(work, device_map={0: range(cut), 1: range(cut, 12)}).idle_share for cut in range(3, 10)
    )
    assert plan(work).idle_share <= min(others) + 0.003


@pytest.mark.parametrize("spreads_first", [False, True])
def test_a_new_adapter_gets_a_v_in_either_order(spreads_first):
    model = bs.init(WITH_LARGE_HEAD)
    if spreads_first:
        assert stages(model.spread_on_devices(CPUS).device_map) == 2
        model.add_lora(**LORA)
    else:
        model.add_lora(**LORA).spread_on_devices(CPUS)
    assert stages(model.device_map) == 3
    assert max(model.plan.time_share.values()) < 0.54


def test_an_adapter_is_added_in_place_if_the_move_runs_out_of_memory(monkeypatch):
    model = bs.init(WITH_LARGE_HEAD).spread_on_devices(CPUS)
    before, take_over = model.device_map, ParamBuffers.take_over
    failures = [bs.OutOfMemoryError("cpu:0 is out of memory")]

    def fail_once(*arguments):
        if failures:
            raise failures.pop()
        take_over(*arguments)

    monkeypatch.setattr(ParamBuffers, "take_over", fail_once)
    assert model.add_lora(**LORA).device_map == before
    assert any("lora_A" in name for name in model.state_dict())


def test_a_new_adapter_is_placed_even_if_the_model_cannot_train():
    bert = {"model_type": "bert", "num_hidden_layers": 2, "hidden_size": 24, "vocab_size": 40}
    encoder = bs.init(bert | {"intermediate_size": 24}, task="encoder").spread_on_devices(CPUS)
    assert encoder.add_lora(**LORA)([[1, 2]]).last_hidden_state.shape == (1, 2, 24)
    offloaded = bs.init(SMALL | {"n_layer": 2}).spread_on_devices(CPUS, offload="weights")
    offloaded.add_lora(**LORA).unfreeze()
    with pytest.raises(ValueError, match="where they cannot be trained"):
        offloaded.forward_backward([[1, 2]], labels=[[1, 2]])


def test_a_resumed_run_gets_its_v_back_however_the_model_was_opened(tmp_path):
    """Another shape would choose other micro-batches, and so give other bits."""
    model = bs.init(WITH_LARGE_HEAD).add_lora(**LORA).spread_on_devices(CPUS)
    bs.save_checkpoint(tmp_path, model, bs.SGD(model, lr=0.1))
    for source in (bs.load(tmp_path), bs.init(WITH_LARGE_HEAD)):
        resumed = source.spread_on_devices(CPUS)
        bs.load_checkpoint(tmp_path, resumed)
        assert stages(resumed.device_map) == 2
        bs.load_checkpoint(tmp_path, resumed, bs.SGD(resumed, lr=0.1))
        assert resumed.device_map == model.device_map


def test_a_loaded_adapter_keeps_the_chain_that_generation_needs(tmp_path):
    bs.init(WITH_LARGE_HEAD).add_lora(**LORA).save_adapter(tmp_path)
    model = bs.init(WITH_LARGE_HEAD).load_adapter(tmp_path).spread_on_devices(CPUS)
    assert stages(model.device_map) == 2


@pytest.mark.parametrize(("new_tokens", "is_a_chain"), [(0, False), (1, True)])
def test_the_batches_that_fit_expects_choose_the_shape(new_tokens, is_a_chain):
    model = bs.init(SMALL)
    model._state.place(CPUS, expected=bs.Workload(2, 512, max_new_tokens=new_tokens))
    assert (stages(model.device_map) == 2) == is_a_chain
