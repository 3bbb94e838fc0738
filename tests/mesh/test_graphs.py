"""CUDA graphs take turns with the sums and gathers that NCCL carries."""

import os
from unittest import mock

import pytest

import blockspread as bs
from blockspread import _core
from support.meshes import Shape, source, train


def curves(shape, source):
    """With graphs and without: each step's loss and norm, and the graphs launched in all."""
    results = []
    for graphs in ("auto", "plain"):
        with (
            mock.patch.dict(os.environ, BLOCKSPREAD_GRAPHS=graphs),
            shape.spread(source.load()).train(seed=5) as model,
        ):
            before = _core.launched_graphs()
            curve = train(model, bs.SGD(model, lr=0.05), source, [0] * 4, micro_batches=2)
            results.append((curve, _core.launched_graphs() - before))
    return results


@pytest.mark.parametrize("zero", [0, 3])
def test_replicas_give_the_same_bits_with_graphs(on, zero):
    for (found, graphs), expected in on(Shape(2, 1, "cuda", zero), curves, source("gpt2")):
        assert (found, 0) == expected
        assert graphs >= 8
