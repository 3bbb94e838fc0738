"""CPU devices get their own cores, within a NUMA node and what the process is allowed."""

import os

import pytest

from blockspread._topology import CoreGroup, core_groups
from support import processes


@pytest.fixture
def machine(tmp_path):
    """Writes the kernel's files for a machine."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        return tmp_path

    return write


ALTERNATING = {
    "sys/devices/system/node/node0/cpulist": "0,2,4,6",
    "sys/devices/system/node/node1/cpulist": "1,3,5,7",
}


def cores(groups):
    return [group.cores for group in groups]


def test_cores_numbered_alternately_stay_within_their_node(machine):
    root, allowed = machine(ALTERNATING), set(range(8))
    assert core_groups(2, root, allowed) == [CoreGroup(0, (0, 2, 4, 6)), CoreGroup(1, (1, 3, 5, 7))]
    assert cores(core_groups(4, root, allowed)) == [(0, 2), (4, 6), (1, 3), (5, 7)]
    assert cores(core_groups(3, root, allowed)) == [(0, 2), (4, 6), (1, 3, 5, 7)]
    assert core_groups(1, root, allowed, first_node=1) == [CoreGroup(1, (1, 3, 5, 7))]


def test_only_allowed_cores_are_used_and_shared_if_too_few(machine):
    root = machine(ALTERNATING)
    assert core_groups(2, root, {3, 5, 7}) == [CoreGroup(1, (3,)), CoreGroup(1, (5, 7))]
    assert cores(core_groups(3, root, {2, 4})) == [(2,), (4,), (2,)]


@pytest.mark.parametrize(
    "files",
    [
        {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "450000 100000"},
        {
            "proc/self/cgroup": "0::/jobs/one",
            "sys/fs/cgroup/jobs/cpu.max": "400000 100000",
            "sys/fs/cgroup/jobs/one/cpu.max": "max 100000",
        },
        {
            "proc/self/cgroup": "5:memory:/x\n4:cpu,cpuacct:/docker/x",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "400000",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
        },
    ],
    ids=["container", "parent group", "version 1"],
)
def test_a_cpu_quota_shrinks_the_groups(machine, files):
    assert cores(core_groups(2, machine(files), set(range(16)))) == [(0, 1), (8, 9)]


def test_two_devices_never_share_a_physical_core_while_there_are_enough(machine):
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    root = machine({siblings.format(core): f"{core % 2},{core % 2 + 2}" for core in range(4)})
    assert cores(core_groups(2, root, set(range(4)))) == [(0,), (1,)]
    assert cores(core_groups(4, root, set(range(4)))) == [(0,), (1,), (2,), (3,)]


def test_threads_are_pinned_within_the_allowed_set_and_the_caller_is_not():
    allowed = sorted(os.sched_getaffinity(0))[-2:]
    output = processes.script(f"""
        import os
        os.sched_setaffinity(0, {allowed})
        import blockspread as bs
        before = set(os.listdir("/proc/self/task"))
        model = bs.init({{"model_type": "t5", "vocab_size": 9, "num_layers": 1}})
        model.spread_on_devices(["cpu", "cpu"])
        ours = set(os.listdir("/proc/self/task")) - before
        print(sorted(sorted(os.sched_getaffinity(int(thread))) for thread in ours))
        print(sorted(os.sched_getaffinity(0)))
    """)
    assert output.splitlines() == [str([[allowed[0]], [allowed[-1]]]), str(allowed)]
