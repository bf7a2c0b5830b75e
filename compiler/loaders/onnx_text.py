"""Makes an ONNX graph that takes text, as skl2onnx writes them, take each text's code instead.

Tensors that text flows between share one vocabulary. Each string in their constants and attributes becomes its
position there, which is enough for operators that only move or compare strings.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from compiler.errors import UnsupportedOperatorError
from compiler.onnx_tools.graphs import layer_name

_MOVES = {"ArrayFeatureExtractor", "Concat", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze"}
_MOVES |= {"Transpose", "Unsqueeze", "Where"}
_AS_NUMBERS = {  # by operator, each attribute of text and the one that replaces it
    "OneHotEncoder": {"cats_strings": "cats_int64s"},
    "LabelEncoder": {
        "keys_strings": "keys_int64s",
        "values_strings": "values_int64s",
        "default_string": "default_int64",
    },
}
_MISSING = ("nan", "", "None")  # how skl2onnx and its callers write a missing category
_UNSEEN = "~ an unseen category"

Vocabulary = dict[str, int]


def _is_text(value: onnx.ValueInfoProto) -> bool:
    return value.type.tensor_type.elem_type == TensorProto.STRING


def _gives_text(node: onnx.NodeProto) -> bool:
    return node.op_type in _MOVES or any(attribute.name == "values_strings" for attribute in node.attribute)


def _nodes_on_text(graph: onnx.GraphProto, texts: set[str]) -> Iterator[onnx.NodeProto]:
    """Adds their results to `texts`."""
    for node in graph.node:
        if texts.isdisjoint(node.input) or node.op_type in ("Shape", "Size"):
            continue
        casts_to_text = node.op_type == "Cast" and node.attribute[0].i == TensorProto.STRING
        if node.op_type not in (*_MOVES, *_AS_NUMBERS, "Equal") and not casts_to_text:
            raise UnsupportedOperatorError(
                f"The model uses operators that are not supported: {node.op_type} on text (node {layer_name(node)!r}). "
                "Text inputs must be categories, and not free text."
            )
        if casts_to_text:
            node.CopyFrom(helper.make_node("Identity", node.input, node.output, node.name))
        if _gives_text(node):
            texts.update(node.output)
        yield node


def _vocabularies(nodes: list[onnx.NodeProto], texts: set[str]) -> dict[str, Vocabulary]:
    """An empty one for each tensor, shared with those that a node joins it to."""
    found: dict[str, Vocabulary] = {name: {} for name in texts}
    for node in nodes:
        joined = [found[name] for name in (*node.input, *node.output) if name in texts]
        found = {name: joined[0] if any(own is other for other in joined) else own for name, own in found.items()}
    return found


def _codes(vocabulary: Vocabulary, strings: Any) -> list[int]:
    return [vocabulary.setdefault(text.decode(errors="replace"), len(vocabulary)) for text in strings]


def _renumber(node: onnx.NodeProto, vocabulary: Vocabulary, constants: dict[str, TensorProto]) -> None:
    for tensor in (constants.pop(name) for name in node.input if name in constants):
        codes = np.array(_codes(vocabulary, tensor.string_data), np.int64).reshape(tensor.dims)
        tensor.CopyFrom(numpy_helper.from_array(codes, tensor.name))
    for attribute in node.attribute:
        name = _AS_NUMBERS.get(node.op_type, {}).get(attribute.name)
        if name:
            is_one = attribute.type == onnx.AttributeProto.STRING
            codes_given = _codes(vocabulary, [attribute.s] if is_one else attribute.strings)
            attribute.CopyFrom(helper.make_attribute(name, codes_given[0] if is_one else codes_given))


def use_coded_inputs(model: onnx.ModelProto) -> dict[str, list[str]]:
    """Changes the model, and returns the categories of each input that held text."""
    graph = model.graph
    inputs = [
        value for value in graph.input if _is_text(value) and value.name not in {t.name for t in graph.initializer}
    ]
    texts = {value.name for value in inputs}
    nodes = list(_nodes_on_text(graph, texts))
    constants = {tensor.name: tensor for tensor in graph.initializer if tensor.data_type == TensorProto.STRING}
    vocabularies = _vocabularies(nodes, texts | constants.keys())
    for node in sorted(nodes, key=_gives_text):  # encoders first, so that codes follow their order
        _renumber(node, vocabularies[next(name for name in node.input if name in texts)], constants)
    for value in graph.output:
        if value.name in texts:
            raise UnsupportedOperatorError(f"Output {value.name!r} is text from an input, which is not supported.")
    for value in (*inputs, *graph.value_info):
        if value.name in texts:
            value.type.tensor_type.elem_type = TensorProto.INT64
    return {value.name: list(vocabularies[value.name]) for value in inputs}


def category_records(values: list[str], columns: int) -> list[dict[str, Any]]:
    """For compiled.meta. The input is of integers, so a missing value needs a code too."""
    missing = next((values.index(text) for text in _MISSING if text in values), -1)
    shared = {"values": values, "unknown": "other", "null_code": missing, "nan_is_null": True}
    return [{"column": column, **shared} for column in range(columns)]


def as_text(codes: np.ndarray, values: list[str]) -> np.ndarray:
    return np.array([*values, _UNSEEN], object)[np.where((codes >= 0) & (codes < len(values)), codes, -1)]
