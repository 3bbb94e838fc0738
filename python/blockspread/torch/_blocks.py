"""Finds the blocks of any PyTorch module.

A block is a tuple of module names: a single name, or one from each of several parallel lists. A
wrong guess costs only speed or balance, and never changes a result.
"""

import collections
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from .._util.arguments import suggestion
from ..errors import PlacementError

Block = tuple[str, ...]
_LISTS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
# Sibling lists with these words in their names run one after the other, not in parallel.
_SEQUENTIAL_LISTS = re.compile("enc|dec|down|up|text|vision|image|audio")


def join(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent else child


def prefixes_of(names: Iterable[str]) -> tuple[str, ...]:
    """What the names of everything inside these modules start with."""
    return tuple(join(name, "") for name in names)


def containers_of(names: Iterable[str]) -> set[str]:
    """The names of all the ancestors of these modules, including the root."""
    return {"", *(name[:end] for name in names for end, letter in enumerate(name) if letter == ".")}


def tensors_of(module: nn.Module, recurse: bool = True) -> Iterator[torch.Tensor]:
    return itertools.chain(module.parameters(recurse), module.buffers(recurse))


def children(name: str, module: nn.Module) -> list[tuple[str, nn.Module]]:
    """The children that hold a parameter or a buffer, with their full names."""
    return [
        (join(name, key), child)
        for key, child in module._modules.items()
        if child is not None and any(True for _ in tensors_of(child))
    ]


def _size(modules: Iterable[nn.Module]) -> int:
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


def _is_composite(module: nn.Module) -> bool:
    """Whether the module has sub-layers with weights, or is not one of PyTorch's own classes."""
    return bool(children("", module)) or not type(module).__module__.startswith("torch.")


def _has_norm(module: nn.Module) -> bool:
    return any("norm" in type(each).__name__.lower() for each in module.modules())


def _repeated(members: list[tuple[str, nn.Module]]) -> bool:
    kinds = collections.Counter(type(module) for _, module in members if _is_composite(module))
    return max(kinds.values(), default=0) > 1


def _holds_stack(module: nn.Module) -> bool:
    """Whether the module has a list of repeated blocks with norms, which experts and heads lack."""
    lists = (children("", each) for each in module.modules() if isinstance(each, _LISTS))
    return any(_repeated(each) and all(_has_norm(m) for _, m in each) for each in lists)


def _as_block(name: str, module: nn.Module) -> Block:
    """A list cannot be called, so its members stand for it."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return tuple(each for child in children(name, module) for each in _as_block(*child))
    return (name,)


def _are_parallel(lists: list[tuple[str, nn.Module]]) -> bool:
    firsts = [children("", module)[0][1] for _, module in lists]
    are_sequential = any(_SEQUENTIAL_LISTS.search(name.rpartition(".")[2]) for name, _ in lists)
    are_whole = all(_is_composite(first) and _has_norm(first) for first in firsts)
    return (
        len(lists) > 1 and not are_sequential and not (are_whole and len({*map(type, firsts)}) == 1)
    )


def _from_list(name: str, module: nn.Module) -> Iterator[list[Block]]:
    members = children(name, module)
    if any(_is_composite(member) for _, member in members):
        members = [member for member in members if _is_composite(member[1])]
    stack = []
    for member in members:
        if _holds_stack(member[1]) and not isinstance(member[1], nn.ModuleList):
            stack += [block for inner in _stacks(*member) for block in inner]
        else:
            stack.append(_as_block(*member))
    yield stack


def _stacks(name: str, module: nn.Module) -> Iterator[list[Block]]:
    """The outermost runs of layers, so that no cut falls inside a block."""
    members = [m for m in children(name, module) if not m[0].endswith(".parametrizations")]
    if isinstance(module, nn.ModuleList | nn.Sequential) or (
        isinstance(module, nn.ModuleDict) and _repeated(members)
    ):
        yield from _from_list(name, module)
        return
    by_length = collections.defaultdict(list)
    for member in members:
        if isinstance(member[1], nn.ModuleList) and children(*member):
            by_length[len(children(*member))].append(member)
    parallel = {group[0][0]: group for group in by_length.values() if _are_parallel(group)}
    taken = {member_name for group in parallel.values() for member_name, _ in group}
    # Blocks that are plain attributes, such as block1 and block2.
    plain = [
        m
        for m in members
        if not isinstance(m[1], _LISTS) and children(*m) and not _holds_stack(m[1])
    ]
    kinds = collections.Counter(type(member) for _, member in plain)
    for member in members:
        if member[0] in parallel:
            rows = zip(*(children(*each) for each in parallel[member[0]]), strict=True)
            yield [tuple(each for cell in row for each in _as_block(*cell)) for row in rows]
        elif (
            member in plain
            and kinds[type(member[1])] > 1
            and not _SEQUENTIAL_LISTS.search(member[0].rpartition(".")[2])
        ):
            yield [(member[0],)]
        elif member[0] not in taken:
            yield from _stacks(*member)


def _hinted(root: nn.Module) -> list[Block]:
    """The blocks that transformers lists in `_no_split_modules`, among other classes."""
    hints = {
        name
        for module in root.modules()
        for name in getattr(module, "_no_split_modules", None) or ()
    }

    def search(name: str, module: nn.Module) -> Iterator[Block]:
        for member in children(name, module):
            if isinstance(module, _LISTS) and type(member[1]).__name__ in hints:
                yield (member[0],)
            else:
                yield from search(*member)

    return list(search("", root))


def _search(root: nn.Module) -> list[Block]:
    def size(blocks: Iterable[Block]) -> int:
        return _size(root.get_submodule(name) for block in blocks for name in block)

    stacks, hinted = [stack for stack in _stacks("", root) if stack], _hinted(root)
    largest = max((size([block]) for stack in stacks for block in stack), default=0)
    if hinted and 2 * size(hinted) >= sum(map(size, stacks)):
        return hinted

    def matters(stack: list[Block]) -> bool:
        """Whether the stack is large enough to be blocks, unlike the layers of a head or a stem."""
        is_plain = not any(
            _is_composite(root.get_submodule(name)) or len(block) > 1
            for block in stack
            for name in block
        )
        return size(stack) >= (max(map(size, stacks)) if is_plain else largest) / 4

    found = [block for stack in stacks if matters(stack) for block in stack]
    return found or [_as_block(*member) for member in children("", root)] or [("",)]


def _given(root: nn.Module, blocks: Any) -> list[Block]:
    modules = dict(root.named_modules(remove_duplicate=False))
    names = {id(module): name for name, module in reversed(modules.items())}

    def name_of(entry: Any) -> str:
        name = entry if isinstance(entry, str) else names.get(id(entry))
        if name not in modules:
            what = repr(entry) if isinstance(entry, str) else f"a {type(entry).__name__}"
            offer = suggestion(entry, modules) if isinstance(entry, str) else ""
            raise PlacementError(f"blocks has {what}, which is not a module of this model.{offer}")
        return str(name)

    if isinstance(blocks, str):
        blocks = modules[name_of(blocks)]
    if not isinstance(blocks, Iterable) or isinstance(blocks, torch.Tensor):
        raise TypeError(
            f"blocks must be a list of modules or of their names, not {type(blocks).__name__}"
        )
    groups = (entry if isinstance(entry, tuple | list) else [entry] for entry in blocks)
    found = [
        tuple(n for name in map(name_of, group) for n in _as_block(name, modules[name]))
        for group in groups
    ]
    if not found or not all(found):
        raise PlacementError("blocks must list at least one block, and none may be empty")
    ordered = sorted(prefixes_of(name for block in found for name in block))
    for outer, inner in itertools.pairwise(ordered):
        if inner.startswith(outer):
            raise PlacementError(f"blocks has {inner[:-1]!r} twice, or inside {outer[:-1]!r}")
    return found


def find(root: nn.Module, blocks: Any = None) -> list[Block]:
    """Returns the blocks. A module that is used in several places counts only in the first."""
    seen: set[int] = set()
    found = []
    for block in _search(root) if blocks is None else _given(root, blocks):
        fresh = tuple(name for name in block if id(root.get_submodule(name)) not in seen)
        seen.update(id(root.get_submodule(name)) for name in block)
        found += [fresh] if fresh else []
    return found
