"""Lowers matrix products."""

from __future__ import annotations

from typing import Any

import numpy as np

from compiler.ir import formula as f
from compiler.ir import ops, sizes
from compiler.ir.graph import Node, Value
from compiler.ir.layout import Layout
from compiler.ir.narrow import NarrowWeights
from compiler.ir.sizes import Size
from compiler.kernels import vectors as v
from compiler.kernels.gemm.product import Product
from compiler.kernels.gemm.streamed import MAX_TILE_ROWS, StreamedProduct, choose_streams
from compiler.kernels.gemm.tiling import Problem, Tiling, choose_tiling
from compiler.lowering.emitter import Destination, Emitter, Operands
from compiler.lowering.panels import as_words, computed_panels, constant_panels, narrow_panels, suits_panels
from compiler.lowering.program import View
from compiler.targets.instructions import Form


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


def evenly_spaced(e: Emitter, rows: View) -> View:
    """AMX loads a tile's rows from one address and one stride."""
    is_even = rows.layout.reshape((sizes.product(rows.shape[:-1]), rows.shape[-1])) is not None
    return rows if is_even and rows.layout.is_contiguous_along(-1) else e.rearranged(rows)


def _stays_narrow(e: Emitter, weights: NarrowWeights, problem: Problem) -> bool:
    """Weights that come from memory on every run are read narrow. Smaller ones are widened once, at load."""
    is_matrix = weights.stored.ndim == 2
    return (
        e.preparation is not None and is_matrix and suits_panels(weights) and not problem.weights_stay_in_cache(e.cpu)
    )


def _panels(e: Emitter, right: Value, problem: Problem, tiling: Tiling) -> View:
    if right.content is None:
        return computed_panels(e, e.view(right), tiling, problem.rows)
    return constant_panels(e, right.content, tiling)


def _has_few_rows(rows: Size) -> bool:
    """A free batch is often 1 too. Rows that count tokens or pixels as well seldom are."""
    if isinstance(rows, int):
        return rows <= MAX_TILE_ROWS
    return any(symbol.index == 0 and symbol.size == rows for symbol in sizes.symbols(rows))


def _suits_streams(e: Emitter, weights: np.ndarray | NarrowWeights | None, problem: Problem) -> bool:
    """Whether the product would mostly wait for its weights, and they are of a kind that the streamed kernel reads."""
    if weights is None or len(weights.shape) != 2 or e.preparation is None or problem.instruction or problem.panel:
        return False
    if isinstance(weights, NarrowWeights):
        is_plain = weights.bits in (0, 8) and (weights.zero is None or not weights.zero.any())
        if not (is_plain and weights.varies_only_along(1) and weights.dtype == "float32"):
            return False
    return problem.total == "float32" and problem.weight_bytes > e.cpu.l2_bytes and _has_few_rows(problem.rows)


def _lower_streamed(e: Emitter, node: Node, left: View, weights: Any, destination: Destination) -> None:
    stored = weights.stored if isinstance(weights, NarrowWeights) else weights
    streams = choose_streams(e.cpu, stored.dtype.name, *stored.shape)
    if isinstance(weights, NarrowWeights) and weights.scale is not None:
        formula, views = destination.operands.formula, destination.operands.views
        scale = e.broadcast(View.constant(weights.scale.astype(np.float32)), destination.output.shape)
        scaled = f.result("float32") * f.make("read", "float32", value=len(views))
        operands = Operands(formula.substitute(f.result("float32"), scaled), (*views, scale))
        destination = Destination(operands, destination.output)
    kernel = StreamedProduct(left.layout, streams, destination.store())
    e.call(kernel, [left, View.packed(stored, streams.packing, streams.shape), *destination.views], operations(node))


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
    if op.instruction and op.instruction.form is Form.TILES:
        left = evenly_spaced(e, left)
    destination = e.destination(node, result_type(node), e.row_order(node.output))
    destination = destination.merge_axes(batch_rank, len(batch) + 1)

    weights = right_value.content
    as_rows = left.layout.reshape((all_rows, left.shape[-1])) if _suits_streams(e, weights, problem) else None
    if as_rows and len(destination.output.shape) == 2:
        return _lower_streamed(e, node, left.with_layout(as_rows), weights, destination)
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
