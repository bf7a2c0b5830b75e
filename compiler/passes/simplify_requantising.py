"""Shortens the formulas that quantise a value and dequantise it again, which can cost more than an integer product.

    float(int8(clip(round(x) + zero, low, high))) - zero    ->    clip(round(x), low - zero, high - zero)
    clip(round(relu(x)), low, high)                         ->    clip(round(x), max(low, 0), high)
    (total * units + bias) / scale                          ->    total * (units / scale) + bias / scale

The last rule rounds differently, as every library's integer kernels do, so only integer products get it.
"""

from __future__ import annotations

import numpy as np

from compiler.ir import formula as f
from compiler.ir import ops
from compiler.ir.formula import Formula
from compiler.ir.graph import Graph, Value
from compiler.passes.avoid_division import multiplied

_NARROW = ("int8", "uint8", "int16")


def _clipped(x: Formula) -> tuple[Formula, float, float, float] | None:
    """As clip(rounded + offset, low, high), all whole numbers."""
    if x.op != "minimum" or (inner := x.args[0]).op != "maximum" or {x.args[1].op, inner.args[1].op} != {"const"}:
        return None
    steps, offset = inner.args[0], 0.0
    if steps.op == "add" and steps.args[1].op == "const":
        steps, offset = steps.args[0], steps.args[1].value
    numbers = (offset, inner.args[1].value, x.args[1].value)
    whole = all(abs(number) < 2**16 and number % 1 == 0 for number in numbers) and numbers[1] <= numbers[2]
    return (steps, *numbers) if steps.op == "round" and x.dtype == "float32" and whole else None


def _clip(steps: Formula, offset: float, low: float, high: float) -> Formula:
    """The reverse of `_clipped`. An activation's own bounds, as of ReLU6, are taken into these."""
    while (x := steps.args[0]).op in ("maximum", "minimum") and x.args[1].op == "const":
        if np.isnan(bound := float(np.clip(np.float32(x.args[1].value).round() + offset, low, high))):
            break
        low, high = (bound, high) if x.op == "maximum" else (low, bound)
        steps = f.apply("round", x.args[0])
    return f.apply("minimum", f.apply("maximum", steps + offset if offset else steps, low), high)


def is_exact_cast(x: Formula) -> bool:
    """Whether it turns a float into an integer that equals it."""
    if x.op != "cast" or x.dtype not in _NARROW or x.args[0].dtype != "float32" or not (clip := _clipped(x.args[0])):
        return False
    return np.iinfo(x.dtype).min <= clip[2] <= clip[3] <= np.iinfo(x.dtype).max


def _exactly(part: Formula) -> Formula:
    if part.op == "cast" and part.dtype == "float32" and is_exact_cast(part.args[0]):
        return part.args[0].args[0]
    if part.op in ("add", "subtract") and part.args[1].op == "const" and (clip := _clipped(part.args[0])):
        shift = part.args[1].value * (1 if part.op == "add" else -1)
        if shift % 1 == 0 and abs(shift) < 2**16:
            return _clip(clip[0], *(number + shift for number in clip[1:]))
    return _clip(*clip) if (clip := _clipped(part)) else part


def _times(x: Formula, factor: float) -> Formula | None:
    """Only where that takes no further multiplication."""
    if x.op == "const":
        return f.const(x.value * factor, x.dtype)
    if x.op == "read" and x.value.is_constant and x.value.data.size == max(x.value.shape, default=1):
        return Value.constant((x.value.data.astype(np.float64) * factor).astype(x.dtype)).read()
    if x.op == "multiply" and (scaled := _times(x.args[1], factor)):
        return x.args[0] * scaled
    if x.op == "add" or (x.op in ("maximum", "minimum") and factor > 0):
        a, b = (_times(arg, factor) for arg in x.args)
        return f.apply(x.op, a, b) if a and b else None
    return None


def _nearly(part: Formula) -> Formula:
    part = multiplied(part)
    by_number = part.op == "multiply" and part.dtype == "float32" and part.args[1].op == "const"
    return (by_number and _times(part.args[0], part.args[1].value)) or part


def simplify_requantising(graph: Graph) -> None:
    for node in graph.nodes:
        if not node.formula:
            continue
        node.formula = node.formula.rewrite(_exactly)
        if isinstance(node.op, ops.Conv | ops.MatMul) and node.op.instruction and node.op.instruction.total == "int32":
            node.formula = node.formula.rewrite(_nearly).rewrite(_exactly)
            if is_exact_cast(node.formula):  # the store converts it, and needs no check of its range
                node.formula = node.formula.args[0]
