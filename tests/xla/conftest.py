"""These tests need the environment and the network namespace that `make test-xla` gives them."""

import os
import socket

import pytest

_has_network = [name for _, name in socket.if_nameindex()] != ["lo"]
if _has_network or os.environ.get("PJRT_DEVICE") != "CPU":
    pytest.exit("Run these tests with `make test-xla`, which keeps torch-xla off the network", 1)

# The models are tiny, so nearly all the time goes to compiling.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")


@pytest.fixture(scope="session", autouse=True)
def four_devices():
    """Starts XLA, which autograd must know of before its first backward pass on any device."""
    from torch_xla import runtime

    assert runtime.global_runtime_device_count() == 4
