"""The ops that have no file of their own, against float64 NumPy, on every back end."""

import math

import numpy as np
import pytest

from blockspread._commands.check import references
from blockspread._commands.check.cases import LOSS
from blockspread._commands.check.harness import split_in_sequences
from blockspread._commands.check.references import ACTIVATIONS, slope
from blockspread._core import Activation
from support.harness import DROPOUT, Sequences, assert_close, rounded

pytestmark = pytest.mark.smoke

# The last is large enough for a CPU device to share it among its threads.
SHAPES = pytest.mark.parametrize(("rows", "width"), [(1, 1), (5, 19), (3, 64), (71, 133)])
WITH_DROPOUT = pytest.mark.parametrize("dropout", [{}, DROPOUT], ids=["", "dropout"])


def test_a_wrong_setting_is_refused(harness):
    with pytest.raises(TypeError, match="no setting 'centred'"):
        harness.run("norm", [(1, 1)], [[[1.0]], [[1.0]]], {"centred": True})
    with pytest.raises(TypeError):
        harness.run("norm", [(1, 1)], [[[1.0]], [[1.0]]], {"epsilon": "small"})


@SHAPES
@pytest.mark.parametrize(("scale", "skips_padding"), [(1, False), (2.75, False), (2.75, True)])
def test_embed_and_its_gradient(harness, rows, width, scale, skips_padding):
    embedding, dy, before = (
        harness.normal(11, width),
        harness.normal(rows, width),
        harness.normal(11, width),
    )
    ids = harness.random.integers(0, 11, rows)
    settings = {"scale": scale, "skips_padding": skips_padding, "padding_id": int(ids[-1])}
    (y,) = harness.run("embed", [(rows, width)], [embedding, ids], settings)
    np.testing.assert_array_equal(y, (scale * embedding[ids]).astype(np.float32))

    order = np.argsort(ids, kind="stable")
    (after,) = harness.run("embed_backward", [before], [dy, ids, order], settings)
    assert_close(after, references.embed_backward(before, dy, ids, settings))


@SHAPES
def test_an_embedding_that_has_only_some_ids(harness, rows, width):
    embedding, before = harness.normal(4, width), harness.normal(rows, width)
    ids, settings = (5 * np.arange(rows) + 3) % 11, {"scale": 2.75, "first_id": 3}
    (y,) = harness.run("embed", [before], [embedding, ids], settings | {"adds": True})
    whole = np.pad(embedding, [(3, 4), (0, 0)])
    assert_close(y, before + 2.75 * whole[ids])
    (y,) = harness.run("embed", [before], [embedding, ids], settings)
    assert_close(y, 2.75 * whole[ids])

    order = np.argsort(ids, kind="stable")
    (after,) = harness.run("embed_backward", [embedding], [before, ids, order], settings)
    assert_close(after, references.embed_backward(whole, before, ids, settings)[3:7])


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 1),
        (5, 19, 7),
        (131, 67, 35),
        (3, 70, 150),
        (40, 300, 33),
        (10, 516, 24),
        (29, 20, 200),
    ],
)
def test_linear_and_its_gradients(harness, sizes, biased):
    rows, inner, outer = sizes
    x, weight, dy = (
        harness.normal(rows, inner),
        harness.normal(outer, inner),
        harness.normal(rows, outer),
    )
    bias, before = harness.normal(1, outer) if biased else None, harness.normal(outer, inner)
    scale = {"scale": 0.7}

    (y,) = harness.run("linear", [(rows, outer)], [x, weight, bias], scale)
    assert_close(y, 0.7 * x @ weight.T + (bias if biased else 0))
    (dx,) = harness.run("linear_backward_input", [(rows, inner)], [dy, weight], scale)
    assert_close(dx, 0.7 * dy @ weight)
    d_weight, d_bias = harness.run("linear_backward_weight", [before, bias], [dy, x], scale)
    assert_close(d_weight, before + 0.7 * dy.T @ x)
    if biased:
        assert_close(d_bias, bias + dy.sum(0))
    unset, overwrites = np.full_like(before, np.nan), {**scale, "overwrites": True}
    d_weight, d_bias = harness.run("linear_backward_weight", [unset, bias], [dy, x], overwrites)
    assert_close(d_weight, 0.7 * dy.T @ x)
    if biased:
        assert_close(d_bias, bias + dy.sum(0))


