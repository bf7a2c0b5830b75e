"""Numbers from text and back. Large arrays go in pieces, between which other requests' threads can run."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

PIECE = 8192  # numbers; one call of Python's own C code on these takes a few milliseconds at most
_FEW = 64  # numbers, which Python alone writes sooner than numpy can start


def read_number(text: str, whole: bool) -> float | int:
    """Raises ValueError, or OverflowError past float64. `whole` keeps every digit of an integer."""
    if "_" in text:  # Python alone reads 1_0 as ten
        raise ValueError(text)
    if whole and text.strip().lstrip("+-").isdecimal():
        return int(text)
    number = float(text)
    if math.isinf(number) and "inf" not in text.lower():
        raise OverflowError(text)
    return number


def _texts(values: np.ndarray, spellings: Mapping[str, str]) -> np.ndarray:
    """Each distinct number of a piece is written once. They are told apart by their bits, since -0.0 equals 0.0."""
    if values.dtype == object:
        return values.reshape(len(values), -1)
    flat = values.ravel()
    texts = np.empty(flat.size, object)
    for start in range(0, flat.size, PIECE):
        bits, places = np.unique(flat[start : start + PIECE].view(f"u{flat.itemsize}"), return_inverse=True)
        written = list(map(repr, bits.view(flat.dtype).tolist()))
        texts[start : start + PIECE] = np.array(list(map(spellings.get, written, written)), object)[places]
    return texts.reshape(len(values), math.prod(values.shape[1:]))


def write_rows(template: str, between: str, arrays: Sequence[np.ndarray], spellings: Mapping[str, str]) -> str:
    """Fills `template` once for each row, with one %s for each number in that row of all the arrays.

    A number is written as Python does, unless `spellings` has a replacement for that text. An array of objects holds
    text that is ready to write.
    """
    rows = len(arrays[0])
    width = sum(math.prod(array.shape[1:]) for array in arrays)
    if 0 < rows * width <= _FEW and not any(array.dtype == object for array in arrays):
        tables = [array.reshape(rows, -1).tolist() for array in arrays]
        written = [repr(number) for row in zip(*tables, strict=True) for part in row for number in part]
        return between.join([template] * rows) % tuple(map(spellings.get, written, written))
    step = max(PIECE // max(width, 1), 1)
    pieces = []
    for start in range(0, rows, step):
        table = np.hstack([_texts(array[start : start + step], spellings) for array in arrays])
        pieces.append(between.join([template] * len(table)) % tuple(table.ravel().tolist()))
    return between.join(pieces)
