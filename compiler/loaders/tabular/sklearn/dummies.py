"""Baselines that ignore their input."""

from __future__ import annotations

import numpy as np

from compiler.errors import InputError
from compiler.loaders.pickles.stored import Stored
from compiler.loaders.tabular.sklearn.prediction import Prediction, classified, for_classes, regressed
from compiler.loaders.tabular.table import Table


def regressor(estimator: Stored, table: Table) -> Prediction:
    return regressed(table.writer, table.for_each_row(np.ravel(estimator["constant_"]).astype(np.float64)))


def classifier(estimator: Stored, table: Table) -> Prediction:
    strategy, classes, prior = estimator["strategy"], estimator["classes_"], estimator["class_prior_"]
    if strategy not in ("prior", "most_frequent", "constant") or estimator["n_outputs_"] != 1:
        raise InputError("only one target, and a strategy that is not random, are supported.")
    chosen = classes == estimator["constant"] if strategy == "constant" else np.arange(len(prior)) == prior.argmax()
    shares = table.for_each_row(np.asarray(prior if strategy == "prior" else chosen, np.float64))
    return classified(table.writer, classes, shares, predict_proba=shares)


CONVERTERS = {
    **for_classes(regressor, {"dummy": "DummyRegressor"}),
    **for_classes(classifier, {"dummy": "DummyClassifier"}),
}
