"""Lowers products and attention for a GPU. They read their operands in place, so nothing is packed at run time."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from compiler.gpu.attention import Attention, schedule_attention
from compiler.gpu.packs import WIDEST_BYTES
from compiler.gpu.product import Product, schedule_product
from compiler.gpu.tiling import choose_tilings
from compiler.ir import formula as f
from compiler.ir import ops, sizes
from compiler.ir.graph import Node
from compiler.ir.layout import Layout, merge_axes
from compiler.lowering.convolutions import conv_operands, lower_conv, split_groups
from compiler.lowering.emitter import Emitter
from compiler.lowering.products import operations
from compiler.lowering.program import GpuKernel, View
from compiler.targets import Gpu


def are_aligned(views: Sequence[View]) -> bool:
    return all(view.offset * np.dtype(view.layout.dtype).itemsize % WIDEST_BYTES == 0 for view in views)


def operand_type(dtype: str) -> str:
    """The type in which a product multiplies weights of this type."""
    return "float32" if dtype == "float16" else dtype


def _constant_rows(matrices: np.ndarray) -> View:
    """[..., columns, depth], with each row padded to whole chunks."""
    padding = -matrices.shape[-1] % (WIDEST_BYTES // matrices.itemsize)
    padded = np.pad(matrices, [*[(0, 0)] * (matrices.ndim - 1), (0, padding)]) if padding else matrices
    return View.constant(padded)


def _swapped(view: View) -> View:
    rank = len(view.shape)
    return view.transpose((*range(rank - 2), rank - 1, rank - 2))


def _call(e: Emitter, node: Node, kernel: Product, views: list[View], gpu: Gpu) -> None:
    for tiling, runs in choose_tilings(kernel.problem, gpu):
        schedule = schedule_product(kernel, tiling, are_aligned(views))
        work = runs * operations(node)
        e.call(GpuKernel("product", kernel.tensors, schedule.body, runs * schedule.groups, work // 2), views, work)


def lower_matmul(gpu: Gpu, e: Emitter, node: Node, _: ops.MatMul) -> None:
    left_value, weights = node.inputs
    *batch, rows, columns = node.output.shape
    e.require(left_value.shape[-1], weights.shape[-2], "the matrices do not fit")
    e.require(weights.shape[-1], columns, "sizes disagree")
    left = e.broadcast(e.view(left_value), (*batch, rows, weights.shape[-2]))
    right = _constant_rows(weights.data.swapaxes(-1, -2)) if weights.is_constant else _swapped(e.view(weights))

    # Where every batch shares the weights, the batches are just more rows.
    if all(extent == 1 for extent in weights.shape[:-2]):
        batch_rank = 0
        left = left.with_layout(*merge_axes([left.layout], 0, len(batch) + 1))
        right = right.with_layout(Layout(weights.dtype, right.shape[-2:], right.layout.strides[-2:]))
    else:
        batch_rank = len(batch)
        right = e.broadcast(right, (*batch, *right.shape[-2:]))
    destination = e.destination(node, node.output.dtype, e.row_order(node.output))
    destination = destination.merge_axes(batch_rank, len(batch) + 1)
    kernel = Product(left.layout, right.layout, destination.store(), batch_rank, operand_type(weights.dtype))
    _call(e, node, kernel, [left, right, *destination.views], gpu)


def _filters(e: Emitter, node: Node, groups: int) -> View:
    """As [groups, filters / groups, depth], where the depth runs over the taps and then over the channels."""
    weights = node.inputs[1]
    order = (0, *range(2, len(weights.shape)), 1)
    shape = (groups, weights.shape[0] // groups, sizes.product(weights.shape[1:]))
    if weights.is_constant:
        return _constant_rows(weights.data.transpose(order).reshape([sizes.estimate(extent) for extent in shape]))
    return e.rearranged(e.view(weights).transpose(order)).with_layout(Layout.dense(weights.dtype, shape))


def lower_convolution(gpu: Gpu, e: Emitter, node: Node, op: ops.Conv) -> None:
    if node.is_depthwise():
        lower_conv(e, node, op)
        return
    data, destination = conv_operands(e, node, op, node.output.dtype)
    pixels = destination.output.shape[:-1]
    rank = len(data.shape)
    left = data.with_layout(split_groups(data.layout, op.groups))
    right = _filters(e, node, op.groups)
    destination = destination.change(lambda layout: split_groups(layout, op.groups)).merge_axes(1, rank)
    window = None if op.window.is_pointwise() and data.shape[:-1] == pixels else op.window
    if window is None:
        left = left.with_layout(*merge_axes([left.layout], 1, rank))
    dtype = operand_type(node.inputs[1].dtype)
    kernel = Product(left.layout, right.layout, destination.store(), 1, dtype, window, pixels)
    _call(e, node, kernel, [left, right, *destination.views], gpu)


def lower_attention(gpu: Gpu, e: Emitter, node: Node, op: ops.Attention) -> None:
    queries, keys, values = map(e.view, node.inputs)
    *batch, rows, columns = node.output.shape
    depth, length = keys.shape[-2:]
    queries = e.broadcast(queries, (*batch, rows, depth))
    keys = _swapped(e.broadcast(keys, (*batch, depth, length)))
    e.require(values.shape[-2], length, "the matrices do not fit")
    values = _swapped(e.broadcast(values, (*batch, length, columns)))
    scores = e.operands(node.term or f.result("float32"), (*batch, rows, length))
    destination = e.destination(node, node.output.dtype, e.row_order(node.output))
    operands = (queries.layout, keys.layout, values.layout)
    kernel = Attention(*operands, scores.bound(), destination.store(), op.zero_for_nan)
    views = [queries, keys, values, *scores.views, *destination.views]
    schedule = schedule_attention(kernel, gpu, are_aligned(views))
    work = sizes.product((*batch, rows, length)) * (depth + columns)
    e.call(GpuKernel("attention", kernel.tensors, schedule.body, schedule.groups, work), views, 2 * work)
