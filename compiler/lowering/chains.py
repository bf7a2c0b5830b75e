"""Lowers a Chain: each of its nodes is lowered as usual, on the rows that one band of the output needs.

Where a window needs rows that the previous band computed, they are moved up in the scratch memory, not computed again.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from compiler.ir import ops, sizes
from compiler.ir.formula import Formula
from compiler.ir.graph import Graph, Node, Value
from compiler.ir.sizes import Size
from compiler.kernels.builder import CACHE_LINE
from compiler.lowering.band_emitter import BandEmitter
from compiler.lowering.convolutions import require_room
from compiler.lowering.emitter import Emitter, innermost
from compiler.lowering.products import operations
from compiler.lowering.program import View


@dataclass(frozen=True)
class _Reach:
    """Rows `start` to `start + count` of the output need `step * start - lead` to that plus `step * count + halo`."""

    step: int = 1
    lead: Size = 0
    halo: int = 0

    def through(self, window: ops.Window) -> _Reach:
        stride, span = window.strides[0], (window.kernel[0] - 1) * window.dilations[0] + 1
        return _Reach(self.step * stride, self.lead * stride + window.before[0], self.halo * stride + span - stride)


def _window(node: Node) -> ops.Window | None:
    return node.op.window if isinstance(node.op, ops.Conv | ops.Pool) and not node.op.window.is_pointwise() else None


class _Lowering:
    def __init__(self, e: Emitter, op: ops.Chain, nodes: list[Node], result: Value) -> None:
        self.e, self.axis, self.outer = e, op.axis, op.outer
        self.reaches = {nodes[-1].output: _Reach()}
        for node in reversed(nodes[1:]):
            reach, window = self.reaches[node.output], _window(node)
            self.reaches[node.inputs[0]] = reach.through(window) if window else reach
        # The rows that are kept never overlap their new place.
        grain = max(op.grain, *(-(-reach.halo // reach.step) for reach in self.reaches.values()))
        self.band = BandEmitter(e, result.shape[: op.outer], result.shape[op.axis], op.height, grain)
        self.order = innermost(range(len(result.shape)), -1 if isinstance(nodes[-1].op, ops.MatMul) else 1)
        self.output = e.output(result, e.row_order(result) if isinstance(nodes[-1].op, ops.MatMul) else self.order)
        self.held: dict[Value, tuple[View, Size]] = {nodes[-1].output: (self._one(self.output), 0)}  # from which row

    def _one(self, view: View) -> View:
        """The band's part of the outer axes."""
        rest = view.shape[self.outer :]
        return view.slice((*self.band.position(), *[0] * len(rest)), (*[1] * self.outer, *rest))

    def _rows(self, view: View, first: Size, count: Size) -> View:
        starts = tuple(first if axis == self.axis else 0 for axis in range(len(view.shape)))
        return view.slice(starts, (*view.shape[: self.axis], count, *view.shape[self.axis + 1 :]))

    def _named(self, view: View) -> Value:
        self.band.views[value := Value(view.shape, view.layout.dtype)] = view
        return value

    def _part(self, value: Value, first: Size, count: Size) -> Value:
        view, origin = self.held.get(value) or (self._one(self.e.view(value)), 0)
        return self._named(self._rows(view, first - origin, count))

    def _room(self, node: Node, rows: int) -> View:
        """Scratch memory for so many rows of a node's output."""
        value = node.output
        shape = (*[1] * self.outer, *value.shape[self.outer : self.axis], rows, *value.shape[self.axis + 1 :])
        if isinstance(node.op, ops.Softmax) and value.dtype == node.inputs[0].dtype:
            return self.held[node.inputs[0]][0]  # a row is still in L1 when it is overwritten
        if isinstance(node.op, ops.MatMul):  # each row of scores starts a cache line
            line = CACHE_LINE // np.dtype(value.dtype).itemsize
            padded = self.band.allocate(value.dtype, (*shape[:-1], sizes.ceildiv(shape[-1], line) * line))
            return padded.slice((0,) * len(shape), shape)
        return self.band.allocate(value.dtype, shape, self.order)

    def _fresh_rows(self, node: Node) -> tuple[Size, Size]:
        """The first row that this band has to compute, and how many."""
        value = node.output
        band, reach = self.band, self.reaches[value]
        top, most = reach.step * band.start - reach.lead, reach.step * band.height + max(reach.halo, 0)
        if value not in self.held:
            self.held[value] = self._room(node, most), top
        if reach == _Reach():
            return band.start, band.count
        kept = band.extent(band.previous * reach.halo, max(reach.halo, 0))
        room = self.held[value][0]
        band.copy(self._rows(room, reach.step * band.previous, kept), self._rows(room, 0, kept))
        first = sizes.maximum(top + kept, 0)
        stop = sizes.minimum(top + reach.step * band.count + reach.halo, value.shape[self.axis])
        return first, band.extent(stop - first, most)

    def banded(self, node: Node) -> Node:
        e, band, op, whole = self.e, self.band, node.op, node.output.shape
        e.layers = band.layers = node.layers
        first, count = self._fresh_rows(node)

        def narrow(part: Formula) -> Formula:
            if part.op != "read":
                return part
            return self._named(self._rows(self._one(e.broadcast(e.view(part.value), whole)), first, count)).read()

        formula, output = node.formula and node.formula.rewrite(narrow), self._part(node.output, first, count)
        if isinstance(op, ops.Map):
            return Node(op, [], [output], node.layers, formula)
        source, *others = node.inputs
        if isinstance(op, ops.MatMul):
            others = [self._named(self._one(e.broadcast(e.view(others[0]), (*whole[:-2], *others[0].shape[-2:]))))]
        if isinstance(op, ops.Conv | ops.Pool) and (window := _window(node)):
            require_room(e, node)
            needs, most = _Reach().through(window), sizes.estimate(count)
            top, most = needs.step * first - needs.lead, needs.step * most + needs.halo
            lowest = sizes.maximum(top, 0)
            rows = band.extent(sizes.minimum(top + needs.step * count + needs.halo, source.shape[2]) - lowest, most)
            before = band.extent(-top, sizes.estimate(needs.lead) if needs.lead != 0 else 0)
            op = replace(op, window=replace(window, before=(before, *window.before[1:])))
            data = self._part(source, lowest, rows)
        else:
            data = self._part(source, first, count)
        return Node(op, [data, *others], [output], node.layers, formula)


def lower_chain(e: Emitter, node: Node, op: ops.Chain, lower_nodes: Callable[[Emitter, Graph], None]) -> None:
    assert node.body is not None
    lowering = _Lowering(e, op, node.body.nodes, node.output)
    for link in node.body.nodes:
        lower_nodes(lowering.band, Graph({}, [], [], [lowering.banded(link)]))
    lowering.band.finish(lowering.output, node.layers, sum(map(operations, node.body.nodes)))
