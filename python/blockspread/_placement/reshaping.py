"""Asks the search for a faster shape, for training steps that no `workload` has described."""

import dataclasses
from collections.abc import Sequence

from .._core import ACTIVATION_MARGIN
from .search import Placement, Search, as_described
from .timings import TimedStep
from .workload import Workload

# A guess at the workload reshapes a model only if each step would gain this many seconds.
_LEAST_GUESSED_GAIN = 5e-3


def _with_margin(search: Search) -> Search:
    """Leaves memory for what no workload describes, such as larger batches or evaluation."""
    limits = (int(limit / ACTIVATION_MARGIN) for limit in search.capacities.limits)
    return dataclasses.replace(search, capacities=search.capacities.with_limits(limits))


def corrected(
    search: Search, placement: list[int], replicas: Sequence[Sequence[TimedStep]]
) -> Search:
    """A search that goes by measured times. A step waits for its slowest replica."""
    each = [search.find_slowdowns(placement, steps) for steps in replicas if steps]
    slowest = (map(max, zip(*alike, strict=True)) for alike in zip(*each, strict=True))
    return dataclasses.replace(search, capacities=search.capacities.with_slowdowns(slowest))


def faster_than(search: Search, before: list[int], typical: Workload, seen: Workload) -> list[int]:
    """A placement that shortens the typical step, or `before`. `seen` is the largest so far."""
    options = search.placement_options
    if bound := options.workload or options.expected:
        typical = dataclasses.replace(typical, max_new_tokens=min(1, bound.max_new_tokens))
    if not (bound and search.fits(bound, before)):
        return _with_margin(search).find_faster(before, typical, seen).devices
    search = search if options.workload else _with_margin(search)
    search = dataclasses.replace(search, definition=as_described(search.definition, bound))
    return search.find_faster(before, typical, bound).devices


def for_likely_steps(search: Search, found: Placement, before: list[int] | None) -> Placement:
    """Improves a placement by the weights for `fit`'s batches, or for a new adapter's."""
    options, definition = search.placement_options, search.definition
    is_measured = any(spec.slowdowns for spec in search.capacities.specs)
    can_train = bool(definition.trained) and search.tensor_parallel == 1
    if not (options.balances_time and can_train) or is_measured or search.group_count == 1:
        return found
    if options.expected and before is None:
        work = options.expected
    elif definition.build_options.has_new_adapter and not options.expected:
        work = Workload(2 * search.group_count, int(min(256, definition.family.positions)))
    else:
        return found
    try:
        faster = _with_margin(search).find_faster(
            found.devices,
            work,
            work,
            least_seconds=_LEAST_GUESSED_GAIN,
            interleaves=work is options.expected,
        )
    except ValueError:  # the model cannot train as it is, which only a real step should refuse
        return found
    # While a placed model moves, a device may hold its old weights beside the new ones.
    sizes = zip(found.memory, faster.memory, search.capacities.limits, strict=True)
    can_move = before is None or all(sum(old) + sum(new) <= most for old, new, most in sizes)
    stays = faster.devices == found.devices or not can_move
    return found if stays else search.find_for_weights(None, faster.devices)
