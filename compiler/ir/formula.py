"""Formulas: how one element of a tensor is computed. Fusing two operators is substituting one formula into another.

Leaves, with their `value`:

    const    a number
    size     a Size
    axis     an axis number: the position along that axis of the element being computed
    read     a tensor, broadcast to the shape being computed and read at the same position
    result   none: what the kernel's main operator gave for this position

`fetch` reads its `value` at the position that its arguments give, clamped into the tensor. `lookup` does the same,
and fails the run where it had to clamp. `require` gives its second argument, and fails the run where its first
is false. `cast` and `bit_cast` change the type. Every other `op` names a function in `kernels/scalar_ops.py`.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from compiler.ir.sizes import Size

TENSOR_OPS = ("read", "fetch", "lookup")
PREDICATES = frozenset(
    {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "isnan", "isinf", "isfinite"}
    | {"logical_and", "logical_or", "logical_xor", "logical_not"}
)


@dataclass(frozen=True, eq=False)
class Formula:
    """Made only by `make`, which interns: equal formulas are one object, so shared parts are computed once."""

    op: str
    dtype: str
    args: tuple[Formula, ...]
    value: Any

    def __add__(self, other: Formula | float) -> Formula:
        return apply("add", self, other)

    def __sub__(self, other: Formula | float) -> Formula:
        return apply("subtract", self, other)

    def __mul__(self, other: Formula | float) -> Formula:
        return apply("multiply", self, other)

    def __truediv__(self, other: Formula | float) -> Formula:
        return apply("divide", self, other)

    def parts(self) -> Iterator[Formula]:
        """Each distinct part once, arguments before their users."""
        seen: set[Formula] = set()
        pending = [(self, False)]
        while pending:
            part, expanded = pending.pop()
            if expanded:
                yield part
            elif part not in seen:
                seen.add(part)
                pending += [(part, True), *((arg, False) for arg in reversed(part.args))]

    def tensors(self) -> list[Any]:
        return list(dict.fromkeys(part.value for part in self.parts() if part.op in TENSOR_OPS))

    def is_pointwise(self) -> bool:
        """Whether it ignores its position, so that axes may be merged or split under it."""
        return not any(part.op in ("axis", "fetch", "lookup") for part in self.parts())

    def rewrite(self, change: Callable[[Formula], Formula]) -> Formula:
        """Apply `change` to every part, from the leaves up."""
        done: dict[Formula, Formula] = {}
        for part in self.parts():
            done[part] = change(make(part.op, part.dtype, tuple(done[arg] for arg in part.args), part.value))
        return done[self]

    def substitute(self, old: Formula, new: Formula) -> Formula:
        return self.rewrite(lambda part: new if part is old else part)


_interned: weakref.WeakValueDictionary[tuple[Any, ...], Formula] = weakref.WeakValueDictionary()


def make(op: str, dtype: str, args: tuple[Formula, ...] = (), value: Any = None) -> Formula:
    # repr keeps -0.0 apart from 0.0, and makes NaN equal to itself.
    key = (op, dtype, args, repr(value) if op == "const" else value)
    return _interned.setdefault(key, Formula(op, dtype, args, value))


def const(value: float, dtype: str) -> Formula:
    return make("const", dtype, value=float(value) if dtype.startswith("float") else int(value))


def size(extent: Size, dtype: str = "int64") -> Formula:
    return const(extent, dtype) if isinstance(extent, int) else make("size", dtype, value=extent)


def axis(number: int) -> Formula:
    return make("axis", "int64", value=number)


def result(dtype: str) -> Formula:
    return make("result", dtype)


def cast(x: Formula, dtype: str) -> Formula:
    return x if x.dtype == dtype else make("cast", dtype, (x,))


def apply(op: str, *args: Formula | float) -> Formula:
    """Plain numbers take the type of the last formula among the arguments."""
    dtype = next(arg.dtype for arg in reversed(args) if isinstance(arg, Formula))
    parts = tuple(arg if isinstance(arg, Formula) else const(arg, dtype) for arg in args)
    return make(op, "bool" if op in PREDICATES else dtype, parts)
