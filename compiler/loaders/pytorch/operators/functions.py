"""Element-wise functions, in forms that hold at zeros, at infinities and far from 1."""

from __future__ import annotations

import math
from typing import Any

import torch

from compiler.loaders.pytorch.operators.arguments import Conversion, on_floats, promoted
from compiler.loaders.pytorch.terms import Term, Writer, result_type, working_type

# log(erfc(x) * exp(x * x) / t) as a function of t = 2 / (2 + x), for x >= 2: a least-squares fit on Chebyshev nodes.
_ERFC = (-1.26551186, 0.999958448, 0.376284118, 0.0680956406, 1.82336972e-05, -0.385342728, 0.204559706)


def log1p(o: Writer, x: Term) -> Term:
    """The ratio cancels the rounding of 1 + x."""
    rounded = x + 1
    plain = o.Log(rounded)
    return o.Where(rounded.equals(1), x, o.Where(x < 1, plain * (x / (rounded - 1)), plain))


def _expm1(o: Writer, x: Term) -> Term:
    return o.Where(abs(x) < 1e-4, x + x * x * (0.5 + x / 6), o.Tanh(x * 0.5) * (o.Exp(x) + 1))


def _log_add_exp(o: Writer, x: Term, y: Term, log_of_base: float = 1.0) -> Term:
    gap = o.Where(x.equals(y), 0, abs(x - y))  # equal infinities have no difference
    return o.Max(x, y) + o.Softplus(gap * -log_of_base) / log_of_base


def _sign_bit(o: Writer, x: Term) -> Term:
    """Only its reciprocal tells -0 from 0."""
    return (x < 0) | (1 / x < 0) if x.is_float else x.to(torch.int64) < 0


def _copy_sign(o: Writer, x: Term, y: Term) -> Term:
    return abs(x) * (1 - 2 * _sign_bit(o, y).to(x.dtype))


def _atan2(o: Writer, y: Term, x: Term) -> Term:
    # Two zeros, or two infinities, have no ratio.
    ratio = o.Where(abs(y).equals(abs(x)), (~y.equals(0)).to(y.dtype), abs(y / x))
    angle = o.Atan(ratio)
    return _copy_sign(o, o.Where(_sign_bit(o, x), math.pi - angle, angle), y)


def _erfc(o: Writer, x: Term) -> Term:
    t = 2 / (abs(x) + 2)
    total = t * _ERFC[-1]
    for coefficient in reversed(_ERFC[1:-1]):
        total = (total + coefficient) * t
    return o.Where(x > 2, t * o.Exp(total + _ERFC[0] - x * x), 1 - o.Erf(x))


def _sign(o: Writer, x: Term) -> Term:
    """PyTorch gives 0 for NaN."""
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _hypot(o: Writer, x: Term, y: Term) -> Term:
    large, small = o.Max(abs(x), abs(y)), o.Min(abs(x), abs(y))
    ratio = o.Where(small.equals(0), 0, small / large)
    return o.Where(abs(x).equals(math.inf) | abs(y).equals(math.inf), math.inf, large * o.Sqrt(ratio * ratio + 1))


def _is_close(o: Writer, x: Term, y: Term, relative: Any, absolute: Any, nan_is_equal: bool) -> Term:
    x, y = (z.to(working_type(z.dtype)) for z in (x, y))
    close = x.equals(y)
    if nan_is_equal and x.is_float:
        close |= o.IsNaN(x) & o.IsNaN(y)
    if relative == 0 and absolute == 0:
        return close
    x, y = (z.to(result_type(z, floating=True)) for z in (x, y))
    error = abs(x - y)
    return close | ((error < math.inf) & (error <= abs(y * o.term(relative, y.dtype)) + o.term(absolute, y.dtype)))


def _test_of_floats(test: Conversion, otherwise: bool) -> Conversion:
    """`otherwise` is the answer for every integer and flag."""

    def convert(o: Writer, x: Any) -> Any:
        if not isinstance(x, Term) or x.known_dtype is None:
            return NotImplemented
        return test(o, x) if x.is_float else o.Expand(o.constant(otherwise, torch.bool), o.Shape(x))

    return convert


