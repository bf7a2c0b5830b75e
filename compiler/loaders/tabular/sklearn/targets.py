"""TransformedTargetRegressor, which undoes a transformer on what its regressor predicts."""

from __future__ import annotations

from compiler.errors import InputError
from compiler.loaders.pickles.stored import Stored
from compiler.loaders.tabular.sklearn import distributions, functions, scalers
from compiler.loaders.tabular.sklearn.prediction import Inner, Prediction, for_classes, regressed
from compiler.loaders.tabular.table import Table


def _inverse(transformer: Stored, table: Table) -> Table:
    match transformer.name:
        case "Pipeline":
            for _, step in reversed(transformer["steps"]):
                table = _inverse(step, table) if isinstance(step, Stored) else table
            return table
        case "FunctionTransformer":
            return functions.apply_function(transformer["inverse_func"], transformer["inv_kw_args"], table)
        case "PowerTransformer":
            return distributions.inverse_power(transformer, table)
        case "QuantileTransformer":
            return distributions.inverse_quantile(transformer, table)
    unscaled = scalers.unscale(transformer, table)
    if unscaled is None:
        raise InputError(f"the inverse of {transformer.name} is not supported.")
    return unscaled


def regressor(estimator: Stored, table: Table, inner: Inner) -> Prediction:
    o, y = table.writer, inner(estimator["regressor_"], table).of("predict")
    return regressed(
        o, _inverse(estimator["transformer_"], table.derived(o.Unsqueeze(y, [1]) if y.rank == 1 else y)).wire
    )


CONVERTERS = for_classes(regressor, {"compose._target": "TransformedTargetRegressor"})
