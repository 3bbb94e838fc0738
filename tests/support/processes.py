"""Runs Python in a process of its own."""

import os
import subprocess
import sys
import textwrap

# The variables that hide real and simulated GPUs from a process.
NO_GPUS = {"CUDA_VISIBLE_DEVICES": "", "SIMULATED_CUDA_DEVICES": "0"}


def run(*arguments, **environment):
    """Variables that are None are removed from the environment."""
    merged = {
        key: value for key, value in {**os.environ, **environment}.items() if value is not None
    }
    return subprocess.run(
        [sys.executable, *arguments], env=merged, capture_output=True, text=True, timeout=600
    )


def script(code, **environment):
    """Runs a script, asserts that it succeeds, and returns its output."""
    result = run("-c", textwrap.dedent(code), **environment)
    assert result.returncode == 0, f"status {result.returncode}: {result.stderr}"
    return result.stdout.strip()


def rerun_on_sm_75(request, selection):
    """Runs the chosen tests of the calling test's file in a new process, on a simulated sm_75."""
    pytest = ["-m", "pytest", "-q", "-p", "no:cacheprovider"]
    return run(*pytest, request.path, "-k", selection, SIMULATED_CUDA_ARCHITECTURE="75")
