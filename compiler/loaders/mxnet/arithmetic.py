"""MXNet's element-wise operators, casts and reductions."""

from __future__ import annotations

from functools import partial, reduce

import numpy as np

from compiler.errors import UnsupportedAttributeError
from compiler.loaders.mxnet.neural_ops import Converter
from compiler.loaders.mxnet.params import DTYPES
from compiler.loaders.mxnet.symbol import Node
from compiler.loaders.onnx_writer import OnnxWriter, Wire

_UNARY = {name.lower(): name for name in ("Relu", "Sigmoid", "Tanh", "Exp", "Log", "Sqrt", "Abs", "Floor", "Ceil")}
_UNARY |= {"erf": "Erf", "negative": "Neg", "reciprocal": "Reciprocal", "softsign": "Softsign"}
_UNARY |= dict.fromkeys(("_copy", "identity", "BlockGrad", "stop_gradient", "MakeLoss", "make_loss"), "Identity")
# Each operator's names today, and the stem of its old and scalar ones.
_BINARY = {
    "Add": ("elemwise_add broadcast_add broadcast_plus _add add_n ElementWiseSum", "plus"),
    "Sub": ("elemwise_sub broadcast_sub broadcast_minus _sub", "minus"),
    "Mul": ("elemwise_mul broadcast_mul", "mul"),
    "Div": ("elemwise_div broadcast_div", "div"),
    "Pow": ("broadcast_power", "power"),
    "Max": ("broadcast_maximum", "maximum"),
    "Min": ("broadcast_minimum", "minimum"),
}
_COMPARISONS = {"greater": "Greater", "greater_equal": "GreaterOrEqual", "equal": "Equal", "not_equal": "Equal"}
_COMPARISONS |= {"lesser": "Less", "lesser_equal": "LessOrEqual"}


def _is_float(x: Wire) -> bool:
    return np.dtype(x.dtype).kind == "f"


def _unary(kind: str, w: OnnxWriter, node: Node, x: Wire) -> Wire:
    return getattr(w, kind)(x)


def _combine(kind: str, w: OnnxWriter, node: Node, *operands: Wire) -> Wire:
    if kind == "Pow" and not _is_float(operands[0]):  # MXNet rounds it through float32
        raise UnsupportedAttributeError(f"a power of {operands[0].dtype} values is not supported.")
    return reduce(getattr(w, kind), operands)


def _scalar_operands(w: OnnxWriter, node: Node, x: Wire) -> tuple[Wire, Wire]:
    """The scalar takes the tensor's type, unless is_int is false: then integers become float64."""
    if not _is_float(x) and not node.flag("is_int", True):
        x = w.cast(x, "float64")
    elif x.dtype == "bool":
        x = w.cast(x, "int64")
    return x, w.constant(np.array(node.number("scalar", 1), x.dtype))


def _with_scalar(kind: str, order: int, w: OnnxWriter, node: Node, x: Wire) -> Wire:
    return _combine(kind, w, node, *_scalar_operands(w, node, x)[::order])


def _compare(name: str, w: OnnxWriter, node: Node, x: Wire, other: Wire) -> Wire:
    flags = getattr(w, _COMPARISONS[name])(x, other)
    return w.cast(w.Not(flags) if name == "not_equal" else flags, x.dtype)


def _compare_with_scalar(name: str, w: OnnxWriter, node: Node, x: Wire) -> Wire:
    return _compare(name, w, node, *_scalar_operands(w, node, x))


def _elementwise() -> dict[str, Converter]:
    table: dict[str, Converter] = {name: partial(_unary, kind) for name, kind in _UNARY.items()}
    for kind, (names, stem) in _BINARY.items():
        title = stem.title()
        table |= dict.fromkeys((*names.split(), f"_{stem}", f"_{title}"), partial(_combine, kind))
        table |= dict.fromkeys((f"_{stem}_scalar", f"_{title}Scalar"), partial(_with_scalar, kind, 1))
        if kind in ("Sub", "Div", "Pow"):
            table |= dict.fromkeys((f"_r{stem}_scalar", f"_R{title}Scalar"), partial(_with_scalar, kind, -1))
    for name in _COMPARISONS:
        table |= dict.fromkeys((f"_{name}", f"broadcast_{name}"), partial(_compare, name))
        table[f"_{name}_scalar"] = partial(_compare_with_scalar, name)
    return table


