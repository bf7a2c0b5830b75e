"""Joins layers into a Chain where what passes between them would not stay in cache.

    e = Conv(x);  d = DepthwiseConv(e);  y = Conv(d)        ->    y = Chain, in bands of image rows
    s = MatMul(q, k);  p = Softmax(s);  y = MatMul(p, v)    ->    y = Chain, in bands of one head's queries

Runs after fusion. A chain runs where its last node stood.
"""

from __future__ import annotations

import math

import numpy as np

from compiler.ir import ops
from compiler.ir.graph import Graph, Node, Value
from compiler.ir.sizes import estimate, product
from compiler.targets import Cpu

QUERY_GRAIN = 12  # a multiple of most tiles' heights
MAX_QUERIES = 240
MIN_PIXELS = 48  # in a band, for a product to have a few tiles
MAX_LINKS = 6


def _bytes(value: Value, start: int = 0) -> int:
    return estimate(product(value.shape[start:])) * np.dtype(value.dtype).itemsize


def _slides(node: Node) -> bool:
    """Whether a band of its output rows comes from a band of its input's."""
    match op := node.op:
        case ops.Conv():
            suits = not op.winograd and node.inputs[1].is_constant
        case ops.Pool():
            suits = not op.average
        case _:
            return isinstance(op, ops.Map) and len(node.output.shape) == 4
    window = op.window
    covers = (window.kernel[0] - 1) * window.dilations[0] + 1 >= window.strides[0]
    widens = window.is_pointwise() and node.output.shape[2:] != node.inputs[0].shape[2:]  # by padding at the far end
    return suits and covers and not widens and len(window.kernel) == 2 and isinstance(window.before[0], int)


def _band_bytes(nodes: list[Node], height: int) -> int:
    """The scratch memory and the weights."""
    total, rows = 0, height
    for node in reversed(nodes):
        total += rows * _bytes(node.output, 1) // estimate(node.output.shape[2]) + sum(map(_bytes, node.inputs[1:]))
        if isinstance(node.op, ops.Conv | ops.Pool):
            window = node.op.window
            rows = (rows - 1) * window.strides[0] + (window.kernel[0] - 1) * window.dilations[0] + 1
    return total


class _Chains:
    def __init__(self, graph: Graph, cpu: Cpu) -> None:
        self.cpu, self.users, self.producers = cpu, graph.users(), graph.producers()
        self.ending: dict[Node, tuple[list[Node], ops.Chain]] = {}

    def feeder(self, node: Node | None) -> Node | None:
        """The node that makes its data, if that is used in no other way."""
        if not node or not node.inputs or not (source := self.producers.get(data := node.inputs[0])):
            return None
        others = [*node.inputs[1:], *(node.formula.tensors() if node.formula else ())]
        plain = all(link.formula is None or link.formula.is_pointwise() for link in (source, node))
        return source if plain and self.users[data] == {node} and data not in others else None

    def add_attention(self, last: Node) -> None:
        first = self.feeder(softmax := self.feeder(last))
        if not first or not softmax or not isinstance(first.op, ops.MatMul) or not isinstance(softmax.op, ops.Softmax):
            return
        *outer, queries, _ = shape = first.output.shape
        if softmax.op.axis != len(shape) - 1 or any(x.shape[:-1] != shape[:-1] for x in (first.inputs[0], last.output)):
            return
        if not any(node.inputs[1].is_constant for node in (first, last)) and estimate(product(outer) * queries) > 1:
            fitting = self.cpu.l2_bytes // 8 // _bytes(first.output, -1)
            height = min(max(fitting, 2 * QUERY_GRAIN), MAX_QUERIES)
            self.ending[last] = [first, softmax, last], ops.Chain(len(outer), len(outer), height, QUERY_GRAIN)

    def _follows_a_window(self, node: Node) -> bool:
        """Whether its data is channels-last, as a chain's own tensors are; squeeze-and-excite scales such data."""
        makers = (self.producers.get(value) for value in node.operands() if value.shape == node.output.shape)
        return any(maker and isinstance(maker.op, ops.Conv | ops.Pool) for maker in makers)

    def image_run(self, last: Node) -> list[Node]:
        """The layers that lead to this one through tensors too large for the cache."""
        nodes = [last]
        while (source := self.feeder(nodes[0])) and _slides(source) and _bytes(source.output, 1) > self.cpu.l2_bytes:
            if isinstance(source.op, ops.Map) and not self._follows_a_window(source):
                break
            nodes.insert(0, source)
        return nodes

    def _height(self, nodes: list[Node]) -> int:
        """0 where no band fits."""
        _, _, rows, width = map(estimate, nodes[-1].output.shape)
        least = math.ceil(MIN_PIXELS / width)
        if _band_bytes(nodes, least) > self.cpu.l2_bytes * 3 // 4:
            return 0
        fitting = (
            height for height in range(rows // 2, least, -1) if _band_bytes(nodes, height) <= self.cpu.l2_bytes // 2
        )
        return next(fitting, least)

    def add_image_layers(self, run: list[Node]) -> None:
        """Cuts the run into chains that fit, at the smallest tensors."""
        best: list[tuple[int, list[list[Node]]]] = [(0, [])]
        for stop in range(1, len(run) + 1):
            starts = [i for i in range(max(0, stop - MAX_LINKS), stop) if i == stop - 1 or self._height(run[i:stop])]
            start = min(starts, key=lambda i: best[i][0])
            best.append((best[start][0] + _bytes(run[stop - 1].output), [*best[start][1], run[start:stop]]))
        for nodes in best[-1][1]:
            if len(nodes) > 1:
                self.ending[nodes[-1]] = nodes, ops.Chain(1, 2, self._height(nodes))


def chain_layers(graph: Graph, cpu: Cpu) -> None:
    chains = _Chains(graph, cpu)
    seen: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.inputs and _slides(node) and node not in seen:
            seen.update(run := chains.image_run(node))
            chains.add_image_layers(run)
        elif isinstance(node.op, ops.MatMul):
            chains.add_attention(node)
    joined: dict[Node, list[Node]] = {}
    for last, (nodes, op) in chains.ending.items():
        if not any(node in joined for node in nodes):
            made = {node.output for node in nodes}
            inputs = list(dict.fromkeys(value for node in nodes for value in node.operands() if value not in made))
            layers = tuple(dict.fromkeys(layer for node in nodes for layer in node.layers))
            joined |= {node: [] for node in nodes}
            joined[last] = [Node(op, inputs, last.outputs, layers, body=Graph({}, [], [], nodes))]
    graph.nodes = [new for node in graph.nodes for new in joined.get(node, [node])]
