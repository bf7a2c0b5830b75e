"""Walks the estimators that hold others: pipelines, column transformers, unions and searches."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from compiler.errors import InputError, UnsupportedOperatorError
from compiler.loaders.pickles.allowed import PARTS, qualified
from compiler.loaders.pickles.stored import Stored
from compiler.loaders.tabular.sklearn import (
    bayes,
    boosters,
    calibration,
    distributions,
    dummies,
    encoders,
    ensembles,
    expansions,
    functions,
    imputers,
    linear,
    multiclass,
    neighbours,
    scalers,
    selectors,
    svm,
    targets,
    trees,
)
from compiler.loaders.tabular.sklearn.prediction import Converter, MetaConverter, Prediction, dense, refuse_codes
from compiler.loaders.tabular.table import Table, side_by_side

_SIMPLE = (
    bayes,
    boosters,
    distributions,
    dummies,
    encoders,
    expansions,
    functions,
    imputers,
    linear,
    neighbours,
    scalers,
    svm,
    trees,
)
_CONVERTERS: dict[str, Converter] = {kind: f for group in _SIMPLE for kind, f in group.CONVERTERS.items()}
_META: dict[str, MetaConverter] = {
    kind: f for group in (calibration, ensembles, multiclass, targets) for kind, f in group.CONVERTERS.items()
}
# Each of these predicts exactly as the one estimator inside it does.
_WRAPPERS = qualified(
    {
        "sklearn.frozen._frozen": "FrozenEstimator",
        "sklearn.linear_model._ransac": "RANSACRegressor",
        "sklearn.semi_supervised._self_training": "SelfTrainingClassifier",
    }
)
_TAKE_CODES = {*boosters.CONVERTERS, *dummies.CONVERTERS, *encoders.CONVERTERS, *imputers.CONVERTERS}
_FREE_TEXT = ("CountVectorizer", "HashingVectorizer", "TfidfTransformer", "TfidfVectorizer")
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
ESTIMATORS = frozenset(
    {*_CONVERTERS, *_META, *_WRAPPERS, *selectors.CONVERTERS, *_SEARCHES, _PIPELINE, _UNION, _COLUMNS}
)


def _parts(estimator: Stored) -> list[tuple[str, Any]]:
    """The estimators directly inside it, by name. A part may also be "drop", "passthrough" or None."""
    if estimator.kind in _SEARCHES:
        if (best := estimator.get("best_estimator_")) is None:
            raise InputError(f"The {estimator.name} has no best_estimator_. Fit it, with refit=True.")
        return [("best_estimator_", best)]
    if estimator.kind in _WRAPPERS:
        return [("estimator", estimator.get("estimator_", "base_estimator_", "estimator"))]
    if estimator.kind in _META:
        members = [
            *estimator.get("estimators_", default=()),
            *map(calibration.calibrated_estimator, estimator.get("calibrated_classifiers_", default=())),
        ]
        single = estimator.get("final_estimator_", "regressor_", *["estimator_", "estimator"] * (not members))
        return [(estimator.name, part) for part in (*members, single)]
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
        listed = "; ".join(dict.fromkeys(unknown))
        advice = " Free text cannot be compiled: turn it into numbers before the model." * any(
            name in listed for name in _FREE_TEXT
        )
        raise UnsupportedOperatorError(f"The model uses estimators that are not supported: {listed}.{advice}")


def _takes_input(estimator: Stored) -> Iterator[Stored]:
    """The estimator, then the first inside it, and so on."""
    yield estimator
    inner = [part for _, part in _parts(estimator) if isinstance(part, Stored)]
    if inner and estimator.kind != _COLUMNS:
        yield from _takes_input(inner[0])


def feature_names(estimator: Stored) -> list[str]:
    for step in _takes_input(estimator):
        names = step.get("feature_names_in_", "_feature_names_in")
        if names is None and step.kind in boosters.CONVERTERS and boosters.booster_of(step).categories:
            names = boosters.booster_of(step).feature_names or None
        if names is not None:
            return list(map(str, names))
        if step.kind not in (_PIPELINE, *_SEARCHES) and step.get("n_features_in_"):
            break  # what lies inside it may see other columns
    return []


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
        if step.name == "IsotonicRegression":
            return 1
        if step.kind in boosters.CONVERTERS:
            return boosters.booster_of(step).columns
        if step.get("support_") is not None and step.kind in selectors.CONVERTERS:
            return len(step["support_"])
        if count := step.get("n_features_in_", "n_features_", "_n_features", "n_input_features_"):
            return int(count)
        if arrays := [step[name] for name in _BY_COLUMN if step.get(name) is not None]:
            return int(dense(arrays[0]).shape[-1])
        if step.kind in selectors.CONVERTERS and step.get("estimator_"):
            return column_count(step["estimator_"])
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
    if not result.has("transform"):
        raise InputError(f"Step {name!r}, a {step.name}, is used as a transformer, which is not supported.")
    return table.derived(result.of("transform"))


def _computes_on_numbers(step: Any) -> bool:
    """Whether its result depends on the type of its input. After an encoder, nothing does."""
    for _, part in walk(step) if isinstance(step, Stored) else ():
        if part.kind in encoders.CONVERTERS:
            return False
        if part.kind in _CONVERTERS and part.kind not in imputers.CONVERTERS and part.get("func", default=True):
            return True
    return False


def _branch(step: Any, table: Table, name: str) -> Table:
    """A ColumnTransformer keeps each column's own type, so a branch may compute in float32 beside others in float64."""
    part = _transformed(step, table, name)
    flag = table.float32_flag() if _computes_on_numbers(step) else None
    if flag is None:
        return part
    o = table.writer
    checked, o.checks_values = o.checks_values, False  # the other form checks the same values
    narrow = _transformed(step, table.cast("float32"), name)
    o.checks_values = checked
    return part.holding(o.Where(flag, narrow.cast(part.dtype).wire, part.wire))


