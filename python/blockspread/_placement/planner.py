"""Turns what the search finds for a native model into a `Plan`, a refusal or advice."""

import dataclasses
import operator

from .._loading import quantization
from .._loading.definition import ModelDefinition
from .._loading.quantization_config import TYPES
from ..errors import PlacementError
from . import advice, plans, remedies, reshaping
from .plans import Plan
from .search import Placement, Search, as_described, trains_quantized
from .workload import SCHEDULES, USUAL_LORA_RANK, Workload, describe

_IN_PAIRS = (
    "To fit, a step keeps only every second block's input, which costs half a forward pass more."
)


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
        found = self._for_unknown_workload(before)
        plan = plans.make_plan(
            self.definition.graph.units(),
            self.definition.family,
            self.placement_options.device_map,
            found.devices,
            self.placement_options.names,
            self.capacities,
            seconds=found.seconds,
            memory=found.memory,
            types=_quantized_types(self.definition),
            tensor_parallel=self.tensor_parallel,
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
            summary=_summary(self.definition, workload),
            tensor_parallel=self.tensor_parallel,
        )
        plan = dataclasses.replace(plan, host_bytes=found.host_bytes)
        if found.micro_batches:
            schedule = next(name for name, number in SCHEDULES.items() if number == found.schedule)
            plan = dataclasses.replace(
                plan,
                micro_batches=found.micro_batches,
                schedule=schedule,
                idle_share=found.idle_share,
            )
        if not plan.fits:
            changes = self._advice(workload) or [advice.NO_REMEDY]
            plan = dataclasses.replace(plan, advice=[plans.shortfall(plan), *changes])
        elif found.recomputes_in_pairs:
            plan = dataclasses.replace(plan, advice=[*plan.advice, _IN_PAIRS])
        return found.devices, plan

    def advice_on_schedule(self, workload: Workload, plan: Plan) -> list[str]:
        """Advice for a plan that fits, but only by letting one device work at a time."""
        if not plan.fits or plan.schedule != "naive" or workload.schedule == "naive":
            return []
        return [
            "It fits only with the naive schedule, under which the devices take turns.",
            *(
                advice.sentence(remedy, "They would work at once")
                for remedy in remedies.overlapping(self, workload)
            ),
        ]

    def advice_on_decoding(self, workload: Workload, plan: Plan) -> list[str]:
        """Advice for a plan that fits, but leaves devices waiting as it generates for few rows."""
        remedy = remedies.sharing_blocks(self, workload) if plan.fits else None
        outcome = "For so few rows, more devices would work on each token at once"
        return [advice.sentence(remedy, outcome)] if remedy else []

    def advice_after_failure(self, workload: Workload, placement: list[int]) -> list[str]:
        """Advice for a step that ran out of memory. It is empty if the step should have fitted."""
        self._check(workload)
        if self.fits(workload, placement):
            return []
        if not self.fits(workload):
            # The call may need less than its workload does, for example if it returns no logits.
            # So the lack of a remedy is not reported.
            return self._advice(workload)
        if advice.reader().spelling == "flags":
            return []
        return [f"It would fit if the model were spread for it: workload=bs.{workload!r}."]

    def _advice(self, workload: Workload) -> list[str]:
        return [advice.sentence(remedy) for remedy in remedies.remedies(self, workload)]

    def _for_unknown_workload(self, before: list[int] | None) -> Placement:
        return reshaping.for_likely_steps(self, self._for_weights_or_expected(before), before)

    def _for_weights(self, before: list[int] | None) -> Placement:
        """If a new model's weights do not fit, it advises what would let the model run a row."""
        try:
            return self.find_for_weights(before)
        except PlacementError as error:
            if before is not None or not str(error).startswith("the weights do not fit"):
                raise
            row = Workload(1, int(min(128, self.definition.family.positions)), optimizer=None)
            if not (changes := self._advice(row)):
                raise
            raise PlacementError(" ".join([f"{error}.", *changes])) from None

    def _for_weights_or_expected(self, before: list[int] | None) -> Placement:
        """Places by the weights, unless only another placement suits the expected workload."""
        expected = self.placement_options.expected
        if expected is None or not self.definition.trained:
            return self._for_weights(before)
        try:
            found = self.find_for_weights(before)
        except PlacementError as error:
            changes = self._advice(expected) or [advice.NO_REMEDY]
            raise PlacementError(" ".join([f"{error}.", *changes])) from None

        def quality(fitting: Placement | None) -> int:
            return 0 if fitting is None else 1 if remedies.is_serial(fitting, expected) else 2

        if (own := quality(self.find_fitting(expected, found.devices))) == 2:
            return found
        other = self.find_fitting(expected)
        return (
            self.find_for_weights(None, other.devices) if other and quality(other) > own else found
        )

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
                "an encoder alone has no loss to train on; its workload needs "
                + advice.spell("optimizer", None)
            )
        if workload.optimizer and self.tensor_parallel > 1:
            raise ValueError(
                f"{advice.spell('tensor_parallel', self.tensor_parallel)} is only for forward and "
                f"generate, but the workload trains; it needs {advice.spell('optimizer', None)}"
            )
        if workload.optimizer and trains_quantized(self.definition):
            described = as_described(self.definition, workload)
            quantization.refuse_to_train(
                described,
                described.shapes.keys() - described.build_options.frozen,
                f"pass {advice.spell('lora_rank', USUAL_LORA_RANK)} to train adapters over them, "
                f"or {advice.spell('optimizer', None)} for inference",
            )
        if workload.max_new_tokens and not family.generates:
            raise ValueError(f"a model whose task is {family.task!r} cannot generate")
        prompt = 1 if self.has_source else workload.seq_len
        if workload.max_new_tokens and prompt + workload.max_new_tokens > family.positions:
            raise ValueError(
                f"the workload generates beyond the model's {family.positions} positions"
            )


def _quantized_types(definition: ModelDefinition) -> str:
    types = sorted(set(definition.build_options.quantized.values()), key=TYPES.index)
    return f" with {' and '.join(types)} weights" if types else ""


def _summary(definition: ModelDefinition, workload: Workload) -> str:
    """Describes the workload, with the adapters and the recomputation that the model has."""
    build_options = definition.build_options
    ranks = [adapter.rank for adapter in build_options.adapters.values()]
    workload = dataclasses.replace(
        workload,
        lora_rank=min(ranks, default=workload.lora_rank),
        gradient_checkpointing=workload.gradient_checkpointing
        or (build_options.recomputes and workload.optimizer is not None),
    )
    count, zero = build_options.data_parallel, build_options.zero
    replicas = f", in each of {count} replicas at ZeRO stage {zero}" * (count > 1)
    types = f"in {build_options.dtype}{_quantized_types(definition)}"
    return f"{describe(workload, definition.family.has_source)}, {types}{replicas}"
