"""What users pickled with a release must open in every later one.

A pickle names the module of each class in it, private ones too, so moving a class breaks these
files. make_release.py adds the current version's.
"""

import functools
import json
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import blockspread as bs
import blockspread.torch
from support import calls, tuning

RELEASES = Path(__file__).with_name("releases")
CONFIG = {"model_type": "gpt2", "n_layer": 2, "n_embd": 4, "n_head": 2, "vocab_size": 11}
CONFIG |= {"n_positions": 8, "bos_token_id": 0, "eos_token_id": 0}
IDS = np.arange(12).reshape(2, 6) % 11
ROWS = torch.linspace(-1, 1, 12).reshape(4, 3)


@pytest.fixture(params=sorted(RELEASES.glob("*")), ids=lambda path: path.name)
def release(request):
    folder = request.param / "pickles"
    return folder, json.loads((folder / "expected.json").read_text())


def public(name):
    return functools.reduce(getattr, name.split("."), bs)


def having(name):
    """Parametrizes a test by the releases that pickled such a file."""
    found = sorted(RELEASES.glob(f"*/pickles/{name}"))
    folders = [path.parent.parent for path in found]
    return pytest.mark.parametrize("release", folders, indirect=True, ids=lambda path: path.name)


def test_an_output_and_its_tensors_open(release):
    folder, expected = release
    output = pickle.loads((folder / "output.pickle").read_bytes())
    assert isinstance(output, bs.Output)
    assert isinstance(output.logits, bs.Tensor)
    assert (output.logits.tolist(), float(output.loss)) == (expected["logits"], expected["loss"])


def test_a_plan_and_its_workload_open_and_are_shown(release):
    folder, expected = release
    plan, workload = pickle.loads((folder / "plan.pickle").read_bytes())
    assert isinstance(plan, bs.Plan)
    assert workload == bs.Workload(batch_size=2, seq_len=8)
    assert plan.to_dict().items() >= expected["plan"].items()
    assert "cuda:1" in repr(plan)
    assert "cuda:1" in plan._repr_html_()


def test_a_tokenizer_opens_without_its_files(release):
    tokenizer = pickle.loads((release[0] / "tokenizer.pickle").read_bytes())
    assert type(tokenizer) is bs.Tokenizer
    ids = tokenizer(["say one", "two"])["input_ids"]
    assert ids.tolist() == [tuning.ids("say one </s>"), tuning.ids("<pad> two </s>")]
    assert tokenizer.batch_decode(ids) == ["say one", "two"]


def test_every_public_class_and_function_is_found(release):
    """A `functools.partial` of one, or a config that holds one, pickles it by its module."""
    pickles = pickle.loads((release[0] / "names.pickle").read_bytes())
    assert len(pickles) > 40
    for name, pickled in pickles.items():
        assert name == "Tokenizer" or pickle.loads(pickled) is public(name), name


@pytest.mark.unsanitized
def test_a_placed_module_opens_still_placed(release):
    folder, expected = release
    module = torch.load(folder / "module.pt", weights_only=False)
    assert module.hf_device_map == expected["device_map"]
    torch.testing.assert_close(module(ROWS), torch.tensor(expected["outputs"]))

    def squares(outputs, *_):
        return outputs.square().mean()

    bs.forward_backward(module, ROWS, loss_fn=squares, micro_batches=2)
    pipelined = [weight.grad.clone() for weight in module.parameters()]
    bs.gather(module, "cpu").zero_grad()
    squares(module(ROWS)).backward()
    torch.testing.assert_close(pipelined, [weight.grad for weight in module.parameters()])


@pytest.mark.unsanitized
@having("pipelined.pt")
def test_a_pipelined_module_opens_still_pipelined(release):
    folder, expected = release
    module = torch.load(folder / "pipelined.pt", weights_only=False)
    with bs.trace() as trace:
        outputs = module(ROWS)
        outputs.sum().backward()
    assert calls.order(trace) == "ffbb"
    torch.testing.assert_close(outputs, torch.tensor(expected["outputs"]))
    torch.testing.assert_close(module[0][0].bias.grad, torch.tensor(expected["gradient"]))


@having("generated.pickle")
def test_what_was_generated_opens(release):
    folder, expected = release
    output = pickle.loads((folder / "generated.pickle").read_bytes())
    assert isinstance(output, bs.GenerateOutput)
    assert [output.sequences.tolist(), output.scores[-1].tolist()] == expected["generated"]


@having("trace.pickle")
def test_a_trace_opens_and_is_shown(release, tmp_path):
    folder, expected = release
    trace = pickle.loads((folder / "trace.pickle").read_bytes())
    assert isinstance(trace, bs.Trace)
    assert [[each.label, each.end] for each in trace.events + trace.ops] == expected["trace"]
    assert trace.by_op
    assert "cpu" in str(trace)
    assert "cpu" in trace._repr_html_()
    trace.save(tmp_path / "trace.json")


def save_pickles(folder):
    folder.mkdir()
    model = bs.init(CONFIG).spread_on_devices(["cpu"])
    with bs.trace(ops=True) as trace:
        output = model(IDS, labels=IDS)
    (folder / "output.pickle").write_bytes(pickle.dumps(output))
    expected = {"logits": output.logits.tolist(), "loss": float(output.loss)}

    (folder / "trace.pickle").write_bytes(pickle.dumps(trace))
    expected["trace"] = [[each.label, each.end] for each in trace.events + trace.ops]
    settings = {"return_dict_in_generate": True, "output_scores": True, "num_beams": 2}
    generated = model.generate(IDS[:1], max_new_tokens=2, **settings)
    (folder / "generated.pickle").write_bytes(pickle.dumps(generated))
    expected["generated"] = [generated.sequences.tolist(), generated.scores[-1].tolist()]

    workload = bs.Workload(batch_size=2, seq_len=8)
    plan = bs.plan(CONFIG, [0, 1], max_memory="1GiB", workload=workload, device_map="even")
    (folder / "plan.pickle").write_bytes(pickle.dumps((plan, workload)))
    expected["plan"] = plan.to_dict()

    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        patch.chdir(scratch)
        tokenizer = bs.load_tokenizer(str(tuning.save_model(Path("tokenizer"), "seq2seq")))
    tokenizer.padding_side = "left"
    (folder / "tokenizer.pickle").write_bytes(pickle.dumps(tokenizer))

    names = [*bs.__all__, *(f"torch.{name}" for name in blockspread.torch.__all__)]
    names = {name: pickle.dumps(public(name)) for name in names}
    (folder / "names.pickle").write_bytes(pickle.dumps(names))

    torch.manual_seed(0)
    module = nn.Sequential(*(nn.Sequential(nn.Linear(3, 3), nn.Tanh()) for _ in range(4)))
    bs.spread_on_devices(module, ["cpu", "cpu"], device_map="even")
    torch.save(module, folder / "module.pt")
    expected["device_map"] = module.hf_device_map
    expected["outputs"] = module(ROWS).tolist()
    torch.save(bs.spread_on_devices(module, micro_batches=2), folder / "pipelined.pt")
    bs.gather(module)(ROWS).sum().backward()
    expected["gradient"] = module[0][0].bias.grad.tolist()
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
