"""Walks the estimators that hold others: pipelines, column transformers, unions and searches."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from compiler.errors import InputError, UnsupportedOperatorError
from compiler.loaders.pickles.allowed import qualified
from compiler.loaders.pickles.stored import Stored
from compiler.loaders.tabular.sklearn import boosters, encoders, linear, scalers, svm, trees
from compiler.loaders.tabular.sklearn.prediction import Prediction, dense
from compiler.loaders.tabular.table import Table, side_by_side

_CONVERTERS = {
    kind: f for group in (boosters, encoders, linear, scalers, svm, trees) for kind, f in group.CONVERTERS.items()
}
_PIPELINE, _UNION = "sklearn.pipeline.Pipeline", "sklearn.pipeline.FeatureUnion"
_COLUMNS = "sklearn.compose._column_transformer.ColumnTransformer"
_SEARCHES = qualified(
    {
        "sklearn.model_selection._search": "GridSearchCV RandomizedSearchCV",
        "sklearn.model_selection._search_successive_halving": "HalvingGridSearchCV HalvingRandomSearchCV",
    }
)
# Attributes whose last axis is the input's columns, for the versions that do not store their number.
_BY_COLUMN = (
    "coef_",
    "scale_",
    "mean_",
    "center_",
    "statistics_",
    "support_vectors_",
    "cluster_centers_",
    "components_",
)
ESTIMATORS = frozenset({*_CONVERTERS, *_SEARCHES, _PIPELINE, _UNION, _COLUMNS})


def _parts(estimator: Stored) -> list[tuple[str, Any]]:
    """The estimators directly inside it, by name. A part may also be "drop", "passthrough" or None."""
    if estimator.kind in _SEARCHES:
        if (best := estimator.get("best_estimator_")) is None:
            raise InputError(f"The {estimator.name} has no best_estimator_. Fit it, with refit=True.")
        return [("best_estimator_", best)]
    if estimator.kind == _COLUMNS and estimator.get("transformers_") is None:
        raise InputError("The ColumnTransformer has not been fitted.")
    listed = {_PIPELINE: "steps", _UNION: "transformer_list", _COLUMNS: "transformers_"}.get(estimator.kind)
    return [(name, part) for name, part, *_ in estimator[listed]] if listed else []


def walk(estimator: Stored, name: str = "") -> Iterator[tuple[str, Stored]]:
    """The estimator, and every one inside it, by name."""
    yield name, estimator
    for inner_name, part in _parts(estimator):
        if isinstance(part, Stored):
            yield from walk(part, inner_name)


def refuse_unsupported(estimator: Stored) -> None:
    unknown = [
        f"{step.name}{f' (step {name!r})' if name else ''}"
        for name, step in walk(estimator)
        if step.kind not in ESTIMATORS
    ]
    if unknown:
        raise UnsupportedOperatorError(f"The model uses estimators that are not supported: {'; '.join(unknown)}.")


def _takes_input(estimator: Stored) -> Iterator[Stored]:
    """The estimator, then the first inside it, and so on."""
    yield estimator
    inner = [part for _, part in _parts(estimator) if isinstance(part, Stored)]
    if inner and estimator.kind != _COLUMNS:
        yield from _takes_input(inner[0])


def feature_names(estimator: Stored) -> list[str]:
    found = (e.get("feature_names_in_", "_feature_names_in") for e in _takes_input(estimator))
    return next((list(map(str, names)) for names in found if names is not None), [])


def _only_scales(step: Stored) -> bool:
    """Such a step keeps both NaN and a sparse matrix's absent entries as they are."""
    scalers = ("MaxAbsScaler", "RobustScaler", "StandardScaler")
    return step.name in scalers and not step.get("with_mean", "with_centering")


def meaning_of_absent(estimator: Stored) -> str:
    """An entry that a sparse input leaves out is 0 to scikit-learn and LightGBM, and missing to XGBoost."""
    found = [step for _, step in walk(estimator)]
    others = [step for step in found if not step.kind.startswith("xgboost.")]
    if len(others) == len(found):
        return "zero"
    passes_on = all(step.kind in (_PIPELINE, *_SEARCHES) or _only_scales(step) for step in others)
    return "missing" if passes_on else "ambiguous"


def column_count(estimator: Stored) -> int | None:
    for step in _takes_input(estimator):
        if step.kind in boosters.CONVERTERS:
            return boosters.booster_of(step).columns
        if count := step.get("n_features_in_", "n_features_", "_n_features"):
            return int(count)
        if arrays := [step[name] for name in _BY_COLUMN if step.get(name) is not None]:
            return int(dense(arrays[0]).shape[-1])
        if layers := step.get("coefs_"):
            return len(layers[0])
        if categories := step.get("categories_"):
            return len(categories)
    return None


def _selected(transformer: Stored, name: str, columns: Any, count: int) -> np.ndarray:
    if (known := transformer.get("_transformer_to_input_indices")) is not None:
        return np.array(known[name], np.int64)
    names = feature_names(transformer)
    if isinstance(columns, slice):
        start, stop = (
            names.index(c) + i if isinstance(c, str) else c for i, c in enumerate((columns.start, columns.stop))
        )
        return np.arange(count)[start : stop : columns.step]
    positions = [names.index(c) if isinstance(c, str) else c for c in np.atleast_1d(columns).tolist()]
    return np.arange(count)[positions]


def _transformed(step: Any, table: Table, name: str) -> Table:
    result = convert(step, table, name) if isinstance(step, Stored) else table
    if isinstance(result, Table):
        return result
    if "transform" not in result.outputs:
        raise InputError(f"Step {name!r}, a {step.name}, is used as a transformer, which is not supported.")
    return table.derived(result.outputs["transform"])


def _joined(estimator: Stored, table: Table) -> Table:
    weights, tables = estimator.get("transformer_weights") or {}, []
    for name, step, *columns in estimator.get("transformers_", "transformer_list"):
        at = _selected(estimator, name, columns[0], table.columns) if columns else np.arange(table.columns)
        if step is not None and step != "drop" and at.size:
            part = _transformed(step, table.select(at), name)
            if name in weights:
                part = part.derived(table.writer.Mul(part.wire, float(weights[name])), part.sparse)
            tables.append(part)
    if not tables:
        raise InputError(f"The {estimator.name} gives no columns.")
    return side_by_side(tables, bool(estimator.get("sparse_output_", default=any(part.sparse for part in tables))))


def convert(estimator: Stored, table: Table, name: str) -> Prediction | Table:
    if estimator.kind in (_COLUMNS, _UNION):
        return _joined(estimator, table)
    if estimator.kind in _CONVERTERS:
        with table.writer.layer(name, estimator.name):
            table.require_columns(estimator.get("n_features_in_"))
            return _CONVERTERS[estimator.kind](estimator, table)
    *first, (last_name, last) = _parts(estimator)
    for step_name, step in first:
        table = _transformed(step, table, step_name)
    return convert(last, table, last_name) if isinstance(last, Stored) else table
