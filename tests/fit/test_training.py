"""`fit` against a loop written by hand with PyTorch and transformers, and against sacrebleu."""

import json

import numpy as np
import pytest
import sacrebleu
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import blockspread as bs
from support import models, tuning
from support.tuning import fit, ids

CLASSES = {
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
    "causal-lm": transformers.AutoModelForCausalLM,
    "token-classification": transformers.AutoModelForTokenClassification,
}
NO_DROPOUT = dict.fromkeys(["dropout_rate", "embd_pdrop", "resid_pdrop", "attn_pdrop"], 0.0)


def tagged(count, seed=0):
    """Every "one" is a plural of two tokens."""
    rows = [target.split() for _, target in tuning.pairs(count, seed)]
    return [
        {
            "tokens": [word + "s" * (word == "one") for word in row],
            "tags": ["LONG" if len(word) > 3 else "SHORT" for word in row],
        }
        for row in rows
    ]


def by_hand(task, example):
    """An example's ids and labels."""
    if task == "token-classification":
        inputs, labels = [], []
        for word, tag in zip(*example.values(), strict=True):
            inputs += ids("one ##s" if word == "ones" else word)
            labels += [int(tag == "SHORT"), *[-100] * (word == "ones")]
        return [*inputs, 1], [*labels, -100]
    source, target = ids(example[0]), [*ids(example[1]), 1]
    return (
        ([*source, 1], target)
        if task == "seq2seq"
        else (source + target, [-100] * len(source) + target)
    )


def logits_and_labels(module, task, examples):
    inputs, labels = zip(
        *(map(torch.tensor, by_hand(task, each)) for each in examples), strict=True
    )
    mask = pad_sequence([torch.ones_like(row) for row in inputs], batch_first=True)
    labels = pad_sequence(labels, batch_first=True, padding_value=-100)
    logits = module(
        pad_sequence(inputs, batch_first=True), attention_mask=mask, labels=labels
    ).logits
    if task == "causal-lm":
        logits, labels = logits[:, :-1], labels[:, 1:]
    return logits[labels != -100], labels[labels != -100]


@pytest.mark.parametrize(
    ("task", "optim", "schedule"),
    [
        ("seq2seq", "adafactor", "linear"),
        ("causal-lm", "adamw", "cosine"),
        ("token-classification", "sgd", "constant_with_warmup"),
    ],
)
def test_a_run_follows_pytorch_and_transformers_loads_its_result(tmp_path, task, optim, schedule):
    folder = tuning.save_model(tmp_path / "model", task, **NO_DROPOUT)
    make = tagged if task == "token-classification" else tuning.pairs
    train, held_out = make(14), make(5, seed=1)
    result = fit(
        folder,
        train,
        held_out,
        output_dir=tmp_path / "out",
        optim=optim,
        lr_scheduler_type=schedule,
        warmup_steps=2,
        weight_decay=0.5,
        label_smoothing=0.1,
        batch_size=2,
        gradient_accumulation_steps=3,
        shuffle=False,
        logging_steps=1,
    )

    module = CLASSES[task].from_pretrained(folder)
    groups = [{"params": [], "weight_decay": 0.5}, {"params": [], "weight_decay": 0.0}]
    for name, weight in module.named_parameters():
        groups[any(part in name for part in ("bias", "norm", "ln_"))]["params"].append(weight)
    if optim == "adafactor":
        optimizer = transformers.Adafactor(groups, 0.01, scale_parameter=False, relative_step=False)
    else:
        optimizer = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}[optim](groups, 0.01)
    rates = transformers.get_scheduler(schedule, optimizer, 2, 9)
    expected = []
    for start in [0, 6, 12] * 3:
        scored = logits_and_labels(module, task, train[start : start + 6])
        loss = torch.nn.functional.cross_entropy(*scored, label_smoothing=0.1)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        expected.append([loss.item(), norm.item(), rates.get_last_lr()[0]])
        optimizer.step()
        rates.step()
        optimizer.zero_grad()
    logged = [each for each in result.history if "loss" in each]
    found = [[each["loss"], each["grad_norm"], each["learning_rate"]] for each in logged]
    np.testing.assert_allclose(found, expected, rtol=1e-3)

    reloaded = CLASSES[task].from_pretrained(tmp_path / "out")
    for each in (module, reloaded):
        logits, labels = logits_and_labels(each, task, held_out)
        loss = torch.nn.functional.cross_entropy(logits, labels).item()
        assert result.metrics["eval_loss"] == pytest.approx(loss, rel=1e-3)
    assert [each["step"] for each in result.history if "eval_loss" in each] == [3, 6, 9]
    assert json.loads((tmp_path / "out/results.json").read_text()) == result.to_dict()
    if task == "token-classification":
        accuracy = (logits.argmax(-1) == labels).double().mean().item()
        assert result.metrics["eval_accuracy"] == pytest.approx(accuracy)
        assert reloaded.config.id2label == {0: "LONG", 1: "SHORT"}


