"""Writes releases/<version>/, which every later version must be able to open.

Run it with PYTHONPATH=python:tests, as the last step before a release. It needs MPI.
"""

import shutil
import signal
import tempfile
from pathlib import Path

import blockspread as bs
from checkpoint import test_released_pickles, test_released_tuning, test_releases
from package.test_interface import interface

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
    # Checkpoints record where their model was, and that place must not exist afterwards.
    with tempfile.TemporaryDirectory() as scratch:
        test_releases.save_release(folder := Path(scratch, "release"))
        test_released_tuning.save_tuning(folder / "tuning")
        test_released_pickles.save_pickles(folder / "pickles")
        (folder / "interface.txt").write_text("".join(f"{line}\n" for line in interface()))
        shutil.rmtree(target := test_releases.RELEASES / bs.__version__, ignore_errors=True)
        shutil.copytree(folder, target)
