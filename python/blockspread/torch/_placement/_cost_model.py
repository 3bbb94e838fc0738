"""The cost model of a PyTorch module: a sequence of units, each with its time and its bytes."""

import copy
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn

from ... import _core
from ..._placement.capacities import DeviceSpec
from .._blocks import Block, children, containers_of, join, prefixes_of, tensors_of
from . import _quantized

# Estimates are for a micro-batch of this many tokens.
_TOKENS = 256
_LOOKUPS = (nn.Embedding, nn.EmbeddingBag)
# Modules are not always registered in the order that they run, but their names tell.
_RUNS_FIRST = re.compile(r"emb|^wte$|^wpe$|^pre_?(layr|layer|norm|ln)|relative|rotary")
_RUNS_LAST = re.compile(r"final|^ln_f$|^norm_f$|^post_?(layer|norm|ln)|^project_out$|head$")

# A step's micro-batches and schedule.
Step = tuple[int, _core.Schedule]
UNKNOWN_STEP: Step = (0, _core.Schedule.GPIPE)
WHOLE_STEP: Step = (1, _core.Schedule.GPIPE)


class Demand(NamedTuple):
    """The bytes that a unit needs on its device."""

    weights: int
    gradients: int = 0
    optimizer: int = 0
    # Activations that last for the whole call, such as a cache.
    lasting: int = 0
    # Activations for each micro-batch that the unit's stage keeps.
    kept: int = 0
    # Activations that exist only while the unit runs.
    working: int = 0


@dataclass(eq=False)
class Unit:
    """Modules that are always on one device. `kind` is as in `_core.Graph.units`."""

    names: Block
    kind: str
    # The FLOPs of the forward and backward passes together.
    flops: float = 0.0
    activation_bytes: int = 0
    # The tensors that live on this unit's device, loose tensors included.
    tensors: list[torch.Tensor] = field(default_factory=list)
    # The earlier unit that shares a weight with this unit, and whose device this unit follows.
    partner: "Unit | None" = None

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def works(self) -> bool:
        return self.kind in ("block", "head")

    def demand(self) -> Demand:
        """What training with AdamW needs, with the activations that a sample has shown."""
        sizes = [(_quantized.stored_bytes(t), t.requires_grad) for t in self.tensors]
        trained = sum(size for size, is_trained in sizes if is_trained)
        return Demand(sum(size for size, _ in sizes), trained, 2 * trained, self.activation_bytes)


def _estimate(modules: Sequence[nn.Module]) -> float:
    """Estimates FLOPs: each token takes two GEMMs with a matrix, or three if it is trained.

    A tied head is counted, and embedding lookups are not.
    """
    layers = (layer for module in modules for layer in module.modules())
    matrices = (
        p for layer in layers if not isinstance(layer, _LOOKUPS) for p in layer.parameters(False)
    )
    passes = (_quantized.shape_of(p).numel() * (6 if p.requires_grad else 4) for p in matrices)
    return float(_TOKENS * sum(passes))


