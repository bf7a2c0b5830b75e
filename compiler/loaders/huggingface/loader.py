"""Hugging Face folders."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from compiler.artifact.signature import TensorSpec, show_shape
from compiler.errors import InputError, first_line
from compiler.loaders.base import AbstractModelLoader
from compiler.loaders.detect import list_names, other_framework_hint
from compiler.loaders.huggingface.any_size import for_any_image_size
from compiler.loaders.huggingface.folder import CONFIG, model_folders, read_json, refuse_pointers, weight_files
from compiler.loaders.huggingface.generators.reading import is_generator, read_generator
from compiler.loaders.huggingface.half_weights import restore_width
from compiler.loaders.huggingface.image_steps import PROCESSOR_FILE, gives_preprocessing, image_steps
from compiler.loaders.huggingface.inputs import Inputs, find_inputs, most_tokens, token_limit
from compiler.loaders.huggingface.networks import Built, build_network
from compiler.loaders.huggingface.sentences import SentenceNetwork, read_modules
from compiler.loaders.huggingface.tokenising import describe_text, open_tokenizer, portable_tokenizer
from compiler.loaders.pytorch.data_reads import DataReadError
from compiler.loaders.pytorch.modules import convert_module, open_reference
from compiler.loaders.pytorch.signature import example
from compiler.loaders.pytorch.vision_operators import define_vision_operators
from compiler.loaders.source import Reference, SourceGenerator, SourceModel, Tokenizer
from compiler.request.frameworks import Framework
from compiler.request.input_config import resolve_inputs
from compiler.system.blame import raise_if_ours

_WAY_OUT = "Export the model to ONNX by tracing, and compile that file with --sample-inputs."
_IMAGE_SIZES = ("height", "width")
_LARGER = (32, 64)  # than the usual height and width, to learn whether the model takes others


def _fixed(inputs: Sequence[TensorSpec], chosen: Mapping[str, int]) -> list[TensorSpec]:
    return [replace(spec, shape=tuple(chosen.get(str(n), n) for n in spec.shape)) for spec in inputs]


def _examples(inputs: Sequence[TensorSpec], chosen: Mapping[str, int]) -> list[Any]:
    return [example(spec) for spec in _fixed(inputs, chosen)]


def _reference(built: Built) -> Reference:
    return open_reference(built.network, built.library)


def _run(built: Built, inputs: Sequence[TensorSpec], chosen: Mapping[str, int]) -> dict[str, Any]:
    try:
        with torch.no_grad():
            return built.network(*_examples(inputs, chosen))
    except Exception as error:  # each architecture raises its own kinds
        raise_if_ours(error)
        shown = ", ".join(f"{spec.name!r} {show_shape(spec.shape)}" for spec in _fixed(inputs, chosen))
        failure = f"{built.library} cannot run the model on {shown}. It says: {first_line(error).rstrip('.')}."
        raise InputError(f"{failure} If the sizes are right, it needs particular values. {_WAY_OUT}") from error


def _renamed_sizes(found: Inputs, inputs: Sequence[TensorSpec]) -> dict[str, int]:
    """The usual sizes, under the names that the job gives the dimensions."""
    usual = {}
    for spec in inputs:
        for own, name in zip(found.declared[spec.name].shape or (), spec.shape, strict=False):
            if isinstance(name, str) and isinstance(own, str):
                usual[name] = found.usual[own]
    return usual


class HuggingFaceModelLoader(AbstractModelLoader):
    framework = Framework.HUGGINGFACE

    def _root(self) -> Path:
        folders = model_folders(self._files)
        if len(folders) > 1:
            raise InputError(f"Exactly one Hugging Face model is allowed; found {list_names(folders)}.")
        if not folders:
            raise InputError(
                f"No model file found for Hugging Face: no {CONFIG} beside model.safetensors or pytorch_model.bin, "
                f"among {list_names(self._files)}.{other_framework_hint(self._files, self.framework)}"
            )
        return folders[0]

    def _read(self) -> SourceModel | SourceGenerator:
        root = self._root()
        define_vision_operators()  # transformers imports torchvision, if that is installed
        with self._loading(root / CONFIG):
            modules = read_modules(root)
            folder = modules.encoder if modules else root
            files = [folder / CONFIG, *weight_files(folder)]
            refuse_pointers(files)
            if not modules and is_generator(read_json(folder / CONFIG)):
                return read_generator(folder, files, self._settings.trusted)
            built = build_network(folder, modules is not None, self._require_trust)
            if modules:
                built = replace(built, network=SentenceNetwork(built.network, modules).eval())
            tokenizer = open_tokenizer(folder, self._settings.trusted) if "input_ids" in built.parameters else None
            processor = read_json(folder / PROCESSOR_FILE)
            found = find_inputs(built, processor, tokenizer and tokenizer.model_input_names, self._config.inputs)
        inputs = resolve_inputs(found.declared, self._config)
        built.network.names = [spec.name for spec in inputs]
        usual = _renamed_sizes(found, inputs)
        results = _run(built, inputs, usual)
        name, first = next(iter(results.items()))
        labels = getattr(built.config, "id2label", None)
        details = {}
        if name == "logits" and labels and len(labels) in first.shape[1:]:
            details[name] = {"labels": [str(labels[number]) for number in range(len(labels))]}
        limit = most_tokens(built.network) if inputs[0].name == "input_ids" else None
        rules = [token_limit(limit, inputs[0].shape[1])] if limit else []
        notes, carried = [], None
        if tokenizer:
            text = describe_text(tokenizer, built.config, modules, inputs, (name, first.ndim), limit, _reference(built))
            if portable := portable_tokenizer(tokenizer, bool(modules and modules.lowercase)):
                carried = Tokenizer(portable, text)
            else:
                notes = ["The tokenizers package cannot stand in for this tokeniser, so the artifact takes only ids."]

        def described(source: SourceModel) -> SourceModel:
            restore_width(source.graph.graph, files)
            source = replace(source, size_rules=[*rules, *source.size_rules], notes=[*source.notes, *notes])
            source = replace(source, folder=folder, files=files, details=details, tokenizer=carried)
            return self._with_image_steps(source, built)

        return self._converted(built, inputs, usual, list(results)).amended(described)

    def _with_image_steps(self, source: SourceModel, built: Built) -> SourceModel:
        if not gives_preprocessing(source.folder, built, source.inputs):
            return source
        if steps := image_steps(source.folder, built, source.inputs[0], self._settings.trusted):
            return replace(source, image=steps)
        note = "The folder's preparation of images cannot be repeated for this input, so `serve` takes only arrays."
        return replace(source, notes=[*source.notes, note])

    def _converted(
        self, built: Built, inputs: list[TensorSpec], usual: dict[str, int], outputs: list[str]
    ) -> SourceModel:
        """An image's size is left free only if the model takes any, or if the job asks for that."""

        def convert(specs: list[TensorSpec], chosen: Mapping[str, int]) -> SourceModel:
            try:
                source = convert_module(built.network, specs, _examples(specs, chosen), outputs)
            except DataReadError as error:
                why = f"The code of {built.library} for this model takes sizes or branches from its inputs' values."
                raise InputError(f"{why} {_WAY_OUT}") from error
            return replace(source, open_reference=lambda: _reference(built))

        image = {
            name: usual[name] for name in _IMAGE_SIZES if name in usual and "pixel_values" not in self._config.inputs
        }
        if not image:
            return convert(inputs, usual)

        def at_usual_size() -> SourceModel:
            source = convert(_fixed(inputs, image), usual)
            size = " x ".join(map(str, image.values()))
            return replace(source, notes=[f"The artifact takes images of {size}. --input-shape may give another size."])

        larger = usual | {name: extent + more for (name, extent), more in zip(image.items(), _LARGER, strict=True)}
        try:
            _run(built, inputs, larger)
            with for_any_image_size(built.network):
                free = convert(inputs, larger)
        except InputError:
            return at_usual_size()
        if not _takes_any_image(free, usual):
            return at_usual_size()
        return replace(free, alternative=at_usual_size, usual_sizes=image)


def _takes_any_image(source: SourceModel, usual: Mapping[str, int]) -> bool:
    """It is tried at the usual size, and at a few others."""
    others = [{name: usual[name] + more for name in _IMAGE_SIZES} for more in (0, 1, 32)]
    return all(rule.holds({**usual, **sizes}) for rule in source.size_rules for sizes in others)
