"""How far outputs are from those expected. The self-test, in `runtime/c/self_test.c`, measures in the same ways."""

from __future__ import annotations

from typing import Any

import numpy as np

_SMALLEST_SCALE = 1e-3  # of an output's largest element, or of 1 where that is larger


def element_errors(actual: np.ndarray, expected: np.ndarray, slack: Any = 0.0) -> np.ndarray:
    """Each element's error beyond `slack`, relative to its own size plus the output's typical size.

    Integers must be within their slack, and NaN and infinity must appear in the same places.
    """
    same = (actual == expected) | ((actual != actual) & (expected != expected)) | np.isinf(slack)
    if expected.dtype.kind != "f":
        close = (np.asarray(slack) > 0) & (np.abs(actual.astype(np.float64) - expected) <= slack)
        return np.where(same | close, 0.0, np.inf)
    size = np.abs(expected.astype(np.float64))
    ordinary = size[np.isfinite(size) & (size > 0)]
    floor = _SMALLEST_SCALE * min(float(ordinary.max(initial=0)), 1.0)
    underflow = 1e-4 if expected.dtype == np.float16 else 1e-34  # below this, too few digits are left to compare
    typical = max(float(np.median(ordinary)) if ordinary.size else 0.0, floor, underflow)
    with np.errstate(invalid="ignore"):
        errors = np.maximum(np.abs(actual.astype(np.float64) - expected) - slack, 0) / (size + typical)
    return np.where(same, 0.0, np.where(np.isnan(errors), np.inf, errors))


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def divergences(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """The Kullback-Leibler divergence of each row of logits from the expected one."""
    wanted = _log_softmax(expected)
    return (np.exp(wanted) * (wanted - _log_softmax(actual))).sum(-1)


def logit_errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Each row's largest error, relative to its largest logit, or to 1."""
    return np.abs(actual - expected).max(-1) / np.maximum(np.abs(expected).max(-1), 1)


def condensed(logits: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Each row's logits for these ids, and then one that stands for all the others."""
    rest = logits.astype(np.float64)
    np.put_along_axis(rest, ids, -np.inf, -1)
    others = np.logaddexp.reduce(rest, -1, keepdims=True)
    return np.hstack([np.take_along_axis(logits, ids, -1), others]).astype(np.float32)
