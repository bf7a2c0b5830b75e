"""For the same table, `Model.run`, `predict` and `serve` all give the source library's answer."""

import csv
import io
import json

import joblib
import lightgbm
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xgboost
from sklearn import ensemble, linear_model
from sklearn import preprocessing as pre
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline

from compiler import pipeline
from compiler.request.job import Job
from compiler.runtime import Model, ModelError
from frames import churn_labels, churn_score, customers, library_answers, same_answers
from predictions import predicted, refused
from servers import CSV, serving

pytestmark = pytest.mark.filterwarnings("ignore")
TEXT, NUMBERS = ["plan", "city"], ["price", "signed up"]
QUIET = {"n_estimators": 12, "n_jobs": 1}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A server, and the folder that it serves."""
    folder = tmp_path_factory.mktemp("served")
    with serving(folder) as server:
        yield server, folder


@pytest.fixture
def build(served, tmp_path):
    def compile_model(model, save=joblib.dump, name="model.joblib", **options):
        save(model, tmp_path / name)
        result = pipeline.compile_job(Job.create(tmp_path / name, **options), tmp_path, lambda *progress: None)
        assert "converted from" not in result.metadata["Verification"]["Reference"]
        assert result.metadata["Rows"]["Independent"]
        return result.artifact.rename(served[1] / f"{tmp_path.name}.tar.gz")

    return compile_model


def as_records(frame):
    return [{name: None if pd.isna(cell) else cell for name, cell in row.items()} for row in frame.to_dict("records")]


def widened(frame):
    """Text cannot say that a column is float32."""
    return frame.astype({name: "f8" for name, dtype in frame.dtypes.items() if dtype == "f4"})


def check_routes(artifact, frame, answers, server, folder):
    """`answers` gives the library's outputs for a frame."""
    model, name = Model(artifact), artifact.name.removesuffix(".tar.gz")
    shuffled = frame[list(reversed(frame.columns))].assign(id=range(len(frame)))
    expected = answers(frame)
    same_answers(model.run(shuffled), expected)
    same_answers(model.run(pa.Table.from_pandas(shuffled)), expected)
    same_answers(model.run(dict(shuffled.items())), expected)
    same_answers(model.run(shuffled[:5]), [y[:5] for y in expected])
    shuffled.to_parquet(folder / "rows.parquet")
    same_answers([column.to_pylist() for column in predicted(artifact, folder / "rows.parquet").columns], expected)

    shuffled = widened(shuffled)
    expected = answers(widened(frame))
    same_answers(model.run(as_records(shuffled)[0]), [y[:1] for y in expected])
    shuffled.to_csv(folder / "rows.csv", index=False)
    same_answers([column.to_pylist() for column in predicted(artifact, folder / "rows.csv").columns], expected)
    bodies = {"records": as_records(shuffled), "header": shuffled.to_csv(index=False)}
    bodies["no header"] = widened(frame).to_csv(index=False, header=False)
    for form, body in bodies.items():
        reply = server.invoke(name, body, CSV if form != "records" else "application/json", Accept="application/json")
        assert reply.status == 200, reply.body
        found = json.loads(reply.body)
        same_answers(list(found.values()) if isinstance(found, dict) else [found], expected)


def random_pipeline(random):
    def pick(*choices):
        return choices[random.integers(len(choices))]

    def numeric():
        scaler = pick(
            pre.StandardScaler(), pre.MinMaxScaler(), pre.RobustScaler(), pre.KBinsDiscretizer(4), "passthrough"
        )
        return make_pipeline(SimpleImputer(strategy=pick("mean", "median"), add_indicator=pick(True, False)), scaler)

    encoder = pick(
        pre.OneHotEncoder(handle_unknown="ignore", sparse_output=pick(True, False)),
        pre.OneHotEncoder(handle_unknown="infrequent_if_exist", max_categories=4),
        pre.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1, encoded_missing_value=-2),
        pre.TargetEncoder(),
    )
    imputer = pick(
        SimpleImputer(strategy="most_frequent"), SimpleImputer(strategy="constant", fill_value="?"), "passthrough"
    )
    columns = make_column_transformer(
        (make_pipeline(imputer, encoder), TEXT),
        (pre.OneHotEncoder(handle_unknown="ignore"), ["store", "auto_pay"]),
        (numeric(), NUMBERS),
        (numeric(), ["usage"]),
        sparse_threshold=pick(0, 1),
    )
    last = pick(
        xgboost.XGBClassifier(**QUIET),
        lightgbm.LGBMClassifier(**QUIET, verbose=-1),
        ensemble.RandomForestClassifier(6, max_depth=6),
        CalibratedClassifierCV(lightgbm.LGBMClassifier(**QUIET, verbose=-1), cv=2),
        linear_model.LogisticRegression(max_iter=20),
    )
    return make_pipeline(columns, last)