def _joined(estimator: Stored, table: Table) -> Table:
    weights, tables = estimator.get("transformer_weights") or {}, []
    for name, step, *columns in estimator.get("transformers_", "transformer_list"):
        at = _selected(estimator, name, columns[0], table.columns) if columns else np.arange(table.columns)
        if step is not None and step != "drop" and at.size:
            keeps_types = bool(columns) and table.is_frame
            part = (_branch if keeps_types else _transformed)(step, table.select(at), name)
            if name in weights:
                part = part.derived(table.writer.Mul(part.wire, float(weights[name])), part.sparse)
            tables.append(part)
    if not tables:
        raise InputError(f"The {estimator.name} gives no columns.")
    return side_by_side(tables, bool(estimator.get("sparse_output_", default=any(part.sparse for part in tables))))


def _predictor(name: str, estimator: Stored, table: Table) -> Prediction:
    result = convert(estimator, table, name)
    if not isinstance(result, Prediction):
        raise InputError(f"it holds a {estimator.name}, which does not predict.")
    return result


def _convert_step(estimator: Stored, table: Table, name: str) -> Prediction | Table:
    table.require_columns(estimator.get("n_features_in_"))
    if estimator.kind in selectors.CONVERTERS:
        return selectors.select(estimator, table, ESTIMATORS | PARTS)
    if estimator.kind in _META:
        if estimator.name.startswith(("AdaBoost", "Bagging", "Isotonic")) or estimator.name.endswith("Chain"):
            table.mark_read()  # these read the columns themselves
        return _META[estimator.kind](estimator, table, partial(_predictor, name))
    if estimator.kind in functions.CONVERTERS and estimator["func"] is None:
        return table
    table.mark_read()
    if estimator.kind not in _TAKE_CODES and estimator.get("is_categorical_") is None:
        refuse_codes(table)
    return _CONVERTERS[estimator.kind](estimator, table)


def convert(estimator: Stored, table: Table, name: str) -> Prediction | Table:
    if estimator.kind in (_COLUMNS, _UNION):
        return _joined(estimator, table)
    if estimator.kind not in (_PIPELINE, *_SEARCHES, *_WRAPPERS):
        with table.writer.layer(name, estimator.name):
            return _convert_step(estimator, table, name)
    *first, (last_name, last) = _parts(estimator)
    for step_name, step in first:
        table = _transformed(step, table, step_name)
    return convert(last, table, last_name) if isinstance(last, Stored) else table


def convert_model(estimator: Stored, table: Table) -> Prediction:
    """A selector that holds an estimator, such as RFE, also predicts with it."""
    result = convert(estimator, table, estimator.name)
    *_, last = (step for _, step in walk(estimator))
    if isinstance(result, Table) and last.name in ("RFE", "RFECV"):
        result = convert(last["estimator_"], result, last.name)
    if isinstance(result, Prediction):
        return result
    result.mark_read()
    with table.writer.layer("output", estimator.name):
        refuse_codes(result)
    return Prediction({"transform": result.wire})
