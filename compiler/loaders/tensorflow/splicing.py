"""Writes our conversion of a node into tf2onnx's graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from onnx import TensorProto, helper, numpy_helper
from tf2onnx import utils

from compiler.artifact.signature import DTYPES
from compiler.errors import UnsupportedAttributeError
from compiler.loaders.onnx_writer import OnnxWriter, Wire, element_code

OPSET = 18
_PARTS: dict[int | None, str] = {TensorProto.COMPLEX64: "float32", TensorProto.COMPLEX128: "float64"}
_MAX_SETTING = 4096  # elements; larger constants are weights, whose values no converter reads


@dataclass(frozen=True)
class Declared:
    """A tensor's type and shape, as TensorFlow inferred them. tf2onnx loses or mistakes some while it converts."""

    code: int | None
    shape: tuple[int, ...] | None

    @classmethod
    def of(cls, graph: Any, name: str) -> Declared:
        shape = graph.get_shape(name)
        return cls(graph.get_dtype(name), None if shape is None else tuple(shape))

    @property
    def is_complex(self) -> bool:
        return self.code in _PARTS

    @property
    def dtype(self) -> str:
        if self.code in _PARTS:
            return _PARTS[self.code]
        dtype = helper.tensor_dtype_to_np_dtype(self.code).name if self.code else "variant"
        if dtype not in DTYPES:
            shown = "string" if self.code == TensorProto.STRING else dtype
            raise UnsupportedAttributeError(f"tensors of type {shown} are not supported.")
        return dtype

    def wire(self, graph: Any, name: str) -> Wire:
        shape = tuple(None if extent < 0 else extent for extent in self.shape or ())
        wire = Wire(name, self.dtype, (*shape, 2) if self.is_complex else shape, ranked=self.shape is not None)
        source = graph.get_node_by_output(name)
        if source is None or not source.is_const():
            return wire
        if self.is_complex:
            raise UnsupportedAttributeError("a complex constant is not supported.")
        tensor = source.get_attr("value").t
        small = math.prod(tensor.dims) <= _MAX_SETTING
        return replace(
            wire, shape=tuple(tensor.dims), ranked=True, data=numpy_helper.to_array(tensor) if small else None
        )


class Splicer(OnnxWriter):
    """Writes the nodes that stand for one of TensorFlow's, and names them after it."""

    opset = OPSET

    def __init__(self, graph: Any, name: str) -> None:
        super().__init__([], unknown_ranks=True)
        self._graph, self._layer = graph, name

    def _name(self) -> str:
        return utils.make_name(self._layer)

    def flush(self) -> None:
        for tensor in self._model.graph.initializer:
            self._graph.make_const(tensor.name, numpy_helper.to_array(tensor), skip_conversion=True)
        for node in self._model.graph.node:
            attributes = {attribute.name: attribute for attribute in node.attribute}
            settings = {"outputs": list(node.output), "name": node.output[0], "infer_shape_dtype": False}
            self._graph.make_node(node.op_type, list(node.input), attributes, **settings)


def _attributes(node: Any) -> SimpleNamespace:
    values = {name: helper.get_attribute_value(attribute) for name, attribute in node.attr.items()}
    return SimpleNamespace(**{name: x.decode() if isinstance(x, bytes) else x for name, x in values.items()})


def splice(converter: Callable[..., Any], graph: Any, node: Any, inputs: Sequence[Declared]) -> None:
    """Replaces `node`. The converter may leave out its last outputs, if nothing reads them."""
    w = Splicer(graph, node.name)
    wires = [declared.wire(graph, name) for declared, name in zip(inputs, node.input, strict=True)]
    attributes = _attributes(node)
    attributes.from_complex = inputs[0].is_complex
    attributes.to_complex = Declared.of(graph, node.output[0]).is_complex
    results = converter(w, attributes, *wires)
    results = results[: len(node.output)] if isinstance(results, list) else [results]
    if any(map(graph.find_output_consumers, node.output[len(results) :])):
        raise UnsupportedAttributeError(f"its outputs after the first {len(results)} are not supported.")
    outputs = {name: Declared.of(graph, name) for name in node.output[: len(results)]}
    results = [w.cast(wire, declared.dtype) for wire, declared in zip(results, outputs.values(), strict=True)]
    graph.remove_node(node.name)
    w.flush()
    for wire, (name, declared) in zip(results, outputs.items(), strict=True):
        shape = None if declared.shape is None else list(declared.shape)
        settings = {"outputs": [name], "shapes": [shape], "dtypes": [element_code(wire.dtype)]}
        graph.make_node("Identity", [wire.name], name=utils.make_name(node.name), **settings)
