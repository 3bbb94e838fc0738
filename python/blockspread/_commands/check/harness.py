"""Runs one op on one device, with awkward strides and guard values around every operand."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ... import _core
from ..._devices import exchange
from ...errors import DeviceError
from . import masks

Array = NDArray[Any]
Settings = dict[str, Any]

DROPOUT: Settings = {"dropout": 0.3, "seed": 0xFEEDFACE12345678, "site": 5}
HALF_DTYPES = ("float16", "bfloat16")
QUANTIZED_DTYPES = ("nf4", "fp4", "int8")


def _stored(values: ArrayLike, dtype: str) -> Array:
    """Rounds without the core's help. NumPy lacks bfloat16, which is returned as raw bits."""
    singles = np.array(values, np.float32)
    if dtype != "bfloat16":
        with np.errstate(over="ignore", invalid="ignore"):
            return singles.astype(dtype)
    bits = singles.view(np.uint32).astype(np.int64)
    nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(singles), 0x7FC0, nearest).astype(np.uint16)


def rounded(values: ArrayLike, dtype: str) -> Array:
    """The nearest numbers that "float32", "float16" or "bfloat16" holds, in float64."""
    stored = _stored(values, dtype)
    if dtype == "bfloat16":
        stored = (stored.astype(np.uint32) << np.uint32(16)).view(np.float32)
    return stored.astype(np.float64)


class Matrix:
    """A matrix on the device, in the middle of guard values that no op may change.

    With `half_dtype` ("float16" or "bfloat16"), it is stored in that dtype and read back as
    float32. Nothing is aligned unless `aligned` is set, which puts the first row and the end of any
    gap on a 16-byte boundary.
    """

    def __init__(
        self, gpu: int | None, values: Array, gap: int, half_dtype: str | None, aligned: bool
    ) -> None:
        self.half_dtype, self._guard = half_dtype, 40 if aligned else 37
        rows, width = values.shape
        gap += -(width + gap) % 8 if aligned and gap else 0
        self._width, self._stride = width, width + gap
        self._filler = np.nan if values.dtype.kind == "f" else -(2**30)
        whole = np.full(2 * self._guard + rows * self._stride, self._filler, values.dtype)
        self._inside(whole)[...] = values
        host = _core.wrap(
            _stored(whole, half_dtype) if half_dtype else whole, half_dtype or whole.dtype.name
        )
        self._whole = exchange.copy_to(host, gpu)
        self.raw = self._whole.view(self._guard, values.shape, (self._stride, 1))

    def _inside(self, whole: Array) -> Array:
        return whole[self._guard : -self._guard].reshape(-1, self._stride)[:, : self._width]

    def read(self) -> Array:
        whole = exchange.to_numpy(self._whole)
        whole = whole.astype(np.float32 if self.half_dtype else whole.dtype)
        values = self._inside(whole).copy()
        self._inside(whole)[...] = self._filler
        if not np.array_equal(whole, np.full_like(whole, self._filler), equal_nan=True):
            raise DeviceError("the op wrote outside an operand")
        return values


class QuantizedMatrix:
    """A weight on the device in "nf4", "fp4" or "int8". `values` are what it decodes to."""

    def __init__(self, gpu: int | None, values: Array, dtype: str) -> None:
        floats, width = _core.wrap(np.array(values, np.float32), "float32"), values.shape[1]
        packed = _core.pack(_core.quantize(floats, dtype, width, "float32"))
        self.values = _core.dequantize(packed, dtype, width).astype(np.float64)
        self.raw = exchange.copy_to(_core.wrap(packed, "uint8"), gpu), dtype, width


