"""Linear models, and the others that are matrix products: MLPs, k-means and PCA."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from compiler.errors import InputError
from compiler.loaders.onnx_writer import OnnxWriter, Wire
from compiler.loaders.pickles.stored import Stored
from compiler.loaders.tabular.sklearn.prediction import (
    Prediction,
    both_classes,
    by_margins,
    classified,
    dense,
    for_classes,
    regressed,
    version_of,
)
from compiler.loaders.tabular.table import Table, one_target_flat

_ACTIVATIONS = {"identity": "Identity", "logistic": "Sigmoid", "tanh": "Tanh", "relu": "Relu", "exp": "Exp"}


def _margins(estimator: Stored, table: Table) -> Wire:
    return table.finite().times(np.atleast_2d(dense(estimator["coef_"])).T, estimator["intercept_"])


def regressor(estimator: Stored, table: Table) -> Prediction:
    return regressed(table.writer, _margins(estimator, table))


def generalised(estimator: Stored, table: Table) -> Prediction:
    link = estimator.get("link", default="log") if estimator.name == "TweedieRegressor" else "log"
    if link == "auto":  # before version 1.1, the power is kept in the distribution
        power = estimator.get("power")
        link = "log" if (estimator["family"]["_power"] if power is None else power) > 0 else "identity"
    y = _margins(estimator, table)
    return regressed(table.writer, table.writer.Exp(y) if link == "log" else y)


def _deciding(o: OnnxWriter, margins: Wire) -> Wire:
    return o.Greater(margins, 0.0) if margins.shape[1] == 1 else margins


def _against_rest(o: OnnxWriter, estimator: Stored, margins: Wire, each: Wire) -> Prediction:
    if margins.shape[1] == 1:
        shares = both_classes(o, each)
    else:
        each = o.Where(o.Equal(o.ReduceSum(each, [1]), 0.0), 1.0, each)
        shares = o.Div(each, o.ReduceSum(each, [1]))
    prediction = classified(o, estimator["classes_"], _deciding(o, margins), predict_proba=shares)
    return prediction.adding(decision_function=one_target_flat(o, margins))


def _scheme(estimator: Stored) -> str:
    """How the version that saved a logistic regression gets probabilities. "auto" is the softmax, or a sigmoid."""
    version = version_of(estimator)
    if version >= (1, 8):
        return "auto"
    if (given := estimator["multi_class"]) not in ("auto", "deprecated"):
        return given
    binary_solvers = ("liblinear", "newton-cholesky") if version < (1, 6) else ("liblinear",)
    return "ovr" if estimator["solver"] in binary_solvers else "auto"


def logistic(estimator: Stored, table: Table) -> Prediction:
    o, margins, scheme = table.writer, _margins(estimator, table), _scheme(estimator)
    if scheme == "multinomial":  # with two classes, a softmax over the margin and its negative
        prediction = by_margins(o, estimator["classes_"], o.Mul(margins, 2.0) if margins.shape[1] == 1 else margins)
        return prediction.adding(decision_function=one_target_flat(o, margins))
    if scheme in ("ovr", "warn") and margins.shape[1] != 1:
        return _against_rest(o, estimator, margins, o.Sigmoid(margins))
    return by_margins(o, estimator["classes_"], margins)


def classifier(estimator: Stored, table: Table) -> Prediction:
    o, margins = table.writer, _margins(estimator, table)
    loss = estimator.get("loss") if estimator.name == "SGDClassifier" else None
    if loss in ("log", "log_loss"):
        return _against_rest(o, estimator, margins, o.Sigmoid(margins))
    if loss == "modified_huber":
        return _against_rest(o, estimator, margins, o.Mul(o.Add(o.Clip(margins, -1.0, 1.0), 1.0), 0.5))
    binarizer = estimator.get("_label_binarizer")
    if binarizer and binarizer["y_type_"].startswith("multilabel"):
        raise InputError("classifiers with several targets are not supported.")
    classes = (binarizer or estimator)["classes_"]
    return classified(o, classes, _deciding(o, margins), decision_function=one_target_flat(o, margins))


def perceptrons(estimator: Stored, table: Table) -> Prediction:
    o, table, layers = (
        table.writer,
        table.finite(),
        list(zip(estimator["coefs_"], estimator["intercepts_"], strict=True)),
    )
    for weights, bias in layers[:-1]:
        table = table.derived(getattr(o, _ACTIVATIONS[estimator["activation"]])(table.times(weights, bias)))
    y = table.times(*layers[-1])
    if estimator.name == "MLPRegressor":
        return regressed(o, getattr(o, _ACTIVATIONS[estimator["out_activation_"]])(y))
    if estimator["_label_binarizer"]["y_type_"].startswith("multilabel"):
        return Prediction({"predict": o.cast(o.Greater(y, 0.0), "int64"), "predict_proba": o.Sigmoid(y)})
    return replace(by_margins(o, estimator["classes_"], y), hidden={})


def partial_least_squares(estimator: Stored, table: Table) -> Prediction:
    if version_of(estimator) < (1, 5):
        raise InputError("it is supported from scikit-learn 1.5, which changed the meaning of its coefficients.")
    o, table = table.writer, table.finite().cast("float64")
    centred = table.holding(o.Sub(table.wire, estimator["_x_mean"].astype("f8")))
    rotated = centred.times(estimator["x_rotations_"] / estimator["_x_std"][:, None], 0)
    return regressed(o, centred.times(estimator["coef_"].T, estimator["intercept_"])).adding(transform=rotated)


def k_means(estimator: Stored, table: Table) -> Prediction:
    o, centres = table.writer, estimator["cluster_centers_"]
    middle = centres.mean(axis=0, dtype=np.float64)  # keeps the terms of the expanded square small
    moved, x = centres - middle, o.Sub(table.finite().cast("float64").wire, middle)
    part = table.holding(x).times(-2 * moved.T, (moved**2).sum(axis=1))
    distances = o.Sqrt(o.Max(o.Add(part, o.ReduceSumSquare(x, [1])), 0.0))
    nearest = o.cast(o.ArgMin(part, axis=1, keepdims=0), "int32")
    return Prediction({"predict": nearest, "transform": o.cast(distances, np.result_type(table.dtype, centres).name)})


def projection(estimator: Stored, table: Table) -> Table:
    o, axes, mean = table.writer, estimator["components_"].T, estimator.get("mean_")
    if estimator.get("whiten"):
        least = np.finfo(axes.dtype).eps if version_of(estimator) >= (1, 5) else 0
        with np.errstate(divide="ignore", invalid="ignore"):
            axes = axes / np.maximum(np.sqrt(estimator["explained_variance_"]), least)
    table = table.finite().cast(np.result_type(table.dtype, axes.dtype))
    table = table if mean is None else table.holding(o.Sub(table.wire, mean.astype(table.dtype)))
    return table.derived(table.times(axes, 0))


CONVERTERS = {
    **for_classes(
        regressor,
        {
            "linear_model._base": "LinearRegression",
            "linear_model._bayes": "BayesianRidge ARDRegression",
            "linear_model._coordinate_descent": "Lasso LassoCV ElasticNet ElasticNetCV MultiTaskLasso "
            "MultiTaskLassoCV MultiTaskElasticNet MultiTaskElasticNetCV",
            "linear_model._huber": "HuberRegressor",
            "linear_model._least_angle": "Lars LarsCV LassoLars LassoLarsCV LassoLarsIC",
            "linear_model._omp": "OrthogonalMatchingPursuit OrthogonalMatchingPursuitCV",
            "linear_model._passive_aggressive": "PassiveAggressiveRegressor",
            "linear_model._quantile": "QuantileRegressor",
            "linear_model._ridge": "Ridge RidgeCV",
            "linear_model._stochastic_gradient": "SGDRegressor",
            "linear_model._theil_sen": "TheilSenRegressor",
            "svm._classes": "LinearSVR",
        },
    ),
    **for_classes(
        classifier,
        {
            "linear_model._passive_aggressive": "PassiveAggressiveClassifier",
            "linear_model._perceptron": "Perceptron",
            "linear_model._ridge": "RidgeClassifier RidgeClassifierCV",
            "linear_model._stochastic_gradient": "SGDClassifier",
            "svm._classes": "LinearSVC",
        },
    ),
    **for_classes(generalised, {"linear_model._glm.glm": "PoissonRegressor GammaRegressor TweedieRegressor"}),
    **for_classes(logistic, {"linear_model._logistic": "LogisticRegression LogisticRegressionCV"}),
    **for_classes(perceptrons, {"neural_network._multilayer_perceptron": "MLPClassifier MLPRegressor"}),
    **for_classes(partial_least_squares, {"cross_decomposition._pls": "PLSRegression PLSCanonical CCA"}),
    **for_classes(k_means, {"cluster._kmeans": "KMeans MiniBatchKMeans"}),
    **for_classes(
        projection,
        {
            "decomposition._pca": "PCA",
            "decomposition._incremental_pca": "IncrementalPCA",
            "decomposition._truncated_svd": "TruncatedSVD",
        },
    ),
}
