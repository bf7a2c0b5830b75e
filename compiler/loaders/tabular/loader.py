"""What the loaders of tabular models share, and those of XGBoost and LightGBM."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from compiler.artifact.signature import TensorSpec, show_shape
from compiler.errors import InputError
from compiler.loaders.base import AbstractModelLoader
from compiler.loaders.detect import is_pickle, looks_like, refuse_catboost
from compiler.loaders.onnx_reference import open_converted_reference
from compiler.loaders.onnx_writer import OnnxWriter
from compiler.loaders.pickles.allowed import Globals
from compiler.loaders.pickles.files import read_object
from compiler.loaders.pickles.stored import Stored
from compiler.loaders.source import Reference, SourceModel
from compiler.loaders.tabular import lightgbm_model
from compiler.loaders.tabular.classes import listed_classes, wrapper_classes
from compiler.loaders.tabular.input_columns import InputColumns
from compiler.loaders.tabular.lightgbm_model import LightgbmModel
from compiler.loaders.tabular.table import Table
from compiler.loaders.tabular.xgboost import model as xgboost_model
from compiler.loaders.tabular.xgboost.files import read_booster
from compiler.loaders.tabular.xgboost.model import XgboostModel
from compiler.request.frameworks import TITLES, Framework
from compiler.request.input_config import MAX_INPUT_ELEMENTS
from compiler.runtime.loaded import WIDE_ENTRY
from compiler.system.text import decode

MAX_COLUMNS = min(1 << 22, MAX_INPUT_ELEMENTS)
_NAMES_SHOWN = 5


def _only_rounds(graph: onnx.GraphProto) -> bool:
    readers = [node for node in graph.node if graph.input[0].name in node.input]
    return all(node.op_type == "Cast" and node.attribute[0].i == onnx.TensorProto.FLOAT for node in readers)


class TabularModelLoader(AbstractModelLoader):
    def _model_file(self, *suffixes: str) -> Path:
        """By content; a damaged model is found by its name, or by being the only file."""
        found = [path for path in self._files if looks_like(path) is self.framework]
        if not found:
            refuse_catboost(self._files)
        found = [path for path in found if path.name.endswith("xgboost-model-0")] or found
        return self._only(found or self._with_suffix(*suffixes) or self._files[: len(self._files) == 1], "model")

    def _input(self, columns: int | None, wider: bool = False) -> TensorSpec:
        """With `wider`, a config may add columns, which the model ignores."""
        if len(self._config.inputs) > 1:
            raise InputError(f"{TITLES[self.framework]} models have one input, not {len(self._config.inputs)}.")
        name, dtype = "data", "float32"
        for given, asked in self._config.inputs.items():
            name, dtype, shape = name if self._config.positional else given, asked.dtype or dtype, asked.shape or ()
            if len(shape) != 2:
                raise InputError(f"Input {name!r} has the shape {show_shape(shape)}; it must be [rows, columns].")
            if dtype not in ("float32", "float64"):
                raise InputError(f"Input {name!r} is {dtype} in DataInputConfig; it must be float32 or float64.")
            if isinstance(count := shape[1], int):
                if columns is not None and (count < columns or (count > columns and not wider)):
                    raise InputError(
                        f"Input {name!r} has {count} columns in DataInputConfig, but the model takes {columns}."
                    )
                columns = count
        if not columns:
            raise InputError('The model does not say how many columns it takes. Give it, as in {"data": [1, 10]}.')
        if columns > MAX_COLUMNS:
            raise InputError(f"The model takes {columns} columns, over the limit of {MAX_COLUMNS}.")
        return TensorSpec(name, dtype, ("rows", columns))

    def _with_entries(
        self, spec: TensorSpec, inputs: InputColumns, convert: Callable[[TensorSpec], SourceModel]
    ) -> SourceModel:
        """Adds an entry for float64, unless the library would only round such rows to float32."""
        main = convert(spec)
        groups = inputs.float32_groups
        if spec.dtype == "float64" and not groups:
            return main
        wide = convert(TensorSpec(spec.name, "float64", ("rows", inputs.count + len(groups))))
        if _only_rounds(wide.graph.graph):
            return main
        details = {spec.name: {"float32_groups": groups}} if groups else {}
        return replace(main, entries={WIDE_ENTRY: replace(wide, details=details)})

    def _refuse_unlisted(self, names: Sequence[str]) -> None:
        if any(name.startswith("catboost.") for name in names):
            raise InputError(
                "The model holds a CatBoost estimator, which is not supported. Compile CatBoost's ONNX export."
            )
        if names:
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            shown = ", ".join(map(repr, names[:_NAMES_SHOWN]))
            self._require_trust(f"references to {shown}{more}, outside the allow-list for pickles")


def describe_object(value: Any) -> str:
    return value.kind if isinstance(value, Stored) else type(value).__name__


def _open_reference(model: XgboostModel | LightgbmModel, graph: onnx.ModelProto) -> Reference:
    library = model.open_library()
    if library is None:
        return open_converted_reference(graph, f"{model.library} (the installed version cannot read it alike)")
    name, predict = library

    def run(inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        (rows,) = inputs.values()
        y = predict(np.ascontiguousarray(rows[:, : model.columns]))
        return [y[:, 0] if y.shape[1:] == (1,) else y]

    return Reference(name, run)


class _BoosterLoader(TabularModelLoader):
    _classes: Any = None  # of a pickled classifier

    @abstractmethod
    def _parse(self, path: Path) -> XgboostModel | LightgbmModel: ...

    def _unpickle(self, path: Path, kinds: frozenset[str]) -> Stored:
        names = Globals(kinds)
        stored = read_object(path, names)
        is_model = isinstance(stored, Stored) and stored.kind in kinds
        if isinstance(stored, Stored) and stored.kind.startswith("sklearn."):
            raise InputError(f"{path.name!r} holds a scikit-learn {stored.name}: set the framework to sklearn.")
        self._refuse_unlisted(list(names.unlisted))
        if not is_model:
            raise InputError(
                f"{path.name!r} holds a {describe_object(stored)}, not a model of {TITLES[self.framework]}."
            )
        self._classes = wrapper_classes(stored) if stored.name.endswith("Classifier") else None
        return stored

    def _read(self) -> SourceModel:
        path, title = self._model_file(".json", ".ubj", ".model", ".bst", ".pkl", ".txt"), TITLES[self.framework]
        with self._loading(path):
            model = self._parse(path)
            model.apply_options(self._settings.options)
            notes = model.notes()
        spec = self._input(model.columns, wider=True)
        inputs = InputColumns(int(spec.shape[1]), surveying=False, coded=model.categories, read=model.columns_read())
        if inputs.count != model.columns:
            notes.append(f"The model reads the first {model.columns} of the input's {inputs.count} columns.")
        details = {spec.name: inputs.details(list(map(str, model.feature_names)))}
        if self._classes is not None:
            details["output"] = {"classes": listed_classes(self._classes)}

        def convert(spec: TensorSpec) -> SourceModel:
            writer = OnnxWriter([spec])
            table = Table.of_input(writer, inputs)
            with writer.layer("booster", title):
                graph = writer.finish([("output", model.predict(table.select(np.s_[: model.columns])))])
            reference = partial(_open_reference, model, graph)
            return SourceModel(graph, path.parent, [spec], [path], reference, notes, details, make_rows=table.rows)

        rounds_rows = self.framework is Framework.XGBOOST
        return convert(spec) if rounds_rows else self._with_entries(spec, inputs, convert)


class XGBoostModelLoader(_BoosterLoader):
    framework = Framework.XGBOOST

    def _parse(self, path: Path) -> XgboostModel:
        if is_pickle(path):
            return XgboostModel.from_pickle(self._unpickle(path, xgboost_model.WRAPPERS | {"xgboost.core.Booster"}))
        return XgboostModel(read_booster(path.read_bytes()))


class LightGBMModelLoader(_BoosterLoader):
    framework = Framework.LIGHTGBM

    def _parse(self, path: Path) -> LightgbmModel:
        if is_pickle(path):
            return LightgbmModel.from_pickle(self._unpickle(path, lightgbm_model.WRAPPERS | {"lightgbm.basic.Booster"}))
        return LightgbmModel(decode(path.read_bytes()))
