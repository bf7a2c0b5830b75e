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
from compiler.ir.packing import Packing
from compiler.passes.choose_winograd import best_side
from compiler.targets import Cpu

FLOAT_COST = 2.2  # over bfloat16, with a margin for the far larger weights


def is_dense_product(node: Node) -> bool:
    """One with constant weights, in which each output sums over several channels."""
    if not isinstance(node.op, ops.Conv | ops.MatMul) or node.op.packing or (weights := node.inputs[1].data) is None:
        return False
    is_conv = isinstance(node.op, ops.Conv)
    fixed = isinstance(node.inputs[0].shape[1 if is_conv else -1], int)
    return fixed and weights.size > 0 and (weights.shape[1] > 1 if is_conv else weights.ndim == 2)


def weights_by_output(node: Node) -> np.ndarray:
    """[outputs, channels, ...]"""
    weights = np.asarray(node.inputs[1].data)
    return weights if isinstance(node.op, ops.Conv) else weights.T


def fills_words(node: Node, packing: Packing) -> bool:
    return packing.takes(weights_by_output(node).shape[1], isinstance(node.op, ops.Conv) and node.op.groups == 1)


def _is_rounded(node: Node) -> bool:
    weights = weights_by_output(node)
    return weights.dtype == np.float32 and not (weights.view(np.uint32) & 0xFFFF).any()


def bfloat16_products(graph: Graph, cpu: Cpu) -> None:
    dense = filter(is_dense_product, graph.nodes)
    products = {node for node in dense if fills_words(node, Packing.BFLOAT16) and _is_rounded(node)}
    producers, users = graph.producers(), graph.users()
    rounded: dict[Value, Value] = {}
    nodes: list[Node] = []

    def only_multiplied(value: Value) -> bool:
        return all(user in products and not (user.formula and value in user.formula.tensors()) for user in users[value])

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
            if not best_side(node, np.asarray(weights.data), cpu, FLOAT_COST):
                node.inputs[1] = Value.constant(np.asarray(weights.data).astype("bfloat16"))
                node.op = replace(node.op, packing=Packing.BFLOAT16)
        nodes.append(node)
    graph.nodes = nodes
