"""device_map="measured" moves a model by the times of its own steps, which these tests inject."""

import numpy as np
import pytest

import blockspread as bs
from blockspread import _core
from blockspread._runtime.state import ModelState
from support import clocks, models

CONFIG = {"model_type": "gpt2", "n_layer": 12, "n_embd": 16, "n_head": 2, "vocab_size": 40}
CONFIG |= {"n_positions": 16}
IDS = np.random.default_rng(0).integers(0, 40, (8, 8))
BATCH = {"input_ids": IDS, "labels": IDS, "micro_batches": 8}
CPUS = ["cpu", "cpu"]


def second_is_slow(device, op, step):
    return 3 if device.endswith("1") else 1


def spread(devices=CPUS, device_map="measured", config=CONFIG, **options):
    return bs.init(config).spread_on_devices(devices, device_map=device_map, **options)


def run(model, steps, batch=BATCH):
    for _ in range(steps):
        model.zero_grad()
        model.forward_backward(**batch)


def unevenness(load):
    return max(load.values()) * len(load) / sum(load.values())


@pytest.mark.parametrize("devices", [CPUS, [0, 1]])
def test_a_slow_device_is_given_less_after_four_steps(devices, gpus):
    model = spread(devices)
    estimated = model.device_map
    assert estimated == spread(devices, "auto").device_map
    with clocks.injected(second_is_slow) as clock:
        run(model, 4)
        assert model.device_map == estimated
        run(model, 2)
    assert unevenness(clock.loads[0]) > 1.4
    assert unevenness(clock.loads[-1]) < 1.1
    assert model.plan.device_map == model.device_map


def test_the_timing_stops_once_no_move_would_help():
    model = spread()
    with clocks.injected(second_is_slow) as clock:
        run(model, 20)
    assert len(clock.loads) == 6  # three steps on each of two placements


