"""Lowers matrix products, convolutions and pools. Activations become channels-last; constant weights are packed."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from compiler.ir import formula as f
from compiler.ir import ops, sizes
from compiler.ir.graph import Node
from compiler.ir.layout import Layout
from compiler.ir.ops import Window
from compiler.ir.packing import pack
from compiler.ir.sizes import Shape, Size
from compiler.kernels import vectors as v
from compiler.kernels.product import Product
from compiler.kernels.sliding import Sliding
from compiler.kernels.tiling import choose_tiling
from compiler.lowering.emitter import Destination, Emitter, Operands
from compiler.lowering.panels import as_words, computed_panels, pack_panels
from compiler.lowering.program import View
from compiler.lowering.winograd import lower_winograd

MIN_RUN = 16  # with fewer channels than this, finding each tap's input costs as much as multiplying by it
MAX_DEPTH_BY_LINES = 256  # up to here, finding each pixel's input is a fair part of a tile's time


def _channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def operations(node: Node) -> Size:
    if not isinstance(node.op, ops.Conv | ops.MatMul):
        return 0
    weights = node.inputs[1].shape
    return 2 * sizes.product((*node.output.shape, *(weights[1:] if isinstance(node.op, ops.Conv) else weights[-2:-1])))


def lower_matmul(e: Emitter, node: Node, op: ops.MatMul) -> None:
    left_value, right_value = node.inputs
    *batch, rows, columns = node.output.shape
    e.require(left_value.shape[-1], right_value.shape[-2], "the matrices do not fit")
    e.require(right_value.shape[-1], columns, "sizes disagree")
    left = as_words(e, e.broadcast(e.view(left_value), (*batch, rows, right_value.shape[-2])), op.packing)
    depth, dtype = left.shape[-1], left.layout.dtype

    # Where every batch shares the weights, the batches are just more rows.
    shared = all(extent == 1 for extent in right_value.shape[:-2])
    batch_rank = 0 if shared else len(batch)
    all_rows = sizes.product(node.output.shape[batch_rank:-1])
    tiling = choose_tiling(e.cpu, v.compute_bytes(dtype), all_rows, columns, depth, depth, op.packing)
    if (weights := right_value.data) is not None:
        right = View.constant(pack_panels(pack(weights, -2) if op.packing else weights, tiling.panel))
    else:
        right = computed_panels(e, e.view(right_value), tiling, all_rows)
    if shared:
        right = right.with_layout(Layout(dtype, right.shape[-3:], right.layout.strides[-3:]))
    else:
        right = e.broadcast(right, (*batch, *right.shape[-3:]))

    total = op.packing.total if op.packing else dtype
    destination = e.destination(node, total, e.row_order(node.output)).merge_axes(batch_rank, len(batch) + 1)
    kernel = Product(left.layout, right.layout, destination.store(), batch_rank, tiling, v.compute_type(total))
    e.call(replace(kernel, packing=op.packing), [left, right, *destination.views], operations(node))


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


def _merge_last_taps(e: Emitter, data: View, window: Window, output_space: Shape, zero: int) -> tuple[View, Window]:
    """With few channels, treat the taps along the last axis as one long run of channels."""
    padded = _padded(e, data, window, output_space, zero)
    shape, strides = padded.shape, padded.layout.strides
    layout = Layout(padded.layout.dtype, (*shape[:-1], shape[-1] * window.kernel[-1]), (*strides[:-1], 1))
    return padded.with_layout(layout), replace(
        window, kernel=(*window.kernel[:-1], 1), before=(0,) * len(window.before)
    )


def _as_planes(data: View, window: Window) -> tuple[View, Window]:
    """Channels-first data, such as a caller's image, as one channel with one more axis that the window spans."""
    (batch, *space, channels), (step, *steps, plane) = data.shape, data.layout.strides
    layout = Layout(data.layout.dtype, (batch, channels, *space, 1), (step, plane, *steps, 0))
    kernel = (sizes.estimate(channels), *window.kernel)
    return data.with_layout(layout), Window(kernel, (1, *window.strides), (1, *window.dilations), (0, *window.before))


def _split_groups(layout: Layout, groups: int) -> Layout:
    """[..., channels] as [groups, ..., channels / groups]."""
    width, step = layout.shape[-1] // groups, layout.strides[-1]
    return Layout(layout.dtype, (groups, *layout.shape[:-1], width), (width * step, *layout.strides))


def require_room(e: Emitter, node: Node) -> None:
    for extent in node.output.shape[2:]:
        e.require(extent, 1, "the input is smaller than the window", equal=False)


