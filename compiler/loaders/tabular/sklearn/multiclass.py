"""The wrappers that build several classes, or several targets, from simpler estimators."""

from __future__ import annotations

import numpy as np

from compiler.errors import InputError
from compiler.loaders.onnx_writer import OnnxWriter, Wire
from compiler.loaders.pickles.stored import Stored
from compiler.loaders.tabular.classes import are_names
from compiler.loaders.tabular.sklearn.prediction import (
    Inner,
    Prediction,
    as_columns,
    at_position,
    both_classes,
    classified,
    for_classes,
    joined_columns,
    regressed,
    second_class,
    version_of,
)
from compiler.loaders.tabular.table import Table, one_target_flat, side_by_side
from compiler.onnx_tools import svm_graph


def _binary_scores(o: OnnxWriter, members: list[Prediction]) -> Wire:
    def score(member: Prediction) -> Wire:
        if member.classes is None:
            return member.of("predict")
        if member.has("decision_function"):
            return member.of("decision_function")
        return second_class(o, member.of("predict_proba"))

    return joined_columns(o, map(score, members))


def _threshold(member: Prediction) -> float:
    return 0.0 if member.has("decision_function") else 0.5


def constant_predictor(estimator: Stored, table: Table, inner: Inner) -> Prediction:
    """It stands in for a label that every training row had, or that none had."""
    o, y = table.writer, table.for_each_row(np.ravel(estimator["y_"]).astype(np.float64))
    prediction = classified(o, np.arange(2), o.Greater(y, 0.5), predict_proba=both_classes(o, y))
    return prediction.adding(decision_function=one_target_flat(o, y))


def one_against_rest(estimator: Stored, table: Table, inner: Inner) -> Prediction:
    o, members = table.writer, [inner(member, table) for member in estimator["estimators_"]]
    kind = estimator["label_binarizer_"]["y_type_"]
    scores = _binary_scores(o, members)
    methods = {}
    if all(member.has("predict_proba") for member in members):
        shares = joined_columns(o, (second_class(o, member.of("predict_proba")) for member in members))
        sums = o.ReduceSum(shares, [1])
        normalised = (
            both_classes(o, shares) if len(members) == 1 else o.Div(shares, o.Where(o.Equal(sums, 0.0), 1.0, sums))
        )
        methods["predict_proba"] = shares if kind.startswith("multilabel") else normalised
    if all(member.has("decision_function") for member in members):
        methods["decision_function"] = one_target_flat(o, scores)
    shown = dict(list(methods.items())[:1])
    passes = o.Greater(scores, _threshold(members[0]))
    if kind.startswith("multilabel"):
        return Prediction({"predict": o.cast(passes, "int64"), **shown})
    if kind == "binary":
        return classified(o, estimator["classes_"], passes, **shown).adding(**methods)
    last_wins = version_of(estimator) < (1, 8)
    position = o.ArgMax(scores, axis=1, keepdims=0, select_last_index=int(last_wins))
    return at_position(o, estimator["classes_"], position, **shown).adding(**methods)


def one_against_one(estimator: Stored, table: Table, inner: Inner) -> Prediction:
    if estimator.get("pairwise_indices_") is not None:
        raise InputError("a precomputed kernel is not supported.")
    o, classes, members = (
        table.writer,
        estimator["classes_"],
        [inner(member, table) for member in estimator["estimators_"]],
    )
    first_wins = o.Equal(joined_columns(o, (member.of("predict") for member in members)), 0.0)
    confidence = o.MatMul(_binary_scores(o, members), -svm_graph.pair_signs(len(classes), "float64"))
    margin = o.Div(confidence, o.Mul(o.Add(o.Abs(confidence), 1.0), 3.0))
    scores = o.Add(svm_graph.votes(o, first_wins, len(classes), "float64"), margin)
    if len(classes) > 2:
        return classified(o, classes, scores, decision_function=scores)
    second = second_class(o, scores)
    return classified(o, classes, o.Greater(second, _threshold(members[0])), decision_function=second)


def output_codes(estimator: Stored, table: Table, inner: Inner) -> Prediction:
    o = table.writer
    scores = _binary_scores(o, [inner(member, table) for member in estimator["estimators_"]])
    gaps = o.Sub(o.Unsqueeze(scores, [1]), estimator["code_book_"].astype(np.float64))
    return classified(o, estimator["classes_"], o.Neg(o.ReduceSumSquare(gaps, [2], keepdims=0)))


def several_targets(estimator: Stored, table: Table, inner: Inner) -> Prediction:
    o, members = table.writer, [inner(member, table) for member in estimator["estimators_"]]
    lists = [member.classes for member in members if member.classes is not None]
    if not lists:
        return regressed(o, joined_columns(o, (member.of("predict") for member in members)))
    classes = np.unique(np.concatenate(lists))
    labels = [
        o.Gather(np.searchsorted(classes, own) if are_names(classes) else own.astype(classes.dtype), member.position)
        for own, member in zip(lists, members, strict=True)
    ]
    outputs = {"predict": o.Concat(*(o.Unsqueeze(label, [1]) for label in labels), axis=1)}
    if all(member.has("predict_proba") for member in members):
        outputs |= {f"predict_proba {i}": member.of("predict_proba") for i, member in enumerate(members)}
    return Prediction(outputs, classes, target_classes=lists)


def _response(o: OnnxWriter, member: Prediction, method: str) -> Wire:
    return as_columns(o, second_class(o, member.of(method)) if method == "predict_proba" else member.of(method))


def chain(estimator: Stored, table: Table, inner: Inner) -> Prediction:
    o, method = table.writer, estimator.get("chain_method_", default="predict")
    table = table.finite()
    members = []
    for member in estimator["estimators_"]:
        members.append(inner(member, table))
        table = side_by_side([table, table.derived(_response(o, members[-1], method))], table.sparse)
    members = [members[i] for i in np.argsort(estimator["order_"])]
    methods = ["predict", "predict_proba"] if members[0].has("predict_proba") else ["predict"]
    return Prediction({name: o.Concat(*(_response(o, member, name) for member in members), axis=1) for name in methods})


CONVERTERS = {
    **for_classes(constant_predictor, {"multiclass": "_ConstantPredictor"}),
    **for_classes(one_against_rest, {"multiclass": "OneVsRestClassifier"}),
    **for_classes(one_against_one, {"multiclass": "OneVsOneClassifier"}),
    **for_classes(output_codes, {"multiclass": "OutputCodeClassifier"}),
    **for_classes(several_targets, {"multioutput": "MultiOutputClassifier MultiOutputRegressor"}),
    **for_classes(chain, {"multioutput": "ClassifierChain RegressorChain"}),
}
