"""Carries loops and branches through Relax: a block's bindings stand between marker calls.

    turn, *state = neo.loop_begin(*start)                 neo.if_begin()
    ...                                                   ...
    *last, *stacks = neo.loop_end(*next, *to_stack)       neo.if_arm(*results)    (twice)
                                                          *results = neo.if_end(condition)

A dimension that differs between turns, or between branches, becomes a symbol of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from compiler.errors import InputError, UnsupportedAttributeError, UnsupportedOperatorError
from compiler.importer.markers import Marker, Result, result_like, write_op
from compiler.importer.onnx_node import OnnxNode, Tensor
from compiler.ir import formula as f
from compiler.ir import ops, sizes
from compiler.ir.graph import Graph, Node, Value
from compiler.ir.sizes import Size, Symbol

Body = Callable[[Tensor, list[Tensor]], tuple[list[Tensor], list[Tensor]]]


def _is_newer(extent: Size, first_symbol: int) -> bool:
    return any(symbol.index >= first_symbol for symbol in sizes.symbols(extent))


def _freed(node: OnnxNode, result: Result, axes: Sequence[bool]) -> Result:
    table, (shape, dtype) = node.context.sizes, result
    name = node.proto.op_type.lower()
    return tuple(table.add(name).size if free else extent for extent, free in zip(shape, axes, strict=True)), dtype


def _differing_axes(node: OnnxNode, a: Result, b: Result, what: str) -> list[bool]:
    if len(a[0]) != len(b[0]) or a[1] != b[1]:
        raise node.unsupported(what)
    return [left != right for left, right in zip(a[0], b[0], strict=True)]


def write_loop(
    node: OnnxNode,
    turns: Size,
    start: Sequence[Tensor],
    body: Body,
    conditional: bool = False,
    steady: bool = True,
    settles: bool = False,
) -> tuple[list[Tensor], list[Tensor]]:
    """`body(turn, state)` gives the next state and values to stack. Returns the last state and the stacks.

    If `conditional`, the first state is a flag that ends the loop. Unless `steady`, the state's shapes may change.
    `settles` promises that the flag only saves time: once it is false, further turns would change no other state.
    """
    context, first_symbol = node.context, len(node.context.sizes.symbols)
    begun = not conditional or (isinstance(start[0], np.ndarray) and bool(start[0]))
    settings = [turns, int(conditional), int(begun and sizes.lower_bound(turns) > 0), int(settles)]
    types = [result_like(node, x) for x in start]
    while True:  # each try frees at least one more dimension
        with context.aside() as bindings:
            turn, *state = node.context.marker("neo.loop_begin", settings, start, [((), "int64"), *types])
            following, stacked = ([context.expr(x) for x in group] for group in body(turn, state))
        changing = []
        for before, after in zip(types, following, strict=True):
            axes = _differing_axes(node, before, result_like(node, after), "a state whose rank or type changes")
            changing.append(
                [not steady and d and not _is_newer(n, first_symbol) for d, n in zip(axes, before[0], strict=True)]
            )
        if not any(map(any, changing)):
            break
        types = [_freed(node, *pair) for pair in zip(types, changing, strict=True)]
    context.keep(bindings)

    count = context.sizes.add("turns").size if conditional and stacked and turns != 0 else turns
    items = [result_like(node, x) for x in stacked]
    items = [_freed(node, item, [_is_newer(extent, first_symbol) for extent in item[0]]) for item in items]
    stacks = [((count, *shape), dtype) for shape, dtype in items]
    results = node.context.marker("neo.loop_end", [first_symbol], following + stacked, types + stacks)
    return results[: len(start)], results[len(start) :]


@dataclass
class _Arm:
    bindings: list[Any] = field(default_factory=list)
    results: list[Tensor] = field(default_factory=list)
    failure: InputError | None = None


def _convert_arm(node: OnnxNode, convert: Callable[[], list[Tensor]]) -> _Arm:
    try:
        with node.context.aside() as bindings:
            results = [node.context.expr(x) for x in convert()]
    except (UnsupportedOperatorError, UnsupportedAttributeError):
        raise
    except InputError as error:
        return _Arm(failure=error)
    return _Arm(bindings, results)


def write_if(node: OnnxNode, condition: Tensor, *branches: Callable[[], list[Tensor]]) -> list[Tensor]:
    """A branch that is meant for other shapes, as for another sample rate, fails only the runs that take it."""
    first_symbol, arms = len(node.context.sizes.symbols), [_convert_arm(node, branch) for branch in branches]
    if arms[0].failure and arms[1].failure:
        raise arms[0].failure
    node.context.marker("neo.if_begin", [], [], [])
    for arm, other in (arms, arms[::-1]):
        node.context.keep(arm.bindings)
        if arm.failure:
            types = [result_like(node, x) for x in other.results]
            stand_ins = [(tuple(0 if _is_newer(n, first_symbol) else n for n in shape), t) for shape, t in types]
            arm.results = write_op(node, ops.Fail(arm.failure.message), [], *stand_ins)
        node.context.marker("neo.if_arm", [], arm.results, [])

    what = "a result whose rank or type depends on the branch (if a free dimension decides it, fix that dimension)"
    pairs = zip(*([result_like(node, x) for x in arm.results] for arm in arms), strict=True)
    results = [_freed(node, a, _differing_axes(node, a, b, what)) for a, b in pairs]
    return node.context.marker("neo.if_end", [], [condition], results)


def _enclosed(op: ops.Op, nodes: list[Node], state: list[Value], results: list[Value], layers: tuple[str, ...]) -> Node:
    """A node with that body. Its inputs are what the body reads from outside; it has no outputs yet."""
    inner = {*state, *(value for node in nodes for value in node.outputs)}
    used = dict.fromkeys([*(value for node in nodes for value in node.operands()), *results])
    slots, outputs = ([(str(i), value) for i, value in enumerate(values)] for values in (state, results))
    return Node(
        op, [value for value in used if value not in inner], [], layers, body=Graph(dict(slots), outputs, [], nodes)
    )


def _split_invariant(nodes: list[Node], state: list[Value], changing: set[Symbol]) -> tuple[list[Node], list[Node]]:
    """Those that are the same on every turn, and the rest."""
    same, varying, values, symbols = [], [], set(state), set(changing)
    for node in nodes:
        if values.intersection(node.operands()) or symbols.intersection(node.symbols()):
            varying.append(node)
            values.update(node.outputs)
            symbols.update(node.symbols_set())
        else:
            same.append(node)
    return same, varying


@dataclass
class _Open:
    first_node: int
    setting: tuple[Size, ...] = ()
    start: list[Value] = field(default_factory=list)
    state: list[Value] = field(default_factory=list)
    counter: Symbol | None = None
    arms: list[Node] = field(default_factory=list)


class BlockReader:
    def __init__(self) -> None:
        self.open: list[_Open] = []
        self.readers: dict[str, Callable[[Marker], list[Value]]] = {
            "neo.loop_begin": self._loop_begin,
            "neo.loop_end": self._loop_end,
            "neo.if_begin": self._if_begin,
            "neo.if_arm": self._if_arm,
            "neo.if_end": self._if_end,
        }

    def _take_nodes(self, m: Marker) -> list[Node]:
        nodes = m.graph.nodes[self.open[-1].first_node :]
        del m.graph.nodes[self.open[-1].first_node :]
        return nodes

    def _loop_begin(self, m: Marker) -> list[Value]:
        counter, (_, *state) = m.sizes.add("turn"), m.new_results()
        self.open.append(_Open(len(m.graph.nodes), m.setting, m.operands, state, counter))
        return [m.graph.map(f.size(counter.size), ()), *state]

    def _loop_end(self, m: Marker) -> list[Value]:
        nodes, loop, outputs, (first_symbol,) = self._take_nodes(m), self.open.pop(), m.new_results(), m.setting
        turns, conditional, surely_runs, settles = loop.setting
        assert loop.counter is not None and isinstance(first_symbol, int)
        used = {symbol for value in outputs for extent in value.shape for symbol in sizes.symbols(extent)}
        own = tuple(sorted((s for s in used if s.index >= first_symbol), key=lambda symbol: symbol.index))
        if surely_runs:  # otherwise, work moved before the loop could fail a run that never needed it
            before, nodes = _split_invariant(nodes, loop.state, {loop.counter, *own})
            m.graph.nodes += before
        op = ops.Loop(loop.counter, turns, bool(conditional), bool(surely_runs), own, bool(settles))
        node = _enclosed(op, nodes, loop.state, m.operands, m.graph.layers)
        node.inputs, node.outputs = [*loop.start, *node.inputs], outputs
        m.graph.nodes.append(node)
        return outputs

    def _if_begin(self, m: Marker) -> list[Value]:
        self.open.append(_Open(len(m.graph.nodes)))
        return []

    def _if_arm(self, m: Marker) -> list[Value]:
        arm = _enclosed(ops.Arm(), self._take_nodes(m), [], m.operands, m.graph.layers)
        arm.outputs = [Value(value.shape, value.dtype) for value in m.operands]
        self.open[-1].arms.append(arm)
        return []

    def _if_end(self, m: Marker) -> list[Value]:
        arms, outputs = self.open.pop().arms, m.new_results()
        pairs = zip(outputs, arms[0].outputs, strict=True)
        new = [n for ours, theirs in pairs for n, old in zip(ours.shape, theirs.shape, strict=True) if n != old]
        op = ops.If(tuple(symbol for extent in new for symbol in sizes.symbols(extent)))
        node = _enclosed(op, arms, [], [value for arm in arms for value in arm.outputs], m.graph.layers)
        node.inputs, node.outputs = [*m.operands, *node.inputs], outputs
        m.graph.nodes.append(node)
        return outputs
