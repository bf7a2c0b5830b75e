"""Finds the products of an ONNX graph that have weights, and the tensors that they read."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from compiler.errors import InputError, first_line
from compiler.onnx_tools.session import open_session
from compiler.system.blame import raise_if_ours
from compiler.targets.instructions import DotProduct

OPSET = 13  # the first with bfloat16


@dataclass(frozen=True)
class Product:
    node: onnx.NodeProto
    weights: onnx.TensorProto
    transposed: bool  # its weights are [channels, outputs]

    @property
    def channels(self) -> int:
        return int(self.weights.dims[0 if self.transposed else 1])

    @property
    def layer(self) -> str:
        return str(self.node.name).rpartition("#")[0] or str(self.node.name)

    @property
    def alpha(self) -> float:
        """A Gemm's factor."""
        return next((float(it.f) for it in self.node.attribute if it.name == "alpha"), 1.0)

    @property
    def work_per_row(self) -> float:
        """In multiply-adds, for each pixel or row of its data."""
        strides = next((it.ints for it in self.node.attribute if it.name == "strides"), ())
        return float(math.prod(self.weights.dims) / math.prod(strides))

    def by_output(self) -> np.ndarray:
        """The weights as [outputs, channels, ...]."""
        weights = numpy_helper.to_array(self.weights)
        return weights.T if self.transposed else weights


@dataclass(frozen=True)
class Group:
    """A tensor, with the products that read it. One with none only passes from a convolution to a sum."""

    data: str
    products: list[Product]
    is_image: bool  # the products are convolutions
    is_positive: bool  # no element can be negative


def simplify(model: onnx.ModelProto, folder: Path) -> onnx.ModelProto:
    """With its constants and batch normalisations folded, so that the weights that we round are those multiplied."""
    unnamed = onnx.ModelProto.FromString(model.SerializeToString())
    for number, node in enumerate(unnamed.graph.node):  # a converted layer's nodes share its name
        node.name = f"{node.name or node.op_type}#{number}"
    # Older files list their weights as inputs too, which would stop them from being folded.
    weights = {tensor.name for tensor in model.graph.initializer}
    del unnamed.graph.input[:]
    unnamed.graph.input.extend(value for value in model.graph.input if value.name not in weights)
    unnamed.ir_version = max(unnamed.ir_version, 7)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            open_session(unnamed.SerializeToString(), folder, simplified := Path(scratch, "model.onnx"))
            result = onnx.load(simplified, load_external_data=False)
        onnx.load_external_data_for_model(result, str(folder))
        used = {node.domain for node in result.graph.node}
        imports = [entry for entry in result.opset_import if entry.domain in {"", *used}]
        del result.opset_import[:]
        result.opset_import.extend(imports)
        if next(entry.version for entry in imports if not entry.domain) < OPSET:
            result = onnx.version_converter.convert_version(result, OPSET)
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise_if_ours(error)
        raise InputError(f"The model's precision cannot be reduced: {first_line(error)}") from error
    return result


def _attribute(node: onnx.NodeProto, name: str) -> int:
    return next((int(it.i) for it in node.attribute if it.name == name), 0)


def find_products(model: onnx.ModelProto, instruction: DotProduct) -> Iterator[Product]:
    """Those in float32 whose channels suit the instruction. Depthwise convolutions suit any that takes integers."""
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type not in ("Conv", "MatMul", "Gemm") or node.domain or node.input[0] in constants:
            continue
        weights = constants.get(node.input[1])
        if weights is None or weights.data_type != onnx.TensorProto.FLOAT or 0 in weights.dims:
            continue
        is_conv = node.op_type == "Conv"
        if not is_conv and (len(weights.dims) != 2 or _attribute(node, "transA")):
            continue
        product = Product(node, weights, transposed=not is_conv and not _attribute(node, "transB"))
        groups = _attribute(node, "group")
        is_depthwise = product.channels == 1 and weights.dims[0] == groups > 1 and instruction.total == "int32"
        if is_depthwise or instruction.takes(product.channels, is_conv and groups <= 1):
            yield product


def _is_positive(model: onnx.ModelProto, makers: Mapping[str, onnx.NodeProto], name: str) -> bool:
    node = makers.get(name)
    if node is None or node.op_type in ("Relu", "Sigmoid"):
        return node is not None
    if node.op_type == "Clip":
        lowest = next((it for it in model.graph.initializer if it.name in node.input[1:2]), None)
        return lowest is not None and bool(numpy_helper.to_array(lowest).min() >= 0)
    keeps_signs = node.op_type in ("MaxPool", "AveragePool", "GlobalAveragePool", "Concat")
    return keeps_signs and all(_is_positive(model, makers, operand) for operand in node.input)


def _shortcuts(model: onnx.ModelProto, products: Sequence[Product]) -> Iterator[str]:
    """Where two convolutions' results are added, the earlier has to be stored."""
    order = {it.node.output[0]: number for number, it in enumerate(products) if it.node.op_type == "Conv"}
    for node in model.graph.node:
        if node.op_type == "Add" and all(name in order for name in node.input):
            yield min(node.input, key=order.__getitem__)


def group_products(model: onnx.ModelProto, products: Sequence[Product]) -> list[Group]:
    members: dict[tuple[str, bool], list[Product]] = {(name, True): [] for name in _shortcuts(model, products)}
    for product in products:
        members.setdefault((product.node.input[0], product.node.op_type == "Conv"), []).append(product)
    makers = {name: node for node in model.graph.node for name in node.output}
    return [Group(data, its, is_image, _is_positive(model, makers, data)) for (data, is_image), its in members.items()]
