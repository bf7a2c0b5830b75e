"""Finds the tiles that Winograd's method would spoil, and convolves those directly.

The transforms mix a tile's pixels, so every output gets the rounding error of the largest pixel, and any NaN. That is
harmless unless an output's own window is far quieter than its tile, as beside a no-data value. A pixel's energy is the
sum of its squared channels, each weighed by its gain. Each 2x2 block of outputs has a witness, a pixel that lies in all
four windows. A tile is uneven if its energy dwarfs that of a witness, or is not finite.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from tvm import tirx

from compiler.ir.layout import Layout
from compiler.kernels import vectors as v
from compiler.kernels.builder import Builder, Memory, Registers, Span, Tensor, loop, loops
from compiler.kernels.vectors import Expr, Index
from compiler.kernels.winograd.tiles import CHUNK, Chunk, Patch, Tiles

MAX_RATIO = 2.0**17  # of a tile's energy to a witness's: an outlier of about 360 times a pixel's length
TOTAL, QUIETEST = range(2)  # the energies that are kept for each chunk of a tile
_DIRECT_ROWS = 2  # of outputs at a time, whose sums fit the registers of every CPU


def channel_gains(weights: np.ndarray) -> np.ndarray:
    """How much each channel of [filters, channels, 3, 3] counts, with all filters on one scale."""
    squares = np.einsum("fcij,fcij->fc", weights, weights, dtype=np.float64)
    lengths = squares.sum(axis=1, keepdims=True)
    return (squares / np.where(lengths > 0, lengths, 1)).mean(axis=0).astype(np.float32)


class Meter:
    """Adds up the energy of a chunk of a tile, while the input transform has its pixels in registers."""

    def __init__(self, chunk: Chunk, gains: Tensor) -> None:
        self.chunk = chunk
        self.gains = gains
        self._total = Registers([v.constant(0, "float32", chunk.lanes)])

    def _energy(self, pixels: Sequence[Expr], at: Index, span: Span) -> Expr:
        squares = reduce(tirx.Add, (x * x for x in pixels))
        return squares * self.gains.load(self.chunk.channel + at, span)

    def add(self, pixels: Sequence[Expr], at: Index, span: Span) -> None:
        self._total[0] = self._energy(pixels, at, span) + self._total[0]

    def _witnesses(self, b: Builder, tiles: Tiles, patch: Patch) -> list[Memory]:
        """Each is the centre of its block's first output. A block beyond the image takes an earlier block's."""
        centres = []
        for start, extent in zip((self.chunk.top, self.chunk.left), tiles.outputs[1:], strict=True):
            last = v.bind(b.size(extent) - 1 - start)
            centres.append([1, *(v.bind(v.least(block, last) + 1) for block in range(2, tiles.side, 2))])
        return [patch.pixel(row, column, self.chunk.channel) for row, column in itertools.product(*centres)]

    def finish(self, b: Builder, tiles: Tiles, patch: Patch, energies: Tensor) -> None:
        witnesses = self._witnesses(b, tiles, patch)
        sums = Registers([v.constant(0, "float32", self.chunk.lanes)] * len(witnesses))

        def listen(at: Index, span: Span) -> None:
            for number, witness in enumerate(witnesses):
                sums[number] = self._energy([witness.load(at, span)], at, span) + sums[number]

        self.chunk.each(listen)
        quietest = reduce(tirx.Min, (v.across_lanes(tirx.Add, sums[number]) for number in range(len(witnesses))))
        start = v.bind(energies.offset([self.chunk.tile, self.chunk.number]))
        energies.store(start + TOTAL, v.across_lanes(tirx.Add, self._total[0]))
        energies.store(start + QUIETEST, quietest)


@dataclass(frozen=True)
class DirectRoute:
    """What the output transform needs in order to do without the points."""

    energies: Layout  # [tiles, chunks of channels, 2]
    data: Layout  # [batch, height, width, channels]
    taps: Layout  # [panels, 3, 3, channels, panel]

    @property
    def tensors(self) -> tuple[Layout, ...]:
        return self.energies, self.data, Layout.dense("float32", self.data.shape[-1:]), self.taps  # with zeros

    def is_even(self, tensors: Sequence[Tensor], chunk: Chunk) -> Expr:
        energies = tensors[0]
        excess = Registers([v.constant(0, "float32")])
        with loop(0, energies.shape[1]) as number:
            start = v.bind(energies.offset([chunk.tile, number]))
            total, quietest = energies.load(start + TOTAL), energies.load(start + QUIETEST)
            excess[0] = excess[0] + (total * v.like(1 / MAX_RATIO, total) - quietest)
        return excess[0] <= v.constant(0, "float32")  # false for NaN, and so for infinity less infinity

    def convolve(self, b: Builder, tensors: Sequence[Tensor], tiles: Tiles, chunk: Chunk, outputs: Memory) -> None:
        """Fills `outputs`, which is [side, side, CHUNK]."""
        _, data, zeros, taps = tensors[: len(self.tensors)]
        patch, panel = Patch(b, tiles, chunk, data, zeros), taps.shape[-1]
        span = Span(math.gcd(chunk.lanes, panel))  # so that no vector straddles two panels
        places = list(itertools.product(range(_DIRECT_ROWS), range(tiles.side)))
        vectors = v.quotient(chunk.count + span.lanes - 1, span.lanes)
        with loops([vectors, tiles.side // _DIRECT_ROWS]) as (vector, band):
            number, column = v.unravel(chunk.channel + vector * span.lanes, [taps.shape[0], panel])
            top = v.bind(band * _DIRECT_ROWS)
            sums = Registers([v.constant(0, "float32", span.lanes)] * len(places))
            with loops([b.hidden(3), b.hidden(3)]) as (down, across):
                pixels = [patch.pixel(top + down + i, across + j) for i, j in places]
                with loop(0, b.hidden(data.shape[-1])) as channel:
                    weights = taps.load(taps.offset([number, down, across, channel, column]), span)
                    for k, pixel in enumerate(pixels):
                        sums[k] = v.splat(pixel.load(channel), span.lanes) * weights + sums[k]
            for k, (i, j) in enumerate(places):
                outputs.store(((top + i) * tiles.side + j) * CHUNK + vector * span.lanes, sums[k], span)
