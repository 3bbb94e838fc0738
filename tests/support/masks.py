"""Our dropout masks, for PyTorch."""

import itertools

import numpy as np

from blockspread._commands.check.masks import factors


def as_torch_dropout(seed, samples=5):
    """A replacement for PyTorch's dropout, with our masks of the first step after `train(seed)`."""
    import torch

    step_seed = int(np.random.SeedSequence(seed, spawn_key=[0]).generate_state(1, np.uint64)[0])
    sites = itertools.count()

    def dropout(x, p, training, inplace=False):
        if p == 0:
            return x
        site, mask = next(sites), np.empty(x.shape, np.float32)
        # A matrix holds pooled rows, or the tokens of all samples.
        rows = mask.reshape(samples, -1, x.shape[-1]) if mask.ndim == 2 else mask
        for sample, *head, position in np.ndindex(rows.shape[:-1]):
            rows[(sample, *head, position)] = factors(
                p, step_seed, site, sample, position, x.shape[-1], *head
            )
        return x * torch.from_numpy(mask)

    return dropout
