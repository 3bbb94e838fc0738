"""The optimizers' ops against float64 NumPy, torch.optim.SGD and transformers' Adafactor."""

import numpy as np
import pytest
import torch
from transformers.optimization import Adafactor

from blockspread._commands.check import references
from blockspread._commands.check.cases import UPDATE
from support.harness import HALF_DTYPES, assert_close, rounded

# The last is large enough for a CPU device to share it among its threads.
SHAPES = pytest.mark.parametrize("shape", [(1, 1), (5, 19), (3, 64), (71, 133)], ids=str)


@SHAPES
def test_adamw(harness, shape):
    weight, mean, root, gradient = harness.normal(4, *shape)
    found = harness.run("adamw", [weight, mean, root**2], [gradient], UPDATE, gap=0)
    expected = references.adamw([weight, mean, root**2], gradient, UPDATE)
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, 2e-6)


@SHAPES
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"momentum": 0.8, "dampening": 0.3, "weight_decay": 0.1},
        {"momentum": 0.8, "nesterov": True},
    ],
    ids=["plain", "dampened", "nesterov"],
)
def test_sgd(harness, shape, options):
    weight, mean, gradient = harness.normal(3, *shape)
    parameter = torch.tensor(weight)
    parameter.grad = torch.tensor(gradient / 2)
    reference = torch.optim.SGD([parameter], lr=0.2, **options)
    buffer = reference.state[parameter]["momentum_buffer"] = torch.tensor(mean)
    reference.step()

    settings = {"step_size": 0.2, "gradient_scale": 0.5, **options}
    settings["beta1"] = settings.pop("momentum", 0)
    weight, mean = harness.run(
        "sgd", [weight, mean if options else None], [gradient], settings, gap=0
    )
    assert_close(weight, parameter.numpy(), 1e-6)
    if options:
        assert_close(mean, buffer.numpy(), 1e-6)


def check_adafactor(harness, weight, gradients, *, factored, **options):
    """Takes a step for each gradient. The statistics reach 1e-30, so their check is relative."""
    parameter = torch.tensor(weight if factored else weight.ravel())
    matrices, width = len(weight) if weight.ndim == 3 else 1, weight.shape[-1]
    weight = weight.reshape(-1, width)
    reference = Adafactor([parameter], lr=0.2, relative_step=False, **options)
    group, state = reference.param_groups[0], reference.state[parameter]
    settings = {"step_size": 0.2, "gradient_scale": 0.5, "epsilon": 1e-30, "least_scale": 1e-3}
    settings |= {"factored": factored, "scales_by_weight": group["scale_parameter"]}
    settings |= {name: group[name] or 0 for name in ("beta1", "weight_decay", "clip_threshold")}
    settings["matrices"] = matrices
    mean = np.zeros(weight.shape) if group["beta1"] else None
    squares = np.zeros((1, len(weight) + matrices * width) if factored else weight.shape)
    statistics = ["exp_avg_sq_row", "exp_avg_sq_col"] if factored else ["exp_avg_sq"]

    for step, gradient in enumerate(gradients, 1):
        parameter.grad = torch.tensor(gradient / 2).view_as(parameter)
        reference.step()
        settings["beta2"] = 1 - step**-0.8
        outputs, inputs = [weight, mean, squares], [gradient.reshape(-1, width)]
        weight, mean, squares = harness.run("adafactor", outputs, inputs, settings, gap=0)
        expected = torch.cat([state[name].ravel() for name in statistics])
        np.testing.assert_allclose(squares.ravel(), expected, rtol=3e-6, equal_nan=False)
        assert_close(weight, parameter.numpy().reshape(-1, width), 3e-6)
        if mean is not None:
            assert_close(mean, state["exp_avg"].numpy().reshape(-1, width), 3e-6)


@pytest.mark.parametrize("shape", [(1, 1), (5, 19), (71, 133), (1, 8201), (8201, 1)], ids=str)
@pytest.mark.parametrize("factored", [False, True], ids=["whole", "factored"])
@pytest.mark.parametrize(
    "options",
    [{"scale_parameter": False}, {"beta1": 0.8, "weight_decay": 0.1, "clip_threshold": 0.7}],
    ids=["bare", "full"],
)
def test_adafactor(harness, shape, factored, options):
    # The update is clipped when the gradient grows, and is not when it shrinks.
    gradients = [harness.normal(*shape, scale=scale) for scale in (1, 5, 0.2)]
    check_adafactor(
        harness, harness.normal(*shape, scale=3), gradients, factored=factored, **options
    )


@pytest.mark.parametrize("shape", [(3, 1, 1), (5, 7, 19), (3, 71, 264), (2, 300, 8)], ids=str)
def test_adafactor_on_a_stack_of_matrices(harness, shape):
    """The matrices' gradients differ in size, and the second has none, like an unused expert."""
    sizes = np.array([1, 0, 30, 0.01, 2])[: shape[0], None, None]
    gradients = [harness.normal(*shape, scale=scale) * sizes for scale in (1, 5, 0.2)]
    options = {"beta1": 0.8, "weight_decay": 0.1, "clip_threshold": 0.7}
    check_adafactor(harness, harness.normal(*shape, scale=3), gradients, factored=True, **options)


def test_adafactor_moves_a_weight_of_zeros_by_the_least_scale(harness):
    check_adafactor(harness, np.zeros((5, 19)), harness.normal(2, 5, 19), factored=True)


@pytest.mark.parametrize("factored", [False, True], ids=["whole", "factored"])
@pytest.mark.parametrize("scale", [0, 1e-17, 1e-4, 1e9])
def test_adafactor_on_an_embedding_with_few_rows_in_use(harness, factored, scale):
    gradients = harness.normal(2, 301, 37, scale=scale) * (
        harness.random.random((2, 301, 1)) < 0.03
    )
    gradients[:, :, 5] = 0
    check_adafactor(harness, harness.normal(301, 37), gradients, factored=factored)


def test_adafactor_loses_no_precision_down_a_long_column(harness):
    """A float32 sum of equal terms rounds the same way each time, so its error would build up."""
    gradient = np.full((30011, 2), np.float32(0.7), np.float64)
    check_adafactor(harness, harness.normal(*gradient.shape), [gradient], factored=True)


@pytest.mark.parametrize("dtype", ["float32", *HALF_DTYPES])
@pytest.mark.parametrize(
    ("op", "factored"),
    [("adamw", False), ("sgd", False), ("adafactor", False), ("adafactor", True)],
)
def test_the_copy_is_the_new_weight_rounded(harness, op, factored, dtype):
    weight, mean, root, gradient = harness.normal(4, 71, 133)
    squares = None if op == "sgd" else np.ones((1, 71 + 133)) if factored else root**2
    settings = {**UPDATE, "clip_threshold": 1, "factored": factored}
    alone, *_ = harness.run(op, [weight, mean, squares], [gradient], settings, gap=0)
    outputs = [weight, mean, squares, harness.put(weight * np.nan, 0, dtype)]
    weight, _, _, copy = harness.run(op, outputs, [gradient], settings, gap=0)
    np.testing.assert_array_equal(weight, alone)
    np.testing.assert_array_equal(copy, rounded(weight, dtype))
