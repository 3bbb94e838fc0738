"""The tokenizer against transformers', on published files and on tiny ones trained here."""

import functools
import io
import json
import pickle
import shutil
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import tokenizers
import torch
import transformers

import blockspread as bs
from blockspread._io.repository import Repository
from blockspread._streamer import TextStreamer
from blockspread._tokenizer import plain_ids, special_ids
from blockspread._tokenizer_loading import load_tokenizer
from support import processes, tuning, vocabularies

TEXTS = [
    "Hello world",
    "translate English to German: The house isn't wonderful , is it?",
    "  spaces   before, between and after ",
    "lines\n\nand\ttabs\r\n",
    "naïve café, ﬁne ½ 日本語 🙂 12345",
    "The <extra_id_0> walks in<extra_id_1>park <extra_id_99></s>",
    "<s>one<|endoftext|>two </s> three <mask> <pad>",
    "",
]
CORPUS = ["the quick brown fox jumps over the lazy dog", "hello world, it's 12345 lines\n\n"] * 20
T5, FLAN, GPT2 = "google-t5/t5-small", "google/flan-t5-small", "distilbert/distilgpt2"


def write(folder, name, **contents):
    (folder / name).write_text(json.dumps(contents))


def byte_pairs(folder, model_type="gpt2", *, whole=True):
    trained = tokenizers.ByteLevelBPETokenizer()
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"] if model_type == "bart" else []
    trained.train_from_iterator(
        CORPUS, 320, special_tokens=special or ["<|endoftext|>"], show_progress=False
    )
    if whole:
        trained.save(str(folder / "tokenizer.json"))
    else:
        trained.save_model(str(folder))
    write(folder, "config.json", model_type=model_type)
    return folder


def needs_protobuf():
    """A stock GPU image may lack this dependency, which transformers needs for SentencePiece."""
    pytest.importorskip("google.protobuf")


@functools.cache
def trained_pieces(name):
    """A SentencePiece model with T5's settings for spiece.model, and otherwise with Llama's."""
    t5 = {"vocab_size": 45, "pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    llama = {
        "model_type": "bpe",
        "vocab_size": 340,
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
    }
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=file,
        hard_vocab_limit=False,
        minloglevel=2,
        **(t5 if name == "spiece.model" else llama),
    )
    return file.getvalue()


def write_vocabulary(folder, model_type, name):
    if name == "vocab.json":
        byte_pairs(folder, model_type, whole=False)
    else:
        needs_protobuf()
        (folder / name).write_bytes(trained_pieces(name))
        write(folder, "config.json", model_type=model_type)
    return folder


@pytest.fixture
def tiny(tmp_path):
    return load_tokenizer(byte_pairs(tmp_path))


@functools.cache
def published(name):
    try:
        return load_tokenizer(name), transformers.AutoTokenizer.from_pretrained(name)
    except bs.HubUnreachableError:
        pytest.skip("the hub is unreachable")


def assert_same(ours, theirs, side):
    assert len(ours) == len(theirs)
    theirs.padding_side = side
    theirs.pad_token = theirs.pad_token or theirs.eos_token or theirs.convert_ids_to_tokens(0)
    prefix, suffix = special_ids(ours)
    assert prefix + plain_ids(ours, TEXTS[0]) + suffix == theirs.encode(TEXTS[0])
    for options in ({}, {"max_length": 5}, {"add_special_tokens": False}):
        batch = ours(TEXTS, **options)
        expected = theirs(TEXTS, padding=True, truncation="max_length" in options, **options)
        assert list(batch) == ["input_ids", "attention_mask"]
        for key, array in batch.items():
            assert array.dtype == np.int64
            assert array.tolist() == expected[key]
    for text in TEXTS:
        ids = theirs.encode(text)
        assert ours.encode(text) == ids
        for skip in (True, False):
            plain = theirs.decode(ids, skip_special_tokens=skip, clean_up_tokenization_spaces=False)
            assert ours.decode(ids, skip) == plain


