"""Finds changes that make a workload fit. Each remedy is checked by planning it."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from .. import _core
from .._devices import topology
from .._loading import lora, quantization
from .._loading.definition import ModelDefinition
from . import groups
from .advice import Remedy
from .search import Placement, Search, as_described
from .workload import USUAL_LORA_RANK, Workload

# The names of some changes, from `_changes`.
_Names = frozenset[str]

_OFFLOADS = {"offload_optimizer": "optimizer", "offload_weights": "weights"}
# LoRA leaves these changes almost nothing to save.
_FOR_FULL_TRAINING = frozenset({"optimizer", "freeze_embeds", "offload_optimizer"})
# These changes are for frozen weights, so training needs LoRA. They cost more than bfloat16 does,
# and it halves the weights that are offloaded or left unquantized, so they never come without it.
_NEEDS = dict.fromkeys(["quantize", "offload_weights"], frozenset({"dtype", "lora_rank"}))
# The changes to the build options. The others are to the workload, or the device map.
_OF_BUILD = frozenset({"dtype", "quantize", *_OFFLOADS})
# More devices are advised beside other remedies only if they would idle for at most this share.
_MOST_IDLE = 0.75
# A decode step for this many sequences is bound by reading the weights. In a pipeline each group of
# rows reads them again, where a tensor-parallel group reads them once.
_FEW_SEQUENCES = 8


def _can_use_four_bits(definition: ModelDefinition, *, trains: bool) -> bool:
    build_options = definition.build_options
    if definition.family.quantization or not {*build_options.quantized.values()} <= {"int8"}:
        return False  # a checkpoint keeps the types that it was saved in
    # Without adapters, the LoRA that comes with this change will freeze the weights.
    return not (trains and build_options.adapters) or build_options.frozen.issuperset(
        name
        for name in lora.own_weights(definition)
        if definition.uses[name] in ("projection", "experts")
    )


def _changes(search: Search, work: Workload) -> dict[str, Any]:
    """Each setting that could save memory, with its new value. The cheapest change is first."""
    definition, specs = search.definition, search.capacities.specs
    build_options = definition.build_options
    on_gpus = any(spec.kind == _core.DeviceKind.CUDA for spec in specs)
    trains = work.optimizer is not None
    trains_all = trains and not (work.lora_rank or build_options.adapters)
    trains_embeddings = not work.freeze_embeds and any(
        definition.uses[name] == "embedding" for name in definition.trained
    )
    candidates = [
        (
            "device_map",
            "auto",
            search.placement_options.device_map not in ("auto", "measured", "balanced"),
        ),
        ("micro_batches", None, (work.micro_batches or work.batch_size) < work.batch_size),
        ("schedule", "auto", work.schedule in ("gpipe", "zero-bubble")),
        ("dtype", "bfloat16", build_options.dtype == "float32"),
        ("lora_rank", USUAL_LORA_RANK, trains_all),
        (
            "gradient_checkpointing",
            True,
            trains and not (work.gradient_checkpointing or build_options.recomputes),
        ),
        ("optimizer", "adafactor", trains_all and work.optimizer not in ("adafactor", "sgd")),
        ("freeze_embeds", True, trains_all and trains_embeddings),
        ("quantize", "nf4", _can_use_four_bits(definition, trains=trains)),
        (
            "offload_optimizer",
            True,
            trains_all and on_gpus and "optimizer" not in build_options.offload,
        ),
        ("offload_weights", True, on_gpus and "weights" not in build_options.offload),
    ]
    return {name: value for name, value, applies in candidates if applies}


def is_serial(found: Placement, work: Workload) -> bool:
    """Whether a lack of memory leaves the step only the naive schedule."""
    return found.schedule == _core.Schedule.NAIVE and work.schedule != "naive"


def _without_serial(work: Workload) -> Workload:
    """1F1B takes the least memory of the schedules that overlap, and it alone is quick to plan."""
    return dataclasses.replace(work, schedule="1f1b") if work.schedule == "auto" else work


class _Trials:
    """Plans a workload with some of the changes, and with batches of any size."""

    def __init__(self, search: Search, work: Workload) -> None:
        self._search, self._work = search, work
        self._changes = _changes(search, work)
        self._definitions: dict[_Names, ModelDefinition] = {}
        self._found: dict[tuple[_Names, int, bool], Placement | None] = {}

    def _offload(self, names: _Names) -> frozenset[str]:
        added = (kind for name, kind in _OFFLOADS.items() if name in names)
        return self._search.definition.build_options.offload.union(added)

    def _workload(self, names: _Names) -> Workload:
        fields = names - _OF_BUILD - {"device_map"}
        return dataclasses.replace(self._work, **{name: self._changes[name] for name in fields})

    def _definition(self, names: _Names) -> ModelDefinition:
        """Building a graph takes a while, so each change is applied to an earlier result."""
        if names in self._definitions:
            return self._definitions[names]
        if names & _OF_BUILD:
            definition = self._definition(names - _OF_BUILD)
            options: dict[str, Any] = {"offload": self._offload(names)}
            if "dtype" in names:
                options["dtype"] = self._changes["dtype"]
            if "quantize" in names:
                options["quantized"] = self._four_bits
            definition = definition.updated(**options)
        else:
            start = self._definition(names & {"lora_rank"}) if names - {"lora_rank"} else None
            definition = as_described(start or self._search.definition, self._workload(names))
        self._definitions[names] = definition
        return definition

    @functools.cached_property
    def _four_bits(self) -> Mapping[str, str]:
        floats = self._search.definition.updated(quantized={})
        return quantization.quantized(floats, self._changes["quantize"]).build_options.quantized

    def _changed(self, names: _Names, rows: int) -> tuple[Search, Workload]:
        search = dataclasses.replace(self._search, definition=self._definition(names))
        if "device_map" in names:
            search = search.with_devices(len(search.capacities.specs))
        return search, dataclasses.replace(self._workload(names), batch_size=rows)

    def _fitting(self, names: _Names, rows: int, *, serial: bool) -> Placement | None:
        """With `serial`, a fit with the naive schedule counts too."""
        if found := self._found.get((names, rows, False)):
            return found
        if (key := (names, rows, serial)) not in self._found:
            search, work = self._changed(names, rows)
            self._found[key] = search.find_fitting(work if serial else _without_serial(work))
        return self._found[key]

    def _starves(self, rows: int, stages: int) -> bool:
        """Whether a change leaves too few rows to give work to every stage."""
        return rows / stages < min(1, self._work.batch_size / self._search.group_count)

    def _describe(
        self, settings: Mapping[str, Any], found: Placement, search: Search, work: Workload
    ) -> Remedy:
        starves = self._starves(work.batch_size, search.group_count)
        if starves or found.host_bytes:  # the figures are to be those of the best placement
            found = search.find(work, None)
        idles = (is_serial(found, work) or starves) and found.idle_share >= 0.01
        return Remedy(settings, found.host_bytes, found.idle_share if idles else None)

    def remedy(self, names: _Names, rows: int) -> Remedy:
        """Describes changes that are known to fit."""
        settings = {n: v for n, v in self._changes.items() if n in names and n not in _OFFLOADS}
        if not names.isdisjoint(_OFFLOADS):
            kinds = sorted(self._offload(names))
            settings["offload"] = kinds[0] if len(kinds) == 1 else kinds
        if rows != self._work.batch_size:
            settings["batch_size"] = rows
        found = self._fitting(names, rows, serial=True)
        assert found is not None
        return self._describe(settings, found, *self._changed(names, rows))

    def combinations(self, rows: int, *, serial: bool = False) -> Iterator[_Names]:
        """Yields each change that can help, with the cheapest earlier changes that it needs."""
        order, earlier = list(self._changes), list[_Names]()
        for index, last in enumerate(order):
            needed = frozenset({last, *_NEEDS.get(last, ())}).intersection(order)
            if any(each <= needed for each in earlier):
                continue
            most = needed.union(order[:index])
            if last in _FOR_FULL_TRAINING:
                most -= {"lora_rank", "quantize"}
            elif "lora_rank" in most:
                most -= _FOR_FULL_TRAINING
            for each in earlier:
                if each <= most:
                    most -= {max(each - needed, key=order.index)}
            # With master weights, training all of a model can take more memory in bfloat16.
            starts = [most, needed | (most - {"dtype"})]
            names = next((s for s in starts if self._fitting(s, rows, serial=serial)), None)
            if names is None:
                continue
            names = needed if self._fitting(needed, rows, serial=serial) else names
            for name in sorted(names - needed, key=order.index, reverse=True):
                names = (
                    fewer if self._fitting(fewer := names - {name}, rows, serial=serial) else names
                )
            earlier.append(names)
            yield names
            # The host may not have the memory for the weights in 16 bits.
            if last == "offload_weights" and "quantize" in most - names:
                smaller = names | {"quantize"}
                yield from [smaller] if self._fitting(smaller, rows, serial=serial) else []

    def halvings(self, *, busy: bool) -> list[int]:
        """The smaller batches, smallest first. With `busy`, only those that feed every device."""
        rows, stages = int(self._work.batch_size), self._search.group_count
        sizes = [rows >> shift for shift in reversed(range(1, rows.bit_length()))]
        return [size for size in sizes if not (busy and self._starves(size, stages))]

    def smaller_batch(self, names: _Names = frozenset()) -> list[Remedy]:
        """The largest halving of the batch that fits, and if possible keeps the devices busy."""
        for serial in (False, True):
            fits = functools.partial(self._fitting, names, serial=serial)
            # Small batches plan fastest, so they go first.
            if sizes := list(itertools.takewhile(fits, self.halvings(busy=not serial))):
                return [self.remedy(names, sizes[-1])]
        return []

    def more_devices(self) -> list[Remedy]:
        """The fewest GPUs that fit and overlap. More CPU devices would share the same memory."""
        search, work, specs = self._search, self._work, self._search.capacities.specs
        blocks = sum(
            kind not in ("mlp", "head_part") for _, kind in search.definition.graph.units()
        )
        size = search.tensor_parallel  # the counts below are of whole groups
        low, high = search.group_count, min(_core.MAX_DEVICES // size, blocks)
        if low >= high or any(spec.kind != _core.DeviceKind.CUDA for spec in specs):
            return []
        search = dataclasses.replace(search, definition=self._definition(frozenset()))

        def plan(count: int) -> Placement | None:
            return search.with_devices(count * size).find_fitting(_without_serial(work))

        # Some memory does not shrink with more devices, so it may be that no count is enough.
        if (best := plan(count := low + 1)) is None:
            low, count = count, high
            if low == high or (best := plan(high)) is None:
                return []
        while count - low > 1:
            if found := plan(middle := (low + count) // 2):
                count, best = middle, found
            else:
                low = middle
        auto = {} if search.placement_options.balances_time else {"device_map": "auto"}
        count *= size
        return [self._describe({"devices": count, **auto}, best, search.with_devices(count), work)]


def _rank(remedy: Remedy) -> tuple[bool, bool]:
    return "offload" in remedy.settings, remedy.idle_share is not None


def remedies(search: Search, work: Workload) -> list[Remedy]:
    """Remedies that keep the devices busy come first, from the cheapest. Offload comes last."""
    trials, rows = _Trials(search, work), work.batch_size
    found = [trials.remedy(names, rows) for names in trials.combinations(rows)]
    found += trials.smaller_batch()

    def add_first(combinations: Iterator[_Names], *, smaller: bool) -> None:
        for names in itertools.islice(combinations, 1):
            new = trials.smaller_batch(names) if smaller else [trials.remedy(names, rows)]
            found.extend(each for each in new if all(_rank(each) < _rank(old) for old in found))

    # Each fallback is tried only while nothing that has been found is as good as it could be.
    enough = trials.halvings(busy=True)
    if enough and all(_rank(each) > (False, False) for each in found):
        add_first(trials.combinations(enough[0]), smaller=True)
    if all("offload" in each.settings for each in found):
        add_first(trials.combinations(rows, serial=True), smaller=False)
    if rows > 1 and all("offload" in each.settings for each in found):
        add_first(trials.combinations(1), smaller=True)
    found += [
        each for each in trials.more_devices() if not found or (each.idle_share or 0) <= _MOST_IDLE
    ]
    return sorted(found, key=_rank)


def overlapping(search: Search, work: Workload) -> list[Remedy]:
    """The cheapest change that lets a step which `is_serial` use a faster schedule, if any does."""
    trials = _Trials(search, work)
    first = itertools.islice(trials.combinations(work.batch_size), 1)
    return [trials.remedy(names, work.batch_size) for names in first]


def sharing_blocks(search: Search, work: Workload) -> Remedy | None:
    """The largest tensor-parallel groups that fit, if the workload only generates for few rows."""
    definition, options = search.definition, search.placement_options
    is_few = (
        work.batch_size < search.group_count or work.batch_size * work.num_beams <= _FEW_SEQUENCES
    )
    if work.optimizer or not (work.max_new_tokens and is_few):
        return None
    cpus = topology.core_groups(sum(name.gpu is None for name in options.names))
    if len({each.cores for each in cpus}) < len(cpus):  # devices on one core would take turns
        return None
    auto = {"device_map": "auto"} if isinstance(options.device_map, Mapping) else {}
    search = search.with_devices(len(options.names)) if auto else search
    for size in reversed(definition.family.tensor_parallel_sizes):
        if size <= search.tensor_parallel or groups.problem_with(options.names, size):
            continue
        shared = dataclasses.replace(search, definition=definition.updated(tensor_parallel=size))
        if shared.fits(work):
            return Remedy({"tensor_parallel": size, **auto}, 0, None)
    return None
