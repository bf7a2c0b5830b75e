"""Sizes, tensors and formulas as GPU source text. Nothing from the model appears in it but numbers."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from compiler.ir import sizes
from compiler.ir.formula import Formula
from compiler.ir.layout import Layout
from compiler.ir.ops import Window
from compiler.ir.sizes import Size
from compiler.kernels.builder import Fault
from compiler.kernels.formulas import BoundFormula
from compiler.kernels.scalar_ops import DIVISIONS

_SIZE_FUNCTIONS = {
    "add": "({} + {})".format,
    "mul": "({} * {})".format,
    "floordiv": "floor_quotient({}, {})".format,
    "min": "min({}, {})".format,
    "max": "max({}, {})".format,
}

# In these, T is the operands' type, and U is an unsigned type in which integers wrap without being undefined.
_ANY = {
    **{"equal": "{0} == {1}", "not_equal": "{0} != {1}", "less": "{0} < {1}", "less_equal": "{0} <= {1}"},
    **{"greater": "{0} > {1}", "greater_equal": "{0} >= {1}", "isnan": "{0} != {0}", "where": "{0} ? {1} : {2}"},
    **{"logical_and": "{0} && {1}", "logical_or": "{0} || {1}", "logical_xor": "{0} != {1}", "logical_not": "!{0}"},
    "maximum": "{0} > {1} || {0} != {0} ? {0} : {1}",
    "minimum": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "sign": "{0} > 0 ? ({T})1 : {0} < 0 ? ({T})-1 : {0}",
}
_FLOAT_CALLS = (
    "exp log tanh erf sin cos tan sinh cosh asin acos atan asinh acosh atanh sqrt floor ceil trunc log1p expm1"
)
_FLOAT = {
    **_ANY,
    **{name: f"{name}({{0}})" for name in _FLOAT_CALLS.split()},
    **{"add": "{0} + {1}", "subtract": "{0} - {1}", "multiply": "{0} * {1}", "divide": "{0} / {1}"},
    **{"negative": "-{0}", "abs": "fabs({0})", "round": "rint({0})", "rsqrt": "1 / sqrt({0})"},
    **{"isinf": "fabs({0}) == INFINITE", "isfinite": "fabs({0}) < INFINITE", "sigmoid": "1 / (1 + exp(-{0}))"},
    **{
        "power": "{1} == 2 ? {0} * {0} : pow({0}, ({T}){1})",
        "mod": "fmod({0}, {1})",
        "floor_divide": "floor({0} / {1})",
    },
    "floor_mod": "fmod({0}, {1}) + (fmod({0}, {1}) != 0 && ({0} < 0) != ({1} < 0) ? {1} : 0)",
}
_UNSAFE = "({1} == 0 || ({1} < 0 && {1} == -1))"
_ROUNDS_UP = f"(!{_UNSAFE} && {{0}} % {{1}} != 0 && ({{0}} < 0) != ({{1}} < 0))"
_INTEGER = {
    **_ANY,
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), "{0}"),
    **{"add": "({U}){0} + ({U}){1}", "subtract": "({U}){0} - ({U}){1}", "multiply": "({U}){0} * ({U}){1}"},
    **{"negative": "0 - ({U}){0}", "abs": "{0} < 0 ? ({T})(0 - ({U}){0}) : {0}"},
    **{"bitwise_and": "{0} & {1}", "bitwise_or": "{0} | {1}", "bitwise_xor": "{0} ^ {1}", "bitwise_not": "~{0}"},
    "divide": f"{_UNSAFE} ? ({{T}})(0 - ({{U}}){{0}}) : {{0}} / {{1}}",
    "mod": f"{_UNSAFE} ? 0 : {{0}} % {{1}}",
    "floor_divide": f"({_UNSAFE} ? ({{T}})(0 - ({{U}}){{0}}) : {{0}} / {{1}}) - {_ROUNDS_UP}",
    "floor_mod": f"({_UNSAFE} ? 0 : {{0}} % {{1}}) + ({_ROUNDS_UP} ? {{1}} : 0)",
    "left_shift": "(u64){1} < 8 * sizeof({T}) ? ({U}){0} << {1} : 0",
    "right_shift": "(u64){1} < 8 * sizeof({T}) ? {0} >> {1} : {0} >> (8 * sizeof({T}) - 1) >> 1",
}


class NotForGpuError(Exception):
    """What the model has that the GPU back end lacks."""


def size(extent: Size) -> str:
    return f"({sizes.translate(extent, lambda symbol: f'(int)size{symbol.index}', _SIZE_FUNCTIONS)})"


def count(extents: Sequence[Size]) -> str:
    return size(sizes.product(extents))


def storage_type(dtype: str) -> str:
    named = {"float32": "float", "float64": "double", "float16": "u16", "bool": "u8"}
    return named.get(dtype) or f"{dtype[0]}{8 * np.dtype(dtype).itemsize}"


def compute_type(dtype: str) -> str:
    return storage_type("float32" if dtype == "float16" else dtype)


def literal(value: float, dtype: str) -> str:
    if not dtype.startswith("float"):
        return f"({compute_type(dtype)}){int(value) % 2**64}ul"
    with np.errstate(over="ignore"):
        value = float(value if dtype == "float64" else np.float32(value))
    if not math.isfinite(value):
        return "NOT_A_NUMBER" if math.isnan(value) else "INFINITE" if value > 0 else "(-INFINITE)"
    return f"({value!r}{'' if dtype == 'float64' else 'f'})"


def apply(op: str, dtype: str, *args: str) -> str:
    """`dtype` is the operands'. The arguments must be plain names."""
    table = _FLOAT if dtype.startswith("float") else _INTEGER
    if op not in table:
        raise NotForGpuError(f"{op} of {dtype}")
    return table[op].format(*args, T=compute_type(dtype), U="u64" if dtype.endswith("64") else "u32")


