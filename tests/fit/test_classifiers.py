"""`fit` trains sequence and token classifiers as transformers scores them."""

import json
import re
import types

import numpy as np
import pytest
import torch
import transformers

import blockspread as bs
from support import tuning, vocabularies
from support.vocabularies import WORDS

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(starts from random weights and must|were truncated):blockspread.Warning"
)
SEQUENCES, TOKENS = "sequence-classification", "token-classification"
FIRST = [" ".join(WORDS[at : at + 1 + 3 * at % 7]) for at in range(6)]
SECOND = [" ".join(WORDS[2 * at : 2 * at + 1 + at]) for at in range(6)]
NAMES = ["good", "bad", "odd", "bad", "good", "bad"]
NUMBERS = [0.5, -1.25, 3, 2.5, 0, 1]
LISTS = [["b"], [], ["a", "c"], ["c"], ["a", "b", "c"], ["a"]]
TARGETS = {
    "names": (NAMES, torch.tensor([1, 0, 2, 0, 1, 0])),
    "numbers": (NUMBERS, torch.tensor(NUMBERS)),
    "lists": (LISTS, torch.tensor([[float(name in row) for name in "abc"] for row in LISTS])),
}


def load(folder, kind=transformers.AutoModelForSequenceClassification):
    module, report = kind.from_pretrained(folder, output_loading_info=True)
    # A "gemma3" from bs.init has no vision weights.
    report["missing_keys"] = [k for k in report["missing_keys"] if not re.search("vision|modal", k)]
    assert not any(report.values()), report
    return module, transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize(
    ("name", "kind", "labels", "options"),
    [
        ("bert", "Bert", "names", {}),
        ("distilbert", "DistilBert", "lists", {"lora_r": 2}),
        ("roberta", "Roberta", "numbers", {}),
        ("bart", "Bart", "names", {"lora_r": 2}),
        ("t5", "T5", "lists", {}),
        ("gpt2", "GPT2", "names", {}),
        ("qwen3", "Qwen2", "numbers", {"lora_r": 2}),
        ("gemma3", "GPT2", "lists", {"lora_r": 2}),
    ],
)
def test_transformers_scores_a_tuned_classifier_of_pairs_alike(
    tmp_path, name, kind, labels, options
):
    base = vocabularies.save_model(tmp_path / "base", name, kind)
    given, targets = TARGETS[labels]
    data = {"text": FIRST, "text_pair": SECOND, "label": given}
    options = {"task": SEQUENCES, "max_seq_length": 11, "batch_size": 4, **options}
    result = tuning.fit(
        base, data, data, output_dir=tmp_path, max_steps=12, eval_on_start=True, **options
    )
    assert result.metrics["eval_loss"] < result.history[0]["eval_loss"]
    assert result.data["train"]["truncated_sources"]

    module, tokenizer = load(tmp_path)
    inputs = tokenizer(FIRST, SECOND, padding=True, truncation=True, max_length=11)
    assert ("token_type_ids" in inputs) == (kind == "Bert")
    with torch.no_grad():
        out = module(**inputs.convert_to_tensors("pt"), labels=targets)
    expected = {"eval_loss": out.loss}
    if labels == "names":
        assert module.config.id2label == {0: "bad", 1: "good", 2: "odd"}
        expected["eval_accuracy"] = (out.logits.argmax(-1) == targets).double().mean()
    elif labels == "numbers":
        expected |= {"eval_mse": out.loss, "eval_mae": (out.logits[:, 0] - targets).abs().mean()}
    else:
        guessed = out.logits > 0
        expected["eval_accuracy"] = (guessed == targets).all(-1).double().mean()
        expected["eval_f1"] = 2 * (guessed * targets).sum() / (guessed.sum() + targets.sum())
    assert {key: result.metrics[key] for key in expected} == pytest.approx(
        {key: value.item() for key, value in expected.items()}, rel=1e-4
    )


def test_a_pipeline_batches_a_decoder_that_had_no_pad_token(tmp_path):
    base = vocabularies.save_model(tmp_path / "base", "gpt2", "GPT2")
    data = list(zip(FIRST, NAMES, strict=True))
    result = tuning.fit(base, data, data, task=SEQUENCES, output_dir=tmp_path, epochs=40)
    assert result.metrics["eval_accuracy"] == 1
    pipeline = transformers.pipeline("text-classification", str(tmp_path), device="cpu")
    assert [each["label"] for each in pipeline(FIRST, batch_size=3)] == NAMES


@pytest.mark.parametrize("labels", TARGETS)
def test_an_update_has_pytorchs_gradient_however_it_is_divided(tmp_path, labels):
    given, targets = TARGETS[labels]
    count = 1 if labels == "numbers" else 3
    base = vocabularies.save_model(tmp_path, "bert classifier", "Bert", num_labels=count)
    module, tokenizer = load(base)
    loss = module(**tokenizer(FIRST, padding=True, return_tensors="pt"), labels=targets).loss
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(module.parameters(), np.inf)
    ready = [{**tokenizer(text), "label": label} for text, label in zip(FIRST, given, strict=True)]
    for data in ({"sentence": FIRST, "label": given}, ready):
        options = {"batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": 1}
        (entry,) = tuning.fit(base, data, **options).history
        assert [entry["loss"], entry["grad_norm"]] == pytest.approx(
            [loss.item(), norm.item()], rel=1e-4
        )


