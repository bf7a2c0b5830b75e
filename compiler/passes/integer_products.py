"""Multiplies a quantised model's bytes as integers, on the CPU's dot-product instructions. Runs after fusion.

    x = (q - zero) * scale;  y = Conv(x, steps * unit)
        ->    y = Conv(q, steps) then (result - zero * sum(steps)) * scale * unit

The int32 products of dynamic quantisation are the same with no scale, and with a zero found at run time. A product
whose weights lie on no grid, or whose channels suit no packing, is left as it is.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from compiler.ir import formula as f
from compiler.ir import ops
from compiler.ir.formula import Formula
from compiler.ir.graph import Graph, Node, Value
from compiler.ir.packing import Packing, pack, packings
from compiler.passes.choose_winograd import best_side
from compiler.passes.fuse_formulas import reads_only_in_place
from compiler.passes.narrow_products import fills_words, is_dense_product, weights_by_output
from compiler.passes.simplify_requantising import is_exact_cast
from compiler.passes.weight_grids import MAX_STEP, MAX_TOTAL, find_grid
from compiler.targets import Cpu

MAX_PAIR = 128  # times 255, it still fits 16 bits
WORDS_COST = 1.45  # over SMALL_BYTES, which cannot hold the points of Winograd's method
_BEST_FIRST = (Packing.MIXED_BYTES, Packing.SIGNED_BYTES, Packing.SMALL_BYTES, Packing.WORDS)


@dataclass(frozen=True)
class _Quantised:
    stored: Formula  # bytes
    zero: Formula  # an int32 that is the same for every element
    scale: float | None  # None where the product is of int32

    def shift(self, packing: Packing) -> Formula:
        """What is added to the bytes to make the product's operand."""
        if packing is Packing.WORDS:
            return _plus(f.const(0, "int32"), self.zero, -1)
        return f.const(int(np.iinfo(packing.data).min) - int(np.iinfo(self.stored.dtype).min), "int32")

    def new_zero(self, packing: Packing) -> Formula:
        return f.const(0, "int32") if packing is Packing.WORDS else _plus(self.zero, self.shift(packing))


def _plus(x: Formula, y: Formula, sign: int = 1) -> Formula:
    if y.op == "const" and (y.value == 0 or x.op == "const"):
        return f.const(x.value + sign * y.value, x.dtype) if y.value else x
    y = f.const(y.value, x.dtype) if y.op == "const" else f.cast(y, x.dtype)
    return x + y if sign > 0 else x - y


def _bytes_of(formula: Formula) -> Formula | None:
    return formula.args[0] if formula.op == "cast" and formula.args[0].dtype in ("int8", "uint8") else None


def _is_uniform(formula: Formula) -> bool:
    return formula.is_pointwise() and all(set(value.shape) <= {1} for value in formula.tensors())


def _holds(packing: Packing, steps: np.ndarray) -> bool:
    limits = np.iinfo(packing.weights)
    if steps.min() < limits.min or steps.max() > limits.max:
        return False
    return packing is not Packing.SMALL_BYTES or np.abs(steps[:, ::2] + steps[:, 1::2]).max() <= MAX_PAIR


