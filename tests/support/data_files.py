"""Writes data files for a test, and reads them as `fit` does."""

import csv
import io
import json

from blockspread._fit.data import Layout, Reader


def read_examples(data, layout, name, most=None):
    return list(Reader(data, layout, name, most))


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def write(path, contents):
    path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return path


def reader(data, task="causal-lm", most=None, **layout):
    return Reader(data, Layout(task, **layout), "train", most)


def unplaced(example):
    """The example's fields after `where`, as plain values."""
    if hasattr(example, "where"):
        return tuple(map(unplaced, example[1:]))
    return example.tolist() if hasattr(example, "tolist") else example


def read(data, task="causal-lm", most=None, **layout):
    return [*map(unplaced, reader(data, task, most, **layout))]
