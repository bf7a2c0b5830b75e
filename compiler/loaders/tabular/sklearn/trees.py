"""Trees and their ensembles. Leaves are added in float64 and in scikit-learn's order, so that ties fall as its do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from compiler.errors import InputError
from compiler.ir.trees import Trees
from compiler.loaders.pickles.stored import Stored
from compiler.loaders.tabular.categories import categories_in, rounded_down
from compiler.loaders.tabular.sklearn.encoders import ordinal_encoder
from compiler.loaders.tabular.sklearn.prediction import (
    Prediction,
    by_margins,
    classified,
    for_classes,
    inliers,
    regressed,
    version_of,
)
from compiler.loaders.tabular.table import Table, one_target_flat, side_by_side

_NUMERIC_SPLIT = 0  # values of a node's split_kind
_HASHED_SPLIT = 2


def _tree(estimator: Stored) -> Trees:
    nodes, values = estimator["tree_"]["nodes"], estimator["tree_"]["values"]
    missing_left = nodes["missing_go_to_left"] != 0 if version_of(estimator) >= (1, 3) else False
    left, right, values = nodes["left_child"], nodes["right_child"], values.reshape(len(nodes), -1)
    return Trees(left, right, nodes["feature"], nodes["threshold"], missing_left, values)


def _takes_nan(estimator: Stored, member: Stored) -> bool:
    """Whether the version that saved a tree or a forest predicts from NaN. `member` is one of its trees."""
    version = version_of(estimator)
    if version >= (1, 9):
        return version >= (1, 10) or member["splitter"] == "random" or not member.name.startswith("Extra")
    if member["criterion"] == "absolute_error" or member.get("monotonic_cst") is not None:
        return False
    if member["splitter"] == "random":
        return version >= (1, 6)
    return version >= ((1, 3) if member is estimator else (1, 4))


def _numbered(estimator: Stored, table: Table) -> list[Table]:
    """The categorical columns as their codes, with NaN for an unknown category, and then any other columns."""
    categorical = estimator["is_categorical_"]
    encoder = estimator["_preprocessor"]["transformers_"][0][1]
    codes = ordinal_encoder(encoder, table.select(categorical))
    return [codes] if categorical.all() else [codes, table.select(~categorical)]


def _hashed_left(seed: int, count: int) -> np.ndarray:
    """The codes that an extra tree's split sends left: those with an odd lowbias32 hash."""
    mixed = np.arange(count, dtype=np.uint32) ^ np.uint32(seed)
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        mixed = (mixed ^ (mixed >> shift)) * np.uint32(factor)
    return np.flatnonzero((mixed ^ (mixed >> 16)) & 1)


def _categorical_splits(member: Stored, counts: np.ndarray) -> dict[int, np.ndarray]:
    """From 1.10. `counts` has each column's number of categories."""
    nodes, ranges = member["tree_"]["nodes"], {}
    for i in np.flatnonzero((nodes["left_child"] >= 0) & (nodes["split_kind"] != _NUMERIC_SPLIT)):
        words = nodes["left_cat_bitset"][i]
        is_hashed = nodes["split_kind"][i] == _HASHED_SPLIT
        chosen = _hashed_left(words[0], counts[nodes["feature"][i]]) if is_hashed else categories_in(words)
        ranges[int(i)] = rounded_down(chosen)
    return ranges


def _predicting_tree(estimator: Stored) -> Trees:
    tree = _tree(estimator)
    if estimator.name.endswith("Classifier") and version_of(estimator) < (1, 4):  # the leaves hold counts
        total = tree.values.sum(axis=1, keepdims=True)
        tree.values = tree.values / np.where(total == 0, 1, total)
    return tree


def plain_trees(members: Sequence[Stored], table: Table) -> tuple[list[Trees], Table] | None:
    """If an ensemble's members are all trees on numbers: those, and the table as they read it."""
    if any(".tree." not in member.kind or member.get("is_categorical_") is not None for member in members):
        return None
    checked = table.cast("float32").finite(allow_nan=_takes_nan(members[0], members[0]))
    return list(map(_predicting_tree, members)), checked


def forest(estimator: Stored, table: Table) -> Prediction:
    o, members = table.writer, estimator["estimators_"] if ".ensemble." in estimator.kind else [estimator]
    trees, is_classifier = list(map(_predicting_tree, members)), estimator.name.endswith("Classifier")
    if (categorical := estimator.get("is_categorical_")) is not None:
        order = np.argsort(~categorical, kind="stable")
        table = side_by_side(_numbered(estimator, table), sparse=False).select(np.argsort(order))
        for tree, member in zip(trees, members, strict=True):
            tree.ranges = _categorical_splits(member, estimator["_categorical_counts"])
    table = table.cast("float32").finite(allow_nan=_takes_nan(estimator, members[0]))
    mean = o.Div(table.through(trees, np.zeros(trees[0].values.shape[1])), float(len(trees)))
    return classified(o, estimator["classes_"], mean, predict_proba=mean) if is_classifier else regressed(o, mean)


def _starting_margins(estimator: Stored, outputs: int) -> np.ndarray:
    start = estimator["init_"]
    if not isinstance(start, Stored):
        return np.zeros(outputs)
    if start.name == "DummyRegressor":
        return np.ravel(start["constant_"]).astype(np.float64)
    if start.name != "DummyClassifier" or start["strategy"] != "prior":
        raise InputError(f"init={start.name} is not supported.")
    least = np.finfo(np.float64 if version_of(estimator) >= (1, 8) else np.float32).eps
    prior = np.clip(start["class_prior_"], least, 1 - least)
    if outputs > 1:
        return np.log(prior) - np.log(prior).mean() * (version_of(estimator) >= (1, 4))
    return np.log(prior[1:] / (1 - prior[1:])) * (0.5 if estimator["loss"] == "exponential" else 1)


