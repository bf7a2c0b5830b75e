"""Operators that read, make or rearrange shapes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import accumulate
from typing import Any

import numpy as np
import onnx
from tvm.relax import op

from compiler.artifact.signature import show_shape
from compiler.errors import InputError
from compiler.importer.converters.broadcasting import common_shape
from compiler.importer.data_sizes import may_be_anything, read_size
from compiler.importer.folding import size_array
from compiler.importer.markers import write_require
from compiler.importer.onnx_node import Expr, OnnxNode, Tensor
from compiler.ir import sizes
from compiler.ir.sizes import Size

FAR = 2**31 - 1  # exporters write "to the end" as the largest int32 or int64


def _decoded(node: OnnxNode, new: list[Size]) -> list[Size]:
    """An extent that comes from data may itself be 0, which copies one, or -1, which is worked out."""
    o, old, unknown = node.ops, node.shape(), [axis for axis, extent in enumerate(new) if may_be_anything(extent)]
    given = [size_array(extent) for extent in new]
    for axis in [] if node.attribute("allowzero", 0) else [axis for axis in unknown if axis < len(old)]:
        given[axis] = o.Where(o.Equal(given[axis], 0), old[axis], given[axis])
    rest = o.Div(sizes.product(old), o.Max(o.Neg(reduce(o.Mul, given)), 1))
    decoded = {axis: read_size(node, o.Where(o.Equal(given[axis], -1), rest, given[axis])) for axis in unknown}
    return [decoded.get(axis, extent) for axis, extent in enumerate(new)]


def reshape(node: OnnxNode) -> Expr:
    old, new = node.shape(), node.setting("shape", 1, fixed=False)
    if not node.attribute("allowzero", 0):
        new = [old[axis] if extent == 0 else extent for axis, extent in enumerate(new)]
    if any(map(may_be_anything, new)):
        new = _decoded(node, new)
    asked = show_shape(new)
    if -1 in new:
        rest = sizes.product(extent for extent in new if extent != -1)
        new[new.index(-1)] = sizes.product(old) // rest if rest != 0 else 0
    if isinstance(difference := sizes.product(old) - sizes.product(new), int) and difference:
        raise InputError(
            f"The input shapes do not suit {node}: it cannot reshape {show_shape(list(map(str, old)))} to {asked}."
        )
    return node.reshape(node.input(), new)


def flatten(node: OnnxNode) -> Expr:
    shape, axis = node.shape(), node.attribute("axis", 1)
    return node.reshape(node.input(), [sizes.product(shape[:axis]), sizes.product(shape[axis:])])


def squeeze(node: OnnxNode) -> Expr:
    shape, axes = node.shape(), node.setting("axes", 1, None)
    if not axes:
        axes = [axis for axis, extent in enumerate(shape) if node.context.squeezes(extent)]
    dropped = set(map(node.axis, axes))
    return node.reshape(node.input(), [extent for axis, extent in enumerate(shape) if axis not in dropped])


def unsqueeze(node: OnnxNode) -> Expr:
    shape, axes = list(node.shape()), node.setting("axes", 1)
    rank = len(shape) + len(axes)
    for axis in sorted(node.axis(axis, rank) for axis in axes):
        shape.insert(axis, 1)
    return node.reshape(node.input(), shape)


def _clamped(at: Size, extent: Size, low: int, high: Size) -> Size:
    if isinstance(at, int) and abs(at) >= FAR:
        return high if at > 0 else low
    from_end = sizes.lower_bound(-at) > 0
    if not from_end and sizes.lower_bound(at) < 0:
        at = at + extent * sizes.minimum(sizes.maximum(-at, 0), 1)
    return sizes.maximum(at + extent, low) if from_end else sizes.minimum(sizes.maximum(at, low), high)


def slice_(node: OnnxNode) -> Expr:
    starts, ends = node.setting("starts", 1, fixed=False), node.setting("ends", 2, fixed=False)
    axes, steps = node.setting("axes", 3, range(len(starts))), node.setting("steps", 4, [1] * len(starts))
    x, shape = node.input(), node.shape()
    for start, end, axis, step in zip(starts, ends, map(node.axis, axes), steps, strict=True):
        extent = shape[axis]
        if step == 0:
            raise node.invalid("a step is 0")
        if step > 0:
            start = _clamped(start, extent, 0, extent)
            distance = _clamped(end, extent, 0, extent) - start
        else:
            start = sizes.minimum(_clamped(start, extent, 0, extent - 1), extent - 1)
            distance = start - _clamped(end, extent, -1, extent - 1)
        step = max(-FAR, min(step, FAR))
        x = node.take_range(x, axis, start, sizes.ceildiv(sizes.maximum(distance, 0), abs(step)), step)
    return x


def split(node: OnnxNode) -> list[Expr]:
    axis, count = node.axis(node.attribute("axis", 0)), len(node.proto.output)
    extent = node.shape()[axis]
    even = sizes.ceildiv(extent, count)
    lengths = node.setting("split", 1, None, fixed=False) or [*[even] * (count - 1), extent - even * (count - 1)]
    starts: Sequence[Size] = list(accumulate(lengths, initial=0))
    return [node.take_range(node.input(), axis, start, length) for start, length in zip(starts, lengths, strict=False)]


def concat(node: OnnxNode) -> Expr:
    axis, count = node.axis(node.attribute("axis")), len(node.inputs)
    shapes = [node.shape(i) for i in range(count)]
    common = common_shape(node, [(*shape[:axis], 1, *shape[axis + 1 :]) for shape in shapes])
    parts = []
    for i, shape in enumerate(shapes):
        wanted = (*common[:axis], shape[axis], *common[axis + 1 :])
        # TVM cannot always prove two spellings of a free size equal, so every part gets the same one.
        fixed = all(isinstance(extent, int) for extent in shape)
        parts.append(node.input(i) if fixed and shape == wanted else node.broadcast(node.input(i), wanted))
    return op.concat(parts, axis)


def expand(node: OnnxNode) -> Expr:
    o, x, own, wanted = node.ops, node.inputs[0], node.shape(), node.setting("shape", 1, fixed=False)
    for axis in range(-min(len(own), len(wanted)), 0):
        if own[axis] not in (1, wanted[axis]) and may_be_anything(wanted[axis]):
            x = write_require(node, x, o.Or(o.Equal(wanted[axis], 1), o.Equal(wanted[axis], own[axis])))
            wanted[axis] = 1
    shape = common_shape(node, [own, tuple(wanted)])
    return x if shape == own else node.broadcast(node.context.expr(x), shape)


def tile(node: OnnxNode) -> Expr:
    pairs = list(zip(node.setting("repeats", 1, fixed=False), node.shape(), strict=True))
    spaced = node.reshape(node.input(), [size for _, extent in pairs for size in (1, extent)])
    repeated = node.broadcast(spaced, [size for pair in pairs for size in pair])
    return node.reshape(repeated, [repeats * extent for repeats, extent in pairs])


def constant_of_shape(node: OnnxNode) -> Expr:
    value = node.attribute("value", None)
    fill = np.zeros((), np.float32) if value is None else onnx.numpy_helper.to_array(value).reshape(())
    return node.broadcast(node.context.expr(fill), node.setting("shape", 0, fixed=False))


def count_from(node: OnnxNode, start: Size, count: Size, step: int = 1) -> Expr:
    return node.context.marker("neo.range", (start, step), [], [((count,), "int64")])[0]


def _range_of_values(node: OnnxNode) -> Tensor:
    o = node.ops
    start, limit, step = (o.Reshape(x, []) for x in node.inputs)
    span, stride = (o.cast(x, "float64") for x in (o.Sub(*(o.cast(x, "float64") for x in (limit, start))), step))
    count = write_require(node, o.Ceil(o.Div(span, stride)), o.Not(o.Equal(stride, 0.0)))
    dtype = "float32" if node.dtype() == "float16" else node.dtype()
    steps = o.Mul(o.cast(o.count(read_size(node, count)), dtype), o.cast(step, dtype))
    return o.cast(o.Add(steps, o.cast(start, dtype)), node.dtype())


def range_(node: OnnxNode) -> Tensor:
    def is_whole(x: Tensor) -> bool:
        if not isinstance(x, np.ndarray):
            return "int" in node.dtype()
        return x.dtype.kind != "f" or float(x.item()).is_integer()

    fixed_step = isinstance(known := node.inputs[2], np.ndarray) and known.dtype != object and known.item() != 0
    if not fixed_step or not all(map(is_whole, node.inputs)):
        return _range_of_values(node)
    given = (node.setting(name, i, fixed=False)[0] for i, name in enumerate(("start", "limit", "delta")))
    start, limit, step = (int(number) if isinstance(number, float) else number for number in given)
    distance = limit - start if step > 0 else start - limit
    positions = count_from(node, start, sizes.ceildiv(sizes.maximum(distance, 0), abs(step)), step)
    return op.astype(positions, node.dtype())


def gather(node: OnnxNode) -> Expr:
    axis, shape, known = node.axis(node.attribute("axis", 0)), node.shape(), node.inputs[1]
    if isinstance(known, np.ndarray) and known.size == 1 and known.dtype != object:
        at = known.item() + (shape[axis] if known.item() < 0 else 0)
        picked = node.take_range(node.input(), axis, at, 1)
        return node.reshape(picked, [*shape[:axis], *known.shape, *shape[axis + 1 :]])
    result = (*shape[:axis], *node.shape(1), *shape[axis + 1 :]), node.dtype()
    return node.context.marker("neo.gather", str(axis), node.inputs, [result])[0]


def space_to_depth(node: OnnxNode) -> Expr:
    (batch, channels, height, width), block = node.shape(), node.attribute("blocksize")
    blocks = node.reshape(node.input(), [batch, channels, height // block, block, width // block, block])
    order = [0, 1, 3, 5, 2, 4] if node.attribute("mode", "DCR") == "CRD" else [0, 3, 5, 1, 2, 4]
    return node.reshape(op.permute_dims(blocks, order), [batch, channels * block**2, height // block, width // block])


def depth_to_space(node: OnnxNode) -> Expr:
    (batch, channels, height, width), block = node.shape(), node.attribute("blocksize")
    depth, by_columns = channels // block**2, node.attribute("mode", "DCR") == "CRD"
    split = [depth, block, block] if by_columns else [block, block, depth]
    blocks = node.reshape(node.input(), [batch, *split, height, width])
    order = [0, 1, 4, 2, 5, 3] if by_columns else [0, 3, 4, 1, 5, 2]
    return node.reshape(op.permute_dims(blocks, order), [batch, depth, height * block, width * block])


def gather_elements(node: OnnxNode) -> Expr:
    axis = node.axis(node.attribute("axis", 0))
    return node.context.marker("neo.gather_elements", str(axis), node.inputs, [(node.shape(1), node.dtype())])[0]


def shape_of(node: OnnxNode) -> Tensor:
    return size_array(node.shape()[node.attribute("start", 0) : node.attribute("end", None)])


CONVERTERS: dict[str, Callable[[OnnxNode], Any]] = {
    "Concat": concat,
    "ConstantOfShape": constant_of_shape,
    "DepthToSpace": depth_to_space,
    "Expand": expand,
    "Flatten": flatten,
    "Gather": gather,
    "GatherElements": gather_elements,
    "Range": range_,
    "Reshape": reshape,
    "Shape": shape_of,
    "Size": lambda node: size_array(sizes.product(node.shape())),
    "Slice": slice_,
    "SpaceToDepth": space_to_depth,
    "Split": split,
    "Squeeze": squeeze,
    "Tile": tile,
    "Unsqueeze": unsqueeze,
}
