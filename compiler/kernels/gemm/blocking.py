"""Cuts a product's rows into tiles and blocks, and its depth into segments and chunks."""

from __future__ import annotations

from dataclasses import dataclass

from compiler.ir import sizes
from compiler.ir.sizes import Size, ceildiv
from compiler.kernels.gemm.tiling import Tiling
from compiler.kernels.vectors import Index


@dataclass(frozen=True)
class RowBlocks:
    """Rows form lines, which no tile crosses. Tiles form blocks, which pass over a panel of weights together."""

    line: Size  # in rows
    line_tiles: Size
    tiles: Size
    blocks: Size
    block_tiles: Size

    @staticmethod
    def of(lines: Size, line: Size, tiling: Tiling) -> RowBlocks:
        line_tiles = ceildiv(line, tiling.rows)
        tiles = lines * line_tiles
        blocks = ceildiv(tiles, tiling.block_tiles)
        evened_out = ceildiv(tiles, sizes.maximum(blocks, 1))
        return RowBlocks(line, line_tiles, tiles, blocks, evened_out)


@dataclass(frozen=True)
class DepthChunks:
    """Each tap of the window gives a run of channels, and a long run is cut into pieces. Those are the segments.

    A chunk is as many segments as stay in cache together.
    """

    run: Size
    pieces: Size  # in a run
    piece: Size  # its length, apart from a run's last
    segments: Size
    chunks: Size
    chunk_segments: Size

    @staticmethod
    def of(taps: int, run: Size, tiling: Tiling) -> DepthChunks:
        pieces = sizes.maximum(ceildiv(run, tiling.chunk_depth), 1)
        step = tiling.micro_kernel.depth_step
        piece = ceildiv(run, pieces * step) * step
        segments = pieces * taps
        fitting = tiling.chunk_depth // max(1, piece) if isinstance(piece, int) else 1
        chunks = ceildiv(segments, fitting)
        return DepthChunks(run, pieces, piece, segments, chunks, ceildiv(segments, chunks))


@dataclass(frozen=True)
class Tile:
    """The place in the loop nest at which the micro-kernel runs."""

    batch: list[Index]
    panel: Index
    chunk: Index
    first_row: Index
    height: Index
    slot: Index  # its number within the block


@dataclass(frozen=True)
class Segment:
    tap: list[Index]  # its position in the window
    begin: Index  # within the tap's run
    depth: Index  # where it starts in the weights
    passed: Index  # about how much of the chunk's depth comes before it
