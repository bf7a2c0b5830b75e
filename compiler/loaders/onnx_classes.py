"""Makes an ONNX classifier give tensors of numbers: text labels become indices, and ZipMap's dicts a matrix."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

_INTEGER_LABELS = {
    "LinearClassifier": "classlabels_ints",
    "SVMClassifier": "classlabels_ints",
    "TreeEnsembleClassifier": "classlabels_int64s",
}
_KEEP_LABELS = ("Identity", "Reshape", "Cast", "Flatten", "Squeeze")


def _text(values: Any) -> list[Any]:
    return [value.decode(errors="replace") if isinstance(value, bytes) else value for value in values]


def _number_labels(node: onnx.NodeProto, texts: dict[str, TensorProto]) -> list[str] | None:
    """The names, if this node made text labels."""
    if node.op_type == "ArrayFeatureExtractor" and node.input[0] in texts:
        tensor = texts.pop(node.input[0])
        names = _text(tensor.string_data)
        tensor.CopyFrom(onnx.numpy_helper.from_array(np.arange(len(names)).reshape(tensor.dims), tensor.name))
        return names
    for attribute in node.attribute if node.op_type in _INTEGER_LABELS else ():
        if attribute.name == "classlabels_strings":
            names = _text(attribute.strings)
            attribute.CopyFrom(helper.make_attribute(_INTEGER_LABELS[node.op_type], list(range(len(names)))))
            return names
    return None


def use_plain_outputs(model: onnx.ModelProto) -> dict[str, dict[str, Any]]:
    """Changes the model, and returns the classes of each output that changed."""
    graph = model.graph
    texts = {tensor.name: tensor for tensor in graph.initializer if tensor.data_type == TensorProto.STRING}
    classes: dict[str, list[Any]] = {}
    for node in graph.node:
        if node.op_type == "ZipMap" and node.attribute:
            classes[node.output[0]] = _text(helper.get_attribute_value(node.attribute[0]))
            node.CopyFrom(helper.make_node("Identity", node.input, node.output, node.name))
        elif node.domain == "ai.onnx.ml" and (names := _number_labels(node, texts)):
            classes[node.output[0]] = names
        elif node.op_type in _KEEP_LABELS and node.input and node.input[0] in classes:
            classes[node.output[0]] = classes[node.input[0]]
            for attribute in node.attribute:
                if attribute.name == "to" and attribute.i == TensorProto.STRING:
                    attribute.i = TensorProto.INT64
    # Without a ZipMap, the scores are a plain matrix, whose columns follow the same classes.
    labels = [classes[output.name] for output in graph.output if output.name in classes]
    unlisted = [output.name for output in graph.output if output.name not in classes and "probab" in output.name]
    for value in (*graph.output, *graph.value_info):
        if value.name in classes:
            value.ClearField("type")
    if classes and not any(entry.domain in ("", "ai.onnx") for entry in model.opset_import):
        model.opset_import.append(helper.make_opsetid("", 13))
    classes |= dict.fromkeys(unlisted, labels[0]) if len(labels) == 1 else {}
    return {output.name: {"classes": classes[output.name]} for output in graph.output if output.name in classes}
