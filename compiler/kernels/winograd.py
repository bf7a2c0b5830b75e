"""The two ends of Winograd's 3x3 convolution, F(side, 3). Between them lies one matrix product for each point.

An image is cut into tiles of side x side outputs, numbered along [batch, down, across]. Transformed, a tile is
(side + 2)^2 points, and tensors are [points, tiles, channels]. F(2, 3) is also done in integers, where it is exact.

    for this task's share of [tiles, chunks of channels]:
        transform each column of the tile, into a buffer on the stack
        transform each row of that, and store
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from compiler.ir.layout import Layout
from compiler.ir.sizes import Shape, Size, ceildiv
from compiler.kernels import vectors as v
from compiler.kernels.builder import Builder, Memory, Span, Tensor, loop, over_spans, scratch, when
from compiler.kernels.formulas import Place, Store
from compiler.kernels.vectors import Expr, Index
from compiler.targets import Cpu

# The points are 0, these with both signs, and infinity. The usual 1 and 2 round about three times worse.
PAIRS = {2: (1.0,), 4: (0.625, 1.5)}
CHUNK = 64  # channels
INTEGER_SCALE = 4  # makes the weights of F(2, 3) whole
STEPS_PER_POINT = 4  # vector operations of either transform


def transform_weights(weights: np.ndarray, side: int) -> np.ndarray:
    """[filters, channels, 3, 3] as [points, channels, filters]."""
    points = np.array([0, *(sign * point for point in PAIRS[side] for sign in (1, -1))])
    gaps = points[:, None] - points + np.eye(len(points))
    rows = np.vstack([np.vander(points, 3, increasing=True) / gaps.prod(axis=1, keepdims=True), [0, 0, 1]])
    both, taps = np.kron(rows, rows), weights.transpose(2, 3, 1, 0).reshape(9, -1).astype(np.float64)
    both *= 1 if weights.dtype.kind == "f" else INTEGER_SCALE
    return np.stack([(row @ taps).astype(weights.dtype) for row in both]).reshape(len(both), *weights.shape[1::-1])


def _sum(factors: Iterable[float], terms: Sequence[Expr]) -> Expr:
    total = None
    for factor, term in sorted(zip(factors, terms, strict=False), key=lambda pair: pair[0] != 1):
        if total is not None and abs(factor) == 1:
            total = v.bind(tirx.Add(total, term) if factor == 1 else tirx.Sub(total, term))
        else:
            scaled = term if factor == 1 else term * v.like(float(factor), term)
            total = scaled if total is None else v.bind(scaled + total)
    return total


def _to_points(side: int, x: list[Expr]) -> list[Expr]:
    """Each point's factors are the coefficients of the polynomial whose roots are the other points."""
    squares = [point**2 for point in PAIRS[side]]
    every = np.poly(squares)[::-1]
    middle = []
    for point in PAIRS[side]:
        others = np.atleast_1d(np.poly([square for square in squares if square != point**2]))[::-1]
        even, odd = _sum(others, x[2::2]), _sum(others, x[1::2])
        middle += [_sum([1, point], [even, odd]), _sum([1, -point], [even, odd])]
    return [_sum(every, x[0::2]), *middle, _sum(every, x[1::2])]


def _from_points(side: int, x: list[Expr]) -> list[Expr]:
    pairs = list(zip(x[1:-1:2], x[2:-1:2], strict=True))
    by_parity = [v.bind(a + b) for a, b in pairs], [v.bind(a - b) for a, b in pairs]
    ends = {0: [x[0]], side - 1: [x[-1]]}
    return [_sum([*(p**i for p in PAIRS[side]), 1], by_parity[i % 2] + ends.get(i, [])) for i in range(side)]


@dataclass(frozen=True)
class Tiles:
    side: int
    grid: Shape  # [batch, down, across]
    first: Size  # the first of those that the points belong to


@dataclass(frozen=True)
class _Chunk:
    tile: Index
    image: Index
    top: Index
    left: Index
    channel: Index
    each: Callable[[Callable[[Index, Span], None]], None]  # calls its argument for each vector of the chunk


@contextmanager
def _chunks(b: Builder, tiles: Tiles, points: Tensor) -> Iterator[_Chunk]:
    channels, width = points.layout.shape[-1], points.shape[-1]
    lanes = b.lanes(v.compute_bytes(points.dtype), channels)
    with b.share([points.shape[1], b.size(ceildiv(channels, CHUNK))]) as (tile, chunk):
        image, down, across = v.unravel(tile + b.size(tiles.first), [b.size(extent) for extent in tiles.grid])
        channel = v.bind(chunk * CHUNK)
        count = CHUNK if channels % CHUNK == 0 else v.bind(v.least(width - channel, CHUNK))
        top, left = v.bind(down * tiles.side), v.bind(across * tiles.side)
        yield _Chunk(tile, image, top, left, channel, lambda body: over_spans(0, count, lanes, body))


