"""Voting, stacking, bagging and AdaBoost. Members that are all trees become one forest."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from compiler.errors import InputError
from compiler.loaders.onnx_writer import OnnxWriter, Wire
from compiler.loaders.pickles.stored import Stored
from compiler.loaders.tabular.sklearn.prediction import (
    Inner,
    Prediction,
    as_columns,
    at_position,
    classified,
    for_classes,
    joined_columns,
    one_hot,
    regressed,
    second_class,
    total,
    version_of,
)
from compiler.loaders.tabular.sklearn.trees import plain_trees
from compiler.loaders.tabular.table import Table, side_by_side


def voting(estimator: Stored, table: Table, inner: Inner) -> Prediction:
    o, members = table.writer, [inner(member, table) for member in estimator["estimators_"]]
    given = estimator["weights"] if estimator["weights"] is not None else np.ones(len(estimator["estimators"]))
    weights = [
        float(weight)
        for weight, (_, member) in zip(given, estimator["estimators"], strict=True)
        if isinstance(member, Stored)
    ]

    def weighted(parts: list[Wire]) -> Wire:
        return total(o, (o.Mul(o.cast(part, "float64"), weight) for part, weight in zip(parts, weights, strict=True)))

    if estimator.name == "VotingRegressor":
        return regressed(o, o.Div(weighted([member.of("predict") for member in members]), sum(weights)))
    classes = estimator["classes_"]
    if estimator["voting"] == "hard":
        return classified(o, classes, weighted([one_hot(o, member.position, len(classes)) for member in members]))
    shares = o.Div(weighted([member.of("predict_proba") for member in members]), sum(weights))
    return classified(o, classes, shares, predict_proba=shares)


def stacking(estimator: Stored, table: Table, inner: Inner) -> Prediction:
    o, classes = table.writer, estimator.get("classes_")
    if isinstance(classes, list):
        raise InputError("classifiers with several targets are not supported.")
    parts = []
    for member, method in zip(estimator["estimators_"], estimator["stack_method_"], strict=True):
        prediction = inner(member, table)
        y = prediction.position if method == "predict" and prediction.position else prediction.of(method)
        y = second_class(o, y) if method == "predict_proba" and len(classes) == 2 else y
        parts.append(
            table.derived(o.Unsqueeze(y, [1]) if y.rank == 1 else y).cast(y.dtype if y.is_float else "float64")
        )
    stacked = side_by_side(
        [*parts, *[table] * bool(estimator["passthrough"])], table.sparse and estimator["passthrough"]
    )
    final = inner(estimator["final_estimator_"], stacked)
    if classes is not None and final.position:
        others = {method: wire for method, wire in final.outputs.items() if method != "predict"}
        final = at_position(o, classes, final.position, **others).adding(**final.hidden)
    return final.adding(transform=stacked.wire)


def _bagged_shares(o: OnnxWriter, member: Prediction, count: int) -> Wire:
    """A member may have seen only some of the classes."""
    assert member.classes is not None
    own = (
        member.of("predict_proba") if member.has("predict_proba") else one_hot(o, member.position, len(member.classes))
    )
    return o.MatMul(o.cast(own, "float64"), np.eye(count)[member.classes.astype(int)])


def bagging(estimator: Stored, table: Table, inner: Inner) -> Prediction:
    o, classes = table.writer, estimator.get("classes_")
    pairs = list(zip(estimator["estimators_"], estimator["estimators_features_"], strict=True))
    forest = plain_trees(estimator["estimators_"], table)
    hidden = {}
    if forest:
        trees, checked = forest
        for tree, (member, features) in zip(trees, pairs, strict=True):
            tree.feature = features[np.maximum(tree.feature, 0)]
            if classes is not None:
                tree.values = tree.values @ np.eye(len(classes))[member["classes_"].astype(int)]
        sums = checked.through(trees, np.zeros(trees[0].values.shape[1]))
    else:
        members = [inner(member, table.select(features)) for member, features in pairs]
        sums = total(
            o, (it.of("predict") if classes is None else _bagged_shares(o, it, len(classes)) for it in members)
        )
        decisions = [it.of("decision_function") for it in members if it.has("decision_function")]
        if len({y.shape for y in decisions}) == 1:
            hidden["decision_function"] = o.Div(total(o, decisions), float(len(pairs)))
    mean = o.Div(sums, float(len(pairs)))
    return regressed(o, mean) if classes is None else classified(o, classes, mean, predict_proba=mean).adding(**hidden)


def _each_member(estimator: Stored, table: Table, inner: Inner) -> Wire:
    """The regressors' predictions, side by side."""
    members = estimator["estimators_"]
    forest = plain_trees(members, table)
    if not forest:
        return joined_columns(table.writer, (inner(member, table).of("predict") for member in members))
    trees, checked = forest
    return checked.through([replace(tree, first_output=i) for i, tree in enumerate(trees)], np.zeros(len(trees)))


