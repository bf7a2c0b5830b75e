"""Converts a TFLite graph. Quantised tensors are dequantised where they are read, and quantised where written."""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers  # type: ignore[import-untyped]

from compiler.artifact.signature import DTYPES, TensorSpec
from compiler.errors import InputError, UnsupportedAttributeError, unsupported_operators
from compiler.loaders.onnx_writer import OnnxWriter, Wire
from compiler.loaders.tflite import control, detection, mediapipe, tensor_lists
from compiler.loaders.tflite.operators import ACTIVATIONS, COMPLEX_CONVERTERS, CONVERTERS, FIXED_POINT_CONVERTERS
from compiler.loaders.tflite.sparsity import densified

_OPERATOR_NAMES = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}
_TYPE_NAMES = {number: name.lower() for name, number in vars(schema.TensorType).items() if name.isupper()}
_MAX_STATE = 1 << 24  # elements
_CONVERTERS = ChainMap(CONVERTERS, mediapipe.CONVERTERS, tensor_lists.CONVERTERS)
ACCEPTED = {*_CONVERTERS, "IF", "WHILE"}


def name_of(tensor: Any) -> str:
    return (tensor.name or b"").decode(errors="replace")


def dtype_of(tensor: Any) -> str:
    if (dtype := _TYPE_NAMES.get(tensor.type, "unknown")) not in DTYPES:
        raise UnsupportedAttributeError(f"the tensor {name_of(tensor)!r} is of type {dtype}, which is not supported.")
    return dtype


def shape_of(tensor: Any, free: bool = False) -> tuple[int | None, ...]:
    """With `free`, the dimensions that may be resized are None."""
    shape = tensor.shapeSignature if free and tensor.shapeSignature is not None else tensor.shape
    return () if shape is None else tuple(int(extent) if extent >= 0 else None for extent in shape)


def quantisation_of(tensor: Any) -> tuple[np.ndarray, np.ndarray, int] | None:
    """Scales, zero points, and their axis."""
    q = tensor.quantization
    if not q or q.scale is None or not np.any(q.scale) or "int" not in dtype_of(tensor):
        return None
    zero = np.zeros(len(q.scale), np.int64) if q.zeroPoint is None else np.asarray(q.zeroPoint)
    return np.asarray(q.scale, np.float32), zero, q.quantizedDimension


def _options(kind: str, operator: Any) -> Any:
    custom = operator.customOptions
    if custom is None or not len(custom):
        return operator.builtinOptions
    return flexbuffers.Loads(bytes(custom)) if kind == detection.NAME else bytes(custom)


def _is_list(tensor: Any) -> bool:
    return tensor.type == schema.TensorType.VARIANT


def read_model(content: bytes) -> TFLiteGraph:
    if content[4:8] != b"TFL3":
        raise ValueError("it is not a TFLite file")
    return TFLiteGraph(content, schema.ModelT.InitFromPackedBuf(content))


