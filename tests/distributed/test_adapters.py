"""A mesh scores pairs, with or without the adapter, and trains new tokens."""

import contextlib

import numpy as np
import pytest

import blockspread as bs
from blockspread._runtime import scoring
from support import meshes
from support.meshes import Shape, source

PAIRS = [[3, 4, 5], [6], [7, 8], [9] * 9], [[10], [11, 12, 13], [14, 15], [16] * 5]


def scores(shape, source):
    usual, scoring._BATCH_TOKENS = scoring._BATCH_TOKENS, 14
    with shape.spread(source.load().add_lora()) as model:
        meshes.train(model, bs.SGD(model, lr=1.0), source, [0])
        own = [each if shape.size == 1 or model.mesh.data_rank else each[:1] for each in PAIRS]
        with model.disable_adapter():
            plain = model.score(*own)
        found = plain, model.score(*own)
    scoring._BATCH_TOKENS = usual
    return found


def test_replicas_may_have_any_numbers_of_pairs(on):
    expected = np.array(scores(Shape(), source("gpt2")))
    assert not np.allclose(*expected, rtol=1e-3)
    for rank, found in enumerate(on(Shape(2, 2, "cpu", 3), scores, source("gpt2"))):
        np.testing.assert_allclose(found, expected[:, : 4 if rank % 2 else 1], rtol=1e-4)


def disagree(shape, source):
    with shape.spread(source.load().add_lora()) as model:
        for call in (model.forward, model.generate):
            block = model.disable_adapter() if model.mesh.rank else contextlib.nullcontext()
            with block, pytest.raises(bs.MismatchError, match="inside disable_adapter"):
                call([[3, 4]])


def test_ranks_must_all_be_inside_the_block(on):
    on(Shape(1, 2), disagree, source("gpt2"))


def train_new_tokens(shape, source, folder):
    with shape.spread(source.load()) as model:
        model.add_lora().resize_token_embeddings(60).resize_token_embeddings(70)
        curve = meshes.train(model, bs.SGD(model, lr=1.0), source, [0, 1])
        model.save_adapter(folder)
        return curve, model.load_adapter(folder).state_dict()


def test_a_mesh_trains_saves_and_loads_new_tokens(on, tmp_path):
    expected = train_new_tokens(Shape(), source("gpt2"), tmp_path / "alone")
    found = on(Shape(2, 2, "cpu", 3), train_new_tokens, source("gpt2"), tmp_path / "mesh")
    meshes.assert_same_training(found, expected)
