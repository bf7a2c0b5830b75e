"""Lowers the operators that sort, select, accumulate and scatter."""

from __future__ import annotations

from compiler.ir import ops
from compiler.ir.graph import Node
from compiler.kernels.roi_align import RoiAlign
from compiler.kernels.scans import Compact, Cumulative, Scatter
from compiler.kernels.suppression import Suppression
from compiler.kernels.top_k import RowTopK
from compiler.lowering.emitter import Emitter, innermost
from compiler.lowering.program import View


def _outputs(e: Emitter, node: Node) -> list[View]:
    e.views.update({value: e.allocate(value.dtype, value.shape) for value in node.outputs})
    return list(map(e.view, node.outputs))


def lower_top_k(e: Emitter, node: Node, op: ops.TopK) -> None:
    data = e.view(node.inputs[0])
    e.require(data.shape[op.axis], node.output.shape[op.axis], "there are fewer than k elements", equal=False)
    order = innermost(range(len(data.shape)), op.axis)
    data, values, indices = (view.transpose(order) for view in (data, *_outputs(e, node)))
    e.call(RowTopK(data.layout, values.layout, indices.layout, op.largest), [data, values, indices])


def lower_cumulative(e: Emitter, node: Node, op: ops.Cumulative) -> None:
    data, (output,) = e.view(node.inputs[0]), _outputs(e, node)
    e.call(Cumulative((data.layout, output.layout), op.combine, op.exclusive), [data, output])


def lower_compact(e: Emitter, node: Node, _: ops.Compact) -> None:
    views = [e.view(node.inputs[0]), *_outputs(e, node)]
    e.call(Compact(tuple(view.layout for view in views)), views)


def lower_scatter(e: Emitter, node: Node, op: ops.Scatter) -> None:
    data, rows, updates = map(e.view, node.inputs)
    e.views[node.output] = e.rearranged(data)
    views = [rows, e.broadcast(updates, (rows.shape[0], data.shape[1])), e.view(node.output)]
    e.call(Scatter(tuple(view.layout for view in views), op.combine), views)


def lower_suppress(e: Emitter, node: Node, _: ops.Suppress) -> None:
    corners, scores, candidates, limit = map(e.view, node.inputs)
    (batch, classes, boxes), (chosen, counts) = scores.shape, _outputs(e, node)
    queue, kept = e.allocate("int32", scores.shape), e.allocate("float32", (batch, classes, 5, chosen.shape[-1]))
    e.require(2**31 - 1, boxes, "there are too many boxes", equal=False)
    views = [e.broadcast(corners, (batch, boxes, 4)), scores, candidates, limit, queue, kept, chosen, counts]
    e.call(Suppression(tuple(view.layout for view in views)), views)


def lower_roi_align(e: Emitter, node: Node, op: ops.RoiAlign) -> None:
    data, *regions = map(e.view, node.inputs)
    for extent in data.shape[1:3]:
        e.require(extent, 1, "the input is too small", equal=False)
    views = [e.contiguous_along(data, -1), *regions, *_outputs(e, node)]
    e.call(RoiAlign(tuple(view.layout for view in views), op.average), views)
