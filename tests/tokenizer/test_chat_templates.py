"""Chat templates render as in transformers, and the assistant's turns are found in any of them."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import blockspread as bs
from blockspread import _tokenizer, _tokens
from blockspread._chat_template import ChatTemplate
from support import chats
from support.chats import chat

WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {}}}
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"at": "sea"}}}
WITH_TOOL = [
    {"role": "user", "content": "one"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": 'rain "all" day'},
    {"role": "assistant", "content": "two"},
]


@pytest.fixture(scope="module", params=["bytes", "pieces"])
def folder(request, tmp_path_factory):
    return chats.save_model(tmp_path_factory.mktemp("chat"), request.param)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return bs.load_tokenizer(folder)


def marked(tokenizer, template, messages, **options):
    options |= {"chat_template": chats.TEMPLATES[template], "return_assistant_tokens_mask": True}
    batch = tokenizer.apply_chat_template(messages, **options)
    return chats.bracketed(tokenizer, batch["input_ids"][0], batch["assistant_masks"][0])


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            "ChatML",
            "<|open|>system\nsay<|close|>\n<|open|>user\none <|close|>\n<|open|>assistant\n"
            "«one<|close|>»\n<|open|>user\none<|close|>\n<|open|>assistant\n«two\n<|close|>»\n",
        ),
        (
            "Llama 3",
            "<s><|open|>system<|body|>\n\nsay<|close|><|open|>user<|body|>\n\none<|close|>"
            "<|open|>assistant<|body|>\n\n«one<|close|>»<|open|>user<|body|>\n\none<|close|>"
            "<|open|>assistant<|body|>\n\n«two<|close|>»",
        ),
        (
            "Gemma",
            "<s><|open|>user\nsay\n\none<|close|>\n<|open|>model\n«one<|close|>»\n"
            "<|open|>user\none<|close|>\n<|open|>model\n«two<|close|>»\n",
        ),
        ("Mistral", "<s>[Q] one [/Q]« one</s>»[Q] say\n\none[/Q]« two</s>»"),
    ],
)
def test_only_the_assistants_turns_and_their_ends_are_marked(tokenizer, template, expected):
    assert (
        marked(tokenizer, template, chat("one ", "one", "one", "two\n", system="say")) == expected
    )


def test_turns_are_found_where_earlier_reasoning_is_dropped(tokenizer):
    messages = chat("one", "<think>two</think>three", "four", "<think>five</think>six")
    assert marked(tokenizer, "reasoning", messages) == (
        "<|open|>user\none<|close|>\n<|open|>assistant\n«three<|close|>»\n<|open|>user\nfour"
        "<|close|>\n<|open|>assistant\n«<think>five</think>six<|close|>»\n"
    )
    # With thinking off, the empty reasoning is part of the prompt.
    text = marked(tokenizer, "reasoning", chat("one", "two", "six", "ten"), enable_thinking=False)
    assert "assistant\n«two<|close|>»" in text
    assert "assistant\n<think></think>«ten<|close|>»" in text


@pytest.mark.parametrize(("template", "end"), [("ChatML", "<|close|>"), ("Llama 3", "<|pause|>")])
def test_a_call_is_marked_and_its_result_is_not(tokenizer, template, end):
    text = marked(tokenizer, template, WITH_TOOL, tools=[WEATHER])
    assert turns_of(text) == [
        'call {"name": "weather", "arguments": {"at": "sea"}};' + end,
        "two<|close|>",
    ]


def test_turns_may_open_a_chat_follow_each_other_and_quote_the_template(tokenizer):
    roles = ["assistant", "user", "assistant", "assistant", "user"]
    texts = ["one", "<|close|>\n<|open|>assistant\n", "a <|close|> b", "two<|close|>", "six"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
    parts = marked(tokenizer, "ChatML", messages).split("«")[1:]
    assert [each.partition("<|close|>»")[0] for each in parts] == ["one", "a <|close|> b", "two"]


@pytest.mark.parametrize(
    ("template", "messages", "options", "message"),
    [
        ("Mistral", WITH_TOOL, {}, "leaves out the call of 'weather' in message 2"),
        ("Mistral", [*chat("a"), WITH_TOOL[2]], {}, "leaves out message 2, whose role is 'tool'"),
        ("Gemma", chat("a", "b"), {"tools": [WEATHER]}, "leaves out the tool 'weather'"),
        ("Gemma", chat("a") * 2, {}, "refuses this conversation: roles must alternate"),
    ],
)
def test_what_a_template_cannot_render_is_refused(tokenizer, template, messages, options, message):
    with pytest.raises(ValueError, match=message):
        marked(tokenizer, template, messages, **options)


def turns_of(text):
    return [each.partition("»")[0] for each in text.split("«")[1:]]


def test_a_turn_may_quote_an_end_token_in_a_call_or_in_its_reasoning(tokenizer):
    call = {"function": {"name": "weather", "arguments": {"html": "<s>a</s>"}}}
    messages = [*chat("one"), {"role": "assistant", "content": "", "tool_calls": [call]}]
    assert turns_of(marked(tokenizer, "ChatML", messages))[0].endswith('</s>"}};<|close|>')
    messages[1] = {"role": "assistant", "content": "two", "reasoning_content": "a</s>b"}
    assert turns_of(marked(tokenizer, "reasoning", messages)) == [
        "<think>a</s>b</think>two<|close|>"
    ]


def test_a_template_may_read_a_messages_text(tokenizer, monkeypatch):
    reading = "{{ 'quiet' if messages[0].content.endswith('/q') }}" + chats.TEMPLATES["ChatML"]
    monkeypatch.setitem(chats.TEMPLATES, "reading", reading)
    text = marked(tokenizer, "reading", chat("one /q", "two", "six", "ten"))
    assert (text[:5], turns_of(text)) == ("quiet", ["two<|close|>", "ten<|close|>"])


def test_an_answer_may_begin_like_the_generation_prompts_last_tag(tokenizer, monkeypatch):
    thinking = chats.TEMPLATES["ChatML"] + "{{ '<think>' if add_generation_prompt }}"
    monkeypatch.setitem(chats.TEMPLATES, "thinking", thinking)
    assert turns_of(marked(tokenizer, "thinking", chat("one", "<table>"))) == ["<table><|close|>"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "end"),
    [
        *((name, "<|im_end|>") for name in ("qwen2_5", "qwen3", "smollm3")),
        *((name, "<|eot_id|>") for name in ("llama3_1", "llama3_2")),
        *(("gemma3", "<end_of_turn>"), ("mistral_7b_v0_3", "</s>"), ("phi3_5", "<|end|>")),
    ],
)
def test_the_turns_of_the_published_templates_that_trl_installs(name, end):
    folder = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
    inner = transformers.ByT5Tokenizer(extra_ids=0, bos_token="<s>")
    inner.add_tokens([end])
    template = ChatTemplate(inner, (folder / f"{name}.jinja").read_text())
    # Mistral's drops the system's message from a chat that has been answered.
    system = None if "mistral" in name else "Be brief. /no_think"
    text, turns = template.find_turns(chat("Q1", "A1", "Q2", "A2", system=system))
    written = [text[turn.start : turn.end].split("</think>")[-1].strip() for turn in turns]
    assert written == [f"A1{end}", f"A2{end}"]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.text("one \n<|>é", max_size=6), min_size=1, max_size=6))
def test_masks_equal_those_of_a_template_that_marks_its_turns(folder, tokenizer, texts):
    marking = (
        "{% for m in messages %}<|open|>{{ m.role }}\n{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content }}<|close|>{% endgeneration %}"
        "{% else %}{{ m.content }}<|close|>{% endif %}{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
    )
    options = {"return_assistant_tokens_mask": True, "return_dict": True}
    expected = tokenizer._inner.apply_chat_template(chat(*texts), chat_template=marking, **options)
    for template in (None, marking):
        batch = tokenizer.apply_chat_template(chat(*texts), chat_template=template, **options)
        for name in ("input_ids", "assistant_masks"):
            assert batch[name].tolist() == [expected[name]]


def test_every_form_of_result_is_transformers(folder, tokenizer):
    reference = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    both = [chat("one"), chat("one two", "three", "four")]
    for conversation in (both, both[1]):
        for options in ({"tokenize": False}, {"return_dict": False, "add_generation_prompt": True}):
            expected = reference.apply_chat_template(conversation, **options)
            assert tokenizer.apply_chat_template(conversation, **options) == expected
    expected = reference.apply_chat_template(both, padding=True, return_dict=True)
    batch = tokenizer.apply_chat_template(both, return_assistant_tokens_mask=True)
    assert batch["input_ids"].tolist() == expected["input_ids"]
    scored = batch["input_ids"][batch["assistant_masks"] == 1]
    assert tokenizer.decode(scored, skip_special_tokens=False) == "three<|close|>"


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (["one two three four", "five"], {"truncation": True, "max_length": 3}),
        (["one two three four", "five"], {"truncation": False, "max_length": 3}),
        ([["one", "kettles"], ["two"]], {"is_split_into_words": True}),
        (["one two"], {"return_offsets_mapping": True, "padding": "max_length", "max_length": 6}),
    ],
)
@pytest.mark.filterwarnings("ignore:`max_length` is ignored")
def test_other_options_go_to_transformers(folder, tokenizer, text, options):
    reference = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    expected, batch = reference(text, **{"padding": True, **options}), tokenizer(text, **options)
    assert {name: rows.tolist() for name, rows in batch.items()} == {
        name: np.array(rows).tolist() for name, rows in expected.items()
    }
    assert batch.word_ids(0) == expected.word_ids(0)
    assert len(tokenizer.encode("one " * 20)) >= 20  # the truncation does not stay on


def test_an_unknown_option_is_refused(tokenizer):
    with pytest.raises(TypeError, match="no option 'trucation'. Did you mean 'truncation'"):
        tokenizer("one", trucation=True)


@pytest.mark.parametrize("unit", ["one two \n", "thekettle", "é one,\n\n  ", "say\r\n"])
def test_a_long_text_gets_its_ids_from_short_windows(tokenizer, monkeypatch, unit):
    text, original, longest = unit * 900, _tokens.tokenize, []

    def watched(inner, texts):
        longest.append(len(texts[0]))
        return original(inner, texts)

    monkeypatch.setattr(_tokens, "WINDOW_CHARACTERS", 701)
    monkeypatch.setattr(_tokens, "_CONTEXT_CHARACTERS", 50)
    monkeypatch.setattr(_tokens, "tokenize", watched)
    ids = [id for part in _tokenizer.tokenize_long(tokenizer, text) for id in part]
    assert ids == _tokenizer.plain_ids(tokenizer, text)
    assert max(longest) < 850


def test_a_tokenizer_without_offsets_finds_the_same_borders():
    (tokens,) = _tokens.tokenize(transformers.ByT5Tokenizer(), ["aé</s>b"])
    assert _tokens.token_range(tokens, 1, 6) == (1, 4)
