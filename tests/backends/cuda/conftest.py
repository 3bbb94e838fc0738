import itertools

import pytest

from backends.cuda.harness import Backend, Simulator, build_backend


def pytest_itemcollected(item):
    if "private_cuda" in item.fixturenames:
        item.add_marker(pytest.mark.simulated)


@pytest.fixture(scope="session")
def built_backend(tmp_path_factory):
    library = tmp_path_factory.mktemp("cuda") / "backend.so"
    build_backend(library)
    return library


@pytest.fixture
def new_backend(built_backend, tmp_path):
    """Makes back ends that have loaded nothing yet."""
    numbers = itertools.count()
    return lambda: Backend(built_backend, tmp_path / f"backend-{next(numbers)}.so")


@pytest.fixture
def private_cuda(tmp_path, monkeypatch):
    """A simulator that no other test has touched."""
    monkeypatch.setenv("SIMULATED_CUDA_DEVICES", "4")
    simulator = Simulator(tmp_path)
    yield simulator
    assert simulator.take_violations() == []


@pytest.fixture
def start_backend(new_backend, private_cuda):
    """Makes back ends that have loaded that simulator, given a folder for their cache."""

    def start(cache=None):
        backend = new_backend()
        backend.load_driver(private_cuda.path)
        backend.load_libraries(private_cuda.path, private_cuda.path, cache)
        return backend

    return start
