"""Packing changes which examples share an update, and nothing about any example's loss."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import blockspread as bs
from blockspread import _core
from support import chats, tuning


def best_fit_decreasing(lengths, capacity):
    filled = []
    for length in sorted(lengths, reverse=True):
        fullest = max((each for each in filled if each + length <= capacity), default=0)
        if fullest:
            filled.remove(fullest)
        filled.append(fullest + length)
    return sorted(filled)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 150)), st.sampled_from([150, 192, 1000, 2**31 - 1]))
def test_packs_are_those_of_best_fit_decreasing(lengths, capacity):
    packs = _core.pack_sequences(np.array(lengths, np.int32), capacity)
    assert sorted(np.bincount(packs, lengths)) == best_fit_decreasing(lengths, capacity)


@pytest.mark.parametrize("length", [0, 9])
def test_a_length_that_no_pack_can_have_is_refused(length):
    with pytest.raises(ValueError, match=f"a sequence of {length} tokens"):
        _core.pack_sequences(np.array([3, length], np.int32), 8)


@pytest.mark.parametrize("kind", ["rotary", "learnt"])
def test_packed_examples_do_not_attend_to_each_other(saved, tmp_path, devices, kind):
    """One update holds all the examples, so packing must not change it."""
    folder, data = saved["causal-lm"], tuning.pairs(12)
    still = {"config_overrides": dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0)}
    if kind == "rotary":
        folder, still = chats.save_model(tmp_path, initializer_range=0.2), {}
        data = [{"messages": chats.chat(*pair)} for pair in data]
    options = {"max_steps": 2, "logging_steps": 1, "batch_size": 12, "optim": "sgd", **still}
    expected = tuning.fit(folder, data, data, **options)
    found = tuning.fit(folder, data, data, packing=True, devices=devices(2), **options)
    for ours, theirs in zip(found.history, expected.history, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4)


def test_an_epoch_has_every_example_once_in_full_rows(saved, monkeypatch):
    original, batches = bs.Model.forward_backward, []

    def watched(model, input_ids, position_ids, **more):
        batches.append(np.split(input_ids[0], np.flatnonzero(position_ids[0] == 0)[1:]))
        return original(model, input_ids, position_ids=position_ids, **more)

    monkeypatch.setattr(bs.Model, "forward_backward", watched)
    rows = [[n // 10, n % 10] + [3] * (n % 7) for n in range(40)]
    data = [{"input_ids": row} for row in rows]
    result = tuning.fit(saved["causal-lm"], data, packing=True, batch_size=2, epochs=1)
    assert sorted(row.tolist() for batch in batches for row in batch) == rows
    assert max(sum(map(len, batch)) for batch in batches) == 2 * 16
    assert result.steps == np.ceil(sum(map(len, rows)) / (2 * 16))
