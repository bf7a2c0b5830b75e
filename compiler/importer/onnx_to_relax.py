"""Imports an ONNX model as a Relax module: each node is folded, or given to our converter, or to TVM's."""

from __future__ import annotations

import itertools
import json
from collections import ChainMap, defaultdict
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import tvm
from tvm import relax

from compiler.artifact.signature import TensorSpec
from compiler.errors import CompileError, InputError, first_line, unsupported_operators
from compiler.importer.constants import shareable
from compiler.importer.converters import CONVERTERS
from compiler.importer.converters.broadcasting import ALIGNERS
from compiler.importer.data_sizes import untangled
from compiler.importer.folding import fold, size_array
from compiler.importer.functions import expand_function, has_function
from compiler.importer.narrow_weights import fold_narrow, takes_narrow
from compiler.importer.onnx_node import Context, OnnxNode, Stacked, Tensor, TensorList
from compiler.importer.prim_sizes import SizeTable
from compiler.importer.stock import STOCK, convert_with_stock
from compiler.ir.narrow import NarrowWeights
from compiler.ir.sizes import SEED
from compiler.onnx_tools.graphs import constant_value, layer_name, live_nodes, read_tensor
from compiler.system.blame import raise_if_ours

MIN_OPSET = 7
_STANDARD = ("", "ai.onnx")
_FUNCTION_NUMBERS = itertools.count()
_LOST = object()  # the output of a node that we could not convert

Scope = ChainMap[str, Tensor]


class _Builder(relax.BlockBuilder):
    def add_func(self, func: Any, func_name: str) -> Any:
        """TVM merges functions that differ only in their variables' names, but those names tell our sizes apart."""
        return super().add_func(func.with_attr("number", next(_FUNCTION_NUMBERS)), func_name)


class _LostError(Exception):
    """A subgraph holds a node that could not be converted, which has been recorded."""


class _Importer:
    def __init__(self, opset: int, folder: Path, builder: relax.BlockBuilder, sizes: SizeTable) -> None:
        self.opset, self.folder = opset, folder
        self.context = Context(builder, sizes, self.convert, partial(self.subgraph, ChainMap()))
        self.layers: dict[str, str] = {}  # a variable's name, to its source node's
        self.kinds: dict[str, str] = {}  # a source node's name, to its operator
        self.unsupported: defaultdict[str, list[str]] = defaultdict(list)
        self.failure: CompileError | None = None

    def graph(self, graph: onnx.GraphProto, outer: Scope) -> list[Tensor]:
        scope = outer.new_child({tensor.name: tensor for tensor in graph.initializer})
        for proto in live_nodes(graph):
            results = self.node(proto, scope)
            scope.update(zip(proto.output, results or [_LOST] * len(proto.output), strict=False))
        return [self.find(output.name, scope) for output in graph.output]

    def subgraph(self, scope: Scope, graph: onnx.GraphProto, inputs: Sequence[Tensor], opset: int = 0) -> list[Tensor]:
        outer = self.opset, self.failure
        self.opset, self.failure = opset or self.opset, None
        try:
            slots = (slot.name for slot in graph.input)
            outputs, failure = self.graph(graph, scope.new_child(dict(zip(slots, inputs, strict=True)))), self.failure
        finally:
            self.opset, self.failure = outer
        if any(tensor is _LOST for tensor in outputs):
            raise failure or _LostError
        return outputs

    def find(self, name: str, scope: Scope) -> Tensor:
        if name not in scope:
            raise InputError(f"The graph uses {name!r}, which is not an input, a weight, or any supported output.")
        if name == SEED:
            return self.context.expr(size_array(self.context.sizes.seed().size))
        if isinstance(scope[name], onnx.TensorProto):
            scope[name] = shareable(read_tensor(scope[name], self.folder))
        return scope[name]

    def node(self, proto: onnx.NodeProto, scope: Scope) -> list[Tensor] | None:
        """None where it cannot be converted. The walk goes on, so that every unsupported operator is reported."""
        if proto.domain in _STANDARD and proto.op_type == "Constant":
            return [constant_value(proto, self.folder)]
        self.kinds.setdefault(layer_name(proto), proto.op_type)
        inputs = [self.find(name, scope) if name else None for name in proto.input]
        node = OnnxNode(proto, inputs, self.context, self.opset, partial(self.subgraph, scope))
        if (folded := _folded(node)) is not None:
            return folded
        if not is_supported(proto, self.opset):
            kind = proto.op_type if proto.domain in _STANDARD else f"{proto.domain}.{proto.op_type}"
            self.unsupported[kind].append(layer_name(proto))
            return None
        try:
            if any(tensor is _LOST for tensor in inputs):
                return None
            results = self.convert(node, try_folding=False)
            for i, tensor in enumerate(results):
                if isinstance(tensor, tvm.ir.Var) and (plainer := untangled(node, tensor)) is not tensor:
                    results[i] = self.emit(node, plainer, i)
            return results
        except _LostError:
            return None
        except CompileError as error:
            self.failure = self.failure or error
        except Exception as error:  # TVM's converters raise every kind, for models that they cannot take
            raise_if_ours(error)
            failure = InputError(f"{node} has inputs or settings that cannot be converted: {first_line(error)}")
            self.failure = self.failure or _chained(failure, error)
        return None

    def convert(self, node: OnnxNode, try_folding: bool = True) -> list[Tensor]:
        if try_folding and (folded := _folded(node)) is not None:
            return folded
        kind = node.proto.op_type
        standard = node.proto.domain in _STANDARD
        if standard and kind in ALIGNERS:
            ALIGNERS[kind](node)
        if converter := CONVERTERS.get(node.proto.domain, {}).get(kind):
            return self.bind(node, converter(node))
        return self.bind(node, convert_with_stock(node) if standard and kind in STOCK else expand_function(node))

    def bind(self, node: OnnxNode, result: Any) -> list[Tensor]:
        if not isinstance(result, list | np.ndarray | NarrowWeights | TensorList | Stacked):
            result = self.context.expr(result)
            if isinstance(result.ty, relax.TupleType):
                whole = result if isinstance(result, relax.Tuple) else self.emit(node, result)
                result = [whole[i] for i in range(len(result.ty.fields))]
        results = result if isinstance(result, list) else [result]
        return [self.emit(node, tensor, i) for i, tensor in enumerate(results[: len(node.proto.output)])]

    def emit(self, node: OnnxNode, tensor: Tensor, output: int = 0) -> Tensor:
        if isinstance(tensor, np.ndarray | NarrowWeights | TensorList | Stacked | None) or any(
            tensor is given for given in node.inputs
        ):
            return tensor
        if isinstance(tensor, tvm.ir.GenericConst):
            return tensor.value.numpy()
        variable = self.context.builder.emit(tensor, f"node{len(self.layers)}")
        self.layers[variable.name] = layer_name(node.proto)
        # An unknown shape fails here, where the node is known.
        if not isinstance(variable.ty, relax.TupleType) and len(self.context.shape(variable)) <= 1:
            self.context.origins[variable] = node, output
        return variable


