"""Long use keeps memory, threads, open files and reference counts flat."""

import gc
import sys

import numpy as np
import pytest

import blockspread as bs
from support import models, resources
from support.effort import THOROUGH

pytestmark = pytest.mark.unsanitized

CONFIG = models.config(num_layers=1, num_decoder_layers=1, d_model=8, d_ff=8, num_heads=1)
# Objects that the core takes references to. Since Python 3.12 the first few are immortal.
WATCHED = (None, True, False, *map(np.dtype, ("float32", "int64", "bool")))
TYPES = [each for each in vars(bs._core).values() if isinstance(each, type)]
REFERENCES = [f"references to {each}" for each in (*WATCHED, *TYPES)]


def measure(simulator):
    watched, references = (*WATCHED, *TYPES), sys.getrefcount
    gc.collect()
    gc.freeze()  # so that the next collection looks only at what is new
    # An empty slot of the attribute cache holds None, so no attribute is looked up before the
    # count.
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    counts = list(map(references, watched))
    return {
        "heap": resources.heap_bytes(),
        "resident": resources.resident_bytes(),
        "blocks": sys.getallocatedblocks(),
        "threads": len(resources.threads()),
        "files": resources.open_files(),
        "bytes on GPUs": sum(map(simulator.allocated_bytes, range(4))) if simulator else 0,
        "streams and events": simulator.live_streams_and_events() if simulator else 0,
        **dict(zip(REFERENCES, counts, strict=True)),
    }


def assert_flat(one_round, count, simulator):
    """A leak grows in each fifth of the rounds. A table that is enlarged once does not."""
    fifth, readings = count // 5, []
    try:
        for first in range(0, count, fifth):
            for index in range(first, first + fifth):
                one_round(index)
            readings.append(measure(simulator))
    finally:
        gc.unfreeze()
    # The readings themselves take a little, and malloc counts what its threads have cached.
    allowed = {"heap": 8192 + 16 * fifth, "resident": 64 << 10, "blocks": 32}
    growth = {key: np.diff([each[key] for each in readings]).tolist() for key in readings[0]}
    print(growth)
    assert {
        key: increases for key, increases in growth.items() if min(increases) > allowed.get(key, 0)
    } == {}


def count_for(devices, full):
    return full if THOROUGH or devices(1) == ["cpu"] else full // 40


@pytest.mark.slow
def test_steps_with_changing_shapes(devices, simulator):
    model = bs.init(CONFIG).spread_on_devices(devices(2), device_map="even").train(seed=0)
    optimizer, count = bs.AdamW(model, max_grad_norm=1.0), count_for(devices, 2000)
    schedules = ("naive", "gpipe", "1f1b", "zero-bubble")
    # A GPU keeps a graph for each shape that recurs, up to a bound that test_graphs.py checks.
    period = count if devices(1) == ["cpu"] else count // 10

    def step(number):
        index = number % period
        random = np.random.default_rng(index)
        inputs = models.batch(*random.integers(1, 10, (2, random.integers(1, 5))), seed=index)
        model.forward_backward(**inputs, schedule=schedules[index % 4], micro_batches=index % 3 + 1)
        optimizer.step()
        optimizer.zero_grad()
        if index % 10 == 1:
            with bs.trace():
                model(**inputs, output_hidden_states=True).logits.__dlpack__()
            model.generate(inputs["input_ids"], max_new_tokens=2, num_beams=index % 20 // 10 + 1)
            with pytest.raises(ValueError, match="input_ids"):
                model([[models.VOCAB_SIZE]], labels=[[1]])

    assert_flat(step, count, simulator)


@pytest.mark.slow
def test_rounds_of_loading_and_closing(devices, simulator, tmp_path):
    bs.init(CONFIG).save_pretrained(tmp_path)

    def life(index):
        model = bs.load(tmp_path, dtype=("float32", "bfloat16")[index % 2])
        with model.spread_on_devices(devices(2), device_map="even"):
            model.forward_backward([[1, 2]], labels=[[3]])
            bs.AdamW(model).step()

    assert_flat(life, count_for(devices, 200), simulator)
