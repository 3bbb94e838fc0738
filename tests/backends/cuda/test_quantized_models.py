"""Quantized models in 16 bits, against a float32 model on a CPU with their decoded weights."""

import os

import numpy as np
import pytest

import blockspread as bs
from blockspread import _core
from support import models

LLAMA = {
    "model_type": "llama",
    "vocab_size": models.VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.125,
}
CONFIGS = {
    "llama": LLAMA | {"attention_bias": True},
    "mixtral": LLAMA | {"model_type": "mixtral", "num_local_experts": 2},  # so no choice is close
}
QUANTIZE = {"*": "nf4", "lm_head": "int8"}
TOLERANCES = {"float16": 0.005, "bfloat16": 0.04}
CASES = pytest.mark.parametrize(
    ("family", "dtype"), [("llama", "bfloat16"), ("mixtral", "float16")]
)


@pytest.fixture
def pair(family, dtype, gpus):
    config = CONFIGS[family]
    with bs.init(config, seed=0, dtype=dtype, quantize=QUANTIZE) as model:
        weights = model.spread_on_devices(gpus(1)).state_dict()
        with bs.load(weights, config=config, dtype="float32") as reference:
            yield model, reference.spread_on_devices(["cpu"])


def assert_near(found, expected, dtype):
    assert np.linalg.norm(found - expected) <= TOLERANCES[dtype] * np.linalg.norm(expected)


@CASES
def test_lora_gets_the_float_models_gradients_in_every_replay(pair, dtype):
    model, reference = (each.add_lora(r=8, target_modules="all-linear") for each in pair)
    batch = models.batch((24, 17), (24, 17))
    loss, gradients = models.step(reference, batch)
    graphs = _core.launched_graphs()
    first, *_, last = (models.step(model, batch) for _ in range(4))
    assert _core.launched_graphs() > graphs or os.environ.get("BLOCKSPREAD_GRAPHS") == "plain"
    assert_near(first[0], loss, dtype)
    for name, expected in gradients.items():
        assert_near(first[1][name], expected, dtype)
        np.testing.assert_array_equal(last[1][name], first[1][name])


@CASES
@pytest.mark.parametrize("beams", [1, 3])
def test_generation_replays_graphs_of_the_few_row_kernel(pair, dtype, beams, simulator):
    (model, reference), prompt, count = pair, np.array([[5, 9, 3, 7]]), 6
    options = {"min_new_tokens": count, "max_new_tokens": count, "num_beams": beams}
    model.generate(prompt, **options)  # it also runs the self-tests
    graphs = _core.launched_graphs()
    decoded = simulator and simulator.launch_count("bs_dequantize")
    tokens = np.asarray(model.generate(prompt, **options))
    assert _core.launched_graphs() > graphs or os.environ.get("BLOCKSPREAD_GRAPHS") == "plain"
    if simulator:  # only the embedding is decoded, perhaps also in a step that was queued ahead
        assert simulator.launch_count("bs_dequantize") - decoded <= count + 1
    best = np.asarray(reference.generate(prompt, **options))
    losses = [float(reference(ids, labels=ids).loss) for ids in (tokens, best)]
    assert_near(*losses, dtype)  # rounding may decide a near tie
