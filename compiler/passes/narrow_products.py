"""Narrows the products whose weights `precision/` has rounded to bfloat16. Their totals stay in float32.

    x = Map(relu(...));  y = Conv(x, w)    ->    x = Map(relu(...)) stored as bfloat16;  y = Conv(x, bfloat16(w))

Where anything else uses the data, the products get a rounded copy. Where Winograd's method saves more than the
narrow instruction does, a convolution takes the rounded numbers in float32, since its points cannot be rounded again.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from compiler.ir import ops
from compiler.ir.graph import Graph, Node, Value
from compiler.ir.sizes import estimate, product
from compiler.passes.choose_winograd import best_side
from compiler.targets import Cpu
from compiler.targets.instructions import DotProduct, Form, tile_depth

WINOGRAD_MARGIN = 1.1  # for its far larger weights


def is_dense_product(node: Node) -> bool:
    """Whether it is a product with constant weights, in which each output sums over several channels."""
    if not isinstance(node.op, ops.Conv | ops.MatMul) or node.op.instruction or not node.inputs[1].is_constant:
        return False
    data, weights = node.inputs
    if isinstance(node.op, ops.Conv):
        return isinstance(data.shape[1], int) and 0 not in weights.shape and weights.shape[1] != 1
    return isinstance(data.shape[-1], int) and 0 not in weights.shape and len(weights.shape) == 2


def fills_words(node: Node, instruction: DotProduct) -> bool:
    channels = estimate(node.inputs[1].shape[1 if isinstance(node.op, ops.Conv) else 0])
    is_conv = isinstance(node.op, ops.Conv)
    is_grouped = isinstance(node.op, ops.Conv) and node.op.groups > 1
    if instruction.form is Form.TILES:
        taps = estimate(product(node.inputs[1].shape[2:]))
        if is_grouped or not tile_depth(channels // instruction.count * taps):
            return False
    return instruction.takes(channels, is_conv and not is_grouped)


def _is_rounded(node: Node) -> bool:
    weights = node.inputs[1].data
    return weights.dtype == np.float32 and not (weights.view(np.uint32) & 0xFFFF).any()


def bfloat16_products(graph: Graph, cpu: Cpu) -> None:
    products: dict[Node, DotProduct] = {}
    for node in filter(is_dense_product, graph.nodes):
        fitting = [instruction for instruction in cpu.dot_products_of("float32") if fills_words(node, instruction)]
        if fitting and _is_rounded(node):
            products[node] = fitting[0]
    producers, users = graph.producers(), graph.users()
    rounded: dict[Value, Value] = {}
    nodes: list[Node] = []

    def only_multiplied(value: Value) -> bool:
        return all(
            user and user in products and not (user.formula and value in user.formula.tensors())
            for user in users[value]
        )

    for node in graph.nodes:
        if node in products and isinstance(node.op, ops.Conv | ops.MatMul):
            data, weights = node.inputs
            source = producers.get(data)
            if source and isinstance(source.op, (ops.Map, *ops.TAKES_EPILOGUE)) and only_multiplied(data):
                rounded[data], data.dtype = data, "bfloat16"
            elif data not in rounded:
                rounded[data] = Value(data.shape, "bfloat16")
                nodes.append(Node(ops.Map(), [], [rounded[data]], node.layers, data.read()))
            node.inputs = [rounded[data], weights]
            instruction = products[node]
            float_cost = WINOGRAD_MARGIN * cpu.multiply_add.cycles / instruction.cycles_per_product
            if not best_side(node, weights.data, cpu, float_cost):
                node.inputs[1] = Value.constant(weights.data.astype("bfloat16"))
                node.op = replace(node.op, instruction=instruction)
        nodes.append(node)
    graph.nodes = nodes
