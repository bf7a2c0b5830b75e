"""The cost model that chooses a matrix product's micro-kernel and cache blocks from the target's row."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from compiler.ir.sizes import Size, estimate
from compiler.kernels.gemm.amx import TileMicroKernel
from compiler.kernels.gemm.arm import BlockMicroKernel, PairMicroKernel
from compiler.kernels.gemm.micro_kernels import MicroKernel, VectorMicroKernel
from compiler.targets import Cpu
from compiler.targets.instructions import TILE_SIDE, Cost, DotProduct, Form, tile_depth

MAX_VECTORS = 4
MIN_FREE_ROWS = 24  # a free count gets whole tiles, however few rows are expected
MIN_COLD_TILES = 16  # large weights come from memory once for each block, which costs more than long rows do
MAX_TOTALS_BYTES = 48 * 1024  # a block's running totals live on the stack
MAX_WIDENED_BYTES = 16 * 1024  # and so does the chunk of narrow weights that was last widened
OVERREAD_BYTES = MAX_VECTORS * 64  # an unpacked last panel is loaded whole; every buffer is followed by this much

# What a typical core does in a cycle.
_LOADS = 2
_INSTRUCTIONS = 3.5
_L2_BYTES = 24


@dataclass(frozen=True)
class Problem:
    """A product of [rows, depth] and [depth, columns]. With an `instruction`, the depth counts 32-bit words."""

    rows: Size
    columns: Size
    depth: Size
    total: str  # the type that it sums in
    instruction: DotProduct | None = None
    row_elements: Size | None = None  # how much one more row brings into cache, where windows overlap
    panel: int = 0  # the width of the weights' panels, where that is settled already

    @property
    def element_bytes(self) -> int:
        return np.dtype(self.total).itemsize

    @property
    def weight_bytes(self) -> int:
        return estimate(self.depth) * estimate(self.columns) * self.element_bytes

    def weights_stay_in_cache(self, cpu: Cpu) -> bool:
        return self.weight_bytes <= cpu.l2_bytes // 4


@dataclass(frozen=True)
class Tiling:
    micro_kernel: MicroKernel
    block_tiles: int  # row tiles that pass over a panel before the next panel starts
    chunk_depth: int  # how much of a panel's depth stays in cache while they do

    @property
    def rows(self) -> int:
        return self.micro_kernel.rows

    @property
    def panel(self) -> int:
        return self.micro_kernel.panel


def _step_cycles(kernel: VectorMicroKernel, rows: int, cost: Cost) -> float:
    """The cycles of one step along the depth, for a tile of so many rows."""
    products = rows * kernel.vectors
    loads = rows / kernel.depth_lanes + kernel.vectors
    limits = (
        products * cost.cycles,
        loads / _LOADS,
        (products + loads + 1) / _INSTRUCTIONS,
        kernel.panel * np.dtype(kernel.total).itemsize / _L2_BYTES,
        cost.latency,
    )
    return max(limits) + 0.1 * loads  # of tiles that reach the same limit, the one that loads least is steadiest


def _lanes(cpu: Cpu, problem: Problem) -> int:
    if problem.instruction and cpu.vector_isa == "AVX":  # its integer instructions are half as wide
        return 4
    fewest = 4 if problem.instruction else 2
    covering = 1 << (estimate(problem.columns) - 1).bit_length()
    return min(cpu.lanes(problem.element_bytes), max(fewest, covering))


def _tile_kernel(cpu: Cpu, problem: Problem, instruction: DotProduct) -> MicroKernel:
    panel = TILE_SIDE * (2 if estimate(problem.columns) > TILE_SIDE else 1)
    return TileMicroKernel(panel, tile_depth(estimate(problem.depth)), cpu.lanes(4), problem.total, instruction)


def _block_kernel(cpu: Cpu, problem: Problem, instruction: DotProduct) -> MicroKernel:
    """Joining two rows takes a turn from the multiplications, so the tile is wide."""
    panel = min(16, math.ceil(estimate(problem.columns) / 4) * 4)
    return BlockMicroKernel(6, panel, problem.total, instruction)


def _pair_kernel(cpu: Cpu, problem: Problem, instruction: DotProduct) -> MicroKernel:
    """Each vector of totals takes two half-registers of weights, and a step keeps a few 16-bit sums in flight."""
    vectors = min(cpu.vector_registers // 8, math.ceil(estimate(problem.columns) / 4))
    return PairMicroKernel(3, vectors, 4, 1, problem.total, instruction)


_KERNELS_BY_FORM = {Form.TILES: _tile_kernel, Form.BLOCKS: _block_kernel, Form.PAIRS: _pair_kernel}


def choose_micro_kernel(cpu: Cpu, problem: Problem) -> MicroKernel:
    if problem.instruction and problem.instruction.form in _KERNELS_BY_FORM:
        return _KERNELS_BY_FORM[problem.instruction.form](cpu, problem, problem.instruction)
    return _vector_kernel(cpu, problem)


def _vector_kernel(cpu: Cpu, problem: Problem) -> MicroKernel:
    """The register tile that covers the whole product in the fewest cycles."""
    height = estimate(problem.rows)
    if not isinstance(problem.rows, int):
        height = max(height, MIN_FREE_ROWS)
    cost = problem.instruction.cost if problem.instruction else cpu.multiply_add
    lanes = _lanes(cpu, problem)
    widest = cpu.lanes(problem.element_bytes)
    depth_lanes = widest if cpu.by_lane and estimate(problem.depth) >= widest else 1

    def fits(kernel: VectorMicroKernel) -> bool:
        """Beside the totals, a step needs a register for each vector of weights, and one for the data or each row."""
        data = kernel.rows if depth_lanes > 1 else 1
        spare = max(cpu.spare_registers, cost.spare_registers)
        return (kernel.rows + 1) * kernel.vectors + data + spare <= cpu.vector_registers

    def cycles(kernel: VectorMicroKernel) -> float:
        whole, rest = divmod(height, kernel.rows)
        per_panel = whole * _step_cycles(kernel, kernel.rows, cost) + bool(rest) * _step_cycles(kernel, rest, cost)
        return math.ceil(estimate(problem.columns) / kernel.panel) * per_panel

    candidates = (
        VectorMicroKernel(rows, vectors, lanes, depth_lanes, problem.total, problem.instruction)
        for vectors in ([problem.panel // lanes] if problem.panel else range(1, MAX_VECTORS + 1))
        for rows in range(1, min(cpu.row_pointers, height) + 1)
    )
    return min(filter(fits, candidates), key=cycles)


def choose_tiling(cpu: Cpu, problem: Problem, widens: bool = False) -> Tiling:
    """`widens` says that each block widens the weights again, which more tiles should then share."""
    kernel = choose_micro_kernel(cpu, problem)
    panel_bytes = kernel.panel * problem.element_bytes
    most_tiles = MAX_TOTALS_BYTES // (kernel.rows * panel_bytes)
    if widens:
        return Tiling(kernel, most_tiles, MAX_WIDENED_BYTES // panel_bytes)

    chunk_depth = max(16, cpu.l2_bytes // 8 // panel_bytes) // kernel.depth_step * kernel.depth_step
    row_elements = problem.depth if problem.row_elements is None else problem.row_elements
    tile_bytes = kernel.rows * estimate(row_elements) * problem.element_bytes
    cache_bytes = cpu.l1_bytes if problem.weights_stay_in_cache(cpu) else cpu.l2_bytes
    block_tiles = cache_bytes // 2 // tile_bytes
    if problem.weight_bytes > 4 * cpu.l2_bytes:
        block_tiles = max(block_tiles, MIN_COLD_TILES)
    if not isinstance(problem.depth, int) or problem.depth > chunk_depth:
        block_tiles = min(block_tiles, most_tiles)
    return Tiling(kernel, max(1, block_tiles), chunk_depth)
