"""The kernels for quantized weights: which one runs, its edges in every type, and its self-test.

tests/backends/test_quantized_weights.py has what every back end must do in float32.
"""

import os

import numpy as np
import pytest

from backends.cuda.harness import BFLOAT16, FLOAT16, Module
from backends.test_16_bit_activations import assert_rounded, blank, draw
from blockspread import _core
from blockspread._commands.check import references
from blockspread._devices import exchange, opening
from support import processes
from support.harness import HALF_DTYPES, OpHarness, rounded

KERNELS = ("few_row_quantized", "dequantize", "tensor_grouped", "grouped")
ON_SM_75 = os.environ.get("SIMULATED_CUDA_ARCHITECTURE") == "75"
EACH_LAYOUT = pytest.mark.parametrize("weight_type", ["nf4", "int8"])
EVERY_TYPE = pytest.mark.parametrize("dtype", ["float32", *HALF_DTYPES])
SCALE = {"scale": 0.5}


@pytest.fixture
def harness():
    return OpHarness(opening.shared_device(0, for_ops=True), 0, aligned=True)


def assert_product(found, product, weight, dtype, out_type=None):
    """Each element is `product` of the weight, either rounded to the activations' type or not."""
    exact, coarse = product(weight.values), product(rounded(weight.values, dtype))
    is_nearer = np.abs(found - exact) < np.abs(found - coarse)
    assert_rounded(found, np.where(is_nearer, exact, coarse), out_type or dtype)


def check_linear(harness, weight, dtype, rows):
    outer, inner = weight.values.shape
    x, stored = draw(harness, dtype, (rows, inner))
    bias = rounded(harness.normal(1, outer), dtype)
    (y,) = harness.run("linear", [(rows, outer)], [stored, weight, bias], SCALE)
    assert_product(y, lambda w: x @ w.T / 2 + bias, weight, dtype, "float32")
    before, y = draw(harness, dtype, (rows, outer))
    (y,) = harness.run("linear", [y], [stored, weight], {"adds": True, **SCALE})
    assert_product(y, lambda w: x @ w.T / 2 + before, weight, dtype)


def check_backward(harness, weight, dtype, rows):
    outer, inner = weight.values.shape
    (dy, stored), dx = draw(harness, dtype, (rows, outer)), blank(harness, dtype, (rows, inner))
    (dx,) = harness.run("linear_backward_input", [dx], [stored, weight], SCALE)
    assert_product(dx, lambda w: dy @ w / 2, weight, dtype)


def check_experts(harness, weight, dtype, counts):
    offsets, outer = np.cumsum([0, *counts]), len(weight.values) // len(counts)
    x, stored_x = draw(harness, dtype, (sum(counts), weight.values.shape[1]))
    dy, stored_dy = draw(harness, dtype, (sum(counts), outer))
    for index, (op, stored, like) in enumerate(
        [("grouped_linear", stored_x, dy), ("grouped_linear_backward_input", stored_dy, x)]
    ):

        def product(w, index=index):
            return references.grouped_linear(x, w, dy, offsets)[index] / 2

        outputs = [blank(harness, dtype, like.shape)]
        (found,) = harness.run(op, outputs, [stored, weight, offsets], SCALE)
        assert_product(found, product, weight, dtype)


def count_launches(simulator, check, *arguments):
    check(*arguments)  # the first call also runs the self-tests
    before = [simulator.launch_count(f"bs_{kernel}") for kernel in KERNELS]
    check(*arguments)
    return tuple(np.subtract([simulator.launch_count(f"bs_{each}") for each in KERNELS], before))


@EACH_LAYOUT
@EVERY_TYPE
@pytest.mark.parametrize(
    ("rows", "inner", "outer"),
    [
        pytest.param(1, 64, 1, id="one chunk"),
        pytest.param(1, 4416, 17, id="steps for each warp"),
        pytest.param(15, 576, 41, id="tiles in each direction"),
        pytest.param(33, 200, 24, id="a panel"),
        pytest.param(3, 67, 9, id="a ragged panel"),
    ],
)
def test_dense_gemms(harness, weight_type, dtype, rows, inner, outer):
    weight = harness.quantized(weight_type, outer, inner)
    check_linear(harness, weight, dtype, rows)
    check_backward(harness, weight, dtype, rows)


@EACH_LAYOUT
@EVERY_TYPE
@pytest.mark.parametrize(
    ("counts", "inner", "outer"),
    [
        pytest.param((0, 129, 17), 192, 136, id="tiles in each direction"),
        pytest.param((0, 9, 0, 2, 1), 320, 24, id="few rows"),
        pytest.param((20, 0, 3), 136, 8, id="ragged"),
    ],
)
def test_grouped_gemms(harness, weight_type, dtype, counts, inner, outer):
    weight = harness.quantized(weight_type, len(counts) * outer, inner)
    check_experts(harness, weight, dtype, counts)


