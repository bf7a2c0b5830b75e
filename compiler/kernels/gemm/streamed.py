"""A product with constant weights that come from memory, for one row or for many.

    for this task's share of [blocks of rows, panels]:
        for each tile of the block:              # its totals are in registers
            for each step, and each stream:      # see ir/streams.py
                totals += left[rows, step] * weights[step, :]
            apply the epilogue, and store

Every tile adds in the same order, so a row's result does not depend on which other rows are there.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from compiler.ir.layout import Layout
from compiler.ir.sizes import Size, ceildiv
from compiler.ir.streams import Streams
from compiler.kernels import vectors as v
from compiler.kernels.builder import (
    CACHE_LINE,
    Builder,
    Memory,
    Registers,
    Span,
    Tensor,
    for_count,
    loop,
    over_spans,
    scratch,
)
from compiler.kernels.formulas import Place, Store
from compiler.kernels.gemm import dot_products
from compiler.kernels.vectors import Expr, Index
from compiler.targets import Cpu
from compiler.targets.instructions import DotProduct

MAX_TILE_ROWS = 6
MIN_BLOCK_TILES = 6  # the weights come from memory once for each block, while its tiles compute
MOST_PADDING = 0.1  # of a matrix's columns; past this, a narrower panel is taken
AHEAD_BYTES = 512  # the hardware does not fetch across the end of a page


def tile_rows(cpu: Cpu, vectors: int) -> int:
    """Beside the totals, a step needs a register for each vector of weights, one for the data, and one to spare."""
    return min(MAX_TILE_ROWS, (cpu.vector_registers - vectors - 2) // vectors)


def choose_streams(cpu: Cpu, dtype: str, depth: int, columns: int, in_integers: bool = False) -> Streams:
    """`in_integers` asks for 16-bit data, which is used only where the CPU multiplies that faster than floats."""
    pair = 2 if in_integers and dtype == "int8" and depth % 2 == 0 and cpu.best_for("int16") else 1
    lanes = 4 if pair == 2 and cpu.vector_isa == "AVX" else cpu.lanes(4)
    shapes = [(lanes, 4)] * (cpu.vector_registers >= 32) + [(lanes, 2), (min(lanes, 8), 2)]
    choices = [Streams(dtype, depth, columns, *shape, pair) for shape in shapes]
    return next((it for it in choices if -columns % it.panel <= MOST_PADDING * columns), choices[-1])


def _widened_halves(bits: Expr) -> Expr:
    """float16 without its instruction. The bits go where a float32 has them, and a product corrects the exponent."""
    wide = v.bind(v.convert(bits, "int32"))
    moved = v.reinterpret((wide << v.like(13, wide)) & v.like(-0x70002000, wide), "float32")
    return moved * v.like(2.0**112, moved)


@dataclass(frozen=True)
class StreamedProduct:
    left: Layout  # [rows, depth], or with pairs [rows, words]
    streams: Streams
    store: Store  # of [rows, columns]; its result is int32 with pairs, and otherwise float32
    instruction: DotProduct | None = None  # for pairs

    @property
    def tensors(self) -> tuple[Layout, ...]:
        return (self.left, Layout.dense(self.streams.dtype, self.streams.shape), *self.store.tensors)

    def work(self, cpu: Cpu) -> Size:
        per_vector = self.streams.depth + self.store.value.cost() + 2
        return self.left.shape[0] * ceildiv(self.streams.columns, self.streams.lanes) * per_vector

    def emit(self, b: Builder, tensors: list[Tensor]) -> None:
        _Loops(self, b, tensors).emit()


class _Loops:
    def __init__(self, kernel: StreamedProduct, b: Builder, tensors: list[Tensor]) -> None:
        self.kernel = kernel
        self.streams = kernel.streams
        self.b = b
        self.tensors = tensors
        self.left, self.weights = tensors[:2]
        self.total = "int32" if self.streams.pair == 2 else "float32"
        self.most_rows = tile_rows(b.cpu, self.streams.vectors)
        self.totals = scratch(self.most_rows * self.streams.panel, self.total)
        self.step_elements = self.streams.panel * self.streams.pair

    def emit(self) -> None:
        rows = self.left.shape[0]
        tile_bytes = self.most_rows * self.left.shape[1] * 4
        block_tiles = max(self.b.cpu.l2_bytes // 2 // tile_bytes, MIN_BLOCK_TILES)
        tiles = v.bind(v.quotient(rows + self.most_rows - 1, self.most_rows))
        blocks = v.bind(v.quotient(tiles + block_tiles - 1, block_tiles))
        # Tiles are of nearly equal height, since a very low one waits for its own sums.
        low = v.bind(v.quotient(rows, tiles))
        taller = v.bind(rows - low * tiles)
        with self.b.share_runs([blocks, self.streams.shape[1]]) as ((block,), first_panel, end_panel):
            first_tile, end_tile = (v.bind(v.quotient((block + i) * tiles, blocks)) for i in (0, 1))
            with loop(first_panel, end_panel) as panel, loop(first_tile, end_tile) as tile:
                first_row = v.bind(tile * low + v.least(tile, taller))
                height = v.bind((tile + 1) * low + v.least(tile + 1, taller) - first_row)
                for_count(height, self.most_rows, lambda count: self._multiply(panel, tile, first_row, count))
                self._store(panel, first_row, height)

    def _multiply(self, panel: Index, tile: Index, first_row: Index, height: int) -> None:
        streams = self.streams
        count = height * streams.vectors
        totals = Registers([v.constant(0, self.total, streams.lanes)] * count)
        with loop(0, self.b.hidden(streams.steps)) as step:
            self._prefetch(panel, tile, step, height)
            for stream in self._each_stream(height):
                weights = self._load_weights(self.weights.offset([stream, panel, step]))
                for row in range(height):
                    at = self.left.offset([first_row + row, step * streams.count + stream])
                    data = v.splat(self.left.load(at), streams.lanes)
                    for i, weight in enumerate(weights, start=row * streams.vectors):
                        totals[i] = self._multiply_add(data, weight, totals[i])
        for i in range(count):
            self.totals.store(i * streams.lanes, totals[i], Span(streams.lanes))

    def _each_stream(self, height: int) -> Iterator[Index]:
        """LLVM reorders the integer sums of unrolled steps, and a tall tile's totals then leave their registers."""
        if self.streams.pair == 1 or height <= 2:
            yield from range(self.streams.count)
        else:
            with loop(0, self.b.hidden(self.streams.count)) as stream:
                yield stream

    def _prefetch(self, panel: Index, tile: Index, step: Index, height: int) -> None:
        """Whole tiles are likely to be several, and each fetches one stream of the next panel."""
        element_bytes = np.dtype(self.streams.dtype).itemsize
        count = self.streams.count
        if height >= self.most_rows - 1:
            starts = [self.weights.offset([tile - v.quotient(tile, count) * count, panel + 1, step])]
        else:
            starts = [self.weights.offset([i, panel, step]) + AHEAD_BYTES // element_bytes for i in range(count)]
        for start in starts:
            for offset in range(0, self.step_elements, CACHE_LINE // element_bytes):
                self.weights.prefetch(start + offset, level=2 if len(starts) == 1 else 1)

    def _load_weights(self, start: Index) -> list[Expr]:
        streams = self.streams
        lanes = streams.lanes
        if streams.joins_columns:
            memory = Memory.at(self.weights.address(start), "int32")
            words = [memory.load(at, Span(lanes)) for at in range(0, streams.panel // 2, lanes)]
            halves = [half for word in words for half in (word << v.like(16, word), word & v.like(-1 << 16, word))]
            return [v.bind(v.reinterpret(half, "float32")) for half in halves]
        width = lanes * streams.pair
        places = range(0, self.step_elements, width)
        has_conversion = "f16c" in self.b.cpu.features or self.b.cpu.architecture.name == "aarch64"
        if streams.dtype == "float16" and not has_conversion:
            memory = Memory.at(self.weights.address(start), "int16")
            return [v.bind(_widened_halves(memory.load(at, Span(lanes)))) for at in places]
        loaded = [self.weights.load(start + at, Span(width)) for at in places]
        if streams.pair == 2:
            return [v.bind(tirx.reinterpret(v.vector_type("int32", lanes), v.convert(it, "int16"))) for it in loaded]
        return [v.bind(v.convert(it, "float32")) for it in loaded]

    def _multiply_add(self, data: Expr, weights: Expr, total: Expr) -> Expr:
        if self.kernel.instruction:
            return dot_products.multiply_add(self.kernel.instruction, self.b.cpu, data, weights, total)
        return data * weights + total

    def _store(self, panel: Index, first_row: Index, height: Index) -> None:
        width = self.streams.panel
        first = v.bind(panel * width)
        columns = width if self.streams.columns % width == 0 else v.least(self.streams.columns - first, width)
        with loop(0, height) as row:

            def store_vector(column: Index, span: Span) -> None:
                total = self.totals.load(row * width + column, Span(span.lanes))
                self.kernel.store.emit(self.b, self.tensors, Place([first_row + row, first + column], span), total)

            over_spans(0, columns, width, store_vector)
