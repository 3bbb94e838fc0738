"""Plans a module before it has weights, and has transformers load each weight to its place."""

import dataclasses
import inspect
import os
from collections.abc import Mapping
from typing import Any

from torch import nn

from .._devices import topology
from .._placement import plans
from .._placement.capacities import Capacities, assumed
from .._placement.options import PlacementOptions
from .._placement.workload import USUAL_LORA_RANK, Workload
from .._util.arguments import choice
from .._util.sizes import UNLIMITED, parse_size
from ..errors import PlacementError
from . import _blocks, _offloading, _spreading
from ._hooks import Layout
from ._pipeline import _pipelining
from ._placement import _dry_run, _empty_models, _meta, _moving, _options, _proposals
from ._placement._cost_model import CostModel
from ._placement._planner import Loading, Planner
from ._placement._proposals import Proposal

# Without a workload, offload leaves room for this one.
_LEAST = Workload(batch_size=1, optimizer=None)
_ASSUMES_LEAST = "No workload was given, so there is room for inference on one short row."


def _check_offload(offload: Any, options: PlacementOptions) -> None:
    choice("offload", offload, _offloading.PLACES)
    kinds = {name.kind for name in options.names}
    if len(kinds) > 1:
        raise ValueError(
            'accelerate cannot both offload and compute on a CPU beside GPUs. Take "cpu" out of '
            "devices, or leave out offload"
        )
    if kinds == {"cpu"} and offload == "cpu":
        raise ValueError('the devices are CPUs, so only offload="disk" can save memory')
    if options.device_map not in list(plans.BALANCES):
        raise ValueError(
            "offload chooses the blocks to offload, so it needs a device_map that leaves the "
            'choice open, such as "auto". To choose them yourself, give your map to transformers\' '
            "from_pretrained, and then call bs.spread_on_devices(model)"
        )
    if options.workload is not None and options.workload.optimizer is not None:
        raise ValueError(
            "offload is for inference, because a backward pass would keep every offloaded weight "
            "in memory. Give the workload optimizer=None, or leave out offload"
        )


def _host_capacity(max_memory: Any) -> int:
    if isinstance(max_memory, Mapping) and "cpu" in max_memory:
        return parse_size('max_memory["cpu"]', max_memory["cpu"])
    return topology.available_memory() or UNLIMITED


