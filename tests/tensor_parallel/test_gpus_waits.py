"""Each wait between a group's GPUs is taken out in turn, and the logits must then be wrong."""

import itertools

import numpy as np
import pytest

from support.effort import THOROUGH
from support.gpu_groups import decode, small, unnoticed_waits

pytestmark = pytest.mark.simulated

# The devices, the ranks in a group, the transport and the rows. Two rows decode as two groups.
CASES = [(3, 3, "auto", 1), (2, 2, "host", 1), (4, 2, "auto", 1)]
MORE_CASES = [(4, 4, "auto", 1), (4, 2, "auto", 2), (4, 2, "host", 2)]


@pytest.mark.parametrize(("devices", "ranks", "transport", "rows"), CASES + MORE_CASES * THOROUGH)
def test_in_generation(simulator, devices, ranks, transport, rows):
    """That covers the barriers, in and out of a graph, and the tokens' way to each rank."""
    model = small(range(devices), ranks, transport=transport)
    expected = decode(model, rows)

    def is_right():
        found = decode(model, rows)
        if found[1] != expected[1]:
            decode(model, rows)  # or the GPU would give up after three failed captures in a row
        return found == expected

    # Only the first rank's logits are read. The others join theirs in two steps and in the capture.
    # Nor does a group of rows read what the other group's graph wrote, three times, before it.
    spare = 3 * (ranks - 1) * rows + 3 * (rows - 1)
    for ordinal in range(devices):
        needed, unnoticed = unnoticed_waits(simulator, ordinal, is_right)
        assert unnoticed == (spare if ordinal > devices - ranks else 0), ordinal
        assert needed > 10


@pytest.mark.parametrize("transport", ["auto", "host"])
def test_between_the_ranks_of_two_stages(simulator, monkeypatch, transport):
    """The batches take turns, so that what an earlier call left in memory is wrong."""
    monkeypatch.setenv("BLOCKSPREAD_GRAPHS", "plain")
    model = small(range(4), 2, transport=transport)
    batches = np.random.default_rng(0).integers(0, 24, (3, 2, 2))

    def logits(index):
        return model(batches[index], micro_batches=2).logits.numpy().tobytes()

    expected, turns = list(map(logits, range(3))), itertools.cycle(range(3))

    def is_right():
        return logits(index := next(turns)) == expected[index]

    assert [unnoticed_waits(simulator, gpu, is_right)[1] for gpu in range(3)] == [0, 0, 0]


@pytest.mark.parametrize("transport", ["auto", "host"])
def test_every_order_of_the_streams_gives_the_same_bits(simulator, transport):
    """A mailbox that was refilled too soon would show here."""
    model, found = small(range(4), 2, transport=transport), set()
    for seed in range(40 if THOROUGH else 6):
        simulator.seed(seed)
        forward = model([[3, 4], [5, 6], [7, 8]], micro_batches=3).logits.numpy().tobytes()
        found.add((forward, decode(model, rows=2)))
    assert len(found) == 1
