"""Converts an operator through the simpler ones that the ONNX standard defines it by."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx

from compiler.importer.onnx_node import OnnxNode, Tensor
from compiler.onnx_tools.graphs import layer_name

# Their definitions need random numbers, or types and operators that we lack.
_NOT_EXPANDED = {"Bernoulli", "Pack", "Unpack", "SequenceMap"}


def _schema(proto: onnx.NodeProto, opset: int) -> Any:
    domain = "" if proto.domain == "ai.onnx" else proto.domain
    try:
        return onnx.defs.get_schema(proto.op_type, 1 if domain else opset, domain)
    except onnx.defs.SchemaError:
        return None


def has_function(proto: onnx.NodeProto, opset: int) -> bool:
    schema = None if proto.op_type in _NOT_EXPANDED else _schema(proto, opset)
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))


def _definition(node: OnnxNode, schema: Any) -> onnx.FunctionProto:
    def type_of(i: int) -> bytes:
        if not node.has(i):
            return b""
        shape = [extent if isinstance(extent, int) else None for extent in node.shape(i)]
        element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(node.dtype(i)))
        return onnx.helper.make_tensor_type_proto(element, shape).SerializeToString()

    if schema.has_function:
        text = schema.get_function_with_opset_version(max(schema.function_opset_versions))
    else:
        version, types = max(schema.context_dependent_function_opset_versions), map(type_of, range(len(node.inputs)))
        text = schema.get_context_dependent_function_with_opset_version(
            version, node.proto.SerializeToString(), list(types)
        )
    if not text:
        raise node.invalid("its inputs and attributes do not suit each other")
    return onnx.FunctionProto.FromString(text)


def _fill_in(nodes: Iterable[onnx.NodeProto], settings: Mapping[str, onnx.AttributeProto], layer: str) -> None:
    for proto in nodes:
        proto.name = layer
        for attribute in list(proto.attribute):
            if not (source := attribute.ref_attr_name):
                _fill_in(attribute.g.node, settings, layer)
            elif source in settings:
                name = attribute.name
                attribute.CopyFrom(settings[source])
                attribute.name = name
            else:
                proto.attribute.remove(attribute)


def expand_function(node: OnnxNode) -> list[Tensor]:
    schema = _schema(node.proto, node.opset)
    function = _definition(node, schema)
    settings = {name: entry.default_value for name, entry in schema.attributes.items() if entry.default_value.type}
    settings |= {attribute.name: attribute for attribute in node.proto.attribute}
    _fill_in(function.node, settings, layer_name(node.proto))

    wanted = [name for i, name in enumerate(function.output) if node.wants(i)]
    slots, ends = ([onnx.ValueInfoProto(name=name) for name in names] for names in (function.input, wanted))
    inputs = [node.optional(i) for i in range(len(function.input))]
    opset = next((entry.version for entry in function.opset_import if not entry.domain), node.opset)
    results = node.context.convert_graph(onnx.helper.make_graph(function.node, "function", slots, ends), inputs, opset)
    return [dict(zip(wanted, results, strict=True)).get(name) for name in function.output]
