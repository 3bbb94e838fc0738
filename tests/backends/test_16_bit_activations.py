"""The 16-bit operands that graph/ops.h marks with ^, against float64 NumPy.

Attention has its own files. The inputs are exact in their dtype, so an output may differ only by
its own rounding.
"""

import numpy as np
import pytest

from blockspread._commands.check import references
from blockspread._commands.check.cases import LOSS
from blockspread._commands.check.harness import split_in_sequences
from blockspread._commands.check.references import ACTIVATIONS, slope
from blockspread._core import Activation
from support.harness import DROPOUT, HALF_DTYPES, assert_close, rounded

pytestmark = [
    pytest.mark.parametrize("half", HALF_DTYPES),
    pytest.mark.parametrize("harness", ["cuda", "cuda-aligned"], indirect=True),
]
SHAPE = (11, 301)  # more than one span of whole groups, and a few elements after them


def draw(harness, dtype, shape=SHAPE, scale=1.0):
    """Returns random values on the host, and a copy on the device."""
    values = rounded(harness.normal(*shape, scale=scale), dtype)
    return values, harness.put(values, dtype=dtype)


def blank(harness, dtype, shape=SHAPE):
    return harness.put(np.full(shape, np.nan), dtype=dtype)


def assert_rounded(found, expected, dtype):
    """Within half a unit in the type's last place, besides float32's own error."""
    unit = {"float32": 0, "float16": 2**-11, "bfloat16": 2**-8}[dtype]
    np.testing.assert_allclose(found, expected, unit, 1e-5 * np.abs(expected).max(), False)


def each_alone(half, count):
    """Lists of `count` dtypes: each operand alone in half precision, and then all of them."""
    return [
        [half if i in (j, count) else "float32" for j in range(count)] for i in range(count + 1)
    ]


def test_embed_and_its_gradient(harness, half):
    ids = harness.random.integers(0, 7, SHAPE[0])
    for y_type, embedding_type in each_alone(half, 2):
        embedding, stored = draw(harness, embedding_type, (7, SHAPE[1]))
        (y,) = harness.run("embed", [blank(harness, y_type)], [stored, ids], {"scale": 2.7})
        assert_rounded(y, 2.7 * embedding[ids], y_type)

    (dy, stored), order = draw(harness, half), np.argsort(ids, kind="stable")
    (d_embedding,) = harness.run(
        "embed_backward", [embedding], [stored, ids, order], {"scale": 2.7}
    )
    assert_close(d_embedding, references.embed_backward(embedding, dy, ids, {"scale": 2.7}))


@pytest.mark.parametrize("half_weight", [False, True], ids=["float32 weight", ""])
@pytest.mark.parametrize("half_output", [False, True], ids=["float32 output", ""])
@pytest.mark.parametrize(("rows", "inner", "outer"), [(1, 19, 7), (70, 136, 40)])
def test_gemms(harness, half, half_weight, half_output, rows, inner, outer):
    out = half if half_output else "float32"
    (x, stored_x), (dy, stored_dy) = (
        draw(harness, half, (rows, inner)),
        draw(harness, half, (rows, outer)),
    )
    weight, stored_weight = draw(harness, half if half_weight else "float32", (outer, inner))
    weight, bias, scale = (
        rounded(weight, half),
        rounded(harness.normal(1, outer), half),
        {"scale": 0.7},
    )

    (y,) = harness.run(
        "linear", [blank(harness, out, dy.shape)], [stored_x, stored_weight, bias], scale
    )
    assert_rounded(y, 0.7 * x @ weight.T + bias, out)
    before, sums = draw(harness, out, dy.shape)
    (y,) = harness.run("linear", [sums], [stored_x, stored_weight], {"adds": True, **scale})
    assert_rounded(y, before + 0.7 * x @ weight.T, out)
    outputs = [blank(harness, out, x.shape)]
    (dx,) = harness.run("linear_backward_input", outputs, [stored_dy, stored_weight], scale)
    assert_rounded(dx, 0.7 * dy @ weight, out)

    found = harness.run("linear_backward_weight", [weight, bias], [stored_dy, stored_x], scale)
    assert_close(found[0], weight + 0.7 * dy.T @ x)
    assert_close(found[1], bias + dy.sum(0))
    _, d_bias = harness.run("linear_backward_weight", [None, bias], [stored_dy], scale)
    np.testing.assert_array_equal(d_bias, found[1])


def test_reduced_precision_keeps_the_range_of_float32(harness, half):
    x, (weight, stored) = harness.normal(128, 256, scale=1e7), draw(harness, half, (128, 256))
    (exact,) = harness.run("linear", [(128, 128)], [x, stored], {"scale": 1})
    assert_close(exact, x @ weight.T, 2e-6)
    (y,) = harness.run("linear", [(128, 128)], [x, stored], {"scale": 1, "reduced_precision": True})
    assert_close(y, x @ weight.T, 1e-3)


