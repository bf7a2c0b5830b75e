"""Finds the products of an ONNX graph that have weights, and gives them other operands."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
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

# Takes weights as [outputs, channels, ...], and the name of the data that they multiply.
# Gives the numbers to store in that shape, and a scale for each output if they are integers.
Rounding = Callable[[np.ndarray, str], tuple[np.ndarray, np.ndarray | None]]


@dataclass(frozen=True)
class Product:
    node: onnx.NodeProto
    weights: onnx.TensorProto
    transposed: bool  # its weights are [channels, outputs]

    @property
    def channels(self) -> int:
        return self.weights.dims[0 if self.transposed else 1]


def simplify(model: onnx.ModelProto, folder: Path) -> onnx.ModelProto:
    """With its constants and batch normalisations folded, so that the weights that we round are those multiplied."""
    unnamed = onnx.ModelProto.FromString(model.SerializeToString())
    for number, node in enumerate(unnamed.graph.node):  # a converted layer's nodes share its name
        node.name = f"{node.name or node.op_type}#{number}"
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
        result.ir_version = max(result.ir_version, 7)
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise_if_ours(error)
        raise InputError(f"The model's precision cannot be reduced: {first_line(error)}") from error
    return result


def find_products(model: onnx.ModelProto, instruction: DotProduct) -> Iterator[Product]:
    """Those in float32 whose channels suit the instruction. That leaves out depthwise convolutions."""
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type not in ("Conv", "MatMul", "Gemm") or node.domain or node.input[0] in constants:
            continue
        weights = constants.get(node.input[1])
        if weights is None or weights.data_type != onnx.TensorProto.FLOAT or 0 in weights.dims:
            continue
        if node.op_type == "Conv" or len(weights.dims) == 2:
            by_output = node.op_type == "Conv" or any(a.name == "transB" and a.i for a in node.attribute)
            plain_conv = node.op_type == "Conv" and not any(a.name == "group" and a.i > 1 for a in node.attribute)
            if instruction.takes((product := Product(node, weights, not by_output)).channels, plain_conv):
                yield product


def round_weights(model: onnx.ModelProto, products: list[Product], rounded: Rounding) -> None:
    """Gives each product new weights. Those that products share are rounded once."""
    done = set()
    for product in products:
        name = f"{product.weights.name}/rounded{int(product.transposed)}"
        product.node.input[1] = name
        if name in done:
            continue
        done.add(name)
        weights = numpy_helper.to_array(product.weights)
        stored, scales = rounded(weights.T if product.transposed else weights, product.node.input[0])
        stored = stored.T if product.transposed else stored
        if scales is None:
            model.graph.initializer.append(numpy_helper.from_array(stored, name))
        else:
            parts = [f"{name}/steps", f"{name}/scales"]
            model.graph.initializer.extend(map(numpy_helper.from_array, (stored, scales), parts))
            dequantise = onnx.helper.make_node("DequantizeLinear", parts, [name], name, axis=int(product.transposed))
            model.graph.node.insert(0, dequantise)


def round_data(
    model: onnx.ModelProto, products: list[Product], rounding: Callable[[str, str], list[onnx.NodeProto]]
) -> None:
    """`rounding` gives the nodes that lead from one name to another."""
    chosen, done, nodes = {product.node.output[0] for product in products}, set(), []
    for node in (onnx.NodeProto.FromString(node.SerializeToString()) for node in model.graph.node):
        if node.output[0] in chosen:
            data, node.input[0] = node.input[0], f"{node.input[0]}/rounded"
            nodes += [] if data in done else rounding(data, node.input[0])
            done.add(data)
        nodes.append(node)
    del model.graph.node[:]
    model.graph.node.extend(nodes)
