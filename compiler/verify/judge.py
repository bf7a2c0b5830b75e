"""Compares an artifact's outputs with the reference's, and decides whether rounding alone explains a mismatch."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from compiler.artifact.measures import element_errors
from compiler.artifact.signature import show_shape
from compiler.errors import VerificationError
from compiler.verify.cases import Case
from compiler.verify.near_ties import PAIRS, NearTies

TOLERANCE = 1e-3
HALF_TOLERANCE = 1e-2  # float16 keeps three digits, and libraries round to it at different points
# Noise upsets other elements than our rounding does, so a hard case compares how many, within this margin.
_MARGIN = 4
_MORE_PAIRS = 16  # before failing a job: among thousands of near-ties, the first few runs leave some untipped


@dataclass(frozen=True)
class Agreement:
    error: float
    excused: int  # elements that agree only within their extra tolerance, `Case.slack`
    differences: list[float]  # the largest in each output


@dataclass(frozen=True)
class Judge:
    """Its methods raise VerificationError for a fault, and give None for a case that proves nothing either way."""

    names: Sequence[str]
    reference: str
    tolerance: float
    ties: NearTies
    has_data_sizes: bool  # whether values can decide an output's size

    def __call__(self, case: Case, outputs: list[np.ndarray]) -> Agreement | None:
        return self._hard(case, outputs) if case.hardness else self._ordinary(case, outputs)

    def _compare(self, case: Case, outputs: list[np.ndarray]) -> Agreement:
        worst = 0.0
        excused = 0
        differences = []
        for i, (name, actual, expected) in enumerate(zip(self.names, outputs, case.outputs, strict=True)):
            if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
                raise VerificationError(
                    f"Output {name!r} is {actual.dtype} {show_shape(actual.shape)}, but {self.reference} gives "
                    f"{expected.dtype} {show_shape(expected.shape)}, on {case}."
                )
            errors = element_errors(actual, expected)
            if case.slack and case.slack[i].shape == expected.shape:
                over = errors > self.tolerance
                errors = np.where(over, element_errors(actual, expected, case.slack[i]), errors)
                excused += int(over.sum())
            wrong = int((errors > self.tolerance).sum())
            if wrong:
                at = np.unravel_index(np.argmax(errors), errors.shape)
                size = f"an error of {errors[at]:.2g}, over the tolerance of {self.tolerance:g}"
                size = size if np.isfinite(errors[at]) else "an unbounded error"
                raise VerificationError(
                    f"Output {name!r} differs from {self.reference} with {size}: "
                    f"element {show_shape(list(map(int, at)))} is {actual[at]:.6g}, not {expected[at]:.6g}. "
                    f"{wrong} of {errors.size} elements are wrong, on {case}. No artifact was written."
                )
            worst = max(worst, float(errors.max(initial=0)))
            with np.errstate(invalid="ignore"):
                differences.append(float(np.nan_to_num(np.abs(actual.astype(np.float64) - expected)).max(initial=0)))
        return Agreement(worst, excused, differences)

    def _size_is_a_tie(self, case: Case, outputs: list[np.ndarray]) -> bool:
        """As when a score lies on a detector's threshold."""
        differing = [i for i, ours in enumerate(outputs) if ours.shape != case.outputs[i].shape]
        if not differing or not self.has_data_sizes:
            return False
        noisy = list(self.ties.trials(case.inputs))[1:]
        return all(any(trial[i].shape != case.outputs[i].shape for trial in noisy) for i in differing)

    def _ordinary(self, case: Case, outputs: list[np.ndarray]) -> Agreement | None:
        if self._size_is_a_tie(case, outputs):
            return None
        for pairs in () if case.slack else (PAIRS, _MORE_PAIRS):
            with suppress(VerificationError):
                return self._compare(case, outputs)
            case.slack = self.ties.slack(case.inputs, pairs)
        return self._compare(case, outputs)

    def _wrong_counts(self, case: Case, outputs: list[np.ndarray]) -> dict[int, int]:
        """By output, leaving out the elements where the source overflows."""
        counts = {}
        for i, (ours, theirs) in enumerate(zip(outputs, case.outputs, strict=True)):
            errors = element_errors(ours, theirs, case.slack[i] if case.slack else 0.0)
            counts[i] = int(((errors > self.tolerance) & np.isfinite(theirs)).sum())
        return counts

    def _rounding_explains(self, case: Case, outputs: list[np.ndarray]) -> bool:
        """Whether noise upsets about as many elements of each output as are wrong."""
        if [ours.shape for ours in outputs] != [theirs.shape for theirs in case.outputs]:
            return self._size_is_a_tie(case, outputs)
        wrong = self._wrong_counts(case, outputs)
        if not any(wrong.values()):
            return True
        trials = self.ties.trials(case.inputs)
        exact = next(trials, [])
        upset = [np.zeros(output.shape, bool) for output in exact]
        for trial in trials:
            for flags, noisy, plain in zip(upset, trial, exact, strict=True):
                flags |= noisy.shape != plain.shape or element_errors(noisy, plain) > self.tolerance / _MARGIN
            if all(count <= _MARGIN * upset[i].sum() for i, count in wrong.items()):
                return True
        return False

    def _hard(self, case: Case, outputs: list[np.ndarray]) -> Agreement | None:
        try:
            return self._compare(case, outputs)
        except VerificationError:
            # NaN is a source's way to refuse. Libraries also differ in where they widen float16, and so overflow.
            overflows = self.tolerance == HALF_TOLERANCE and not all(np.isfinite(ours).all() for ours in outputs)
            if case.has_nan() or overflows or self._rounding_explains(case, outputs):
                return None
            raise
