"""Packs a forest into the tables that `kernels/forest_*.py` read, which describe their layouts."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from compiler.ir.forest import Forest

CUTS_PER_PLANE = 255
TABLE_BYTES = 16  # what one byte shuffle can look up


def order_keys(values: np.ndarray) -> np.ndarray:
    """Unsigned integers in the order of the floats, with both zeros equal: the same as `forest_keys.order_key`."""
    bits = values.view(f"i{values.itemsize}")
    limits = np.iinfo(bits.dtype)
    magnitude = bits & limits.max
    return (np.where(bits < 0, -magnitude, magnitude) ^ limits.min).view(f"u{values.itemsize}")


@dataclass(frozen=True)
class WalkTables:
    columns: np.ndarray  # [2, key columns]: each one's feature, and its key for NaN
    nodes: np.ndarray  # [records, 3]; the first are the roots
    sources: np.ndarray  # each record's node in the forest


def walk_tables(forest: Forest) -> WalkTables:
    is_split = forest.feature >= 0
    sources = np.concatenate([forest.roots, forest.children[is_split].ravel()])
    kinds, column = np.unique(np.where(is_split, forest.feature * 2 + ~forest.missing_left, -1), return_inverse=True)
    keys = order_keys(forest.threshold)
    first_child = len(forest.roots) + 2 * (np.cumsum(is_split) - 1)
    nodes = np.empty((len(sources), 3), keys.dtype)
    nodes[:, 0] = np.where(is_split, keys, forest.children[:, 0].astype(keys.dtype))[sources]
    nodes[:, 1] = column[sources]
    nodes[:, 2] = np.where(is_split[sources], first_child[sources], np.arange(len(sources)))
    columns = np.stack([np.maximum(kinds, 0) // 2, -(kinds % 2)]).astype(f"i{keys.itemsize}")
    return WalkTables(columns, nodes, sources)


@dataclass(frozen=True)
class SweepTables:
    features: np.ndarray  # [features, 5]: its number, first cut, search steps, first plane, and end of planes
    cuts: np.ndarray
    planes: np.ndarray  # [planes, 2]: the end of a search that is its zero, and its byte for NaN
    offsets: np.ndarray  # [trees, 2**depth]: of each split's plane, in heap order from 1
    thresholds: np.ndarray  # [trees, bytes]: one padded row per level
    ends: np.ndarray  # [trees, 2**depth]: the records below the last level


def level_bytes(level: int) -> int:
    return max(TABLE_BYTES, 1 << level)


def _tops(forest: Forest, walk: WalkTables, depth: int) -> tuple[np.ndarray, np.ndarray]:
    """Each tree's first levels as a full tree of nodes, where a leaf stands for all below it, and the records after."""
    records = np.arange(len(forest.roots))[:, None]
    heap = [walk.sources[records]]
    for _ in range(depth):
        heap.append(walk.sources[records])
        first = walk.nodes[records, 2].astype(np.int64)
        records = np.stack([first, first + (first != records)], -1).reshape(len(records), -1)
    return np.concatenate(heap, 1), records


def sweep_tables(forest: Forest, walk: WalkTables, depth: int, group: int) -> SweepTables:
    heap, ends = _tops(forest, walk, depth)
    top = heap.ravel()
    plane_of, byte_of = np.zeros(top.size, np.int64), np.zeros(top.size, np.int64)
    by_feature = np.argsort(forest.feature[top], kind="stable")
    numbers, starts = np.unique(forest.feature[top][by_feature], return_index=True)
    planes: list[tuple[int, int]] = []
    features, cuts, cut_count = [], [], 0
    for number, slots in zip(numbers, np.split(by_feature, starts[1:]), strict=True):
        if number < 0:
            continue
        keys, rank = np.unique(order_keys(forest.threshold[top[slots]]), return_inverse=True)
        kinds, plane = np.unique(rank // CUTS_PER_PLANE * 2 + ~forest.missing_left[top[slots]], return_inverse=True)
        plane_of[slots], byte_of[slots] = len(planes) + plane, rank % CUTS_PER_PLANE
        steps = len(keys).bit_length()
        features.append((number, cut_count, steps, len(planes), len(planes) + len(kinds)))
        planes += [((1 << steps) + kind // 2 * CUTS_PER_PLANE, kind % 2 * 255) for kind in kinds]
        ordered = np.pad(keys, (1, (1 << steps) - 1 - len(keys)), constant_values=np.iinfo(keys.dtype).max)
        cuts += [ordered[:1], *(ordered[1 << k :: 2 << k] for k in reversed(range(steps)))]
        cut_count += 1 << steps

    signed = (byte_of.reshape(heap.shape) - 128).astype(np.int8)  # x86 compares only signed bytes
    levels = [np.pad(signed[:, 1 << d : 2 << d], ((0, 0), (0, level_bytes(d) - (1 << d)))) for d in range(depth)]
    return SweepTables(
        features=np.array(features, np.int32),
        cuts=np.concatenate(cuts),
        planes=np.array(planes, np.int32),
        offsets=(plane_of.reshape(heap.shape) * group).astype(np.uint32),
        thresholds=np.concatenate(levels, 1),
        ends=ends.astype(np.uint32),
    )
