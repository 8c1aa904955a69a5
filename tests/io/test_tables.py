import csv

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gramian as gm
from gramian.io.dataset import as_targets
from gramian.io.tables import write_table

X = [[1.5, -2.25], [0.1, 4.0], [1250.5, 6e-3]]
Y = ["cat", "dog", "cat"]
CLEAN = "size,Größe,kind\n1.5,-2.25,cat\n0.1,4,dog\n1250.5,6e-3,cat\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "aligned": CLEAN.replace(",", "   "),
    "spaces after commas": CLEAN.replace(",", ", "),
    "decimal commas": EUROPEAN,
    "grouped digits": EUROPEAN.replace("1250", "1.250"),
    "quoted decimal commas": "\n".join(
        '"' + line.replace(";", '","') + '"' for line in EUROPEAN.splitlines()
    ),
    "quoted thousands": CLEAN.replace("1250.5", '"1,250.5"'),
    "minus sign": CLEAN.replace("-2", "\u22122"),
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "empty rows": "\n\n" + CLEAN.replace("dog\n", "dog\n\n,,\n") + ",,\n",
    "title": "Pets, measured in 2024\n\n" + CLEAN,
    "wide title": "Pets, by size, in town\n\n" + CLEAN,
    "padded title": "Pets;;\nexported today;;\n" + EUROPEAN,
    "separator hint": "sep=;\n" + EUROPEAN,
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "pandas index": "".join(
        f"{i},{line}\n" for i, line in zip(["", 7, 2, 5], CLEAN.splitlines(), strict=True)
    ),
    "named index": "".join(
        f"{i},{line}\n" for i, line in zip(["Id", 1, 2, 3], CLEAN.splitlines(), strict=True)
    ),
    "r index": "".join(
        f"{i}{line}\n" for i, line in zip(["", "1,", "2,", "3,"], CLEAN.splitlines(), strict=True)
    ),
    "savetxt header": "# " + CLEAN,
    "letter case": CLEAN.replace("kind", " Kind "),
}


def read(tmp_path, text, encoding="utf-8", **options):
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    return gm.read_data(tmp_path / "t.csv", **options)


def assert_clean(data):
    assert (data.x.tolist(), data.y.tolist(), data.columns) == (X, Y, ("size", "Größe"))


@pytest.mark.parametrize("form", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, form):
    assert_clean(read(tmp_path, SAVED[form], label="kind"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_spreadsheets_encodings_are_read(tmp_path, encoding):
    assert_clean(read(tmp_path, EUROPEAN, encoding, label="KIND"))


def test_excel_and_parquet_are_read(tmp_path):
    frame = pd.DataFrame(X, columns=["size", "Größe"], index=[7, 2, 5]).assign(kind=Y)
    frame.to_excel(tmp_path / "t.xlsx", startrow=2)
    frame.to_parquet(tmp_path / "t.parquet")
    for name in ("t.xlsx", "t.parquet"):
        assert_clean(gm.read_data(tmp_path / name, label="kind"))
    frame.assign(size=[1, None, 2]).to_parquet(tmp_path / "t.parquet")
    with pytest.raises(gm.DataError, match=r"'size' has a missing value \(NaN\) at row 1"):
        gm.read_data(tmp_path / "t.parquet", label="kind")


def test_no_row_is_lost_without_a_header(tmp_path):
    data = read(tmp_path, CLEAN.split("\n", 1)[1], label=-1)
    assert (data.x.tolist(), data.y.tolist()) == (X, Y)
    assert read(tmp_path, "0,1\n1,0\n").x.tolist() == [[0, 1], [1, 0]]
    assert read(tmp_path, "3\n4\n").x.tolist() == [[3], [4]]
    assert read(tmp_path, "3,4\n").x.tolist() == [[3, 4]]


def test_the_numbered_header_of_pandas_is_not_data(tmp_path):
    assert read(tmp_path, pd.DataFrame(X).to_csv(index=False)).x.tolist() == X
    assert read(tmp_path, pd.DataFrame(X).assign(y=1).to_csv()).x[:, :2].tolist() == X


def test_the_result_says_what_was_read_and_left_out(tmp_path):
    told = read(tmp_path, "Pets\n" + SAVED["pandas index"], label="kind", ignore=["size"]).describe()
    for part in (
        "3 rows",
        "1 input column (Größe)",
        "label 'kind'",
        "1 line of text",
        "saved index",
        "'size'",
    ):
        assert part in told


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "no rows of data"),
        (CLEAN, "'kind' .* holds text, such as 'cat'"),
        ("a,b\n1,2\n\n3,\n", r"'b' has an empty cell at line 4 .*row 1"),
        ("a,b\n,2\n3,4\n", "'a' has an empty cell at line 2"),
        ("1,\n3,4\n5,6\n", "'1' has an empty cell at line 1"),
        ("a,b\n1,2\n3,NaN\n", r"missing value \(NaN\) at line 3"),
        ("a,b\n1,2\n3,inf\n", "'inf' at line 3"),
        ("a,b\n1,2\n3,4x\n", "'4x' at line 3"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "Line 3 .* has 3 cells"),
        ("a,b\n1,2,3\n3,4\n6,7\n", "Line 2 .* has 3 cells"),
        ("a,b\ncm,kg\n1,2\n", "'cm' at line 2"),
        ("a;b\n1,234;2\n3;4,500\n", "'1,234', where the comma may mark"),
        ("a;b\n1,5;2\n3;4.5\n", "'4.5' at line 3"),
        ("1,x,3\n4,5,6\n7,8,9\n", "Line 1 .* could be a header or a row of data"),
        ("0,1,2\n4,5,6\n", "could be a header"),
        ("a,b\n1,2\n3,4\nTotal,6\n", "marked 'Total'"),
        ('a,b\n1,"2\n3,4\n', "quote"),
        ("PK\x03\x04\0\0", "not a table"),
    ],
)
def test_what_is_unclear_is_named(tmp_path, text, message):
    with pytest.raises(gm.GramianError, match=message):
        read(tmp_path, text)


