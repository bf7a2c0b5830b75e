"""The operators that ONNX Runtime's quantiser writes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from compiler.importer.converters import microsoft, quantised
from compiler.importer.converters.linear_algebra import scaled
from compiler.importer.converters.quantised import real, requantised, scaled_product
from compiler.importer.onnx_node import OnnxNode, Operators, Tensor
from compiler.ir.narrow import NarrowWeights


def _biased(node: OnnxNode, y: Tensor, slot: int) -> Tensor:
    return node.ops.Add(y, node.inputs[slot]) if node.has(slot) else y


def dynamic_matmul(node: OnnxNode) -> Tensor:
    steps, scale, zero = node.ops.DynamicQuantizeLinear(node.inputs[0], outputs=3)
    return _biased(node, scaled_product(node, steps, node.inputs[1], scale, node.inputs[2], zero, node.optional(3)), 4)


def gemm(node: OnnxNode) -> Tensor:
    o, turned = node.ops, node.attribute("transB", 0)
    y = o.Gemm(real(node, 0), real(node, 3, axis=1 - turned), transA=node.attribute("transA", 0), transB=turned)
    if node.has(6):
        y = o.Add(y, o.Mul(o.cast(node.inputs[6], "float32"), o.Mul(node.inputs[1], node.inputs[4])))
    return requantised(node, scaled(node, y, "alpha"), 7) if node.has(7) else scaled(node, y, "alpha")


def unary(kind: str, node: OnnxNode) -> Tensor:
    settings = dict(node.attributes)
    o, last = Operators(node, settings.pop("opset", Operators.OPSET)), settings.pop("channels_last", 0)
    y = getattr(o, kind)(node.ops.move_axis(real(node, 0), -1, 1) if last else real(node, 0), **settings)
    return requantised(node, node.ops.move_axis(y, 1, -1) if last else y, 3)


def binary(kind: str, node: OnnxNode) -> Tensor:
    return requantised(node, getattr(node.ops, kind)(real(node, 0), real(node, 3)), 6)


def concat(node: OnnxNode) -> Tensor:
    parts = [real(node, i) for i in range(2, len(node.inputs), 3)]
    return requantised(node, node.ops.Concat(*parts, axis=node.attribute("axis")), 0)


def embed_layer_norm(node: OnnxNode) -> list[Tensor]:
    """The float operator's inputs, followed by five scales and five zero points."""
    inputs = list(map(node.optional, range(8)))
    for i in filter(node.has, range(2, 7)):
        inputs[i] = node.ops.DequantizeLinear(*map(node.optional, (i, i + 6, i + 11)))
    return microsoft.embed_layer_norm(replace(node, inputs=inputs))


def _unpacked(packed: np.ndarray, rows: int, bits: int) -> np.ndarray:
    """The low bits of a byte come first."""
    parts = packed.reshape(rows, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8)
    return (parts & (2**bits - 1)).reshape(rows, -1)


def matmul_of_few_bits(node: OnnxNode) -> Tensor:
    columns, depth, block = (node.attribute(name) for name in ("N", "K", "block_size"))
    bits, (steps, scales, zeros) = node.attribute("bits", 4), map(node.optional, (1, 2, 3))
    if node.has(4) or node.attribute("weight_prepacked", 0) or bits not in (2, 4, 8):
        raise node.unsupported("g_idx, prepacking, or a width other than 2, 4 or 8 bits")
    if not (isinstance(steps, np.ndarray) and isinstance(scales, np.ndarray) and isinstance(zeros, np.ndarray | None)):
        raise node.unsupported("a weight that is computed at run time")
    scales = scales.reshape(columns, -1)
    if zeros is None:
        zeros = np.full((1, 1), 2 ** (bits - 1), np.uint8)
    else:
        zeros = _unpacked(zeros, columns, bits) if zeros.dtype == np.uint8 else zeros.reshape(columns, -1)
        zeros = zeros[:, : scales.shape[1]]
    weights = NarrowWeights(_unpacked(steps, columns, bits)[:, :depth], node.dtype(), scales, zeros, bits, 1, block)
    return _biased(node, node.ops.MatMul(node.inputs[0], weights.transpose((1, 0))), 5)


CONVERTERS: dict[str, Callable[[OnnxNode], Any]] = {
    **{f"QLinear{kind}": partial(binary, kind) for kind in ("Add", "Mul")},
    **{f"QLinear{kind}": partial(unary, kind) for kind in ("AveragePool", "GlobalAveragePool")},
    **{f"QLinear{kind}": partial(unary, kind) for kind in ("LeakyRelu", "Sigmoid", "Softmax")},
    "DequantizeLinear": quantised.dequantise,
    "DynamicQuantizeMatMul": dynamic_matmul,
    "MatMulIntegerToFloat": lambda node: _biased(node, scaled_product(node, *map(node.optional, range(6))), 6),
    "MatMulNBits": matmul_of_few_bits,
    "QEmbedLayerNormalization": embed_layer_norm,
    "QGemm": gemm,
    "QLinearConcat": concat,
    "QLinearWhere": lambda node: requantised(node, node.ops.Where(node.inputs[0], real(node, 1), real(node, 4)), 7),
    "QuantizeLinear": quantised.quantise,
}
