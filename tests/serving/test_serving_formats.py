"""Bodies to arrays and back, for signatures that need no artifact."""

import csv
import io
import json
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from compiler.artifact.row_axis import RowAxis
from compiler.artifact.signature import DTYPES
from compiler.runtime.tables import TableSchema
from compiler.serving.failures import Refusal
from compiler.serving.formats import csv_plain, csv_rows
from compiler.serving.formats.media import Exchange, negotiate
from compiler.serving.loading import Loaded
from servers import CSV, JSON, LIBSVM, NPY, NPZ, npy, npz

NAN = np.nan
ROWS = np.float32([[1.5, NAN, -3], [4, 5, 6e-3]])


def model(shape=(-1, 3), dtype="float32", inputs="x", outputs="y", framework="ONNX", **details):
    specs = [{"name": name, "dtype": dtype, "shape": list(shape), **details} for name in inputs]
    results = [{"name": name} for name in outputs]
    tables = TableSchema({"Model": {"Inputs": specs, "Outputs": results}})
    loaded = Loaded("model", 0)
    vars(loaded).update(inputs=specs, outputs=results, axis=RowAxis(None), framework=framework, tables=tables)
    return loaded


NAMED = model(feature_names=["a", "Größe", "c d"])


def exchange(body, kind, accept=""):
    body = json.dumps(body) if isinstance(body, list | dict) else body
    return Exchange(body.encode() if isinstance(body, str) else body, *negotiate(kind, accept), 1000, False)


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("", [[1.5, None, -3], [4, 5, 6e-3]]),
        ("Application/JSON; charset=utf-8", '\ufeff{"x": [[1.5, NaN, -3], [4, 5, 6e-3]]}'),
        (JSON, {"instances": [[1.5, "NaN", -3], [4, 5, 6e-3]], "signature_name": "any"}),
        (JSON, {"inputs": {"x": [[1.5, None, -3], [4, 5, 6e-3]]}}),
        (JSON, {"instances": [{"features": [1.5, None, -3]}, {"x": [4, 5, 6e-3]}]}),
        (JSON, [{"c d": -3, "Größe": None, "a": 1.5, "id": "r1"}, {"a": 4, "Größe": 5, "c d": 6e-3}]),
        (CSV, "1.5,,-3\n4,5,6e-3"),
        (CSV, '\ufeff\r\n"1.5", NA ,-3\r\n\r\n  \r\n+4, "5",.006\r\n\r\n'),
        (CSV, "1.5;nan;-3\r4;5;0.006\r"),
        (CSV, "1.5\t\t-3\n4\t5\t0.006\n"),
        (CSV, ",C  D,id, GRÖSSE ,a\n0,-3,first,,1.5\n1,0.006,second,5,4\n"),
        ("text/csv; charset=utf-16", "a,Größe,c d\n1.5,,-3\n4,5,6e-3".encode("utf-16")),
        ('text/csv;charset="latin-1"', "a,Größe,c d\n1.5,,-3\n4,5,6e-3".encode("latin-1")),
        (LIBSVM, "1 0:1.5 2:-3\n0 0:4 1:5 2:6e-3\n"),
        (LIBSVM, "\ufeff# a comment\r\n2:-3 0:1.5\r\n\r\n-1 qid:7\t0:4  1:5 2:6e-3 # another\r\n"),
        (NPY, npy(np.asfortranarray(ROWS, ">f8"))),
        (NPZ, npz(x=ROWS)),
        (NPZ, npz(ROWS)),
    ],
    ids=range(18),
)
def test_every_spelling_gives_the_same_rows(kind, body):
    np.testing.assert_array_equal(*exchange(body, kind).read(NAMED), ROWS, strict=True)


