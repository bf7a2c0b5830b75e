"""Reads a Relax module from `onnx_to_relax` as our graph."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np
import tvm
from tvm import relax

from compiler.artifact.signature import DTYPES
from compiler.errors import InputError, unsupported_operators
from compiler.importer import markers, positions
from compiler.importer.blocks import BlockReader
from compiler.importer.graph_builder import GraphBuilder
from compiler.importer.lift_tir import NotLiftableError, lift
from compiler.importer.prim_sizes import SizeTable, UnknownSizeError
from compiler.importer.relax_ops import RULES, RelaxCall
from compiler.ir.graph import Graph, Value
from compiler.system.blame import raise_if_ours


class _Reader:
    def __init__(self, module: tvm.IRModule) -> None:
        self.module, self.graph = module, GraphBuilder()
        attributes = module["main"].attrs
        self.sizes = SizeTable(list(map(str, attributes["size_names"])), list(map(int, attributes["size_leasts"])))
        self.values: dict[Any, Any] = {}
        self.markers = markers.READERS | positions.READERS | BlockReader().readers

    def tensor(self, expr: Any) -> Value:
        return Value(self.sizes.shape_of(expr), str(expr.ty.dtype))

    def value_of(self, expr: Any) -> Any:
        """A Value, or a list of them for a tuple."""
        if expr in self.values:
            return self.values[expr]
        if isinstance(expr, tvm.ir.GenericConst):
            if str(expr.ty.dtype) not in DTYPES:
                raise NotLiftableError
            return self.values.setdefault(expr, Value.constant(np.from_dlpack(expr.value)))
        if isinstance(expr, relax.Tuple):
            return [self.value_of(field) for field in expr.fields]
        if isinstance(expr, relax.TupleGetItem):
            return self.value_of(expr.tuple_value)[expr.index]
        if isinstance(expr, tvm.ir.Call) and isinstance(expr.op, tvm.ir.Op):
            return self.call(expr)
        raise NotLiftableError

    def call(self, call: Any) -> Any:
        name = call.op.name.removeprefix("relax.")
        if name == "call_tir":
            inputs = [self.value_of(arg) for arg in call.args[1].fields if isinstance(arg.ty, relax.TensorType)]
            outputs = lift(self.graph, self.sizes, self.module[call.args[0].name_hint], inputs)
            return outputs if isinstance(call.ty, relax.TupleType) else outputs[0]
        if name == "call_pure_packed":
            return self.markers[call.args[0].global_symbol](markers.Marker(self.graph, self.sizes, call, self.value_of))
        if name in RULES and (value := RULES[name](RelaxCall(self.graph, self.sizes, call, self.value_of))) is not None:
            return value
        return self.legalised(call)

    def legalised(self, call: Any) -> Any:
        """Reads TVM's definition of the call."""
        legalise = call.op.get_attr("FLegalize")
        if legalise is None:
            raise NotLiftableError
        builder = relax.BlockBuilder()
        builder._begin_dataflow_block()
        try:
            result = builder.normalize(legalise(builder, call))
        except Exception as error:  # TOPI raises every kind
            raise_if_ours(error)
            raise NotLiftableError from error
        if result.same_as(call):
            raise NotLiftableError
        outer, self.module = self.module, builder.get()
        try:
            for binding in builder._end_block().bindings:
                self.values[binding.var] = self.value_of(binding.value)
            return self.value_of(result)
        finally:
            self.module = outer


def relax_to_graph(module: tvm.IRModule) -> Graph:
    main, reader = module["main"], _Reader(module)
    reader.sizes.expect(main.params)
    reader.values = {parameter: reader.tensor(parameter) for parameter in main.params}
    inputs = {str(name): reader.values[p] for name, p in zip(main.attrs["input_names"], main.params, strict=True)}

    # A binding belongs to the next one that carries a source node's name.
    bindings = [binding for block in main.body.blocks for binding in block.bindings]
    named, sources = main.attrs["source_layers"], ["output"]
    kinds = {str(layer): str(kind) for layer, kind in main.attrs["source_operators"].items()}
    for binding in reversed(bindings):
        sources.append(str(named[binding.var.name]) if binding.var.name in named else sources[-1])

    unsupported: defaultdict[str, list[str]] = defaultdict(list)
    for binding, layer in zip(bindings, reversed(sources), strict=False):
        reader.graph.layers = (layer,)
        try:
            reader.values[binding.var] = reader.value_of(binding.value)
        except (NotLiftableError, UnknownSizeError):
            unsupported[f"this form of {kinds.get(layer, 'output')}"].append(layer)
            try:
                reader.values[binding.var] = reader.tensor(binding.var)
            except UnknownSizeError:
                break
    if unsupported:
        raise unsupported_operators(unsupported)

    outputs = list(zip(map(str, main.attrs["output_names"]), reader.values[main.body.body], strict=True))
    if not outputs:
        raise InputError("The model has no outputs.")
    return Graph(inputs, outputs, reader.sizes.symbols, reader.graph.nodes, kinds)
