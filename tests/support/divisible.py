"""The families' tiny models with twelve heads, which groups of 2, 3 and 4 ranks can share."""

import numpy as np

from support import families
from support.family_table import FAMILIES
from support.generating import ENDS, expected_tokens, prompts

_HEADS = ("num_heads", "n_head", "n_heads", "num_attention_heads")
_HEADS += ("encoder_attention_heads", "decoder_attention_heads")
_HIDDEN_SIZES = ("d_model", "n_embd", "dim", "emb_dim", "hidden_size")
# A rank has several key heads, or one, or shares one with its neighbour.
_KEY_HEADS = {2: 6, 3: 3, 4: 2}


def _changes(settings, ranks):
    key_heads = ranks if settings.get("model_type") == "olmo2" else _KEY_HEADS[ranks]
    # transformers checks longrope's factors against the hidden size over the heads.
    hidden = 96 if "original_max_position_embeddings" in settings else 48
    sizes = dict.fromkeys(_HEADS, 12) | dict.fromkeys(_HIDDEN_SIZES, hidden)
    sizes["num_key_value_heads"] = key_heads
    changes = {key: size for key, size in sizes.items() if key in settings}
    if text := settings.get("text_config"):
        changes["text_config"] = text | _changes(text, ranks)
    return changes


def module(name, ranks, **changes):
    """The transformers model. Its MLP and its vocabulary do not divide evenly."""
    return families.module(name, **_changes(FAMILIES[name][1], ranks) | changes)


def spread(name, devices, ranks, **options):
    """Our model, in groups of `ranks` that have equally many blocks, and transformers' model."""
    reference = module(name, ranks)
    options = {"device_map": "even", "tensor_parallel": ranks} | options
    return families.ours(name, reference, devices, **options), reference


def assert_same_ids(name, model, reference, rows=None):
    """Compares greedy search and beam search."""
    inputs = prompts(name, rows)
    if families.task_of(name) == "causal-lm":  # transformers 5.17 penalises the padding's id too
        ids = inputs["input_ids"]
        inputs["input_ids"] = np.where(inputs["attention_mask"], ids, ids[:, -1:])
    reference.config.output_router_logits = False  # with which transformers cannot generate
    # If every row is padded, transformers keeps its stale keys when `longrope` changes its table.
    is_stale = name == "phi3 long" and not inputs["attention_mask"].all(axis=1).any()
    uncached = {"use_cache": False} if is_stale else {}
    for beams in (1, 3):
        settings = {"max_new_tokens": 7, "eos_token_id": ENDS, "repetition_penalty": 1.5}
        expected = expected_tokens(reference, inputs, **settings, **uncached, num_beams=beams)
        assert model.generate(**inputs, **settings, num_beams=beams).tolist() == expected
