"""Lowers a convolution by Winograd's method: a transform, a matrix product for each point, and a transform back."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from compiler.ir import formula as f
from compiler.ir import ops, sizes
from compiler.ir.graph import Node
from compiler.ir.layout import Layout
from compiler.ir.narrow import NarrowWeights
from compiler.ir.sizes import Size, ceildiv, estimate
from compiler.kernels.builder import CACHE_LINE
from compiler.kernels.gemm.product import Product
from compiler.kernels.gemm.tiling import Problem, choose_tiling
from compiler.kernels.winograd.ends import WinogradInput, WinogradOutput
from compiler.kernels.winograd.outliers import DirectRoute, channel_gains
from compiler.kernels.winograd.tiles import CHUNK, Tiles
from compiler.kernels.winograd.transforms import tap_factors
from compiler.kernels.winograd.weights import WinogradWeights
from compiler.lowering.band_emitter import BandEmitter
from compiler.lowering.emitter import Destination, Emitter, Operands
from compiler.lowering.panels import as_words, constant_panels
from compiler.lowering.products import operations
from compiler.lowering.program import Buffer, Call, View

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


def _transformed(e: Emitter, taps: View, side: int, element: str) -> View:
    """Makes [points, panels, channels, panel] at load. Words of integers are taken as the elements in them."""
    assert e.preparation is not None
    panels, depth, panel = taps.shape
    points = Buffer(taps.layout.dtype, ((side + 2) ** 2, panels, depth // 9, panel), prepared=True)
    elements = depth // 9 * panel * 4 // np.dtype(element).itemsize
    views = [
        View.constant(tap_factors(side, element)),
        taps.with_layout(Layout.dense(element, (panels, 3, 3, elements))),
        View(points, Layout.dense(element, (side + 2, side + 2, panels, elements))),
    ]
    e.preparation.append(Call(WinogradWeights(*(view.layout for view in views)), views, e.layers))
    return View.of(points)


def lower_winograd(
    e: Emitter, node: Node, op: ops.Conv, data: View, matrix: np.ndarray | NarrowWeights, destination: Destination
) -> None:
    """The data and the destination are channels-last. `matrix` is the weights as [1, 3 * 3 * channels, filters]."""
    weights, side, points = node.inputs[1], op.winograd, (op.winograd + 2) ** 2
    filters, channels = map(estimate, weights.shape[:2])
    tiles = Tiles(side, destination.output.shape[:-1], op.window.before)
    count = room = sizes.product(tiles.grid)
    height, data = _band_height(e, points, channels, filters), e.contiguous_along(data, -1)
    dtype, total = (op.instruction.data, op.instruction.total) if op.instruction else ("float32", "float32")
    depth = channels // op.instruction.count if op.instruction else channels
    banded = estimate(count) > 2 * height
    tiling = choose_tiling(e.cpu, Problem(12 * height if banded else count, filters, depth, total, op.instruction))

    if (weights, side, tiling.panel) not in e.transformed:
        taps = constant_panels(e, matrix, tiling)
        taps = taps.with_layout(Layout.dense(taps.layout.dtype, taps.shape[1:]))
        e.transformed[weights, side, tiling.panel] = taps, _transformed(e, taps, side, dtype)
    taps, right = e.transformed[weights, side, tiling.panel]

    stages = e
    if banded:
        stages = band = BandEmitter(e, (), count, height, tiling.rows)
        tiles, count, room = replace(tiles, first=band.start), band.count, band.height
    inputs = _points(stages, dtype, points, count, room, channels)
    totals = _points(stages, total, points, count, room, filters)
    zeros = View.constant(np.zeros(channels, data.layout.dtype))

    metering: list[View] = []
    rereading: list[View] = []
    direct = None
    if not op.instruction:
        energies = stages.allocate("float32", (room, ceildiv(channels, CHUNK), 2))
        taps = taps.with_layout(Layout.dense("float32", (taps.shape[0], 3, 3, channels, tiling.panel)))
        metering = [View.constant(channel_gains(weights.data)), energies]
        rereading = [energies, data, zeros, taps]
        direct = DirectRoute(energies.layout, data.layout, taps.layout)

    first = WinogradInput(data.layout, inputs.layout, tiles, tuple(view.layout for view in metering))
    stages.call(first, [data, zeros, *metering, inputs])
    left = as_words(stages, inputs, op.instruction)
    store = Destination(Operands(f.result(total), ()), totals).store()
    stages.call(Product(left.layout, right.layout, store, 1, tiling), [left, right, totals], operations(node))
    last = WinogradOutput(totals.layout, destination.store(), tiles, direct)
    stages.call(last, [totals, *rereading, *destination.views])
    if banded:
        band.finish(destination.output, e.layers, operations(node))