@pytest.mark.parametrize("op", ["linear", "linear_backward_input"])
def test_reduced_precision_serves_rows_of_any_size_side_by_side(harness, half, op):
    sizes = np.array([1e-20, 1e-6, 0, 1, 7e4, 1e30])[:, None]
    x, weight = (
        rounded(harness.normal(6, 37) * sizes, "float32"),
        rounded(harness.normal(37, 37), half),
    )
    x[3, 5] = 1e5  # an outlier, which meets only zeros
    weight[5], weight[:, 5] = 0, 0
    inputs, settings = (
        [x, harness.put(weight, dtype=half)],
        {"scale": 0.5, "reduced_precision": True},
    )
    (y,) = harness.run(op, [x.shape], inputs, settings)
    expected = 0.5 * x @ (weight.T if op == "linear" else weight)
    assert_close(y / np.maximum(sizes, 1e-30), expected / np.maximum(sizes, 1e-30), 1e-3)

    x[0, 0], x[1, 0] = np.inf, np.nan  # which loss scaling has to see
    (spoilt,) = harness.run(op, [x.shape], inputs, settings)
    assert not np.isfinite(spoilt[:2]).any()
    np.testing.assert_array_equal(spoilt[2:], y[2:])


@pytest.mark.simulated
def test_reduced_precision_asks_for_tf32(harness, half):
    """The real cuBLAS is free to ignore the request."""
    inputs = [[[1 + 2**-12]], harness.put([[1.0]], dtype=half)]
    assert harness.run("linear", [(1, 1)], inputs, {"scale": 1, "reduced_precision": True})[0] == 1


@pytest.mark.parametrize("centered", [False, True], ids=["rms", "layer"])
@pytest.mark.parametrize("shape", [SHAPE, (67, 136)])
def test_norm_and_its_gradients(harness, half, centered, shape):
    norm_weight, bias = harness.normal(2, 1, shape[1])
    settings = {"epsilon": 0.5, "centered": centered}
    for out, *types in each_alone(half, 4):
        (x, dy, addend), stored = zip(*(draw(harness, t, shape) for t in types), strict=True)
        (y,) = harness.run(
            "norm", [blank(harness, out, shape)], [stored[0], norm_weight, bias], settings
        )
        assert_rounded(y, norm_weight * references.normed(x, settings) + bias, out)

        outputs, inputs = (
            [blank(harness, out, shape), norm_weight, bias],
            [*stored[1::-1], norm_weight, stored[2]],
        )
        dx, d_norm_weight, d_bias = harness.run("norm_backward", outputs, inputs, settings)
        expected = references.norm_backward(dy, x, norm_weight, settings)
        assert_rounded(dx, expected[0] + addend, out)
        assert_close(d_norm_weight, norm_weight + expected[1])
        assert_close(d_bias, bias + dy.sum(0))


@pytest.mark.parametrize(("kind", "gated"), [(0, False), (1, False), (2, True), (3, True)])
def test_activation_and_its_gradients(harness, half, kind, gated):
    settings, sequences = {"activation": kind, **DROPOUT}, split_in_sequences(SHAPE[0])
    kept, function = sequences.all_dropout(DROPOUT, SHAPE[1]), ACTIVATIONS[kind]
    for x_type, y_type in each_alone(half, 2):
        (x, stored_x), (dy, stored_dy) = draw(harness, x_type, scale=2), draw(harness, y_type)
        gate, stored_gate = draw(harness, x_type) if gated else (1, None)
        inputs = [stored_x, stored_gate]
        (y,) = harness.run("activate", [blank(harness, y_type)], inputs, settings, sequences)
        assert_rounded(y, function(x) * gate * kept, y_type)

        outputs = [blank(harness, x_type), blank(harness, x_type) if gated else None]
        found = harness.run("activate_backward", outputs, [stored_dy, *inputs], settings, sequences)
        assert_rounded(found[0], dy * kept * slope(function, x) * gate, x_type)
        if gated:
            assert_rounded(found[1], dy * kept * function(x), x_type)


def test_dropout_add(harness, half):
    sequences = split_in_sequences(SHAPE[0])
    kept = sequences.all_dropout(DROPOUT, SHAPE[1])
    for out, *types in each_alone(half, 3):
        (x, addend), stored = zip(*(draw(harness, t) for t in types), strict=True)
        output = stored[1] if out == types[1] else blank(harness, out)
        (y,) = harness.run("dropout_add", [output], stored, DROPOUT, sequences)
        assert_rounded(y, x * kept + addend, out)


