"""Makes PyTorch treat CPU devices as separate, as it does GPUs.

Each storage is tagged with its device, a tensor reports the tag as "cpu:N", and an op that mixes
two devices raises as it does on GPUs. An untagged tensor is on the host and mixes with any device.
"""

import contextlib

import pytest
import torch
from torch._C import _functorch
from torch.overrides import handle_torch_function, has_torch_function_unary
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode

from blockspread.torch import _transfer

_BASE = torch._C.TensorBase
_CROSSING = {torch.ops.aten.copy_.default, torch.ops.aten._has_compatible_shallow_copy_type.default}


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        while _functorch.is_functorch_wrapped_tensor(tensor):  # as inside vmap
            tensor = _functorch.get_unwrapped(tensor)
        return tensor.untyped_storage() if tensor.layout == torch.strided else None


def _storages(values):
    """The storages among an op's arguments or results. This is several times faster than pytree."""
    found = []
    for value in values:
        if isinstance(value, list | tuple):
            found += _storages(value)
        elif isinstance(value, torch.Tensor) and (storage := _storage(value)) is not None:
            found.append(storage)
    return found


def tag_of(tensor):
    return getattr(_storage(tensor), "tag", None)


def _tagged(tensor, tag):
    if isinstance(tensor, torch.Tensor) and (storage := _storage(tensor)) is not None:
        storage.tag = tag
    return tensor


def _send_gradient_back(source):
    """PyTorch returns the gradient of a `copy_` to its source's device, but it cannot see tags."""
    if source.grad_fn is not None:
        device = _device(source)
        source.register_hook(lambda found: None if found is None else found.to(device))


class _Checking(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.__name__.startswith("_foreach"):  # C++ has already grouped these lists by device
            result = op(*args, **kwargs)
            for each, first in zip(result or (), args[0], strict=False):
                _tagged(each, tag_of(first))
            return result
        operands = _storages((*args, *kwargs.values()))
        tags = {getattr(each, "tag", None) for each in operands} - {None}
        if len(tags) > 1 and op not in _CROSSING:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {op} has {tags}"
            )
        if op is torch.ops.aten.copy_.default and tag_of(args[0]) != tag_of(args[1]):
            _send_gradient_back(args[1])
        result = op(*args, **kwargs)
        asked = getattr(kwargs.get("device"), "index", None)
        tag = next(iter(tags), None) if asked is None else asked
        for storage in _storages([result]) if tag is not None else ():
            if not any(storage is each for each in operands):
                storage.tag = tag
        return result


class _Copy(torch.autograd.Function):
    """A copy to another device. Like `to`, it also works inside torch.func's transforms."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor, tag):
        return _tagged(tensor.clone(), tag)

    @staticmethod
    def setup_context(context, inputs, output):
        context.source, context.target = tag_of(inputs[0]), inputs[1]

    @staticmethod
    def jvp(context, tangent, _):
        return _Copy.apply(tangent, context.target)

    @staticmethod
    def backward(context, gradient):
        return _Copy.apply(gradient, context.source), None


def _device(tensor):
    return (
        _BASE.device.__get__(tensor)
        if tag_of(tensor) is None
        else torch.device("cpu", tag_of(tensor))
    )


def _to(tensor, *args, **kwargs):
    if has_torch_function_unary(tensor):
        return handle_torch_function(_to, (tensor,), tensor, *args, **kwargs)
    copy = kwargs.pop("copy", False)
    device, dtype, _, _ = torch._C._nn._parse_to(*args, **kwargs)
    device = args[0].device if args and isinstance(args[0], torch.Tensor) else device
    if device is not None and device.index != tag_of(tensor):
        tensor = _Copy.apply(tensor, device.index)
    return _BASE.to(tensor, dtype or tensor.dtype, copy=copy)


def _placing(make):
    def placed(*args, device=None, **kwargs):
        result = make(*args, **kwargs)
        return result if device is None else result.to(device)

    return placed


def _new_tensor(tensor, data, *, device=None, **kwargs):
    return _BASE.new_tensor(tensor, data, **kwargs).to(device or tensor.device)


@contextlib.contextmanager
def separate_cpus():
    # `with torch.device(...)` keeps this list for good, so it must not see the patched functions.
    _device_constructors()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_transfer, "torch_device", lambda name: torch.device("cpu", name.index or 0))
        patch.setattr(torch.Tensor, "device", property(_device), raising=False)
        patch.setattr(torch.Tensor, "to", _to)
        patch.setattr(torch.Tensor, "cpu", lambda tensor: tensor.to("cpu"))
        patch.setattr(torch.Tensor, "type_as", lambda tensor, other: tensor.to(other))
        patch.setattr(torch.Tensor, "new_tensor", _new_tensor)
        for name in ("tensor", "as_tensor"):
            patch.setattr(torch, name, _placing(getattr(torch, name)))
        with _Checking():
            yield
