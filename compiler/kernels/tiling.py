"""The cost model that sizes a matrix product's register tile and cache blocks from the target's row."""

from __future__ import annotations

import math
from dataclasses import dataclass

from compiler.ir.packing import Packing
from compiler.ir.sizes import Size, estimate
from compiler.kernels.dot_products import SPARE_REGISTERS
from compiler.targets import Cpu

MAX_VECTORS = 4
MIN_FREE_ROWS = 24  # a free count gets whole tiles, however few rows are expected
MIN_COLD_TILES = 16  # large weights come from memory once for each block, which costs more than long rows do
MAX_TOTALS_BYTES = 48 * 1024  # a block's running totals live on the stack
OVERREAD_BYTES = MAX_VECTORS * 64  # an unpacked last panel is loaded whole; every buffer is followed by this much

# A core that the model takes to be typical, per cycle.
MULTIPLY_ADDS, _LOADS, _INSTRUCTIONS, _L2_BYTES = 2, 2, 3.5, 24
_MULTIPLY_ADD_LATENCY = 4


@dataclass(frozen=True)
class Tiling:
    rows: int  # of a register tile
    vectors: int
    lanes: int
    block_tiles: int  # row tiles that pass over a panel before the next panel starts
    depth_lanes: int  # how many steps along the depth one load of a row serves
    chunk_depth: int  # how much of a panel's depth stays in cache while they do

    @property
    def panel(self) -> int:
        return self.vectors * self.lanes


def _step_cycles(rows: int, vectors: int, vector_bytes: int, depth_lanes: int) -> float:
    """One step along the depth, for one tile."""
    products, loads = rows * vectors, rows / depth_lanes + vectors
    limits = (
        products / MULTIPLY_ADDS,
        loads / _LOADS,
        (products + loads + 1) / _INSTRUCTIONS,
        vectors * vector_bytes / _L2_BYTES,
        _MULTIPLY_ADD_LATENCY,
    )
    return max(limits) + 0.1 * loads  # of tiles that reach the same limit, the one that loads least is steadiest


def choose_tiling(
    cpu: Cpu,
    element_bytes: int,
    rows: Size,
    columns: Size,
    depth: Size,
    row_elements: Size,
    packing: Packing | None = None,
) -> Tiling:
    """`row_elements` is how much of the left operand one more row brings into cache."""
    height, width = estimate(rows), estimate(columns)
    height = height if isinstance(rows, int) else max(height, MIN_FREE_ROWS)
    lanes = min(cpu.lanes(element_bytes), 1 << max(2 if packing else 1, (width - 1).bit_length()))
    if packing and cpu.vector_isa == "AVX":  # its integer instructions are half as wide
        lanes = 4

    depth_lanes = cpu.lanes(element_bytes) if cpu.by_lane and estimate(depth) >= cpu.lanes(element_bytes) else 1

    def cycles(tile: tuple[int, int]) -> float:
        tile_rows, vectors = tile
        whole, rest = divmod(height, tile_rows)
        tiles = [(whole, tile_rows), (bool(rest), rest)]
        panel = sum(count * _step_cycles(size, vectors, lanes * element_bytes, depth_lanes) for count, size in tiles)
        return math.ceil(width / (vectors * lanes)) * panel

    spare = max(cpu.spare_registers, SPARE_REGISTERS.get(packing, 0) if packing else 0)
    # Beside the totals, a step needs one register per vector of weights, and one for the broadcast or each row.
    candidates = [
        (tile_rows, vectors)
        for vectors in range(1, MAX_VECTORS + 1)
        for tile_rows in range(1, min(cpu.row_pointers, height) + 1)
        if tile_rows * vectors + vectors + (tile_rows if depth_lanes > 1 else 1) + spare <= cpu.vector_registers
    ]
    tile_rows, vectors = min(candidates, key=cycles)

    panel_bytes = vectors * lanes * element_bytes
    chunk_depth = max(16, cpu.l2_bytes // 8 // panel_bytes)
    left_bytes = tile_rows * estimate(row_elements) * element_bytes
    weights_fit = estimate(depth) * width * element_bytes <= cpu.l2_bytes // 4
    block_tiles = (cpu.l1_bytes // 2 if weights_fit else cpu.l2_bytes // 2) // left_bytes
    if estimate(depth) * width * element_bytes > 4 * cpu.l2_bytes:
        block_tiles = max(block_tiles, MIN_COLD_TILES)
    if not isinstance(depth, int) or depth > chunk_depth:
        block_tiles = min(block_tiles, MAX_TOTALS_BYTES // (tile_rows * panel_bytes))
    return Tiling(tile_rows, vectors, lanes, max(1, block_tiles), depth_lanes, chunk_depth)
