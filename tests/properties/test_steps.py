"""Any family, shape, mask, input layout, map and schedule gives transformers' step."""

import numpy as np
import pytest
import torch

import blockspread as bs
from support import families, models, reference
from support.effort import THOROUGH
from support.models import assert_step_matches, relative_error

NAMES = [name for name in families.FAMILIES if families.task_of(name) != "encoder"]
SCHEDULES = ("auto", "naive", "gpipe", "1f1b", "zero-bubble")


def pick(random, choices):
    return choices[random.integers(len(choices))]


def draw_mask(random, shape):
    """Each row is whole, padded on either side or both, full of holes, or empty."""
    places = np.arange(shape[1])

    def row():
        first, last = np.sort(random.integers(shape[1], size=2))
        left, right, holes = places >= first, places <= last, random.random(shape[1]) < 0.6
        return pick(random, [places >= 0, left, right, left & right, holes, holes, places < 0])

    return np.array([row() for _ in range(shape[0])], np.int64)


def draw_sequence_labels(random, name, inputs):
    """A pooled token must be visible, so each row gets a visible first token and end token."""
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    ids[ids <= 2] = 3
    rows, ends = np.arange(len(ids)), random.integers(1, ids.shape[1], len(ids))
    ids[rows, ends] = 2
    mask[:, 0] = mask[rows, ends] = 1
    mask[np.arange(ids.shape[1]) > ends[:, None]] = 0
    ids[np.arange(ids.shape[1]) > ends[:, None]] = families.FAMILIES[name][1].get("pad_token_id", 1)
    labels = families.batch(name)["labels"]
    if families.FAMILIES[name][1]["num_labels"] == 1:
        labels += 10  # the squared error of a target near its prediction has few correct digits
    return labels[random.choice([0, 2, 3, 4], len(ids))]


def draw_batch(random, name):
    task, config = families.FAMILIES[name]
    rows, source, target = random.integers([1, 2, 1], [6, 20, 20])
    inputs = {"input_ids": random.integers(models.VOCAB_SIZE, size=(rows, source))}
    inputs["attention_mask"] = draw_mask(random, (rows, source))
    shape = (rows, target if task == "seq2seq" else source)
    if task == "seq2seq" and random.random() < 0.7:
        inputs["decoder_attention_mask"] = draw_mask(random, shape)
    if task == "causal-lm" and random.random() < 0.5:
        inputs["position_ids"] = random.integers(40, size=shape).cumsum(1).clip(max=39)
    if "type_vocab_size" in config and random.random() < 0.5:
        inputs["token_type_ids"] = random.integers(config["type_vocab_size"], size=shape)
    if config.get("n_langs", 1) > 1:
        inputs["langs"] = random.integers(config["n_langs"], size=shape)
    if task == "sequence-classification":
        return inputs | {"labels": draw_sequence_labels(random, name, inputs)}
    scored = draw_mask(random, shape)  # whether or not those positions are masked
    scored[random.integers(rows), -1] = 1
    if config["model_type"] in families.EAGER_ONLY:  # eager attention differs on fully masked rows
        inputs["attention_mask"][:, -2] = 1
        scored[:, 1:] &= inputs["attention_mask"][:, :-1]
    classes = config.get("num_labels", models.VOCAB_SIZE)
    inputs["labels"] = np.where(scored, random.integers(classes, size=shape), -100)
    if config["model_type"] == "mbart":  # transformers starts a row with a label that is no pad
        inputs["labels"][:, 0] = inputs["labels"][:, 0].clip(min=2)
    return inputs


def disguise(random, name, array):
    """The same numbers in another type and layout, from another library or on a GPU."""
    types = ["int8", "int16", "int32", "int64"]
    types += ["uint8", "uint16", "uint64"] * (name != "labels") + ["bool"] * ("mask" in name)
    types = ["float32", "float64"] if array.dtype.kind == "f" else types
    steps = [pick(random, [1, 2, -1, -3]) for _ in array.shape]
    size = np.abs(steps) * array.shape
    around = np.full(size, 99, pick(random, types), order=pick(random, "CF"))
    view = around[tuple(slice(None, None, step) for step in steps)]
    view[...] = array
    forms = [lambda: view, view.tolist, lambda: bs.transfer(view, bs.devices()[0])]
    return pick(random, forms + [lambda: torch.from_numpy(view)] * 2 * (min(steps) > 0))()


def draw_map(random, model, count):
    """A named device map, or a random device for every unit, with cuts inside blocks."""
    if random.random() < 0.3:
        return pick(random, ["auto", "even", "balanced", "sequential", "v"])
    units = [
        name
        for name, kind in model._state.definition.graph.units()
        if kind != "head_part" and (kind != "mlp" or random.random() < 0.5)
    ]
    placed = random.integers(count, size=len(units))
    return dict(zip(units, pick(random, [placed, np.sort(placed)]).tolist(), strict=True))


@pytest.mark.parametrize("seed", range(15 * len(NAMES)) if THOROUGH else range(0, len(NAMES), 4))
def test_a_random_step(gpus, seed):
    random, name = np.random.default_rng(seed), NAMES[seed % len(NAMES)]
    module = families.module(name)
    model = bs.load(module.state_dict(), config=module.config, task=families.task_of(name))
    listed = [pick(random, ["cpu", "cpu", *gpus(2)]) for _ in range(random.integers(2, 5))]
    with models.ignoring_spare_devices():
        model.spread_on_devices(listed, device_map=draw_map(random, model, len(listed)))
        if random.random() < 0.3:
            model.gradient_checkpointing_enable()

    for schedule in random.permutation(SCHEDULES)[:2]:
        inputs = draw_batch(random, name)
        given = {key: disguise(random, key, array) for key, array in inputs.items()}
        given["micro_batches"] = pick(random, [None, 1, 2, 3, 7])
        # PyTorch's fused kernel rebuilds a fully masked row's probabilities wrongly going backward.
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            expected = reference.step(module, inputs)
        assert_step_matches(models.step(model, given, schedule=str(schedule)), expected)

    logits, expected = model(**given).logits.numpy(), reference.forward(module, inputs).logits
    key = "decoder_attention_mask" if model.task == "seq2seq" else "attention_mask"
    kept = inputs.get(key, np.ones(logits.shape[:2])).astype(bool)
    kept = ... if model.task == "sequence-classification" else kept
    assert relative_error(logits[kept], expected[kept]) < 1e-4
