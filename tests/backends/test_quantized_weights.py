"""The operands that may be quantized, against float64 NumPy on their decoded values."""

import numpy as np
import pytest
import torch

from blockspread._commands.check import references
from support.harness import HALF_DTYPES, assert_close, rounded

EVERY_TYPE = pytest.mark.parametrize("dtype", ["nf4", "fp4", "int8"])
# FP4 differs from NF4 only in its levels.
EACH_LAYOUT = pytest.mark.parametrize("dtype", ["nf4", "int8"])


@EVERY_TYPE
@pytest.mark.parametrize("shape", [(1, 1), (5, 19), (71, 133), (3, 64), (2, 4160)])
def test_convert_decodes_exactly(harness, dtype, shape):
    weight = harness.quantized(dtype, *shape)
    for target in ("float32", *HALF_DTYPES):
        (y,) = harness.run("convert", [harness.put(np.ones(shape), dtype=target)], [weight])
        np.testing.assert_array_equal(y, rounded(weight.values, target))


@EVERY_TYPE
@pytest.mark.parametrize(("rows", "width"), [(1, 1), (71, 133), (5, 192)])
def test_embed(harness, dtype, rows, width):
    embedding, ids = harness.quantized(dtype, 11, width), harness.random.integers(0, 11, rows)
    (y,) = harness.run("embed", [(rows, width)], [embedding, ids], {"scale": 0.5})
    np.testing.assert_array_equal(y, 0.5 * embedding.values[ids])


def check_linear(harness, dtype, rows, inner, outer):
    x, dy, bias = harness.normal(rows, inner), harness.normal(rows, outer), harness.normal(1, outer)
    weight, scale = harness.quantized(dtype, outer, inner), {"scale": 0.7}
    product = 0.7 * x @ weight.values.T

    assert_close(*harness.run("linear", [dy.shape], [x, weight], scale), product)
    assert_close(*harness.run("linear", [dy.shape], [x, weight, bias], scale), product + bias)
    assert_close(*harness.run("linear", [dy], [x, weight], {"adds": True, **scale}), product + dy)
    (dx,) = harness.run("linear_backward_input", [x.shape], [dy, weight], scale)
    assert_close(dx, 0.7 * dy @ weight.values)
    (dx,) = harness.run("linear_backward_input", [x], [dy, weight], {"adds": True, **scale})
    assert_close(dx, x + 0.7 * dy @ weight.values)


@EVERY_TYPE
@pytest.mark.parametrize(
    "sizes",
    [(1, 1, 1), (1, 320, 37), (2, 64, 9), (4, 19, 7), (7, 128, 70), (16, 70, 150), (1, 4096, 99)],
)
def test_linear_of_few_rows(harness, dtype, sizes):
    check_linear(harness, dtype, *sizes)


# On a CPU, the last three span several panels, and threads cut them inside a block.
@EACH_LAYOUT
@pytest.mark.parametrize("sizes", [(131, 67, 35), (17, 576, 19), (17, 530, 40), (17, 256, 590)])
def test_linear_by_panels(harness, dtype, sizes):
    check_linear(harness, dtype, *sizes)


@EACH_LAYOUT
@pytest.mark.parametrize(
    ("counts", "inner", "outer"),
    [((0, 3, 0, 5, 1, 0), 19, 7), ((0, 1, 0, 2), 192, 67), ((17, 4, 0, 64, 16), 128, 35)],
)
def test_grouped_gemms(harness, dtype, counts, inner, outer):
    offsets, scale = np.cumsum([0, *counts]), {"scale": 1}
    x, dy = harness.normal(sum(counts), inner), harness.normal(sum(counts), outer)
    weight = harness.quantized(dtype, len(counts) * outer, inner)
    y, dx, _ = references.grouped_linear(x, weight.values, dy, offsets)

    assert_close(*harness.run("grouped_linear", [y.shape], [x, weight, offsets], scale), y)
    inputs = [dy, weight, offsets]
    assert_close(*harness.run("grouped_linear_backward_input", [x.shape], inputs, scale), dx)


@EACH_LAYOUT
@pytest.mark.parametrize(("rows", "width"), [(3, 64), (300, 7)])
def test_head_loss(harness, dtype, rows, width):
    x, weight = harness.normal(rows, width), harness.quantized(dtype, 21, width)
    labels, settings = harness.random.integers(0, 21, rows), {"scale": 1, "gradient_scale": 1}
    found = harness.run("head_loss", [(rows,), x.shape], [x, weight, None, labels], settings)

    x = torch.tensor(x, requires_grad=True)
    logits = x @ torch.tensor(weight.values).T
    losses = torch.nn.functional.cross_entropy(logits, torch.tensor(labels), reduction="none")
    losses.sum().backward()
    assert_close(found[0], losses.detach().numpy())
    assert_close(found[1], x.grad.numpy())
