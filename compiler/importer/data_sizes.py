"""Turns small tensors of integers into sizes, for a shape, count or bound that is known only at run time.

A shape such as Concat([count], [4]) is followed back to its parts, so that the 4 stays fixed, and every use of `count`
gets the same symbol.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from tvm import relax

from compiler.importer.folding import fold, size_array
from compiler.ir import sizes
from compiler.ir.sizes import LARGEST, Size

if TYPE_CHECKING:
    from compiler.importer.onnx_node import OnnxNode, Tensor

READ_SIZE = "neo.read_size"
MAX_SIZES = 32  # in one tensor
_MAX_STEPS = 24
_MAX_PARTS = 8
_MOVES = {"Concat", "Cast", "Gather", "Slice", "Split", "Squeeze", "Unsqueeze", "Reshape"}
_FOLLOWED = _MOVES | {"Add", "Sub", "Mul", "Neg", "Min", "Max"}


def read_size(node: OnnxNode, value: Tensor, least: int = 0) -> Size:
    """The one element of `value`, raised to `least`."""
    if isinstance(value, np.ndarray) and value.dtype != object:
        return max(int(value.item()), least)
    context = node.context
    size = context.sizes.add(node.proto.op_type.lower(), least).size
    scalar = node.reshape(relax.op.astype(context.expr(value), "int64"), ())
    setting = relax.ShapeExpr(node.tvm_shape([size]))
    context.builder.emit(relax.op.call_pure_packed(READ_SIZE, setting, scalar, ty_args=scalar.ty))
    return size


def may_be_anything(size: Size) -> bool:
    """Whether it comes from data, and so may also be one of the negative numbers or zeros that have a meaning."""
    return any(symbol.least < 0 for symbol in sizes.symbols(size))


def _parts(size: Size) -> int:
    atoms = [] if isinstance(size, int) else [atom for monomial, _ in size.terms for atom in monomial]
    return sum(_parts(atom.left) + _parts(atom.right) if isinstance(atom, sizes.Opaque) else 1 for atom in atoms)


def _is_tangled(size: Size, given: int) -> bool:
    if all(symbol.index < given for symbol in sizes.symbols(size)):  # the inputs' own dimensions stay open to proof
        return False
    return _parts(size) > _MAX_PARTS


def untangled(node: OnnxNode, tensor: Tensor) -> Tensor:
    """Gives each long expression in its shape a symbol. Bounds that are clamped again and again grow exponentially."""
    context, shape = node.context, node.context.shape(tensor)
    tangled = [extent for extent in shape if _is_tangled(extent, context.sizes.given)]
    if not tangled:
        return tensor
    for extent in tangled:
        if extent not in context.sizes_read:
            context.sizes_read[extent] = size_array(read_size(node, size_array(extent)))
    return node.broadcast(tensor, [context.sizes_read[n].item() if n in tangled else n for n in shape])


def holds_sizes(node: OnnxNode, tensor: Tensor) -> bool:
    count = sizes.product(node.context.shape(tensor))
    return "int" in node.context.dtype(tensor) and isinstance(count, int) and count <= MAX_SIZES


def _followed(node: OnnxNode, tensor: Tensor, steps: int) -> np.ndarray | None:
    origin, output = node.context.origins.get(tensor, (None, 0))
    if not origin or not steps or origin.proto.op_type not in _FOLLOWED:
        return None
    if not all(x is None or holds_sizes(node, x) for x in origin.inputs):
        return None
    inputs = [None if x is None else as_sizes(node, x, steps - 1) for x in origin.inputs]
    results = fold(origin.proto, inputs, [onnx.helper.make_opsetid("", origin.opset)])
    return results[output] if results else None


def as_sizes(node: OnnxNode, tensor: Tensor, steps: int = _MAX_STEPS) -> np.ndarray:
    if isinstance(tensor, np.ndarray):
        return tensor
    context = node.context
    if tensor not in context.sizes_read:
        if (found := _followed(node, tensor, steps)) is None:
            shape: Any = context.shape(tensor)
            flat = node.ops.Reshape(tensor, [-1])
            items = [read_size(node, node.ops.Gather(flat, i), -LARGEST) for i in range(int(np.prod(shape)))]
            found = size_array(np.array(items, object).reshape(shape), context.dtype(tensor))
        context.sizes_read[tensor] = found
    return context.sizes_read[tensor]
