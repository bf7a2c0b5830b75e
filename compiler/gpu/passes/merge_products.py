"""Makes one product of several that take the same data, such as attention's queries, keys and values.

    q = MatMul(x, a) + c;  k = MatMul(x, b) + d    ->    y = MatMul(x, [a b]) + [c d];  q = y[..., :n];  k = y[..., n:]

A small product leaves most of a GPU idle, and takes little less time than a wider one.
"""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from compiler.gpu.packs import WIDEST_BYTES
from compiler.ir import formula as f
from compiler.ir import ops, sizes
from compiler.ir.graph import Graph, Node, Value

_RESULT = f.result("float32")
_COLUMNS_AT_A_TIME = WIDEST_BYTES // 2  # so that each part stays aligned, in float16 too


def _bias(node: Node) -> np.ndarray | None:
    """What it adds to each column, if it is a product with weights and does no more than that."""
    if not isinstance(node.op, ops.MatMul) or not node.inputs[1].is_constant or node.inputs[1].dtype != "float32":
        return None
    columns = sizes.estimate(node.output.shape[-1])
    if len(node.inputs[1].shape) != 2 or columns % _COLUMNS_AT_A_TIME:
        return None
    if node.formula is None:
        return np.full(columns, -0.0, np.float32)  # which changes no sum, not even one of -0.0
    for value in node.formula.tensors():
        adds = node.formula in (_RESULT + value.read(), value.read() + _RESULT) if value.dtype == "float32" else False
        if adds and value.is_constant and value.shape[-1:] == (columns,) == (value.data.size,):
            return np.ravel(value.data)
    return None


def _merged(parts: dict[Node, np.ndarray]) -> list[Node]:
    first = next(iter(parts))
    weights = np.concatenate([node.inputs[1].data for node in parts], axis=1)
    bias = Value.constant(np.concatenate(list(parts.values())))
    *outer, _ = first.output.shape
    whole = Value((*outer, weights.shape[1]), "float32")
    layers = tuple(dict.fromkeys(layer for node in parts for layer in node.layers))
    nodes = [Node(first.op, [first.inputs[0], Value.constant(weights)], [whole], layers, _RESULT + bias.read())]
    start = 0
    for node, own_bias in parts.items():
        op = ops.Slice((*[0] * len(outer), start), (1,) * len(whole.shape))
        nodes.append(Node(op, [whole], node.outputs, node.layers))
        start += len(own_bias)
    return nodes


def merge_products(graph: Graph) -> None:
    users = graph.users()
    siblings: defaultdict[tuple[Value, sizes.Size], dict[Node, np.ndarray]] = defaultdict(dict)
    for node in graph.nodes:
        bias = _bias(node)
        # Weights that are used twice would be stored twice.
        if bias is not None and users[node.inputs[1]] == {node}:
            siblings[node.inputs[0], node.inputs[1].shape[0]][node] = bias
    replacements: dict[Node, list[Node]] = {}
    for parts in siblings.values():
        if len(parts) > 1:
            replacements |= {node: [] for node in parts} | {next(iter(parts)): _merged(parts)}
    graph.nodes = [new for node in graph.nodes for new in replacements.get(node, [node])]
