"""The functions that a formula may name. Each takes scalars, or vectors of one width."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from tvm import tirx

from compiler.kernels import trigonometry, vector_math
from compiler.kernels import vectors as v
from compiler.kernels.vectors import Expr, like


def _is_float(x: Expr) -> bool:
    return v.element_type(x).startswith("float")


def _literal(x: Expr) -> float | None:
    x = x.value if isinstance(x, tirx.Broadcast) else x
    return x.value if isinstance(x, tirx.FloatImm | tirx.IntImm) else None


def _less(a: Expr, b: Expr) -> Expr:
    """TVM's analysis aborts on a choice that turns on whether an unsigned number is below 0."""
    if v.element_type(a).startswith("u") and _literal(b) == 0:
        return v.constant(False, "bool", v.lanes_of(a))
    return tirx.LT(a, b)


def _less_equal(a: Expr, b: Expr) -> Expr:
    return tirx.Not(_less(b, a)) if v.element_type(a).startswith("u") else tirx.LE(a, b)


def _extreme(pick: Callable[[Expr, Expr], Expr], a: Expr, b: Expr) -> Expr:
    """TVM's Min and Max give their second operand if either is NaN; ONNX wants NaN."""
    if _literal(b) is not None:
        a, b = b, a
    if not _is_float(a) or _literal(a) is not None:
        return pick(a, b)
    return tirx.Select(tirx.EQ(a, a), pick(a, b), a)


def _math(name: str, x: Expr) -> Expr:
    if v.element_type(x) == "float32" and name == "exp":
        return vector_math.exp_or_infinity(v.bind(x))
    if v.element_type(x) == "float32" and hasattr(vector_math, name):
        return getattr(vector_math, name)(x)
    if v.element_type(x) == "float32" and name in ("sin", "cos") and v.lanes_of(x) > 1:
        return trigonometry.sine(v.bind(x), 0.5 * (name == "cos"), partial(_libm, name))
    if name == "sigmoid":
        exp = vector_math.exp if v.element_type(x) == "float32" else partial(_math, "exp")
        return like(1, x) / (like(1, x) + exp(like(0, x) - x))
    return v.convert(_libm(name, v.convert(x, v.element_type(x) if _is_float(x) else "float64")), v.element_type(x))


def _libm(name: str, *args: Expr) -> Expr:
    dtype = v.element_type(args[0])
    symbol = name + ("f" if dtype == "float32" else "")
    return v.per_lane(partial(tirx.call_pure_extern, dtype, symbol), *map(v.bind, args))


def _power(x: Expr, y: Expr) -> Expr:
    exponent = _literal(y)
    if exponent in (1, 2, 3, 4):
        return math.prod([x] * (int(exponent) - 1), start=x)
    if not _is_float(x):
        return cast(v.bind(_libm("pow", v.convert(x, "float64"), v.convert(y, "float64"))), v.element_type(x))
    if exponent == 0.5:
        return tirx.sqrt(x)
    if exponent is not None and math.isfinite(exponent) and exponent % 1:
        return _math("exp", v.bind(_math("log", x) * y))
    return _libm("pow", x, y)


def _integer_quotient(x: Expr, y: Expr) -> Expr:
    """Dividing by 0, or the lowest integer by -1, would kill the process. The caller reports the first."""
    if v.element_type(x).startswith("u"):
        return tirx.Div(x, tirx.Max(y, like(1, y)))
    unsafe = v.bind(tirx.Or(tirx.EQ(y, like(0, y)), tirx.EQ(y, like(-1, y))))
    return tirx.Select(unsafe, _negative(x), tirx.Div(x, tirx.Select(unsafe, like(1, y), y)))


def _negative(x: Expr) -> Expr:
    if _is_float(x):
        return x * like(-1, x)
    # The lowest integer is its own negative. Computing that would overflow, which TVM tells LLVM never happens.
    lowest = tirx.EQ(x, like(np.iinfo(v.element_type(x)).min, x))
    return tirx.Select(lowest, x, tirx.Add(tirx.bitwise_not(x), like(1, x)))


def _divide(x: Expr, y: Expr) -> Expr:
    return tirx.Div(x, y) if _is_float(x) else _integer_quotient(x, y)


def _mod(x: Expr, y: Expr) -> Expr:
    return _libm("fmod", x, y) if _is_float(x) else x - _integer_quotient(x, y) * y


def _floor_mod(x: Expr, y: Expr) -> Expr:
    rest, zero = v.bind(_mod(x, y)), like(0, x)
    return tirx.Select(tirx.And(tirx.NE(rest, zero), v.differ(_less(rest, zero), _less(y, zero))), rest + y, rest)


def _floor_divide(x: Expr, y: Expr) -> Expr:
    return tirx.floor(x / y) if _is_float(x) else _integer_quotient(v.bind(x - _floor_mod(x, y)), y)


def _shift(move: Callable[[Expr, Expr], Expr], x: Expr, count: Expr) -> Expr:
    bits = 8 * np.dtype(v.element_type(x)).itemsize
    past_the_end = move(move(x, like(bits - 1, x)), like(1, x))
    return tirx.Select(v.within(count, bits), move(x, count & like(bits - 1, count)), past_the_end)