class CostModel:
    """A module's units and what they cost. It is also a `device_maps.OtherModules`.

    A module outside the blocks is one unit, unless `named` has something inside it.
    """

    def __init__(
        self, root: nn.Module, blocks: Sequence[Block], named: Collection[str] = ()
    ) -> None:
        self.root = root
        self._blocks = {name: block for block in blocks for name in block}
        modules = dict(root.named_modules(remove_duplicate=False))
        inside_blocks = prefixes_of(self._blocks)
        named = [name for name in named if name in modules and not name.startswith(inside_blocks)]
        self._opened = containers_of([*self._blocks, *named]) - self._blocks.keys()
        self.all = self._in_order_of(blocks, list(self._walk("", root, set())))
        self._name_kinds()
        for unit in self.all:
            unit.flops = _estimate(self.modules_of(unit))
        # Each tensor that is in no unit, by name, and the unit that it is kept with.
        self.loose = dict(self._loose_tensors())
        self.find_homes()

    @property
    def block_names(self) -> list[str]:
        return list(self._blocks)

    def of_copy(self, root: nn.Module) -> "CostModel":
        """The same units in the same order, with the tensors of a copy of the module."""
        other = copy.copy(self)
        copies = {unit: copy.copy(unit) for unit in self.all}
        other.root, other.all = root, list(copies.values())
        other.loose = {name: copies[unit] for name, unit in self.loose.items()}
        other.find_homes()
        return other

    def modules_of(self, unit: Unit) -> list[nn.Module]:
        return [self.root.get_submodule(name) for name in unit.names]

    def _walk(self, name: str, module: nn.Module, seen: set[int]) -> Iterator[Unit]:
        if name in self._blocks:
            if self._blocks[name][0] == name:
                yield Unit(self._blocks[name], "block")
        elif name in self._opened or isinstance(module, nn.ModuleList | nn.ModuleDict):
            keys = {
                join(name, key): child
                for key, child in module._modules.items()
                if child is not None
            }
            holders = dict(children(name, module))
            members = [
                m
                for m in keys.items()
                if m[0] in holders or m[0] in self._blocks or m[0] in self._opened
            ]
            for member in sorted(members, key=lambda m: self._rank(m[0])):
                yield from self._walk(*member, seen)
        elif id(module) not in seen and not isinstance(module, nn.ParameterList | nn.ParameterDict):
            seen.add(id(module))
            yield Unit((name,), "post_block")

    def _rank(self, name: str) -> int:
        """0 for a module that probably runs before its siblings, 2 for after them, and else 1."""
        own, module = name.rpartition(".")[2], self.root.get_submodule(name)
        if name in self._blocks or name in self._opened:
            return 1
        if _RUNS_LAST.search(own) or (isinstance(module, nn.Linear) and "out" in own):
            return 2
        return 0 if isinstance(module, _LOOKUPS) or _RUNS_FIRST.search(own) else 1

    @staticmethod
    def _in_order_of(blocks: Sequence[Block], units: list[Unit]) -> list[Unit]:
        """The blocks may have been given in another order than they were registered in."""
        in_order = (Unit(block, "block") for block in blocks)
        return [next(in_order) if unit.kind == "block" else unit for unit in units]

    def _name_kinds(self) -> None:
        places = [place for place, unit in enumerate(self.all) if unit.kind == "block"]
        for place, unit in enumerate(self.all):
            parent = unit.name.rpartition(".")[0]
            following = next((self.all[later] for later in places if later > place), None)
            if place in places:
                continue
            if place < places[0]:
                unit.kind = "embedding"
            elif following is not None:
                unit.kind = "pre_block" if following.name.startswith(parent) else "post_block"
            elif any(p.ndim > 1 for module in self.modules_of(unit) for p in module.parameters()):
                unit.kind = "head"
            else:
                unit.kind = "post_block"

    def _loose_tensors(self) -> Iterator[tuple[str, Unit]]:
        """Yields each tensor that is in no unit, and its unit until a sample has been run.

        A tensor goes with the first unit of its module, but a model-level bias usually belongs to
        the head.
        """
        inside = prefixes_of(name for unit in self.all for name in unit.names)
        for name, _ in (*self.root.named_parameters(), *self.root.named_buffers()):
            parent = name.rpartition(".")[0]
            if not name.startswith(inside):
                nearby = [unit for unit in self.all if unit.name.startswith(parent)] or self.all
                yield name, nearby[-1 if re.search("logit|head", name) else 0]

    def reorder(self, observed: Sequence[str]) -> None:
        """Sorts the units that were seen running into that order. The others keep their places."""
        by_name = {unit.name: unit for unit in self.all}
        in_order = (by_name[name] for name in observed)
        self.all = [next(in_order) if unit.name in observed else unit for unit in self.all]
        self._name_kinds()
        self.find_homes()

    def loose_tensor(self, name: str) -> torch.Tensor:
        parent, _, own = name.rpartition(".")
        return getattr(self.root.get_submodule(parent), own)

    def find_homes(self) -> None:
        """Assigns each tensor to a unit.

        A shared weight lives with its first block or head, since an embedding lookup needs only a
        few rows.
        """
        users: dict[int, tuple[torch.Tensor, list[Unit]]] = {}
        for unit in self.all:
            unit.tensors, unit.partner = [], None
            for tensor in (t for module in self.modules_of(unit) for t in tensors_of(module)):
                users.setdefault(id(tensor), (tensor, []))[1].append(unit)
        for name, unit in self.loose.items():
            users.setdefault(id(tensor := self.loose_tensor(name)), (tensor, [unit]))
        for tensor, units in users.values():
            next((unit for unit in units if unit.works), units[0]).tensors.append(tensor)
            for unit in units if tensor.ndim > 1 and isinstance(tensor, nn.Parameter) else ():
                if unit is not units[0] and unit.kind != "block":
                    unit.partner = unit.partner or units[0]

    # For device maps.

    @property
    def module_units(self) -> Mapping[str, tuple[str, ...]]:
        members = {name: (unit.name,) for unit in self.all for name in unit.names[1:]}
        first_names = {id(self.root.get_submodule(unit.name)): unit.name for unit in self.all}
        aliases = {
            name: (first_names[id(module)],)
            for name, module in self.root.named_modules(remove_duplicate=False)
            if first_names.get(id(module), name) != name
        }
        return aliases | members

    @property
    def weightless(self) -> Mapping[str, str]:
        found = {name: unit.name for name, unit in self.loose.items()}
        known = {*self.module_units, *(unit.name for unit in self.all)}
        for parent in self._opened:
            for key in self.root.get_submodule(parent)._modules:
                name = join(parent, key)
                if name not in known and not any(
                    unit.name.startswith(f"{name}.") for unit in self.all
                ):
                    found[name] = next(
                        (u.name for u in self.all if u.name.startswith(parent)), self.all[0].name
                    )
        return found

    # For placement.

    def units(self) -> list[tuple[str, str]]:
        return [(unit.name, unit.kind) for unit in self.all]

    def _items(self, pinned: Collection[Unit]) -> list[int]:
        """Groups the units that stay together. Item 0 has the embeddings and the `pinned` units."""
        items: dict[Unit, int] = {}
        count = 1
        for unit in self.all:
            if unit in pinned:
                items[unit] = 0
            elif unit.partner is not None:
                items[unit] = items[unit.partner]
            elif unit.kind == "embedding" or not items:
                items[unit] = 0
            else:
                items[unit] = count - (unit.kind == "post_block")
                count += unit.works
        return [min(item, len(items) - 1) for item in items.values()]

    def place(
        self,
        specs: tuple[DeviceSpec, ...],
        balance: _core.Balance,
        demands: Sequence[Demand],
        step: Step = UNKNOWN_STEP,
        pinned: Collection[Unit] = (),
    ) -> list[int]:
        """Returns each unit's device. The `pinned` units go with the embeddings."""
        items, rows, returns = self._items(pinned), [], False
        held_last = _core.count_held(len(specs) + 1, step)[-1]
        for unit, item, demand in zip(self.all, items, demands, strict=True):
            fixed = demand.weights + demand.gradients + demand.optimizer + demand.lasting
            kept = demand.kept
            # A head on the first device is a stage of its own, which keeps fewer micro-batches.
            if unit.kind == "head" and item == 0 and len(specs) > 1:
                fixed, kept, returns = fixed + held_last * kept, 0, True
            sizes = (demand.weights, fixed, kept, demand.working)
            rows.append((unit.name, item, unit.flops, *sizes, unit.works))
        return _core.place_units(tuple(rows), specs, balance, step, returns)

    def stages(self, placement: Sequence[int]) -> tuple[list[int], list[int]]:
        """Each stage's device, and each unit's stage.

        A stage is a run of blocks and heads on one device.
        """
        chain, stages = [placement[0]], []
        for unit, device in zip(self.all, placement, strict=True):
            if unit.works and device != chain[-1]:
                chain.append(device)
            stages.append(len(chain) - 1)
        return chain, stages

    def memory(
        self, demands: Sequence[Demand], placement: Sequence[int], count: int, step: Step
    ) -> list[tuple[int, int, int, int]]:
        """The bytes of each of `plans.PARTS`, on each of `count` devices."""
        chain, stages = self.stages(placement)
        held = _core.count_held(len(chain), step)
        totals = []
        for device in range(count):
            own = [
                (demand, held[stage])
                for demand, stage, at in zip(demands, stages, placement, strict=True)
                if at == device
            ]
            working = max((demand.working for demand, _ in own), default=0)
            totals.append(
                (
                    sum(demand.weights for demand, _ in own),
                    sum(demand.gradients for demand, _ in own),
                    sum(demand.optimizer for demand, _ in own),
                    sum(demand.lasting + times * demand.kept for demand, times in own) + working,
                )
            )
        return totals

    def seconds(self, specs: Sequence[DeviceSpec], placement: Sequence[int]) -> list[float]:
        """Each device's estimated time for a micro-batch."""
        homes = list(zip(self.all, placement, strict=True))
        return [
            sum(unit.flops for unit, at in homes if at == device) / spec.flops
            for device, spec in enumerate(specs)
        ]