def test_a_norm_reads_its_residual_sum_as_stored(harness, half):
    sequences, norm_weight = split_in_sequences(SHAPE[0]), harness.normal(1, SHAPE[1])
    kept = sequences.all_dropout(DROPOUT, SHAPE[1])
    for y_type, sum_type, *types in each_alone(half, 4):
        (x, addend), stored = zip(*(draw(harness, t) for t in types), strict=True)
        outputs = [blank(harness, y_type), blank(harness, sum_type)]
        inputs = [stored[0], norm_weight, None, stored[1]]
        y, total = harness.run("norm", outputs, inputs, {"epsilon": 0.5, **DROPOUT}, sequences)
        assert_rounded(total, x * kept + addend, sum_type)
        assert_rounded(
            y, norm_weight * references.normed(np.float64(total), {"epsilon": 0.5}), y_type
        )


def test_a_store_rounds_to_even_and_hides_no_overflow(harness, half):
    """Numbers from all over the type's range, and the float32 numbers at and beside each tie."""
    bits = np.arange(0, 2**16, 7, dtype=np.uint32)
    with np.errstate(invalid="ignore"):
        exact = bits << 16 if half == "bfloat16" else np.uint16(bits).view("f2").astype("f4")
        tie = exact.view(np.uint32) + (1 << 15 if half == "bfloat16" else 1 << 12)
        x = np.stack([exact.view(np.uint32), tie - 1, tie, tie + 1]).view(np.float32)
        x[:, :2] = [[65519, 65520], [3.39e38, 3.4e38], [2**-25, 3 * 2**-25], [-np.inf, np.nan]]
        (y,) = harness.run("dropout_add", [blank(harness, half, x.shape)], [x])
        np.testing.assert_array_equal(y, rounded(x, half))
        (back,) = harness.run("dropout_add", [x.shape], [harness.put(y, dtype=half)])
    np.testing.assert_array_equal(back, y)


@pytest.mark.parametrize(("size", "scale"), [(16, 1), (24, 1.2)])
def test_rotary(harness, half, size, scale):
    positions, frequencies = np.arange(5) * 9, np.float32(0.5) ** np.arange(8)
    settings = {"heads": 3, "head_size": size, "scale": scale}
    for y_type, x_type in each_alone(half, 2):
        x, stored = draw(harness, x_type, (5, 3 * size + 7))
        inputs = [stored, positions, frequencies]
        (y,) = harness.run("rotary", [blank(harness, y_type, x.shape)], inputs, settings)
        assert_rounded(y, references.rotary(x, positions, frequencies, settings), y_type)


def test_scale_regroup_and_tanh(harness, half):
    regroup, tanh = {"heads": 2, "head_size": 24}, {"activation": Activation.TANH, "cap": 1.5}
    for y_type, x_type in each_alone(half, 2):
        x, stored = draw(harness, x_type, (5, 144))
        for op, settings, expected in [
            ("scale", {"scale": 0.7}, 0.7 * x),
            ("regroup", regroup, references.regroup(x, regroup)),
            ("activate", tanh, references.capped(x, tanh)),
        ]:
            (y,) = harness.run(op, [blank(harness, y_type, x.shape)], [stored], settings)
            assert_rounded(y, expected, y_type)


@pytest.mark.parametrize("size", [21, 64])
def test_qk_norm_and_its_gradients(harness, half, size):
    shape, weights = (7, 4 * size), list(harness.normal(2, 1, size))
    settings = {"epsilon": 0.5, "weight_offset": 1, "heads": 2, "key_heads": 1}
    for out, *types in each_alone(half, 3):
        (dy, x), stored = zip(*(draw(harness, t, shape) for t in types), strict=True)
        expected = references.qk_norm((x, *weights), dy, settings)
        (y,) = harness.run("qk_norm", [blank(harness, out, shape)], [stored[1], *weights], settings)
        assert_rounded(y, expected[0], out)
        outputs = [blank(harness, out, shape), *weights]
        dx, *sums = harness.run("qk_norm_backward", outputs, [*stored, *weights], settings)
        assert_rounded(dx, expected[1], out)
        for ours, theirs, before in zip(sums, expected[2:], weights, strict=True):
            assert_close(ours, before + theirs)


