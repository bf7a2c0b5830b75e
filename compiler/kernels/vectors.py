"""Small helpers over TIR expressions. An `Index` may be a plain integer, which folds while the kernel is built."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import tvm
from tvm import tirx
from tvm.tirx.script import builder as T

Expr: TypeAlias = Any
Index: TypeAlias = Any


def storage_type(dtype: str) -> str:
    return {"bool": "uint8", "bfloat16": "uint16"}.get(dtype, dtype)


def compute_type(dtype: str) -> str:
    return "float32" if dtype in ("float16", "bfloat16") else dtype


def compute_bytes(dtype: str) -> int:
    return np.dtype(compute_type(dtype)).itemsize


def element_type(x: Expr) -> str:
    return str(x.ty).partition("x")[0]


def lanes_of(x: Expr) -> int:
    return int(str(x.ty).partition("x")[2] or 1)


def vector_type(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def index(x: Index) -> Expr:
    return tirx.const(x, "int64") if isinstance(x, int) else x


def bind(x: Index) -> Index:
    """Names a value, so that it is computed once.

    The value goes through memory, a trip that LLVM removes: TVM's simplifier looks behind plain names, and takes
    exponential time over a chain of them.
    """
    if isinstance(x, int | tirx.IntImm | tirx.FloatImm | tvm.ir.Var):
        return x
    if element_type(x) == "bool":  # TVM can neither store nor name a vector of flags
        return x if lanes_of(x) > 1 else T.Bind(x)
    cell = T.alloc_buffer((1,), str(x.ty), scope="local", layout=None)
    T.buffer_store(cell, x, [0])
    return T.Bind(cell[0])


def splat(x: Expr, lanes: int) -> Expr:
    return x if lanes_of(x) == lanes else tirx.Broadcast(x, lanes)


def constant(value: float, dtype: str, lanes: int = 1) -> Expr:
    return splat(tirx.const(value, dtype), lanes)


def like(value: float, x: Expr) -> Expr:
    return constant(value, element_type(x), lanes_of(x))


def convert(x: Expr, dtype: str) -> Expr:
    return x if element_type(x) == dtype else tirx.Cast(vector_type(dtype, lanes_of(x)), x)


def as_index(x: Expr) -> Expr:
    return bind(convert(x, "int64"))


def reinterpret(x: Expr, dtype: str) -> Expr:
    return tirx.reinterpret(vector_type(dtype, lanes_of(x)), x)


def lane(x: Expr, number: int) -> Expr:
    return x if lanes_of(x) == 1 else tirx.Shuffle([x], [number])


def part(x: Expr, start: int, count: int) -> Expr:
    return x if lanes_of(x) == count else tirx.Shuffle([x], list(range(start, start + count)))


def per_lane(function: Callable[..., Expr], *args: Expr) -> Expr:
    """Apply a scalar function to each lane."""
    lanes = lanes_of(args[0])
    results = [function(*(lane(arg, i) for arg in args)) for i in range(lanes)]
    return results[0] if lanes == 1 else tirx.Shuffle(results, list(range(lanes)))


def across_lanes(combine: Callable[[Expr, Expr], Expr], x: Expr) -> Expr:
    """Combine a vector's lanes into one scalar, by halves."""
    x = bind(x)
    while (half := lanes_of(x) // 2) >= 1:
        low, high = (bind(tirx.Shuffle([x], list(range(start, start + half)))) for start in (0, half))
        x = bind(combine(low, high))
    return x


def least(a: Index, b: Index) -> Index:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else tirx.Min(index(a), index(b))


def most(a: Index, b: Index) -> Index:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else tirx.Max(index(a), index(b))


def quotient(a: Index, b: Index) -> Index:
    """For operands that are not negative: unsigned division is the cheaper one."""
    if isinstance(b, int) and (b <= 1 or isinstance(a, int)):
        return a if b <= 1 else a // b
    return convert(tirx.Div(convert(index(a), "uint64"), convert(index(b), "uint64")), "int64")


def differ(a: Expr, b: Expr) -> Expr:
    """Of flags, which TVM would compare as floats."""
    return tirx.And(tirx.Or(a, b), tirx.Not(tirx.And(a, b)))


def floor_quotient(a: Index, b: Index) -> Index:
    """For sizes, where dividing by 0 gives 0. TVM's own floordiv lowers to a form that cannot be nested."""
    a = index(a)
    if not isinstance(b, int):
        a = tirx.Select(b == 0, b, a)
        b = bind(tirx.Select(b == 0, b + 1, b))
    a, b = bind(a), index(b)
    whole = bind(tirx.Div(a, b))
    return bind(whole - convert(tirx.And(tirx.NE(whole * b, a), differ(a < 0, b < 0)), "int64"))


def unravel(flat: Index, extents: Sequence[Index]) -> list[Index]:
    """A row-major position as coordinates."""
    coordinates = []
    for extent in reversed(extents[1:]):
        outer = bind(quotient(flat, extent))
        coordinates.append(0 if isinstance(extent, int) and extent == 1 else bind(flat - outer * extent))
        flat = outer
    return [flat, *reversed(coordinates)] if extents else []


def within(position: Index, extent: Index) -> Expr:
    """0 <= position < extent."""
    position = convert(index(position), "int64")
    return tirx.And(like(0, position) <= position, position < splat(index(extent), lanes_of(position)))
