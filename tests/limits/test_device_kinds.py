"""A kind of device that has no back end is refused by name, wherever a device can be given."""

import functools

import pytest
import torch

import blockspread as bs
from blockspread import cli
from support import models
from support.capsules import Producer

KINDS = pytest.mark.parametrize(
    ("device", "kind"),
    [
        ("xla", "xla"),
        ("TPU:0", "tpu"),
        (torch.device("mps"), "mps"),
        (torch.device("xpu", 1), "xpu"),
    ],
    ids=str,
)


def refusal(kind):
    return pytest.raises(ValueError, match=f"no back end for {kind} devices.*cuda:N")


def a_module():
    return torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))


@KINDS
def test_in_a_placement(device, kind):
    model = bs.init(models.config())
    calls = [model.spread_on_devices, functools.partial(bs.plan, model)]
    for call in [*calls, functools.partial(bs.spread_on_devices, a_module())]:
        for options in [
            {"devices": device},
            {"devices": ["cpu", device]},
            {"device_map": {"": device}},
            {"devices": ["cpu"], "device_map": {"": device}},
            {"devices": ["cpu"], "device_map": {device: [0, 1]}},
            {"devices": ["cpu"], "max_memory": {device: "1GiB"}},
            {"max_memory": {device: "1GiB"}},
            {"devices": ["cpu"], "output_device": device},
        ]:
            with refusal(kind):
                call(**options)


@KINDS
def test_as_a_destination(device, kind):
    for move in (bs.transfer([1], "cpu").to, functools.partial(bs.gather, a_module())):
        with refusal(kind):
            move(device)


def test_as_the_place_of_a_tensor():
    with refusal("mps"):
        bs.transfer(Producer(None, [1], device=(8, 0)), "cpu")


def test_before_a_model_is_looked_for(tmp_path):
    with refusal("xla"):
        bs.spread_on_devices(tmp_path / "absent", ["xla"])


@pytest.mark.parametrize(
    "command",
    [
        "devices",
        "plan ./absent",
        "generate ./absent a",
        "finetune ./absent --train a --output-dir b",
    ],
)
def test_on_the_command_line(capsys, command):
    assert cli.main([*command.split(), "--devices", "cpu,tpu"]) == 1
    assert "no back end for tpu devices" in capsys.readouterr().err