def stream(tokenizer, prompt, tokens, **options):
    """What had been printed after each call."""
    file = io.StringIO()
    streamer = TextStreamer(tokenizer, file=file, **options)
    seen = []
    for ids in [[prompt], *([token] for token in tokens)]:
        streamer.put(np.array(ids, np.int64))
        seen.append(file.getvalue())
    streamer.end()
    return [*seen, file.getvalue()]


def assert_streams(tokenizer):
    for text in TEXTS:
        ids = tokenizer.encode(text)
        seen = stream(tokenizer, ids[:1], ids[1:])
        assert seen[-1] == tokenizer.decode(ids) + "\n"
        for count, printed in enumerate(seen[:-1], 1):
            assert printed == tokenizer.decode(ids[:count]).rstrip("\ufffd")


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "only"),
    [
        (T5, None),
        (FLAN, None),
        (GPT2, None),
        (T5, "spiece.model"),
        (FLAN, "spiece.model"),
        (FLAN, "spiece.model tokenizer_config.json special_tokens_map.json"),
        (GPT2, "vocab.json merges.txt"),
    ],
)
def test_published_tokenizers_match_transformers(name, only, tmp_path):
    ours, theirs = published(name)
    if only:
        if "spiece.model" in only:
            needs_protobuf()
        try:
            for file in ["config.json", *only.split()]:
                shutil.copy(Repository(name).require(file), tmp_path)
        except bs.HubUnreachableError:
            pytest.skip("the hub is unreachable")
        ours, theirs = (
            load_tokenizer(tmp_path),
            transformers.AutoTokenizer.from_pretrained(tmp_path),
        )
    assert_same(ours, theirs, "left" if name == GPT2 else "right")
    assert_streams(ours)
    assert ours.decode([*ours.encode("Hello"), len(theirs), -100]) == "Hello"


# A model type, the class that tokenizer_config.json names, the vocabulary and the padding side.
KINDS = [
    ("t5", "T5Tokenizer", "spiece.model", "right"),
    ("mt5", "T5Tokenizer", "spiece.model", "right"),
    ("bart", "BartTokenizer", "vocab.json", "right"),
    ("gpt2", "GPT2Tokenizer", "vocab.json", "left"),
    ("qwen2", "Qwen2Tokenizer", "vocab.json", "left"),
    ("llama", "LlamaTokenizer", "tokenizer.model", "left"),
    ("llama", "GPT2Tokenizer", "vocab.json", "left"),
    ("mistral", "LlamaTokenizer", "tokenizer.model", "left"),
]
OPTIONS = [
    {},
    {"add_prefix_space": True, "legacy": True, "add_bos_token": False},
    {"add_prefix_space": False, "legacy": False, "clean_up_tokenization_spaces": True},
]


def mixes(source, class_name, vocabulary):
    """Yields a folder for each mix of the files in `source` and those that transformers saves."""
    own = ["config.json", vocabulary, *["merges.txt"] * (vocabulary == "vocab.json")]

    def mix(label, *paths, **files):
        (folder := source / label).mkdir()
        for path in paths:
            shutil.copy(path, folder)
        for name, contents in files.items():
            write(folder, f"{name}.json", **contents)
        return folder

    config, *raw = (source / name for name in own)
    named = {"tokenizer_class": class_name}
    yield mix("vocabulary alone", config, *raw)
    yield mix("vocabulary without a config", *raw, tokenizer_config=named)
    for number, options in enumerate(OPTIONS):
        yield mix(f"options {number}", config, *raw, tokenizer_config=named | options)

    theirs = transformers.AutoTokenizer.from_pretrained(source / "options 0")
    added = {"added_tokens": {"between": len(theirs), "[PAD]": len(theirs) + 1}}
    added["special_tokens_map"] = {"pad_token": "[PAD]"}
    yield mix("added tokens", config, *raw, tokenizer_config=named, **added)

    theirs.add_tokens(["between"])
    theirs.add_special_tokens({"pad_token": "[PAD]"})
    saved = [Path(path) for path in theirs.save_pretrained(source / "saved") if Path(path).exists()]
    whole = source / "saved" / "tokenizer.json"
    yield mix("everything", config, *raw, *saved)
    yield mix("saved without a config", *saved)
    yield mix("json alone", config, whole)
    yield mix("json without a config", whole)
    for number, name in enumerate([class_name + "Fast", "PreTrainedTokenizerFast"]):
        options = {"tokenizer_class": name, **OPTIONS[number + 1]}
        yield mix(f"json as {name}", config, whole, tokenizer_config=options)


