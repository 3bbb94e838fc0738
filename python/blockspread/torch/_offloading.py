"""Works with the hooks that accelerate leaves on a module that it has dispatched.

Some hooks move a module's inputs, and our wrappers replace those. The others bring an offloaded
weight in for each call of its layer, and they stay.
"""

from typing import Any

import torch
from torch import nn

from .._util.arguments import listing
from ..errors import PlacementError, warn
from ._nested import tensors_in

# The values of a device map that mean offload. A CPU device of ours is "cpu:N".
PLACES = ("cpu", "disk")


def hook_of(layer: nn.Module) -> Any:
    """The hook that brings in the layer's weights, or None."""
    hook = vars(layer).get("_hf_hook")
    hooks = getattr(hook, "hooks", [hook])
    return next((each for each in hooks if getattr(each, "offload", False)), None)


def offloaded_layers(module: nn.Module) -> dict[str, nn.Module]:
    return {name: layer for name, layer in module.named_modules() if hook_of(layer)}


def is_offloaded(module: nn.Module) -> bool:
    return any(map(hook_of, module.modules()))


def warn_of_whole_calls() -> None:
    warn(
        "this module has offloaded weights, so its batches run whole and are not pipelined: "
        "each micro-batch would read those weights again. Leave out micro_batches"
    )


def refuse_to_move(module: nn.Module) -> None:
    if names := list(offloaded_layers(module)):
        raise PlacementError(
            f"the weights of {listing(names, 3)} are offloaded, so the module cannot be moved. "
            "bs.spread_on_devices(module), with no devices or map, takes it where it lies, and "
            "bs.torch.from_pretrained(auto_class, name, devices) loads it for other devices"
        )


def _tie_again(module: nn.Module) -> None:
    """accelerate brings a tied weight back as several parameters over one memory."""
    first: dict[tuple[Any, ...], nn.Parameter] = {}
    for layer in module.modules():
        for name, weight in list(layer.named_parameters(recurse=False)):
            if type(weight) is nn.Parameter and weight.data_ptr():
                key = (weight.device, weight.data_ptr(), weight.shape, weight.stride())
                setattr(layer, name, first.setdefault(key, weight))


def remove_hooks(module: nn.Module, *, keeps_offload: bool = True) -> None:
    """Removes accelerate's hooks. Without its hook, a weight that was offloaded is on the host."""
    hooked = [layer for layer in module.modules() if "_hf_hook" in vars(layer)]
    if not hooked:
        return
    from accelerate.hooks import remove_hook_from_module

    for layer in hooked:
        if keeps_offload and hook_of(layer):
            continue
        remove_hook_from_module(layer)
        if getattr(vars(layer).get("forward"), "__func__", None) is type(layer).forward:
            del layer.forward  # accelerate leaves the bound method behind
    if not keeps_offload:
        _tie_again(module)


def _refuse_gradient(gradient: torch.Tensor) -> None:
    raise ValueError(
        "an offloaded weight cannot be trained, because its gradient is dropped with it. Freeze "
        "the weights that are on the meta device with requires_grad_(False), or load the model "
        "without offload"
    )


def _guard_training(layer: nn.Module, inputs: Any, output: Any) -> None:
    if any(weight.is_meta and weight.requires_grad for weight in layer.parameters()):
        for tensor in tensors_in(output):
            if tensor.requires_grad:
                tensor.register_hook(_refuse_gradient)


def guard_training(module: nn.Module) -> None:
    """Makes a backward pass fail if it reaches an offloaded weight that needs a gradient."""
    for layer in offloaded_layers(module).values():
        if _guard_training not in layer._forward_hooks.values():
            layer.register_forward_hook(_guard_training)
