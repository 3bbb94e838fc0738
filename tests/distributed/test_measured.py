"""With device_map="measured", all the ranks move alike, whatever each of them timed."""

import numpy as np
import pytest

import blockspread as bs
from support import clocks
from support.meshes import Shape, own_rows

CONFIG = {"model_type": "gpt2", "n_layer": 8, "n_embd": 16, "n_head": 2, "vocab_size": 40}
IDS = np.random.default_rng(0).integers(0, 40, (16, 8))


def train(shape):
    """Only the last rank's last device is slow."""
    model = shape.spread(bs.init(CONFIG), device_map="measured")
    optimizer, losses, before = bs.SGD(model, lr=0.1), [], model.device_map
    is_last = model.mesh is not None and model.mesh.rank == shape.size - 1
    slow = f"cpu:{shape.devices - 1}" if shape.kind == "cpu" else "cuda"
    with model, clocks.injected(lambda device, *_: 4 if is_last and slow in device else 1):
        for _ in range(6):
            batch = own_rows(model, {"input_ids": IDS, "labels": IDS})
            losses.append(float(model.forward_backward(**batch, micro_batches=4).loss))
            optimizer.step()
            optimizer.zero_grad()
        return losses, before, model.device_map


@pytest.mark.parametrize("shape", [Shape(1, 2, "cuda"), Shape(2, 1, "cpu", 1, devices=2)], ids=str)
def test_one_slow_rank_moves_them_all(on, shape):
    first, second = on(shape, train)
    assert first == second
    losses, before, after = first
    np.testing.assert_allclose(losses, train(Shape())[0], rtol=1e-5)
    last = before["lm_head"]
    assert [*after.values()].count(last) < [*before.values()].count(last) - 1
