"""Records the installed release of one library: `tabular_cases.py LIBRARY OUT.zip`. `record_tabular.py` runs it.

A case is named by words, of which some choose its labels, rows and options: see `estimators.py`.
"""

import io
import pickle
import re
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path

import joblib
import numpy as np
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import estimators

X = estimators.rows(120, 0, ["nan"])
ROWS = estimators.booster_rows()
THREE = {"objective": "multi:softprob", "num_class": 3}
FOREST = {"num_parallel_tree": 3, "subsample": 0.7}
DART = {"booster": "dart", "rate_drop": 0.5, "one_drop": 1}
VECTORS = {"multi_strategy": "multi_output_tree", "tree_method": "hist"}
QUANTILES = {"objective": "reg:quantileerror", "quantile_alpha": [0.4, 0.5, 0.6], "eta": 1}
EXPECTILES = {"objective": "reg:expectileerror", "expectile_alpha": [0.2, 0.5, 0.9]}

# Each of these is saved in every format.
XGBOOST_FILES = {
    "logistic two": {"objective": "binary:logistic", "base_score": 0.3},
    "logitraw two": {"objective": "binary:logitraw", "base_score": 0.3},
    "logitraw-default two": {"objective": "binary:logitraw"},
    "poisson positive": {"objective": "count:poisson", "base_score": 2.0},
    "softprob three": THREE,
    "dart three": {**DART, **THREE},
    "linear three": {"booster": "gblinear", **THREE},
    "pruned": {"tree_method": "exact", "gamma": 3},
    "targets pair 1.6": {},
    "categories 1.6": {"tree_method": "hist", "max_cat_to_onehot": 4},
    "vectors pair 2.0": VECTORS,
    "quantiles 2.0": QUANTILES,
    "plain best": {},
    "logistic two best": {"objective": "binary:logistic"},
    "forest best": FOREST,
    "forest-unsampled best": {"num_parallel_tree": 3, "colsample_bytree": 0.6},
    "forest three best": {**FOREST, **THREE},
    "dart-forest best": {**DART, **FOREST},
}
# These take the formats in turn.
XGBOOST_SETTINGS = {
    "softmax three": {"objective": "multi:softmax", "num_class": 3},
    "logistic-rare two 1.3": {
        "objective": "binary:logistic",
        "base_score": 1e-8,
        "min_child_weight": 0,
        "lambda": 1e-6,
    },
    "logistic-regression two": {"objective": "reg:logistic"},
    "hinge two 0.80": {"objective": "binary:hinge"},
    "linear two": {"booster": "gblinear", "objective": "binary:logistic", "base_score": 0.3},
    "linear pair 1.6": {"booster": "gblinear"},
    "dart two": {**DART, "objective": "binary:logistic"},
    "gamma positive": {"objective": "reg:gamma"},
    "tweedie positive": {"objective": "reg:tweedie"},
    "poisson-rare positive 1.3": {"objective": "count:poisson", "base_score": 1e-8, "min_child_weight": 0},
    "cox positive": {"objective": "survival:cox"},
    "aft positive 1.2": {"objective": "survival:aft"},
    "pairwise two": {"objective": "rank:pairwise"},
    "ndcg two": {"objective": "rank:ndcg"},
    "map two": {"objective": "rank:map"},
    "squared-log positive 1.0": {"objective": "reg:squaredlogerror"},
    "huber 1.2": {"objective": "reg:pseudohubererror"},
    "labels flags 1.6": {"objective": "binary:logistic"},
    "absolute 1.7": {"objective": "reg:absoluteerror"},
    "quantile 2.0": {"objective": "reg:quantileerror", "quantile_alpha": 0.3},
    "vectors three 2.0": {**VECTORS, **THREE},
    "vectors-forest pair best 2.0": {**VECTORS, **FOREST},
    "named categories 3.0": {},
    "dropout 3.3": {"rate_drop": 0.5, "one_drop": 1},
    "expectiles 3.3": EXPECTILES,
    "expectile 3.3": {**EXPECTILES, "expectile_alpha": 0.8},
    "expectiles-linear 3.3": {**EXPECTILES, "booster": "gblinear"},
    "vectors categories pair 3.3": VECTORS,
    "vectors-dart pair 3.4": {**VECTORS, **DART},
    "vectors-quantiles 3.4": {**VECTORS, **QUANTILES},
    "normal 3.5": {"objective": "reg:normal"},
    "squared-log1p positive 3.5": {"objective": "reg:squaredlog1perror"},
}
XGBOOST_WRAPPERS = {
    "wrapper marked three 0.80": {"missing": 1.0},
    "wrapper-forest 0.80": FOREST,
    "wrapper-forest three piped 0.80": FOREST,
    "wrapper-dart two piped 1.0": DART,
    "wrapper-logitraw two piped 0.80": {"objective": "binary:logitraw"},
    "wrapper-quantiles piped 2.0": QUANTILES,
}

