"""Elements beyond index 2³¹ are reached, touching few pages. See also test_whole_tensors.py."""

import io
import os
import pickle
import threading
import types

import numpy as np
import pytest
import torch

import blockspread as bs
from blockspread import _core
from blockspread._commands.check.harness import Matrix
from blockspread._devices import exchange, opening
from blockspread._distributed import world
from blockspread._io.pytorch_file import open_pytorch
from blockspread._io.safetensors_file import open_safetensors
from support import sparse
from support.harness import HALF_DTYPES, OpHarness, Sequences, assert_close

pytestmark = pytest.mark.unsanitized


class FarMatrix(Matrix):
    """Its rows lie so far apart that the last starts beyond element 2³²."""

    def __init__(self, gpu, values, dtype):
        self.half_dtype = dtype if dtype in HALF_DTYPES else None
        self._host_dtype = "i4" if dtype == "int32" else "f4"
        near = Matrix(None, values.astype(self._host_dtype), 0, self.half_dtype, False).raw
        rows, width = self._shape = values.shape
        stride = -(-(2**32) // (rows - 1) // 8) * 8 + 8
        self._device = None if gpu is None else opening.shared_device(gpu)
        if gpu is None:
            whole = _core.wrap(sparse.zeros(rows * stride, near.array().dtype), dtype)
        else:
            whole = self._device.empty([rows * stride], dtype)
        self.raw = whole.view(0, (rows, width), (stride, 1))
        self._rows = [whole.view(row * stride, [width], [1]) for row in range(rows)]
        for row, target in enumerate(self._rows):
            _core.copy(target, self._device, near.view(row * width, [width], [1]), None, False)

    def read(self):
        return np.array([exchange.to_numpy(row) for row in self._rows], self._host_dtype)


class FarOpHarness(OpHarness):
    def put(self, values, gap=3, dtype=None):
        if isinstance(values, np.ndarray) and values.ndim == 2 and len(values) > 3:
            return FarMatrix(
                self.gpu, values, dtype or ("int32" if values.dtype.kind == "i" else "float32")
            )
        return super().put(values, gap, dtype)


def run_experts(harness, x, dy):
    """One expert has a few rows, and the other has enough for the packed kernels."""
    (tokens, width), scale = x.shape, {"scale": 1}
    weight, offsets = harness.normal(2 * width, width), np.array([0, 2, tokens])
    found = harness.run("grouped_linear", [x.shape], [x, weight, offsets], scale)
    found += harness.run("grouped_linear_backward_input", [x.shape], [dy, weight, offsets], scale)
    found += harness.run("grouped_linear_backward_weight", [weight], [dy, x, offsets], scale)

    integers = (np.full(shape, -1) for shape in [(tokens, 2), 2 * tokens, width + 1])
    gates, rows, *_ = routing = harness.run("route", [(tokens, 2), *integers], [x])
    found += routing + harness.run("route_backward", [x.shape], [dy[:, :2], x])
    counted, one = np.ones(tokens, int), {"active_experts": 1}
    found += harness.run("expert_load", [x.shape] * 2, [x, counted], one)
    pairs = weight[: 2 * tokens]
    found += harness.run("gather", [x.shape], [pairs, rows, gates])
    return found + harness.run(
        "gather_backward", [pairs.shape, gates.shape], [dy, pairs, rows, gates]
    )


def run_every_op(harness):
    """Runs every op that takes strided rows. GEMMs run both thin and large enough to be packed."""
    found, tokens = [], 20
    x, y, z, weight = harness.normal(4, tokens, 32)
    ids, sequences = np.arange(tokens)[::-1], Sequences((tokens - 3, 3))
    for dtype in ("float32", "bfloat16"):
        stored = harness.put(weight, dtype=dtype)
        found += harness.run("embed", [x.shape], [stored, ids], {"scale": 1})
        found += harness.run("convert", [harness.put(0 * x, dtype=dtype)], [x])
        for rows in (1, 4, tokens):
            found += harness.run("linear", [(rows, tokens)], [x[:rows], stored], {"scale": 1})
            dy = y[:rows, :tokens]
            found += harness.run("linear_backward_input", [(rows, 32)], [dy, stored], {"scale": 1})
    found += harness.run(
        "linear_backward_weight", [z, x[:1, :tokens]], [y[:, :tokens], x], {"scale": 1}
    )
    found += run_experts(harness, x, y)
    found += harness.run("embed_backward", [z], [x, ids, ids], {"scale": 1})
    found += harness.run("norm", [x.shape], [x, y[:1], z[:1]], {"centered": True})
    found += harness.run("norm_backward", [x.shape, y[:1]], [y, x, z[:1], z])
    by_head, weights = {"heads": 2, "key_heads": 1}, [y[:1, :8], z[:1, :8]]
    found += harness.run("qk_norm", [x.shape], [x, *weights], by_head)
    found += harness.run("qk_norm_backward", [x.shape, *weights], [y, x, *weights], by_head)
    found += harness.run("scale", [x.shape], [x], {"scale": 2})
    found += harness.run("regroup", [x.shape], [x], {"heads": 2, "head_size": 8})
    found += harness.run("activate", [x.shape], [x, y], {"activation": 3})
    found += harness.run("activate_backward", [x.shape, x.shape], [z, x, y], {"activation": 3})
    found += harness.run("dropout_add", [x.shape], [x, y], {"dropout": 0.3}, sequences)
    found += harness.run(
        "rotary", [x.shape], [x, ids, y[0, :4]], {"heads": 2, "head_size": 12, "scale": 1}
    )
    loss = {"scale": 1, "gradient_scale": 1}
    found += harness.run("cross_entropy", [(tokens, 1), x.shape], [x, ids], loss)
    found += harness.run("target_loss", [(tokens, 1), x.shape], [x, ids, None, y], loss)
    found += harness.run("head_loss", [(tokens, 1), x.shape, z], [x, weight, None, ids], loss)
    heads = {"heads": 2, "scale": 0.3}, sequences, sequences
    mixed = harness.run("attention", [x.shape, (tokens, 2)], [x, y, z], *heads)
    inputs = [x, y, z, None, None, *mixed, weight]
    found += mixed + harness.run("attention_backward", [x.shape] * 3, inputs, *heads)
    found += harness.run("cache_write", [z], [x, ids])
    cached = heads[0], Sequences((1, 1)), sequences
    return found + harness.run("cached_attention", [(2, 16)], [x[:2, :16], y, ids], *cached)


@pytest.mark.parametrize(
    "back_end", [*_core.instruction_sets(), pytest.param("cuda", marks=pytest.mark.simulated)]
)
def test_ops_on_rows_that_lie_far_apart(simulator, back_end):
    gpu = 0 if back_end == "cuda" else None
    device = opening.shared_device(gpu, for_ops=True)
    if gpu is None:
        _core.choose_instruction_set(back_end, False)
        device = _core.Device("cpu", _core.DeviceKind.CPU, -1, (min(os.sched_getaffinity(0)),) * 2)
    else:
        simulator.limit_memory(gpu, 2**40)
    near, far = run_every_op(OpHarness(device, gpu)), run_every_op(FarOpHarness(device, gpu))
    for expected, found in zip(near, far, strict=True):
        assert_close(found, expected)


@pytest.mark.parametrize("gpu", [None, pytest.param(0, marks=pytest.mark.simulated)])
@pytest.mark.parametrize("dtype", ["nf4", "int8"])
def test_quantized_rows_that_start_beyond_4_gib(simulator, gpu, dtype):
    """The last rows are looked up, and are then the weight of the only expert that has tokens."""
    device, outer, width = opening.shared_device(gpu, for_ops=True), 256, 2048
    if gpu is not None:
        simulator.limit_memory(gpu, 2**40)
    harness = OpHarness(device, gpu, aligned=True)
    weight = harness.quantized(dtype, outer, width)
    last, row_bytes = weight.raw[0], weight.raw[0].shape[1]
    experts = 2**32 // (outer * row_bytes) + 2
    rows = experts * outer
    whole = device.empty([rows * row_bytes], "uint8")
    end = whole.view((rows - outer) * row_bytes, last.shape, (row_bytes, 1))
    exchange.copy_into(end, last)
    weight.raw = whole.view(0, (rows, row_bytes), (row_bytes, 1)), dtype, width

    scale, x, dy = {"scale": 1}, harness.normal(1, width), harness.normal(1, outer)
    (y,) = harness.run("embed", [x.shape], [weight, [rows - 1]], scale)
    np.testing.assert_array_equal(y, weight.values[-1:])
    offsets = np.arange(experts + 1) // experts
    (y,) = harness.run("grouped_linear", [dy.shape], [x, weight, offsets], scale)
    assert_close(y, x @ weight.values.T)
    (dx,) = harness.run("grouped_linear_backward_input", [x.shape], [dy, weight, offsets], scale)
    assert_close(dx, dy @ weight.values)


def assert_ends_with_last_rows(stored):
    assert stored.shape == (sparse.VOCAB_SIZE, sparse.WIDTH)
    (piece,) = stored.pieces(sparse.VOCAB_SIZE - 8)
    np.testing.assert_array_equal(piece.reshape(8, -1), sparse.last_rows())


def test_the_end_of_a_safetensors_file(tmp_path):
    path = sparse.write_embedding(tmp_path / "model.safetensors")
    stored = open_safetensors(path)[sparse.EMBEDDING]
    path.unlink()
    assert_ends_with_last_rows(stored)


def test_the_end_of_a_bin(tmp_path):
    """The file is a small embedding's, with its sizes changed and a hole before its rows."""
    rows, saved, path = 12345, io.BytesIO(), tmp_path / "pytorch_model.bin"
    embedding = torch.zeros(rows, sparse.WIDTH, dtype=torch.bfloat16)
    embedding[-8:] = torch.from_numpy(sparse.last_rows())
    torch.save({"a": embedding}, saved, _use_new_zipfile_serialization=False)
    start, count = saved.getvalue()[: -8 - 2 * embedding.numel()], sparse.VOCAB_SIZE * sparse.WIDTH
    for old, new in [(embedding.numel(), count), (rows, sparse.VOCAB_SIZE)]:
        start = start.replace(pickle.dumps(old, 2)[2:-1], pickle.dumps(new, 2)[2:-1])
    with path.open("wb") as file:
        file.write(start + count.to_bytes(8, "little"))
        file.seek(2**32, 1)
        file.write(saved.getvalue()[-16 * sparse.WIDTH :])
    stored = open_pytorch(path)["a"]
    path.unlink()
    assert_ends_with_last_rows(stored)


def test_dlpack_in_and_out():
    array = sparse.zeros(2**32 + 2, np.uint8)
    array[[1, -1]] = 7, 9
    assert bs.transfer(torch.from_numpy(array)[1 :: 2**32], "cpu").tolist() == [7, 9]
    whole = _core.from_capsule(array.__dlpack__())
    assert (whole.shape, whole.array()[-1]) == (array.shape, 9)

    ours = opening.shared_device(None).empty([2**31 + 1], "uint8")
    ours.array()[-1] = 5
    exported = torch.from_dlpack(bs.Tensor(ours, "cpu:0"))
    assert (exported.shape, exported[-1]) == (ours.shape, 5)


@pytest.mark.simulated
def test_a_model_holds_plans_and_looks_up_its_last_rows():
    config = {"model_type": "t5", "d_model": sparse.WIDTH, "d_ff": 8, "d_kv": 4, "num_layers": 1}
    options = {"task": "encoder", "dtype": "bfloat16"}
    states = []
    for vocab_size in (8, sparse.VOCAB_SIZE):
        config["vocab_size"] = vocab_size
        with sparse.spread_with_last_rows(config, "shared.weight", [0], **options) as model:
            states.append(model([[vocab_size - 1, vocab_size - 8]]).last_hidden_state.numpy())
            planned = model.plan.memory["cuda:0"]["weights"]
            # The rest of the model is small, and a GPU rounds the embedding up to pages of 2 MiB.
    assert 0 < planned - 2 * vocab_size * sparse.WIDTH < 3 * 2**20
    np.testing.assert_array_equal(*states)


def test_a_mesh_joins_a_tensor_in_pieces_that_mpi_3_can_count():
    size, covered = 2**31 + 5, [[], []]
    array = sparse.zeros(size, np.float32)

    def gather(in_place, message):
        window, counts, starts, _ = message
        first = (window.ctypes.data - array.ctypes.data) // 4
        for spans, start, count in zip(covered, starts, counts, strict=True):
            assert 0 <= start <= start + count <= len(window) < 2**31
            spans += [(first + start, first + start + count)] * bool(count)

    fake = object.__new__(world.World)
    fake.mpi = types.SimpleNamespace(FLOAT=None, IN_PLACE=None)
    fake.comm, fake.calling_mpi = (
        types.SimpleNamespace(Iallgatherv=gather),
        threading.Lock(),
    )
    fake._wait = lambda request, what: None
    fake.gather_shards(array, [(0, 2**30 + 1), (2**30 + 1, 2**30 + 4)], only_first=False)
    edges = [edge for spans in covered for span in spans for edge in span]
    assert (edges[0], covered[1][0][0], edges[-1]) == (0, 2**30 + 1, size)
    assert edges[1:-1:2] == edges[2::2]
