"""XGBoost's trees, from the layout of its JSON format."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from compiler.ir.trees import Trees
from compiler.loaders.tabular.categories import rounded_down, truncated
from compiler.loaders.tabular.versions import Version

_WORD_BITS = 32


@dataclass(frozen=True)
class Statistics:
    """What training left at each node of a tree. The root is the first."""

    hessians: np.ndarray
    weights: np.ndarray


def read_statistics(tree: dict[str, Any]) -> Statistics:
    return Statistics(np.array(tree["sum_hessian"], np.float64), np.array(tree["base_weights"], np.float64))


def _leaf_values(tree: dict[str, Any], left: np.ndarray, right: np.ndarray, version: Version) -> np.ndarray:
    width = int(tree.get("tree_param", {}).get("size_leaf_vector", 1))
    if width <= 1:
        return np.array(tree["split_conditions"], np.float32)[:, None]
    if version < (3, 2):
        return np.array(tree["base_weights"], np.float32).reshape(-1, width)
    leaves = np.array(tree["leaf_weights"], np.float32).reshape(-1, width)
    return leaves[np.where(left < 0, right, 0)]  # a leaf's right child is its row


def _going_right(categories: np.ndarray, missing_left: bool, version: Version) -> np.ndarray:
    """The ranges of values that a categorical split sends right."""
    if version < (1, 6):
        return truncated(categories)
    ranges = rounded_down(categories)
    if version >= (1, 7, 3) or missing_left:
        return ranges
    # These versions take a code for missing if it is negative, or past the last word of the split's bit set.
    end = (categories.max() // _WORD_BITS + 1) * _WORD_BITS
    return np.concatenate([ranges, [[-np.inf, np.nextafter(0.0, -1)], [end, np.inf]]])


def _read_tree(tree: dict[str, Any], first_output: int, weight: float, version: Version) -> Trees:
    left = np.array(tree["left_children"], np.int32)
    right = np.array(tree["right_children"], np.int32)
    result = Trees(
        left=left,
        right=right,
        feature=np.array(tree["split_indices"], np.int64),
        threshold=np.array(tree["split_conditions"], np.float32),
        missing_left=np.array(tree["default_left"], bool).reshape(len(left)),
        values=_leaf_values(tree, left, right, version) * np.float32(weight),
        strict=True,
        first_output=first_output,
    )
    listed = np.array(tree.get("categories", ()), np.int64)
    splits = zip(*(tree.get(f"categories_{part}", ()) for part in ("nodes", "segments", "sizes")), strict=True)
    for node, start, size in splits:
        if left[node] >= 0:  # pruning leaves a split's categories behind
            # Our ranges are those that go left, so the children change sides.
            result.ranges[int(node)] = _going_right(listed[start : start + size], result.missing_left[node], version)
            left[node], right[node] = right[node], left[node]
            result.missing_left[node] ^= True
    return result


def read_trees(model: dict[str, Any], weights: Sequence[float], version: Version) -> list[Trees]:
    """`weights` are DART's. A tree past their end was grown without dropout."""
    trees = model["trees"]
    padded = [*weights, *[1.0] * (len(trees) - len(weights))]
    parts = zip(trees, model["tree_info"], padded, strict=True)
    return [_read_tree(tree, int(output), weight, version) for tree, output, weight in parts]
