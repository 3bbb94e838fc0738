"""A head that two devices share trains across processes, and under ZeRO, as on one device."""

import numpy as np
import pytest

import blockspread as bs
from support.meshes import Shape, own_rows

CONFIG = {"model_type": "gpt2", "n_layer": 2, "n_embd": 16, "n_head": 2, "vocab_size": 40}
IDS = np.random.default_rng(0).integers(0, 40, (8, 8))
SHARED = {"": 0, "lm_head": 1, "lm_head.part.0": 0, "lm_head.part.1": 0}


def train(shape):
    options = {"device_map": SHARED} if shape.size > 1 else {}
    with shape.spread(bs.init(CONFIG), **options) as model:
        optimizer, curve = bs.SGD(model, lr=0.3), []
        for _ in range(3):
            batch = own_rows(model, {"input_ids": IDS, "labels": IDS})
            curve.append(float(model.forward_backward(**batch, micro_batches=2).loss))
            curve.append(optimizer.step())
            optimizer.zero_grad()
        return curve


@pytest.mark.parametrize(
    "shape", [Shape(1, 2, "cuda"), *(Shape(2, 1, "cpu", zero, 2) for zero in (0, 3))], ids=str
)
def test_the_curve_is_that_of_one_device(on, shape):
    for curve in on(shape, train):
        np.testing.assert_allclose(curve, train(Shape()), rtol=1e-4)
