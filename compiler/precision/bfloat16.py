"""Rounds products to bfloat16."""

from __future__ import annotations

from collections.abc import Sequence

import onnx
from onnx import TensorProto, helper, numpy_helper

from compiler.precision.products import Product


def round_weights(model: onnx.ModelProto, products: Sequence[Product]) -> None:
    """Those that products share are rounded once."""
    for name, weights in {product.weights.name: product.weights for product in products}.items():
        narrow = numpy_helper.to_array(weights).astype("bfloat16")
        model.graph.initializer.append(numpy_helper.from_array(narrow, f"{name}/narrow"))
    for product in products:
        product.node.input[1] = f"{product.weights.name}/rounded"
    for name in dict.fromkeys(product.weights.name for product in products):
        model.graph.node.insert(
            0, helper.make_node("Cast", [f"{name}/narrow"], [f"{name}/rounded"], to=TensorProto.FLOAT)
        )


def with_rounded_data(model: onnx.ModelProto, products: Sequence[Product]) -> onnx.ModelProto:
    """A copy for the reference. Our kernels round their own data."""
    result = onnx.ModelProto.FromString(model.SerializeToString())
    chosen = {product.node.output[0] for product in products}
    del result.graph.node[:]
    for node in model.graph.node:
        narrow = f"{node.output[0]}/narrow data"
        rounded = f"{node.output[0]}/rounded data"
        if node.output[0] in chosen:
            result.graph.node.append(helper.make_node("Cast", node.input[:1], [narrow], to=TensorProto.BFLOAT16))
            result.graph.node.append(helper.make_node("Cast", [narrow], [rounded], to=TensorProto.FLOAT))
        result.graph.node.append(node)
        if node.output[0] in chosen:
            result.graph.node[-1].input[0] = rounded
    return result
