"""`bs.trace(ops=True)` accounts for a step by op."""

import json
import pickle
from xml.etree import ElementTree

import numpy as np
import pytest

import blockspread as bs
from support import models

BATCH = models.batch([6] * 4, [5] * 4)


def step(model, **options):
    with bs.trace(**options) as recorded:
        out = model.forward_backward(**BATCH, micro_batches=2)
    return recorded, float(out.loss)


def test_each_op_lies_within_its_pass_and_changes_no_result(devices):
    model = models.tiny(devices(2))
    plain, loss = step(model)
    gradients = model.grads()
    model.zero_grad()
    recorded, traced_loss = step(model, ops=True)
    assert (plain.ops, plain.peaks, traced_loss) == ([], {}, loss)
    np.testing.assert_equal(model.grads(), gradients)
    passes = {(e.device, e.kind, e.micro_batch): e for e in recorded.events if not e.is_copy}
    assert {(op.device, op.kind, op.micro_batch) for op in recorded.ops} == passes.keys()
    for op in recorded.ops:
        outer = passes[op.device, op.kind, op.micro_batch]
        assert outer.start <= op.start <= op.end <= outer.end
        assert 0 < op.least_seconds < np.inf


def test_the_matmuls_flops_are_what_pytorch_counts(tmp_path):
    import torch
    import transformers
    from torch.utils.flop_counter import FlopCounterMode

    model = models.tiny(["cpu"])
    model.save_pretrained(tmp_path)
    reference = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    with FlopCounterMode(display=False) as counter:
        reference(**{name: torch.tensor(rows) for name, rows in BATCH.items()}).loss.backward()
    ours = sum(op.flops for op in step(model, ops=True)[0].ops if op.weight_shape)
    assert ours == pytest.approx(counter.get_flop_counts()["Global"][torch.ops.aten.mm])


def test_the_table_adds_up_to_all_the_devices_time(tmp_path):
    model = models.tiny(["cpu", "cpu"])
    optimizer = bs.AdamW(model)
    with bs.trace() as outer, bs.trace(ops=True) as recorded:
        model.forward_backward(**BATCH)
        optimizer.step()
    assert outer.events == recorded.events
    assert not outer.ops
    shares = [line.split("%")[0].split()[-1] for line in str(recorded).splitlines()[4:-3]]
    assert sum(map(float, shares)) == pytest.approx(100, abs=0.05 * len(shares))
    # AdamW reads the gradient, and reads and writes the weight and its two moments.
    (update,) = (total for total in recorded.by_op if total.label == "adamw")
    assert update.bytes == 7 * sum(array.nbytes for array in model.grads().values())

    ElementTree.fromstring(f"<div>{recorded._repr_html_()}</div>")
    assert pickle.loads(pickle.dumps(recorded)) == recorded
    recorded.save(tmp_path / "trace.json")
    saved = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(record.get("cat") == "op" for record in saved) == len(recorded.ops)


@pytest.mark.parametrize("tensor_parallel", [1, 3])
def test_generation_is_traced_by_op(devices, tensor_parallel):
    model = models.tiny(devices(3), tensor_parallel=tensor_parallel)
    expected = model.generate(BATCH["input_ids"], max_new_tokens=3).tolist()
    with bs.trace(ops=True) as recorded:
        assert model.generate(BATCH["input_ids"], max_new_tokens=3).tolist() == expected
    names = {(op.kind, op.name) for op in recorded.ops}
    assert {("encode", "attention"), ("decode", "cached_attention")} <= names
    assert (("decode", "all_reduce") in names) == (tensor_parallel == 3)
