"""libsvm's prediction as ONNX operators, for both scikit-learn's models and ONNX's own SVM operators.

`o` adds operators, as `OnnxWriter` and the importer's `Operators` both do. Classes are compared in pairs (i, j), i < j.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np

from compiler.errors import InputError

MAX_CLASSES = 128  # the pairs' weights are stored dense
_LEAST_PROBABILITY = 1e-7


@dataclass(frozen=True)
class SvmKernel:
    kind: str
    gamma: float
    coef0: float
    degree: float


def decisions(o: Any, x: Any, kernel: SvmKernel, vectors: np.ndarray, weights: np.ndarray, bias: np.ndarray) -> Any:
    """`weights` is [vectors, decisions]."""
    if kernel.kind == "linear":
        return o.Add(o.MatMul(x, vectors.T @ weights), bias)
    if kernel.kind == "rbf":
        centre = vectors.mean(axis=0)  # keeps the terms of the expanded square small
        x, vectors = o.Sub(x, centre), vectors - centre
        lengths = o.Add(o.ReduceSumSquare(x, [1]), (vectors**2).sum(axis=1))
        similar = o.Exp(o.Mul(o.Add(o.MatMul(x, -2 * vectors.T), lengths), -kernel.gamma))
    elif kernel.kind in ("poly", "sigmoid"):
        inner = o.Add(o.Mul(o.MatMul(x, vectors.T.copy()), kernel.gamma), kernel.coef0)
        similar = o.Pow(inner, kernel.degree) if kernel.kind == "poly" else o.Tanh(inner)
    else:
        raise InputError(f"the kernel {kernel.kind!r} is not supported.")
    return o.Add(o.MatMul(similar, weights), bias)


def pair_weights(coefficients: np.ndarray, counts: Sequence[int]) -> np.ndarray:
    """From libsvm's [classes - 1, vectors], whose vectors are sorted by class."""
    if len(counts) > MAX_CLASSES:
        raise InputError(f"it has {len(counts)} classes, over the limit of {MAX_CLASSES} for an SVM.")
    owner, pairs = np.repeat(np.arange(len(counts)), counts), combinations(range(len(counts)), 2)
    return np.stack([coefficients[j - 1] * (owner == i) + coefficients[i] * (owner == j) for i, j in pairs], axis=1)


def pair_signs(classes: int, dtype: Any) -> np.ndarray:
    """[pairs, classes]: 1 for a pair's first class, and -1 for its second."""
    first, second = np.triu_indices(classes, 1)
    return np.eye(classes, dtype=dtype)[first] - np.eye(classes, dtype=dtype)[second]


def votes(o: Any, first_wins: Any, classes: int, dtype: str) -> Any:
    return o.Add(o.MatMul(o.cast(first_wins, dtype), pair_signs(classes, dtype)), np.arange(classes, dtype=dtype))


def coupling_matrix(o: Any, scores: Any, slope: np.ndarray, offset: np.ndarray, classes: int) -> Any:
    """[rows, classes, classes], for the Couple operator."""
    first = o.Clip(o.Sigmoid(o.Sub(o.Mul(scores, -slope), offset)), _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
    pair, upper = np.zeros((classes, classes), np.int64), np.triu(np.ones((classes, classes), bool), 1)
    pair[upper] = np.arange(upper.sum())
    spread, same = o.Gather(first, pair + pair.T, axis=1), np.eye(classes, dtype=bool)
    losing = o.Where(same, 0.0, o.Where(upper, o.Sub(1.0, spread), spread))  # of the row's class, to the column's
    return o.Where(same, o.ReduceSumSquare(losing, [2]), o.Mul(losing, o.Sub(losing, 1.0)))
