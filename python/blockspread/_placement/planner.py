"""Turns what the search finds for a native model into a `Plan`, a refusal or advice."""

import dataclasses
import operator

from .._loading.definition import ModelDefinition
from .._util.sizes import format_size
from ..errors import PlacementError
from . import plans, remedies
from .plans import Plan
from .search import Search
from .workload import SCHEDULES, Workload, describe


class Planner(Search):
    def for_spreading(self, before: list[int] | None) -> tuple[list[int], Plan]:
        """Returns a placement and its plan, or raises `PlacementError` if the model does not fit.

        `before` is the placement from before a change to the model, and is kept if it still fits.
        """
        workload = self.placement_options.workload
        # A model that has since been fully frozen, as by merging its adapter, no longer trains.
        is_frozen = before is not None and not self.definition.trained
        if workload is not None and not (is_frozen and workload.optimizer):
            placement, plan = self.for_workload(workload, before)
            if not plan.fits:
                raise PlacementError(" ".join(plan.advice))
            return placement, plan
        found = self.find_for_weights(before)
        plan = plans.make_plan(
            self.definition.graph.units(),
            self.definition.family,
            self.placement_options.device_map,
            found.devices,
            self.placement_options.names,
            self.capacities,
            seconds=found.seconds,
            memory=found.memory,
        )
        return found.devices, dataclasses.replace(plan, host_bytes=found.host_bytes)

    def for_workload(
        self, workload: Workload, before: list[int] | None = None
    ) -> tuple[list[int], Plan]:
        self._check(workload)
        found = self.find(workload, before)
        plan = plans.outline(
            self.definition.graph.units(),
            self.definition.family,
            self.placement_options.device_map,
            found.devices,
            self.placement_options.names,
            self.capacities,
            seconds=found.seconds,
            memory=found.memory,
            summary=f"{describe(workload, self.has_source)}, "
            f"in {self.definition.build_options.dtype}" + _replicas(self.definition),
        )
        plan = dataclasses.replace(plan, host_bytes=found.host_bytes)
        if found.micro_batches:
            busy = found.busy_seconds / found.step_seconds / len(set(found.devices))
            schedule = next(name for name, number in SCHEDULES.items() if number == found.schedule)
            plan = dataclasses.replace(
                plan,
                micro_batches=found.micro_batches,
                schedule=schedule,
                idle_share=max(0.0, 1 - busy),
            )
        if not plan.fits:
            plan = dataclasses.replace(
                plan, advice=[_shortfall(plan), *remedies.remedies(self, workload)]
            )
        return found.devices, plan

    def advice_after_failure(self, workload: Workload, placement: list[int]) -> list[str]:
        """Advice for a step that ran out of memory. It is empty if the step should have fitted."""
        self._check(workload)
        if self.fits_unchanged(workload, placement):
            return []
        if self.fits_unchanged(workload):
            return [f"It would fit if the model were spread for it: workload=bs.{workload!r}."]
        # The call may need less than its workload does, for example if it returns no logits.
        return [each for each in remedies.remedies(self, workload) if each != remedies.NO_REMEDY]

    def with_nccl_reserved(self, workload: Workload, processes: int) -> "Planner":
        """A planner whose capacities leave out NCCL's estimated memory, for `processes` ranks."""
        self._check(workload)
        nccl = self.nccl_bytes(workload, processes)
        capacities = self.capacities.with_limits(map(operator.sub, self.capacities.limits, nccl))
        return dataclasses.replace(self, capacities=capacities._replace(nccl=nccl))

    def _check(self, workload: Workload) -> None:
        family = self.definition.family
        if workload.optimizer and family.task == "encoder":
            raise ValueError(
                "an encoder alone has no loss to train on; its workload needs optimizer=None"
            )
        if workload.max_new_tokens and not family.generates:
            raise ValueError(f"a model whose task is {family.task!r} cannot generate")
        prompt = 1 if self.has_source else workload.seq_len
        if workload.max_new_tokens and prompt + workload.max_new_tokens > family.positions:
            raise ValueError(
                f"the workload generates beyond the model's {family.positions} positions"
            )


def _replicas(definition: ModelDefinition) -> str:
    count, zero = definition.build_options.data_parallel, definition.build_options.zero
    return f", in each of {count} replicas at ZeRO stage {zero}" * (count > 1)


def _shortfall(plan: Plan) -> str:
    over = [
        f"{device} needs {format_size(peak)}, "
        f"which is {format_size(peak - plan.capacity[device])} too much"
        for device, peak in plan.peak_bytes.items()
        if peak > plan.capacity[device]
    ]
    more = f"; {len(over) - 4} more devices are over" * (len(over) > 4)
    return f"The workload does not fit: {'; '.join(over[:4])}{more}."
