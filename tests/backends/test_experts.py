"""The ops of a mixture of experts, against float64 NumPy, on every back end."""

import numpy as np
import pytest

from blockspread._commands.check import references
from blockspread._commands.check.harness import split_in_sequences
from support.harness import HALF_DTYPES, assert_close, rounded

NORMALIZES = pytest.mark.parametrize("normalizes", [False, True], ids=["", "normalizes"])


def check_grouped_gemms(harness, counts, inner, outer, dtype="float32"):
    offsets, scale = np.cumsum([0, *counts]), {"scale": 0.5}
    x, dy = harness.normal(sum(counts), inner), harness.normal(sum(counts), outer)
    weight = rounded(harness.normal(len(counts) * outer, inner), dtype)
    y, dx, d_weight = (each / 2 for each in references.grouped_linear(x, weight, dy, offsets))
    unused = np.repeat(np.equal(counts, 0), outer)[:, None]
    stored = harness.put(np.where(unused, np.nan, weight), dtype=dtype)

    inputs = [x, stored, offsets]
    assert_close(*harness.run("grouped_linear", [y.shape], inputs, scale), y)
    assert_close(*harness.run("grouped_linear", [dy], inputs, {"adds": True, **scale}), dy + y)
    inputs = [dy, stored, offsets]
    assert_close(*harness.run("grouped_linear_backward_input", [x.shape], inputs, scale), dx)
    if dtype == "float32":
        op, inputs = "grouped_linear_backward_weight", [dy, x, offsets]
        assert_close(*harness.run(op, [weight], inputs, scale), weight + d_weight)
        assert_close(
            *harness.run(op, [weight.shape], inputs, {"overwrites": True, **scale}), d_weight
        )


# The rows of each expert, K and N. In the last three, a CPU device's threads share an expert.
@pytest.mark.parametrize(
    ("counts", "inner", "outer"),
    [
        ((1,), 1, 1),
        ((0, 3, 0, 0, 5, 1, 0), 19, 7),
        ((2, 0, 1) * 23, 8, 3),
        ((17, 4, 33, 0, 64, 16, 9), 36, 35),
        ((0, 1, 0, 1), 200, 67),
        ((0, 131, 0), 67, 101),
        ((49, 7), 205, 72),
    ],
)
def test_grouped_gemms(harness, counts, inner, outer):
    check_grouped_gemms(harness, counts, inner, outer)


@pytest.mark.parametrize(
    ("counts", "inner", "outer"), [((17, 22, 36, 2, 96, 97), 64, 24), ((19, 0, 30), 544, 200)]
)
def test_grouped_gemms_whose_weights_a_cpu_reads_in_place(harness, counts, inner, outer):
    check_grouped_gemms(harness, counts, inner, outer)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize(
    ("counts", "inner", "outer"), [((1, 0, 1), 72, 40), ((5, 0, 35, 16), 67, 35)]
)
def test_grouped_gemms_with_16_bit_weights(harness, counts, inner, outer, dtype):
    check_grouped_gemms(harness, counts, inner, outer, dtype)


def route(harness, logits, active, normalizes):
    tokens, experts = logits.shape
    integers = (np.full(shape, -1) for shape in [(tokens, active), tokens * active, experts + 1])
    outputs = [(tokens, active), *integers]
    gates, rows, *columns = harness.run("route", outputs, [logits], {"normalizes": normalizes})
    return gates, rows, *(column.ravel() for column in columns)


