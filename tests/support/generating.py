"""Prompts for the families of `support.families`, and the ids that transformers generates."""

import torch

from support import families

ENDS = [2, *range(40, 46)]  # enough that rows end at different steps


def prompts(name, rows=None):
    """A ragged batch, which is padded on the left if the model continues it."""
    inputs = families.batch(name, "right" if families.task_of(name) == "seq2seq" else "left")
    return {key: inputs[key][:rows] for key in ("input_ids", "attention_mask")}


def expected_tokens(module, inputs, **settings):
    tensors = {name: torch.as_tensor(array) for name, array in inputs.items()}
    return module.generate(**tensors, **settings).tolist()