@pytest.mark.parametrize(("model_type", "class_name", "vocabulary", "side"), KINDS)
def test_every_mix_of_class_and_files_matches_transformers(
    model_type, class_name, vocabulary, side, tmp_path
):
    write_vocabulary(tmp_path, model_type, vocabulary)
    compared = 0
    for folder in mixes(tmp_path, class_name, vocabulary):
        print(folder.name)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", bs.Warning)
            ours = load_tokenizer(folder)
        if any("AutoTokenizer cannot read" in str(each.message) for each in caught):
            assert ours.decode(ours.encode("the fox")) == "the fox"
            continue
        theirs = transformers.AutoTokenizer.from_pretrained(folder)
        assert_same(
            ours, theirs, side if (folder / "config.json").exists() else theirs.padding_side
        )
        compared += 1
    assert compared >= 11  # of 12


@pytest.mark.parametrize(
    ("model_type", "vocabulary"),
    [("llama", "vocab.json"), ("mistral", "vocab.json"), ("gpt2", "spiece.model")],
)
def test_a_vocabulary_that_the_model_type_does_not_imply(model_type, vocabulary, tmp_path):
    write_vocabulary(tmp_path, model_type, vocabulary)
    with pytest.warns(bs.Warning, match="(?s)AutoTokenizer cannot read .* suits its files"):
        ours = load_tokenizer(tmp_path)
    assert ours.decode(ours.encode("the fox")) == "the fox"


@pytest.mark.parametrize("model_type", ["t5", "gpt2"])
def test_a_tokenizer_json_of_another_algorithm_is_not_misread_in_silence(model_type, tmp_path):
    write(tmp_path, "config.json", model_type=model_type, eos_token_id=1)
    tuning.write_tokenizer(tmp_path)
    (tmp_path / "tokenizer_config.json").unlink()
    with pytest.warns(bs.Warning, match="PreTrainedTokenizerFast"):
        load_tokenizer(tmp_path)
    write(tmp_path, "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    ours = load_tokenizer(tmp_path)
    assert (plain_ids(ours, "one two"), ours.eos_token_id) == (tuning.ids("one two"), 1)


@pytest.mark.filterwarnings("ignore:This sequence already has")
def test_a_class_that_needs_no_vocabulary_file(tmp_path):
    write(tmp_path, "config.json", model_type="t5")
    write(tmp_path, "tokenizer_config.json", tokenizer_class="ByT5Tokenizer")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert_same(load_tokenizer(tmp_path), theirs, "right")


def test_a_wordpiece_vocabulary_alone(tmp_path):
    write(tmp_path, "config.json", model_type="bert")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "hello", "world", "the", "space", "##s"]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert_same(load_tokenizer(tmp_path), theirs, "right")


