"""`fit` truncates, labels, batches and orders its rows as documented."""

import types

import numpy as np
import pytest

import blockspread as bs
from blockspread._fit.job import prepare
from blockspread._fit.models import read_family
from blockspread._fit.options import read_options
from support import tuning
from support.tuning import ids


@pytest.fixture
def run(saved, monkeypatch):
    """The result of a run, and the ids and labels of each row of each call."""
    original = bs.Model.forward_backward

    def run(task, train, eval=None, **options):
        calls = []

        def watched(model, input_ids, attention_mask, labels, **more):
            rows = zip(input_ids, attention_mask, labels, strict=True)
            calls.append([(a[mask == 1].tolist(), b.tolist()) for a, mask, b in rows])
            return original(model, input_ids, attention_mask, labels=labels, **more)

        monkeypatch.setattr(bs.Model, "forward_backward", watched)
        options = {"epochs": 1, "batch_size": 1, "shuffle": False, **options}
        return tuning.fit(saved[task], train, eval, **options), calls

    return run


def test_long_sources_and_targets_are_cut_counted_and_reported(run):
    pairs = [("one two three four", "five"), ("one", "six seven eight"), ("one two three", "six")]
    with pytest.warns(bs.Warning, match="3 train examples, 2 sources and 1 targets .* by 4 tokens"):
        result, calls = run(
            "seq2seq", pairs, source_prefix="say ", max_source_length=4, max_target_length=3
        )
    assert calls[:2] == [
        [(ids("say one two </s>"), ids("five </s>"))],
        [(ids("say one </s>"), ids("six seven </s>"))],
    ]
    counts = result.data["train"]
    assert [counts[f"truncated_{name}"] for name in ("sources", "targets", "tokens")] == [2, 1, 4]
    assert counts["tokens"] == 18


def test_a_prompt_is_unscored_and_loses_its_start_and_a_cut_completion_has_no_end(run):
    long = "one two three four five six "
    with pytest.warns(bs.Warning, match="2 sources and 2 targets"):
        _, calls = run("causal-lm", [(long, "nine"), ("say ", long), (long, long)], block_size=6)
    expected = [
        ("three four five six", "nine </s>"),
        ("say", "one two three four five"),
        ("four five six", "one two three"),
    ]
    assert calls == [[(ids(a) + ids(b), [-100] * len(ids(a)) + ids(b))] for a, b in expected]


def test_a_document_fills_as_many_rows_as_it_needs(run, tmp_path):
    words = tuning.DIGITS * 4
    (tmp_path / "book.txt").write_text("\n".join(words))
    everything = [*ids(" ".join(words)), 1]
    _, calls = run("causal-lm", tmp_path / "book.txt")
    assert calls == [[(everything[at : at + 16],) * 2] for at in (0, 16, 32)]
    result, calls = run("causal-lm", tmp_path / "book.txt", validation_split_percentage=10)
    assert (len(calls), result.data["eval"]["rows"]) == (2, 1)


def test_tags_go_to_the_first_token_of_a_word_or_to_all(run):
    sentence = [(["ones", "two", "sixs"], ["B-N", "O", "O"])]
    classes = {"label_list": ["O", "B-N"]}
    _, calls = run("token-classification", sentence, **classes)
    assert calls == [[(ids("one ##s two six ##s </s>"), [1, -100, 0, 0, -100, -100])]]
    _, calls = run("token-classification", sentence, label_all_tokens=True, **classes)
    assert calls[0][0][1] == [1, 1, 0, 0, 0, -100]


def test_a_base_model_gets_the_classes_of_a_dataset(saved, tmp_path):
    class Dataset(list):
        names = types.SimpleNamespace(names=["O", "B-N", "I-N"])
        features = {"tokens": None, "ner_tags": types.SimpleNamespace(feature=names)}  # noqa: RUF012

    data = Dataset([{"tokens": ["ones", "two"], "ner_tags": [1, 0]}])
    options = {"task": "token-classification", "label_all_tokens": True, "epochs": 20}
    with pytest.warns(bs.Warning, match="no classifier"):
        result = tuning.fit(saved["seq2seq"], data, output_dir=tmp_path, **options)
    model = bs.spread_on_devices(tmp_path, ["cpu"])
    guesses = model(**result.tokenizer("ones two")).logits.numpy().argmax(-1)[0, :3]
    assert [model.config["id2label"][str(guess)] for guess in guesses] == ["B-N", "I-N", "O"]


def test_what_cannot_be_learnt_is_reported(run):
    with pytest.warns(bs.Warning, match="1 have a target with characters that the tokenizer lacks"):
        run("seq2seq", [("eleven", "one"), ("one", "eleven")])
    with pytest.warns(bs.Warning, match="1 have no label to count"):
        _, calls = run("causal-lm", [{"input_ids": [3]}, {"input_ids": [3, 4]}])
    assert len(calls) == 1


def test_each_epoch_has_every_row_once_in_new_batches_of_like_length(run):
    rows = [{"input_ids": [n // 10, n % 10] + [3] * (n % 13)} for n in range(99)]

    def batches(**options):
        _, calls = run("causal-lm", rows, batch_size=4, shuffle=True, **options)
        return [[10 * row[0] + row[1] for row, _ in call] for call in calls]

    def length_range(batches):
        return np.mean([np.ptp(np.array(batch) % 13) for batch in batches])

    both = batches(epochs=2)
    first, second = both[:25], both[25:]
    assert sorted(sum(first, [])) == sorted(sum(second, [])) == [*range(99)]  # noqa: RUF017
    assert sum(batch in first for batch in second) < 3
    assert length_range(first) < length_range(batches(group_by_length=False)) / 2
    assert first[0] == max(first, key=lambda batch: sum(2 + n % 13 for n in batch))
    assert batches(epochs=0.2) == first[:5] != batches(epochs=0.2, seed=1)


def test_held_out_examples_are_never_trained_on(run):
    pairs = [(digit, digit) for digit in tuning.DIGITS]
    result, calls = run("seq2seq", pairs, validation_split_percentage=30, eval_batch_size=2)
    unseen = [digit for digit in tuning.DIGITS if [(ids(f"{digit} </s>"),) * 2] not in calls]
    assert len(unseen) == 3
    loss = float(result.model(**result.tokenizer(unseen, text_target=unseen)).loss)
    assert result.metrics["eval_loss"] == pytest.approx(loss, rel=1e-5)


def test_a_run_that_version_0_1_0_started_keeps_its_tokens(saved):
    """That version tokenized a prompt on its own, and added an EOS to any text."""
    options, pairs = read_options({}), [("say one", "two"), ("say ", "one </s>")]
    family = read_family(saved["causal-lm"], options)
    corpus = prepare(saved["causal-lm"], family, pairs, None, options, as_released=True).corpus
    expected = ["say one two </s>", "say one </s> </s>"]
    assert [row.input_ids.tolist() for row in corpus.train] == [*map(ids, expected)]
    assert corpus.identity() == {
        "rows": 2,
        "sha256": "62bfe4e93d190f38d62bcd5e07b25b31c192d1b0e4111c91c6489852f6d5ebf4",
    }
