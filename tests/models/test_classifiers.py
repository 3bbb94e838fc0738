"""Sequence classifiers: their losses, the token that they read, and their heads."""

import numpy as np
import pytest
import torch
import transformers

import blockspread as bs
from support import families, models, reference
from support.models import assert_step_matches, relative_error


def both(name, devices=("cpu", "cpu"), **changes):
    module = families.module(name, **changes)
    return families.ours(name, module, devices), module, families.batch(name)


@pytest.mark.parametrize("problem", [None, "regression", "multi_label_classification"])
def test_a_number_for_each_class(devices, problem):
    model, module, inputs = both("bert classifier", devices(2), problem_type=problem)
    inputs["labels"] = np.random.default_rng(0).random((5, 5), np.float32)
    assert_step_matches(models.step(model, inputs, micro_batches=2), reference.step(module, inputs))


def test_each_rows_loss_and_weight():
    model, module, inputs = both("bert classifier")
    weights, logits = np.arange(5.0), reference.forward(module, inputs).logits
    each = torch.nn.functional.cross_entropy(
        logits, torch.from_numpy(inputs["labels"]), reduction="none"
    )
    out = model(**inputs, reduction="none", label_weights=weights)
    assert relative_error(out.loss, each.numpy() * weights) < 1e-4
    assert out.num_tokens == 4


def test_a_decoder_with_no_pad_token_reads_the_last_column():
    model, module, _ = both("llama reward model", pad_token_id=None)
    ids = np.array([[0, 0, 5, 6], [7, 8, 9, 3]])
    found = model(ids, ids != 0).logits.numpy()
    for row, logits in zip(ids, found, strict=True):
        expected = reference.forward(module, {"input_ids": [row[row != 0]]}).logits[0]
        assert relative_error(logits, expected) < 1e-4
    with pytest.raises(ValueError, match="row 0 ends in padding.*no pad_token_id"):
        model(ids[:, ::-1], ids[:, ::-1] != 0)


def test_an_encoder_decoder_reads_at_the_last_end_token():
    model, module, _ = both("bart classifier")
    inputs = {"input_ids": [[0, 5, 2, 2, 6, 2, 1], [0, 2, 2, 7, 8, 9, 2]]}
    inputs["attention_mask"] = np.not_equal(inputs["input_ids"], 1)
    assert relative_error(model(**inputs).logits, reference.forward(module, inputs).logits) < 1e-4


@pytest.mark.parametrize(
    ("name", "inputs", "message"),
    [
        ("bert classifier", {"labels": [[1, 2]]}, r"labels has the shape \(1, 2\).*needs \(1,\)"),
        ("bert classifier", {"labels": [5]}, r"labels\[0\] is 5.*0 to 4"),
        ("bert classifier", {"labels": [0.5]}, "labels must hold integers"),
        ("bert classifier", {"token_type_ids": [[0, 3]]}, r"token_type_ids\[0, 1\] is 3"),
        ("llama reward model", {"labels": [np.nan]}, "must be finite, but one is nan"),
        ("distilbert multi-label", {"labels": [[0, 2, 0, 0, 0]]}, "from 0 to 1, but one is 2"),
        ("distilbert multi-label", {"labels": [1]}, r"needs \(1, 5\)"),
        ("bart classifier", {}, r"row 0 of input_ids has no eos_token_id \(2\)"),
        ("xlm classifier", {"langs": [[0, 4]]}, r"langs\[0, 1\] is 4"),
        ("gpt2 classifier", {"token_type_ids": [[0, 0]]}, "takes no token_type_ids"),
    ],
)
def test_input_that_a_classifier_cannot_take_is_named(name, inputs, message):
    with pytest.raises((ValueError, TypeError), match=message):
        both(name, ["cpu"])[0](**{"input_ids": [[4, 5]], **inputs})


@pytest.mark.parametrize("name", ["bert", "roberta", "qwen3", "gemma3", "bart"])
def test_a_language_model_gets_a_fresh_head_and_keeps_its_body(tmp_path, name):
    families.module(name, pad_token_id=0).save_pretrained(tmp_path / "base")
    with pytest.warns(bs.Warning, match="has no classifier"):
        model = bs.load(tmp_path / "base", task="sequence-classification", num_labels=3)
    model.spread_on_devices(["cpu"]).save_pretrained(tmp_path / "tuned")
    auto_class = transformers.AutoModelForSequenceClassification
    theirs = auto_class.from_pretrained(tmp_path / "base", num_labels=3)
    tuned = auto_class.from_pretrained(tmp_path / "tuned")
    for key, tensor in theirs.base_model.state_dict().items():
        assert "pooler" in key or torch.equal(tuned.base_model.state_dict()[key], tensor)
    inputs = families.batch("bart classifier") | {"labels": np.arange(5) % 3}
    assert_step_matches(models.step(model, inputs), reference.step(tuned, inputs))


def test_a_head_that_we_lack_is_refused_and_the_advice_works(tmp_path):
    config = families.module("bert").config
    module = families.randomized(transformers.BertForQuestionAnswering(config))
    module.save_pretrained(tmp_path)
    with pytest.raises(bs.CheckpointError, match="no head like BertForQuestionAnswering's"):
        bs.load(tmp_path)
    with pytest.warns(bs.Warning, match="no use for: qa_outputs"):
        model = bs.spread_on_devices(tmp_path, ["cpu"], task="encoder")
    expected = reference.forward(module.bert, {"input_ids": [[4, 5, 6]]}).last_hidden_state
    assert relative_error(model([[4, 5, 6]]).last_hidden_state, expected) < 1e-4


def test_the_advice_for_a_class_in_the_models_own_folder_trusts_it():
    classes = {"AutoConfig": "configuration.Config", "AutoModel": "modeling.Qwen2ForRewardModel"}
    config = {"model_type": "qwen2", "architectures": ["Qwen2ForRewardModel"], "auto_map": classes}
    with pytest.raises(bs.CheckpointError, match=r"AutoModel.from_pretrained\(name, trust_remote"):
        bs.init(config)


def test_a_choice_of_one_class_is_refused():
    config = {"model_type": "bert", "problem_type": "single_label_classification"}
    with pytest.raises(bs.CheckpointError, match="needs two classes"):
        bs.init(config, task="sequence-classification", num_labels=1)
