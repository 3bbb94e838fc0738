"""The core's placement search fails cleanly wherever it is stopped."""

import functools

import pytest

import blockspread as bs
from blockspread import _core
from blockspread._placement import capacities
from blockspread._placement.options import PlacementOptions
from blockspread._placement.search import Search
from blockspread._placement.timings import TimedStep
from support import injection
from support.scenarios import CONFIG

WORK = bs.Workload(batch_size=16, seq_len=8)
TIMED = TimedStep(bs.Workload(16, 8, micro_batches=4), [{("linear", False): 1.0}, {}])
ROOMY, TIGHT = 2**30, 2**15


def search_on_two_gpus(size, device_map="auto"):
    options = PlacementOptions([0, 1], device_map, size, None, "nccl")
    model = bs.init(CONFIG)
    return Search(
        model._state.definition, options, capacities.assumed(options.names, options.limits)
    )


def on_one_gpu():
    return [0] * len(bs.init(CONFIG)._state.definition.graph.units())


CALLS = {
    "a placement that fits": lambda: functools.partial(search_on_two_gpus(ROOMY).find, WORK, None),
    "the nearest miss": lambda: functools.partial(search_on_two_gpus(TIGHT).find, WORK, None),
    "whether it fits": lambda: functools.partial(search_on_two_gpus(ROOMY).fits, WORK),
    "a V for the weights": lambda: functools.partial(
        search_on_two_gpus(ROOMY, "v").find_for_weights, None
    ),
    "a faster placement": lambda: functools.partial(
        search_on_two_gpus(ROOMY).find_faster, on_one_gpu(), WORK, WORK
    ),
    "slowdowns": lambda: functools.partial(
        search_on_two_gpus(ROOMY).find_slowdowns, on_one_gpu(), [TIMED] * 2
    ),
    "NCCL's memory": lambda: functools.partial(search_on_two_gpus(ROOMY).nccl_bytes, WORK, 1),
}


def test_the_two_sizes_take_the_search_down_different_paths():
    assert search_on_two_gpus(ROOMY).fits(WORK)
    assert not search_on_two_gpus(TIGHT).fits(WORK)


@pytest.mark.parametrize("name", CALLS)
def test_a_failed_allocation_is_reported_and_leaks_nothing(name):
    """A few failures are survived, since a dry run's step then tries its next schedule."""
    call = CALLS[name]()
    expected, refusals = call(), 0
    with injection.hooked():
        before = injection.holdings(None)
        with injection.failed_allocation(-1) as whole:
            call()
        # The nearest miss tries several choices for one step, each after the last has failed.
        sample = whole.injection_points if name == "the nearest miss" else 40
        for after in injection.choose(whole.injection_points, sample, seed=0):
            with injection.failed_allocation(after):
                try:
                    call()
                except bs.OutOfMemoryError:
                    refusals += 1
        assert injection.holdings(None) == before
    assert refusals > 20
    assert call() == expected


@pytest.mark.parametrize("name", CALLS)
def test_ctrl_c_cuts_a_search_short_and_leaks_nothing(name):
    call = CALLS[name]()
    with injection.hooked():
        before = injection.holdings(None)
        with injection.ctrl_c_at_an_allocation(-1) as whole:
            call()
        with (
            injection.ctrl_c_at_an_allocation(whole.injection_points // 8) as stopped,
            pytest.raises(KeyboardInterrupt),
        ):
            call()
        assert injection.holdings(None) == before
    assert stopped.injection_points < whole.injection_points


def test_a_v_takes_at_most_half_as_many_devices():
    most = _core.MAX_DEVICES // 2
    options = PlacementOptions(range(most + 1), "v", ROOMY, None, "auto")
    device_capacities = capacities.assumed(options.names, options.limits)
    with pytest.raises(bs.PlacementError, match=f"at most {most} devices"):
        Search(bs.init(CONFIG)._state.definition, options, device_capacities).find_for_weights(None)
