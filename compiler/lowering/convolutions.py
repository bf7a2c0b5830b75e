"""Lowers convolutions and pools. Their data becomes channels-last, and constant weights are packed."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, replace

import numpy as np

from compiler.ir import formula as f
from compiler.ir import ops, sizes
from compiler.ir.graph import Node, Value
from compiler.ir.layout import Layout
from compiler.ir.narrow import NarrowWeights
from compiler.ir.ops import Window
from compiler.ir.packing import Packing
from compiler.ir.sizes import Shape, Size
from compiler.kernels.gemm.product import Product
from compiler.kernels.gemm.tiling import Problem, Tiling, choose_tiling
from compiler.kernels.sliding import MAX_UNROLLED_TAPS, Sliding
from compiler.lowering.emitter import Destination, Emitter, Operands
from compiler.lowering.panels import as_words, computed_panels, constant_panels
from compiler.lowering.products import evenly_spaced, operations, result_type, total_type
from compiler.lowering.program import View
from compiler.lowering.winograd import lower_winograd
from compiler.targets.instructions import Form

MIN_RUN = 16  # with fewer channels than this, finding each tap's input costs as much as multiplying by it
MAX_DEPTH_BY_LINES = 256  # up to here, finding each pixel's input is a fair part of a tile's time
MIN_TILES_BY_LINES = 6  # in a line, so that its last, short tile costs little


def _channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def _reach(window: Window, output_space: Shape) -> list[Size]:
    """How much of each axis, padding included, the window covers."""
    axes = zip(output_space, window.strides, window.kernel, window.dilations, strict=True)
    return [(extent - 1) * stride + (size - 1) * dilation + 1 for extent, stride, size, dilation in axes]


def _leaves_input(window: Window, space: Shape, output_space: Shape) -> bool:
    beyond = (
        sizes.lower_bound(have - reach) < 0 for have, reach in zip(space, _reach(window, output_space), strict=True)
    )
    return any(window.before) or any(beyond)


def _padded(e: Emitter, data: View, window: Window, output_space: Shape, zero: int) -> View:
    """[batch, *space, channels] with the padding in it, and with each line's pixels side by side."""
    batch, *space, channels = data.shape
    if not _leaves_input(window, tuple(space), output_space):
        lines = Layout.dense(data.layout.dtype, data.shape[-2:]).strides
        return data if data.layout.strides[-2:] == lines else e.rearranged(data)
    axes = zip(space, window.before, _reach(window, output_space), strict=True)
    room = [sizes.maximum(extent + before, reach) for extent, before, reach in axes]
    padded = e.allocate(data.layout.dtype, (batch, *room, channels))
    e.compute(Destination(Operands(f.const(zero, data.layout.dtype), ()), padded))
    e.copy(data, padded.slice((0, *window.before, 0), data.shape))
    return padded


@dataclass(frozen=True)
class _Gathering:
    """How a product gathers its rows from channels-last data."""

    data: View
    window: Window
    output_space: Shape
    weight_order: tuple[int, ...]  # puts the weights' axes in the order of a row's elements, and the filters last
    reads_padding: bool = False


def _planes_as_an_axis(g: _Gathering) -> _Gathering:
    """Takes channels-first data, such as a caller's image, as one channel with one more axis that the window spans."""
    batch, *space, channels = g.data.shape
    image_step, *steps, plane_step = g.data.layout.strides
    layout = Layout(g.data.layout.dtype, (batch, channels, *space, 1), (image_step, plane_step, *steps, 0))
    old = g.window
    window = Window((sizes.estimate(channels), *old.kernel), (1, *old.strides), (1, *old.dilations), (0, *old.before))
    weight_order = (*range(1, len(g.weight_order)), 0)
    return _Gathering(g.data.with_layout(layout), window, (1, *g.output_space), weight_order)


def _last_taps_as_channels(e: Emitter, g: _Gathering, zero: int) -> _Gathering:
    """Takes the taps along the last axis as one long run of channels. That needs the padding to be in the data."""
    padded = _padded(e, g.data, g.window, g.output_space, zero)
    *outer, channels = padded.shape
    *other_taps, last_taps = g.window.kernel
    layout = Layout(padded.layout.dtype, (*outer, channels * last_taps), (*padded.layout.strides[:-1], 1))
    window = replace(g.window, kernel=(*other_taps, 1), before=(0,) * len(g.window.before))
    return replace(g, data=padded.with_layout(layout), window=window)


