"""ROUGE, entity scores and TensorBoard's events, against their own libraries."""

import sys

import numpy as np
import pytest

from blockspread._fit import metrics
from support import tuning

TRAIN, EVAL = tuning.pairs(18), tuning.pairs(5, seed=1)
GENERATING = {"predict_with_generate": True, "generation_max_length": 4, "max_steps": 30}
pytestmark = pytest.mark.filterwarnings("ignore:the model's classes are LABEL_0")

TAGS = {"one": "B-ODD", "three": "I-ODD", "two": "B-EVEN", "four": "I-EVEN"}


def tagged(count, seed):
    """A plural is two tokens, of which only the first is scored."""
    random = np.random.default_rng(seed)
    rows = [random.choice(tuning.DIGITS[:5], random.integers(2, 7)) for _ in range(count)]
    return [
        {
            "tokens": [f"{word}{'s' * random.integers(2)}" for word in row],
            "ner_tags": [TAGS.get(word, "O") for word in row],
        }
        for row in rows
    ]


def libraries_rouge(predictions, references):
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(metrics.ROUGE.names, use_stemmer=True)
    scores = list(map(scorer.score, references, predictions))
    return {name: 100 * np.mean([each[name].fmeasure for each in scores]) for name in scores[0]}


@pytest.mark.slow
def test_a_runs_rouge_is_that_of_its_predictions(saved):
    result = tuning.fit(saved["seq2seq"], TRAIN, EVAL, metric_for_best_model="rougeL", **GENERATING)
    expected = libraries_rouge(result.predictions, [target for _, target in EVAL])
    assert {name: result.metrics[f"eval_{name}"] for name in expected} == pytest.approx(expected)
    assert result.best_metric >= expected["rougeL"] > 0


@pytest.mark.slow
def test_english_rouge_is_the_librarys_with_a_sentence_on_each_line():
    guess = ["Dogs barked, loudly!", "The cat's 3.5 lives_ran out."]
    truth = ["The cats have 3.5 lives.", "A dog barks."]
    expected = libraries_rouge(["\n".join(guess), ""], ["\n".join(truth), "Nothing."])
    found = metrics.score_rouge([" ".join(guess), ""], [" ".join(truth), "Nothing."])
    assert found == pytest.approx(expected)
    assert found["rougeLsum"] > found["rougeL"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("guess", "truth"),
    [("Кот спит", "кот ест"), ("猫睡", "猫吃"), ("बिल्ली सोती", "बिल्ली खाती"), ("a für", "a fär")],
)
def test_rouge_reads_every_script(guess, truth):
    assert metrics.score_rouge([guess], [truth])["rouge1"] == 50
    assert set(metrics.score_rouge([truth], [truth]).values()) == {100}


@pytest.mark.slow
def test_entities_are_scored_by_word(saved):
    from seqeval import metrics as seqeval

    rows, options = tagged(9, 1), {"max_steps": 3, "label_all_tokens": True, "eval_batch_size": 4}
    result = tuning.fit(saved["token-classification"], tagged(20, 0), rows, **options)
    names, guesses = result.model.eval().config["id2label"], []
    for row in rows:
        ids = result.tokenizer.encode(" ".join(row["tokens"]))
        best = result.model(np.array([ids])).logits.numpy()[0].argmax(-1)
        firsts = [at for at, id in enumerate(ids) if tuning.VOCABULARY[id] in tuning.DIGITS]
        guesses.append([names[str(best[at])] for at in firsts])
    for name in ("precision", "recall", "f1", "accuracy"):
        expected = getattr(seqeval, f"{name}_score")([row["ner_tags"] for row in rows], guesses)
        assert 0 < result.metrics[f"eval_{name}"] == pytest.approx(expected)
    assert result.metrics["eval_f1"] < 1


def test_which_classes_mark_entities():
    assert metrics.entity_tags(["NOUN", "VERB", "B"]) is None
    assert metrics.entity_tags(["O", "B", "I"]) == ["O", "B", "I"]
    assert metrics.entity_tags(["B-X", "L-X", "U-X", "MISC"]) == ["B-X", "E-X", "S-X", "O"]


@pytest.mark.parametrize(
    ("missing", "task", "data", "options"),
    [
        (metrics.ROUGE, "seq2seq", (TRAIN, EVAL), GENERATING),
        (metrics.ENTITIES, "token-classification", (tagged(9, 0), tagged(2, 1)), {}),
    ],
    ids=["rouge-score", "seqeval"],
)
def test_a_missing_package_only_leaves_out_its_metrics(
    saved, monkeypatch, capsys, missing, task, data, options
):
    monkeypatch.setitem(sys.modules, missing.module, None)
    advice, name = f"needs {missing.package}: pip install 'blockspread[metrics]'", missing.names[0]
    result = tuning.fit(saved[task], *data, **{**options, "max_steps": 1, "quiet": False})
    assert f"eval_{name}" not in result.metrics
    assert capsys.readouterr().err.count(advice) == 1
    with pytest.raises(ValueError, match="this run's metrics are") as caught:
        tuning.fit(saved[task], *data, metric_for_best_model=name, **options)
    listed = str(caught.value).partition(" are ")[2].partition(".")[0].split(", ")
    assert {"loss", *(f"eval_{each}" for each in listed)} == set(result.metrics)
    assert advice in str(caught.value)


@pytest.mark.slow
def test_tensorboard_reads_the_whole_history_of_a_resumed_run(saved, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def read(name, tag):
        events = EventAccumulator(str(tmp_path / "runs" / name)).Reload()
        return {event.step: event.value for event in events.Scalars(tag)}

    def is_written_at_once(entry):
        assert entry["step"] in read("run-1", "train/epoch")

    options = {"output_dir": tmp_path, "report_to": "tensorboard", "logging_steps": 1}
    options |= {"lr_scheduler_type": "constant"}
    tuning.fit(saved["seq2seq"], TRAIN, EVAL, max_steps=2, callback=is_written_at_once, **options)
    history = tuning.fit(saved["seq2seq"], TRAIN, EVAL, max_steps=4, resume=True, **options).history
    for tag, name in {"train/loss": "loss", "eval/loss": "eval_loss"}.items():
        expected = {entry["step"]: entry[name] for entry in history if name in entry}
        assert read("run-2", tag) == pytest.approx(expected)


def test_tensorboard_is_checked_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.raises(ValueError, match=r"pip install 'blockspread\[tensorboard\]'"):
        tuning.fit(tmp_path / "absent", [], report_to="tensorboard", output_dir=tmp_path)
    with pytest.raises(ValueError, match="report_to needs an output_dir"):
        tuning.fit(tmp_path / "absent", [], report_to="tensorboard")
