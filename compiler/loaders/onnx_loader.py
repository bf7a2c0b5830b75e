"""ONNX files."""

from __future__ import annotations

import copy
import math
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message

from compiler.artifact.signature import DTYPES
from compiler.errors import InputError, first_line
from compiler.loaders.base import AbstractModelLoader
from compiler.loaders.onnx_classes import use_plain_outputs
from compiler.loaders.onnx_lists import split_list_outputs
from compiler.loaders.onnx_random import use_seeded_noise
from compiler.loaders.onnx_reference import open_onnx_reference
from compiler.loaders.onnx_text import as_text, category_records, use_coded_inputs
from compiler.loaders.source import Reference, SourceModel
from compiler.request.frameworks import Framework
from compiler.request.input_config import Dimension, PartialSpec, resolve_inputs
from compiler.system.blame import raise_if_ours

MAX_FILE_BYTES = 2**31 - 1  # protobuf's limit; larger models keep their weights as external data
MAX_HELD_BYTES = 128 << 20
_NOT_NAMES = ("", "?", "none", "null", "-1", "*")


def _parse(path: Path) -> onnx.ModelProto:
    failure = f"Framework cannot load the ONNX model {path.name!r}"
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{failure}: it is over the limit of 2 GiB. Save its weights as external data.")
        data = path.read_bytes()
        if data.startswith(b"version https://git-lfs"):
            raise InputError(f"{failure}: it is a Git LFS pointer. Fetch the real file with `git lfs pull`.")
        model = onnx.ModelProto.FromString(data)
    except OSError as error:
        raise_if_ours(error)
        raise InputError(f"{failure}: {error.strerror}.") from error
    except DecodeError as error:
        raise InputError(f"{failure}: it is truncated, damaged, or not ONNX ({first_line(error)}).") from error
    if not model.graph.output or not model.opset_import:
        raise InputError(f"{failure}: it has no graph with outputs, or no opset. It may be empty or truncated.")
    return model


def _tensors(message: Message) -> Iterator[onnx.TensorProto]:
    """Every tensor, wherever it lies. The onnx package's own list leaves out sparse ones, among others."""
    if isinstance(message, onnx.TensorProto):
        yield message
    elif not isinstance(message, onnx.ValueInfoProto):
        for field, value in message.ListFields():
            if field.message_type:
                for part in [value] if isinstance(value, Message) else value:
                    yield from _tensors(part)


def _external_files(model: onnx.ModelProto, folder: Path) -> list[Path]:
    tensors = filter(onnx.external_data_helper.uses_external_data, _tensors(model))
    locations = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    for location in sorted(locations):
        if Path(location).is_absolute() or ".." in Path(location).parts:
            raise InputError(f"The model's external data {location!r} is outside the model's folder.")
        if not (folder / location).is_file():
            raise InputError(
                f"The model keeps weights in {location!r}, which is missing. Put it beside the .onnx file."
            )
    return [folder / location for location in sorted(locations)]


def _is_linked(path: Path, folder: Path) -> bool:
    return path.resolve() != folder.resolve() / path.relative_to(folder) or path.stat().st_nlink > 1


def _copy_files(files: list[Path], folder: Path, destination: Path) -> Path:
    for path in files:
        place = destination / path.relative_to(folder)
        place.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, place)
    return destination


def _with_weights_in(folder: Path, model: onnx.ModelProto) -> onnx.ModelProto:
    """Every later copy of the model is then small, and ONNX Runtime maps the weights."""
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights", size_threshold=1 << 20)
    return onnx.load(folder / "model.onnx", load_external_data=False)


def _dimension(dim: onnx.TensorShapeProto.Dimension) -> Dimension:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    text = str(dim.dim_param).strip()
    return None if text.lower() in _NOT_NAMES else int(text) if text.isdecimal() else text


def _declared(value: onnx.ValueInfoProto) -> PartialSpec:
    tensor = value.type.tensor_type
    known = value.type.HasField("tensor_type") and tensor.elem_type in onnx.helper.get_all_tensor_dtypes()
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name if known else "untyped"
    if dtype not in DTYPES:
        kind = {"object": "string"}.get(dtype, dtype) if known else value.type.WhichOneof("value") or dtype
        raise InputError(f"Input {value.name!r} is of type {kind}. Inputs must be tensors of: {', '.join(DTYPES)}.")
    return PartialSpec(tuple(map(_dimension, tensor.shape.dim)) if tensor.HasField("shape") else None, dtype)


def _open_reference(model: onnx.ModelProto, folder: Path, categories: Mapping[str, list[str]]) -> Reference:
    """It gets the text that each code stands for."""
    reference = open_onnx_reference(model, folder)

    def run(inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        return reference.run(
            {name: as_text(x, categories[name]) if name in categories else x for name, x in inputs.items()}
        )

    return Reference(reference.name, run)


class OnnxModelLoader(AbstractModelLoader):
    framework = Framework.ONNX

    def _read(self) -> SourceModel:
        path = self._only_file(".onnx")
        model, folder, scratch = _parse(path), path.parent, None
        external = _external_files(model, folder)
        if any(_is_linked(data, folder) for data in external):  # as in a Hugging Face cache; onnx refuses links
            scratch = tempfile.TemporaryDirectory()
            folder = _copy_files(external, folder, Path(scratch.name))
        elif not external and path.stat().st_size > MAX_HELD_BYTES:
            scratch = tempfile.TemporaryDirectory()
            model = _with_weights_in(folder := Path(scratch.name), model)
        # Before IR version 4, every weight had to be listed as an input too.
        weights = {tensor.name for tensor in model.graph.initializer}
        surplus = [name for name in self._config.inputs if name in weights]
        details = use_plain_outputs(model)
        has_text = any(value.type.tensor_type.elem_type == onnx.TensorProto.STRING for value in model.graph.input)
        original = copy.deepcopy(model) if has_text else model
        categories = use_coded_inputs(model) if has_text else {}
        declared = {value.name: _declared(value) for value in model.graph.input if value.name not in weights}
        inputs = resolve_inputs(declared, self._config.without(weights))
        for spec in (spec for spec in inputs if spec.name in categories):
            if not spec.shape or not all(isinstance(extent, int) for extent in spec.shape[1:]):
                raise InputError(f"Input {spec.name!r} is text, so it must have rows, and a fixed number of columns.")
            details[spec.name] = {
                "categories": category_records(categories[spec.name], math.prod(map(int, spec.shape[1:])))
            }
        split_list_outputs(model, folder, inputs)
        notes = [f"{name!r} is a weight of the model, not an input; its shape was ignored." for name in surplus]
        if use_seeded_noise(model):
            notes.append("The model draws random numbers. `Model.seed` or NeoSetSeed makes its runs repeatable.")
        return SourceModel(
            graph=model,
            folder=folder,
            scratch=scratch,
            inputs=inputs,
            files=[path, *external],
            open_reference=partial(_open_reference, original, folder, categories),
            notes=notes,
            details=details,
        )
