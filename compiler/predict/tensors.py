"""Between Arrow's nested lists and dense arrays, whose first axis is the row."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def _storage(kind: pa.DataType) -> pa.DataType:
    return kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind


def is_list(kind: pa.DataType) -> bool:
    return any(test(_storage(kind)) for test in (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list))


def leaf_type(kind: pa.DataType) -> tuple[pa.DataType, int]:
    """The type of the elements, and how many lists lie around them."""
    depth = 0
    while is_list(kind):
        kind, depth = _storage(kind).value_type, depth + 1
    return kind, depth


@dataclass(frozen=True)
class Ragged:
    """`lengths[0]` has an entry for each row, and each later level one for each element of the level before."""

    values: np.ndarray
    lengths: list[np.ndarray]

    @staticmethod
    def of(lists: pa.Array) -> Ragged:
        leaves, lengths = unnest(lists)
        return Ragged(leaves.to_numpy(zero_copy_only=False), lengths)

    def to_arrow(self) -> pa.Array:
        array = pa.array(self.values)
        for counts in reversed(self.lengths):
            array = pa.LargeListArray.from_arrays(np.concatenate([[0], np.cumsum(counts)]), array)
        return array

    def extents(self) -> np.ndarray:
        """For each row, its longest list at each level."""
        extents = np.zeros((len(self.lengths[0]), len(self.lengths)), np.int64)
        extents[:, 0], rows = self.lengths[0], np.arange(len(extents))
        for level in range(1, len(self.lengths)):
            rows = np.repeat(rows, self.lengths[level - 1])
            np.maximum.at(extents[:, level], rows, self.lengths[level])
        return extents

    def padded(self, shape: Sequence[int]) -> np.ndarray:
        """Zeros follow each list."""
        full = (len(self.lengths[0]), *shape)
        if len(self.values) == math.prod(full):
            return self.values.reshape(full)
        places = np.arange(full[0])
        for counts, extent in zip(self.lengths, shape, strict=True):
            starts = places * extent - (np.cumsum(counts) - counts)
            places = np.repeat(starts, counts) + np.arange(counts.sum())
        dense = np.zeros(math.prod(full), self.values.dtype)
        dense[places] = self.values
        return dense.reshape(full)


def unnest(lists: pa.Array) -> tuple[pa.Array, list[np.ndarray]]:
    """The elements, and the lengths of the lists at each level. A null list counts as empty."""
    lengths = []
    while is_list(lists.type):
        lists = lists.storage if isinstance(lists, pa.ExtensionArray) else lists
        lengths.append(pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64))
        lists = lists.flatten()
    return lists, lengths


def row_of(element: int, lengths: Sequence[np.ndarray]) -> int:
    for counts in reversed(lengths):
        element = int(np.searchsorted(np.cumsum(counts), element, side="right"))
    return element


def column_type(dtype: str, shape: Sequence[int | str]) -> pa.DataType:
    kind = pa.from_numpy_dtype(np.dtype(dtype))
    for extent in reversed(shape):  # Parquet cannot store a fixed list of nothing
        kind = pa.list_(kind, extent) if isinstance(extent, int) and extent else pa.list_(kind)
    return kind


def to_column(array: np.ndarray, kind: pa.DataType, labels: Sequence[str] | None) -> pa.Array:
    if array.ndim == 1:
        return pa.array(labels, kind).take(array) if labels else pa.array(array, kind)
    rows, extent, *rest = array.shape
    values = to_column(array.reshape(rows * extent, *rest), kind.value_type, labels)
    if pa.types.is_fixed_size_list(kind):
        return pa.FixedSizeListArray.from_arrays(values, type=kind)
    return pa.ListArray.from_arrays(pa.array(np.arange(rows + 1) * extent, pa.int32()), values, type=kind)
