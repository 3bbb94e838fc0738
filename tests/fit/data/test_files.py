"""Data files as people really save them give the right examples, or an error with the cause."""

import csv
import gzip
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import blockspread as bs
from blockspread._fit.data import Layout
from support.data_files import read_examples

pytestmark = pytest.mark.unsanitized

PAIRS = [("Hello, world", "Hallo; Welt"), ('He said "café"', "Er\u2028sagte"), ("a\nb", "1.50")]
ONE_LINE = PAIRS[:2]


@pytest.fixture
def read(tmp_path):
    """Writes the files, and returns the first file's examples without their locations."""

    def read(files, task="seq2seq", path=None, **layout):
        for name, contents in files.items():
            stored = contents.encode() if isinstance(contents, str) else contents
            (tmp_path / name).write_bytes(stored)
        examples = read_examples(
            tmp_path / (path or next(iter(files))), Layout(task, **layout), "train"
        )
        return [example[1:] for example in examples]

    return read


def table(rows=PAIRS, header=("source", "target"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return text.getvalue()


def json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


RECORDS = [{"source": source, "target": target} for source, target in PAIRS]
TABLES = {
    "clean": table(),
    "byte-order mark": "\ufeff" + table(),
    "CRLF": table().replace("\n", "\r\n"),
    "CRLF twice": table(lineterminator="\r\r\n"),
    "CR": table(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "semicolons": table(delimiter=";"),
    "tabs": table(delimiter="\t"),
    "bars": table(delimiter="|"),
    "Excel's hint": "sep=;\n" + table(delimiter=";"),
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "empty rows": "\n" + table([(), PAIRS[0], ("", ""), (" ",), *PAIRS[1:], ()]),
    "title": "Phrases, for review;\nText\n,\n" + table(),
    "title with an open quote": 'The "best\n' + table(delimiter=";"),
    "letter case": table(header=("SOURCE ", "Target")),
    "other usual names": table(header=("Input Text", "target-text")),
    "pandas' index": table([(n, b, a) for n, (a, b) in enumerate(PAIRS)], ("", "target", "source")),
    "empty columns": table([(*pair, "", "") for pair in PAIRS], ("source", "target", "", "")),
    "short rows": table(header=("source", "target", "note")),
    "two files joined": table(PAIRS[:1]) + "\ufeff" + table(PAIRS[1:]),
    "no last line end": table().rstrip(),
}


@pytest.mark.parametrize("variant", TABLES)
def test_a_table(read, variant):
    assert read({"t.csv": TABLES[variant]}) == read({"T.TSV": TABLES[variant]}) == PAIRS


JSON = {
    "lines": json_lines(RECORDS),
    "saved on Windows": "\ufeff" + json_lines(RECORDS).replace("\n", "\r\n\r\n"),
    "letter case": json_lines({"Source": a, "TARGET": b} for a, b in PAIRS),
    "pairs": json_lines(PAIRS),
    "a list": json.dumps(RECORDS, indent=2),
    "a wrapped list": json.dumps({"version": 1, "data": RECORDS}),
    "indented objects": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "a number": json_lines(RECORDS).replace('"1.50"', "1.50"),
    "empty records": json_lines([{}, *RECORDS, {"source": None, "target": ""}]),
}


@pytest.mark.parametrize("variant", JSON)
def test_json(read, variant):
    assert read({"t.jsonl": JSON[variant]}) == read({"t.json": JSON[variant]}) == PAIRS


@settings(max_examples=60, deadline=None)
@given(
    st.lists(st.tuples(*[st.text('ab ,;|\t"\n', min_size=1).filter(str.strip)] * 2), min_size=1),
    st.sampled_from(",;|"),
)
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, pairs, separator):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text(table(pairs, delimiter=separator))
    assert [example[1:] for example in read_examples(path, Layout("seq2seq"), "train")] == pairs


def test_packed_files_other_encodings_and_long_fields(read):
    assert read({"t.csv.gz": gzip.compress(table().encode())}) == PAIRS
    assert read({"t.txt": table(delimiter="\t").encode("utf-16")}, encoding="utf-16") == PAIRS
    long = [("x" * 200_000, "y")]
    assert read({"t.csv": table(long)}) == long
    assert csv.field_size_limit() < 200_000


def test_a_later_row_is_never_taken_for_the_header(read):
    assert read({"t.csv": "source,target\nin;input;output;out,b\n"}) == [
        ("in;input;output;out", "b")
    ]


def test_spaces_are_text_unless_they_line_the_columns_up(read):
    assert read({"t.csv": "prompt,completion\nQ: , A\n"}) == [("Q: ", " A")]
    assert read({"t.csv": 'source , target\nab     , "c, d"\n'}) == [("ab", "c, d")]


def test_quotes_in_a_tsv_are_text_unless_they_can_be_quoting(read):
    for pairs in [('"No," he said', "x"), ("y", "z")], [('"One', '"x'), ('two"', 'y"')]:
        assert read({"t.tsv": "src\ttgt\n" + "".join(f"{a}\t{b}\n" for a, b in pairs)}) == pairs
    assert read({"t.tsv": table(ONE_LINE, delimiter="\t")}) == ONE_LINE


def test_columns_by_name_by_language_and_by_number(read):
    assert (
        read({"t.csv": table(header=("EN", "de"))}, source_column="en", target_column="DE") == PAIRS
    )
    nested = {"t.jsonl": json_lines({"translation": {"ro": b, "en": a}} for a, b in PAIRS)}
    assert read(nested, source_lang="en", target_lang="ro") == PAIRS
    assert read(nested, target_lang="en") == [pair[::-1] for pair in PAIRS]
    assert read({"t.csv": table(PAIRS[1:], PAIRS[0], delimiter=";")}, header=False) == PAIRS
    numbered = {"t.tsv": "7\tb\ta\n"}
    assert read(numbered, header=False, source_column="3", target_column="2") == [("a", "b")]


@pytest.mark.parametrize("path", ["t", "t.source", "t.target"])
def test_parallel_files(read, path):
    files = {"t.source": "\ufeffa\rb\r\n\r\nc\x0cd\r\n", "t.target": "x\n\ny\n\n\n"}
    expected = [("a\rb", "x"), ("c\x0cd", "y")]
    assert read(files, path=path) == expected
    assert read({"t.target": "\n\nx\n\ny"}, path=path) == expected
    by_language = {"v1.2.de": "x", "v1.2.en": "a"}
    assert read(by_language, path="v1.2", source_lang="en", target_lang="de") == [("a", "x")]


def test_documents(read):
    text = {"t.txt": "\ufeff\r\n  One, two\r\n\r\nthree\r\n\r\n"}
    assert read(text, "causal-lm") == [("  One, two\n\nthree",)]
    assert read(text, "causal-lm", line_by_line=True) == [("One, two",), ("three",)]
    assert read({"t.csv": "Text\nOne, two\n"}, "causal-lm") == [("One, two",)]
    assert read({"t.jsonl": '{"text": "a", "source": "web"}'}, "causal-lm") == [("a",)]
    assert read({"t.json": '["a", "b"]'}, "causal-lm") == [("a",), ("b",)]
    assert read({"t.jsonl": '["a", "b"]'}, "causal-lm") == [("a", "b")]


def test_tagged_words(read):
    expected = [(["Ann", "ran", ","], ["B-PER", "O", "O"]), (["[", "1", "]"], ["O", "N", "O"])]
    conll = "-DOCSTART- -X- O\n\nAnn N B-PER\nran V O\n, P O\n\n\n[\tP\tO\n1 C N\n] P O"
    for files in [
        {"t.conll": conll},
        {"t.jsonl": json_lines({"tokens": a, "ner_tags": b} for a, b in expected)},
        {"t.csv": table(expected, ("words", "tags"))},
        {"t.csv": table([map(" ".join, pair) for pair in expected], ("words", "tags"))},
    ]:
        assert read(files, "token-classification") == expected


def test_half_an_example_is_left_out_with_a_warning(read):
    with pytest.warns(bs.Warning, match=r"left out 1 of 3 examples.* the first is .*t.csv, line 3"):
        assert read({"t.csv": "source,target\na,b\nc,\nd,e\n"}) == [("a", "b"), ("d", "e")]
    with pytest.warns(bs.Warning, match=r"t.source, line 2"):
        assert read({"t.source": "a\nc\nd", "t.target": "b\n\ne"}) == [("a", "b"), ("d", "e")]


@pytest.mark.parametrize(
    ("files", "layout", "message"),
    [
        ({"t.csv": 'source,target\n"a\nb",c\nd,e,f\n'}, {}, "t.csv, line 4: expected 2 .* found 3"),
        ({"t.csv": "source,target,\na,b,c\n"}, {}, "line 2: expected 2 fields"),
        ({"t.csv": "source;target\na\nb;c\n"}, {}, "line 2: .* holds ';' or a line break"),
        ({"t.csv": 'source,target\na,b\nc,"d\ne,f\n'}, {}, "line 3: a quoted field does not end"),
        ({"t.csv": 'text\n"a\nb\n'}, {"task": "causal-lm"}, "line 2: a quoted field does not end"),
        ({"t.csv": "Title\nen;de\na;b\n"}, {}, "line 2: found 'en', 'de'.*--source-column and"),
        ({"t.csv": "Hello,Hallo\n"}, {}, "line 1: .* pass --no-header"),
        ({"t.csv": "a,b,c\n"}, {"header": False}, "by number: found '1', '2', '3'"),
        ({"t.csv": "source,target,target\na,b,c\n"}, {}, "line 1: the target .* rename one"),
        ({"t.csv": table()}, {"source_column": "sorce"}, "no 'sorce' .* Did you mean 'source'"),
        ({"t.csv": table()}, {"source_column": "target", "target_column": "Target"}, "as both"),
        ({"t.csv": "source,target\n\n"}, {}, "t.csv holds no examples"),
        ({"t.csv": ""}, {}, "t.csv holds no examples"),
        ({"t.csv": "source,target\na,é\n".encode("cp1252")}, {}, "line 2: .* 0xe9 .*--encoding"),
        ({"t.csv": table().encode("utf-16-le")[:20]}, {}, "line 1: the byte 0x00"),
        ({"t.csv": "a"}, {"encoding": "klingon"}, "'klingon' is not a text encoding"),
        ({"t.csv.gz": gzip.compress(b"a,b")[:-5]}, {}, "t.csv.gz could not be read"),
        ({"t.jsonl": '["a", "b"]\n{"source": "a"\n["c", "d"]'}, {}, "line 2: .* not valid JSON"),
        ({"t.jsonl": "[" * 100_000}, {}, "line 1: this JSON is nested more than 100"),
        ({"t.jsonl": '["a", "b"]\n\n{"source": "a"}'}, {}, "line 3: found 'source'"),
        ({"t.json": '[["a", "b"], ["a", ["b"]]]'}, {}, "item 2: the target must be text, not list"),
        ({"t.jsonl": '["a", "\\ud83d"]'}, {}, "line 1: the target .* half of a character"),
        ({"t.jsonl": '{"translation": {"en": "a", "ro": "b"}}'}, {}, "'en', 'ro'.*--source-lang"),
        (
            {"t.jsonl": '{"prompt": "a", "input": "b", "output": "c"}'},
            {},
            "the source could be any of 'prompt', 'input'; choose with --source-column",
        ),
        ({"t.source": "a\nb\n", "t.target": "x\n"}, {}, "t.source has 2 lines, but .*target has 1"),
        ({"t.source": "a\n\nb\nc", "t.target": "x\ny\n\nz"}, {}, "source, line 2: .* out of step"),
        ({"t.source": "a"}, {}, "t.target could not be read: No such file"),
        ({"t.xlsx": "PK"}, {}, "is a spreadsheet; save the sheet as CSV"),
        ({"train.csv": ""}, {"path": "trian.csv"}, "no file .* Did you mean 'train.csv'"),
        ({"train.csv": ""}, {"path": "."}, "is a folder.* It holds train.csv"),
        ({"t.txt": "a O\nb\n"}, {"task": "token-classification"}, "line 2: expected 2 fields"),
        ({"t.csv": "words,tags\na b,O"}, {"task": "token-classification"}, "2 words, but 1 tags"),
    ],
)
def test_a_broken_or_ambiguous_file_is_refused_with_its_line_and_cause(
    read, files, layout, message
):
    with pytest.raises(ValueError, match=message):
        read(files, **layout)
