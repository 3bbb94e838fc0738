"""Checks the options that place a PyTorch module, and measures its devices."""

import collections
import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from ..._devices import exchange, opening
from ..._devices.naming import DeviceName
from ..._placement.capacities import Capacities, measured
from ..._placement.options import PlacementOptions
from ..._util.arguments import listing, suggestion
from ...errors import DeviceError, PlacementError
from .. import _blocks, _offloading
from . import _quantized

_WHILE_LOADING = (
    "applies while weights are loaded: use bs.torch.from_pretrained(auto_class, name, devices, {})"
)
_NATIVE = "is for native models, and bs.load(module) makes one"
_QUANTIZE = (
    f"{_WHILE_LOADING.format('quantize=...')}, or bs.load(module, quantize=...) for a native model"
)
_NO_SPLIT = (
    "is not needed, because a block is never split, and bs.get_block_list(module) shows the "
    "blocks. Leave it out, or choose other blocks with blocks=, a list of module names"
)
# What to say of a keyword from accelerate or from native models, and of one for loading.
_FOREIGN = {
    "no_split_module_classes": _NO_SPLIT,
    "no_split_modules": _NO_SPLIT,
    "main_device": "is output_device here",
    "offload_dir": _WHILE_LOADING.format('offload="disk", offload_folder=...'),
    **dict.fromkeys(["mesh", "zero", "data_parallel", "tensor_parallel"], _NATIVE),
    **{
        name: f"describes the work: pass workload=bs.Workload({name}=...)"
        for name in ("schedule", "batch_size", "seq_len", "lora_rank", "gradient_checkpointing")
    },
}
_FOR_LOADING = {
    **dict.fromkeys(["quantize", "quantization_config"], _QUANTIZE),
    **dict.fromkeys(["dtype", "torch_dtype"], _WHILE_LOADING.format("dtype=...")),
    **dict.fromkeys(["offload", "offload_folder"], _FOREIGN["offload_dir"]),
}
# The defaults of a native model's options, which change nothing and so may be passed.
_UNSET = {"offload": None, "mesh": None, "zero": 0, "tensor_parallel": 1}


def refuse_foreign(call: str, given: Iterable[str], hints: Mapping[str, str] = _FOREIGN) -> None:
    for name in given:
        if name in hints:
            raise ValueError(f"{call} takes no {name}= for a PyTorch module. It {hints[name]}")


def refuse_unknown(call: str, given: Mapping[str, Any], signature: inspect.Signature) -> None:
    known = [p.name for p in signature.parameters.values() if p.kind == p.KEYWORD_ONLY]
    unknown = [
        n for n, value in given.items() if n not in known and (n, value) not in _UNSET.items()
    ]
    refuse_foreign(call, unknown, _FOREIGN | _FOR_LOADING)
    for name in unknown:
        offer = suggestion(name, known) or f" Its options are {', '.join(known)}."
        raise TypeError(f"{call} has no option {name!r} for a PyTorch module.{offer}")


def read(
    devices: Any,
    device_map: Any,
    max_memory: Any,
    output_device: Any,
    transport: str,
    workload: Any,
) -> PlacementOptions:
    device_map = "auto" if device_map is None else device_map
    if devices is None and not isinstance(device_map, Mapping) and not torch.cuda.is_available():
        devices = opening.cpu_devices()
    options = PlacementOptions(devices, device_map, max_memory, output_device, transport, workload)
    if options.is_measured:
        raise ValueError('device_map="measured" is for native models; bs.load(module) makes one')
    if options.transport == "nccl":
        raise ValueError('transport="nccl" is for native models; bs.load(module) makes one')
    return options


def check_available(names: Iterable[DeviceName]) -> None:
    for name in names:
        if name.gpu is not None and name.gpu >= torch.cuda.device_count():
            raise DeviceError(
                f"{name} is not available to PyTorch {torch.__version__}, which sees "
                f"{torch.cuda.device_count()} GPUs"
            )


def check_has_weights(module: nn.Module) -> None:
    """An offloaded weight is on the meta device too, but its hook has its value."""
    offloaded = _blocks.prefixes_of(_offloading.offloaded_layers(module))
    tensors = (*module.named_parameters(), *module.named_buffers())
    if empty := [name for name, t in tensors if t.is_meta and not name.startswith(offloaded)]:
        raise PlacementError(
            f"{listing(empty, 3)} are on the meta device, and hold no weights. "
            "bs.torch.from_pretrained(auto_class, name, devices) loads each weight straight to its "
            "place. bs.plan(module, devices) and bs.torch.infer_device_map(module, devices) need "
            "no weights"
        )


def check_routes(options: PlacementOptions) -> None:
    gpus = sorted({name.gpu for name in options.names if name.gpu is not None})
    for source, target in ((a, b) for a in gpus for b in gpus if a != b):
        if (
            not exchange.is_route_direct(source, target, options.transport)
            and options.transport == "peer"
        ):
            raise DeviceError(
                f'transport="peer" needs direct copies, but those from cuda:{source} to '
                f'cuda:{target} do not work; transport="auto" goes through the host instead'
            )


def measure(module: nn.Module, options: PlacementOptions) -> Capacities:
    """Measures the devices. The module's own tensors and PyTorch's cached memory count as free."""
    check_available(options.names)
    held: collections.Counter[int | None] = collections.Counter()
    for tensor in (t for t in _blocks.tensors_of(module) if not t.is_meta):
        held[tensor.get_device() if tensor.is_cuda else None] += _quantized.stored_bytes(tensor)
    for gpu in {name.gpu for name in options.names} - {None}:
        held[gpu] += torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
    opened = opening.open_all(options.names, with_blas=False)
    return measured(options.names, opened, options.limits, held)
