"""Formats are read as their publishers write them, and rows need not all have the same fields."""

import decimal
import json
import sys

import pytest

import blockspread as bs
from support.data_files import json_lines, read, reader, unplaced, write

pytestmark = pytest.mark.unsanitized

TAGGING = "token-classification"
UNIVERSAL = """\
# newdoc id = first
# sent_id = 1
# text = Vámonos a New York
1-2\tVámonos\t_\t_\t_\t_\t_\t_\t_\t_
1\tVamos\tir\tVERB\tv\t_\t0\troot\t_\t_
2\tnos\tyo\tPRON\tp\t_\t1\tobj\t_\t_
2.1\tya\tya\tADV\tr\t_\t_\t_\t1:advmod\t_
3\tNew York\tNew York\tPROPN\tn\t_\t1\tobl\t_\tSpaceAfter=No

# sent_id = 2
1\t#\t#\tSYM\ts\t_\t0\troot\t_\t_
"""


@pytest.mark.parametrize("name", ["t.conllu", "t.conll", "t.txt"])
def test_conll_u(tmp_path, name):
    path, words = write(tmp_path / name, UNIVERSAL), ["Vamos", "nos", "New York"]
    found = reader(path, TAGGING)
    assert [*map(unplaced, found)] == [(words, ["VERB", "PRON", "PROPN"]), (["#"], ["SYM"])]
    assert found.used_columns == {"words": "form", "tags": "upos"}
    assert read(path, TAGGING, target_column="5")[0] == (words, ["v", "p", "n"])
    if name != "t.txt":
        assert read(path, TAGGING, target_column="DEPREL")[1] == (["#"], ["root"])


@pytest.mark.parametrize(
    "text",
    [
        "-DOCSTART- -X- -X- O\n\n# SYM I-NP O\nAnn NNP I-NP I-PER\n\n1 CD I-NP O\n",
        "1 # O\n2 Ann I-PER\n\n1 1 O\n",
        "# a comment\n0\t#\tO\n1\tAnn\tI-PER\n\n2\t1\tO\n",
        "# id 5f2\tdomain=en\n# _ _ O\nAnn _ _ I-PER\n\n# id 6e3\tdomain=en\n1 _ _ O\n",
        "Token\tTag\n#\tO\nAnn\tI-PER\n\t\n1\tO\n",
    ],
    ids=["CoNLL-2003", "an index", "a running index", "MultiCoNER", "a heading"],
)
def test_conll(tmp_path, text):
    expected = [(["#", "Ann"], ["O", "I-PER"]), (["1"], ["O"])]
    assert read(write(tmp_path / "t.conll", text), TAGGING) == expected


def test_conll_with_an_index_and_several_columns_of_tags(tmp_path):
    path = write(tmp_path / "t.txt", "#\tsource\n1\tAnn\tB-PER\tO\n2\tran\tO\tO\n")
    with pytest.raises(ValueError, match="columns 3 to 4 .* --target-column"):
        read(path, TAGGING)
    assert read(path, TAGGING, target_column="3") == [(["Ann", "ran"], ["B-PER", "O"])]


def test_conll_for_a_language_model_is_not_read_in_silence(tmp_path):
    with pytest.warns(bs.Warning, match="pass --task token-classification"):
        read(write(tmp_path / "t.conll", "a O\n"))


@pytest.mark.parametrize(
    ("words", "tags"),
    [
        ("""['a' ','\n "it's"]""", "[3 0\n 0]"),
        ("""['a', ',', "it's"]""", "[ 3  0  0]"),
        ("""["a", ",", "it's"]""", "[3,0,0]"),
        ("""[np.str_('a'), np.str_(','), np.str_("it's")]""", "[np.int64(3), np.int64(0), 0]"),
    ],
)
def test_lists_written_as_text(words, tags):
    assert read([{"tokens": words, "tags": tags}], TAGGING) == [(["a", ",", "it's"], [3, 0, 0])]