def _windows_as_rows(e: Emitter, g: _Gathering, zero: int) -> _Gathering:
    """Copies what each pixel's window covers into a row of its own, for an instruction that cannot gather."""
    window = g.window
    is_whole = window.is_pointwise() and g.data.shape[1:-1] == g.output_space
    data = g.data if is_whole else _padded(e, g.data, window, g.output_space, zero)
    image_step, *steps, channel_step = data.layout.strides
    pixel_steps = map(operator.mul, steps, window.strides)
    tap_steps = map(operator.mul, steps, window.dilations)
    pixels = (data.shape[0], *g.output_space)
    shape = (*pixels, *window.kernel, data.shape[-1])
    rows = data.with_layout(Layout(data.layout.dtype, shape, (image_step, *pixel_steps, *tap_steps, channel_step)))
    if not is_whole:
        dense = Layout.dense(data.layout.dtype, (*pixels, math.prod(window.kernel) * data.shape[-1]))
        data = e.rearranged(rows).with_layout(dense)
    ones = (1,) * len(window.kernel)
    return replace(g, data=evenly_spaced(e, data), window=Window(ones, ones, ones, (0,) * len(ones)))


def _gathering(e: Emitter, op: ops.Conv, data: View, output_space: Shape) -> _Gathering:
    """Arranges the data so that each tap gives a run of channels that is contiguous and, where it can be, long."""
    plain = _Gathering(data, op.window, output_space, (*range(2, len(data.shape)), 1, 0))
    if op.instruction and op.instruction.form is Form.TILES:
        return _windows_as_rows(e, plain, op.padding)
    channels = data.shape[-1]
    few_channels = op.groups == 1 and isinstance(channels, int) and channels < MIN_RUN
    adjacent_taps = op.window.kernel[-1] > 1 and op.window.dilations[-1] == 1
    if few_channels and adjacent_taps:
        channels_first = data.layout.strides[-2] == 1 and channels != 1
        return _last_taps_as_channels(e, _planes_as_an_axis(plain) if channels_first else plain, op.padding)
    reads_padding = _leaves_input(op.window, data.shape[1:-1], output_space)
    return replace(plain, data=e.contiguous_along(data, -1), reads_padding=reads_padding)


def split_groups(layout: Layout, groups: int) -> Layout:
    """[..., channels] as [groups, ..., channels / groups]."""
    width, step = layout.shape[-1] // groups, layout.strides[-1]
    return Layout(layout.dtype, (groups, *layout.shape[:-1], width), (width * step, *layout.strides))


def require_room(e: Emitter, node: Node) -> None:
    for extent in node.output.shape[2:]:
        e.require(extent, 1, "the input is smaller than the window", equal=False)


def _lower_depthwise(e: Emitter, node: Node, op: ops.Conv, data: View, destination: Destination) -> None:
    weights = node.inputs[1]
    if weights.is_constant:
        taps = View.constant(np.moveaxis(weights.data[:, 0], 0, -1))
    else:
        taps = e.rearranged(e.view(weights).transpose((*range(2, len(weights.shape)), 1, 0)))
        taps = taps.with_layout(Layout.dense(weights.dtype, (*op.window.kernel, weights.shape[0])))
    data = e.contiguous_along(data, -1)
    kernel = Sliding(
        data.layout, op.window, destination.store(), taps.layout, instruction=op.instruction, zero=op.padding
    )
    e.call(kernel, [data, taps, *destination.views], operations(node))


def _has_narrow_groups(e: Emitter, node: Node, op: ops.Conv) -> bool:
    """Whether whole groups fill a vector. As a product, each would fill part of one, or load a number for each step."""
    weights = node.inputs[1]
    if op.groups == 1 or op.instruction or not isinstance(weights.content, np.ndarray) or weights.dtype != "float32":
        return False
    filters, group, *_ = weights.content.shape
    lanes = e.cpu.lanes(4)
    return (
        filters == group * op.groups >= lanes and lanes % group == 0 and 1 < op.window.kernel[-1] <= MAX_UNROLLED_TAPS
    )


def _lower_narrow_groups(e: Emitter, node: Node, op: ops.Conv, data: View, destination: Destination) -> None:
    weights = node.inputs[1].data
    filters, group, *kernel = weights.shape
    lanes = e.cpu.lanes(4)
    matrix = weights.transpose(*range(2, weights.ndim), 1, 0).reshape(-1, filters)
    taps = View.packed(matrix, Packing(lanes), (sizes.ceildiv(filters, lanes), *kernel, group, lanes))
    data = e.contiguous_along(data, -1)
    sliding = Sliding(data.layout, op.window, destination.store(), taps.layout, group=group)
    e.call(sliding, [data, taps, *destination.views], operations(node))


