"""Inputs on which conversions tend to go wrong, and the comparison of what comes out."""

from collections.abc import Iterator

import numpy as np

RELATIVE, ABSOLUTE = 1e-3, 1e-5
_SMALL = [0, 1, -1, 2, -2, 3, -3, 7, -7, 8, -8, 13, -13]
_PAST_24_BITS = [2**24 + 1, -(2**24) - 1, 1_700_000_001, 1_700_000_002, -1_700_000_001, 2**31 - 1, 60, -7]
_PAST_31_BITS = [2**31, 2**31 + 1, -(2**31) - 1, 2**32, 2**32 + 5, 2**53 + 1, -(2**53) - 1, 3, -60]
_POOLS = {
    "f": {
        "zeros": [0.0, 0.0, -0.0, 1.0, -1.0],
        "ties": [-2.5, -1.5, -1.0, -0.5, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0],
        "tiny": [1e-4, -1e-4, 3e-8, -3e-8, 1e-12, -1e-12],
        "large": [20.0, -20.0, 95.0, -95.0, 120.0, -120.0, 255.0, 1e4, -1e4],
        "huge": [1e9, -1e9, 3e9, 1e12, -1e12, 1.0],
        "infinite": [np.inf, -np.inf, -np.inf, 0.0, 1.0, -2.0],
        "nan": [np.nan, 0.5, 1.0, -2.0, 3.0],
    },
    "i": {
        "zeros": [0, 0, 1],
        "minus one": [-1, -1, 0, 1],
        "negative": [n for n in _SMALL if n],
        "past 2^24": _PAST_24_BITS,
        "past 2^31": _PAST_31_BITS,
    },
    "u": {"zeros": [0, 0, 1], "high": [1, 2, 127, 128, 200, 255]},
    "b": {"none": [False], "all": [True], "mixed": [False, True]},
}


def hard_arrays(
    shape: tuple[int, ...], dtype: np.dtype, random: np.random.Generator
) -> Iterator[tuple[str, np.ndarray]]:
    """One array for each kind of hard value that the type can hold, with the kind's name."""
    dtype = np.dtype(dtype)
    for kind, pool in _POOLS[dtype.kind].items():
        if dtype.kind in "iu" and max(pool) > np.iinfo(dtype).max:
            continue
        with np.errstate(over="ignore"):
            values = np.resize(random.permutation(np.array(pool, dtype)), int(np.prod(shape)))
        yield kind, random.permutation(values).reshape(shape)


def wrong_elements(ours: np.ndarray, theirs: np.ndarray, absolute: float | np.ndarray = ABSOLUTE) -> np.ndarray:
    """Integers and flags must be equal. Floats must be close, with NaN and infinities in the same places."""
    if theirs.dtype.kind != "f":
        return np.asarray(ours != theirs)
    relative = 10 * RELATIVE if theirs.dtype == np.float16 else RELATIVE
    return ~np.isclose(ours.astype("f8"), theirs.astype("f8"), relative, absolute, equal_nan=True)


def difference(ours: np.ndarray, theirs: np.ndarray, absolute: float | np.ndarray = ABSOLUTE) -> str | None:
    """Words for how our output differs from the framework's, or None where they agree."""
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return f"{ours.dtype} {ours.shape}, not {theirs.dtype} {theirs.shape}"
    wrong = wrong_elements(ours, theirs, absolute)
    if not wrong.any():
        return None
    at = tuple(map(int, np.argwhere(wrong)[0]))
    return f"{ours[at]}, not {theirs[at]}, at {list(at)} ({wrong.sum()} of {wrong.size})"
