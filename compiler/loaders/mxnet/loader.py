"""MXNet models."""

from __future__ import annotations

import inspect
import json
import re
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np

from compiler.artifact.signature import TensorSpec
from compiler.errors import InputError, InvalidAttributeError, UnsupportedAttributeError, unsupported_operators
from compiler.loaders.base import AbstractModelLoader
from compiler.loaders.detect import list_names, looks_like
from compiler.loaders.mxnet import arithmetic, detection_ops, neural_ops, tensor_ops
from compiler.loaders.mxnet.attributes import check_attributes
from compiler.loaders.mxnet.params import dtype_of, read_params
from compiler.loaders.mxnet.symbol import Node, Symbol, read_symbol
from compiler.loaders.onnx_reference import open_converted_reference
from compiler.loaders.onnx_writer import OnnxWriter, Wire
from compiler.loaders.source import SourceModel
from compiler.request.frameworks import Framework
from compiler.request.input_config import InputConfig, PartialSpec, read_config, resolve_inputs
from compiler.system.text import decode

CONVERTERS = arithmetic.CONVERTERS | neural_ops.CONVERTERS | tensor_ops.CONVERTERS | detection_ops.CONVERTERS
_WEIGHT_NAME = re.compile(r"_(weight|bias|gamma|beta|(moving|running)_(mean|var))$")


def _convert_node(writer: OnnxWriter, node: Node, inputs: list[Wire]) -> list[Wire]:
    check_attributes(node)
    converter = CONVERTERS[node.op]
    try:
        inspect.signature(converter).bind(writer, node, *inputs)
    except TypeError as error:
        raise InvalidAttributeError(f"it cannot take {len(inputs)} inputs.") from error
    result = converter(writer, node, *inputs)
    return result if isinstance(result, list) else [result]


def _convert(symbol: Symbol, params: dict[str, np.ndarray], writer: OnnxWriter) -> list[tuple[str, Wire]]:
    results: dict[int, list[Wire]] = {}

    def read(source: int, output: int) -> Wire:
        if output >= len(results[source]):
            name = symbol.nodes[source].name
            raise UnsupportedAttributeError(f"output {output} of {name!r}, as from output_mean_var, is not supported.")
        return results[source][output]

    for number in symbol.live():
        node = symbol.nodes[number]
        with writer.layer(node.name, node.op):
            if node.op == "null":
                results[number] = [writer.inputs.get(node.name) or writer.constant(params[node.name])]
                continue
            inputs = [read(source, output) for source, output in node.inputs]
            if CONVERTERS[node.op] is neural_ops.batch_norm and len(inputs) == 3:  # before 0.9, these were not listed
                inputs += [writer.constant(params[f"{node.name}_moving_{part}"]) for part in ("mean", "var")]
            results[number] = _convert_node(writer, node, inputs)

    outputs = []
    for number, output in symbol.heads:
        node = symbol.nodes[number]
        numbered = node.op in ("SliceChannel", "split")
        with writer.layer(node.name, node.op):
            outputs.append((f"{node.name}_output{output if numbered else ''}", read(number, output)))
    return outputs


def _declared(node: Node) -> PartialSpec:
    flag = node.attributes.get("__dtype__", "")
    return PartialSpec(None, dtype_of(int(flag)) if flag.isdecimal() else None)


class MxNetModelLoader(AbstractModelLoader):
    framework = Framework.MXNET

    def _symbol_file(self) -> Path:
        found = self._with_suffix("symbol.json")
        found = found or [path for path in self._with_suffix(".json") if looks_like(path) is self.framework]
        return self._only([path for path in found if path.name.startswith("model0")] or found, "-symbol.json")

    def _params_file(self, symbol: Path) -> Path:
        """Of the symbol's checkpoints, the highest epoch."""
        candidates, prefix = self._with_suffix(".params"), re.sub(r"-?symbol\.json$", "", symbol.name)
        matches = {path: re.fullmatch(rf"{re.escape(prefix)}-(\d+)\.params", path.name) for path in candidates}
        epochs = {path: int(match[1]) for path, match in matches.items() if match}
        if not epochs and len(candidates) > 1:
            raise InputError(f"None of {list_names(candidates)} is named like {symbol.name!r}: {prefix}-0000.params.")
        return self._only([path for path in epochs if epochs[path] == max(epochs.values())] or candidates, ".params")

    def _stored_shapes(self) -> InputConfig:
        """SageMaker saves the training shapes beside the model."""
        for path in self._with_suffix("model-shapes.json"):
            with self._loading(path):
                return read_config({entry["name"]: entry["shape"] for entry in json.loads(decode(path.read_bytes()))})
        return InputConfig()

    def _inputs(self, variables: dict[str, PartialSpec], params_file: Path) -> list[TensorSpec]:
        config = self._config
        if lost := [name for name in variables if _WEIGHT_NAME.search(name) and name not in config.inputs]:
            raise InputError(
                f"{params_file.name!r} lacks {len(lost)} of the symbol's weights, such as {lost[0]!r}. It belongs to "
                "another model, or was written by save_parameters; use HybridBlock.export instead."
            )
        if variables.keys() - config.inputs.keys():
            stored = {name: spec for name, spec in self._stored_shapes().inputs.items() if name in variables}
            config = InputConfig(stored | config.inputs, config.positional)
        labels = [name for name in config.inputs if name.endswith("label") and name not in variables]
        return resolve_inputs(variables, config.without(labels))

    def _read(self) -> SourceModel:
        symbol_file = self._symbol_file()
        params_file = self._params_file(symbol_file)
        with self._loading(params_file):
            params = read_params(params_file)
        for name in ("data", *self._config.inputs):  # a checkpoint may hold the last batch, which is no weight
            params.pop(name, None)
        with self._loading(symbol_file):
            symbol = read_symbol(symbol_file)
            nodes = [symbol.nodes[number] for number in symbol.live()]
            variables = {node.name: _declared(node) for node in nodes if node.op == "null" and node.name not in params}
        unsupported = defaultdict(list)
        for node in nodes:
            if node.op != "null" and node.op not in CONVERTERS:
                unsupported[node.op].append(node.name)
        if unsupported:
            raise unsupported_operators(unsupported)

        inputs = self._inputs(variables, params_file)
        writer = OnnxWriter(inputs)
        graph = writer.finish(_convert(symbol, params, writer))
        reference = partial(open_converted_reference, graph, "MXNet")
        return SourceModel(graph, symbol_file.parent, inputs, [symbol_file, params_file], reference)
