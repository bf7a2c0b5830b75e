"""TFLite models."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache, partial
from importlib.metadata import version
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from compiler.loaders.base import AbstractModelLoader
from compiler.loaders.onnx_reference import open_converted_reference
from compiler.loaders.source import Reference, SourceModel
from compiler.loaders.tflite import mediapipe, tensor_lists
from compiler.loaders.tflite.graph import TFLiteGraph, dtype_of, name_of, quantisation_of, read_model, shape_of
from compiler.loaders.tflite.hybrid import hybrid_weights, with_float_weights
from compiler.request.frameworks import Framework
from compiler.request.input_config import PartialSpec, resolve_inputs, with_shared_batch

Run = Callable[[Mapping[str, np.ndarray]], list[np.ndarray]]


def _runner(model: TFLiteGraph, kernels: Any, content: bytes | None = None) -> Run:
    """`content` is a changed copy of the model's file."""
    content = content or model.content

    @cache
    def interpreter(shapes: tuple[tuple[int, ...], ...]) -> Any:
        opened = Interpreter(model_content=content, num_threads=1, experimental_op_resolver_type=kernels)
        for slot, shape in zip(opened.get_input_details(), shapes, strict=True):
            if tuple(slot["shape"]) != shape:
                opened.resize_tensor_input(slot["index"], shape)
        opened.allocate_tensors()
        return opened

    def run(inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        opened = interpreter(tuple(array.shape for array in inputs.values()))
        opened.reset_all_variables()
        for slot, array in zip(opened.get_input_details(), inputs.values(), strict=True):
            opened.set_tensor(slot["index"], array)
        opened.invoke()
        return model.cleaned([np.asarray(opened.get_tensor(slot["index"])) for slot in opened.get_output_details()])

    return run


def _nudged(run: Run, seed: int, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """Kernels that quantise floats as they go all round alike, so only a nudge shows how much that rounding matters."""
    random = np.random.default_rng(seed)
    floats = {name: x for name, x in inputs.items() if x.dtype.kind == "f"}
    return run(
        {**inputs, **{n: (x * random.uniform(0.999, 1.001, x.shape)).astype(x.dtype) for n, x in floats.items()}}
    )


def _open_reference(model: TFLiteGraph, quantised: bool) -> Reference:
    name = f"LiteRT {version('ai-edge-litert')}"
    plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    if model.all_kinds() & mediapipe.CONVERTERS.keys():  # only its XNNPACK delegate has these
        return Reference(name, _runner(model, OpResolverType.BUILTIN))
    usual = _runner(model, plain)
    if not quantised:
        return Reference(name, usual)
    variants: list[Run] = [
        usual,
        _runner(model, OpResolverType.BUILTIN),
        *(partial(_nudged, usual, seed) for seed in range(4)),
    ]
    if weights := hybrid_weights(model):
        variants.append(_runner(model, plain, with_float_weights(model.content, weights)))
    return Reference(f"{name}'s reference kernels", _runner(model, OpResolverType.BUILTIN_REF), variants)


class TFLiteModelLoader(AbstractModelLoader):
    framework = Framework.TFLITE

    def _read(self) -> SourceModel:
        path = self._only_file(".tflite", ".lite")
        with self._loading(path):
            model = read_model(path.read_bytes())
            model.check_operators()
            slots = {name_of(model.tensors[number]): model.tensors[number] for number in model.inputs}
            config = self._config.spelled_like(slots)
            declared = {n: PartialSpec(shape_of(t, free=n in config.inputs), dtype_of(t)) for n, t in slots.items()}
            inputs = resolve_inputs(with_shared_batch(declared), config)
            graph = model.convert(inputs)

            details = {}
            names = [*slots, *(output.name for output in graph.graph.output)]
            for name, number in zip(names, model.inputs + model.outputs, strict=True):
                if found := quantisation_of(model.tensors[number]):
                    details[name] = {"scale": float(found[0][0]), "zero_point": int(found[1][0])}
            quantised = any(map(quantisation_of, model.tensors))
            stateful = any(tensor.isVariable for tensor in model.tensors)
        notes = ["Recurrent layers start each run from a zero state; LiteRT keeps theirs."] if stateful else []
        reference = partial(_open_reference, model, quantised)
        if model.all_kinds() & tensor_lists.CONVERTERS.keys():  # LiteRT's Python package cannot run these
            reference = partial(open_converted_reference, graph, "TFLite")
        return SourceModel(graph, path.parent, inputs, [path], reference, notes, details)
