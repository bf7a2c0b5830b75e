"""Matrix products and dense or grouped convolutions, around one register-tiled inner product.

The output is [batch axes..., row axes..., columns]; a convolution's groups are its batch, and its pixels its rows.
The left operand has the same axes with depth for columns. The right is [batch axes..., panels, depth, panel].

    for this task's share of [batch, blocks of rows, panels, tiles of the block]:
        for each chunk of the depth:                 # the panel's chunk stays in L2; the next is prefetched
            for each tile:                           # rows x vectors totals, in registers
                for each segment of the chunk:       # a tap of the window, or a piece of a long run
                    point at each row's input, or at zeros where the tap is padding
                    for k in the segment: totals += broadcast(left[row, k]) * right[k, :]
                after the last chunk: apply the epilogue, and store
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce

import numpy as np
from tvm import tirx

from compiler.ir import sizes
from compiler.ir.layout import Layout, merge_axes
from compiler.ir.ops import Window
from compiler.ir.packing import Packing
from compiler.ir.sizes import Shape, Size, ceildiv
from compiler.kernels import dot_products
from compiler.kernels import vectors as v
from compiler.kernels.builder import (
    CACHE_LINE,
    SCALAR,
    Builder,
    Memory,
    Registers,
    Span,
    Tensor,
    either,
    loop,
    loops,
    over_spans,
    scratch,
    when,
)
from compiler.kernels.formulas import Place, Store
from compiler.kernels.tiling import Tiling
from compiler.kernels.vectors import Expr, Index
from compiler.targets import Cpu

MAX_DIRECT_DEPTH, MAX_DIRECT_COST = 128, 12
MAX_UNROLLED = 16  # steps, by LLVM


@dataclass(frozen=True)
class Product:
    left: Layout
    right: Layout
    store: Store
    batch_rank: int
    tiling: Tiling
    accumulator: str
    window: Window | None = None  # over the row axes after the first
    pixels: Shape = ()  # with a window, the output's row axes; the store may have merged them
    by_lines: bool = False  # no tile runs from one line of pixels into the next
    zeros: Layout | None = None  # what padding reads; given only where the window leaves the input
    packing: Packing | None = None  # given where the operands' elements are words of narrower numbers

    @property
    def tensors(self) -> tuple[Layout, ...]:
        return (self.left, self.right, *([self.zeros] if self.zeros else []), *self.store.tensors)

    @property
    def taps(self) -> int:
        return math.prod(self.window.kernel) if self.window else 1

    def work(self, cpu: Cpu) -> Size:
        *outer, columns = self.store.output.shape
        per_vector = self.taps * self.left.shape[-1] + self.store.value.cost() + 2
        return sizes.product(outer) * ceildiv(columns, self.tiling.lanes) * per_vector

    def emit(self, b: Builder, tensors: list[Tensor]) -> None:
        with dot_products.definitions(self.packing, b.cpu, self.tiling.lanes):
            _Emitter(self, b, tensors).emit()


@dataclass(frozen=True)
class _Tile:
    batch: list[Index]
    panel: Index
    chunk: Index
    first_row: Index
    height: Index
    slot: Index  # its place in the block


class _Emitter:
    def __init__(self, kernel: Product, b: Builder, tensors: list[Tensor]) -> None:
        self.kernel, self.b, self.tensors, self.tiling = kernel, b, tensors, kernel.tiling
        self.left, self.right, self.output = tensors[0], tensors[1], tensors[-1]
        self.row_extents = self.output.shape[kernel.batch_rank : -1]
        self.rows = sizes.product(kernel.store.output.shape[kernel.batch_rank : -1])
        self.span = Span(self.tiling.lanes)

        self.line = kernel.pixels[-1] if kernel.by_lines else self.rows
        self.line_tiles = ceildiv(self.line, self.tiling.rows)
        tiles = self.line_tiles * (sizes.product(kernel.pixels[:-1]) if kernel.by_lines else 1)
        self.tiles, self.blocks = b.size(tiles), ceildiv(tiles, self.tiling.block_tiles)
        self.block_tiles = ceildiv(tiles, sizes.maximum(self.blocks, 1))  # evened out

        run = kernel.left.shape[-1]
        self.pieces = sizes.maximum(ceildiv(run, self.tiling.chunk_depth), 1)
        self.piece = ceildiv(run, self.pieces)
        self.segments = self.pieces * kernel.taps
        most = self.tiling.chunk_depth // max(1, self.piece) if isinstance(self.piece, int) else 1
        self.chunks = ceildiv(self.segments, most)
        self.chunk_segments = ceildiv(self.segments, self.chunks)

        # A shallow tile is over so soon that a trip through memory shows, so a whole one is stored from its registers.
        self.whole_panels = kernel.store.output.shape[-1] % self.tiling.panel == 0
        brief = sizes.estimate(run * kernel.taps) <= MAX_DIRECT_DEPTH and kernel.store.value.cost() <= MAX_DIRECT_COST
        self.direct = brief and self.whole_panels and self.chunks == 1

        self.slots = 1 if self.chunks == 1 else self.tiling.block_tiles
        self.totals = scratch(self.slots * self.tiling.rows * self.tiling.panel, kernel.accumulator)

    def emit(self) -> None:
        b, batch_extents = self.b, self.output.shape[: self.kernel.batch_rank]
        block_tiles = b.size(self.block_tiles)
        grid = [*batch_extents, b.size(self.blocks), self.right.shape[-3], block_tiles]
        with b.share_runs(grid) as ((*batch, block, panel), start, stop):
            stop = v.bind(v.least(stop, self.tiles - block * block_tiles))
            with loop(0, b.size(self.chunks)) as chunk, loop(start, stop) as slot:
                number = v.bind(block * block_tiles + slot)
                line, along = v.unravel(number, [0, b.size(self.line_tiles)]) if self.kernel.by_lines else (0, number)
                height = v.bind(v.least(b.size(self.line) - along * self.tiling.rows, self.tiling.rows))
                first_row = v.bind(line * b.size(self.line) + along * self.tiling.rows)
                tile = _Tile(batch, panel, chunk, first_row, height, slot)
                self._multiply_any(tile, self._heights())
                done = True if self.chunks == 1 else tirx.EQ(chunk, v.index(b.size(self.chunks - 1)))
                with when(v.index(height) < self.tiling.rows if self.direct else done):
                    self._store(tile)

    def _heights(self) -> list[int]:
        """The tile heights that get code of their own, tallest first."""
        full, rest = self.tiling.rows, self.line % self.tiling.rows
        return sorted({full, *([rest] if isinstance(rest, int) else [full * 2 // 3, full // 3, 1])} - {0}, reverse=True)

    def _multiply_any(self, tile: _Tile, choices: list[int]) -> None:
        first, *shorter = choices
        if shorter:
            taller = v.index(tile.height) > shorter[0]
            either(taller, lambda: self._multiply(tile, first), lambda: self._multiply_any(tile, shorter))
        else:
            self._multiply(tile, first)

    def _total_offset(self, tile: _Tile, row: Index) -> Index:
        return ((tile.slot if self.slots > 1 else 0) * self.tiling.rows + row) * self.tiling.panel

    def _multiply(self, tile: _Tile, height: int) -> None:
        b, tiling, accumulator = self.b, self.tiling, self.kernel.accumulator
        cells = [(row, vector) for row in range(height) for vector in range(tiling.vectors)]
        homes = [self._total_offset(tile, row) + vector * tiling.lanes for row, vector in cells]
        totals = Registers([v.constant(0, accumulator, tiling.lanes)] * len(cells))
        if self.chunks != 1:
            with when(tile.chunk > 0):
                for i, home in enumerate(homes):
                    totals[i] = self.totals.load(home, self.span)

        origins = self._origins(tile, height)
        with self._segments(tile) as (tap, position, piece, passed):
            begin, run = v.bind(piece * b.size(self.piece)), self.left.shape[-1]
            sources = self._sources(origins, position, begin)
            weights = v.bind(self.right.offset([*tile.batch, tile.panel, tap * run + begin]))
            even = self.pieces * self.piece == self.kernel.left.shape[-1]
            count = v.bind(b.size(self.piece) if even else v.least(b.size(self.piece), run - begin))
            span = Span(tiling.depth_lanes if self.kernel.left.strides[-1] == 1 else 1)
            # Unrolled, a short run has its loads moved ahead, and they push totals out of their registers.
            steps = v.quotient(count, span.lanes)
            with loop(0, b.hidden(steps) if isinstance(steps, int) and 1 < steps <= MAX_UNROLLED else steps) as k:
                self._prefetch(tile, passed + k * span.lanes, span.lanes)
                self._steps(totals, sources, weights, k * span.lanes, span)
            if span.lanes > 1 and not (isinstance(count, int) and count % span.lanes == 0):
                with loop(v.quotient(count, span.lanes) * span.lanes, count) as k:
                    self._steps(totals, sources, weights, k, SCALAR)

        def set_aside() -> None:
            for i, home in enumerate(homes):
                self.totals.store(home, totals[i], self.span)

        def finish() -> None:
            for row in range(height):
                *position, first = self._position(tile, row)
                for vector in range(tiling.vectors):
                    place = Place([*position, first + vector * tiling.lanes], self.span)
                    self.kernel.store.emit(b, self.tensors, place, totals[row * tiling.vectors + vector])

        if self.direct and height == tiling.rows:
            either(tirx.EQ(v.index(tile.height), v.index(height)), finish, set_aside)
        else:
            set_aside()

    @contextmanager
    def _segments(self, tile: _Tile) -> Iterator[tuple[Index, list[Index], Index, Index]]:
        """Each one's tap, by number and by position; its piece of the run; and the chunk's depth before it."""
        b, sides = self.b, self.kernel.window.kernel if self.kernel.window else ()
        if self.chunks == 1 and self.pieces == 1:  # plain loops, whose addresses LLVM finds by adding
            with loops(sides) as position:
                tap = sum(at * math.prod(sides[axis + 1 :]) for axis, at in enumerate(position))
                yield tap, position, 0, tap * b.size(self.piece)
            return
        first = tile.chunk * b.size(self.chunk_segments)
        with loop(first, v.least(first + b.size(self.chunk_segments), b.size(self.segments))) as segment:
            tap, piece = v.unravel(segment, [self.kernel.taps, b.size(self.pieces)])
            yield tap, v.unravel(tap, sides), piece, (segment - first) * b.size(self.piece)

    def _steps(
        self, totals: Registers, sources: list[tuple[Memory, Index]], weights: Index, k: Index, span: Span
    ) -> None:
        """As many steps along the depth as `span` has lanes, from one load of each row."""
        tiling = self.tiling
        loaded: dict[int, Expr] = {}
        for step in range(span.lanes):
            at = weights + (k + step) * self.right.strides[-2]
            right = [self.right.load(at + vector * tiling.lanes, self.span) for vector in range(tiling.vectors)]
            for row, (source, start) in enumerate(sources):
                if step == 0:
                    loaded[row] = source.load(start + k * self.left.strides[-1], span)
                left = v.splat(v.lane(loaded[row], step), tiling.lanes)
                for vector, weight in enumerate(right):
                    i = row * tiling.vectors + vector
                    totals[i] = self._multiply_add(left, weight, totals[i])

    def _multiply_add(self, left: Expr, right: Expr, total: Expr) -> Expr:
        if packing := self.kernel.packing:
            return dot_products.multiply_add(packing, self.b.cpu, left, right, total)
        return left * right + total

    def _origins(self, tile: _Tile, height: int) -> list[tuple[Index, list[Index]]]:
        # With a free row count a tile may be too tall; its spare rows repeat the last.
        exact = isinstance(self.line % self.tiling.rows, int)
        rows = [row if exact or not row else v.least(row, tile.height - 1) for row in range(height)]
        if not self.kernel.by_lines or not (window := self.kernel.window):
            return [self._origin(tile, tile.first_row + row) for row in rows]
        offset, (*corner, last) = self._origin(tile, tile.first_row)
        steps = [row * window.strides[-1] for row in rows]
        return [(v.bind(offset + step * self.left.strides[-2]), [*corner, last + step]) for step in steps]

    def _origin(self, tile: _Tile, row: Index) -> tuple[Index, list[Index]]:
        """A row's offset in the left operand, and its window's corner."""
        window, rank = self.kernel.window, self.kernel.batch_rank
        if window is None:
            (flat,) = merge_axes([self.kernel.left], rank, len(self.left.shape) - 1)
            position = v.unravel(row, [self.b.size(extent) for extent in flat.shape[rank:-1]])
            offset = sum(at * self.b.size(step) for at, step in zip(position, flat.strides[rank:-1], strict=True))
            return v.bind(self.left.offset(tile.batch) + offset), []
        image, *pixel = v.unravel(row, [self.b.size(extent) for extent in self.kernel.pixels])
        axes = zip(pixel, window.strides, map(self.b.size, window.before), strict=True)
        corner = [v.bind(at * step - pad) for at, step, pad in axes]
        return v.bind(self.left.offset([*tile.batch, image, *corner])), corner

    def _sources(
        self, origins: list[tuple[Index, list[Index]]], tap: list[Index], begin: Index
    ) -> list[tuple[Memory, Index]]:
        window, leading = self.kernel.window, self.kernel.batch_rank + 1
        steps = [at * step for at, step in zip(tap, window.dilations if window else (), strict=True)]
        shift = v.bind(self.left.offset([0] * leading + steps) + begin * self.left.strides[-1])

        def source(offset: Index, corner: list[Index]) -> tuple[Memory, Index]:
            if not self.kernel.zeros:
                return self.left, v.bind(offset + shift)
            axes = zip(corner, steps, self.left.shape[leading:-1], strict=True)
            valid = reduce(tirx.And, [v.within(at + step, extent) for at, step, extent in axes])
            address = tirx.Select(valid, self.left.address(offset + shift), self.tensors[2].address(0))
            return Memory.at(address, self.left.dtype), 0

        return [source(*origin) for origin in origins]

    def _prefetch(self, tile: _Tile, step: Index, steps: int) -> None:
        """Packed weights arrive cold from memory, so the tiles that pass over one chunk share fetching the next."""
        layout, panel = self.kernel.right, self.tiling.panel
        depth, tiles = self.chunk_segments * self.piece, sizes.estimate(self.block_tiles)
        element_bytes = v.compute_bytes(layout.dtype)
        stored = (extent for extent, stride in zip(layout.shape, layout.strides, strict=True) if stride != 0)
        size = sizes.estimate(sizes.product(stored)) * element_bytes
        if layout.strides[-2] != panel or not isinstance(depth, int) or tiles < 2 or size <= self.b.cpu.l2_bytes // 4:
            return
        ahead = self.right.offset([*tile.batch, tile.panel, v.least((tile.chunk + 1) * depth, self.right.shape[-2])])
        share, line = math.ceil(panel / tiles), CACHE_LINE // element_bytes
        for offset in range(0, share * steps, line):
            self.right.prefetch(ahead + (tile.slot * depth + step) * share + offset, level=2)

    def _store(self, tile: _Tile) -> None:
        panel, columns, store = self.tiling.panel, self.output.shape[-1], self.kernel.store
        with loop(0, tile.height) as row:
            *position, first = self._position(tile, row)

            def vector(at: Index, span: Span) -> None:
                total = self.totals.load(self._total_offset(tile, row) + at, Span(span.lanes))
                store.emit(self.b, self.tensors, Place([*position, first + at], span), total)

            if self.whole_panels:
                # One wide vector becomes several whose steps alternate, which hides a long formula's latency.
                wide = 1 << panel.bit_length() - 1
                for at, lanes in ((0, wide), (wide, panel - wide))[: 1 + (panel > wide)]:
                    vector(at, Span(lanes))
            else:
                over_spans(0, v.least(columns - first, panel), self.tiling.lanes, vector)

    def _position(self, tile: _Tile, row: Index) -> list[Index]:
        """Where a row of the tile starts in the output, which is about to be stored."""
        *outer, last = (*tile.batch, *v.unravel(tile.first_row + row, self.row_extents))
        first = v.bind(tile.panel * self.tiling.panel)
        self._prefetch_store([*outer, last + self.tiling.rows, first])
        return [*outer, last, first]

    def _prefetch_store(self, position: list[Index]) -> None:
        """The next tile's part of the output and of any residual, which come in pieces too short for the hardware."""
        tensors = self.tensors[-len(self.kernel.store.tensors) :]
        if not self.kernel.store.value.formula.is_pointwise():
            tensors = tensors[-1:]
        for tensor in tensors:
            if tensor.layout.strides[-1] == 1 and tensor.layout.strides[-2] != 0:
                for at in range(0, self.tiling.panel, CACHE_LINE // np.dtype(tensor.dtype).itemsize):
                    tensor.prefetch(tensor.offset(position) + at, level=1)