class _Rewriter:
    def __init__(self, graph: Graph, cpu: Cpu) -> None:
        self.graph, self.producers, self.cpu = graph, graph.producers(), cpu
        self.packings = [packing for packing in _BEST_FIRST if packing in packings(cpu)]
        self.found: dict[Value, _Quantised | None] = {}
        self.narrowed: dict[Value, tuple[Packing, Value]] = {}
        self.following: dict[Node, list[Node]] = {}
        self.restored: dict[Value, Formula] = {}

    def _zero(self, zero: Formula, dtype: str) -> Formula | None:
        limits = np.iinfo(dtype)
        if zero.op == "const":
            return f.const(zero.value, "int32") if zero.value in range(limits.min, limits.max + 1) else None
        maker = self.producers.get(zero.value) if zero.op == "read" else None
        made = _bytes_of(maker.formula if maker and maker.formula else zero)
        of_bytes = made is not None and made.dtype == dtype and all(part.op != "result" for part in zero.parts())
        return f.cast(zero, "int32") if of_bytes and _is_uniform(zero) else None

    def _match(self, x: Formula) -> _Quantised | None:
        scale, zero = None, f.const(0, "int32")
        if x.dtype == "float32" and x.op == "multiply" and x.args[1].op == "const" and 1e-30 < x.args[1].value < 1e30:
            x, scale = x.args[0], x.args[1].value
        elif x.dtype != "int32":
            return None
        if x.op == "subtract":
            x, zero = x.args
        if (stored := _bytes_of(x)) is None or (checked := self._zero(zero, stored.dtype)) is None:
            return None
        return _Quantised(stored, checked, scale)

    def _origin(self, value: Value) -> Value:
        """What it is a view of."""
        while (node := self.producers.get(value)) and isinstance(node.op, ops.Transpose | ops.Reshape):
            value = node.inputs[0]
        return value

    def _quantised(self, value: Value) -> _Quantised | None:
        if value not in self.found:
            node = self.producers.get(value)
            self.found[value] = self._match(node.formula) if node and node.formula else None
        return self.found[value]

    def _narrow(self, value: Value, x: _Quantised, packing: Packing) -> Value:
        """The value as an operand. Its maker now stores that, and the old value is worked out from it."""
        if value in self.narrowed:
            return self.narrowed[value][1]
        node, narrow = self.producers[value], Value(value.shape, packing.data)
        if isinstance(node.op, ops.Transpose | ops.Reshape):
            new = Node(node.op, [self._narrow(node.inputs[0], x, packing)], [narrow], node.layers)
        else:
            steps = x.stored.args[0] if is_exact_cast(x.stored) else f.cast(x.stored, "int32")
            node.formula, node.outputs = f.cast(_plus(steps, x.shift(packing)), packing.data), [narrow]
            steps = _plus(f.cast(narrow.read(), value.dtype), x.new_zero(packing), -1)
            self.restored[value] = steps * x.scale if x.scale else steps
            new = Node(ops.Map(), [], [value], node.layers, self.restored[value])
        self.following[node] = [new]
        self.narrowed[value] = packing, narrow
        return narrow

    def _packing(self, node: Node, origin: Value, x: _Quantised, steps: np.ndarray) -> Packing | None:
        choices = [self.narrowed[origin][0]] if origin in self.narrowed else self.packings
        if x.zero.op != "const" and isinstance(node.op, ops.Conv):  # its padding has to be known
            choices = [packing for packing in choices if packing is Packing.WORDS]
        if choices[:1] == [Packing.SMALL_BYTES] and best_side(node, steps, self.cpu, WORDS_COST):
            choices = choices[1:] or choices
        fitting = (packing for packing in choices if fills_words(node, packing) and _holds(packing, steps))
        largest = int(np.abs(steps).reshape(len(steps), -1).sum(axis=1, dtype=np.int64).max()) * MAX_STEP
        return next(fitting, None) if largest <= MAX_TOTAL else None

    def rewrite(self, node: Node) -> None:
        if not is_dense_product(node) or not (x := self._quantised(origin := self._origin(node.inputs[0]))):
            return
        weights = weights_by_output(node)
        small = x.scale is None and weights.min() >= -MAX_STEP and weights.max() <= MAX_STEP
        grid = (weights.astype(np.int16), np.ones(1)) if small else find_grid(weights) if x.scale else None
        if not grid or not (packing := self._packing(node, origin, x, grid[0])):
            return
        (steps, units), zero = grid, x.new_zero(packing)

        def per_output(values: np.ndarray, dtype: str) -> Formula:
            return Value.constant(values.astype(dtype).reshape(-1, *[1] * (steps.ndim - 2))).read()

        total, sums = f.result("int32"), steps.reshape(len(steps), -1).sum(axis=1, dtype=np.int64)
        if zero.op != "const":
            total -= per_output(sums, "int32") * zero
        elif zero.value:
            total -= per_output(sums * zero.value, "int32")
        total = f.cast(total, "float32") * per_output(units * x.scale, "float32") if x.scale else total
        node.formula = (node.formula or f.result(total.dtype)).substitute(f.result(total.dtype), total)
        stored = steps.astype(packing.weights)
        if isinstance(node.op, ops.Conv):
            node.op = replace(
                node.op, packing=packing, padding=int(pack(np.full(packing.count, zero.value, packing.data), 0)[0])
            )
        else:
            node.op, stored = ops.MatMul(packing), stored.T
        node.inputs = [self._narrow(node.inputs[0], x, packing), Value.constant(stored)]

    def finish(self) -> None:
        """Formulas that read an old value work it out themselves, so it is seldom stored."""
        self.graph.nodes = [new for node in self.graph.nodes for new in (node, *self.following.get(node, ()))]
        for node in self.graph.nodes:
            for value in node.formula.tensors() if node.formula else ():
                if node.formula and value in self.restored and reads_only_in_place(node.formula, value):
                    node.formula = node.formula.substitute(value.read(), self.restored[value])


def integer_products(graph: Graph, cpu: Cpu) -> None:
    rewriter = _Rewriter(graph, cpu)
    for node in graph.nodes:
        rewriter.rewrite(node)
    rewriter.finish()
