"""Lowers a convolution by Winograd's method: a transform, a matrix product for each point, and a transform back."""

from __future__ import annotations

import numpy as np

from compiler.ir import formula as f
from compiler.ir import ops, sizes
from compiler.ir.layout import Layout
from compiler.ir.packing import pack_panels, pack_words
from compiler.ir.sizes import Size, ceildiv, estimate
from compiler.kernels.builder import CACHE_LINE
from compiler.kernels.gemm.product import Product
from compiler.kernels.gemm.tiling import Problem, choose_tiling
from compiler.kernels.winograd import CHUNK, Tiles, WinogradInput, WinogradOutput, transform_weights
from compiler.lowering.band_emitter import BandEmitter
from compiler.lowering.emitter import Destination, Emitter, Operands
from compiler.lowering.panels import as_words
from compiler.lowering.program import View

MIN_BAND, MAX_BAND = 24, 96  # tiles


def _points(e: Emitter, dtype: str, points: int, tiles: Size, room: Size, channels: int) -> View:
    """A spare line after each point keeps the points from falling into one cache set."""
    line = CACHE_LINE // np.dtype(dtype).itemsize
    step = ceildiv(room * channels, 2 * line) * 2 * line + line
    layout = Layout(dtype, (points, tiles, channels), (step, channels, 1))
    return e.allocate(dtype, (points, step)).with_layout(layout)


def _band_height(e: Emitter, points: int, channels: int, filters: int) -> int:
    """As many tiles as stay in cache, unless reading all the weights again for each band would cost more."""
    fitting = e.cpu.l2_bytes // 2 // (points * (channels + filters) * 4)
    return min(max(fitting, MIN_BAND, channels * filters // (channels + filters) // 2), MAX_BAND)


def lower_winograd(
    e: Emitter, op: ops.Conv, data: View, weights: np.ndarray, destination: Destination, operations: Size
) -> None:
    """The data and the destination are channels-last."""
    side, (filters, channels, *_), (batch, *space, _) = op.winograd, weights.shape, destination.output.shape
    grid, points = (batch, *(ceildiv(extent, side) for extent in space)), (side + 2) ** 2
    count = room = sizes.product(grid)
    height, data = _band_height(e, points, channels, filters), e.contiguous_along(data, -1)
    dtype, total = (op.instruction.data, op.instruction.total) if op.instruction else ("float32", "float32")
    depth = channels // (op.instruction.count if op.instruction else 1)
    banded = estimate(count) > 2 * height
    tiling = choose_tiling(e.cpu, Problem(12 * height if banded else count, filters, depth, total, op.instruction))

    stages, tiles = e, Tiles(side, grid, 0)
    if banded:
        stages = band = BandEmitter(e, (), count, height, tiling.rows)
        tiles, count, room = Tiles(side, grid, band.start), band.count, band.height
    inputs, totals = (
        _points(stages, dtype, points, count, room, channels),
        _points(stages, total, points, count, room, filters),
    )
    zeros = View.constant(np.zeros(CHUNK, data.layout.dtype))
    stages.call(WinogradInput(data.layout, inputs.layout, tiles, op.window.before), [data, zeros, inputs])

    matrices, store = transform_weights(weights, side), Destination(Operands(f.result(total), ()), totals).store()
    left = as_words(stages, inputs, op.instruction)
    right = View.constant(pack_panels(pack_words(matrices, 1) if op.instruction else matrices, tiling.panel))
    product = Product(left.layout, right.layout, store, 1, tiling)
    stages.call(product, [left, right, totals], operations)
    stages.call(WinogradOutput(totals.layout, destination.store(), tiles), [totals, *destination.views])
    if banded:
        band.finish(destination.output, e.layers, operations)
