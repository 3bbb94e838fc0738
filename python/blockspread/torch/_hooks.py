"""The forward wrappers that replace `forward` in the submodules of a module that is spread.

Hooks would not do: PEFT calls `forward` directly, and no hook runs after Ctrl-C. A wrapper refers
only to its own module, so copying or pickling part of a model takes no more than that part.
"""

import contextlib
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from .._devices.naming import DeviceName
from .._placement.plans import Plan
from .._util.signals import scope, shielded
from . import _compiled, _random
from ._blocks import containers_of
from ._nested import ConvertedArguments, as_tensor, replaced, tensors_in
from ._routing import Router

# The attribute of a spread module that holds its layout.
LAYOUT = "_blockspread_layout"
# The attribute that lists a module's wrappers, since another library may hide one inside its own.
_WRAPPERS = "_blockspread_wrappers"
# What `Module.compile` sets, and a call of the module then runs.
_COMPILED = "_compiled_call_impl"
# What a reversible block, such as Reformer's, runs in the backward pass.
_REVERSED = "backward_pass"


class Pipeliner(Protocol):
    """Runs an outermost call as micro-batches."""

    def call(
        self, wrapper: "ForwardWrapper", args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any: ...


@dataclass(frozen=True)
class Place:
    """Where one unit runs."""

    name: str
    device: int
    # The stage that a micro-batch enters when it reaches this unit. None for a unit, such as a
    # shared embedding, that may be called from anywhere.
    stage: int | None


@dataclass(frozen=True, eq=False)
class Layout:
    """How a module is spread.

    It holds the names of submodules, and not the submodules themselves.
    """

    names: tuple[DeviceName, ...]
    devices: tuple[torch.device, ...]
    # Where results go, or None to leave all but the loss where it was computed.
    output: torch.device | None
    transport: str
    places: Mapping[str, Place]
    blocks: tuple[tuple[str, ...], ...]
    # Each stage's device, and its estimated seconds forward and backward.
    stages: tuple[tuple[int, float, float], ...]
    plan: Plan
    # Pipelines each ordinary call, if the user asked for that.
    pipelining: Pipeliner | None = None

    def __deepcopy__(self, memo: Any) -> "Layout":
        return self


class UnitObserver(Protocol):
    """An object that is told of each unit that a call reaches, while its inputs are being moved."""

    def enter(self, place: Place, inputs: Any) -> Callable[[], None] | None:
        """May wait. It may return a function that waits likewise in the backward pass."""


class Interceptor(Protocol):
    """An object that runs each call of a unit or a container, or returns a result in its place."""

    def intercept(self, module: torch.nn.Module, run: Callable[[], Any]) -> Any: ...


class _Current(threading.local):
    def __init__(self) -> None:
        # Not a class-level default, which PyTorch 2.6's compiler would take for the value.
        self.call: Call | None = None
        self.pipelining: Mapping[Layout, Pipeliner] = {}


_current = _Current()
_roots: "weakref.WeakKeyDictionary[Layout, weakref.ref[torch.nn.Module]]" = (
    weakref.WeakKeyDictionary()
)


@scope
def pipelined(layout: Layout, pipelining: Pipeliner) -> Iterator[None]:
    """Pipelines this thread's calls of a module, whatever options it was spread with."""
    before, _current.pipelining = _current.pipelining, {**_current.pipelining, layout: pipelining}
    try:
        yield
    finally:
        _current.pipelining = before


class Call:
    """One outermost call of a placed module, on one thread."""

    def __init__(self, layout: Layout, observer: UnitObserver | None = None) -> None:
        self.layout, self.observer = layout, observer
        self.interceptor: Interceptor | None = None
        self.router = Router(layout.transport, layout.devices[0])
        self.routes = len(set(layout.devices)) > 1

    @scope
    def in_progress(self) -> Iterator["Call"]:
        before, _current.call = _current.call, self
        try:
            with shielded(self.router) if self.routes else contextlib.nullcontext():
                yield self
        finally:
            _current.call = before

    def bring_in(self, value: Any, device: torch.device | None = None) -> Any:
        return self.router.move(as_tensor(value), device or self.layout.devices[0])

    def hand_over(self, value: Any) -> Any:
        is_scalar = isinstance(value, torch.Tensor) and value.ndim == 0
        device = self.layout.output or (self.layout.devices[0] if is_scalar else None)
        return value if device is None else self.router.move(value, device)


def is_recomputing() -> bool:
    return torch._C._current_graph_task_id() != -1


class ForwardWrapper:
    """Wraps a method of a unit or, if `place` is None, of a module that contains units."""

    def __init__(
        self, module: torch.nn.Module, method: str, layout: Layout, place: Place | None
    ) -> None:
        self.module, self.method = module, method
        self.replaced = vars(module).get(method)
        self.activate(layout, place)

    def activate(self, layout: Layout, place: Place | None) -> None:
        self.layout, self.place, self.is_active = layout, place, True
        # For the compiler, which in PyTorch 2.6 would compile each block anew if it saw `place`.
        self._unit_device = place and layout.devices[place.device]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._unit_device = self.place and self.layout.devices[self.place.device]

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        if self.replaced is not None:
            return self.replaced
        return getattr(type(self.module), self.method).__get__(self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    @property
    def __name__(self) -> str:
        return self.method

    @property
    def is_root(self) -> bool:
        return self._unit_device is None and hasattr(self.module, LAYOUT)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_active:
            return self._own(args, kwargs)
        if torch.compiler.is_dynamo_compiling():
            return self._traced(args, kwargs)
        call = _current.call
        if call is not None and call.layout is self.layout:
            if call.interceptor is None:
                return self._run(call, args, kwargs)
            return call.interceptor.intercept(self.module, lambda: self._run(call, args, kwargs))
        is_outermost = call is None and self.place is None and self.method == "forward"
        pipelining = _current.pipelining.get(self.layout, self.layout.pipelining)
        if pipelining and is_outermost and not is_recomputing():
            return pipelining.call(self, args, kwargs)
        return self.call_whole(args, kwargs)

    def call_whole(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Makes an outermost call, on the calling thread."""
        with Call(self.layout).in_progress() as call:
            # A recomputation must see and return what the first run did.
            if is_recomputing():
                return self._run(call, args, kwargs)
            converted = ConvertedArguments(
                args, kwargs, call.bring_in if self.place is None else as_tensor
            )
            result = self._run(call, converted.args, converted.kwargs)
            converted.finish()
            # A submodule that is called alone, such as the encoder, returns results as the model
            # does.
            return replaced(result, call.hand_over)

    def _traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The call as torch.compile traces it, with no more than the moves of its arguments."""
        layout = self.layout
        if layout.pipelining is not None and self.is_root:
            _compiled.warn_of_a_whole_graph()
        if all(device == layout.devices[0] for device in layout.devices):
            return self._own(args, kwargs)
        if self._unit_device is not None or self.is_root:
            device = layout.devices[0] if self._unit_device is None else self._unit_device
            args, kwargs = _compiled.moved((args, kwargs), device, layout.transport)
        result = self._own(args, kwargs)
        if self.is_root and layout.output is not None:
            return _compiled.moved(result, layout.output, layout.transport)
        return result

    def _own(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls the original method.

        The call is unbound, because torch.compile would look a bound method up again and find this
        wrapper.
        """
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        return getattr(type(self.module), self.method)(self.module, *args, **kwargs)

    def _run(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.place is None:
            return self._own(args, kwargs)
        if not call.routes:
            if call.observer:
                call.observer.enter(self.place, (args, kwargs))
            return self._own(args, kwargs)

        device, router = self.layout.devices[self.place.device], call.router
        if call.observer:
            enter = functools.partial(call.observer.enter, self.place, (args, kwargs))
            router.hand_off((args, kwargs), device, enter)
        converted = ConvertedArguments(args, kwargs, lambda value: router.move(value, device))
        before = router.device, router.is_in_unit
        router.device, router.is_in_unit = device, True
        try:
            with self._on_gpu(device, args) if device.type == "cuda" else contextlib.nullcontext():
                result = self._own(converted.args, converted.kwargs)
        finally:
            router.device, router.is_in_unit = before if before[1] else (device, False)
        converted.finish()
        return result

    @scope
    def _on_gpu(self, device: torch.device, args: tuple[Any, ...]) -> Iterator[None]:
        """Makes the GPU current, and at a stage's first block seeds its generator from the host's.

        Checkpointing rewinds the host's generator and the generators of its arguments' devices. At
        a stage's first block this GPU is not among them, so its dropout must follow the host's
        generator.
        """
        is_first = self.module.training and all(t.device != device for t in tensors_in(args))
        with (
            torch.cuda.device(device),
            _random.seeded_from_host(device) if is_first else contextlib.nullcontext(),
        ):
            yield


class _NoHook:
    """A dummy hook. transformers adds an accelerate hook to an encoder that has no hook."""

    def detach_hook(self, module: torch.nn.Module) -> torch.nn.Module:
        return module


def _forward_wrapper_of(module: torch.nn.Module, method: str) -> ForwardWrapper | None:
    """Finds our wrapper of the method, even if another library has wrapped it since."""
    function = vars(module).get(method)
    found = (
        inspect.unwrap(function, stop=lambda each: isinstance(each, ForwardWrapper))
        if function
        else None
    )
    return found if isinstance(found, ForwardWrapper) else None


def _wrap_forward(
    module: torch.nn.Module, method: str, layout: Layout, place: Place | None
) -> None:
    if existing := _forward_wrapper_of(module, method):
        existing.activate(layout, place)
    else:
        vars(module)[method] = wrapper = ForwardWrapper(module, method, layout, place)
        if wrapper.replaced is None:  # compiled code, which it could hold, cannot be pickled
            vars(module).setdefault(_WRAPPERS, []).append(wrapper)


def install(root: torch.nn.Module, layout: Layout) -> None:
    """Installs the wrappers. A second call covers replaced modules, such as a resized head."""
    _roots[layout] = weakref.ref(root)
    modules = dict(root.named_modules(remove_duplicate=False))
    containers = containers_of(layout.places)
    for name in (containers | layout.places.keys()) & modules.keys():
        _wrap_forward(modules[name], "forward", layout, layout.places.get(name))
        if name in layout.places and modules[name]._compiled_call_impl is not None:
            _wrap_forward(modules[name], _COMPILED, layout, layout.places[name])
        if name in layout.places and hasattr(type(modules[name]), _REVERSED):
            _wrap_forward(modules[name], _REVERSED, layout, layout.places[name])
        if name in containers and inspect.isfunction(
            getattr(type(modules[name]), "generate", None)
        ):
            _wrap_forward(modules[name], "generate", layout, None)
    if getattr(getattr(root, "config", None), "is_encoder_decoder", False) and hasattr(
        root, "get_encoder"
    ):
        vars(root.get_encoder()).setdefault("_hf_hook", _NoHook())


def refresh(module: torch.nn.Module, layout: Layout) -> None:
    """Wraps what was replaced or compiled since the last call, such as TRL's `forward`."""
    root = module if LAYOUT in vars(module) else _roots.get(layout, lambda: None)()
    if root is not None and vars(root).get(LAYOUT) is layout:
        install(root, layout)


def blocks_in(module: torch.nn.Module, layout: Layout) -> list[torch.nn.Module]:
    """The layout's blocks that are inside a module, which may be any wrapper or container."""
    names = {name for block in layout.blocks for name in block}
    wrappers = (_forward_wrapper_of(each, "forward") for each in module.modules())
    return [each.module for each in wrappers if each and each.place and each.place.name in names]


def remove(root: torch.nn.Module) -> None:
    for module in root.modules():
        for hidden in vars(module).pop(_WRAPPERS, ()):
            hidden.is_active = False
        for method in ("forward", "generate", _COMPILED, _REVERSED):
            wrapper = _forward_wrapper_of(module, method)
            if wrapper and wrapper is not vars(module)[method]:
                wrapper.is_active = False  # another library's wrapper calls it, and stays
            elif wrapper:
                del vars(module)[method]
                if wrapper.replaced is not None:
                    vars(module)[method] = wrapper.replaced
        if isinstance(vars(module).get("_hf_hook"), _NoHook):
            del module._hf_hook


StandIn = ForwardWrapper  # Pickles from release 0.1.0 use this name.
