"""Finds a tile's rows in a product's left operand. For a convolution, a row is what one pixel's window covers."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING

from tvm import tirx

from compiler.ir.layout import merge_axes
from compiler.kernels import vectors as v
from compiler.kernels.builder import Builder, Memory, Tensor
from compiler.kernels.gemm.blocking import Segment, Tile
from compiler.kernels.vectors import Index

if TYPE_CHECKING:
    from compiler.kernels.gemm.product import Product


@dataclass(frozen=True)
class Origin:
    offset: Index  # of the row in the left operand
    corner: list[Index]  # of its window, which may lie in the padding


class Rows:
    def __init__(self, kernel: Product, b: Builder, left: Tensor, zeros: Tensor | None) -> None:
        self.kernel = kernel
        self.b = b
        self.left = left
        self.zeros = zeros

    def origins(self, tile: Tile, rows: list[Index]) -> list[Origin]:
        """`rows` are counted from the tile's first."""
        window = self.kernel.window
        if not self.kernel.by_lines or not window:
            return [self._origin(tile, tile.first_row + row) for row in rows]
        first = self._origin(tile, tile.first_row)
        *corner, last = first.corner
        steps = [row * window.strides[-1] for row in rows]
        return [Origin(v.bind(first.offset + step * self.left.strides[-2]), [*corner, last + step]) for step in steps]

    def _origin(self, tile: Tile, row: Index) -> Origin:
        window = self.kernel.window
        size = self.b.size
        if window is None:
            rank = self.kernel.batch_rank
            (flat,) = merge_axes([self.kernel.left], rank, len(self.left.shape) - 1)
            position = v.unravel(row, list(map(size, flat.shape[rank:-1])))
            offset = sum(at * size(step) for at, step in zip(position, flat.strides[rank:-1], strict=True))
            return Origin(v.bind(self.left.offset(tile.batch) + offset), [])
        image, *pixel = v.unravel(row, list(map(size, self.kernel.pixels)))
        axes = zip(pixel, window.strides, map(size, window.before), strict=True)
        corner = [v.bind(at * step - pad) for at, step, pad in axes]
        return Origin(v.bind(self.left.offset([*tile.batch, image, *corner])), corner)

    def sources(self, origins: list[Origin], segment: Segment) -> list[tuple[Memory, Index]]:
        """Where each row's part of the segment starts: in the left operand, or in zeros where the tap is padding."""
        window = self.kernel.window
        leading = self.kernel.batch_rank + 1
        steps = [at * step for at, step in zip(segment.tap, window.dilations if window else (), strict=True)]
        shift = v.bind(self.left.offset([0] * leading + steps) + segment.begin * self.left.strides[-1])

        def source(origin: Origin) -> tuple[Memory, Index]:
            if not self.zeros:
                return self.left, v.bind(origin.offset + shift)
            axes = zip(origin.corner, steps, self.left.shape[leading:-1], strict=True)
            inside = reduce(tirx.And, [v.within(at + step, extent) for at, step, extent in axes])
            address = tirx.Select(inside, self.left.address(origin.offset + shift), self.zeros.address(0))
            return Memory.at(address, self.left.dtype), 0

        return list(map(source, origins))
