"""Multiplies a quantised model's bytes as integers, on the CPU's dot-product instructions. Runs after fusion.

    x = (q - zero) * scale;  y = Conv(x, steps * unit)
        ->    y = Conv(q, steps) then (result - zero * sum(steps)) * scale * unit

The int32 products of dynamic quantisation are the same with no scale, and with a zero found at run time. A product
whose weights are not integers with a scale for each output, or whose channels suit no instruction, is left as it is.
Rounded values that pass between other layers are stored as bytes too.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from compiler.ir import formula as f
from compiler.ir import ops
from compiler.ir.formula import Formula
from compiler.ir.graph import Graph, Node, Value
from compiler.ir.narrow import NarrowWeights
from compiler.passes.choose_winograd import MAX_STEP, MAX_TOTAL, best_side
from compiler.passes.fuse_formulas import reads_only_in_place
from compiler.passes.narrow_products import fills_words, is_dense_product
from compiler.passes.quantised_values import Quantised, QuantisedValues
from compiler.targets import Cpu
from compiler.targets.instructions import DotProduct, Form


def _holds(instruction: DotProduct, steps: np.ndarray) -> bool:
    limits = np.iinfo(instruction.weights)
    if steps.min() < limits.min + (instruction.form is Form.PAIRS) or steps.max() > limits.max:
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


def _scales_whole_sums(node: Node, x: Quantised) -> bool:
    """Whether the scale that was found at run time is the same for all the terms of a sum."""
    is_conv = isinstance(node.op, ops.Conv)
    shapes = [value.shape for value in (x.row_scale, x.row_offset) if value]
    if any(len(shape) != len(node.output.shape) for shape in shapes) or (is_conv and x.row_offset):
        return False
    return all(set(shape[1:] if is_conv else shape[-1:]) == {1} for shape in shapes)


def _rescale(node: Node, x: Quantised, steps: np.ndarray, units: np.ndarray, zero: Formula) -> None:
    """Starts the epilogue with what turns the sum of the steps' products into the old result."""

    def per_output(values: np.ndarray, dtype: str) -> Formula:
        return Value.constant(values.astype(dtype).reshape(-1, *[1] * (steps.ndim - 2))).read()

    total = f.result("int32")
    sums = steps.reshape(len(steps), -1).sum(axis=1, dtype=np.int64)
    if zero.op != "const":
        total -= per_output(sums, "int32") * zero
    elif zero.value:
        total -= per_output(sums * zero.value, "int32")
    if x.scale:
        total = f.cast(total, "float32") * per_output(units * x.scale, "float32")
    if x.row_scale:
        total = total * x.row_scale.read()
    if x.row_offset:
        total = total + per_output(sums * units, "float32") * x.row_offset.read()
    node.formula = (node.formula or f.result(total.dtype)).substitute(f.result(total.dtype), total)