RANDOM_FOREST = {"boosting": "rf", "bagging_fraction": 0.6, "bagging_freq": 1, "feature_fraction": 0.8}
LIGHTGBM_SETTINGS = {
    "plain": {},
    "root": {"reg_sqrt": True},
    "root-quantile": {"objective": "quantile", "reg_sqrt": True},
    "root-absolute": {"objective": "regression_l1", "reg_sqrt": True},
    "huber": {"objective": "huber"},
    "fair": {"objective": "fair"},
    "mape 2.1": {"objective": "mape"},
    "poisson positive": {"objective": "poisson"},
    "gamma positive 2.1": {"objective": "gamma"},
    "tweedie positive 2.1": {"objective": "tweedie"},
    "binary two": {"objective": "binary", "sigmoid": 0.7},
    "entropy two": {"objective": "xentropy"},
    "entropy-lambda two": {"objective": "xentlambda"},
    "softmax three": {"objective": "multiclass", "num_class": 3},
    "against-rest three": {"objective": "multiclassova", "num_class": 3, "sigmoid": 0.7},
    "rank two": {"objective": "lambdarank"},
    "dart": {"boosting": "dart", "drop_rate": 0.5, "skip_drop": 0},
    "forest": RANDOM_FOREST,
    "forest two": {**RANDOM_FOREST, "objective": "binary"},
    "forest positive": {**RANDOM_FOREST, "objective": "poisson"},
    "forest three 2.2": {**RANDOM_FOREST, "objective": "multiclass", "num_class": 3},
    "zeros": {"zero_as_missing": True},
    "complete": {"use_missing": False},
    "categories": {"min_data_per_group": 2, "cat_smooth": 1, "max_cat_to_onehot": 3},
    "stump 2.2": {"min_data_in_leaf": 55, "min_gain_to_split": 1e9},
}


def version_of(library):
    return tuple(map(int, re.findall(r"\d+", library.__version__)[:2]))


def available(table, library):
    return [(name, value) for name, value in table.items() if estimators.is_available(name, version_of(library))]


def labels(name):
    y = estimators.targets(X, name.split())
    return (y + 1) // 5 if "three" in name else y


def saved(save, name):
    with tempfile.TemporaryDirectory() as folder:
        save(str(Path(folder, name)))
        return Path(folder, name).read_bytes()


def sklearn_cases():
    for name in filter(estimators.is_available, estimators.EVERY_MODEL):
        model = estimators.fit(name)
        if estimators.VERSION == (1, 5) and name.startswith(("forest", "hist", "named")):
            import skops.io

            yield name, "model.skops", skops.io.dumps(model), estimators.answers(name, model)
        else:
            content = saved(lambda path, model=model: joblib.dump(model, path), "model.joblib")
            yield name, "model.joblib", content, estimators.answers(name, model)


def wrapper_case(name, wrapper, **fitting):
    """Fits it with early stopping. On its own it gives what its booster does, and in a pipeline its labels too."""
    scaler = StandardScaler().fit(X)
    x = scaler.transform(X) if "piped" in name else X
    rows = estimators.booster_rows(name)
    x = np.nan_to_num(x) if "marked" in name else x
    y = labels(name)
    wrapper.fit(x[:80], y[:80], eval_set=[(x[80:], y[80:])], **fitting)
    model = make_pipeline(scaler, wrapper) if "piped" in name else wrapper
    outputs = [model.predict(rows)]
    if hasattr(model, "predict_proba"):
        outputs = [*outputs * ("piped" in name), model.predict_proba(rows)]
    return name, "model.pkl", pickle.dumps(model), outputs


def xgboost_matrix(xgboost, name, rows, y=None):
    if "named" in name and y is not None:
        frame = estimators.pd.DataFrame(rows, columns=estimators.NAMES)
        frame["kind"] = frame["kind"].map({0: "nil", 1: "très", 2: "two", 5: "five"}).astype("category")
        frame["zone"] = frame["zone"].astype(int).astype("category")
        return xgboost.DMatrix(frame, y, enable_categorical=True)
    categories = {"feature_types": list("qqqcc"), "enable_categorical": True} if "categories" in name else {}
    matrix = xgboost.DMatrix(rows, y, **({} if y is None else categories))
    if y is not None and name.startswith("aft"):
        matrix.set_float_info("label_lower_bound", y)
        matrix.set_float_info("label_upper_bound", y)
    return matrix


