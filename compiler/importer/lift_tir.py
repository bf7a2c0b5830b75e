"""Reads TVM's definition of an operator, as formulas. This gives a schedule to operators that have no kernel.

Each block of the function must be `out[axes] = formula`, or a reduction of one. Anything else is refused.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import tvm
from tvm import s_tir, tirx

from compiler.artifact.signature import DTYPES
from compiler.importer.graph_builder import GraphBuilder
from compiler.importer.prim_sizes import SizeTable, UnknownSizeError
from compiler.ir import formula as f
from compiler.ir.formula import Formula
from compiler.ir.graph import Value
from compiler.ir.sizes import Shape
from compiler.kernels.scalar_ops import FUNCTIONS, identity

_BINARY = {
    tirx.Add: "add",
    tirx.Sub: "subtract",
    tirx.Mul: "multiply",
    tirx.Div: "divide",
    tirx.Mod: "mod",
    tirx.FloorDiv: "floor_divide",
    tirx.FloorMod: "floor_mod",
    tirx.Min: "minimum",
    tirx.Max: "maximum",
    tirx.EQ: "equal",
    tirx.NE: "not_equal",
    tirx.LT: "less",
    tirx.LE: "less_equal",
    tirx.GT: "greater",
    tirx.GE: "greater_equal",
    tirx.And: "logical_and",
    tirx.Or: "logical_or",
    tirx.BitwiseAnd: "bitwise_and",
    tirx.BitwiseOr: "bitwise_or",
    tirx.BitwiseXor: "bitwise_xor",
    tirx.LShift: "left_shift",
    tirx.RShift: "right_shift",
}
_CALLS = {"fabs": "abs", "pow": "power", "fmod": "mod", "nearbyint": "round", "if_then_else": "where"}


class NotLiftableError(Exception):
    pass


def _blocks(statement: Any) -> Iterator[Any]:
    if isinstance(statement, tirx.SeqStmt):
        for part in statement.seq:
            yield from _blocks(part)
    elif isinstance(statement, tirx.For):
        yield from _blocks(statement.body)
    elif isinstance(statement, s_tir.SBlockRealize):
        block = statement.block
        yield from (_blocks(block.body) if block.name_hint == "root" else [block])
    else:
        raise NotLiftableError


class _Lifter:
    def __init__(self, graph: GraphBuilder, sizes: SizeTable, tensors: dict[Any, Value]) -> None:
        self.graph, self.sizes, self.tensors = graph, sizes, tensors
        self.variables: dict[Any, Formula] = {}
        self.extents: Shape = ()

    def block(self, block: Any) -> None:
        store = block.body
        if not isinstance(store, tirx.BufferStore):
            raise NotLiftableError
        shape = tuple(map(self.sizes.from_tvm, store.buffer.shape))
        self.variables = {}
        for axis, index in enumerate(store.indices):
            if isinstance(index, tvm.ir.Var):
                self.variables[index] = f.cast(f.axis(axis), str(index.ty))
            elif shape[axis] != 1:
                raise NotLiftableError
        self.extents = shape
        for variable in block.iter_vars:
            if variable.var not in self.variables:
                axis_formula = f.axis(len(self.extents))
                start = self.sizes.from_tvm(variable.dom.min)
                position = axis_formula if start == 0 else axis_formula + f.size(start)
                self.variables[variable.var] = f.cast(position, str(variable.var.ty))
                self.extents += (self.sizes.from_tvm(variable.dom.extent),)

        if block.init is None:
            self.extents = shape
            self.variables |= {
                v.var: f.const(0, str(v.var.ty)) for v in block.iter_vars if not _among(v.var, store.indices)
            }
            self.tensors[store.buffer] = self.graph.map(self.formula(store.value), shape)
            return
        combine, total = _BINARY.get(type(store.value)), getattr(store.value, "a", None)
        if combine not in ("add", "multiply", "minimum", "maximum") or not store.buffer.same_as(
            getattr(total, "source", None)
        ):
            raise NotLiftableError
        term = self.formula(store.value.b)
        reduced = self.graph.reduce(combine, term, self.extents, range(len(shape), len(self.extents)))
        result, start_value = self.graph.reshape(reduced, shape), self.formula(block.init.value)
        if start_value is not f.const(identity(combine, term.dtype), term.dtype):
            result = self.graph.map(f.apply(combine, result.read(), start_value), shape)
        self.tensors[store.buffer] = result

    def formula(self, e: Any, guarded: bool = False) -> Formula:
        dtype = str(e.ty)
        if dtype not in DTYPES:
            raise NotLiftableError
        if isinstance(e, tirx.IntImm | tirx.FloatImm):
            return f.const(e.value, dtype)
        if isinstance(e, tvm.ir.Var):
            return self.variables[e] if e in self.variables else f.size(self.sizes.from_tvm(e), dtype)
        if isinstance(e, tirx.Let):
            self.variables[e.var] = self.formula(e.value, guarded)
            return self.formula(e.body, guarded)
        if isinstance(e, tvm.ir.TensorLoad):
            return self.load(self.tensors[e.source], [self.formula(index, guarded) for index in e.indices], guarded)
        if isinstance(e, tirx.Cast):
            return f.cast(self.formula(e.value, guarded), dtype)
        if isinstance(e, tirx.Not):
            return f.apply("logical_not", self.formula(e.a, guarded))
        if type(e) in _BINARY:
            return f.apply(_BINARY[type(e)], self.formula(e.a, guarded), self.formula(e.b, guarded))
        if isinstance(e, tirx.Select):
            name, args = "where", [e.condition, e.true_value, e.false_value]
        elif isinstance(e, tvm.ir.Call):
            name, args = e.op.name.rpartition(".")[2], list(e.args)
        else:
            raise NotLiftableError
        name = _CALLS.get(name, name)
        if name == "likely":
            return self.formula(args[0], guarded)
        if name not in FUNCTIONS:
            raise NotLiftableError
        return f.apply(name, *(self.formula(arg, guarded or (name == "where" and i > 0)) for i, arg in enumerate(args)))

    def load(self, tensor: Value, indices: list[Formula], guarded: bool) -> Formula:
        first = len(self.extents) - len(indices)
        aligned = first >= 0 and all(
            extent == 1 or (index.op == "axis" and index.value == axis and extent == self.extents[axis])
            for axis, (index, extent) in enumerate(zip(indices, tensor.shape, strict=True), start=first)
        )
        # Both sides of a condition are computed, so an index out of range is a fault only outside one.
        from_data = any(index.tensors() for index in indices)
        if aligned and not from_data:
            return tensor.read()
        return f.make("lookup" if from_data and not guarded else "fetch", tensor.dtype, tuple(indices), tensor)


def _among(variable: Any, expressions: Sequence[Any]) -> bool:
    return any(variable.same_as(expression) for expression in expressions)


def lift(graph: GraphBuilder, sizes: SizeTable, function: Any, inputs: Sequence[Value]) -> list[Value]:
    buffers = [parameter for parameter in function.params if isinstance(parameter.ty, tirx.BufferType)]
    lifter = _Lifter(graph, sizes, dict(zip(buffers, inputs, strict=False)))
    try:
        for block in _blocks(function.body):
            lifter.block(block)
        return [lifter.tensors[buffer] for buffer in buffers[len(inputs) :]]
    except (KeyError, UnknownSizeError) as error:
        raise NotLiftableError from error