def test_a_truncated_target_keeps_its_own_language_code(tmp_path):
    needs_protobuf()
    (tmp_path / "sentencepiece.bpe.model").write_bytes(trained_pieces("spiece.model"))
    write(tmp_path, "config.json", model_type="mbart")
    write(tmp_path, "tokenizer_config.json", src_lang="en_XX", tgt_lang="ro_RO")
    ours, theirs = load_tokenizer(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    texts = {"text_target": CORPUS[:1], "max_length": 4}
    batch, expected = ours(CORPUS[:1], **texts), theirs(CORPUS[:1], **texts, truncation=True)
    assert {key: array.tolist() for key, array in batch.items()} == dict(expected)
    assert (
        special_ids(ours, is_target=True)[1] == expected["labels"][0][-2:] != special_ids(ours)[1]
    )


@pytest.mark.parametrize("kind", ["Bert", "DistilBert", "Roberta", "XLMRoberta", "T5", "GPT2"])
def test_pairs_and_their_token_types_match_transformers(kind, tmp_path):
    needs_protobuf()
    ours = load_tokenizer(vocabularies.write_tokenizer(tmp_path, kind))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    theirs.pad_token = theirs.pad_token or theirs.eos_token
    texts = [" ".join(vocabularies.WORDS[:count]) for count in (0, 1, 4, 5, 12)]
    first, second = [text for text in texts for _ in texts], texts * len(texts)
    for options in (
        {},
        *({"max_length": length} for length in (6, 11, 12)),
        {"max_length": 7, "add_special_tokens": False},
        {"return_token_type_ids": kind != "Bert"},
    ):
        expected = theirs(
            first, second, padding=True, truncation="max_length" in options, **options
        )
        found = ours(first, second, **options)
        assert {key: array.tolist() for key, array in found.items()} == dict(expected)


@pytest.mark.parametrize(
    ("kind", "source", "target"),
    [("MBart50", "fr_XX", "ro_RO"), ("M2M100", "fr", "ro"), ("Nllb", "fra_Latn", "ron_Latn")],
)
def test_languages_are_named_or_the_default_is_reported(kind, source, target, tmp_path):
    needs_protobuf()
    folder = vocabularies.write_tokenizer(tmp_path, kind)
    languages, texts = {"src_lang": source, "tgt_lang": target}, {"text_target": ["eht xof"]}
    expected = transformers.AutoTokenizer.from_pretrained(folder, **languages)(["fox"], **texts)
    ours = pickle.loads(pickle.dumps(load_tokenizer(folder, **languages)))
    assert {key: array.tolist() for key, array in ours(["fox"], **texts).items()} == dict(expected)
    with pytest.warns(bs.Warning, match="pass tgt_lang="):
        load_tokenizer(folder, src_lang=source)("fox", **texts)
    with pytest.warns(bs.Warning, match="pass src_lang="):
        load_tokenizer(folder).encode("fox")
    with pytest.raises(ValueError, match="'xx' is not one of the tokenizer's language codes"):
        load_tokenizer(folder, tgt_lang="xx")


@pytest.mark.filterwarnings("ignore:Recommended. pip install sacremoses")
def test_a_saved_model_carries_the_files_that_the_class_names(tmp_path):
    base = vocabularies.save_model(tmp_path / "a", "marian with two vocabularies", "Marian apart")
    for name, tokenizer in {"b": None, "c": load_tokenizer(base)}.items():
        bs.load(base).save_pretrained(tmp_path / name, tokenizer=tokenizer)
        saved = load_tokenizer(tmp_path / name)
        assert saved.batch_decode(saved("fox", text_target="eht xof")["labels"]) == ["eht xof"]
    with pytest.raises(ValueError, match="MarianTokenizer has no language codes"):
        load_tokenizer(base, src_lang="en")


def test_a_missing_package_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "sacremoses", None)
    write(vocabularies.write_tokenizer(tmp_path, "XLM"), "config.json", model_type="xlm")
    with pytest.raises(ImportError, match="pip install sacremoses"):
        load_tokenizer(tmp_path)


def test_byte_tokens_are_streamed_even_if_they_are_not_valid_text(tmp_path):
    ours = load_tokenizer(write_vocabulary(tmp_path, "llama", "tokenizer.model"))
    ids = plain_ids(ours, "the日")
    assert stream(ours, ids[:-3], ids[-3:]) == ["the", "the", "the", "the日", "the日\n"]
    printed = stream(ours, ids, [ids[-3], *plain_ids(ours, "fox")])[-1]
    assert printed.startswith("the日\ufffd")
    assert printed.endswith("fox\n")


