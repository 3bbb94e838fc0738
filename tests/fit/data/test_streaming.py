"""Large data is read a little at a time, and no further than it is wanted."""

import gzip
import itertools
import json
import tracemalloc

import pytest

from blockspread._fit.data import files
from support.data_files import json_lines, read, reader, write

pytestmark = pytest.mark.unsanitized

TEXT = "a" * 500
OBJECT = json.dumps({"source": TEXT, "target": "b"})
# Each format's start, row and end, and the options that it needs.
FORMATS = {
    "t.csv": ("source,target\n", f"{TEXT},b\n", "", {}),
    "t.tsv": ("source\ttarget\n", f'"{TEXT}"\tb\n', "", {}),
    "t.jsonl": ("", f"{OBJECT}\n", "", {}),
    "t.jsonl.gz": ("", f"{OBJECT}\n", "", {}),
    "t.json": ("[", f"{OBJECT},", f"{OBJECT}]", {}),
    "t.txt": ("", f"{TEXT}\n", "", {"line_by_line": True}),
    "t.conll": ("", f"{TEXT} O\n\n", "", {"task": "token-classification"}),
    "t.source": ("", f"{TEXT}\n", "", {}),
}


def large_file(folder, name, rows, tail=""):
    start, row, end, layout = FORMATS[name]
    stored = (start + row * rows + end + tail).encode()
    write(folder / "t.target", "b\n" * rows)
    return write(folder / name, gzip.compress(stored, 0) if ".gz" in name else stored), layout


@pytest.mark.parametrize("name", FORMATS)
def test_the_rows_beyond_the_limit_are_not_read(tmp_path, name):
    path, layout = large_file(tmp_path, name, 2000, tail="\0")
    assert len(read(path, most=100, **layout)) == 100
    with pytest.raises(ValueError, match="the byte 0x00"):
        read(path, **layout)


@pytest.mark.parametrize("name", FORMATS)
def test_no_row_is_held_and_progress_is_known(tmp_path, name):
    path, layout = large_file(tmp_path, name, 10_000)
    found = reader(path, **layout)
    tracemalloc.start()
    try:
        shares = [found.share_read() for _ in itertools.islice(found, 2000, None, 2000)]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 2
    assert shares[:4] == pytest.approx([0.2, 0.4, 0.6, 0.8], abs=0.03)
    assert found.share_read() == 1


def test_parquet_is_read_in_batches(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.table({"text": ["a"] * 10_000}), tmp_path / "t.parquet")
    found = reader(tmp_path / "t.parquet")
    shares = [found.share_read() for _ in itertools.islice(found, 2000, None, 2000)]
    assert shares == pytest.approx([0.2, 0.4, 0.6, 0.8], abs=0.03)


def test_an_iterator_gives_up_only_the_rows_that_are_wanted():
    numbers = itertools.count()
    found = reader(({"text": f"row {number}"} for number in numbers), most=100)
    assert [found.share_read() for _ in found][49] == 0.5
    assert next(numbers) == 100
    assert reader(iter(())).share_read() is None


@pytest.mark.parametrize("size", [1, 2, 3, 7])
def test_it_makes_no_difference_where_the_pieces_end(tmp_path, monkeypatch, size):
    monkeypatch.setattr(files, "_PIECE", size)
    rows = [{"source": 'é\n"😀' * n, "target": -1.25e-7, "more": [True, None]} for n in range(1, 9)]
    expected = [(row["source"], "-1.25e-07") for row in rows]
    lines = "\ufeff" + json_lines(rows).replace("\n", "\r\n")
    for text in lines, json.dumps(rows), json.dumps({"data": rows}, indent=2):
        assert read(write(tmp_path / "t.json", text)) == expected
    path = write(tmp_path / "t.csv", '\ufefftext\r\r\n"a\r\nb"\r\n\ufeffc\r\n')
    assert read(path) == [("a\nb",), ("c",)]
    for text, place in [
        (lines + '{"source": "a",\n "target" 1}', "line 9: .* at line 10, column 11"),
        (json.dumps(rows)[:-1] + ",]", f"line 1: .* at column {len(json.dumps(rows)) + 1}"),
        (json.dumps(rows)[:-1], "line 1: .*Expecting ',' or ']'"),
        (json.dumps(rows) + "\n[]", "line 2: more JSON follows"),
    ]:
        with pytest.raises(ValueError, match=place):
            read(write(tmp_path / "t.json", text))
