"""The transforms before and after the products.

for this task's share of [tiles, chunks of channels]:
    transform each column of the tile, into a buffer on the stack
    transform each row of that, and store
"""

from __future__ import annotations

from dataclasses import dataclass

from compiler.ir.layout import Layout
from compiler.ir.sizes import Size, ceildiv
from compiler.kernels import vectors as v
from compiler.kernels.builder import Builder, Memory, Span, Tensor, either, loop, loops, scratch, when
from compiler.kernels.formulas import Place, Store
from compiler.kernels.vectors import Index
from compiler.kernels.winograd.outliers import DirectRoute, Meter
from compiler.kernels.winograd.tiles import CHUNK, Chunk, Patch, Tiles, chunks
from compiler.kernels.winograd.transforms import INTEGER_SCALE, STEPS_PER_POINT, from_points, to_points
from compiler.targets import Cpu

_INTEGER_SHIFT = (INTEGER_SCALE**2).bit_length() - 1


@dataclass(frozen=True)
class WinogradInput:
    data: Layout  # [batch, height, width, channels]
    points: Layout
    tiles: Tiles
    metering: tuple[Layout, ...]  # for floats: the channels' gains, and the energies that it also writes

    @property
    def tensors(self) -> tuple[Layout, ...]:
        zeros = Layout.dense(self.data.dtype, self.data.shape[-1:])
        return self.data, zeros, *self.metering, self.points

    def work(self, cpu: Cpu) -> Size:
        points, tiles, channels = self.points.shape
        return points * tiles * ceildiv(channels, cpu.lanes(4)) * STEPS_PER_POINT

    def emit(self, b: Builder, tensors: list[Tensor]) -> None:
        data, zeros, *metering, points = tensors
        side, size = self.tiles.side, self.tiles.side + 2
        half = scratch(size * size * CHUNK, points.dtype)
        with chunks(b, self.tiles, points) as chunk:
            patch = Patch(b, self.tiles, chunk, data, zeros)
            meter = Meter(chunk, metering[0]) if metering else None
            with loop(0, size) as j:
                sources = [patch.pixel(i, j, chunk.channel) for i in range(size)]

                def column(at: Index, span: Span) -> None:
                    loaded = [source.load(at, span) for source in sources]
                    for i, x in enumerate(to_points(side, loaded)):
                        half.store((i * size + j) * CHUNK + at, x, Span(span.lanes))
                    if meter:
                        meter.add(loaded, at, span)

                chunk.each(column)
            if meter:
                meter.finish(b, self.tiles, patch, metering[1])
            with loop(0, size) as i:

                def row(at: Index, span: Span) -> None:
                    loaded = [half.load((i * size + j) * CHUNK + at, Span(span.lanes)) for j in range(size)]
                    for j, x in enumerate(to_points(side, loaded)):
                        points.store(points.offset([i * size + j, chunk.tile, chunk.channel + at]), x, span)

                chunk.each(row)


@dataclass(frozen=True)
class WinogradOutput:
    points: Layout
    store: Store  # [batch, height, width, filters]
    tiles: Tiles
    direct: DirectRoute | None  # for floats

    @property
    def tensors(self) -> tuple[Layout, ...]:
        return self.points, *(self.direct.tensors if self.direct else ()), *self.store.tensors

    def work(self, cpu: Cpu) -> Size:
        points, tiles, channels = self.points.shape
        per_vector = points * STEPS_PER_POINT + self.tiles.side**2 * self.store.value.cost()
        return tiles * ceildiv(channels, cpu.lanes(4)) * per_vector

    def emit(self, b: Builder, tensors: list[Tensor]) -> None:
        half = scratch(self.tiles.side * (self.tiles.side + 2) * CHUNK, self.points.dtype)
        with chunks(b, self.tiles, tensors[0]) as chunk:
            if direct := self.direct:
                either(
                    direct.is_even(tensors[1:], chunk),
                    lambda: self._transform(b, tensors, chunk, half),
                    lambda: self._convolve(b, tensors, chunk, half, direct),
                )
            else:
                self._transform(b, tensors, chunk, half)

    def _transform(self, b: Builder, tensors: list[Tensor], chunk: Chunk, half: Memory) -> None:
        points, side, size = tensors[0], self.tiles.side, self.tiles.side + 2
        _, height, width, _ = tensors[-1].shape
        with loop(0, size) as j:

            def column(at: Index, span: Span) -> None:
                start = v.bind(points.offset([j, chunk.tile, chunk.channel + at]))
                loaded = [points.load(start + i * size * points.strides[0], span) for i in range(size)]
                for i, x in enumerate(from_points(side, [v.splat(x, span.lanes) for x in loaded])):
                    half.store((i * size + j) * CHUNK + at, x, Span(span.lanes))

            chunk.each(column)
        with loop(0, v.bind(v.least(height - chunk.top, side))) as i:

            def row(at: Index, span: Span) -> None:
                loaded = [half.load((i * size + j) * CHUNK + at, Span(span.lanes)) for j in range(size)]
                for j, x in enumerate(from_points(side, loaded)):
                    whole = j == 0 or self.store.output.shape[2] % side == 0
                    with when(True if whole else v.index(chunk.left + j) < width):
                        position = [chunk.image, chunk.top + i, chunk.left + j, chunk.channel + at]
                        total = x >> v.like(_INTEGER_SHIFT, x) if points.dtype == "int32" else x
                        self.store.emit(b, tensors, Place(position, span), total)

            chunk.each(row)

    def _convolve(self, b: Builder, tensors: list[Tensor], chunk: Chunk, outputs: Memory, direct: DirectRoute) -> None:
        side = self.tiles.side
        _, height, width, _ = tensors[-1].shape
        direct.convolve(b, tensors[1:], self.tiles, chunk, outputs)
        with loops([b.hidden(v.least(room, side)) for room in (height - chunk.top, width - chunk.left)]) as (i, j):

            def pixel(at: Index, span: Span) -> None:
                total = outputs.load((i * side + j) * CHUNK + at, Span(span.lanes))
                position = [chunk.image, chunk.top + i, chunk.left + j, chunk.channel + at]
                self.store.emit(b, tensors, Place(position, span), total)

            chunk.each(pixel)
