"""A damaged data file gives examples, or a ValueError that says where the trouble is."""

import gzip
import json

import pytest

from blockspread._fit.data import (
    Chat,
    Instruction,
    Layout,
    Pair,
    Preference,
    Tagged,
    Text,
)
from support.data_files import read_examples
from support.fuzzing import damaged_bytes, damaged_json, rounds

pytestmark = pytest.mark.unsanitized

TASKS = ["seq2seq", "causal-lm", "token-classification"]
CALL = {"function": {"name": "f", "arguments": '{"a": 1}'}}
CHAT = [
    {"role": "user", "content": [{"type": "text", "text": "a"}]},
    {"role": "assistant", "content": "b", "tool_calls": [CALL], "weight": 1},
    {"from": "observation", "value": {"c": 1}},
]
RECORDS = [
    {"messages": CHAT, "tools": [{"name": "f"}], "chat_template_kwargs": {"a": 1}, "system": "s"},
    {"prompt": CHAT[:1], "completion": CHAT[1:]},
    {"prompt": "a", "chosen": CHAT, "rejected": CHAT[:2]},
    {"chosen": "a b", "rejected": "a c"},
    {"instruction": "a", "input": "b", "output": "c", "history": [["d", "e"]]},
    {"input_ids": [1, 2], "completion_mask": [0, 1], "position_ids": [0, 1]},
    {"source": "a b", "target": "c"},
    {"translation": {"en": "a", "de": "b"}},
    {"text": "a b"},
    {"tokens": ["a", "b"], "tags": ["O", 1]},
    {"input_ids": [1, 2], "labels": [2, -100], "attention_mask": [1, 1]},
    ["a", "b"],
]
FILES = {
    "t.csv": b'source,target\n"a, b",c\nd,"e ""f"""\n',
    "t.tsv": b'Title\nid\tinput\toutput\n1\ta\tb\n2\t"c\td\n',
    "tags.csv": b"tokens,tags\n\"['a', 'b']\",\"[1, 2]\"\nc d,O B\n",
    "t.txt": b"text\tsummary\na\tb\n\nc\td\n",
    "t.conll": b"-DOCSTART- O\n\na O\nb B\n\nc O\n",
    "t.conllu": b"# a\n1-2\tab" + b"\t_" * 8 + b"\n1\ta" + b"\tX" * 8 + b"\n",
    "chat.csv": b"messages\n\"[{'role': 'user', 'content': 'a'} {'from': 'gpt', 'value': 'b'}]\"\n",
    "t.jsonl": b'{"source": "a", "target": 1.50}\n{"source": "\\u00e9", "target": "b"}\n',
    "t.source": b"a\n\nb\n",
    "t.csv.gz": gzip.compress(b"source,target\na,b\n", mtime=0),
}
PIECES = [
    *(each.encode() for each in ",;\t|\"'\n\r \0[]{}\\\ufeff\u2028\x85é"),
    *(b"\r\n", b"\xff", b"source", b"text", b"\\ud800", b"9" * 5000, b"[" * 400, b"-" * 3000),
]


def check_example(example):
    if isinstance(example, Pair | Text):
        assert all(text.strip() and text.encode() for text in example[1:])
    elif isinstance(example, Instruction):
        assert all(map(str.strip, [example.instruction, example.output]))
    elif isinstance(example, Chat):
        assert all(isinstance(message["content"], str) for message in example.messages)
        assert "assistant" in [each["role"] for each in example.messages[example.prompt_length :]]
    elif isinstance(example, Preference):
        assert type(example.chosen) is type(example.rejected)
        check_example(example.chosen)
        check_example(example.rejected)
    elif isinstance(example, Tagged):
        assert len(example.words) == len(example.tags)
    else:
        assert example.input_ids.ndim == example.labels.ndim == 1


def check(outcomes, path, layout):
    with outcomes.of((path.name, path.read_bytes(), layout), ValueError, says=str(path.parent)):
        for example in read_examples(path, layout, "train"):
            check_example(example)


def test_damaged_bytes(outcomes, tmp_path):
    (tmp_path / "t.target").write_bytes(FILES["t.source"])
    for rng in rounds(400):
        name, data = rng.choice(list(FILES.items()))
        (tmp_path / name).write_bytes(damaged_bytes(rng, data, PIECES))
        options = rng.choice(
            [
                *[{}] * 5,
                {"header": False},
                {"line_by_line": True},
                {"source_column": "2"},
                {"encoding": "utf-16"},
            ]
        )
        check(outcomes, tmp_path / name, Layout(rng.choice(TASKS), **options))
    outcomes.check()


def test_damaged_records(outcomes, tmp_path):
    for rng in rounds(600):
        records = damaged_json(rng, [rng.choice(RECORDS)] * 2)
        path = tmp_path / rng.choice(["t.json", "t.jsonl"])
        lines = "\n".join(map(json.dumps, records))
        path.write_text(rng.choice([lines, json.dumps(records), json.dumps({"data": records})]))
        check(
            outcomes,
            path,
            Layout(rng.choice(TASKS), source_lang=rng.choice([None, None, "en"])),
        )
    outcomes.check()