@pytest.mark.parametrize("number", range(6))
def test_random_pipelines(number, seed, build, served, tmp_path):
    random = np.random.default_rng([seed, number])
    model = random_pipeline(random)
    model.set_params(**{key: 0 for key in model.get_params() if key.endswith("random_state")})
    training = customers(600, number, missing=True)
    classes = (
        range(2 + number % 2)
        if isinstance(model[-1], xgboost.XGBClassifier)
        else ["a, b", 'the "c"', "é"][: 2 + number % 2]
    )
    model.fit(training, churn_labels(training, classes))
    frame = customers(400, 100 + number, missing=True, unseen=True)
    check_routes(build(model), frame, lambda table: library_answers(model, table), served[0], tmp_path)


@pytest.mark.parametrize("fill", ["missing", 0, None, "most frequent"])
def test_numbers_and_text_that_share_an_imputer(fill, build, served, tmp_path):
    """The fill value is then a category of another kind than some columns' own."""
    imputer = SimpleImputer(strategy="most_frequent" if fill == "most frequent" else "constant", fill_value=fill)
    encoding = make_pipeline(imputer, pre.OneHotEncoder(handle_unknown="ignore"))
    columns = make_column_transformer((encoding, ["city", "store", "auto_pay", "price"]))
    training = customers(600, 0)
    model = make_pipeline(columns, linear_model.LogisticRegression(max_iter=20)).fit(training, churn_labels(training))
    frame = customers(200, 1, unseen=True)
    check_routes(build(model), frame, lambda table: library_answers(model, table), served[0], tmp_path)


@pytest.mark.parametrize(
    "values",
    [["a ", " ", "a"], [2**53, 2**53 + 1, 2**60 + 1], [0.1, 0.2, 0.3], [0.1, 0.2, 1.5], ["1", "1.0", "01"]],
    ids=str,
)
@pytest.mark.parametrize("library", ["scikit-learn", "lightgbm"])
def test_categories_that_are_easily_confused(values, library, build, served, tmp_path):
    positions = np.random.default_rng(0).integers(0, 3, 300)
    frame = pd.DataFrame({"kind": np.array(values)[positions], "size": np.arange(300) % 7 + 0.5})
    model = make_pipeline(make_column_transformer((pre.OneHotEncoder(), ["kind"])), linear_model.Ridge())
    if library == "lightgbm":
        model, frame = lightgbm.LGBMRegressor(**QUIET, verbose=-1), frame.astype({"kind": "category"})
    model.fit(frame, positions**2)
    check_routes(build(model), frame, lambda table: [model.predict(table)], served[0], tmp_path)


def test_an_empty_category_is_refused_only_where_it_could_be_a_missing_value(build, served, tmp_path):
    frame = pd.DataFrame({"kind": ["a", "", np.nan] * 20, "size": 1.5})
    model = make_pipeline(make_column_transformer((pre.OneHotEncoder(), ["kind"])), linear_model.Ridge())
    artifact = build(model.fit(frame, [0, 1, 5] * 20))
    frame.to_parquet(tmp_path / "rows.parquet")
    same_answers(Model(artifact).run(frame), [model.predict(frame)])
    same_answers(predicted(artifact, tmp_path / "rows.parquet").columns, [model.predict(frame)])
    frame.to_csv(tmp_path / "rows.csv", index=False)
    assert "row 2 (line 3): column 'kind' is empty, which in CSV may be" in refused(artifact, tmp_path / "rows.csv")
    reply = served[0].invoke(artifact.name.removesuffix(".tar.gz"), frame.to_csv(index=False), CSV)
    assert reply.status == 400 and b"Line 3: column 'kind' is empty" in reply.body


