"""Attention on tensor cores, which takes aligned 16-bit operands, against float64 NumPy."""

import os

import numpy as np
import pytest

from backends.test_attention import check, check_window
from blockspread import _core
from blockspread._devices import opening
from support import processes
from support.harness import DROPOUT, HALF_DTYPES, OpHarness, Sequences, assert_close, rounded

CAUSAL = pytest.mark.parametrize("causal", [False, True], ids=["", "causal"])


@pytest.fixture
def harness():
    return OpHarness(opening.shared_device(0, for_ops=True), 0, aligned=True)


@CAUSAL
@pytest.mark.parametrize(
    ("lengths", "heads", "group", "size", "dropout", "dtype"),
    [
        ((1, 0, 17), 3, 1, 8, DROPOUT, "float16"),
        ((131, 32), 1, 1, 64, None, "float16"),
        ((70,), 4, 2, 40, DROPOUT, "bfloat16"),
        ((97,), 1, 1, 128, DROPOUT, "float16"),
        ((33, 5), 2, 2, 80, None, "bfloat16"),
        ((67, 3), 2, 2, 256, DROPOUT, "float16"),
        ((35,), 1, 1, 136, None, "bfloat16"),
    ],
)
def test_self_attention(harness, causal, lengths, heads, group, size, dropout, dtype):
    sequences = Sequences(lengths)
    options = {"causal": causal, "group": group, "dropout": dropout, "dtype": dtype}
    check(harness, sequences, sequences, heads, size, biased=size not in (80, 136), **options)


@CAUSAL
def test_other_lengths(harness, causal):
    queries, keys = Sequences((3, 70, 0, 0, 1)), Sequences((67, 2, 0, 5, 1))
    check(harness, queries, keys, 2, 16, causal=causal, dropout=DROPOUT, dtype="float16")


@CAUSAL
@pytest.mark.parametrize("masked_row_sees_all", [False, True], ids=["zeros", "sees all"])
def test_masked_keys_and_fully_masked_rows(harness, causal, masked_row_sees_all):
    sequences = Sequences((40, 6, 140))
    sequences.visible[:40] = harness.random.random(40) < 0.7
    sequences.visible[40 : 46 + 67] = False  # fully masked rows in more than one tile
    options = {"causal": causal, "masked_row_sees_all": masked_row_sees_all, "dtype": "float16"}
    check(harness, sequences, sequences, 1, 16, dropout=DROPOUT, **options)


@pytest.mark.parametrize("reach", [0, 1, 17, 49, 255, 256])
def test_the_bias_at_every_distance(harness, reach):
    """The last distance is beyond what the tensor-core kernel supports."""
    queries, keys = (
        Sequences((300, 2) if reach > 99 else (90,)),
        Sequences((2, 300) if reach > 99 else (90,)),
    )
    check(harness, queries, keys, 1, 8, reach=reach, dtype="float16")


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_scores_far_apart(harness, dtype):
    sequences = Sequences((37,))
    check(harness, sequences, sequences, 1, 16, query_scale=12, dtype=dtype)


@pytest.mark.parametrize("biased", [False, True], ids=["", "biased"])
def test_scores_that_keep_growing(harness, biased):
    """The online softmax rescales only for a score far above its offset, so some steps do."""
    sequences = Sequences((200,))
    growth = np.linspace(0.1, 12, sequences.tokens)[:, None]
    check(harness, sequences, sequences, 1, 16, key_scale=growth, biased=biased, dtype="float16")


@pytest.mark.parametrize("biased", [False, True], ids=["", "biased"])
def test_huge_scores_survive_fused_multiply_adds(harness, biased):
    """Each query gives all its weight to one key.

    If the rounding error of a score of 1e10 survived the subtraction of the maximum, that weight
    would overflow or vanish.
    """
    sequences = Sequences((40,))
    q, k, v, dy = (rounded(each, "bfloat16") for each in harness.normal(4, 40, 16))
    q *= 2**32
    winners = (q @ k.T).argmax(axis=1)
    settings = {"heads": 1, "scale": 0.4}
    inputs = [harness.put(each, dtype="bfloat16") for each in (q, k, v)]
    inputs += [harness.normal(1, 1), np.zeros(3, int)] if biased else [None, None]

    def blank():
        return harness.put(q * np.nan, dtype="bfloat16")

    y, log_sum = harness.run(
        "attention", [blank(), (40, 1)], inputs, settings, sequences, sequences
    )
    np.testing.assert_array_equal(y, v[winners])
    inputs += [harness.put(y, dtype="bfloat16"), log_sum, harness.put(dy, dtype="bfloat16")]
    outputs = [blank(), blank(), blank(), None]
    dq, dk, dv, _ = harness.run(
        "attention_backward", outputs, inputs, settings, sequences, sequences
    )
    assert np.isfinite([dq, dk]).all()
    assert_close(dv, np.eye(40)[winners].T @ dy, 2**-8)


# Each variant takes the simulator seconds to compile, so the tests of windows share this one.
WINDOWED = {"cap": 3, "dropout": DROPOUT, "dtype": "bfloat16"}


@pytest.mark.parametrize("window", [2, 15, 17, 31, 32, 33, 34, 64, 66, 130, 2**31 - 1])
def test_a_window_at_the_edges_of_steps_in_bfloat16(harness, window):
    check_window(harness, Sequences((163, 0, 9)), 1, 8, window, **WINDOWED)


