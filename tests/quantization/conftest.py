import pytest
import torch


@pytest.fixture(autouse=True)
def eager():
    """bitsandbytes would compile its decoder for each odd width."""
    with torch.compiler.set_stance("force_eager"):
        yield
