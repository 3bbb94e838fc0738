"""Runs a part's steps within its time limit, and finds which fast path causes each failure."""

import dataclasses
import importlib.util
import json
import shlex
import shutil
import signal
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

from . import process
from .report import Report, Result, Status
from .steps import DETAILS, FAST_PATHS, FIRST_DETAILS, Part, Step

# Each step keeps this share of its own time limit, however slow the steps before it are.
RESERVED_SHARE = 1 / 3
# A repeat counts as hung after this many times the plain-kernel run's duration, plus 10 s.
_PATIENCE = 3


def narrow_down(
    suspects: Sequence[str], passes_without: Callable[[Sequence[str]], bool]
) -> list[str]:
    """Bisects the fast paths whose removal makes a step pass, until neither half is enough."""
    middle = len(suspects) // 2
    for half in (suspects[:middle], suspects[middle:]) if middle else ():
        if passes_without(half):
            return narrow_down(half, passes_without)
    return list(suspects)


def _describe_exit(status: int) -> str:
    return f"exit status {status}" if status > 0 else f"killed: {signal.strsignal(-status)}"


def _settings(paths: Iterable[str]) -> list[str]:
    return [f"{name}=plain" for name in paths]


class Runner:
    def __init__(self, report: Report, environment: Mapping[str, str], time_scale: float) -> None:
        self._report, self._environment, self._time_scale = report, environment, time_scale
        self._deadline = 0.0
        self._blocker: str | None = None
        self._hanging_paths: list[str] = []

    def run(self, part: Part) -> None:
        """Runs the steps, and then repeats the failed steps to diagnose them.

        Repeats come last, so that they take no time from a step that has not run yet. But a fast
        path that hangs a smoke test would hang the later steps too, so it is diagnosed at once, and
        the later steps run without it.
        """
        self._deadline = time.monotonic() + part.seconds * self._time_scale
        done = {result.name for result in self._report.results}
        steps, failures = [step for step in part.steps if step.name not in done], []
        for index, step in enumerate(steps):
            reserved = RESERVED_SHARE * sum(later.seconds for later in steps[index + 1 :])
            self._report.say(f"\n==== {part.title}: {step.name}")
            result = self._find_obstacle(step) or self._attempt(step, step.name, reserved)
            if self._hanging_paths and result.command:
                avoided = f"it ran with {' '.join(_settings(self._hanging_paths))}"
                result.note = "; ".join(filter(None, (result.note, avoided)))
            self._announce(result)
            self._report.results.append(result)
            self._report.save()
            if result.is_failure and step.is_prerequisite:
                self._blocker = self._blocker or step.name
            if result.status is Status.TIMED_OUT and step.is_smoke_test:
                self._diagnose(step, result, reserved)
                self._hanging_paths += result.passes_with or ()
            elif result.is_failure and result.command and step.has_fast_paths:
                failures.append((step, result))
        for step, result in failures:
            self._diagnose(step, result, 0)
            self._report.save()

    def _announce(self, result: Result) -> None:
        note = f" ({result.note})" if result.note else ""
        self._report.say(f"---- {result.name}: {result.status.value}{note}")

    def _find_obstacle(self, step: Step) -> Result | None:
        if self._blocker:
            return Result(step.name, Status.NOT_RUN, f"it needs the step {self._blocker}")
        if step.skip_reason:
            return Result(step.name, Status.SKIPPED, step.skip_reason)
        if not shutil.which(step.command[0]):
            return Result(step.name, Status.SKIPPED, f"{step.command[0]} is not on PATH")
        importlib.invalidate_caches()  # an earlier step may have installed wheels
        if missing := [name for name in step.modules if not importlib.util.find_spec(name)]:
            note = f"Python lacks {', '.join(missing)}; install it, or bring its wheel for --wheels"
            return Result(step.name, Status.FAILED, note)
        return None

    def _attempt(self, step: Step, name: str, reserved: float, plain: Sequence[str] = ()) -> Result:
        start = time.monotonic()
        left = self._deadline - start - reserved * self._time_scale
        seconds = min(step.seconds * self._time_scale, left)
        if seconds <= 0:
            return Result(name, Status.NOT_RUN, "the part's time is up; --time-scale gives it more")

        scratch = self._report.scratch
        log, details = scratch / f"{name}.log", scratch / f"{name}.json"
        first_details = str(scratch / f"{step.name}.json")
        arguments = (*step.command, *(step.repeat_arguments if name != step.name else ()))
        command = [
            each.replace(DETAILS, str(details)).replace(FIRST_DETAILS, first_details)
            for each in arguments
        ]
        variables = dict.fromkeys([*self._hanging_paths, *plain], "plain")
        self._report.say(shlex.join([*_settings(variables), *command]))
        status = process.run(
            command, {**self._environment, **variables}, seconds, log, self._report.echo
        )

        result = Result(name, Status.PASSED, "", round(time.monotonic() - start, 1), command)
        output = log.read_text(errors="replace")
        if status is None:
            result.status = Status.TIMED_OUT
            result.note = f"stopped after {seconds:.0f} s; --time-scale gives it more"
        elif step.refusal and step.refusal in output:
            result.status, result.note = Status.SKIPPED, f'it said "{step.refusal}"'
        elif status:
            result.status, result.note = Status.FAILED, _describe_exit(status)
            if step.is_prerequisite and output.strip():
                result.note += f": {output.strip().splitlines()[-1]}"
        if details.exists():
            try:
                result.details = json.loads(details.read_text())
            except ValueError:
                self._report.say(f"{details.name} was cut short, and is only in the archive.")
        return result

    def _diagnose(self, step: Step, result: Result, reserved: float) -> None:
        statuses: list[Status] = []

        def passes_without(paths: Sequence[str]) -> bool:
            nonlocal step
            name = f"{step.name}.repeat-{len(statuses) + 1}"
            self._report.say(f"\n==== {step.name} again, with {len(paths)} fast paths off")
            self._announce(repeat := self._attempt(step, name, reserved, paths))
            if not statuses and result.status is Status.TIMED_OUT:
                seconds = (_PATIENCE * repeat.seconds + 10) / self._time_scale
                step = dataclasses.replace(step, seconds=min(step.seconds, seconds))
            statuses.append(repeat.status)
            return repeat.status is Status.PASSED

        if passes_without(FAST_PATHS):
            suspects = narrow_down(FAST_PATHS, passes_without)
            if set(statuses) == {Status.PASSED} and passes_without(()):
                verdict = "it is intermittent: it passed when it was repeated as it was"
            else:
                result.passes_with = dict.fromkeys(suspects, "plain")
                verdict = f"a fast path is at fault: it passes with {' '.join(_settings(suspects))}"
        elif statuses == [Status.NOT_RUN]:
            verdict = "no time was left to repeat it on the plain kernels"
        else:
            verdict = f"on the plain kernels it {statuses[0].value} too"
        result.note += f"; {verdict}"
