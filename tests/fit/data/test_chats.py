"""Chats, instructions and preferences, in the formats of their publishers."""

import json

import pytest

import blockspread as bs
from blockspread._fit.data import Chat, Instruction, Pair
from support.data_files import json_lines, read, reader, table, unplaced, write

pytestmark = pytest.mark.unsanitized


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def shared(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


SYSTEM, ASK = turn("system", "Be brief."), turn("user", "Sky?")
GOOD, BAD = turn("assistant", "Blue."), turn("assistant", "Green.")
FUNCTION = {"name": "weather", "parameters": {"type": "object"}}
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"days": 1.5}}}
TOOLS = {"tools": [{"type": "function", "function": FUNCTION}]}


@pytest.fixture
def read_everywhere(tmp_path):
    """Reads one row from memory, JSON, and tables with JSON or Python cells, which must agree."""

    def read_everywhere(row, task="causal-lm", **layout):
        as_json = [each if isinstance(each, str) else json.dumps(each) for each in row.values()]
        (found,) = read([row], task, **layout)
        for name, text in [
            ("one.jsonl", json.dumps(row)),
            ("list.json", json.dumps([row], indent=1)),
            ("python.csv", table([row, row.values()])),
            ("json.tsv", table([row, as_json], delimiter="\t")),
        ]:
            assert read(write(tmp_path / name, text), task, **layout) == [found], name
        return found

    return read_everywhere


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [SYSTEM, ASK, GOOD]},
        {"prompt": "Sky?", "prompt_id": "7", "messages": [SYSTEM, ASK, GOOD]},
        {"Messages": [turn("Developer", "Be brief."), {"Role": "USER", "Content": "Sky?"}, GOOD]},
        {"conversations": shared(("system", "Be brief."), ("human", "Sky?"), ("gpt", "Blue."))},
        {
            "system": "Be brief.",
            "tools": "",
            "conversations": shared(("human", "Sky?"), ("gpt", "Blue.")),
        },
        {"source": "web", "messages": [SYSTEM, ASK | {"name": None}, GOOD | {"weight": 1}]},
        {
            "messages": [
                SYSTEM,
                turn("user", [{"type": "text", "text": t} for t in ("Sk", "y?")]),
                GOOD,
            ]
        },
    ],
    ids=["OpenAI", "UltraChat", "letter case", "ShareGPT", "a system column", "nulls", "parts"],
)
def test_a_chat(read_everywhere, row):
    assert read_everywhere(row) == ([SYSTEM, ASK, GOOD], 0, None)


def test_a_chat_in_any_column_or_in_none(read_everywhere, tmp_path):
    chat, expected = [ASK, GOOD, ASK, GOOD], ([ASK, GOOD, ASK, GOOD], 0, None)
    with pytest.raises(ValueError, match="or the text or chat to learn with --source-column"):
        read([{"turns": chat}])
    assert read_everywhere({"turns": chat}, source_column="turns") == expected
    assert read([chat]) == read(write(tmp_path / "t.json", json.dumps(chat))) == [expected]
    assert read(write(tmp_path / "t.jsonl", json_lines([chat] * 2))) == [expected] * 2


def test_usual_columns_beside_a_chat_are_still_learnt_but_not_in_silence():
    rows = [{"question": "a", "answer": "b", "messages": [ASK, GOOD]}]
    with pytest.warns(bs.Warning, match="--source-column: messages for the chats, or question"):
        assert read(rows) == [("a", "b")]
    assert read(rows, source_column="question") == [("a", "b")]
    assert read(rows, source_column="messages") == [([ASK, GOOD], 0, None)]


def test_text_is_not_taken_for_a_chat(read_everywhere):
    written = json.dumps([ASK, GOOD])
    assert read_everywhere({"prompt": "Write one.", "completion": written}) == (
        "Write one.",
        written,
    )
    assert read_everywhere({"text": written}, source_column="text") == (written,)
    row = {"conversation": "[9:00] Ann: Hi", "summary": "Hi"}
    assert read_everywhere(row, "seq2seq", source_column="conversation") == (*row.values(),)


def test_a_prompt_and_a_completion_of_messages(read_everywhere):
    row = {"prompt": [ASK, BAD, ASK], "completion": [GOOD], **TOOLS}
    row["chat_template_kwargs"] = {"enable_thinking": False}
    variables = TOOLS | {"enable_thinking": False}
    assert read_everywhere(row) == ([ASK, BAD, ASK, GOOD], 3, variables)
    found = reader(
        [{"system": "Be brief.", "prompt": [ASK], "completion": "Blue."}, {"messages": [ASK, GOOD]}]
    )
    assert [*map(unplaced, found)] == [([SYSTEM, ASK, GOOD], 2, None), ([ASK, GOOD], 0, None)]
    assert found.unused_columns == []
    list(found := reader([{"system": "Be brief.", "prompt": "Sky?", "completion": "Blue."}]))
    assert found.unused_columns == ["system"]