def _lower_depthwise(e: Emitter, node: Node, window: Window, data: View, destination: Destination) -> None:
    weights = node.inputs[1]
    if weights.data is not None:
        taps = View.constant(np.moveaxis(weights.data[:, 0], 0, -1))
    else:
        taps = e.rearranged(e.view(weights).transpose((*range(2, len(weights.shape)), 1, 0)))
        taps = taps.with_layout(Layout.dense(weights.dtype, (*window.kernel, weights.shape[0])))
    data = e.contiguous_along(data, -1)
    kernel = Sliding(data.layout, window, destination.store(), taps.layout)
    e.call(kernel, [data, taps, *destination.views], operations(node))


def _lower_dense(e: Emitter, node: Node, op: ops.Conv, data: View, destination: Destination) -> None:
    weights, window, data = node.inputs[1], op.window, as_words(e, data, op.packing)
    batch, *output_space, filters = destination.output.shape
    depth, dtype, rank = data.shape[-1] // op.groups, data.layout.dtype, len(data.shape)
    full_depth, columns = depth * math.prod(window.kernel), filters // op.groups
    row_elements = depth * math.prod(map(min, window.strides, window.kernel))
    rows = batch * sizes.product(output_space)
    tiling = choose_tiling(e.cpu, v.compute_bytes(dtype), rows, columns, full_depth, row_elements, op.packing)

    weight_order = (*range(2, rank), 1, 0)
    few = op.groups == 1 and isinstance(depth, int) and depth < MIN_RUN
    if merged := few and window.kernel[-1] > 1 == window.dilations[-1]:
        if data.layout.strides[-2] == 1 and sizes.estimate(depth) > 1:
            (data, window), weight_order = _as_planes(data, window), (*range(1, rank), 0)
            output_space = [1, *output_space]
        data, window = _merge_last_taps(e, data, window, tuple(output_space), op.padding)
    else:
        data = e.contiguous_along(data, -1)

    if weights.data is not None:
        words = pack(weights.data, 1) if op.packing else weights.data
        matrix = words.transpose(weight_order).reshape(sizes.estimate(full_depth), op.groups, -1)
        right = View.constant(pack_panels(matrix.swapaxes(0, 1), tiling.panel))
    else:
        dense = e.rearranged(e.view(weights).transpose(weight_order))
        grouped = _split_groups(Layout.dense(dtype, (full_depth, filters)), op.groups)
        right = computed_panels(e, dense.with_layout(grouped), tiling, rows)

    padded = not merged and _leaves_input(window, data.shape[1:-1], tuple(output_space))
    left = data.with_layout(_split_groups(data.layout, op.groups))
    destination = destination.change(lambda layout: _split_groups(layout, op.groups)).merge_axes(1, rank)
    zeros = [View.constant(np.full(tiling.chunk_depth, op.padding, dtype))] if padded else []
    slides = padded or not window.is_pointwise() or list(data.shape[1:-1]) != output_space
    shallow = sizes.estimate(full_depth) <= MAX_DEPTH_BY_LINES
    kernel = Product(
        left=left.layout,
        right=right.layout,
        store=destination.store(),
        batch_rank=1,
        tiling=tiling,
        accumulator=op.packing.total if op.packing else v.compute_type(dtype),
        window=window if slides else None,
        pixels=(batch, *output_space) if slides else (),
        by_lines=slides and shallow and sizes.estimate(output_space[-1]) >= 6 * tiling.rows,
        zeros=zeros[0].layout if zeros else None,
        packing=op.packing,
    )
    e.call(kernel, [left, right, *zeros, *destination.views], operations(node))


def lower_conv(e: Emitter, node: Node, op: ops.Conv) -> None:
    require_room(e, node)
    source, weights = node.inputs
    order, (filters, depth, *_) = _channels_last(len(source.shape)), weights.shape
    e.require(source.shape[1], depth * op.groups, "the weights expect another number of channels")
    data = e.view(source).transpose(order)
    data = data.slice((0,) * len(order), (*data.shape[:-1], depth * op.groups))
    destination = e.destination(node, op.packing.total if op.packing else weights.dtype, order).transpose(order)
    if op.winograd and weights.data is not None:
        lower_winograd(e, op, data, weights.data, destination, operations(node))
    elif depth == 1 and filters == op.groups > 1:
        _lower_depthwise(e, node, op.window, data, destination)
    else:
        _lower_dense(e, node, op, data, destination)


def lower_pool(e: Emitter, node: Node, op: ops.Pool) -> None:
    require_room(e, node)
    order = _channels_last(len(node.output.shape))
    data = e.contiguous_along(e.view(node.inputs[0]).transpose(order), -1)
    destination = e.destination(node, data.layout.dtype, order).transpose(order)
    counted = op.counted_padding if op.average else None
    e.call(Sliding(data.layout, op.window, destination.store(), counted_padding=counted), [data, *destination.views])
