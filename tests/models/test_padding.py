"""A row has the loss that it has alone, or a warning says why not."""

import contextlib

import numpy as np
import pytest
import transformers

import blockspread as bs
from support import families, models, reference
from support.adapters import base

pytestmark = pytest.mark.filterwarnings("error::blockspread.Warning")
ROWS = [[5, 6, 7], [8, 9, 10, 11, 12, 13]]
MOVED, SCORED = "moves its tokens to later positions", "first token is scored from the padding"


def padded(side):
    ids = np.array([[1] * 3 + ROWS[0] if side == "left" else ROWS[0] + [1] * 3, ROWS[1]])
    return {"input_ids": ids, "attention_mask": ids != 1, "labels": np.where(ids != 1, ids, -100)}


def first_loss(model, **inputs):
    return float(model(**inputs, reduction="none").loss.numpy()[0].sum())


@pytest.mark.parametrize(
    ("name", "causes"),
    [
        ("gpt2", [MOVED, SCORED]),
        ("llama", [SCORED]),
        ("opt", [SCORED]),
        ("bert", [MOVED]),
        ("bart", [MOVED]),
        ("roberta", []),
        ("t5", []),
    ],
)
def test_left_padding_warns_where_it_changes_the_loss_and_the_advice_works(name, causes):
    model, left, right = base(name, ["cpu"]), padded("left"), padded("right")
    if model.task == "seq2seq":
        left["labels"] = right["labels"]
    alone = pytest.approx(first_loss(model, input_ids=ROWS[:1], labels=ROWS[:1]), rel=1e-5)
    with pytest.warns(bs.Warning) if causes else contextlib.nullcontext([]) as warned:
        assert (first_loss(model, **left) == alone) == (not causes)
    message = " ".join(str(each.message) for each in warned)
    assert [cause for cause in (MOVED, SCORED) if cause in message] == causes
    assert first_loss(model, **right) == alone

    if "position_ids" in message:
        left["position_ids"] = np.maximum(np.cumsum(left["attention_mask"], 1) - 1, 0)
    if "the label -100" in message:
        left["labels"][[0, 1], [3, 0]] = -100
    if model.task != "seq2seq":
        assert first_loss(model, **left) == alone


@pytest.mark.parametrize("name", ["gpt2", "llama 3", "opt", "gemma2"])
def test_a_flattened_batch_has_the_separate_sequences_loss(devices, name):
    batch = transformers.DataCollatorWithFlattening()([{"input_ids": row} for row in ROWS])
    expected = reference.step(families.module(name), padded("right"))
    model = base(name, devices(2))
    assert float(model(**batch).loss) == pytest.approx(expected[0], rel=1e-5)
    models.assert_step_matches(models.step(model, batch), expected)
