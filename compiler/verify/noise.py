"""Copies an ONNX graph, with a little seeded noise after each operator whose rounding differs between libraries."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
from onnx import TensorProto, helper

from compiler.onnx_tools.graphs import subgraphs
from compiler.onnx_tools.own_operators import evaluator, uses_own_operators
from compiler.onnx_tools.session import folder_if_needed, open_session

SIGN = "neo_noise/sign"  # an input of the noisy graph, which multiplies all of its noise
_STANDARD = ("", "ai.onnx")

# A sum's rounding error follows the size of its terms, even where they cancel. Other errors follow the result's size.
_SUMS = (
    {"Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum", "AveragePool", "GlobalAveragePool", "Resize", "Sum", "Mean"}
    | {"ReduceSum", "ReduceMean", "LogSoftmax", "Gelu", "LSTM", "GRU", "RNN"}
    | {"BatchNormalization", "InstanceNormalization", "LayerNormalization", "GroupNormalization"}
    | {"RMSNormalization", "Attention", "GridSample", "RoiAlign", "CumSum", "DeformConv", "DFT", "STFT"}
    | {"Upsample", "Det", "MeanVarianceNormalization", "SimplifiedLayerNormalization", "AffineGrid", "RotaryEmbedding"}
    | {"LinearRegressor", "SVMRegressor"}
)
# ONNX Runtime's own, whose types onnx cannot infer.
_FUSED = (
    {"Attention", "MultiHeadAttention", "GroupQueryAttention", "QAttention", "FusedConv", "FusedGemm", "FusedMatMul"}
    | {"SkipLayerNormalization", "SkipSimplifiedLayerNormalization", "EmbedLayerNormalization", "MatMulNBits"}
    | {"Gelu", "BiasGelu", "FastGelu", "QuickGelu", "DynamicQuantizeMatMul", "MatMulIntegerToFloat"}
    | {"QEmbedLayerNormalization"}
)
# These round inside themselves, so the noise goes on their first scale.
_REQUANTISING = {"QLinearConv", "QLinearMatMul", "QGemm", "QLinearAdd", "QLinearMul", "QLinearGlobalAveragePool"}
_ROUNDED = (
    {"Exp", "Log", "Tanh", "Sigmoid", "Erf", "Softmax", "Softplus", "Pow", "Mul", "Div", "Sin", "Cos", "Elu", "Selu"}
    | {"ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceProd", "ReduceLogSumExp", "HardSigmoid", "HardSwish", "LRN"}
    | {"Tan", "Sinh", "Cosh", "Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh", "Mish", "Celu", "Swish", "Softsign"}
    | {"Sqrt", "Reciprocal", "LpNormalization", "LpPool", "GlobalLpPool", "ReduceLogSum", "Scaler", "Normalizer"}
)
# Some libraries reach these through a number near 1, so their error does not shrink with the result.
_NEAR_ONE = {"Sigmoid", "Elu", "Selu", "Celu", "Softplus", "HardSigmoid", "LogSoftmax", "LSTM", "GRU", "RNN"}
# A rounding inside these can grow before it reaches their output, so their first input gets noise too.
_COMPOUND = {"Attention", "MultiHeadAttention", "GroupQueryAttention", "LSTM", "GRU", "RNN"}
_COMPOUND |= {"LinearClassifier", "SVMClassifier", "SVMRegressor", "LayerNormalization", "InstanceNormalization"}
# Libraries order equal scores as they like, so the noise goes on the scores, whose position is given.
_RANKING = {"TopK": 0, "NonMaxSuppression": 1}
# Libraries differ in whether these pass NaN on, so it may count as any number.
_LOOSE_ABOUT_NAN = {"MaxPool", "GlobalMaxPool", "ReduceMin", "ReduceMax", "ArgMin", "QuantizeLinear", *_RANKING}
_LOOSE_ABOUT_NAN |= {"DynamicQuantizeLinear"}
_NOISE: dict[int, float] = {  # a few times what kernels differ by
    TensorProto.FLOAT: 4e-6,
    TensorProto.FLOAT16: 2e-3,
    TensorProto.DOUBLE: 1e-14,
}
_NEAR_ZERO = 1e-10  # a floor for the noise, so that it parts equal zeros too
_NEAR_ONE_SHARE = 1 / 16  # of the noise: two units in the last place of 1


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    return onnx.inliner.inline_local_functions(model, convert_version=False) if model.functions else model


def open_graph(model: onnx.ModelProto, folder: Path) -> Any:
    """A session, in ONNX Runtime where that knows every operator."""
    if uses_own_operators(model):
        return evaluator(model)
    return open_session(model.SerializeToString(), folder_if_needed(model, folder))


class _Steps:
    """Writes a few nodes that compute on one tensor, in float32 or wider."""

    def __init__(self, prefix: str, dtype: int, opset: int) -> None:
        self.opset = opset
        self.prefix = prefix
        self.dtype = dtype
        self.wide = TensorProto.DOUBLE if dtype == TensorProto.DOUBLE else TensorProto.FLOAT
        self.nodes: list[onnx.NodeProto] = []

    def add(self, kind: str, *operands: str, **attributes: Any) -> str:
        output = f"{self.prefix}/{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, operands, [output], **attributes))
        return output

    def constant(self, value: float) -> str:
        return self.add("Constant", value=helper.make_tensor("", self.wide, [], [value]))

    def widen(self, name: str) -> str:
        return self.add("Cast", name, to=self.wide)

    def _draw_by_dropout(self, like: str, seed: int) -> str:
        """ONNX Runtime lacks RandomUniformLike from opset 22. This is the sine of a walk in steps of 1 or 3."""
        one = self.constant(1)
        ones = self.add("Flatten", self.add("Expand", one, self.add("Shape", like)), axis=0)
        coins = self.add("Dropout", ones, self.constant(0.5), self.add("Cast", one, to=TensorProto.BOOL), seed=seed)
        walk = self.add("CumSum", self.add("Add", coins, one), self.add("Cast", one, to=TensorProto.INT64))
        return self.add("Reshape", self.add("Sin", walk), self.add("Shape", like), allowzero=1)

    def draw(self, like: str, limit: float, seed: int) -> str:
        """Random numbers within ±limit, times the run's sign."""
        if self.opset < 22:
            spread = self.add("RandomUniformLike", like, low=-1.0, high=1.0, seed=float(seed))
        else:
            spread = self._draw_by_dropout(like, seed)
        return self.add("Mul", spread, self.add("Mul", self.widen(SIGN), self.constant(limit)))

    def finish(self, result: str, output: str) -> list[onnx.NodeProto]:
        return [*self.nodes, helper.make_node("Cast", [result], [output], to=self.dtype)]


