"""Decides whether a mismatch is a fault, or one that rounding alone explains."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from compiler.errors import VerificationError
from compiler.runtime.neo_runtime import element_errors
from compiler.verify.cases import Case
from compiler.verify.compare import HALF_TOLERANCE, Agreement, compare
from compiler.verify.near_ties import PAIRS, NearTies

# Noise upsets other elements than our rounding does, so a hard case compares how many, within this margin.
_MARGIN = 4
_MORE_PAIRS = 16  # before failing a job: among thousands of near-ties, the first few runs leave some untipped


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
        return compare(self.names, outputs, case, self.tolerance, self.reference)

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
