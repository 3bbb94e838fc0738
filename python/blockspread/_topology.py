"""Shares out the cores that this process may use among CPU devices."""

import math
import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class CoreGroup:
    """Cores of one NUMA node. `node` is -1 where there is only one to choose from."""

    node: int
    cores: tuple[int, ...]


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _core_list(text: str) -> set[int]:
    """Reads the kernel's "0-3,8,10-11"."""
    spans = [part.partition("-") for part in text.split(",") if part]
    return {core for low, _, high in spans for core in range(int(low), int(high or low) + 1)}


def _quota(root: Path) -> float:
    """How many cores' worth of time the process's control groups allow, version 2 or 1."""
    limits = [math.inf]
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            time, _, period = _read(folder / "cpu.max").partition(" ")
            time = time or _read(folder / "cpu.cfs_quota_us")
            period = period or _read(folder / "cpu.cfs_period_us")
            if time.isdigit() and period.isdigit():
                limits.append(int(time) / int(period))
    return min(limits)


def _physical_first(cores: set[int], root: Path) -> tuple[list[int], list[int]]:
    """One hardware thread of each core, and then the others."""
    firsts, seconds = [], []
    for core in sorted(cores):
        topology = root / f"sys/devices/system/cpu/cpu{core}/topology"
        siblings = _core_list(_read(topology / "thread_siblings_list")) & cores
        if core == min(siblings, default=core):
            firsts.append(core)
        else:
            seconds.append(core)
    return firsts, seconds


def nodes(root: Path = Path("/"), allowed: set[int] | None = None) -> list[CoreGroup]:
    """The allowed hardware threads of each NUMA node that has any."""
    allowed = os.sched_getaffinity(0) if allowed is None else allowed
    folders = (root / "sys/devices/system/node").glob("node[0-9]*")
    found = {int(f.name[4:]): _core_list(_read(f / "cpulist")) & allowed for f in folders}
    groups = [CoreGroup(node, tuple(sorted(found[node]))) for node in sorted(found) if found[node]]
    return groups if len(found) > 1 and groups else [CoreGroup(-1, tuple(sorted(allowed)))]


def _split(cores: list[int], count: int) -> list[tuple[int, ...]]:
    if count >= len(cores):
        return [(cores[i % len(cores)],) for i in range(count)]
    cuts = [len(cores) * i // count for i in range(count + 1)]
    return [tuple(cores[cuts[i] : cuts[i + 1]]) for i in range(count)]


def core_groups(
    count: int, root: Path = Path("/"), allowed: set[int] | None = None, first_node: int = 0
) -> list[CoreGroup]:
    """A group for each of `count` devices. With more devices than cores, they share cores.

    A second hardware thread adds nothing to a matrix product, so those are used only when the cores
    do not go round. Under a CPU quota the groups shrink to it, because a throttled thread would
    hold up its whole group. Among equal nodes `first_node` is preferred, so that a model on
    "cpu:1" alone runs on the second node.
    """
    available = nodes(root, allowed)
    available = available[first_node % len(available) :] + available[: first_node % len(available)]
    shares = [0] * len(available)
    for _ in range(count):
        roomiest = max(range(len(shares)), key=lambda i: len(available[i].cores) / (shares[i] + 1))
        shares[roomiest] += 1

    most = max(1, int(min(_quota(root), 2**20)) // max(count, 1))
    groups: list[CoreGroup] = []
    for node, share in zip(available, shares, strict=True):
        if share:
            firsts, seconds = _physical_first(set(node.cores), root)
            cores = firsts if len(firsts) >= share else (firsts + seconds)[:share]
            groups += [CoreGroup(node.node, part[:most]) for part in _split(cores, share)]
    return groups


def available_memory() -> int | None:
    """What the kernel could hand out now, the page cache included."""
    for line in _read(Path("/proc/meminfo")).splitlines():
        if line.startswith("MemAvailable:"):
            return int(line.split()[1]) * 1024
    return None
