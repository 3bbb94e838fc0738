"""A fault at any point of a PyTorch module's call leaves no thread, hook or patch behind.

The gradients are then whole or cleared, the module is in one placement, and the call works again.
"""

import contextlib

import pytest
import torch

import blockspread as bs
from support import injection, module_scenarios, strict
from support.effort import THOROUGH
from support.module_scenarios import CASES, ModuleScenario, ModuleSweep
from support.scenarios import is_close

pytestmark = [pytest.mark.slow, pytest.mark.unsanitized]

PIPELINED = ["first call", "backward", "retained backward", "first step", "later step"]
PIPELINED += ["step on all rows", "step from embeddings", "weighted step"]
# These need devices whose tensors do not mix, which slows every op.
MOVING = ["spread", "spread for a sample", "move", "gather", "call of a block"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("modules")
    module_scenarios.prepare(folder)
    return folder


@pytest.fixture
def case(request):
    with strict.separate_cpus() if request.param in MOVING else contextlib.nullcontext():
        yield request.param


def cases(names):
    return pytest.mark.parametrize("case", names, indirect=True)


@cases(CASES if THOROUGH else ["move", "backward to a hook", "step on all rows"])
def test_ctrl_c(folder, case):
    sweep = ModuleSweep(folder, case, injection.ctrl_c_in_python, KeyboardInterrupt)
    assert sweep.run(2, thorough=100)


@cases(["later step", "first call", "gather", "spread", "plan"])
def test_ctrl_c_while_something_is_changed_or_restored(folder, case):
    sweep = ModuleSweep(folder, case, injection.ctrl_c_in_python, KeyboardInterrupt)
    assert sweep.run(5, thorough=300, within=r"signals\.py|_moving\.py")


def test_ctrl_c_in_a_dry_run(folder):
    """Its tensors are freed all the time, and Python ignores what their callbacks raise."""
    sweep = ModuleSweep(folder, "plan", injection.ctrl_c_in_python, KeyboardInterrupt)
    assert sweep.run(20, thorough=200, within=r"^_dry_run\.py")


@cases([*(PIPELINED + MOVING[:3] if THOROUGH else ["later step"]), "whole step", "gather"])
def test_an_op_that_runs_out_of_memory(folder, case):
    sweep = ModuleSweep(folder, case, module_scenarios.failed_op, torch.OutOfMemoryError)
    assert sweep.run(3, thorough=130)


def test_a_backward_pass_that_failed_adds_nothing_to_the_next(folder):
    scenario = ModuleScenario(folder, CASES["retained backward"])
    expected = scenario.gradients()
    scenario.module.zero_grad()
    with pytest.raises(bs.DeviceError, match="only 0 could"), injection.failed_python_thread(0):
        scenario.retained_backward()
    scenario.retained_backward()
    assert is_close(scenario.gradients(), expected)


@cases(PIPELINED if THOROUGH else ["backward", "later step"])
def test_a_failed_thread(folder, case):
    assert ModuleSweep(folder, case, injection.failed_python_thread, bs.DeviceError).run(2)
