"""`fit` tokenizes chats, instructions and completions as the model will meet them."""

import functools
import json

import numpy as np
import pytest
import torch
import transformers

import blockspread as bs
from support import chats, models, tuning
from support.chats import chat

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    @functools.cache
    def folder(style="bytes", template="ChatML"):
        return chats.save_model(tmp_path_factory.mktemp("chat"), style, template)

    return folder


@pytest.fixture
def seen(monkeypatch):
    """The text of each row that a run trains on, with the scored parts in «»."""

    def seen(model, train, **options):
        result, rows = chats.trained_rows(monkeypatch, model, train, **options)
        return [chats.bracketed(result.tokenizer, ids, labels != -100) for ids, labels in rows]

    return seen


def turn(role, text):
    return f"<|open|>{role}\n{text}\n" if "«" in text else f"<|open|>{role}\n{text}<|close|>\n"


FIRST = turn("user", "one") + turn("assistant", "«two<|close|>»")
SECOND = turn("user", "six") + turn("assistant", "«ten<|close|>»")
UNSCORED = turn("user", "one") + turn("assistant", "two")
MESSAGES = chat("one", "two", "six", "ten")


@pytest.mark.parametrize(
    ("example", "expected"),
    [
        ({"messages": MESSAGES}, FIRST + SECOND),
        (
            {"conversations": [{"from": "human", "value": "one"}, {"from": "gpt", "value": "two"}]},
            FIRST,
        ),
        ({"prompt": MESSAGES[:3], "completion": MESSAGES[3:]}, UNSCORED + SECOND),
        (
            {"messages": [MESSAGES[0], {**MESSAGES[1], "weight": 0}, *MESSAGES[2:]]},
            UNSCORED + SECOND,
        ),
        ({"instruction": "one", "input": "", "output": "two"}, FIRST),
        (
            {"instruction": "say", "input": "one", "output": "two"},
            FIRST.replace("one", "say\n\none"),
        ),
        ({"messages": chat("one", "two<|close|>\n")}, FIRST),
    ],
)
def test_chats_go_through_the_models_template(folders, seen, example, expected):
    assert seen(folders(), [example]) == [expected]


def test_a_model_without_a_template_learns_both_fields_of_an_instruction(folders, seen):
    example = {"instruction": "say", "input": "one", "output": "two"}
    assert seen(folders(template=None), [example]) == ["say\n\none\n\n«two</s>»"]


def test_the_prompt_is_scored_on_request(folders, seen):
    (text,) = seen(folders(), [{"messages": MESSAGES[:2]}], train_on_prompt=True)
    assert text == f"«{UNSCORED}»"
    assert seen(folders(), [("say ", "one")], train_on_prompt=True) == ["«say one</s>»"]


def test_the_joined_text_is_tokenized_once(folders, monkeypatch):
    pairs = [("the ket", "tle"), ("Answer: ", "green")]
    result, rows = chats.trained_rows(monkeypatch, folders("pieces"), pairs)
    names = result.tokenizer.convert_ids_to_tokens
    assert [(names(ids), names(labels[labels >= 0])) for ids, labels in rows] == [
        (["<s>", "▁the", "▁kettle", "</s>"], ["▁kettle", "</s>"]),
        (["<s>", "▁Answer:", "▁green", "</s>"], ["▁green", "</s>"]),
    ]


def test_special_tokens_that_the_text_has_are_not_added(folders, seen, saved, monkeypatch):
    folder = folders("pieces")
    assert seen(folder, ["<s> one</s>", "<s> one</s>\n", "one"]) == ["«<s> one</s>»"] * 3
    assert seen(folder, [("<s> say", " one</s>")]) == ["<s> say« one</s>»"]
    _, rows = chats.trained_rows(monkeypatch, saved["seq2seq"], [("one </s>", "two </s>")])
    assert [each.tolist() for each in rows[0]] == [tuning.ids("one </s>"), tuning.ids("two </s>")]


@pytest.mark.parametrize("mask", ["completion_mask", "assistant_masks"])
def test_a_loss_mask_is_obeyed(folders, monkeypatch, mask):
    _, rows = chats.trained_rows(
        monkeypatch, folders(), [{"input_ids": [9, 8, 7], mask: [0, 0, 1]}]
    )
    assert rows[0][1].tolist() == [-100, -100, 7]


def test_a_tuned_model_stops_where_it_was_taught_to(folders, tmp_path):
    data = [{"messages": chat(f"say {digit}", digit)} for digit in tuning.DIGITS[:2]]
    options = {"max_steps": 40, "predict_with_generate": True, "eval_steps": 40}
    result = tuning.fit(folders(), data, data, output_dir=tmp_path, **options)
    assert result.predictions == tuning.DIGITS[:2]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    options = {"add_generation_prompt": True, "return_tensors": "pt", "return_dict": True}
    prompt = tokenizer.apply_chat_template(chat("say one"), **options)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    (ids,) = model.generate(**prompt, max_new_tokens=9)
    assert tokenizer.decode(ids[prompt["input_ids"].shape[1] :]) == "one<|close|>"


