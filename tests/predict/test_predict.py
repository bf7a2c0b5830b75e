"""`predict`: how columns become inputs, and outputs become columns."""

import json
import os
from datetime import datetime
from decimal import Decimal
from functools import cache

import joblib
import lightgbm
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression

from commands import library_that, neo, python
from compiler.predict.tensors import Ragged
from compiler.runtime import Model
from graphs import Net, reference, transformer
from predictions import FEATURES, assert_scores, compile_saved, forest, network, people, predicted, refused, run, save


def test_files_of_every_kind_in_order(tmp_path):
    frame = people(9000)
    (folder := tmp_path / "in" / "later").mkdir(parents=True)
    frame[:5000].to_parquet(tmp_path / "first.parquet", row_group_size=700)
    frame[5000:5001][frame.columns[::-1]].rename(columns=str.upper).to_csv(tmp_path / "in" / "a.csv", index=False)
    frame[:0].to_parquet(tmp_path / "in" / "b.parquet")
    (tmp_path / "in" / "c.csv").touch()
    frame[5001:7000].to_csv(folder / "d.csv.gz", sep=";", decimal=",")
    frame[7000:].astype({"id": "int32"}).assign(note="x").to_parquet(folder / "no-suffix")
    for name in ("_SUCCESS", ".a.csv", "README.md"):
        (folder / name).write_text("not a table")
    result = predicted(forest(), tmp_path / "first.parquet", tmp_path / "in", "--keep", "id", says="README.md")
    assert result.schema == pa.schema({"id": pa.int64(), "output": pa.float32()})
    assert_scores(result, frame)


def test_no_rows_give_an_empty_table(tmp_path):
    people(0).to_parquet(tmp_path / "a.parquet")
    (tmp_path / "b.csv").touch()
    assert predicted(forest(), tmp_path, "--keep", "id") == pa.table(
        {"id": pa.array([], "int64"), "output": pa.array([], "float32")}
    )
    assert predicted(forest(), tmp_path / "b.csv", "--keep", "id").shape == (0, 2)


def test_kept_columns_are_unchanged(tmp_path):
    kept = {
        "big": pa.array([2**64 - 1, None, 0], pa.uint64()),
        "a.b": ["007", "", None],
        "a": [{"b": 1}, None, {"b": 3}],
        "when": pa.array([datetime(2024, 1, 2)] * 3, pa.timestamp("ns", "Europe/Paris")),
        "price": [Decimal("1.10"), None, Decimal("2.00")],
        "kind": pa.array(["x", "y", "x"]).dictionary_encode(),
        "tags": [["u"], [], None],
        "nothing": [None] * 3,
    }
    path = save(tmp_path / "a.parquet", {**people(3), **kept}, row_group_size=2)
    odd = path.rename(tmp_path / os.fsdecode(b"\xff.parquet"))
    result = predicted(forest(), odd, *(f"--keep={name}" for name in kept)).drop_columns("output")
    assert result.schema == pa.table(kept).schema and result.to_pylist() == pa.table(kept).to_pylist()


def test_kept_types_across_files(tmp_path):
    frame = people(2)
    save(tmp_path / "a.parquet", {**frame, "code": ["a", "b"], "day": [datetime(2024, 1, 2).date()] * 2, "n": [1, 2]})
    frame.assign(code=[7, 8], day="2024-03-04", n=["007", "x"]).to_csv(tmp_path / "b.csv", index=False)
    result = predicted(forest(), tmp_path, "--keep", "code", "--keep", "day")
    assert result["code"].to_pylist() == ["a", "b", "7", "8"] and result["day"][3].as_py().month == 3
    assert "'n' has types that do not go together" in refused(forest(), tmp_path, "--keep", "n")


