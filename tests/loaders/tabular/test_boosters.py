"""XGBoost and LightGBM, against the real libraries."""

import json
import pickle

import joblib
import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost

import estimators
from commands import neo, pack
from compiler.errors import InputError
from compiler.request.compiler_options import read_options
from compiler.runtime import Model, ModelError
from graphs import assert_close, compile_file, convert_file

pytestmark = pytest.mark.filterwarnings("ignore")
X, ROWS = estimators.rows(300, 0, ["nan"]), estimators.unseen_rows(["nan", "unknown"])
AWKWARD = [0.0, -0.0, np.nan, np.inf, -np.inf, 1e-45, -1e-45, 1e-35, -1e-35, -0.5, -1, 0.5, 1.99, 2**24, 3e38]


def labels(kind):
    y = estimators.targets(X, [kind])
    return (y + 1) // 5 if kind == "three" else y


def train(settings, kind="", rounds=4, x=X, **matrix):
    data = xgboost.DMatrix(x, labels(kind), enable_categorical=True, **matrix)
    if settings.get("objective") == "survival:aft":
        data.set_info(label_lower_bound=labels(kind), label_upper_bound=labels(kind))
    return xgboost.train({"nthread": 1, "max_depth": 4, **settings}, data, rounds)


def awkward_rows(random, thresholds, count=700, dtype="f4"):
    """On thresholds, next to them, and at the values that libraries treat specially."""
    rows = random.choice(np.asarray(thresholds, "f8"), (count, 5)).astype(dtype)
    rows = np.nextafter(rows, rows + random.integers(-1, 2, rows.shape).astype(dtype))
    rows = np.where(random.random(rows.shape) < 0.4, random.choice(ROWS, count), rows)
    return np.where(random.random(rows.shape) < 0.15, random.choice(AWKWARD, rows.shape), rows).astype(dtype)


PLAIN = ["reg:squarederror", "reg:squaredlogerror", "reg:pseudohubererror", "reg:absoluteerror", "count:poisson"]
SETTINGS = [
    *(({"objective": name, "base_score": 1.7}, "positive") for name in [*PLAIN, "reg:gamma", "reg:tweedie"]),
    *(({"objective": f"survival:{name}", "base_score": 1.7}, "positive") for name in ("cox", "aft")),
    *(({"objective": f"binary:{name}", "base_score": 0.3}, "two") for name in ("logistic", "logitraw", "hinge")),
    *(({"objective": f"rank:{name}", "base_score": 0.3}, "two") for name in ("pairwise", "ndcg", "map")),
    *(({"objective": f"multi:{name}", "num_class": 3}, "three") for name in ("softprob", "softmax")),
    ({"objective": "reg:logistic"}, "two"),
    ({"objective": "reg:quantileerror", "quantile_alpha": [0.2, 0.9]}, ""),
    ({"objective": "binary:logistic"}, "flags"),
    ({"multi_strategy": "multi_output_tree"}, "pair"),
    ({"multi_strategy": "multi_output_tree", "objective": "multi:softprob", "num_class": 3}, "three"),
    ({"booster": "dart", "rate_drop": 0.5, "objective": "multi:softprob", "num_class": 3}, "three"),
    ({"num_parallel_tree": 3, "subsample": 0.6, "objective": "multi:softprob", "num_class": 3}, "three"),
    ({"booster": "gblinear", "objective": "multi:softprob", "num_class": 3}, "three"),
    ({"booster": "gblinear"}, "pair"),
    ({"booster": "gblinear", "objective": "count:poisson"}, "positive"),
    ({"tree_method": "exact", "gamma": 3}, ""),
]


@pytest.mark.parametrize(
    ("settings", "kind"), SETTINGS, ids=lambda x: "-".join(map(str, x.values())) if x and not isinstance(x, str) else x
)
def test_objectives_and_boosters(settings, kind, tmp_path):
    (booster := train(settings, kind)).save_model(tmp_path / "model.ubj")
    assert_close(convert_file(tmp_path / "model.ubj")(ROWS), [booster.predict(xgboost.DMatrix(ROWS))])


@pytest.mark.parametrize(("depth", "categories"), [(3, False), (9, False), (6, True)])
def test_xgboost_takes_the_same_branches(seed, depth, categories, tmp_path):
    settings = {"max_depth": depth, "min_child_weight": 0, "subsample": 0.7, "seed": seed, "max_cat_to_onehot": 4}
    booster = train(settings, rounds=12, feature_types=list("qqqcc") if categories else None)
    booster.save_model(tmp_path / "model.json")
    trees = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]["trees"]
    rows = awkward_rows(np.random.default_rng(seed), [t for tree in trees for t in tree["split_conditions"]])
    np.testing.assert_array_equal(compile_file(tmp_path)[0].run(rows)[0], booster.inplace_predict(rows), strict=True)


