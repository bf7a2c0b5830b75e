"""Transformers that make new columns from each one: polynomials, bins and splines."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from compiler.errors import InputError
from compiler.loaders.onnx_writer import Wire
from compiler.loaders.pickles.stored import Stored
from compiler.loaders.tabular.lookups import count_up_to
from compiler.loaders.tabular.sklearn.prediction import for_classes
from compiler.loaders.tabular.table import Table

MAX_TERMS = 1 << 20


def polynomial(estimator: Stored, table: Table) -> Table:
    o, degree = table.writer, estimator["degree"]
    lowest, highest = (0, degree) if isinstance(degree, int | np.integer) else degree
    if estimator["n_output_features_"] > MAX_TERMS:
        raise InputError(f"it makes over {MAX_TERMS:,} columns.")
    choose = itertools.combinations if estimator["interaction_only"] else itertools.combinations_with_replacement
    x = table.finite().wire
    parts = [table.for_each_row(np.ones(1, table.dtype))] if estimator["include_bias"] else []
    for count in range(max(lowest, 1), highest + 1):
        terms = np.array(list(choose(range(table.columns), count)), np.int64).reshape(-1, count)
        product = None
        for factor in terms.T[::-1] if terms.size else ():  # in scikit-learn's order, since a tree may follow
            column = o.Gather(x, factor.copy(), axis=1)
            product = column if product is None else o.Mul(product, column)
        parts += [product] if product else []
    return table.derived(o.Concat(*parts, axis=1), table.sparse)


def bins(estimator: Stored, table: Table) -> Table:
    o, edges = table.writer, [np.asarray(each[1:-1], np.float64) for each in estimator["bin_edges_"]]
    dtype = np.dtype(estimator.get("dtype") or table.dtype).name
    table.expect_rows_like(
        np.array([np.nan_to_num(each[[0, -1]], posinf=1, neginf=-1) for each in estimator["bin_edges_"]]).T
    )
    number = count_up_to(o, table.cast(dtype).finite().cast("float64").wire, edges)
    if estimator["encode"] == "ordinal":
        return table.derived(o.cast(number, dtype))
    columns, wanted = np.array([(i, n) for i, each in enumerate(edges) for n in range(len(each) + 1)], np.int32).T
    hot = o.Equal(o.Gather(number, columns.copy(), axis=1), wanted.copy())
    return table.derived(o.cast(hot, dtype), sparse=estimator["encode"] == "onehot")


def _pieces(stored: Stored, degree: int, extrapolation: str) -> tuple[np.ndarray, np.ndarray]:
    """The knots, and each piece's Taylor coefficients at its first knot: [degree + 1, pieces, splines].

    The first and the last piece lie outside the knots.
    """
    from scipy.interpolate import BSpline  # type: ignore[import-untyped]

    fields: Any = stored.state[0] if isinstance(stored.state, tuple) else stored  # SciPy 1.18 wraps them
    spline = BSpline(fields.get("t", "_t"), fields.get("c", "_c"), degree)
    knots = np.unique(spline.t[degree : len(spline.t) - degree])
    if len(knots) < 2:
        raise InputError("one of its columns is constant.")
    terms = np.array([spline(np.r_[knots[0], knots], nu=power) / math.factorial(power) for power in range(degree + 1)])
    terms[{"constant": 1, "linear": 2}.get(extrapolation, degree + 1) :, [0, -1]] = 0
    return knots, terms


def _spline_columns(estimator: Stored, stored: Stored, table: Table) -> Wire:
    o, x, extrapolation = table.writer, table.wire, estimator["extrapolation"]
    knots, terms = _pieces(stored, estimator["degree"], extrapolation)
    low, high = float(knots[0]), float(knots[-1])
    table.expect_categories(0, np.linspace(low, high, 101)[1:-1] if extrapolation == "error" else np.zeros(0))
    if extrapolation == "error":
        x = o.require(x, o.Not(o.Or(o.Less(x, low), o.Greater(x, high))))
    if extrapolation == "periodic":
        x = o.Sub(x, o.Mul(o.Floor(o.Div(o.Sub(x, low), high - low)), high - low))
    terms = terms if estimator["include_bias"] else terms[:, :, :-1]
    piece = o.Reshape(count_up_to(o, x, [knots]), [-1])
    offset = o.Sub(x, o.Unsqueeze(o.Gather(np.r_[low, knots], piece), [1]))
    y = o.Gather(np.ascontiguousarray(terms[-1]), piece)
    for coefficients in terms[-2::-1]:
        y = o.Add(o.Mul(y, offset), o.Gather(np.ascontiguousarray(coefficients), piece))
    return o.Where(o.IsNaN(x), 0.0, y)


def splines(estimator: Stored, table: Table) -> Table:
    if estimator["degree"] < 1 + (estimator["extrapolation"] == "linear"):
        raise InputError(f"degree {estimator['degree']} is not supported with its extrapolation.")
    o, wide = table.writer, table.finite(allow_nan=estimator.get("handle_missing") == "zeros").cast("float64")
    parts = [_spline_columns(estimator, stored, wide.select([i])) for i, stored in enumerate(estimator["bsplines_"])]
    return table.derived(o.cast(o.Concat(*parts, axis=1), table.dtype), sparse=bool(estimator.get("sparse_output")))


CONVERTERS = {
    **for_classes(
        polynomial, {"preprocessing._polynomial": "PolynomialFeatures", "preprocessing._data": "PolynomialFeatures"}
    ),
    **for_classes(splines, {"preprocessing._polynomial": "SplineTransformer"}),
    **for_classes(bins, {"preprocessing._discretization": "KBinsDiscretizer"}),
}