def categorical(frame):
    return frame.drop(columns="note").astype({"plan": "category", "city": "category", "store": "category"})


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_a_booster_takes_categories_by_value(library, build, served, tmp_path):
    training = categorical(customers(800, 0, missing=True))
    if library == "xgboost":
        model = xgboost.XGBRegressor(**QUIET, enable_categorical=True)
    else:
        model = lightgbm.LGBMRegressor(**QUIET, verbose=-1, min_data_per_group=5)
    artifact = build(model.fit(training, churn_score(training)))
    frame = categorical(customers(400, 1, missing=True, unseen=library == "lightgbm").query("store != 3"))
    check_routes(artifact, frame, lambda table: [model.predict(table)], served[0], tmp_path)

    codes = training.apply(
        lambda column: column.cat.codes.replace(-1, np.nan) if column.dtype == "category" else column
    )
    same_answers(Model(artifact).run(codes.to_numpy("f8")), [model.predict(training)])
    same_answers(Model(artifact).run(training.to_numpy()), [model.predict(training)])
    with pytest.raises(ModelError, match=r"column 'plan' .* not their codes"):
        Model(artifact).run(codes)


@pytest.mark.parametrize(
    "model",
    [
        ensemble.HistGradientBoostingClassifier(max_iter=8),
        CalibratedClassifierCV(lightgbm.LGBMClassifier(**QUIET, verbose=-1, min_data_per_group=5), cv=2),
    ],
    ids=["histograms", "lightgbm"],
)
def test_pandas_categories_inside_scikit_learn(model, build, served, tmp_path):
    training = categorical(customers(800, 0, missing=True))
    artifact = build(model.fit(training, churn_labels(training)))
    frame = categorical(customers(400, 1, missing=True, unseen=True))
    check_routes(artifact, frame, lambda table: library_answers(model, table), served[0], tmp_path)


def test_an_onnx_export_with_text_inputs(build, served, tmp_path):
    from skl2onnx import to_onnx

    def narrow(frame):
        return frame[["plan", "price", "city"]].rename(columns={"price": "list price"}).astype({"list price": "f4"})

    training = customers(400, 0)
    columns = make_column_transformer((pre.OneHotEncoder(handle_unknown="ignore"), [0, 2]), (pre.StandardScaler(), [1]))
    model = make_pipeline(columns, linear_model.LogisticRegression()).fit(narrow(training), churn_labels(training))
    exported = to_onnx(model, narrow(training)[:1].astype({"plan": object, "city": object}))
    artifact = build(exported, lambda graph, path: path.write_bytes(graph.SerializeToString()), "model.onnx")
    frame = narrow(customers(200, 1, unseen=True))
    check_routes(artifact, frame, lambda table: library_answers(model, table), served[0], tmp_path)


def test_an_ordered_category_is_found_among_lightgbms_numbers(build):
    frame = customers(600, 0)[["auto_pay", "plan", "store", "city"]].astype({"city": "category"})
    frame["plan"] = pd.Categorical(frame.plan, ordered=True)
    model = lightgbm.LGBMRegressor(**QUIET, verbose=-1).fit(frame, churn_score(customers(600, 0)))
    same_answers(Model(build(model)).run(frame), [model.predict(frame)])


def test_lightgbm_lists_with_no_evident_column_are_refused_until_named(build):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"count": random.integers(0, 3, 300), "size": pd.Categorical(random.choice([8, 6, 7], 300), ordered=True)}
    )
    model = lightgbm.LGBMRegressor(**QUIET, verbose=-1).fit(frame, frame["count"] + frame["size"].astype(int) % 7)
    with pytest.raises(ModelError, match="category_columns"):
        Model(build(model)).run(frame)


def test_named_category_columns(build):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"count": random.integers(0, 3, 300), "size": pd.Categorical(random.choice([8, 6, 7], 300), ordered=True)}
    )
    model = lightgbm.LGBMRegressor(**QUIET, verbose=-1).fit(frame, frame["count"] + frame["size"].astype(int) % 7)
    artifact = build(model, compiler_options={"category_columns": ["size"]})
    same_answers(Model(artifact).run(frame), [model.predict(frame)])


