"""Attention and its gradients against float64 NumPy, on every back end and instruction set."""

import numpy as np
import pytest

from blockspread._commands.check import references
from support.harness import DROPOUT, HALF_DTYPES, Sequences, assert_close, rounded

BUCKETS = 6
TOLERANCES = {"float32": 2e-5, "float16": 1.5e-3, "bfloat16": 1.2e-2}


def check(
    harness,
    queries,
    keys,
    heads,
    size,
    *,
    causal=False,
    biased=True,
    dropout=None,
    query_scale=1,
    group=1,
    masked_row_sees_all=False,
    dtype="float32",
    reach=9,
    key_scale=1,
    window=0,
    cap=0,
):
    """Runs attention and its backward op, and compares both with the reference."""
    width = heads * size
    q, dy = (
        harness.normal(queries.tokens, width, scale=query_scale),
        harness.normal(queries.tokens, width),
    )
    k, v = harness.normal(2, keys.tokens, width // group)
    q, k, v, dy = (rounded(values, dtype) for values in (q, k * key_scale, v, dy))
    bias = harness.normal(BUCKETS, heads) * biased
    buckets = harness.random.integers(0, BUCKETS, 2 * reach + 1)
    settings = {
        "heads": heads,
        "scale": 0.4,
        "causal": causal,
        "masked_row_sees_all": masked_row_sees_all,
        "window": window,
        "cap": cap,
    }
    settings |= dropout or {}
    expected = references.attention((q, k, v, bias, buckets), dy, queries, keys, settings)

    def put(*matrices):
        return [harness.put(values, dtype=dtype) for values in matrices]

    inputs = [*put(q, k, v), *([bias, buckets] if biased else [None, None])]
    outputs = [*put(q * np.nan), (len(q), heads)]
    y, log_sum = harness.run("attention", outputs, inputs, settings, queries, keys)
    outputs = [*put(q * np.nan, k * np.nan, v * np.nan), bias if biased else None]
    inputs += [*put(y), log_sum, *put(dy)]
    *gradients, d_bias = harness.run("attention_backward", outputs, inputs, settings, queries, keys)

    tolerance = TOLERANCES[dtype] * (query_scale if dtype == "float32" else 1)
    assert_close(log_sum, expected[1], 2e-5 * query_scale)
    for ours, theirs in zip([y, *gradients], [expected[0], *expected[2:5]], strict=True):
        assert_close(ours, theirs, tolerance)
    if biased:
        # The rounding of y moves all the d_scores of a query one way, and d_bias adds them up.
        assert_close(d_bias, bias + expected[5], tolerance * (1 if dtype == "float32" else 3))
    return y, *gradients, d_bias


@pytest.mark.parametrize("causal", [False, True], ids=["", "causal"])
@pytest.mark.parametrize("dropout", [None, DROPOUT], ids=["", "dropout"])
@pytest.mark.parametrize(
    ("lengths", "heads", "size"),
    [((1,), 1, 1), ((7, 0, 2, 16), 3, 5), ((101, 49), 2, 33), ((48, 65), 2, 64), ((9,), 1, 128)],
)
def test_self_attention(harness, lengths, heads, size, causal, dropout):
    sequences = Sequences(lengths)
    check(harness, sequences, sequences, heads, size, causal=causal, dropout=dropout)


@pytest.mark.parametrize("biased", [False, True])
def test_cross_attention_with_other_lengths(harness, biased):
    queries, keys = Sequences((3, 70, 0, 0, 1)), Sequences((67, 2, 0, 5, 1))
    check(harness, queries, keys, 3, 20, biased=biased, dropout=DROPOUT)


@pytest.mark.parametrize("causal", [False, True], ids=["", "causal"])
@pytest.mark.parametrize(
    ("lengths", "heads", "group", "size"),
    # In the last two, a CPU device has more threads than groups, and so splits a group.
    [((7, 0, 16), 6, 3, 5), ((70, 9), 4, 2, 33), ((67,), 5, 5, 28), ((66,), 2, 2, 72)],
)
def test_grouped_queries(harness, lengths, heads, group, size, causal):
    sequences = Sequences(lengths)
    check(harness, sequences, sequences, heads, size, causal=causal, dropout=DROPOUT, group=group)


def test_grouped_queries_with_other_lengths(harness):
    queries, keys = Sequences((3, 70, 0, 0)), Sequences((67, 2, 0, 5))
    check(harness, queries, keys, 4, 20, biased=False, group=2)


@pytest.mark.parametrize("causal", [False, True], ids=["", "causal"])
@pytest.mark.parametrize("masked_row_sees_all", [False, True], ids=["zeros", "sees all"])
@pytest.mark.parametrize("group", [1, 2])
def test_masked_keys_and_fully_masked_rows(harness, causal, masked_row_sees_all, group):
    sequences = Sequences((40, 6, 90, 5))
    sequences.visible = harness.random.random(sequences.tokens) < 0.7
    sequences.visible[sequences.span(1)] = False
    sequences.visible[sequences.span(2)][:67] = False  # fully masked rows in more than one tile
    options = {"causal": causal, "masked_row_sees_all": masked_row_sees_all, "group": group}
    check(harness, sequences, sequences, 2, 9, dropout=DROPOUT, **options)


def test_fewer_causal_queries_than_masked_keys(harness):
    queries, keys = Sequences((3, 4)), Sequences((9, 4))
    keys.visible[:6] = False
    check(harness, queries, keys, 2, 9, causal=True)


def check_window(harness, sequences, heads, size, window, **options):
    options |= {"causal": True, "biased": False, "window": window}
    return check(harness, sequences, sequences, heads, size, **options)


@pytest.mark.parametrize(
    ("lengths", "size", "window"),
    [
        ((7, 0, 2), 5, 3),
        ((9,), 5, 9),
        ((9,), 5, 2**31 - 1),
        ((133, 16), 9, 16),
        ((150,), 9, 49),
        ((200,), 4, 65),
        ((70,), 256, 20),
    ],
)
def test_a_window(harness, lengths, size, window):
    check_window(harness, Sequences(lengths), 2, size, window, group=2, dropout=DROPOUT)


def test_a_window_of_one_returns_the_values(harness):
    sequences, (q, k, v) = Sequences((70, 3)), harness.normal(3, 73, 10)
    both = {"heads": 2, "scale": 0.4, "causal": True, "window": 1}, sequences, sequences
    y, log_sum = harness.run("attention", [q.shape, (73, 2)], [q, k, v], *both)
    assert_close(y, v, 1e-6)
    inputs = [q, k, v, None, None, y, log_sum, q]
    dq, dk, dv = harness.run("attention_backward", [q.shape] * 3, inputs, *both)
    np.testing.assert_allclose([dq, dk, dv], [0 * q, 0 * q, q], atol=2e-5)


@pytest.mark.parametrize("cap", [0, 1.5])
def test_a_window_that_holds_no_visible_key_is_a_fully_masked_row(harness, cap):
    sequences = Sequences((170, 6, 20))
    sequences.visible = harness.random.random(sequences.tokens) < 0.7
    sequences.visible[np.r_[:3, 30:140, 170:176, 186:196]] = False
    y, dq, *_ = check_window(harness, sequences, 2, 9, 5, cap=cap, dropout=DROPOUT)
    assert not np.any([y[34:140], dq[34:140]])


def test_a_window_may_lie_beyond_the_last_key(harness):
    queries, keys = Sequences((140, 4)), Sequences((9, 7))
    check(harness, queries, keys, 2, 9, causal=True, biased=False, window=4)


def test_keys_far_outside_the_window_are_never_read(harness):
    """A NaN that was multiplied by a weight of 0 would show."""
    sequences, (q, k, v) = Sequences((300,)), harness.normal(3, 300, 4)
    k[:8] = v[:8] = np.nan
    both = {"heads": 1, "scale": 0.4, "causal": True, "window": 8}, sequences, sequences
    y, log_sum = harness.run("attention", [q.shape, (300, 1)], [q, k, v], *both)
    inputs = [q, k, v, None, None, y, log_sum, q]
    dq, *_ = harness.run("attention_backward", [q.shape] * 3, inputs, *both)
    assert np.isnan(y[:8]).all()
    assert np.isfinite([y[256:], dq[256:]]).all()


@pytest.mark.parametrize(
    ("causal", "cap", "query_scale"), [(False, 1.5, 1), (True, 50, 1), (True, 5, 20)]
)
def test_capped_scores(harness, causal, cap, query_scale):
    sequences = Sequences((70, 0, 9))
    sequences.visible[[0, 11, 75]] = False
    options = {"causal": causal, "cap": cap, "query_scale": query_scale, "dropout": DROPOUT}
    check(harness, sequences, sequences, 2, 20, biased=False, group=2, **options)


def test_scores_far_apart(harness):
    sequences = Sequences((37,))
    check(harness, sequences, sequences, 2, 16, query_scale=60)


@pytest.mark.parametrize("harness", ["cuda"], indirect=True)
@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_16_bits_in_rows_that_are_not_aligned(harness, dtype):
    sequences = Sequences((70, 0, 9))
    check(harness, sequences, sequences, 2, 16, causal=True, dropout=DROPOUT, group=2, dtype=dtype)


@pytest.mark.parametrize("harness", ["cuda", "cuda-aligned"], indirect=True)
@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_a_window_and_a_cap_in_16_bits(harness, dtype):
    sequences = Sequences((150, 0, 9))
    sequences.visible[40:70] = False
    check_window(harness, sequences, 2, 16, 20, cap=2.5, group=2, dropout=DROPOUT, dtype=dtype)
