"""How closely a quantised model can be matched.

One rounding that tips the other way changes a value by a whole step, and later layers spread that change. So the
source library's own kernels disagree with each other, and we must stay within half as much again, plus two steps.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx

from compiler.loaders.source import Reference
from compiler.onnx_tools.graphs import read_tensor
from compiler.verify.cases import Case
from compiler.verify.near_ties import NearTies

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
    for output in model.graph.output:
        node = producers.get(output.name)
        while node and node.op_type in _KEEP_VALUES:
            node = producers.get(node.input[0])
        if node and node.op_type == "DequantizeLinear" and node.input[1] in constants:
            yield float(read_tensor(constants[node.input[1]], folder).max())
        else:
            yield float(node is not None and _gives_steps(node))


def _disagreements(reference: Reference, ties: NearTies, case: Case) -> Iterator[tuple[list[np.ndarray], ...]]:
    for variant in reference.variants:
        with suppress(RuntimeError, ValueError):  # not every set of kernels runs every model
            yield case.outputs, variant(case.inputs)
    if not reference.variants and not case.hardness:  # a hard case gets its noisy runs only after a mismatch
        trials = list(ties.trials(case.inputs))
        yield from ((trials[0], trial) for trial in trials[1:])


def _spreads(reference: Reference, ties: NearTies, case: Case) -> np.ndarray:
    spreads = np.zeros(len(case.outputs))
    for pair in _disagreements(reference, ties, case):
        for i, (a, b) in enumerate(zip(*pair, strict=True)):
            if a.shape == b.shape:
                with np.errstate(invalid="ignore"):
                    gaps = np.abs(a.astype(np.float64) - b)
                spreads[i] = max(spreads[i], gaps[np.isfinite(gaps)].max(initial=0))
    return spreads


def allow_for_quantisation(reference: Reference, ties: NearTies, cases: Sequence[Case]) -> list[float]:
    """Sets each case's slack, and returns that of the ordinary cases for each output. Hard ones do not widen it."""
    steps = np.array(list(_step_sizes(ties.model, ties.folder)))
    spreads = [_spreads(reference, ties, case) for case in cases]
    ordinary = np.max([spread for spread, case in zip(spreads, cases, strict=True) if not case.hardness], axis=0)
    for case, spread in zip(cases, spreads, strict=True):
        allowed = SPREAD_FACTOR * np.maximum(spread, ordinary) + STEPS * steps
        case.slack = [np.full(y.shape, most, np.float32) for y, most in zip(case.outputs, allowed, strict=True)]
    return [float(most) for most in SPREAD_FACTOR * ordinary + STEPS * steps]
