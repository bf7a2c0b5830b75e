"""Keeps some samples out of calibration, so that the error is measured on data that the model was not fitted to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from compiler.artifact.samples import Inputs
from compiler.artifact.signature import TensorSpec
from compiler.errors import InputError

ONE_IN = 4
MAX_MEASURED = 128  # runs; one run may hold any number of rows


@dataclass(frozen=True)
class Split:
    calibrating: list[Inputs]
    measuring: list[Inputs]


def _deal(count: int, most: int) -> tuple[np.ndarray, np.ndarray]:
    """At random, since files are often sorted by class."""
    order = np.random.default_rng(0).permutation(count)
    held = min(max(count // ONE_IN, 1), most)
    return np.sort(order[held:]), np.sort(order[:held])


def _row_count(sample: Inputs, specs: Sequence[TensorSpec]) -> int:
    """With a free first dimension, a whole file of rows is one sample."""
    return max((len(sample[spec.name]) for spec in specs if spec.shape and isinstance(spec.shape[0], str)), default=0)


def _take_rows(sample: Inputs, specs: Sequence[TensorSpec], rows: np.ndarray) -> Inputs:
    count = _row_count(sample, specs)
    batches = {spec.shape[0] for spec in specs if spec.shape and len(sample[spec.name]) == count}
    taken = dict(sample)
    for spec in specs:
        for axis, extent in enumerate(spec.shape):
            if isinstance(extent, str) and extent in batches:
                taken[spec.name] = taken[spec.name].take(rows, axis)
    return taken


def thinned(samples: Sequence[Inputs], specs: Sequence[TensorSpec], share: float) -> list[Inputs]:
    """About that share of the samples, and at least one."""

    def chosen(count: int) -> np.ndarray:
        return np.random.default_rng(0).permutation(count)[: max(1, int(count * share))]

    if len(samples) == 1 and (count := _row_count(samples[0], specs)) > 1:
        return [_take_rows(samples[0], specs, chosen(count))]
    return [samples[i] for i in chosen(len(samples))]


def split_samples(samples: Sequence[Inputs], specs: Sequence[TensorSpec], precision: str) -> Split:
    if precision != "int8" or not samples:  # nothing is calibrated
        return Split([], list(samples[:: len(samples) // MAX_MEASURED + 1]))
    if len(samples) > 1:
        calibrating, measuring = _deal(len(samples), MAX_MEASURED)
        return Split([samples[i] for i in calibrating], [samples[i] for i in measuring])
    count = _row_count(samples[0], specs)
    if count < 2:
        raise InputError(
            "--precision int8 needs at least two samples, since its error is measured on some that did not calibrate "
            "it. A hundred or more is better. Stack them along the first axis of --sample-inputs."
        )
    return Split(*([_take_rows(samples[0], specs, rows)] for rows in _deal(count, count)))