def test_any_numeric_type_is_a_feature(tmp_path):
    frame = people(50).assign(**{"Debt Ratio": lambda it: it.age > 40})
    columns = {
        **frame,
        "age": pa.array(frame.age.astype(str)).dictionary_encode(),
        "income": [Decimal(str(value)) for value in frame.income],
        "score": pa.nulls(50),
    }
    assert_scores(predicted(forest(), save(tmp_path / "a.parquet", columns), "--keep=id"), frame.assign(score=np.nan))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda it: it.drop(columns=["age", "score"]), "lacks the columns 'age', 'score' for input 'data'"),
        (lambda it: it.drop(columns="id"), "lacks the column 'id' for --keep"),
        (lambda it: it.assign(age=["1", "2", "old"]), "a.parquet, row 3: column 'age' holds 'old', which is not a n"),
        (lambda it: it.assign(age=pd.Timestamp(0)), "holds timestamp"),
        (lambda it: it.rename(columns={"age": "Age"}).assign(AGE=1), "several columns that could be 'age'"),
    ],
)
def test_unusable_columns(change, message, tmp_path):
    change(people(3)).to_parquet(tmp_path / "a.parquet")
    assert message in refused(forest(), tmp_path, "--keep", "id")


def test_unusable_arguments(tmp_path):
    assert "holds no Parquet or CSV" in refused(forest(), tmp_path)
    assert "absent.csv does not exist" in refused(forest(), tmp_path / "absent.csv")
    people(3).to_parquet(path := tmp_path / "a.parquet")
    assert "not a neo-compile artifact" in refused(tmp_path, path)
    assert "the inputs are 'data'" in refused(forest(), path, "--map", "x=age")
    path.write_bytes(path.read_bytes()[:-9])
    assert "Cannot read" in refused(forest(), path)
    for option in ("--map=data", "--encoding=rot13", "--workers=0"):
        assert run(forest(), path, option, out=tmp_path / "out").exit_code == 2
    assert run(forest(), path, out=tmp_path / "out").exit_code == 3 and not (tmp_path / "out").exists()


def test_a_model_without_feature_names(tmp_path):
    frame, model = people(20), forest(named=False)
    frame[:10].to_parquet(tmp_path / "a.parquet")
    frame[10:][frame.columns[::-1]].to_csv(tmp_path / "b.csv")
    assert_scores(predicted(model, tmp_path, "--keep", "id", says="check their order"), frame)
    assert "5 columns are left: 'id', 'age'" in refused(model, tmp_path)
    assert_scores(predicted(model, tmp_path / "b.csv", "--keep=id", f"--map=data={','.join(FEATURES)}"), frame[10:])

    vectors = {"id": frame.id, "vector": list(frame[FEATURES].to_numpy())}
    assert_scores(predicted(model, save(tmp_path / "c", vectors), "--keep=id"), frame)
    assert "row 2: column 'v' holds a list of 3, too short" in refused(
        model, save(tmp_path / "c", {"v": [[1] * 4, [1] * 3]})
    )

    shuffled = {"id": frame.id, **{f"f{i}": frame[FEATURES[i]] for i in (2, 0, 3, 1)}}
    assert_scores(predicted(model, save(tmp_path / "c", shuffled), "--keep=id"), frame)
    assert "out of order" in refused(model, save(tmp_path / "c", {f"x{i}": [1] for i in (2, 0, 3, 1)}))


def test_lightgbm_spells_names_its_own_way(tmp_path):
    frame = people(200).astype(dict.fromkeys(FEATURES, "float32"))
    model = lightgbm.train({"verbose": -1, "num_threads": 1}, lightgbm.Dataset(frame[FEATURES], frame["Debt Ratio"]), 5)
    model.save_model(tmp_path / "model.txt")
    result = predicted(compile_saved(tmp_path / "model.txt"), save(tmp_path / "a.parquet", frame))
    np.testing.assert_allclose(result["output"], model.predict(frame[FEATURES]), rtol=1e-5)


