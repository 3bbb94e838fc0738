import pytest


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """The scenarios write their models and checkpoints here, on first use."""
    return tmp_path_factory.mktemp("scenarios")