def _weight_matrices(weights: Value, op: ops.Conv, order: tuple[int, ...]) -> np.ndarray | NarrowWeights:
    """Constant weights as [groups, depth, filters / groups]."""
    filters = sizes.estimate(weights.shape[0])
    if isinstance(weights.content, NarrowWeights):
        depth = weights.content.stored.size // filters
        matrices = weights.content.transpose(order).reshape((depth, op.groups, filters // op.groups))
        if matrices:
            return matrices.transpose((1, 0, 2))
    # The channels of a word stay together, and zeros fill the last.
    count = op.instruction.count if op.instruction else 1
    elements = np.moveaxis(weights.data, 1, -1)
    if spare := -elements.shape[-1] % count:
        elements = np.concatenate([elements, np.zeros((*elements.shape[:-1], spare), elements.dtype)], -1)
    words = np.moveaxis(elements.reshape(*elements.shape[:-1], elements.shape[-1] // count, count), -2, 1)
    ordered = words.transpose(*order[:-1], len(order), 0)
    return ordered.reshape(math.prod(ordered.shape[:-1]), op.groups, filters // op.groups).swapaxes(0, 1)


def _weight_panels(e: Emitter, node: Node, op: ops.Conv, g: _Gathering, problem: Problem, tiling: Tiling) -> View:
    weights = node.inputs[1]
    if weights.is_constant:
        matrices = _weight_matrices(weights, op, g.weight_order)
        if op.groups == 1 or not isinstance(matrices, np.ndarray) or problem.columns % tiling.panel != 0:
            return constant_panels(e, matrices, tiling)
        # The same panels come from the one matrix that a level with wider vectors stores.
        panels = constant_panels(e, np.hstack(list(matrices)), tiling)
        shape = (op.groups, problem.columns // tiling.panel, *panels.shape[1:])
        return panels.with_layout(Layout.dense(panels.layout.dtype, shape))
    dense = e.rearranged(e.view(weights).transpose(g.weight_order))
    by_group = split_groups(Layout.dense(weights.dtype, (problem.depth, weights.shape[0])), op.groups)
    return computed_panels(e, dense.with_layout(by_group), tiling, problem.rows)


def _as_problem(node: Node, op: ops.Conv, channels: Size) -> Problem:
    """Each group is a product with a row for each pixel of the output. `channels` counts one group's."""
    batch, filters, *output_space = node.output.shape
    copied = op.instruction and op.instruction.form is Form.TILES
    return Problem(
        rows=batch * sizes.product(output_space),
        columns=filters // op.groups,
        depth=channels * math.prod(op.window.kernel),
        total=total_type(node),
        instruction=op.instruction,
        row_elements=None if copied else channels * math.prod(map(min, op.window.strides, op.window.kernel)),
    )


def _lower_dense(e: Emitter, node: Node, op: ops.Conv, data: View, destination: Destination) -> None:
    batch, *output_space, _ = destination.output.shape
    data = as_words(e, data, op.instruction)
    problem = _as_problem(node, op, data.shape[-1] // op.groups)
    tiling = choose_tiling(e.cpu, problem)
    g = _gathering(e, op, data, tuple(output_space))

    left = g.data.with_layout(split_groups(g.data.layout, op.groups))
    right = _weight_panels(e, node, op, g, problem, tiling)
    zeros = [View.constant(np.full(tiling.chunk_depth, op.padding, data.layout.dtype))] if g.reads_padding else []
    destination = destination.change(lambda layout: split_groups(layout, op.groups)).merge_axes(1, len(data.shape))

    kernel = Product(
        left.layout, right.layout, destination.store(), 1, tiling, zeros=zeros[0].layout if zeros else None
    )
    if g.reads_padding or not g.window.is_pointwise() or g.data.shape[1:-1] != g.output_space:
        shallow = sizes.estimate(problem.depth) <= MAX_DEPTH_BY_LINES
        long_lines = sizes.estimate(output_space[-1]) >= MIN_TILES_BY_LINES * tiling.rows
        kernel = replace(kernel, window=g.window, pixels=(batch, *g.output_space), by_lines=shallow and long_lines)
    e.call(kernel, [left, right, *zeros, *destination.views], operations(node))


def conv_operands(e: Emitter, node: Node, op: ops.Conv, result: str) -> tuple[View, Destination]:
    """The data and the destination, both with their channels last."""
    require_room(e, node)
    source, weights = node.inputs
    order = _channels_last(len(source.shape))
    channels = weights.shape[1] * op.groups
    e.require(source.shape[1], channels, "the weights expect another number of channels")
    data = e.view(source).transpose(order)
    data = data.slice((0,) * len(order), (*data.shape[:-1], channels))
    return data, e.destination(node, result, order).transpose(order)


def lower_conv(e: Emitter, node: Node, op: ops.Conv) -> None:
    data, destination = conv_operands(e, node, op, result_type(node))
    if op.winograd:
        lower_winograd(e, node, op, data, _weight_matrices(node.inputs[1], op, (2, 3, 1, 0)), destination)
    elif node.is_depthwise():
        _lower_depthwise(e, node, op, data, destination)
    elif _has_narrow_groups(e, node, op):
        _lower_narrow_groups(e, node, op, data, destination)
    else:
        _lower_dense(e, node, op, data, destination)


def lower_pool(e: Emitter, node: Node, op: ops.Pool) -> None:
    require_room(e, node)
    order = _channels_last(len(node.output.shape))
    data = e.contiguous_along(e.view(node.inputs[0]).transpose(order), -1)
    destination = e.destination(node, data.layout.dtype, order).transpose(order)
    counted = op.counted_padding if op.average else None
    e.call(Sliding(data.layout, op.window, destination.store(), counted_padding=counted), [data, *destination.views])