@pytest.mark.parametrize(
    "row",
    [
        {
            "messages": [
                ASK,
                turn(
                    "assistant",
                    None,
                    tool_calls=[
                        CALL | {"function": {"name": "weather", "arguments": '{"days": 1.5}'}}
                    ],
                ),
                turn("tool", {"sky": "clär"}),
            ],
            **TOOLS,
        },
        {
            "messages": [
                ASK,
                {"role": "assistant", "function_call": CALL["function"]},
                turn("function", '{"sky": "clär"}'),
            ],
            "functions": [FUNCTION],
        },
        {
            "conversations": shared(
                ("human", "Sky?"),
                ("function_call", json.dumps(CALL["function"])),
                ("observation", '{"sky": "clär"}'),
            ),
            "tools": json.dumps([FUNCTION]),
        },
    ],
    ids=["OpenAI", "OpenAI's functions", "ShareGPT"],
)
def test_tool_calls(read_everywhere, row):
    messages = [ASK, turn("assistant", "", tool_calls=[CALL]), turn("tool", '{"sky": "clär"}')]
    assert read_everywhere(row) == (messages, 0, TOOLS)


@pytest.mark.parametrize(
    "mark", [{"weight": 0}, {"weight": 0.0}, {"loss": False}, {"train": False}]
)
def test_a_turn_that_is_not_to_be_learnt(read_everywhere, mark):
    messages = read_everywhere({"messages": [ASK, BAD | mark, ASK, GOOD]})[0]
    assert messages == [ASK, BAD | {"weight": 0}, ASK, GOOD]


def test_chats_without_an_answer_are_counted():
    chats = [[ASK], [ASK, GOOD | {"weight": 0}], [ASK, turn("assistant", " ")], [ASK, GOOD]]
    with pytest.warns(
        bs.Warning, match=r"left out 3 of 4 .* no turn of the assistant's .*train\[0\]"
    ):
        assert len(read([{"messages": chat} for chat in chats])) == 1
    with pytest.raises(ValueError, match="holds no examples: .* no turn of the assistant's"):
        read([{"messages": [ASK]}])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [ASK, turn("asistant", "a")]}, "message 2 .*'asistant'.* mean 'assistant'"),
        ({"messages": [{"speaker": "Ann"}]}, "no 'role' or 'from', only 'speaker'"),
        ({"messages": [turn("user", [{"type": "image_url"}])]}, "a part of type 'image_url'"),
        ({"messages": [ASK, GOOD], "images": ["a.png"]}, "this chat has images"),
        ({"messages": [ASK, GOOD | {"weight": 0.5}]}, "weight must be 0 or 1"),
        ({"messages": [ASK, turn("assistant", {"a": 1})]}, "content must be text, not dict"),
        ({"messages": [ASK, GOOD], "tools": [3]}, "each tool must be an object"),
        ({"conversations": shared(("function_call", "weather(1)"))}, "a tool call is not written"),
        ({"messages": json.dumps([ASK, GOOD])[:-9]}, "the chat is not written as JSON"),
    ],
)
def test_a_wrong_chat_is_refused(row, message):
    with pytest.raises(ValueError, match=rf"train\[0\]: .*{message}"):
        read([row])


def test_chats_need_a_causal_model():
    for row in {"messages": [ASK, GOOD]}, {"chosen": [ASK, GOOD], "rejected": [ASK, BAD]}:
        with pytest.raises(ValueError, match="a chat, which needs a causal model"):
            read([row], "seq2seq")


@pytest.mark.parametrize("task", ["causal-lm", "seq2seq"])
def test_instructions(read_everywhere, task):
    alpaca = {"instruction": "Add.", "input": "1, 2", "output": "3", "text": "all three"}
    dolly = {"instruction": "Add.", "context": "1, 2", "response": "3", "category": "qa"}
    assert (
        read_everywhere(alpaca, task) == read_everywhere(dolly, task) == ("Add.", "1, 2", "3", "")
    )
    assert read_everywhere(alpaca | {"input": "", "system": "S"}, task) == ("Add.", "", "3", "S")
    assert read_everywhere(alpaca, task, source_column="input") == ("1, 2", "3")
    assert read_everywhere({"instruction": "Add.", "output": "3"}, task) == ("Add.", "3")