@EACH_LAYOUT
@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("width", [19, 72, 320])
def test_embed_rounds_once(harness, weight_type, dtype, width):
    embedding, ids = harness.quantized(weight_type, 11, width), np.arange(11)[::-1]
    (y,) = harness.run("embed", [blank(harness, dtype, (11, width))], [embedding, ids], SCALE)
    np.testing.assert_array_equal(y, rounded(embedding.values[ids] / 2, dtype))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_nan_stays_in_its_row(harness, dtype):
    x, weight = harness.normal(3, 64), harness.quantized("fp4", 5, 64)
    x[2, 63] = np.nan
    (y,) = harness.run("linear", [(3, 5)], [harness.put(x, dtype=dtype), weight], SCALE)
    assert np.isnan(y[2]).all()
    assert np.isfinite(y[:2]).all()


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("dtype", "outer", "inner"),
    [
        pytest.param("float32", 2050, 4104, id="columns"),
        pytest.param("bfloat16", 32800, 520, id="sums kept in float32"),
        pytest.param("float32", 16400, 520, id="sums kept in dx"),
    ],
)
def test_a_weight_of_over_32_mib_is_decoded_in_two_panels(harness, simulator, dtype, outer, inner):
    """Its rows repeat, which is quick to make, but at a period that divides neither panel."""
    weight, rows = harness.quantized("nf4", 97, inner), np.arange(outer) % 97
    packed, values = exchange.to_numpy(weight.raw[0])[rows], rounded(weight.values, dtype)
    weight.raw = exchange.copy_to(_core.wrap(packed, "uint8"), 0), "nf4", inner
    before = simulator.launch_count("bs_dequantize")

    (x, stored), bias = draw(harness, dtype, (1, inner)), harness.normal(1, outer)
    (y,) = harness.run("linear", [(1, outer)], [stored, weight, bias], SCALE)
    assert_rounded(y, (x @ values.T)[:, rows] / 2 + bias, "float32")
    (dy, stored), dx = draw(harness, dtype, y.shape), blank(harness, dtype, x.shape)
    (dx,) = harness.run("linear_backward_input", [dx], [stored, weight], SCALE)
    assert_rounded(dx[0], np.bincount(rows, dy[0]) @ values / 2, dtype)
    assert simulator.launch_count("bs_dequantize") - before == 4


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("dtype", "rows", "inner", "is_fused"),
    [
        ("float16", 32, 64, True),
        ("float16", 33, 64, False),
        ("bfloat16", 17, 64, not ON_SM_75),
        ("float32", 16, 64, True),
        ("float32", 17, 64, False),
        ("float32", 1, 96, False),
    ],
)
def test_the_choice_of_dense_kernel(harness, simulator, dtype, rows, inner, is_fused):
    weight = harness.quantized("nf4", 8, inner)
    launches = count_launches(simulator, check_linear, harness, weight, dtype, rows)
    assert launches == ((2, 0, 0, 0) if is_fused else (0, 2, 0, 0))


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("dtype", "counts", "inner", "launches"),
    [
        ("float16", (5, 3), 64, (1, 0, 1, 0)),
        ("float16", (5, 4), 64, (0, 0, 2, 0)),
        ("float16", (5, 3), 72, (0, 0, 0, 2)),
        ("float32", (5, 3), 64, (1, 0, 0, 1)),
    ],
)
def test_the_choice_of_grouped_kernel(harness, simulator, dtype, counts, inner, launches):
    weight = harness.quantized("int8", 16, inner)
    assert count_launches(simulator, check_experts, harness, weight, dtype, counts) == launches


@pytest.mark.simulated
def test_the_switches_leave_only_the_plain_kernels(new_harness, simulator):
    harness = new_harness(QUANTIZED="plain", EXPERTS="plain")
    given = harness, harness.quantized("nf4", 16, 64), "float16"
    assert count_launches(simulator, check_linear, *given, 1) == (0, 2, 0, 0)
    assert count_launches(simulator, check_experts, *given, (1, 1)) == (0, 0, 0, 2)


@pytest.mark.parametrize(
    ("switch", "kernel", "reason"),
    [
        ("QUANTIZED", None, None),
        ("QUANTIZED", "few_row_quantized", "0 of linear, in float16"),
        ("EXPERTS", None, None),
        ("EXPERTS", "few_row_quantized", "0 of grouped_linear, in float16"),
        ("EXPERTS", "tensor_grouped_linear_backward_input", "0 of grouped_linear_backward_input"),
    ],
)
def test_only_a_faulty_kernel_leaves_a_notice(
    start_backend, private_cuda, monkeypatch, switch, kernel, reason
):
    monkeypatch.delenv(f"BLOCKSPREAD_{switch}")
    if kernel:
        private_cuda.break_kernels(f"bs_{kernel}", "skipped")
    backend = start_backend()
    context = backend.open(0)
    grouped = switch == "EXPERTS"
    modules = [Module("dequantize")]
    if grouped:
        tensor = Module("tensor_grouped_gemm", head_size=64, tile=256, type=BFLOAT16, quantized=1)
        modules = [Module("grouped_gemm", quantized=1), tensor]
    few_row = Module("few_row_quantized", type=FLOAT16, quantized=1, grouped=grouped)
    backend.prepare(context, few_row, *modules)
    backend.close(context)
    notices = backend.take_notices()
    assert len(notices) == bool(kernel)
    assert all(reason in each and f"BLOCKSPREAD_{switch}=plain" in each for each in notices)


@pytest.mark.simulated
@pytest.mark.unsanitized
def test_sm_75(request):
    """It has other instructions, and keeps one row off its tensor cores. It needs a new process."""
    result = processes.rerun_on_sm_75(request, "dense and float16 and not bfloat16")
    assert result.returncode == 0, result.stdout