def is_supported(proto: onnx.NodeProto, opset: int) -> bool:
    ours = proto.op_type in CONVERTERS.get(proto.domain, ())
    built_in = proto.domain in _STANDARD and (proto.op_type in STOCK or proto.op_type == "Constant")
    return ours or built_in or has_function(proto, opset)


def _folded(node: OnnxNode) -> list[Tensor] | None:
    """The node's outputs, if they are known. Otherwise it is left with inputs of the kinds that its converter takes."""
    if (narrow := fold_narrow(node)) is not None:
        return [narrow]
    if not takes_narrow(node):
        node.inputs = list(map(node.context.widened, node.inputs))
    if node.proto.op_type == "If" or not all(x is None or isinstance(x, np.ndarray) for x in node.inputs):
        return None
    opsets = {node.proto.domain: 1, "": node.opset}
    return fold(node.proto, node.inputs, [onnx.helper.make_opsetid(*entry) for entry in opsets.items()])


def _same_in_later_opset(proto: onnx.NodeProto, opset: int) -> bool:
    if proto.domain not in _STANDARD or not onnx.defs.has(proto.op_type, MIN_OPSET):
        return True
    return onnx.defs.get_schema(proto.op_type, MIN_OPSET).since_version <= opset and proto.op_type not in ("If", "Loop")


def _chained(error: CompileError, cause: Exception) -> CompileError:
    error.__cause__ = cause
    return error


def import_onnx(
    model: onnx.ModelProto,
    inputs: Sequence[TensorSpec],
    folder: Path,
    may_be_empty: Collection[str] = (),
    broadcasts_free: bool = False,
    taken_as_one: str | None = None,
) -> tvm.IRModule:
    """`folder` holds the model's external data. The function's attributes carry the source model's names."""
    if model.functions:
        model = onnx.inliner.inline_local_functions(model, convert_version=False)
    opset = next((entry.version for entry in model.opset_import if entry.domain in _STANDARD), MIN_OPSET)
    if opset < MIN_OPSET and not all(_same_in_later_opset(node, opset) for node in model.graph.node):
        raise InputError(f"The model uses ONNX opset {opset}. Export it again with opset {MIN_OPSET} or later.")

    free = list(dict.fromkeys(extent for spec in inputs for extent in spec.shape if isinstance(extent, str)))
    builder = _Builder()
    table = SizeTable(free, [0 if name in may_be_empty else 1 for name in free])
    importer = _Importer(opset, folder, builder, table)
    importer.context.broadcasts_free = broadcasts_free
    importer.context.taken_as_one = taken_as_one
    parameters = {}
    for number, spec in enumerate(inputs):
        shape = [table.symbols[free.index(extent)].size if isinstance(extent, str) else extent for extent in spec.shape]
        parameters[spec.name] = relax.Var(f"input{number}", relax.TensorType(table.shape_to_tvm(shape), spec.dtype))

    with builder.function("main", list(parameters.values())):
        with builder.dataflow():
            outputs = importer.graph(model.graph, ChainMap(parameters))
            if importer.unsupported:
                raise unsupported_operators(importer.unsupported)
            if importer.failure:
                raise importer.failure
            result = builder.emit_output(relax.Tuple([importer.context.expr(tensor) for tensor in outputs]))
        builder.emit_func_output(result)

    module = builder.get()
    names = {
        "input_names": list(parameters),
        "output_names": [output.name for output in model.graph.output],
        "size_names": [symbol.name for symbol in table.symbols],
        "size_leasts": [symbol.least for symbol in table.symbols],
        "free_ties": json.dumps(list(importer.context.ties)),
        "left_by_squeeze": json.dumps(list(importer.context.left_by_squeeze)),
        "source_operators": importer.kinds,
        "source_layers": importer.layers,
    }
    module["main"] = module["main"].with_attrs(names)
    return module
