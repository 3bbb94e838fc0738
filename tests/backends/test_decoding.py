"""The ops that only generation uses, against float64 NumPy."""

import numpy as np
import pytest

from support.rig import Sequences, assert_close


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 7, 16])
def test_linear_with_few_rows(rig, rows):
    x, weight, bias = rig.normal(rows, 83), rig.normal(135, 83), rig.normal(1, 135)
    (y,) = rig.run("linear", [(rows, 135)], [x, weight, bias], {"scale": 0.7})
    assert_close(y, 0.7 * x @ weight.T + bias)


@pytest.mark.parametrize("width", [1, 333])
def test_cache_write(rig, width):
    cache, x, places = rig.normal(40, width), rig.normal(17, width), rig.random.permutation(40)[:17]
    (found,) = rig.run("cache_write", [cache], [x, places])
    cache[places] = x
    np.testing.assert_array_equal(found, cache)


@pytest.mark.parametrize(
    ("heads", "groups", "size", "biased"), [(1, 1, 1, False), (6, 2, 33, True), (2, 2, 300, True)]
)
def test_cached_attention(rig, heads, groups, size, biased):
    keys = Sequences((1, 290, 12))
    keys.visible[[1, 50, 295]] = False
    q, cache = rig.normal(3, heads * size), rig.normal(60, 2 * groups * size)
    places = np.where(keys.visible, rig.random.integers(1, 60, keys.tokens), 0)
    cache[0] = np.nan  # a row that was never written
    bias, buckets = rig.normal(6, heads) * biased, rig.random.integers(0, 6, 19)
    inputs = [q, cache, places, *([bias, buckets] if biased else [])]
    (y,) = rig.run(
        "cached_attention",
        [q.shape],
        inputs,
        {"heads": heads, "scale": 0.2},
        Sequences((1, 1, 1)),
        keys,
    )

    for sequence, length in enumerate(keys.lengths):
        seen = keys.visible[keys.span(sequence)]
        rows = cache[places[keys.span(sequence)][seen]].reshape(-1, 2, groups, size)
        k, v = rows.repeat(heads // groups, axis=2).transpose(1, 2, 0, 3)
        distances = np.maximum(np.arange(1 - length, 1), -9)[seen]
        scores = 0.2 * np.einsum("hd,hjd->hj", q[sequence].reshape(heads, size), k)
        weights = np.exp(scores + bias[buckets[distances + 9]].T)
        assert_close(
            y[sequence], np.einsum("hj,hjd->hd", weights / weights.sum(1, keepdims=True), v)
        )