def test_xgboosts_categories_beyond_ascii_and_unseen(build, tmp_path):
    cities = ["Köln", "München", "Nürnberg", "Zürich"]
    frame = pd.DataFrame({"city": pd.Categorical(cities * 20), "x": np.arange(80.0)})
    model = xgboost.XGBRegressor(**QUIET, enable_categorical=True).fit(frame, frame.city.cat.codes * 3.0)
    artifact = build(model)
    same_answers(Model(artifact).run(frame.astype({"city": "str"})[::-1]), [model.predict(frame)[::-1]])
    with pytest.raises(ModelError, match="Row 2: column 'city' holds 'Bern'"):
        Model(artifact).run({"city": ["Köln", "Bern"], "x": [1, 2]})
    (tmp_path / "rows.csv").write_text("city,x\nKöln,1\nBern,2\n")
    assert "row 2 (line 3): column 'city' holds 'Bern'" in refused(artifact, tmp_path / "rows.csv")


@pytest.fixture
def churn(build):
    training = customers(300, 0)
    text = make_pipeline(SimpleImputer(strategy="most_frequent"), pre.OneHotEncoder(handle_unknown="ignore"))
    columns = make_column_transformer((text, ["plan"]), ("passthrough", ["store", "auto_pay"]))
    model = make_pipeline(columns, linear_model.LogisticRegression())
    return model, build(model.fit(training, churn_labels(training, ["gone, for good", "here"])))


def test_columns_of_every_kind(churn, served, tmp_path):
    model, artifact = churn
    ours, frame = Model(artifact), customers(3000, 1)
    expected = library_answers(model, frame)
    needed = frame[["auto_pay", "plan", "store"]]
    odd = frame.assign(price=pd.Timestamp(0), note=[[1, 2]] * len(frame)).astype(
        {"store": "Int16", "auto_pay": "boolean"}
    )
    for table in (
        needed,
        odd,
        needed.astype({"plan": "category"}),
        needed.astype({"plan": object}),
        needed.convert_dtypes(dtype_backend="pyarrow"),
    ):
        same_answers(ours.run(table), expected)
        same_answers(ours.run(table[:3]), [y[:3] for y in expected])
        same_answers(ours.run(pa.Table.from_pandas(table)), expected)
        table.to_parquet(tmp_path / "rows.parquet")
        assert predicted(artifact, tmp_path / "rows.parquet")["label"].to_pylist() == expected[0].tolist()
    assert [y.shape for y in ours.run(needed[:0])] == [(0,), (0, 2)]

    with_none = frame.assign(plan=pd.Series([None, np.nan, "plus"] * 1000, dtype=object))  # only NaN is imputed
    same_answers(ours.run(with_none), library_answers(model, with_none))
    same_answers(ours.run(with_none[:3]), library_answers(model, with_none[:3]))

    with pytest.raises(ModelError, match="lacks the column 'store'"):
        ours.run(needed.drop(columns="store"))
    with pytest.raises(ModelError, match="Row 1: column 'store' holds 'big', which is not a number"):
        ours.run(needed.assign(store="big"))
    name = artifact.name.removesuffix(".tar.gz")
    assert b"lacks the column 'store'" in served[0].invoke(name, "plan,auto_pay\nplus,true", CSV).body

    reply = served[0].invoke(name, needed[:50].to_csv(index=False), CSV)
    assert [row[0] for row in csv.reader(io.StringIO(reply.body.decode()))] == expected[0][:50].tolist()
    assert json.loads(reply.headers["x-neo-classes"]) == ["gone, for good", "here"]
    reply = served[0].invoke(name, {"instances": widened(frame)[:50].to_numpy().tolist()})
    assert [row["label"] for row in json.loads(reply.body)["predictions"]] == expected[0][:50].tolist()


def test_an_array_holds_codes_and_gets_positions(churn):
    model, artifact = churn
    ours, frame = Model(artifact), customers(50, 1)
    (record,) = ours.metadata["Model"]["Inputs"][0]["categories"]
    assert record["values"] == sorted(set(frame.plan))
    rows = frame.assign(plan=frame.plan.map(record["values"].index), city=0, note=0).to_numpy("f8")
    labels, probabilities = library_answers(model, frame)
    same_answers(ours.run(rows), [np.searchsorted(model.classes_, labels), probabilities])


def test_a_pickled_classifier_lists_its_classes(build):
    frame = customers(200, 0)
    model = lightgbm.LGBMClassifier(**QUIET, verbose=-1).fit(frame[NUMBERS], churn_labels(frame))
    (output,) = Model(build(model)).metadata["Model"]["Outputs"]
    assert output["classes"] == ["left", "stayed"]
