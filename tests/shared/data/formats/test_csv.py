"""Tables as people save them."""

import gzip

import numpy as np
import pytest

CLEAN = "size,weight,label\n0.5,7,0\n1.25,-2,1\n3.5,1200,2\n4,9,1\n"
BODY = CLEAN.split("\n", 1)[1]


@pytest.fixture
def csv(tmp_path):
    def csv(content, name="data.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return csv


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("size", "Größe").encode("cp1252"),
        CLEAN.replace(",", ";"),
        "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "  "),
        CLEAN.replace(",", " , ").upper(),
        CLEAN.replace("\n", ",\n\n,,\n"),
        CLEAN.replace("-", "\u2212").replace("1\n", "1.0\n").rstrip(),
        "Parcels,,\nExported, 2024\n\n" + CLEAN,
        "Parcels, weighed, by us\n" + CLEAN,
        "# " + CLEAN,
        BODY,
        BODY.encode("utf-8-sig"),
        "Parcels\n" + BODY,
        "0,1,2\n" + BODY,
        "400,410,target\n" + BODY,
        ",size,weight,label\n" + "".join(f"{i},{row}\n" for i, row in enumerate(BODY.split())),
        "ID,size,weight,label\n" + "".join(f"p{i},{row}\n" for i, row in enumerate(BODY.split())),
        gzip.compress(CLEAN.encode(), mtime=0),
    ],
)
def test_the_same_table_saved_in_many_ways(load, csv, content):
    dataset = load(csv(content), holdout=1)
    assert (dataset.kind, dataset.classes) == ("vector", 3)
    assert dataset.eval.inputs.tolist() == [[0.5, 7]]
    assert dataset.train.inputs.tolist() == [[1.25, -2], [3.5, 1200], [4, 9]]
    assert dataset.train.targets.tolist() == [1, 2, 1]


@pytest.mark.parametrize("label", ["SIZE", "1"])
def test_a_label_by_name_or_number(load, csv, label):
    dataset = load(csv(CLEAN), label=label, holdout=1)
    assert dataset.classes is None
    assert dataset.train.targets.tolist() == [1.25, 3.5, 4]
    assert dataset.train.inputs.tolist() == [[-2, 1], [1200, 2], [9, 1]]


@pytest.mark.parametrize("header", ["", "a,b,Class\n"])
def test_text_labels_are_numbered_in_order(load, csv, header):
    dataset = load(csv(header + '1,TRUE,y\n2,false,"n, never"\n3,true, y\n'), holdout=1)
    assert dataset.train.inputs.tolist() == [[2, 0], [3, 1]]
    assert [*dataset.eval.targets, *dataset.train.targets] == [1, 0, 1]
    assert "Classes are numbered from 0 in this order: 'n, never', 'y'." in dataset.notes


def test_an_evaluation_table_is_matched_by_column_name(load, csv):
    csv(CLEAN, "train.csv")
    dataset = load(csv("LABEL;Weight;Size\n2;30;0,5\n", "test.csv").parent)
    assert (dataset.eval.inputs.tolist(), dataset.eval.targets.tolist()) == ([[0.5, 30]], [2])


def test_an_evaluation_table_without_labels_is_set_aside(load, csv):
    csv(CLEAN, "train.csv")
    dataset = load(csv("size,weight\n0.1,1\n0.2,0\n", "test.csv").parent)
    assert (len(dataset.train), len(dataset.eval)) == (3, 1)
    assert "test.csv has no label column, and is not used." in dataset.notes


def test_whole_numbers_in_a_table_are_tokens_only_on_request(load, csv):
    path = csv("a,b,label\n5,6,0\n7,8,1\n")
    assert load(path).kind == "vector"
    dataset = load(path, inputs="tokens", holdout=1)
    tokens = dataset.take(dataset.train, np.arange(1), "float32")[0]
    np.testing.assert_array_equal(tokens, np.array([[7, 8]]), strict=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "\n5,nan,1\n", "row 7, column 'weight': 'nan' is missing, NaN or infinite"),
        (CLEAN + "5,,1\n", "row 6, column 'weight': '' is missing"),
        (CLEAN + "5,6,two\n", "row 6, column 'label': 'two' is not a plain number"),
        (CLEAN + "\n\n5,6,255\n", "row 8: 255.0 is out of range"),
        (CLEAN + "5,6", "row 6 does not fit the table's 3 columns"),
        (CLEAN + "5,6,1,1\n", "row 6 does not fit the table's 3 columns"),
        (CLEAN + CLEAN, "row 6, column 'size'"),
        ("NA,NA,1\n" + BODY, "row 1, column 1: 'NA' is missing"),
        ("a;label\n1,234;0\n2,500;1\n", "'1,234' in row 2, ',' may mark decimals or thousands"),
        ("a;label\n1.234;0\n25;1\n", "'1.234' in row 2, '.' may mark decimals or thousands"),
        ("a;label\n1,5;0\n2.500;1\n", "mixes points and commas"),
        ("rooms,price\n1,2.5\n2,3.5\n", "Set data.label"),
        ("1,0.5,0\n0,0.7,1\n", "Set data.label"),
        ("a,label,target\n1,0,1\n2,1,0\n", "Set data.label to the number of one: 2 or 3"),
        ("a,label\n0,1,0\n1,2,1\n", "row 1: the header has 2 cells"),
        ("a,label\n1,cat\n2,dog\n3,Cat.\n", "row 4: 'Cat.' is another label spelled"),
        ("a,label\n1,cat\n2,dog\n3,?\n", "row 4: '?' is a missing label"),
        ("a,label\n1,cat\n2,dog\n3,Total\n", "row 4 looks like a row of totals"),
        ('a,label\n1,cat\n2,"dog\n3,cat\n', "row 3: 'dog\\n3,cat\\n' runs over several lines"),
        ("a,label\n1,$5\n2,$7\n", "row 2: '$5' looks like a quantity"),
        ("a,label\n", "no samples"),
        ("", "no table"),
        (b"PK\3\4\0\0", "not UTF-8 text"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "truncated gzip"),
    ],
)
def test_what_is_refused(refusal, csv, content, message):
    said = refusal(csv(content))
    assert "data.csv" in said
    assert message in said


def test_an_unknown_label_lists_the_columns(refusal, csv):
    assert "its columns are 'size', 'weight', 'label'" in refusal(csv(CLEAN), label="price")
