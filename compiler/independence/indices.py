"""Shows that a computed index stays within its own row, as in `mask[arange(rows)[:, None], arange(length)]`.

The index is followed back through integer arithmetic, as a polynomial over the row's number and unknowns. An unknown is
a coordinate within the row, or an element of a tensor that is claimed to depend on that row alone. A comparison that
the ranges do not settle is tried both ways, each as a case of its own.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from compiler.independence.claims import Batch, ByRow, Claim, Premise, UnprovedError, require
from compiler.independence.ranges import Ranges, split_linear
from compiler.ir import ops, sizes
from compiler.ir.formula import Formula
from compiler.ir.graph import Node, Value
from compiler.ir.sizes import Shape, Size

MAX_CASES = 256
MAX_DEPTH = 48  # of nodes followed back from the index
_ARITHMETIC = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}
_MARGINS = {  # a comparison holds where this is not negative
    "less": lambda a, b: b - a - 1,
    "less_equal": lambda a, b: b - a,
    "greater": lambda a, b: a - b - 1,
    "greater_equal": lambda a, b: a - b,
}


@dataclass(frozen=True)
class Index:
    formula: Formula
    extent: Size  # of the axis that it indexes
    checked: bool  # the run fails where it is out of range


def own_row_premises(
    batch: Batch, producers: Mapping[Value, Node], index: Index, shape: Shape, claim: ByRow
) -> tuple[list[Premise], list[Size]]:
    """What must hold for each row's index to fall in that row's part of the axis, at a place that only it decides.

    Returns claims about tensors, and the sizes that the index uses. Raises UnprovedError.
    """
    premises: list[Premise] = []
    extents: list[Size] = []
    pending: list[list[bool]] = [[]]
    for _ in range(MAX_CASES):
        given = pending.pop()
        case = _Case(batch, producers, given)
        case.check(index, shape, claim)
        premises += case.premises
        extents += case.extents
        pending += [[*case.choices[:number], False] for number in range(len(given), len(case.choices))]
        if not pending:
            return premises, extents
    raise UnprovedError


class _Case:
    """One path through the index's comparisons. Those left open take the given outcomes in turn, and then are true."""

    def __init__(self, batch: Batch, producers: Mapping[Value, Node], given: list[bool]) -> None:
        self.batch, self.producers = batch, producers
        self.choices = list(given)
        self.premises: list[Premise] = []
        self.extents: list[Size] = []
        self._ranges = Ranges()
        self._row = self._ranges.add(0, batch.rows - 1)
        (self._row_symbol,) = sizes.symbols(self._row)
        self._assumed: dict[Size, bool] = {}
        self._elements: dict[tuple[Value, Shape], Size] = {}
        self._depth = 0

    def check(self, index: Index, shape: Shape, claim: ByRow) -> None:
        extent = self.batch.size(index.extent)
        inner = self.batch.inner((extent,), ByRow(0))
        number = self._evaluate(index.formula, self._any_position(shape, claim))
        if not (index.checked and self._ranges.never_negative(number - extent)):
            self._require_own_part(number, inner)

    def _is_local(self, number: Size) -> bool:
        """Whether it depends on neither the row's number nor the number of rows."""
        return self._row_symbol not in sizes.symbols(number) and not self.batch.decides([number])

    def _require_own_part(self, number: Size, inner: Size) -> None:
        factor, rest = split_linear(number, self._row_symbol)
        require(factor == inner and self._is_local(rest) and self._ranges.within(rest, inner))

    def _any_position(self, shape: Shape, claim: Claim) -> Shape:
        """Stands for every element of a tensor that belongs to this row."""
        self.extents += shape
        shape = self.batch.shape(shape)
        if claim is None:
            require(not self.batch.decides(shape))
            return tuple(self._ranges.add(0, extent - 1) for extent in shape)
        require(claim.outer == 1)
        inner = self.batch.inner(shape, claim)
        return tuple(
            self._row * inner + self._ranges.add(0, inner - 1)
            if axis == claim.axis
            else self._ranges.add(0, extent - 1)
            for axis, extent in enumerate(shape)
        )

    def _claim_at(self, shape: Shape, position: Shape) -> Claim:
        """The claim under which the element at that position depends on this row alone."""
        axes = [axis for axis, number in enumerate(position) if not self._is_local(number)]
        if not axes:
            return None
        require(len(axes) == 1)
        self._require_own_part(position[axes[0]], self.batch.inner(shape, ByRow(axes[0])))
        return ByRow(axes[0])

    def _holds(self, margin: Size) -> bool:
        """Whether the margin is at least 0."""
        if margin in self._assumed:
            return self._assumed[margin]
        if self._ranges.never_negative(margin):
            return True
        if self._ranges.never_negative(-margin - 1):
            return False
        require(self._is_local(margin))
        if len(self._assumed) == len(self.choices):
            self.choices.append(True)
        outcome = self.choices[len(self._assumed)]
        self._assumed[margin] = outcome
        self._ranges.assume_not_negative(margin if outcome else -margin - 1)
        return outcome

    def _evaluate(self, part: Formula, position: Shape) -> Size:
        """A flag is 0 or 1."""
        require(not part.dtype.startswith(("float", "bfloat")))
        match part.op:
            case "const":
                return int(part.value)
            case "read":
                return self._element(part.value, _broadcast_position(part.value.shape, position))
            case "where":
                chosen = part.args[1] if self._is_true(self._evaluate(part.args[0], position)) else part.args[2]
                return self._evaluate(chosen, position)
            case "size":
                self.extents.append(part.value)
                return self._unless_it_wraps(self.batch.size(part.value), part.dtype)
            case "axis":
                return position[part.value]
        return self._apply(part, [self._evaluate(arg, position) for arg in part.args])

    def _apply(self, part: Formula, args: list[Size]) -> Size:
        match part.op:
            case "fetch" | "lookup":
                self.extents += part.value.shape
                require(all(map(self._ranges.within, args, self.batch.shape(part.value.shape))))
                return self._element(part.value, tuple(args))
            case "cast" if part.dtype == "bool":
                return int(self._is_true(args[0]))
            case "cast":
                return self._unless_it_wraps(args[0], part.dtype)
            case "add" | "subtract" | "multiply":
                return self._unless_it_wraps(_ARITHMETIC[part.op](*args), part.dtype)
            case "less" | "less_equal" | "greater" | "greater_equal":
                return int(self._holds(_MARGINS[part.op](*args)))
            case "logical_and":
                return int(all(map(self._is_true, args)))
            case "logical_or":
                return int(any(map(self._is_true, args)))
            case "logical_not":
                return int(not self._is_true(args[0]))
        raise UnprovedError

    def _is_true(self, number: Size) -> bool:
        return self._holds(number - 1) or self._holds(-number - 1)

    def _unless_it_wraps(self, number: Size, dtype: str) -> Size:
        require(dtype in ("int32", "int64") and self._ranges.fits(number, dtype))
        return number

    def _element(self, value: Value, position: Shape) -> Size:
        if (value, position) not in self._elements:
            self._depth += 1
            try:
                number = self._computed(value, position)
            except UnprovedError:
                number = self._unknown(value, position)
            finally:
                self._depth -= 1
            self._elements[value, position] = number
        return self._elements[value, position]

    def _unknown(self, value: Value, position: Shape) -> Size:
        self.premises.append((value, self._claim_at(value.shape, position)))
        if value.dtype == "bool":
            return self._ranges.add(0, 1)
        limits: Any = np.iinfo(value.dtype)
        return self._ranges.add(int(limits.min), int(limits.max))

    def _computed(self, value: Value, position: Shape) -> Size:
        if value.is_constant:
            return self._constant(value.data, position)
        node = self.producers.get(value)
        if node is None or self._depth > MAX_DEPTH:
            raise UnprovedError
        match node.op:
            case ops.Map() if node.formula and isinstance(self.batch.rows, int) and not node.operands():
                return self._row_by_row(node.formula, position, self.batch.rows)
            case ops.Map() if node.formula:
                return self._evaluate(node.formula, position)
            case ops.Broadcast():
                return self._element(node.inputs[0], _broadcast_position(node.inputs[0].shape, position))
            case ops.Reshape():
                return self._element(node.inputs[0], self._before_reshape(node.inputs[0].shape, value.shape, position))
            case ops.Transpose(order=order):
                return self._element(node.inputs[0], tuple(position[order.index(axis)] for axis in range(len(order))))
            case ops.Slice(starts=starts, steps=steps):
                self.extents += starts
                triples = zip(self.batch.shape(starts), steps, position, strict=True)
                return self._element(node.inputs[0], tuple(start + step * at for start, step, at in triples))
            case ops.Concat(axis=axis):
                return self._concatenated(node.inputs, axis, position)
        raise UnprovedError

    def _row_by_row(self, formula: Formula, position: Shape, rows: int) -> Size:
        """A table of sizes, such as [0, length, 2 * length], is imported as choices on the position."""
        linear = [split_linear(at, self._row_symbol) for at in position]
        numbers = [self._evaluate(formula, tuple(a * row + b for a, b in linear)) for row in range(rows)]
        step = numbers[1] - numbers[0]
        require(all(number == numbers[0] + step * row for row, number in enumerate(numbers)))
        return numbers[0] + step * self._row

    def _concatenated(self, parts: list[Value], axis: int, position: Shape) -> Size:
        at = position[axis]
        for part in parts:
            self.extents.append(part.shape[axis])
            extent = self.batch.size(part.shape[axis])
            if self._ranges.within(at, extent):
                return self._element(part, (*position[:axis], at, *position[axis + 1 :]))
            at = at - extent
        raise UnprovedError

    def _before_reshape(self, source: Shape, result: Shape, position: Shape) -> Shape:
        if [extent for extent in source if extent != 1] == [extent for extent in result if extent != 1]:
            kept = iter(at for at, extent in zip(position, result, strict=True) if extent != 1)
            return tuple(0 if extent == 1 else next(kept) for extent in source)
        self.extents += result
        claim = self._claim_at(result, position)
        return self._any_position(source, claim and self.batch.before_reshape(source, result, claim))

    def _constant(self, data: np.ndarray, position: Shape) -> Size:
        """Where the batch is fixed, the arithmetic on the row's number may have been done while importing."""
        require(data.size)
        data = data[tuple(_known_part(at, extent) for at, extent in zip(position, data.shape, strict=True))]
        claim = self._claim_at(data.shape, position)
        if claim is None:
            return self._ranges.add(int(data.min()), int(data.max()))
        rows = self.batch.split(data, claim).astype(object)
        steps = set(np.diff(rows, axis=0).ravel())
        require(len(steps) == 1)
        return self._row * int(steps.pop()) + self._ranges.add(int(rows[0].min()), int(rows[0].max()))


def _known_part(at: Size, extent: int) -> slice:
    return slice(at, at + 1) if isinstance(at, int) and 0 <= at < extent else slice(None)


def _broadcast_position(shape: Shape, position: Shape) -> Shape:
    aligned = position[len(position) - len(shape) :]
    return tuple(0 if extent == 1 else at for extent, at in zip(shape, aligned, strict=True))
