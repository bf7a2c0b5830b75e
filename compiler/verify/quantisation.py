"""How closely a quantised model can be matched.

One rounding that tips the other way changes a value by a whole step, and later layers spread that change. So the
source library's own kernels disagree with each other, and we must stay within half as much again, plus two steps.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx

from compiler.loaders.source import Reference
from compiler.onnx_tools.graphs import constant_value, read_tensor
from compiler.verify.cases import Case
from compiler.verify.near_ties import NearTies

Outputs: TypeAlias = list[np.ndarray]

SPREAD_FACTOR, STEPS = 1.5, 2
_KEEP_VALUES = ("Identity", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Concat")


def _gives_steps(node: onnx.NodeProto) -> bool:
    return node.op_type.endswith("QuantizeLinear") or node.op_type.startswith("QLinear")


def _quantises(node: onnx.NodeProto) -> bool:
    return _gives_steps(node) or node.op_type == "DynamicQuantizeMatMul"


def is_quantised(model: onnx.ModelProto, reference: Reference) -> bool:
    return bool(reference.variants) or any(map(_quantises, model.graph.node))


def _step_sizes(model: onnx.ModelProto, folder: Path) -> Iterator[float]:
    """For each output; 0 where it is not quantised."""
    producers = {name: node for node in model.graph.node for name in node.output}
    constants = {tensor.name: tensor for tensor in model.graph.initializer}

    def scale_of(name: str) -> np.ndarray | None:
        source = producers.get(name)
        if source is None:
            return read_tensor(constants[name], folder) if name in constants else None
        if source.op_type == "Constant":
            return constant_value(source, folder)
        return scale_of(source.input[0]) if source.op_type in ("Cast", "Identity") else None

    for output in model.graph.output:
        node = producers.get(output.name)
        while node and node.op_type in _KEEP_VALUES:
            node = producers.get(node.input[0])
        scale = scale_of(node.input[1]) if node and node.op_type == "DequantizeLinear" else None
        if scale is not None:
            yield float(scale.max())
        else:
            yield float(node is not None and _gives_steps(node))


def _disagreements(
    reference: Reference, ties: NearTies, cases: Sequence[Case]
) -> Iterator[tuple[int, Outputs, Outputs]]:
    """A case's position, and two right answers to it."""
    for (position, case), variant in itertools.product(enumerate(cases), reference.variants):
        with suppress(RuntimeError, ValueError):  # not every set of kernels runs every model
            yield position, case.outputs, variant(case.inputs)
    if not reference.variants:
        # A hard case gets its noisy runs only after a mismatch.
        ordinary = [position for position, case in enumerate(cases) if not case.hardness]
        exact: dict[int, Outputs] = {}
        for number, trial in ties.trials_of_each([cases[position].inputs for position in ordinary]):
            yield ordinary[number], exact.setdefault(number, trial), trial


def _spreads(reference: Reference, ties: NearTies, cases: Sequence[Case]) -> np.ndarray:
    """The largest disagreement, by case and output."""
    spreads = np.zeros((len(cases), len(cases[0].outputs)))
    for position, one, other in _disagreements(reference, ties, cases):
        for i, (a, b) in enumerate(zip(one, other, strict=True)):
            if a.shape == b.shape:
                with np.errstate(invalid="ignore"):
                    gaps = np.abs(a.astype(np.float64) - b)
                spreads[position, i] = max(spreads[position, i], gaps[np.isfinite(gaps)].max(initial=0))
    return spreads


def allow_for_quantisation(reference: Reference, ties: NearTies, cases: Sequence[Case]) -> list[float]:
    """Sets each case's slack, and returns that of the ordinary cases for each output. Hard ones do not widen it."""
    steps = np.array(list(_step_sizes(ties.model, ties.folder)))
    spreads = _spreads(reference, ties, cases)
    ordinary = np.max([spread for spread, case in zip(spreads, cases, strict=True) if not case.hardness], axis=0)
    for case, spread in zip(cases, spreads, strict=True):
        allowed = SPREAD_FACTOR * np.maximum(spread, ordinary) + STEPS * steps
        case.slack = [np.full(y.shape, most, np.float32) for y, most in zip(case.outputs, allowed, strict=True)]
    return [float(most) for most in SPREAD_FACTOR * ordinary + STEPS * steps]
