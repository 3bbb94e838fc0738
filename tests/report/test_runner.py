"""The report's runner classifies and isolates failures. Small scripts serve as its steps."""

import json
import os
import re
import subprocess
import sys
import zipfile

import pytest

from gpu_report import paths, runner, steps
from gpu_report.report import Report
from gpu_report.steps import FAST_PATHS, Part, Step


def script(name, code, seconds=60, **options):
    return Step(name, (sys.executable, "-S", "-c", code, steps.DETAILS), seconds, **options)


@pytest.fixture
def run(tmp_path):
    def run_part(*chosen, seconds=600):
        (tmp_path / "scratch").mkdir()
        report = Report(tmp_path / "out", "report", tmp_path / "scratch", simulated=False)
        runner.Runner(report, os.environ, 1).run(Part("Part", seconds, chosen))
        return json.loads((tmp_path / "out/report.json").read_text())["steps"]

    return run_part


@pytest.mark.smoke
def test_each_way_to_end_has_its_status_and_none_stops_the_rest(run):
    refusal = "Device not supported"
    results = run(
        script("exit", "raise SystemExit(3)"),
        script("crash", "import ctypes; ctypes.string_at(0)"),
        script("refused", f"raise SystemExit({refusal!r})", refusal=refusal),
        Step("no tool", ("no-such-tool",), 60),
        script("no package", "", modules=("json", "no_such_package")),
        script("half a file", "import sys; open(sys.argv[1], 'w').write('{')"),
        script("details", "import sys; open(sys.argv[1], 'w').write('[1]')"),
    )
    assert [(each["status"], each["note"].split(";")[0], each["details"]) for each in results] == [
        ("failed", "exit status 3", None),
        ("failed", "killed: Segmentation fault", None),
        ("skipped", f'it said "{refusal}"', None),
        ("skipped", "no-such-tool is not on PATH", None),
        ("failed", "Python lacks no_such_package", None),
        ("passed", "", None),
        ("passed", "", [1]),
    ]


@pytest.mark.parametrize("faulty", [[name] for name in FAST_PATHS] + [FAST_PATHS[:2]], ids="+".join)
def test_the_fast_paths_at_fault_are_named(run, faulty):
    code = f"import os; assert all(os.environ.get(name) == 'plain' for name in {faulty})"
    (result,) = run(script("step", code, has_fast_paths=True))
    named = list(result["passes_with"])
    assert result["status"] == "failed"
    assert named == list(faulty)


def test_a_fault_of_the_plain_kernels_blames_no_fast_path(run):
    (result,) = run(script("step", "1 / 0", has_fast_paths=True))
    assert result["passes_with"] is None
    assert result["note"].endswith("on the plain kernels it failed too")


def test_a_failure_that_does_not_recur_blames_no_fast_path(run):
    (result,) = run(
        script("step", "import sys; assert 'repeat' in sys.argv[1]", has_fast_paths=True)
    )
    assert (result["status"], result["passes_with"]) == ("failed", None)
    assert "it is intermittent" in result["note"]


def test_a_repeat_is_given_the_first_runs_details_within_its_option(run):
    option = steps._tests("step", 1).repeat_arguments
    code = "import sys; assert sys.argv[2].startswith('--failed-in=/'), sys.argv"
    (result,) = run(script("step", code, has_fast_paths=True, repeat_arguments=option))
    assert "it is intermittent" in result["note"]


def test_a_hang_leaves_later_steps_their_share_of_the_part(run):
    """The part would be over long before the first step's own limit."""
    hang, later = script("hang", "import time; time.sleep(900)", 900), script("later", "", 90)
    assert [each["status"] for each in run(hang, later, seconds=31)] == ["timed out", "passed"]


def test_later_steps_go_without_a_fast_path_that_hangs_a_smoke_test(run):
    code = f"import os, time; os.environ.get({FAST_PATHS[0]!r}) or time.sleep(900)"
    first, later = run(
        script("smoke", code, 2, has_fast_paths=True, is_smoke_test=True), script("later", code)
    )
    assert (first["status"], first["passes_with"]) == ("timed out", {FAST_PATHS[0]: "plain"})
    assert (later["status"], later["note"]) == ("passed", f"it ran with {FAST_PATHS[0]}=plain")


def test_a_second_run_keeps_the_archive_of_the_first(run, tmp_path):
    run(script("first", ""))
    Report(tmp_path / "out", "report", tmp_path / "scratch", simulated=False).save()
    with zipfile.ZipFile(tmp_path / "out/report.previous.zip") as previous:
        assert json.loads(previous.read("report.json"))["steps"][0]["name"] == "first"


def test_a_step_takes_its_children_with_it(run, tmp_path):
    """The child inherits a lock, which is free again only once it has ended."""
    path = tmp_path / "lock"
    code = (
        f"import fcntl, subprocess; file = open({str(path)!r}, 'w'); "
        "fcntl.flock(file, fcntl.LOCK_EX); subprocess.Popen(['sleep', '900'], stdin=file)"
    )
    assert run(script("parent", code))[0]["status"] == "passed"
    assert subprocess.run(["flock", "--wait", "60", path, "true"]).returncode == 0


def test_the_archive_is_there_before_the_run_ends(run, tmp_path):
    archive = tmp_path / "out/report.zip"
    copy = f"import shutil; shutil.copy({str(archive)!r}, {str(tmp_path / 'early.zip')!r})"
    run(script("first", "print('words')"), script("second", copy))
    with zipfile.ZipFile(tmp_path / "early.zip") as early:
        assert early.read("steps/first.log") == b"words\n"
        assert json.loads(early.read("report.json"))["finished"] is False


@pytest.mark.parametrize("name", ["1", "2", "3"])
def test_a_part_has_time_for_all_its_steps_within_eight_minutes(name):
    part = steps.parts(simulated=False)[name]
    assert runner.RESERVED_SHARE * sum(step.seconds for step in part.steps) <= part.seconds < 480


@pytest.mark.smoke
def test_the_report_knows_every_fast_path_of_the_back_end():
    files = ("backends/cuda/selftest/fast_paths.c", "generate/async_decode.c")
    source = "".join((paths.ROOT / "csrc" / name).read_text() for name in files)
    assert set(re.findall(r'"(BLOCKSPREAD_\w+)"', source)) == {*FAST_PATHS, "BLOCKSPREAD_TF32"}