@pytest.mark.parametrize("model_type", ["gpt2", "custom"])
def test_code_that_comes_with_a_model_is_neither_run_nor_offered(
    model_type, tiny, tmp_path, monkeypatch
):
    asked = []
    monkeypatch.setattr("builtins.input", asked.append)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoTokenizer": ["own.Own", "own.Own"]}
    write(tmp_path, "config.json", model_type=model_type, auto_map=classes)
    write(tmp_path, "tokenizer_config.json", tokenizer_class="Own", auto_map=classes)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", bs.Warning)
        assert load_tokenizer(tmp_path).encode("the fox") == tiny.encode("the fox")
    assert not asked
    assert not (tmp_path / "ran").exists()


def test_an_interrupted_save_is_read_as_if_it_had_finished(tmp_path):
    (complete := byte_pairs(tmp_path) / ".blockspread-complete").mkdir()
    byte_pairs(complete, "bart", whole=False)
    (complete / "tokenizer.json.removed").touch()
    assert load_tokenizer(tmp_path).encode("the") == load_tokenizer(complete).encode("the")


def test_a_tokenizer_can_be_pickled(tiny):
    assert pickle.loads(pickle.dumps(tiny)).encode("the fox") == tiny.encode("the fox")


def test_decoders_pad_on_the_left_with_eos_and_labels_on_the_right(tiny):
    (the, fox), eos = tiny.encode("the fox"), tiny.encode("<|endoftext|>")[0]
    batch = tiny(["the", "the fox"], text_target=["the", "the fox"])
    assert batch["input_ids"].tolist() == [[eos, the], [the, fox]]
    assert batch["attention_mask"].tolist() == [[0, 1], [1, 1]]
    assert batch["labels"].tolist() == [[the, -100], [the, fox]]
    tiny.padding_side = "right"
    assert tiny(["the", "the fox"])["input_ids"].tolist() == [[the, eos], [the, fox]]
    assert tiny("the fox")["input_ids"].shape == (1, 2)


def test_stored_padding_and_truncation_do_not_apply(tiny, tmp_path):
    stored = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    stored.enable_padding(length=64)
    stored.enable_truncation(2)
    stored.save(str(tmp_path / "tokenizer.json"))
    assert load_tokenizer(tmp_path).encode(CORPUS[0]) == tiny.encode(CORPUS[0])


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor, lambda x: bs.transfer(x, "cpu")])
def test_decoding_takes_any_tensor_and_skips_ids_without_text(tiny, kind):
    ids = [-100, *tiny.encode("the fox"), 5000, 2**40]
    assert tiny.decode(kind(ids)) == "the fox"
    assert tiny.batch_decode(kind([ids, ids])) == ["the fox"] * 2


