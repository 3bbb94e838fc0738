"""Turns a device map that the user wrote into a device for each unit of the model."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from .._devices.naming import DeviceName, parse
from .._devices.opening import name_all
from .._util.arguments import is_integer, listing, suggestion
from ..errors import PlacementError

Units = Sequence[tuple[str, str]]  # name and kind, in running order

# Unless a map names them, an MLP sub-layer follows its block, and the head's parts follow the head.
_FOLLOWERS = ("mlp", "head_part")
_HEAD_PART = re.compile(r"(?P<head>.+)\.part\.\d+")


class OtherModules(Protocol):
    """The modules that a map may name though they are not units. See `Family`."""

    @property
    def module_units(self) -> Mapping[str, tuple[str, ...]]: ...
    @property
    def weightless(self) -> Mapping[str, str]: ...


def find_devices(device: Any, names: Sequence[DeviceName], where: str) -> list[int]:
    """The indices of the listed devices that `device` can mean. An integer is itself an index."""
    if is_integer(device):
        found = [int(device)] if 0 <= device < len(names) else []
    else:
        try:
            name = parse(device)
        except (TypeError, ValueError) as error:
            raise PlacementError(f"{where}: {error}") from error
        found = [index for index, candidate in enumerate(names) if name.covers(candidate)]
    if not found:
        known = ", ".join(f"{index} ({name})" for index, name in enumerate(names))
        raise PlacementError(f"{where} names the device {device!r}, but the devices are {known}")
    return found


def unlisted_device(device: Any, where: str) -> DeviceName:
    """What a device means when there is no device list. An integer indexes the default devices."""
    if not is_integer(device):
        return parse(device)
    defaults = name_all(None)
    return defaults[find_devices(device, defaults, where)[0]]


def _is_by_index(device_map: Mapping[Any, Any]) -> bool:
    return any(isinstance(v, Iterable) and not isinstance(v, str) for v in device_map.values())


def own_devices(device_map: Mapping[Any, Any]) -> tuple[list[DeviceName], dict[Any, Any]]:
    """Without a device list, returns the devices that a map names, and the map by their indices."""
    by_index = _is_by_index(device_map)
    meaning = {}
    for device in device_map if by_index else device_map.values():
        name = unlisted_device(device, "device_map")
        meaning[device] = DeviceName(name.kind, name.index or 0, name.copy, name.process)
    used = sorted(
        {*meaning.values()}, key=lambda name: (name.gpu is None, name.index, name.copy or 0)
    )
    index = {device: used.index(name) for device, name in meaning.items()}
    if not by_index:
        return name_all(used or None), {module: index[at] for module, at in device_map.items()}
    if len(used) < len(meaning):
        raise PlacementError(f"device_map lists one device under two names: {list(device_map)}")
    return name_all(used), {index[device]: blocks for device, blocks in device_map.items()}


def modules_only(units: Units) -> list[tuple[str, str]]:
    """Leaves out the head's parts, which are shares of the tokens and not modules."""
    return [(name, kind) for name, kind in units if kind != "head_part"]


def _blocks(units: Units) -> list[str]:
    return [name for name, kind in units if kind == "block"]


def even(units: Units, device_count: int) -> list[int]:
    """Block counts differ by at most one, and the first device gets all that is not a block."""
    blocks = _blocks(units)
    each, extra = divmod(len(blocks), device_count)
    order = [device for device in range(device_count) for _ in range(each + (device < extra))]
    placed = dict(zip(blocks, order, strict=True))
    pairs = zip(units, [units[0], *units], strict=False)
    return [placed.get(before if kind == "mlp" else name, 0) for (name, kind), (before, _) in pairs]


def _by_index(
    device_map: Mapping[Any, Any], units: Units, names: Sequence[DeviceName]
) -> dict[str, int]:
    blocks = _blocks(units)
    placed: dict[int, int] = {}
    for device, indices in device_map.items():
        where = f"device_map[{device!r}]"
        target = find_devices(device, names, where)[0]
        if isinstance(indices, str) or not isinstance(indices, Iterable):
            raise PlacementError(f"{where} must be a list of block indices, not {indices!r}")
        for index in indices:
            if not is_integer(index) or not 0 <= index < len(blocks):
                raise PlacementError(
                    f"{where} lists block {index!r}, but the blocks are 0 to {len(blocks) - 1}"
                )
            if index in placed:
                raise PlacementError(f"device_map gives block {index} twice, again in {where}")
            placed[int(index)] = target

    stacks = [name.rpartition(".")[0] for name in blocks]
    within_stack = [stacks[:position].count(stack) for position, stack in enumerate(stacks)]
    spans_one_stack = max(placed, default=0) <= max(within_stack)
    numbers = within_stack if spans_one_stack else range(len(blocks))
    missing = [f"{n} ({name})" for n, name in zip(numbers, blocks, strict=True) if n not in placed]
    if missing:
        raise PlacementError(f"device_map leaves out block {listing(missing)}")
    return {name: placed[number] for number, name in zip(numbers, blocks, strict=True)}


