"""Rearranges constant weights into the orders in which kernels read them."""

from __future__ import annotations

import math

import numpy as np


def pack_words(values: np.ndarray, axis: int) -> np.ndarray:
    """Joins neighbours along `axis` into 32-bit words, for a dot-product instruction. Zeros fill the last word."""
    values = np.moveaxis(values, axis, -1)
    spare = -values.shape[-1] % (4 // values.itemsize)
    if spare:
        values = np.concatenate([values, np.zeros((*values.shape[:-1], spare), values.dtype)], axis=-1)
    return np.moveaxis(np.ascontiguousarray(values).view("<i4"), -1, axis)


def pack_bits(values: np.ndarray, bits: int, axis: int) -> np.ndarray:
    """Joins neighbours along `axis` into bytes, the first in the lowest bits. They must fill whole bytes."""
    values = np.moveaxis(values, axis, -1)
    per_byte = 8 // bits
    packed = np.zeros_like(values[..., ::per_byte])
    for number in range(per_byte):
        packed |= values[..., number::per_byte] << number * bits
    return np.moveaxis(packed, -1, axis)


def pack_panels(weights: np.ndarray, panel: int) -> np.ndarray:
    """Turns [..., depth, columns] into [..., panels, depth, panel]. Zeros fill the last panel."""
    *batch, depth, columns = weights.shape
    packed = np.zeros((*batch, math.ceil(columns / panel), depth, panel), weights.dtype)
    for number, start in enumerate(range(0, columns, panel)):
        packed[..., number, :, : min(panel, columns - start)] = weights[..., start : start + panel]
    return packed
