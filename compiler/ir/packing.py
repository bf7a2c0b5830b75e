"""The ways that narrow numbers share a 32-bit word, each for one kind of dot-product instruction."""

from __future__ import annotations

from enum import Enum

import ml_dtypes  # noqa: F401  (teaches numpy the name bfloat16)
import numpy as np

from compiler.targets import Cpu

FEW_CHANNELS = 7  # as an image has


class Packing(Enum):
    """The types of the data and of the weights, and the instruction."""

    WORDS = ("int16", "int16", "pmaddwd")
    SMALL_BYTES = ("uint8", "int8", "pmaddubsw")  # it saturates, unless each pair of weights is small
    MIXED_BYTES = ("uint8", "int8", "vpdpbusd")
    SIGNED_BYTES = ("int8", "int8", "sdot")
    BFLOAT16 = ("bfloat16", "bfloat16", "vdpbf16ps or bfdot")

    def __init__(self, data: str, weights: str, _: str) -> None:
        self.data, self.weights = data, weights
        self.count = 4 // np.dtype(data).itemsize
        self.total = "float32" if data == "bfloat16" else "int32"

    def takes(self, channels: int, plain_conv: bool) -> bool:
        """A few channels are padded to whole words, where one instruction is fast enough to pay for that."""
        pads = plain_conv and 1 < channels <= FEW_CHANNELS and self not in (Packing.WORDS, Packing.SMALL_BYTES)
        return channels % self.count == 0 or pads


def packings(cpu: Cpu) -> set[Packing]:
    """Those that the CPU has instructions for."""
    present = {
        Packing.WORDS: cpu.architecture.name in ("x86_64", "x86"),
        Packing.SMALL_BYTES: "ssse3" in cpu.features,
        Packing.SIGNED_BYTES: cpu.dot_products,
        Packing.MIXED_BYTES: "avx512vnni" in cpu.features,
        Packing.BFLOAT16: cpu.has_bfloat16,
    }
    return {packing for packing, found in present.items() if found}


def pack(values: np.ndarray, axis: int) -> np.ndarray:
    """Zeros fill the last word."""
    values = np.moveaxis(values, axis, -1)
    if spare := -values.shape[-1] % (4 // values.itemsize):
        values = np.concatenate([values, np.zeros((*values.shape[:-1], spare), values.dtype)], axis=-1)
    return np.moveaxis(np.ascontiguousarray(values).view("<i4"), -1, axis)
