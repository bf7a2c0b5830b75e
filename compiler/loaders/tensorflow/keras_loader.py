"""Keras models. Files from Keras 2 are loaded by tf-keras, since Keras 3 refuses many of them."""

from __future__ import annotations

import importlib
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from compiler.loaders.base import AbstractModelLoader
from compiler.loaders.source import Reference, SourceModel
from compiler.loaders.tensorflow.keras_files import (
    KerasFile,
    custom_classes,
    custom_refusal,
    read_keras_file,
    stored_code,
)
from compiler.request.frameworks import Framework
from compiler.request.input_config import PartialSpec, resolve_inputs, with_shared_batch


def _fits(own: PartialSpec, asked: PartialSpec) -> bool:
    pairs = zip(own.shape or (), asked.shape or (), strict=False)
    return all(not isinstance(have, int) or have == want for have, want in pairs)


def _channels_first(own: PartialSpec, asked: PartialSpec | None) -> PartialSpec | None:
    """Neo's guide has users write NCHW for a channels-last model. A config that fits the model as it is means that."""
    if not asked or not own.shape or len(own.shape) != 4 or _fits(own, asked):
        return None
    turned = PartialSpec((own.shape[0], own.shape[3], *own.shape[1:3]), own.dtype)
    return turned if _fits(turned, asked) else None


def _input_names(model: Any) -> list[str]:
    if names := getattr(model, "input_names", None):
        return list(names)
    return [tensor._keras_history.operation.name for tensor in model.inputs]


def _output_names(model: Any) -> list[str]:
    if isinstance(structure := getattr(model, "_outputs_struct", getattr(model, "_nested_outputs", None)), Mapping):
        names = sorted(structure)
        if len(names) == len(model.outputs):
            return names
    layers = [tensor._keras_history[0].name for tensor in model.outputs]
    return [f"{name}_{i}" if name in layers[:i] else name for i, name in enumerate(layers)]


class KerasModelLoader(AbstractModelLoader):
    framework = Framework.KERAS

    def _load(self, path: Path, file: KerasFile) -> tuple[Any, Any]:
        keras = importlib.import_module("keras" if file.from_keras_3 else "tf_keras")
        with tempfile.TemporaryDirectory() as folder:  # Keras goes by the suffix
            (named := Path(folder, "model.keras" if file.zipped else "model.h5")).symlink_to(path.absolute())
            try:
                return keras, keras.models.load_model(str(named), compile=False, safe_mode=not self._settings.trusted)
            except (TypeError, ValueError, ImportError) as error:
                if custom := custom_classes(file.config, keras):
                    raise custom_refusal(custom) from error
                raise

    def _model_file(self) -> Path:
        whole = [path for path in self._with_suffix(".h5", ".hdf5", ".keras") if not path.name.endswith(".weights.h5")]
        return whole[0] if len(whole) == 1 else self._only_file(".h5", ".hdf5", ".keras")

    def _read(self) -> SourceModel:
        with self._loading(path := self._model_file()):
            file = read_keras_file(path)
        for code in stored_code(file.config):
            self._require_trust(f"{code}. A SavedModel of it, from model.export(FOLDER), would need no such code")
        from compiler.loaders.tensorflow.freezing import freeze
        from compiler.loaders.tensorflow.graph_defs import reaching_outside, with_callees
        from compiler.loaders.tensorflow.startup import tf
        from compiler.loaders.tensorflow.to_onnx import cut_out, declared_spec, tf_shape, to_onnx

        with self._loading(path, parsing=False):
            keras, model = self._load(path, file)
            slots = dict(zip(_input_names(model), model.inputs, strict=True))
            declared = with_shared_batch({name: declared_spec(name, t.dtype, t.shape) for name, t in slots.items()})
            config = self._config.spelled_like(declared)
            turned = {n: new for n, own in declared.items() if (new := _channels_first(own, config.inputs.get(n)))}
            inputs = resolve_inputs(declared | turned, config)
            structure = getattr(model, "_inputs_struct", getattr(model, "_nested_inputs", None))

            def call(*arrays: Any) -> list[Any]:
                own = [tf.transpose(x, [0, 2, 3, 1]) if n in turned else x for n, x in zip(slots, arrays, strict=True)]
                packed = own[0] if structure is None else tf.nest.pack_sequence_as(structure, own)
                return tf.nest.flatten(model(packed, training=False))

            function = tf.function(call, autograph=False)
            traced = function.get_concrete_function(*(tf.TensorSpec(tf_shape(spec), spec.dtype) for spec in inputs))
            frozen = cut_out(freeze(traced, list(slots), _output_names(model)), inputs)
        if found := reaching_outside(with_callees(frozen.graph, frozen.graph.node)):
            self._require_trust(found)

        def run(arrays: Mapping[str, np.ndarray]) -> list[np.ndarray]:
            return list(map(np.asarray, call(*map(tf.constant, arrays.values()))))

        return SourceModel(
            graph=to_onnx(frozen, inputs, "Keras"),
            folder=path.parent,
            inputs=inputs,
            files=[path],
            open_reference=lambda: Reference(f"Keras {keras.__version__}", run),
            notes=[f"Input {name!r} is NCHW, as in the config; the Keras model itself takes NHWC." for name in turned],
            details={name: {"layout": "NCHW"} for name in turned},
        )
