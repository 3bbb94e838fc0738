"""A damaged data file gives examples, or a ValueError that says where the trouble is."""

import gzip
import io
import json

import pytest

from blockspread._fit.data import (
    PROMPTS,
    Chat,
    Instruction,
    Labelled,
    Layout,
    Pair,
    Preference,
    Tagged,
    Text,
    read_prompts,
)
from support import chats, tuning
from support.data_files import json_lines, read_examples
from support.fuzzing import damaged_bytes, damaged_json, rounds

pytestmark = pytest.mark.unsanitized

TASKS = ["seq2seq", "causal-lm", "token-classification"]
TASKS += ["sequence-classification", "masked-lm", PROMPTS]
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
    {"text": "a b", "label": "c"},
    {"sentence1": "a", "sentence2": "b", "labels": [1, 0.5]},
    {"input_ids": [1, 2], "token_type_ids": [0, 1], "label": 1},
    {"prompt": "a", "id": 1},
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
    "labels.csv": b'text,label\na b,1.5\nc,"[0, 1]"\n',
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
    elif isinstance(example, Labelled):
        assert isinstance(example.label, str | tuple)
    else:
        assert example.input_ids.ndim == 1
        assert example.labels is None or example.labels.ndim == 1


def check_prompt(prompt):
    assert prompt.text.encode() or prompt.messages
    assert all(isinstance(message["content"], str) for message in prompt.messages)


def check(outcomes, path, layout):
    with outcomes.of((path.name, path.read_bytes(), layout), ValueError, says=str(path.parent)):
        if layout.task == PROMPTS:
            for prompt in read_prompts(str(path), layout):
                check_prompt(prompt)
        else:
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


def arrow_bytes(name, table):
    import pyarrow.parquet

    file = io.BytesIO()
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(table, file, compression="none")
    else:
        new = pyarrow.ipc.new_stream if name == "stream.arrow" else pyarrow.ipc.new_file
        with new(file, table.schema) as writer:
            writer.write_table(table)
    return file.getvalue()


def test_damaged_parquet_and_arrow_files(outcomes, tmp_path):
    arrow = pytest.importorskip("pyarrow")
    names = {"names": ["a", "b"], "_type": "ClassLabel"}
    features = {"info": {"features": {"label": names, "tags": {"feature": names}}}}
    rows = {
        "causal-lm": {"messages": chats.chat("a", "b")},
        PROMPTS: {"prompt": "a b", "id": 1},
        "sequence-classification": {"text": "a b", "label": 1},
        "token-classification": {"tokens": ["a", "b"], "tags": [0, 1]},
    }
    for rng in rounds(150):
        task, row = rng.choice(list(rows.items()))
        path = tmp_path / rng.choice(["t.parquet", "stream.arrow", "file.arrow"])
        in_bytes = rng.random() < 0.7
        stored = json.dumps(features if in_bytes else damaged_json(rng, features))
        table = arrow.Table.from_pylist([row] * 3, metadata={"huggingface": stored})
        data = bytearray(arrow_bytes(path.name, table))
        for _ in range(rng.choice([1, 2, 4]) * in_bytes):  # in place, so that most offsets hold
            data[rng.randrange(len(data))] = rng.choice([0, 1, 127, 255, rng.randrange(256)])
        path.write_bytes(data)
        check(outcomes, path, Layout(task))
    outcomes.check()


@pytest.mark.slow
def test_damaged_records_are_trained_on_or_refused(outcomes, tmp_path):
    """These go on through the tokenizer, the chat template and the collator."""
    folder = chats.save_model(tmp_path, hidden_size=4, intermediate_size=4, num_hidden_layers=1)
    for rng in rounds(15):
        record = rng.choice([each for each in RECORDS if "tags" not in each])
        records = [record, *damaged_json(rng, [record])]
        (path := tmp_path / "t.jsonl").write_text(json_lines(records))
        options = rng.choice([{}, {"packing": True}])
        options = {"task": "sequence-classification"} if "label" in record else options
        with outcomes.of((records, options), ValueError):
            tuning.fit(folder, path, devices=["cpu"], max_steps=1, **options)
    outcomes.check()