def test_the_first_instructions_may_lack_their_input():
    short = {"instruction": "a", "output": "b"}
    assert {*map(type, reader([short, short | {"input": "c"}, short]))} == {Instruction}
    rows = [short] * 1000 + [short | {"input": "c"}, short]
    with pytest.warns(bs.Warning, match=r'train\[1000\] is the first .* an empty "input"'):
        assert [*map(type, reader(rows))][-3:] == [Pair, Instruction, Instruction]
    assert {*map(type, reader([short | {"input": ""}, *rows]))} == {Instruction}


def test_an_instructions_history_makes_a_chat(read_everywhere):
    row = {"instruction": "Sky?", "input": "", "output": "Blue.", "system": "Be brief."}
    rows = [row | {"history": []}, row | {"history": [["Sky?", "Green."]]}]
    assert read_everywhere(rows[0]) == ("Sky?", "", "Blue.", "Be brief.")
    assert read_everywhere(rows[1]) == ([SYSTEM, ASK, BAD, ASK, GOOD], 0, None)
    assert [*map(type, reader(rows))] == [Instruction, Chat]
    with pytest.raises(ValueError, match="a history makes this a chat.* --source-column"):
        read(rows, "seq2seq")
    assert read(rows, "seq2seq", source_column="instruction") == [("Sky?", "Blue.")] * 2


ULTRAFEEDBACK = {
    "prompt": "Sky?",
    "chosen": [ASK, GOOD],
    "rejected": [ASK, BAD],
    "messages": [ASK, GOOD],
}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": [ASK], "chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"prompt": "Sky?", "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": [ASK], "chosen": "Blue.", "rejected": "Green."},
        {"chosen": [ASK, GOOD], "rejected": [ASK, BAD], "source": "web"},
        ULTRAFEEDBACK,
        {"system": "", "question": "Sky?", "chosen": "Blue.", "rejected": "Green."},
        {
            "conversations": shared(("human", "Sky?")),
            "chosen": shared(("gpt", "Blue."))[0],
            "rejected": shared(("gpt", "Green."))[0],
        },
    ],
)
def test_a_preference_between_chats(read_everywhere, row):
    assert read_everywhere(row) == (([ASK, GOOD], 1, None), ([ASK, BAD], 1, None))
    expected = (([SYSTEM, ASK, GOOD], 2, None), ([SYSTEM, ASK, BAD], 2, None))
    assert read_everywhere(row | {"system": "Be brief."}) == expected


def test_one_side_of_a_preference_can_be_learnt(read_everywhere):
    assert read_everywhere(ULTRAFEEDBACK, source_column="messages") == ([ASK, GOOD], 0, None)
    assert read_everywhere(ULTRAFEEDBACK, source_column="chosen") == ([ASK, GOOD], 0, None)
    assert read_everywhere(ULTRAFEEDBACK, target_column="chosen") == ([ASK, GOOD], 1, None)


@pytest.mark.parametrize("task", ["causal-lm", "seq2seq"])
def test_a_preference_between_texts(read_everywhere, task):
    answers = {"chosen": " blue", "rejected": " green"}
    expected = (("It is", " blue"), ("It is", " green"))
    assert read_everywhere({"prompt": "It is", **answers}, task) == expected
    assert read_everywhere({"chosen": "It is blue", "rejected": "It is green"}, task) == expected
    with pytest.raises(ValueError, match="do not start with the same prompt .* --source-column"):
        read([{"start": "It is", **answers}], task)
    assert read_everywhere({"start": "It is", **answers}, task, source_column="start") == expected


def test_a_prompt_that_the_chats_do_not_repeat_is_not_dropped_in_silence():
    with pytest.warns(bs.Warning, match="left out 1 of 2 .* do not hold the prompt"):
        read([ULTRAFEEDBACK, ULTRAFEEDBACK | {"prompt": "Sea?"}])


@pytest.mark.slow
def test_an_implicit_prompt_is_trls():
    trl = pytest.importorskip("trl.data_utils")
    for chosen, rejected in [
        ("\n\nHuman: Hi\n\nAssistant: Hello", "\n\nHuman: Hi\n\nAssistant: Hey"),
        ("It is blue", "It is blue or green"),
        ("It is  blue", "It is  green"),
        ([SYSTEM, ASK, BAD, ASK, GOOD], [SYSTEM, ASK, BAD, ASK, BAD]),
        ([ASK, GOOD, ASK, GOOD], [ASK, BAD]),
    ]:
        row = {"chosen": chosen, "rejected": rejected}
        (found,), expected = reader([row]), trl.extract_prompt(row)
        for side, name in zip(found[1:], row, strict=True):
            if isinstance(side, Chat):
                assert (side.messages, side.prompt_length) == (row[name], len(expected["prompt"]))
            else:
                assert side[1:] == (expected["prompt"], expected[name])