def test_gather_and_its_gradients(harness, half):
    gates = harness.normal(SHAPE[0], 2)
    rows = harness.random.permutation(gates.size).reshape(gates.shape)
    for out, dy_type, x_type in each_alone(half, 3):
        dy, stored_dy = draw(harness, dy_type)
        x, stored_x = draw(harness, x_type, (gates.size, SHAPE[1]))
        (y,) = harness.run("gather", [blank(harness, out)], [stored_x, rows, gates])
        assert_rounded(y, references.gather(x, rows, gates), out)
        outputs = [blank(harness, out, x.shape), gates.shape]
        dx, d_gates = harness.run("gather_backward", outputs, [stored_dy, stored_x, rows, gates])
        expected = references.gather_backward(dy, x, rows, gates)
        assert_rounded(dx, expected[0], out)
        assert_close(d_gates, expected[1])


@pytest.mark.parametrize(
    ("half_weight", "half_output"), [(True, True), (True, False), (False, True)]
)
@pytest.mark.parametrize(
    ("counts", "inner", "outer"), [((0, 1, 1), 19, 7), ((70, 0, 3, 17), 72, 40)]
)
def test_grouped_gemms(harness, half, half_weight, half_output, counts, inner, outer):
    out, offsets, scale = (
        half if half_output else "float32",
        np.cumsum([0, *counts]),
        {"scale": 0.5},
    )
    x, stored_x = draw(harness, half, (sum(counts), inner))
    dy, stored_dy = draw(harness, half, (sum(counts), outer))
    weight, stored = draw(harness, half if half_weight else "float32", (len(counts) * outer, inner))
    y, dx, d_weight = references.grouped_linear(x, rounded(weight, half), dy, offsets)

    outputs, inputs = [blank(harness, out, y.shape)], [stored_x, stored, offsets]
    assert_rounded(*harness.run("grouped_linear", outputs, inputs, scale), y / 2, out)
    before, sums = draw(harness, out, y.shape)
    (found,) = harness.run("grouped_linear", [sums], inputs, {"adds": True, **scale})
    assert_rounded(found, before + y / 2, out)
    outputs, inputs = [blank(harness, out, x.shape)], [stored_dy, stored, offsets]
    (found,) = harness.run("grouped_linear_backward_input", outputs, inputs, scale)
    assert_rounded(found, dx / 2, out)
    inputs = [stored_dy, stored_x, offsets]
    (found,) = harness.run("grouped_linear_backward_weight", [weight], inputs, scale)
    assert_close(found, weight + d_weight / 2)


def test_cache_write(harness, half):
    (cache, stored_cache), (x, stored) = draw(harness, half, (20, SHAPE[1])), draw(harness, half)
    places = harness.random.permutation(20)[: SHAPE[0]]
    (found,) = harness.run("cache_write", [stored_cache], [stored, places])
    cache[places] = x
    np.testing.assert_array_equal(found, cache)


def test_cross_entropy(harness, half):
    logits, labels = harness.normal(4, 1203, scale=4), np.array([0, -100, 1202, 515])
    weights = harness.normal(4) ** 2
    losses, gradient = references.cross_entropy(logits, labels, weights, LOSS)
    outputs = [(4,), blank(harness, half, logits.shape)]
    found = harness.run("cross_entropy", outputs, [logits, labels, weights], LOSS)
    assert_close(found[0], losses)
    assert_rounded(found[1], gradient, half)


def test_capped_cross_entropy_and_target_loss(harness, half):
    settings = {**LOSS, "cap": 5, "binary": True, "gradient_scale": 64}  # above the subnormals
    logits = rounded(references.capped(harness.normal(4, 77, scale=4), settings), "float32")
    inputs = logits, np.array([0, -100, 76, 5]), harness.normal(4) ** 2
    targets = harness.normal(*logits.shape)
    for op, given, (losses, gradient) in [
        ("cross_entropy", inputs, references.cross_entropy(*inputs, settings)),
        ("target_loss", (*inputs, targets), references.target_loss((*inputs, targets), settings)),
    ]:
        found = harness.run(op, [(4,), blank(harness, half, logits.shape)], given, settings)
        assert_close(found[0], losses)
        assert_rounded(found[1], gradient, half)


def test_gemms_with_a_large_odd_vocabulary(harness, half):
    (x, stored_x), (weight, stored_weight) = (
        draw(harness, half, (64, 8)),
        draw(harness, half, (4099, 8)),
    )
    (dy, stored_dy), scale = draw(harness, half, (64, 4099)), {"scale": 0.7}
    (y,) = harness.run("linear", [dy.shape], [stored_x, stored_weight], scale)
    assert_close(y, 0.7 * x @ weight.T)
    (dx,) = harness.run("linear_backward_input", [x.shape], [stored_dy, stored_weight], scale)
    assert_close(dx, 0.7 * dy @ weight, 1e-4)
    (d_weight,) = harness.run("linear_backward_weight", [weight], [stored_dy, stored_x], scale)
    assert_close(d_weight, weight + 0.7 * dy.T @ x)
