"""float32 exp, log, tanh and erf as branch-free vector code. LLVM would call libm once per lane.

Each polynomial or ratio is a least-squares fit on Chebyshev nodes, weighted for relative error, over the range that its
comment gives. The tests hold each function to a few units in the last place.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tvm import tirx

from compiler.kernels.vectors import Expr, bind, convert, like, reinterpret

_LN2_HIGH = 0.693115234375  # few enough bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves the nearest integer in the low bits, biased as an exponent is
_ROUNDER_BITS = 0x4B400000 + 127

# fmt: off
# exp(r), for |r| <= ln(2) / 2
_EXP = (1, 0.999999531, 0.499991408, 0.166681147, 0.0418987672, 0.00826152053)
# (exp(x) - 1) / x, for |x| <= 0.35: its Taylor series
_EXPM1 = tuple(1 / math.factorial(n) for n in range(1, 8))
# log(1 + r) / r, for r in [-0.293, 0.415]
_LOG = (1, -0.499999995, 0.33333977, -0.250009839, 0.19960394, -0.165878381, 0.14953542, -0.141978294, 0.0849790921)
# tanh(x) / x as a function of x * x, for |x| <= 0.5
_TANH = (1, -0.333331362, 0.133257119, -0.0530346934, 0.0172199592)
# erf(x) / x as a ratio of functions of x * x, for |x| <= 3.95. From there to 4.25 the result rises past 1.
_ERF_ABOVE = (1.12837911, 0.191550061, 0.0528754145, 0.00380815146, 0.000284687616, 2.0259115e-06)
_ERF_BELOW = (1, 0.503089488, 0.114559524, 0.0150550697, 0.00117072358, 3.78318327e-05)
# fmt: on


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = like(coefficients[-1], x)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + like(coefficient, x)
    return bind(total)


def _between(x: Expr, low: float, high: float) -> Expr:
    """NaN passes through."""
    x = bind(tirx.Select(like(high, x) < x, like(high, x), x))
    return bind(tirx.Select(x < like(low, x), like(low, x), x))


def _with_sign_of(magnitude: Expr, x: Expr) -> Expr:
    bits = reinterpret(x, "int32")
    return reinterpret(reinterpret(magnitude, "int32") | (bits & like(-(2**31), bits)), "float32")


def _split_exp(x: Expr) -> tuple[Expr, Expr]:
    """exp(x) as a fraction near 1, and a power of two plus _ROUNDER_BITS."""
    shifted = bind(x * like(1 / math.log(2), x) + like(_ROUNDER, x))
    whole = bind(shifted - like(_ROUNDER, x))
    rest = bind(whole * like(-_LN2_LOW, x) + (whole * like(-_LN2_HIGH, x) + x))
    return _polynomial(rest, _EXP), bind(reinterpret(shifted, "int32"))


def _power_of_two(biased: Expr) -> Expr:
    """Only the low bits count."""
    return reinterpret(biased << like(23, biased), "float32")


def exp(x: Expr) -> Expr:
    fraction, biased = _split_exp(_between(x, -104.0, 89.0))
    exponent = bind(biased - like(_ROUNDER_BITS, biased))
    # Scaling in two steps overflows to infinity and underflows gradually, as libm does.
    half = bind(exponent >> like(1, exponent))
    bias = like(127, exponent)
    return fraction * _power_of_two(half + bias) * _power_of_two(exponent - half + bias)


def exp_or_infinity(x: Expr) -> Expr:
    """The last product of `exp` may be fused with a sum that follows it, and would then not overflow."""
    return tirx.Select(like(88.72283172607422, x) < x, like(math.inf, x), exp(x))


def exp_of_negative(x: Expr) -> Expr:
    """For x <= 0. Results under 1e-37 become 0, since subnormal numbers would slow every later kernel."""
    fraction, biased = _split_exp(x)
    return tirx.Select(x < like(-85.0, x), like(0, x), fraction * _power_of_two(biased))


def log(x: Expr) -> Expr:
    subnormal = bind(x < like(2.0**-126, x))
    bits = bind(reinterpret(tirx.Select(subnormal, x * like(2.0**23, x), x), "int32"))
    exponent = bind((bits - like(0x3F3504F3, bits)) >> like(23, bits))  # leaves a fraction in [0.707, 1.414)
    rest = bind(reinterpret(bits - (exponent << like(23, bits)), "float32") - like(1, x))
    whole = bind(convert(exponent, "float32") - tirx.Select(subnormal, like(23, x), like(0, x)))
    finite = whole * like(_LN2_HIGH, x) + (rest * _polynomial(rest, _LOG) + whole * like(_LN2_LOW, x))
    special = tirx.Select(tirx.EQ(x, like(0, x)), like(-math.inf, x), like(math.nan, x))
    return tirx.Select(like(0, x) < x, tirx.Select(x < like(math.inf, x), finite, x), special)


def log1p(x: Expr) -> Expr:
    near = tirx.And(like(-0.29, x) < x, x < like(0.41, x))
    return tirx.Select(near, x * _polynomial(x, _LOG), log(bind(x + like(1, x))))


def expm1(x: Expr) -> Expr:
    return tirx.Select(tirx.abs(x) < like(0.35, x), x * _polynomial(x, _EXPM1), exp(x) - like(1, x))


def sigmoid(x: Expr) -> Expr:
    fraction, biased = _split_exp(_between(bind(x * like(-1, x)), -87.0, 89.0))  # at the top, the power is infinite
    return like(1, x) / (fraction * _power_of_two(biased) + like(1, x))


def tanh(x: Expr) -> Expr:
    size = bind(tirx.abs(x))
    decay = bind(exp_of_negative(bind(size * like(-2, x))))
    far = (like(1, x) - decay) / (like(1, x) + decay)
    return _with_sign_of(tirx.Select(size < like(0.5, x), size * _polynomial(bind(x * x), _TANH), far), x)


def erf(x: Expr) -> Expr:
    x = _between(x, -4.25, 4.25)
    square = bind(x * x)
    return _between(bind(x * (_polynomial(square, _ERF_ABOVE) / _polynomial(square, _ERF_BELOW))), -1.0, 1.0)