class _Request:
    """The options that `plan`, `infer_device_map` and `from_pretrained` share, checked."""

    def __init__(
        self,
        module: nn.Module,
        devices: Any,
        needs_devices: bool,
        /,
        *,
        device_map: Any = None,
        max_memory: Any = None,
        workload: Workload | None = None,
        offload: str | None = None,
        dtype: Any = None,
        quantize: Any = None,
        quantization_config: Any = None,
        blocks: Any = None,
        sample: Any = None,
        micro_batches: Any = None,
        split: Any = None,
        output_device: Any = None,
        transport: str = "auto",
    ) -> None:
        root = _spreading.base_of(module)
        self.options = _options.read(
            devices, device_map, max_memory, output_device, transport, workload
        )
        self.pipelining = _pipelining.from_options(micro_batches, split)
        dtype = _meta.read_dtype(dtype)
        config = _meta.read_quantization(
            quantize, quantization_config, dtype or _meta.dtype_of(root)
        )
        self.loading, self._sample = Loading(dtype, config, offload), sample
        self._is_quantized = config is not None or _meta.is_quantized(root)
        if offload is not None:
            _check_offload(offload, self.options)
        kinds = {name.kind for name in self.options.names}
        if self._is_quantized and "cpu" in kinds and (offload or len(kinds) > 1):
            raise ValueError(
                "transformers quantizes no weight on the host unless the whole model is there. Use "
                "only GPUs, or only CPUs with no offload, or do not quantize"
            )
        if needs_devices or UNLIMITED in self.options.limits:
            self.capacities: Capacities = _options.measure(root, self.options)
        else:
            self.capacities = assumed(self.options.names, self.options.limits)
        named = _proposals.named_in(self.options)
        self._cost_model = CostModel(root, _blocks.find(root, blocks), named)
        self._planner = Planner(
            self._cost_model,
            self.options,
            self.capacities,
            sample=sample,
            pipelining=self.pipelining,
            loading=self.loading,
            host_capacity=_host_capacity(max_memory),
        )

    def _assumed_workload(self) -> tuple[Workload, list[str]]:
        """Training if that fits, and otherwise inference; and what to say of the choice."""
        if self.loading.offload:
            return _LEAST, [_ASSUMES_LEAST]
        training = Workload(lora_rank=USUAL_LORA_RANK if self._is_quantized else None)
        if self._sample is not None:
            training = dataclasses.replace(training, batch_size=_dry_run.rows_in(self._sample))
        if self._planner.fits(training):
            return training, []
        inference = dataclasses.replace(training, optimizer=None, lora_rank=None)
        return inference, ["No workload was given, and training with AdamW would not fit."]

    def plan(self) -> plans.Plan:
        given = self.options.workload
        return self._planner.plan(*((given, []) if given else self._assumed_workload())).plan

    def fitting(self) -> Proposal:
        """Without a workload, a sample or offload, the weights decide the placement."""
        if self.options.workload is not None:
            return self._planner.fitting(self.options.workload)
        if self.loading.offload or self._sample is not None:
            return self._planner.fitting(*self._assumed_workload())
        loaded = _meta.as_loaded(self._cost_model.root, self.loading.dtype, self.loading.quantize)
        try:
            return _proposals.for_weights(
                self._cost_model.of_copy(loaded), self.options, self.capacities
            )
        except PlacementError as error:
            remedies = self._planner.plan(_LEAST).plan.advice[1:]
            raise PlacementError(" ".join([f"{error}.", *remedies])) from None


def _request(call: str, module: Any, devices: Any, options: Mapping[str, Any]) -> _Request:
    if not isinstance(module, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(module).__name__}")
    _options.refuse_unknown(call, options, inspect.signature(_Request))
    known = inspect.signature(_Request).parameters
    return _Request(module, devices, False, **{k: v for k, v in options.items() if k in known})


def plan(module: nn.Module, devices: Any, **options: Any) -> plans.Plan:
    """`bs.plan`, for a module."""
    return _request("bs.plan", module, devices, options).plan()


def _homes(proposal: Proposal) -> dict[str, int]:
    """The index of each tensor's device, under each of the tensor's names."""
    root, units = proposal.cost_model.root, proposal.cost_model.all
    by_id = {
        id(t): at for unit, at in zip(units, proposal.placement, strict=True) for t in unit.tensors
    }
    named = (
        *root.named_parameters(remove_duplicate=False),
        *root.named_buffers(remove_duplicate=False),
    )
    return {name: by_id[id(tensor)] for name, tensor in named}


def _map_for_transformers(proposal: Proposal, options: PlacementOptions) -> dict[str, int | str]:
    """Names every unit, and every tensor that is in none. A GPU is given by its number."""
    cost_model, homes = proposal.cost_model, _homes(proposal)
    spelt: list[int | str] = ["cpu" if name.gpu is None else name.gpu for name in options.names]
    places = {
        unit.name: place
        if (place := proposal.plan.device_map[unit.name]) in _offloading.PLACES
        else spelt[at]
        for unit, at in zip(cost_model.all, proposal.placement, strict=True)
    }
    places |= {
        name: places[units[0]]
        for name, units in cost_model.module_units.items()
        if units[0] in places
    }
    covered = _blocks.prefixes_of(places)
    return places | {name: spelt[at] for name, at in homes.items() if not name.startswith(covered)}


def infer_device_map(
    module: nn.Module, devices: Any = None, **options: Any
) -> dict[str, int | str]:
    """Returns a map for transformers' ``from_pretrained(device_map=)``, or accelerate's calls.

    The module may be on the meta device. The options are those of `bs.plan`, and the map is the one
    that `from_pretrained` would use. If the module does not fit, the error says what would.

    >>> with torch.device("meta"):
    ...     empty = AutoModelForCausalLM.from_config(config)
    >>> device_map = bs.torch.infer_device_map(empty, [0, 1], max_memory="24GiB", workload=work)
    """
    request = _request("bs.torch.infer_device_map", module, devices, options)
    return _map_for_transformers(request.fitting(), request.options)