def test_a_classifier(tmp_path):
    frame = people(60).fillna(0).assign(income=1.5, label=lambda it: np.where(it.age > 50, "old", "young"))
    joblib.dump(model := LogisticRegression(max_iter=500).fit(frame[FEATURES], frame.label), tmp_path / "model.joblib")
    artifact = compile_saved(tmp_path / "model.joblib")
    result = predicted(artifact, save(tmp_path / "a.parquet", frame), "--keep=label", says="named 'input_label'")
    assert json.loads(result.schema.field("probabilities").metadata[b"classes"]) == ["old", "young"]
    assert result["label"].to_pylist() == list(model.predict(frame[FEATURES])) == result["input_label"].to_pylist()
    np.testing.assert_allclose(result["probabilities"].to_pylist(), model.predict_proba(frame[FEATURES]), atol=1e-5)
    frame.loc[41, "score"] = None
    assert "row 42: the model cannot run on this row" in refused(artifact, save(tmp_path / "a.parquet", frame))


def test_fixed_batches_are_full_across_files(tmp_path, monkeypatch):
    net, calls, real = Net(), [], Model._run_entry
    x, k = net.input(4, 3, name="x"), net.input(4, name="k", dtype="int32")
    artifact = network(net.model(net.Relu(x), net.Neg(k)))
    rows = np.random.default_rng(0).normal(size=(11, 3))
    for name, part in zip("abc", np.split(np.arange(11), [3, 9]), strict=True):
        save(tmp_path / f"{name}.parquet", {"k": part + 1000, **dict(zip("uvw", rows[part].T, strict=True))})
    monkeypatch.setattr(Model, "_run_entry", lambda *given: calls.append(given[2]["k"] - 1000) or real(*given))
    relu, negated = predicted(artifact, tmp_path).columns
    assert [k.tolist() for k in calls] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 10]]
    assert negated.to_pylist() == list(range(-1000, -1011, -1))
    assert relu.to_pylist() == np.maximum(rows, 0).astype("f4").tolist()
    assert "no column for input 'k'" in refused(artifact, save(tmp_path / "bad", {"x": [[1, 2, 3]], "label": [1]}))
    for bad, message in ((None, "is missing a value"), (1.5, "holds 1.5"), (2**31, "int32 input cannot hold")):
        path = save(tmp_path / "bad", {"k": [1, bad], "x": [[1, 2, 3]] * 2})
        assert "row 2: column 'k'" in (said := refused(artifact, path)) and message in said


def test_a_finite_number_never_rounds_to_infinity(tmp_path):
    net = Net()
    artifact = network(net.model(net.Neg(net.input(4, name="x"))))
    largest = float(np.finfo("f4").max)
    path = save(tmp_path / "edge.parquet", {"x": [3.4028235e38, -np.inf, 1e-60]})
    assert predicted(artifact, path).column(0).to_pylist() == [-largest, np.inf, 0]
    (text := tmp_path / "bad.csv").write_text("x\n1\n-1e39\n")
    for path in (text, save(tmp_path / "bad.parquet", {"x": [1, -1e39]})):
        assert "column 'x' holds -1e+39, which the model's float32 input cannot hold" in refused(artifact, path)


def test_images_nested_or_flat(compiled, tmp_path):
    images = np.random.default_rng(0).normal(size=(5, 3, 12, 12)).astype("f4")
    expected = Model(compiled.artifact).run(images)
    for column in (images.tolist(), list(images.reshape(5, -1)), pa.FixedShapeTensorArray.from_numpy_ndarray(images)):
        result = predicted(compiled.artifact, save(tmp_path / "a.parquet", {"image": column}))
        for actual, wanted in zip(result.columns, expected, strict=True):
            np.testing.assert_allclose(actual.to_pylist(), wanted, rtol=1e-5)
    channels_last = pa.FixedShapeTensorArray.from_numpy_ndarray(np.zeros((1, 12, 12, 3)))
    assert "the shape [3, 12, 12]" in refused(compiled.artifact, save(tmp_path / "a.parquet", {"image": channels_last}))
    assert "list of 431, too short" in refused(compiled.artifact, save(tmp_path / "a.parquet", {"image": [[0] * 431]}))


