"""Each fast path is self-tested against the plain path, and is disabled if it fails."""

import itertools
import subprocess
import sys

import pytest

from backends.cuda.harness import BFLOAT16, DEVICE, FAST_PATHS, FLOAT16, CallError, Module

# The modules that have a fast path. A backward module also loads its forward module.
MODULES = [
    Module("tensor_attention_backward", head_size=64, tile=64, type=BFLOAT16, biased=1, dropout=1),
    Module("tensor_attention_backward", head_size=96, tile=64, type=FLOAT16, windowed=1, capped=1),
    Module("cache"),
    Module("updates"),
]


@pytest.fixture
def prepare(start_backend, monkeypatch):
    """Prepares GPUs as a new process would, with one fast path or all. Returns the notices."""

    def run(path=None, ordinals=(0,)):
        for variable in [f"BLOCKSPREAD_{path}"] if path else FAST_PATHS:
            monkeypatch.delenv(variable, raising=False)
        backend = start_backend()
        for ordinal in ordinals:
            context = backend.open(ordinal)
            try:
                backend.prepare(context, *MODULES)
            finally:
                backend.close(context)
        return backend.take_notices()

    return run


def test_every_fast_kernel_is_self_tested_once_for_each_gpu(prepare, private_cuda):
    assert prepare(ordinals=(0, 0, 1)) == []
    # Two variants, whose forward passes also run before both backward passes that are compared.
    assert private_cuda.launch_count("bs_tensor_attention") == 2 * 2 * (3 + 2)
    for kernel in ("tensor_attention_backward_queries", "tensor_attention_backward_keys"):
        assert private_cuda.launch_count(f"bs_{kernel}") == 2 * 2, kernel
    assert private_cuda.launch_count("bs_split_attention_merge") == 2 * 2  # with a bias or a cap
    for kernel in ("many_adamw", "many_sgd"):
        assert private_cuda.launch_count(f"bs_{kernel}") == 2, kernel
    assert private_cuda.call_count("cublasLtMatmul") > 0
    assert private_cuda.call_count("cuGraphLaunch") == 2
    assert (private_cuda.live_graphs(), private_cuda.allocated_bytes(0)) == (0, 0)


def test_a_disabled_path_is_not_self_tested(start_backend, private_cuda):
    backend = start_backend()
    backend.prepare(backend.open(0), *MODULES)
    assert private_cuda.launch_count() == 0


@pytest.mark.parametrize(
    ("path", "kernel", "how", "reason"),
    [
        ("ATTENTION", "tensor_attention", "refused", "LAUNCH_OUT_OF_RESOURCES"),
        ("ATTENTION", "tensor_attention_backward_keys", "skipped", "1 of attention_backward"),
        ("DECODING", "split_attention_merge", "skipped", "0 of cached_attention"),
        ("UPDATES", "many_sgd", "skipped", "where the plain path has"),
        ("UPDATES", "many_sum_squares", "skipped", "0 of sum_squares"),
        ("GRAPHS", "set_step_scalars", "skipped", "0 of dropout_add"),
    ],
)
def test_a_faulty_kernel_leaves_one_notice(prepare, private_cuda, path, kernel, how, reason):
    private_cuda.break_kernels(f"bs_{kernel}", how)
    (notice,) = prepare(path, ordinals=(2, 2))
    assert "failed its check on cuda:2" in notice
    assert reason in notice
    assert notice.endswith(f"BLOCKSPREAD_{path}=plain skips the check")


@pytest.mark.parametrize(
    ("how", "reason"), [("invalidated", "EXECUTION_FAILED"), ("cut short", "0 of cross_entropy")]
)
def test_faulty_graphs_leave_one_notice(prepare, private_cuda, how, reason):
    private_cuda.break_graphs(how)
    (notice,) = prepare("GRAPHS", ordinals=(1, 1))
    assert notice.startswith("replaying CUDA graphs failed its check on cuda:1")
    assert reason in notice
    assert (private_cuda.live_graphs(), private_cuda.allocated_bytes(1)) == (0, 0)


def test_a_crash_is_fatal_so_the_error_names_the_workaround(prepare, private_cuda):
    private_cuda.break_kernels("bs_split_attention", "crashed")
    with pytest.raises(CallError, match="ILLEGAL_ADDRESS.*BLOCKSPREAD_DECODING=plain") as error:
        prepare("DECODING")
    assert error.value.code == DEVICE


@pytest.mark.parametrize("function", ["cuMemAlloc", "cuMemcpyDtoHAsync", "cublasGemmEx"])
def test_other_failures_do_not_disable_a_path_and_leak_nothing(
    start_backend, private_cuda, monkeypatch, function
):
    monkeypatch.delenv("BLOCKSPREAD_PRODUCTS")
    backend = start_backend()
    context = backend.open(0)
    for successes in itertools.count():
        private_cuda.fail_call(function, after=successes)
        try:
            backend.call("prepare", context)
            break
        except CallError:
            assert private_cuda.allocated_bytes(0) == 0
    assert successes > 1
    assert backend.take_notices() == []


# GPU 0 takes the plain paths by choice. The others have faults, and must give the same bits.
FALLING_BACK = """
import os, sys, warnings
import numpy as np
import blockspread as bs
import simulated_cuda

simulator = simulated_cuda.Controls(os.environ["BLOCKSPREAD_CUDA_LIBRARIES"])
config = dict(model_type="gpt2", vocab_size=32, n_embd=16, n_head=2, n_layer=1, n_positions=8)
ids = np.arange(6).reshape(1, 6)

def use(gpu, generates_first=False):
    model = bs.init(config, seed=0, dtype="bfloat16").spread_on_devices([gpu])
    if generates_first:
        model.generate(ids, max_new_tokens=1)
    optimizer = bs.AdamW(model, lr=0.1)
    for _ in range(3):
        loss = float(model.forward_backward(input_ids=ids, labels=ids).loss)
        norm = optimizer.step()
    return loss, norm

os.environ.update(dict.fromkeys(sys.argv[1:], "plain"))
expected = use(0)
del os.environ["BLOCKSPREAD_ATTENTION"], os.environ["BLOCKSPREAD_PRODUCTS"]
simulator.break_kernels("bs_tensor_attention", "skipped")
simulator.break_cublaslt("no bias")
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    assert use(1) == use(1) == expected
assert [(each.category, each.filename) for each in caught] == [(bs.Warning, "<string>")] * 2, caught
assert [str(each.message).split()[0] for each in caught] == ["cuBLASLt", "attention"]

os.environ.update(BLOCKSPREAD_ATTENTION="plain", BLOCKSPREAD_PRODUCTS="plain")
del os.environ["BLOCKSPREAD_UPDATES"]
simulator.break_kernels("bs_many", "refused")
warnings.simplefilter("error")
try:
    use(2, generates_first=True)
    sys.exit("the warning was not raised")
except bs.Warning as warning:
    assert "many tensors" in str(warning)
assert use(2) == expected

os.environ["BLOCKSPREAD_UPDATES"] = "plain"
del os.environ["BLOCKSPREAD_GRAPHS"]
simulator.break_graphs("cut short")
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    assert use(3) == use(3) == expected
assert ["CUDA graphs" in str(each.message) for each in caught] == [True]
assert simulator.take_violations() == []
"""


@pytest.mark.simulated
def test_a_model_warns_once_and_trains_on_the_plain_paths(monkeypatch, request):
    monkeypatch.chdir(request.config.rootpath / "tests")
    command = [sys.executable, "-c", FALLING_BACK, *FAST_PATHS]
    result = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
