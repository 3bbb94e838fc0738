"""Chooses real or simulated GPUs for the whole run, and offers devices on every back end."""

import gc
import os
import signal
from pathlib import Path

import pytest

import blockspread as bs
import simulated_cuda
from blockspread._devices import exchange
from support import on_gpu

collect_ignore = ["xla"]  # `make test-xla` runs these in an environment of their own


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="use real GPUs instead of simulated ones")
    add = parser.getgroup("gpu", "with --gpu").addoption
    add("--sample", type=int, default=1, metavar="N", help="run one test in N, always the same")
    add("--outcomes", type=Path, metavar="FILE", help="write the counts and failures as JSON")
    add("--failed-in", type=Path, metavar="FILE", help="run only its failures, if it has any")


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the references are tiny, and workers are many
    # Results are then the same on every processor. The tests of this default unset it.
    os.environ["BLOCKSPREAD_BFLOAT16"] = "0"
    cache = str(config.rootpath / "build" / "kernel_cache")
    if not config.getoption("--gpu"):
        os.environ["BLOCKSPREAD_CACHE"] = cache
        os.environ["BLOCKSPREAD_CUDA_LIBRARIES"] = str(simulated_cuda.build())
        return
    if not bs.devices()[0].startswith("cuda"):
        pytest.exit("--gpu needs a GPU; `blockspread devices` says why there is none", 1)
    os.environ.setdefault("BLOCKSPREAD_CACHE", cache)
    config.pluginmanager.register(on_gpu.OnGpu(config))


def pytest_report_header(config):
    return f"GPUs: {'real' if on_gpu.has_real_gpus(config) else 'simulated'}"


def pytest_collection_finish():
    gc.freeze()  # or each collection would walk all of PyTorch and transformers


def pytest_itemcollected(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    takes_gpus = "gpus" in item.fixturenames and parameters.get("devices") != "cpu"
    needs_real_gpu = item.get_closest_marker("real_gpu")
    if takes_gpus or needs_real_gpu or "cuda" in item.nodeid:
        item.add_marker(pytest.mark.cuda)
    if needs_real_gpu and not on_gpu.has_real_gpus(item.config):
        item.add_marker(pytest.mark.skip(reason="needs a real GPU: make test-gpu"))


def pytest_collection_modifyitems(items):
    """Whatever needs the hub, MPI or compiled GPU kernels is slow, except for a `smoke` sample."""
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        uses_gpus = marks & {"cuda", "simulated"} and "smoke" not in marks
        if uses_gpus or "hub" in marks or "on" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def simulator(request):
    """The simulated CUDA's controls. A test fails if it broke one of CUDA's rules."""
    if request.config.getoption("--gpu"):
        yield None
        return
    controls = simulated_cuda.Controls(os.environ["BLOCKSPREAD_CUDA_LIBRARIES"])
    if request.node.get_closest_marker("simulated"):
        gc.collect()  # so that earlier tests' models give their memory back
        exchange.is_direct.cache_clear()
    yield controls
    controls.reset()
    assert controls.take_violations() == []


@pytest.fixture
def gpus():
    """gpus(n) lists n CUDA devices. With fewer GPUs than that, they are listed again."""
    visible = bs.devices()
    return lambda count: [visible[index % len(visible)] for index in range(count)]


@pytest.fixture(params=["cpu", "cuda"])
def devices(request, gpus):
    """devices(n) lists n devices, of each back end in turn."""
    return gpus if request.param == "cuda" else lambda count: ["cpu"] * count
