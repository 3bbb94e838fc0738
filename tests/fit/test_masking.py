"""`fit` masks tokens as BERT's training does, and the same seed gives the same masks."""

import numpy as np
import pytest
import torch
import transformers

import blockspread as bs
from blockspread._fit.masking import Masker
from support import models, tuning, vocabularies
from support.vocabularies import WORDS

DOCUMENT = " ".join(WORDS * 6)


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each call of `forward` and `forward_backward`."""
    made = {"forward": [], "forward_backward": []}

    def watch(name, original):
        def watched(model, **arguments):
            made[name].append(arguments)
            return original(model, **arguments)

        monkeypatch.setattr(bs.Model, name, watched)

    for name in made:
        watch(name, getattr(bs.Model, name))
    return made


def test_the_shares_are_those_of_bert(tmp_path):
    tokenizer = bs.load_tokenizer(vocabularies.write_tokenizer(tmp_path, "Roberta"))
    masker = Masker(tokenizer, len(tokenizer), 0.15, seed=0)
    ids = np.array([0, *range(5, 205), 2], np.int32)
    rows = [masker.mask(masker.unmasked_row(ids), index, 0) for index in range(300)]
    inputs, labels = np.array([r.input_ids for r in rows]), np.array([r.labels for r in rows])
    picked, original = labels != -100, np.broadcast_to(ids, inputs.shape)
    assert set(picked.sum(1)) == {30} == {row.num_labels for row in rows}
    assert picked.any(0).tolist() == [False, *[True] * 200, False]
    assert (np.where(picked, labels, inputs) == original).all()
    assert np.mean(inputs[picked] == 4) == pytest.approx(0.8, abs=0.015)
    assert np.mean(inputs[picked] == original[picked]) == pytest.approx(0.1, abs=0.015)
    assert inputs[picked].min() == 4  # a random token is never special


def test_rows_fill_robertas_positions_and_only_training_gets_new_masks(tmp_path, calls):
    base = vocabularies.save_model(tmp_path / "base", "roberta", "Roberta")
    (text := tmp_path / "book.txt").write_text(DOCUMENT)
    options = {"epochs": 2, "shuffle": False, "batch_size": 20, "logging_steps": 1}
    result = tuning.fit(base, text, text, output_dir=tmp_path, **options)

    def loss(folder, call):
        module = transformers.AutoModelForMaskedLM.from_pretrained(folder)
        names = ("input_ids", "attention_mask", "labels")
        return module(**{name: torch.tensor(call[name]).long() for name in names}).loss.item()

    (first, second), (early, late) = calls["forward_backward"], calls["forward"]
    assert first["input_ids"].shape[1] == 38  # of 40, since positions start after the pad id
    rows = np.where(first["labels"] == -100, first["input_ids"], first["labels"])
    rows = [
        row[mask == 1].tolist() for row, mask in zip(rows, first["attention_mask"], strict=True)
    ]
    assert {(row[0], row[-1]) for row in rows} == {(0, 2)}
    assert [id for row in rows for id in row[1:-1]] == result.tokenizer.encode(DOCUMENT)[1:-1]
    assert (first["labels"] != second["labels"]).any()
    assert (early["input_ids"] == late["input_ids"]).all()
    assert result.history[0]["loss"] == pytest.approx(loss(base, first), rel=1e-4)
    assert result.metrics["eval_loss"] == pytest.approx(loss(tmp_path, late), rel=1e-4)
    assert transformers.pipeline("fill-mask", str(tmp_path), device="cpu")("the <mask>")
    with pytest.raises(ValueError, match="is 39, but the model has only 38 positions"):
        tuning.fit(base, text, max_seq_length=39)


def test_a_resumed_run_has_the_same_masks_and_so_have_rows_of_ids(tmp_path):
    base = vocabularies.save_model(tmp_path / "base", "bert", "Bert", hidden_dropout_prob=0.2)
    texts = [" ".join(WORDS[at:]) for at in range(5)]
    options = {"epochs": 2, "batch_size": 2, "mlm_probability": 0.3}
    whole = tuning.fit(base, texts, texts, output_dir=tmp_path, save_steps=4, **options)
    ready = [{"input_ids": whole.tokenizer.encode(text)} for text in texts]
    resumed = tuning.fit(base, ready, ready, resume=tmp_path / "checkpoint-4", **options)
    assert resumed.history == whole.history
    assert models.same_bits(resumed.model.state_dict(), whole.model.state_dict())


def test_a_tokenizer_needs_a_mask_token(saved, tmp_path):
    base = vocabularies.save_model(tmp_path, "bert", "Bert")
    with pytest.raises(ValueError, match="no mask token"):
        tuning.fit(base, ["one two"], tokenizer=saved["seq2seq"])


def test_xlm_is_told_the_language_of_every_token(tmp_path, calls):
    base = vocabularies.save_model(tmp_path, "xlm", "Bert", lang2id={"de": 0, "en": 3})
    tuning.fit(base, [{"text": "the fox"}], ["a dog"], source_lang="en", epochs=1)
    assert [call["langs"].tolist() for each in calls.values() for call in each] == [[[3] * 4]] * 2
    with pytest.warns(bs.Warning, match="--source-lang with one of de, en"):
        tuning.fit(base, ["the fox"], epochs=1)
    with pytest.raises(ValueError, match="'fr' is not one of the model's languages"):
        tuning.fit(base, ["the fox"], source_lang="fr")
