"""What a set of cases leaves unchecked, and a search for inputs that would check it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from compiler.verify.branches import Branch
from compiler.verify.cases import Case


def _summary(output: np.ndarray) -> tuple[object, ...]:
    """What two outputs of different shapes can be compared by."""
    numbers = output[output == output]
    return (numbers.min(), numbers.max()) if numbers.size else ()


def _moves(cases: Sequence[Case], index: int) -> bool:
    first: dict[str, np.ndarray] = {}  # by the inputs' shapes
    for case in cases:
        output = case.outputs[index]
        if not np.array_equal(first.setdefault(str(case.shapes), output), output, equal_nan=True):
            return True
    return len(set(map(_summary, first.values()))) > 1


@dataclass(frozen=True)
class Coverage:
    outputs: dict[int, str]  # the names, by position, of those that depend on the inputs' values
    branches: list[Branch]

    def gaps(self, cases: Sequence[Case]) -> list[str]:
        """Sentences, for the summary and the metadata."""
        constant = [name for index, name in self.outputs.items() if not _moves(cases, index)]
        untaken = [branch for branch in self.branches if not any(branch in case.branches for case in cases)]
        return [
            *(f"Output {name!r} was the same in every case, so what computes it is unchecked." for name in constant),
            *(f"No case took {branch}, so it is unchecked." for branch in untaken),
        ]

    def seek(self, cases: Sequence[Case], candidates: Iterable[Case]) -> Iterator[Case]:
        """The candidates that close a gap. No more are drawn once none is left."""
        kept = list(cases)
        gaps = self.gaps(kept)
        for candidate in candidates if gaps else ():
            if candidate.has_nan():
                continue
            remaining = self.gaps([*kept, candidate])
            if len(remaining) < len(gaps):
                kept.append(candidate)
                gaps = remaining
                yield candidate
            if not gaps:
                return
