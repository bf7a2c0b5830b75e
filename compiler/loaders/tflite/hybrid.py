"""Dynamic-range models, in which an operator on floats has 8-bit weights.

LiteRT rounds such an operator's input to 8 bits too, and we do not. Its kernels all round alike, so they cannot show
how much that matters. A copy of the model in which LiteRT first dequantises the weights does.
"""

from __future__ import annotations

from typing import Any

import flatbuffers  # type: ignore[import-untyped]
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from compiler.loaders.tflite.graph import TFLiteGraph, quantisation_of

_ROUNDING = {"BATCH_MATMUL", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV"}
_ROUNDING |= {"UNIDIRECTIONAL_SEQUENCE_LSTM"}


def hybrid_weights(model: TFLiteGraph) -> list[tuple[int, int]]:
    """For each: the number of its operator, and its place among that operator's inputs."""
    return [
        (number, place)
        for number, (kind, operator) in enumerate(zip(model.kinds, model.operators, strict=True))
        if kind in _ROUNDING and model.tensors[operator.outputs[0]].type == schema.TensorType.FLOAT32
        for place, source in enumerate(operator.inputs)
        if source >= 0 and quantisation_of(model.tensors[source])
    ]


def _add_dequantiser(model: Any, source: int) -> Any:
    """Returns a new operator, which is not yet in the graph."""
    tensors = model.subgraphs[0].tensors
    result = schema.TensorT()
    result.shape = tensors[source].shape
    result.type = schema.TensorType.FLOAT32
    tensors.append(result)
    operator = schema.OperatorT()
    operator.opcodeIndex = len(model.operatorCodes) - 1
    operator.inputs = [source]
    operator.outputs = [len(tensors) - 1]
    return operator


def with_float_weights(content: bytes, weights: list[tuple[int, int]]) -> bytes:
    model = schema.ModelT.InitFromPackedBuf(content)
    graph = model.subgraphs[0]
    readers = list(graph.operators)
    code = schema.OperatorCodeT()
    code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.DEQUANTIZE
    model.operatorCodes.append(code)
    for number, place in reversed(weights):  # from the end, so that the earlier operators keep their numbers
        reader = readers[number]
        reader.inputs = list(reader.inputs)
        dequantiser = _add_dequantiser(model, reader.inputs[place])
        reader.inputs[place] = dequantiser.outputs[0]
        graph.operators.insert(number, dequantiser)
    for buffer in model.buffers:
        if buffer.offset > 1:  # it lies after the flatbuffer, whose length changes
            buffer.data = np.frombuffer(content, np.uint8, buffer.size, buffer.offset)
            buffer.offset = buffer.size = 0
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())
