"""Asks the core's search (csrc/placement/search.h) where a native model should go."""

import copy
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .. import _core
from .._devices.naming import DeviceName
from .._loading import lora
from .._loading.definition import ModelDefinition
from . import plans
from .capacities import Capacities, DeviceSpec
from .options import PlacementOptions
from .timings import TimedStep
from .workload import CoreWorkload, Workload, for_core

_CoreSearch = tuple[tuple[DeviceSpec, ...], _core.Balance, list[int] | None, int]


class Placement(NamedTuple):
    """The fields of bs_placement."""

    devices: list[int]
    # For each device: its estimated seconds, and its bytes of each of `plans.PARTS`.
    loads: list[tuple[float, tuple[int, ...]]]
    host_bytes: int
    # The last five fields describe a step. They are 0 if the workload has no step.
    micro_batches: int
    schedule: int
    recomputes_in_pairs: int
    step_seconds: float
    busy_seconds: float

    @property
    def seconds(self) -> list[float]:
        return [seconds for seconds, _ in self.loads]

    @property
    def memory(self) -> list[tuple[int, ...]]:
        return [memory for _, memory in self.loads]

    @property
    def idle_share(self) -> float:
        """The share of a step that the devices which have work spend waiting."""
        if not self.micro_batches:
            return 0.0
        return max(0.0, 1 - self.busy_seconds / self.step_seconds / len(set(self.devices)))


def trains_quantized(definition: ModelDefinition) -> bool:
    """Whether training would be refused, because some quantized weights are not frozen."""
    build_options = definition.build_options
    return not build_options.frozen.issuperset(build_options.quantized)


def as_described(definition: ModelDefinition, workload: Workload) -> ModelDefinition:
    """The model as it will be once it is frozen, adapted and set to recompute."""
    build_options = definition.build_options
    if workload.lora_rank and not build_options.adapters:
        targets = workload.lora_target_modules
        config = lora.make_config(definition, workload.lora_rank, 1, 0.0, targets, False, None)
        definition = lora.adapted(definition, config)
    embeddings = {
        name
        for name, use in definition.uses.items()
        if use == "embedding" and workload.freeze_embeds
    }
    if (
        not embeddings <= definition.build_options.frozen
        or workload.gradient_checkpointing > build_options.recomputes
    ):
        recomputes = build_options.recomputes or bool(workload.gradient_checkpointing)
        definition = definition.changed(
            frozen=definition.build_options.frozen | embeddings, recomputes=recomputes
        )
    if build_options.zero and (workload.optimizer or "").startswith("adafactor"):
        definition = definition.updated(shards_whole=True)
    return definition


@dataclass(frozen=True)
class Search:
    """A model, the devices that it may use, and the user's choices about them."""

    definition: ModelDefinition
    placement_options: PlacementOptions
    capacities: Capacities

    @property
    def has_source(self) -> bool:
        return self.definition.family.has_source

    @property
    def tensor_parallel(self) -> int:
        return self.definition.build_options.tensor_parallel

    @property
    def group_count(self) -> int:
        """The pipeline's devices, with each tensor-parallel group counted as one."""
        return len(self.capacities.specs) // self.tensor_parallel

    def find(self, workload: Workload, before: list[int] | None) -> Placement:
        """The best placement that fits, or else the placement that is over by the least."""
        graph = as_described(self.definition, workload).graph
        return Placement(*graph.find_placement(self._options(), self._for_core(workload), before))

    def find_for_weights(
        self, before: list[int] | None, placement: list[int] | None = None
    ) -> Placement:
        """Places without a workload. Training is counted if the model can be trained as it is."""
        build_options = self.definition.build_options
        trains = "weights" not in build_options.offload or bool(build_options.frozen)
        trains = trains and not trains_quantized(self.definition) and self.tensor_parallel == 1
        # No step is planned, so the output device does not matter.
        options = (self.capacities.specs, self._balance(), placement or self._fixed(), 0)
        return Placement(*self.definition.graph.place_weights(options, trains, before))

    def find_fitting(
        self, workload: Workload, placement: list[int] | None = None
    ) -> Placement | None:
        """Any placement that fits, without its seconds. Given a `placement`, it tries only that."""
        graph = as_described(self.definition, workload).graph
        found = graph.find_fitting(self._options(placement), self._for_core(workload))
        return None if found is None else Placement(*found)

    def find_faster(
        self,
        before: list[int],
        typical: Workload,
        largest: Workload,
        *,
        least_seconds: float = 0.0,
        interleaves: bool = True,
    ) -> Placement:
        """A placement that clearly shortens the typical step and holds the largest, or `before`."""
        works = self._for_core(typical), self._for_core(largest)
        found = self.definition.graph.find_faster(
            self._options(), *works, before, least_seconds, interleaves
        )
        return Placement(*found)

    def find_slowdowns(self, placement: list[int], steps: Sequence[TimedStep]) -> list[list[float]]:
        timed = tuple((self._for_core(size), [*map(dict, seconds)]) for size, seconds in steps)
        return self.definition.graph.find_slowdowns(self._options(), placement, timed)

    def fits(self, workload: Workload, placement: list[int] | None = None) -> bool:
        return self.find_fitting(workload, placement) is not None

    def nccl_bytes(self, workload: Workload, processes: int) -> tuple[int, ...]:
        """What NCCL needs on each device, in a pipeline of `processes` ranks."""
        graph, count = as_described(self.definition, workload).graph, len(self.capacities.specs)
        homes = [device * processes // count for device in range(count)]
        in_process = self.placement_options.transport == "nccl"
        return graph.nccl_bytes(self._options(), self._for_core(workload), homes, in_process)

    def with_devices(self, count: int) -> "Search":
        """A search with `count` devices and device_map="auto". New devices copy the largest."""
        options, specs = copy.copy(self.placement_options), self.capacities.specs
        largest = max(range(len(specs)), key=lambda index: specs[index].capacity)
        numbers = range(2**20, 2**20 + count - len(specs))
        options.names = [
            *options.names,
            *(DeviceName(options.names[largest].kind, n) for n in numbers),
        ]
        options.device_map = "auto"
        more = tuple(specs[largest]._replace(ordinal=number) for number in numbers)
        return Search(self.definition, options, self.capacities._replace(specs=specs + more))

    def _for_core(self, workload: Workload) -> CoreWorkload:
        if self.definition.family.classifies:  # its decoder, if any, reads the source
            workload = dataclasses.replace(workload, target_len=None)
        return for_core(workload, self.has_source)

    def _balance(self) -> _core.Balance:
        """The core ignores the balance if the map is fixed."""
        name = self.placement_options.device_map
        return plans.BALANCES.get(name if isinstance(name, str) else "", _core.Balance.TIME)

    def _fixed(self) -> list[int] | None:
        units, options = self.definition.graph.units(), self.placement_options
        return plans.fixed_placement(
            units, self.definition.family, options.device_map, options.names, self.tensor_parallel
        )

    def _options(self, placement: list[int] | None = None) -> _CoreSearch:
        fixed = placement or self._fixed()
        # The output device depends on a placement only through the last unit's device.
        output = self.placement_options.planned_output([_core.LAST_DEVICE])
        return self.capacities.specs, self._balance(), fixed, output
