"""The reference for a scikit-learn model: the installed library, unless it reads another version's file differently."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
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
from compiler.loaders.tabular.sklearn.prediction import Prediction, are_names
from compiler.loaders.tabular.sklearn.releases import means_the_same_to
from compiler.loaders.tabular.sklearn.steps import ESTIMATORS, feature_names
from compiler.loaders.tabular.table import RowMaker

_TRIAL_ROWS = 200


@dataclass(frozen=True)
class _Library:
    model: Any
    names: list[str]
    prediction: Prediction

    def _call(self, method: str, rows: np.ndarray) -> Any:
        import joblib
        import pandas

        with warnings.catch_warnings(action="ignore"), joblib.parallel_config(backend="sequential"):
            return getattr(self.model, method)(
                pandas.DataFrame(rows, columns=self.names) if self.names else rows.copy()
            )

    def _output(self, method: str, rows: np.ndarray) -> np.ndarray:
        try:
            y = self._call(method, rows)
        except ValueError as error:
            if "dtype mismatch" not in str(error):  # k-means takes only the type that it was fitted on
                raise
            y = self._call(method, rows.astype("f8" if rows.dtype == "f4" else "f4"))
        y, classes = np.asarray(y.toarray() if hasattr(y, "toarray") else y), self.prediction.classes
        if method == "predict" and classes is not None and are_names(classes):
            y = np.array(list(map(classes.tolist().index, y.tolist())))
        wire = self.prediction.outputs[method]
        return (y[:, 0] if y.ndim > wire.rank else y).astype(wire.dtype)

    def run(self, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        (rows,) = inputs.values()
        return [self._output(method, rows) for method in self.prediction.outputs]


def open_reference(
    stored: Stored, prediction: Prediction, graph: onnx.ModelProto, spec: TensorSpec, rows: RowMaker
) -> Reference:
    import sklearn

    saved_by = stored.get("_sklearn_version", default="of an unknown version")
    trial = {spec.name: rows(np.random.default_rng(0), _TRIAL_ROWS).astype(spec.dtype)}
    try:
        with warnings.catch_warnings(action="ignore"):
            library = _Library(revive(stored, ESTIMATORS | PARTS), feature_names(stored), prediction)
        library.run(trial)
    except Exception as error:  # an estimator of another version may lack anything, even its class or module
        if is_machine_fault(error):
            raise
        return open_converted_reference(graph, f"scikit-learn {saved_by} ({sklearn.__version__} cannot run the file)")
    # Only a known change excuses the library. If it disagrees for another reason, verification must fail.
    if not means_the_same_to(stored, spec, sklearn.__version__):
        return open_converted_reference(graph, f"scikit-learn {saved_by} (what is installed reads it differently)")
    return Reference(f"scikit-learn {sklearn.__version__}", library.run)
