"""What `fit` and the commands do for translators, mixtures of experts and nested configs."""

import json
import re

import numpy as np
import pytest
import torch
import transformers

import blockspread as bs
from blockspread import cli
from support import tuning, vocabularies
from support.vocabularies import FOREIGN, WORDS

pytestmark = pytest.mark.filterwarnings("ignore:Recommended. pip install sacremoses")
SOURCES, TARGETS = (
    [" ".join(words[at : at + 1 + at % 2]) for at in range(4)] for words in (WORDS, FOREIGN)
)
PAIRS = list(zip(SOURCES, TARGETS, strict=True))


@pytest.mark.parametrize(
    ("name", "kind", "source", "target"),
    [
        ("marian", "Marian", None, None),
        ("marian with two vocabularies", "Marian apart", None, None),
        ("mbart", "MBart", "fr_XX", "ro_RO"),
        ("mbart", "MBart50", "fr_XX", "ro_RO"),
        ("m2m_100", "M2M100", "fr", "ro"),
        ("m2m_100", "Nllb", "fra_Latn", "ron_Latn"),
        ("pegasus", "Pegasus", None, None),
        ("umt5", "T5", None, None),
    ],
)
def test_a_tuned_translator_needs_no_settings_in_transformers_or_the_command(
    tmp_path, capsys, name, kind, source, target
):
    base = vocabularies.save_model(tmp_path / "base", name, kind, init_std=0.2)
    languages = {"src_lang": source, "tgt_lang": target} if source else {}
    data = [{"source": a, "target": b} for a, b in PAIRS]
    if kind.startswith("MBart"):
        data = [{"translation": {"ro": b, "fr": a, "de": a}} for a, b in PAIRS]
    options = {"predict_with_generate": True, "generation_max_length": 12, "logging_steps": 1}
    result = tuning.fit(
        base, data, data, output_dir=tmp_path, max_steps=50, eval_steps=50, **options, **languages
    )

    tokenizer = transformers.AutoTokenizer.from_pretrained(base, **languages)
    batch = tokenizer(SOURCES, text_target=TARGETS, padding=True, return_tensors="pt")
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    loss = transformers.AutoModelForSeq2SeqLM.from_pretrained(base)(**batch).loss.item()
    assert result.history[0]["loss"] == pytest.approx(loss, rel=1e-4)

    module = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    inputs = tokenizer(SOURCES, padding=True, return_tensors="pt")
    assert inputs["input_ids"].tolist() == batch["input_ids"].tolist()
    written = module.generate(**inputs, max_new_tokens=12)
    place = 0 if kind == "MBart" else 1
    if target:
        assert {target in each for each in tokenizer.convert_ids_to_tokens(written[:, place])} == {
            True
        }
    texts = tokenizer.batch_decode(written[:, 1 + place * bool(target) :], skip_special_tokens=True)
    assert result.predictions == [text.strip() for text in texts]
    assert all(result.predictions)
    command = ["generate", str(tmp_path), SOURCES[1], "--max-new-tokens=12", "--devices=cpu"]
    assert cli.main([*command, "--json"]) == 0
    ids = json.loads(capsys.readouterr().out)["ids"]
    assert ids == written[1, : len(ids)].tolist()


