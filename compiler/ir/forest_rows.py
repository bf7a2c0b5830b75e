"""Rows that lie on a forest's thresholds, where a wrong comparison shows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from compiler.ir import ops
from compiler.ir.forest import Forest
from compiler.ir.graph import Graph

RowSource: TypeAlias = Callable[[np.random.Generator, int], np.ndarray]

_BATCHES = (1, 7, 331)  # the last holds whole groups for every kernel, and a remainder
_MAX_VALUES = 1 << 21
_ODD_SHARE = 0.1


def rows_on_thresholds(forest: Forest, columns: int, random: np.random.Generator, count: int) -> np.ndarray:
    """Each row follows a path down one tree, on each threshold or just past it. It is NaN where no split reads."""
    rows = np.full((count, columns), np.nan, forest.threshold.dtype)
    usable = np.flatnonzero((forest.feature >= 0) & np.isfinite(forest.threshold))
    chosen = random.choice(usable, (count, min(4 * columns, 256))) if usable.size else np.zeros((count, 0), int)
    rows[np.arange(count)[:, None], forest.feature[chosen]] = forest.threshold[chosen]
    nodes = random.choice(forest.roots, count)
    while (going := np.flatnonzero(forest.feature[nodes] >= 0)).size:
        at = nodes[going]
        bound = forest.threshold[at]
        side = random.integers(0, 2, len(at)) * (bound < np.inf)
        with np.errstate(over="ignore"):
            value = np.where(side, np.nextafter(bound, np.inf), bound)
        finite = np.isfinite(value)
        rows[going[finite], forest.feature[at[finite]]] = value[finite]
        nodes[going] = forest.children[at, side]
    return rows


def source_for(graph: Graph) -> RowSource | None:
    """For a graph of one input, and a forest that takes rows of the same shape."""
    shapes = [value.shape for value in graph.inputs.values()]
    forests = [n.op.forest for n in graph.nodes if isinstance(n.op, ops.Trees) and [n.inputs[0].shape] == shapes]
    if not forests or not isinstance(columns := shapes[0][1], int):
        return None
    return lambda random, count: np.nan_to_num(rows_on_thresholds(forests[0], columns, random, count))


def hard_batches(
    source: RowSource, rows: object, columns: int, dtype: np.dtype[np.generic], flags: int
) -> Iterator[np.ndarray]:
    """Plain batches, then with signed zeros, NaN and infinities. A library may refuse any of the last three.

    The last `flags` columns are no data, and keep their values.
    """
    random = np.random.default_rng(0)
    counts = [rows] if isinstance(rows, int) else [max(1, min(count, _MAX_VALUES // columns)) for count in _BATCHES]
    odd_values = ((0.0, -0.0), (np.nan,), (np.inf, -np.inf))
    for count, odd in [*((count, None) for count in counts), *((counts[-1], odd) for odd in odd_values)]:
        with np.errstate(over="ignore"):
            batch = source(random, count).astype(dtype)
        if odd:
            changed = (random.random(batch.shape) < _ODD_SHARE) & (np.arange(columns) < columns - flags)
            batch = np.where(changed, random.choice(odd, batch.shape), batch)
        yield batch.astype(dtype)