def gradient_boosting(estimator: Stored, table: Table) -> Prediction:
    o, stages, trees = table.writer, estimator["estimators_"], []
    for (_, output), member in np.ndenumerate(stages):
        tree = _tree(member)
        trees.append(replace(tree, values=tree.values * estimator["learning_rate"], first_output=output))
    margins = table.cast("float32").finite().through(trees, _starting_margins(estimator, stages.shape[1]))
    if estimator.name.endswith("Regressor"):
        return regressed(o, margins)
    doubled = o.Mul(margins, 2.0) if estimator["loss"] == "exponential" else margins
    prediction = by_margins(o, estimator["classes_"], doubled, zero_is_second=version_of(estimator) >= (1, 4))
    return prediction.adding(decision_function=one_target_flat(o, margins))


def _histogram_tree(predictor: Stored, output: int, known: Any) -> Trees:
    nodes = predictor["nodes"]
    names, left = nodes.dtype.names, np.where(nodes["is_leaf"], -1, nodes["left"].astype(np.int64))
    threshold = nodes["num_threshold" if "num_threshold" in names else "threshold"]
    missing_left, values = nodes["missing_go_to_left"] != 0, nodes["value"][:, None]
    tree = Trees(left, nodes["right"].astype(np.int64), nodes["feature_idx"], threshold, missing_left, values)
    for i in np.flatnonzero(nodes["is_categorical"] & (left >= 0)) if "is_categorical" in names else ():
        chosen = categories_in(predictor["raw_left_cat_bitsets"][nodes["bitset_idx"][i]])
        # An unknown category counts as missing, so list the side that missing values do not take.
        if missing_left[i]:
            chosen = np.setdiff1d(known[nodes["feature_idx"][i]], chosen)
            tree.left[i], tree.right[i], missing_left[i] = tree.right[i], tree.left[i], False
        tree.ranges[int(i)] = rounded_down(chosen)
    return replace(tree, first_output=output)


def histogram_boosting(estimator: Stored, table: Table) -> Prediction:
    o, loss, known = table.writer, estimator["loss"], estimator.get("_bin_mapper", "bin_mapper_").get("bin_thresholds_")
    if not isinstance(loss, str):
        raise InputError("a loss object is not supported.")
    if estimator.get("_preprocessor"):
        table = side_by_side(_numbered(estimator, table), sparse=False)
    rounds = estimator["_predictors"]
    trees = [_histogram_tree(predictor, k, known) for group in rounds for k, predictor in enumerate(group)]
    margins = table.through(trees, np.ravel(estimator["_baseline_prediction"]).astype(np.float64))
    if estimator.name.endswith("Classifier"):
        return by_margins(o, estimator["classes_"], margins)
    return regressed(o, o.Exp(margins) if loss in ("poisson", "gamma") else margins)


def _expected_depth(samples: Any) -> np.ndarray:
    """Of a search that fails, in a random binary tree of that many samples."""
    n = np.maximum(samples, 3.0)
    return np.where(samples > 2, 2 * (np.log(n - 1) + np.euler_gamma) - 2 * (n - 1) / n, samples == 2)


def isolation_forest(estimator: Stored, table: Table) -> Prediction:
    o, members, trees = table.writer, estimator["estimators_"], []
    for member, features in zip(members, estimator["estimators_features_"], strict=True):
        tree = _tree(member)
        depth = np.zeros(len(tree.left))
        for split in np.flatnonzero(tree.left >= 0):  # children follow their parent
            depth[tree.left[split]] = depth[tree.right[split]] = depth[split] + 1
        tree.values = (depth + _expected_depth(member["tree_"]["nodes"]["n_node_samples"]))[:, None]
        if estimator["_max_features"] != table.columns:
            tree.feature = features[np.maximum(tree.feature, 0)]
        trees.append(tree)
    typical = float(len(trees) * _expected_depth(np.array(estimator["max_samples_"])))
    if not typical:
        raise InputError("it was fitted on one sample.")
    table = table.cast("float32") if version_of(estimator) >= (1, 6) else table.cast("float32").finite()
    depths = table.through(trees, np.zeros(1))
    scores = o.Sub(-float(estimator["offset_"]), o.Exp(o.Mul(depths, float(-np.log(2) / typical))))
    return inliers(o, o.GreaterOrEqual(scores, 0.0), scores)


def _kinds(stems: str) -> str:
    return " ".join(f"{stem}{kind}" for stem in stems.split() for kind in ("Classifier", "Regressor"))


CONVERTERS = {
    **for_classes(forest, {"tree._classes": _kinds("DecisionTree ExtraTree")}),
    **for_classes(forest, {"ensemble._forest": _kinds("RandomForest ExtraTrees")}),
    **for_classes(gradient_boosting, {"ensemble._gb": _kinds("GradientBoosting")}),
    **for_classes(
        histogram_boosting, {"ensemble._hist_gradient_boosting.gradient_boosting": _kinds("HistGradientBoosting")}
    ),
    **for_classes(isolation_forest, {"ensemble._iforest": "IsolationForest"}),
}
