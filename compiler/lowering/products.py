"""Lowers matrix products."""

from __future__ import annotations

from compiler.ir import ops, sizes
from compiler.ir.graph import Node, Value
from compiler.ir.layout import Layout
from compiler.ir.narrow import NarrowWeights
from compiler.ir.packing import pack_words
from compiler.ir.sizes import Size
from compiler.kernels import vectors as v
from compiler.kernels.gemm.product import Product
from compiler.kernels.gemm.tiling import Problem, Tiling, choose_tiling
from compiler.lowering.emitter import Emitter
from compiler.lowering.panels import as_words, computed_panels, constant_panels, narrow_panels, suits_panels
from compiler.lowering.program import View


def operations(node: Node) -> Size:
    if not isinstance(node.op, ops.Conv | ops.MatMul):
        return 0
    weights = node.inputs[1].shape
    return 2 * sizes.product((*node.output.shape, *(weights[1:] if isinstance(node.op, ops.Conv) else weights[-2:-1])))


def result_type(node: Node) -> str:
    """The type of a product's result, before its epilogue."""
    assert isinstance(node.op, ops.Conv | ops.MatMul)
    return node.op.instruction.total if node.op.instruction else node.inputs[1].dtype


def total_type(node: Node) -> str:
    return v.compute_type(result_type(node))


def _stays_narrow(e: Emitter, weights: NarrowWeights, problem: Problem) -> bool:
    """Weights that come from memory on every run are read narrow. Smaller ones are widened once, at load."""
    is_matrix = weights.stored.ndim == 2
    return (
        e.preparation is not None and is_matrix and suits_panels(weights) and not problem.weights_stay_in_cache(e.cpu)
    )


def _panels(e: Emitter, right: Value, problem: Problem, tiling: Tiling) -> View:
    if right.content is None:
        return computed_panels(e, e.view(right), tiling, problem.rows)
    return constant_panels(e, pack_words(right.data, -2) if problem.instruction else right.content, tiling)


def lower_matmul(e: Emitter, node: Node, op: ops.MatMul) -> None:
    left_value, right_value = node.inputs
    *batch, rows, columns = node.output.shape
    e.require(left_value.shape[-1], right_value.shape[-2], "the matrices do not fit")
    e.require(right_value.shape[-1], columns, "sizes disagree")
    left = as_words(e, e.broadcast(e.view(left_value), (*batch, rows, right_value.shape[-2])), op.instruction)

    # Where every batch shares the weights, the batches are just more rows.
    shared = all(extent == 1 for extent in right_value.shape[:-2])
    batch_rank = 0 if shared else len(batch)
    all_rows = sizes.product(node.output.shape[batch_rank:-1])
    problem = Problem(all_rows, columns, left.shape[-1], total_type(node), op.instruction, panel=op.panel)
    destination = e.destination(node, result_type(node), e.row_order(node.output))
    destination = destination.merge_axes(batch_rank, len(batch) + 1)

    weights = right_value.content
    if isinstance(weights, NarrowWeights) and _stays_narrow(e, weights, problem):
        tiling = choose_tiling(e.cpu, problem, widens=True)
        panels, views = narrow_panels(weights, tiling)
        kernel = Product(left.layout, panels, destination.store(), batch_rank, tiling)
    else:
        tiling = choose_tiling(e.cpu, problem)
        right = _panels(e, right_value, problem, tiling)
        if shared:
            right = right.with_layout(Layout(right.layout.dtype, right.shape[-3:], right.layout.strides[-3:]))
        else:
            right = e.broadcast(right, (*batch, *right.shape[-3:]))
        views = [right]
        kernel = Product(left.layout, right.layout, destination.store(), batch_rank, tiling)
    e.call(kernel, [left, *views, *destination.views], operations(node))
