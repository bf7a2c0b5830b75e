"""Scalers and imputers. They round where scikit-learn does, since a tree may follow."""

from __future__ import annotations

from typing import Any

import numpy as np

from compiler.errors import InputError
from compiler.loaders.onnx_writer import Wire
from compiler.loaders.pickles.stored import Stored
from compiler.loaders.tabular.sklearn.prediction import for_classes, version_of
from compiler.loaders.tabular.table import Table, side_by_side


def _in_place(table: Table, operator: str, operand: np.ndarray | None) -> Table:
    """As numpy does `x -= operand`: in the wider type, then rounded to that of x."""
    if operand is None:
        return table
    table.require_columns(len(operand))
    o, wide = table.writer, np.result_type(table.dtype, operand.dtype)
    wire = o.cast(getattr(o, operator)(table.cast(wide).wire, operand.astype(wide)), table.dtype)
    with np.errstate(divide="ignore"):
        back = {"Sub": (1, operand), "Add": (1, -operand), "Div": (operand, 0), "Mul": (1 / operand, 0)}[operator]
    return table.rescaled(wire, *back)


def _clipped(estimator: Stored, table: Table, low: float, high: float) -> Table:
    return table.holding(table.writer.Clip(table.wire, float(low), float(high))) if estimator.get("clip") else table


def standard(estimator: Stored, table: Table) -> Table:
    for operator, switch, name in (("Sub", "with_mean", "mean_"), ("Div", "with_std", "scale_")):
        if estimator[switch]:
            rounded_first = version_of(estimator) >= (1, 8)
            table = _in_place(
                table, operator, estimator[name].astype(table.dtype) if rounded_first else estimator[name]
            )
    return table


def robust(estimator: Stored, table: Table) -> Table:
    return _in_place(_in_place(table, "Sub", estimator["center_"]), "Div", estimator["scale_"])


def min_max(estimator: Stored, table: Table) -> Table:
    table = _in_place(_in_place(table, "Mul", estimator["scale_"]), "Add", estimator["min_"])
    return _clipped(estimator, table, *estimator["feature_range"])


def max_abs(estimator: Stored, table: Table) -> Table:
    return _clipped(estimator, _in_place(table, "Div", estimator["scale_"]), -1, 1)


def normalizer(estimator: Stored, table: Table) -> Table:
    o, x = table.writer, table.finite().wire
    signed = estimator["norm"] == "max" and version_of(estimator) < (0, 23)
    size = {"l1": o.ReduceSum, "l2": o.ReduceL2, "max": o.ReduceMax}[estimator["norm"]](x if signed else o.Abs(x), [1])
    tiny = (
        o.Less(size, float(10 * np.finfo(table.dtype).eps)) if version_of(estimator) >= (1, 0) else o.Equal(size, 0.0)
    )
    return table.derived(o.Div(x, o.Where(tiny, 1.0, size)), table.sparse)


def binarizer(estimator: Stored, table: Table) -> Table:
    o = table.writer
    return table.derived(
        o.cast(o.Greater(table.finite().wire, float(estimator["threshold"])), table.dtype), table.sparse
    )


def _missing(estimator: Stored, table: Table) -> Wire:
    mark: Any = estimator["missing_values"]
    if not isinstance(mark, int | float | np.number):
        raise InputError(f"missing_values={mark!r:.40} is not supported; it must be a number.")
    return table.writer.IsNaN(table.wire) if np.isnan(mark) else table.writer.Equal(table.wire, float(mark))


def indicator(estimator: Stored, table: Table) -> Table:
    o = table.writer
    if estimator["error_on_new"] and estimator["features"] == "missing-only":
        expected = np.isin(np.arange(table.columns), estimator["features_"])
        table = table.holding(o.require(table.wire, o.Or(o.Not(_missing(estimator, table)), expected)))
    return table.derived(o.cast(_missing(estimator, table.select(estimator["features_"])), table.dtype))


def imputer(estimator: Stored, table: Table) -> Table:
    try:
        fill = estimator["statistics_"].astype(estimator.get("_fill_dtype", default=np.float64)).astype(np.float64)
    except (ValueError, TypeError):
        raise InputError("it fills in text, and only numbers are supported.") from None
    table.require_columns(len(fill))
    filled = table.holding(table.writer.Where(_missing(estimator, table), fill.astype(table.dtype), table.wire))
    keeps_empty = estimator.get("keep_empty_features") or (
        estimator["strategy"] == "constant" and version_of(estimator) < (1, 8)
    )
    filled = filled if keeps_empty else filled.select(~np.isnan(fill))
    if not estimator.get("add_indicator") or not len(estimator["indicator_"]["features_"]):
        return filled
    return side_by_side([filled, indicator(estimator["indicator_"], table)], table.sparse)


def function(estimator: Stored, table: Table) -> Table:
    """ColumnTransformer uses one with no function for the columns that pass through."""
    if (given := estimator["func"]) is not None:
        raise InputError(f"the function {getattr(given, 'kind', given)} cannot be compiled.")
    return table


CONVERTERS = {
    **for_classes(standard, {"preprocessing._data": "StandardScaler"}),
    **for_classes(robust, {"preprocessing._data": "RobustScaler"}),
    **for_classes(min_max, {"preprocessing._data": "MinMaxScaler"}),
    **for_classes(max_abs, {"preprocessing._data": "MaxAbsScaler"}),
    **for_classes(normalizer, {"preprocessing._data": "Normalizer"}),
    **for_classes(binarizer, {"preprocessing._data": "Binarizer"}),
    **for_classes(function, {"preprocessing._function_transformer": "FunctionTransformer"}),
    **for_classes(imputer, {"impute._base": "SimpleImputer"}),
    **for_classes(indicator, {"impute._base": "MissingIndicator"}),
}
