"""Tiny random models with awkward sizes, and ragged batches for them."""

import contextlib
import signal
import threading
import time
import warnings

import numpy as np
import pytest

import blockspread as bs

VOCAB_SIZE = 67
_BASE = {
    "model_type": "t5",
    "vocab_size": VOCAB_SIZE,
    "d_model": 19,
    "d_kv": 5,
    "num_heads": 3,
    "d_ff": 29,
    "num_layers": 2,
    "num_decoder_layers": 2,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 11,
    "decoder_start_token_id": 0,
}
CONFIGS = {
    "t5": _BASE,
    "flan": {**_BASE, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    "mt5": {**_BASE, "model_type": "mt5", "feed_forward_proj": "gated-gelu", "d_kv": 9},
}


def config(kind="t5", **changes):
    return {**CONFIGS[kind], **changes}


def weights(settings, seed=0):
    """Fresh weights, with norm weights that are not all 1 and a position bias that matters."""
    with bs.init(settings, seed=seed).spread_on_devices(["cpu"]) as model:
        everything = model.state_dict()
        tensors = {name: everything[name] for name in model.grads()}
    random = np.random.default_rng(seed)
    for name, tensor in tensors.items():
        if "layer_norm" in name or "relative_attention_bias" in name:
            tensor += random.normal(0, 0.3, tensor.shape).astype(np.float32)
        elif name == "lm_head.weight":
            tensor *= settings["d_model"] ** -0.5
    return tensors


def tiny(devices, kind="t5", changes=None, **options):
    settings = config(kind, **changes or {})
    return bs.spread_on_devices(weights(settings), devices, config=settings, **options)


def batch(
    source_lengths=(9, 3, 14, 1, 6), target_lengths=(4, 11, 1, 7, 5), seed=0, vocab_size=VOCAB_SIZE
):
    """A random batch with rows of these lengths, padded on the right."""
    random = np.random.default_rng(seed)
    mask = np.arange(max(source_lengths)) < np.array(source_lengths)[:, None]
    scored = np.arange(max(target_lengths)) < np.array(target_lengths)[:, None]
    return {
        "input_ids": random.integers(1, vocab_size, mask.shape) * mask,
        "attention_mask": mask.astype(np.int64),
        "labels": np.where(scored, random.integers(0, vocab_size, scored.shape), -100),
    }


def step(model, inputs, **options):
    """Clears the gradients and runs one batch. Returns its loss and gradients."""
    model.zero_grad()
    return float(model.forward_backward(**inputs, **options).loss), model.grads()


def same_bits(first, second):
    return first.keys() == second.keys() and all(
        first[name].tobytes() == second[name].tobytes() for name in first
    )


def relative_error(found, expected, floor=0.0):
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    assert found.shape == expected.shape
    return np.linalg.norm(found - expected) / max(np.linalg.norm(expected), floor, 1e-30)


def wrong_gradients(found, expected):
    """Returns the error of each gradient that is not within 5e-4.

    A gradient's error is relative to its norm, or to 1e-3 of the global norm if that is larger.
    """
    floor = 1e-3 * np.sqrt(sum(np.square(g, dtype=np.float64).sum() for g in expected.values()))
    errors = {name: relative_error(found[name], g, floor) for name, g in expected.items()}
    return {name: error for name, error in errors.items() if not error < 5e-4}


def assert_step_matches(found, expected):
    """Compares (loss, gradients) pairs: the loss within 1e-4, and each gradient within 5e-4."""
    assert relative_error(found[0], expected[0]) < 1e-4
    assert found[1].keys() == expected[1].keys()
    assert wrong_gradients(found[1], expected[1]) == {}


def from_hub(name):
    try:
        return bs.load(name)
    except bs.HubUnreachableError:
        pytest.skip("the hub is unreachable")


@contextlib.contextmanager
def ignoring_spare_devices():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Spare devices")
        yield


def press_ctrl_c_once_running(model):
    """Sends SIGINT once the core is running, so that it cannot arrive in the Python before it."""

    def watch():
        with contextlib.suppress(ValueError):  # "in the middle of another call"
            while model._state.placed.core.has_gradients() is not None:
                time.sleep(0.01)
        time.sleep(0.1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=watch, daemon=True).start()