@pytest.mark.parametrize("sizes", [(1061, 397, 21), (23, 18, 1061), (17, 193, 129)])
def test_gemms_of_several_blocks_in_each_direction(harness, sizes):
    test_linear_and_its_gradients(harness, sizes, biased=False)


@pytest.mark.parametrize("sizes", [(4, 36, 23), (7, 64, 131), (9, 4, 1), (16, 132, 67)])
def test_gemms_of_a_few_rows(harness, sizes):
    test_linear_and_its_gradients(harness, sizes, biased=True)


@pytest.mark.parametrize(
    "sizes", [(1, 4, 1), (5, 8, 19), (16, 13, 530), (131, 64, 70), (17, 20, 40)]
)
def test_linear_adds_to_a_range_of_columns(harness, sizes):
    rows, rank, outer = sizes
    x, weight, before = (
        harness.normal(rows, rank),
        harness.normal(outer, rank),
        harness.normal(rows, outer),
    )
    y = harness.put(before, gap=2 * outer)
    (after,) = harness.run("linear", [y], [x, weight], {"scale": 0.7, "adds": True})
    assert_close(after, before + 0.7 * x @ weight.T)
    settings = {"scale": 0.7, "adds": True}
    (after,) = harness.run("linear_backward_input", [x], [before, weight], settings)
    assert_close(after, x + 0.7 * before @ weight)


@SHAPES
def test_a_bias_learns_beside_a_frozen_weight(harness, rows, width):
    dy, before = harness.normal(rows, width), harness.normal(1, width)
    _, after = harness.run("linear_backward_weight", [None, before], [dy, None], {"scale": 0.7})
    assert_close(after, before + dy.sum(0))


def check_norm(harness, x, *, centered, norm_weight_learns=True, biased=True, added=True, offset=0):
    dy, (norm_weight, bias, before) = harness.normal(*x.shape), harness.normal(3, 1, x.shape[1])
    addend, settings = harness.normal(*x.shape), {"epsilon": 0.5, "centered": centered}
    settings["weight_offset"] = offset
    (y,) = harness.run("norm", [x.shape], [x, norm_weight, bias if biased else None], settings)
    assert_close(y, (offset + norm_weight) * references.normed(x, settings) + biased * bias)

    outputs = [x.shape, before if norm_weight_learns else None, bias if biased else None]
    inputs = [dy, x, norm_weight, addend if added else None]
    dx, d_norm_weight, d_bias = harness.run("norm_backward", outputs, inputs, settings)
    expected = references.norm_backward(dy, x, norm_weight, settings)
    assert_close(dx, expected[0] + added * addend)
    if norm_weight_learns:
        assert_close(d_norm_weight, before + expected[1])
    if biased:
        assert_close(d_bias, bias + dy.sum(0))


@SHAPES
@pytest.mark.parametrize("centered", [False, True], ids=["rms", "layer"])
@pytest.mark.parametrize("biased", [False, True], ids=["", "biased"])
@pytest.mark.parametrize("extras", [False, True])
def test_norm_and_its_gradients(harness, rows, width, centered, biased, extras):
    x = harness.normal(rows, width, scale=3)
    check_norm(
        harness, x, centered=centered, norm_weight_learns=extras, biased=biased, added=extras
    )


def test_layer_norm_loses_nothing_to_a_large_mean(harness):
    x = harness.normal(9, 133) + harness.normal(9, 1, scale=1e5)
    check_norm(harness, x.astype(np.float32).astype(np.float64), centered=True)


@pytest.mark.parametrize("centered", [False, True], ids=["rms", "layer"])
@pytest.mark.parametrize("shape", [(5, 19), (67, 136)])
def test_a_norm_whose_weight_has_an_offset(harness, shape, centered):
    check_norm(harness, harness.normal(*shape, scale=3), centered=centered, offset=1.5)


