"""The arithmetic of Winograd's three transforms, each along one axis."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
from tvm import tirx

from compiler.kernels import vectors as v
from compiler.kernels.vectors import Expr

# The points are 0, these with both signs, and infinity. The usual 1 and 2 round about three times worse.
PAIRS = {2: (1.0,), 4: (0.625, 1.5)}
INTEGER_SCALE = 2  # on each axis, it makes the weights of F(2, 3) whole
STEPS_PER_POINT = 4  # vector operations of the transform at either end


def tap_factors(side: int, dtype: str) -> np.ndarray:
    """[points, 3]: what each tap of the weights adds to each point."""
    points = np.array([0, *(sign * point for point in PAIRS[side] for sign in (1, -1))])
    gaps = points[:, None] - points + np.eye(len(points))
    rows = np.vstack([np.vander(points, 3, increasing=True) / gaps.prod(axis=1, keepdims=True), [0, 0, 1]])
    return rows if dtype == "float32" else rows * INTEGER_SCALE


def weighted_sum(factors: Iterable[float], terms: Sequence[Expr]) -> Expr:
    total = None
    for factor, term in sorted(zip(factors, terms, strict=False), key=lambda pair: pair[0] != 1):
        if total is not None and abs(factor) == 1:
            total = v.bind(tirx.Add(total, term) if factor == 1 else tirx.Sub(total, term))
        else:
            scaled = term if factor == 1 else term * v.like(float(factor), term)
            total = scaled if total is None else v.bind(scaled + total)
    return total


def to_points(side: int, x: list[Expr]) -> list[Expr]:
    """Each point's factors are the coefficients of the polynomial whose roots are the other points."""
    squares = [point**2 for point in PAIRS[side]]
    every = np.poly(squares)[::-1]
    middle = []
    for point in PAIRS[side]:
        others = np.atleast_1d(np.poly([square for square in squares if square != point**2]))[::-1]
        even, odd = weighted_sum(others, x[2::2]), weighted_sum(others, x[1::2])
        middle += [weighted_sum([1, point], [even, odd]), weighted_sum([1, -point], [even, odd])]
    return [weighted_sum(every, x[0::2]), *middle, weighted_sum(every, x[1::2])]


def from_points(side: int, x: list[Expr]) -> list[Expr]:
    pairs = list(zip(x[1:-1:2], x[2:-1:2], strict=True))
    by_parity = [v.bind(a + b) for a, b in pairs], [v.bind(a - b) for a, b in pairs]
    ends = {0: [x[0]], side - 1: [x[-1]]}
    return [weighted_sum([*(p**i for p in PAIRS[side]), 1], by_parity[i % 2] + ends.get(i, [])) for i in range(side)]
