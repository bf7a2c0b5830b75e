"""MXNet's rearrangements and matrix products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from compiler.errors import InvalidAttributeError, UnsupportedAttributeError
from compiler.loaders.mxnet.neural_ops import Converter
from compiler.loaders.mxnet.params import DTYPES
from compiler.loaders.mxnet.symbol import Node
from compiler.loaders.onnx_writer import END, MAX_ELEMENTS, OnnxWriter, Wire

Extent = int | Wire


def _reshaped(w: OnnxWriter, old: Sequence[Extent], codes: Sequence[int]) -> list[Extent]:
    """0 copies an axis, -1 infers one, -2 copies the rest, -3 merges two, and -4 splits one by the next two codes."""

    def apply(kind: str, a: Extent, b: Extent) -> Extent:
        if isinstance(a, int) and isinstance(b, int):
            return a * b if kind == "Mul" else a // b
        return getattr(w, kind)(a, b)

    old, codes, new = list(old), list(codes), list[Extent]()
    while codes:
        code = codes.pop(0)
        if code == -2:
            new, old = new + old, []
        elif code == -3:
            new.append(apply("Mul", old.pop(0), old.pop(0)))
        elif code == -4:
            whole, pair = old.pop(0), (codes.pop(0), codes.pop(0))
            new += [apply("Div", whole, other) if part == -1 else part for part, other in (pair, pair[::-1])]
        elif code < -4:
            raise InvalidAttributeError(f"{code} is not a code of Reshape.")
        else:
            new.append(old[0] if code == 0 else code)
            del old[:1]
    return new


def reshape(w: OnnxWriter, node: Node, x: Wire) -> Wire:
    old, codes = _extents(w, x), node.integers("shape", [])
    if not codes:  # the oldest form, in which 0 is inferred
        target = [extent or -1 for extent in node.integers("target_shape")]
        return w.reshape(x, [old[0], *target[1:]] if node.flag("keep_highest") else target)
    order = -1 if node.flag("reverse") else 1
    return w.reshape(x, _reshaped(w, old[::order], codes[::order])[::order])


def split(w: OnnxWriter, node: Node, x: Wire) -> list[Wire]:
    count, axis = node.integer("num_outputs"), node.integer("axis", 1)
    if not 1 <= count <= 4096 or (x.shape[axis] or 0) % count:
        raise InvalidAttributeError(f"it cannot split {x.shape[axis]} into {count} equal parts.")
    parts = w.Split(x, axis=axis, num_outputs=count, outputs=count)
    return [w.Squeeze(part, [axis]) for part in parts] if node.flag("squeeze_axis") else parts


def slice_(w: OnnxWriter, node: Node, x: Wire) -> Wire:
    starts, stops = node.integers("begin"), node.integers("end", [None])
    steps = [step or 1 for step in node.integers("step", [1] * len(starts))]
    starts = [(0 if step > 0 else -1) if at is None else at for at, step in zip(starts, steps, strict=True)]
    stops = [(END if step > 0 else -END) if at is None else at for at, step in zip(stops, steps, strict=True)]
    y = w.Slice(x, starts, stops, node.integers("axis", list(range(len(starts)))), steps)
    if 0 in y.shape and node.version < (1, 6, 0):  # those versions took an extent of 0 for an unknown one
        raise UnsupportedAttributeError("a begin and an end that leave nothing are not supported before 1.6.")
    return y


def _window_of(w: OnnxWriter, x: Wire, axes: Sequence[int], starts: Sequence[int], sizes: Sequence[Extent]) -> Wire:
    for axis, start, size in zip(axes, starts, sizes, strict=True):
        if isinstance(size, int) and not 0 <= start < start + size <= (x.shape[axis] or END):
            raise InvalidAttributeError(f"it cannot take {size} from position {start} of axis {axis} of {x.shape}.")
    stops = [at + n if isinstance(n, int) else w.Add(n, at) for at, n in zip(starts, sizes, strict=True)]
    y = w.Slice(x, list(starts), w.vector(stops), list(axes))
    fixed = {axis: n if isinstance(n, int) else None for axis, n in zip(axes, sizes, strict=True)}
    return Wire(y.name, y.dtype, tuple(fixed.get(axis, extent) for axis, extent in enumerate(x.shape)))


def slice_like(w: OnnxWriter, node: Node, x: Wire, like: Wire) -> Wire:
    """A negative axis counts from the end of the first input, for both inputs."""
    axes = node.axes("axes", x.rank) or list(range(x.rank))
    if max(axes) >= like.rank:
        raise InvalidAttributeError(f"its second input has no axis {max(axes)}.")
    return _window_of(w, x, axes, [0] * len(axes), [w.extent(like, axis) for axis in axes])


def crop(w: OnnxWriter, node: Node, x: Wire, *like: Wire) -> Wire:
    sizes = [w.extent(like[0], axis) for axis in (2, 3)] if like else node.integers("h_w")
    if not node.flag("center_crop"):
        return _window_of(w, x, (2, 3), node.integers("offset", [0, 0]), sizes)
    starts = []
    for extent, size in zip(x.shape[2:], sizes, strict=True):
        if extent is None or not isinstance(size, int):
            raise UnsupportedAttributeError("center_crop on a free dimension is not supported.")
        starts.append((extent - size) // 2)
    return _window_of(w, x, (2, 3), starts, sizes)


def pad(w: OnnxWriter, node: Node, x: Wire) -> Wire:
    widths, mode = node.integers("pad_width"), node.choice("mode", ("constant", "edge", "reflect"))
    return w.Pad(x, widths[::2] + widths[1::2], node.number("constant_value", 0), mode=mode)


def swap_axes(w: OnnxWriter, node: Node, x: Wire) -> Wire:
    order, a, b = list(range(x.rank)), node.integer("dim1", 0), node.integer("dim2", 0)
    order[a], order[b] = order[b], order[a]
    return w.Transpose(x, perm=order)


def squeeze(w: OnnxWriter, node: Node, x: Wire) -> Wire:
    if node.text("axis", None) is not None:
        axes = node.axes("axis", x.rank)
    elif None in x.shape:
        raise UnsupportedAttributeError("without an axis, it needs fixed dimensions: it drops any that turns out 1.")
    else:
        axes = [axis for axis, extent in enumerate(x.shape) if extent == 1]
    if len(axes) == x.rank:  # MXNet has no scalars
        return w.Reshape(w.Squeeze(x, axes), [1])
    return w.Squeeze(x, axes) if axes else x


def dot(w: OnnxWriter, node: Node, a: Wire, b: Wire) -> Wire:
    if node.op == "dot" and (a.rank, b.rank) != (2, 2):
        raise InvalidAttributeError("only matrices are supported.")
    order = [*range(a.rank - 2), a.rank - 1, a.rank - 2]
    return w.MatMul(
        *(w.Transpose(x, perm=order) if node.flag(f"transpose_{k}") else x for k, x in (("a", a), ("b", b)))
    )


def _expanded(w: OnnxWriter, x: Wire, extents: Sequence[Extent]) -> Wire:
    y = w.Expand(x, w.vector(extents))
    return Wire(y.name, y.dtype, tuple(extent if isinstance(extent, int) else None for extent in extents))


def _extents(w: OnnxWriter, x: Wire) -> list[Extent]:
    return [w.extent(x, axis) for axis in range(x.rank)]


def filled_like(value: int, w: OnnxWriter, node: Node, x: Wire) -> Wire:
    return _expanded(w, w.constant(np.array(value, x.dtype)), _extents(w, x))


def broadcast_axes(w: OnnxWriter, node: Node, x: Wire) -> Wire:
    extents = _extents(w, x)
    for axis, size in zip(node.integers("axis", []), node.integers("size", []), strict=True):
        extents[axis] = size
    return _expanded(w, x, extents)


def tile(w: OnnxWriter, node: Node, x: Wire) -> Wire:
    repeats = node.integers("reps")
    x = w.Unsqueeze(x, list(range(len(repeats) - x.rank))) if len(repeats) > x.rank else x
    return w.Tile(x, [1] * (x.rank - len(repeats)) + repeats)


def repeat(w: OnnxWriter, node: Node, x: Wire) -> Wire:
    axis, count = node.integer("axis", None), node.integer("repeats")
    x, axis = (w.Reshape(x, [-1]), 0) if axis is None else (x, range(x.rank)[axis])
    repeated = w.Tile(w.Unsqueeze(x, [axis + 1]), [count if i == axis + 1 else 1 for i in range(x.rank + 1)])
    return w.reshape(repeated, _reshaped(w, _extents(w, repeated), [*[0] * axis, -3, -2]))


def broadcast_to(w: OnnxWriter, node: Node, x: Wire) -> Wire:
    shape = node.integers("shape")
    if len(shape) != x.rank:
        raise InvalidAttributeError(f"shape has {len(shape)} axes, and its input has {x.rank}.")
    return _expanded(w, x, [extent or w.extent(x, axis) for axis, extent in enumerate(shape)])


def arange(w: OnnxWriter, node: Node) -> Wire:
    if node.text("stop", None) is not None:
        start, stop = node.number("start"), node.number("stop")
    elif node.flag("infer_range"):
        raise UnsupportedAttributeError("infer_range without stop is not supported.")
    else:
        start, stop = 0, node.number("start")
    step = node.number("step", 1)
    count = math.ceil((stop - start) / step)
    repeats = node.integer("repeat", 1)
    if min(count, repeats) < 1 or count * repeats > MAX_ELEMENTS >> 8:
        raise InvalidAttributeError(f"it must have from 1 to {MAX_ELEMENTS >> 8} elements.")
    dtype = node.choice("dtype", DTYPES, "float32")
    first, stride = np.array([start, step]).astype(dtype)  # for an integer type, both lose their fractions
    return w.constant((first + np.arange(count).astype(dtype) * stride).repeat(repeats))


def stack(w: OnnxWriter, node: Node, *parts: Wire) -> Wire:
    return w.Concat(*(w.Unsqueeze(part, [node.integer("axis", 0)]) for part in parts), axis=node.integer("axis", 0))


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(("Flatten", "flatten"), lambda w, node, x: w.Flatten(x)),
    **dict.fromkeys(("Reshape", "reshape"), reshape),
    **dict.fromkeys(("SliceChannel", "split"), split),
    **dict.fromkeys(("slice", "slice_axis"), slice_),
    **dict.fromkeys(("Pad", "pad"), pad),
    **dict.fromkeys(("SwapAxis", "swapaxes"), swap_axes),
    **dict.fromkeys(("dot", "batch_dot"), dot),
    **dict.fromkeys(("Concat", "concat"), lambda w, node, *parts: w.Concat(*parts, axis=node.integer("dim", 1))),
    **dict.fromkeys(("broadcast_axis", "broadcast_axes"), broadcast_axes),
    "Crop": crop,
    "_arange": arange,
    "broadcast_to": broadcast_to,
    "ones_like": partial(filled_like, 1),
    "repeat": repeat,
    "stack": stack,
    "tile": tile,
    "zeros_like": partial(filled_like, 0),
    "depth_to_space": lambda w, node, x: w.DepthToSpace(x, blocksize=node.integer("block_size")),
    "expand_dims": lambda w, node, x: w.Unsqueeze(x, node.integers("axis")),
    "slice_like": slice_like,
    "squeeze": squeeze,
    "transpose": lambda w, node, x: w.Transpose(x, perm=node.integers("axes", list(range(x.rank))[::-1])),
}
