"""Moves the products whose weights `precision/` has rounded to float16 onto tensor cores. Totals stay in float32.

    x = Conv(...);  y = Conv(x, w) + x    ->    x = Conv(...) stored as float16;  y = Conv(x, float16(w)) + x

A tensor that such a product takes is stored as float16 wherever all its users can read that. Otherwise the product
rounds it as it reads it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from compiler.ir import formula as f
from compiler.ir import ops
from compiler.ir.graph import Graph, Node, Value
from compiler.lowering.convolutions import is_depthwise

_CHOOSE_THEIR_TYPE = (ops.Map, ops.Attention, *ops.TAKES_EPILOGUE)


def _rounded_weights(node: Node) -> np.ndarray | None:
    if not isinstance(node.op, ops.Conv | ops.MatMul) or not node.inputs[1].is_constant or is_depthwise(node):
        return None
    weights = node.inputs[1].data
    with np.errstate(over="ignore"):
        halves = weights.astype(np.float16)
    return halves if weights.dtype == np.float32 and np.array_equal(halves, weights) else None


def _views(value: Value, users: Mapping[Value, set[Node | None]]) -> Iterator[Value]:
    """The value, and every other that names the same memory."""
    yield value
    for user in users[value]:
        if user and isinstance(user.op, ops.ViewOp):
            yield from _views(user.output, users)


def float16_products(graph: Graph) -> None:
    users = graph.users()
    products = {node for node in graph.nodes if isinstance(node.op, ops.Attention)}
    for node in graph.nodes:
        if (halves := _rounded_weights(node)) is not None:
            node.inputs[1] = Value.constant(halves)
            products.add(node)

    def can_read_halves(user: Node | None, value: Value) -> bool:
        return bool(user and (user in products or isinstance(user.op, ops.ViewOp) or value not in user.inputs))

    for node in graph.nodes:
        if not isinstance(node.op, _CHOOSE_THEIR_TYPE) or node.output.dtype != "float32":
            continue
        uses = [(user, value) for value in _views(node.output, users) for user in users[value]]
        multiplied = any(user and user in products and value in user.inputs for user, value in uses)
        if multiplied and all(can_read_halves(user, value) for user, value in uses):
            node.formula = node.formula or f.result("float32")
            for _, value in uses:
                value.dtype = "float16"
