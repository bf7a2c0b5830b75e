"""Lowers branches, loops, and sizes that come from data."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from compiler.errors import InputError
from compiler.ir import ops, sizes
from compiler.ir.graph import Graph, Node, Value
from compiler.ir.layout import Layout
from compiler.ir.sizes import Size, Symbol
from compiler.lowering.emitter import Emitter
from compiler.lowering.program import Block, Fail, If, Loop, ReadSize, Require, SetSize, View
from compiler.targets import Cpu, Device


class BlockEmitter(Emitter):
    """A check on the inputs' dimensions opens the program, unless it may never apply. Others stand where they arise."""

    def __init__(self, cpu: Cpu, graph: Graph, lower_nodes: Callable[[Emitter, Graph], None], device: Device) -> None:
        super().__init__(cpu, [] if device is Device.CPU else None)
        self.symbols, self.lower_nodes = list(graph.symbols), lower_nodes
        self._given = {symbol for value in graph.inputs.values() for n in value.shape for symbol in sizes.symbols(n)}
        self._surely_runs = True
        self._checked_here: dict[tuple[Size, Size, bool], Require] = {}

    def new_symbol(self) -> Symbol:
        self.symbols.append(Symbol(len(self.symbols), f"spare_{len(self.symbols)}", least=0))
        return self.symbols[-1]

    def from_data(self, extents: Sequence[Size]) -> bool:
        return any(sizes.symbols(extent) - self._given for extent in extents)

    def require(self, left: Size, right: Size, what: str, equal: bool = True) -> None:
        if self._surely_runs and not self.from_data([left, right]):
            super().require(left, right, what, equal)
        elif (key := (left, right, equal)) not in self.checks and key not in self._checked_here:
            super().require(left, right, what, equal)
            if check := self.checks.pop(key, None):
                self._checked_here[key] = check
                self.statements.append(check)

    def look_ahead(self, graph: Graph) -> None:
        """A part's place must not depend on a size that is read after the part is written."""
        nodes = [
            node
            for node in graph.nodes
            if not isinstance(node.op, ops.Concat) or not self.from_data([x.shape[node.op.axis] for x in node.inputs])
        ]
        super().look_ahead(Graph(graph.inputs, graph.outputs, graph.symbols, nodes))

    @contextmanager
    def block(self, surely_runs: bool) -> Iterator[Block]:
        outer = self.statements, self._surely_runs, self._checked_here, self.layers
        self.statements, self._checked_here = [], dict(self._checked_here)
        self._surely_runs &= surely_runs
        try:
            yield self.statements
        finally:
            self.statements, self._surely_runs, self._checked_here, self.layers = outer

    def lower_body(self, node: Node) -> list[View]:
        assert node.body is not None
        layers = self.layers
        self.lower_nodes(self, node.body)
        self.layers = layers
        return [self.view(value) for _, value in node.body.outputs]

    def set_sizes(self, own: Sequence[Symbol], values: Sequence[Value], sources: Sequence[View]) -> None:
        self.statements += [SetSize(*pair) for pair in _matched(own, values, sources).items()]


def _matched(own: Sequence[Symbol], values: Sequence[Value], sources: Sequence[View]) -> dict[Symbol, Size]:
    """For each of these symbols in the values' shapes, the extent that its source has there."""
    bare: dict[Size, Symbol] = {symbol.size: symbol for symbol in own}
    pairs = (zip(value.shape, source.shape, strict=True) for value, source in zip(values, sources, strict=True))
    return {bare[ours]: theirs for axes in pairs for ours, theirs in axes if ours in bare}


def lower_read_size(e: BlockEmitter, node: Node, op: ops.ReadSize) -> None:
    e.views[node.output] = e.view(node.inputs[0])
    e.statements.append(ReadSize(op.symbol, e.view(node.output)))


def lower_fail(e: BlockEmitter, node: Node, op: ops.Fail) -> None:
    raise InputError(op.reason)


