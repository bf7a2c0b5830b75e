"""The rules that turn a claim about a node's result into claims about what the node reads."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress

from compiler.artifact.row_axis import declared_axis
from compiler.independence.claims import Batch, ByRow, Claim, Premise, UnprovedError, broadcast_from, require
from compiler.independence.indices import Index, own_row_premises
from compiler.ir import ops, sizes
from compiler.ir.formula import Formula
from compiler.ir.graph import Graph, Node, Value
from compiler.ir.sizes import Shape, Size, Symbol


def find_obstacle(graph: Graph) -> str | None:
    """None if the rows are proved independent. Otherwise a sentence that says where the proof stopped.

    It takes the graph as imported, before any pass.
    """
    signature = graph.signature({})
    axis = declared_axis(signature["Inputs"], signature["Outputs"])
    if axis is None:
        return "The inputs and outputs do not all have the batch as their first dimension, and only there."
    if axis.size == 1:
        return None
    proof = _Proof(graph)
    try:
        proof.run()
    except UnprovedError:
        return f"{proof.culprit()} may depend on other rows, on a row's position, or on the size of the batch."
    return None


class _Proof:
    """Each claim is examined once. One that is met again, as a loop's state is, holds by induction on the turns."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.batch = Batch(graph)
        self.inputs = set(graph.inputs.values())
        self.producers = {value: node for node in graph.walk() for value in node.outputs}
        self.setters = {symbol: node for node in graph.walk() for symbol in node.symbols_set()}
        self.loops = {slot: node for node in graph.walk() if node.body for slot in node.body.inputs.values()}
        self.from_inputs = self._from_inputs()
        self.examined_symbols: set[Symbol] = set()
        self.suspect: Node | None = None

    def _from_inputs(self) -> set[Value]:
        """The values that may hold an input's data. This only chooses between rules, each of which is sound alone."""
        found = {*self.inputs, *self.loops}
        for node in self.graph.walk():
            if found.intersection(node.operands()):
                found.update(node.outputs)
        return found

    def run(self) -> None:
        pending: list[tuple[Premise, Node | None]] = [((value, ByRow(0)), None) for _, value in self.graph.outputs]
        examined: set[Premise] = set()
        while pending:
            premise, self.suspect = pending.pop()
            if premise not in examined:
                examined.add(premise)
                premises = list(self._premises(*premise))
                pending += [(each, self.suspect) for each in premises]

    def culprit(self) -> str:
        if self.suspect is None or not self.suspect.layers:
            return "An output"
        layer = self.suspect.layers[0]
        kind = self.graph.operators.get(layer)
        return f"Layer {layer!r} ({kind})" if kind else f"Layer {layer!r}"

    def _blame(self, node: Node, claim: Claim) -> None:
        """A reduction that should be common to all rows is a likelier culprit than whatever feeds it."""
        if claim is not None or not (self.suspect and isinstance(self.suspect.op, ops.Reduce)):
            self.suspect = node

    def _premises(self, value: Value, claim: Claim) -> Iterator[Premise]:
        node = self.producers.get(value)
        if node and isinstance(node.op, ops.Fail):  # it gives no result
            return
        yield from self._shape(value.shape, claim)
        if value in self.inputs:
            require(claim == ByRow(0))
        elif value.is_constant:
            require(claim is None or len({row.tobytes() for row in self.batch.split(value.data, claim)}) == 1)
        elif value in self.loops:
            self._blame(self.loops[value], claim)
            yield from ((source, claim) for source in _state_sources(self.loops[value], value))
        elif node:
            self._blame(node, claim)
            yield from self._node(node, value, claim)
        else:
            raise UnprovedError

    def _shape(self, shape: Shape, claim: Claim) -> Iterator[Premise]:
        if claim is None:
            yield from self._common_sizes(shape)
        else:
            self.batch.inner(shape, claim)
            yield from self._sizes_set_by_nodes([*shape, claim.outer])

    def _common_sizes(self, extents: Iterable[Size]) -> Iterator[Premise]:
        extents = list(extents)
        require(not self.batch.decides(extents))
        yield from self._sizes_set_by_nodes(extents)

    def _sizes_set_by_nodes(self, extents: Iterable[Size]) -> Iterator[Premise]:
        """A size that is set during the run applies to the whole batch, so no row may have a say in it."""
        used = {symbol for extent in extents for symbol in sizes.symbols(extent)}
        for symbol in sorted(used.intersection(self.setters), key=lambda symbol: symbol.index):
            if symbol in self.examined_symbols:
                continue
            self.examined_symbols.add(symbol)
            node = self.setters[symbol]
            yield from self._control(node, for_size=True)
            for value in node.outputs:
                for axis, extent in enumerate(value.shape):
                    if symbol in sizes.symbols(extent):
                        yield from self._common_sizes(_source_extents(node, value, axis))

    def _control(self, node: Node, for_size: bool = False) -> Iterator[Premise]:
        """What decides a size, a branch or the number of turns."""
        if isinstance(node.op, ops.Loop):
            assert node.body is not None
            yield from self._common_sizes([node.op.turns])
            if node.op.conditional and (for_size or not node.op.settles):
                yield next(iter(node.body.inputs.values())), None
        else:
            yield node.inputs[0], None

    def _node(self, node: Node, value: Value, claim: Claim) -> Iterator[Premise]:
        require(node.formula is None or isinstance(node.op, ops.Map))
        number = node.outputs.index(value)
        match node.op:
            case ops.Loop():
                yield from self._control(node)
                yield _turn_premise(node, number, claim)
            case ops.If() if node.body:
                yield from self._control(node)
                yield from ((arm.outputs[number], claim) for arm in node.body.nodes)
            case ops.Arm() if node.body:
                yield node.body.outputs[number][1], claim
            case _ if claim is None:
                yield from self._common_sizes(_settings(node))
                yield from ((operand, None) for operand in node.operands())
            case ops.Map() if node.formula:
                yield from self._formula(node.formula, value.shape, claim)
            case ops.Reduce(extents=extents) if node.term:
                yield from self._shape(extents, claim)
                yield from self._formula(node.term, extents, claim)
            case ops.Reshape() | ops.Broadcast() | ops.Transpose() | ops.Slice() | ops.Concat():
                yield from self._rearranged(node, claim)
            case _:
                yield from self._computed(node, claim)

    def _rearranged(self, node: Node, claim: ByRow) -> Iterator[Premise]:
        source, shape = node.inputs[0], node.output.shape
        inner = self.batch.inner(shape, claim)
        match node.op:
            case ops.Reshape():
                yield source, self.batch.before_reshape(source.shape, shape, claim)
            case ops.Broadcast():
                yield broadcast_from(source, len(shape), claim)
            case ops.Transpose(order=order):
                yield source, ByRow(order[claim.axis], claim.outer)
            case ops.Slice(starts=starts, steps=steps):  # along the rows' axis, it may take only whole batches
                require(steps[claim.axis] == 1)
                self.batch.with_inner(starts, claim.axis, inner)
                yield from self._shape(starts, ByRow(claim.axis))
                yield source, self.batch.with_inner(source.shape, claim.axis, inner)
            case ops.Concat(axis=axis) if axis == claim.axis:
                yield from ((part, self.batch.with_inner(part.shape, axis, inner)) for part in node.inputs)
            case _:
                yield from ((part, claim) for part in node.inputs)

    def _computed(self, node: Node, claim: ByRow) -> Iterator[Premise]:
        yield from self._common_sizes(_settings(node))
        rank = len(node.output.shape)
        match node.op:
            case ops.Conv() | ops.Pool() | ops.Trees() if claim.axis == 0:
                yield node.inputs[0], claim
                yield from ((weights, None) for weights in node.inputs[1:])
            case ops.Softmax(axis=axis) | ops.TopK(axis=axis) if claim.axis != axis % rank:
                yield node.inputs[0], claim
            case ops.Normalize() if claim.axis != rank - 1:
                yield node.inputs[0], claim
            case ops.Cumulative() if claim.axis != 1:
                yield node.inputs[0], claim
            case ops.MatMul():
                left, right = node.inputs
                yield broadcast_from(left, rank, None if claim.axis == rank - 1 else claim)
                yield broadcast_from(right, rank, None if claim.axis == rank - 2 else claim)
            case ops.Scatter():
                yield from self._scattered(node, claim)
            case _:
                raise UnprovedError

    def _scattered(self, node: Node, claim: ByRow) -> Iterator[Premise]:
        data, places, updates = node.inputs
        yield data, claim
        yield updates, claim
        if claim.axis == 1:
            yield places, None
        else:
            yield from self._shape(places.shape, claim)
            yield from self._own_row(Index(places.read(), data.shape[0], checked=True), places.shape, claim)

    def _formula(self, formula: Formula, shape: Shape, claim: ByRow) -> Iterator[Premise]:
        pending, seen = [formula], set()
        while pending:
            part = pending.pop()
            if part in seen:
                continue
            seen.add(part)
            args = list(part.args)
            if part.op == "axis":
                require(part.value != claim.axis)
            elif part.op == "size":
                yield from self._common_sizes([part.value])
            elif part.op == "read":
                yield broadcast_from(part.value, len(shape), claim)
            elif part.op in ("fetch", "lookup"):
                axis, premises = self._row_index(part, shape, claim)
                yield from premises
                args = [arg for other, arg in enumerate(args) if other != axis]
            pending += args

    def _row_index(self, fetch: Formula, shape: Shape, claim: ByRow) -> tuple[int | None, list[Premise]]:
        """Which of a fetch's indices keeps it within its own row, if any, and what that asks of the table."""
        table: Value = fetch.value
        for axis, index in enumerate(fetch.args):
            same_extent = self.batch.size(table.shape[axis]) == self.batch.size(shape[claim.axis])
            if same_extent and index.op == "axis" and index.value == claim.axis:
                return axis, [(table, ByRow(axis, claim.outer))]
        if table not in self.from_inputs and not self.batch.decides(table.shape):
            return None, [(table, None)]
        for axis, index in enumerate(fetch.args):
            with suppress(UnprovedError):
                premises = self._own_row(Index(index, table.shape[axis], fetch.op == "lookup"), shape, claim)
                return axis, [(table, ByRow(axis)), *premises]
        raise UnprovedError

    def _own_row(self, index: Index, shape: Shape, claim: ByRow) -> list[Premise]:
        premises, extents = own_row_premises(self.batch, self.producers, index, shape, claim)
        return [*premises, *self._sizes_set_by_nodes(extents)]


