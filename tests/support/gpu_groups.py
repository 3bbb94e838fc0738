"""The smallest model that has every kind of tensor-parallel exchange, for sweeps on GPUs."""

import itertools

import numpy as np

import blockspread as bs
from blockspread import _core

# The third and fourth decode steps are replayed.
TOKENS = 4


def small(devices, ranks, **options):
    """Each group has one block. The weights are large, so that every sum matters."""
    groups = len(devices) // ranks
    config = {"model_type": "llama", "hidden_size": 12, "intermediate_size": 12, "vocab_size": 24}
    config |= {"num_hidden_layers": groups, "num_attention_heads": ranks, "head_dim": 4}
    blocks = {f"model.layers.{group}": group * ranks for group in range(groups)}
    ends = {"model.embed_tokens": 0, "lm_head": len(devices) - ranks}
    return bs.init(config | {"initializer_range": 1.0}, seed=0).spread_on_devices(
        list(devices), tensor_parallel=ranks, device_map=blocks | ends, **options
    )


def decode(model, rows=1, tokens=TOKENS):
    """The bytes of every step's logits, and the number of CUDA graphs that were launched."""
    before = _core.launched_graphs()
    output = model.generate(
        [[3, 20], [15, 6]][:rows],
        max_new_tokens=tokens,
        eos_token_id=[],
        repetition_penalty=100.0,  # so that no two steps have the same input
        return_dict_in_generate=True,
        output_logits=True,
    )
    logits = np.array([step.numpy() for step in output.logits])
    assert np.isfinite(logits).all()
    return logits.tobytes(), _core.launched_graphs() - before


def _without_wait(simulator, index, ordinal, is_right):
    """Whether the wait came, whether no other wait implies it, and whether the result was right."""
    simulator.ignore_one_wait(index, ordinal)
    try:
        right = is_right()
    except (AssertionError, ValueError, bs.DeviceError):  # as when the logits are NaN
        right = False
    came, was_needed = simulator.has_ignored_its_wait(), simulator.take_needed_waits() > 0
    simulator.reset()
    return came, was_needed, not simulator.take_violations() and right


def unnoticed_waits(simulator, ordinal, is_right, other_orders=0):
    """Counts a GPU's waits that no other wait implies, and those of them that change nothing.

    A wait that changes nothing is tried again in `other_orders` orders of the streams.
    """
    needed = unnoticed = 0
    for index in itertools.count():
        came, was_needed, right = _without_wait(simulator, index, ordinal, is_right)
        if not came:
            assert right
            return needed, unnoticed
        for seed in range(other_orders):
            if was_needed and right:
                simulator.seed(seed)
                right = _without_wait(simulator, index, ordinal, is_right)[2]
        needed += was_needed
        unnoticed += was_needed and right
