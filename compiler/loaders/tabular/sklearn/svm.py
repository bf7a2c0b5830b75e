"""The support vector machines that scikit-learn takes from libsvm."""

from __future__ import annotations

import numpy as np

from compiler.loaders.onnx_writer import Wire
from compiler.loaders.pickles.stored import Stored
from compiler.loaders.tabular.sklearn.prediction import Prediction, classified, dense, for_classes, inliers, regressed
from compiler.loaders.tabular.table import Table
from compiler.onnx_tools import svm_graph


def _decisions(estimator: Stored, table: Table, weights: np.ndarray) -> Wire:
    kind = estimator["kernel"] if isinstance(estimator["kernel"], str) else "a function"
    kernel = svm_graph.SvmKernel(kind, *(float(estimator[name]) for name in ("_gamma", "coef0", "degree")))
    vectors, x = dense(estimator["support_vectors_"]), table.finite().cast("float64").wire
    table.expect_rows_like(vectors)
    return svm_graph.decisions(table.writer, x, kernel, vectors, weights, estimator["_intercept_"])


def one_output(estimator: Stored, table: Table) -> Prediction:
    o, y = table.writer, _decisions(estimator, table, dense(estimator["_dual_coef_"]).T)
    return inliers(o, o.Greater(y, 0.0), y) if estimator.name == "OneClassSVM" else regressed(o, y)


def classifier(estimator: Stored, table: Table) -> Prediction:
    o, classes = table.writer, estimator["classes_"]
    count, weights = len(classes), svm_graph.pair_weights(dense(estimator["_dual_coef_"]), estimator["_n_support"])
    pairs = _decisions(estimator, table, weights)
    votes = svm_graph.votes(o, o.Greater(pairs, 0.0), count, "float64")
    if count == 2:
        scores = o.Reshape(o.Neg(pairs), [-1])
    elif estimator["decision_function_shape"] == "ovo":
        scores = pairs
    else:
        confidence = o.MatMul(pairs, svm_graph.pair_signs(count, "float64"))
        scores = o.Add(votes, o.Div(confidence, o.Mul(o.Add(o.Abs(confidence), 1.0), 3.0)))
        votes = scores if estimator.get("break_ties") else votes
    if not (slope := np.asarray(estimator.get("_probA", "probA_", default=()))).size:
        return classified(o, classes, votes, decision_function=scores)
    matrix = svm_graph.coupling_matrix(o, pairs, slope, estimator.get("_probB", "probB_"), count)
    probabilities = o.own("Couple", [matrix], "float64", (None, count))
    return classified(o, classes, votes, predict_proba=probabilities).adding(decision_function=scores)


def kernel_ridge(estimator: Stored, table: Table) -> Prediction:
    kind = {"polynomial": "poly"}.get(estimator["kernel"], estimator["kernel"])
    gamma = 1 / table.columns if estimator["gamma"] is None else estimator["gamma"]
    kernel = svm_graph.SvmKernel(
        kind if isinstance(kind, str) else "a function",
        float(gamma),
        float(estimator["coef0"]),
        float(estimator["degree"]),
    )
    vectors = dense(estimator["X_fit_"]).astype(np.float64)
    weights = estimator["dual_coef_"].reshape(len(vectors), -1).astype(np.float64)
    table.expect_rows_like(vectors)
    x = table.finite().cast("float64").wire
    return regressed(
        table.writer, svm_graph.decisions(table.writer, x, kernel, vectors, weights, np.zeros(weights.shape[1]))
    )


CONVERTERS = {
    **for_classes(kernel_ridge, {"kernel_ridge": "KernelRidge"}),
    **for_classes(one_output, {"svm._classes": "SVR NuSVR OneClassSVM"}),
    **for_classes(classifier, {"svm._classes": "SVC NuSVC"}),
}
