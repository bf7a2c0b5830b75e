"""Joins attention's two products and their softmax, so that the scores are never stored.

s = MatMul(Map(q * a), Map(k * b)) then result + mask;  y = MatMul(Softmax(s), v)
    ->    y = Attention(q, k, v), with the scores result * a * b + mask
"""

from __future__ import annotations

from collections.abc import Mapping

from compiler.gpu.attention import choose_tiles
from compiler.ir import formula as f
from compiler.ir import ops, sizes
from compiler.ir.graph import Graph, Node, Value
from compiler.targets import Gpu

_RESULT = f.result("float32")
_ZERO_FOR_NAN = f.apply("where", f.apply("isnan", _RESULT), 0.0, _RESULT)
_LEAST_SCALE = 2**-8  # a factor that is much smaller may be what keeps the product from overflowing


def _unscaled(value: Value, producers: Mapping[Value, Node]) -> tuple[Value, float]:
    """What the value is a multiple of, and the factor."""
    node = producers.get(value)
    if node and isinstance(node.op, ops.Map) and node.formula and node.formula.op == "multiply":
        factor, data = sorted(node.formula.args, key=lambda part: part.op)
        is_scaling = (factor.op, data.op) == ("const", "read") and data.value.shape == value.shape
        if is_scaling and _LEAST_SCALE <= factor.value <= 1:
            return data.value, factor.value
    return value, 1.0


def _fits(first: Node, last: Node, gpu: Gpu) -> bool:
    """Whether the kernel takes these products. It would repeat the first for batches that only the last has."""
    *batch, rows, length = first.output.shape
    depth, columns = first.inputs[1].shape[-2], last.output.shape[-1]
    if not (isinstance(depth, int) and isinstance(columns, int) and depth and columns):
        return False
    if last.output.shape != (*batch, rows, columns) or first.inputs[1].shape[-1] != length:
        return False
    in_float32 = all(value.dtype == "float32" for value in (*first.inputs, first.output, last.inputs[1]))
    return in_float32 and choose_tiles((sizes.product(batch), rows, length), depth, columns, gpu) is not None


def fuse_attention(graph: Graph, gpu: Gpu) -> None:
    producers, users = graph.producers(), graph.users()

    def only_source(node: Node, kind: type) -> Node | None:
        value = node.inputs[0]
        source = producers.get(value)
        used_again = value in node.inputs[1:] or (node.formula and value in node.formula.tensors())
        return source if source and isinstance(source.op, kind) and users[value] == {node} and not used_again else None

    for last in graph.nodes:
        softmax = only_source(last, ops.Softmax) if isinstance(last.op, ops.MatMul) else None
        first = softmax and only_source(softmax, ops.MatMul)
        if not softmax or not first or softmax.formula not in (None, _ZERO_FOR_NAN):
            continue
        if softmax.op != ops.Softmax(len(first.output.shape) - 1, log=False) or not _fits(first, last, gpu):
            continue
        (queries, query_scale), (keys, key_scale) = (_unscaled(value, producers) for value in first.inputs)
        last.op = ops.Attention(zero_for_nan=softmax.formula is not None)
        last.inputs = [queries, keys, last.inputs[1]]
        last.term = (first.formula or _RESULT).substitute(_RESULT, _RESULT * (query_scale * key_scale))
        last.layers = tuple(dict.fromkeys(first.layers + softmax.layers + last.layers))
