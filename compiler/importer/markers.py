"""Carries what Relax has no operator for, as calls to marker functions."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from compiler.importer.data_sizes import READ_SIZE
from compiler.importer.onnx_node import OnnxNode, Result, Tensor
from compiler.importer.relax_ops import RelaxCall
from compiler.ir import formula as f
from compiler.ir import ops, sizes
from compiler.ir.forest import COMBINES, Forest
from compiler.ir.graph import Node, Value
from compiler.ir.narrow import NarrowWeights
from compiler.ir.sizes import Shape


def result_like(node: OnnxNode, x: Tensor) -> Result:
    return node.context.shape(x), node.context.dtype(x)


def write_op(node: OnnxNode, op: ops.Op, operands: Sequence[Tensor], *results: Result) -> list[Tensor]:
    """One of the graph's own operators, whose settings are plain numbers or text."""
    return node.context.marker("neo.op", json.dumps([type(op).__name__, asdict(op)]), operands, results)


def write_function(node: OnnxNode, name: str, x: Tensor, dtype: str) -> Tensor:
    """A formula's function of one argument."""
    return node.context.marker("neo.function", name, [x], [(node.context.shape(x), dtype)])[0]


def write_forest(node: OnnxNode, rows: Tensor, forest: Forest, combine: str = "add") -> Tensor:
    result = ((node.context.shape(rows)[0], len(forest.base)), forest.base.dtype.name)
    return node.context.marker(f"neo.forest.{combine}", [], [rows, *forest.arrays()], [result])[0]


def write_require(node: OnnxNode, x: Tensor, flags: Tensor) -> Tensor:
    """Gives `x`, and fails the run where a flag is false."""
    return node.context.marker("neo.require", [], [x, flags], [result_like(node, x)])[0]


class Marker(RelaxCall):
    @property
    def text(self) -> str:
        return str(self.call.args[1].value)

    @property
    def setting(self) -> Shape:
        return tuple(map(self.sizes.from_tvm, self.call.args[1].values))

    @property
    def operands(self) -> list[Value]:
        return [self.value_of(arg) for arg in self.call.args[2:]]

    def new_results(self) -> list[Value]:
        return [Value(tuple(map(self.sizes.from_tvm, ty.shape.values)), str(ty.dtype)) for ty in self.call.ty.fields]

    def add(self, op: ops.Op, inputs: Sequence[Value]) -> list[Value]:
        self.graph.nodes.append(Node(op, list(inputs), outputs := self.new_results(), self.graph.layers))
        return outputs


def _read_op(m: Marker) -> list[Value]:
    kind, settings = json.loads(m.text)
    return m.add(getattr(ops, kind)(**settings), m.operands)


def _read_function(m: Marker) -> list[Value]:
    (result,) = m.new_results()
    return [m.graph.map(f.make(m.text, result.dtype, (m.operands[0].read(),)), result.shape)]


def _read_forest(combine: str, m: Marker) -> list[Value]:
    rows, *tables = m.operands
    return m.add(ops.Trees(Forest(*(table.data for table in tables)), combine), [rows])


def _read_require(m: Marker) -> list[Value]:
    x, flags = m.operands
    return [m.graph.map(f.apply("require", flags.read(), x.read()), x.shape)]


def _read_narrow(m: Marker) -> list[Value]:
    types, bits, group_axis, group = json.loads(m.text)
    arrays = {name: part.data.view(dtype) for (name, dtype), part in zip(types.items(), m.operands, strict=True)}
    (result,) = m.new_results()
    return [Value.constant(NarrowWeights(dtype=result.dtype, bits=bits, group_axis=group_axis, group=group, **arrays))]


def _read_size(m: Marker) -> Value:
    (symbol,) = sizes.symbols(m.setting[0])
    return m.graph.add(ops.ReadSize(symbol), m.operands, ())


READERS: dict[str, Callable[[Marker], Any]] = {
    **{f"neo.forest.{combine}": partial(_read_forest, combine) for combine in COMBINES},
    "neo.function": _read_function,
    "neo.narrow": _read_narrow,
    "neo.op": _read_op,
    "neo.require": _read_require,
    READ_SIZE: _read_size,
}
