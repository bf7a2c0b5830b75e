"""PyTorch models."""

from __future__ import annotations

import itertools
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from compiler.artifact.npz import read_inputs
from compiler.artifact.signature import TensorSpec, show_shape
from compiler.errors import CompileError, InputError
from compiler.loaders.base import AbstractModelLoader
from compiler.loaders.pytorch import to_onnx
from compiler.loaders.pytorch.files import is_exported_program, is_program, stored_code, traced_inputs
from compiler.loaders.pytorch.saved_graphs import move_to_cpu, refuse_training_mode, training_notes
from compiler.loaders.pytorch.signature import dtype_name, example, flat_outputs, ordered_names
from compiler.loaders.source import Reference, SourceModel
from compiler.request.frameworks import Framework
from compiler.request.input_config import InputConfig, PartialSpec, read_dtype, resolve_inputs, with_shared_batch
from compiler.system.blame import raise_if_ours

_MAX_GUESSES = 32


def _open_reference(call: Callable[..., Any]) -> Reference:
    def run(inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        with torch.no_grad(), torch.jit.optimized_execution(False):
            result = call(*(torch.from_numpy(array.copy()) for array in inputs.values()))
        return [tensor.detach().numpy().copy() for tensor in flat_outputs(result).values()]

    torch.set_num_threads(1)
    return Reference(f"PyTorch {torch.__version__}", run)


def _output_names(result: Any, inputs: Sequence[TensorSpec]) -> list[str]:
    taken = {spec.name for spec in inputs}
    return [f"{name}_" if name in taken else name for name in flat_outputs(result)]


def _guesses(inputs: list[TensorSpec], unknown: list[str], floats: str) -> Iterator[list[TensorSpec]]:
    """TorchScript does not record types. Tries floats, then integers, then mixtures."""
    kinds = (floats, "int64", "bool")
    choices = itertools.chain(
        [(kind,) * len(unknown) for kind in kinds[:2]], itertools.product(kinds, repeat=len(unknown))
    )
    for choice in dict.fromkeys(itertools.islice(choices, _MAX_GUESSES)):
        types = dict(zip(unknown, choice, strict=True))
        yield [replace(spec, dtype=types.get(spec.name, spec.dtype)) for spec in inputs]


class PyTorchModelLoader(AbstractModelLoader):
    framework = Framework.PYTORCH

    def _read(self) -> SourceModel:
        programs = list(filter(is_program, self._with_suffix(".pt", ".pth", ".pt2")))  # a checkpoint may lie beside it
        path = programs[0] if len(programs) == 1 else self._only_file(".pt", ".pth", ".pt2")
        with self._loading(path):
            exported = is_exported_program(path)
            with zipfile.ZipFile(path) as bundle:
                for code in stored_code(bundle, exported):
                    self._require_trust(code)
            with path.open("rb") as file:
                model = torch.export.load(file) if exported else torch.jit.load(file, map_location="cpu").eval()
        return self._exported(model, path) if exported else self._script(model, path)

    def _names(self, own: Sequence[str], least: int) -> list[str]:
        names = ordered_names(self._config) or list(own)
        if not least <= len(names) <= len(own):
            raise InputError(
                f"The model takes {least} input(s) ({', '.join(own[:least])}), but DataInputConfig gives {len(names)}."
            )
        return names

    def _resolve(self, declared: dict[str, PartialSpec]) -> list[TensorSpec]:
        return resolve_inputs(declared, InputConfig(self._config.inputs))

    def _exported(self, program: Any, path: Path) -> SourceModel:
        slots = {node.name: node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder"}
        values = [slots.get(name) for name in program.graph_signature.user_inputs]
        if not all(isinstance(value, torch.Tensor) for value in values):
            raise InputError("The exported program has an input that is not a tensor. Export it with tensors only.")
        names, tensors = self._names(program.graph_signature.user_inputs, len(values)), list[Any](values)
        shapes = [tuple(n if isinstance(n, int) else str(n) for n in tensor.shape) for tensor in tensors]
        inputs = self._resolve(
            {n: PartialSpec(s, dtype_name(t)) for n, s, t in zip(names, shapes, tensors, strict=True)}
        )
        refuse_training_mode(program)
        module = program.module()

        def call(*flat: Any) -> Any:
            arguments, keywords = torch.utils._pytree.tree_unflatten(flat, program.call_spec.in_spec)
            return module(*arguments, **keywords)

        made = {node.name: node.meta.get("val") for node in program.graph.nodes}
        results = [made.get(name, name) for name in program.graph_signature.user_outputs]
        outputs = _output_names(torch.utils._pytree.tree_unflatten(results, program.call_spec.out_spec), inputs)
        graph = self._converted(lambda: to_onnx.from_program(program, inputs, outputs))
        return SourceModel(graph, path.parent, inputs, [path], lambda: _open_reference(call))

    @staticmethod
    def _converted(convert: Callable[[], onnx.ModelProto]) -> onnx.ModelProto:
        try:
            return convert()
        except CompileError:
            raise
        except Exception as error:  # the exporters raise every kind
            raise_if_ours(error)
            raise to_onnx.failure(error) from error

    def _script_inputs(self, module: Any, traced: list[PartialSpec]) -> tuple[list[TensorSpec], list[Any], Any]:
        """The inputs, example tensors, and the model's result for them."""
        arguments = module.forward.schema.arguments[1:]
        least = sum(not argument.has_default_value() for argument in arguments)
        names = self._names([argument.name for argument in arguments], least)
        names = names if self._config.inputs else names[:least]
        for argument in arguments[: len(names)]:
            if str(argument.type) not in ("Tensor", "Optional[Tensor]"):
                raise InputError(
                    f"The model's input {argument.name!r} is a {argument.type}. Only tensors are supported."
                )
        recorded = dict(zip(names, traced, strict=True)) if len(traced) == len(names) else {}
        samples = read_inputs(self._settings.sample_inputs, names) if self._settings.sample_inputs else {}

        option = self._settings.options.dtype
        types = {name: spec.dtype for name, spec in recorded.items() if spec.dtype}
        types |= {name: x.dtype.name for name, x in samples.items() if x.dtype != np.float64 and name not in types}
        types |= dict.fromkeys(names, read_dtype(option, "The compiler option dtype")) if option else {}
        types |= {name: spec.dtype for name, spec in self._config.inputs.items() if spec.dtype}
        like: dict[str, Any] = {name: array.shape for name, array in samples.items()}
        like |= {name: spec.shape for name, spec in recorded.items()}
        asked = {name: (None,) * len(spec.shape or ()) for name, spec in self._config.inputs.items()}
        declared = {name: PartialSpec((like | asked).get(name), types.get(name)) for name in names}
        inputs = self._resolve(with_shared_batch(declared))

        floats = next((dtype_name(p) for p in module.parameters() if p.is_floating_point()), "float32")
        errors = []
        for guess in _guesses(inputs, [name for name in names if name not in types], floats):
            examples = [example(spec, like.get(spec.name), samples.get(spec.name)) for spec in guess]
            try:
                with torch.no_grad(), torch.jit.optimized_execution(False):
                    return guess, examples, module(*(tensor.clone() for tensor in examples))
            except (RuntimeError, torch.jit.Error) as error:
                errors.append(error)
        shown = ", ".join(f"{spec.name!r} {show_shape(spec.shape)}" for spec in inputs)
        was = f" It was traced with {', '.join(show_shape(like[name]) for name in names)}." if recorded else ""
        raise InputError(
            f"PyTorch cannot run the model on {shown}.{was} It says: {to_onnx.last_line(errors[0])}"
        ) from errors[0]

    def _script(self, module: Any, path: Path) -> SourceModel:
        if not hasattr(module, "forward") or not hasattr(module.forward, "schema"):
            raise InputError(f"Framework cannot load {path.name!r}: the module has no forward method.")
        move_to_cpu(module)
        notes = training_notes(module)
        inputs, examples, result = self._script_inputs(module, traced_inputs(path))
        outputs = _output_names(result, inputs)

        def source(graph: onnx.ModelProto) -> SourceModel:
            return SourceModel(graph, path.parent, inputs, [path], lambda: _open_reference(module), notes)

        def retraced() -> SourceModel:
            return source(
                self._converted(lambda: to_onnx.from_program(to_onnx.retrace(module, examples), inputs, outputs))
            )

        # Retracing takes more models, but it is slower, and it fixes every size.
        fixed = all(isinstance(extent, int) for spec in inputs for extent in spec.shape)
        try:
            if not notes:  # the direct route would switch batch norm to its running statistics
                return replace(
                    source(to_onnx.from_script(module, examples, inputs, outputs)),
                    alternative=retraced if fixed else None,
                )
        except Exception as error:
            raise_if_ours(error)
            if not fixed:
                raise InputError(
                    f"{to_onnx.failure(error).message} With every dimension fixed, it may compile."
                ) from error
        if not fixed:
            raise InputError(f"{notes[0]} As it is, it compiles only with every dimension fixed.")
        return retraced()
