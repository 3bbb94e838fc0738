"""What crosses a stage border takes turns in a few places, and no place is reused too soon."""

import itertools

import numpy as np
import pytest

import blockspread as bs
from blockspread import _core
from support import injection, models
from support.gpu_groups import small, unnoticed_waits

ROWS = 11
# The first device has three stages, of which two read the encoder's output.
FOLDED = {"shared": 0, "encoder.block.0": 0, "encoder.block.1": 1, "encoder.final_layer_norm": 1}
FOLDED |= {"decoder.block.0": 0, "decoder.block.1": 2, "decoder.block.2": 0}
FOLDED |= {"decoder.final_layer_norm": 0, "lm_head": 1}
DEEPER = {"num_decoder_layers": 3}


def ragged(rows=ROWS, seed=0):
    return models.batch(*np.random.default_rng(seed).integers(3, 6, (2, rows)), seed)


@pytest.fixture(scope="module")
def expected():
    model = models.tiny(["cpu"], "flan", DEEPER)
    return models.step(model, ragged()), model(**ragged())


@pytest.mark.parametrize("device_map", ["even", FOLDED], ids=["even", "folded"])
@pytest.mark.parametrize("kinds", ["cpu cpu cpu", "cuda cuda cuda", "cuda cpu cuda"])
def test_every_schedule_and_route(gpus, expected, kinds, device_map):
    listed = [
        gpu if kind == "cuda" else kind for kind, gpu in zip(kinds.split(), gpus(3), strict=True)
    ]
    model, inputs = models.tiny(listed, "flan", DEEPER, device_map=device_map), ragged()
    with injection.delayed_copies(300, gpu=0 if "cuda" in kinds else None):
        for schedule in ("naive", "gpipe", "1f1b", "zero-bubble"):
            options = {"micro_batches": ROWS, "schedule": schedule}
            assert "release" in model.explain(**inputs, **options)
            models.assert_step_matches(models.step(model, inputs, **options), expected[0])
        found = model(**inputs, micro_batches=ROWS)
    for name in ("loss", "logits", "last_hidden_state", "encoder_last_hidden_state"):
        assert models.relative_error(getattr(found, name), getattr(expected[1], name)) < 1e-4


@pytest.mark.parametrize("schedule", ["naive", "1f1b", "zero-bubble"])
def test_only_the_batch_itself_grows_with_the_micro_batches(schedule):
    """Each device has 64 bytes for a source and a target token, 40 for a row and 20 for a
    micro-batch. The head's device also has each label's loss."""
    config, peaks = models.config("flan", d_model=64), []
    fixed = bs.init(config).spread_on_devices(["cpu"] * 3).device_map
    for rows in (64, 640):
        work = bs.Workload(rows, 16, micro_batches=rows // 2, schedule=schedule, optimizer="sgd")
        with bs.init(config).spread_on_devices(
            ["cpu"] * 3, device_map=fixed, workload=work
        ) as model:
            inputs = models.batch([16] * rows, [16] * rows)
            model.train().forward_backward(**inputs, micro_batches=rows // 2, schedule=schedule)
            bs.SGD(model, lr=0.1).step()
            planned = {name: sum(own.values()) for name, own in model.plan.memory.items()}
            assert model.peak_bytes() == planned
            peaks.append(sum(planned.values()))
    assert 0 <= 576 * (3 * (16 * 64 + 40 + 10) + 16 * 4) + 256 * 3 - (peaks[1] - peaks[0]) < 2048


def test_a_forward_call_for_the_loss_alone_holds_no_hidden_states():
    only_loss, peaks = {"return_logits": False, "return_hidden_state": False}, []
    for rows in (64, 640):
        model, inputs = (
            models.tiny(["cpu", "cpu"], changes={"d_model": 64}),
            models.batch([16] * rows, [16] * rows),
        )
        found = model(**inputs, **only_loss, micro_batches=rows // 2)
        peaks.append(sum(model.peak_bytes().values()))
    assert peaks[1] - peaks[0] < 576 * 16 * 64 * 4  # one hidden state for each further token
    assert (found.last_hidden_state, found.encoder_last_hidden_state) == (None, None)
    assert models.relative_error(found.loss, model(**inputs).loss) < 1e-6
    assert model(**ragged(), **only_loss, output_hidden_states=True).last_hidden_state is not None
    with pytest.raises(ValueError, match="would return nothing"):
        model([[1]], decoder_input_ids=[[0]], **only_loss)


@pytest.mark.simulated
def test_staging_memory_and_events_do_not_grow(simulator):
    model = models.tiny([0, 1], transport="host")
    model.forward_backward(**ragged(2))  # the self-tests need their arithmetic
    simulator.skip_arithmetic(True)

    def calls(rows):
        names = ("cuMemHostAlloc", "cuEventCreate")
        before = [simulator.call_count(name) for name in names]
        model.forward_backward(**models.batch([4] * rows, [4] * rows), micro_batches=rows)
        return [simulator.call_count(name) - old for name, old in zip(names, before, strict=True)]

    calls(16)
    assert calls(16) == calls(48)


@pytest.mark.simulated
def test_a_step_with_rings_is_replayed(simulator):
    model, inputs = small([0, 1], 1), np.arange(16).reshape(8, 2)

    def step():
        before = _core.launched_graphs()
        loss, gradients = models.step(model, {"input_ids": inputs, "labels": inputs}, **options)
        return loss, gradients, _core.launched_graphs() - before

    options = {"micro_batches": 8, "schedule": "1f1b"}
    first, _, third = step(), step(), step()
    assert third[0] == first[0]
    assert models.same_bits(third[1], first[1])
    assert (first[2], third[2]) == (0, 4 * 8)


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("ranks", "transport", "trains"), [(1, "auto", True), (1, "host", False), (2, "auto", False)]
)
def test_each_missing_wait_for_a_place_is_noticed(simulator, monkeypatch, ranks, transport, trains):
    """The batches take turns, so that what an earlier call left in memory is wrong."""
    monkeypatch.setenv("BLOCKSPREAD_GRAPHS", "plain")
    model = small(range(2 * ranks), ranks, transport=transport)
    batches = np.random.default_rng(0).integers(0, 24, (3, 6, 3))

    def result(index):
        ids = batches[index]
        if not trains:
            return {"logits": model(ids, micro_batches=6).logits.numpy()}
        inputs = {"input_ids": ids, "labels": ids}
        return models.step(model, inputs, micro_batches=6, schedule="1f1b")[1]

    expected, turns = list(map(result, range(3))), itertools.cycle(range(3))

    def is_right():
        return models.same_bits(result(index := next(turns)), expected[index])

    # A GPU needs a wait for each of the six messages that it sends, and six more for its places or
    # for what it receives. But the first GPU's last two gradients have arrived before it waits for
    # them, if the other GPU's thread has finished the step by then.
    least_needed = {0: 10, 1: 12} if trains else {ranks - 1: 12}
    for sender, least in least_needed.items():
        # A release follows a whole pass, so in some orders the value has been read in time anyway.
        needed, unnoticed = unnoticed_waits(simulator, sender, is_right, other_orders=20)
        assert needed >= least
        assert unnoticed == 0
