"""Writes an ONNX graph, for the formats that we convert ourselves. Nodes are named after the source's layers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper

from compiler.artifact.signature import TensorSpec
from compiler.errors import CompileError, InputError, InvalidAttributeError, UnsupportedAttributeError, first_line
from compiler.ir.forest import Forest
from compiler.onnx_tools.own_operators import DOMAIN, uses_own_operators
from compiler.system.blame import raise_if_ours

OPSET = 21
MAX_WEIGHT_BYTES = 2**31 - 2**24  # the graph is one protobuf message
MAX_ELEMENTS = 1 << 32
END = 2**63 - 1
_SHAPE_DATA = 64  # elements; shape inference reads constants up to this size


def element_code(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


@dataclass(frozen=True)
class Wire:
    """A tensor in the graph. A dimension that is not fixed is None."""

    name: str
    dtype: str
    shape: tuple[int | None, ...]
    data: np.ndarray | None = field(default=None, compare=False, repr=False)
    ranked: bool = True  # otherwise even the number of dimensions is unknown, and `shape` is empty

    @property
    def rank(self) -> int:
        if not self.ranked:
            raise UnsupportedAttributeError("a tensor of unknown rank is not supported.")
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    def known(self) -> list[Any]:
        """The elements of a constant."""
        if self.data is None:
            raise UnsupportedAttributeError("a setting that is computed at run time is not supported.")
        return self.data.ravel().tolist()


def _declared(x: Wire) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(x.name, element_code(x.dtype), x.shape if x.ranked else None)


class OnnxWriter:
    """`writer.Conv(x, weights, pads=...)` adds a node. A float takes the type of the last wire; lists are int64."""

    opset = OPSET
    checks_values = True  # whether `require` writes anything

    def __init__(self, inputs: Sequence[TensorSpec], unknown_ranks: bool = False) -> None:
        """Without `unknown_ranks`, a result whose rank ONNX cannot infer passes for a scalar."""
        self._model = helper.make_model(
            helper.make_graph([], "model", [], []), opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10
        )
        self._nodes = self._model.graph.node  # of the graph or subgraph that is being written
        self._unknown_ranks = unknown_ranks
        self._layer, self._count, self._bytes = "", 0, 0
        self.inputs = {}
        for spec in inputs:
            shape = tuple(extent if isinstance(extent, int) else None for extent in spec.shape)
            self._model.graph.input.append(helper.make_tensor_value_info(spec.name, element_code(spec.dtype), shape))
            self.inputs[spec.name] = Wire(spec.name, spec.dtype, shape)

    @contextmanager
    def layer(self, name: str, kind: str) -> Iterator[None]:
        """Reports what goes wrong inside against this layer, unless the fault is ours."""
        self._layer = name
        try:
            yield
        except CompileError as error:
            error.message = f"{kind} layer {name!r}: {error.message}"
            raise
        except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
            raise_if_ours(error, parsing=True)
            raise InvalidAttributeError(f"{kind} layer {name!r} is malformed: {first_line(error)}") from error

    def _name(self) -> str:
        self._count += 1
        return f"neo_wire/{self._count}"

    def constant(self, data: np.ndarray) -> Wire:
        self._bytes += data.nbytes
        if self._bytes > MAX_WEIGHT_BYTES:
            raise InputError("the model's weights are over the limit of 2 GiB.")
        self._model.graph.initializer.append(onnx.numpy_helper.from_array(data, name := self._name()))
        return Wire(name, data.dtype.name, data.shape, data)

    def _wire(self, operand: Any, others: Sequence[Any]) -> Wire:
        if isinstance(operand, float):
            return self.constant(np.array(operand, [x for x in others if isinstance(x, Wire)][-1].dtype))
        if isinstance(operand, int | list | tuple):
            return self.constant(np.array(operand, np.int64))
        return operand if isinstance(operand, Wire) else self.constant(np.asarray(operand))

    def _results(self, node: onnx.NodeProto, wires: Sequence[Wire]) -> list[Wire]:
        types = {
            x.name: helper.make_tensor_type_proto(element_code(x.dtype), x.shape if x.ranked else None) for x in wires
        }
        small = [(x.name, x.data) for x in wires if x.data is not None and x.data.size <= _SHAPE_DATA]
        data = {name: onnx.numpy_helper.from_array(array, name) for name, array in small}
        try:
            inferred = onnx.shape_inference.infer_node_outputs(
                onnx.defs.get_schema(node.op_type, self.opset), node, types, data
            )
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            given = " and ".join(f"{x.dtype} {[-1 if n is None else n for n in x.shape]}" for x in wires)
            raise InputError(f"it cannot take {given} ({first_line(error).rpartition('] ')[2]}).") from error
        tensors = [inferred[name].tensor_type for name in node.output]
        if node.op_type == "TopK" and not tensors[0].HasField("shape") and wires[0].ranked:  # lost with a computed k
            tensors = [helper.make_tensor_type_proto(t.elem_type, [None] * wires[0].rank).tensor_type for t in tensors]
        shapes = [tuple(dim.dim_value if dim.HasField("dim_value") else None for dim in t.shape.dim) for t in tensors]
        if any(math.prod(filter(None, shape)) > MAX_ELEMENTS for shape in shapes):
            raise InputError(f"its result, of shape {list(shapes[0])}, is over the limit of {MAX_ELEMENTS} elements.")
        dtypes = [helper.tensor_dtype_to_np_dtype(tensor.elem_type).name for tensor in tensors]
        ranked = [tensor.HasField("shape") or not self._unknown_ranks for tensor in tensors]
        return [Wire(node.output[i], dtypes[i], shapes[i], ranked=ranked[i]) for i in range(len(tensors))]

    def __getattr__(self, kind: str) -> Callable[..., Any]:
        if not kind[0].isupper():
            raise AttributeError(kind)

        def add(*operands: Any, outputs: int | None = None, **attributes: Any) -> Any:
            wires = [None if operand is None else self._wire(operand, operands) for operand in operands]
            names = [self._name() for _ in range(outputs or 1)]
            node = helper.make_node(kind, [x.name if x else "" for x in wires], names, self._layer, **attributes)
            results = self._results(node, list(filter(None, wires)))
            self._nodes.append(node)
            return results if outputs else results[0]

        return add

    @contextmanager
    def subgraph(self, slots: Sequence[Wire]) -> Iterator[tuple[onnx.GraphProto, list[Wire]]]:
        """Writes the nodes of a branch or a loop's body, whose inputs have the types of `slots`."""
        inputs = [Wire(self._name(), x.dtype, x.shape, ranked=x.ranked) for x in slots]
        graph = helper.make_graph([], self._name(), list(map(_declared, inputs)), [])
        outer, self._nodes = self._nodes, graph.node
        try:
            yield graph, inputs
        finally:
            self._nodes = outer

    def give(self, subgraph: onnx.GraphProto, results: Sequence[Wire]) -> None:
        subgraph.output.extend(_declared(self.Identity(x)) for x in results)

    def control(self, kind: str, operands: Sequence[Wire | None], like: Sequence[Wire], **bodies: Any) -> list[Wire]:
        """An If or a Loop, whose results have the types of `like`."""
        results = [Wire(self._name(), x.dtype, x.shape, ranked=x.ranked) for x in like]
        names = [x.name if x else "" for x in operands]
        self._nodes.append(helper.make_node(kind, names, [x.name for x in results], self._layer, **bodies))
        return results

    def own(self, kind: str, operands: Sequence[Any], dtype: str, shape: tuple[int | None, ...]) -> Wire:
        """One of `own_operators.py`."""
        if not uses_own_operators(self._model):
            self._model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
        inputs, name = [self._wire(operand, operands).name for operand in operands], self._name()
        self._model.graph.node.append(helper.make_node(kind, inputs, [name], self._layer, domain=DOMAIN))
        self._model.graph.value_info.append(helper.make_tensor_value_info(name, element_code(dtype), shape))
        return Wire(name, dtype, shape)

    def forest(self, x: Wire, forest: Forest) -> Wire:
        return self.own("Forest", [x, *forest.arrays()], forest.base.dtype.name, (x.shape[0], len(forest.base)))

    def require(self, x: Wire, flags: Wire) -> Wire:
        return self.own("Require", [x, flags], x.dtype, x.shape) if self.checks_values else x

    def annotate(self, **attributes: Any) -> None:
        """Gives the last node attributes that only our importer knows."""
        self._nodes[-1].attribute.extend(helper.make_attribute(*item) for item in attributes.items())

    def cast(self, x: Wire, dtype: str) -> Wire:
        return x if x.dtype == dtype else self.Cast(x, to=element_code(dtype))

    def extent(self, x: Wire, axis: int) -> int | Wire:
        """A number where it is fixed, and otherwise a vector of one element."""
        axis = range(x.rank)[axis]
        return fixed if (fixed := x.shape[axis]) is not None else self.Shape(x, start=axis, end=axis + 1)

    def scalar(self, value: float, dtype: str = "int64") -> Wire:
        return self.constant(np.array(value, dtype))

    def integers(self, x: Wire) -> Wire:
        """As int64. A constant stays one."""
        return self.cast(x, "int64") if x.data is None else self.constant(x.data.astype(np.int64))

    def item(self, x: Wire, i: int) -> Wire:
        """Element `i` of a tensor of integers, in row-major order, as an int64 scalar."""
        if x.data is not None:
            return self.scalar(x.known()[i])
        return self.cast(self.Gather(self.Reshape(x, [-1]), i), "int64")

    def length(self, x: Wire, axis: int) -> Wire:
        """An axis's extent, as an int64 scalar."""
        fixed = x.shape[axis] if x.ranked else None
        return self.Gather(self.Shape(x), axis) if fixed is None else self.scalar(fixed)

    def count(self, length: Wire) -> Wire:
        """0, 1, ... up to `length`."""
        return self.Range(0, length, 1)

    def joined(self, *parts: int | Wire) -> Wire:
        """Numbers, scalars and vectors of int64, as one vector."""
        vectors = [[part] if isinstance(part, int) else self.Reshape(part, [-1]) for part in parts]
        return self.Concat(*vectors, axis=0)

    def leading(self, x: Wire, later_axes: int) -> Wire:
        """Appends axes of length 1, so that `x` broadcasts over them."""
        return self.Unsqueeze(x, list(range(-later_axes, 0))) if later_axes else x

    def vector(self, extents: Sequence[int | Wire]) -> Any:
        if all(isinstance(extent, int) for extent in extents):
            return list(extents)
        return self.Concat(*([extent] if isinstance(extent, int) else extent for extent in extents), axis=0)

    def reshape(self, x: Wire, extents: Sequence[int | Wire]) -> Wire:
        y = self.Reshape(x, self.vector(extents))
        fixed = tuple(extent if isinstance(extent, int) and extent > 0 else None for extent in extents)
        return y if all(isinstance(extent, int) for extent in extents) else Wire(y.name, y.dtype, fixed)

    def finish(self, outputs: Sequence[tuple[str, Wire]]) -> onnx.ModelProto:
        taken = set(self.inputs)
        for name, wire in outputs:
            while name in taken or not name:
                name += "_"
            taken.add(name)
            self._model.graph.node.append(helper.make_node("Identity", [wire.name], [name], name))
            self._model.graph.output.append(helper.make_tensor_value_info(name, element_code(wire.dtype), None))
        return self._model
