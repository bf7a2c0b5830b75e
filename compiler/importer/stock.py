"""TVM's own converters, for the operators where they are right on every type and shape."""

from __future__ import annotations

from typing import Any

from tvm.relax.frontend.onnx.onnx_frontend import _get_convert_map, onnx_input

from compiler.importer.onnx_node import OnnxNode

_CONVERTERS = _get_convert_map()
STOCK = (
    {"Add", "Sub", "Mul", "Div", "Mod", "Neg", "Abs", "Sign", "Reciprocal", "Sqrt", "Floor", "Ceil", "Round"}
    | {"Exp", "Log", "Erf", "Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh", "Asin", "Acos", "Atan", "Asinh", "Acosh"}
    | {"Atanh", "Relu", "LeakyRelu", "Sigmoid", "HardSigmoid", "HardSwish", "Softsign", "Gelu"}
    | {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "Where", "And", "Or", "Xor", "Not"}
    | {"BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot", "BitShift"}
    | {"MatMul", "Transpose", "GlobalAveragePool", "GlobalMaxPool"}
)


def convert_with_stock(node: OnnxNode) -> Any:
    kind, opset = node.proto.op_type, node.opset
    attributes = {name: tuple(value) if isinstance(value, list) else value for name, value in node.attributes.items()}
    attributes["tvm_custom"] = {"name": node.proto.name, "num_outputs": len(node.proto.output)}
    arguments = onnx_input(node.input(i) if node.has(i) else None for i in range(len(node.inputs)))
    return _CONVERTERS[kind].get_converter(opset)(node.context.builder, arguments, attributes, [{}, {}])
