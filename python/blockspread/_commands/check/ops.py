"""Runs every case on one device, and keeps each op's worst error in each dtype."""

import itertools
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass

from ... import _api, _core
from ..._devices.naming import DeviceName
from ...errors import DeviceError, Error
from .cases import CASES, Case, Source
from .harness import HALF_DTYPES, QUANTIZED_DTYPES, OpHarness, relative_error

TYPES = ("float32", *HALF_DTYPES)

# Rows, width, and whether rows are aligned. The first size has as few rows as decoding does. The
# last is large enough for the CPU's thread pool, for tensor cores and for split keys.
_SIZES = ((7, 72, True), (12, 19, False), (21, 67, False), (70, 128, True))
# The kernels for few rows of a quantized weight take only whole blocks of 64.
_QUANTIZED_SIZES = ((7, 320, True), *_SIZES[2:])
_FLOAT32_LIMIT = 2e-5
_HALF_UNITS = {"float32": 0.0, "float16": 2.0**-11, "bfloat16": 2.0**-8}


@dataclass
class Outcome:
    op: str
    dtype: str
    error: float | None = None  # None if nothing came out, or it was not finite
    limit: float | None = None
    failure: str | None = None


def _limit(op: str, case: Case, source: Source) -> float:
    """The error tolerance. It is higher for a GEMM if the user has allowed bfloat16 or TF32."""
    limit = _FLOAT32_LIMIT + case.roundings * _HALF_UNITS[source.activation_type]
    on_host = source.harness.gpu is None
    allowed = os.environ.get("BLOCKSPREAD_BFLOAT16" if on_host else "BLOCKSPREAD_TF32") == "1"
    if allowed and ("linear" in op or op == "head_loss"):
        limit += 8 * _HALF_UNITS["bfloat16" if on_host else "float16"]
    return limit


def _measure(device: _core.Device, gpu: int | None, op: str, dtype: str) -> Outcome | None:
    """Returns None if no operand of the op can have this dtype on this device."""
    worst = 0.0
    is_quantized = op.startswith("quantized")
    choices = (QUANTIZED_DTYPES, _QUANTIZED_SIZES) if is_quantized else ((dtype,), _SIZES)
    for weight_type, (rows, width, aligned) in itertools.product(*choices):
        source = Source(OpHarness(device, gpu, aligned), rows, width, dtype, weight_type)
        size = f"{rows} rows of {width}" + (f" with {weight_type}" if is_quantized else "")
        case = CASES[op](source)
        if dtype in HALF_DTYPES and not case.is_half_precision:
            return None
        found = source.harness.run(
            case.op or op, case.outputs, case.inputs, case.settings, *case.sequences, gap=case.gap
        )
        limit = _limit(op, case, source)
        for index, pair in enumerate(zip(found, case.expected, strict=True)):
            error, where = relative_error(*pair), f"output {index}, at {size},"
            if not math.isfinite(error):
                return Outcome(op, dtype, None, limit, f"{where} is not finite")
            if error > limit:
                failure = f"{where} is off by {error:.1e}; the limit is {limit:.1e}"
                return Outcome(op, dtype, error, limit, failure)
            worst = max(worst, error)
    return Outcome(op, dtype, worst, limit)


def run_ops(device: _core.Device, gpu: int | None) -> Iterator[Outcome]:
    """Raises if the device cannot start, or once a kernel's crash has made every call fail."""
    # The first op compiles the kernels and runs the fast paths' self-tests.
    OpHarness(device, gpu).run("convert", [(1, 1)], [[[1.0]]])
    for op in CASES:
        for dtype in TYPES:
            try:
                if outcome := _measure(device, gpu, op, dtype):
                    yield outcome
            except Error as error:
                if "too old for bfloat16" in str(error):  # a limit of the GPU, and not a fault
                    continue
                yield Outcome(op, dtype, failure=str(error))
                try:
                    device.synchronize()
                except DeviceError:
                    raise DeviceError(f"every call fails since {op}, so no later op ran") from None


def try_search(name: DeviceName) -> None:
    """Generates two tokens, because a GPU's search is self-tested in the first generation."""
    config = {"model_type": "gpt2", "n_layer": 1, "n_embd": 8, "n_head": 1, "vocab_size": 16}
    config |= {"n_positions": 4, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    with _api.init(config, seed=0).spread_on_devices([name.gpu]) as model:
        model.generate([[1]], max_new_tokens=2)
