"""The micro-kernel for Intel's AMX. Its totals are up to four tiles, of 32 rows and 32 columns in all.

The rows must be evenly spaced, and contiguous along the depth. The panels are as for VNNI.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from tvm import tirx
from tvm.tirx.script import builder as T

from compiler.kernels import vectors as v
from compiler.kernels.builder import Builder, Memory, Span, either, loop, loops, scratch
from compiler.kernels.gemm import dot_products
from compiler.kernels.gemm.micro_kernels import Operands, Totals
from compiler.kernels.vectors import Expr, Index
from compiler.targets import Cpu
from compiler.targets.instructions import TILE_SIDE as SIDE
from compiler.targets.instructions import WORD_BYTES, DotProduct

_DATA = 4  # the first of the two tiles for each operand; the totals come before them
_WEIGHTS = 6
_TILES = 8


def _call(name: str, *arguments: Expr | int) -> None:
    """A plain number is a tile's."""
    operands = [tirx.const(it, "int8") if isinstance(it, int) else it for it in arguments]
    T.evaluate(tirx.call_llvm_intrin("void", f"llvm.x86.{name}", *operands))


def _pointer(memory: Memory, offset: Index) -> Expr:
    return tirx.address_of(memory.buffer[v.index(offset)])


@dataclass(frozen=True)
class TileMicroKernel:
    panel: int
    depth_step: int  # in words
    lanes: int
    total: str
    instruction: DotProduct
    rows = 2 * SIDE

    def shape_of(self, tile: int) -> tuple[int, int]:
        """In rows and words."""
        return (self.depth_step if tile >= _WEIGHTS else SIDE), (self.depth_step if _DATA <= tile < _WEIGHTS else SIDE)

    def _configuration(self) -> np.ndarray:
        shapes = np.array([self.shape_of(tile) for tile in range(_TILES)])
        record = np.zeros(64, np.uint8)
        record[0] = 1  # the only palette
        record[16 : 16 + 2 * _TILES : 2] = shapes[:, 1] * WORD_BYTES
        record[48 : 48 + _TILES] = shapes[:, 0]
        return record.view("<i4")

    @contextmanager
    def scope(self, cpu: Cpu) -> Iterator[None]:
        """Other libraries configure the tiles in their own ways, so each call of a kernel does it afresh."""
        if self.instruction not in cpu.dot_products:
            yield
            return
        record = scratch(SIDE, "int32")
        for i, word in enumerate(self._configuration().tolist()):
            record.store(i, v.constant(word, "int32"))
        _call("ldtilecfg", _pointer(record, 0))
        yield
        _call("tilerelease")

    def zeroed(self, b: Builder, height: int) -> Totals:
        tiles = _RealTiles(self) if self.instruction in b.cpu.dot_products else _TilesInMemory(self, b)
        return _TileTotals(self, tiles, height)


class _RealTiles:
    """Strides are in words."""

    def __init__(self, kernel: TileMicroKernel) -> None:
        self.kernel = kernel

    def zero(self, tile: int) -> None:
        _call("tilezero", tile)

    def load(self, tile: int, memory: Memory, start: Index, stride: Index) -> None:
        _call("tileloadd64", tile, _pointer(memory, start), v.index(stride * WORD_BYTES))

    def store(self, tile: int, memory: Memory, start: Index, stride: Index) -> None:
        _call("tilestored64", tile, _pointer(memory, start), v.index(stride * WORD_BYTES))

    def multiply(self, total: int, data: int, weights: int) -> None:
        _call(self.kernel.instruction.name, total, data, weights)


class _TilesInMemory(_RealTiles):
    """Does what each instruction does, so that a machine without AMX can check the kernel around them."""

    def __init__(self, kernel: TileMicroKernel, b: Builder) -> None:
        super().__init__(kernel)
        self.cpu = b.cpu
        self.tiles = [scratch(SIDE * SIDE, kernel.total if i < _DATA else "int32") for i in range(_TILES)]

    def zero(self, tile: int) -> None:
        with loop(0, SIDE) as row:
            self.tiles[tile].store(row * SIDE, v.constant(0, self.kernel.total), Span(SIDE))

    def load(self, tile: int, memory: Memory, start: Index, stride: Index) -> None:
        with loops(self.kernel.shape_of(tile)) as (row, word):
            self.tiles[tile].store(row * SIDE + word, memory.load(start + row * stride + word))

    def store(self, tile: int, memory: Memory, start: Index, stride: Index) -> None:
        with loop(0, SIDE) as row:
            memory.store(start + row * stride, self.tiles[tile].load(row * SIDE, Span(SIDE)), Span(SIDE))

    def multiply(self, total: int, data: int, weights: int) -> None:
        span = Span(SIDE)
        with loops([self.kernel.depth_step, SIDE]) as (k, row):
            word = v.splat(self.tiles[data].load(row * SIDE + k), SIDE)
            operands = word, self.tiles[weights].load(k * SIDE, span), self.tiles[total].load(row * SIDE, span)
            added = dot_products.multiply_add(self.kernel.instruction, self.cpu, *operands)
            self.tiles[total].store(row * SIDE, added, span)


class _TileTotals:
    def __init__(self, kernel: TileMicroKernel, tiles: _RealTiles, height: int) -> None:
        self.kernel = kernel
        self.tiles = tiles
        self.row_tiles = range(-(-height // SIDE))
        self.column_tiles = range(kernel.panel // SIDE)
        self.places = {2 * i + j: (i * kernel.panel + j) * SIDE for i in self.row_tiles for j in self.column_tiles}
        for tile in self.places:
            tiles.zero(tile)

    def load(self, memory: Memory, start: Index) -> None:
        for tile, offset in self.places.items():
            self.tiles.load(tile, memory, start + offset, self.kernel.panel)

    def store(self, memory: Memory, start: Index) -> None:
        for tile, offset in self.places.items():
            self.tiles.store(tile, memory, start + offset, self.kernel.panel)

    def row(self, number: int) -> Iterator[tuple[int, Expr]]:
        raise AssertionError("a tile's rows can be read only from memory")

    def add_products(self, operands: Operands) -> None:
        step = self.kernel.depth_step
        memory, first = operands.rows[0]
        stride = v.bind(operands.rows[1][1] - first) if operands.rows[1:] else 0
        short_rows = scratch(SIDE * SIDE, "int32")
        with loop(0, v.quotient(operands.depth, step)) as number:
            k = v.bind(number * step)
            operands.prefetch(k, step)
            for i in self.row_tiles:
                height = v.bind(operands.height - i * SIDE)
                self._load_rows(_DATA + i, memory, v.bind(first + i * SIDE * stride + k), stride, height, short_rows)
                for j in self.column_tiles:
                    if i == 0:
                        at = operands.weights_start + k * operands.weights_step + j * SIDE
                        self.tiles.load(_WEIGHTS + j, operands.weights, at, operands.weights_step)
                    self.tiles.multiply(2 * i + j, _DATA + i, _WEIGHTS + j)

    def _load_rows(self, tile: int, memory: Memory, start: Index, stride: Index, height: Index, spare: Memory) -> None:
        """A load always reads 16 rows, so fewer are copied first. The totals of the rows below them are not used."""

        def through_a_copy() -> None:
            with loop(0, height) as row:
                spare.store(row * SIDE, memory.load(start + row * stride, Span(SIDE)), Span(SIDE))
            self.tiles.load(tile, spare, 0, SIDE)

        either(v.index(height) >= SIDE, lambda: self.tiles.load(tile, memory, start, stride), through_a_copy)
