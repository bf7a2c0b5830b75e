"""Gives the micro-kernel a chunk of the right operand's panel: where it lies, or widened into scratch memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

from compiler.ir import sizes
from compiler.kernels import vectors as v
from compiler.kernels.builder import CACHE_LINE, Builder, Memory, Tensor, scratch
from compiler.kernels.gemm.blocking import DepthChunks, RowBlocks, Tile
from compiler.kernels.gemm.tiling import Tiling
from compiler.kernels.gemm.widening import NarrowPanels, Widener
from compiler.kernels.vectors import Index


class PlainWeights:
    """Panels that the micro-kernel reads where they lie."""

    def __init__(self, b: Builder, tensor: Tensor, rows: RowBlocks, depth: DepthChunks) -> None:
        self.memory: Memory = tensor
        self.step = tensor.strides[-2]
        self._tensor = tensor
        self._l2_bytes = b.cpu.l2_bytes
        self._chunk_depth = depth.chunk_segments * depth.piece
        self._tiles = sizes.estimate(rows.block_tiles)

    def start_chunk(self, panel: Sequence[Index], chunk: Index) -> None:
        pass

    def offset(self, tile: Tile, depth: Index) -> Index:
        return v.bind(self._tensor.offset([*tile.batch, tile.panel, depth]))

    def prefetch(self, tile: Tile, step: Index, steps: int) -> None:
        """Large packed weights come from memory, so the tiles that pass over one chunk share fetching the next."""
        layout = self._tensor.layout
        depth = self._chunk_depth
        width = sizes.estimate(layout.shape[-1])
        element_bytes = v.compute_bytes(layout.dtype)
        stored = sizes.product(
            extent for extent, stride in zip(layout.shape, layout.strides, strict=True) if stride != 0
        )
        large = sizes.estimate(stored) * element_bytes > self._l2_bytes // 4
        if not (large and layout.strides[-2] == width and isinstance(depth, int) and self._tiles > 1):
            return
        next_chunk = v.least((tile.chunk + 1) * depth, self._tensor.shape[-2])
        ahead = self._tensor.offset([*tile.batch, tile.panel, next_chunk])
        share = math.ceil(width / self._tiles)
        for offset in range(0, share * steps, CACHE_LINE // element_bytes):
            self._tensor.prefetch(ahead + (tile.slot * depth + step) * share + offset, level=2)


class WidenedWeights:
    """Narrow panels of a matrix. Each chunk is widened once for all the tiles of a block."""

    def __init__(self, panels: NarrowPanels, tensors: list[Tensor], tiling: Tiling, depth: DepthChunks) -> None:
        self._widener = Widener(panels, tensors)
        self._depth = sizes.estimate(depth.run)
        self._chunk_depth = sizes.estimate(depth.chunk_segments * depth.piece)
        self._margin = panels.per_element - 1  # rows on either side that share a byte with the chunk's own
        self.step = tiling.panel
        self.memory = scratch((self._chunk_depth + 2 * self._margin) * self.step, tiling.micro_kernel.total)

    def _row_zero(self, chunk: Index) -> Index:
        return (self._margin - chunk * self._chunk_depth) * self.step

    def start_chunk(self, panel: Sequence[Index], chunk: Index) -> None:
        start = v.bind(chunk * self._chunk_depth)
        stop = v.bind(v.least(start + self._chunk_depth, self._depth))
        self._widener.widen(panel, start, stop, self.memory, v.bind(self._row_zero(chunk)))

    def offset(self, tile: Tile, depth: Index) -> Index:
        return v.bind(self._row_zero(tile.chunk) + depth * self.step)

    def prefetch(self, tile: Tile, step: Index, steps: int) -> None:
        pass
