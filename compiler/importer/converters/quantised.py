"""Quantising and dequantising. What lies between them is computed in floating point."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from compiler.importer.narrow_weights import quantised_weights
from compiler.importer.onnx_node import OnnxNode, Tensor
from compiler.ir import sizes

_INTEGERS = ("int8", "uint8", "int16", "uint16", "int32")
_NARROW = ("int4", "uint4", "int2", "uint2")  # only as weights


def _parameter(node: OnnxNode, i: int) -> Tensor:
    """A scale or a zero point, as float32 that broadcasts against the data."""
    o, shape = node.ops, node.shape()
    values = o.cast(node.inputs[i], "float32")
    if sizes.product(node.shape(i)) == 1:
        return o.Reshape(values, [])
    axis = node.axis(node.attribute("axis", 1))
    if block := node.attribute("block_size", 0):
        return o.Gather(values, o.Div(o.Range(0, shape[axis], 1), block), axis=axis)
    return o.along(values, axis, len(shape))


def _output_type(node: OnnxNode, default: str) -> str:
    code = node.attribute("output_dtype", 0)
    return onnx.helper.tensor_dtype_to_np_dtype(code).name if code else default


def _saturated(node: OnnxNode, x: Tensor, dtype: str) -> Tensor:
    return node.ops.cast(node.ops.Clip(x, float(np.iinfo(dtype).min), float(np.iinfo(dtype).max)), dtype)


def quantise(node: OnnxNode) -> Tensor:
    o, dtype = node.ops, _output_type(node, node.dtype(2) if node.has(2) else "uint8")
    if dtype not in _INTEGERS[:4]:
        raise node.unsupported(f"the type {dtype}")
    steps = o.Round(o.Div(o.cast(node.inputs[0], "float32"), _parameter(node, 1)))
    return _saturated(node, o.Add(steps, _parameter(node, 2)) if node.has(2) else steps, dtype)


def dequantise(node: OnnxNode) -> Tensor:
    for i, known in enumerate(node.inputs):
        if isinstance(known, np.ndarray) and known.dtype.name in _NARROW:
            node.inputs[i] = known.astype(np.int8)
    if node.dtype() not in _INTEGERS:
        raise node.unsupported(f"the type {node.dtype()}")
    o = node.ops
    steps = o.cast(node.inputs[0], "float32")
    steps = o.Sub(steps, _parameter(node, 2)) if node.has(2) else steps
    return o.cast(o.Mul(steps, _parameter(node, 1)), _output_type(node, node.dtype(1)))


def quantise_dynamically(node: OnnxNode) -> list[Tensor]:
    o, x = node.ops, node.inputs[0]
    low, high = o.Min(o.ReduceMin(x, keepdims=0), 0.0), o.Max(o.ReduceMax(x, keepdims=0), 0.0)
    scale = o.Where(o.Equal(low, high), 1.0, o.Div(o.Sub(high, low), 255.0))
    zero = _saturated(node, o.Round(o.Div(o.Neg(low), scale)), "uint8")
    return [o.QuantizeLinear(x, scale, zero), scale, zero]


def real(node: OnnxNode, i: int, axis: int = 0) -> Tensor:
    """Input `i`, by the scale and the zero point that follow it."""
    o, (steps, scale, zero) = node.ops, map(node.optional, range(i, i + 3))
    if len(node.shape(i + 1)) <= 1:
        return o.DequantizeLinear(steps, o.cast(scale, "float32"), zero, axis=axis)
    return o.Mul(o.Sub(o.cast(steps, "float32"), o.cast(zero, "float32")), o.cast(scale, "float32"))


def requantised(node: OnnxNode, y: Tensor, i: int) -> Tensor:
    """By the scale that is input `i`, and the zero point after it."""
    zero = node.inputs[i + 1] if node.has(i + 1) else np.zeros((), node.dtype())
    return node.ops.QuantizeLinear(y, node.inputs[i], zero)


def scaled_product(node: OnnxNode, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, *zeros: Tensor) -> Tensor:
    o = node.ops
    return o.Mul(o.cast(o.MatMulInteger(a, b, *zeros), node.context.dtype(a_scale)), o.Mul(a_scale, b_scale))


def linear_conv(node: OnnxNode) -> Tensor:
    o = node.ops
    bias = o.Mul(o.cast(node.inputs[8], "float32"), o.Mul(node.inputs[1], node.inputs[4])) if node.has(8) else None
    return requantised(node, o.Conv(real(node, 0), real(node, 3), bias, **node.attributes), 6)


def linear_matmul(node: OnnxNode) -> Tensor:
    return requantised(node, node.ops.MatMul(real(node, 0, axis=-2), real(node, 3, axis=-1)), 6)


def _centred(node: OnnxNode, i: int, axis: int) -> Tensor:
    """Input `i` less its zero point, as int32. A vector of zero points lies along `axis`."""
    o, rank = node.ops, len(node.shape(i))
    zero = node.optional(i + 2)
    if zero is not None and len(node.shape(i + 2)) == 1:
        zero = o.along(zero, axis % rank, rank)
    if i == 1 and isinstance(zero, np.ndarray | None):
        full_rank = None if zero is None else zero.reshape([1] * (rank - zero.ndim) + list(zero.shape))
        if weights := quantised_weights(node.inputs[i], None, full_rank, "int32"):
            return weights
    steps = o.cast(node.inputs[i], "int32")
    return steps if zero is None else o.Sub(steps, o.cast(zero, "int32"))


CONVERTERS: dict[str, Callable[[OnnxNode], Any]] = {
    "ConvInteger": lambda node: node.ops.Conv(_centred(node, 0, 0), _centred(node, 1, 0), **node.attributes),
    "DequantizeLinear": dequantise,
    "DynamicQuantizeLinear": quantise_dynamically,
    "MatMulInteger": lambda node: node.ops.MatMul(_centred(node, 0, -2), _centred(node, 1, -1)),
    "QLinearConv": linear_conv,
    "QLinearMatMul": linear_matmul,
    "QuantizeLinear": quantise,
}
