"""Compares an artifact's outputs with the reference's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from compiler.artifact.signature import show_shape
from compiler.errors import VerificationError
from compiler.runtime.neo_runtime import element_errors
from compiler.verify.cases import Case

TOLERANCE = 1e-3
HALF_TOLERANCE = 1e-2  # float16 keeps three digits, and libraries round to it at different points


@dataclass(frozen=True)
class Agreement:
    error: float
    excused: int  # elements that agree only within their slack
    differences: list[float]  # the largest in each output


def compare(
    names: Sequence[str], outputs: Sequence[np.ndarray], case: Case, tolerance: float, reference: str
) -> Agreement:
    """Raises VerificationError for the first output that is wrong."""
    worst, excused, differences = 0.0, 0, []
    for i, (name, actual, expected) in enumerate(zip(names, outputs, case.outputs, strict=True)):
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            raise VerificationError(
                f"Output {name!r} is {actual.dtype} {show_shape(actual.shape)}, but {reference} gives "
                f"{expected.dtype} {show_shape(expected.shape)}, on {case}."
            )
        errors = element_errors(actual, expected)
        if case.slack and case.slack[i].shape == expected.shape:
            over = errors > tolerance
            errors = np.where(over, element_errors(actual, expected, case.slack[i]), errors)
            excused += int(over.sum())
        if (wrong := int((errors > tolerance).sum())) > 0:
            at = np.unravel_index(np.argmax(errors), errors.shape)
            size = f"an error of {errors[at]:.2g}, over the tolerance of {tolerance:g}"
            size = size if np.isfinite(errors[at]) else "an unbounded error"
            raise VerificationError(
                f"Output {name!r} differs from {reference} with {size}: "
                f"element {show_shape(list(map(int, at)))} is {actual[at]:.6g}, not {expected[at]:.6g}. "
                f"{wrong} of {errors.size} elements are wrong, on {case}. No artifact was written."
            )
        worst = max(worst, float(errors.max(initial=0)))
        with np.errstate(invalid="ignore"):
            differences.append(float(np.nan_to_num(np.abs(actual.astype(np.float64) - expected)).max(initial=0)))
    return Agreement(worst, excused, differences)