@pytest.mark.parametrize(
    ("settings", "dtype"),
    [({}, "f8"), ({"zero_as_missing": True}, "f4"), ({"use_missing": False}, "f4"), ({"categorical": [3, 4]}, "f4")],
    ids=str,
)
def test_lightgbm_takes_the_same_branches(seed, settings, dtype, tmp_path):
    data = lightgbm.Dataset(X, labels(""), categorical_feature=settings.get("categorical", "auto"))
    loose = {"min_data_in_leaf": 2, "min_data_per_group": 2, "cat_smooth": 0, "max_cat_to_onehot": 3}
    booster = lightgbm.train(
        {"verbose": -1, "seed": seed, "subsample": 0.7, "subsample_freq": 1, **loose, **settings}, data, 8
    )
    booster.save_model(tmp_path / "model.txt")
    thresholds = pd.to_numeric(booster.trees_to_dataframe()["threshold"], errors="coerce").dropna()
    rows = awkward_rows(np.random.default_rng(seed), thresholds, dtype=dtype)
    ours = compile_file(tmp_path, input_shape={"data": {"shape": [1, 5], "dtype": rows.dtype.name}})[0]
    np.testing.assert_array_equal(ours.run(rows)[0], booster.predict(rows), strict=True)


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        *(({"objective": name, "sigmoid": 0.7}, "two") for name in ("binary", "cross_entropy", "cross_entropy_lambda")),
        *(({"objective": name, "num_class": 3, "sigmoid": 0.7}, "three") for name in ("multiclass", "multiclassova")),
        *(({"objective": name}, "positive") for name in ("poisson", "tweedie", "quantile", "mape")),
        ({"reg_sqrt": True}, ""),
        ({"boosting": "dart"}, ""),
        ({"boosting": "rf", "subsample": 0.5, "subsample_freq": 1, "objective": "multiclass", "num_class": 3}, "three"),
        ({"min_data_in_leaf": 1000}, ""),
    ],
    ids=str,
)
def test_lightgbm_objectives(settings, kind, tmp_path):
    booster = lightgbm.train({"verbose": -1, **settings}, lightgbm.Dataset(X, labels(kind)), 4)
    (tmp_path / "model").write_text(booster.model_to_string(), "utf-8-sig", newline="\r\n")
    assert_close(convert_file(tmp_path / "model")(ROWS), [booster.predict(ROWS)])


def test_a_pickled_lightgbm_booster_stops_at_its_best_iteration(tmp_path):
    booster = lightgbm.train({"verbose": -1}, lightgbm.Dataset(X, labels("")), 6)
    booster.best_iteration = 2
    (tmp_path / "model.pkl").write_bytes(pickle.dumps(booster))
    assert_close(compile_file(tmp_path)[0].run(ROWS), [booster.predict(ROWS, num_iteration=2)])


def test_best_iteration(tmp_path):
    wrapper = xgboost.XGBRegressor(n_estimators=50, learning_rate=1, early_stopping_rounds=3, num_parallel_tree=2)
    wrapper.fit(X[:200], labels("")[:200], eval_set=[(X[200:], labels("")[200:])], verbose=False)
    best, every = wrapper.predict(ROWS), wrapper.get_booster().inplace_predict(ROWS)
    assert not np.allclose(best, every)
    wrapper.save_model(tmp_path / "model.json")
    ours, result = compile_file(tmp_path)
    assert_close(ours.run(ROWS), [every])
    assert '{"best_iteration": true}' in result.notes[0]
    assert_close(convert_file(tmp_path / "model.json", options=read_options({"best_iteration": True}))(ROWS), [best])
    joblib.dump(wrapper, tmp_path / "model.joblib", compress=3)
    assert_close(convert_file(tmp_path / "model.joblib")(ROWS), [best])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_editors_save_it(encoding, tmp_path):
    booster = train({})
    (tmp_path / "model").write_text(
        json.dumps(json.loads(booster.save_raw("json")), indent=2), encoding, newline="\r\n"
    )
    assert_close(convert_file(tmp_path / "model")(ROWS), [booster.inplace_predict(ROWS)])


def test_a_sagemaker_archive(tmp_path):
    booster, other = train({}, x=pd.DataFrame(X, columns=estimators.NAMES)), train({}, rounds=1)
    files = {"xgboost-model-1": pickle.dumps(other), "xgboost-model-0": pickle.dumps(booster), "code/train.py": b""}
    done = neo("compile", pack(tmp_path / "model.tar.gz", files), "--input-shape", "{'data':[1,5]}", "-o", tmp_path)
    ours = Model(done.stdout.strip())
    assert_close(ours.run({"data": ROWS}), [booster.inplace_predict(ROWS, validate_features=False)])
    assert ours.metadata["Model"]["Inputs"][0]["feature_names"] == estimators.NAMES
    with pytest.raises(ModelError, match=r"shape \[150, 4\], but the model takes \[rows, 5\]"):
        ours.run(ROWS[:, :4])


def test_the_config_may_add_columns_but_not_drop_them(tmp_path):
    (booster := train({})).save_model(tmp_path / "model.json")
    wider = convert_file(tmp_path / "model.json", input_shape={"data": [1, 6]})
    assert_close(wider(np.pad(ROWS, ((0, 0), (0, 1)))), [booster.inplace_predict(ROWS)])
    with pytest.raises(InputError, match="has 3 columns in DataInputConfig, but the model takes 5"):
        compile_file(tmp_path, input_shape={"data": [1, 3]})


def test_refusals(tmp_path):
    linear = lightgbm.train({"verbose": -1, "linear_tree": True}, lightgbm.Dataset(X, labels("")), 2).model_to_string()
    cyclic = json.loads(train({}).save_raw("json"))
    cyclic["learner"]["gradient_booster"]["model"]["trees"][0]["left_children"][1] = 0
    for framework, content, message in [
        ("lightgbm", linear.encode(), "linear trees"),
        ("lightgbm", linear.encode()[:900], "truncated"),
        ("xgboost", ("[" + ",".join(train({}).get_dump(dump_format="json")) + "]").encode(), "save_model"),
        ("xgboost", train({}).save_raw("ubj")[:2000], "cannot load"),
        ("xgboost", b"", "empty"),
        ("xgboost", pickle.dumps(xgboost.XGBRegressor()), "fitted"),
        ("xgboost", pickle.dumps(estimators.fit("lasso")), "set the framework to sklearn"),
        ("xgboost", json.dumps(cyclic).encode(), "damaged"),
    ]:
        (tmp_path / "model").write_bytes(content)
        with pytest.raises(InputError, match=message):
            compile_file(tmp_path, framework=framework)
