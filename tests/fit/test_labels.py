"""What a classifier's labels mean follows from all of them, or the message says why it cannot."""

import re

import pytest

import blockspread as bs
from blockspread._fit.classes import Head
from blockspread._fit.data import Layout
from blockspread._fit.labels import choose_labels
from support.data_files import read_examples

SINGLE, MULTI, REGRESSION = (
    "single_label_classification",
    "multi_label_classification",
    "regression",
)
LAYOUT = Layout("sequence-classification")
BASE = Head()


def meaning(values, problem_type=None, given=None, head=BASE):
    examples = read_examples([("text", value) for value in values], LAYOUT, "train")
    labels = choose_labels(examples, len(examples), problem_type, given, head)
    return labels.problem_type, labels.names, [labels.encode(e.label).tolist() for e in examples]


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        (["b", " a"], {}, (SINGLE, ["a", "b"], [[1], [0]])),
        ([True, False], {}, (SINGLE, ["False", "True"], [[1], [0]])),
        ([2, "0"], {}, (SINGLE, ["0", "1", "2"], [[2], [0]])),
        ([10, 1, 2], {}, (SINGLE, ["1", "2", "10"], [[2], [0], [1]])),
        ([1, -1], {}, (SINGLE, ["-1", "1"], [[1], [0]])),
        ([1, 2], {"head": Head(["1", "2", "3"])}, (SINGLE, ["1", "2", "3"], [[0], [1]])),
        ([1.0, "b"], {"given": ["b", "a"]}, (SINGLE, ["b", "a"], [[1], [0]])),
        ([1, "2.5e-1"], {}, (REGRESSION, ["LABEL_0"], [[1], [0.25]])),
        ([1, 0], {"head": Head(["fit"])}, (REGRESSION, ["fit"], [[1], [0]])),
        ([[1.5, -2], [0, 1]], {}, (REGRESSION, ["LABEL_0", "LABEL_1"], [[1.5, -2], [0, 1]])),
        (["['b', 'a']", "[]"], {}, (MULTI, ["a", "b"], [[1, 1], [0, 0]])),
        ([[0, 2], [1]], {}, (MULTI, ["0", "1", "2"], [[1, 0, 1], [0, 1, 0]])),
        ([[0, 1], [1.0, 1.0]], {"given": ["x", "y"]}, (MULTI, ["x", "y"], [[0, 1], [1, 1]])),
        (
            [[False, True], [True, True]],
            {"given": ["x", "y"]},
            (MULTI, ["x", "y"], [[0, 1], [1, 1]]),
        ),
        (["\xe9", "e\u0301", "a"], {}, (SINGLE, ["a", "\xe9"], [[1], [1], [0]])),
        (["A\xa0b.", "\uff43"], {"given": ["a b", "c"]}, (SINGLE, ["a b", "c"], [[0], [1]])),
        (["a|b", "b"], {"problem_type": MULTI}, (MULTI, ["a", "b"], [[1, 1], [0, 1]])),
        (["b"], {"head": Head(["b", "a"], MULTI)}, (MULTI, ["b", "a"], [[1, 0]])),
    ],
)
def test_labels_become_targets(values, options, expected):
    assert meaning(values, **options) == expected


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1.0, 0.0], r"train\[0\]: whole numbers written like 1.0"),
        (["3", "2,5"], r"train\[1\]: the label '2,5' could be a number"),
        (["1", "n/a", "0"], r"train\[1\]: some labels are names \(n/a\)"),
        (["a", "b", "a; b"], r"train\[2\]: the label 'a; b' could be one class or several"),
        ([["a"], "b"], r"train\[0\]: this label is a list, but that of train\[1\]"),
        ([[0.5, 0.5], [1, 0]], "each class's probability, or numbers"),
        ([[0, 2], [1, 3]], "the classes that apply, or numbers"),
        (range(100, 130), "30 examples have 30 different labels"),
        ([0, 1, -1], r"train\[2\]: the label -1 could be a class, or mark"),
    ],
)
def test_ambiguous_labels_are_refused_with_advice_that_works(values, message):
    with pytest.raises(ValueError, match=message) as caught:
        meaning(values)
    advice = re.findall(r"--(problem-type|label-list)[ =](\S+)", str(caught.value))
    assert advice
    for flag, value in advice:
        options = {"problem_type": value} if flag == "problem-type" else {"given": value.split(",")}
        assert len(meaning(values, **options)[2]) == len(values)


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (["a", "A"], {}, "'A' and 'a' look like one class"),
        (["a", "b", "a."], {}, r"train\[2\]: the labels 'a.' and 'a' look like one class"),
        (["n/a", 0], {}, "correct 'n/a'"),
        (["a"], {}, "only the class 'a'"),
        (["[a b]"], {}, "looks like a list"),
        (["['a, b]"], {}, "looks like a list"),
        ([[["a"]]], {}, "a label must be a name"),
        (["god"], {"given": ["good", "bad"]}, "Did you mean 'good'"),
        (["1e99", 0.5], {}, "regression needs a number"),
        ([[1, 2.5], [3]], {"problem_type": REGRESSION}, "needs 2 values here, not 1"),
        ([0.5], {"head": Head(["a", "b"], is_fixed=True)}, "num_labels=1"),
    ],
)
def test_wrong_labels_are_named(values, options, message):
    with pytest.raises(ValueError, match=message):
        meaning(values, **options)


def test_the_columns_of_a_classifier(tmp_path):
    def read(text, task=LAYOUT.task, **columns):
        (tmp_path / "t.csv").write_text(text)
        return read_examples(tmp_path / "t.csv", Layout(task, **columns), "train")[0][1:]

    assert read("source,Text,score,Label\nweb,a,3,x") == ("a", None, "x")
    assert read("premise,hypothesis,label\na,b,0") == ("a", "b", "0")
    assert read("a,x", header=False) == ("a", None, "x")
    both = "question,sentence,label\na,b,x"
    with pytest.raises(ValueError, match="--source-column, and a second text with --text-pair-col"):
        read(both)
    assert read(both, text_pair_column="sentence") == ("a", "b", "x")
    with pytest.raises(ValueError, match="'question' could be the first of two texts, beside 'p'"):
        read("question,p,label\na,b,x")
    assert read("question,p,label\na,b,x", source_column="question") == ("a", None, "x")
    assert read("idx,question,label\n0,a,x") == ("a", None, "x")
    with pytest.warns(bs.Warning, match="would ignore 'label'"):
        assert read("text,label\na,x", "causal-lm") == ("a",)
    with pytest.raises(ValueError, match="would ignore 'target'"):
        read("text,target\na,x", "masked-lm")
    with pytest.raises(ValueError, match="would ignore 'label'"):
        read("a,x", "masked-lm", header=False)
    assert read("a,x", "masked-lm", header=False, source_column="1") == ("a",)
    with pytest.raises(ValueError, match="would ignore 'label'.* --task sequence-classification"):
        read("text,label\na,x", "masked-lm")
    assert read("text,label\na,x", "masked-lm", source_column="text") == ("a",)
