"""Nearest neighbours and nearest centroids. Every training row is measured, in blocks that bound the memory."""

from __future__ import annotations

import numpy as np

from compiler.errors import InputError
from compiler.loaders.onnx_writer import OnnxWriter, Wire
from compiler.loaders.pickles.stored import Stored
from compiler.loaders.tabular.sklearn.prediction import (
    Prediction,
    at_position,
    classified,
    dense,
    for_classes,
    one_hot,
    regressed,
)
from compiler.loaders.tabular.table import Table

MAX_TRAINING_ROWS = 1 << 20
_BLOCK_ROWS = 2048
_SPARE_NEIGHBOURS = 16  # found beyond the last one that counts, to see what it ties with
_TIE = 1e-9  # distances that differ by less than this share may differ only by rounding
_POWERS = {"euclidean": 2, "l2": 2, "manhattan": 1, "cityblock": 1, "l1": 1, "chebyshev": np.inf, "infinity": np.inf}


def _power(metric: object, settings: dict[str, object]) -> float | None:
    """That of the Minkowski distance, or None for the cosine's."""
    given = {key: value for key, value in settings.items() if value is not None}
    if metric == "minkowski" and given.keys() == {"p"}:
        return float(given["p"])  # type: ignore[arg-type]
    if given or not (metric == "cosine" or metric in _POWERS):
        raise InputError(
            f"the metric {getattr(metric, 'kind', metric)}{', with parameters,' * bool(given)} is not supported."
        )
    return _POWERS.get(str(metric))


def _distances(o: OnnxWriter, x: Wire, points: np.ndarray, power: float | None) -> Wire:
    if power is None:
        lengths = np.linalg.norm(points, axis=1)
        own = o.ReduceL2(x, [1])
        cosines = o.MatMul(o.Div(x, o.Where(o.Equal(own, 0.0), 1.0, own)), points.T / np.where(lengths, lengths, 1))
        return o.Clip(o.Sub(1.0, cosines), 0.0, 2.0)
    gaps = o.Sub(o.Unsqueeze(x, [2]), np.ascontiguousarray(points.T))
    if power in (1, 2, np.inf):
        return {1: o.ReduceL1, 2: o.ReduceL2, np.inf: o.ReduceMax}[power](o.Abs(gaps), [1], keepdims=0)
    return o.Pow(o.ReduceSum(o.Pow(o.Abs(gaps), power), [1], keepdims=0), 1 / power)


def _target_numbers(estimator: Stored, points: np.ndarray) -> np.ndarray:
    """A number for each training row, which is the same for rows of the same target."""
    targets = np.asarray(estimator["_y"], np.float64).reshape(len(points), -1)
    numbers = np.unique(targets, axis=0, return_inverse=True)[1].ravel()
    conflicting = len(np.unique(np.c_[points, numbers], axis=0)) > len(np.unique(points, axis=0))
    if conflicting and estimator["n_neighbors"] < len(points):
        raise InputError(
            "some of its training rows are equal but have different targets. Which of them scikit-learn takes depends "
            "on its search, so its answers cannot be reproduced. Merge those rows, and fit it again."
        )
    return numbers.astype(np.float64)


def _is_decided(o: OnnxWriter, distances: Wire, targets: Wire, count: int, has_all: bool) -> Wire:
    """False for a row whose last neighbour ties with one that is left out, unless all that tie have one target."""
    last = o.Gather(distances, [count - 1], axis=1)
    tied = o.LessOrEqual(o.Abs(o.Sub(distances, last)), o.Mul(last, _TIE))
    gaps = o.Abs(o.Sub(targets, o.Gather(targets, [count - 1], axis=1)))
    differ = o.Greater(o.ReduceMax(o.Where(tied, gaps, 0.0), [1]), 0.0)
    if not has_all:  # more may tie than were found
        differ = o.Or(differ, o.Gather(tied, [count + _SPARE_NEIGHBOURS - 1], axis=1))
    return o.Not(o.And(o.Gather(tied, [count], axis=1), differ))


