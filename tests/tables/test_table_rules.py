"""One table of CSV cases, which `predict` and `serve` must both pass."""

import io
import json
import re
import shutil
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from commands import python
from compiler.predict import csv_cells
from compiler.predict.numbers import to_numbers
from compiler.predict.tables import RowError
from compiler.serving.failures import Refusal
from compiler.serving.formats import csv_lines, csv_numbers
from compiler.tables.cells import UNSURE, notation_of
from compiler.tables.records import whole_records_pattern
from graphs import Net
from predictions import network, predicted, refused
from servers import CSV, NPY, serving

NAN, INF = np.nan, np.inf
HEAD = "a,Größe,c d\n"
SEMI = HEAD.replace(",", ";")
ROWS = [[1.5, 2, 3], [4, 5, 6]]
BODY = "1.5,2,3\n4,5,6\n"
MANY = 4000  # rows, which fill several of a request's blocks


@dataclass
class Case:
    """An outcome is the rows that the model gets, or words of the refusal."""

    text: str | bytes
    outcome: list | str
    model: str = "named"
    in_request: list | str | None = None  # only for a form that is ambiguous there


CASES = {
    "clean": Case(HEAD + BODY, ROWS),
    **{f"separator {mark!r}": Case((HEAD + BODY).replace(",", mark), ROWS) for mark in ";\t|"},
    "spaces": Case(BODY.replace(",", " "), ROWS, "unnamed"),
    "a sep= line": Case("sep=^\n" + (HEAD + BODY).replace(",", "^"), ROWS),
    "a sep= line without a header": Case("sep=^\n" + BODY.replace(",", "^"), ROWS, "unnamed"),
    "a space after each separator": Case('a, "Größe", "c d"\n1.5, "2", 3\n4, 5, 6', ROWS),
    "trailing separators": Case((HEAD + BODY).replace("\n", ",\n"), ROWS),
    "some trailing separators": Case("1.5,2,3,\n4,5,6", ROWS, "unnamed"),
    **{f"ending {end!r}": Case((HEAD + BODY).replace("\n", end), ROWS) for end in ("\r", "\r\n", "\r\r\n", "\n \n")},
    "Ctrl-Z": Case(HEAD + BODY + "\x1a", ROWS),
    **{name: Case((HEAD + BODY).encode(name), ROWS) for name in ("utf-8-sig", "utf-16", "utf-32", "cp1252")},
    "late cp1252": Case(
        ("f0,f1,f2,n\n" + "1,2,3,x\n" * 9000 + "4,5,6,é").encode("cp1252"), [[1, 2, 3]] * 9000 + [[4, 5, 6]], "numbered"
    ),
    "no known encoding": Case(HEAD.encode() + b"1,2,\x81", "UTF-8"),
    "a title": Case("Export\nRows: 2\n\n" + HEAD + BODY, ROWS),
    "a padded title": Case("Export,,\n,,\n" + HEAD + BODY, ROWS),
    "no header": Case(BODY, ROWS, "unnamed"),
    "another order": Case("c d,id,a,Größe\n3,x,1.5,2\n6,y,4,5", ROWS),
    "case and spacing": Case(" A ,GRÖSSE,C__d\n" + BODY, ROWS),
    "numpy's header": Case("# " + HEAD + BODY, ROWS),
    "other Unicode forms": Case("\uff41,Gro\u0308ße,c\u00a0d\n" + BODY, ROWS),
    "an exact name wins": Case("A,a,Größe,c d\n9,1.5,2,3\n9,4,5,6", ROWS),
    "XGBoost's names": Case("f2,f0,f1\n3,1.5,2\n6,4,5", ROWS, "unnamed"),
    "the input's name": Case("x\n1,5\nNA\n2", [[1.5], [NAN], [2]], "single"),
    "a name twice": Case("a,a,Größe,c d\n1,2,3,4", "several columns that could be 'a'"),
    "a name absent": Case("a,c d\n1,2", "lacks the column 'Größe'"),
    "quotes in text": Case('n,a,Größe,c d\n5" nail,1.5,2,3\n"a,""b""\nc",4,5,6', ROWS),
    "an open quote": Case(HEAD + '1,2,3\n"4,5,6\n7,8,9', "quote that is never closed"),
    "a short row": Case(HEAD + "1,2,3\n4,5", "has 2"),
    "a long row": Case(HEAD + "1,2,3\n4,5,6,7", "has 4"),
    "an empty row beside an id": Case("id,a,Größe,c d\nx,1.5,2,3\n,,,\ny,4,5,6", ROWS),
    "an empty row of features": Case(HEAD + "1,2,3\n,,\n4,5,6", "ine 3"),
    "a gap in one column": Case("x\n1\n\n2", "ine 3", "single"),
    "missing": Case(
        HEAD + "1,,NA\n n/a ,#N/A,NULL\nNone,\\N,<NA>\n#na,-nan(ind),+NaN", [[1, NAN, NAN], *[[NAN] * 3] * 3]
    ),
    "signs and words": Case(HEAD + "\u22121,+2.,.5E1\nTRUE,false,-Infinity", [[-1, 2, 5], [1, 0, -INF]]),
    "decimal commas": Case(SEMI + "1,5;2;3\n4;5;6", ROWS),
    "decimal commas without a header": Case("1,5;2;3\n4;5;6", ROWS, "unnamed"),
    "quoted decimal commas": Case(HEAD + '"1,5",2,3\n4,5,6', ROWS),
    "a mark that shows late": Case(SEMI + "1,234;2;3\n" * MANY + "1,5;2;3", [[1.234, 2, 3]] * MANY + ROWS[:1]),
    "thousands": Case(HEAD + '"1,234.5","1,234,567",1\'234', [[1234.5, 1234567, 1234]]),
    "German thousands": Case(SEMI + "1.234,5;1.234.567;2", [[1234.5, 1234567, 2]]),
    "French thousands": Case(SEMI + "1\u00a0234,5;1 234;2", [[1234.5, 1234, 2]]),
    "a point among commas": Case(HEAD + "1.234,2,3", [[1.234, 2, 3]]),
    "a shown point": Case(SEMI + "1.234;2.5;3", [[1.234, 2.5, 3]]),
    "a doubtful point": Case(SEMI + "1.234;2;3", "decimal mark or a thousands separator"),
    "a doubtful comma": Case(HEAD + '"1,234",2.5,3', "decimal mark or a thousands separator"),
    "both marks": Case(SEMI + "1,5;2,5;3.5", "with the decimal mark ','"),
    **{
        f"the cell {cell}": Case(f'{HEAD}1,2,3\n4,"{cell}",6', "not a number")
        for cell in ("1_0", "0x10", "\uff11", "\u0663", "5%", "(5)", "1,23,4", "1e", "-", "nan(1)")
    },
    "overflow": Case(HEAD + "1,1e999,3", "1e999"),
    "large integers": Case("9007199254740993,9007199254740993.0,1e3", [[2**53 + 1, 2**53 + 1, 1000]], "integers"),
    "a fraction for an integer": Case("1,2.5,3", "cannot hold", "integers"),
    "a gap for an integer": Case("1,2,3\n1,,3", "missing", "integers"),
    # A request is answered line by line, and cannot be warned.
    "no header for named features": Case(BODY, "no header", in_request=ROWS),
    "a header that cannot be checked": Case("p,q,r\n" + BODY, ROWS, "unnamed", in_request="no feature names"),
    "0,1,2": Case("0,1,2\n" + BODY, ROWS, "unnamed", in_request=[[0, 1, 2], *ROWS]),
    "only separators": Case("1,2,3\n,,\n4,5,6", "line 2", "unnamed", in_request=[[1, 2, 3], [NAN] * 3, [4, 5, 6]]),
    "only separators at the end": Case(HEAD + BODY + ",,", ROWS, in_request="Line 4 has only separators"),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Models that give their input back, negated."""
    root = tmp_path_factory.mktemp("echoes")
    for name, width, dtype in (("unnamed", 3, "float64"), ("single", 1, "float64"), ("integers", 3, "int64")):
        net = Net()
        shutil.copytree(network(net.model(net.Neg(net.input("rows", width, name="x", dtype=dtype)))), root / name)
    for name, features in (("named", HEAD.strip().split(",")), ("numbered", ["f0", "f1", "f2"])):
        meta = shutil.copytree(root / "unnamed", root / name) / "compiled.meta"
        metadata = json.loads(meta.read_text())
        metadata["Model"]["Inputs"][0]["feature_names"] = features
        meta.write_text(json.dumps(metadata))
    return root


@pytest.fixture(scope="module")
def server(root):
    with serving(root) as server:
        yield server


@pytest.mark.parametrize("name", CASES)
def test_predict_and_serve_read_alike(name, root, server, tmp_path):
    case = CASES[name]
    body = case.text.encode() if isinstance(case.text, str) else case.text
    (path := tmp_path / "a.csv").write_bytes(body)
    if isinstance(case.outcome, str):
        assert case.outcome in refused(root / case.model, path)
    else:
        rows = np.array(predicted(root / case.model, path)[0].to_pylist())
        np.testing.assert_array_equal(-rows.reshape(len(rows), -1), case.outcome)

    reply = server.invoke(case.model, body, CSV, Accept=NPY)
    outcome = case.in_request or case.outcome
    if isinstance(outcome, str):
        assert reply.is_error(400, outcome)
    else:
        assert reply.status == 200, reply
        np.testing.assert_array_equal(-np.load(io.BytesIO(reply.body)), outcome)


PARTS = ["1", "0", "234", ".", ",", " ", "-", "+", "e", "E9", "_", "'", "\u2212", "inf", "nan", "NA", "true", "(", ")"]


@settings(max_examples=1000)
@given(st.lists(st.sampled_from(PARTS), max_size=6).map("".join), st.sampled_from([".", ",", UNSURE]), st.booleans())
def test_the_quick_ways_through_a_column_follow_the_rules(cell, decimal, whole):
    def outcome(read, *errors):
        try:
            return float(read()) + 0.0
        except errors:
            return "refused"

    dtype = "int64" if whole else "float64"
    notation = notation_of(decimal)
    expected = outcome(lambda: notation.read(cell, whole), ValueError, OverflowError)
    if whole and expected != "refused" and not (abs(expected) < 2**63 and expected.is_integer()):
        expected = "refused"
    cells = csv_lines.Cells([cell], [1], [0])
    served = outcome(lambda: csv_numbers._read(cells, notation, {"name": "x", "dtype": dtype}).item(), Refusal)
    scored = outcome(lambda: to_numbers(pa.array([cell]), np.dtype(dtype), decimal, stated=False).item(), RowError)
    assert str(served) == str(scored) == str(expected)


@pytest.mark.parametrize(
    ("whole", "rest", "spaced"),
    [
        ("a,b\r\nc\n", "d", False),
        ('"a\n""b""",c\n', '"d\n', False),
        ('5" nail,b\n', 'c,"d""\n', False),
        ('a, "b\n', "", False),
        ("", 'a, "b\n', True),
    ],
)
def test_where_records_end(whole, rest, spaced):
    assert re.match(whole_records_pattern(",", spaced), whole + rest)[0] == whole


def test_an_encoding_that_shows_after_the_first_block(root, tmp_path, monkeypatch):
    monkeypatch.setattr(csv_cells, "BLOCK_BYTES", 4096)
    names = ["x"] * 9000 + ["Zoë", *["y"] * 2000, "é"]
    text = "f0,f1,f2,n\n" + "".join(f"1,2,3,{name}\n" for name in names)
    for encoding, warning in (("utf-8", ""), ("cp1252", "read as Windows-1252")):
        (tmp_path / "a.csv").write_bytes(text.encode(encoding))
        assert predicted(root / "numbered", tmp_path, "--keep=n", says=warning)["n"].to_pylist() == names
    (tmp_path / "a.csv").write_bytes(text.encode() + b"1,2,3,\xe9\n")
    assert "--encoding" in refused(root / "numbered", tmp_path)


def test_a_server_needs_no_pyarrow():
    assert "pyarrow" not in python("import sys, compiler.serving.server; print(*sys.modules)").split()
