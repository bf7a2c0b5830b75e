import pickle

import joblib
import lightgbm
import numpy as np
import pytest
import skops.io
import xgboost
from sklearn import compose, decomposition, ensemble, linear_model, neighbors, preprocessing
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline

import estimators
from compiler.errors import InputError
from compiler.runtime import ModelError
from graphs import assert_close, compile_file, convert_file

pytestmark = pytest.mark.filterwarnings("ignore")
X = estimators.rows(120, 0)


def saved(folder, model, name="model.joblib", **options):
    joblib.dump(model, folder / name, **options)
    return folder / name


@pytest.mark.parametrize("name", list(filter(estimators.is_available, estimators.MODELS)))
def test_estimator(name, tmp_path):
    model, rows = estimators.fit(name), estimators.unseen_rows(name.split())
    expected = estimators.answers(name, model)
    ours, result = compile_file(saved(tmp_path, model))
    assert result.metadata["Verification"]["Reference"] == f"scikit-learn {estimators.sklearn.__version__}"
    assert_close(ours.run(rows), expected)
    assert_close(ours.run(rows[:1]), [y[:1] for y in expected])
    if "search" not in name and "frame" not in name:  # skops cannot save all that those hold
        skops.io.dump(model, tmp_path / "model.skops")
        assert_close(convert_file(tmp_path / "model.skops")(rows), expected)


@pytest.mark.parametrize("form", ["zlib", "gzip", "bz2", "xz", "lzma", "lz4", 0, 2, 5])
def test_compressions_and_protocols(form, tmp_path):
    model, path = estimators.fit("forest three"), tmp_path / "estimator"
    if isinstance(form, str):
        saved(tmp_path, model, path.name, compress=(form, 1))
    else:
        path.write_bytes(pickle.dumps(model, form))
    assert_close(convert_file(path)(estimators.unseen_rows()), estimators.answers("forest three", model))


def test_names_and_the_config(tmp_path):
    path = saved(tmp_path, estimators.fit("named frame text"), "model.pkl.gz")
    ours, result = compile_file(path, input_shape={"x": {"shape": [1, 5], "dtype": "double"}})
    (data,), (label, probabilities) = result.metadata["Model"].values()
    assert (data["name"], data["dtype"], data["shape"]) == ("x", "float64", [-1, 5])
    assert data["feature_names"] == estimators.NAMES
    assert label["classes"] == probabilities["classes"] == ["<mid>", "high", "low", "très"]

    unknown_zone, infinite = [[0, 9, 0, 1, 99]], [[0, np.inf, 0, 1, 3]]
    for rows, layer in ((unknown_zone, "codes"), (infinite, "randomforestclassifier")):
        with pytest.raises(ModelError, match=f"refuses a value.*{layer}"):
            ours.run(np.array(rows, "f8"))
    assert ours.run(X)[0].shape == (120,)
    with pytest.raises(InputError, match="has 4 columns in DataInputConfig, but the model takes 5"):
        compile_file(tmp_path, input_shape={"x": [1, 4]})


@pytest.mark.parametrize(
    "last", [xgboost.XGBClassifier(n_estimators=5), lightgbm.LGBMClassifier(n_estimators=5, verbose=-1)], ids=type
)
def test_a_booster_after_a_sparse_encoder(last, tmp_path):
    parts = [("codes", preprocessing.OneHotEncoder(), [3, 4])]
    encoder = compose.ColumnTransformer(parts, remainder="passthrough", sparse_threshold=1)
    model, rows = make_pipeline(encoder, last).fit(X, estimators.targets(X, ["two"])), estimators.unseen_rows()
    ours, result = compile_file(saved(tmp_path, model))
    assert result.metadata["Verification"]["Reference"].startswith("scikit-learn")
    assert_close(ours.run(rows), [model.predict(rows), model.predict_proba(rows)])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (
            make_pipeline(decomposition.FastICA(2), neighbors.RadiusNeighborsRegressor()).fit(X, X[:, 0]),
            r"FastICA \(step 'fastica'\); RadiusNeighborsRegressor",
        ),
        (TfidfVectorizer().fit(["free text"]), "TfidfVectorizer. Free text cannot be compiled"),
        (preprocessing.FunctionTransformer(np.round).fit(X), "numpy.round"),
        (ensemble.RandomForestClassifier(2).fit(X, X[:, 3:]), "several targets"),
        (make_pipeline(preprocessing.StandardScaler().fit(X), linear_model.Ridge()), "ridge.*not have been fitted"),
        ({"model": linear_model.Ridge()}, "holds a dict, not an estimator"),
    ],
)
def test_refusals_name_the_cause(model, message, tmp_path):
    with pytest.raises(InputError, match=message):
        compile_file(saved(tmp_path, model))


@pytest.mark.parametrize("content", [b"CBM1" + bytes(40), b"\x80\x04\x8c\rcatboost.core\x8c\x08CatBoost\x93."])
@pytest.mark.parametrize("name", ["model.cbm", "model.pkl"])
def test_catboost_is_pointed_to_its_onnx_export(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=r"CatBoost model.*format='onnx'"):
        compile_file(tmp_path / name)
