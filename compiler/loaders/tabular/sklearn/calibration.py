"""Calibrated probabilities, isotonic regression, and classifiers with a chosen threshold."""

from __future__ import annotations

from typing import Any

import numpy as np

from compiler.errors import InputError
from compiler.loaders.onnx_writer import OnnxWriter, Wire
from compiler.loaders.pickles.stored import Stored
from compiler.loaders.tabular.lookups import interpolate
from compiler.loaders.tabular.sklearn.prediction import (
    Inner,
    Prediction,
    as_columns,
    both_classes,
    classified,
    for_classes,
    regressed,
    second_class,
    total,
    version_of,
)
from compiler.loaders.tabular.table import Table
from compiler.loaders.tabular.versions import Version

_TEMPERATURE_FLOOR = 1e-12  # scikit-learn adds it to a probability before taking the logarithm


def calibrated_estimator(pair: Stored) -> Stored:
    return pair.get("estimator", "base_estimator")


def _isotonic(o: OnnxWriter, fitted: list[Stored], x: Wire) -> Wire:
    points = [each.get("X_thresholds_", "_necessary_X_") for each in fitted]
    values = [each.get("y_thresholds_", "_necessary_y_") for each in fitted]
    return interpolate(o, o.cast(x, points[0].dtype.name), points, values)


def isotonic(estimator: Stored, table: Table, inner: Inner) -> Prediction:
    o, x = table.writer, table.finite().wire
    low, high = float(estimator["X_min_"]), float(estimator["X_max_"])
    table.expect_categories(0, np.linspace(low, high, 101)[1:-1])
    y = _isotonic(o, [estimator], x)
    wide = o.cast(x, "float64")
    inside = o.And(o.GreaterOrEqual(wide, low), o.LessOrEqual(wide, high))
    if estimator["out_of_bounds"] != "clip":
        y = o.require(y, inside) if estimator["out_of_bounds"] == "raise" else o.Where(inside, y, np.nan)
    return regressed(o, y)


def _log_shares(o: OnnxWriter, shares: Wire, method: str) -> Wire:
    """What calibrators take from version 1.10: log-odds, or logarithms for a temperature."""
    least = float(np.finfo(shares.dtype).eps)
    shares = o.Min(o.Max(shares, least), 1 - least)
    return o.Log(shares if method == "temperature" else o.Div(shares, o.Sub(1.0, shares)))


def _scores(o: OnnxWriter, member: Prediction, method: str, version: Version) -> Wire:
    """What the calibrators take: one column for two classes, unless a temperature scales them."""
    prefers_shares = version >= (1, 10)
    if member.has("decision_function") and not (prefers_shares and member.has("predict_proba")):
        scores = as_columns(o, member.of("decision_function"))
        both = method == "temperature" and scores.shape[1] == 1
        return o.Concat(o.Neg(scores), scores, axis=1) if both else scores
    scores = member.of("predict_proba")
    if prefers_shares and method != "isotonic":
        scores = _log_shares(o, scores, method)
    elif method == "temperature":
        scores = o.Log(o.Add(scores, _TEMPERATURE_FLOOR))
    return as_columns(o, second_class(o, scores) if scores.shape[1] == 2 and method != "temperature" else scores)


def _calibrated_shares(o: OnnxWriter, pair: Stored, member: Prediction, whole: Stored) -> Wire:
    fitted, classes = pair.get("calibrators", "calibrators_"), whole["classes_"]
    scores = _scores(o, member, pair["method"], version_of(whole))
    if pair["method"] == "temperature":
        return o.Softmax(o.Mul(scores, float(fitted[0]["beta_"])), axis=1)
    if scores.shape[1] != len(fitted) or member.classes is None:
        raise InputError("its estimator does not give one score for each class.")
    if pair["method"] == "isotonic":
        shares = _isotonic(o, fitted, scores)
    else:
        slopes, offsets = (np.array([each[name] for each in fitted], np.float64) for name in ("a_", "b_"))
        shares = o.Sigmoid(o.Neg(o.Add(o.Mul(scores, slopes), offsets)))
    if len(classes) == 2:
        return both_classes(o, shares)
    if len(fitted) != len(classes):  # its fold lacked some classes
        shares = o.MatMul(shares, np.eye(len(classes))[np.searchsorted(classes, member.classes)[: len(fitted)]])
    sums = o.ReduceSum(shares, [1])
    return o.Where(o.Equal(sums, 0.0), 1 / len(classes), o.Div(shares, sums))


def calibrated(estimator: Stored, table: Table, inner: Inner) -> Prediction:
    o, classes, pairs = table.writer, estimator["classes_"], estimator["calibrated_classifiers_"]
    parts = (_calibrated_shares(o, pair, inner(calibrated_estimator(pair), table), estimator) for pair in pairs)
    mean = o.Div(total(o, parts), float(len(pairs)))
    return classified(o, classes, mean, predict_proba=mean)


def _positive_label(estimator: Stored) -> Any:
    if estimator.name == "FixedThresholdClassifier":
        return estimator["pos_label"]
    scorer = estimator["_curve_scorer"]
    takes_label = getattr(scorer["_score_func"], "kind", "").endswith(
        ("f1_score", "fbeta_score", "precision_score", "recall_score", "jaccard_score")
    )
    return scorer["_kwargs"].get("pos_label", 1 if takes_label else None)


def thresholded(estimator: Stored, table: Table, inner: Inner) -> Prediction:
    o, member = table.writer, inner(estimator.get("estimator_", "estimator"), table)
    method = estimator["response_method"]
    if method == "auto":
        method = "predict_proba" if member.has("predict_proba") else "decision_function"
    limit = estimator.get("best_threshold_", "threshold")
    limit = 0.5 * (method == "predict_proba") if isinstance(limit, str) else limit
    first_is_positive = member.classes is not None and member.classes[0] == _positive_label(estimator)
    y = member.of(method)
    if method == "predict_proba":
        score = o.Gather(y, int(not first_is_positive), axis=1)
    else:
        score = o.Neg(y) if first_is_positive else y
    score = o.cast(score, np.result_type(score.dtype, limit).name)
    is_second = (o.Less if first_is_positive else o.GreaterOrEqual)(score, float(limit))
    others = {name: wire for name, wire in member.outputs.items() if name != "predict"}
    return classified(o, member.classes, is_second, **others).adding(**member.hidden)


CONVERTERS = {
    **for_classes(isotonic, {"isotonic": "IsotonicRegression"}),
    **for_classes(calibrated, {"calibration": "CalibratedClassifierCV"}),
    **for_classes(
        thresholded,
        {"model_selection._classification_threshold": "FixedThresholdClassifier TunedThresholdClassifierCV"},
    ),
}
