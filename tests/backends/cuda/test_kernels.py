"""Sizes and orders that matter only on CUDA. The ops' own contract is in ../test_ops.py."""

import numpy as np
import pytest

from backends.test_attention import check
from backends.test_experts import route
from backends.test_ops import check_norm
from blockspread import _core
from blockspread._commands.check import references
from blockspread._devices import opening
from support.harness import Sequences, assert_close


@pytest.fixture
def device():
    return opening.shared_device(0, for_ops=True)


def put(device, array, tensor=None):
    array = np.ascontiguousarray(array)
    tensor = tensor or device.empty(array.shape, array.dtype.name)
    _core.copy(tensor, device, _core.wrap(array, array.dtype.name), None, False)
    return tensor


def get(device, tensor):
    array = np.empty(tensor.shape, tensor.dtype)
    _core.copy(_core.wrap(array, tensor.dtype), None, tensor, device, False)
    return array


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def sequences(device, lengths):
    owner = np.repeat(np.arange(len(lengths)), lengths)
    columns = (np.cumsum([0, *lengths]), np.zeros_like(lengths), owner, np.ones_like(owner))
    return max(lengths), 0, *(put(device, np.int32(column)[:, None]) for column in columns)


def test_a_head_too_large_for_the_kernels_is_refused(device):
    q, y, log_sum = (device.zeros((1, width), "float32") for width in (257, 257, 1))
    tokens = sequences(device, [1])
    with pytest.raises(ValueError, match="heads of up to 256 elements, not 257"):
        device.run("attention", (y, log_sum), (q, q, q), {"heads": 1}, tokens, tokens)


def test_rows_beyond_the_largest_grid_are_computed(device):
    x = normal(8 * 65536 + 3, 1)
    y = device.empty(x.shape, "float32")
    device.run("dropout_add", (y,), (put(device, x), put(device, x)), {})
    assert np.array_equal(get(device, y), 2 * x)


def test_reductions_over_more_rows_than_one_pass_covers(device):
    dy = normal(64 * 128 + 77, 3)
    d_weight, d_bias = device.zeros((3, 1), "float32"), device.zeros((1, 3), "float32")
    inputs = (put(device, dy), put(device, dy[:, :1]))
    device.run("linear_backward_weight", (d_weight, d_bias), inputs, {"scale": 1})
    np.testing.assert_allclose(get(device, d_bias)[0], dy.sum(0, np.float64), atol=1e-3)

    x, total = normal(4096 + 1, 1024), device.empty((1, 1), "float64")
    device.run("sum_squares", (total,), (put(device, x),), {})
    assert get(device, total).item() == pytest.approx(np.square(x, dtype=np.float64).sum(), 1e-12)


@pytest.mark.parametrize("shape", [(8 * 512 + 11, 5), (2, 8 * 1024 + 24)], ids=["long", "wide"])
def test_norms_whose_blocks_loop_over_rows_or_columns(new_harness, shape):
    harness = new_harness()
    check_norm(harness, harness.normal(*shape), centered=True)


@pytest.mark.parametrize(("rows", "heads", "size"), [(107, 40, 136), (515, 1, 520)])
def test_a_norm_by_head_whose_teams_each_sum_several_heads(new_harness, rows, heads, size):
    harness, settings = new_harness(), {"epsilon": 0.5, "heads": heads, "key_heads": 1}
    x, dy = harness.normal(2, rows, heads * size + 8)
    weights = [harness.normal(1, size), harness.normal(1, 8)]
    _, *expected = references.qk_norm((x, *weights), dy, settings)
    found = harness.run("qk_norm_backward", [x.shape, *weights], [dy, x, *weights], settings)
    for ours, theirs, before in zip(found, expected, [0, *weights], strict=True):
        assert_close(ours, before + theirs)


