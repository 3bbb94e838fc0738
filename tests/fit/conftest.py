import pytest

from support import tuning


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """For each task, a folder with a tiny model, which has dropout, and its tokenizer."""
    return {task: tuning.save_model(tmp_path_factory.mktemp("m"), task) for task in tuning.CONFIGS}
