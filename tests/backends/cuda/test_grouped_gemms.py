"""The grouped GEMMs' three kernels: which one runs, its edges, and its self-test."""

import os

import numpy as np
import pytest

from backends.cuda.harness import BFLOAT16, FLOAT16, Module
from backends.test_16_bit_activations import assert_rounded, blank, draw
from blockspread._commands.check import references
from blockspread._devices import opening
from support import processes
from support.harness import OpHarness, assert_close, rounded

KERNELS = ("few_row_linear", "tensor_grouped", "grouped")
ON_SM_75 = os.environ.get("SIMULATED_CUDA_ARCHITECTURE") == "75"


@pytest.fixture
def harness():
    return OpHarness(opening.shared_device(0, for_ops=True), 0, aligned=True)


def check(harness, counts, inner, outer, dtype, weight_type=None):
    """Runs the three GEMMs. The weights of an expert without rows are NaN."""
    offsets, scale = np.cumsum([0, *counts]), {"scale": 0.5}
    x, stored_x = draw(harness, dtype, (sum(counts), inner))
    dy, stored_dy = draw(harness, dtype, (sum(counts), outer))
    weight = rounded(harness.normal(len(counts) * outer, inner), weight_type or dtype)
    unused = np.repeat(np.equal(counts, 0), outer)[:, None]
    stored = harness.put(np.where(unused, np.nan, weight), dtype=weight_type or dtype)
    y, dx, d_weight = references.grouped_linear(x, rounded(weight, dtype), dy, offsets)

    outputs, inputs = [harness.put(dy, dtype=dtype)], [stored_x, stored, offsets]
    (found,) = harness.run("grouped_linear", outputs, inputs, {"adds": True, **scale})
    assert_rounded(found, dy + y / 2, dtype)
    outputs, inputs = [blank(harness, dtype, x.shape)], [stored_dy, stored, offsets]
    (found,) = harness.run("grouped_linear_backward_input", outputs, inputs, scale)
    assert_rounded(found, dx / 2, dtype)
    inputs, overwrites = [stored_dy, stored_x, offsets], {"overwrites": True, **scale}
    (found,) = harness.run("grouped_linear_backward_weight", [weight.shape], inputs, overwrites)
    assert_close(found, d_weight / 2)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    ("counts", "inner", "outer"),
    [
        pytest.param((0, 129, 17, 0, 97), 136, 200, id="tiles in each direction"),
        pytest.param((128, 256, 0), 32, 8, id="whole tiles"),
        pytest.param((9, 0, 17, 1, 0) * 14, 8, 16, id="several experts for each lane"),
        pytest.param((0, 9, 0, 2, 4), 520, 40, id="few rows"),
    ],
)
def test_the_edges_of_tiles_and_of_experts(harness, counts, inner, outer, dtype):
    check(harness, counts, inner, outer, dtype)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_an_experts_nan_reaches_no_other_expert(harness, dtype):
    offsets, (x, dy) = np.array([0, 5, 12, 20]), rounded(harness.normal(2, 20, 8), dtype)
    x[5:12] = dy[5:12] = np.nan
    inputs = [harness.put(dy, dtype=dtype), harness.put(x, dtype=dtype), offsets]
    (found,) = harness.run(
        "grouped_linear_backward_weight", [np.ones((24, 8))], inputs, {"scale": 1}
    )
    assert np.isnan(found[8:16]).all()
    assert_close(found[np.r_[:8, 16:24]], 1 + np.vstack([dy[:5].T @ x[:5], dy[12:].T @ x[12:]]))


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("counts", "sizes", "types", "launches"),
    [
        pytest.param((5, 4), (16, 8), ("float16",), (0, 3, 0), id="float16"),
        pytest.param(
            (5, 4), (16, 8), ("bfloat16",), (0, 0, 3) if ON_SM_75 else (0, 3, 0), id="bfloat16"
        ),
        pytest.param((5, 3), (16, 8), ("float16",), (1, 2, 0), id="decoding"),
        pytest.param((5, 3), (16, 3), ("float32",), (1, 0, 2), id="decoding in float32"),
        pytest.param((5, 3), (16, 8), ("float16", "float32"), (1, 2, 0), id="decoding, adapter"),
        pytest.param((5, 4), (136, 8), ("float16", "float32"), (0, 3, 0), id="adapter"),
        pytest.param((5, 4), (136, 136), ("float16", "float32"), (0, 1, 2), id="mixed"),
        pytest.param((5, 3), (12, 8), ("float16",), (0, 0, 3), id="no whole groups"),
    ],
)
def test_the_choice_of_kernel(harness, simulator, counts, sizes, types, launches):
    check(harness, counts, *sizes, *types)  # the first call also runs the self-tests
    before = [simulator.launch_count(f"bs_{kernel}") for kernel in KERNELS]
    check(harness, counts, *sizes, *types)
    after = [simulator.launch_count(f"bs_{kernel}") for kernel in KERNELS]
    assert tuple(np.subtract(after, before)) == launches


@pytest.mark.simulated
def test_one_token_launches_blocks_for_its_own_experts_only(harness, simulator):
    counts = np.zeros(128, int)
    counts[[3, 64, 127]] = 1
    inputs = [harness.normal(3, 8), harness.normal(128 * 32, 8), np.cumsum([0, *counts])]
    blocks = []
    for _ in range(2):  # the first call may run the self-test
        harness.run("grouped_linear", [(3, 32)], inputs, {"scale": 1})
        blocks.append(simulator.block_count("bs_few_row_linear"))
    assert blocks[1] - blocks[0] == 3 * 2


@pytest.mark.simulated
def test_the_switch_leaves_only_the_plain_kernels(new_harness, simulator):
    harness = new_harness(EXPERTS="plain")
    before = [simulator.launch_count(f"bs_{kernel}") for kernel in KERNELS]
    check(harness, (5, 3), 16, 8, "float16")
    after = [simulator.launch_count(f"bs_{kernel}") for kernel in KERNELS]
    assert tuple(np.subtract(after, before)) == (0, 0, 3)


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (None, None),
        ("few_row_linear", "0 of grouped_linear, in float16"),
        ("tensor_grouped_linear_backward_input", "0 of grouped_linear_backward_input"),
        ("tensor_grouped_linear_backward_weight", "0 of grouped_linear_backward_weight"),
    ],
)
def test_only_a_faulty_kernel_leaves_a_notice(
    start_backend, private_cuda, monkeypatch, kernel, reason
):
    monkeypatch.delenv("BLOCKSPREAD_EXPERTS")
    if kernel:
        private_cuda.break_kernels(f"bs_{kernel}", "skipped")
    backend = start_backend()
    context = backend.open(0)
    tensor = Module("tensor_grouped_gemm", head_size=64, tile=256, type=BFLOAT16)
    backend.prepare(context, Module("grouped_gemm"), tensor, Module("few_row_gemm", type=FLOAT16))
    backend.close(context)
    notices = backend.take_notices()
    assert len(notices) == bool(kernel)
    assert all(reason in each and "BLOCKSPREAD_EXPERTS=plain" in each for each in notices)


@pytest.mark.simulated
@pytest.mark.unsanitized
def test_tensor_cores_on_sm_75(request):
    """Its loads pass through registers, and it has no bfloat16. It needs a new process."""
    result = processes.rerun_on_sm_75(
        request, "(direction and float16 and not bfloat16) or (choice and float16)"
    )
    assert result.returncode == 0, result.stdout
