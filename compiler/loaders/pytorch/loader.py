"""PyTorch models."""

from __future__ import annotations

import inspect
import itertools
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from compiler.artifact.npz import read_inputs
from compiler.artifact.signature import TensorSpec, show_shape
from compiler.errors import InputError
from compiler.ir.sizes import SizeRule
from compiler.loaders.base import AbstractModelLoader
from compiler.loaders.detect import is_pytorch_program
from compiler.loaders.pytorch import to_onnx
from compiler.loaders.pytorch.bag_offsets import run_example, with_offsets
from compiler.loaders.pytorch.bfloat16 import has_bfloat16, in_float32
from compiler.loaders.pytorch.files import is_exported_program, stored_code, traced_inputs
from compiler.loaders.pytorch.handlers import build_model, find_handler
from compiler.loaders.pytorch.model_outputs import register_model_outputs
from compiler.loaders.pytorch.modules import convert_module, open_reference
from compiler.loaders.pytorch.replay import needs_replay, replayed
from compiler.loaders.pytorch.saved_graphs import move_to_cpu, refuse_training_mode, training_notes
from compiler.loaders.pytorch.signature import dtype_name, example, ordered_names, output_names, readable_shapes
from compiler.loaders.pytorch.size_rules import size_rules
from compiler.loaders.pytorch.state import refuse_state, state_refusal, written_buffers
from compiler.loaders.pytorch.static_quantisation import open_script_reference
from compiler.loaders.pytorch.vision_operators import define_vision_operators
from compiler.loaders.source import Offsets, SourceModel
from compiler.request.frameworks import Framework
from compiler.request.input_config import InputConfig, PartialSpec, read_dtype, resolve_inputs, with_shared_batch

_MAX_GUESSES = 32


def _guesses(inputs: list[TensorSpec], unknown: list[str], floats: str) -> Iterator[list[TensorSpec]]:
    """TorchScript does not record types. Tries floats, then integers, then mixtures."""
    kinds = (floats, "int64", "bool")
    choices = itertools.chain(
        [(kind,) * len(unknown) for kind in kinds[:2]], itertools.product(kinds, repeat=len(unknown))
    )
    for choice in dict.fromkeys(itertools.islice(choices, _MAX_GUESSES)):
        types = dict(zip(unknown, choice, strict=True))
        yield [replace(spec, dtype=types.get(spec.name, spec.dtype)) for spec in inputs]


def _first_conversion(routes: Sequence[Callable[[], SourceModel]], report_last: bool) -> SourceModel:
    """The routes after it remain as its alternative, should its graph not import."""
    first, *rest = routes
    others = partial(_first_conversion, rest, report_last) if rest else None
    try:
        with to_onnx.converting():
            return replace(first(), alternative=others)
    except InputError as error:
        if others is None:
            raise
        try:
            return others()
        except InputError as later:
            raise (later if report_last else error) from None


