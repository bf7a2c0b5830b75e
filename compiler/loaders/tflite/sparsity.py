"""Weights that a pruned model stores without their zeros."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from compiler.loaders.onnx_writer import MAX_WEIGHT_BYTES


def _positions(levels: Sequence[Any]) -> list[np.ndarray]:
    """For each level of the traversal, each stored element's index there."""
    found: list[np.ndarray] = []
    count = 1
    for level in levels:
        if level.format == schema.DimensionType.DENSE:
            lengths = np.full(count, level.denseSize)
            indices = np.tile(np.arange(level.denseSize), count)
        else:
            lengths = np.diff(np.asarray(level.arraySegments.values, np.int64))
            indices = np.asarray([] if level.arrayIndices.values is None else level.arrayIndices.values, np.int64)
        found = [*(np.repeat(outer, lengths) for outer in found), indices]
        count = len(indices)
    return found


def densified(values: np.ndarray, shape: Sequence[int], sparsity: Any) -> np.ndarray:
    if np.prod(shape, dtype=float) * values.itemsize > MAX_WEIGHT_BYTES:
        raise ValueError("a sparse weight is over the limit of 2 GiB")
    order = list(map(int, sparsity.traversalOrder))
    by_axis = dict(zip(order, _positions(sparsity.dimMetadata), strict=True))
    # The axes after the tensor's own are those of its blocks.
    for inner, axis in enumerate([] if sparsity.blockMap is None else sparsity.blockMap, start=len(shape)):
        by_axis[axis] = by_axis[axis] * sparsity.dimMetadata[order.index(inner)].denseSize + by_axis[inner]
    dense = np.zeros(shape, values.dtype)
    dense[tuple(by_axis[axis] for axis in range(len(shape)))] = values
    return dense
