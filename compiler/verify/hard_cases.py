"""Makes cases of hard values, as many as a model's size leaves time for."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from compiler.artifact.samples import Inputs
from compiler.errors import CompileError
from compiler.loaders.source import Reference
from compiler.verify.cases import Case, answer
from compiler.verify.hard_values import Kind, Slot, hard_kinds
from compiler.verify.roles import Roles

# In multiply-adds, and not in seconds, so that a job gives the same artifact on every run. It is 8 runs of ResNet-50.
MAX_WORK = 3.5e10
FEWEST_RUNS = 2
MOST_CASES = 24
_FEW_ELEMENTS = 64  # inputs smaller than this get several draws of each kind
_MOST_DRAWS = 4


def _as_type(values: np.ndarray, dtype: np.dtype[np.generic]) -> np.ndarray:
    if dtype.kind in "iu":
        limits = np.iinfo(dtype.name)
        values = np.clip(np.asarray(values).astype(np.int64), limits.min, min(limits.max, 2**62))
    with np.errstate(over="ignore"):
        return np.array(values, dtype, order="C")


def _elements(case: Case) -> int:
    return sum(array.size for array in case.inputs.values())


def _choose_base(cases: Sequence[Case], work: Callable[[Inputs], int]) -> Case:
    """The largest ordinary case that leaves time for every kind, or else the quickest."""
    generated = [case for case in cases if not case.from_user] or cases
    quick = [case for case in generated if work(case.inputs) * MOST_CASES * 2 <= MAX_WORK]
    return max(quick, key=_elements) if quick else min(generated, key=lambda case: work(case.inputs))


class HardCases:
    """Varies one ordinary case, the base. `work` gives the multiply-adds of a run."""

    def __init__(
        self, reference: Reference, roles: Roles, cases: Sequence[Case], work: Callable[[Inputs], int], half: bool
    ) -> None:
        self.reference = reference
        self.roles = roles
        self.half = half
        self.base = _choose_base(cases, work)
        self.runs_left = max(FEWEST_RUNS, int(MAX_WORK // max(work(self.base.inputs), 1)))
        self.untried: list[str] = []  # kinds for which no time was left
        fixed = roles.steering | set(roles.switches)
        self._slots = [Slot(name, array, roles) for name, array in self.base.inputs.items() if name not in fixed]
        self._seen = [self.base.inputs]

    def _attempts(self, kind: Kind, seed: int) -> Iterator[Inputs]:
        """Every input hard, and then each alone, since the source may refuse only one of them."""
        if kind.extreme and self.half:
            return
        drawn = {}
        for number, slot in enumerate(self._slots):
            values = kind.draw(np.random.default_rng([seed, number]), slot)
            if values is not None:
                drawn[slot.name] = _as_type(values, slot.ordinary.dtype)
        for changed in (drawn, *({name: values} for name, values in drawn.items())):
            inputs = self.base.inputs | changed
            if not any(all(np.array_equal(inputs[name], seen[name]) for name in inputs) for seen in self._seen):
                yield inputs

    def make(self, kind: Kind, seed: int) -> Case | None:
        """None where the kind does not suit the model's inputs, or the source refuses it."""
        fallback = None
        for inputs in self._attempts(kind, seed):
            if not self.runs_left:
                break
            self.runs_left -= 1
            self._seen.append(inputs)
            try:
                # Values left over from a user's sample must stay out of the artifact.
                case = replace(answer(self.reference, inputs, self.base.from_user), hardness=kind.name)
            except CompileError:  # a lack of memory too, since the ordinary cases had enough
                continue
            if not case.has_nan():
                return case
            fallback = fallback or case
        return fallback

    def every_kind(self) -> list[Case]:
        kinds = hard_kinds(self.roles)
        draws = _MOST_DRAWS if _elements(self.base) < _FEW_ELEMENTS else 1
        cases: list[Case] = []
        for seed, kind in enumerate(kinds * draws):
            if not self.runs_left and seed < len(kinds) and next(self._attempts(kind, seed), None):
                self.untried.append(kind.name)
            case = self.make(kind, seed) if len(cases) < MOST_CASES else None
            if case:
                cases.append(case)
        return cases
