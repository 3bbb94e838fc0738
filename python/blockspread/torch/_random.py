"""A random stream for each micro-batch.

PyTorch's generators are shared by all threads, and checkpointing rewinds them. If stages drew from
them at the same time, a block would be recomputed with different masks, and its gradients would be
silently wrong. So in a micro-batch's thread every random op draws from that micro-batch's own
generator, which is also what checkpointing then saves and restores.

The ops are intercepted under a dispatch key that PyTorch itself does not use. Only micro-batch
threads turn the key on, so no other op or thread pays for it. The key for custom generators would
not do: it counts as a back end, so ops such as layer norm would run their slow, generic kernels.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._util.signals import scope, shielded_scope
from ._nested import tensors_in

_KEY_NAME = "TESTING_ONLY_GenericMode"
_KEY = torch._C._dispatch_key_parse(_KEY_NAME)
_KEYS = torch._C.DispatchKeySet(_KEY)
# After this many, draws are random again, or rejection sampling would never end.
_MOST_CONSTANT_DRAWS = 100_000
# Integers are what is usually rejected, and no model draws many.
_INTEGER_DRAW_COST = 1000
# A seed that no model would choose.
_CONSTANT_SEED = 0x5EED5EED5EED


class _Own(threading.local):
    generator: torch.Generator | None = None
    # While draws are held constant, how many there have been.
    constant_draws: int | None = None


_own = _Own()
# Held while one op uses a shared generator.
_lending = threading.RLock()


def draw_seed(generator: torch.Generator | None = None) -> int:
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


@shielded_scope
def _seeded(device: torch.device, seed: int) -> Iterator[None]:
    is_gpu = device.type == "cuda"
    index = torch.cuda.current_device() if is_gpu and device.index is None else device.index
    generator = torch.cuda.default_generators[index] if is_gpu else torch.default_generator
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)


def seeded_from_host(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Seeds a GPU's generator from the host's. In a micro-batch's thread, every op is seeded so."""
    return contextlib.nullcontext() if _own.generator else _seeded(device, draw_seed())


def _constant_for(name: str, named: dict[str, Any]) -> float | None:
    """A value that the op could draw, and with which dropout of any kind keeps everything."""
    low = named.get("from", named.get("low", 0))
    high = low + 0.99 * ((named.get("to") or 1) - low)
    values = {
        "bernoulli": 1,
        "rand": high,
        "uniform": high,
        "randn": 0.5,
        "normal": 0.5,
        "exponential": 1,
    }
    return {**values, "randint": low, "random": low}.get(name.removesuffix("_like").rstrip("_"))


def _draw_constant(op: Any, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    names = [argument.name for argument in op._schema.arguments]
    named = dict(zip(names, args, strict=False)) | kwargs
    dropouts = {"dropout_p": 0.0, "dropout": 0.0}
    if op.overloadpacket is torch.ops.aten.native_dropout:
        dropouts = {"p": 0.0}
    # Fused ops, such as attention, are random only if their dropout is on.
    if not dropouts.keys() & names or any(named.get(name) for name in dropouts):
        cost = _INTEGER_DRAW_COST if op.__name__.startswith(("randint", "random")) else 1
        _own.constant_draws = (_own.constant_draws or 0) + cost
    named |= {name: off for name, off in dropouts.items() if name in named}
    args = tuple(named[name] for name in names[: len(args)])
    result = _draw_own(op, keys, args, {name: named[name] for name in kwargs})
    value = _constant_for(op.overloadpacket.__name__, named)
    if value is not None:
        result.detach().fill_(value)
    return result


def _draw(op: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_constant = _own.constant_draws is not None and _own.constant_draws < _MOST_CONSTANT_DRAWS
    draw = _draw_constant if is_constant else _draw_own
    with torch._C._ExcludeDispatchKeyGuard(_KEYS):
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):  # the compiler's
            return op.redispatch(keys - _KEYS, *args, **kwargs)
        return draw(op, keys, args, kwargs)


def _draw_own(op: Any, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if _own.generator is None or kwargs.get("generator") is not None:
        return op.redispatch(keys - _KEYS, *args, **kwargs)
    is_gpu = keys.has(torch._C.DispatchKey.CUDA)
    if not is_gpu and any(a.name == "generator" and a.kwarg_only for a in op._schema.arguments):
        return op.redispatch(keys - _KEYS, *args, **kwargs | {"generator": _own.generator})
    devices = (tensor.device for tensor in tensors_in(args))
    device = kwargs.get("device") or next(devices, torch.device("cuda" if is_gpu else "cpu"))
    with _lending, _seeded(device, draw_seed(_own.generator)):
        return op.redispatch(keys - _KEYS, *args, **kwargs)


@functools.cache
def _catch_random_ops() -> tuple[torch.library.Library, ...]:
    """Registers the interceptors. They last only as long as the returned libraries are alive."""
    others, random = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, _KEY_NAME)
    # Higher-order ops, such as flex attention, are dispatched in Python and have no fallbacks.
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_KEY)
    for op in list(torch._ops._higher_order_ops.values()):
        op.fallthrough(_KEY)
    for name in torch._C._dispatch_get_all_op_names():
        space, _, rest = name.partition("::")
        is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(
            name, "CompositeImplicitAutograd"
        )
        # Attention on the host has the tag, but only ever runs without dropout.
        if (
            space != "aten"
            or is_composite
            or any(word in name for word in ("backward", "_for_cpu", "sdp_choice"))
        ):
            continue
        packet, _, overload = rest.partition(".")
        op = getattr(getattr(torch.ops.aten, packet), overload or "default")
        if torch.Tag.nondeterministic_seeded in op.tags:
            random.impl(op, functools.partial(_draw, op), _KEY_NAME, with_keyset=True)
    return others, random


