"""Converts between the stacked experts of a graph and the separate matrices of a file.

A file has "<experts>.<number>.<part>.weight" for each expert's gate, up and down projections. The
graph, like transformers' modules, has "<experts>.gate_up_proj" and "<experts>.down_proj".
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._io.stored import Packed, Stored
from .family import Family


def projections_in(family: Family, name: str) -> list[str]:
    """What files call the projections that a stacked weight holds."""
    gate, up, down = family.expert_parts
    return list(filter(None, [down] if name.endswith(".down_proj") else [gate, up]))


def router_of(name: str) -> str:
    """The weight of the router that chooses among a stacked weight's experts."""
    return f"{name.rsplit('.', 2)[0]}.gate.weight"


def parts_of(family: Family, name: str, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """The names and shapes of a stacked weight's matrices, in the order of its elements."""
    experts, (count, rows, width) = name.rpartition(".")[0], shape
    parts = projections_in(family, name)
    return {
        f"{experts}.{number}.{part}.weight": (rows // len(parts), width)
        for number in range(count)
        for part in parts
    }


def stack(parts: Sequence[Stored], shape: tuple[int, ...]) -> Stored:
    """Joins matrices without reading them."""
    each = len(parts) // shape[0]

    def read(first: int, end: int) -> _core.Tensor:
        pieces = [piece for part in parts[first * each : end * each] for piece in part.pieces()]
        return _core.wrap(np.concatenate(pieces).reshape(-1, *shape[1:]), "float32")

    packed = [part.packed for part in parts if part.packed]

    def pieces() -> Iterator[NDArray[np.uint8]]:
        return (piece for part in packed for piece in part.pieces())

    has_one_type = len(packed) == len(parts) and len({part.dtype for part in packed}) == 1
    joined = Packed(packed[0].dtype, pieces) if has_one_type else None
    return Stored(shape, parts[0].dtype, read, all(part.lasts for part in parts), joined)


def find_separate(
    family: Family, shapes: Mapping[str, tuple[int, ...]], tensors: Mapping[str, Stored]
) -> dict[str, dict[str, tuple[int, ...]]]:
    """The parts of each stacked weight that is not itself among the tensors."""
    return {
        name: parts_of(family, name, shape)
        for name, shape in shapes.items()
        if len(shape) == 3 and name not in tensors
    }