def test_rows_to_decode_may_differ_in_length(tiny):
    assert tiny.batch_decode([tiny.encode("the fox"), []]) == ["the fox", ""]
    ids = tiny.encode("the fox", add_special_tokens=False)
    assert ids == tiny("the fox", add_special_tokens=False)["input_ids"][0].tolist()
    assert tiny.convert_tokens_to_ids(tiny.convert_ids_to_tokens(ids)) == ids


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t: t([]), ValueError, "at least one"),
        (lambda t: t([1, 2]), TypeError, "strings, not int"),
        (lambda t: t(b"a"), TypeError, "strings, not bytes"),
        (lambda t: t("\ud800"), ValueError, "not valid Unicode"),
        (lambda t: t("a", max_length=0), ValueError, "max_length"),
        (lambda t: t("a", text_target=["a", "b"]), ValueError, "text_target has 2 rows"),
        (lambda t: t("a", ["a", "b"]), ValueError, "text_pair has 2 rows"),
        (lambda t: t.encode(["a"]), TypeError, "a string"),
        (lambda t: t.decode([[1]]), ValueError, "use batch_decode"),
        (lambda t: t.decode([-1]), ValueError, "holds -1"),
        (lambda t: t.decode([1.5]), TypeError, "integers"),
        (lambda t: t.batch_decode([1, 2]), ValueError, "use decode"),
        (lambda t: t.convert_tokens_to_ids("no such token"), ValueError, "not one token"),
        (lambda t: t.batch_decode([[[1], [1, 2]]]), ValueError, r"rows\[0\] holds several"),
        (lambda t: t.batch_decode([[1], None]), ValueError, r"rows\[1\] is None"),
        (lambda t: t.batch_decode(np.ones((1, 1, 1), int)), ValueError, "it has 3 axes"),
        (lambda t: setattr(t, "padding_side", "top"), ValueError, "padding_side"),
        (lambda t: TextStreamer(t).put([[1], [2]]), ValueError, "one row"),
        (lambda t: TextStreamer(t).put([1, 2]), ValueError, "one row"),
    ],
)
def test_wrong_arguments_are_named(tiny, call, error, message):
    with pytest.raises(error, match=message):
        call(tiny)


@pytest.mark.parametrize("contents", ["", "{not what it should be"])
@pytest.mark.parametrize(
    "name",
    ["tokenizer.json", "spiece.model", "vocab.json", "merges.txt", "tokenizer_config.json"],
)
def test_a_damaged_file_is_named(name, contents, tmp_path):
    byte_pairs(tmp_path, whole=False)
    if name == "spiece.model":
        write(tmp_path, "config.json", model_type="t5")
    (tmp_path / name).write_text(contents)
    with pytest.raises(bs.CheckpointError, match=name):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize("name", ["config.json", "vocab.json", "merges.txt"])
def test_a_missing_file_is_named(name, tmp_path):
    (byte_pairs(tmp_path, whole=False) / name).unlink()
    with pytest.raises(bs.CheckpointError, match=name):
        load_tokenizer(tmp_path)


def test_the_streamer_prints_whole_characters_as_soon_as_it_can(tiny):
    assert_streams(tiny)
    seen = stream(tiny, tiny.encode("the"), tiny.encode("日 fox"), skip_prompt=True)
    assert seen == ["", "", "", "日", "日 fox", "日 fox\n"]


def test_the_streamer_can_be_used_again(tiny, capsys):
    streamer = TextStreamer(tiny, skip_prompt=True)
    for _ in range(2):
        streamer.put([tiny.encode("hello")])
        streamer.put(tiny.encode("the"))
        streamer.end()
    assert capsys.readouterr().out == "the\nthe\n"


@pytest.mark.unsanitized
def test_transformers_is_imported_at_first_use_and_is_quiet_without_pytorch(tmp_path):
    code = f"""if True:
        import sys
        sys.modules["torch"] = None
        from blockspread import load_tokenizer
        assert not {{"transformers", "tokenizers"}} & set(sys.modules)
        tokenizer = load_tokenizer({str(byte_pairs(tmp_path))!r})
        print(tokenizer.decode(tokenizer.encode("the fox")), tokenizer.padding_side)
    """
    result = processes.run("-c", code)
    assert result.stderr == "", result.stderr
    assert result.stdout == "the fox left\n"


def test_the_mask_and_each_token_are_transformers(tmp_path):
    theirs = transformers.AutoTokenizer.from_pretrained(
        vocabularies.write_tokenizer(tmp_path, "Bert")
    )
    ours, ids = bs.load_tokenizer(tmp_path), theirs("the [MASK] fox")["input_ids"]
    assert ours.mask_token_id == ids[2]
    assert ours.convert_ids_to_tokens(ids) == theirs.convert_ids_to_tokens(ids)
    with pytest.raises(ValueError, match="one row of ids from 0 to"):
        ours.convert_ids_to_tokens([len(ours)])
