"""A plan matches the memory that the driver hands out, on simulated GPUs and on real ones."""

import gc
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

import blockspread as bs
from blockspread._devices import opening
from blockspread._runtime.buffers import ParamBuffers
from support.effort import THOROUGH
from support.published import LLAMA_8B

MIB = 2**20
GPT2_LARGE = {"model_type": "gpt2", "n_layer": 36, "n_embd": 1280, "n_head": 20}
PARTS = ("weights", "gradients", "optimizer", "activations")

pytestmark = pytest.mark.unsanitized


class Job(NamedTuple):
    config: dict
    work: bs.Workload
    # The config's field for the depth, and the fields that make the model tiny.
    layers: str
    tiny: dict
    is_qlora: bool = False
    # The GPU that it has to fit, with the reserve.
    size: int | None = None

    def model(self, **changes):
        if not self.is_qlora:
            return bs.init(self.config | changes)
        model = bs.init(self.config | changes, dtype="bfloat16", quantize="nf4")
        return model.add_lora(r=16, target_modules="all-linear").gradient_checkpointing_enable()


JOBS = {
    "GPT-2 large": Job(
        GPT2_LARGE,
        bs.Workload(batch_size=1, seq_len=256),
        "n_layer",
        {"n_layer": 1, "n_embd": 64, "n_head": 1, "vocab_size": 64},
    ),
    "QLoRA on Llama-3-8B's blocks": Job(
        # The whole job takes the simulator most of a minute.
        LLAMA_8B if THOROUGH else LLAMA_8B | {"num_hidden_layers": 3},
        bs.Workload(batch_size=2, seq_len=2048 if THOROUGH else 64),
        "num_hidden_layers",
        {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 64, "vocab_size": 64}
        | {"num_attention_heads": 1, "num_key_value_heads": 1},
        is_qlora=True,
        size=8192 * MIB,
    ),
}


def used_bytes():
    """By cuMemGetInfo, so other programs on the GPU count too."""
    _, total, free, *_ = opening.shared_device(0).describe()
    return total - free


def train(model, work):
    """Trains four steps, so that graphs are captured and replayed. Returns the live optimizer."""
    ids = np.arange(work.batch_size * work.seq_len).reshape(work.batch_size, -1)
    optimizer = bs.AdamW(model.train())
    for _ in range(4):
        model.forward_backward(ids, labels=ids)
        assert np.isfinite(optimizer.step())
        optimizer.zero_grad()
    return optimizer


@pytest.fixture
def without_arithmetic(simulator, name):
    """Skips arithmetic and weight loading on the simulator, so that it needs little host memory."""
    if simulator is None:
        yield
        return
    with JOBS[name].model(**JOBS[name].tiny) as tiny:
        # The self-tests need their arithmetic.
        train(tiny.spread_on_devices([0]), bs.Workload(1, 4))
    simulator.skip_arithmetic(True)
    with mock.patch.object(ParamBuffers, "write"):
        yield


@pytest.mark.slow
@pytest.mark.parametrize("name", JOBS)
def test_training_takes_what_was_planned(simulator, capsys, name, without_arithmetic):
    job = JOBS[name]
    work, cap = job.work, job.size and job.size - 512 * MIB
    gc.collect()
    if not bs.plan(job.model(), [0], workload=work).fits:
        pytest.skip("needs a GPU with more free memory")
    at_start = used_bytes()
    # What the libraries keep for the rest of the process is in the reserve, and not in the plan.
    with job.model(**{job.layers: 1}).spread_on_devices([0]) as one_block:
        train(one_block, work)
    before = used_bytes()
    if simulator:
        simulator.take_peak_mapped_bytes(0)

    with job.model().spread_on_devices([0], max_memory=cap, workload=work) as model:
        memory, loaded = model.plan.memory["cuda:0"], used_bytes() - before
        optimizer = train(model, work)
        # Nothing is freed after a step, so the memory in use is at its peak.
        peak, reported = used_bytes() - before, model.peak_bytes()["cuda:0"]
        del optimizer
    planned = sum(memory[part] for part in PARTS)
    figures = {
        "planned weights": memory["weights"],
        "in use after loading": loaded,
        "planned peak": planned,
        "reported peak": reported,
        "in use after training": peak,
        "kept by the libraries": before - at_start,
        "reserve": memory["reserve"],
        "in use after closing": used_bytes() - before,
    }
    with capsys.disabled():
        print(f"\n{name}, on a", "simulated" if simulator else "real", "GPU:")
        print(*(f"  {name}: {size / MIB:,.1f} MiB" for name, size in figures.items()), sep="\n")

    assert planned == pytest.approx(peak, rel=0.02)
    assert memory["weights"] == pytest.approx(loaded, rel=0.02)
    assert reported == planned
    assert peak + before - at_start <= planned + memory["reserve"]
    if simulator:
        assert simulator.take_peak_mapped_bytes(0) - before == pytest.approx(peak, abs=2 * MIB)
        assert used_bytes() == before