@pytest.mark.parametrize(
    ("signature", "kind", "body", "expected"),
    [
        (model(), JSON, [1, 2, 3], [[1, 2, 3]]),
        (model(), CSV, ",,\n", [[NAN] * 3]),
        (model(), CSV, "1.234;2;3\n4;5.5;6", [[1.234, 2, 3], [4, 5.5, 6]]),
        (model(), CSV, "1.234,2,3", [[1.234, 2, 3]]),
        (model(), CSV, "<NA>,\\N,#NA", [[NAN] * 3]),
        (model(feature_names=["a_b", "c", "d"]), CSV, "c,A b,d\n1,2,3", [[2, 1, 3]]),
        (model(feature_names=["a_b", "a b", "d"]), CSV, "a b,a_b,d\n1,2,3", [[2, 1, 3]]),
        (model(), LIBSVM, "1\n", [[NAN] * 3]),
        (model((-1, 2, 2)), CSV, "1,2,3,4", [[[1, 2], [3, 4]]]),
        (model((-1, -1)), CSV, "1,2\n3,4", [[1, 2], [3, 4]]),
        (model((-1,)), CSV, "1,2", [1, 2]),
        (model((-1, 1)), CSV, '1\n""\n2\n\n', [[1], [NAN], [2]]),
        (model((-1, 2), "int64"), JSON, [[2**62 + 1, 2.0]], [[2**62 + 1, 2]]),
        (model((-1, 2), inputs=["inputs"]), JSON, {"inputs": [[1, 2]]}, [[1, 2]]),
    ],
)
def test_other_shapes(signature, kind, body, expected):
    expected = np.array(expected, signature.inputs[0]["dtype"])
    np.testing.assert_array_equal(*exchange(body, kind).read(signature), expected, strict=True)


@pytest.mark.parametrize(
    ("signature", "kind", "body", "cause"),
    [
        (model(), JSON, "[[1, 2,", "not valid JSON"),
        (model(), JSON, "[" * 100_000, "nested too deeply"),
        (model(), JSON, [[1, 2, 3], [4]], "differ in length"),
        (model(), JSON, [[1, "2", 3]], "'2', which is not a number"),
        (model(), JSON, [[1, 1e39, 3]], "too large for float32"),
        (model(), JSON, [[1, 10**400, 3]], "too large for float32"),
        (model(), JSON, {"data": [[1, 2, 3]]}, "inputs are ['x'], but the request has ['data']"),
        (model(), JSON, [], "shape [0]"),
        (NAMED, JSON, [{"a": 1, "c d": 2}], "lacks the column 'Größe'"),
        (NAMED, JSON, {"A": 1}, "lacks the columns 'Größe', 'c d'"),
        (model(dtype="int32"), JSON, [[1, 2.5, 3]], "cannot hold 2.5"),
        (model(dtype="uint8"), CSV, "1,256,3", "cannot hold 256"),
        (model(dtype="int64"), CSV, "1,,3", "a missing value"),
        (model(inputs="ab"), CSV, "1,2,3", "inputs ['a', 'b'], but CSV holds only one"),
        (model(), CSV, "1,2,3\n\n4,5", "Line 3 has 2 values, but the model takes 3"),
        (model(), CSV, "1,2,3\n4,five,6", "Line 2, column 2: 'five' is not a number"),
        (model(), CSV, "1,2,1_0", "'1_0' is not a number"),
        (model(), CSV, "1;2;3\n4;2.528;6", "Line 2, column 2: '2.528' could"),
        (model(), CSV, "a,b,c\n1,2,3", "no feature names to check a header against"),
        (model(), CSV, '1,2,"3', "not valid CSV"),
        (model(), CSV, b"1,2,\x81", "not UTF-8"),
        (model(), JSON, "[1,2,3]".encode("utf-16"), "not UTF-8"),
        (model(), CSV, " \n\n", "no rows"),
        (model((-1, 1)), CSV, "1\n\n2", "Line 2 is empty"),
        (NAMED, CSV, "a,c d\n1,2", "lacks the column 'Größe'"),
        (NAMED, CSV, "a,a,Größe,c d\n1,2,3,4", "several columns that could be 'a'"),
        (NAMED, CSV, "a,Größe,c d\n1,2,3\n,,", "Line 3 has only separators"),
        (model(feature_names=["0", "1", "2"]), CSV, "0,1,2\n4,5,6", "may be a header or a row"),
        (model(), LIBSVM, "1 1:1 3:1", "index 3, but the model's are 0 to 2"),
        (model(), LIBSVM, "1 1:1 1:2", "twice"),
        (model(), LIBSVM, "1 -1:1", "'-1:1' is not"),
        (model(), LIBSVM, "1,2,3", "'1,2,3' is not"),
        (model(), NPY, npy(np.array([[1, None, 3]]), allow_pickle=True), "allow_pickle"),
        (model(), NPY, npy(ROWS)[:-1], "not a valid .npy"),
        (model(), NPY, npy(ROWS) * 2, "goes on after"),
        (model(), NPY, npy(ROWS.astype("c8")), "cannot hold these complex64"),
        (model(), NPZ, npz(z=ROWS), "request has ['z']"),
    ],
    ids=range(37),
)
def test_a_bad_body_names_its_cause(signature, kind, body, cause):
    with pytest.raises(Refusal) as refusal:
        exchange(body, kind).read(signature)
    assert refusal.value.status == 400 and cause in refusal.value.message


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
@pytest.mark.parametrize("number", ["1e999", "-1e999", "9" * 400], ids=range(3))
@pytest.mark.parametrize(
    ("kind", "form"),
    [(CSV, "1,%s,3"), (CSV, "1,%s,true"), (JSON, "[[1,%s,3]]"), (JSON, '{"x":[1,%s,3]}'), (LIBSVM, "0 0:1 1:%s 2:3")],
)
def test_a_number_that_overflows_is_not_infinity(kind, form, number, dtype):
    with pytest.raises(Refusal, match=f"ClientError.*(too large for {dtype}|{dtype}, which cannot hold)"):
        exchange(form % number, kind).read(model(dtype=dtype))


