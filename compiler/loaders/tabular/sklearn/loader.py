"""scikit-learn models."""

from __future__ import annotations

from functools import partial
from typing import Any

from compiler.errors import InputError
from compiler.loaders.onnx_writer import OnnxWriter
from compiler.loaders.pickles.allowed import Globals
from compiler.loaders.pickles.files import read_object
from compiler.loaders.pickles.stored import Stored
from compiler.loaders.source import SourceModel
from compiler.loaders.tabular.loader import TabularModelLoader, describe_object
from compiler.loaders.tabular.sklearn import steps
from compiler.loaders.tabular.sklearn.prediction import Prediction, are_names
from compiler.loaders.tabular.sklearn.reference import open_reference
from compiler.loaders.tabular.sklearn.releases import refuse_unknown_version
from compiler.loaders.tabular.table import Table
from compiler.request.frameworks import Framework

_OUTPUT_NAMES = {"predict_proba": "probabilities", "decision_function": "scores", "transform": "transformed"}


class SklearnModelLoader(TabularModelLoader):
    framework = Framework.SKLEARN

    def _check(self, stored: Any, unlisted: list[str], file: str) -> None:
        """An estimator that we lack is reported as that, since trusting the file would not help."""
        if isinstance(stored, Stored):
            refuse_unknown_version(stored)
        self._refuse_unlisted([name for name in unlisted if not name.startswith("sklearn.")])
        if not isinstance(stored, Stored):
            self._refuse_unlisted(unlisted)
            raise InputError(f"{file!r} holds a {describe_object(stored)}, not an estimator. Save the estimator alone.")
        steps.refuse_unsupported(stored)
        self._refuse_unlisted(unlisted)

    def _read(self) -> SourceModel:
        path, names = self._model_file(".joblib", ".pkl", ".pickle", ".skops"), Globals(steps.ESTIMATORS)
        with self._loading(path):
            stored = read_object(path, names)
            self._check(stored, list(names.unlisted), path.name)
            spec, features = self._input(steps.column_count(stored)), steps.feature_names(stored)
            writer = OnnxWriter([spec])
            table = Table.of_input(writer)
            result = steps.convert(stored, table, stored.name)
        prediction = Prediction({"transform": result.wire}) if isinstance(result, Table) else result
        named = _OUTPUT_NAMES | {"predict": "label" if len(prediction.outputs) > 1 else "output"}
        graph = writer.finish([(named[method], wire) for method, wire in prediction.outputs.items()])

        details: dict[str, dict[str, Any]] = {spec.name: {"feature_names": features}} if features else {}
        if (absent := steps.meaning_of_absent(stored)) != "zero":
            details.setdefault(spec.name, {})["absent"] = absent
        if (classes := prediction.classes) is not None:
            listed = list(map(str, classes)) if are_names(classes) else classes.tolist()
            details |= {output.name: {"classes": listed} for output in graph.graph.output}
        reference = partial(open_reference, stored, prediction, graph, spec, table.rows)
        return SourceModel(graph, path.parent, [spec], [path], reference, details=details, make_rows=table.rows)