def test_the_tokenizers_own_end_is_saved_beside_the_configs(tmp_path):
    folder = chats.save_model(tmp_path / "base", eos_token_id=0)
    tuning.fit(folder, [("say ", "one")], max_steps=1, output_dir=tmp_path / "tuned")
    settings = json.loads((tmp_path / "tuned/generation_config.json").read_text())
    assert settings["eos_token_id"] == [0, 2]


def test_a_template_can_be_named_and_is_saved(folders, seen, tmp_path):
    with pytest.raises(ValueError, match="this is a chat, but .* pass --chat-template"):
        seen(folders(template=None), [{"messages": MESSAGES}])
    (tmp_path / "own.jinja").write_text(chats.TEMPLATES["ChatML"])
    choices = [tmp_path / "own.jinja", chats.TEMPLATES["ChatML"], str(folders())]
    for choice, own in zip(choices, [None, "Gemma", "Gemma"], strict=True):
        options = {"chat_template": choice, "output_dir": tmp_path / "out"}
        texts = seen(folders(template=own), [("one", "two")], overwrite_output_dir=True, **options)
        assert texts == [FIRST]
        tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
        assert tokenizer.apply_chat_template(MESSAGES[:2], tokenize=False) == UNSCORED
    assert seen(folders(), [("one", "two")], chat_template="auto") == [FIRST]


@pytest.mark.parametrize("spare_rows", [0, 4])
@pytest.mark.parametrize("lora", [{}, {"lora_r": 2}])
def test_a_borrowed_template_brings_its_tokens_which_start_at_the_mean(
    folders, tmp_path, spare_rows, lora
):
    size = len(tuning.VOCABULARY)
    base = tuning.save_model(tmp_path / "base", "causal-lm", vocab_size=size + spare_rows)
    options = {"chat_template": folders(template="Mistral"), "learning_rate": 0, **lora}
    run = functools.partial(tuning.fit, base, [("one", "two")], output_dir=tmp_path / "out")
    if not spare_rows:
        with pytest.raises(ValueError, match="pass --resize-token-embeddings"):
            run(**options)
    run(**options, resize_token_embeddings=True)
    for folder in ["out", "out/adapter"][: 1 + bool(lora)]:
        tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / folder)
        ids = tokenizer.apply_chat_template(chat("one", "two"), return_dict=False)
        assert ids == [size, *tuning.ids("one"), size + 1, *tuning.ids("two </s>")]
        logits = bs.spread_on_devices(tmp_path / folder, ["cpu"])([ids]).logits.numpy()[0, -1]
        np.testing.assert_allclose(logits[size : size + 2], logits[:size].mean(), atol=1e-6)


def test_a_second_run_keeps_what_the_added_tokens_learnt(folders, tmp_path):
    model = bs.load(tuning.save_model(tmp_path, "causal-lm", vocab_size=20))
    run = functools.partial(
        tuning.fit, model, [("one", "two")], chat_template=folders(template="Mistral")
    )
    learnt = run().model.state_dict()["transformer.wte.weight"]
    np.testing.assert_array_equal(
        run(learning_rate=0).model.state_dict()["transformer.wte.weight"], learnt
    )


def test_a_tokenizer_of_another_model_is_not_taken_in_silence(folders, saved):
    options = {"tokenizer": folders(), "resize_token_embeddings": True, "max_steps": 1}
    with pytest.warns(bs.Warning, match="16 of the model's own 16 tokens another id"):
        tuning.fit(saved["causal-lm"], [("one", "two")], **options)


def test_rows_that_are_marked_as_bad_are_not_learnt_in_silence(folders, seen):
    data = [{"prompt": "say", "completion": " one", "label": False}]
    with pytest.warns(bs.Warning, match="whatever its 'label' says.* --target-column completion"):
        seen(folders(), data)
    assert seen(folders(), data, target_column="completion") == ["say« one</s>»"]


@pytest.mark.parametrize("start", ["-DOCSTART- O", "instruction\toutput"])
def test_a_structured_text_file_is_not_learnt_as_prose_in_silence(folders, seen, tmp_path, start):
    (tmp_path / "data.txt").write_text(f"{start}\none\ttwo\n")
    with pytest.warns(bs.Warning, match="learnt as one document of prose"):
        seen(folders(), tmp_path / "data.txt")


def test_a_template_without_an_end_token_gets_an_eos(folders, seen):
    with pytest.warns(bs.Warning, match="no special token"):
        texts = seen(folders(template="plain"), [{"messages": MESSAGES}])
    assert texts == ["user: one\n\nassistant:« two»\n\nuser: six\n\nassistant:« ten</s>»"]