@dataclass(frozen=True)
class WinogradInput:
    data: Layout  # [batch, height, width, channels]
    points: Layout
    tiles: Tiles
    before: Shape

    @property
    def tensors(self) -> tuple[Layout, ...]:
        return self.data, Layout.dense(self.data.dtype, (CHUNK,)), self.points  # padding reads the zeros between them

    def work(self, cpu: Cpu) -> Size:
        points, tiles, channels = self.points.shape
        return points * tiles * ceildiv(channels, cpu.lanes(4)) * STEPS_PER_POINT

    def emit(self, b: Builder, tensors: list[Tensor]) -> None:
        (data, zeros, points), side, size = tensors, self.tiles.side, self.tiles.side + 2
        half = scratch(size * size * CHUNK, points.dtype)
        with _chunks(b, self.tiles, points) as chunk:
            top, left = chunk.top - b.size(self.before[0]), chunk.left - b.size(self.before[1])
            rows_inside = [v.bind(v.within(top + i, data.shape[1])) for i in range(size)]
            with loop(0, size) as j:
                inside = v.bind(v.within(left + j, data.shape[2]))
                start = v.bind(data.offset([chunk.image, top, left + j, chunk.channel]))
                addresses = (
                    tirx.Select(tirx.And(row, inside), data.address(start + i * data.strides[1]), zeros.address(0))
                    for i, row in enumerate(rows_inside)
                )
                sources = [Memory.at(address, data.dtype) for address in addresses]

                def column(at: Index, span: Span) -> None:
                    for i, x in enumerate(_to_points(side, [source.load(at, span) for source in sources])):
                        half.store((i * size + j) * CHUNK + at, x, Span(span.lanes))

                chunk.each(column)
            with loop(0, size) as i:

                def row(at: Index, span: Span) -> None:
                    loaded = [half.load((i * size + j) * CHUNK + at, Span(span.lanes)) for j in range(size)]
                    for j, x in enumerate(_to_points(side, loaded)):
                        points.store(points.offset([i * size + j, chunk.tile, chunk.channel + at]), x, span)

                chunk.each(row)


@dataclass(frozen=True)
class WinogradOutput:
    points: Layout
    store: Store  # [batch, height, width, filters]
    tiles: Tiles

    @property
    def tensors(self) -> tuple[Layout, ...]:
        return self.points, *self.store.tensors

    def work(self, cpu: Cpu) -> Size:
        points, tiles, channels = self.points.shape
        per_vector = points * STEPS_PER_POINT + self.tiles.side**2 * self.store.value.cost()
        return tiles * ceildiv(channels, cpu.lanes(4)) * per_vector

    def emit(self, b: Builder, tensors: list[Tensor]) -> None:
        points, side, size = tensors[0], self.tiles.side, self.tiles.side + 2
        _, height, width, _ = tensors[-1].shape
        half = scratch(side * size * CHUNK, points.dtype)
        with _chunks(b, self.tiles, points) as chunk:
            with loop(0, size) as j:

                def column(at: Index, span: Span) -> None:
                    start = v.bind(points.offset([j, chunk.tile, chunk.channel + at]))
                    loaded = [points.load(start + i * size * points.strides[0], span) for i in range(size)]
                    for i, x in enumerate(_from_points(side, [v.splat(x, span.lanes) for x in loaded])):
                        half.store((i * size + j) * CHUNK + at, x, Span(span.lanes))

                chunk.each(column)
            with loop(0, v.bind(v.least(height - chunk.top, side))) as i:

                def row(at: Index, span: Span) -> None:
                    loaded = [half.load((i * size + j) * CHUNK + at, Span(span.lanes)) for j in range(size)]
                    for j, x in enumerate(_from_points(side, loaded)):
                        whole = j == 0 or self.store.output.shape[2] % side == 0
                        with when(True if whole else v.index(chunk.left + j) < width):
                            position = [chunk.image, chunk.top + i, chunk.left + j, chunk.channel + at]
                            total = x >> v.like(INTEGER_SCALE.bit_length() - 1, x) if points.dtype == "int32" else x
                            self.store.emit(b, tensors, Place(position, span), total)

                chunk.each(row)
