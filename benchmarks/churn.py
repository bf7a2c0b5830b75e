"""A churn pipeline on data frames, beside itself and its skl2onnx export. Run it with nothing else running.

The frame has 5 text and 15 numeric columns. The method is that of `speed.py`.
"""

import argparse
import warnings

import joblib
import numpy as np
import pandas as pd
import xgboost
from onnxmltools.convert.xgboost.operator_converters.XGBoost import convert_xgboost
from skl2onnx import convert_sklearn, update_registered_converter
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from skl2onnx.common.shape_calculator import calculate_linear_classifier_output_shapes
from sklearn.compose import make_column_transformer
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from compiler import compile_model
from compiler.runtime import Model
from models import FOLDER
from rivals import onnx_runtime
from speed import race

TEXT = {"plan": 4, "region": 12, "device": 6, "channel": 3, "city": 25}  # and how many categories each has
NUMBERS = [f"measure_{number}" for number in range(15)]
MODELS = {
    "XGBoost": lambda: xgboost.XGBClassifier(n_estimators=300, max_depth=6),
    "scikit-learn's boosting": lambda: GradientBoostingClassifier(n_estimators=300, max_depth=4, max_features=8),
}


def customers(count, seed):
    random = np.random.default_rng(seed)
    text = {name: random.choice([f"{name} {number}" for number in range(size)], count) for name, size in TEXT.items()}
    return pd.DataFrame(text | {name: random.gamma(2, 30, count) for name in NUMBERS})


def fitted(name):
    frame = customers(10_000, 0)
    score = np.sin(frame[NUMBERS] / 25).sum(axis=1) + sum(frame[name].str[-1].astype(int) % 2 for name in TEXT)
    labels = score + np.random.default_rng(1).standard_normal(len(frame)) > score.median()
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    text = OneHotEncoder(handle_unknown="ignore")
    columns = make_column_transformer((text, list(TEXT)), (numbers, NUMBERS), sparse_threshold=0)
    return make_pipeline(columns, MODELS[name]()).fit(frame, labels.astype(int))


def export(pipeline, path):
    shapes, options = calculate_linear_classifier_output_shapes, {"zipmap": [False], "nocl": [False]}
    update_registered_converter(xgboost.XGBClassifier, "XGBClassifier", shapes, convert_xgboost, options=options)
    types = [(name, (StringTensorType if name in TEXT else FloatTensorType)([None, 1])) for name in (*TEXT, *NUMBERS)]
    graph = convert_sklearn(pipeline, "churn", types, options={"zipmap": False}, target_opset={"": 18, "ai.onnx.ml": 3})
    path.write_bytes(graph.SerializeToString())


def mostly_close(ours, theirs):
    """The export computes in float32, which sends a few rows down other branches."""
    assert np.mean(np.abs(ours - theirs) > 1e-4) < 0.02


def measure(pipeline, artifact, exported, rows, threads, rounds):
    frames = [customers(rows, seed) for seed in range(2, 4 if rows > 1 else 66)]
    if isinstance(pipeline[-1], xgboost.XGBModel):
        pipeline[-1].set_params(n_jobs=threads)
    ours = Model(artifact, threads)
    session = onnx_runtime(exported, dict.fromkeys(frames[0], (rows, 1)), threads)

    def on_onnx_runtime(frame):
        return session({name: frame[name].to_numpy(object if name in TEXT else "f4")[:, None] for name in frame})[1]

    expected = list(map(pipeline.predict_proba, frames))
    np.testing.assert_allclose(ours.run(frames[0])[1], expected[0], atol=1e-5)
    pair = {"ours": lambda frame: ours.run(frame)[1]}
    rest = frames, expected, rounds, mostly_close
    _, theirs, over_pipeline = race(pair | {"pipeline": pipeline.predict_proba}, *rest).split(" | ")
    *_, over_export = race(pair | {"ONNX Runtime": on_onnx_runtime}, *rest).split(" | ")
    return f"{theirs} | {over_pipeline} | {over_export}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    FOLDER.mkdir(parents=True, exist_ok=True)
    print("| Last step | Rows | Threads | The pipeline's `predict_proba` | Speed over it | Speed over ONNX Runtime |")
    print("|---" * 6 + "|")
    for name in MODELS:
        pipeline, exported = fitted(name), FOLDER / "churn.onnx"
        joblib.dump(pipeline, FOLDER / "churn.joblib")
        export(pipeline, exported)
        artifact = compile_model(FOLDER / "churn.joblib", FOLDER / "compiled").artifact
        for rows, threads in (*((100_000, count) for count in options.threads), (1, 1)):
            cells = measure(pipeline, artifact, exported, rows, threads, options.rounds)
            print(f"| {name} | {rows:,} | {threads} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
