"""Runs a model on small arrays in one call of the C runtime. On one row, the calls take longer than the model."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Sequence

import numpy as np

SMALL_CALL_BYTES = 16 << 10  # up to here, copying an array is quicker than asking for its address
MOST_SMALL_CALLS = 32  # kinds of them that a model remembers


class SmallCall:
    """What NeoRunPacked needs for inputs of certain shapes, with room for the outputs that they gave before."""

    def __init__(self, inputs: Iterable[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        self.outputs = [np.empty_like(output) for output in outputs]
        words = [extent for array in inputs for extent in array.shape]
        for output in self.outputs:
            words += [output.ctypes.data, *output.shape]
        self.plan = (ctypes.c_int64 * len(words))(*words)
