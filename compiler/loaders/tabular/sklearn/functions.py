"""FunctionTransformer, for numpy's and scipy's functions of one element."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from compiler.errors import InputError
from compiler.loaders.onnx_writer import OnnxWriter, Wire
from compiler.loaders.pickles.allowed import function_name
from compiler.loaders.pickles.stored import Stored
from compiler.loaders.tabular.sklearn.prediction import for_classes
from compiler.loaders.tabular.table import Table


def log1p(o: OnnxWriter, x: Wire) -> Wire:
    """The ratio cancels the rounding of 1 + x."""
    rounded = o.Add(x, 1.0)
    plain = o.Log(rounded)
    corrected = o.Where(o.Less(x, 1.0), o.Mul(plain, o.Div(x, o.Sub(rounded, 1.0))), plain)
    return o.Where(o.Equal(rounded, 1.0), x, corrected)


def expm1(o: OnnxWriter, x: Wire) -> Wire:
    return o.Mul(o.Tanh(o.Mul(x, 0.5)), o.Add(o.Exp(x), 1.0))


def _cube_root(o: OnnxWriter, x: Wire) -> Wire:
    return o.Mul(o.Sign(x), o.Pow(o.Abs(x), 1 / 3))


_OPERATORS = {
    **{
        name: name.title()
        for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "exp", "log", "sqrt", "floor", "ceil")
    },
    **{"absolute": "Abs", "fabs": "Abs", "negative": "Neg", "positive": "Identity", "rint": "Round", "sign": "Sign"},
    **{"arctan": "Atan", "arcsinh": "Asinh", "expit": "Sigmoid"},
}
_FORMULAS: dict[str, Callable[[OnnxWriter, Wire], Wire]] = {
    "log1p": log1p,
    "expm1": expm1,
    "cbrt": _cube_root,
    "log2": lambda o, x: o.Div(o.Log(x), math.log(2)),
    "log10": lambda o, x: o.Div(o.Log(x), math.log(10)),
    "exp2": lambda o, x: o.Pow(2.0, x),
    "exp10": lambda o, x: o.Pow(10.0, x),
    "square": lambda o, x: o.Mul(x, x),
    "logit": lambda o, x: o.Log(o.Div(x, o.Sub(1.0, x))),
}
_NEED_POSITIVE = ("log", "log2", "log10", "log1p", "sqrt")


def apply_function(function: Any, settings: Any, table: Table) -> Table:
    """In float64, and then rounded, which comes nearest to numpy's own float32."""
    if function is None:  # as ColumnTransformer has for the columns that pass through
        return table
    name = function_name(function)
    if settings or (name not in _OPERATORS and name not in _FORMULAS):
        shown = getattr(function, "kind", function)
        raise InputError(f"the function {shown}{', with arguments,' * bool(settings)} cannot be compiled.")
    if name in _NEED_POSITIVE:
        table.expect_positive()
    o, x = table.writer, table.cast("float64").wire
    y = _FORMULAS[name](o, x) if name in _FORMULAS else getattr(o, _OPERATORS[name])(x)
    return table.derived(o.cast(y, table.dtype), table.sparse)


def transformer(estimator: Stored, table: Table) -> Table:
    checked = table.finite() if estimator["validate"] else table
    return apply_function(estimator["func"], estimator["kw_args"], checked)


CONVERTERS = for_classes(transformer, {"preprocessing._function_transformer": "FunctionTransformer"})
