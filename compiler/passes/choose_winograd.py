"""Marks the 3x3 convolutions that Winograd's method should speed up.

Larger tiles multiply less, but make the weights larger, and on a small image those arrive from memory no faster than
they are used.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from compiler.ir import ops
from compiler.ir.graph import Graph, Node
from compiler.ir.sizes import estimate
from compiler.kernels.winograd.transforms import PAIRS, STEPS_PER_POINT, tap_factors
from compiler.targets import Cpu

MIN_GAIN = 1.15  # short of this, the plain method's smaller weights and smaller error win
MAX_STEP = 255  # of a byte less its zero point
MAX_TOTAL = 2**31 - 1


def _cycles(node: Node, side: int, cpu: Cpu, itemsize: int) -> float:
    """A side of 0 is the plain method."""
    batch, filters, height, width = map(estimate, node.output.shape)
    channels, points, lanes = estimate(node.inputs[1].shape[1]), (side + 2) ** 2 if side else 9, cpu.lanes(4)
    tiles = batch * math.ceil(height / (side or 1)) * math.ceil(width / (side or 1))
    vectors_in, vectors_out = math.ceil(channels / lanes), math.ceil(filters / lanes)
    words = channels * itemsize / 4
    products = points * tiles * words * vectors_out * cpu.multiply_add.cycles
    loading = points * words * filters * 4 / cpu.memory_bytes
    transforms = points * tiles * (vectors_in + vectors_out) * STEPS_PER_POINT if side else 0
    return max(products, loading) + min(products, loading) / 8 + transforms


def _is_safe(weights: np.ndarray, side: int) -> bool:
    """An infinite weight would give NaN, and an integer total may overflow. A point sums four inputs."""
    if weights.dtype.kind == "f":
        return bool(np.isfinite(weights).all())
    factors = tap_factors(side, weights.dtype.name)
    points = weights.reshape(*weights.shape[:2], 9) @ np.kron(factors, factors).T
    return bool(np.abs(points).sum(axis=(1, 2)).max() * 4 * MAX_STEP <= MAX_TOTAL)


def best_side(node: Node, weights: np.ndarray, cpu: Cpu, gain: float = MIN_GAIN) -> int:
    """For float32 or int16 weights. It is 0 unless the method should be `gain` times as fast."""
    if not cpu.winograd or not isinstance(op := node.op, ops.Conv) or op.groups != 1:
        return 0
    if (op.window.kernel, op.window.strides, op.window.dilations) != ((3, 3), (1, 1), (1, 1)):
        return 0
    cycles = partial(_cycles, node, cpu=cpu, itemsize=weights.itemsize)
    side = min(PAIRS, key=cycles) if weights.dtype.kind == "f" else 2
    return side if cycles(side) * gain < cycles(0) and _is_safe(weights, side) else 0


def _sides(graph: Graph, cpu: Cpu) -> Iterator[tuple[Node, ops.Conv, int]]:
    for node in graph.nodes:
        if isinstance(node.op, ops.Conv) and node.inputs[1].is_constant:
            weights = node.inputs[1]
            if weights.dtype == ("int16" if node.op.instruction else "float32"):
                yield node, node.op, best_side(node, weights.data, cpu)


def choose_winograd(graph: Graph, cpu: Cpu) -> None:
    for node, op, side in _sides(graph, cpu):
        node.op = replace(op, winograd=side)


def choose_alike(graph: Graph, first: Cpu, second: Cpu) -> bool:
    """Whether every convolution takes the same tiles on both."""
    whole = Graph({}, [], [], list(graph.walk()))
    return [side for *_, side in _sides(whole, first)] == [side for *_, side in _sides(whole, second)]