class _Rewriter:
    def __init__(self, graph: Graph, cpu: Cpu) -> None:
        self.cpu = cpu
        self.instructions = cpu.dot_products_of("int32")
        self.values = QuantisedValues(graph)
        self.users = graph.users()

    def _instruction(self, node: Node, x: Quantised, steps: np.ndarray) -> DotProduct | None:
        settled = self.values.type_of(node.inputs[0])
        pads_with_unknown = x.zero.op != "const" and isinstance(node.op, ops.Conv)
        needs_16_bits = pads_with_unknown or x.stored.dtype == "int16"
        choices = [
            it
            for it in self.instructions
            if settled in (None, it.data) and (it.data == "int16" or not needs_16_bits) and fills_words(node, it)
        ]
        if choices[1:] and choices[0].largest_pair and choices[1].data == "int16":
            # Winograd's points need 16 bits, and may be worth the slower instruction
            slowdown = choices[1].cycles_per_product / choices[0].cycles_per_product
            choices = choices[1:] if best_side(node, steps, self.cpu, slowdown) else choices
        largest = int(np.abs(steps).reshape(len(steps), -1).sum(axis=1, dtype=np.int64).max()) * x.largest
        return next((it for it in choices if _holds(it, steps)), None) if largest <= MAX_TOTAL else None

    def _operands(self, node: Node) -> tuple[Quantised, np.ndarray, np.ndarray] | None:
        x = self.values.find(node.inputs[0])
        # Convolutions take the steps to be bytes, when they bound Winograd's points.
        if not x or not _scales_whole_sums(node, x) or (isinstance(node.op, ops.Conv) and x.stored.dtype == "int16"):
            return None
        grid = _steps_and_units(node)
        return (x, *grid) if grid else None

    def rewrite_dense(self, node: Node) -> None:
        found = self._operands(node)
        if not found or not (instruction := self._instruction(node, *found[:2])):
            return
        x, steps, units = found
        zero = x.new_zero(instruction.data)
        _rescale(node, x, steps, units, zero)
        stored = steps.astype(instruction.weights)
        if isinstance(node.op, ops.Conv):
            padding = np.full(instruction.count, zero.value, instruction.data).view("<i4").item()
            node.op = replace(node.op, instruction=instruction, padding=padding)
        else:
            node.op, stored = ops.MatMul(instruction), stored.T
        node.inputs = [self.values.narrow(node.inputs[0], x, instruction.data), Value.constant(stored)]

    def _bytes_for(self, value: Value, x: Quantised) -> Value:
        """For a reader that takes steps of any type."""
        return self.values.narrow(value, x, self.values.type_of(value) or x.stored.dtype)

    def rewrite_depthwise(self, node: Node) -> None:
        """Its kernel takes the zero point off each value as it is read."""
        found = self._operands(node)
        if not found or found[0].zero.op != "const" or found[1][0].size * MAX_STEP**2 > MAX_TOTAL:
            return
        assert isinstance(node.op, ops.Conv)
        x, steps, units = found
        _rescale(node, x, steps, units, f.const(0, "int32"))
        data = self._bytes_for(node.inputs[0], x)
        node.inputs = [data, Value.constant(steps.astype(np.int8) if np.abs(steps).max() < 128 else steps)]
        instruction = self.cpu.best_for("int16") or self.instructions[-1]
        node.op = replace(node.op, instruction=instruction, padding=x.new_zero(data.dtype).value)

    def rewrite_pool(self, node: Node) -> None:
        """The largest step stands for the largest value."""
        x = self.values.find(node.inputs[0])
        if x and x.scale and not x.row_scale:
            node.inputs = [self._bytes_for(node.inputs[0], x)]
            largest = x.restored(f.result(node.inputs[0].dtype), "float32")
            node.formula = (node.formula or f.result("float32")).substitute(f.result("float32"), largest)

    def store_as_bytes(self, value: Value) -> None:
        """Where only formulas read a rounded value, such as a residual."""
        x = self.values.find(value)
        if x and x.scale and all(user and _only_reads(user, value) for user in self.users[value]):
            self._bytes_for(value, x)


def _only_reads(node: Node, value: Value) -> bool:
    formulas = filter(None, (node.formula, node.term))
    return value not in node.inputs and all(reads_only_in_place(formula, value) for formula in formulas)


def integer_products(graph: Graph, cpu: Cpu) -> None:
    """Dense products go first, since their instructions decide the type in which a value is stored."""
    rewriter = _Rewriter(graph, cpu)
    if not rewriter.instructions:
        return
    for node in filter(is_dense_product, graph.nodes):
        rewriter.rewrite_dense(node)
    for node in graph.nodes:
        if node.is_depthwise() and node.inputs[1].is_constant and 0 not in node.inputs[1].shape:
            rewriter.rewrite_depthwise(node)
        elif isinstance(node.op, ops.Pool) and not node.op.average:
            rewriter.rewrite_pool(node)
    for node in graph.nodes:
        if isinstance(node.op, ops.Conv | ops.MatMul):
            rewriter.store_as_bytes(node.output)
    rewriter.values.finish()