def test_languages_are_never_guessed(tmp_path, capsys):
    base = vocabularies.save_model(tmp_path, "mbart", "MBart50")
    with pytest.raises(ValueError, match="pass --source-lang and --target-lang. Its codes are ar_"):
        tuning.fit(base, PAIRS)
    with pytest.raises(ValueError, match="'ro' is not one of .* Did you mean 'ro_RO'"):
        tuning.fit(base, PAIRS, source_lang="en_XX", target_lang="ro")
    command = ["generate", str(base), "the fox", "--devices=cpu", "--json", "--source-lang=en_XX"]
    assert cli.main(command) == 1
    assert "pass --target-lang." in capsys.readouterr().err
    assert cli.main([*command, "--target-lang=de_DE"]) == 0
    code = transformers.AutoTokenizer.from_pretrained(base).lang_code_to_id["de_DE"]
    assert json.loads(capsys.readouterr().out)["ids"][:2] == [2, code]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("m2m_100", {"encoder_layerdrop": 0.05, "decoder_layerdrop": 0.05}),
        ("mixtral", {"router_jitter_noise": 0.01}),
    ],
)
def test_the_advice_about_what_training_lacks_works(tmp_path, capsys, name, changes):
    base = vocabularies.save_model(tmp_path / "base", name, "Bart", **changes)
    (tmp_path / "t.json").write_text(json.dumps(PAIRS))
    command = ["finetune", str(base), f"--train={tmp_path}/t.json", f"--output-dir={tmp_path}/out"]
    command += ["--devices=cpu", "--max-steps=1"]
    assert cli.main(command) == 1
    flag, keyword = re.search(r"pass (.*), or in Python (.*)", capsys.readouterr().err).groups()
    assert cli.main([*command, *flag.split()]) == 0
    assert cli.main([*command, *flag.split(), "--resume"]) == 0
    model = bs.load(base)
    with pytest.raises(ValueError, match="in training mode") as caught:
        model.spread_on_devices(["cpu"]).train().forward([[5, 6]], labels=[[5, 6]])
    config = eval(str(caught.value).partition("config=")[2])
    bs.spread_on_devices(base, ["cpu"], config=config).train().forward([[5, 6]], labels=[[5, 6]])
    assert tuning.fit(model, PAIRS, max_steps=1, **eval(f"dict({keyword})")).steps == 1


def test_the_balancing_loss_has_the_configs_weight_in_an_update_and_none_in_evaluation(tmp_path):
    base = vocabularies.save_model(tmp_path, "qwen3_moe balanced", "GPT2")
    ids = torch.tensor(np.random.default_rng(0).integers(1, 200, (4, 6)))
    module = transformers.AutoModelForCausalLM.from_pretrained(base, experts_implementation="eager")
    loss = sum(module(half, labels=half).loss for half in ids.split(2)) / 2
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(module.parameters(), np.inf)
    plain = module(ids, labels=ids, output_router_logits=False).loss.item()

    rows = {"input_ids": ids.numpy()}
    options = {"batch_size": 2, "gradient_accumulation_steps": 2, "shuffle": False, "max_steps": 1}
    before, entry, _ = tuning.fit(base, rows, rows, eval_on_start=True, **options).history
    assert [before["eval_loss"], entry["loss"], entry["grad_norm"]] == pytest.approx(
        [plain, loss.item(), norm.item()], rel=1e-4
    )
    off = tuning.fit(base, rows, config_overrides="output_router_logits=False", **options)
    assert off.metrics["loss"] == pytest.approx(plain, rel=1e-4)


def test_a_text_model_inside_a_larger_config(tmp_path):
    base = vocabularies.save_model(tmp_path / "base", "gemma3", "GPT2")
    larger = vocabularies.write_tokenizer(tmp_path / "larger", "Qwen2")
    (larger / "added_tokens.json").write_text(json.dumps({"<new>": 295}))
    options = {"tokenizer": larger, "resize_token_embeddings": True, "predict_with_generate": True}
    options |= {"config_overrides": {"sliding_window": 3}, "generation_max_length": 3}
    tuning.fit(base, PAIRS, PAIRS, output_dir=tmp_path, max_steps=1, **options)
    text = transformers.AutoConfig.from_pretrained(tmp_path).text_config
    assert (text.vocab_size, text.sliding_window) == (296, 3)
    assert cli.main(["generate", str(tmp_path), "the", "--devices=cpu"]) == 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("dropout_rat=0", "has no 'dropout_rat'. Did you mean 'dropout_rate'"),
        ("dropout_rate", "must be a dict or read like"),
        ("dropout_rate=high", "dropout_rate"),
        ("d_ff=3", "would change the weights"),
    ],
)
def test_a_wrong_override_is_named(saved, overrides, message):
    with pytest.raises(ValueError, match=message):
        tuning.fit(bs.load(saved["seq2seq"]), tuning.pairs(2), config_overrides=overrides)