@pytest.mark.parametrize("task", ["seq2seq", "causal-lm"])
def test_generation_is_scored_as_transformers_and_sacrebleu_score_it(saved, tmp_path, task):
    # Only the first prompt leaves GPT-2 fewer than eight positions.
    held_out = [("say " + "two " * 10 + "= ", "two"), *tuning.pairs(7)]
    result = fit(
        saved[task],
        tuning.pairs(32),
        held_out,
        output_dir=tmp_path,
        max_steps=60,
        eval_steps=60,
        eval_batch_size=3,
        predict_with_generate=True,
        generation_max_length=8,
    )
    module, expected = CLASSES[task].from_pretrained(tmp_path), []
    for source, _ in held_out:
        prompt = ids(source) + [1] * (task == "seq2seq")
        start = 1 if task == "seq2seq" else len(prompt)
        (row,) = module.generate(torch.tensor([prompt]), max_new_tokens=min(8, 16 - start))
        expected.append(" ".join(tuning.VOCABULARY[id] for id in row[start:] if id > 1))
    assert result.predictions == expected
    assert len(set(expected)) > 1
    assert (tmp_path / "generated_predictions.txt").read_text().splitlines() == expected
    references = [target for _, target in held_out]
    assert result.metrics["eval_bleu"] == sacrebleu.corpus_bleu(expected, [references]).score
    assert result.metrics["eval_chrf"] == sacrebleu.corpus_chrf(expected, [references]).score > 0
    assert result.metrics["eval_exact_match"] == np.mean(np.equal(expected, references))


def test_a_fresh_model_learns_from_ids_on_either_back_end(devices):
    model = bs.init(tuning.CONFIGS["causal-lm"]).spread_on_devices(devices(2), device_map="even")
    before = model.device_map
    rows = [{"input_ids": np.arange(start, start + 6)} for start in range(4)]
    result = bs.fit(model, rows, rows, max_steps=4, lr=0.01, eval_on_start=True, quiet=True)
    assert result.metrics["eval_perplexity"] < 0.8 * result.history[0]["eval_perplexity"]
    assert (result.model, result.tokenizer, model.device_map) == (model, None, before)
    assert not model.training


def test_placing_a_model_anew_names_the_options_that_it_loses(saved):
    model = bs.spread_on_devices(saved["seq2seq"], ["cpu", "cpu"], max_memory="1GiB")
    fit(model, tuning.pairs(4), max_memory="2GiB")
    with pytest.warns(bs.Warning, match=r"earlier devices=\['cpu:0', 'cpu:1'\] and max_memory"):
        fit(model, tuning.pairs(4), devices=None, device_map="sequential")


def test_what_is_frozen_stays(saved):
    before = bs.spread_on_devices(saved["seq2seq"], ["cpu"]).state_dict()
    result = fit(saved["seq2seq"], tuning.pairs(4), freeze_embeds=True, freeze="encoder.*,*.wo.*")
    for name, weight in result.model.state_dict().items():
        trained = name.startswith("decoder.") and ".wo." not in name and "embed" not in name
        assert np.array_equal(weight, before[name]) != trained, name


def test_lora_saves_a_merged_model_and_the_adapters_alone(saved, tmp_path):
    options = {"lora_r": 2, "lora_alpha": 32, "lora_target_modules": "q,o"}
    result = fit(saved["seq2seq"], tuning.pairs(8), output_dir=tmp_path, **options)
    batch = models.batch(vocab_size=len(tuning.VOCABULARY))
    base = bs.spread_on_devices(saved["seq2seq"], ["cpu"])
    untrained, trained = float(base(**batch).loss), float(result.model(**batch).loss)
    assert abs(trained - untrained) > 0.01
    base.load_adapter(tmp_path / "adapter")
    for model in (base, bs.spread_on_devices(tmp_path, ["cpu"])):
        assert float(model(**batch).loss) == pytest.approx(trained, rel=1e-5)
    adapter = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (adapter["r"], adapter["lora_alpha"], {*adapter["target_modules"]}) == (
        2,
        32,
        {"q", "o"},
    )


def test_a_run_that_has_diverged_stops_and_saves_no_model(tmp_path):
    config = models.config()
    weights = models.weights(config)
    weights["encoder.final_layer_norm.weight"][0] = np.nan
    rows = [{"input_ids": [1, 2], "labels": [3]}]
    with pytest.warns(bs.Warning, match="3 of 3 updates were skipped"):
        result = fit(bs.load(weights, config=config), rows)
    assert result.to_dict()["metrics"] == {"loss": None}
    with pytest.raises(bs.Error, match="diverged: the 50 updates up to step 50"):
        fit(bs.load(weights, config=config), rows, max_steps=1000, output_dir=tmp_path)
    assert not [*tmp_path.iterdir()]
