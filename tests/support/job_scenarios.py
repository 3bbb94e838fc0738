"""Whole jobs that write files and can be resumed, and what must hold after a fault in one."""

import contextlib
import dataclasses
import gc
import io
import json
import os
import re
import shutil
import signal
import threading
import warnings
from collections.abc import Callable

from safetensors.numpy import load_file

from blockspread import cli
from blockspread._placement import advice
from support import chats, injection, tuning
from support.data_files import json_lines
from support.scenarios import is_close

_SIZES = {
    "hidden_size": 4,
    "intermediate_size": 4,
    "num_hidden_layers": 1,
    "initializer_range": 0.5,
}
_WORDS = tuning.DIGITS[:3]
DATA = {
    "chats": [{"messages": chats.chat(f"say {word}", word)} for word in _WORDS],
    "preferences": [{"prompt": "say", "chosen": f" {word}", "rejected": " six"} for word in _WORDS],
    "prompts": [{"prompt": f"say {word}"} for word in _WORDS],
}
_FIT = {"max_steps": 2, "batch_size": 2, "logging_steps": 1, "save_steps": 1, "devices": ["cpu"]}
_FIT |= {"save_total_limit": 1, "optim": "sgd", "resume": True}


def prepare(folder):
    chats.save_model(folder / "model", **_SIZES)
    for name, rows in DATA.items():
        (folder / f"{name}.jsonl").write_text(json_lines(rows))
    return folder


def _fit(folder, out, name, **options):
    data = folder / f"{name}.jsonl"
    result = tuning.fit(folder / "model", data, data, output_dir=out, **_FIT | options)
    result.model.close()
    losses = [entry.get("loss", entry.get("eval_loss")) for entry in result.history]
    return {"losses": losses, "weights": load_file(out / "model.safetensors")}


def fit_packed_chats(folder, out):
    return _fit(folder, out, "chats", packing=True, max_seq_length=64, lora_r=2)


def fit_preferences(folder, out):
    return _fit(folder, out, "preferences")


class CommandError(Exception):
    """The command reported an error, and returned the status 1."""


def answer_prompts(folder, out):
    words = [folder / "model", "--input", folder / "prompts.jsonl", "--output", out / "a.jsonl"]
    words += ["--resume", "--devices=cpu", "--max-new-tokens=2", "--max-rows=1", "--no-chat"]
    with contextlib.redirect_stderr(io.StringIO()) as notes:
        if status := cli.main(["generate", *map(str, words)]):
            raise KeyboardInterrupt if status == 130 else CommandError(notes.getvalue())
    return [json.loads(line)["ids"] for line in (out / "a.jsonl").read_text().splitlines()]


# Each job resumes from whatever is in its output folder.
JOBS = [fit_packed_chats, fit_preferences, answer_prompts]


def _surroundings():
    return {
        "handlers": [signal.getsignal(number) for number in sorted(signal.valid_signals())],
        "threads": threading.enumerate(),
        "warnings": (list(warnings.filters), warnings.showwarning),
        "advice": advice.reader(),
        "collector": gc.isenabled(),
    }


@dataclasses.dataclass
class JobSweep:
    """Stops a job at one injection point after another, and runs it again to its end."""

    folder: object
    job: Callable
    fault: Callable
    errors: tuple

    def run(self, sample, thorough=None, within=""):
        """Returns how many runs met the fault. `within` is a pattern for their call stacks."""
        with injection.hooked():
            points = [at for at in self._record_expected() if re.search(within, str(at))]
            held, met = injection.holdings(None), 0
            for after in injection.choose(points, sample, self.job.__name__, thorough):
                try:
                    met += self._inject(after)
                    assert injection.holdings(None) == held
                except BaseException as error:
                    raise AssertionError(f"at injection point {after}") from error
        return met

    def _fresh(self):
        shutil.rmtree(out := self.folder / "out", ignore_errors=True)
        return out

    def _record_expected(self):
        self._result = self.job(self.folder, out := self._fresh())
        self._files = set(os.listdir(out))
        out = self._fresh()
        with self.fault(-1) as tally:
            self.job(self.folder, out)
        return tally.points

    def _inject(self, after):
        out, surroundings, error = self._fresh(), _surroundings(), None
        try:
            with warnings.catch_warnings(), self.fault(after) as tally:
                warnings.filterwarnings("ignore", ".*(not be removed|holds every weight)")
                self.job(self.folder, out)
        except self.errors as caught:
            error = caught  # as a notebook does, keep it and its frames
            assert tally.injected
        assert _surroundings() == surroundings
        assert is_close(self.job(self.folder, out), self._result)
        assert set(os.listdir(out)) == self._files
        return error is not None or tally.injected
