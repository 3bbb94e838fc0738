"""Runs one op on one device, with awkward strides, and guard values round every operand."""

from dataclasses import dataclass

import numpy as np
import torch

from blockspread import _core, _exchange
from support import masks

DROPOUT = {"dropout": 0.3, "seed": 0xFEEDFACE12345678, "site": 5}
NARROW = ("float16", "bfloat16")


def _stored(values, narrow):
    """NumPy lacks bfloat16, which therefore comes as its raw bits."""
    tensor = torch.from_numpy(np.array(values, np.float32)).to(getattr(torch, narrow))
    return (tensor.view(torch.uint16) if narrow == "bfloat16" else tensor).numpy()


def rounded(values, dtype):
    """The nearest numbers that "float32", "float16" or "bfloat16" holds, in float64."""
    return torch.from_numpy(np.array(values, np.float32)).to(getattr(torch, dtype)).double().numpy()


class Matrix:
    """A matrix on the device, in the middle of guard values that no op may change.

    With `narrow`, "float16" or "bfloat16", it has that type there, and is read back as float32.
    Nothing is aligned, unless `aligned` puts the first row, and any gap's end, on 16 bytes.
    """

    def __init__(self, card, values, gap, narrow=None, aligned=False):
        self._narrow, self._guard = narrow, 40 if aligned else 37
        rows, width = values.shape
        gap += -(width + gap) % 8 if aligned and gap else 0
        self._shape, self._stride = values.shape, width + gap
        self._filler = np.nan if values.dtype.kind == "f" else -(2**30)
        whole = np.full(2 * self._guard + rows * self._stride, self._filler, values.dtype)
        self._inside(whole)[...] = values
        host = _core.wrap(_stored(whole, narrow) if narrow else whole, narrow or whole.dtype.name)
        self._whole = _exchange.copy_to(host, card)
        self.raw = self._whole.view(self._guard, values.shape, (self._stride, 1))

    def _inside(self, whole):
        return whole[self._guard : -self._guard].reshape(-1, self._stride)[:, : self._shape[1]]

    def read(self):
        whole = _exchange.to_numpy(self._whole)
        whole = whole.astype(np.float32 if self._narrow else whole.dtype)
        values = self._inside(whole).copy()
        self._inside(whole)[...] = self._filler
        np.testing.assert_array_equal(whole, np.full_like(whole, self._filler), "a guard changed")
        return values


@dataclass
class Sequences:
    """Packed tokens: the length of each sequence, and which tokens may be attended to."""

    lengths: tuple
    visible: np.ndarray | None = None
    first_sample: int = 3

    def __post_init__(self):
        self.offsets = np.cumsum([0, *self.lengths])
        self.tokens = int(self.offsets[-1])
        self.visible = np.ones(self.tokens, bool) if self.visible is None else self.visible

    def span(self, sequence):
        return slice(self.offsets[sequence], self.offsets[sequence + 1])

    def dropout(self, settings, sequence, columns, head=0):
        """The factors for one sequence's tokens."""
        key = [settings.get(name, 0) for name in DROPOUT]
        sample = self.first_sample + sequence
        rows = [
            masks.factors(*key, sample, i, columns, head) for i in range(self.lengths[sequence])
        ]
        return np.reshape(rows, (self.lengths[sequence], columns))

    def all_dropout(self, settings, columns):
        return np.concatenate(
            [self.dropout(settings, s, columns) for s in range(len(self.lengths))]
        )


class Rig:
    def __init__(self, device, card, aligned=False):
        self._device, self._card, self._aligned = device, card, aligned
        self.random = np.random.default_rng(0)

    def normal(self, *shape, scale=1.0):
        """float64 numbers that float32 holds exactly."""
        return (self.random.standard_normal(shape) * scale).astype(np.float32).astype(np.float64)

    def put(self, values, gap=3, dtype=None):
        if values is None or isinstance(values, Matrix):
            return values
        values = np.asarray(values)
        narrow, dtype = (dtype, None) if dtype in NARROW else (None, dtype)
        values = values.astype(dtype or (np.float32 if values.dtype.kind == "f" else np.int32))
        values, gap = (values[:, None], 0) if values.ndim == 1 else (values, gap)
        return Matrix(self._card, values, gap, narrow, self._aligned)

    def _describe(self, sequences):
        count = len(sequences.lengths)
        parts = [sequences.visible[sequences.span(s)] for s in range(count)]
        first_visible = [np.append(part, True).argmax() for part in parts]
        owner = np.repeat(np.arange(count), sequences.lengths)
        columns = (sequences.offsets, first_visible, owner, sequences.visible)
        return (max(sequences.lengths), sequences.first_sample, *(self.put(c).raw for c in columns))

    def run(self, op, outputs, inputs, settings=None, *sequences, gap=3):
        """Outputs are given as their first contents, or as a shape. Returns their last contents."""
        outputs = [
            self.put(np.full(o, np.nan) if isinstance(o, tuple) else o, gap) for o in outputs
        ]
        inputs = [self.put(values, gap) for values in inputs]
        unchanged = [(m, m.read()) for m in inputs if m is not None and m not in outputs]
        raws = [tuple(None if m is None else m.raw for m in side) for side in (outputs, inputs)]
        self._device.run(op, *raws, settings or {}, *map(self._describe, sequences))
        for matrix, before in unchanged:
            np.testing.assert_array_equal(matrix.read(), before, "an input changed")
        return [None if matrix is None else matrix.read() for matrix in outputs]


def assert_close(found, expected, tolerance=2e-5):
    """Every element, to a share of the largest."""
    expected = np.reshape(expected, found.shape)
    limit = tolerance * max(np.abs(expected).max(), 1e-2)
    np.testing.assert_allclose(found, expected, rtol=0, atol=limit, equal_nan=False)
