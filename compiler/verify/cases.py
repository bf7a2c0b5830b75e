"""The cases of a check: inputs, with the reference's outputs for them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from compiler.artifact.samples import Inputs
from compiler.artifact.signature import show_shape
from compiler.errors import InputError, first_line
from compiler.loaders.source import Reference
from compiler.runtime.loaded import MAIN_ENTRY
from compiler.system.blame import raise_if_ours
from compiler.verify.branches import Branch
from compiler.verify.free_sizes import Shapes
from compiler.verify.inputs import InputMaker

MAX_SAMPLES = 16
MAX_STORED_BYTES = 4 << 20  # in check.npz, beyond the first case
MAX_STORED_HARD_BYTES = 64 << 10  # of those, for hard cases


@dataclass
class Case:
    inputs: Inputs
    outputs: list[np.ndarray]
    from_user: bool
    slack: Sequence[np.ndarray] | None = None
    hardness: str | None = None  # what makes a hard case hard, such as "exact zeros"
    branches: frozenset[Branch] = frozenset()  # those that the source took
    entry: str = MAIN_ENTRY

    def __str__(self) -> str:
        shapes = ", ".join(f"{name!r} {show_shape(array.shape)}" for name, array in self.inputs.items())
        if self.hardness:
            return f"generated inputs {shapes} with {self.hardness}"
        return f"{'sample' if self.from_user else 'generated'} inputs {shapes}"

    @property
    def bytes(self) -> int:
        return sum(array.nbytes for array in (*self.inputs.values(), *self.outputs))

    @property
    def shapes(self) -> Shapes:
        return {name: array.shape for name, array in self.inputs.items()}

    def has_nan(self) -> bool:
        return any(np.isnan(output).any() for output in self.outputs)


def answer(reference: Reference, inputs: Inputs, from_user: bool) -> Case:
    """Raises InputError where the source refuses these inputs."""
    try:
        with np.errstate(all="ignore"):
            return Case(inputs, reference.run(inputs), from_user)
    except Exception as error:  # each framework raises its own kinds
        raise_if_ours(error)
        advice = "" if from_user else " Check the input shapes, or give real inputs with --sample-inputs."
        failure = f"{reference.name} cannot run the model on {Case(inputs, [], from_user)}"
        raise InputError(f"{failure}.{advice} It says: {first_line(error)}") from error


def _generated(reference: Reference, attempts: Iterable[Inputs]) -> Case:
    """The first that gives finite outputs, since NaN would hide a fault; or else the first that runs."""
    fallback, failure = None, None
    for inputs in attempts:
        try:
            case = answer(reference, inputs, from_user=False)
        except InputError as error:
            failure = failure or error
            continue
        if all(np.isfinite(output).all() for output in case.outputs):
            return case
        fallback = fallback or case
    if fallback is None:
        raise failure or AssertionError("no attempts")
    return fallback


def make_cases(
    reference: Reference, maker: InputMaker, choices: Sequence[list[Shapes]], samples: Sequence[Inputs], fewest: int
) -> list[Case]:
    """The ordinary cases. Each choice gives one, at the first of its shapes that the source takes."""
    cases = [answer(reference, sample, from_user=True) for sample in samples[:MAX_SAMPLES]]
    for inputs in maker.tabular():
        with suppress(InputError):
            cases.append(answer(reference, inputs, from_user=False))
    taken: list[Shapes] = []
    failures: list[InputError] = []

    def add(shapes: Shapes, seed: int) -> bool:
        try:
            cases.append(_generated(reference, maker.attempts(shapes, seed)))
        except InputError as error:
            failures.append(error)
            return False
        return True

    for seed, choice in enumerate(choices):
        for shapes in choice:
            if shapes not in taken and add(shapes, seed):
                taken.append(shapes)
                break
    for seed in range(len(taken), fewest if taken else 0):
        add(taken[seed % len(taken)], seed + len(choices) - len(taken))
    if not cases:
        no_sizes = InputError("No sizes that suit the free dimensions were found. Fix them, or give --sample-inputs.")
        raise failures[0] if failures else no_sizes
    return cases


def stored_arrays(cases: Sequence[Case], keep_samples: bool) -> dict[str, np.ndarray]:
    """The content of check.npz. Hard cases must come last."""
    arrays: dict[str, np.ndarray] = {}
    count = 0
    room = MAX_STORED_BYTES
    for case in cases:
        if case.hardness:
            room = min(room, MAX_STORED_HARD_BYTES)
        if (case.from_user and not keep_samples) or (count and case.bytes > room):
            continue
        for kind, group in (("input", case.inputs.values()), ("output", case.outputs), ("slack", case.slack or ())):
            arrays |= {f"{count}.{kind}.{i}": array for i, array in enumerate(group)}
        if case.entry != MAIN_ENTRY:
            arrays[f"{count}.entry"] = np.array(case.entry)
        count += 1
        room -= case.bytes
    return {"samples": np.array(count, np.int64), **arrays}