def boosted_regressor(estimator: Stored, table: Table, inner: Inner) -> Prediction:
    """The weighted median: the least prediction that half of the weight does not exceed."""
    o, y = table.writer, _each_member(estimator, table.finite(), inner)
    weights = estimator["estimator_weights_"][: len(estimator["estimators_"])]
    at_most = o.LessOrEqual(o.Unsqueeze(y, [2]), o.Unsqueeze(y, [1]))
    below = o.ReduceSum(o.Where(at_most, weights[:, None], np.zeros(())), [1], keepdims=0)
    return regressed(o, o.ReduceMin(o.Where(o.GreaterOrEqual(below, float(weights.sum() / 2)), y, np.inf), [1]))


def _votes(estimator: Stored, table: Table, inner: Inner) -> Wire:
    o, members, count = table.writer, estimator["estimators_"], len(estimator["classes_"])
    weights = estimator["estimator_weights_"][: len(members)].tolist()
    uses_shares = estimator.get("algorithm") == "SAMME.R" and version_of(estimator) < (1, 6)
    against = -1 / (count - 1) if version_of(estimator) >= (1, 3, 2) else 0
    ballots = np.where(np.eye(count), 1, against).astype(np.float64)
    least = float(np.finfo(np.float64).eps)
    centring = (count - 1) * (np.eye(count) - 1 / count)
    forest = plain_trees(members, table)
    if forest:
        trees, checked = forest
        for tree, weight in zip(trees, weights, strict=True):
            leaves = tree.values
            tree.values = np.log(leaves.clip(least)) @ centring if uses_shares else weight * ballots[leaves.argmax(1)]
        return checked.through(trees, np.zeros(count))
    found = [inner(member, table) for member in members]
    if uses_shares:
        return o.MatMul(
            total(o, (o.Log(o.Max(as_columns(o, it.of("predict_proba")), least)) for it in found)), centring
        )
    return total(o, (o.Gather(weight * ballots, it.position) for it, weight in zip(found, weights, strict=True)))


def boosted_classifier(estimator: Stored, table: Table, inner: Inner) -> Prediction:
    o, classes = table.writer, estimator["classes_"]
    if len(classes) < 2:
        raise InputError("it was fitted on one class.")
    votes = o.Div(_votes(estimator, table.finite(), inner), float(estimator["estimator_weights_"].sum()))
    shares = o.Softmax(o.Div(votes, len(classes) - 1.0), axis=1)
    decision = votes if len(classes) > 2 else o.Sub(second_class(o, votes), o.Gather(votes, 0, axis=1))
    return classified(o, classes, votes, predict_proba=shares).adding(decision_function=decision)


CONVERTERS = {
    **for_classes(voting, {"ensemble._voting": "VotingClassifier VotingRegressor"}),
    **for_classes(stacking, {"ensemble._stacking": "StackingClassifier StackingRegressor"}),
    **for_classes(bagging, {"ensemble._bagging": "BaggingClassifier BaggingRegressor"}),
    **for_classes(boosted_regressor, {"ensemble._weight_boosting": "AdaBoostRegressor"}),
    **for_classes(boosted_classifier, {"ensemble._weight_boosting": "AdaBoostClassifier"}),
}