@pytest.mark.parametrize(
    ("kind", "body"), [(NPY, npy(np.float64([[1, 1e300, 3]]))), (NPZ, npz(x=[[1, 1e300, 3]]))], ids=range(2)
)
def test_nor_is_one_in_an_array(kind, body):
    with pytest.raises(Refusal, match="too large for float32"):
        exchange(body, kind).read(model())


@pytest.mark.parametrize(
    ("kind", "body"), [(CSV, "inf,-Infinity,1"), (JSON, '[[Infinity,"-Infinity",1]]'), (LIBSVM, "0:inf 1:-inf 2:1")]
)
def test_infinity_can_be_spelled_out(kind, body):
    assert exchange(body, kind).read(model())[0].tolist() == [[np.inf, -np.inf, 1]]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_csv_of_many_blocks(quoting):
    rows = np.random.default_rng(0).standard_normal((5000, 3)).astype("f4")
    writer = csv.writer(text := io.StringIO(), quoting=quoting)
    writer.writerows([["note", "a", "Größe", "c d"], *(["two\nlines" * quoting, *row] for row in rows.tolist())])
    np.testing.assert_array_equal(*exchange(text.getvalue(), CSV).read(NAMED), rows, strict=True)
    with pytest.raises(Refusal, match=f"Line {5000 * (1 + quoting) + 2}, column 3"):
        exchange(text.getvalue() + "x,1,two,3", CSV).read(NAMED)


@pytest.mark.parametrize(("kind", "body"), [(LIBSVM, "0\n" * 400), (NPZ, npz(x=np.zeros((400, 50))))], ids=range(2))
def test_a_small_body_cannot_unfold_without_bound(kind, body):
    with pytest.raises(Refusal) as refusal:
        exchange(body, kind).read(model((-1, 50)))
    assert refusal.value.status == 413


@settings(max_examples=300)
@given(
    st.sampled_from([JSON, CSV, LIBSVM]), st.text('[]{}":,;\n\t -+.0123eaxé#_', max_size=30), st.sampled_from(DTYPES)
)
def test_any_text_gives_rows_or_a_refusal(kind, body, dtype):
    with suppress(Refusal):
        (rows,) = exchange(body, kind).read(model((-1, 2), dtype, feature_names=["a", "é"]))
        assert rows.dtype == dtype and rows.shape[1:] == (2,)


