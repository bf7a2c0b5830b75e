"""`predict` on CSV as people save it: the same result as from a clean file, or a message that names the cause."""

import bz2
import csv
import gzip
import io
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from compiler.predict import csv_cells
from compiler.predict.csv_file import CsvOptions, CsvReader
from compiler.predict.files import LocalFile
from compiler.predict.numbers import to_numbers
from compiler.predict.tables import RowError, read_rows
from graphs import Net
from predictions import FEATURES, assert_scores, booster, forest, network, people, predicted, refused

FRAME = people(12).assign(name=["Zoë", 'Bob, "Jr"; x', "two\nlines", "NA"] * 3)
KEEP = ("--keep", "id", "--keep", "name")
HEADER = "id,age,income,score,Debt Ratio\n"


def text(frame=FRAME, **options):
    return frame.to_csv(index=False, **options)


def by_line(change):
    return "".join(change(i, line) + "\n" for i, line in enumerate(text(lineterminator="\r\n").split("\r\n")[:-1]))


VARIANTS = {
    "clean": text(),
    "semicolons": text(sep=";"),
    "tabs": text(sep="\t"),
    "bars": text(sep="|"),
    "spaces": text(sep=" "),
    "decimal commas": text(sep=";", decimal=","),
    "quoted decimal commas": text(decimal=","),
    "thousands": text(FRAME.assign(income=FRAME.income.map("{:,.2f}".format))),
    "all quoted": text(quoting=csv.QUOTE_ALL),
    "space after the separator": text(sep="~", quoting=csv.QUOTE_NONNUMERIC).replace("~", ", "),
    "CRLF": text(lineterminator="\r\n"),
    "CR": text(lineterminator="\r\n").replace("\r\n", "\r"),
    "no last newline": text().rstrip(),
    "Ctrl-Z": text() + "\x1a",
    "empty rows": by_line(lambda i, line: ["\n", ",,,,,\n", "  \n", ",,\n"][i % 4] + line),
    "rows of separators": by_line(lambda i, line: line + "\n,,,,,"),
    "a title": "Scores by age, id and income\nExported,2024\n\n" + text(),
    "a padded title": "Report;;;;;\n;;;;;\n" + text(sep=";", decimal=","),
    "a sep= line": "sep=^\r\n" + text(sep="^"),
    "upper case": text(FRAME.rename(columns=lambda name: f" {name.upper()}"[name != "age" :])),
    "another order": text(FRAME[FRAME.columns[::-1]]),
    "an index": FRAME.to_csv(),
    "trailing separators": by_line(lambda i, line: line + ","),
    "some trailing separators": by_line(lambda i, line: line + "," * (i % 3)),
    **{f"missing as {word}": text(na_rep=word) for word in ("NA", "#N/A", "null", r"\N", " ")},
    **{name: text().encode(name) for name in ("utf-8-sig", "utf-16", "utf-32", "cp1252")},
    "gzip": gzip.compress(text().encode("utf-16")),
    "bzip2": bz2.compress(text().encode(), 1),
}


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (tmp_path / "a.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / "a.csv"

    return save


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_same_result(variant, saved):
    assert FRAME.score.isna().any()
    result = predicted(forest(), saved(VARIANTS[variant]), *KEEP)
    assert_scores(result, FRAME)
    assert result["name"].to_pylist() == FRAME.name.tolist()


@pytest.mark.parametrize("options", [{}, {"sep": ";", "decimal": ","}, {"sep": "\t", "decimal": ","}])
@pytest.mark.parametrize("form", ["header", "title", "numbered", "none"])
def test_the_header_without_names_to_look_for(form, options, saved):
    header = {"numbered": list("0123"), "none": False}.get(form, True)
    content = "Data\nCustomer data, as of 2024\n\n" * (form == "title") + text(
        FRAME[FEATURES], header=header, **options
    )
    result = predicted(forest(named=False), saved(content), says="no header" * (form == "none"))
    assert_scores(result.append_column("id", [FRAME.id]), FRAME)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1,2,3,4,5\n\n2,2,3,high,5\n3,x,3,4,5", "a.csv, row 2 (line 4): column 'score' holds 'high', which is not a"),
        ('"a\nb",2,3,4,5\n2,2,3%,4,5', "row 2 (line 4): column 'income' holds '3%'"),
        ('1,2,"1,234",4.5,5', "row 1 (line 2): column 'income' holds '1,234', which could have a decimal mark or"),
        ('1,2.5,3.5,"4,5",5', "holds '4,5', which is not a number with the decimal mark '.'"),
        ("1,2,3,4,5\n2,2,3,4", "row 2 (line 3): it has 4 cells, but the table has 5"),
        ("1,2,3,4,5,5", "row 1 (line 2): it has 6 cells"),
        ('1,2,3,4,5\n"2,2,3,4,5\n3,2,3,4,5', "line 3: the row has a quote that is never closed"),
        ("1,2,3,4,5\n" + HEADER, "row 2 (line 3): column 'age' holds 'age'"),
    ],
)
def test_a_fault_is_named_with_its_row(rows, message, saved):
    assert message in refused(forest(), saved(HEADER + rows))


