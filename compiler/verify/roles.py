"""What a graph does with each of its inputs, which decides the values that are worth trying and those that are safe."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from compiler.ir import ops
from compiler.ir.formula import TENSOR_OPS, Formula
from compiler.ir.graph import Graph, Node, Value
from compiler.kernels.scalar_ops import DIVISIONS

Names = frozenset[str]

_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_NARROWING = (*DIVISIONS, "minimum", "bitwise_and", "right_shift")  # these can bring a large integer into a table


@dataclass(frozen=True)
class Roles:
    tables: dict[str, int]  # for each input that ends up as an index, the smallest table that it indexes
    switches: dict[str, list[int]]  # for each input of one integer, the constants that it is compared with
    thresholds: dict[float, Names]  # each constant of a comparison, with the inputs that reach the other side
    steering: Names  # these set a size or end a loop, so a hard value could use up all memory or time
    narrowed: Names  # integers that are divided or clamped on their way
    divides: bool  # whether any integer is divided
    live_outputs: list[bool]  # whether each output depends on the inputs' values


class _Flow:
    """Finds the inputs that reach each value. With `magnitudes`, flags and indices stop them."""

    def __init__(self, graph: Graph, magnitudes: bool) -> None:
        self.magnitudes = magnitudes
        self.values: dict[Value, Names] = {value: Names([name]) for name, value in graph.inputs.items()}
        self.parts: dict[tuple[Node, Formula], Names] = {}
        before = None
        while before != self.values:  # a loop's state can gain an input on a later turn
            before = dict(self.values)
            for node in graph.walk():
                for value, names in self._through_body(node, node.body) if node.body else self._through(node):
                    self.values[value] = self.of([value]) | names

    def of(self, values: Iterable[Value]) -> Names:
        return Names().union(*(self.values.get(value, ()) for value in values))

    def _through_formula(self, node: Node, formula: Formula, result: Names) -> Names:
        for part in formula.parts():
            names = Names().union(*(self.parts[node, arg] for arg in part.args))
            if part.op == "result":
                names = result
            elif part.op in TENSOR_OPS:
                names = self.of([part.value]) | (Names() if self.magnitudes else names)
            self.parts[node, part] = Names() if self.magnitudes and part.dtype == "bool" else names
        return self.parts[node, formula]

    def _through(self, node: Node) -> Iterator[tuple[Value, Names]]:
        names = self.of(node.inputs)
        if node.term:
            names |= self._through_formula(node, node.term, Names())
        if node.formula:
            names = self._through_formula(node, node.formula, names)
        selects = isinstance(node.op, ops.TopK | ops.Suppress)
        for output in node.outputs:
            is_index = selects and output.dtype.startswith("int")
            yield output, Names() if self.magnitudes and is_index else names

    def _through_body(self, node: Node, body: Graph) -> Iterator[tuple[Value, Names]]:
        results = [value for _, value in body.outputs]
        for slot, start, result in zip(body.inputs.values(), node.inputs, results, strict=False):
            yield slot, self.of([start, result])
        for i, output in enumerate(node.outputs):  # an If's results are one arm's, and then the other's
            yield output, self.of(results[i :: len(node.outputs)] if self.magnitudes else [*node.inputs, *results])


def _table_sizes(graph: Graph) -> dict[str, int]:
    bounds: dict[Value, int] = {}

    def bound(value: Value, size: int) -> None:
        if np.dtype(value.dtype).kind in "iu":  # a comparison or a float on the way hides the input's range
            bounds[value] = min(size, bounds.get(value, size))

    for node in reversed(list(graph.walk())):
        for size in [bounds[output] for output in node.outputs if output in bounds]:
            for operand in node.operands():
                bound(operand, size)
        if isinstance(node.op, ops.RoiAlign):
            bound(node.inputs[1], 1)
        lookups = [part for part in node.formula_parts() if part.op == "lookup"]
        for part in lookups:
            for index, extent in zip(part.args, part.value.shape, strict=True):
                for source in index.tensors():
                    bound(source, extent if isinstance(extent, int) else 1)
    return {name: bounds[value] for name, value in graph.inputs.items() if value in bounds}


def _comparisons(graph: Graph) -> Iterator[tuple[Node, str, Formula, float]]:
    """Each comparison with a constant: its node, its kind, its other side, and the constant."""
    for node in graph.walk():
        for part in node.formula_parts():
            if part.op in _COMPARISONS:
                for one, other in (part.args, part.args[::-1]):
                    if other.op == "const":
                        yield node, part.op, one, other.value


def _switch_values(graph: Graph) -> dict[str, list[int]]:
    names = {value: name for name, value in graph.inputs.items() if "int" in value.dtype and set(value.shape) <= {1}}
    found: dict[str, list[int]] = {}
    for _, kind, side, constant in _comparisons(graph):
        if kind == "equal" and side.op == "read" and side.value in names:
            found.setdefault(names[side.value], []).append(int(constant))
    return found


def _thresholds(graph: Graph, magnitudes: _Flow) -> dict[float, Names]:
    found: defaultdict[float, Names] = defaultdict(Names)
    for node, _, side, constant in _comparisons(graph):
        if 1e-30 < abs(constant) < 1e18 and magnitudes.parts[node, side]:
            found[constant] |= magnitudes.parts[node, side]
    return dict(found)


def _steering(graph: Graph, everything: _Flow, magnitudes: _Flow) -> Iterator[str]:
    for node in graph.walk():
        if isinstance(node.op, ops.ReadSize):
            yield from magnitudes.of(node.inputs)
        elif isinstance(node.op, ops.RoiAlign):  # a region's size sets how many samples it takes
            yield from magnitudes.of(node.inputs[-1:])
        elif isinstance(node.op, ops.Loop) and node.op.conditional and node.body:
            yield from everything.of(list(node.body.inputs.values())[:1])


def find_roles(graph: Graph) -> Roles:
    everything = _Flow(graph, magnitudes=False)
    magnitudes = _Flow(graph, magnitudes=True)
    integer_parts = [(part, names) for (_, part), names in magnitudes.parts.items() if "int" in part.dtype]
    return Roles(
        tables=_table_sizes(graph),
        switches=_switch_values(graph),
        thresholds=_thresholds(graph, magnitudes),
        steering=Names(_steering(graph, everything, magnitudes)),
        narrowed=Names().union(*(names for part, names in integer_parts if part.op in _NARROWING)),
        divides=any(part.op in DIVISIONS for part, _ in integer_parts),
        live_outputs=[bool(everything.of([value])) for _, value in graph.outputs],
    )
