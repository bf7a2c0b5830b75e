"""Scalers. They round where scikit-learn does, since a tree may follow."""

from __future__ import annotations

import numpy as np

from compiler.loaders.pickles.stored import Stored
from compiler.loaders.tabular.sklearn.prediction import for_classes, version_of
from compiler.loaders.tabular.table import Table


def _in_place(table: Table, operator: str, operand: np.ndarray | None) -> Table:
    """As numpy does `x -= operand`: in the wider type, then rounded to that of x."""
    if operand is None:
        return table
    table.require_columns(len(operand))
    o, wide = table.writer, np.result_type(table.dtype, operand.dtype)
    x = table.cast(wide).wire
    if operator in ("Add", "Sub") and not table.is_frame:
        x = o.Max(x, float(np.finfo(wide).min))  # so that a product before it is rounded, and not fused with the sum
    wire = o.cast(getattr(o, operator)(x, operand.astype(wide)), table.dtype)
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


CONVERTERS = {
    **for_classes(standard, {"preprocessing._data": "StandardScaler"}),
    **for_classes(robust, {"preprocessing._data": "RobustScaler"}),
    **for_classes(min_max, {"preprocessing._data": "MinMaxScaler"}),
    **for_classes(max_abs, {"preprocessing._data": "MaxAbsScaler"}),
    **for_classes(normalizer, {"preprocessing._data": "Normalizer"}),
    **for_classes(binarizer, {"preprocessing._data": "Binarizer"}),
}


def unscale(estimator: Stored, table: Table) -> Table | None:
    """A scaler's `inverse_transform`, or None if it is no such scaler."""
    steps = {
        "StandardScaler": [("Mul", "scale_", "with_std"), ("Add", "mean_", "with_mean")],
        "RobustScaler": [("Mul", "scale_", "with_scaling"), ("Add", "center_", "with_centering")],
        "MinMaxScaler": [("Sub", "min_", ""), ("Div", "scale_", "")],
        "MaxAbsScaler": [("Mul", "scale_", "")],
    }.get(estimator.name)
    for operator, name, switch in steps or ():
        table = _in_place(table, operator, estimator[name] if not switch or estimator[switch] else None)
    return table if steps else None
