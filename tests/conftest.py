"""Chooses real or simulated GPUs for the whole run, and offers devices on every back end."""

import gc
import os
import signal

import pytest

import blockspread as bs
import simulated_cuda
from blockspread import _exchange


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="use real GPUs instead of simulated ones")


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the references are tiny, and workers are many
    os.environ["BLOCKSPREAD_CACHE"] = str(config.rootpath / "build" / "kernel_cache")
    if not config.getoption("--gpu"):
        os.environ["BLOCKSPREAD_CUDA_LIBRARIES"] = str(simulated_cuda.build())
    elif not bs.devices()[0].startswith("cuda"):
        pytest.exit("--gpu needs a GPU; `blockspread devices` says why there is none", 1)


def pytest_report_header(config):
    return f"GPUs: {'real' if config.getoption('--gpu') else 'simulated'}"


def pytest_collection_finish():
    gc.freeze()  # or each collection would walk all of PyTorch and transformers


def pytest_collection_modifyitems(config, items):
    if config.getoption("--gpu"):
        left_out = [item for item in items if item.get_closest_marker("simulated")]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if item not in left_out]
        return
    for item in items:
        if item.get_closest_marker("real_gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a real GPU: make test-gpu"))


@pytest.fixture(autouse=True)
def simulator(request):
    """The simulated CUDA's controls. A test fails if it broke one of CUDA's rules."""
    if request.config.getoption("--gpu"):
        yield None
        return
    controls = simulated_cuda.Controls(os.environ["BLOCKSPREAD_CUDA_LIBRARIES"])
    if request.node.get_closest_marker("simulated"):
        gc.collect()  # so that earlier tests' models give their memory back
        _exchange.is_direct.cache_clear()
    yield controls
    controls.reset()
    assert controls.take_violations() == []


@pytest.fixture
def gpus():
    """gpus(n) lists n CUDA devices. With fewer cards than that, they are listed again."""
    cards = bs.devices()
    return lambda count: [cards[index % len(cards)] for index in range(count)]


@pytest.fixture(params=["cpu", "cuda"])
def devices(request, gpus):
    """devices(n) lists n devices, of each back end in turn."""
    return gpus if request.param == "cuda" else lambda count: ["cpu"] * count
