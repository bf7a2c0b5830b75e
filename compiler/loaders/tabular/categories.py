"""From the categories that a split lists, to the ranges of input values that count as them."""

from __future__ import annotations

import numpy as np


def categories_in(words: np.ndarray) -> np.ndarray:
    """The positions of the ones in a bit set of 32-bit words."""
    return np.flatnonzero(np.unpackbits(words.astype("<u4").view(np.uint8), bitorder="little"))


def rounded_down(categories: np.ndarray) -> np.ndarray:
    """The closed ranges of values that round down to each category: [count, 2]."""
    return np.stack([categories, np.nextafter(categories + 1.0, 0)], axis=1)


def truncated(categories: np.ndarray) -> np.ndarray:
    """The same for values that are rounded towards zero, so that category 0 reaches down to -1."""
    ranges = rounded_down(categories)
    ranges[categories == 0, 0] = np.nextafter(-1.0, 0)
    return ranges
