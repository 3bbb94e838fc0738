"""Shares out one machine's cores and GPUs among the processes that run on it."""

import os
import socket
from collections.abc import Sequence
from typing import NamedTuple

from .. import _devices, _topology


class Seat(NamedTuple):
    """What a process can see. A launcher that has shared things out already makes these differ."""

    host: str
    cores: tuple[int, ...]
    cards: str | None

    @classmethod
    def own(cls) -> "Seat":
        cores = tuple(sorted(os.sched_getaffinity(0)))
        return cls(socket.gethostname(), cores, os.environ.get("CUDA_VISIBLE_DEVICES"))


def _turn(seats: Sequence[Seat], rank: int, field: str) -> tuple[int, int]:
    """This process's place among those that see the same, and how many they are."""
    keys = [(seat.host, getattr(seat, field)) for seat in seats]
    return keys[:rank].count(keys[rank]), keys.count(keys[rank])


def _share(things: Sequence[int], index: int, count: int) -> Sequence[int]:
    """Equal for all, since replicas must be alike. With too few to go round, they are shared."""
    each = len(things) // count
    return things[index * each :][:each] if each else [things[index % len(things)]]


def keep_to_own_cores(seats: Sequence[Seat], rank: int) -> None:
    index, count = _turn(seats, rank, "cores")
    allowed = set(seats[rank].cores)
    if count > 1:
        nodes = len(_topology.nodes(allowed=allowed))
        groups = _topology.core_groups(count * max(1, nodes // count), allowed=allowed)
        own = _share(range(len(groups)), index, count)
        _topology.keep_to({core for at in own for core in groups[at].cores})


def own_devices(seats: Sequence[Seat], rank: int) -> list[str]:
    defaults = _devices.devices()
    if not defaults[0].startswith("cuda"):
        return defaults
    return [defaults[at] for at in _share(range(len(defaults)), *_turn(seats, rank, "cards"))]


def memory_key(seat: Seat, card: int | None) -> tuple[object, ...]:
    """Equal for devices that draw on the same memory."""
    if card is None:
        return (seat.host,)
    listed = (seat.cards or "").split(",")
    return seat.host, listed[card].strip() if seat.cards and card < len(listed) else str(card)