def _settle(model: nn.Module, proposal: Proposal, layout: Layout) -> None:
    """Finishes what transformers' map cannot say: that a CPU computes, and where offload runs."""
    is_offloaded = not set(proposal.plan.device_map.values()).isdisjoint(_offloading.PLACES)
    _offloading.remove_hooks(model, keeps_offload=is_offloaded)
    for layer in _offloading.offloaded_layers(model).values():
        _offloading.hook_of(layer).execution_device = layout.devices[0]
    homes = _homes(proposal)
    named = (*model.named_parameters(), *model.named_buffers())
    by_id = {id(tensor): layout.devices[homes[name]] for name, tensor in named if name in homes}
    _moving.relocate(model, by_id, layout.transport, (), lambda: _spreading.install(model, layout))


def from_pretrained(
    auto_class: Any,
    name: str | os.PathLike[str],
    devices: Any = None,
    *,
    max_memory: Any = None,
    workload: Workload | None = None,
    offload: str | None = None,
    offload_folder: str | os.PathLike[str] | None = None,
    **kwargs: Any,
) -> Any:
    """Loads a transformers model with each weight straight to its place, and returns it spread.

    `auto_class` is a class such as ``AutoModelForCausalLM``. The model is planned on the meta
    device first, with room for the `workload`'s gradients, optimizer state and activations. If it
    does not fit, no weight is read, and the error says what would fit.

    `offload` is "cpu" or "disk", and is for inference. The blocks that do not fit then wait there,
    and accelerate brings them in for each call. `offload_folder` is needed only for weights that
    transformers cannot read from the checkpoint as they are.

    `quantize` is "nf4", "fp4" or "int8", and stands for a ``BitsAndBytesConfig``. `device_map`,
    `micro_batches`, `split`, `blocks`, `sample`, `output_device` and `transport` are as in
    `bs.spread_on_devices`. Other keywords, such as `dtype` and `quantization_config`, go to
    transformers.

    >>> model = bs.torch.from_pretrained(AutoModelForCausalLM, "gpt2", [0, 1], micro_batches=4)
    >>> model = bs.torch.from_pretrained(AutoModelForCausalLM, name, [0], offload="disk")
    """
    if not hasattr(auto_class, "from_config") and not hasattr(auto_class, "_from_config"):
        raise TypeError(
            "the first argument must be a transformers model class, such as "
            f"AutoModelForCausalLM, not {auto_class!r}"
        )
    if offload_folder is not None and offload != "disk":
        raise ValueError('offload_folder has no effect without offload="disk"')
    _options.refuse_foreign("bs.torch.from_pretrained", kwargs)
    ours = inspect.signature(_Request).parameters.keys() - {"dtype"}
    options = {key: kwargs.pop(key) for key in ours & kwargs.keys()}
    empty = _empty_models.build(auto_class, name, kwargs)
    if _meta.is_quantized(empty) and "quantization_config" in options:
        # It only adjusts the checkpoint's own quantization, so it changes no size.
        kwargs["quantization_config"] = options.pop("quantization_config")
    request = _Request(
        empty, devices, True, max_memory=max_memory, workload=workload, offload=offload, **options
    )
    _options.check_routes(request.options)
    proposal = request.fitting()
    plans.warn_of_spare_devices(proposal.plan)
    layout = _spreading.layout_of(proposal, request.options, request.capacities, request.pipelining)

    if request.loading.quantize is not None:
        kwargs["quantization_config"] = request.loading.quantize
    device_map = _map_for_transformers(proposal, request.options)
    loaded = auto_class.from_pretrained(
        name, device_map=device_map, offload_folder=offload_folder, **kwargs
    )
    _settle(loaded[0] if kwargs.get("output_loading_info") else loaded, proposal, layout)
    return loaded