class _Disturber:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.opset = max(entry.version for entry in model.opset_import if entry.domain in _STANDARD)
        self.has_where = self.opset >= 9
        half = any(tensor.data_type == TensorProto.FLOAT16 for tensor in model.graph.initializer)
        self.usual_type = TensorProto.FLOAT16 if half else TensorProto.FLOAT
        self.types: dict[str, int] = {}
        # Shapes and scales are computed exactly by every library, so only what flows from the inputs' values varies.
        self.varying: set[str] = set()
        self.whole: set[str] = set()  # floats that were cast from integers
        self.names = 0

    def _new_name(self) -> str:
        self.names += 1
        return f"neo_noise/{self.names}"

    def _noise(
        self, exact: str, noisy: str, dtype: int, summed: bool, floor: float = 0, terms: str = ""
    ) -> list[onnx.NodeProto]:
        """noisy = exact + noise * (exact + floor + the mean size of `terms`, or else of exact, if summed)."""
        steps = _Steps(self._new_name(), dtype, self.opset)
        y = steps.widen(exact)
        noise = steps.draw(y, _NOISE[dtype], self.names)
        reach = steps.constant(floor)
        if summed and self.has_where:
            size = steps.add("Abs", steps.widen(terms) if terms else y)
            finite = steps.add("Where", steps.add("Less", size, steps.constant(1e30)), size, steps.constant(0))
            reach = steps.add("Add", reach, steps.add("ReduceMean", finite, keepdims=0))
        scaled = steps.add("Mul", y, steps.add("Add", noise, steps.constant(1)))
        return steps.finish(steps.add("Add", scaled, steps.add("Mul", reach, noise)), noisy)

    def _any_number_for_nan(self, exact: str, noisy: str, dtype: int) -> list[onnx.NodeProto]:
        steps = _Steps(self._new_name(), dtype, self.opset)
        y = steps.widen(exact)
        return steps.finish(steps.add("Where", steps.add("IsNaN", y), steps.draw(y, 1e4, self.names), y), noisy)

    def _sunk_if_infinite(self, boxes: str, scores: str, noisy: str, dtype: int) -> list[onnx.NodeProto]:
        """Libraries disagree on whether an infinite box overlaps others, so then any box may be suppressed."""
        steps = _Steps(self._new_name(), dtype, self.opset)
        total = steps.add("ReduceSum", steps.add("Mul", steps.widen(boxes), steps.constant(0)), keepdims=0)
        y = steps.widen(scores)
        sunk = steps.add("Sub", y, steps.add("Mul", steps.add("Abs", steps.widen(SIGN)), steps.constant(1e4)))
        return steps.finish(steps.add("Where", steps.add("IsNaN", total), sunk, y), noisy)

    def _varies(self, name: str) -> bool:
        return name in self.varying and self.types.get(name) in _NOISE

    def _detour(self, node: onnx.NodeProto, position: int) -> tuple[str, str, int]:
        """Gives one of the node's inputs a new name. Returns the old name, the new one and their type."""
        old = node.input[position]
        new = node.input[position] = self._new_name()
        self.types[new] = self.types.get(old, TensorProto.FLOAT)
        self.varying.add(new)
        return old, new, self.types[new]

    def _before(self, node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
        if node.op_type in _REQUANTISING:
            for position, name in enumerate(node.input):
                if position == 1 or self._varies(name):
                    yield from self._noise(*self._detour(node, position), summed=False, floor=_NEAR_ZERO)
        if node.op_type == "NonMaxSuppression" and self._varies(node.input[0]):
            yield from self._sunk_if_infinite(node.input[0], *self._detour(node, 1))
        position = _RANKING.get(node.op_type, 0)
        if node.op_type in _LOOSE_ABOUT_NAN and self.has_where and self._varies(node.input[position]):
            yield from self._any_number_for_nan(*self._detour(node, position))
        if (node.op_type in _RANKING or node.op_type in _COMPOUND) and self._varies(node.input[position]):
            yield from self._noise(*self._detour(node, position), summed=True, floor=_NEAR_ZERO)

    def _after(self, node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
        # One division rounds alike everywhere. Noise there would excuse integers that were divided as floats.
        if node.op_type == "Div" and node.input[0] in self.whole:
            return
        fused = node.domain == "com.microsoft" and node.op_type in _FUSED
        if not fused and node.op_type not in _SUMS | _ROUNDED:
            return
        floor = _NEAR_ONE_SHARE if node.op_type in _NEAR_ONE else 0
        terms = node.input[0] if node.op_type == "GridSample" else ""  # near the border, every result may be tiny
        for i, output in enumerate(node.output):
            dtype = self.types.get(output) or (self.usual_type if fused and i == 0 else 0)
            if dtype in _NOISE:
                node.output[i] = self._new_name()
                self.types[output] = dtype
                yield from self._noise(node.output[i], output, dtype, fused or node.op_type in _SUMS, floor, terms)

    def disturb(self, graph: onnx.GraphProto) -> None:
        typed = (*graph.input, *graph.value_info, *graph.output)
        self.types |= {value.name: value.type.tensor_type.elem_type for value in typed}
        self.varying |= {value.name for value in graph.input} - {tensor.name for tensor in graph.initializer}
        nodes: list[onnx.NodeProto] = []
        for node in graph.node:
            node.name = ""  # a converted layer's nodes share its name, which ONNX Runtime forbids
            for inner in subgraphs(node):
                self.disturb(inner)
            if node.op_type == "Cast" and self.types.get(node.input[0]) in (TensorProto.INT32, TensorProto.INT64):
                self.whole.update(node.output)
            reads_values = node.op_type not in ("Shape", "Size") and self.varying.intersection(node.input)
            if reads_values or subgraphs(node):
                self.varying.update(node.output)
                nodes += [*self._before(node), node, *self._after(node)]
            else:
                nodes.append(node)
        copies = [onnx.NodeProto.FromString(node.SerializeToString()) for node in nodes]
        del graph.node[:]
        graph.node.extend(copies)


def with_noise(model: onnx.ModelProto) -> onnx.ModelProto:
    noisy = onnx.shape_inference.infer_shapes(inlined(model))
    if not any(entry.domain in _STANDARD for entry in noisy.opset_import):
        noisy.opset_import.append(helper.make_opsetid("", 13))
    _Disturber(noisy).disturb(noisy.graph)
    noisy.graph.input.append(helper.make_tensor_value_info(SIGN, TensorProto.FLOAT, []))
    return noisy
