"""Appends nodes to a graph. A view of a constant is folded at once."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from compiler.ir import formula as f
from compiler.ir import ops
from compiler.ir.formula import Formula
from compiler.ir.graph import Node, Value
from compiler.ir.sizes import Shape, Size


class GraphBuilder:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.layers: tuple[str, ...] = ()

    def add(self, op: ops.Op, inputs: Sequence[Value], shape: Shape) -> Value:
        output = Value(shape, inputs[0].dtype)
        self.nodes.append(Node(op, list(inputs), [output], self.layers))
        return output

    def map(self, formula: Formula, shape: Shape) -> Value:
        output = Value(shape, formula.dtype)
        self.nodes.append(Node(ops.Map(), [], [output], self.layers, formula))
        return output

    def reduce(self, combine: str, term: Formula, extents: Shape, axes: Sequence[int]) -> Value:
        if not axes:
            return self.map(term, extents)
        if term.dtype == "bool":  # TVM cannot keep a vector of flags in a variable
            total = self.reduce(combine, f.cast(term, "uint8"), extents, axes)
            return self.map(f.cast(total.read(), "bool"), total.shape)
        output = Value(tuple(1 if axis in axes else extent for axis, extent in enumerate(extents)), term.dtype)
        self.nodes.append(Node(ops.Reduce(combine, extents, tuple(axes)), [], [output], self.layers, term=term))
        return output

    def reshape(self, x: Value, shape: Shape) -> Value:
        if shape == x.shape:
            return x
        if x.is_constant and len(fixed := [extent for extent in shape if isinstance(extent, int)]) == len(shape):
            return Value.constant(x.data.reshape(fixed))
        return self.add(ops.Reshape(), [x], shape)

    def broadcast(self, x: Value, shape: Shape) -> Value:
        return x if shape == x.shape else self.add(ops.Broadcast(), [x], shape)

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        if x.is_constant:
            return Value.constant(x.data.transpose(order))
        return self.add(ops.Transpose(tuple(order)), [x], tuple(x.shape[axis] for axis in order))

    def slice(self, x: Value, axis: int, start: Size, count: Size, step: int = 1) -> Value:
        def only_here(there: Size, elsewhere: Sequence[Size]) -> Shape:
            return (*elsewhere[:axis], there, *elsewhere[axis + 1 :])

        if x.is_constant and isinstance(start, int) and isinstance(count, int) and step > 0:
            part = x.data[(*[np.s_[:]] * axis, np.s_[start : start + count * step : step])]
            if start >= 0 and part.shape[axis] == count:
                return Value.constant(part)
        rank = len(x.shape)
        steps = tuple(step if other == axis else 1 for other in range(rank))
        return self.add(ops.Slice(only_here(start, [0] * rank), steps), [x], only_here(count, x.shape))
