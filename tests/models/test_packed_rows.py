"""Sequences that are packed into one row, by position_ids that restart, do not see each other."""

import numpy as np
import pytest

from support import families, models, reference
from support.models import assert_step_matches, relative_error

LENGTHS = [[5, 1, 8], [14], [2, 12]]
POSITIONS = np.array([np.concatenate([np.arange(n) for n in row]) for row in LENGTHS])
IDS = np.random.default_rng(0).integers(3, models.VOCAB_SIZE, POSITIONS.shape)
PACKED = {"input_ids": IDS, "position_ids": POSITIONS, "labels": np.where(POSITIONS, IDS, -100)}


def one_in_each_row():
    pieces = np.split(IDS.ravel(), np.flatnonzero(POSITIONS.ravel() == 0)[1:])
    ids = np.array([np.pad(piece, (0, IDS.shape[1] - len(piece))) for piece in pieces])
    labels = np.where((ids != 0) & (np.arange(IDS.shape[1]) > 0), ids, -100)
    return {"input_ids": ids, "attention_mask": (ids != 0).astype(np.int64), "labels": labels}


@pytest.mark.parametrize(
    "name", ["gpt2", "llama 3", "gemma3_text", "opt", "mixtral", "bert", "distilbert"]
)
def test_a_packed_batch_equals_its_sequences_in_rows_of_their_own(devices, name):
    module, apart = families.module(name), one_in_each_row()
    model = families.ours(name, module, devices(2))
    expected = reference.forward(module, apart).logits[apart["attention_mask"] == 1]
    found = model(**PACKED).logits.numpy()
    assert relative_error(found.reshape(expected.shape), expected) < 1e-4
    assert_step_matches(models.step(model, PACKED, micro_batches=4), reference.step(module, apart))


@pytest.mark.parametrize("name", ["qwen3", "mistral"])
def test_transformers_reads_packed_rows_the_same_way(name):
    module = families.module(name, use_cache=False)
    inputs = PACKED | {"labels": IDS}  # each sequence's last token predicts the next one's first
    found = models.step(families.ours(name, module, ["cpu", "cpu"]), inputs)
    assert_step_matches(found, reference.step(module, inputs))


def test_with_a_mask_a_row_is_one_sequence_as_in_transformers():
    module, inputs = families.module("qwen3"), PACKED | {"attention_mask": np.ones_like(IDS)}
    model = families.ours("qwen3", module, ["cpu"])
    assert_step_matches(models.step(model, inputs), reference.step(module, inputs))
    assert abs(float(model(**inputs).loss) - float(model(**PACKED).loss)) > 1e-3


def test_xlms_pairs_of_translations_attend_to_each_other_as_in_transformers():
    module, inputs = families.module("xlm"), PACKED | {"langs": (np.arange(14) == POSITIONS) * 1}
    found = models.step(families.ours("xlm", module, ["cpu"]), inputs)
    assert_step_matches(found, reference.step(module, inputs))


def test_dropout_does_not_depend_on_how_packed_rows_are_split():
    model = families.ours("gpt2", families.module("gpt2"), ["cpu", "cpu"])
    steps = [models.step(model.train(seed=1), PACKED, micro_batches=n) for n in (1, 5)]
    assert_step_matches(*steps)


def test_a_sequence_classifier_refuses_packed_rows():
    module = families.module("gpt2 classifier")
    with pytest.raises(ValueError, match="position_ids of row 0 restart"):
        families.ours("gpt2 classifier", module, ["cpu"])(IDS, position_ids=POSITIONS)
