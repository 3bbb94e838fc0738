"""Helpers for multi-process tests. PyTorch is not imported, since every rank would pay for it."""

import functools
import math
from typing import NamedTuple

import numpy as np

import blockspread as bs
from support import models


class Source(NamedTuple):
    """A model's weights and config, in a form that can be sent to the ranks."""

    name: str
    weights: dict
    config: dict
    task: str

    def load(self, **options):
        return bs.load(self.weights, config=self.config, task=self.task, **options)

    def batch(self, seed=0, lengths=None):
        """A batch whose shape changes with the seed."""
        lengths = lengths or np.random.default_rng(seed).integers(2, 15, 5 + seed % 3)
        inputs = models.batch(lengths, lengths[::-1], seed)
        ids, classes = inputs["input_ids"], len(self.config["id2label"])
        if self.task == "sequence-classification":
            inputs["labels"] = ids[:, 0] % classes
        elif self.task != "seq2seq":
            labels = ids % (classes if self.task == "token-classification" else models.VOCAB_SIZE)
            inputs["labels"] = np.where(inputs["attention_mask"], labels, -100)
        return inputs


@functools.cache
def source(name="t5"):
    """The Source for a model of `families`. Its config has dropout."""
    from support import families

    module = families.module(name)
    weights = {key: tensor.numpy() for key, tensor in module.state_dict().items()}
    return Source(name, weights, module.config.to_dict(), families.task_of(name))


class Shape(NamedTuple):
    """A mesh shape, with the ZeRO stage and the kind and number of devices of each rank."""

    data: int = 1
    pipeline: int = 1
    kind: str = "cpu"
    zero: int = 0
    devices: int = 1

    def __str__(self):
        return f"{self.data}x{self.pipeline} of {self.devices} {self.kind}, zero {self.zero}"

    @property
    def size(self):
        return self.data * self.pipeline

    def spread(self, model, **options):
        if self.size == 1:
            return model.spread_on_devices(["cpu"], **options)
        mesh = bs.Mesh(self.data, self.pipeline, timeout=60)
        gpus = bs.devices()
        own = [gpus[(mesh.rank * self.devices + i) % len(gpus)] for i in range(self.devices)]
        devices = own if self.kind == "cuda" else ["cpu"] * self.devices
        options = {"device_map": "even", **options}
        return model.spread_on_devices(devices, mesh=mesh, zero=self.zero, **options)


def own_rows(model, batch):
    """This data-parallel rank's share of the batch."""
    mesh = model.mesh
    return {
        key: np.array_split(rows, mesh.data)[mesh.data_rank] if mesh else rows
        for key, rows in batch.items()
    }


def train(model, optimizer, source, seeds, **options):
    """Trains for one step per seed. Returns each step's loss and gradient norm."""
    curve = []
    for seed in seeds:
        out = model.forward_backward(**own_rows(model, source.batch(seed)), **options)
        curve.append((float(out.loss), optimizer.step()))
        optimizer.zero_grad()
    return curve


def assert_same_training(found, expected, tolerance=1e-4):
    """`found` has each rank's loss curve and weights. The ranks must agree bit for bit."""
    for curve, weights in found:
        assert curve == found[0][0]
        assert models.same_bits(weights, found[0][1])
    np.testing.assert_allclose(found[0][0], expected[0], rtol=tolerance)
    assert found[0][1].keys() == expected[1].keys()
    errors = {name: models.relative_error(found[0][1][name], w) for name, w in expected[1].items()}
    assert not {name: e for name, e in errors.items() if math.isnan(e) or e > 10 * tolerance}
