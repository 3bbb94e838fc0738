"""Decoding with a head's keys split among blocks, against float64 NumPy."""

import numpy as np
import pytest

import blockspread as bs
from backends.test_decoding import check_cached_attention
from support.harness import Sequences


@pytest.mark.parametrize(
    ("lengths", "heads", "groups", "size", "biased", "dtype"),
    [
        ((513,), 1, 1, 8, False, "float32"),
        ((1, 768, 255, 257, 256), 2, 1, 16, True, "float32"),
        ((255, 1025), 4, 2, 72, True, "bfloat16"),
        ((600, 3), 1, 1, 264, True, "float16"),
    ],
)
def test_long_and_short_sequences(new_harness, lengths, heads, groups, size, biased, dtype):
    check_cached_attention(new_harness(), heads, groups, size, biased, dtype, Sequences(lengths))


@pytest.mark.parametrize("hidden", [slice(0, 300), slice(250, 520), slice(1, 800)])
def test_splits_whose_keys_are_all_hidden(new_harness, hidden):
    keys = Sequences((800, 2))
    keys.visible[hidden] = False
    check_cached_attention(new_harness(), 2, 2, 8, True, keys=keys)


@pytest.mark.parametrize("cap", [1.5, 1e6])
def test_a_cap_leaves_hidden_keys_hidden(new_harness, cap):
    keys = Sequences((800, 2))
    keys.visible[250:520] = False
    check_cached_attention(new_harness(), 2, 1, 16, False, keys=keys, cap=cap)


def test_a_run_repeats_bit_for_bit(new_harness):
    """The simulator orders the blocks, warps and lanes differently each time."""
    keys = Sequences((1100, 40))
    runs = [check_cached_attention(new_harness(), 2, 2, 16, True, keys=keys) for _ in range(2)]
    np.testing.assert_array_equal(*runs)


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("choice", "length", "size", "splits"),
    [
        ("auto", 513, 8, True),
        ("auto", 512, 8, False),
        ("auto", 513, 6, False),
        ("plain", 513, 8, False),
    ],
)
def test_it_serves_long_aligned_heads_unless_told_not_to(
    new_harness, simulator, choice, length, size, splits
):
    harness = new_harness(DECODING=choice)
    before = simulator.launch_count("bs_split_attention")
    check_cached_attention(harness, 1, 1, size, True, keys=Sequences((length,)))
    assert simulator.launch_count("bs_split_attention") - before == 2 * splits


def test_generation_crosses_the_length_at_which_keys_are_split(simulator):
    """The step's scratch is planned for the keys' count, which grows with every token."""
    config = {"model_type": "gpt2", "vocab_size": 50, "n_embd": 8, "n_head": 1, "n_layer": 1}
    config["initializer_range"] = 0.5
    ids = np.random.default_rng(0).integers(0, 50, (2, 511))
    mask = np.arange(511) >= np.array([[0], [505]])

    def generate(device):
        with bs.init(config, seed=0).spread_on_devices([device]) as model:
            options = {"max_new_tokens": 5, "eos_token_id": [], "num_beams": 2}
            return model.generate(ids, attention_mask=mask, **options).tolist()

    before = simulator and simulator.launch_count("bs_split_attention_merge")
    assert generate(0) == generate("cpu")
    assert not simulator or simulator.launch_count("bs_split_attention_merge") - before >= 3
