"""Element-wise operators."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from compiler.loaders.onnx_writer import OnnxWriter, Wire

# ln(erfc(z) / t) + z^2 as a polynomial in t = 1 / (1 + z / 2), highest power first. The relative error is under 2e-7.
_ERFC_FIT = (
    0.170872778,
    -0.822152234,
    1.488515889,
    -1.135204,
    0.278868084,
    -0.186288062,
    0.096784189,
    0.37409196,
    1.00002368,
    -1.265512225,
)
_EXPONENT_BITS = 6
_ERFC_TAIL = 4.0  # past this, 1 - erf(z) is less exact than the fit, even in float64


def select(w: OnnxWriter, o: Any, flags: Wire, a: Wire, b: Wire) -> Wire:
    """The first version, in which a vector of flags chooses whole rows."""
    if flags.ranked and flags.rank == 1:
        flags = w.leading(flags, (a if a.ranked else b).rank - 1)
    return w.Where(flags, a, b)


def floor_divide(w: OnnxWriter, o: Any, a: Wire, b: Wire) -> Wire:
    """Where the signs differ, floor(a / b) is one less than the truncated quotient of an `a` moved one towards zero.

    That cannot overflow. Written with Min and Max, it reduces to a / b for free dimensions, which are never negative.
    """
    if a.is_float:
        return w.Floor(w.Div(a, b))
    if a.dtype.startswith("uint"):
        return w.Div(a, b)

    def is_negative(x: Wire) -> Wire:
        return w.Neg(w.Max(w.Min(x, 0.0), -1.0))

    if b.data is not None and np.all(b.data > 0):
        raised = is_negative(a)
        return w.Sub(w.Div(w.Add(a, raised), b), raised)
    turned = is_negative(b)
    raised = w.Mul(is_negative(a), w.Sub(1.0, turned))
    lowered = w.Mul(w.Min(w.Max(a, 0.0), 1.0), turned)
    return w.Sub(w.Div(w.Sub(w.Add(a, raised), lowered), b), w.Add(raised, lowered))


def floor_modulo(w: OnnxWriter, o: Any, a: Wire, b: Wire) -> Wire:
    if not a.is_float:
        return w.Mod(a, b)
    rest = w.Mod(a, b, fmod=1)
    opposed = w.Where(w.Less(b, 0.0), w.Neg(rest), rest)
    return w.Where(w.Less(opposed, 0.0), w.Add(rest, b), rest)


def truncate_divide(w: OnnxWriter, o: Any, a: Wire, b: Wire) -> Wire:
    quotient = w.Div(a, b)
    return w.Where(w.Less(quotient, 0.0), w.Ceil(quotient), w.Floor(quotient)) if a.is_float else quotient


def power(w: OnnxWriter, o: Any, x: Wire, exponent: Wire) -> Wire:
    """Integers are squared and multiplied, since a float would lose their last digits."""
    if x.is_float:
        return w.Pow(x, exponent)
    bits = _EXPONENT_BITS if exponent.data is None else min(int(exponent.data.max()).bit_length(), _EXPONENT_BITS)
    # With a larger exponent, only 0, 1 and -1 do not overflow, and for them its parity is what counts.
    exponent = w.Min(exponent, w.Add(w.Mod(exponent, 2.0), 2.0**_EXPONENT_BITS - 2))
    result = w.scalar(1, x.dtype)
    for bit in range(max(bits, 1)):
        is_set = w.Equal(w.Mod(w.Div(exponent, 2.0**bit), 2.0), 1.0)
        result = w.Mul(result, w.Where(is_set, x, 1.0))
        x = w.Mul(x, x)
    return result


def shift(direction: str, w: OnnxWriter, o: Any, x: Wire, places: Wire) -> Wire:
    """TensorFlow clamps the number of places, and its right shift keeps the sign."""
    unsigned = f"u{x.dtype.removeprefix('u')}"
    places = w.cast(w.Min(w.Max(places, 0.0), float(np.iinfo(x.dtype).bits - 1)), unsigned)

    def shifted(bits: Wire) -> Wire:
        return w.cast(w.BitShift(w.cast(bits, unsigned), places, direction=direction), x.dtype)

    if direction == "LEFT" or x.dtype == unsigned:
        return shifted(x)
    sign = w.Max(w.Min(x, 0.0), -1.0)
    return w.BitwiseXor(shifted(w.BitwiseXor(x, sign)), sign)


def atan2(w: OnnxWriter, o: Any, y: Wire, x: Wire) -> Wire:
    def has_sign_bit(value: Wire) -> Wire:
        return w.Or(w.Less(value, 0.0), w.Less(w.Reciprocal(value), 0.0))

    rise, run = w.Abs(y), w.Abs(x)
    slope = w.Where(w.Equal(rise, run), w.Sign(rise), w.Div(rise, run))  # 0 for two zeros, 1 for two infinities
    angle = w.Atan(slope)
    angle = w.Where(has_sign_bit(x), w.Sub(math.pi, angle), angle)
    return w.Where(has_sign_bit(y), w.Neg(angle), angle)


def erfc(w: OnnxWriter, o: Any, x: Wire) -> Wire:
    """1 - erf(x) would lose every digit of the tail."""
    x = x if x.dtype == "float64" else w.cast(x, "float32")
    t = w.Reciprocal(w.Add(w.Mul(w.Abs(x), 0.5), 1.0))
    fit = w.scalar(_ERFC_FIT[0], x.dtype)
    for coefficient in _ERFC_FIT[1:]:
        fit = w.Add(w.Mul(fit, t), coefficient)
    tail = w.Mul(t, w.Exp(w.Sub(fit, w.Mul(x, x))))
    if x.dtype == "float64":
        return w.Where(w.Greater(x, _ERFC_TAIL), tail, w.Sub(1.0, w.Erf(x)))
    return w.Where(w.Less(x, 0.0), w.Sub(2.0, tail), tail)


def bias_add(w: OnnxWriter, o: Any, x: Wire, bias: Wire) -> Wire:
    channels_first = getattr(o, "data_format", "NHWC").startswith("NC")
    return w.Add(x, w.leading(bias, x.rank - 2) if channels_first else bias)


def add_all(w: OnnxWriter, o: Any, *terms: Wire) -> Wire:
    return reduce(w.Add, terms)


def rounded(kind: str, w: OnnxWriter, o: Any, x: Wire) -> Wire:
    return getattr(w, kind)(x) if x.is_float else x


def bucketize(w: OnnxWriter, o: Any, x: Wire) -> Wire:
    """How many boundaries are not above each value. Integers are compared as floats, and NaN passes them all."""
    x = x if x.is_float else w.cast(x, "float32")
    boundaries = np.array([] if o.boundaries is None else o.boundaries, np.float32).astype(x.dtype)
    return w.ReduceSum(w.cast(w.Not(w.Less(w.leading(x, 1), boundaries)), "int32"), [-1], keepdims=0)


CONVERTERS: dict[str, Callable[..., Any]] = {
    "Bucketize": bucketize,
    "AddN": add_all,
    "Atan2": atan2,
    "BiasAdd": bias_add,
    "BiasAddV1": bias_add,
    "ClipByValue": lambda w, o, x, low, high: w.Max(w.Min(x, high), low),
    "Erfc": erfc,
    "FloorDiv": floor_divide,
    "FloorMod": floor_modulo,
    "Greater": lambda w, o, a, b: w.Greater(a, b),
    "IsInf": lambda w, o, x: w.Equal(w.Abs(x), math.inf),
    "LeftShift": partial(shift, "LEFT"),
    "Less": lambda w, o, a, b: w.Less(a, b),
    "Log": lambda w, o, x: w.Log(x),
    "Mod": lambda w, o, a, b: w.Mod(a, b, fmod=1),
    "Pow": power,
    "RightShift": partial(shift, "RIGHT"),
    "Round": partial(rounded, "Round"),
    "Select": select,
    "SelectV2": lambda w, o, flags, a, b: w.Where(flags, a, b),
    "TruncateDiv": truncate_divide,
    "TruncateMod": lambda w, o, a, b: w.Mod(a, b, fmod=1),
}