class Sequences:
    """Packed tokens: the length of each sequence, and which tokens may be attended to."""

    def __init__(self, lengths: Sequence[int], first_sample: int = 3) -> None:
        self.lengths, self.first_sample = lengths, first_sample
        self.offsets = np.cumsum([0, *lengths])
        self.tokens = int(self.offsets[-1])
        self.visible = np.ones(self.tokens, bool)

    def span(self, sequence: int) -> slice:
        return slice(self.offsets[sequence], self.offsets[sequence + 1])

    def dropout(self, settings: Settings, sequence: int, columns: int, head: int = 0) -> Array:
        """The dropout multipliers for one sequence's tokens."""
        rate, seed, site = (settings.get(name, 0) for name in DROPOUT)
        sample, length = self.first_sample + sequence, self.lengths[sequence]
        rows = [masks.factors(rate, seed, site, sample, i, columns, head) for i in range(length)]
        return np.reshape(rows, (length, columns))

    def all_dropout(self, settings: Settings, columns: int) -> Array:
        return np.concatenate(
            [self.dropout(settings, s, columns) for s in range(len(self.lengths))]
        )


def split_in_sequences(rows: int) -> Sequences:
    return Sequences((rows // 3, 0, rows - rows // 3))


class OpHarness:
    def __init__(self, device: _core.Device, gpu: int | None, aligned: bool = False) -> None:
        self._device, self.gpu, self._aligned = device, gpu, aligned
        self.random = np.random.default_rng(0)

    def normal(self, *shape: int, scale: float = 1.0) -> Array:
        """float64 numbers that float32 holds exactly."""
        return rounded(self.random.standard_normal(shape) * scale, "float32")

    def quantized(self, dtype: str, rows: int, width: int) -> QuantizedMatrix:
        """A random weight, whose rows differ in size."""
        sizes = self.random.uniform(0.5, 2, (rows, 1))
        return QuantizedMatrix(self.gpu, self.normal(rows, width) * sizes, dtype)

    def put(self, values: Any, gap: int = 3, dtype: Any = None) -> Any:
        """Copies values to a `Matrix`, by default of float32 or int32.

        None stays None, and a vector becomes a column.
        """
        if values is None or isinstance(values, Matrix | QuantizedMatrix):
            return values
        values = np.asarray(values)
        half_dtype, dtype = (dtype, None) if dtype in HALF_DTYPES else (None, dtype)
        values = values.astype(dtype or (np.float32 if values.dtype.kind == "f" else np.int32))
        values, gap = (values[:, None], 0) if values.ndim == 1 else (values, gap)
        return Matrix(self.gpu, values, gap, half_dtype, self._aligned)

    def _describe(self, sequences: Sequences) -> Any:
        count = len(sequences.lengths)
        parts = [sequences.visible[sequences.span(s)] for s in range(count)]
        first_visible = [np.append(part, True).argmax() for part in parts]
        owner = np.repeat(np.arange(count), sequences.lengths)
        columns = (sequences.offsets, first_visible, owner, sequences.visible)
        return (max(sequences.lengths), sequences.first_sample, *(self.put(c).raw for c in columns))

    def run(
        self,
        op: str,
        outputs: Sequence[Any],
        inputs: Sequence[Any],
        settings: Settings | None = None,
        *sequences: Sequences,
        gap: int = 3,
    ) -> list[Any]:
        """Runs the op and returns its outputs.

        Each output is given as initial values or a shape.
        """
        outputs = [
            self.put(np.full(o, np.nan) if isinstance(o, tuple) else o, gap) for o in outputs
        ]
        inputs = [self.put(values, gap) for values in inputs]
        unchanged = [(m, m.read()) for m in inputs if isinstance(m, Matrix) and m not in outputs]
        out, given = (tuple(m and m.raw for m in side) for side in (outputs, inputs))
        self._device.run(op, out, given, settings or {}, *map(self._describe, sequences))
        if not all(np.array_equal(m.read(), before, equal_nan=True) for m, before in unchanged):
            raise DeviceError("the op changed an input")
        return [matrix and matrix.read() for matrix in outputs]


def relative_error(found: Array, expected: ArrayLike) -> float:
    """The largest difference, as a share of the largest element. A NaN makes it NaN."""
    expected = np.reshape(expected, found.shape)
    return float(np.abs(found - expected).max() / max(np.abs(expected).max(), 1e-2))
