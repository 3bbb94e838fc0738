"""Gives each micro-batch its own value of the tensors that a forward pass keeps in attributes.

A layer may leave its auxiliary loss in `self.aux_loss` for the model to read later, and Qwen2-VL
keeps an offset for each row. By then another micro-batch's thread would have replaced the value.
"""

import collections
import inspect
import threading
from collections.abc import Collection, Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..._util.signals import scope

_MISSING: Any = object()
_DICTS = (dict, collections.OrderedDict)
_BOOKKEEPING = vars(nn.Module()).keys() - {"_buffers"}


class Attribute(NamedTuple):
    owner_id: int
    name: str
    # The key of an entry, if the attribute is a dict.
    key: Any = _MISSING

    @property
    def is_entry(self) -> bool:
        return self.key is not _MISSING


Values = dict[Attribute, Any]


def _owners(root: nn.Module) -> dict[int, Any]:
    """By their ids: the modules, and the plain objects that they hold, such as a cache."""
    owners: dict[int, Any] = {}
    for module in root.modules():
        held = (v for v in vars(module).values() if type(getattr(v, "__dict__", None)) is dict)
        plain = (v for v in held if not (callable(v) or isinstance(v, Tensor | dict | ModuleType)))
        owners |= {id(each): each for each in (module, *plain)}
    return owners


def snapshot(root: nn.Module) -> Values:
    """The modules' plain attributes, and the entries of their dicts and buffer tables."""
    found: Values = {}
    for owner in _owners(root).values():
        for name in vars(owner).keys() - _BOOKKEEPING:
            found[Attribute(id(owner), name)] = value = vars(owner)[name]
            for key, entry in value.items() if type(value) in _DICTS else ():
                found[Attribute(id(owner), name, key)] = entry
    return found


def tensors_set(root: nn.Module, before: Values) -> Values:
    """The tensors that have been stored since a snapshot."""
    now = snapshot(root).items()
    return {at: v for at, v in now if isinstance(v, Tensor) and before.get(at) is not v}


def assign(root: nn.Module, values: Mapping[Attribute, Any]) -> None:
    owners = _owners(root) if values else {}
    for at, value in sorted(values.items(), key=lambda item: not item[0].is_entry):
        table, key = vars(owners[at.owner_id]) if at.owner_id in owners else {}, at.name
        table, key = (table.get(key, {}), at.key) if at.is_entry else (table, key)
        if value is _MISSING:
            table.pop(key, None)
        else:
            table[key] = value


def restore(root: nn.Module, attributes: Collection[Attribute], before: Values) -> None:
    assign(root, {at: before.get(at, _MISSING) for at in attributes})


class _Own(threading.local):
    values: Values | None = None


_own = _Own()


class _PerThread:
    """A descriptor that keeps an attribute in the thread's own values, if the thread has some."""

    def __init__(self, kind: type, name: str) -> None:
        self._name, self._default = name, inspect.getattr_static(kind, name, _MISSING)
        self.replaced = vars(kind).get(name, _MISSING)

    def __get__(self, module: Any, kind: Any = None) -> Any:
        shared = self._default if module is None else vars(module).get(self._name, self._default)
        value = (_own.values or {}).get(Attribute(id(module), self._name), shared)
        if value is _MISSING:
            raise AttributeError(self._name)
        return value

    def __set__(self, module: Any, value: Any) -> None:
        if _own.values is None:
            vars(module)[self._name] = value
        else:
            _own.values[Attribute(id(module), self._name)] = value


_lock = threading.Lock()
_users: collections.Counter[tuple[type, str]] = collections.Counter()


@scope
def kept_per_thread(root: nn.Module, attributes: Collection[Attribute]) -> Iterator[None]:
    """Puts descriptors on the attributes' classes, for the threads that call `own_values`."""
    kinds = {key: type(each) for key, each in _owners(root).items()} if attributes else {}
    slots = {(kinds[at.owner_id], at.name) for at in attributes if at.owner_id in kinds}
    with _lock:
        for kind, name in slots - _users.keys():
            setattr(kind, name, _PerThread(kind, name))
        _users.update(slots)
    try:
        yield
    finally:
        with _lock:
            _users.subtract(slots)
            for kind, name in (slot for slot in slots if not _users[slot]):
                del _users[kind, name]
                if (replaced := vars(kind)[name].replaced) is _MISSING:
                    delattr(kind, name)
                else:
                    setattr(kind, name, replaced)


@scope
def own_values(values: Values) -> Iterator[None]:
    _own.values = values
    try:
        yield
    finally:
        _own.values = None
