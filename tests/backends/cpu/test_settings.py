"""The environment variables that choose the CPU's kernels and its BLAS."""

import pytest

import blockspread as bs
from blockspread import _core
from support import models, processes


@pytest.mark.parametrize("name", _core.instruction_sets())
def test_an_instruction_set_can_be_forced(monkeypatch, name):
    expected = models.step(models.tiny(["cpu"]), models.batch())
    monkeypatch.setenv("BLOCKSPREAD_ISA", name)
    model = models.tiny(["cpu"])
    assert model._spread.devices[0].describe()[0].endswith(name)
    models.assert_step_matches(models.step(model, models.batch()), expected)


def test_an_instruction_set_that_the_processor_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("BLOCKSPREAD_ISA", "altivec")
    with pytest.raises(bs.DeviceError, match=r"'altivec', but this processor has only.*plain"):
        bs.init(models.config()).spread_on_devices(["cpu"])


def test_an_unknown_blas_is_refused():
    result = processes.run("-m", "blockspread", "devices", BLOCKSPREAD_BLAS="atlas")
    assert result.returncode == 1
    assert 'BLOCKSPREAD_BLAS must be "mkl" or "openblas"' in result.stderr
