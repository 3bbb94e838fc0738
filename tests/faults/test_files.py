"""Whichever file call fails, and wherever Ctrl-C comes, a save leaves the old files or the new."""

import errno
import os
import shutil
import warnings

import pytest

import blockspread as bs
from blockspread._io import folders
from support import injection
from support.scenarios import CALLS, Scenario

SAVES = {
    # Otherwise a failure to open the base would change what the checkpoint holds.
    "checkpoint": lambda scenario, to: bs.save_checkpoint(
        to, scenario.model, scenario.optimizer, self_contained=True
    ),
    "quantized checkpoint": lambda scenario, to: bs.save_checkpoint(
        to, scenario.model, scenario.optimizer, self_contained=True
    ),
    "checkpoint over a base": lambda scenario, to: bs.save_checkpoint(
        to, scenario.model, scenario.optimizer
    ),
    "quantized model": lambda scenario, to: scenario.model.save_pretrained(to),
    "adapter": lambda scenario, to: scenario.model.save_adapter(to),
    "model": lambda scenario, to: scenario.model.save_pretrained(to, max_shard_size="3KB"),
}


def contents(folder):
    """The folder's files, as blockspread would read them."""
    paths = {path.name: folders.current(folder, path.name) for path in folder.rglob("*.*")}
    return {
        name: path.read_bytes()
        for name, path in paths.items()
        if path and path.suffix != ".removed"
    }


@pytest.fixture(params=SAVES)
def kind(request):
    return request.param


@pytest.fixture
def scenario(kind, folder):
    layout = "quantized on cpus" if "quantized" in kind else "cpu"
    return Scenario(folder, layout, CALLS["save_adapter"])


@pytest.fixture
def saves(kind, scenario, tmp_path):
    """Functions that restore the old save and write a new one, and the contents of each save."""
    SAVES[kind](scenario, old := tmp_path / "old")
    scenario.step()
    if kind == "quantized model":  # or it would be saved in floats
        scenario.merge_adapter()

    def save(to):
        SAVES[kind](scenario, to)

    def fresh():
        shutil.rmtree(tmp_path / "new", ignore_errors=True)
        return shutil.copytree(old, tmp_path / "new")

    save(new := fresh())
    assert contents(old) != contents(new)
    return fresh, save, contents(old), contents(new)


def count_injection_points(fault, save, to):
    with fault(-1) as tally:
        save(to)
    return tally.injection_points


def assert_the_next_save_tidies_up(save, to):
    save(to)
    assert not [name for name in os.listdir(to) if name.startswith(".")]


def test_a_full_disk_at_each_call(saves, scenario, tmp_path):
    (fresh, save, old, new), outcomes = saves, set()
    injection_points = count_injection_points(injection.failed_file_call, save, fresh())
    descriptors = len(os.listdir("/proc/self/fd"))
    for after in injection.choose(injection_points, 12, seed=0):
        to, outcome = fresh(), "saved"
        try:
            with warnings.catch_warnings(record=True) as said, injection.failed_file_call(after):
                warnings.filterwarnings("always", "the checkpoint holds every weight")
                save(to)
        except bs.SaveError as error:
            outcome = "not in place" if "new files are whole" in str(error) else "not saved"
            assert (error.errno, str(to) in str(error)) == (errno.ENOSPC, True)  # noqa: PT017
        expected = old if outcome == "not saved" else new
        if said:  # the base could not be read
            SAVES["checkpoint"](scenario, tmp_path / "whole")
            expected = contents(tmp_path / "whole")
        assert contents(to) == expected, after
        assert len(os.listdir("/proc/self/fd")) <= descriptors
        assert_the_next_save_tidies_up(save, to)
        outcomes.add(outcome)
    assert outcomes >= {"not saved", "not in place"}


def test_ctrl_c_at_each_point(saves):
    fresh, save, old, new = saves
    to = fresh()
    with injection.ctrl_c_in_python(-1) as tally:
        save(to)
    for after in injection.choose(tally.points, 4, seed=0, thorough=100):
        to = fresh()
        with pytest.raises(KeyboardInterrupt), injection.ctrl_c_in_python(after):
            save(to)
        assert contents(to) in (old, new), after
        assert_the_next_save_tidies_up(save, to)


@pytest.mark.parametrize(("number", "is_reported"), [(errno.EIO, True), (errno.EINVAL, False)])
def test_a_folder_that_is_not_flushed(tmp_path, monkeypatch, number, is_reported):
    def refuse(_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", refuse)
    if is_reported:
        with pytest.raises(OSError, match="Input/output"):
            folders.flush(tmp_path)
    else:
        folders.flush(tmp_path)