@pytest.mark.parametrize("is_placed", [False, True])
def test_a_head_is_kept_for_its_own_classes_and_replaced_for_others(tmp_path, is_placed):
    names = {"0": "POSITIVE", "1": "NEGATIVE"}
    base = vocabularies.save_model(tmp_path, "bert classifier", "Bert", id2label=names)
    weights = bs.load(base).state_dict()
    weights["classifier.bias"][:] = [3, 4]
    bs.load(weights, config=bs.load(base).config).save_pretrained(base)

    def after(*labels, **options):
        model = bs.spread_on_devices(base, ["cpu"]) if is_placed else base
        model = tuning.fit(model, [("fox", label) for label in labels], learning_rate=0, **options)
        bias = model.model.state_dict()["classifier.bias"].tolist()
        return [*model.model.config["id2label"].values()], bias

    assert after("negative", "positive") == after(1) == (["POSITIVE", "NEGATIVE"], [3, 4])
    assert after(0, 1, label_list="yes,no") == (["yes", "no"], [3, 4])
    for names in (["NEGATIVE", "POSITIVE"], ["Negative", "Positive"]):
        assert after(0, 1, label_list=names) == (names, [4, 3])
    with pytest.warns(bs.Warning, match="but the data's are negative, neutral"):
        assert after(0, 1, label_list="negative,neutral")[1] == [0, 0]
    with pytest.warns(bs.Warning, match="are POSITIVE, NEGATIVE, but the data's are ham, spam"):
        assert after("spam", "ham") == (["ham", "spam"], [0, 0])
    if not is_placed:
        with pytest.warns(bs.Warning, match="starts from random weights"):
            assert after("a", "b", "c") == (["a", "b", "c"], [0, 0, 0])


def test_gemma_3s_classes_are_outside_its_text_config(tmp_path):
    base = vocabularies.save_model(tmp_path, "gemma3 classifier", "GPT2", id2label={0: "b", 1: "a"})
    result = tuning.fit(base, [("fox", "a"), ("the", "b")], max_steps=1)
    assert [*result.model.config["id2label"].values()] == ["b", "a"]


def test_a_datasets_labels_are_positions_even_if_its_names_are_numbers(tmp_path):
    class Dataset(list):
        features = {"label": types.SimpleNamespace(names=["1", "0"])}  # noqa: RUF012

    base = vocabularies.save_model(tmp_path, "bert classifier", "Bert", num_labels=2)
    data = Dataset([{"text": "the fox", "label": 0}])
    result = tuning.fit(base, data, [("the fox", "1")], max_steps=20)
    assert result.model.config["id2label"] == {"0": "1", "1": "0"}
    assert result.model(**result.tokenizer("the fox")).logits.numpy().argmax() == 0
    assert result.metrics["eval_accuracy"] == 1


def test_pairs_and_single_texts_do_not_mix(tmp_path):
    base = vocabularies.save_model(tmp_path, "bert classifier", "Bert")
    with pytest.raises(ValueError, match=r"train\[0\] has two texts, but eval\[0\] has only one"):
        tuning.fit(base, [("fox", "dog", 0)], [("fox", 1)])


def test_a_taggers_head_is_not_taken_for_a_sequence_classifiers(tmp_path):
    names = dict(enumerate(["O", "B-PER", "I-PER"]))
    base = vocabularies.save_model(tmp_path, "bert tagger", "Bert", id2label=names)
    with pytest.warns(bs.Warning) as caught:
        result = tuning.fit(base, [("fox", 0), ("dog", 1)], task=SEQUENCES)
    assert "for another task" in str(caught[-1].message)
    assert result.model.config["id2label"] == {"0": "0", "1": "1"}


def test_a_classifier_resumes_exactly_on_either_back_end(tmp_path, devices):
    base = vocabularies.save_model(tmp_path / "base", "bert", "Bert", hidden_dropout_prob=0.2)
    data = list(zip(FIRST, SECOND, LISTS, strict=True))
    options = {"task": SEQUENCES, "lora_r": 2, "max_steps": 2, "devices": devices(2)}
    whole = tuning.fit(base, data, data, output_dir=tmp_path / "a", save_steps=1, **options)
    resumed = tuning.fit(base, data, data, resume=tmp_path / "a/checkpoint-1", **options)
    assert resumed.history == whole.history
    with pytest.raises(ValueError, match="has other tokens"):
        tuning.fit(base, [(*data[0][:2], ["a"]), *data[1:]], resume=tmp_path / "a", **options)


@pytest.mark.parametrize(
    ("name", "kind"),
    [("bert", "Bert"), ("roberta", "Roberta"), ("roberta", "XLMRoberta"), ("qwen3", "Qwen2")],
)
def test_words_are_tokenized_and_tagged_as_in_running_text(tmp_path, name, kind):
    base = vocabularies.save_model(tmp_path / "base", name, kind, classifier_dropout=0.0)
    sentences = [text.split() for text in (*FIRST, *SECOND)]
    tags = [[len(word) % 3 for word in words] for words in sentences]
    data = {"tokens": sentences, "tags": tags}
    result = tuning.fit(base, data, data, task=TOKENS, output_dir=tmp_path, max_steps=5)

    module, tokenizer = load(tmp_path, transformers.AutoModelForTokenClassification)
    inputs = tokenizer([*FIRST, *SECOND], padding=True, return_tensors="pt")
    labels = torch.full_like(inputs["input_ids"], -100)
    for row, words in enumerate(sentences):
        for index, tag in enumerate(tags[row]):
            start = len(" ".join([*words[:index], ""]))
            token = inputs.char_to_token(row, start)
            # A word's first token may be the space before it.
            labels[row, inputs.word_to_tokens(row, inputs.token_to_word(row, token)).start] = tag
    loss = module(**inputs, labels=labels).loss.item()
    assert result.metrics["eval_loss"] == pytest.approx(loss, rel=1e-4)
    stored = json.loads((tmp_path / "tokenizer_config.json").read_text())
    assert kind != "Roberta" or stored["add_prefix_space"]