@given(
    arrays("float32", st.tuples(st.integers(1, 5), st.just(2)), elements={"allow_nan": False, "allow_infinity": False})
)
def test_every_text_format_takes_any_finite_rows(rows):
    bodies = {
        JSON: rows.tolist(),
        CSV: "\n".join(f"{a!r},{b!r}" for a, b in rows.tolist()),
        LIBSVM: "\n".join(f"1 0:{a!r} 1:{b!r}" for a, b in rows.tolist()),
    }
    for kind, body in bodies.items():
        np.testing.assert_array_equal(exchange(body, kind).read(model((-1, 2)))[0], rows, strict=True)


@settings(max_examples=500)
@given(
    st.sampled_from(["", "a,b\n", "\ufeffB,id,a\r\n", "a;b\n", "a,a\n", "0,1\n", "1,NA\n"]),
    st.lists(st.lists(st.sampled_from(["", "1", "-2.5", "1e999", "1.234", "e"]), min_size=1, max_size=3), max_size=3),
    st.sampled_from(["float32", "int64"]),
    st.sampled_from([[], ["a", "b"], ["0", "1"]]),
)
def test_the_shortcut_for_plain_csv_changes_no_answer(header, rows, dtype, features):
    body = header + "\n".join(map(",".join, rows))
    specs = model((-1, 2), dtype, feature_names=features).inputs
    quick = csv_plain.read(body.encode(), None, specs)
    if quick is not None:
        np.testing.assert_array_equal(quick, csv_rows.read(body.removeprefix("\ufeff"), specs), strict=True)


@given(st.sampled_from(DTYPES).flatmap(lambda dtype: arrays(dtype, (3, 2))), st.sampled_from([JSON, CSV, NPY, NPZ]))
def test_values_come_back_exactly(array, kind):
    signature = model((-1, 2), array.dtype.name, outputs="x")
    reply = exchange(b"", kind).write(signature, [array])
    (back,) = exchange(reply, kind).read(signature)
    np.testing.assert_array_equal(back, array, strict=True)
    assert (np.signbit(back) == np.signbit(array))[array == array].all()


def test_a_reply_takes_the_form_of_its_request():
    def reply(request, *outputs):
        signature, each = model((-1, 1), outputs="yz"[: len(outputs)]), exchange(request, JSON)
        each.read(signature)
        return json.loads(each.write(signature, list(map(np.array, outputs))))

    assert reply([[1]], [NAN, np.inf, -np.inf, 0.5]) == [None, "Infinity", "-Infinity", 0.5]
    assert reply({"x": [[1]]}, [2]) == {"y": [2]} and reply([[1]], [2], [3]) == {"y": [2], "z": [3]}
    assert reply({"inputs": [[1]]}, [2]) == {"outputs": [2]}
    assert reply({"instances": [[1]]}, [2]) == {"predictions": [2]}
    assert reply({"instances": [[1]]}, [2], [[3, 4]]) == {"predictions": [{"y": 2, "z": [3, 4]}]}


def test_csv_replies():
    def reply(*outputs):
        text = exchange("", CSV).write(model(outputs="yz"[: len(outputs)]), list(map(np.array, outputs)))
        return list(csv.reader(io.StringIO(text.decode())))

    assert reply([0.5, 2.0]) == reply([[0.5], [2.0]]) == [["0.5", "2.0"]]
    assert reply([1, 0], [[0.25, 0.75], [1.0, 0.0]]) == [["1", "0.25", "0.75"], ["0", "1.0", "0.0"]]
    with pytest.raises(Refusal, match="different numbers of rows"):
        reply([1, 2], [3])


@pytest.mark.parametrize(
    ("accept", "chosen"),
    [
        ("", CSV),
        ("*/*", CSV),
        ("application/json, text/plain, */*", JSON),
        ("text/html, application/*;q=0.2", JSON),
        ("text/csv;q=0.5, Application/X-NPY; v=1", NPY),
        ("text/csv;q=0, */*", JSON),
    ],
)
def test_accept(accept, chosen):
    assert negotiate(LIBSVM, accept)[2] == chosen