@pytest.mark.parametrize(("tokens", "launches"), [(32, 1), (33, 3), (32 * 17, 3)])
def test_the_router_sorts_one_chunk_of_tokens_in_one_launch(
    new_harness, simulator, tokens, launches
):
    harness = new_harness()
    logits = harness.normal(tokens, 70)
    logits[:, 33] += 9  # every bit of this expert's masks is set
    before = simulator and simulator.launch_count("bs_route")
    _, *found = route(harness, logits, 2, normalizes=False)
    assert not simulator or simulator.launch_count("bs_route") - before == launches
    for ours, theirs in zip(found, references.route(logits, 2, {})[1:], strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.simulated
@pytest.mark.parametrize(("keys", "shares"), [(70, 16), (2049, 8)])
def test_a_groups_query_heads_get_separate_blocks_within_64_mib_of_scratch(
    new_harness, simulator, keys, shares
):
    """With 2,049 keys, sixteen partial copies of dk and dv would exceed 64 MiB."""
    harness, options = new_harness(ATTENTION="plain"), {"group": 16, "biased": False}
    before = simulator.block_count("bs_attention_backward_keys")
    check(harness, Sequences((2,)), Sequences((keys,)), 16, 256, **options)
    assert simulator.block_count("bs_attention_backward_keys") - before == shares * -(-keys // 64)


@pytest.mark.simulated
@pytest.mark.parametrize(("group", "centered"), [(1, False), (2, True)])
def test_gradients_do_not_depend_on_the_order_in_which_threads_run(
    device, simulator, group, centered
):
    lengths, heads, width = [70, 0, 131], 2, 10
    rows, tokens = sum(lengths), sequences(device, lengths)
    q, dy = (put(device, normal(rows, width, seed=seed)) for seed in (0, 1))
    k, v = (put(device, normal(rows, width // group, seed=seed)) for seed in (2, 3))
    bias, buckets = put(device, normal(5, heads)), put(device, np.int32(range(21))[:, None] % 5)
    norm_weight = put(device, normal(1, width))
    ids = np.int32(range(rows))[:, None] % 7
    order = np.int32(ids.argsort(0, kind="stable"))
    settings = {"scale": 0.5, "heads": heads, "dropout": 0.1, "epsilon": 1e-6, "centered": centered}

    def gradients(seed):
        simulator.seed(seed)
        shapes = [q.shape] * 3 + [k.shape] * 2 + [norm_weight.shape] * 2
        shapes += [(rows, heads), (5, heads), (7, width)]
        outputs = [device.zeros(shape, "float32") for shape in shapes]
        y, dq, dx, dk, dv, d_norm_weight, d_shift, log_sum, d_bias, d_embedding = outputs
        inputs = (q, k, v, bias, buckets)
        device.run("attention", (y, log_sum), inputs, settings, tokens, tokens)
        inputs += (y, log_sum, dy)
        device.run("attention_backward", (dq, dk, dv, d_bias), inputs, settings, tokens, tokens)
        device.run("norm_backward", (dx, d_norm_weight, d_shift), (dy, q, norm_weight), settings)
        device.run(
            "embed_backward", (d_embedding,), (dy, put(device, ids), put(device, order)), settings
        )
        return np.concatenate([get(device, output).ravel() for output in outputs])

    first = gradients(0)
    assert np.count_nonzero(first) > 0.99 * first.size
    for seed in range(1, 4):
        assert np.array_equal(gradients(seed), first)


@pytest.mark.real_gpu
def test_rows_further_apart_than_32_bits_reach(device):
    """It takes 8 GiB, all of which the simulator would fill."""
    stride, width = (1 << 30) + 64, 8
    arena = device.empty((2 * stride + 2 * width,), "float32")
    x, y = (arena.view(offset, (3, width), (stride, 1)) for offset in (0, width))
    values, tokens = normal(3, width), sequences(device, [3])
    for row in range(3):
        put(device, values[row], arena.view(row * stride, (width,), (1,)))

    for op, outputs, inputs in [
        ("norm", (), lambda x: (x, put(device, values[:1]))),
        (
            "rotary",
            (),
            lambda x: (x, put(device, np.int32([[0], [1], [2]])), put(device, normal(2, 1))),
        ),
        ("activate", (), lambda x: (x,)),
        ("attention", (device.empty((3, 1), "float32"),), lambda x: (x, x, x)),
    ]:
        compact = device.empty((3, width), "float32")
        settings = {"scale": 1, "heads": 1, "head_size": 4}
        device.run(op, (compact, *outputs), inputs(put(device, values)), settings, tokens, tokens)
        device.run(op, (y, *outputs), inputs(x), settings, tokens, tokens)
        last_row = get(device, arena.view(2 * stride + width, (width,), (1,)))
        assert np.array_equal(last_row, get(device, compact)[2]), op
