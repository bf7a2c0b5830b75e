"""Applies a product's epilogue to a finished tile, and stores the result."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from tvm import tirx

from compiler.ir.sizes import estimate
from compiler.kernels import vectors as v
from compiler.kernels.builder import CACHE_LINE, Builder, Memory, Span, Tensor, loop, over_spans
from compiler.kernels.formulas import Place
from compiler.kernels.gemm.blocking import Tile
from compiler.kernels.gemm.micro_kernels import Totals
from compiler.kernels.vectors import Index

if TYPE_CHECKING:
    from compiler.kernels.gemm.product import Product


def _powers_of_two(width: int) -> list[tuple[int, Span]]:
    """Covers a panel with one or two vectors, each with its first column.

    LLVM turns a wide vector into several whose steps alternate, which hides the latency of a long epilogue.
    """
    widest = 1 << (width.bit_length() - 1)
    rest = [(widest, Span(width - widest))] if width > widest else []
    return [(0, Span(widest)), *rest]


class Output:
    def __init__(self, kernel: Product, b: Builder, tensors: list[Tensor]) -> None:
        self.kernel = kernel
        self.b = b
        self.tensors = tensors
        self.micro_kernel = kernel.tiling.micro_kernel
        columns = kernel.store.output.shape[-1]
        self.whole_panels = columns % self.micro_kernel.panel == 0
        self.has_whole_panels = self.whole_panels or estimate(columns) > self.micro_kernel.panel

    def fills_panel(self, tile: Tile) -> v.Expr:
        if self.whole_panels:
            return tirx.const(True)
        return v.index((tile.panel + 1) * self.micro_kernel.panel) <= self.tensors[-1].shape[-1]

    def store_from_registers(self, tile: Tile, totals: Totals) -> None:
        """For a tile of full height and width."""
        for row in range(self.micro_kernel.rows):
            *position, first = self._row_start(tile, row)
            for column, total in totals.row(row):
                place = Place([*position, first + column], Span(self.micro_kernel.lanes))
                self.kernel.store.emit(self.b, self.tensors, place, total)

    def store_from_memory(self, tile: Tile, totals: Memory, start: Index) -> None:
        panel = self.micro_kernel.panel
        with loop(0, tile.height) as row:
            *position, first = self._row_start(tile, row)

            def store_vector(column: Index, span: Span) -> None:
                total = totals.load(start + row * panel + column, Span(span.lanes))
                self.kernel.store.emit(self.b, self.tensors, Place([*position, first + column], span), total)

            if self.whole_panels:
                for column, span in _powers_of_two(panel):
                    store_vector(column, span)
            else:
                columns_left = self.tensors[-1].shape[-1] - first
                over_spans(0, v.least(columns_left, panel), self.micro_kernel.lanes, store_vector)

    def _row_start(self, tile: Tile, row: Index) -> list[Index]:
        """The position in the output at which a row of the tile starts."""
        row_extents = self.tensors[-1].shape[self.kernel.batch_rank : -1]
        *outer, last = (*tile.batch, *v.unravel(tile.first_row + row, row_extents))
        first_column = v.bind(tile.panel * self.micro_kernel.panel)
        self._prefetch([*outer, last + self.micro_kernel.rows, first_column])
        return [*outer, last, first_column]

    def _prefetch(self, position: list[Index]) -> None:
        """Fetches the next tile's part of the output and of any residual. The hardware misses such short pieces."""
        store = self.kernel.store
        count = len(store.tensors) if store.value.formula.is_pointwise() else 1
        for tensor in self.tensors[-count:]:
            if tensor.layout.strides[-1] == 1 and tensor.layout.strides[-2] != 0:
                for column in range(0, self.micro_kernel.panel, CACHE_LINE // np.dtype(tensor.dtype).itemsize):
                    tensor.prefetch(tensor.offset(position) + column, level=1)
