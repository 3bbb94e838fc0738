"""Dropout masks in NumPy, written from the description in csrc/base/random.h."""

import itertools

import numpy as np

_64 = 2**64 - 1


def _fold(key, counter):
    x = (key + (counter + 1) * 0x9E3779B97F4A7C15) & _64
    x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & _64
    x = ((x ^ x >> 27) * 0x94D049BB133111EB) & _64
    return x ^ x >> 31


def factors(rate, seed, site, sample, position, columns, head=0):
    """What dropout multiplies one row by."""
    key = _fold(_fold(_fold(seed, site), int(sample) << 32 | int(position)), head)
    x = np.arange(columns, dtype=np.uint32) + np.uint32(key & 0xFFFFFFFF)
    x = (x ^ x >> 16) * np.uint32(0x7FEB352D) ^ np.uint32(key >> 32)
    x = (x ^ x >> 15) * np.uint32(0x846CA68B)
    return ((x ^ x >> 16) >= int(rate * 2**32)) / (1 - rate)


def as_torch_dropout(seed):
    """Stands in for PyTorch's dropout, with the masks of the first step after ``train(seed)``."""
    import torch

    step_seed = int(np.random.SeedSequence(seed, spawn_key=[0]).generate_state(1, np.uint64)[0])
    sites = itertools.count()

    def dropout(x, p, training, inplace=False):
        if p == 0:
            return x
        site, mask = next(sites), np.empty(x.shape, np.float32)
        for sample, *head, position in np.ndindex(x.shape[:-1]):
            mask[(sample, *head, position)] = factors(
                p, step_seed, site, sample, position, x.shape[-1], *head
            )
        return x * torch.from_numpy(mask)

    return dropout