def _for_own_threads(original: Callable[..., Any], own: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def either(*args: Any, **kwargs: Any) -> Any:
        return (own if _own.generator else original)(*args, **kwargs)

    return either


def _get_state(device: Any = None) -> Any:
    return _own.generator and _own.generator.get_state()


def _set_state(new_state: torch.Tensor, device: Any = None) -> None:
    if _own.generator:
        _own.generator.set_state(new_state)


def _manual_seed(seed: int) -> Any:
    return _own.generator and _own.generator.manual_seed(seed)


class _StateFunctions:
    """While any step runs, makes PyTorch's RNG state functions use each micro-batch's generator."""

    def __init__(self) -> None:
        self._lock, self._steps = threading.Lock(), 0
        self._originals: list[tuple[Any, str, Callable[..., Any]]] = []

    def __enter__(self) -> None:
        # The generator stands for the GPUs' too, since they are seeded from it for each op.
        own: list[tuple[Any, str, Any]] = [
            (owner, name, function)
            for owner in (torch, torch.cuda)
            for name, function in [("get_rng_state", _get_state), ("set_rng_state", _set_state)]
        ]
        own.append((torch, "manual_seed", _manual_seed))
        with self._lock:
            _catch_random_ops()
            self._steps += 1
            if self._steps == 1:
                self._originals = [(owner, name, getattr(owner, name)) for owner, name, _ in own]
                for owner, name, function in own:
                    setattr(owner, name, _for_own_threads(getattr(owner, name), function))

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._steps -= 1
            for owner, name, original in self._originals if self._steps == 0 else ():
                setattr(owner, name, original)


allowing_own_streams = _StateFunctions()


def _forget_parent() -> None:
    global _lending
    _lending, allowing_own_streams._lock = threading.RLock(), threading.Lock()


os.register_at_fork(after_in_child=_forget_parent)


@scope
def own_stream(seed: int) -> Iterator[None]:
    """Gives the calling thread its own generator. Use it inside `allowing_own_streams`."""
    before, _own.generator = _own.generator, torch.Generator("cpu").manual_seed(seed)
    try:
        with torch._C._IncludeDispatchKeyGuard(_KEY):
            yield
    finally:
        _own.generator = before


@shielded_scope
def constant_draws() -> Iterator[None]:
    """Makes the thread's random ops give constants, so that a row's result has no chance in it."""
    with allowing_own_streams, own_stream(_CONSTANT_SEED):
        _own.constant_draws = 0
        try:
            yield
        finally:
            _own.constant_draws = None


def constant_draw_count() -> int:
    return _own.constant_draws or 0


def is_reseeded() -> bool:
    """Whether the thread has called `torch.manual_seed` since its draws became constant."""
    return _own.generator is not None and _own.generator.initial_seed() != _CONSTANT_SEED