def test_times_that_keep_changing_cause_only_three_moves():
    model, maps = spread(), []
    with clocks.injected(lambda device, op, step: 3 if int(device[-1]) == step // 3 % 2 else 1):
        for _ in range(24):
            run(model, 1)
            maps += [model.device_map] * (model.device_map not in maps[-1:])
    assert len(maps) == 4


def test_one_stalled_step_changes_nothing():
    steady, stalled = spread(), spread()
    with clocks.injected(lambda device, op, step: 1):
        run(steady, 5)
    with clocks.injected(lambda device, op, step: 50 if (device, step) == ("cpu:1", 1) else 1):
        run(stalled, 5)
    assert stalled.device_map == steady.device_map


def test_an_op_that_is_slow_on_every_device_is_weighed_as_it_was_timed():
    """Only the second device has run the head, and it must not be taken for a slow device."""
    model = spread()
    with clocks.injected(lambda device, op, step: 40 if op == "head_loss" else 1) as clock:
        run(model, 6)
    assert unevenness(clock.loads[0]) > 1.15
    assert unevenness(clock.loads[-1]) < 1.06


def test_an_encoder_decoder_is_placed_for_its_real_lengths_and_not_its_padding():
    config = models.config(num_layers=6, num_decoder_layers=6, d_model=128, d_ff=256, d_kv=32)
    batch = models.batch([24] * 8, [24] + [1] * 7) | {"micro_batches": 8}
    model = spread(config=config)
    with clocks.injected(lambda device, op, step: 1) as clock:
        run(model, 6, batch)
    assert unevenness(clock.loads[0]) > 1.2
    assert unevenness(clock.loads[-1]) < 1.1


def test_a_cpu_that_the_estimates_left_idle_takes_over_from_a_gpu_that_is_slow(gpus):
    with pytest.warns(bs.Warning, match="Spare devices"):
        model = spread([0, "cpu"], config=CONFIG | {"n_layer": 2})
    with (
        clocks.injected(lambda device, op, step: 1000 if device == "cuda:0" else 1),
        models.ignoring_spare_devices(),
    ):
        run(model, 5)
    assert {model.device_map[f"transformer.h.{i}"] for i in range(2)} == {"cpu:0"}


def train(device_map):
    """Each update has three batches, so the move comes while gradients are being accumulated."""
    model = spread(device_map=device_map).train(seed=0)
    optimizer, losses = bs.AdamW(model, lr=1e-2, eps=1e-4), []
    for step in range(9):
        losses.append(float(model.forward_backward(**BATCH).loss))
        if step % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()
    return losses, model


def test_training_goes_on_through_a_move_as_if_there_were_none():
    with clocks.injected(second_is_slow) as clock:
        losses, moved = train("measured")
        timed = len(clock.loads)
        expected, still = train("auto")
    assert len(clock.loads) == timed  # "auto" times nothing
    assert moved.device_map != still.device_map
    np.testing.assert_allclose(losses, expected, rtol=1e-5)
    assert models.wrong_gradients(moved.state_dict(), still.state_dict()) == {}


def test_the_measured_map_repeats_the_bits():
    model = spread()
    with clocks.injected(second_is_slow):
        run(model, 9)
    again = spread(device_map=model.device_map)
    assert again.device_map == model.device_map
    batch = BATCH | {"schedule": "naive"}
    assert models.same_bits(models.step(model, batch)[1], models.step(again, batch)[1])


def test_a_move_leaves_room_for_the_workload():
    work = bs.Workload(32, 16, micro_batches=8)
    ids = np.resize(IDS, (32, 16))
    free = spread(workload=work)
    cap = int(1.15 * max(free.plan.peak_bytes.values()))
    capped = spread(workload=work, max_memory=cap)
    for model in free, capped:
        with clocks.injected(second_is_slow):
            run(model, 5)
    assert free.plan.peak_bytes["cpu:0"] > cap
    assert capped.plan.fits
    run(capped, 1, BATCH | {"input_ids": ids, "labels": ids})
    bs.AdamW(capped).step()


def test_a_move_that_runs_out_of_memory_warns_and_training_goes_on(monkeypatch):
    def fail(*_):
        raise bs.OutOfMemoryError("no room")

    model = spread()
    before = model.device_map
    monkeypatch.setattr(ModelState, "move_to", fail)
    with clocks.injected(second_is_slow):
        with pytest.warns(bs.Warning, match="could not move to it: no room"):
            run(model, 5)
        run(model, 5)
    assert model.device_map == before


def test_a_failed_move_that_has_spoilt_the_gradients_is_an_error(monkeypatch):
    def fail(state, placement):
        state.placed.core.mark_incomplete(_core.Buffer.GRADIENTS, "")
        raise bs.OutOfMemoryError("no room")

    monkeypatch.setattr(ModelState, "move_to", fail)
    model = spread()
    with clocks.injected(second_is_slow):
        with pytest.raises(bs.OutOfMemoryError, match="no room"):
            run(model, 5)
        run(model, 5)  # which does not try the move again


def test_a_changed_model_is_timed_again():
    model = spread()
    with clocks.injected(second_is_slow) as clock:
        run(model, 9)
        timed = len(clock.loads)
        run(model.add_lora(r=2), 4)
    assert len(clock.loads) == timed + 3


def test_real_times_are_taken_without_adding_ops_to_a_trace():
    model = spread()
    with bs.trace() as trace, models.ignoring_spare_devices():
        run(model, 5)
    assert trace.ops == []
    assert all(min(spec.slowdowns) > 0 for spec in model._state.placed.capacities.specs)


def test_more_micro_batches_than_rows_are_allowed_as_in_any_step():
    with clocks.injected(second_is_slow) as clock:
        run(spread(), 6, BATCH | {"micro_batches": 2**40})
    assert unevenness(clock.loads[-1]) < 1.1


@pytest.mark.parametrize("has_mask", [False, True])
def test_a_row_with_position_ids_may_be_longer_than_the_models_positions(has_mask):
    """Without a mask, these rows hold four sequences each."""
    ids = IDS.reshape(2, 32)
    batch = {"input_ids": ids, "labels": ids, "position_ids": np.arange(32)[None] % 8}
    batch |= {"attention_mask": np.arange(64).reshape(2, 32) < 63} if has_mask else {}
    with clocks.injected(second_is_slow) as clock:
        run(spread(), 6, BATCH | batch)
    assert unevenness(clock.loads[-1]) < 1.4 < unevenness(clock.loads[0])


def test_a_plan_is_the_placement_that_training_starts_from():
    options = {"max_memory": "1GiB", "workload": bs.Workload(8, 8)}
    measured = bs.plan(CONFIG, [0, 1], device_map="measured", **options)
    assert measured.device_map == bs.plan(CONFIG, [0, 1], **options).device_map


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"workload": bs.Workload(optimizer=None)}, "an inference workload"),
        ({"tensor_parallel": 2}, "tensor_parallel"),
    ],
)
def test_it_is_refused_where_nothing_trains(options, cause):
    with pytest.raises(ValueError, match=f"times training steps, so it is not for {cause}"):
        spread(**options)
