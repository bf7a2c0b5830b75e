"""The power and quantile transformers, and their inverses."""

from __future__ import annotations

import math
from statistics import NormalDist

import numpy as np

from compiler.loaders.onnx_writer import OnnxWriter, Wire
from compiler.loaders.pickles.stored import Stored
from compiler.loaders.tabular.lookups import interpolate
from compiler.loaders.tabular.sklearn import scalers
from compiler.loaders.tabular.sklearn.functions import expm1, log1p
from compiler.loaders.tabular.sklearn.prediction import for_classes
from compiler.loaders.tabular.table import Table

_BOUND = 1e-7  # scikit-learn's, for how near a value must be to count as a column's smallest or largest
_LEAST_SHARE = _BOUND - np.spacing(1)
_ROUGH_POINTS = 33


def _by_power(o: OnnxWriter, logs: Wire, powers: np.ndarray, inverse: bool = False) -> Wire:
    """(exp(power * logs) - 1) / power, which tends to `logs` at a power of 0."""
    is_zero = np.abs(powers) < np.spacing(1)
    safe = np.where(is_zero, 1, powers).astype(np.float64)
    return o.Where(is_zero, logs, o.Div((log1p if inverse else expm1)(o, o.Mul(logs, safe)), safe))


def power(estimator: Stored, table: Table) -> Table:
    o, powers = table.writer, estimator["lambdas_"]
    x = table.finite(allow_nan=True).cast("float64").wire
    if estimator["method"] == "box-cox":
        table.expect_positive()
        y = _by_power(o, o.Log(o.require(x, o.Not(o.LessOrEqual(x, 0.0)))), powers)
    else:
        logs = log1p(o, o.Abs(x))
        y = o.Where(o.Less(x, 0.0), o.Neg(_by_power(o, logs, 2 - powers)), _by_power(o, logs, powers))
    result = table.derived(o.cast(y, table.dtype))
    return scalers.standard(estimator["_scaler"], result) if estimator["standardize"] else result


def inverse_power(estimator: Stored, table: Table) -> Table:
    o, powers = table.writer, estimator["lambdas_"]
    unscaled = scalers.unscale(estimator["_scaler"], table) if estimator["standardize"] else None
    y = (unscaled or table).cast("float64").wire
    if estimator["method"] == "box-cox":
        return table.derived(o.Exp(_by_power(o, y, powers, inverse=True)))
    above, below = (expm1(o, _by_power(o, o.Abs(y), each, inverse=True)) for each in (powers, 2 - powers))
    return table.derived(o.Where(o.Less(y, 0.0), o.Neg(below), above))


def _normal_share(o: OnnxWriter, z: Wire) -> Wire:
    return o.Mul(o.Add(o.Erf(o.Mul(z, math.sqrt(0.5))), 1.0), 0.5)


def _normal_quantile(o: OnnxWriter, share: Wire) -> Wire:
    """A table over the tail's depth gives a first guess, and two steps of Newton's method finish it."""
    tail = o.Max(o.Min(share, o.Sub(1.0, share)), float(_LEAST_SHARE))
    depths = np.linspace(math.sqrt(math.log(2)), math.sqrt(-math.log(_LEAST_SHARE)), _ROUGH_POINTS)
    rough = np.array([NormalDist().inv_cdf(math.exp(-(depth**2))) for depth in depths])
    columns = share.shape[1] or 0
    z = interpolate(o, o.Sqrt(o.Neg(o.Log(tail))), [depths] * columns, [rough] * columns)
    for _ in range(2):
        density = o.Mul(o.Exp(o.Mul(o.Mul(z, z), -0.5)), 1 / math.sqrt(2 * math.pi))
        z = o.Sub(z, o.Div(o.Sub(_normal_share(o, z), tail), density))
    return o.Where(o.Equal(share, 0.5), 0.0, o.Where(o.Less(share, 0.5), z, o.Neg(z)))


def _with_ends(o: OnnxWriter, estimator: Stored, x: Wire, y: Wire, limits: np.ndarray, ends: np.ndarray) -> Wire:
    """Gives the values at a column's two limits exactly their ends."""
    low, high = limits.astype(np.float64)
    wide = o.cast(x, "float64")
    at_low, at_high = o.Equal(wide, low), o.Equal(wide, high)
    if estimator["output_distribution"] == "normal":
        at_low, at_high = (
            o.Less(o.cast(o.Sub(x, _BOUND), "float64"), low),
            o.Greater(o.cast(o.Add(x, _BOUND), "float64"), high),
        )
    return o.Where(at_low, ends[0].astype(np.float64), o.Where(at_high, ends[1].astype(np.float64), y))


def quantile(estimator: Stored, table: Table) -> Table:
    o, quantiles = table.writer, estimator["quantiles_"]
    shares = [estimator["references_"]] * table.columns
    table.expect_rows_like(np.nan_to_num(quantiles))
    x = table.finite(allow_nan=True).wire
    # Where quantiles repeat, the answer is the mean of the first and the last one's shares.
    upward = interpolate(o, x, list(quantiles.T), shares)
    downward = interpolate(o, o.Neg(x), list(-quantiles[::-1].T), [-each[::-1] for each in shares])
    y = _with_ends(o, estimator, x, o.Mul(o.Sub(upward, downward), 0.5), quantiles[[0, -1]], np.array([[0], [1]]))
    y = o.cast(y, table.dtype)
    if estimator["output_distribution"] == "normal":
        y = o.cast(_normal_quantile(o, o.cast(y, "float64")), table.dtype)
    return table.derived(o.Where(o.IsNaN(x), x, y))


def inverse_quantile(estimator: Stored, table: Table) -> Table:
    o, quantiles = table.writer, estimator["quantiles_"]
    x = table.cast("float64").wire
    x = _normal_share(o, x) if estimator["output_distribution"] == "normal" else x
    y = interpolate(o, x, [estimator["references_"]] * table.columns, list(quantiles.T))
    return table.derived(_with_ends(o, estimator, x, y, np.array([[0], [1]]), quantiles[[0, -1]]))


CONVERTERS = {
    **for_classes(power, {"preprocessing._data": "PowerTransformer"}),
    **for_classes(quantile, {"preprocessing._data": "QuantileTransformer"}),
}
