"""Matrix products and dense or grouped convolutions, as one loop nest around a micro-kernel.

The output is [batch axes..., row axes..., columns]; a convolution's groups are its batch, and its pixels its rows.
The left operand has the same axes with depth for columns. The right is [batch axes..., panels, depth, panel].

    for this task's share of [batch, blocks of rows, panels, tiles of the block]:
        for each chunk of the depth:                 # the panel's chunk stays in cache; the next is prefetched
            for each tile:                           # its totals are in registers
                for each segment of the chunk:       # a tap of the window, or a piece of a long run
                    point at each row's input, or at zeros where the tap is padding
                    micro-kernel: totals += left[rows, segment] @ right[segment, :]
                after the last chunk: apply the epilogue, and store
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx

from compiler.ir import sizes
from compiler.ir.layout import Layout
from compiler.ir.ops import Window
from compiler.ir.sizes import Shape, Size, ceildiv
from compiler.kernels import vectors as v
from compiler.kernels.builder import Builder, Tensor, either, loop, loops, scratch, when
from compiler.kernels.formulas import Store
from compiler.kernels.gemm import registers
from compiler.kernels.gemm.amx import TileMicroKernel
from compiler.kernels.gemm.blocking import DepthChunks, RowBlocks, Segment, Tile
from compiler.kernels.gemm.micro_kernels import Operands, Totals
from compiler.kernels.gemm.output import Output
from compiler.kernels.gemm.rows import Origin, Rows
from compiler.kernels.gemm.tiling import Tiling
from compiler.kernels.gemm.weights import PlainWeights, WidenedWeights
from compiler.kernels.gemm.widening import NarrowPanels
from compiler.kernels.vectors import Index
from compiler.targets import Cpu
from compiler.targets.instructions import DotProduct

# Up to this depth and this cost of the epilogue, a tile is over so soon that a trip through memory would show.
MAX_DIRECT_DEPTH = 128
MAX_DIRECT_COST = 12


@dataclass(frozen=True)
class Product:
    left: Layout
    right: Layout | NarrowPanels  # narrow only without a window
    store: Store
    batch_rank: int
    tiling: Tiling
    window: Window | None = None  # over the row axes after the first
    pixels: Shape = ()  # with a window, the output's row axes; the store may have merged them
    by_lines: bool = False  # no tile runs from one line of pixels into the next
    zeros: Layout | None = None  # what padding reads; given only where the window leaves the input

    @property
    def tensors(self) -> tuple[Layout, ...]:
        right = self.right.tensors if isinstance(self.right, NarrowPanels) else [self.right]
        return (self.left, *right, *([self.zeros] if self.zeros else []), *self.store.tensors)

    @property
    def instruction(self) -> DotProduct | None:
        return self.tiling.micro_kernel.instruction

    @property
    def taps(self) -> int:
        return math.prod(self.window.kernel) if self.window else 1

    def row_blocks(self) -> RowBlocks:
        if self.by_lines:
            return RowBlocks.of(sizes.product(self.pixels[:-1]), self.pixels[-1], self.tiling)
        return RowBlocks.of(1, sizes.product(self.store.output.shape[self.batch_rank : -1]), self.tiling)

    def work(self, cpu: Cpu) -> Size:
        *outer, columns = self.store.output.shape
        per_vector = self.taps * self.left.shape[-1] + self.store.value.cost() + 2
        return sizes.product(outer) * ceildiv(columns, self.tiling.micro_kernel.lanes) * per_vector

    def emit(self, b: Builder, tensors: list[Tensor]) -> None:
        with registers.definition(b.cpu), self.tiling.micro_kernel.scope(b.cpu):
            _LoopNest(self, b, tensors).emit()


class _LoopNest:
    def __init__(self, kernel: Product, b: Builder, tensors: list[Tensor]) -> None:
        self.kernel = kernel
        self.b = b
        self.tensors = tensors
        self.micro_kernel = kernel.tiling.micro_kernel
        self.blocks = kernel.row_blocks()
        self.depth = DepthChunks.of(kernel.taps, kernel.left.shape[-1], kernel.tiling)
        self.rows = Rows(kernel, b, tensors[0], tensors[2] if kernel.zeros else None)
        self.output = Output(kernel, b, tensors)
        self.weights = self._weights()
        self.chunked = self.depth.chunks != 1
        # Between chunks, each tile of the block keeps its totals here.
        slots = kernel.tiling.block_tiles if self.chunked else 1
        self.saved = scratch(slots * self.micro_kernel.rows * self.micro_kernel.panel, self.micro_kernel.total)

    def _weights(self) -> PlainWeights | WidenedWeights:
        if isinstance(self.kernel.right, NarrowPanels):
            return WidenedWeights(self.kernel.right, self.tensors[1:], self.kernel.tiling, self.depth)
        return PlainWeights(self.b, self.tensors[1], self.blocks, self.depth)

    @property
    def _stores_directly(self) -> bool:
        """Whether a whole tile goes from its registers straight to the output."""
        shallow = sizes.estimate(self.depth.run * self.kernel.taps) <= MAX_DIRECT_DEPTH
        cheap = self.kernel.store.value.cost() <= MAX_DIRECT_COST
        in_vectors = not isinstance(self.micro_kernel, TileMicroKernel)
        return shallow and cheap and in_vectors and self.output.has_whole_panels and not self.chunked

    def emit(self) -> None:
        b = self.b
        tiles = b.size(self.blocks.tiles)
        block_tiles = b.size(self.blocks.block_tiles)
        batch_extents = self.tensors[-1].shape[: self.kernel.batch_rank]
        grid = [*batch_extents, b.size(self.blocks.blocks), self.tensors[1].shape[-3], block_tiles]
        with b.share_runs(grid) as ((*batch, block, panel), start, stop):
            stop = v.bind(v.least(stop, tiles - block * block_tiles))
            with loop(0, b.size(self.depth.chunks)) as chunk:
                self.weights.start_chunk([*batch, panel], chunk)
                with loop(start, stop) as slot:
                    first_row, height = self._rows_of(v.bind(block * block_tiles + slot))
                    tile = Tile(batch, panel, chunk, first_row, height, slot)
                    self._multiply_any(tile, self._heights())
                    with when(self._is_left_to_store(tile)):
                        self.output.store_from_memory(tile, self.saved, self._saved_at(tile))

    def _rows_of(self, number: Index) -> tuple[Index, Index]:
        """The first row of the tile with this number, and its height."""
        size = self.b.size
        full = self.micro_kernel.rows
        line, along = v.unravel(number, [0, size(self.blocks.line_tiles)]) if self.kernel.by_lines else (0, number)
        height = v.bind(v.least(size(self.blocks.line) - along * full, full))
        return v.bind(line * size(self.blocks.line) + along * full), height

    def _is_whole(self, tile: Tile) -> v.Expr:
        return tirx.And(v.index(tile.height) >= self.micro_kernel.rows, self.output.fills_panel(tile))

    def _is_left_to_store(self, tile: Tile) -> v.Expr:
        if self._stores_directly:
            return tirx.Not(self._is_whole(tile))
        return tirx.EQ(tile.chunk, v.index(self.b.size(self.depth.chunks - 1))) if self.chunked else True

    def _saved_at(self, tile: Tile) -> Index:
        return tile.slot * self.micro_kernel.rows * self.micro_kernel.panel if self.chunked else 0

    def _heights(self) -> list[int]:
        """The tile heights that get code of their own, tallest first."""
        full = self.micro_kernel.rows
        rest = self.blocks.line % full
        likely = [full // 2] if isinstance(self.micro_kernel, TileMicroKernel) else [full * 2 // 3, full // 3, 1]
        shorter = [rest] if isinstance(rest, int) else likely
        return sorted({full, *shorter} - {0}, reverse=True)

    def _multiply_any(self, tile: Tile, heights: list[int]) -> None:
        """Runs the code of the lowest height that covers the tile."""
        tallest, *shorter = heights
        if shorter:
            needed = v.index(tile.height) > shorter[0]
            either(needed, lambda: self._multiply(tile, tallest), lambda: self._multiply_any(tile, shorter))
        else:
            self._multiply(tile, tallest)

    def _multiply(self, tile: Tile, height: int) -> None:
        registers.free_all()
        totals = self.micro_kernel.zeroed(self.b, height)
        if self.chunked:
            with when(tile.chunk > 0):
                totals.load(self.saved, self._saved_at(tile))
        # With a free row count the code may be for a taller tile, whose spare rows repeat the last.
        exact = isinstance(self.blocks.line % self.micro_kernel.rows, int)
        rows = [row if exact or not row else v.least(row, tile.height - 1) for row in range(height)]
        origins = self.rows.origins(tile, rows)
        with self._segments(tile) as segment:
            totals.add_products(self._operands(tile, origins, segment))
        self._finish(tile, totals, height)

    def _finish(self, tile: Tile, totals: Totals, height: int) -> None:
        def save() -> None:
            totals.store(self.saved, self._saved_at(tile))

        if self._stores_directly and height == self.micro_kernel.rows:
            either(self._is_whole(tile), lambda: self.output.store_from_registers(tile, totals), save)
        else:
            save()

    def _operands(self, tile: Tile, origins: list[Origin], segment: Segment) -> Operands:
        left = self.tensors[0]
        piece = self.b.size(self.depth.piece)
        even = self.depth.pieces * self.depth.piece == self.depth.run
        return Operands(
            rows=self.rows.sources(origins, segment),
            height=tile.height,
            row_step=left.strides[-1],
            weights=self.weights.memory,
            weights_start=self.weights.offset(tile, segment.depth),
            weights_step=self.weights.step,
            depth=v.bind(piece if even else v.least(piece, left.shape[-1] - segment.begin)),
            prefetch=lambda step, steps: self.weights.prefetch(tile, segment.passed + step, steps),
        )

    @contextmanager
    def _segments(self, tile: Tile) -> Iterator[Segment]:
        size = self.b.size
        depth = self.depth
        run = self.tensors[0].shape[-1]
        sides = self.kernel.window.kernel if self.kernel.window else ()
        if not self.chunked and depth.pieces == 1:  # plain loops, whose addresses LLVM finds by adding
            with loops(sides) as position:
                tap = sum(at * math.prod(sides[axis + 1 :]) for axis, at in enumerate(position))
                yield Segment(position, 0, tap * run, tap * size(depth.piece))
            return
        first = tile.chunk * size(depth.chunk_segments)
        with loop(first, v.least(first + size(depth.chunk_segments), size(depth.segments))) as number:
            tap, piece = v.unravel(number, [self.kernel.taps, size(depth.pieces)])
            position = v.unravel(tap, sides)
            begin = v.bind(piece * size(depth.piece))
            yield Segment(position, begin, tap * run + begin, (number - first) * size(depth.piece))
