"""Finds the free dimensions that may be 0.

Code is built on the assumption that a free dimension is at least 1, which lets many sizes simplify. A dimension may
still be 0 in two cases. If every output is then empty, as for a batch, a run computes nothing. Otherwise, as for an
empty KV cache, the model is imported again without that assumption.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from compiler.ir import ops, sizes
from compiler.ir.graph import Graph, Node, Value
from compiler.ir.sizes import Shape, Symbol

_REARRANGING = (ops.Reshape, ops.Broadcast, ops.Transpose)
_DEFINED_WHEN_EMPTY = (*_REARRANGING, ops.Map, ops.Concat, ops.MatMul, ops.Cumulative, ops.Compact, ops.ReadSize)


def _symbols_of(shapes: Iterable[Shape]) -> set[Symbol]:
    return {symbol for shape in shapes for extent in shape for symbol in sizes.symbols(extent)}


def _is_empty(shape: Shape, zero: Symbol) -> bool:
    return any(sizes.substitute(extent, lambda symbol: 0 if symbol == zero else symbol.size) == 0 for extent in shape)


def emptying_symbols(inputs: list[Shape], outputs: list[Shape]) -> set[Symbol]:
    """The inputs' free dimensions that leave every output empty when they are 0."""
    free = _symbols_of(inputs)
    if not _symbols_of(outputs) <= free:
        return set()
    return {symbol for symbol in free if all(_is_empty(shape, symbol) for shape in outputs)}


def _appended_to(graph: Graph) -> Iterator[Symbol]:
    """The free dimensions of inputs along which something else is joined."""
    given: set[Value] = set(graph.inputs.values())
    for node in graph.walk():
        if isinstance(node.op, (*_REARRANGING, ops.Map)) and node.operands() and given.issuperset(node.operands()):
            given.add(node.output)
        elif isinstance(node.op, ops.Concat):
            for part in given.intersection(node.inputs):
                extent = part.shape[node.op.axis]
                if extent != node.output.shape[node.op.axis]:
                    yield from (symbol for symbol in sizes.symbols(extent) if symbol.size == extent)


def _is_defined_when_empty(node: Node) -> bool:
    """Frameworks disagree on the mean or the maximum of nothing, but not on its sum."""
    if any(part.op == "size" for part in node.formula_parts()):
        return False
    return node.op.combine == "add" if isinstance(node.op, ops.Reduce) else isinstance(node.op, _DEFINED_WHEN_EMPTY)


def dimensions_to_allow_empty(graph: Graph) -> set[str]:
    """Names the free dimensions for which a size of 0 has a meaning and leaves something to compute."""
    inputs = [value.shape for value in graph.inputs.values()]
    outputs = [value.shape for _, value in graph.outputs]
    candidates = _symbols_of(inputs) - emptying_symbols(inputs, outputs)
    if not candidates:
        return set()
    needed = set().union(*(node.symbols() for node in graph.walk() if not _is_defined_when_empty(node)))
    return {symbol.name for symbol in candidates - (needed - set(_appended_to(graph)))}
