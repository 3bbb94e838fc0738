"""Transfers between processes reuse their places, and a long step holds few events."""

import numpy as np
import pytest

import blockspread as bs
from support import models
from support.meshes import Shape, source

LENGTHS = [3, 4, 4, 3, 4, 3, 4, 4, 3, 4, 4, 3]


def results(shape, source, **spreading):
    with shape.spread(source.load(), **spreading) as model:
        inputs = source.batch(lengths=LENGTHS)
        steps = [
            models.step(model, inputs, micro_batches=12, schedule=schedule)
            for schedule in ("1f1b", "zero-bubble")
        ]
        return steps, model(**inputs, micro_batches=12).logits.numpy()


@pytest.mark.parametrize(
    ("shape", "transport"),
    [
        (Shape(1, 2, "cpu", devices=2), "auto"),
        (Shape(1, 2, "cuda", devices=2), "auto"),
        (Shape(1, 2, "cuda"), "host"),
    ],
    ids=str,
)
def test_more_micro_batches_than_places(on, shape, transport):
    expected_steps, expected_logits = results(Shape(), source())
    for steps, logits in on(shape, results, source(), transport=transport):
        for found, expected in zip(steps, expected_steps, strict=True):
            models.assert_step_matches(found, expected)
        assert models.relative_error(logits, expected_logits) < 1e-4


@pytest.mark.simulated
def test_nccl_reuses_the_events_of_finished_transfers(simulator):
    """A GPU needs an event for each transfer that its worker is ahead of the other worker. One may
    be ahead by the whole step, but then the other never is."""
    config = {"model_type": "gpt2", "n_layer": 2, "n_embd": 4, "n_head": 1, "vocab_size": 8}
    ids = np.random.default_rng(0).integers(0, 8, (200, 2))
    inputs = {"input_ids": ids, "labels": ids}
    model = bs.init(config).spread_on_devices([0, 1], device_map="even", transport="nccl")
    expected = models.step(model, inputs, micro_batches=1)
    before = simulator.live_streams_and_events()
    models.assert_step_matches(models.step(model, inputs, micro_batches=200), expected)
    ends = 2 * model.explain(**inputs, micro_batches=200).count(" send")
    assert ends >= 800
    assert simulator.live_streams_and_events() - before < 0.7 * ends


def balanced_step(shape, source):
    """The rows are padded so far that the routing pass takes eight at a time."""
    ids, lengths = np.zeros((20, 2**14), np.int64), np.array([[14], [9]] * 10)
    ids[:, :14] = source.batch(lengths=[14] * 20)["input_ids"]
    with shape.spread(source.load()) as model:
        ids, mask = (
            np.split(each, [18])[model.mesh.data_rank] for each in (ids, np.arange(2**14) < lengths)
        )
        inputs = {"input_ids": ids, "attention_mask": mask, "labels": np.where(mask, ids, -100)}
        whole = float(model.train(seed=1)(**inputs, return_logits=False).aux_loss)
        with bs.trace() as recorded:
            sliced = float(model.train(seed=1).forward_backward(**inputs).aux_loss)
    firsts = [e for e in recorded.events if e.kind == "forward" and e.micro_batch == 0]
    return whole, sliced, len(firsts) - 1


def test_replicas_with_unequal_numbers_of_routing_slices(on):
    for whole, sliced, slices in on(Shape(2, 1), balanced_step, source("qwen3_moe balanced")):
        assert slices == 3
        assert sliced == pytest.approx(whole, rel=1e-6)
