"""Keeps quantised and 16-bit weights narrow while importing, where folding would turn them into floats.

`NarrowWeights` is a known tensor, like a numpy array. Only products and table look-ups take it as it is.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeGuard

import numpy as np
import onnx

from compiler.ir.narrow import NarrowWeights

if TYPE_CHECKING:
    from compiler.importer.onnx_node import OnnxNode, Tensor

_READERS = {"Conv", "ConvTranspose", "FusedConv", "MatMul", "FusedMatMul", "Gemm", "FusedGemm", "Gather"}
_BITS = {"int2": 2, "uint2": 2, "int4": 4, "uint4": 4, "int8": 8, "uint8": 8, "int16": 16, "uint16": 16}
_MIN_ELEMENTS = 2  # a single number becomes part of a formula


def is_known(tensor: Tensor) -> bool:
    return isinstance(tensor, np.ndarray | NarrowWeights | None)


def _is_table(tensor: Tensor) -> TypeGuard[np.ndarray]:
    return isinstance(tensor, np.ndarray) and tensor.ndim > 1 and tensor.size >= _MIN_ELEMENTS


def quantised_weights(
    steps: Tensor, scale: np.ndarray | None, zero: np.ndarray | None, dtype: str, group_axis: int = 0, group: int = 1
) -> NarrowWeights | None:
    """None unless `steps` is a known table of narrow integers. The other arrays already have its rank."""
    if not _is_table(steps) or steps.dtype.name not in _BITS:
        return None
    bits = _BITS[steps.dtype.name]
    if bits < 8:
        shift = 0 if steps.dtype.name.startswith("u") else 2 ** (bits - 1)
        zero = np.zeros([1] * steps.ndim, np.int8) if zero is None else zero.astype(np.int8)
        steps, zero = ((array.astype(np.int8) + shift).view(np.uint8) for array in (steps, zero))
    zero = zero if zero is not None and zero.any() else None
    return NarrowWeights(steps, dtype, scale, zero, bits, group_axis, group)


def _dequantised(node: OnnxNode) -> NarrowWeights | None:
    steps, scale, zero = map(node.optional, range(3))
    if not _is_table(steps) or not isinstance(scale, np.ndarray) or scale.dtype.name not in ("float32", "float16"):
        return None
    if node.attribute("output_dtype", 0) or not isinstance(zero, np.ndarray | None):
        return None
    axis = 0 if scale.size == 1 else node.axis(node.attribute("axis", 1))
    group = node.attribute("block_size", 0) if scale.size > 1 else 0
    shape = list(steps.shape) if group else [1] * steps.ndim
    shape[axis] = 1 if scale.size == 1 else -(-steps.shape[axis] // max(group, 1))
    if scale.size != np.prod(shape) or (zero is not None and zero.size != scale.size):
        return None
    zero = None if zero is None else zero.reshape(shape)
    return quantised_weights(steps, scale.reshape(shape), zero, scale.dtype.name, axis, max(group, 1))


def _widening_cast(node: OnnxNode) -> NarrowWeights | None:
    weights = node.inputs[0]
    if not _is_table(weights) or weights.dtype.name not in ("float16", "bfloat16"):
        return None
    return NarrowWeights(weights, "float32") if node.attribute("to") == onnx.TensorProto.FLOAT else None


def fold_narrow(node: OnnxNode) -> NarrowWeights | None:
    """The result of a node that makes or only rearranges narrow weights."""
    kind = node.proto.op_type
    first = node.optional(0)
    if kind == "DequantizeLinear":
        return _dequantised(node)
    if kind == "Cast":
        return _widening_cast(node)
    if not isinstance(first, NarrowWeights):
        return None
    if kind == "Transpose":
        axes = list(range(len(first.shape)))
        order = node.attribute("perm", axes[::-1])
        return first.transpose(order) if sorted(order) == axes else None
    wanted = node.optional(1)
    if kind == "Reshape" and isinstance(wanted, np.ndarray) and wanted.dtype != object:
        shape = wanted.tolist()
        plain = len(shape) > 1 and min(shape) > 0 and np.prod(shape) == first.stored.size
        return first.reshape(shape) if plain else None
    return first if kind == "Identity" else None


def takes_narrow(node: OnnxNode) -> bool:
    """A node whose inputs are all known is folded, and that needs their values."""
    return node.proto.op_type in _READERS and not all(map(is_known, node.inputs))