@cache
def echo(steps):
    """Gives back what it was fed."""
    net = Net()
    shapes = {"ids": ("batch", steps), "attention_mask": ("batch", steps), "lengths": ("batch",)}
    inputs = (net.input(*shape, name=name, dtype="int64") for name, shape in shapes.items())
    return network(net.model(*(net.Abs(x) for x in inputs)))


def test_ragged_lists_are_padded_with_lengths_and_masks(tmp_path):
    ids = [[5, 2**62 + 1], [], [1, 2, 3]]
    pd.DataFrame({"ids": ids}).to_csv(tmp_path / "a.csv")
    for path in (save(tmp_path / "a.parquet", {"ids": ids}), tmp_path / "a.csv"):
        padded, mask, lengths = predicted(echo(3), path).to_pydict().values()
        assert padded == [[5, 2**62 + 1, 0], [0, 0, 0], [1, 2, 3]] and lengths == [2, 0, 3]
        assert mask == [[1, 1, 0], [0, 0, 0], [1, 1, 1]]
    path = save(tmp_path / "b.parquet", {"words": ids, "lengths": [7, 8, 9]})
    assert predicted(echo(3), path).columns[2].to_pylist() == [7, 8, 9]
    assert predicted(echo(3), path, "--map=ids=words", "--map=lengths=length(words)").columns[2].to_pylist() == [
        2,
        0,
        3,
    ]
    for bad, message in (([1] * 4, "holds a list of 4, too long"), (None, "is missing"), ([1, None], "is missing")):
        assert f"row 4: column 'ids' {message}" in refused(echo(3), save(tmp_path / "c", {"ids": [*ids, bad]}))


def test_a_stored_mask_or_length_under_another_name_is_not_passed_over(tmp_path):
    path = save(tmp_path / "a", {"ids": [[5, 0, 0]], "mask": [[1, 0, 0]], "seq_len": [1], "petal_length": [9]})
    assert "--map attention_mask=mask or --map 'attention_mask=mask(ids)'" in refused(echo(3), path)
    assert "--map lengths=seq_len or" in refused(echo(3), path, "--map=attention_mask=mask")
    _, mask, lengths = predicted(echo(3), path, "--map=attention_mask=mask", "--map=lengths=length(ids)").columns
    assert (mask.to_pylist(), lengths.to_pylist()) == ([[1, 0, 0]], [3])


def test_a_free_length_is_each_rows_own(tmp_path):
    padded, mask, lengths = predicted(echo("steps"), save(tmp_path / "a", {"ids": [[5, 6], [], [7], [8, 9]]})).columns
    assert padded.to_pylist() == [[5, 6], [0], [7], [8, 9]] and mask.to_pylist() == [[1, 1], [0], [1], [1, 1]]
    assert lengths.to_pylist() == [2, 0, 1, 2]
    uneven = save(tmp_path / "a", {"ids": [[5], [5, 6]], "attention_mask": [[1], [1]]})
    assert "row 2: column 'attention_mask' has 1 along 'steps'" in refused(echo("steps"), uneven)


def test_an_answer_does_not_depend_on_the_neighbours_lengths(tmp_path):
    random, model = np.random.default_rng(0), transformer()  # it has no mask, so any padding would show
    ids = [random.integers(0, 10, n) for n in random.integers(1, 6, 20)]
    (result,) = predicted(artifact := network(model), save(tmp_path / "a", {"ids": ids})).columns
    for actual, row in zip(result.to_pylist(), ids, strict=True):
        np.testing.assert_allclose(actual, reference(model, {"ids": row[None]})[0][0], atol=1e-4)
    assert "row 2: the model cannot run" in refused(artifact, save(tmp_path / "a", {"ids": [[1], [10], [2]]}))


