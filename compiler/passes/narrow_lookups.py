"""Looks up a narrow table's stored numbers, and widens only the ones that are found.

    y = lookup(table, i, j)    ->    y = (float(lookup(stored, i, j)) - zero[i]) * scale[i]

So a quantised embedding stays as small in the artifact as in its file.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np

from compiler.ir import formula as f
from compiler.ir.formula import Formula
from compiler.ir.graph import Graph, Value
from compiler.ir.narrow import NarrowWeights
from compiler.ir.packing import pack_bits


class _Table:
    def __init__(self, weights: NarrowWeights) -> None:
        self.weights = weights
        per_byte = 8 // weights.bits if 0 < weights.bits < 8 else 1
        self.per_byte = per_byte if weights.shape[-1] % per_byte == 0 else 1
        self.stored = Value.constant(
            pack_bits(weights.stored, weights.bits, -1) if self.per_byte > 1 else weights.stored
        )

    def _steps(self, position: Sequence[Formula]) -> Formula:
        if self.per_byte == 1:
            return f.make("lookup", self.stored.dtype, tuple(position), self.stored)
        *outer, last = position
        byte = f.make("lookup", "uint8", (*outer, f.apply("floor_divide", last, self.per_byte)), self.stored)
        shift = f.cast(f.apply("bitwise_and", last, self.per_byte - 1), "int32") * self.weights.bits
        return f.apply("bitwise_and", f.apply("right_shift", f.cast(byte, "int32"), shift), 2**self.weights.bits - 1)

    def _parameter(self, array: np.ndarray, position: Sequence[Formula]) -> Formula:
        if array.size == 1:
            return f.const(array.item(), "float32")
        place = [at if extent > 1 else f.const(0, "int64") for at, extent in zip(position, array.shape, strict=True)]
        if self.weights.group > 1:
            place[self.weights.group_axis] = f.apply("floor_divide", place[self.weights.group_axis], self.weights.group)
        return f.cast(f.make("fetch", array.dtype.name, tuple(place), Value.constant(array)), "float32")

    def element(self, position: Sequence[Formula]) -> Formula:
        value = f.cast(self._steps(position), "float32")
        if self.weights.zero is not None:
            value -= self._parameter(self.weights.zero, position)
        if self.weights.scale is not None:
            value *= self._parameter(self.weights.scale, position)
        return f.cast(value, self.weights.dtype)


def narrow_lookups(graph: Graph) -> None:
    table_of = cache(_Table)

    def narrowed(part: Formula) -> Formula:
        if part.op == "lookup" and isinstance(part.value.content, NarrowWeights):
            return table_of(part.value.content).element(part.args)
        return part

    for node in graph.nodes:
        if any(isinstance(value.content, NarrowWeights) for value in node.operands()):
            node.rewrite_formulas(narrowed)
