"""Wherever `fit` or `generate --input` is stopped, the same call resumes to the same result."""

import pytest

import blockspread as bs
from support import injection, job_scenarios
from support.effort import THOROUGH
from support.job_scenarios import JOBS, CommandError, JobSweep, answer_prompts, fit_preferences

pytestmark = pytest.mark.slow
each_job = pytest.mark.parametrize("job", JOBS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return job_scenarios.prepare(tmp_path_factory.mktemp("jobs"))


@pytest.mark.parametrize("job", JOBS if THOROUGH else [answer_prompts])
@pytest.mark.unsanitized
def test_ctrl_c(folder, job):
    sweep = JobSweep(folder, job, injection.ctrl_c_in_python, (KeyboardInterrupt,))
    assert sweep.run(2, thorough=150)


@pytest.mark.unsanitized
def test_ctrl_c_while_something_is_taken_or_given_back(folder):
    sweep = JobSweep(folder, fit_preferences, injection.ctrl_c_in_python, (KeyboardInterrupt,))
    assert sweep.run(8, thorough=300, within=r"^(signals|interrupts|native_handlers|locks)\.py")


@each_job
@pytest.mark.unsanitized
def test_a_full_disk(folder, job):
    errors = (bs.SaveError, ValueError, CommandError)
    assert JobSweep(folder, job, injection.failed_file_call, errors).run(2)


@each_job
def test_a_failed_allocation(folder, job):
    errors = (bs.OutOfMemoryError, CommandError)
    assert JobSweep(folder, job, injection.failed_allocation, errors).run(2, thorough=100)
