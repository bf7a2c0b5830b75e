"""Division, remainders, shifts and powers: exact for every integer, whatever its sign."""

from __future__ import annotations

from functools import reduce
from typing import Any

import torch

from compiler.loaders.pytorch.operators.arguments import Conversion, on_floats, promoted
from compiler.loaders.pytorch.terms import Term, Writer, result_type

_EXPONENT_BITS = 6  # a higher power of anything but 0, 1 and -1 overflows


def truncate(o: Writer, x: Term) -> Term:
    return o.Where(x < 0, o.Ceil(x), o.Floor(x)) if x.is_float else x


def _has_other_sign(rest: Term, y: Term) -> Term:
    return ((rest < 0) & (y > 0)) | ((rest > 0) & (y < 0))


def _fmod(o: Writer, x: Term, y: Term) -> Term:
    return o.Mod(x, y, fmod=1) if x.is_float else x - x / y * y


def _remainder(o: Writer, x: Term, y: Term) -> Term:
    if not x.is_float:
        return o.Mod(x, y)
    rest = _fmod(o, x, y)
    return o.Where(_has_other_sign(rest, y), rest + y, rest)


def _floor_divide(o: Writer, x: Term, y: Term) -> Term:
    if not x.is_float:
        # The two remainders are equal, or differ by y. This cannot overflow, and the importer folds it for sizes.
        quotient = x / y
        return quotient + (x - quotient * y - o.Mod(x, y)) / y
    # floor(x / y) is one too high where the quotient rounds up to a whole number, as 1 / 0.1 does.
    rest = _fmod(o, x, y)
    quotient = (x - rest) / y - _has_other_sign(rest, y).to(x.dtype)
    whole = o.Floor(quotient)
    return o.Where(y.equals(0), x / y, o.Where(quotient - whole > 0.5, whole + 1, whole))


_ROUNDINGS = {
    None: on_floats(lambda o, x, y: x / y),
    "trunc": promoted(lambda o, x, y: truncate(o, x / y)),
    "floor": promoted(_floor_divide),
}


def divide(o: Writer, x: Any, y: Any, rounding: str | None = None) -> Any:
    is_plain = all(not isinstance(z, Term) or z.known_dtype in (None, torch.float32) for z in (x, y))
    if rounding is None and is_plain:
        return NotImplemented
    return _ROUNDINGS[rounding](o, x, y)


def _power_of_two(o: Writer, count: Term, limit: int) -> Term:
    """2 ** count in int64, and 0 where the count is negative or reaches `limit`. ONNX shifts only unsigned numbers."""
    powers = o.constant(1 << torch.tensor([*range(limit), 64]), torch.int64)
    count = count.to(torch.int64)
    return o.Gather(powers, o.Where((count >= 0) & (count < limit), count, limit))


def _is_small_count(count: Any, dtype: Any) -> bool:
    return isinstance(count, int) and 0 <= count < torch.iinfo(dtype).bits - 1


def shift_left(o: Writer, x: Any, count: Any) -> Term:
    dtype = result_type(x, count)
    if _is_small_count(count, dtype):  # arithmetic, which the importer folds for sizes
        return o.term(x, dtype) * 2**count
    return o.term(x, dtype) * _power_of_two(o, o.term(count, dtype), 64).to(dtype)


def shift_right(o: Writer, x: Any, count: Any) -> Term:
    dtype = result_type(x, count)
    if _is_small_count(count, dtype):
        return _floor_divide(o, o.term(x, dtype), o.term(2**count, dtype))
    wide = o.term(x, dtype).to(torch.int64)
    divisor = _power_of_two(o, o.term(count, dtype), 63)
    all_out = divisor.equals(0)
    return o.Where(all_out, -(wide < 0).to(torch.int64), _floor_divide(o, wide, o.Where(all_out, 1, divisor))).to(dtype)


def _integer_power(o: Writer, x: Term, exponent: Term) -> Term:
    parity = o.Mod(exponent, 2)
    top = 2**_EXPONENT_BITS - 2
    bits = o.Where((exponent < 0) | (exponent > top), parity + top, exponent)
    factors, square = [], x
    for bit in range(_EXPONENT_BITS):
        factors.append(o.Where(o.BitwiseAnd(bits, 1 << bit) > 0, square, 1))
        square = square * square
    return o.Where((exponent < 0) & ~abs(x).equals(1), 0, reduce(o.Mul, factors))


def power(o: Writer, x: Any, exponent: Any) -> Any:
    """ONNX's Pow goes through floats, which hold only an integer's first digits."""
    if any(isinstance(z, Term) and z.known_dtype is None for z in (x, exponent)):
        return NotImplemented
    dtype = result_type(x, exponent)
    if dtype.is_floating_point:
        return o.Pow(o.term(x, dtype), o.term(exponent, dtype))
    if isinstance(exponent, int) and 0 < exponent < 2**_EXPONENT_BITS and dtype != torch.bool:
        return reduce(o.Mul, [o.term(x, dtype)] * exponent)
    return promoted(_integer_power)(o, x, exponent)


CONVERSIONS: dict[str, Conversion] = {
    "div": divide,
    "floor_divide": _ROUNDINGS["floor"],
    "floordiv": _ROUNDINGS["floor"],
    "fmod": promoted(_fmod),
    "remainder": promoted(_remainder),
    "__lshift__": shift_left,
    "bitwise_left_shift": shift_left,
    "__rshift__": shift_right,
    "bitwise_right_shift": shift_right,
    "pow": power,
    "trunc": promoted(truncate),
    "frac": promoted(lambda o, x: x - truncate(o, x)),
}