def test_options_settle_what_is_unclear(tmp_path):
    assert read(tmp_path, "a;b\n1,234;2\n", decimal=",").x.tolist() == [[1.234, 2]]
    assert read(tmp_path, "a;b\n1,234;2\n", decimal=".").x.tolist() == [[1234, 2]]
    assert [len(read(tmp_path, "0,1,2\n4,5,6\n", header=header).x) for header in (True, False)] == [1, 2]
    with pytest.raises(gm.DataError, match="Did you mean 'kind'"):
        read(tmp_path, CLEAN, label="knid")
    with pytest.raises(gm.DataError, match="'kind' has an empty cell at line 3"):
        read(tmp_path, CLEAN.replace("dog", ""), label="kind")


@settings(max_examples=60)
@given(
    st.lists(st.tuples(*[st.floats(allow_nan=False, allow_infinity=False)] * 2), min_size=1, max_size=5),
    st.sampled_from([(",", "."), (";", "."), (";", ","), ("\t", ",")]),
)
def test_every_digit_survives(tmp_path_factory, rows, marks):
    rows = [*rows, (0.5, 0.25)]
    text = pd.DataFrame(rows, columns=["a", "b"]).to_csv(sep=marks[0], decimal=marks[1])
    assert read(tmp_path_factory.getbasetemp(), text).x.tolist() == [list(row) for row in rows]


@settings(max_examples=300)
@given(st.text('01.,;\t\n\n "ae-#', max_size=24))
def test_any_text_gives_finite_numbers_or_our_error(tmp_path_factory, text):
    try:
        data = read(tmp_path_factory.getbasetemp(), text)
    except gm.GramianError:
        return
    assert data.x.size
    assert np.isfinite(data.x).all()


def test_labels_that_differ_only_in_spelling_are_pointed_out(tmp_path):
    assert "'Cat.' and 'cat'" in read(tmp_path, CLEAN.replace("dog", "Cat."), label="kind").describe()


def test_labels_become_targets():
    assert as_targets(Y)[0].tolist() == [0, 1, 0]
    assert as_targets([5, 7, 9, 5, 7, 9])[0].tolist() == 2 * np.eye(3).tolist()
    assert as_targets([5, 7, 9, 5, 7, 9], "numbers")[0].tolist() == [5, 7, 9, 5, 7, 9]
    assert as_targets([0.5, 7, 9, 0.5, 7, 9])[1] == ""
    with pytest.raises(gm.DataError, match="'cat'"):
        as_targets(Y, "numbers")


def test_names_written_to_csv_stay_text(tmp_path):
    names = ["=1+1", "+a", "-a", "@a", " =a", "\ta", "000123", "1e5"]
    write_table(tmp_path / "t.csv", ["=name", "value"], [(name, -1.5) for name in [*names, "a,b"]])
    with (tmp_path / "t.csv").open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.reader(file))
    assert rows == [["'=name", "value"], *(["'" + name, "-1.5"] for name in names), ["a,b", "-1.5"]]
