"""The reference for a scikit-learn model: the installed library, unless it reads another version's file differently."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from compiler.artifact.signature import TensorSpec
from compiler.errors import is_machine_fault
from compiler.loaders.onnx_reference import open_converted_reference
from compiler.loaders.pickles.allowed import PARTS
from compiler.loaders.pickles.stored import Stored, revive
from compiler.loaders.source import Reference
from compiler.loaders.tabular.classes import are_names
from compiler.loaders.tabular.input_columns import InputColumns
from compiler.loaders.tabular.sklearn.prediction import Prediction
from compiler.loaders.tabular.sklearn.releases import means_the_same_to
from compiler.loaders.tabular.sklearn.steps import ESTIMATORS, feature_names
from compiler.loaders.tabular.table import Table

_TRIAL_ROWS = 200
_UNSEEN = "~ an unseen category"
_UNSEEN_NUMBER = 987_654_321


@dataclass(frozen=True)
class _Library:
    model: Any
    names: list[str]
    prediction: Prediction
    inputs: InputColumns

    def _table(self, rows: np.ndarray, narrow: Sequence[int]) -> Any:
        """As a user would give it: with categories by value, and the `narrow` columns in float32."""
        import pandas

        columns: dict[Any, Any] = {
            i: rows[:, i].astype("f4" if i in narrow else rows.dtype) for i in range(self.inputs.count)
        }
        for i, coded in self.inputs.coded.items():
            values = dict(enumerate(coded.values or ()))
            unseen = _UNSEEN if any(isinstance(value, str) for value in values.values()) else _UNSEEN_NUMBER
            cells = [code if code != code else values.get(code, unseen) for code in rows[:, i].tolist()]
            if coded.booster:
                known = list(dict.fromkeys([*values.values(), *(cell for cell in cells if cell == unseen)]))
                columns[i] = pandas.Categorical(cells, known)
            else:
                columns[i] = pandas.Series(cells, dtype=object)
        if not self.names and not self.inputs.coded and not narrow:
            return rows[:, : self.inputs.count].copy()
        return pandas.DataFrame(columns).set_axis(self.names or list(columns), axis=1)

    def _call(self, method: str, table: Any) -> Any:
        import joblib

        method, _, target = method.partition(" ")
        with warnings.catch_warnings(action="ignore"), joblib.parallel_config(backend="sequential"):
            y = getattr(self.model, method)(table.copy())
        return y[int(target)] if target else y

    def _output(self, method: str, rows: np.ndarray, narrow: Sequence[int]) -> np.ndarray:
        try:
            y = self._call(method, self._table(rows, narrow))
        except ValueError as error:
            if "dtype mismatch" not in str(error):  # k-means takes only the type that it was fitted on
                raise
            y = self._call(method, self._table(rows.astype("f8" if rows.dtype == "f4" else "f4"), ()))
        y, classes = np.asarray(y.toarray() if hasattr(y, "toarray") else y), self.prediction.classes
        if method == "predict" and classes is not None and are_names(classes):
            y = np.array(list(map(classes.tolist().index, y.ravel().tolist()))).reshape(y.shape)
        wire = self.prediction.outputs[method]
        return (y[:, 0] if y.ndim > wire.rank else y).astype(wire.dtype)

    def run(self, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        (rows,) = inputs.values()
        flagged = (rows[:, self.inputs.count :] == 1).any(axis=1)  # a row has all its float32 flags, or none
        grouped = [column for group in self.inputs.float32_groups for column in group]
        parts = [(rows[chosen], narrow) for chosen, narrow in ((~flagged, []), (flagged, grouped)) if chosen.any()]
        order = np.argsort(np.argsort(flagged, kind="stable"))
        methods = self.prediction.outputs
        return [np.concatenate([self._output(method, *part) for part in parts])[order] for method in methods]


def open_reference(
    stored: Stored, prediction: Prediction, graph: onnx.ModelProto, spec: TensorSpec, table: Table
) -> Reference:
    import sklearn

    saved_by = stored.get("_sklearn_version", default="of an unknown version")
    trial = {spec.name: table.rows(np.random.default_rng(0), _TRIAL_ROWS).astype(spec.dtype)}
    try:
        with warnings.catch_warnings(action="ignore"):
            library = _Library(revive(stored, ESTIMATORS | PARTS), feature_names(stored), prediction, table.inputs)
        library.run(trial)
    except Exception as error:  # an estimator of another version may lack anything, even its class or module
        if is_machine_fault(error):
            raise
        return open_converted_reference(graph, f"scikit-learn {saved_by} ({sklearn.__version__} cannot run the file)")
    # Only a known change excuses the library. If it disagrees for another reason, verification must fail.
    if not means_the_same_to(stored, spec, table.inputs, sklearn.__version__):
        return open_converted_reference(graph, f"scikit-learn {saved_by} (what is installed reads it differently)")
    return Reference(f"scikit-learn {sklearn.__version__}", library.run)