def _covered_units(key: Any, units: Units, others: OtherModules) -> tuple[int, Sequence[str]]:
    """How specific an entry is, and the units that it places."""
    if not isinstance(key, str):
        raise PlacementError(
            f"device_map's key {key!r} is not a module name; by index, it is {{device: [blocks]}}"
        )
    module = key.removesuffix(".weight")
    known = [name for name, _ in units]
    if module in known:
        return 3, [module]
    if module in others.module_units:
        return 2, others.module_units[module]
    part = _HEAD_PART.fullmatch(module)
    if part and part["head"] in known and modules_only(units) == list(units):
        return 0, []  # a native model's map, given to a model that cannot share its head
    whole = (name for name, kind in units if kind not in _FOLLOWERS)
    below = [name for name in whole if not module or name.startswith(module + ".")]
    if below or module in others.weightless:
        return bool(module), below
    if parent := next((name for name in known if module.startswith(name + ".")), None):
        mlps = (name for name, kind in units if kind == "mlp")
        cuts = (f", or cut before {name}" for name in mlps if name.startswith(parent + "."))
        raise PlacementError(
            f"device_map names {key!r}, but {parent} can only be placed whole{next(cuts, '')}"
        )
    offer = suggestion(module, [*dict(modules_only(units)), *others.module_units])
    raise PlacementError(f"device_map names {key!r}, which is not a module of this model.{offer}")


def _by_name(
    device_map: Mapping[Any, Any], units: Units, names: Sequence[DeviceName], others: OtherModules
) -> dict[str, int]:
    blocks = _blocks(units)
    entries = [(*_covered_units(key, units, others), key) for key in device_map]
    placed: dict[str, int] = {}
    placed_by: dict[str, str] = {}
    for _, covered, key in sorted(entries, key=lambda entry: entry[0]):
        device = find_devices(device_map[key], names, f"device_map[{key!r}]")[0]
        for name in covered:
            if name in blocks and placed.get(name, device) != device:
                raise PlacementError(
                    f"device_map gives {name} twice: {placed_by[name]!r} puts it on "
                    f"{names[placed[name]]}, and {key!r} on {names[device]}"
                )
            placed[name], placed_by[name] = device, key
    if missing := [name for name in blocks if name not in placed]:
        raise PlacementError(f"device_map leaves out {listing(missing)}")
    return placed


def _with_head_parts(result: list[int], placed: Mapping[str, int], units: Units) -> list[int]:
    """`result` has every unit but the head's parts, which come just before the head."""
    parts = [name for name, kind in units if kind == "head_part"]
    if not parts:
        return result
    *before, head = result
    for name in parts:
        if placed.get(name, head) not in (before[-1], head):
            raise PlacementError(
                f"device_map must put {name} on the device of {units[-1][0]}, or on that of "
                f"{units[len(before) - 1][0]}, which comes before it"
            )
    apart = sum(placed.get(name, head) != head for name in parts)
    return [*before, *[before[-1]] * apart, *[head] * (len(parts) - apart + 1)]


def explicit(
    device_map: Mapping[Any, Any], units: Units, names: Sequence[DeviceName], others: OtherModules
) -> list[int]:
    """Places the units by either form of dict. A unit that is left out goes beside its neighbours.

    Embedding lookups stay together, so that their weight is not copied.
    """
    if _is_by_index(device_map):
        placed = _by_index(device_map, units, names)
    else:
        placed = _by_name(device_map, units, names, others)
    result: list[int] = []
    for position, (name, kind) in enumerate(modules_only(units)):
        if name in placed:
            result.append(placed[name])
        elif kind == "embedding" and result:
            result.append(result[0])
        elif kind in ("embedding", "pre_block"):
            result.append(placed[_blocks(units[position:])[0]])
        else:
            result.append(result[-1])
    return _with_head_parts(result, placed, units)


def shown(units: Units, devices_of_units: Sequence[str]) -> list[tuple[str, str, str]]:
    """Each unit's name, kind and device.

    An MLP sub-layer is listed only if apart from its block, and a part of the head only if
    apart from the head.
    """
    triples = zip(units, devices_of_units, ["", *devices_of_units], strict=False)
    return [
        (name, kind, at)
        for (name, kind), at, before in triples
        if kind not in _FOLLOWERS or at != (before if kind == "mlp" else devices_of_units[-1])
    ]


def describe(units: Units, devices_of_units: Sequence[str], others: OtherModules) -> dict[str, str]:
    """Maps each module that holds a weight or runs to its device."""
    placed = {name: device for name, _, device in shown(units, devices_of_units)}
    return {
        **{module: placed[covered[0]] for module, covered in others.module_units.items()},
        **placed,
        **{module: placed[unit] for module, unit in others.weightless.items()},
    }