def _nan_to_number(o: Writer, x: Term, nan: Any, highest: Any, lowest: Any) -> Term:
    if not x.is_float:
        return x
    limits = torch.finfo(x.dtype)
    y = o.Where(o.IsNaN(x), o.term(0 if nan is None else nan, x.dtype), x)
    y = o.Where(x.equals(math.inf), o.term(limits.max if highest is None else highest, x.dtype), y)
    return o.Where(x.equals(-math.inf), o.term(limits.min if lowest is None else lowest, x.dtype), y)


def _lerp(o: Writer, start: Term, end: Term, weight: Term) -> Term:
    """From the nearer end, so that weights of 0 and 1 are exact."""
    gap = end - start
    return o.Where(abs(weight) < 0.5, start + weight * gap, end - gap * (1 - weight))


def _log_determinant(o: Writer, x: Term) -> Term:
    """The determinant itself may overflow."""
    return o.Log(o.Det(x.to(torch.float64))).to(x.dtype)


def _logit(o: Writer, x: Term, margin: Any) -> Term:
    dtype = result_type(x, floating=True)
    x = x.to(working_type(dtype))
    if margin is not None:
        low = o.term(margin, x.dtype)
        x = o.Where(x < low, low, o.Where(x > 1 - low, 1 - low, x))
    return o.Log(x / (1 - x)).to(dtype)


def _ignoring_nan(kind: str) -> Conversion:
    return promoted(lambda o, x, y: o.Where(x.equals(x), o.Where(y.equals(y), o.node(kind, x, y), x), y))


def _scaled_product(kind: str, o: Writer, x: Any, y: Any, z: Any, scale: Any) -> Term:
    dtype = result_type(x, y, z, floating=kind == "Div")
    x, y, z, scale = (o.term(operand, dtype) for operand in (x, y, z, scale))
    return x + o.node(kind, scale * y, z)


CONVERSIONS: dict[str, Conversion] = {
    "addcdiv": lambda o, *operands: _scaled_product("Div", o, *operands),
    "addcmul": lambda o, *operands: _scaled_product("Mul", o, *operands),
    "angle": on_floats(lambda o, x: o.Where(o.IsNaN(x), x, (x < 0).to(x.dtype) * math.pi)),
    "atan2": on_floats(_atan2),
    "copysign": on_floats(_copy_sign),
    "erfc": on_floats(_erfc),
    "special_erfc": on_floats(_erfc),
    "expm1": on_floats(_expm1),
    "special_expm1": on_floats(_expm1),
    "fmax": _ignoring_nan("Max"),
    "fmin": _ignoring_nan("Min"),
    "heaviside": promoted(lambda o, x, at_zero: o.Where(x.equals(0), at_zero, (x > 0).to(x.dtype))),
    "hypot": on_floats(_hypot),
    "isclose": _is_close,
    "isfinite": _test_of_floats(lambda o, x: abs(x) < math.inf, True),
    "isinf": _test_of_floats(lambda o, x: abs(x).equals(math.inf), False),
    "isnan": _test_of_floats(lambda o, x: o.IsNaN(x), False),
    "isneginf": _test_of_floats(lambda o, x: x.equals(-math.inf), False),
    "isposinf": _test_of_floats(lambda o, x: x.equals(math.inf), False),
    "lerp": on_floats(_lerp),
    "log10": on_floats(lambda o, x: o.Log(x) / math.log(10)),
    "log1p": on_floats(log1p),
    "special_log1p": on_floats(log1p),
    "log2": on_floats(lambda o, x: (o.Log(x.to(torch.float64)) / math.log(2)).to(x.dtype)),  # whole at powers of 2
    "logaddexp": on_floats(_log_add_exp),
    "logaddexp2": on_floats(lambda o, x, y: _log_add_exp(o, x, y, math.log(2))),
    "logdet": _log_determinant,
    "logit": _logit,
    "special_logit": _logit,
    "nan_to_num": _nan_to_number,
    "sign": promoted(_sign),
    "signbit": _sign_bit,
}