def features_with_empty_rows(*rows):
    frame = FRAME[FEATURES].astype(float)
    frame.iloc[list(rows)] = np.nan
    return frame


@pytest.mark.parametrize("block_bytes", [16, 1 << 20])
@pytest.mark.parametrize("row", [0, 7])
@pytest.mark.parametrize(
    "options",
    [{}, {"sep": ";", "decimal": ","}, {"sep": "\t", "header": False}, {"quoting": csv.QUOTE_ALL}, {"sep": "~"}],
)
def test_an_empty_row_of_features_has_two_meanings(options, row, block_bytes, saved, monkeypatch):
    monkeypatch.setattr(csv_cells, "BLOCK_BYTES", block_bytes)
    frame = features_with_empty_rows(row, 9, 11)
    job = [forest(named=False), saved(text(frame, **options).replace("~", ", "))]
    said = refused(*job)
    assert f"a.csv, line {row + 1 + options.get('header', True)}: the row is empty" in said
    for meaning, expected in (("missing", frame), ("skip", frame.dropna(how="all"))):
        assert f"--empty-rows {meaning}" in said
        scores = predicted(*job, "--empty-rows", meaning)["output"]
        np.testing.assert_allclose(scores, booster().inplace_predict(expected.to_numpy()), rtol=1e-5)


def test_empty_rows_are_refused_wherever_a_row_follows(tmp_path):
    frame = features_with_empty_rows(10, 11)
    (tmp_path / "a.csv").write_text(text(frame))
    assert len(predicted(forest(), tmp_path, says="give --empty-rows missing")) == 10
    assert len(predicted(forest(), tmp_path, "--empty-rows=missing")) == 12
    frame.to_parquet(tmp_path / "b.parquet")
    assert "a.csv, line 12:" in refused(forest(), tmp_path)
    (tmp_path / "a.csv").write_text(text(frame[10:]))
    assert "a.csv, line 2:" in refused(forest(), tmp_path)
    assert len(predicted(forest(), tmp_path, "--empty-rows=missing")) == 14


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_with_one_column_a_blank_line_is_an_empty_row(ending, saved):
    net = Net()
    negated = network(net.model(net.Neg(net.input("rows", name="x"))))
    path = saved(ending.join(["x", "1", "2", "", "4"]))
    assert "a.csv, line 4:" in refused(negated, path)
    np.testing.assert_array_equal(predicted(negated, path, "--empty-rows=missing")[0], [-1, -2, np.nan, -4])
    np.testing.assert_array_equal(predicted(negated, path, "--empty-rows=skip")[0], [-1, -2, -4])
    assert "a.csv, line 3:" in refused(negated, saved(ending.join(["x", "1", "", "4", ""])))


def test_files_that_are_not_tables(saved):
    assert "lacks the column 'income'" in refused(forest(), saved("Title\n" + text(FRAME.drop(columns="income"))))
    said = refused(forest(), bare := saved(text(FRAME[FEATURES], header=False)))
    assert "lacks the columns 'age'" in said and "no header" in said and "--map data=1,2," in said
    assert len(predicted(forest(), bare, "--map=data=1,2,3,4")) == len(FRAME)
    assert "neither Parquet nor CSV" in refused(forest(), saved(b"PK\3\4\0\0"))
    assert "--encoding" in refused(forest(), saved(HEADER.encode() + b"\x81,2,3,4,5"))
    assert "whether line 1" in refused(forest(named=False), saved("1,x,3,4\n1,2,3,4\n"))


def test_options_settle_what_a_file_cannot(saved):
    path = saved(HEADER.replace(",", ";") + "1;40;1.234;1;2\n2;40;56,789;1;2\n")
    assert "--decimal" in refused(forest(), path)
    for mark, incomes in ((",", [1234, 56.789]), (".", [1.234, 56789])):
        assert predicted(forest(), path, "--decimal", mark, "--keep=income")["income"].to_pylist() == incomes
    path = saved(f"{HEADER}Жук,2,3,4,5".encode("cp1251"))
    assert predicted(forest(), path, "--keep=id", "--encoding=cp1251")["id"].to_pylist() == ["Жук"]
    assert len(predicted(forest(), saved(f"{HEADER}1,2,3,4,5\nTotal,2,3,4,5\n"), says="looks like a total")) == 2


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "", "-3"], [1, None, -3]),
        (["1", "007"], ["1", "007"]),
        (["1234567890123456789", "2"], [1234567890123456789, 2]),
        (["9999999999999999999", "2"], ["9999999999999999999", "2"]),
        (["1234567890123456789", "0.5"], ["1234567890123456789", "0.5"]),
        (["1.5", "2"], [1.5, 2.0]),
        (["1.10", "1.1"], ["1.10", "1.1"]),
        (["1e5", "+44"], ["1e5", "+44"]),
    ],
)
def test_kept_cells_stay_intact(cells, expected, saved, monkeypatch):
    path = saved(HEADER + "".join(f"{cell},2,3,4,5\n" for cell in cells))
    for size in (8, 1000):  # whether or not they share a block
        monkeypatch.setattr(csv_cells, "BLOCK_BYTES", size)
        assert repr(predicted(forest(), path, "--keep=id")["id"].to_pylist()) == repr(expected)


