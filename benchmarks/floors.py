"""The machine's best rates, and the least time that they allow a workload."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

import blockspread as bs

_TINY = {"model_type": "gpt2", "n_layer": 1, "n_embd": 8, "n_head": 1, "vocab_size": 8}


class Rates(NamedTuple):
    """Of all the cores together, each second."""

    flops: float
    bytes_read: float


def _best_seconds(work: Callable[[], object]) -> float:
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def _numpy_rates() -> Rates:
    left, right, result = np.ones((3, 2048, 2048), np.float32)
    matrix = np.ones((1 << 17, 1024), np.float32)  # more than any cache holds
    rates = Rates(
        2 * len(left) ** 3 / _best_seconds(functools.partial(np.matmul, left, right, result)),
        matrix.nbytes / _best_seconds(functools.partial(np.matmul, matrix, matrix[0])),
    )
    time.sleep(0.2)  # its BLAS's threads spin for a while, and would slow what comes next
    return rates


def _own_rates() -> Rates:
    with bs.init(_TINY).spread_on_devices(["cpu"], bfloat16_matmuls=False) as model:
        with bs.trace(ops=True) as trace:
            model.forward([[1]])
        return Rates(*trace.peaks["cpu:0"])


def measure_rates() -> Rates:
    """The better of NumPy's and our own kernels' rates, in float32."""
    return Rates(*map(max, _numpy_rates(), _own_rates()))


def floor_seconds(rates: Sequence[Rates], flops: float, bytes_read: float = 0) -> float:
    """The least time that the arithmetic or the reads can take, as the median over some rounds."""
    return statistics.median(
        max(flops / each.flops, bytes_read / each.bytes_read) for each in rates
    )