def _cast(x: str, source: str, dtype: str) -> str:
    if dtype == "bool":
        return f"{x} != 0"
    if dtype == "float16":
        return f"from_half(to_half((float){x}))"
    if not source.startswith("float") or dtype.startswith("float"):
        return x
    wide = {"uint64": "uint64", "int64": "int64", "uint32": "int64"}.get(dtype, "int32")  # as on the CPU
    low, high = (literal(bound, source) for bound in (np.iinfo(wide).min, np.iinfo(wide).max + 1))
    return f"({storage_type(wide)})({low} <= {x} && {x} < {high} ? {x} : {low})"


def unravel(flat: str, extents: Sequence[Size], prefix: str) -> tuple[str, list[str]]:
    """Declarations of a row-major position's coordinates, and their names."""
    names, lines = [f"{prefix}{axis}" for axis in range(len(extents))], []
    for axis, (name, extent) in enumerate(zip(names, extents, strict=True)):
        divisor = size(sizes.maximum(sizes.product(extents[axis + 1 :]), 1))
        wrap = f" % (u32){size(sizes.maximum(extent, 1))}" if axis else ""
        lines.append(f"const int {name} = (u32)({flat}) / (u32){divisor}{wrap};")
    return "\n".join(lines), names


def reached(window: Window, pixel: Sequence[str], tap: Sequence[str]) -> list[str]:
    """The position in the input that a tap of a pixel's window reads."""
    axes = zip(pixel, window.strides, window.before, tap, window.dilations, strict=True)
    return [f"{at} * {stride} - {size(before)} + {step} * {dilation}" for at, stride, before, step, dilation in axes]


def within(place: Sequence[str], extents: Sequence[Size], margins: Sequence[tuple[int, int]] | None = None) -> str:
    """It is joined with &, since && would make a branch of each read that depends on it."""
    axes = zip(place, extents, margins or [(0, 0)] * len(place), strict=True)
    return " & ".join(f"((u32)({at} + {low}) < (u32){size(extent + low + high)})" for at, extent, (low, high) in axes)


def offset(layout: Layout, position: Sequence[str]) -> str:
    terms = [f"({at}) * {size(stride)}" for at, stride in zip(position, layout.strides, strict=True) if stride != 0]
    return " + ".join(terms) or "0"


def widened(stored: str, dtype: str) -> str:
    """An element as it is stored, in the type that is computed with."""
    return {"float16": f"from_half({stored})", "bool": f"({stored} != 0)"}.get(dtype, stored)


def narrowed(value: str, dtype: str) -> str:
    """A value as it is stored."""
    return f"to_half({value})" if dtype == "float16" else value


def load(number: int, layout: Layout, position: Sequence[str]) -> str:
    return widened(f"tensor{number}[{offset(layout, position)}]", layout.dtype)


def evaluate(
    bound: BoundFormula,
    first_tensor: int,
    position: Sequence[str],
    result: str | None = None,
    read: Mapping[Formula, str] | None = None,
) -> tuple[str, str]:
    """Statements, and the name of their value. `read` gives the parts that have been read already."""
    names: dict[Formula, str] = {}
    lines = []
    for part in bound.formula.parts():
        args = [names[arg] for arg in part.args]
        if read and part in read:
            value = read[part]
        elif part.op == "result":
            assert result is not None
            value = result
        elif part.op == "const":
            value = literal(part.value, part.dtype)
        elif part.op in ("size", "axis"):
            value = size(part.value) if part.op == "size" else position[part.value]
        elif part.op == "read":
            value = load(first_tensor + part.value, bound.operands[part.value], position)
        elif part.op in ("fetch", "lookup"):
            layout = bound.operands[part.value]
            inside = [f"(u64)(i64){at} < (u64){size(extent)}" for at, extent in zip(args, layout.shape, strict=True)]
            if part.op == "lookup":
                lines += [f"if (!({test})) FAIL({Fault.INDEX});" for test in inside]
            clamped = [f"{test} ? (int){at} : 0" for test, at in zip(inside, args, strict=True)]
            value = load(first_tensor + part.value, layout, clamped)
        elif part.op == "cast":
            value = _cast(args[0], part.args[0].dtype, part.dtype)
        elif part.op == "require":
            lines.append(f"if (!{args[0]}) FAIL({Fault.VALUE});")
            value = args[1]
        else:
            if part.op in DIVISIONS and not part.dtype.startswith("float"):
                lines.append(f"if ({args[1]} == 0) FAIL({Fault.DIVISION});")
            value = apply(part.op, part.args[-1 if part.op == "where" else 0].dtype, *args)
        names[part], kind = f"v{len(names)}", compute_type(part.dtype)
        lines.append(f"const {kind} {names[part]} = ({kind})({value});")
    return "\n".join(lines), names[bound.formula]