CELLS = st.text('a,;" \r\né', max_size=5)


@settings(max_examples=60)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=12), st.integers(1, 40), st.booleans(), st.data())
def test_any_row_can_be_reached_across_blocks(tmp_path_factory, pairs, block_bytes, compressed, data):
    rows = [[first, str(i), last] for i, (first, last) in enumerate(pairs)]
    csv.writer(content := io.StringIO()).writerows([["first", "n", "last"], *rows])
    path = tmp_path_factory.mktemp("rows") / "a.csv"
    path.write_bytes((gzip.compress if compressed else bytes)(content.getvalue().encode()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(csv_cells, "BLOCK_BYTES", block_bytes)
        (table := CsvReader(LocalFile(path), {"first", "n", "last"}, CsvOptions())).scan([], [], ["first", "n", "last"])
    start = data.draw(st.integers(0, len(rows) - 1))
    read = pa.Table.from_batches(read_rows(table, start, table.rows, 5)).to_pylist()
    assert [[cell or "" for cell in row.values()] for row in read] == rows[start:]
    lines = len(re.findall("\r\n|\r|\n", "|".join(cell for row in rows[:start] for cell in row)))
    assert table.place(start).endswith(f"row {start + 1} (line {start + lines + 2})")


@given(st.lists(st.floats(), min_size=1), st.sampled_from(["%r", "%.17g", "%.6e", " %.4f "]), st.sampled_from(".,"))
def test_floats_are_those_that_pandas_reads(values, form, mark):
    cells = [form % value for value in values]
    read = pd.read_csv(io.StringIO("\n".join(map(str.strip, cells))), header=None, dtype=float)
    marked = pa.array([cell.replace(".", mark) for cell in cells])
    for dtype in map(np.dtype, ("float32", "float64")):
        with np.errstate(over="ignore"):
            expected = read[0].to_numpy().astype(dtype)
        too_large = np.isinf(expected) & np.isfinite(values)
        if too_large.any():
            with pytest.raises(RowError, match="input cannot hold") as refusal:
                to_numbers(marked, dtype, mark, stated=False)
            assert refusal.value.args[0] == too_large.argmax()
        actual = to_numbers(marked.filter(~too_large), dtype, mark, stated=False)
        np.testing.assert_array_equal(actual, expected[~too_large], strict=True)


def test_number_spellings():
    def read(mark, *cells, dtype="float64"):
        return to_numbers(pa.array(cells), np.dtype(dtype), mark, stated=False).tolist()

    assert read(",", "1.234,5", "1.234.567", "1\u00a0234,5", "\u22121,234", "TRUE") == [
        1234.5,
        1234567,
        1234.5,
        -1.234,
        1,
    ]
    assert read(".", "+7", "9007199254740993.0", dtype="int64") == [7, 2**53 + 1]
    assert read(".", "Infinity", " -INF") == [np.inf, -np.inf]
    with pytest.raises(RowError, match="'-1e999', which the model's float64 input cannot hold"):
        read(".", "inf", None, "-1e999")
    for mark, cell in ((",", "1.234"), (",", "1.5"), (".", "1,23,4"), (".", "0x10"), (".", "1 2"), (".", "-")):
        with pytest.raises(RowError, match=re.escape(repr(cell))):
            read(mark, cell)


def test_no_row_is_taken_for_a_header(saved):
    path = saved("9,5,6,7,8\n1,2,3,4,5\n")
    assert predicted(forest(named=False), path, "--keep=1", "--map=data=2,3,4,5")["1"].to_pylist() == [9, 1]
    path = saved("key,a,b,c,d\nx,1,2,3,4\ndata,,,,\n")
    assert predicted(forest(named=False), path, "--keep=key")["key"].to_pylist() == ["x", "data"]


def test_a_single_column(saved):
    artifact = network((net := Net()).model(net.Neg(net.input("batch", name="x"))))
    for content in ('x\n1.5\n""\n\n2\n', "Title\nX\n1,5\nNA\n2,0\n", "1.5\nnan\n2"):
        np.testing.assert_array_equal(predicted(artifact, saved(content)).columns[0], [-1.5, np.nan, -2])