def test_a_list_that_numpy_shortened_is_refused():
    with pytest.raises(ValueError, match="left out the middle of input_ids .* JSON Lines"):
        read([{"input_ids": "[   0    1    2 ... 1197 1198 1199]"}])


def test_a_list_of_rows_may_start_with_their_names(tmp_path):
    rows = [["target", "source"], ["x", "a"], ["y", "b"], ["z", "c"]]
    expected = [("a", "x"), ("b", "y"), ("c", "z")]
    files = (
        write(tmp_path / "t.json", json.dumps(rows)),
        write(tmp_path / "t.jsonl", json_lines(rows)),
    )
    for data in rows, *files:
        assert read(data) == expected
        assert read(data, most=1) == expected[:1]
    assert read(rows, header=False)[0] == ("target", "source")
    assert read([("input", "output")] * 2) == [("input", "output")] * 2
    with pytest.raises(ValueError, match=r"train\[1\]: the first row names 2 columns"):
        read([rows[0], ["a"]])


def test_numbers_are_text(tmp_path):
    path = write(tmp_path / "t.jsonl", '{"input": 12, "output": 144}\n{"input": 1e3, "output": 0}')
    assert read(path) == [("12", "144"), ("1e3", "0")]
    assert read([{"input": 0.5, "output": decimal.Decimal("1.50")}]) == [("0.5", "1.50")]


@pytest.mark.parametrize("at", [0, 1, 2])
@pytest.mark.parametrize("partial", [{"text": "c"}, {"summary": "c"}, {"id": 3}])
def test_a_row_without_a_key_is_counted_and_left_out(tmp_path, at, partial):
    rows = [{"text": "a", "summary": "x"}, {"id": 2, "summary": "y", "text": "b"}]
    rows.insert(at, partial)
    with pytest.warns(bs.Warning, match=f"left out 1 of 3 .*t.jsonl, line {at + 1}"):
        assert read(write(tmp_path / "t.jsonl", json_lines(rows))) == [("a", "x"), ("b", "y")]


def test_rows_may_use_different_usual_names():
    found = reader([{"prompt": "a", "response": "x"}, {"question": "b", "response": "y", "id": 1}])
    assert [*map(unplaced, found)] == [("a", "x"), ("b", "y")]
    assert found.used_columns == {"source": "prompt or question", "target": "response"}
    assert found.unused_columns == ["id"]


def test_a_generator_may_reuse_its_dict():
    def rows():
        row = {}
        for row["text"] in "ab":
            yield row

    assert read(rows()) == [("a",), ("b",)]


@pytest.mark.parametrize(
    ("more", "labels"),
    [
        ({"completion_mask": [0, 0, 1, 1]}, [-100, 7, 8]),
        ({"assistant_masks": [0, 1, 1, 0]}, [6, 7, -100]),
        ({"completion_mask": [0, 0, 1, 1], "assistant_masks": [1, 1, 1, 0]}, [-100, 7, -100]),
        (
            {"completion_mask": [False, False, True, True], "labels": [1, 2, -100, 4]},
            [-100, -100, 4],
        ),
        ({"position_ids": [0, 0, 1, 2], "seq_lengths": [3]}, [6, 7, 8]),
    ],
)
def test_a_loss_mask_is_obeyed(more, labels):
    row = {"input_ids": [0, 6, 7, 8], "attention_mask": [0, 1, 1, 1], **more}
    assert read([row]) == [([6, 7, 8], labels, None)]


@pytest.mark.parametrize(
    "more", [{"position_ids": [0, 1, 0]}, {"seq_lengths": [2, 1]}, {"attention_mask": [1, 1, 2]}]
)
def test_packed_rows_are_refused(more):
    with pytest.raises(ValueError, match=f"by its {next(iter(more))}, this row is several"):
        read([{"input_ids": [5, 6, 7], **more}])