def _settings(node: Node) -> list[Size]:
    """The sizes that a node uses, beside its operands' and its results' shapes."""
    in_formulas = [part.value for part in node.formula_parts() if part.op == "size"]
    match node.op:
        case ops.Reduce(extents=more) | ops.Slice(starts=more):
            return [*in_formulas, *more]
        case ops.Conv(window=window) | ops.Pool(window=window):
            return [*in_formulas, *window.before]
    return in_formulas


def _state_sources(loop: Node, slot: Value) -> list[Value]:
    """The state's first value, and the one that each turn hands on."""
    assert loop.body is not None
    number = list(loop.body.inputs.values()).index(slot)
    return [loop.inputs[number], loop.body.outputs[number][1]]


def _turn_premise(loop: Node, number: int, claim: Claim) -> Premise:
    """What a claim about one of a loop's results asks of each turn."""
    assert loop.body is not None
    slots = list(loop.body.inputs.values())
    if number < len(slots):
        return slots[number], claim
    item = loop.body.outputs[number][1]
    if claim is None:
        return item, None
    require(claim.axis > 0)
    return item, ByRow(claim.axis - 1, claim.outer)


def _source_extents(node: Node, result: Value, axis: int) -> list[Size]:
    """Those from which a branch or a loop sets an extent of its result."""
    assert node.body is not None
    number = node.outputs.index(result)
    if isinstance(node.op, ops.If):
        return [arm.outputs[number].shape[axis] for arm in node.body.nodes]
    slots = list(node.body.inputs.values())
    if number < len(slots):
        return [source.shape[axis] for source in _state_sources(node, slots[number])]
    return [node.body.outputs[number][1].shape[axis - 1]] if axis else []
