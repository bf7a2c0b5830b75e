"""Writes a TFLite file of one operator, with exactly the options and types that a case asks for."""

from dataclasses import dataclass

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from flatbuffers import flexbuffers

from sweeps.tensorflow_judge import Input

# For each quantised type: how it is stored, and the scale and zero point of its activations.
QUANTISED = {"q8": ("int8", 1 / 16, -3), "qu8": ("uint8", 1 / 16, 120), "q16": ("int16", 1 / 4096, 0)}
# LiteRT fixes the range of these results: their least value, and the width of the range.
_RANGES = {"LOGISTIC": (0, 1), "SOFTMAX": (0, 1), "TANH": (-1, 2), "L2_NORMALIZATION": (-1, 2)}
_RANGES["LOG_SOFTMAX"] = (-255 / 16, 16)
_BIASED = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV")


@dataclass(frozen=True)
class State:
    """A recurrent layer's variable."""

    shape: tuple[int, ...]


@dataclass(frozen=True)
class Operator:
    kind: str
    dtype: str  # of the inputs, float constants and results that name no other
    operands: tuple  # each an Input, a State, a constant, or None
    results: tuple  # their types, or None
    table: str | None  # the name of its options in the schema
    options: dict
    free: bool


def stored(dtype):
    return QUANTISED[dtype][0] if dtype in QUANTISED else dtype


class _File:
    def __init__(self):
        self.model, self.graph = schema.ModelT(), schema.SubGraphT()
        self.model.version, self.model.buffers, self.model.subgraphs = 3, [schema.BufferT()], [self.graph]
        self.graph.tensors, self.graph.inputs = [], []

    def tensor(self, shape, dtype, values=None, scale=None, zero=0, signature=None):
        tensor = schema.TensorT()
        tensor.name, tensor.shape, tensor.shapeSignature = f"t{len(self.graph.tensors)}", list(shape), signature
        if dtype in QUANTISED and scale is None:
            _, scale, zero = QUANTISED[dtype]
        tensor.type = getattr(schema.TensorType, stored(dtype).upper())
        if scale is not None:
            tensor.quantization = schema.QuantizationParametersT()
            tensor.quantization.scale, tensor.quantization.zeroPoint = [scale], [zero]
        if values is not None:
            values = values if scale is None else np.round(values / scale) + zero
            tensor.buffer = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT())
            self.model.buffers[-1].data = np.frombuffer(np.asarray(values, stored(dtype)).tobytes(), np.uint8)
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def operand(self, operator, operand):
        if operand is None:
            return -1
        if isinstance(operand, Input):
            self.graph.inputs.append(len(self.graph.tensors))
            return self.tensor(
                operand.shape, operand.dtype or operator.dtype, signature=operand.declared(operator.free)
            )
        if isinstance(operand, State):
            number = self.tensor(operand.shape, "float32")
            self.graph.tensors[number].isVariable = True
            return number
        values = np.asarray(operand)
        if values.dtype.kind != "f":
            return self.tensor(values.shape, values.dtype.name if operand is values else "int32", values)
        if operator.dtype not in QUANTISED or operator.kind not in _BIASED:
            return self.tensor(values.shape, operator.dtype, values)
        if values.ndim == 1:
            wide = "int64" if operator.dtype == "q16" else "int32"
            return self.tensor(values.shape, wide, values, QUANTISED[operator.dtype][1] / 128)
        unsigned = operator.dtype == "qu8"
        return self.tensor(
            values.shape, "uint8" if unsigned else "int8", np.clip(values, -0.9, 0.9), 1 / 128, 128 * unsigned
        )

    def result(self, operator, dtype, shape):
        scale, zero = None, 0
        if dtype in QUANTISED and operator.kind in _RANGES:
            least, width = _RANGES[operator.kind]
            scale = 2**-15 if dtype == "q16" else width / 256
            zero = 0 if dtype == "q16" else round(np.iinfo(stored(dtype)).min - least / scale)
        return self.tensor(shape, dtype, None, scale, zero, [-1] * len(shape) if operator.free else None)


def _packed(operator, shapes):
    file, node, code = _File(), schema.OperatorT(), schema.OperatorCodeT()
    node.inputs = [file.operand(operator, operand) for operand in operator.operands]
    types = [dtype or operator.dtype for dtype in operator.results]
    node.outputs = [file.result(operator, dtype, shape) for dtype, shape in zip(types, shapes, strict=True)]
    code.builtinCode = getattr(schema.BuiltinOperator, operator.kind, schema.BuiltinOperator.CUSTOM)
    code.deprecatedBuiltinCode = min(code.builtinCode, 127)
    code.version = 2 if operator.kind == "BROADCAST_TO" else 1  # the oldest that LiteRT has
    if code.builtinCode == schema.BuiltinOperator.CUSTOM:
        code.customCode, node.customOptions = operator.kind, list(flexbuffers.Dumps(operator.options))
    elif operator.table:
        node.builtinOptionsType = getattr(schema.BuiltinOptions, f"{operator.table}Options")
        node.builtinOptions = getattr(schema, f"{operator.table}OptionsT")()
        for name, value in operator.options.items():
            assert hasattr(node.builtinOptions, name), name
            setattr(node.builtinOptions, name, value)
    file.graph.operators, file.graph.outputs, file.model.operatorCodes = [node], node.outputs, [code]
    builder = flatbuffers.Builder()
    builder.Finish(file.model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def write(operator, arrays):
    """A first run on `arrays` finds the results' shapes. LiteRT's errors are passed on."""
    draft = _packed(operator, [[]] * len(operator.results))
    interpreter = Interpreter(model_content=draft, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    interpreter.allocate_tensors()
    for slot, array in zip(interpreter.get_input_details(), arrays, strict=True):
        interpreter.set_tensor(slot["index"], array)
    interpreter.invoke()
    return _packed(operator, [slot["shape"].tolist() for slot in interpreter.get_output_details()])