# The last normalizes the whole of q and of k, as OLMo 2 does.
@pytest.mark.parametrize(
    ("rows", "queries", "keys", "copied", "offset"),
    [
        (1, (1, 1), (1, 1), 0, 0),
        (5, (3, 5), (2, 5), 10, 1),
        (37, (4, 64), (2, 64), 128, 0),
        (9, (2, 256), (1, 256), 256, 1),
        (7, (1, 1100), (1, 275), 3, 0),
    ],
)
def test_qk_norm_and_its_gradients(harness, rows, queries, keys, copied, offset):
    """`queries` and `keys` give the number and size of the heads."""
    end = math.prod(queries) + math.prod(keys)
    x, dy = harness.normal(2, rows, end + copied, scale=3)
    weights = [harness.normal(1, size) for _, size in (queries, keys)]
    settings = {"epsilon": 0.5, "weight_offset": offset, "heads": queries[0], "key_heads": keys[0]}
    expected = references.qk_norm((x, *weights), dy, settings)
    (y,) = harness.run("qk_norm", [x.shape], [x, *weights], settings)
    dx, *sums = harness.run("qk_norm_backward", [x.shape, *weights], [dy, x, *weights], settings)
    for ours, theirs, before in zip([y, dx, *sums], expected, [0, 0, *weights], strict=True):
        assert_close(ours, before + theirs)
    np.testing.assert_array_equal([y[:, end:], dx[:, end:]], [x[:, end:], dy[:, end:]])

    for learning in ([None, None], [weights[0], None], [None, weights[1]]):
        found = harness.run("qk_norm_backward", [x.shape, *learning], [dy, x, *weights], settings)
        for ours, theirs in zip(found, [dx, *sums], strict=True):
            if ours is not None:
                assert_close(ours, theirs)


@SHAPES
def test_scale(harness, rows, width):
    x, sequences = harness.normal(rows, width), split_in_sequences(rows)
    sequences.visible[1::3] = False
    assert_close(*harness.run("scale", [x.shape], [x], {"scale": -0.7}), -0.7 * x, 1e-6)
    expected, settings = -0.5 * x * sequences.visible[:, None], {"zeroes_masked": True}
    x[~sequences.visible] = np.nan
    (y,) = harness.run("scale", [x.shape], [x], {"scale": -0.5, **settings}, sequences)
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (5, 2, 3, 7), (23, 5, 3, 24), (2, 2, 3, 256)])
def test_regroup_and_its_gradient(harness, sizes):
    rows, heads, parts, size = sizes
    x, settings = harness.normal(rows, heads * parts * size), {"heads": heads, "head_size": size}
    (y,) = harness.run("regroup", [x.shape], [x], settings)
    np.testing.assert_array_equal(y, references.regroup(x, settings))
    (back,) = harness.run("regroup", [x.shape], [y], {**settings, "heads": parts})
    np.testing.assert_array_equal(back, x)


@pytest.mark.parametrize("inverse", [False, True], ids=["", "inverse"])
@pytest.mark.parametrize(
    ("rows", "heads", "half", "size", "copied", "scale"),
    [
        (1, 1, 1, 2, 0, 1),
        (5, 3, 5, 10, 7, 1),
        (3, 2, 64, 128, 0, 1.2),
        (71, 3, 37, 74, 41, 1),
        (2, 3, 136, 272, 24, 1),
        (5, 3, 3, 11, 7, 1.2),
        (23, 5, 8, 64, 64, 0.8),
        (3, 2, 4, 24, 0, 1),
    ],
)
def test_rotary(harness, rows, heads, half, size, copied, scale, inverse):
    x = harness.normal(rows, heads * size + copied)
    positions = harness.random.integers(0, 50, rows)
    positions[::2] = harness.random.integers(110_000, 3_000_000, len(positions[::2]))
    frequencies = (10000 ** -(np.arange(half) / half)).astype(np.float32)
    settings = {"heads": heads, "head_size": size, "scale": scale, "inverse": inverse}
    (y,) = harness.run("rotary", [x.shape], [x, positions, frequencies], settings)

    assert_close(y, references.rotary(x, positions, frequencies, settings), 1e-6)
    columns = np.arange(x.shape[1])
    unchanged = (columns >= heads * size) | (columns % size >= 2 * half)
    np.testing.assert_array_equal(y[:, unchanged], x[:, unchanged])


EACH_ACTIVATION = pytest.mark.parametrize("kind", range(4), ids=["relu", "erf", "tanh", "silu"])


@EACH_ACTIVATION
@WITH_DROPOUT
@pytest.mark.parametrize(
    ("rows", "width", "gated"), [(1, 1, True), (5, 19, False), (71, 133, True)]
)
def test_activation_and_its_gradients(harness, kind, dropout, rows, width, gated):
    x, dy = harness.normal(rows, width, scale=2), harness.normal(rows, width)
    gate = harness.normal(rows, width) if gated else None
    settings, sequences = {"activation": kind, **dropout}, split_in_sequences(rows)
    kept, function = sequences.all_dropout(dropout, width), ACTIVATIONS[kind]
    (y,) = harness.run("activate", [x.shape], [x, gate], settings, sequences)
    assert_close(y, function(x) * (gate if gated else 1) * kept, 2e-6)

    outputs = [x.shape, x.shape if gated else None]
    dx, d_gate = harness.run("activate_backward", outputs, [dy, x, gate], settings, sequences)
    assert_close(dx, dy * kept * slope(function, x) * (gate if gated else 1), 5e-6)
    if gated:
        assert_close(d_gate, dy * kept * function(x), 2e-6)


