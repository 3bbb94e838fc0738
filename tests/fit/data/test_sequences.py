"""Examples that are already in memory are read from any kind of sequence."""

import numpy as np
import pytest

from blockspread._fit.data import Layout
from support.data_files import read_examples

PAIRS = [("a", "x"), ("b", "y")]
RECORDS = [{"prompt": source, "completion": target} for source, target in PAIRS]


class Indexable:
    """Like a PyTorch Dataset, it raises no IndexError to end an iteration."""

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return RECORDS[index % 2]


def read(data, task="seq2seq", most=None):
    examples = read_examples(data, Layout(task), "train", most)
    return [tuple(np.asarray(part).tolist() for part in example[1:3]) for example in examples]


@pytest.mark.parametrize(
    "data",
    [PAIRS, RECORDS, iter(RECORDS), Indexable(), {"input": ["a", "b"], "output": ("x", "y")}],
    ids=["pairs", "dicts", "an iterator", "indexable", "columns"],
)
def test_any_sequence_serves(data):
    assert read(data) == PAIRS


def test_only_the_first_examples_of_an_endless_stream_are_read():
    assert read(iter(lambda: ("a", "x"), None), most=3) == [("a", "x")] * 3


def test_tokenized_examples_lose_their_padding():
    batch = {
        "input_ids": np.array([[5, 6, 7], [0, 8, 9]]),
        "attention_mask": np.array([[1, 1, 1], [0, 1, 1]]),
    }
    assert read(batch, "causal-lm") == [([5, 6, 7], [5, 6, 7]), ([8, 9], [8, 9])]
    batch["labels"] = [[-100, 1, -100], [2, 3, 4]]
    assert read(batch, "causal-lm") == [([5, 6, 7], [-100, 1, -100]), ([8, 9], [3, 4])]
    assert read(batch, "seq2seq") == [([5, 6, 7], [-100, 1]), ([8, 9], [2, 3, 4])]


@pytest.mark.parametrize(
    ("data", "task", "message"),
    [
        ([("a", "x"), "b"], "seq2seq", r"train\[1\]: .* a mapping or a pair, not a str"),
        ([("a", "x"), "b"], "causal-lm", r"train\[1\]: this is another kind .* than train\[0\]"),
        ([("a", "x", "y")], "seq2seq", "not a tuple of 3"),
        ([[5, 6]], "causal-lm", "give ids as"),
        ([{"input_ids": [1]}], "seq2seq", "input_ids, but no labels"),
        ([{"input_ids": [1.5]}], "causal-lm", r"train\[0\]: input_ids must hold integers"),
        ([{"input_ids": [1, 2], "labels": [1]}], "causal-lm", "must match input_ids"),
        ({"train": PAIRS, "test": PAIRS[:1]}, "seq2seq", "Pass one split"),
        ([], "seq2seq", "train holds no examples"),
    ],
)
def test_a_wrong_example_is_named(data, task, message):
    with pytest.raises(ValueError, match=message):
        read(data, task)
