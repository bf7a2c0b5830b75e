"""Operators whose operands the TorchScript exporter leaves in types that ONNX does not take, or converts wrongly."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from compiler.loaders.pytorch.operators.arguments import Conversion, on_floats, promoted
from compiler.loaders.pytorch.operators.division import power
from compiler.loaders.pytorch.terms import Term, Writer, result_type, working_type

_ON_FLOATS = ("Acos", "Asin", "Atan", "Cos", "Erf", "Exp", "Log", "Reciprocal", "Sigmoid", "Sin", "Sqrt", "Tan", "Tanh")
_COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}
_ON_BITS = {"and": "And", "or": "Or", "xor": "Xor"}


def _is_data(*operands: Any) -> bool:
    """These names also belong to operators on lists and text."""
    return all(isinstance(x, Term | int | float) for x in operands)


def _unless_float(conversion: Conversion) -> Conversion:
    def convert(o: Writer, *operands: Any) -> Any:
        if not _is_data(*operands) or all(x.is_float for x in operands if isinstance(x, Term)):
            return NotImplemented
        return conversion(o, *operands)

    return convert


def _if_flags(conversion: Conversion) -> Conversion:
    def convert(o: Writer, x: Any, *operands: Any) -> Any:
        return conversion(o, x, *operands) if isinstance(x, Term) and x.known_dtype == torch.bool else NotImplemented

    return convert


def _node(kind: str) -> Conversion:
    return lambda o, *operands: o.node(kind, *operands)


def _compare(kind: str, o: Writer, x: Any, y: Any) -> Any:
    if not _is_data(x, y):
        return NotImplemented
    dtype = result_type(x, y)
    return o.node(kind, *(o.term(z, dtype).to(working_type(dtype)) for z in (x, y)))


def _differ(o: Writer, x: Any, y: Any) -> Any:
    return ~_compare("Equal", o, x, y) if _is_data(x, y) else NotImplemented


def _sum(kind: str, o: Writer, x: Any, y: Any, scale: Any = 1) -> Term:
    def combine(o: Writer, x: Term, y: Term) -> Term:
        return o.node(kind, x, y if scale == 1 else y * o.term(scale, y.dtype))

    return promoted(combine)(o, x, y)


def _on_bits(kind: str, o: Writer, x: Any, y: Any) -> Term:
    dtype = result_type(x, y)
    return o.node(kind if dtype == torch.bool else f"Bitwise{kind}", o.term(x, dtype), o.term(y, dtype))


def _where(o: Writer, condition: Any, *choices: Any) -> Any:
    if not choices:
        return NotImplemented
    dtype = result_type(*choices)
    return o.Where(o.term(condition, torch.bool), *(o.term(x, dtype) for x in choices))


def _clamp(o: Writer, x: Term, low: Any, high: Any) -> Any:
    """The exporter would round the limits to the tensor's type."""
    dtype = result_type(x, *(limit for limit in (low, high) if limit is not None))
    if dtype == x.dtype and x.is_float:
        return NotImplemented
    x = x.to(working_type(dtype))
    for kind, limit in (("Max", low), ("Min", high)):
        x = x if limit is None else o.node(kind, x, o.term(limit, x.dtype))
    return x.to(dtype)


def _larger_or_smaller(kind: str, o: Writer, *operands: Any) -> Any:
    """These names also belong to reductions."""
    return promoted(_node(kind))(o, *operands) if len(operands) == 2 else NotImplemented


CONVERSIONS: dict[str, Conversion] = {
    **{kind.lower(): _unless_float(on_floats(_node(kind))) for kind in _ON_FLOATS},
    **{name: _unless_float(lambda o, x: o.Identity(x)) for name in ("ceil", "floor")},
    **{name: partial(_compare, kind) for name, kind in _COMPARISONS.items()},
    **{
        form.format(name): partial(_on_bits, kind)
        for name, kind in _ON_BITS.items()
        for form in ("__{}__", "bitwise_{}")
    },
    "ne": _differ,
    "add": _unless_float(partial(_sum, "Add")),
    "sub": _unless_float(partial(_sum, "Sub")),
    "rsub": _unless_float(lambda o, x, y, scale: _sum("Sub", o, y, x, scale)),
    "mul": _unless_float(promoted(_node("Mul"))),
    "max": _unless_float(partial(_larger_or_smaller, "Max")),
    "min": _unless_float(partial(_larger_or_smaller, "Min")),
    "maximum": _unless_float(promoted(_node("Max"))),
    "minimum": _unless_float(promoted(_node("Min"))),
    "square": _unless_float(lambda o, x: power(o, x, 2)),
    "rsqrt": _unless_float(on_floats(lambda o, x: 1 / o.Sqrt(x))),
    "clamp": _clamp,
    "clamp_min": lambda o, x, low: _clamp(o, x, low, None),
    "clamp_max": lambda o, x, high: _clamp(o, x, None, high),
    "where": _where,
}

# The exporter of programs promotes operands itself, but then does arithmetic on flags.
PROGRAM_CONVERSIONS = {name: _if_flags(CONVERSIONS[name]) for name in ("add", "clamp", "clamp_min", "clamp_max")}
