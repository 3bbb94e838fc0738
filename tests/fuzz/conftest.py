import pytest

from support.fuzzing import Outcomes


@pytest.fixture
def outcomes():
    """Judges each case of a fuzzer. A test calls its `check` last."""
    return Outcomes()
