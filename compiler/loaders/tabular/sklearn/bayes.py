"""Naive Bayes and discriminant analysis: classifiers that give each class a log-likelihood."""

from __future__ import annotations

import numpy as np

from compiler.loaders.onnx_writer import Wire
from compiler.loaders.pickles.stored import Stored
from compiler.loaders.tabular.lookups import pick
from compiler.loaders.tabular.sklearn.prediction import Prediction, by_margins, classified, for_classes, second_class
from compiler.loaders.tabular.table import Table


def _by_likelihood(estimator: Stored, table: Table, logs: Wire) -> Prediction:
    return classified(table.writer, estimator["classes_"], logs, predict_proba=table.writer.Softmax(logs, axis=1))


def gaussian(estimator: Stored, table: Table) -> Prediction:
    o = table.writer
    means, variances = (np.asarray(each, np.float64) for each in (estimator["theta_"], estimator.get("var_", "sigma_")))
    table.expect_rows_like(np.vstack([means - np.sqrt(variances), means + np.sqrt(variances)]))
    gaps = o.Sub(o.Unsqueeze(table.finite().cast("float64").wire, [1]), means)
    squares = o.ReduceSum(o.Div(o.Mul(gaps, gaps), variances), [2], keepdims=0)
    with np.errstate(divide="ignore"):
        base = np.log(estimator["class_prior_"]) - 0.5 * np.log(2 * np.pi * variances).sum(axis=1)
    return _by_likelihood(estimator, table, o.Sub(base.astype(np.float64), o.Mul(squares, 0.5)))


def counting(estimator: Stored, table: Table) -> Prediction:
    uses_prior = estimator.name == "MultinomialNB" or len(estimator["classes_"]) == 1
    prior = estimator["class_log_prior_"] if uses_prior else 0
    return _by_likelihood(estimator, table, table.finite().times(estimator["feature_log_prob_"].T, prior))


def bernoulli(estimator: Stored, table: Table) -> Prediction:
    o, table, present = table.writer, table.finite(), estimator["feature_log_prob_"]
    if estimator["binarize"] is not None:
        table = table.derived(o.cast(o.Greater(table.wire, float(estimator["binarize"])), table.dtype))
    absent = np.log(1 - np.exp(present))
    logs = table.times((present - absent).T, estimator["class_log_prior_"] + absent.sum(axis=1))
    return _by_likelihood(estimator, table, logs)


def categorical(estimator: Stored, table: Table) -> Prediction:
    o, tables = table.writer, [logs.T for logs in estimator["feature_log_prob_"]]
    for column, logs in enumerate(tables):
        table.expect_categories(column, np.arange(len(logs)))
    x = table.wire
    known = o.And(o.Greater(x, -1.0), o.Less(x, np.array(list(map(len, tables)), table.dtype)))
    codes = o.cast(o.require(o.Where(known, x, 0.0), known), "int32")
    logs = o.ReduceSum(pick(o, tables, codes), [1], keepdims=0)
    return _by_likelihood(estimator, table, o.Add(logs, estimator["class_log_prior_"]))


def linear_discriminant(estimator: Stored, table: Table) -> Prediction:
    table = table.finite()
    margins = table.times(estimator["coef_"].T, estimator["intercept_"])
    prediction = by_margins(table.writer, estimator["classes_"], margins)
    if estimator["solver"] == "lsqr":
        return prediction
    axes = estimator["scalings_"][:, : estimator["_max_components"]]
    return prediction.adding(
        transform=table.times(axes, -estimator["xbar_"] @ axes if estimator["solver"] == "svd" else 0)
    )


def quadratic_discriminant(estimator: Stored, table: Table) -> Prediction:
    o, table = table.writer, table.finite().cast("float64")
    table.expect_rows_like(estimator["means_"])
    parts = []
    for mean, axes, variances, prior in zip(
        *(estimator[name] for name in ("means_", "rotations_", "scalings_", "priors_")), strict=True
    ):
        whitened = table.holding(o.Sub(table.wire, mean.astype("f8"))).times(axes * variances**-0.5, 0)
        base = np.log(prior) - 0.5 * np.log(variances).sum()
        parts.append(o.Sub(float(base), o.Mul(o.ReduceSumSquare(whitened, [1]), 0.5)))
    logs = o.Concat(*parts, axis=1)
    decision = logs if len(parts) > 2 else o.Sub(second_class(o, logs), o.Gather(logs, 0, axis=1))
    return _by_likelihood(estimator, table, logs).adding(decision_function=decision)


CONVERTERS = {
    **for_classes(gaussian, {"naive_bayes": "GaussianNB"}),
    **for_classes(counting, {"naive_bayes": "MultinomialNB ComplementNB"}),
    **for_classes(bernoulli, {"naive_bayes": "BernoulliNB"}),
    **for_classes(categorical, {"naive_bayes": "CategoricalNB"}),
    **for_classes(linear_discriminant, {"discriminant_analysis": "LinearDiscriminantAnalysis"}),
    **for_classes(quadratic_discriminant, {"discriminant_analysis": "QuadraticDiscriminantAnalysis"}),
}
