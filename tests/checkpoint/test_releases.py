"""What each release saved must load in every later release.

releases/ has a folder for each release, which is never changed. make_release.py adds the current
version's. Each folder has the same tiny run in every format, and `expected.json`, with a digest of
its weights and the losses of the following steps.
"""

import hashlib
import json
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import blockspread as bs
from support import jobs

RELEASES = Path(__file__).with_name("releases")
CONFIG = {"model_type": "gpt2", "n_layer": 2, "n_embd": 4, "n_head": 2, "n_inner": 6}
CONFIG |= {
    "initializer_range": 0.5,
    "vocab_size": 11,
    "n_positions": 8,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
IDS = np.arange(24).reshape(4, 6) ** 2 % 11
FIT = {"max_steps": 4, "batch_size": 2, "learning_rate": 0.01, "logging_steps": 1, "quiet": True}
ROWS = [{"input_ids": row} for row in IDS.tolist()]
OPTIMIZERS = {
    "adamw": lambda model: bs.AdamW(model, lr=0.01, eps=1e-4),
    "adafactor": lambda model: bs.Adafactor(model, beta1=0.5, eps=(1e-8, 1e-3)),
}


def train(model, optimizer, steps):
    losses = []
    for _ in range(steps):
        losses.append(float(model.train().forward_backward(IDS, labels=IDS).loss))
        optimizer.step()
        optimizer.zero_grad()
    return losses


def digest(model):
    weights = sorted(model.state_dict().items())
    return hashlib.sha256(b"".join(name.encode() + w.tobytes() for name, w in weights)).hexdigest()


def loss_of(model):
    return float(model.eval()(IDS, labels=IDS).loss)


def losses_of(result):
    return [entry["loss"] for entry in result.history]


@pytest.fixture(params=sorted(RELEASES.glob("*")), ids=lambda path: path.name)
def release(request):
    return request.param, json.loads((request.param / "expected.json").read_text())


def test_this_version_has_its_folder():
    names = ["expected.json", "interface.txt", "pickles/expected.json", "tuning/expected.json"]
    assert all((RELEASES / bs.__version__ / name).is_file() for name in names)


@pytest.mark.parametrize(("name", "optimizer"), [("whole", "adamw"), ("parts", "adafactor")])
def test_a_checkpoint_resumes(release, devices, name, optimizer):
    folder, expected = release
    model = bs.init(CONFIG, seed=9).spread_on_devices(devices(2), device_map="even")
    optimizer = OPTIMIZERS[optimizer](model)
    assert bs.load_checkpoint(folder / name, model, optimizer) == {"epoch": 3}
    assert (digest(model), optimizer.steps) == (expected[name]["digest"], 3)
    assert train(model, optimizer, 3) == pytest.approx(expected[name]["losses"], rel=1e-5)


def test_a_model_and_an_adapter_open(release):
    folder, expected = release
    model = bs.load(folder / "model").spread_on_devices(["cpu"])
    assert digest(model) == expected["model"]
    assert loss_of(model.load_adapter(folder / "adapter")) == pytest.approx(
        expected["adapter"], 1e-5
    )


@pytest.mark.parametrize(("saved", "place"), [("fit", "checkpoint-2"), ("stopped", ".")])
def test_a_run_of_fit_resumes(release, tmp_path, saved, place):
    folder, expected = release
    shutil.copytree(folder / saved, tmp_path / place, dirs_exist_ok=True)
    result = bs.fit(
        folder / "model", ROWS, output_dir=tmp_path, resume=True, devices=["cpu"], **FIT
    )
    assert losses_of(result) == pytest.approx(expected["fit"], rel=1e-5)


def save_checkpoint(folder, model, optimizer):
    optimizer = OPTIMIZERS[optimizer](model.train(seed=1))
    train(model, optimizer, 3)
    bs.save_checkpoint(folder, model, optimizer, extra={"epoch": 3})
    return {"digest": digest(model), "losses": train(model, optimizer, 3)}


def save_stopped_fit(folder):
    """The output folder that Ctrl-C leaves, after one step."""
    options = {"output_dir": folder / "stopped", "devices": ["cpu"], **FIT}
    with pytest.raises(KeyboardInterrupt):
        bs.fit(
            folder / "model", ROWS, callback=lambda _: signal.raise_signal(signal.SIGINT), **options
        )


def save_release(folder):
    folder.mkdir(parents=True)
    model = bs.init(CONFIG).spread_on_devices(["cpu"])
    model.save_pretrained(folder / "model")
    expected = {"model": digest(model)}
    expected["whole"] = save_checkpoint(folder / "whole", model.add_lora(r=2), "adamw")
    model.save_adapter(folder / "adapter")
    expected["adapter"] = loss_of(model)

    status, output, errors = jobs.run(2, __file__, folder)
    assert status == 0, errors
    expected["parts"] = json.loads(output)

    run = bs.fit(folder / "model", ROWS, output_dir=folder / "run", save_steps=2, **FIT)
    expected["fit"] = losses_of(run)
    (folder / "run/checkpoint-2").rename(folder / "fit")
    shutil.rmtree(folder / "run")
    save_stopped_fit(folder)
    (folder / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")


if __name__ == "__main__":  # one of the two processes that write a checkpoint in parts
    mesh, root = bs.Mesh(pipeline=2), Path(sys.argv[1])
    placed = bs.load(root / "model").spread_on_devices(["cpu"], mesh=mesh, device_map="even")
    found = save_checkpoint(root / "parts", placed, "adafactor")
    if mesh.rank == 0:
        print(json.dumps(found))
