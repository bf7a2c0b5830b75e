"""Imputers, of numbers and of text."""

from __future__ import annotations

import numpy as np

from compiler.loaders.onnx_writer import Wire
from compiler.loaders.pickles.stored import Stored
from compiler.loaders.tabular.input_columns import is_nan
from compiler.loaders.tabular.sklearn.prediction import for_classes, version_of
from compiler.loaders.tabular.table import Table, side_by_side


def _missing(estimator: Stored, table: Table) -> Wire:
    o, mark = table.writer, estimator["missing_values"]
    mark = np.nan if getattr(mark, "kind", "").endswith(".NA") else mark
    # A column of numbers cannot hold a mark that is text. None arrives there as NaN.
    numbers = [
        table.as_numbers(column, [mark])[0] if table.coded(column) or not isinstance(mark, str | None) else np.nan
        for column in range(table.columns)
    ]
    if is_nan(mark):
        return o.IsNaN(table.wire)
    marks = np.array(numbers, table.dtype)
    found = o.Equal(table.wire, marks)
    return o.Or(found, o.And(o.IsNaN(table.wire), np.isnan(marks))) if mark is None else found


def indicator(estimator: Stored, table: Table) -> Table:
    o = table.writer
    if estimator["error_on_new"] and estimator["features"] == "missing-only":
        expected = np.isin(np.arange(table.columns), estimator["features_"])
        table = table.holding(o.require(table.wire, o.Or(o.Not(_missing(estimator, table)), expected)))
    return table.derived(o.cast(_missing(estimator, table.select(estimator["features_"])), table.dtype))


def imputer(estimator: Stored, table: Table) -> Table:
    statistics = estimator["statistics_"]
    table.require_columns(len(statistics))
    if statistics.dtype == object:  # then so are its results, and the next step reads those as float64
        table = table.cast("float64")
    is_empty = np.array(list(map(is_nan, statistics)))
    fill_type = np.dtype(estimator.get("_fill_dtype", default=np.float64))
    if fill_type.kind in "fiub" and not any(isinstance(value, str | None) for value in statistics):
        statistics = statistics.astype(fill_type)
    fill = np.concatenate([table.as_numbers(column, [value]) for column, value in enumerate(statistics)])
    filled = table.holding(table.writer.Where(_missing(estimator, table), fill.astype(table.dtype), table.wire))
    keeps_empty = estimator.get("keep_empty_features") or (
        estimator["strategy"] == "constant" and version_of(estimator) < (1, 8)
    )
    filled = filled if keeps_empty else filled.select(~is_empty)
    if not estimator.get("add_indicator") or not len(estimator["indicator_"]["features_"]):
        return filled
    return side_by_side([filled, indicator(estimator["indicator_"], table)], table.sparse)


CONVERTERS = {
    **for_classes(imputer, {"impute._base": "SimpleImputer"}),
    **for_classes(indicator, {"impute._base": "MissingIndicator"}),
}
