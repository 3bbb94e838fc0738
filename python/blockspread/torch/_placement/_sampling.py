"""Runs a sample batch through a placed module, to measure units' order, time and activations."""

import collections
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..._placement.capacities import DeviceSpec
from ..._util.signals import shielded, shielded_scope
from .._hooks import Call, Layout, Place
from .._nested import replaced, tensors_in
from ._cost_model import CostModel
from ._dry_run import inputs_of

_RUNS = 3


class _Run(TorchFunctionMode):
    """One measured pass.

    All work from the start of a unit to the start of the next counts for it.
    """

    def __init__(self, layout: Layout, cost_model: CostModel, root: torch.nn.Module) -> None:
        super().__init__()
        self.seconds: dict[str, float] = collections.defaultdict(float)  # in running order
        self.saved_bytes: collections.Counter[str] = collections.Counter()
        self.loose_users: dict[str, str] = {}
        self._gpus = {device for device in layout.devices if device.type == "cuda"}
        self._loose = {id(cost_model.loose_tensor(name)): name for name in cost_model.loose}
        self._weights = {tensor.untyped_storage().data_ptr() for tensor in root.parameters()}
        self._held: dict[int, Any] = {}
        self._unit, self._since = cost_model.all[0].name, 0.0

    def enter(self, place: Place, inputs: Any) -> None:
        self.stop()
        self._unit, self._held = place.name, {}

    def stop(self) -> None:
        for gpu in self._gpus:
            torch.cuda.synchronize(gpu)
        if self._since:
            self.seconds[self._unit] += time.perf_counter() - self._since
        self._since = time.perf_counter()

    def count(self, tensor: torch.Tensor) -> None:
        """Counts a saved tensor.

        It is held until the next unit, so that its address is not reused.
        """
        storage = tensor.untyped_storage() if tensor.layout == torch.strided else None
        if (
            storage is not None
            and (address := storage.data_ptr()) not in self._weights
            and address not in self._held
        ):
            self.saved_bytes[self._unit] += storage.nbytes()
            self._held[address] = storage

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for tensor in tensors_in(args) if self._loose else ():
            if id(tensor) in self._loose:
                self.loose_users.setdefault(self._loose[id(tensor)], self._unit)
        return function(*args, **(kwargs or {}))


@shielded_scope
def _restoring_state(root: torch.nn.Module, layout: Layout) -> Iterator[None]:
    """Restores the buffers, such as running statistics, and the random generators afterwards."""
    kept = [
        (buffer, buffer.clone())
        for module in root.modules()
        if module.training
        for buffer in module.buffers(False)
    ]
    try:
        with torch.random.fork_rng({device for device in layout.devices if device.type == "cuda"}):
            yield
    finally:
        with torch.no_grad():
            for buffer, before in kept:
                buffer.copy_(before)


def measure(
    root: torch.nn.Module,
    layout: Layout,
    cost_model: CostModel,
    sample: Any,
    specs: Sequence[DeviceSpec],
) -> None:
    """Replaces the cost model's estimates. Only the forward pass runs, and keeps no activations."""
    given = inputs_of(sample)
    runs = []
    with _restoring_state(root, layout), shielded(torch.enable_grad()):
        for _ in range(_RUNS):
            run = _Run(layout, cost_model, root)
            hooks = torch.autograd.graph.saved_tensors_hooks(run.count, lambda nothing: nothing)
            with Call(layout, run).in_progress() as call, shielded(hooks), shielded(run):
                args, kwargs = replaced(given, call.bring_in)
                root(*args, **kwargs)
                run.stop()
            runs.append(run)

    by_name = {unit.name: unit for unit in cost_model.all}
    for name, unit in by_name.items():
        passes = (
            3
            if any(p.requires_grad for m in cost_model.modules_of(unit) for p in m.parameters())
            else 2
        )
        speed = specs[layout.places[name].device].flops
        unit.flops = passes * speed * min(run.seconds.get(name, 0.0) for run in runs)
        unit.activation_bytes = runs[-1].saved_bytes[name]
    cost_model.loose |= {name: by_name[user] for name, user in runs[-1].loose_users.items()}
    cost_model.reorder(list(runs[-1].seconds))
