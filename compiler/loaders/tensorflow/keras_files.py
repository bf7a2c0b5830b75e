"""What a Keras file says of itself, read before Keras is allowed to load it."""

from __future__ import annotations

import json
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py

from compiler.errors import InputError

_MAX_CONFIG_BYTES = 64 << 20
_INNER_CLASSES = ("Functional", "TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer")
_HARMLESS_MODULE = re.compile(
    r"(tf_)?keras(\.src)?(\.(layers|models|engine|ops|backend|legacy|dtype_policies|activations|initializers|regularizers|constraints|optimizers|losses|metrics|mixed_precision|applications)\b.*)?|builtins"
)
_HARMFUL_FUNCTION = re.compile(
    r"\b(io|raw_ops|data|summary|keras|lookup|train|saved_model|debugging)\.|func|print|load|file"
)


@dataclass(frozen=True)
class KerasFile:
    version: str
    config: Any
    zipped: bool

    @property
    def from_keras_3(self) -> bool:
        return int(self.version.partition(".")[0]) >= 3


def _text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _check_self_contained(file: Any) -> None:
    def check(name: str, link: Any) -> None:
        item = None if isinstance(link, h5py.ExternalLink) else file.get(name)
        if item is None or (isinstance(item, h5py.Dataset) and (item.external or item.is_virtual)):
            raise ValueError(f"{name!r} in it refers to another file")

    file.visititems_links(check)


def read_keras_file(path: Path) -> KerasFile:
    if not h5py.is_hdf5(path) and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as bundle, bundle.open("config.json") as config:
            version = json.loads(bundle.read("metadata.json"))["keras_version"]
            return KerasFile(version, json.loads(config.read(_MAX_CONFIG_BYTES)), zipped=True)
    with h5py.File(path, "r") as file:
        if "model_config" not in file.attrs:
            raise InputError(
                f"{path.name!r} holds only weights. Save the whole model, with model.save, not save_weights."
            )
        _check_self_contained(file)
        return KerasFile(
            _text(file.attrs.get("keras_version", "2")), json.loads(_text(file.attrs["model_config"])), False
        )


def stored_code(config: Any) -> Iterator[str]:
    """Words for each part of a model's config that would run code of the file's choosing."""
    pending = [config]
    while pending:
        part = pending.pop()
        if isinstance(part, list):
            pending += part
        elif isinstance(part, dict):
            pending += [value for key, value in part.items() if key != "compile_config"]
            kind, settings = part.get("class_name"), part.get("config")
            settings = settings if isinstance(settings, dict) else {}
            if kind in ("Lambda", "TorchModuleWrapper", "TFSMLayer"):
                yield f"a {kind} layer, {settings.get('name')!r}, which runs code that is stored in the file"
            elif kind == "TFOpLambda" and _HARMFUL_FUNCTION.search(str(settings.get("function"))):
                yield f"a layer, {settings.get('name')!r}, that calls tf.{settings.get('function')}"
            elif isinstance(module := part.get("module"), str) and not _HARMLESS_MODULE.fullmatch(module):
                yield f"a {kind} from the Python module {module!r}"


def custom_classes(config: Any, keras: Any) -> list[str]:
    """The layers and models in a config that are not Keras' own."""
    found = []
    pending = [config]
    while pending:
        layer = pending.pop()
        kind, settings = str(layer.get("class_name")), layer.get("config", {})
        is_known = any(hasattr(home, kind) for home in (keras.layers, keras.models)) or kind in _INNER_CLASSES
        if ">" in str(layer.get("registered_name")) or not (is_known or "keras.src" in str(layer.get("module"))):
            found.append(kind.rpartition(">")[2])
        inner = (
            settings.get("layers", [settings.get("layer"), settings.get("cell")])
            if isinstance(settings, dict)
            else settings
        )
        pending += [part for part in inner if isinstance(part, dict)]
    return sorted(set(found))


def custom_refusal(names: list[str]) -> InputError:
    return InputError(
        f"The model has custom layers ({', '.join(names)}), and a Keras file does not hold their code. Where they are "
        "defined, export it as a SavedModel, with model.export(FOLDER) or in Keras 2 model.save(FOLDER), "
        "and compile that."
    )
