"""Rearranges constant weights into the orders in which kernels read them."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Packing:
    """Turns [..., depth, columns] into [..., streams, panels, steps, panel, run]. Zeros fill the last panel.

    A step is a run of a column's weights. Steps go to each stream in turn.
    """

    panel: int
    run: int = 1
    streams: int = 1
    interleaved: int = 0  # where given, each column lies beside the one this many further on

    def apply(self, weights: np.ndarray) -> np.ndarray:
        *batch, depth, columns = weights.shape
        panels = np.zeros((*batch, math.ceil(columns / self.panel), depth, self.panel), weights.dtype)
        for number, start in enumerate(range(0, columns, self.panel)):
            panels[..., number, :, : min(self.panel, columns - start)] = weights[..., start : start + self.panel]
        shape = (*panels.shape[:-2], depth // self.run // self.streams, self.streams, self.run, self.panel)
        if self.interleaved:
            panels = panels.reshape(-1, 2, self.interleaved).swapaxes(1, 2)
        return np.ascontiguousarray(np.moveaxis(panels.reshape(shape), -3, -5).swapaxes(-1, -2))


def pack_bits(values: np.ndarray, bits: int, axis: int) -> np.ndarray:
    """Joins neighbours along `axis` into bytes, the first in the lowest bits. They must fill whole bytes."""
    values = np.moveaxis(values, axis, -1)
    per_byte = 8 // bits
    packed = np.zeros_like(values[..., ::per_byte])
    for number in range(per_byte):
        packed |= values[..., number::per_byte] << number * bits
    return np.moveaxis(packed, -1, axis)
