"""Every classifier, regressor and transformer of scikit-learn, compiled and then run beside the library.

    PYTHONPATH=tests/helpers:tests/long python -m sweeps.sklearn_estimators [PATTERN ...]

Each is fitted with its default settings, and compared on float32 and float64 rows that it has not seen. With no
pattern, the sweep also writes its table into the manual.
"""

import re
import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import joblib
import numpy as np
from sklearn.base import is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from sklearn.utils import all_estimators

from compiler.errors import CompileError, InputError, first_line
from compiler.importer.tvm_startup import load_tvm
from frames import library_answers, same_answers
from graphs import compile_file
from sweeps.ledger import Outcome, known_refusals, run_sweep

KINDS = ("classifier", "regressor", "transformer")
CASES = {name: (kind, estimator) for kind in reversed(KINDS) for name, estimator in all_estimators(kind)}
# A calibrator calls methods that the artifact does not otherwise give, such as decision_function.
CASES |= {
    f"{name} calibrated": ("calibrated", it)
    for name, it in all_estimators("classifier")
    if not re.search("Chain|Multi[O]", name)
}
REFUSALS = known_refusals(Path(__file__).with_name("sklearn_refusals.txt"))
PAGE = Path(__file__).parents[3] / "docs/estimators.md"
_SETTINGS = {
    "ColumnTransformer": {"transformers": [("scale", StandardScaler(), [0, 2])], "remainder": "passthrough"},
    "FeatureUnion": {"transformer_list": [("scale", StandardScaler()), ("same", "passthrough")]},
    "GaussianRandomProjection": {"n_components": 2},
    "MissingIndicator": {"features": "all"},
    "RadiusNeighborsClassifier": {"radius": 20},
    "SparseRandomProjection": {"n_components": 2},
    "SelectKBest": {"k": 2},
    "SelectPercentile": {"percentile": 50},
    "GenericUnivariateSelect": {"param": 50},
}
_SEVERAL_TARGETS = r"MultiTask|MultiOutput|.*Chain|CCA|PLS"
_CATEGORICAL = r"CategoricalNB|.*Encoder"


def _built(name):
    kind, estimator = CASES[name]
    of_classes = kind != "regressor"
    linear, tree = (LogisticRegression(), DecisionTreeClassifier) if of_classes else (Ridge(), DecisionTreeRegressor)
    needed = {"estimator": linear, "estimators": [("linear", linear), ("tree", tree(max_depth=3))]}
    required = estimator.__init__.__code__.co_varnames[1:2] if hasattr(estimator.__init__, "__code__") else ()
    settings = {key: needed[key] for key in required if key in needed and not re.match("AdaBoost|Bagging|RANSAC", name)}
    model = estimator(**settings | _SETTINGS.get(name, {}))
    return model.set_params(**{key: 0 for key in model.get_params() if key.endswith("random_state")})


def _rows(name, count, seed):
    random = np.random.default_rng(seed)
    if re.fullmatch(_CATEGORICAL, name):
        return random.integers(0, 3, (count, 4)).astype(float)
    rows = random.gamma(3, size=(count, 4)) * [1, 0.5, 2, 1]
    return rows[:, :1] if name == "IsotonicRegression" else rows


def _fitted(case):
    name, *calibrated = case.split()
    model, x = _built(name), _rows(name, 150, 0)
    model = CalibratedClassifierCV(model, cv=2) if calibrated else model
    y = x[:, 0] + x[:, -1] * 0.5 + np.random.default_rng(2).random(len(x))
    y = np.stack([y, x[:, 1] + y / 9], axis=1) if re.match(_SEVERAL_TARGETS, name) else y
    if is_classifier(model) or (CASES[name][0] == "transformer" and y.ndim == 1):
        cuts = [0.5] if y.ndim > 1 or "Threshold" in name else [0.3, 0.7]
        y = sum(y > np.quantile(y, cut, axis=0) for cut in cuts)
    return model.fit(x, y)


def judge(name):
    with warnings.catch_warnings(action="ignore"), tempfile.TemporaryDirectory() as folder:
        try:
            model = _fitted(name)
            rows = _rows(name.split()[0], 200, 1)
            expected = library_answers(model, rows)
        except Exception as error:  # it does not take a table of numbers
            return Outcome("left out", first_line(error))
        joblib.dump(model, path := Path(folder, "model.joblib"))
        try:
            artifact, result = compile_file(path)
        except CompileError as error:
            return Outcome("refused" if isinstance(error, InputError) else "wrong", error.message)
        if not result.metadata["Verification"]["Reference"].startswith("scikit-learn"):
            return Outcome("wrong", "it was not verified against the library")
        if not result.metadata["Rows"]["Independent"]:
            return Outcome("wrong", result.metadata["Rows"]["Reason"])
        try:
            same_answers(artifact.run(rows), expected, 1e-7)
            if "KMeans" not in name:  # which takes only the type that it was fitted on
                same_answers(artifact.run(rows.astype("f4")), library_answers(model, rows.astype("f4")), 1e-4)
        except AssertionError as error:
            return Outcome("wrong", " ".join(str(error).split())[:300])
    return Outcome("right")


def table(outcomes):
    names = defaultdict(list)
    for name, outcome in sorted(outcomes.items()):
        names[CASES[name][0], outcome.verdict].append(name)
    yield "| Kind | Compiled | Refused |\n|---|---|---|"
    for kind in KINDS:
        lists = (names[kind, verdict] for verdict in ("right", "refused"))
        yield f"| {kind.title()}s | " + " | ".join(f"**{len(it)}:** {', '.join(it)}" for it in lists) + " |"


def main():
    load_tvm()
    outcomes = {}
    status = run_sweep(CASES, lambda name: outcomes.setdefault(name, judge(name)), REFUSALS)
    if len(outcomes) == len(CASES):
        PAGE.write_text(
            re.sub(r"(?m)^\| Kind \|.*\n(\|.*\n)+", lambda _: "\n".join(table(outcomes)) + "\n", PAGE.read_text())
        )
    return status


if __name__ == "__main__":
    sys.exit(main())
