"""What must work wherever the package has been installed. It needs nothing else, not even pytest.

tests/check_install.sh runs it, and so does the build of each published wheel.
"""

import importlib.resources
import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import numpy as np

import blockspread as bs

ROOT = Path(__file__).resolve().parents[1]
COMMAND = Path(sys.executable).with_name("blockspread")


def output_of(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


assert ROOT not in Path(bs.__file__).resolve().parents, "this is the checkout's copy"
assert not importlib.util.find_spec("torch"), "the environment is meant to lack PyTorch"
for name in ("py.typed", "_core.pyi"):
    assert (importlib.resources.files(bs) / name).is_file(), name
print(f"blockspread {bs.__version__}, Python {sys.version.split()[0]}, NumPy {np.__version__}")

print(output_of(COMMAND, "devices"))
print(output_of(sys.executable, ROOT / "examples/train_tiny.py").splitlines()[-1])
demo = json.loads(output_of(COMMAND, "demo", "--json"))
assert set(demo["steps"]) == {"naive", "pipelined"}
assert 0 < demo["loss"] < (3 if demo["pretrained"] else np.inf), demo["loss"]
print(f"The demo ran, with a loss of {demo['loss']:.3f}.")
