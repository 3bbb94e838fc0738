import pytest

from support import scenes


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Holds a model and checkpoints for the scenes."""
    folder = tmp_path_factory.mktemp("scenes")
    scenes.prepare(folder)
    return folder
