"""Element-wise operators."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx
from tvm.relax import op

from compiler.artifact.signature import DTYPES
from compiler.importer.markers import write_function
from compiler.importer.onnx_node import Expr, OnnxNode


def _target_type(node: OnnxNode) -> str:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(node.attribute("to")).name
    if dtype not in DTYPES:
        raise node.unsupported(f"the type {onnx.TensorProto.DataType.Name(node.attribute('to'))}")
    return dtype


def cast(node: OnnxNode) -> Expr:
    dtype = _target_type(node)
    return node.inputs[0] if dtype == node.dtype() else op.astype(node.input(), dtype)


def bit_cast(node: OnnxNode) -> Expr:
    if np.dtype(dtype := _target_type(node)).itemsize != np.dtype(node.dtype()).itemsize:
        raise node.invalid(f"{node.dtype()} and {dtype} differ in width")
    return write_function(node, "bit_cast", node.inputs[0], dtype)


def clip(node: OnnxNode) -> Expr:
    x = node.input()
    for i, name, limit in ((1, "min", op.maximum), (2, "max", op.minimum)):
        if node.has(i):
            x = limit(x, node.reshape(node.input(i), ()))
        elif name in node.attributes:
            x = limit(x, node.scalar(node.attribute(name)))
    return x


def power(node: OnnxNode) -> Expr:
    if node.dtype(0).startswith("float") or node.dtype(0) == node.dtype(1):
        exponent = node.inputs[1]
        if isinstance(exponent, np.ndarray) and exponent.dtype != object:
            return op.power(node.input(0), node.context.expr(exponent.astype(node.dtype())))
        return op.power(node.input(0), op.astype(node.input(1), node.dtype()))
    return op.astype(op.power(*(op.astype(node.input(i), "float64") for i in (0, 1))), node.dtype())


def combine_all(function: Callable[[Expr, Expr], Expr], node: OnnxNode) -> Expr:
    return reduce(function, map(node.input, range(len(node.inputs))))


def prelu(node: OnnxNode) -> Expr:
    x = node.input()
    return op.where(op.greater(x, node.scalar(0)), x, op.multiply(x, node.input(1)))


def is_inf(node: OnnxNode) -> Expr:
    signs = [sign for sign, name in ((1, "detect_positive"), (-1, "detect_negative")) if node.attribute(name, 1)]
    # Nothing equals NaN, which stands in when neither sign is wanted.
    return reduce(op.logical_or, [op.equal(node.input(), node.scalar(sign * np.inf)) for sign in signs or [0]])


def elu(node: OnnxNode, default_alpha: float = 1.0) -> Expr:
    o, x = node.ops, node.inputs[0]
    return o.Where(o.Less(x, 0.0), o.Mul(o.Expm1(x), float(node.attribute("alpha", default_alpha))), x)


def celu(node: OnnxNode) -> Expr:
    o, alpha = node.ops, float(node.attribute("alpha", 1.0))
    return o.Mul(o.Elu(o.Div(node.inputs[0], alpha)), alpha)


def selu(node: OnnxNode) -> Expr:
    return node.ops.Mul(elu(node, 1.6732632423543772), float(node.attribute("gamma", 1.0507009873554805)))


def softplus(node: OnnxNode) -> Expr:
    o, x = node.ops, node.inputs[0]
    return o.Add(o.Max(x, 0.0), o.Log1p(o.Exp(o.Neg(o.Abs(x)))))


def mish(node: OnnxNode) -> Expr:
    o, x = node.ops, node.inputs[0]
    return o.Mul(x, o.Tanh(o.Softplus(x)))


def dropout(node: OnnxNode) -> list[Expr]:
    if node.setting("training_mode", 2, [False])[0]:
        raise node.unsupported("training mode")
    return [node.inputs[0], node.broadcast(node.context.expr(np.array(True)), node.shape())]


CONVERTERS: dict[str, Callable[[OnnxNode], Any]] = {
    "BitCast": bit_cast,
    "Cast": cast,
    "CastLike": lambda node: node.ops.cast(node.inputs[0], node.dtype(1)),
    "Celu": celu,
    "Clip": clip,
    "Dropout": dropout,
    "Elu": elu,
    "Expm1": lambda node: write_function(node, "expm1", node.inputs[0], node.dtype()),
    "Log1p": lambda node: write_function(node, "log1p", node.inputs[0], node.dtype()),
    "IsInf": is_inf,
    "Identity": lambda node: node.inputs[0],
    "Max": partial(combine_all, op.maximum),
    "Mean": lambda node: op.divide(combine_all(op.add, node), node.scalar(len(node.inputs))),
    "Min": partial(combine_all, op.minimum),
    "Mish": mish,
    "Pow": power,
    "PRelu": prelu,
    "Selu": selu,
    "Softplus": softplus,
    "Sum": partial(combine_all, op.add),
}