def lower_if(e: BlockEmitter, node: Node, op: ops.If) -> None:
    assert node.body is not None
    homes, blocks, failures = [e.allocate(value.dtype, value.shape) for value in node.outputs], [], []
    for arm in node.body.nodes:
        with e.block(surely_runs=False) as block:
            try:
                results = e.lower_body(arm)
            except InputError as error:
                failures.append(error)
                block[:] = [Fail(f"the branch that layer '{node.layers[0]}' takes: {error.message.rstrip('.')}")]
            else:
                e.set_sizes(op.own, node.outputs, results)
                for result, home in zip(results, homes, strict=True):
                    e.copy(result, home)
        blocks.append(block)
    if len(failures) == len(blocks):
        raise failures[0]
    e.statements.append(If(e.view(node.inputs[0]), *blocks))
    e.views.update(zip(node.outputs, homes, strict=True))


class _Stack:
    """One of unknown size is alone in a region of the arena, which keeps its content as it grows."""

    def __init__(self, e: BlockEmitter, node: Node, op: ops.Loop, value: Value) -> None:
        self.e, self.turn, self.layer = e, op.counter.size, node.layers[0]
        self.free = {i: symbol for i, extent in enumerate(value.shape) for symbol in op.own if extent == symbol.size}
        self.filled = e.new_symbol() if self.free else None
        e.statements += [SetSize(symbol, 0) for symbol in (*self.free.values(), self.filled) if symbol]
        room = e.allocate(value.dtype, (self.filled.size, *value.shape[1:]) if self.filled else value.shape)
        self.view = room.with_layout(Layout.dense(value.dtype, value.shape))

    def add(self, item: View) -> None:
        e = self.e
        for axis, symbol in self.free.items():
            if axis:
                extent, later = item.shape[axis - 1], sizes.minimum(self.turn, 1)
                message = f"layer '{self.layer}': every turn must give a result of the same shape"
                e.statements += [Require(later * extent, later * symbol.size, True, message), SetSize(symbol, extent)]
        if self.filled:
            e.statements.append(SetSize(self.filled, self.turn + 1, keep=True))
        starts: list[Size] = [0] * len(item.shape)
        e.copy(item, self.view.slice((self.turn, *starts), (1, *item.shape)))

    def finish(self) -> None:
        if 0 in self.free:
            self.e.statements.append(SetSize(self.free[0], self.turn))


def _hand_on(e: BlockEmitter, op: ops.Loop, slots: list[Value], state: list[View], results: list[View]) -> None:
    """The state changes all at once, and a new size moves every buffer that depends on it.

    So a result is first set aside if it is a view of the old state, or under spare symbols if sizes change.
    """
    new = _matched(op.own, slots, results)
    spares = {symbol: e.new_symbol() for symbol in new}
    e.statements += [SetSize(spares[symbol], extent) for symbol, extent in new.items()]
    renamed: dict[Size, Size] = {symbol.size: spare.size for symbol, spare in spares.items()}
    old, following = {view.buffer for view in state}, []
    for home, result in zip(state, results, strict=True):
        if new or result.buffer in old:
            aside = e.allocate(home.layout.dtype, tuple(renamed.get(extent, extent) for extent in home.shape))
            e.copy(result, _as_shape(aside, result) if new else aside)
            result = aside
        following.append(result)
    e.statements += [SetSize(symbol, spare.size) for symbol, spare in spares.items()]
    for home, result in zip(state, following, strict=True):
        e.copy(result, _as_shape(home, result) if new else home)


def _as_shape(home: View, source: View) -> View:
    """For a home whose sizes have just been set from the source."""
    return home.with_layout(Layout.dense(home.layout.dtype, source.shape))


def lower_loop(e: BlockEmitter, node: Node, op: ops.Loop) -> None:
    assert node.body is not None
    slots = list(node.body.inputs.values())
    start = list(map(e.view, node.inputs[: len(slots)]))
    e.set_sizes(op.own, slots, start)
    state = [e.allocate(slot.dtype, slot.shape) for slot in slots]
    for source, home in zip(start, state, strict=True):
        e.copy(source, _as_shape(home, source))
    stacks = [_Stack(e, node, op, value) for value in node.outputs[len(slots) :]]
    e.views.update(zip(slots, state, strict=True))

    if op.turns != 0:
        with e.block(op.surely_runs) as body:
            results = e.lower_body(node)
            for stack, item in zip(stacks, results[len(slots) :], strict=True):
                stack.add(item)
            _hand_on(e, op, slots, state, results[: len(slots)])
        e.statements.append(Loop(op.counter, op.turns, state[0] if op.conditional else None, body))
        for stack in stacks:
            stack.finish()
    e.views.update(zip(node.outputs, [*state, *(stack.view for stack in stacks)], strict=True))