def test_rows_that_interact_run_alone(tmp_path):
    def centred(rows):
        x = (net := Net()).input(rows, 2, name="x")
        return network(net.model(net.Sub(x, net.ReduceMean(x)), net.ReduceSum(x, keepdims=0)))

    path = save(tmp_path / "a", {"x": [[1, 3], [10, 30], None, [4]]})
    differences, sums = predicted(centred("batch"), path, says="one row at a time").columns
    np.testing.assert_array_equal(differences.to_pylist(), [[-1, 1], [-10, 10], [np.nan] * 2, [2, -2]])
    np.testing.assert_array_equal(sums, [4, 40, np.nan, 4])
    padded, sums = predicted(centred(4), path, says="as a batch of 4 copies").columns
    np.testing.assert_array_equal(padded.to_pylist(), differences.to_pylist())
    np.testing.assert_array_equal(sums, [16, 160, np.nan, 16])
    net = Net()
    uneven = network(net.model(net.MatMul(net.input(4, 2), net.input(2, 3))))
    assert "first dimension does not count rows" in refused(uneven, path)
    net = Net()
    total = network(net.model(net.ReduceSum(net.input(4, 2))))
    assert "Compile it with a first dimension of 1" in refused(total, path)


@pytest.mark.parametrize("rows", ["batch", 3])
def test_a_missing_value_is_never_filled_from_another_row(rows, tmp_path):
    x = (net := Net()).input(rows, 2, name="x")
    known = net.Where(net.IsNaN(x), 0.0, x)
    filled = net.Where(net.IsNaN(x), net.ReduceMax(known, np.array([0]), name="fill"), x)
    path = save(tmp_path / "a", {"x": [[7, 8], [None, 1], [9, None], [5, 6]]})
    (result,) = predicted(network(net.model(filled)), path, says="Layer 'fill' (ReduceMax) may depend").columns
    assert result.to_pylist() == [[7, 8], [0, 1], [9, 0], [5, 6]]


@settings(max_examples=50)
@given(st.lists(st.lists(st.lists(st.integers(1, 9), max_size=3), max_size=4), min_size=2, max_size=6))
def test_nested_padding(rows):
    expected = np.zeros((len(rows), 4, 3), int)
    for i, row in enumerate(rows):
        for j, step in enumerate(row):
            expected[i, j, : len(step)] = step
    ragged = Ragged.of(pa.array(rows, pa.list_(pa.list_(pa.int64()))).slice(1))
    np.testing.assert_array_equal(ragged.padded([4, 3]), expected[1:])
    assert ragged.extents().tolist() == [[len(row), max(map(len, row), default=0)] for row in rows[1:]]


def test_it_loads_neither_the_compiler_nor_a_framework(tmp_path):
    people(5).to_parquet(tmp_path / "a.parquet")
    people(5).to_csv(tmp_path / "b.csv")
    code = "import sys; from compiler.cli import main; main(sys.argv[1:], standalone_mode=False); print(*sys.modules)"
    loaded = set(python(code, "predict", forest(), tmp_path, "-o", tmp_path / "out", "--workers=1").split())
    assert pq.read_table(tmp_path / "out").num_rows == 10 and "pyarrow" in loaded
    assert not loaded & {"tvm", "onnx", "onnxruntime", "xgboost", "sklearn", "torch", "pandas", "compiler.pipeline"}
    assert not {"pyarrow", "numpy"} & set(python(code, "predict", "--help").split())


def test_the_missing_extra_is_named(tmp_path):
    env = library_that("raise ImportError", tmp_path / "stand-in", "pyarrow")
    done = neo("predict", forest(), tmp_path, "-o", tmp_path / "out", env=env)
    assert done.returncode == 3 and "pip install 'neo-compile[predict]'" in done.stderr