def _nearest(estimator: Stored, table: Table) -> tuple[Wire, Wire]:
    """Each row's neighbours, and their weights."""
    o, count = table.writer, int(estimator["n_neighbors"])
    points = dense(estimator["_fit_X"]).astype(np.float64)
    if not count <= len(points) <= MAX_TRAINING_ROWS:
        raise InputError(f"it has {len(points):,} training rows, but must have from {count} to {MAX_TRAINING_ROWS:,}.")
    power = _power(estimator["effective_metric_"], estimator["effective_metric_params_"])
    table.expect_rows_like(points)
    x = table.finite().cast("float64").wire
    targets, found = _target_numbers(estimator, points), min(count + _SPARE_NEIGHBOURS, len(points))
    best, owners = [], []
    for start in range(0, len(points), _BLOCK_ROWS):
        block = points[start : start + _BLOCK_ROWS]
        distances, places = o.TopK(_distances(o, x, block, power), [min(found, len(block))], largest=0, outputs=2)
        best.append(distances)
        owners.append(o.Add(places, start))
    distances, places = o.TopK(o.Concat(*best, axis=1), [found], largest=0, outputs=2)
    neighbours = o.GatherElements(o.Concat(*owners, axis=1), places, axis=1)
    if found > count:
        decided = _is_decided(o, distances, o.Gather(targets, neighbours), count, found == len(points))
        neighbours = o.Slice(o.require(neighbours, decided), [0], [count], [1])
        distances = o.Slice(distances, [0], [count], [1])
    if estimator["weights"] in ("uniform", None):
        return neighbours, table.for_each_row(np.ones(count))
    if estimator["weights"] != "distance":
        raise InputError("a function as its weights is not supported.")
    is_exact = o.Equal(o.ReduceMin(distances, [1]), 0.0)  # then only the equal training rows count
    return neighbours, o.Where(is_exact, o.cast(o.Equal(distances, 0.0), "float64"), o.Div(1.0, distances))


def _weighted_mean(o: OnnxWriter, values: Wire, weights: Wire) -> Wire:
    return o.Div(o.ReduceSum(o.Mul(values, o.Unsqueeze(weights, [2])), [1], keepdims=0), o.ReduceSum(weights, [1]))


def regressor(estimator: Stored, table: Table) -> Prediction:
    o, targets = table.writer, np.asarray(estimator["_y"], np.float64)
    neighbours, weights = _nearest(estimator, table)
    return regressed(o, _weighted_mean(o, o.Gather(targets.reshape(len(targets), -1), neighbours), weights))


def classifier(estimator: Stored, table: Table) -> Prediction:
    if estimator["outputs_2d_"]:
        raise InputError("classifiers with several targets are not supported.")
    o, classes = table.writer, estimator["classes_"]
    neighbours, weights = _nearest(estimator, table)
    shares = _weighted_mean(
        o, one_hot(o, o.Gather(estimator["_y"].astype(np.int64), neighbours), len(classes)), weights
    )
    return classified(o, classes, shares, predict_proba=shares)


def centroid(estimator: Stored, table: Table) -> Prediction:
    o, centres, classes = table.writer, estimator["centroids_"].astype(np.float64), estimator["classes_"]
    power = _power(estimator["metric"], {})
    table.expect_rows_like(centres)
    x = table.finite().cast("float64").wire
    nearest = o.ArgMin(_distances(o, x, centres, power), axis=1, keepdims=0)
    priors = estimator.get("class_prior_")
    if priors is None:  # before 1.6
        return at_position(o, classes, nearest)
    spread = np.where(estimator["within_class_std_dev_"] != 0, estimator["within_class_std_dev_"], 1).astype(np.float64)
    distances = _distances(o, o.Div(x, spread), centres / spread, power)
    scores = o.Sub(2 * np.log(priors), o.Mul(distances, distances))
    position = nearest if np.isclose(priors, 1 / len(classes)).all() else o.ArgMax(scores, axis=1, keepdims=0)
    if power != 2:
        return at_position(o, classes, position)
    decision = scores if len(classes) > 2 else o.Sub(o.Gather(scores, 1, axis=1), o.Gather(scores, 0, axis=1))
    return at_position(o, classes, position, predict_proba=o.Softmax(scores, axis=1)).adding(decision_function=decision)


CONVERTERS = {
    **for_classes(regressor, {"neighbors._regression": "KNeighborsRegressor"}),
    **for_classes(classifier, {"neighbors._classification": "KNeighborsClassifier"}),
    **for_classes(centroid, {"neighbors._nearest_centroid": "NearestCentroid"}),
}