@EACH_ACTIVATION
def test_activations_stay_finite_far_out_and_pass_nan_on(harness, kind):
    x = np.array([[-1e5, -300, -90, -20, 20, 90, 300, 1e5, np.nan]])
    (y,) = harness.run("activate", [x.shape], [x], {"activation": kind})
    np.testing.assert_allclose(y, np.maximum(x, 0), rtol=1e-6, atol=1e-6)
    dx, _ = harness.run("activate_backward", [x.shape, None], [x * 0 + 1, x], {"activation": kind})
    np.testing.assert_allclose(dx[:, :-1], x[:, :-1] > 0, atol=1e-6)


@pytest.mark.parametrize("cap", [1, 30])
def test_tanh_is_accurate_at_every_size_and_works_in_place(harness, cap):
    sizes = rounded(np.geomspace(1e-6, 1e4, 4200), "float32")
    x = np.array([[*sizes, 0, np.inf, np.nan], [*-sizes, 0, -np.inf, np.nan]])
    settings, dy = {"activation": Activation.TANH, "cap": cap}, harness.normal(*x.shape)
    in_place, expected = harness.put(x), references.capped(x, settings)
    (y,) = harness.run("activate", [in_place], [in_place], settings)
    np.testing.assert_allclose(y, expected, rtol=2e-6)
    dx, _ = harness.run("activate_backward", [x.shape, None], [dy, x], settings)
    assert_close(dx[:, :-1], (dy * references.cap_slope(expected, settings))[:, :-1], 2e-6)


@SHAPES
@WITH_DROPOUT
def test_dropout_add(harness, rows, width, dropout):
    x, addend, sequences = (
        harness.normal(rows, width),
        harness.normal(rows, width),
        split_in_sequences(rows),
    )
    kept = sequences.all_dropout(dropout, width)
    (y,) = harness.run("dropout_add", [x.shape], [x], dropout, sequences)
    assert_close(y, x * kept, 1e-6)
    in_place = harness.put(addend)
    (y,) = harness.run("dropout_add", [in_place], [x, in_place], dropout, sequences)
    assert_close(y, x * kept + addend, 1e-6)


@pytest.mark.parametrize("centered", [False, True], ids=["rms", "layer"])
@pytest.mark.parametrize("added", [False, True], ids=["", "added"])
@pytest.mark.parametrize("shape", [(1, 1), (5, 37), (70, 264)])
def test_a_norm_that_first_adds_the_residual(harness, shape, added, centered):
    (x, addend), (norm_weight, bias) = harness.normal(2, *shape), harness.normal(2, 1, shape[1])
    sequences, settings = split_in_sequences(shape[0]), {"epsilon": 0.5, "centered": centered}
    inputs = [x, norm_weight, bias, addend if added else None]
    y, total = harness.run("norm", [shape, shape], inputs, settings | DROPOUT, sequences)
    expected = x * sequences.all_dropout(DROPOUT, shape[1]) + added * addend
    assert_close(total, expected, 1e-6)
    assert_close(y, norm_weight * references.normed(expected, settings) + bias)


def test_dropout_keeps_the_right_fraction_with_no_pattern(harness):
    sequences = Sequences((100, 100))
    (y,) = harness.run("dropout_add", [(200, 512)], [np.ones((200, 512))], DROPOUT, sequences)
    centred = (y > 0) - 0.7
    assert abs(centred.mean()) < 0.006
    for shift, axis in [(1, 0), (100, 0), (1, 1), (16, 1)]:
        assert abs((centred * np.roll(centred, shift, axis)).mean()) < 0.003


