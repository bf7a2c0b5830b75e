"""Multiplies a quantised model's bytes as integers, on the CPU's dot-product instructions. Runs after fusion.

    x = (q - zero) * scale;  y = Conv(x, steps * unit)
        ->    y = Conv(q, steps) then (result - zero * sum(steps)) * scale * unit

The int32 products of dynamic quantisation are the same with no scale, and with a zero found at run time. A product
whose weights are not integers with a scale for each output, or whose channels suit no instruction, is left as it is.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from compiler.ir import formula as f
from compiler.ir import ops
from compiler.ir.formula import Formula
from compiler.ir.graph import Graph, Node, Value
from compiler.ir.narrow import NarrowWeights
from compiler.ir.packing import pack_words
from compiler.passes.choose_winograd import MAX_STEP, MAX_TOTAL, best_side
from compiler.passes.fuse_formulas import reads_only_in_place
from compiler.passes.narrow_products import fills_words, is_dense_product
from compiler.passes.simplify_requantising import is_exact_cast
from compiler.targets import Cpu
from compiler.targets.instructions import DotProduct


@dataclass(frozen=True)
class _Quantised:
    stored: Formula  # bytes
    zero: Formula  # an int32 that is the same for every element
    scale: float | None  # None where the product is of int32

    def shift(self, instruction: DotProduct) -> Formula:
        """What is added to the bytes to make the product's operand."""
        if instruction.data == "int16":
            return _plus(f.const(0, "int32"), self.zero, -1)
        return f.const(int(np.iinfo(instruction.data).min) - int(np.iinfo(self.stored.dtype).min), "int32")

    def new_zero(self, instruction: DotProduct) -> Formula:
        return f.const(0, "int32") if instruction.data == "int16" else _plus(self.zero, self.shift(instruction))


def _plus(x: Formula, y: Formula, sign: int = 1) -> Formula:
    if y.op == "const" and (y.value == 0 or x.op == "const"):
        return f.const(x.value + sign * y.value, x.dtype) if y.value else x
    y = f.const(y.value, x.dtype) if y.op == "const" else f.cast(y, x.dtype)
    return x + y if sign > 0 else x - y


def _bytes_of(formula: Formula) -> Formula | None:
    return formula.args[0] if formula.op == "cast" and formula.args[0].dtype in ("int8", "uint8") else None


def _is_uniform(formula: Formula) -> bool:
    return formula.is_pointwise() and all(set(value.shape) <= {1} for value in formula.tensors())


def _holds(instruction: DotProduct, steps: np.ndarray) -> bool:
    limits = np.iinfo(instruction.weights)
    if steps.min() < limits.min or steps.max() > limits.max:
        return False
    return not instruction.largest_pair or np.abs(steps[:, ::2] + steps[:, 1::2]).max() <= instruction.largest_pair


def _steps_and_units(node: Node) -> tuple[np.ndarray, np.ndarray] | None:
    """The weights as int16 steps, [outputs, channels, ...], and the size of each output's step."""
    weights = node.inputs[1].content
    if not isinstance(weights, NarrowWeights) or weights.stored.dtype.kind not in "iu":
        return None
    if isinstance(node.op, ops.MatMul):
        weights = weights.transpose((1, 0))
    if not weights.varies_only_along(0) or (weights.group > 1 and weights.group_axis == 0):
        return None
    steps = weights.centred("int32")
    units = np.ones(1) if weights.scale is None else weights.scale.ravel().astype(np.float64)
    if np.abs(steps).max() > MAX_STEP or not np.isfinite(units).all():
        return None
    return steps.astype(np.int16), np.broadcast_to(units, len(steps))


class _Rewriter:
    def __init__(self, graph: Graph, cpu: Cpu) -> None:
        self.graph, self.producers, self.cpu = graph, graph.producers(), cpu
        self.instructions = cpu.dot_products_of("int32")
        self.found: dict[Value, _Quantised | None] = {}
        self.narrowed: dict[Value, tuple[DotProduct, Value]] = {}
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

    def _narrow(self, value: Value, x: _Quantised, instruction: DotProduct) -> Value:
        """The value as an operand. Its maker now stores that, and the old value is worked out from it."""
        if value in self.narrowed:
            return self.narrowed[value][1]
        node, narrow = self.producers[value], Value(value.shape, instruction.data)
        if isinstance(node.op, ops.Transpose | ops.Reshape):
            new = Node(node.op, [self._narrow(node.inputs[0], x, instruction)], [narrow], node.layers)
        else:
            steps = x.stored.args[0] if is_exact_cast(x.stored) else f.cast(x.stored, "int32")
            node.formula, node.outputs = f.cast(_plus(steps, x.shift(instruction)), instruction.data), [narrow]
            steps = _plus(f.cast(narrow.read(), value.dtype), x.new_zero(instruction), -1)
            self.restored[value] = steps * x.scale if x.scale else steps
            new = Node(ops.Map(), [], [value], node.layers, self.restored[value])
        self.following[node] = [new]
        self.narrowed[value] = instruction, narrow
        return narrow

    def _instruction(self, node: Node, origin: Value, x: _Quantised, steps: np.ndarray) -> DotProduct | None:
        choices = [self.narrowed[origin][0]] if origin in self.narrowed else self.instructions
        if x.zero.op != "const" and isinstance(node.op, ops.Conv):  # its padding has to be known
            choices = [instruction for instruction in choices if instruction.data == "int16"]
        if choices[1:] and choices[0].largest_pair and choices[1].data == "int16":
            # Winograd's points need 16 bits, and may be worth the slower instruction
            slowdown = choices[1].cycles_per_product / choices[0].cycles_per_product
            choices = choices[1:] if best_side(node, steps, self.cpu, slowdown) else choices
        fitting = (
            instruction for instruction in choices if fills_words(node, instruction) and _holds(instruction, steps)
        )
        largest = int(np.abs(steps).reshape(len(steps), -1).sum(axis=1, dtype=np.int64).max()) * MAX_STEP
        return next(fitting, None) if largest <= MAX_TOTAL else None

    def rewrite(self, node: Node) -> None:
        if not is_dense_product(node) or not (x := self._quantised(origin := self._origin(node.inputs[0]))):
            return
        grid = _steps_and_units(node)
        if not grid or not (instruction := self._instruction(node, origin, x, grid[0])):
            return
        (steps, units), zero = grid, x.new_zero(instruction)

        def per_output(values: np.ndarray, dtype: str) -> Formula:
            return Value.constant(values.astype(dtype).reshape(-1, *[1] * (steps.ndim - 2))).read()

        total, sums = f.result("int32"), steps.reshape(len(steps), -1).sum(axis=1, dtype=np.int64)
        if zero.op != "const":
            total -= per_output(sums, "int32") * zero
        elif zero.value:
            total -= per_output(sums * zero.value, "int32")
        total = f.cast(total, "float32") * per_output(units * x.scale, "float32") if x.scale else total
        node.formula = (node.formula or f.result(total.dtype)).substitute(f.result(total.dtype), total)
        stored = steps.astype(instruction.weights)
        if isinstance(node.op, ops.Conv):
            padding = pack_words(np.full(instruction.count, zero.value, instruction.data), 0).item()
            node.op = replace(node.op, instruction=instruction, padding=padding)
        else:
            node.op, stored = ops.MatMul(instruction), stored.T
        node.inputs = [self._narrow(node.inputs[0], x, instruction), Value.constant(stored)]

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
