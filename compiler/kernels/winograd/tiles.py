"""Shares out an image's tiles, each in chunks of channels."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx

from compiler.ir.sizes import Shape, Size, ceildiv
from compiler.kernels import vectors as v
from compiler.kernels.builder import Builder, Memory, Span, Tensor, over_spans
from compiler.kernels.vectors import Index

CHUNK = 64  # channels


@dataclass(frozen=True)
class Tiles:
    side: int
    outputs: Shape  # [batch, height, width]
    before: Shape  # the padding
    first: Size = 0  # the first of the tiles that the points belong to

    @property
    def grid(self) -> Shape:
        batch, height, width = self.outputs
        return batch, ceildiv(height, self.side), ceildiv(width, self.side)


@dataclass(frozen=True)
class Chunk:
    tile: Index
    number: Index  # among the tile's chunks
    image: Index
    top: Index  # of the tile's outputs
    left: Index
    channel: Index
    count: Index
    lanes: int

    def each(self, body: Callable[[Index, Span], None]) -> None:
        """Calls `body` for each vector of the chunk."""
        over_spans(0, self.count, self.lanes, body)


@contextmanager
def chunks(b: Builder, tiles: Tiles, points: Tensor) -> Iterator[Chunk]:
    channels, width = points.layout.shape[-1], points.shape[-1]
    lanes = b.lanes(v.compute_bytes(points.dtype), channels)
    with b.share([points.shape[1], b.size(ceildiv(channels, CHUNK))]) as (tile, number):
        image, down, across = v.unravel(tile + b.size(tiles.first), [b.size(extent) for extent in tiles.grid])
        channel = v.bind(number * CHUNK)
        count = CHUNK if channels % CHUNK == 0 else v.bind(v.least(width - channel, CHUNK))
        top, left = v.bind(down * tiles.side), v.bind(across * tiles.side)
        yield Chunk(tile, number, image, top, left, channel, count, lanes)


class Patch:
    """The pixels that a tile reads. Those in the padding are `zeros`."""

    def __init__(self, b: Builder, tiles: Tiles, chunk: Chunk, data: Tensor, zeros: Tensor) -> None:
        self.data = data
        self.zeros = zeros
        self.image = chunk.image
        self.top = v.bind(chunk.top - b.size(tiles.before[0]))
        self.left = v.bind(chunk.left - b.size(tiles.before[1]))

    def pixel(self, row: Index, column: Index, channel: Index = 0) -> Memory:
        row, column = self.top + row, self.left + column
        inside = tirx.And(v.within(row, self.data.shape[1]), v.within(column, self.data.shape[2]))
        address = self.data.address(self.data.offset([self.image, row, column, channel]))
        return Memory.at(tirx.Select(inside, address, self.zeros.address(0)), self.data.dtype)