def wrapping(function: Callable[[Expr, Expr], Expr], x: Expr, y: Expr) -> Expr:
    """TVM tells LLVM that wide integers never overflow, and LLVM then drops bounds checks on what data has made.

    So they are combined at twice their width and cut back, which LLVM turns into one instruction that wraps.
    """
    dtype = v.element_type(x)
    bits = 8 * np.dtype(dtype).itemsize
    if _is_float(x) or bits < 32:
        return function(x, y)
    wide = (v.bind(v.convert(v.bind(v.convert(arg, f"int{bits}")), f"int{2 * bits}")) for arg in (x, y))
    return v.convert(v.bind(function(*wide)), dtype)


def _rounding(function: Callable[[Expr], Expr], x: Expr) -> Expr:
    return function(x) if _is_float(x) else x


def _sign(x: Expr) -> Expr:
    zero = like(0, x)
    return tirx.Select(zero < x, like(1, x), tirx.Select(_less(x, zero), _negative(like(1, x)), x))


def cast(x: Expr, dtype: str) -> Expr:
    if dtype == "bool":
        return tirx.Not(tirx.EQ(x, like(0, x)))
    if dtype == "float16":
        return v.convert(v.convert(x, dtype), v.compute_type(dtype))
    if not _is_float(x) or dtype.startswith("float"):
        return v.convert(x, dtype)
    # Out of range, LLVM's result is poison, which could slip past a later bounds check.
    wide = {"uint64": "uint64", "int64": "int64", "uint32": "int64"}.get(dtype, "int32")
    low, high = float(np.iinfo(wide).min), float(np.iinfo(wide).max + 1)
    fits = tirx.And(like(low, x) <= x, x < like(high, x))
    return v.convert(v.convert(tirx.Select(fits, x, like(low, x)), wide), dtype)


def bit_cast(x: Expr, source: str, dtype: str) -> Expr:
    bits = v.reinterpret(v.convert(x, v.storage_type(source)), v.storage_type(dtype))
    return cast(bits, dtype) if dtype == "bool" else v.convert(bits, v.compute_type(dtype))


WRAPPING = ("add", "subtract", "multiply")
DIVISIONS = ("divide", "mod", "floor_divide", "floor_mod")
_MATH = ("exp", "log", "tanh", "sigmoid", "erf", "sin", "cos", "tan", "sinh", "cosh", "log1p", "expm1")
_INVERSE_MATH = ("asin", "acos", "atan", "asinh", "acosh", "atanh")

FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "add": tirx.Add,
    "subtract": tirx.Sub,
    "multiply": tirx.Mul,
    "divide": _divide,
    "mod": _mod,
    "floor_divide": _floor_divide,
    "floor_mod": _floor_mod,
    "power": _power,
    "maximum": partial(_extreme, tirx.Max),
    "minimum": partial(_extreme, tirx.Min),
    "negative": _negative,
    "abs": lambda x: tirx.abs(x) if _is_float(x) else tirx.Select(_less(x, like(0, x)), _negative(x), x),
    "sign": _sign,
    "sqrt": tirx.sqrt,
    "rsqrt": lambda x: like(1, x) / tirx.sqrt(x),
    "floor": partial(_rounding, tirx.floor),
    "ceil": partial(_rounding, tirx.ceil),
    "trunc": partial(_rounding, tirx.trunc),
    "round": partial(_rounding, tirx.nearbyint),
    "equal": tirx.EQ,
    "not_equal": lambda a, b: tirx.Not(tirx.EQ(a, b)),
    "less": _less,
    "less_equal": _less_equal,
    "greater": lambda a, b: _less(b, a),
    "greater_equal": lambda a, b: _less_equal(b, a),
    "isnan": lambda x: tirx.Not(tirx.EQ(x, x)),
    "isinf": lambda x: tirx.EQ(tirx.abs(x), like(math.inf, x)),
    "isfinite": lambda x: tirx.abs(x) < like(math.inf, x),
    "logical_and": tirx.And,
    "logical_or": tirx.Or,
    "logical_xor": v.differ,
    "logical_not": tirx.Not,
    "bitwise_and": tirx.bitwise_and,
    "bitwise_or": tirx.bitwise_or,
    "bitwise_xor": tirx.bitwise_xor,
    "bitwise_not": tirx.bitwise_not,
    "left_shift": partial(_shift, tirx.shift_left),
    "right_shift": partial(_shift, tirx.shift_right),
    "where": tirx.Select,
    **{name: partial(_math, name) for name in _MATH + _INVERSE_MATH},
}


def combiner(combine: str, dtype: str) -> Callable[[Expr, Expr], Expr]:
    on_flags = {"maximum": "logical_or", "add": "logical_or", "minimum": "logical_and", "multiply": "logical_and"}
    if dtype == "bool":
        return FUNCTIONS[on_flags[combine]]
    return partial(wrapping, FUNCTIONS[combine]) if combine in WRAPPING else FUNCTIONS[combine]


def identity(combine: str, dtype: str) -> float:
    """What a reduction starts from."""
    if combine in ("add", "multiply"):
        return int(combine == "multiply")
    if dtype == "bool":
        return int(combine == "minimum")
    low, high = (-math.inf, math.inf) if dtype.startswith("float") else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low if combine == "maximum" else high
