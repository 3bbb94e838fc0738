"""What is beyond a stated limit is refused by name, before memory is taken for it."""

import collections
import contextlib
import functools
import gzip
import json
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import blockspread as bs
from blockspread._devices.inputs import check_total_length
from blockspread._fit.data import Layout
from blockspread._util import limits
from support import models
from support.data_files import read_examples

T5 = models.config(num_layers=1, num_decoder_layers=1)


@contextlib.contextmanager
def refused(error, message, most_bytes=2**22):
    """Expects the error, and that Python and NumPy allocate less than `most_bytes` before it."""
    tracemalloc.start()
    try:
        with pytest.raises(error, match=message):
            yield
        assert tracemalloc.get_traced_memory()[1] < most_bytes
    finally:
        tracemalloc.stop()


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


def test_the_manual_gives_every_limit():
    page = (Path(__file__).parents[2] / "docs" / "limits.md").read_text()
    raised = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")
    named = {k: v for k, v in vars(limits).items() if k.isupper() and isinstance(v, int)}
    assert named
    for name, value in named.items():
        spellings = [f" {value:,} ", f" 2{str(value.bit_length() - 1).translate(raised)} "]
        spellings += [f" {value >> 20} MiB", f" {value >> 30} GiB"]
        if (value + 1).bit_count() == 1:
            spellings.append(f" 2{str(value.bit_length()).translate(raised)} − 1 ")
        assert any(each in page for each in spellings), name


LAYERS = {"t5": "num_decoder_layers", "gpt2": "n_layer", "bart": "encoder_layers"}


@pytest.mark.parametrize("kind", ["t5", "gpt2", "bart", "llama"])
def test_a_config_in_load_init_and_plan(tmp_path, kind):
    layers = LAYERS.get(kind, "num_hidden_layers")
    for changes, message in [
        ({layers: 10**9}, f"{layers} must be from 1 to 512"),
        ({"vocab_size": 10**12}, "vocab_size must be from 1 to 67108864"),
        ({"vocab_size": 2**26, "hidden_size": 3 * 2**20, "head_dim": 8}, "parameters; the most is"),
        ({"note": nested(100)}, "nested more than 100 levels"),
    ]:
        config = {"model_type": kind, **changes}
        (tmp_path / "config.json").write_text(json.dumps(config))
        (tmp_path / "model.safetensors").write_bytes(b"\2" + bytes(7) + b"{}")
        for call, source in [(bs.load, tmp_path), (bs.init, config), (bs.plan, config)]:
            with refused(bs.CheckpointError, message):
                call(source)


@pytest.mark.parametrize("device_map", ["auto", "even"])
def test_a_model_within_the_limits_that_no_device_holds(devices, device_map):
    config = models.config(vocab_size=2**26, d_model=2**17)
    assert not bs.plan(config, devices(2), device_map=device_map).fits
    with refused((bs.PlacementError, bs.OutOfMemoryError), "TiB|GiB"):
        bs.init(config).spread_on_devices(devices(2), device_map=device_map)


def test_a_column_of_prompts_is_not_sized_by_its_first_row():
    column = collections.UserList([[1] * 2**16, *[[1]] * 2**14])
    check_total_length("prompts", column)
    with refused(ValueError, "prompts has 1,073,741,825 positions"):
        check_total_length("prompts", collections.UserList([[1], *[column[0]] * 2**14]))


def test_nesting(tmp_path):
    bs.init({**T5, "note": nested(99)})
    loop = []
    loop += [loop, loop]
    with refused(bs.CheckpointError, "the config is nested more than 100"):
        bs.init({**T5, "note": loop})
    (tmp_path / "config.json").write_text('{"a":' * 10**5)
    with refused(bs.CheckpointError, r"config\.json .* nested more than 100"):
        bs.load(tmp_path)
    (tmp_path / "t.jsonl").write_text("[" * 600 + "]" * 600 + "\n{}")
    with refused(ValueError, "line 1: .* nested more than 100"):
        read_examples(tmp_path / "t.jsonl", Layout("seq2seq"), "train")


def test_a_checkpoint_that_could_not_be_read_is_not_written(tmp_path):
    model = bs.init(T5).spread_on_devices(["cpu"])
    bs.save_checkpoint(tmp_path, model, extra={"a": nested(98)})
    with pytest.raises(TypeError, match="extra must be .* nested more than 100"):
        bs.save_checkpoint(tmp_path, model, extra={"a": nested(99)})
    assert bs.load_checkpoint(tmp_path, model) == {"a": nested(98)}


def test_large_files(tmp_path):
    for name, size, read, message in [
        ("config.json", limits.JSON_BYTES, lambda path: bs.load(tmp_path), "64.00 MiB"),
        (
            "checkpoint.json",
            limits.MANIFEST_BYTES,
            lambda path: bs.load_checkpoint(tmp_path, bs.init(T5)),
            "1.00 GiB",
        ),
        (
            "t.txt",
            limits.DATA_BYTES,
            lambda path: read_examples(path, Layout("causal-lm"), ""),
            "16.00 GiB",
        ),
    ]:
        (path := tmp_path / name).touch()
        os.truncate(path, size + 1)
        with refused(ValueError, f"{name}.* the most is {message}"):
            read(path)
        path.unlink()


