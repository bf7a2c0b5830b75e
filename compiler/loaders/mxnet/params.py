"""Reads a .params file: a list of arrays, then their names. Every size is checked against what is left of the file."""

from __future__ import annotations

import math
import struct
from pathlib import Path

import numpy as np

_LIST_MAGIC = 0x112
_V1, _V2, _V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA  # before these, an array starts with its rank
DTYPES = ("float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool")
_MAX_RANK = 32


def dtype_of(flag: int) -> str:
    if not 0 <= flag < len(DTYPES):
        raise ValueError(f"it has an array of the unknown type {flag}")
    return DTYPES[flag]


class _Reader:
    def __init__(self, path: Path) -> None:
        self.data, self.at = memoryview(path.read_bytes()), 0

    def take(self, size: int) -> memoryview:
        if not 0 <= size <= len(self.data) - self.at:
            raise ValueError(f"it is truncated or damaged at byte {self.at} of {len(self.data)}")
        self.at += size
        return self.data[self.at - size : self.at]

    def numbers(self, form: str) -> tuple[int, ...]:
        return struct.unpack(f"<{form}", self.take(struct.calcsize(f"<{form}")))

    def array(self) -> np.ndarray | None:
        (magic,) = self.numbers("I")
        if magic in (_V2, _V3) and self.numbers("i") != (0,):
            raise ValueError("it has a sparse array, which is not supported")
        marked = magic in (_V1, _V2, _V3)
        (rank,) = self.numbers("i") if marked else (magic,)
        if rank == (-1 if magic == _V3 else 0):
            return None
        if not 0 <= rank <= _MAX_RANK:
            raise ValueError(f"it is damaged at byte {self.at}")
        shape = self.numbers(f"{rank}{'Q' if marked else 'I'}")
        dtype = np.dtype(dtype_of(self.numbers("3i")[2]))  # after the device that it was saved from
        return np.frombuffer(self.take(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)


def read_params(path: Path) -> dict[str, np.ndarray]:
    """Names come without their `arg:` or `aux:`. Raises ValueError for a damaged file."""
    reader = _Reader(path)
    magic, _, count = reader.numbers("3Q")
    if magic != _LIST_MAGIC:
        raise ValueError("it is not an MXNet .params file")
    arrays = [reader.array() for _ in range(count)]
    if reader.numbers("Q") != (count,):
        raise ValueError("its arrays have no names")
    names = [str(reader.take(*reader.numbers("Q")), "utf-8") for _ in arrays]
    pairs = zip(names, arrays, strict=True)
    return {name.removeprefix("arg:").removeprefix("aux:"): array for name, array in pairs if array is not None}
