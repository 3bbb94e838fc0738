"""The stated rules for a table's header, quotes and row length, and what writers really write."""

import csv
import re
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import blockspread as bs
from support.data_files import read, reader, table, write

pytestmark = pytest.mark.unsanitized

HEADER = ("question", "answer")
PIECES = [*"ab ,;|\t\"'\n\r[]{}\\#é\u2028\x85", "\r\n", "text", "input", "output", "1.50", "NA"]
CELLS = st.one_of(
    st.lists(st.sampled_from(PIECES), min_size=1, max_size=6).map("".join),
    st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff"), min_size=1),
).filter(str.strip)
ROWS = st.lists(st.tuples(CELLS, CELLS, CELLS | st.just("")), min_size=1, max_size=5)
SEEDED = settings(max_examples=40, deadline=None, derandomize=True, database=None)


def as_lines_are_read(rows):
    return [tuple(re.sub(r"\r+\n", "\n", cell) for cell in row) for row in rows]


def read_quoted(path, task):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* a quoted cell holds a tab and a line break")
        return read(path, task)


@SEEDED
@given(ROWS, st.sampled_from(",;|\t"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
def test_any_cells_from_the_csv_module_are_read_back(tmp_path_factory, rows, separator, quoting):
    for name in ("t.csv", "t.tsv"):
        path = tmp_path_factory.getbasetemp() / name
        write(path, table([(*HEADER, "note"), *rows], delimiter=separator, quoting=quoting))
        assert read_quoted(path, "seq2seq") == as_lines_are_read(row[:2] for row in rows)
        texts = [row[:1] for row in rows if row[0].strip() != "text"]
        write(path, table([("text",), ("a",), *texts], delimiter=separator, quoting=quoting))
        assert read_quoted(path, "causal-lm") == as_lines_are_read([("a",), *texts])


@SEEDED
@given(ROWS, st.booleans(), st.sampled_from(["records", "columns", "index", "split", "table"]))
def test_any_cells_from_pandas_are_read_back(tmp_path_factory, rows, index, orient):
    pandas = pytest.importorskip("pandas")
    pytest.importorskip("pyarrow")
    folder, pairs = tmp_path_factory.getbasetemp(), [row[:2] for row in rows]
    frame = pandas.DataFrame(rows, columns=[*HEADER, "note"])
    # Before Python 3.13, `csv` quotes a CR only if the line ending has one.
    ending = "\r\n" if "\r" in "".join(map("".join, rows)) else "\n"
    for name, separator in [("t.csv", ","), ("t.tsv.gz", "\t")]:
        frame.to_csv(folder / name, sep=separator, index=index, lineterminator=ending)
        assert read_quoted(folder / name, "seq2seq") == as_lines_are_read(pairs)
    frame.to_json(folder / "t.jsonl", orient="records", lines=True, force_ascii=index)
    frame.to_json(folder / "t.json", orient=orient)
    frame.to_parquet(folder / "t.parquet", index=index)
    for data in (folder / "t.jsonl", folder / "t.json", folder / "t.parquet", frame):
        assert read(data, "seq2seq") == pairs


@pytest.mark.parametrize("cell", ["a\nb", "a\tb", '"a"\n\nb', "a\n\tb"])
def test_a_tsv_cell_may_hold_a_line_break_or_a_tab(tmp_path, cell):
    rows = [(cell, "x", "y"), ("z", "w", cell), ("u", cell, "")]
    path = write(tmp_path / "t.tsv", table([(*HEADER, "note"), *rows], delimiter="\t"))
    assert read(path, "seq2seq") == [row[:2] for row in rows]


def test_a_tsv_that_reads_both_ways_is_quoted_with_a_warning(tmp_path):
    path = write(tmp_path / "t.tsv", 'src\ttgt\n"One\tx\ntwo"\ty\n')
    with pytest.warns(bs.Warning, match="line 2: a quoted cell .* write that mark twice"):
        assert read(path) == [("One\tx\ntwo", "y")]
    write(path, 'src\ttgt\n"""One"\tx\n"two"""\ty\n')
    assert read(path) == [('"One', "x"), ('two"', "y")]


def test_a_late_row_shows_that_a_tsvs_quotes_are_text(tmp_path):
    pairs = [('"Hi"', "x"), *[("a", "b")] * 3000, ('"No," he said', "y")]
    text = "src\ttgt\n" + "".join(f"{a}\t{b}\n" for a, b in pairs)
    assert read(write(tmp_path / "t.tsv", text)) == pairs
    with pytest.raises(ValueError, match="line 3004: expected 2 fields but found 3"):
        read(write(tmp_path / "t.tsv", text + "a\tb\tc\n"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("prompt,completion\na,b\nquestion,answer\nc,d\n", [("a", "b"), HEADER, ("c", "d")]),
        ("text\na\nquestion,answer\nb,c\n", [("a",), ("question,answer",), ("b,c",)]),
        ("text\nquestion;answer\nb\n", [("question;answer",), ("b",)]),
        ("id,text\n1,a\n2,text\n", [("a",), ("text",)]),
        ("Text\n\nquestion,answer\na,b\n", [("a", "b")]),
        ("Saved on May 3, 2024\nquestion,answer\na,b\n", [("a", "b")]),
        ("Made by,Ann,\nquestion,answer,note\na,b,c\n", [("a", "b")]),
        ("sep=|\r\nquestion|answer\r\na,b|c\r\n", [("a,b", "c")]),
        ("sep=:\ntext:id\na,b:1\n", [("a,b",)]),
        ("question,answer\na,b,\nc, d,\n", [("a", "b"), ("c", " d")]),
        ("question,answer\na,b\nc,d,\n", [("a", "b"), ("c", "d")]),
        ("question,answer,note\na,b,x,\nc,d,y,\n", [("a", "b"), ("c", "d")]),
        ("# Exported today\ntext\na\n", [("a",)]),
        ("question,answer\n1,2\n", [("1", "2")]),
    ],
)
def test_the_first_row_that_can_be_the_header_is(tmp_path, text, expected):
    assert read(write(tmp_path / "t.csv", text)) == expected


@pytest.mark.parametrize(
    ("text", "columns", "expected"),
    [
        ("en,de\na,b\nquestion,answer\nc,d\n", ("en", "de"), [("a", "b"), HEADER, ("c", "d")]),
        (",en,de\n0,question,answer\n1,c,d\n", ("en", "de"), [HEADER, ("c", "d")]),
        ("body\na\ntext\nb\n", ("body", None), [("a",), ("text",), ("b",)]),
    ],
)
def test_a_data_row_with_usual_names_is_not_the_header(tmp_path, text, columns, expected):
    path = write(tmp_path / "t.csv", text)
    with pytest.raises(ValueError, match=f"line 1: found '{columns[0]}'.* --source-column"):
        read(path)
    assert read(path, source_column=columns[0], target_column=columns[1]) == expected


def test_a_title_that_is_as_wide_as_the_table(tmp_path):
    with pytest.raises(ValueError, match="If line 2 is the header, put an empty line above it"):
        read(write(tmp_path / "t.csv", "Made by,Ann\nquestion,answer\na,b\n"))
    path = write(tmp_path / "t.csv", "Made by,Ann\n\nquestion,answer\na,b\n")
    with pytest.warns(bs.Warning, match="line 3 is read as the header"):
        assert read(path) == [("a", "b")]


def test_a_repeated_header_that_could_be_data_is_counted(tmp_path):
    for text in "text\na\ntext\n", "question,answer\na,b\nQuestion,Answer\n":
        with pytest.warns(bs.Warning, match="left out 1 of 2 examples, which repeat the header"):
            assert len(read(write(tmp_path / "t.csv", text))) == 1


@pytest.mark.parametrize("above", ["", "a,b,\n", "a,b,c\n"])
@pytest.mark.parametrize("source", ["Hello, friend", "1,000"])
def test_a_row_that_is_longer_than_the_header_is_refused(tmp_path, above, source):
    start, line = "source,target,note\n" + above, 2 + bool(above)
    with pytest.raises(ValueError, match=f"line {line}: expected 3 fields but found 4.* in quotes"):
        read(write(tmp_path / "t.csv", f"{start}{source},Hallo,\n"))
    assert read(write(tmp_path / "t.csv", f'{start}"{source}",Hallo,\n'))[-1] == (source, "Hallo")
    with pytest.raises(ValueError, match="line 2: expected 2 fields but found 3"):
        read(write(tmp_path / "t.csv", "source,target\nHello, friend,\n"))


def test_the_used_and_the_unused_columns(tmp_path):
    path = write(tmp_path / "t.csv", ",Text,label\n0,a,x\n")
    with pytest.warns(bs.Warning, match="would ignore 'label'.* name it with --source-column"):
        list(guessed := reader(path))
    list(named := reader(path, source_column="text"))
    for each in guessed, named:
        assert (each.used_columns, each.unused_columns) == ({"text": "Text"}, ["label"])
    list(labelled := reader(path, "sequence-classification"))
    assert labelled.used_columns == {"text": "Text", "label": "label"}
    assert labelled.unused_columns == []


@pytest.mark.parametrize(
    ("stored", "advised"),
    [
        ("\ufefftext\né\n".encode("utf-16-le"), "utf-16"),
        ("\ufefftext\né\n".encode("utf-16-be"), "utf-16"),
        ("text\né\n".encode("utf-32"), "utf-32"),
        ("text\ne\n".encode("utf-16-le"), "utf-16-le"),
        ("text\ne\n".encode("utf-16-be"), "utf-16-be"),
        ("text\né\n".encode("cp1252"), "cp1252"),
    ],
)
def test_the_advised_encoding_reads_the_file(tmp_path, stored, advised):
    path = write(tmp_path / "t.csv", stored)
    with pytest.raises(ValueError, match=f"--encoding {advised}$"):
        read(path)
    assert read(path, encoding=advised) in ([("é",)], [("e",)])
