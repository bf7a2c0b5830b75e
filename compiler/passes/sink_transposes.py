"""Moves a Transpose past the Map that reads it, where that lets the Map become an epilogue.

    y = Map(relu(Transpose(Conv(x)) + skip))    ->    y = Transpose(Map(relu(Conv(x) + TransposeBack(skip))))

Channels-last frameworks put such a Transpose after every convolution. All of them are only views.
"""

from __future__ import annotations

import numpy as np

from compiler.ir import ops
from compiler.ir.formula import Formula
from compiler.ir.graph import Graph, Node, Value


def _turned_back(value: Value, back: tuple[int, ...], nodes: list[Node], layers: tuple[str, ...]) -> Value:
    full = Value((*[1] * (len(back) - len(value.shape)), *value.shape), value.dtype)
    if value.is_constant:
        return Value.constant(value.data.reshape(full.shape).transpose(back))  # type: ignore[arg-type]
    turned = Value(tuple(full.shape[axis] for axis in back), value.dtype)
    nodes += [Node(ops.Reshape(), [value], [full], layers), Node(ops.Transpose(back), [full], [turned], layers)]
    return turned


def sink_transposes(graph: Graph) -> None:
    producers, users = graph.producers(), graph.users()
    position = {node: i for i, node in enumerate(graph.nodes)}

    def blocks_fusion(value: Value, reader: Node) -> bool:
        view = producers.get(value)
        if not view or not isinstance(view.op, ops.Transpose) or value.shape != reader.output.shape:
            return False
        source = producers.get(view.inputs[0])
        fusable = source and isinstance(source.op, ops.TAKES_EPILOGUE) and not source.formula
        return bool(fusable) and users[value] == {reader} and users[view.inputs[0]] == {view}

    nodes: list[Node] = []
    for node in graph.nodes:
        formula = node.formula if isinstance(node.op, ops.Map) else None
        found = [v for v in formula.tensors() if blocks_fusion(v, node)] if formula and formula.is_pointwise() else []
        if not formula or not found:
            nodes.append(node)
            continue
        view = max((producers[value] for value in found), key=position.__getitem__)
        assert isinstance(view.op, ops.Transpose)
        back = tuple(np.argsort(view.op.order).tolist())
        turned = {v: _turned_back(v, back, nodes, node.layers) for v in formula.tensors() if v is not view.output}
        turned[view.output] = view.inputs[0]

        def turn(part: Formula, turned: dict[Value, Value] = turned) -> Formula:
            return turned[part.value].read() if part.op == "read" else part

        inner = Value(view.inputs[0].shape, node.output.dtype)
        nodes.append(Node(node.op, [], [inner], node.layers, formula.rewrite(turn)))
        nodes.append(Node(view.op, [inner], node.outputs, node.layers))
    graph.nodes = nodes