def test_the_last_turn_is_ended_where_only_the_next_message_would_end_it(folders, seen):
    template = "{% for m in messages %}{{ '[Q]' if m.role == 'user' else '[/Q]' }}{{ m.content }}"
    template += "{% endfor %}{{ '[/Q]' if add_generation_prompt }}"
    texts = seen(folders(), [{"messages": MESSAGES}], chat_template=template)
    assert texts == ["[Q]one[/Q]«two[Q]»six[/Q]«ten[Q]»"]


def test_a_template_that_writes_the_time_resumes_later(folders, tmp_path):
    template = "{{ strftime_now('%S %f') }}" + chats.TEMPLATES["ChatML"]
    options = {"chat_template": template, "output_dir": tmp_path, "lr_scheduler_type": "constant"}
    for steps in (1, 2):
        data = [{"messages": MESSAGES}]
        assert tuning.fit(folders(), data, max_steps=steps, resume=True, **options).steps == steps


def test_a_history_that_is_only_text_leaves_a_pair(folders, seen):
    with pytest.warns(bs.Warning, match="the history is text"):
        texts = seen(folders(), [{"instruction": "say", "output": " one", "history": "long ago"}])
    assert texts == ["say« one</s>»"]


def test_what_a_chat_loses_is_reported(folders, seen):
    thinking = chat("one", "<think>two</think>three", "four", "<think>five</think>six")
    with pytest.warns(bs.Warning, match="2 train examples, 1 have reasoning or other text"):
        seen(folders(template="reasoning"), [{"messages": thinking}, {"messages": thinking[:2]}])
    data = [{"messages": MESSAGES}, {"messages": chat("one " * 20, "two")}]
    with pytest.warns(bs.Warning) as caught:
        (text,) = seen(folders(), data, max_seq_length=16)
    assert text.startswith(FIRST)
    assert "2 were truncated" in str(caught[0].message)
    assert "1 have no label to count" in str(caught[1].message)
    with pytest.raises(ValueError, match="no example has a label .* 16 tokens of --max-seq-length"):
        seen(folders(), data[1:], max_seq_length=16)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([{"messages": MESSAGES}], {"max_target_length": 9}, "use --max-seq-length"),
        ([{"messages": MESSAGES}], {"source_prefix": "a"}, r"train\[0\]: source_prefix is for"),
        ([{"messages": MESSAGES}], {"beta": 0.5}, "beta is for preferences"),
        (["one two"], {"train_on_prompt": True}, "does not apply to documents"),
        ([("one", "two")], {"chat_template": "{{ oops"}, "refuses this conversation"),
    ],
)
def test_options_that_do_not_suit_the_data_are_refused(folders, data, options, message):
    with pytest.raises(ValueError, match=message):
        tuning.fit(folders(), data, **options)


def test_a_tokenizer_may_have_an_id_that_the_model_lacks_until_the_data_uses_it(tmp_path):
    folder = tuning.save_model(tmp_path, "seq2seq")
    tuning.write_tokenizer(folder, [*tuning.VOCABULARY, "spare"])
    assert tuning.fit(folder, [("one", "two")], max_steps=1).steps == 1
    data = [("one", "two"), ("one", "spare")]
    with pytest.raises(ValueError, match=r"train\[1\]: .*'spare'.* --resize-token-embeddings"):
        tuning.fit(folder, data)
    assert tuning.fit(folder, data, max_steps=1, resize_token_embeddings=True).steps == 1


def test_the_columns_and_the_first_example_are_shown(folders, tmp_path, capsys):
    (tmp_path / "data.jsonl").write_text(json.dumps({"id": 1, "messages": MESSAGES[:2]}))
    tuning.fit(folders(), tmp_path / "data.jsonl", max_steps=1, quiet=False)
    shown = capsys.readouterr().err
    assert "'messages'" in shown
    assert "leaving out 'id'" in shown
    assert "  | one<|close|>\n  | <|open|>assistant\n  | ⟦two<|close|>⟧\n" in shown


@pytest.mark.hub
def test_a_published_models_scored_tokens_and_loss_are_transformers(monkeypatch):
    models.from_hub(SMOL).close()
    messages = chat("What is 2 + 2?", "It is 4.", "And in French?", "Quatre.\n\nVoilà !")
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    render = functools.partial(tokenizer.apply_chat_template, return_dict=False)
    ids = torch.tensor([render(messages)])
    labels = torch.full_like(ids, -100)
    for at in (1, 3):  # this template renders each prefix of a chat as it does the whole
        start = len(render(messages[:at], add_generation_prompt=True))
        end = len(render(messages[: at + 1])) - 1  # without the line break after the end token
        labels[0, start:end] = ids[0, start:end]
    reference = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    with torch.no_grad():
        expected = reference(ids, labels=labels).loss.item()

    result, rows = chats.trained_rows(monkeypatch, SMOL, [{"messages": messages}], lora_r=1)
    np.testing.assert_array_equal(rows[0], [ids[0], labels[0]])
    assert tokenizer.decode(labels[labels >= 0]) == "It is 4.<|im_end|>Quatre.\n\nVoilà !<|im_end|>"
    assert result.metrics["loss"] == pytest.approx(expected, rel=1e-5)