class TFLiteGraph:
    """One of a file's subgraphs. The first is the model, and `callers` are those that are waiting for this one."""

    def __init__(self, content: bytes, model: Any, number: int = 0, callers: tuple[int, ...] = ()) -> None:
        if number in callers:
            raise ValueError("a subgraph calls itself")
        self.content, self.model, self.path = content, model, (*callers, number)
        graph = model.subgraphs[number]
        self.tensors, self.operators = graph.tensors, graph.operators or []
        self.inputs, self.outputs = (
            [] if ends is None else list(map(int, ends)) for ends in (graph.inputs, graph.outputs)
        )
        self.kinds = [self._kind(self.model.operatorCodes[operator.opcodeIndex]) for operator in self.operators]
        self.wires: dict[int, Any] = {}

    def subgraphs(self) -> list[TFLiteGraph]:
        return [TFLiteGraph(self.content, self.model, number) for number in range(len(self.model.subgraphs))]

    def live_operators(self) -> list[tuple[str, Any]]:
        """Those that the outputs need, each with its kind. The rest may only step a dropout's seed."""
        needed = set(self.outputs)
        live = []
        for kind, operator in zip(self.kinds[::-1], self.operators[::-1], strict=True):
            if operator.outputs is not None and needed.intersection(operator.outputs):
                needed.update(() if operator.inputs is None else operator.inputs)
                live.append((kind, operator))
        return live[::-1]

    def all_kinds(self) -> set[str]:
        return {kind for graph in self.subgraphs() for kind, _ in graph.live_operators()}

    @staticmethod
    def _kind(code: Any) -> str:
        if code.customCode:
            return code.customCode.decode(errors="replace")
        number = max(code.builtinCode, code.deprecatedBuiltinCode)
        return _OPERATOR_NAMES.get(number, f"operator {number}")

    def _layer(self, operator: Any) -> str:
        return name_of(self.tensors[operator.outputs[0]]) if np.size(operator.outputs) else "unnamed"

    def check_operators(self) -> None:
        if "READ_VARIABLE" in self.all_kinds():
            raise InputError(
                "The model keeps state between calls, in its variables, and an artifact keeps none. Make the state an "
                "input and an output: for a Keras layer with stateful=True, use initial_state and return_state=True."
            )
        unsupported = defaultdict(list)
        for graph in self.subgraphs():
            for kind, operator in graph.live_operators():
                if kind not in ACCEPTED:
                    unsupported[kind].append(graph._layer(operator))
        if unsupported:
            raise unsupported_operators(unsupported)

    def _stored(self, tensor: Any) -> np.ndarray:
        buffer, shape = self.model.buffers[tensor.buffer], [extent or 0 for extent in shape_of(tensor)]
        if tensor.isVariable:  # a recurrent layer's state, which starts each run at zero
            return np.zeros(shape if np.prod(shape, dtype=float) <= _MAX_STATE else [], np.float32)
        stored = self.content[buffer.offset : buffer.offset + buffer.size] if buffer.offset > 1 else buffer.data
        values = np.frombuffer(b"" if stored is None else bytes(stored), dtype_of(tensor))
        return densified(values, shape, tensor.sparsity) if tensor.sparsity else values.reshape(shape)

    def _constant(self, w: OnnxWriter, tensor: Any) -> Wire:
        """A constant's real values. Tables of bytes keep their width, behind a DequantizeLinear."""
        data = self._stored(tensor)
        quantisation = quantisation_of(tensor)
        if quantisation is None or tensor.isVariable:
            return w.constant(data)
        scale, zero, axis = quantisation
        axis = min(axis, data.ndim - 1)
        zero = np.broadcast_to(zero, scale.shape)
        if data.ndim > 1 and data.itemsize == 1 and np.array_equal(zero, zero.astype(data.dtype)):
            return w.DequantizeLinear(w.constant(data), scale.squeeze(), zero.astype(data.dtype).squeeze(), axis=axis)
        along = [-1, *[1] * (data.ndim - 1 - axis)] if scale.size > 1 else []
        return w.constant(np.asarray((data - zero.reshape(along)) * scale.reshape(along), np.float32))

    def _read(self, w: OnnxWriter, number: int, as_stored: bool) -> Wire | None:
        if number < 0:
            return None
        if number not in self.wires:
            self.wires[number] = self._constant(w, self.tensors[number])
        wire, quantisation = self.wires[number], quantisation_of(self.tensors[number])
        if quantisation is None or wire.is_float or as_stored:
            return wire
        return w.DequantizeLinear(wire, quantisation[0][0], quantisation[1].astype(wire.dtype)[0])

    def _write(self, w: OnnxWriter, number: int, wire: Wire, as_stored: bool) -> None:
        tensor = self.tensors[number]
        if _is_list(tensor) or tensor.type == schema.TensorType.COMPLEX64:  # whose parts lie on a last axis
            self.wires[number] = wire
            return
        if (quantisation := quantisation_of(tensor)) and not as_stored:
            wire = w.QuantizeLinear(wire, quantisation[0][0], quantisation[1].astype(dtype_of(tensor))[0])
        wire, declared = w.cast(wire, dtype_of(tensor)), shape_of(tensor, free=True)
        # After a reshape to a computed shape, only the file knows the dimensions.
        if wire.ranked and wire.rank == len(declared):
            declared = tuple(own if own is not None else other for own, other in zip(wire.shape, declared, strict=True))
        self.wires[number] = Wire(wire.name, wire.dtype, declared) if None in wire.shape or not wire.ranked else wire

    def cleaned(self, outputs: list[np.ndarray]) -> list[np.ndarray]:
        """LiteRT's outputs, without what it leaves undefined."""
        given = dict(zip(self.outputs, outputs, strict=True))
        for kind, operator in zip(self.kinds, self.operators, strict=True):
            if kind == detection.NAME and operator.outputs[3] in given:
                tables = [given[number] for number in operator.outputs[:3] if number in given]
                detection.clear_unused_rows(_options(kind, operator), tables, given[operator.outputs[3]])
        return outputs

    def _convert_operator(self, w: OnnxWriter, kind: str, operator: Any) -> None:
        options = _options(kind, operator)
        if kind in ("IF", "WHILE"):
            self._convert_control(w, kind, operator)
            return
        as_stored = kind == "CAST"  # which ignores its tensors' scales
        fused = 0 if "LSTM" in kind else getattr(options, "fusedActivationFunction", 0)
        if fused not in ACTIVATIONS:
            raise UnsupportedAttributeError("only the forms of relu are supported as a fused activation.")
        converter = _CONVERTERS[kind]
        if any(self.tensors[number].type == schema.TensorType.COMPLEX64 for number in operator.inputs if number >= 0):
            if kind not in COMPLEX_CONVERTERS:
                raise UnsupportedAttributeError("complex numbers are not supported.")
            converter = COMPLEX_CONVERTERS[kind]
        if self.tensors[operator.outputs[0]].type in (schema.TensorType.INT8, schema.TensorType.INT16):
            converter = FIXED_POINT_CONVERTERS.get(kind, converter)
        results = converter(w, options, *(self._read(w, int(number), as_stored) for number in operator.inputs))
        for number, wire in zip(operator.outputs, results if isinstance(results, list) else [results], strict=True):
            self._write(w, int(number), ACTIVATIONS[fused](w, wire), as_stored)

    def _inner(self, number: int) -> TFLiteGraph:
        return TFLiteGraph(self.content, self.model, number, self.path)

    def _convert_control(self, w: OnnxWriter, kind: str, operator: Any) -> None:
        def run(number: int, inputs: Sequence[Any]) -> list[Any]:
            return self._inner(number).run(w, inputs)

        options = operator.builtinOptions
        operands = [self._read(w, int(number), as_stored=True) for number in operator.inputs]
        convert: Callable[..., list[Any]] = control.branch
        if kind == "WHILE":
            body = self._inner(options.bodySubgraphIndex)
            unchanged = [slot == result for slot, result in zip(body.inputs, body.outputs, strict=True)]
            slots = [body.tensors[number] for number in body.inputs]
            shapes = [None if _is_list(it) else Wire("", dtype_of(it), shape_of(it, free=True)) for it in slots]
            convert = partial(control.loop, unchanged=unchanged, shapes=shapes)
        for number, wire in zip(operator.outputs, convert(w, run, options, *operands), strict=True):
            self._write(w, int(number), wire, as_stored=True)

    def run(self, w: OnnxWriter, inputs: Sequence[Any]) -> list[Any]:
        """Writes its operators, and returns its outputs."""
        self.wires = dict(zip(self.inputs, inputs, strict=True))
        for kind, operator in self.live_operators():
            with w.layer(self._layer(operator), kind):
                self._convert_operator(w, kind, operator)
        return [self.wires.get(number) or self._constant(w, self.tensors[number]) for number in self.outputs]

    def convert(self, inputs: list[TensorSpec]) -> onnx.ModelProto:
        w = OnnxWriter(inputs, unknown_ranks=True)
        names = [name_of(self.tensors[number]) for number in self.outputs]
        for number in self.outputs:
            dtype_of(self.tensors[number])  # which refuses a list, or complex numbers
        return w.finish(list(zip(names, self.run(w, list(w.inputs.values())), strict=True)))
