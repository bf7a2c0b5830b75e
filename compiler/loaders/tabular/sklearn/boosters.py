"""XGBoost's and LightGBM's wrappers, as steps of a scikit-learn model."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from compiler.errors import InputError
from compiler.loaders.onnx_writer import OnnxWriter, Wire
from compiler.loaders.pickles.stored import Stored
from compiler.loaders.registry import require_extra
from compiler.loaders.tabular import lightgbm_model
from compiler.loaders.tabular.classes import wrapper_classes
from compiler.loaders.tabular.lookups import translate
from compiler.loaders.tabular.sklearn.prediction import Prediction, both_classes, by_margins, classified, refuse_codes
from compiler.loaders.tabular.table import Table, one_target_flat, side_by_side
from compiler.loaders.tabular.xgboost import model as xgboost_model
from compiler.request.frameworks import Framework

_SQUASHES_LOGITS = (3, 5)  # the XGBoost from which predict_proba gives probabilities for binary:logitraw

Booster: TypeAlias = xgboost_model.XgboostModel | lightgbm_model.LightgbmModel
_parsed: WeakKeyDictionary[Stored, Booster] = WeakKeyDictionary()


def booster_of(wrapper: Stored) -> Booster:
    if wrapper not in _parsed:
        _parsed[wrapper] = _parse(wrapper)
    return _parsed[wrapper]


def _parse(wrapper: Stored) -> Booster:
    if wrapper.kind in xgboost_model.WRAPPERS:
        require_extra(Framework.XGBOOST)
        return xgboost_model.XgboostModel.from_pickle(wrapper)
    require_extra(Framework.LIGHTGBM)
    return lightgbm_model.LightgbmModel.from_pickle(wrapper)


def _gives_logits(wrapper: Stored, model: xgboost_model.XgboostModel) -> bool:
    return wrapper.name.endswith("Classifier") and model.file.objective == "binary:logitraw"


def is_read_alike(wrapper: Stored) -> bool:
    """Whether the installed library's wrapper predicts as that of the version that saved it."""
    model = booster_of(wrapper)
    if model.open_library() is None:
        return False
    if not isinstance(model, xgboost_model.XgboostModel):
        return True
    saved_by, installed = model.file.version, xgboost_model.installed_version()
    if _gives_logits(wrapper, model) and (saved_by < _SQUASHES_LOGITS) != (installed < _SQUASHES_LOGITS):
        return False
    return saved_by >= (1, 6)  # earlier ones keep the size of a round where it is no longer looked for


def _by_probabilities(o: OnnxWriter, classes: np.ndarray, deciding: Wire, probabilities: Wire) -> Prediction:
    if deciding.rank > 1:
        return classified(o, classes, deciding, predict_proba=probabilities)
    both = both_classes(o, o.Unsqueeze(probabilities, [1]))
    return classified(o, classes, o.Greater(deciding, 0.5), predict_proba=both)


def _xgboost_classifier(
    wrapper: Stored, model: xgboost_model.XgboostModel, table: Table, classes: np.ndarray
) -> Prediction:
    o, file = table.writer, model.file
    if file.objective == "multi:softmax":
        return replace(by_margins(o, classes, model.margins(table)), hidden={})
    y = model.predict(table)
    probabilities = o.Sigmoid(y) if _gives_logits(wrapper, model) and file.version >= _SQUASHES_LOGITS else y
    if y.rank > 1 and file.objective.startswith("binary"):  # several labels
        return Prediction({"predict": o.cast(o.Greater(y, 0.5), "float64"), "predict_proba": probabilities})
    return _by_probabilities(o, classes, y, probabilities)


def _has_decision_function(wrapper: Stored) -> bool:
    """LightGBM's classifier has one from 4.7, and wrappers such as CalibratedClassifierCV then prefer it."""
    return "_fitted_with_feature_names" in wrapper.state


def _with_own_codes(model: Booster, table: Table) -> Table:
    """Its pandas categories, as the codes that its trees were grown on."""
    listed = {column: own for column, own in model.categories.items() if own.values is not None or own.problem}
    others = [column for column in range(table.columns) if column not in listed]
    refuse_codes(table.select(others))
    if not listed:
        return table
    keys = []
    for column, own in listed.items():
        if own.problem or (own.cut and table.origin[column] < 0):
            raise InputError("its file does not show which columns were pandas categories. Compile the booster alone.")
        keys.append(table.as_numbers(column, own.values or [], by_code=table.origin[column] >= 0, settles_order=True))
        table.expect_categories(column, keys[-1])
        coded = table.coded(column)
        if coded:
            coded.booster, coded.unknown, coded.cut = True, own.unknown, own.cut
    results = [np.r_[np.arange(len(codes)), np.nan, np.nan].astype(table.dtype) for codes in keys]
    strict = isinstance(model, xgboost_model.XgboostModel)
    codes = translate(table.select(list(listed)), [np.r_[codes, np.nan] for codes in keys], results, strict)
    joined = side_by_side([table.derived(codes), *[table.select(others)] * bool(others)], table.sparse)
    return joined.select(np.argsort([*listed, *others]))


def convert(wrapper: Stored, table: Table) -> Prediction:
    o, model = table.writer, booster_of(wrapper)
    table.require_columns(model.columns)
    table = _with_own_codes(model, table)
    if not wrapper.name.endswith("Classifier"):
        return Prediction({"predict": model.predict(table)})
    classes = wrapper_classes(wrapper)
    if isinstance(model, xgboost_model.XgboostModel):
        return _xgboost_classifier(wrapper, model, table, classes)
    margins = model.margins(table)
    y = model.from_margins(o, margins)
    prediction = _by_probabilities(o, classes, y, y)
    return (
        prediction.adding(decision_function=one_target_flat(o, margins))
        if _has_decision_function(wrapper)
        else prediction
    )


CONVERTERS = dict.fromkeys(xgboost_model.WRAPPERS | lightgbm_model.WRAPPERS, convert)