def check_route(harness, logits, active, normalizes):
    settings, sequences = {"normalizes": normalizes}, split_in_sequences(len(logits))
    found, expected = (
        route(harness, logits, active, normalizes),
        references.route(logits, active, settings),
    )
    assert_close(found[0], expected[0])
    for ours, theirs in zip(found[1:], expected[1:], strict=True):
        np.testing.assert_array_equal(ours, theirs)

    d_gates, balance = harness.normal(len(logits), active), harness.normal(logits.shape[1])
    (d_logits,) = harness.run("route_backward", [logits.shape], [d_gates, logits], settings)
    assert_close(d_logits, references.route_backward(d_gates, logits, 0 * balance, settings))
    sequences.visible[1::3] = False
    inputs, counted = [d_gates, logits, balance], np.outer(sequences.visible, balance)
    (d_logits,) = harness.run("route_backward", [logits.shape], inputs, settings, sequences)
    assert_close(d_logits, references.route_backward(d_gates, logits, counted, settings))

    rows, inputs = min(len(logits), 4), [logits, sequences.visible.astype(int)]
    outputs = [(rows, logits.shape[1])] * 2
    choices, sums = harness.run("expert_load", outputs, inputs, {"active_experts": active})
    expected = references.expert_load(*inputs, active, rows)
    np.testing.assert_array_equal(choices, expected[0])
    assert_close(sums, expected[1])


@NORMALIZES
@pytest.mark.parametrize(
    ("tokens", "experts", "active"),
    [(1, 1, 1), (1, 8, 2), (5, 3, 3), (9, 7, 1), (301, 33, 4), (3, 1024, 32)],
)
def test_route_and_its_gradient(harness, tokens, experts, active, normalizes):
    check_route(harness, harness.normal(tokens, experts, scale=2), active, normalizes)


@NORMALIZES
def test_equal_logits_choose_the_lower_expert(harness, normalizes):
    logits = np.round(harness.normal(12, 70))  # it has both 0 and -0
    logits[0], logits[1], logits[1, ::2] = 1, 0.0, -0.0
    logits[2, :-1] = -np.inf  # the other gates are 0
    logits[3] *= 200  # unequal logits whose probabilities are all 0
    check_route(harness, logits, 5, normalizes)


@NORMALIZES
def test_logits_that_are_not_numbers_still_give_a_valid_routing(harness, normalizes):
    logits = harness.normal(8, 37)
    healthy = references.route(logits[5:], 4, {"normalizes": normalizes})[0]
    logits[0], logits[1], logits[2, 20] = np.nan, -np.inf, np.nan
    logits[3, 2:], logits[4, ::5] = np.nan, np.inf
    gates, rows, tokens, offsets = route(harness, logits, 4, normalizes)

    experts = np.searchsorted(offsets, rows, side="right") - 1
    assert all(len(set(chosen)) == 4 for chosen in experts)
    for ours, theirs in zip(
        [rows, tokens, offsets], references.sorted_pairs(experts, 37), strict=True
    ):
        np.testing.assert_array_equal(ours, theirs)
    assert np.isnan(gates[:5]).any(axis=1).all()  # loss scaling has to see them
    assert_close(gates[5:], healthy)


@pytest.mark.parametrize("gated", [False, True], ids=["", "gated"])
@pytest.mark.parametrize(
    ("tokens", "active", "width"), [(1, 1, 1), (5, 3, 19), (71, 1, 136), (9, 40, 33)]
)
def test_gather(harness, tokens, active, width, gated):
    x, gates = harness.normal(11, width), harness.normal(tokens, active) if gated else None
    rows = harness.random.integers(1, 11, (tokens, active))
    rows.flat[1::4], rows[2::3] = -1, -2
    x[0] = np.nan  # no token names this row
    (y,) = harness.run("gather", [(tokens, width)], [x, rows, gates])
    assert_close(y, references.gather(x, rows, gates), 1e-6)


@pytest.mark.parametrize(
    ("tokens", "active", "width"), [(1, 1, 1), (5, 3, 19), (37, 2, 136), (2, 32, 530)]
)
def test_the_gradients_of_a_gated_gather(harness, tokens, active, width):
    x, dy = harness.normal(tokens * active, width), harness.normal(tokens, width)
    gates = harness.normal(tokens, active)
    rows = harness.random.permutation(len(x)).reshape(gates.shape)
    found = harness.run("gather_backward", [x.shape, gates.shape], [dy, x, rows, gates])
    for ours, theirs in zip(found, references.gather_backward(dy, x, rows, gates), strict=True):
        assert_close(ours, theirs)