def test_a_row_without_its_loss_mask_is_left_out():
    with pytest.warns(bs.Warning, match=r"completion_mask is missing; the first is train\[0\]"):
        found = read([{"input_ids": [5, 6]}, {"input_ids": [5, 6], "completion_mask": [0, 1]}])
    assert found == [([5, 6], [-100, 6], None)]


def saved_forms(dataset, folder):
    dataset.to_csv(folder / "t.csv")
    dataset.to_json(folder / "t.jsonl")
    dataset.to_parquet(folder / "t.parquet")
    dataset.save_to_disk(folder / "saved")
    typed = [dataset, dataset.with_format("numpy"), dataset.to_iterable_dataset()]
    typed += [folder / "t.parquet", *folder.glob("saved/*.arrow")]
    return typed, [folder / "t.csv", folder / "t.jsonl", dataset.to_pandas()]


@pytest.mark.slow
def test_whatever_datasets_saves(tmp_path):
    datasets = pytest.importorskip("datasets")
    words, tags = ["a", ",", "it's", '"'] * 12, [0, 1, 1, 0] * 12
    row = {"tokens": words, "ner": tags, "pos": tags, "text": "a", "label": 1}
    dataset = (
        datasets.Dataset.from_list([row | {"translation": {"en": "a, b", "de": "c"}}] * 2)
        .cast_column("ner", datasets.List(datasets.ClassLabel(names=["O", "PER"])))
        .cast_column("pos", datasets.List(datasets.ClassLabel(names=["N", "V"])))
        .cast_column("label", datasets.ClassLabel(names=["no", "yes"]))
    )
    typed, untyped = saved_forms(dataset, tmp_path)
    for task, layout, expected, names in [
        (TAGGING, {"target_column": "POS"}, (words, tags), ["N", "V"]),
        ("sequence-classification", {}, ("a", None, "1"), ["no", "yes"]),
        ("seq2seq", {"source_lang": "en", "target_lang": "de"}, ("a, b", "c"), None),
    ]:
        for number, data in enumerate(typed + untyped):
            found = reader(data, task, **layout)
            assert [*map(unplaced, found)] == [expected] * 2, data
            assert found.class_names == (names if number < len(typed) else None)
    ids = dataset.select_columns(["ner", "label"]).map(
        lambda row: {"input_ids": tags, "labels": tags}
    )
    list(found := reader(ids, TAGGING))
    assert found.class_names == ["O", "PER"]


@pytest.mark.slow
@pytest.mark.parametrize("mixed_types", [None, "use_json"])
def test_chats_with_tools_as_datasets_saves_them(tmp_path, mixed_types):
    datasets = pytest.importorskip("datasets")

    def chat(name, arguments):
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        messages = [
            {"role": "user", "content": "It's \"hot\",\nisn't it?"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        tool = {"name": name, "parameters": {key: {"type": "any"} for key in arguments}}
        return {"messages": messages, "tools": [{"type": "function", "function": tool}]}

    rows = [chat("f", {"heat": 1.5}), chat("g", {"cities": ["a", "b"]})]
    expected = [(row["messages"], 0, {"tools": row["tools"]}) for row in rows]
    dataset = datasets.Dataset.from_list(rows, on_mixed_types=mixed_types)
    typed, untyped = saved_forms(dataset, tmp_path)
    for data in typed + untyped:
        assert read(data) == expected, data


def test_arrow_files_and_their_mistakes(tmp_path, monkeypatch):
    arrow, feather = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.feather")
    feather.write_feather(
        arrow.table({"input": [1, None], "output": [2, 3]}), tmp_path / "t.feather"
    )
    with pytest.warns(bs.Warning, match="left out 1 of 2 .*t.feather, row 2"):
        assert read(tmp_path / "t.feather") == [("1", "2")]
    for name in "t.parquet", "t.arrow":
        with pytest.raises(ValueError, match=f"{name} could not be read"):
            read(write(tmp_path / name, "source,target\n"))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match=r"pip install 'blockspread\[parquet\]'"):
        read(tmp_path / "t.parquet")