@pytest.mark.parametrize(("rows", "vocab_size"), [(1, 1), (5, 19), (7, 2501)])
@pytest.mark.parametrize(("plain", "cap"), [(False, 0), (True, 0), (False, 5)])
def test_cross_entropy(harness, rows, vocab_size, plain, cap):
    logits, labels = (
        harness.normal(rows, vocab_size, scale=4),
        harness.random.integers(0, vocab_size, rows),
    )
    labels[1::3] = -100 if vocab_size > 100 else -1
    weights = np.ones(rows) if plain else harness.normal(rows) ** 2
    settings = {"gradient_scale": 0.25} if plain else {**LOSS, "cap": cap}
    logits = rounded(references.capped(logits, settings), "float32")
    losses, gradient = references.cross_entropy(logits, labels, weights, settings)
    logits[labels < 0] = np.nan
    others = [labels, None if plain else weights]

    found, _ = harness.run("cross_entropy", [(rows,), None], [logits, *others], settings)
    assert_close(found, losses)
    in_place = harness.put(logits)
    found, d_logits = harness.run(
        "cross_entropy", [(rows,), in_place], [in_place, *others], settings
    )
    assert_close(found, losses)
    assert_close(d_logits, gradient)


def test_cross_entropy_takes_huge_and_masked_logits(harness):
    logits = np.array([[9000, 9001, -np.inf], [-9000, -np.inf, -9000]])
    outputs, settings = [(2,), logits.shape], {"gradient_scale": 1}
    losses, gradient = harness.run("cross_entropy", outputs, [logits, np.array([0, 2])], settings)
    assert_close(losses, [math.log(1 + math.e), math.log(2)], 1e-3)
    share = math.e / (1 + math.e)
    assert_close(gradient, [[-share, share, 0], [0.5, 0, -0.5]], 1e-3)


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (5, 3), (7, 1301)])
@pytest.mark.parametrize("binary", [False, True], ids=["squares", "binary"])
@pytest.mark.parametrize("weighted", [False, True], ids=["", "weighted"])
def test_target_loss(harness, rows, width, binary, weighted):
    logits = harness.normal(rows, width, scale=4)
    targets, labels = rounded(harness.random.random(logits.shape), "float32"), np.zeros(rows, int)
    labels[1::3] = -100
    weights = harness.normal(rows) ** 2 if weighted else np.ones(rows)
    settings = {"gradient_scale": 0.25, "binary": binary}
    losses, gradient = references.target_loss((logits, labels, weights, targets), settings)
    logits[labels < 0] = targets[labels < 0] = np.nan
    others, in_place = [labels, weights if weighted else None, targets], harness.put(logits)

    found, _ = harness.run("target_loss", [(rows,), None], [logits, *others], settings)
    assert_close(found, losses)
    found, d_logits = harness.run("target_loss", [(rows,), in_place], [in_place, *others], settings)
    assert_close(found, losses)
    assert_close(d_logits, gradient)


def test_the_binary_loss_takes_huge_logits(harness):
    inputs = [[[9000.0, -9000.0, 9000.0, -9000.0]], [0], None, [[1.0, 0.0, 0.0, 1.0]]]
    settings = {"gradient_scale": 1, "binary": True}
    loss, gradient = harness.run("target_loss", [(1,), (1, 4)], inputs, settings)
    assert_close(loss, 4500)
    assert_close(gradient, [[0, 0, 0.25, -0.25]])


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (3, {}),
        (2100, {}),
        (300, {"cap": 2}),
        (300, {"binary": False}),
        (3, {"binary": True, "cap": 2}),
    ],
    ids=["one chunk", "several", "capped", "squares", "binary"],
)
def test_head_loss(harness, rows, options):
    x, weight, bias = harness.normal(rows, 7), harness.normal(21, 7), harness.normal(1, 21)
    labels, weights = harness.random.integers(-1, 21, rows), harness.normal(rows) ** 2
    outputs, inputs = [(rows,), x.shape, weight, bias], (x, weight, bias, labels, weights)
    if "binary" in options:
        inputs += (harness.normal(rows, 21),)
    settings = {"scale": 0.5, **LOSS, **options}
    found = harness.run("head_loss", outputs, inputs, settings)
    expected = references.head_loss(inputs, settings)
    for ours, theirs, before in zip(found, expected, [0, 0, weight, bias], strict=True):
        assert_close(ours, before + theirs)


@SHAPES
@pytest.mark.parametrize("scale", [1, 1e30])
def test_sum_squares(harness, rows, width, scale):
    x = harness.normal(rows, width, scale=scale)
    (total,) = harness.run("sum_squares", [harness.put([np.nan], dtype=np.float64)], [x], gap=0)
    assert_close(total, (x**2).sum(), 1e-6)
