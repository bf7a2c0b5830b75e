"""Finds the outputs that rounding alone can change, such as an ArgMax between two nearly equal scores.

The source graph is run again with a little seeded noise after each operator whose rounding differs between
libraries. How far an output element moves is its slack; an integer that moves at all is excused. The artifact takes
no part in this, so a faulty kernel cannot earn slack.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx

from compiler.artifact.measures import element_errors
from compiler.artifact.samples import Inputs
from compiler.system.blame import raise_if_ours
from compiler.verify.noise import SIGN, open_graph, with_noise

_STEPS = {"ArgMax", "ArgMin", "TopK", "Hardmax", "Greater", "Less", "GreaterOrEqual", "LessOrEqual", "Round", "Floor"}
_STEPS |= {"NonMaxSuppression", "If"}
PAIRS = 4  # of runs with opposite noise; one of a pair tips a tie whichever way it lies
_JUMP = 0.02  # an error that so little noise cannot cause smoothly


def has_steps(model: onnx.ModelProto) -> bool:
    return any(node.op_type in _STEPS for node in model.graph.node)


def _movement(trial: np.ndarray, exact: np.ndarray) -> np.ndarray:
    if trial.shape != exact.shape:
        return np.zeros(exact.shape, np.float32)
    if exact.dtype.kind != "f":
        return np.where(trial == exact, 0, np.inf).astype(np.float32)
    with np.errstate(invalid="ignore", over="ignore"):
        return np.nan_to_num(2 * np.abs(trial.astype(np.float32) - exact.astype(np.float32)), posinf=0)


def _slack(trials: Sequence[np.ndarray], exact: np.ndarray) -> np.ndarray:
    """A tie may have more outcomes than the trials met, so an element that jumps gets the output's largest jump."""
    moved = np.max([_movement(trial, exact) for trial in trials], axis=0)
    jumped = np.any([element_errors(t, exact) > _JUMP for t in (exact, *trials) if t.shape == exact.shape], axis=0)
    return np.where(jumped, moved.max(initial=0), moved)


@dataclass
class NearTies:
    model: onnx.ModelProto
    folder: Path

    @cached_property
    def _noisy(self) -> onnx.ModelProto:
        return with_noise(self.model)

    def trials(self, inputs: Inputs, pairs: int = PAIRS) -> Iterator[list[np.ndarray]]:
        """The outputs with no noise, and then of each noisy run. They end early where the graph cannot be run."""
        return (outputs for _, outputs in self.trials_of_each([inputs], pairs))

    def trials_of_each(self, cases: Sequence[Inputs], pairs: int = PAIRS) -> Iterator[tuple[int, list[np.ndarray]]]:
        """Each trial, with the position of its inputs. They share sessions, which are slow to open."""
        try:
            for sign in (1, -1):  # sessions repeat each other's draws, so two of them make the opposite pairs
                session = open_graph(self._noisy, self.folder)
                for (position, inputs), factor in itertools.product(enumerate(cases), (0, *[sign] * pairs)):
                    with np.errstate(all="ignore"):
                        outputs = session.run(None, {**inputs, SIGN: np.array(factor, np.float32)})
                    if factor or sign == 1:
                        yield position, list(map(np.asarray, outputs))
                del session
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise_if_ours(error)  # and otherwise, with no slack, the check is only stricter

    def slack(self, inputs: Inputs, pairs: int = PAIRS) -> Sequence[np.ndarray] | None:
        """One array per output."""
        by_output = zip(*self.trials(inputs, pairs), strict=True)
        return [_slack(noisy, exact) for exact, *noisy in by_output if noisy] or None
