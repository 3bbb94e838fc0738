"""Every public function runs in some fault sweep, unless the reason is listed here."""

import inspect
import re
import sys

import pytest

import blockspread as bs
import blockspread.torch
from package.test_interface import PINNED
from support import job_scenarios, module_scenarios
from support.scenarios import CALLS, Scenario

LEFT_OUT = {
    r"Mesh\..*": "tests/distributed/test_failures.py injects faults into real jobs",
    r"torch\.(XlaFsdpTrainerMixin\..*|shard_output)": "they need torch-xla",
    r"torch\.PipelinedTrainerMixin\..*": "they only choose between a step and a pipelined call",
    r"Tokenizer\..*|lr_schedule|Model\.(eval|__enter__)": "they hold no resource",
}


def public_functions():
    names = re.findall(r"^bs\.([\w.]+)\(", PINNED.read_text(), re.MULTILINE)
    for name in names:
        found = bs
        for part in name.split("."):
            found = getattr(found, part)
        found = found.__init__ if inspect.isclass(found) else found
        if not any(re.fullmatch(pattern, name) for pattern in (*LEFT_OUT, "Mesh")):
            yield name, inspect.unwrap(found).__code__


@pytest.mark.slow
@pytest.mark.unsanitized
@pytest.mark.filterwarnings("ignore::blockspread.Warning")
def test_every_public_function_has_a_scenario(folder, tmp_path):
    """Only the calls under test are watched, and not the calls that prepare for them."""
    entered = set()

    def watched(call, *arguments):
        sys.settrace(lambda frame, *_: entered.add(frame.f_code))
        try:
            call(*arguments)
        finally:
            sys.settrace(None)

    for call, before in CALLS.items():
        watched(getattr(Scenario(folder, "cpus", before), call))
    for layout in ("experts on cpus", "classifier on cpus"):
        watched(Scenario(folder, layout, CALLS["make_optimizer"]).make_optimizer)
    module_scenarios.prepare(tmp_path)
    for *before, call in module_scenarios.CASES.values():
        watched(module_scenarios.ModuleScenario(tmp_path, before).run, call)
    watched(job_scenarios.fit_packed_chats, job_scenarios.prepare(tmp_path), tmp_path / "out")
    assert [name for name, code in public_functions() if code not in entered] == []
