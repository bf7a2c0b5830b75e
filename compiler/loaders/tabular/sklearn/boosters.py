"""XGBoost's and LightGBM's wrappers, as steps of a scikit-learn model."""

from __future__ import annotations

import numpy as np

from compiler.loaders.onnx_writer import OnnxWriter, Wire
from compiler.loaders.pickles.stored import Stored
from compiler.loaders.registry import require_extra
from compiler.loaders.tabular import lightgbm_model
from compiler.loaders.tabular.sklearn.prediction import Prediction, both_classes, by_margins, classified
from compiler.loaders.tabular.table import Table
from compiler.loaders.tabular.xgboost import model as xgboost_model
from compiler.request.frameworks import Framework

_SQUASHES_LOGITS = (3, 5)  # the XGBoost from which predict_proba gives probabilities for binary:logitraw


def booster_of(wrapper: Stored) -> xgboost_model.XgboostModel | lightgbm_model.LightgbmModel:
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
        return by_margins(o, classes, model.margins(table))
    y = model.predict(table)
    probabilities = o.Sigmoid(y) if _gives_logits(wrapper, model) and file.version >= _SQUASHES_LOGITS else y
    if y.rank > 1 and file.objective.startswith("binary"):  # several labels
        return Prediction({"predict": o.cast(o.Greater(y, 0.5), "float64"), "predict_proba": probabilities})
    return _by_probabilities(o, classes, y, probabilities)


def convert(wrapper: Stored, table: Table) -> Prediction:
    o, model = table.writer, booster_of(wrapper)
    table.require_columns(model.columns)
    if not wrapper.name.endswith("Classifier"):
        return Prediction({"predict": model.predict(table)})
    classes = wrapper.get("_classes", "classes_", default=np.arange(wrapper.get("n_classes_") or 2))
    if isinstance(model, xgboost_model.XgboostModel):
        return _xgboost_classifier(wrapper, model, table, classes)
    y = model.predict(table)
    return _by_probabilities(o, classes, y, y)


CONVERTERS = dict.fromkeys(xgboost_model.WRAPPERS | lightgbm_model.WRAPPERS, convert)