def xgboost_train(xgboost, name, settings):
    settings = {"max_depth": 3, "silent": 1, "verbosity": 0, "seed": 0, **settings}
    y = labels(name)
    if "best" not in name:
        return xgboost.train(settings, xgboost_matrix(xgboost, name, X, y), 3)
    train, held_out = (xgboost_matrix(xgboost, name, X[part], y[part]) for part in (np.s_[:80], np.s_[80:]))
    stopping = {"evals": [(held_out, "test")], "early_stopping_rounds": 4, "verbose_eval": False}
    return xgboost.train({**settings, "eta": 1.5, "max_depth": 2}, train, 8, **stopping)


def xgboost_file_case(xgboost, name, booster, form):
    """The outputs are the release's own, after it has read the file back."""
    if form == "pkl":
        content = pickle.dumps(booster)
        loaded = pickle.loads(content)
    else:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"model.{form}")
            booster.save_model(str(path))
            content = path.read_bytes()
            # XGBoost 1.0 cannot read its own pruned trees from JSON.
            loaded = booster if name == "pruned" else xgboost.Booster(model_file=str(path))
    limit = {}
    if "best" in name and version_of(xgboost) < (1, 6):
        limit = {"ntree_limit": booster.best_ntree_limit}
    elif "best" in name:
        limit = {"iteration_range": (0, booster.best_iteration + 1)}
    elif name.startswith("dart") and version_of(xgboost) < (1, 0):  # without a limit, these drop trees at random
        limit = {"ntree_limit": 3}
    loaded.feature_names = None
    return f"{name} {form}", "xgboost-model", content, [loaded.predict(xgboost.DMatrix(ROWS), **limit)]


def xgboost_cases():
    import xgboost

    version = version_of(xgboost)
    has_form = {"pkl": True, "deprecated": version < (3, 1), "json": version >= (1, 0), "ubj": version >= (1, 6)}
    forms = [form for form, has in has_form.items() if has]
    for name, settings in available(XGBOOST_FILES, xgboost):
        booster = xgboost_train(xgboost, name, settings)
        for form in forms:
            if form != "deprecated" or not name.startswith(("categories", "vectors")):
                yield xgboost_file_case(xgboost, name, booster, form)
    for turn, (name, settings) in enumerate(available(XGBOOST_SETTINGS, xgboost), sum(version)):
        usable = [form for form in forms if form != "deprecated" or not name.startswith(("named", "vectors"))]
        yield xgboost_file_case(xgboost, name, xgboost_train(xgboost, name, settings), usable[turn % len(usable)])

    stopping = {"early_stopping_rounds": 2}
    for name, settings in available(XGBOOST_WRAPPERS, xgboost):
        kind = xgboost.XGBClassifier if {"two", "three"} & set(name.split()) else xgboost.XGBRegressor
        wrapper = kind(
            n_estimators=8, max_depth=2, learning_rate=1, **settings, **(stopping if version >= (1, 6) else {})
        )
        yield wrapper_case(name, wrapper, verbose=False, **(stopping if version < (1, 6) else {}))


def lightgbm_cases():
    import lightgbm

    small = {"verbose": -1, "num_leaves": 6, "min_data_in_leaf": 4, "min_data_in_bin": 1, "learning_rate": 0.5}
    for name, settings in available(LIGHTGBM_SETTINGS, lightgbm):
        columns = [3, 4] if name == "categories" else "auto"
        groups = [60, 60] if name.startswith("rank") else None
        data = lightgbm.Dataset(X, labels(name), group=groups, categorical_feature=columns)
        booster = lightgbm.train({**small, **settings}, data, 3)
        yield name, "model.txt", saved(booster.save_model, "model.txt"), [booster.predict(ROWS)]
        if name == "softmax three":
            yield f"{name} pkl", "model.pkl", pickle.dumps(booster), [booster.predict(ROWS)]
    for name in ("wrapper", "wrapper three", "wrapper two piped", "wrapper piped"):
        kind = lightgbm.LGBMClassifier if {"two", "three"} & set(name.split()) else lightgbm.LGBMRegressor
        wrapper = kind(n_estimators=12, num_leaves=4, min_child_samples=4, learning_rate=1, verbose=-1)
        yield wrapper_case(name, wrapper, callbacks=[lightgbm.early_stopping(2, verbose=False)])


CASES = {"xgboost": xgboost_cases, "lightgbm": lightgbm_cases, "scikit-learn": sklearn_cases}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with zipfile.ZipFile(sys.argv[2], "w") as bundle:
        for case, file, content, outputs in CASES[sys.argv[1]]():
            arrays = io.BytesIO()
            np.savez(arrays, *(y.astype("f4") if y.dtype == "f8" else y for y in outputs))
            bundle.writestr(f"{case}/{file}", content)
            bundle.writestr(f"{case}/outputs.npz", arrays.getvalue())
