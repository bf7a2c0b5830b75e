"""scikit-learn models."""

from __future__ import annotations

from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from compiler.artifact.signature import TensorSpec
from compiler.errors import InputError
from compiler.loaders.onnx_writer import OnnxWriter
from compiler.loaders.pickles.allowed import Globals
from compiler.loaders.pickles.files import read_object
from compiler.loaders.pickles.stored import Stored
from compiler.loaders.source import SourceModel
from compiler.loaders.tabular.classes import listed_classes
from compiler.loaders.tabular.input_columns import InputColumns
from compiler.loaders.tabular.loader import TabularModelLoader, describe_object
from compiler.loaders.tabular.sklearn import steps
from compiler.loaders.tabular.sklearn.prediction import Prediction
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
        self._refuse_unlisted([name for name in unlisted if not name.startswith(("sklearn.", "numpy."))])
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
            spec = self._input(steps.column_count(stored))
            inputs = InputColumns(int(spec.shape[1]))
            steps.convert_model(stored, Table.of_input(OnnxWriter([spec]), inputs))
            inputs.surveying = False
            return self._with_entries(spec, inputs, partial(_convert, stored, path, inputs))


def _output_name(method: str, prediction: Prediction) -> str:
    if method == "predict":
        return "label" if len(prediction.outputs) > 1 or prediction.classes is not None else "output"
    method, _, target = method.partition(" ")
    return _OUTPUT_NAMES[method] + (f"_{target}" if target else "")


def _convert(stored: Stored, path: Path, inputs: InputColumns, spec: TensorSpec) -> SourceModel:
    writer = OnnxWriter([spec])
    table = Table.of_input(writer, inputs)
    prediction = steps.convert_model(stored, table)
    graph = writer.finish([(_output_name(method, prediction), wire) for method, wire in prediction.outputs.items()])

    details = {spec.name: inputs.details(steps.feature_names(stored))}
    absent = steps.meaning_of_absent(stored)
    if absent != "zero":
        details[spec.name]["absent"] = absent
    if prediction.classes is not None:
        lists = chain([prediction.classes], prediction.target_classes, repeat(prediction.classes))
        details |= {output.name: {"classes": listed_classes(next(lists))} for output in graph.graph.output}
    reference = partial(open_reference, stored, prediction, graph, spec, table)
    return SourceModel(graph, path.parent, [spec], [path], reference, details=details, make_rows=table.rows)