def sign(w: OnnxWriter, node: Node, x: Wire) -> Wire:
    """Unlike ONNX's, it gives 0 for NaN."""
    return w.Sub(w.cast(w.Greater(x, 0.0), x.dtype), w.cast(w.Less(x, 0.0), x.dtype))


def clip(w: OnnxWriter, node: Node, x: Wire) -> Wire:
    low, high = (float(np.float32(node.number(key))) for key in ("a_min", "a_max"))
    if low > high:
        raise UnsupportedAttributeError("an a_min above a_max is not supported.")
    return w.Clip(x, low, high)


def cast(w: OnnxWriter, node: Node, x: Wire) -> Wire:
    if node.op == "amp_cast" and x.dtype not in ("float16", "float32"):
        return x
    return w.cast(x, node.choice("dtype", DTYPES))


def where(w: OnnxWriter, node: Node, flags: Wire, a: Wire, b: Wire) -> Wire:
    flags = w.Unsqueeze(flags, list(range(1, a.rank))) if flags.rank < a.rank else flags
    return w.Where(w.cast(flags, "bool"), a, b)


def reduce_axes(kind: str, w: OnnxWriter, node: Node, x: Wire) -> Wire:
    named = node.axes("axis", x.rank)
    axes = [axis for axis in range(x.rank) if not named or (axis in named) != node.flag("exclude")]
    if not axes:  # to ONNX, no axes would mean all of them
        return x
    keep = int(node.flag("keepdims"))
    y = getattr(w, kind)(x, axes, keepdims=keep)
    if kind in ("ReduceMax", "ReduceMin") and _is_float(x):  # MXNet's give NaN for any NaN, which ONNX leaves open
        y = w.Add(y, w.ReduceSum(w.Where(w.IsNaN(x), x, 0.0), axes, keepdims=keep))
    return y if y.rank else w.Reshape(y, [1])


def _position(kind: str, w: OnnxWriter, x: Wire, axis: int, keep: bool) -> Wire:
    """The position of the first extreme value, or else of the first NaN."""
    position = getattr(w, kind)(x, axis=axis, keepdims=int(keep))
    if not _is_float(x):
        return position
    gaps = w.cast(w.IsNaN(x), "float32")
    has_gap = w.Greater(w.ReduceMax(gaps, [axis], keepdims=int(keep)), 0.0)
    return w.Where(has_gap, w.ArgMax(gaps, axis=axis, keepdims=int(keep)), position)


def arg_extreme(kind: str, w: OnnxWriter, node: Node, x: Wire) -> Wire:
    axis = node.integer("axis", None)
    keep = node.flag("keepdims")
    if axis is None or (axis == -1 and node.version < (0, 9, 5)):  # -1 used to stand for no axis
        y = w.Reshape(_position(kind, w, w.Reshape(x, [-1]), 0, keep=True), [1] * (x.rank if keep else 1))
    else:
        y = _position(kind, w, x, axis, keep or x.rank == 1)
    return w.cast(y, x.dtype)


CONVERTERS: dict[str, Converter] = {
    **_elementwise(),
    **{name.lower(): partial(reduce_axes, f"Reduce{name}") for name in ("Sum", "Mean", "Max", "Min", "Prod")},
    **{name.lower(): partial(arg_extreme, name) for name in ("ArgMax", "ArgMin")},
    **dict.fromkeys(("Cast", "cast", "amp_cast"), cast),
    "clip": clip,
    "hard_sigmoid": lambda w, node, x: w.HardSigmoid(x, alpha=node.number("alpha", 0.2), beta=node.number("beta", 0.5)),
    "sign": sign,
    "square": lambda w, node, x: w.Mul(x, x),
    "where": where,
}
