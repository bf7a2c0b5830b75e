"""A model with bfloat16 weights is computed in float32. Its weights are still stored in 16 bits."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from compiler.loaders.source import Reference, SourceModel

_NOTE = "The model's weights are bfloat16. The artifact computes with them in float32, and takes and gives float32."


def _wide(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.dtype == torch.bfloat16:
        return value.float()
    return torch.float32 if value is torch.bfloat16 else value


class _InFloat32(TorchDispatchMode):
    def __torch_dispatch__(self, operator: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        return operator(*tree_map(_wide, arguments), **tree_map(_wide, keywords or {}))


def has_bfloat16(module: Any) -> bool:
    return any(weights.dtype == torch.bfloat16 for weights in module.parameters())


def _widen_tensor(tensor: TensorProto) -> None:
    tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype("float32"), tensor.name))


def _widen(graph: onnx.GraphProto) -> None:
    for node in graph.node:
        for attribute in node.attribute:
            _widen(attribute.g)
            if attribute.name in ("to", "dtype") and attribute.i == TensorProto.BFLOAT16:
                attribute.i = TensorProto.FLOAT
            if attribute.t.data_type == TensorProto.BFLOAT16:
                _widen_tensor(attribute.t)
    for tensor in graph.initializer:
        if tensor.data_type == TensorProto.BFLOAT16 and (len(tensor.dims) < 2 or math.prod(tensor.dims) < 2):
            _widen_tensor(tensor)
        elif tensor.data_type == TensorProto.BFLOAT16:
            stored = f"{tensor.name}/stored"
            graph.node.insert(0, helper.make_node("Cast", [stored], [tensor.name], tensor.name, to=TensorProto.FLOAT))
            tensor.name = stored


def in_float32(source: SourceModel) -> SourceModel:
    """Takes the conversion of a model that has bfloat16 weights."""

    def open_reference() -> Reference:
        narrow = source.open_reference()

        def run(inputs: Any) -> Any:
            with _InFloat32():
                return narrow.run(inputs)

        return Reference(f"{narrow.name}, in float32", run)

    _widen(source.graph.graph)
    return replace(
        source,
        inputs=[replace(spec, dtype="float32") if spec.dtype == "bfloat16" else spec for spec in source.inputs],
        open_reference=open_reference,
        notes=[*source.notes, _NOTE],
    )
