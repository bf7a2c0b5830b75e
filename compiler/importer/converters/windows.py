"""Convolution, pooling, and the operators that undo a sliding window."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from tvm.relax import op

from compiler.importer.converters.normalisation import in_float32
from compiler.importer.onnx_node import Expr, OnnxNode, Tensor
from compiler.ir import sizes
from compiler.ir.sizes import Shape, Size, product
from compiler.kernels.scalar_ops import identity


@dataclass
class Geometry:
    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[Size]
    after: list[Size]

    @property
    def reach(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations, strict=True)]

    def rounded_up(self) -> Geometry:
        """Rounding the output's size up is more padding, short of a window that would start inside it."""
        axes = zip(self.after, self.strides, self.reach, strict=True)
        return replace(self, after=[sizes.minimum(pad + step - 1, k - 1) for pad, step, k in axes])

    def grid(self, space: Shape) -> list[Size]:
        axes = zip(space, self.before, self.after, self.reach, self.strides, strict=True)
        return [(extent + before + after - k) // step + 1 for extent, before, after, k, step in axes]


def geometry(node: OnnxNode, kernel: list[int] | None = None, space: Shape | None = None) -> Geometry:
    """By default, of the second input sliding over the first."""
    kernel = kernel or [size for size in node.shape(1)[2:] if isinstance(size, int)]
    space = node.shape()[2:] if space is None else space
    rank = len(space)
    if not 1 <= rank <= 3:
        raise node.unsupported(f"an input of rank {rank + 2}")
    strides, dilations = node.attribute("strides", [1] * rank), node.attribute("dilations", [1] * rank)
    pads, mode = node.attribute("pads", [0] * 2 * rank), node.attribute("auto_pad", "NOTSET")
    if {len(kernel), len(strides), len(dilations), len(pads) / 2} != {rank}:
        raise node.invalid(f"the kernel, strides, dilations or pads do not suit {rank} spatial axes")
    if min(*kernel, *strides, *dilations) < 1 or min(pads) < 0:
        raise node.invalid("the kernel, strides and dilations must be positive, and pads not negative")
    g = Geometry(kernel, strides, dilations, pads[:rank], pads[rank:])
    if mode == "VALID":
        g.before, g.after = [0] * rank, [0] * rank
    elif mode in ("SAME_UPPER", "SAME_LOWER"):
        axes = zip(space, strides, g.reach, strict=True)
        # A window no wider than 1 needs none, and one as wide as the stride never needs less than none.
        gaps = [((sizes.ceildiv(n, step) - 1) * step + k - n, step, k) for n, step, k in axes]
        needed = [0 if k == 1 else gap if k >= step else sizes.maximum(gap, 0) for gap, step, k in gaps]
        small, large = [total // 2 for total in needed], [total - total // 2 for total in needed]
        g.before, g.after = (small, large) if mode == "SAME_UPPER" else (large, small)
    elif mode not in ("NOTSET", ""):
        raise node.invalid(f"auto_pad is {mode!r}")
    return g


def _padded(node: OnnxNode, x: Tensor, g: Geometry, fill: float) -> Tensor:
    axes = list(range(-len(g.kernel), 0))
    return node.ops.Pad(x, g.before + g.after, np.array(fill, node.context.dtype(x)), axes)


def _with_fixed_pads(node: OnnxNode, x: Tensor, g: Geometry, fill: float) -> tuple[Expr, list[Size]]:
    """Relax takes only fixed padding, so padding that depends on a free dimension is done first, as a copy."""
    if all(isinstance(pad, int) for pad in g.before + g.after):
        return node.context.expr(x), g.before + g.after
    return node.context.expr(_padded(node, x, g, fill)), [0 for _ in g.before + g.after]


def _taps(node: OnnxNode, x: Tensor, g: Geometry, fill: float) -> Iterator[Tensor]:
    """For each place in the window, what lies there at every output."""
    o, rank, padded = node.ops, len(g.kernel), _padded(node, x, g, fill)
    grid = g.grid(node.context.shape(x)[-rank:])
    for tap in itertools.product(*map(range, g.kernel)):
        part = padded
        for i in range(rank):
            at = o.Add(o.Mul(o.count(grid[i]), g.strides[i]), tap[i] * g.dilations[i])
            part = o.Gather(part, at, axis=i - rank)
        yield part


def conv(node: OnnxNode) -> Expr:
    g = geometry(node)
    x, pads = _with_fixed_pads(node, node.inputs[0], g, 0)
    y = getattr(op.nn, f"conv{len(g.kernel)}d")(
        x, node.input(1), g.strides, pads, g.dilations, node.attribute("group", 1)
    )
    return op.add(y, node.per_channel(node.input(2))) if node.has(2) else y


def _pool(node: OnnxNode, kind: str, x: Tensor, g: Geometry, count_padding: bool = False, ceil: bool = False) -> Expr:
    x, pads = _with_fixed_pads(node, x, g, identity("maximum" if kind == "max" else "add", node.dtype()))
    function = getattr(op.nn, f"{kind}_pool{len(g.kernel)}d")
    return node.context.expr(function(x, g.kernel, g.strides, pads, g.dilations, ceil, count_padding))


def _pool_geometry(node: OnnxNode) -> Geometry:
    g = geometry(node, node.attribute("kernel_shape"))
    return g.rounded_up() if node.attribute("ceil_mode", 0) else g


def average_pool(node: OnnxNode) -> Tensor:
    x, g = node.inputs[0], _pool_geometry(node)
    if node.attribute("count_include_pad", 0):
        stated = geometry(node, g.kernel)
        if g == stated or all(isinstance(extent, int) for extent in node.shape()[2:]):
            return _pool(node, "avg", x, stated, True, g != stated)
        # Relax cannot round a free size up. The stated padding becomes data, and the rest is not counted.
        x = _padded(node, x, stated, 0) if any(stated.before + stated.after) else x
        added = [whole - part for whole, part in zip(g.after, stated.after, strict=True)]
        g = replace(g, before=[0 for _ in added], after=added)
    if all(isinstance(pad, int) for pad in g.before + g.after):
        return _pool(node, "avg", x, g)
    ones = node.ops.Expand(np.ones((), node.dtype()), [1, 1, *node.context.shape(x)[2:]])
    return node.ops.Div(_pool(node, "avg", x, g), _pool(node, "avg", ones, g))


def max_pool(node: OnnxNode) -> list[Tensor]:
    o, x, g, (batch, channels, *space) = node.ops, node.inputs[0], _pool_geometry(node), node.shape()
    y = _pool(node, "max", x, g)
    if not node.wants(1):
        return [y]
    area, rank, order = product(space), len(space), -1 if node.attribute("storage_order", 0) else 1
    numbers = o.Transpose(o.reshape(o.count(area), space[::order]), perm=list(range(rank))[::order])
    found = np.array(-1)
    for values, number in zip(_taps(node, x, g, 0), _taps(node, numbers, g, -1), strict=True):
        found = o.Where(o.And(o.Equal(values, y), o.Less(found, 0)), number, found)
        if node.dtype().startswith("float"):  # nothing equals NaN, and PyTorch gives the last one's place
            found = o.Where(o.IsNaN(values), number, found)
    return [y, o.Add(found, o.reshape(o.Mul(o.count(batch * channels), area), [batch, channels, *[1] * rank]))]


def _norm(node: OnnxNode, add_up: Callable[[Tensor], Tensor]) -> Tensor:
    o, p = node.ops, float(node.attribute("p", 2))
    return o.Pow(add_up(o.Pow(o.Abs(node.inputs[0]), p)), 1 / p)


def lp_pool(node: OnnxNode) -> Tensor:
    g = _pool_geometry(node)
    return _norm(node, lambda x: node.ops.Mul(_pool(node, "avg", x, g, True), float(np.prod(g.kernel))))


def global_lp_pool(node: OnnxNode) -> Tensor:
    return _norm(node, lambda x: node.ops.ReduceSum(x, list(range(2, len(node.shape())))))


def max_unpool(node: OnnxNode) -> Tensor:
    o, g, (batch, channels, *grid) = node.ops, geometry(node, node.attribute("kernel_shape")), node.shape()
    axes = zip(grid, g.strides, g.kernel, g.before, g.after, strict=True)
    usual = [batch, channels, *((n - 1) * step + k - before - after for n, step, k, before, after in axes)]
    shape = node.sizes("output_shape", 2, usual)
    values, indices = (o.reshape(node.inputs[i], [product(node.shape())]) for i in (0, 1))
    return o.reshape(o.ScatterElements(o.Expand(np.zeros((), node.dtype()), [product(shape)]), indices, values), shape)


def col2im(node: OnnxNode) -> Tensor:
    """Adds each column's values to the pixels that they came from. Padding goes to one spare pixel."""
    o, (batch, depth, blocks), space = node.ops, node.shape(), tuple(node.sizes("image_shape", 1))
    kernel, area = node.setting("block_shape", 2), product(space)
    if len(space) > 3:
        raise node.unsupported("an image of more than three dimensions")
    taps = [
        o.Reshape(x, [-1, 1]) for x in _taps(node, o.reshape(o.count(area), space), geometry(node, kernel, space), -1)
    ]
    planes = batch * (depth // len(taps))
    updates = o.Transpose(o.reshape(node.inputs[0], [planes, len(taps) * blocks]))
    zeros = o.Expand(np.zeros((), node.dtype()), [area + 1, planes])
    image = o.first(o.ScatterND(zeros, o.Concat(*taps, axis=0), updates, reduction="add"), area)
    return o.reshape(o.Transpose(image), [batch, depth // len(taps), *space])


CONVERTERS: dict[str, Callable[[OnnxNode], Any]] = {
    "AveragePool": average_pool,
    "Col2Im": col2im,
    "Conv": conv,
    "GlobalLpPool": partial(in_float32, global_lp_pool),
    "LpPool": partial(in_float32, lp_pool),
    "MaxPool": max_pool,
    "MaxUnpool": max_unpool,
}
