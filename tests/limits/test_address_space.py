"""Under `ulimit -v` or `ulimit -d`, a model runs or raises. The BLAS never ends the process."""

import pytest

from support import processes

# The BLAS is loaded once in a process, so each limit gets a child that has not loaded it yet.
# `spare` is in KiB.
SWEEP = """
    import os, resource
    import numpy as np, numpy.random
    import blockspread as bs

    def attempt(spare):
        pages = int(open("/proc/self/statm").read().split()[{field}])
        limit = pages * resource.getpagesize() + (spare << 10)
        resource.setrlimit(resource.{limit}, (limit, limit))
        config = dict(model_type="gpt2", n_layer=2, n_embd=128, n_head=4, vocab_size=300)
        ids = np.ones((4, 128), int)
        try:
            model = bs.init(config).spread_on_devices(["cpu", "cpu"], device_map="even")
            model.forward_backward(ids, labels=ids)
        except (MemoryError, ImportError, bs.Error):
            return 10
        return 11

    def outcome(spare):
        if (child := os.fork()) == 0:
            os._exit(attempt(spare))
        print(code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        return code

    coarse = range(10 << 10, 300 << 10, 15 << 10)
    enough = min(spare for spare in coarse if outcome(spare) == 11)
    # Just under that, the model fits but a thread's 140 KiB of storage in OpenBLAS may not.
    for spare in [*range(enough - coarse.step, enough, 128), 2000 << 10]:
        outcome(spare)
"""


@pytest.mark.slow
@pytest.mark.unsanitized
@pytest.mark.parametrize(("limit", "field"), [("RLIMIT_AS", 0), ("RLIMIT_DATA", 5)])
def test_every_limit_ends_in_a_result_or_an_exception(limit, field):
    code = SWEEP.format(limit=limit, field=field)
    outcomes = processes.script(code, BLOCKSPREAD_BLAS="openblas", **processes.NO_GPUS).split()
    assert (outcomes[0], outcomes[-1], set(outcomes)) == ("10", "11", {"10", "11"})
