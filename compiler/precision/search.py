"""Finds the fastest schemes that keep a model's error under a goal."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx

from compiler.artifact.samples import Inputs
from compiler.artifact.signature import TensorSpec
from compiler.onnx_tools.session import open_session
from compiler.precision.answers import changed_answers, largest_error
from compiler.precision.held_out import thinned
from compiler.precision.rewiring import SWITCHES, Choice, with_switches
from compiler.precision.schemes import LOUD_CHANNELS, Scheme
from compiler.targets.host import usable_threads

MULTIPLY_ADDS = 3e11  # that each of the two parts of the search may spend
_USUAL_TRIALS = 8  # of whole plans
_MOST_SAMPLES = 64
_CHANCE_CHANGES = 2
# Times relative to one multiply-add of bytes: for each multiply-add, and for each element of the data.
_TIMES: dict[Scheme, tuple[float, int]] = {
    Scheme.FIXED: (1, 0),
    Scheme.ROW_8: (1, 48),
    Scheme.SPLIT_8: (1, 48),
    Scheme.ROW_16: (2, 48),
    Scheme.FLOAT: (4, 64),
}


def _multiply_adds(choice: Choice) -> float:
    return choice.rounding.seen.rows * sum(product.work_per_row for product in choice.rounding.group.products)


def _time(choice: Choice, scheme: Scheme) -> float:
    seen = choice.rounding.seen
    per_product, per_element = _TIMES[scheme]
    if scheme is Scheme.SPLIT_8:  # its float32 product costs about as much again to store and to add
        per_product += 2 * _TIMES[Scheme.FLOAT][0] * LOUD_CHANNELS / len(seen.means)
    return _multiply_adds(choice) * per_product + seen.rows * len(seen.means) * per_element


class _Trials:
    """Runs the model on some samples, with any schemes."""

    def __init__(self, session: Any, model: onnx.ModelProto, samples: Sequence[Inputs], groups: int) -> None:
        self._run = session.run
        self._graph = model.graph
        self._samples = samples
        self._exact = self.outputs([Scheme.FLOAT] * groups)

    def outputs(self, schemes: Sequence[Scheme]) -> list[list[np.ndarray]]:
        return [self._run(None, {**sample, SWITCHES: np.array(schemes, np.int64)}) for sample in self._samples]

    def error(self, schemes: Sequence[Scheme]) -> float:
        return largest_error(self.outputs(schemes), self._exact)

    def meets(self, schemes: Sequence[Scheme], goal: float) -> bool:
        outputs = self.outputs(schemes)
        answers = changed_answers(self._graph, outputs, self._exact)
        if answers and answers["Bounded"] and answers["Changed"] > max(_CHANCE_CHANGES, goal * answers["Total"]):
            return False
        return largest_error(outputs, self._exact) <= goal


def _squared_errors(trials: _Trials, choices: Sequence[Choice]) -> Iterator[dict[Scheme, float]]:
    """For each group, that of each of its schemes when nothing else is rounded. They roughly add up."""
    for number, choice in enumerate(choices):
        errors = {Scheme.FLOAT: 0.0}
        for scheme in choice.schemes[:-1]:
            errors[scheme] = trials.error([scheme if i == number else Scheme.FLOAT for i in range(len(choices))]) ** 2
        yield errors


def _plans(choices: Sequence[Choice], errors: Sequence[dict[Scheme, float]]) -> Iterator[list[Scheme]]:
    """From the fastest to none rounded. Each takes the step that removes most error for the time that it adds."""
    plan = [choice.schemes[0] for choice in choices]

    def worth(step: tuple[int, Scheme]) -> float:
        i, scheme = step
        return (errors[i][plan[i]] - errors[i][scheme]) / (_time(choices[i], scheme) - _time(choices[i], plan[i]) + 1)

    while steps := [(i, scheme) for i, choice in enumerate(choices) for scheme in choice.schemes if scheme > plan[i]]:
        number, scheme = max(steps, key=worth)
        plan[number] = scheme
        yield list(plan)


def choose_schemes(
    model: onnx.ModelProto,
    choices: Sequence[Choice],
    samples: Sequence[Inputs],
    specs: Sequence[TensorSpec],
    goal: float,
) -> list[Scheme]:
    session = open_session(with_switches(model, choices).SerializeToString(), threads=usable_threads())
    work = sum(map(_multiply_adds, choices)) * len(samples) + 1

    def trials(count: int) -> _Trials:
        some = thinned(samples, specs, MULTIPLY_ADDS / count / work)
        return _Trials(session, model, some[:_MOST_SAMPLES], len(choices))

    whole = trials(_USUAL_TRIALS)
    fastest = [choice.schemes[0] for choice in choices]
    if whole.meets(fastest, goal):
        return fastest
    singly = trials(sum(len(choice.schemes) - 1 for choice in choices))
    plans = list(_plans(choices, list(_squared_errors(singly, choices))))
    return plans[bisect_left(plans[:-1], True, key=lambda plan: whole.meets(plan, goal))]
