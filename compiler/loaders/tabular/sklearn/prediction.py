"""What converters of estimators return, and the helpers that they share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from compiler.errors import InputError
from compiler.loaders.onnx_writer import OnnxWriter, Wire
from compiler.loaders.pickles.allowed import qualified
from compiler.loaders.pickles.stored import Stored
from compiler.loaders.tabular.table import Table, one_target_flat
from compiler.loaders.tabular.versions import Version, parse_version


@dataclass(frozen=True)
class Prediction:
    outputs: dict[str, Wire]  # by the estimator's method that gives each
    classes: np.ndarray | None = None


Converter: TypeAlias = Callable[[Stored, Table], Prediction | Table]


def for_classes(converter: Converter, modules: Mapping[str, str]) -> dict[str, Converter]:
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


def are_names(classes: np.ndarray) -> bool:
    return classes.dtype.kind not in "biuf"


def labels(o: OnnxWriter, classes: np.ndarray, position: Wire) -> Wire:
    return position if are_names(classes) else o.Gather(classes, position)


def classified(o: OnnxWriter, classes: Any, deciding: Wire, **second: Wire) -> Prediction:
    """`deciding` has a score for each class, or one flag that is true for the second."""
    if not isinstance(classes, np.ndarray) or classes.ndim != 1:
        raise InputError("classifiers with several targets are not supported.")
    if deciding.dtype == "bool":
        position = o.cast(o.Reshape(deciding, [-1]), "int64")
    else:
        position = o.ArgMax(deciding, axis=1, keepdims=0)
    return Prediction({"predict": labels(o, classes, position), **second}, classes)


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
        return classified(o, classes, margins, predict_proba=o.Softmax(margins, axis=1))
    second = (o.GreaterOrEqual if zero_is_second else o.Greater)(margins, 0.0)
    return classified(o, classes, second, predict_proba=both_classes(o, o.Sigmoid(margins)))