def test_a_window_without_visible_keys_in_bfloat16(harness):
    queries, keys = Sequences((170, 140)), Sequences((170, 9))
    keys.visible[np.r_[:3, 30:140]] = False
    y, dq, *_ = check(harness, queries, keys, 1, 8, causal=True, biased=False, window=5, **WINDOWED)
    fully_masked = np.r_[:3, 34:140, 183:310]
    assert not np.any([y[fully_masked], dq[fully_masked]])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tiles_outside_the_window_are_skipped_in_every_kernel(harness, dtype):
    """A NaN that was multiplied by a weight of 0 would show. float32 takes the plain kernels."""
    sequences, (q, k, v, dy) = Sequences((300,)), harness.normal(4, 300, 8)
    k[0] = v[0] = dy[-1] = np.nan
    settings = {"heads": 1, "scale": 0.4, "causal": True, "window": 8, "cap": 3} | DROPOUT

    def put(*matrices):
        return [harness.put(values, dtype=dtype) for values in matrices]

    both = settings, sequences, sequences
    y, log_sum = harness.run("attention", [*put(q), (300, 1)], put(q, k, v), *both)
    inputs = [*put(q, k, v), None, None, *put(y), log_sum, *put(dy)]
    gradients = harness.run("attention_backward", put(q, k, v), inputs, *both)
    assert np.isnan([each[[0, -1]] for each in gradients]).any(axis=2).all()
    assert np.isfinite([each[128:192] for each in (y, *gradients)]).all()


@pytest.mark.parametrize(("cap", "query_scale"), [(1e6, 1), (50, 1), (6, 1), (2, 10)])
def test_a_cap_on_small_and_large_scores_in_bfloat16(harness, cap, query_scale):
    """log_sum is float32, so it shows a tanh that loses digits near 0."""
    sequences = Sequences((70, 9))
    sequences.visible[[0, 11, 75]] = False
    options = {"cap": cap, "query_scale": query_scale, "dtype": "bfloat16"}
    check(harness, sequences, sequences, 1, 16, biased=False, **options)


@pytest.mark.parametrize(("size", "group", "cap"), [(256, 2, 0), (96, 1, 4)], ids=["256", "96"])
def test_the_heads_of_gemma_and_phi_3_take_tensor_cores(harness, simulator, size, group, cap):
    options = {"group": group, "cap": cap, "query_scale": 0.5, "dtype": "float16"}
    check_window(harness, Sequences((12,)), group, size, 40, **options)  # runs the self-test
    before = simulator and simulator.launch_count("bs_tensor_attention")
    check_window(harness, Sequences((110,)), group, size, 40, **options)
    assert not simulator or simulator.launch_count("bs_tensor_attention") - before == 3


def test_other_heads_go_to_the_plain_kernels(harness):
    sequences = Sequences((9,))
    check(harness, sequences, sequences, 2, 12, dtype="bfloat16")


@pytest.mark.simulated
@pytest.mark.parametrize("size", [8, 128, 256])
def test_which_kernels_run(harness, simulator, size):
    """Before sm_80, tensor cores take only float16."""
    sequences = Sequences((5,))
    for dtype in HALF_DTYPES:
        check(
            harness, sequences, sequences, 1, size, biased=False, query_scale=0.2, dtype=dtype
        )  # the first call also runs the self-test
        before = simulator.launch_count("bs_tensor_attention")
        check(harness, sequences, sequences, 1, size, biased=False, query_scale=0.2, dtype=dtype)
        is_served = dtype == "float16" or os.environ.get("SIMULATED_CUDA_ARCHITECTURE") != "75"
        assert simulator.launch_count("bs_tensor_attention") - before == 3 * is_served


@pytest.mark.simulated
@pytest.mark.unsanitized
def test_all_of_this_on_sm_75(request):
    """sm_75 has other instructions and one stage of shared memory, so it needs a new process."""
    result = processes.rerun_on_sm_75(request, "not sm_75 and not bfloat16 and not huge")
    assert result.returncode == 0, result.stdout


def results_of_a_new_device(length=20):
    opening.shared_device(0, for_ops=True)  # loads the libraries
    harness, sequences = (
        OpHarness(_core.Device("cuda:0", _core.DeviceKind.CUDA, 0, ()), 0, aligned=True),
        Sequences((length,)),
    )
    found = check(harness, sequences, sequences, 1, 16, dropout=DROPOUT, dtype="float16")
    return np.concatenate([matrix.ravel() for matrix in found])


def test_the_environment_can_choose_the_plain_kernels(monkeypatch):
    """They do not round the softmax's weights, so their bits differ."""
    monkeypatch.setenv("BLOCKSPREAD_ATTENTION", "auto")
    on_tensor_cores = results_of_a_new_device()
    monkeypatch.setenv("BLOCKSPREAD_ATTENTION", "plain")
    assert not np.array_equal(results_of_a_new_device(), on_tensor_cores)
    monkeypatch.setenv("BLOCKSPREAD_ATTENTION", "flash")
    with pytest.raises(ValueError, match="must be auto or plain, not 'flash'"):
        results_of_a_new_device()


def test_a_run_repeats_bit_for_bit():
    """The simulator orders the blocks, warps and lanes differently each time."""
    np.testing.assert_array_equal(results_of_a_new_device(100), results_of_a_new_device(100))


@pytest.mark.real_gpu
@CAUSAL
@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("size", [64, 128, 256])
def test_long_sequences(harness, causal, dtype, size):
    """Many steps in many blocks at once, which would take the simulator minutes."""
    sequences = Sequences((1024, 517, 300))
    check(
        harness,
        sequences,
        sequences,
        4,
        size,
        causal=causal,
        dropout=DROPOUT,
        reach=128,
        dtype=dtype,
    )


@pytest.mark.real_gpu
@pytest.mark.parametrize("cap", [0, 50])
@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("size", [64, 96, 128, 256])
def test_long_sequences_in_a_window(harness, cap, dtype, size):
    check_window(harness, Sequences((1024, 517, 300)), 4, size, 200, group=2, cap=cap, dtype=dtype)
