"""What converters of estimators return, and the helpers that they share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, TypeAlias, TypeVar

import numpy as np

from compiler.errors import InputError
from compiler.loaders.onnx_writer import OnnxWriter, Wire
from compiler.loaders.pickles.allowed import qualified
from compiler.loaders.pickles.stored import Stored
from compiler.loaders.tabular.classes import are_names
from compiler.loaders.tabular.table import Table, one_target_flat
from compiler.loaders.tabular.versions import Version, parse_version


@dataclass(frozen=True)
class Prediction:
    outputs: dict[str, Wire]  # by the estimator's method that gives each
    classes: np.ndarray | None = None
    position: Wire | None = None  # of each row's label among the classes
    hidden: dict[str, Wire] = field(default_factory=dict)  # methods that only an estimator around this one calls
    target_classes: Sequence[np.ndarray] = ()  # with several targets, each one's own

    def adding(self, **methods: Wire) -> Prediction:
        return replace(self, hidden=self.hidden | methods)

    def has(self, method: str) -> bool:
        return method in self.outputs or method in self.hidden

    def of(self, method: str) -> Wire:
        if not self.has(method):
            raise InputError(f"it calls {method} of an inner estimator, which is not supported for that one.")
        return (self.outputs | self.hidden)[method]


Converter: TypeAlias = Callable[[Stored, Table], Prediction | Table]
Inner: TypeAlias = Callable[[Stored, Table], Prediction]  # converts a predictor that another one holds
MetaConverter: TypeAlias = Callable[[Stored, Table, Inner], Prediction]
AnyConverter = TypeVar("AnyConverter")


def for_classes(converter: AnyConverter, modules: Mapping[str, str]) -> dict[str, AnyConverter]:
    return dict.fromkeys(qualified({f"sklearn.{module}": names for module, names in modules.items()}), converter)


def version_of(estimator: Stored) -> Version:
    """Of the scikit-learn that saved it. It is empty for a class from another library."""
    return parse_version(str(estimator.get("_sklearn_version", default="")))


def dense(matrix: Any) -> np.ndarray:
    if not isinstance(matrix, Stored):
        return np.asarray(matrix)
    full = np.zeros(matrix.get("_shape", "shape"), matrix["data"].dtype)
    np.add.at(full, (np.repeat(np.arange(len(full)), np.diff(matrix["indptr"])), matrix["indices"]), matrix["data"])
    return full


def labels(o: OnnxWriter, classes: np.ndarray, position: Wire) -> Wire:
    return position if are_names(classes) else o.Gather(classes, position)


def at_position(o: OnnxWriter, classes: np.ndarray, position: Wire, **second: Wire) -> Prediction:
    return Prediction({"predict": labels(o, classes, position), **second}, classes, position)


def classified(o: OnnxWriter, classes: Any, deciding: Wire, **second: Wire) -> Prediction:
    """`deciding` has a score for each class, or one flag that is true for the second."""
    if not isinstance(classes, np.ndarray) or classes.ndim != 1:
        raise InputError("classifiers with several targets are not supported.")
    if deciding.dtype == "bool":
        position = o.cast(o.Reshape(deciding, [-1]), "int64")
    else:
        position = o.ArgMax(deciding, axis=1, keepdims=0)
    return at_position(o, classes, position, **second)


def regressed(o: OnnxWriter, y: Wire) -> Prediction:
    return Prediction({"predict": one_target_flat(o, y)})


def inliers(o: OnnxWriter, inside: Wire, scores: Wire) -> Prediction:
    label = o.Where(o.Reshape(inside, [-1]), 1, -1)
    return Prediction({"predict": label, "decision_function": o.Reshape(scores, [-1])})


def both_classes(o: OnnxWriter, second: Wire) -> Wire:
    return o.Concat(o.Sub(1.0, second), second, axis=1)


def by_margins(o: OnnxWriter, classes: Any, margins: Wire, zero_is_second: bool = False) -> Prediction:
    """With one margin for two classes, or else one for each."""
    if margins.shape[1] != 1:
        return classified(o, classes, margins, predict_proba=o.Softmax(margins, axis=1)).adding(
            decision_function=margins
        )
    second = (o.GreaterOrEqual if zero_is_second else o.Greater)(margins, 0.0)
    prediction = classified(o, classes, second, predict_proba=both_classes(o, o.Sigmoid(margins)))
    return prediction.adding(decision_function=one_target_flat(o, margins))


def as_columns(o: OnnxWriter, y: Wire) -> Wire:
    """In float64, with a vector as one column."""
    return o.cast(o.Unsqueeze(y, [1]) if y.rank == 1 else y, "float64")


def joined_columns(o: OnnxWriter, parts: Iterable[Wire]) -> Wire:
    return o.Concat(*(as_columns(o, part) for part in parts), axis=1)


def second_class(o: OnnxWriter, probabilities: Wire) -> Wire:
    return o.Gather(probabilities, 1, axis=1)


def one_hot(o: OnnxWriter, position: Wire | None, count: int) -> Wire:
    if position is None:
        raise InputError("an inner estimator is not a classifier of one target.")
    return o.cast(o.Equal(o.Unsqueeze(position, [-1]), np.arange(count)), "float64")


def total(o: OnnxWriter, terms: Iterable[Wire]) -> Wire:
    """Added in order, as scikit-learn does, so that ties fall as its do."""
    return reduce(o.Add, (o.cast(term, "float64") for term in terms))


def refuse_codes(table: Table) -> None:
    """For a step that computes on its columns."""
    for column in range(table.columns):
        if table.coded(column):
            raise InputError(
                f"it takes numbers, but input column {table.origin[column]} holds categories by their codes."
            )
