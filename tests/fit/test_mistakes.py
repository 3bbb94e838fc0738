"""Mistakes are reported before a weight is looked for, or anything is written."""

import re
import shutil
import sys

import pytest

import blockspread as bs
from blockspread import cli
from support import tuning

PAIRS = tuning.pairs(4)
TAGGER = "token-classification"


@pytest.fixture
def without_weights(saved, tmp_path):
    ignore = shutil.ignore_patterns("*.safetensors")
    return lambda task: shutil.copytree(saved[task], tmp_path / "model", ignore=ignore)


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("seq2seq", {"learning_rat": 1}, "no option 'learning_rat'. Did you mean 'learning_rate'"),
        ("seq2seq", {"per_device_train_batch_size": 0}, "per_device_train_batch_size must be from"),
        ("seq2seq", {"shuffle": "no"}, "shuffle must be True or False"),
        ("seq2seq", {"optim": "lion"}, "optim must be one of 'adamw'"),
        ("seq2seq", {"fp16": True, "bf16": True}, "fp16 and bf16 give dtype different values"),
        ("seq2seq", {"lora_alpha": 32}, "lora_alpha has no effect without lora_r"),
        ("seq2seq", {"warmup_steps": 1, "warmup_ratio": 0.1}, "pass one of them"),
        ("seq2seq", {"block_size": 8}, "max_seq_length is for causal-lm and .* not for seq2seq"),
        ("seq2seq", {"task": "encoder"}, "task must be one of"),
        ("seq2seq", {"predict_with_generate": True}, "predict_with_generate needs --eval"),
        ("seq2seq", {"max_target_length": 1}, "leaves room only for special tokens"),
        ("seq2seq", {"eval": "absent.csv"}, "there is no file absent.csv"),
        ("seq2seq", {"validation_split_percentage": 90}, "leaves nothing to train on"),
        ("seq2seq", {"output_dir": f"{__file__}/out"}, "cannot be written: .* Not a directory"),
        ("seq2seq", {"train": [{"input_ids": [3], "labels": [16]}]}, r"train\[0\]: labels hold 16"),
        ("causal-lm", {"train": [{"input_ids": [3, -100]}]}, "input_ids hold -100"),
        ("causal-lm", {"block_size": 17}, "is 17, but the model has only 16 positions"),
        ("causal-lm", {"train": [{"input_ids": [3]}]}, "no example has a label to count"),
        (TAGGER, {"train": [("one", "LOC")], "label_list": "O,LOCS"}, "Did you mean 'LOCS'"),
        (TAGGER, {"train": [("one two", "O 1")]}, "some tags are names .* --label-list"),
        (TAGGER, {"train": [("one", "2")], "label_list": "A,B"}, "classes are 0 to 1"),
    ],
)
def test_a_mistake_is_named(without_weights, tmp_path, task, options, message):
    options = {"train": PAIRS, "output_dir": tmp_path / "out", **options}
    with pytest.raises((TypeError, ValueError), match=message):
        bs.fit(without_weights(task), **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("devices", "gpu", "unknown device 'gpu'"),
        ("device_map", "balance", "must be 'auto', .* not 'balance'"),
        ("max_memory", "20 gigs", "a size such as"),
    ],
)
def test_a_mistyped_placement_is_named(without_weights, capsys, name, value, message):
    folder = without_weights("causal-lm")
    with pytest.raises((ValueError, bs.PlacementError), match=message):
        bs.fit(folder, ["one two"], **{name: value})
    with pytest.raises((ValueError, bs.PlacementError), match=message):
        bs.spread_on_devices(folder, **{name: value})
    assert cli.main(["generate", str(folder), "one", f"--{name.replace('_', '-')}", value])
    assert re.search(message, capsys.readouterr().err)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("devicemap", "Did you mean 'device_map'"),
        ("torch_dtype", "Its options are device_map, .*dtype"),
        ("micro_batches", "takes it in forward and forward_backward"),
    ],
)
def test_an_unknown_option_of_spreading_is_named(without_weights, name, advice):
    with pytest.raises(TypeError, match=f"no option '{name}'.*{advice}"):
        bs.spread_on_devices(without_weights("causal-lm"), ["cpu"], **{name: 2})


def test_a_loaded_model_is_not_spread_in_another_dtype(saved):
    folder = saved["causal-lm"]
    with pytest.raises(TypeError, match=r"loaded already; pass it to bs\.load"):
        bs.spread_on_devices(bs.load(folder), ["cpu"], dtype="bfloat16")
    assert bs.spread_on_devices(folder, ["cpu"], dtype="bfloat16").dtype == "bfloat16"


def test_scoring_needs_sacrebleu(without_weights, monkeypatch):
    monkeypatch.setitem(sys.modules, "sacrebleu", None)
    with pytest.raises(ValueError, match=r"pip install 'blockspread\[metrics\]'"):
        bs.fit(without_weights("seq2seq"), PAIRS, PAIRS, predict_with_generate=True)


def test_a_larger_tokenizer_needs_a_larger_vocabulary(saved, without_weights, tmp_path):
    larger = without_weights("seq2seq")
    tuning.write_tokenizer(larger, [*tuning.VOCABULARY, "ten"])
    with pytest.raises(ValueError, match="has 17 tokens, but the model's vocabulary only 16"):
        bs.fit(larger, [("nine", "ten")])
    options = {"tokenizer": larger, "resize_token_embeddings": True, "output_dir": tmp_path / "out"}
    tuning.fit(saved["seq2seq"], [("nine", "ten")], **options)
    assert bs.load(tmp_path / "out").config["vocab_size"] == 17
    assert bs.load_tokenizer(tmp_path / "out").encode("ten") == [16, 1]


def test_a_loaded_model_is_checked_before_it_is_spread(saved):
    generating = {"eval": PAIRS, "predict_with_generate": True}
    picky = bs.load(saved["seq2seq"])
    picky.generation_config["encoder_repetition_penalty"] = 1.5
    for model, options, message in [
        (bs.init(tuning.CONFIGS["seq2seq"]), {}, "has no tokenizer; pass --tokenizer"),
        (bs.load(saved["seq2seq"]), {"fp16": True}, "pass dtype to bs.load"),
        (bs.load(saved["seq2seq"], task="encoder"), {}, "has no loss to train on"),
        (bs.load(saved[TAGGER]), {"train": [("one two six", "A B C")]}, "with num_labels=3"),
        (
            bs.load(saved["causal-lm"]),
            {**generating, "eval": ["one two"]},
            "needs texts of prompts",
        ),
        (bs.load(saved["seq2seq"]), {"freeze": "*"}, "nothing to train"),
        (bs.load(saved["seq2seq"]), {"freeze": "encodr.*"}, "matches no weight"),
        (picky, generating, "sets encoder_repetition_penalty"),
    ]:
        with pytest.raises(ValueError, match=message):
            bs.fit(model, **{"train": PAIRS, **options})
        assert model.get_block_list()[0].device is None
