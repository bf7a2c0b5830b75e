"""Chooses a product's tiles, by a model of the cycles that one of the GPU's processors spends.

Its constants are estimates. They have not been fitted to timings.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from compiler.gpu.tiles import Tile
from compiler.ir import sizes
from compiler.ir.sizes import Size, estimate
from compiler.targets import Gpu

_SHAPES = (
    (16, 16),
    (32, 16),
    (16, 32),
    (32, 32),
    (64, 16),
    (64, 32),
    (32, 64),
    (64, 64),
    (128, 32),
    (128, 64),
    (128, 128),
)
_STAGES = 2
_MOST_ROWS = 1 << 18  # up to which free sizes are weighed
_LEAST_GAIN = 1.15  # for a second kernel to be worth compiling


@dataclass(frozen=True)
class Problem:
    dtype: str
    batches: Size
    rows: Size
    columns: Size
    depth: Size


@dataclass(frozen=True)
class Tiling:
    tile: Tile
    stages: int
    ahead: int  # how many steps are being read while one is multiplied
    passes: int  # in which the totals are stored

    @property
    def shared_bytes(self) -> int:
        return max(self.stages * _stage_bytes(self.tile), self.tile.spill_bytes(self.passes))


def _stage_bytes(tile: Tile) -> int:
    return (tile.rows + tile.columns) * tile.step * np.dtype(tile.dtype).itemsize


@cache
def candidates(dtype: str, depth: Size, gpu: Gpu) -> list[Tiling]:
    return list(_candidates(dtype, depth, gpu))


def _candidates(dtype: str, depth: Size, gpu: Gpu) -> Iterator[Tiling]:
    itemsize = np.dtype(dtype).itemsize
    for (rows, columns), row_bytes, slices in itertools.product(_SHAPES, (64, 128, 256, 512), (1, 2, 4, 8, 16)):
        tile = Tile(dtype, rows, columns, row_bytes // itemsize, slices, gpu.threads)
        if not tile.turns or tile.busy_threads != gpu.threads:
            continue
        passes = tile.fewest_passes(gpu.shared_bytes)
        registers = tile.totals_per_thread * max(1, itemsize // 4)
        if _STAGES * _stage_bytes(tile) > gpu.shared_bytes or not passes or registers > gpu.most_totals:
            continue
        steps = max(1, -(-depth // tile.step)) if isinstance(depth, int) else _STAGES + 1
        yield Tiling(tile, steps, steps, passes) if steps <= _STAGES else Tiling(tile, _STAGES, 1, passes)


def cycles(problem: Problem, tiling: Tiling, gpu: Gpu) -> float:
    tile = tiling.tile
    tiles = -(-estimate(problem.rows) // tile.rows) * -(-estimate(problem.columns) // tile.columns)
    groups = -(-estimate(problem.batches) * tiles // gpu.processors)
    steps = -(-estimate(problem.depth) // tile.step)
    products = tile.rows * tile.columns * tile.step
    shared = products * (1 / tile.share[0] + 1 / tile.share[1]) * np.dtype(tile.dtype).itemsize
    step = max(products / 100, shared / 300, _stage_bytes(tile) / 40) + 40
    finish = tile.rows * tile.columns * (tile.slices + 2) / 16
    waves = -(-groups // (2 if tile.totals_per_thread > 16 else 3))
    return groups * (steps * step + finish) + waves * (1500 + steps * 400 / tiling.ahead)


def choose_tilings(problem: Problem, gpu: Gpu) -> list[tuple[Tiling, Size]]:
    """One tiling or, for a free number of rows, perhaps two. Each comes with a size that is 1 where it is to run."""
    choices = candidates(problem.dtype, problem.depth, gpu)
    amount = problem.batches * problem.rows
    if isinstance(amount, int):
        return [(min(choices, key=lambda tiling: cycles(problem, tiling, gpu)), 1)]
    least = int(max(1, sizes.lower_bound(amount)))
    amounts = [least << power for power in range(max(3, (_MOST_ROWS // least).bit_length()))]
    costs = np.log([[cycles(_with_rows(problem, n), tiling, gpu) for tiling in choices] for n in amounts])
    below = costs.cumsum(axis=0)
    above = below[-1] - below
    split = int(np.argmin(below.min(axis=1) + above.min(axis=1)))
    gain = below[-1].min() - below[split].min() - above[split].min()
    if gain / len(amounts) < math.log(_LEAST_GAIN):
        return [(choices[below[-1].argmin()], 1)]
    is_large = sizes.minimum(amount // (amounts[split] * 3 // 2 + 1), 1)
    return [(choices[below[split].argmin()], 1 - is_large), (choices[above[split].argmin()], is_large)]


def _with_rows(problem: Problem, amount: int) -> Problem:
    """With about so many rows in all its batches."""
    if isinstance(problem.batches, int):
        return replace(problem, rows=max(1, amount // max(1, problem.batches)))
    rows = min(amount, estimate(problem.rows))
    return replace(problem, batches=amount // rows, rows=rows)