class PyTorchModelLoader(AbstractModelLoader):
    framework = Framework.PYTORCH
    _offsets: Mapping[str, Offsets] = {}

    def _read(self) -> SourceModel:
        define_vision_operators()
        programs = list(filter(is_pytorch_program, self._with_suffix(".pt", ".pth", ".pt2")))
        handler = None if programs else find_handler(self._files)
        if handler:
            self._require_trust(f"weights that only its own code can load, with model_fn in {handler.name}")
            module = build_model(handler)
            source = (
                self._script(module, handler) if isinstance(module, torch.jit.ScriptModule) else self._module(module)
            )
            source = source.amended(lambda each: replace(each, files=self._files))
        else:
            # A checkpoint may lie beside the program.
            module, source = self._saved(programs[0] if len(programs) == 1 else self._only_file(".pt", ".pth", ".pt2"))
        source = source.amended(partial(with_offsets, self._offsets))
        return source.amended(in_float32) if has_bfloat16(module) else source

    def _saved(self, path: Path) -> tuple[Any, SourceModel]:
        with self._loading(path):
            exported = is_exported_program(path)
            with zipfile.ZipFile(path) as bundle:
                for code in stored_code(bundle, exported):
                    self._require_trust(code)
                register_model_outputs(bundle)
            with path.open("rb") as file:
                model = torch.export.load(file) if exported else torch.jit.load(file, map_location="cpu").eval()
        return model, self._exported(model, path) if exported else self._script(model, path)

    def _module(self, module: Any) -> SourceModel:
        parameters = inspect.signature(module.forward).parameters.values()
        own = [it.name for it in parameters if it.kind in (it.POSITIONAL_ONLY, it.POSITIONAL_OR_KEYWORD)]
        least = sum(it.name in own and it.default is it.empty for it in parameters)
        takes_any = any(it.kind is it.VAR_POSITIONAL for it in parameters)
        names = ordered_names(self._config) if takes_any else self._names(own, least)
        inputs, examples, result = self._inputs(module, names if self._config.inputs else names[:least], [])
        refuse_state(module, module, examples)
        return convert_module(module, inputs, examples, output_names(result, inputs))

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
        shapes = readable_shapes(tensors)
        inputs = self._resolve(
            {n: PartialSpec(s, dtype_name(t)) for n, s, t in zip(names, shapes, tensors, strict=True)}
        )
        refuse_training_mode(program)
        module = program.module()

        def call(*flat: Any) -> Any:
            arguments, keywords = torch.utils._pytree.tree_unflatten(flat, program.call_spec.in_spec)
            return module(*arguments, **keywords)

        if changed := written_buffers(program):
            raise state_refusal(changed)
        if any("embedding_bag" in str(node.target) for node in program.graph.nodes):
            _, self._offsets = run_example(call, {spec.name: example(spec) for spec in inputs})
        made = {node.name: node.meta.get("val") for node in program.graph.nodes}
        results = [made.get(name, name) for name in program.graph_signature.user_outputs]
        outputs = output_names(torch.utils._pytree.tree_unflatten(results, program.call_spec.out_spec), inputs)
        with to_onnx.converting():
            rules = size_rules(program, inputs)
            graph = to_onnx.from_program(program, inputs, outputs)
        return SourceModel(graph, path.parent, inputs, [path], lambda: open_reference(call), size_rules=rules)

    def _script_names(self, module: Any) -> list[str]:
        arguments = module.forward.schema.arguments[1:]
        least = sum(not argument.has_default_value() for argument in arguments)
        names = self._names([argument.name for argument in arguments], least)
        names = names if self._config.inputs else names[:least]
        for argument in arguments[: len(names)]:
            if str(argument.type) not in ("Tensor", "Optional[Tensor]"):
                raise InputError(
                    f"The model's input {argument.name!r} is a {argument.type}. Only tensors are supported."
                )
        return names

    def _inputs(
        self, module: Any, names: list[str], traced: list[PartialSpec]
    ) -> tuple[list[TensorSpec], list[Any], Any]:
        """The inputs, example tensors, and the model's result for them."""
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
            examples = {spec.name: example(spec, like.get(spec.name), samples.get(spec.name)) for spec in guess}
            try:
                result, self._offsets = run_example(module, examples)
                return guess, list(examples.values()), result
            except (RuntimeError, torch.jit.Error, IndexError, ValueError, AssertionError) as error:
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
        traced = traced_inputs(path) if is_pytorch_program(path) else []
        inputs, examples, result = self._inputs(module, self._script_names(module), traced)
        outputs = output_names(result, inputs)
        refuse_state(module, module, examples)
        fixed = all(isinstance(extent, int) for spec in inputs for extent in spec.shape)
        if notes and not fixed:
            raise InputError(f"{notes[0]} As it is, it compiles only with every dimension fixed.")

        def source(graph: onnx.ModelProto, rules: Sequence[SizeRule] = ()) -> SourceModel:
            return SourceModel(
                graph, path.parent, inputs, [path], partial(open_script_reference, module), notes, size_rules=rules
            )

        def direct() -> SourceModel:
            return source(to_onnx.from_script(module, examples, inputs, outputs))

        def retraced() -> SourceModel:
            return source(to_onnx.from_program(to_onnx.retrace(module, examples), inputs, outputs))

        def interpreted() -> SourceModel:
            converted = convert_module(replayed(module), inputs, examples, outputs)
            return source(converted.graph, converted.size_rules)

        # The direct route is the quickest, and alone keeps branches on data. But it would switch a batch norm in
        # training mode to its running statistics. Retracing takes the most operators, and fixes every size.
        if needs_replay(module) and not notes:
            return _first_conversion([interpreted, *[retraced] * fixed], report_last=False)
        return _first_conversion([*[direct] * (not notes), retraced if fixed else interpreted], report_last=True)