def test_a_gzip_bomb(tmp_path):
    (tmp_path / "t.txt.gz").write_bytes(gzip.compress(b"a" * 2**20) * 512)
    with refused(ValueError, "unpacks to more than 128.00 MiB; .* unpack it first", 2**28):
        read_examples(tmp_path / "t.txt.gz", Layout("causal-lm"), "train")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_new_tokens": 10**9}, "1 sequences of 1000000001 tokens are too many"),
        ({"max_new_tokens": 10**5, "num_beams": 4096}, "4096 sequences .* too many"),
        ({"do_sample": True, "num_return_sequences": 10**7}, "too many to generate at once"),
        ({"num_beams": 10**6}, "num_beams must be from 1 to 4096"),
    ],
)
def test_generation(settings, message):
    with refused(ValueError, message):
        bs.init(T5).generate([[1, 2]], **settings)


def test_classes_and_sentinels(tmp_path):
    with refused(ValueError, "num_labels must be from 1 to 1048576"):
        bs.init(T5, task="token-classification", num_labels=2**26)
    (tmp_path / "config.json").write_text(json.dumps(T5))
    (tmp_path / "tokenizer_config.json").write_text('{"extra_ids": 1000000000000}')
    with refused(bs.CheckpointError, "extra_ids must be from 0 to 1048576"):
        bs.load_tokenizer(tmp_path)


def test_a_loss_with_more_classes_than_its_labels_can_count():
    class Stretched:
        def __init__(self, *shape):
            array = np.lib.stride_tricks.as_strided(np.zeros(1, "f4"), shape, (0, 0))
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    with refused(ValueError, "logits may have a last axis of at most 67,108,864"):
        bs.cross_entropy(Stretched(1, 2**40), [2**31])
    with refused(ValueError, "at most 67,108,864 classes"):
        bs.linear_cross_entropy([[1.0]], Stretched(2**40, 1), [2**31])


@pytest.mark.parametrize("shard", ["{}/shard", "a/../../shard", "..\\shard", "..", ""])
def test_an_index_that_names_a_file_outside_its_folder(tmp_path, shard):
    (folder := tmp_path / "model").mkdir()
    (tmp_path / "shard").write_bytes(b"\2" + bytes(7) + b"{}")
    (folder / "config.json").write_text(json.dumps(T5))
    index = {"weight_map": {"shared.weight": shard.format(tmp_path)}}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    with pytest.raises(bs.CheckpointError, match="which is not a file in its folder"):
        bs.load(folder)


def stretched(kind, *shape, dtype="int64"):
    """An input of ones that takes next to no memory, whatever its shape."""
    if kind == "torch":
        torch = pytest.importorskip("torch")
        return torch.ones((), dtype=getattr(torch, dtype)).expand(shape)
    if kind == "list":
        return functools.reduce(
            lambda row, count: [row] * count, shape[::-1], np.ones((), dtype).item()
        )
    return np.broadcast_to(np.ones((), dtype), shape)


@pytest.mark.parametrize("kind", ["numpy", "torch", "list"])
def test_a_batch_is_refused_before_it_is_copied(kind):
    gpt2 = {"model_type": "gpt2", "n_layer": 1, "n_embd": 8, "n_head": 1, "vocab_size": 9}
    causal, seq2seq = (bs.init(config).spread_on_devices(["cpu"]) for config in (gpt2, T5))
    huge, long, ids = stretched(kind, 2**15, 2**16), stretched(kind, 2**11, 2**16), [[1, 2]]
    floats, weight = (
        stretched(kind, *shape, dtype="float32") for shape in [(2**15, 2**16, 2), (2, 2)]
    )
    calls = [
        ("input_ids", lambda: causal(huge)),
        ("input_ids", lambda: causal.forward_backward(huge, labels=huge)),
        ("input_ids", lambda: causal.explain(huge, labels=huge)),
        ("labels", lambda: seq2seq.forward_backward(ids, labels=huge)),
        ("input_ids", lambda: causal.generate(long)),
        ("input_ids", lambda: seq2seq.generate(huge)),
        ("decoder_input_ids", lambda: seq2seq.generate(ids, decoder_input_ids=long)),
        ("attention_mask", lambda: causal.generate(ids, attention_mask=huge)),
        ("prompts", lambda: causal.generate_batch(huge)),
        ("attention_mask", lambda: causal.generate_batch(ids, attention_mask=huge)),
        ("prompts", lambda: causal.score(huge, ids)),
        ("continuations", lambda: causal.score(ids, huge)),
        ("logits", lambda: bs.cross_entropy(floats, huge)),
        ("labels", lambda: bs.cross_entropy([[0.0, 0.0]], huge)),
        ("hidden", lambda: bs.linear_cross_entropy(floats, weight, huge)),
    ]
    for name in ("attention_mask", "position_ids", "label_weights"):
        calls.append((name, functools.partial(causal, ids, labels=ids, **{name: huge})))
    for name in ("decoder_input_ids", "decoder_attention_mask"):
        calls.append((name, functools.partial(seq2seq, ids, labels=ids, **{name: huge})))
    for name, call in calls:
        with refused(ValueError, f"^{name} has [0-9,]+ positions, but this call takes at most"):
            call()


def test_one_row_of_positions_is_checked_before_it_is_repeated():
    gpt2 = {"model_type": "gpt2", "n_layer": 1, "n_embd": 8, "n_head": 1, "vocab_size": 9}
    model = bs.init(gpt2).spread_on_devices(["cpu"])
    with refused(ValueError, "position_ids has the shape"):
        model(np.ones((2**12, 1), int), position_ids=np.zeros((1, 2**12), int))
