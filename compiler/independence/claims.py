"""What the proof may claim of a tensor, and the arithmetic of sizes that contain the number of rows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from compiler.ir import ops, sizes
from compiler.ir.graph import Graph, Value
from compiler.ir.sizes import Shape, Size, Symbol


class UnprovedError(Exception):
    """No rule shows that a claim holds."""


@dataclass(frozen=True)
class ByRow:
    """The axis is [outer, rows, inner], flattened, and no other extent depends on the number of rows.

    Each element is a function of its own row's inputs and of its other coordinates. It is the same function for every
    row, and for every number of rows.
    """

    axis: int
    outer: Size = 1


# None claims that a tensor is common to all rows: it depends on no input's values, nor on the number of rows.
Claim: TypeAlias = ByRow | None
Premise: TypeAlias = tuple[Value, Claim]


def require(condition: object) -> None:
    if not condition:
        raise UnprovedError


def exact_quotient(dividend: Size, divisor: Size) -> Size | None:
    if divisor == 0:
        return None
    quotient = dividend // divisor
    return quotient if quotient * divisor == dividend else None


def _bare_symbol(extent: Size) -> Symbol | None:
    return next((symbol for symbol in sizes.symbols(extent) if symbol.size == extent), None)


def _checked_equal(graph: Graph) -> Iterator[tuple[Symbol, Symbol]]:
    """Pairs of free dimensions that the driver requires to be equal, because a broadcast gives one the other's name."""
    needed = {value for _, value in graph.outputs}
    for node in reversed(graph.nodes):
        if needed.isdisjoint(node.outputs):
            continue
        needed.update(node.operands())
        if isinstance(node.op, ops.Broadcast):
            for extents in zip(reversed(node.inputs[0].shape), reversed(node.output.shape), strict=False):
                old, new = map(_bare_symbol, extents)
                if old and new:
                    yield old, new


class Batch:
    """The number of rows. Inputs may each have their own name for it, since only equal counts are ever merged."""

    def __init__(self, graph: Graph) -> None:
        shapes = [value.shape for value in graph.inputs.values()]
        self.rows = shapes[0][0]
        self.symbols = {symbol for shape in shapes for symbol in sizes.symbols(shape[0])}
        others = {symbol for shape in shapes for extent in shape[1:] for symbol in sizes.symbols(extent)}
        self._names = dict.fromkeys(self.symbols, self.rows) | {symbol: symbol.size for symbol in others}
        for old, new in _checked_equal(graph):
            if others.issuperset((old, new)):
                dropped, kept = self._names[old], self._names[new]
                self._names = {symbol: kept if name == dropped else name for symbol, name in self._names.items()}

    def size(self, size: Size) -> Size:
        """The same size, with one name for the inputs' dimensions that must be equal."""
        return sizes.substitute(size, lambda symbol: self._names.get(symbol, symbol.size))

    def shape(self, shape: Shape) -> Shape:
        return tuple(map(self.size, shape))

    def decides(self, extents: Iterable[Size]) -> bool:
        """Whether any of these depends on the number of rows."""
        return any(self.symbols & sizes.symbols(extent) for extent in extents)

    def per_row(self, size: Size, outer: Size = 1) -> Size | None:
        """The `inner` for which the size is outer * rows * inner, if there is one."""
        inner = exact_quotient(self.size(size), self.size(outer) * self.rows)
        return None if inner is None or self.decides([inner, outer]) else inner

    def inner(self, shape: Shape, claim: ByRow) -> Size:
        """How many neighbours along the claim's axis belong to one row. The shape must suit the claim."""
        inner = self.per_row(shape[claim.axis], claim.outer)
        if inner is None or self.decides([*shape[: claim.axis], *shape[claim.axis + 1 :]]):
            raise UnprovedError
        return inner

    def with_inner(self, shape: Shape, axis: int, inner: Size) -> ByRow:
        outer = self.per_row(shape[axis], inner)
        if outer is None:
            raise UnprovedError
        return ByRow(axis, outer)

    def before_reshape(self, source: Shape, result: Shape, claim: ByRow) -> ByRow:
        """Both shapes are [blocks, rows, rest] when flattened, so the rows lie where as many blocks precede them."""
        blocks = self.size(sizes.product(result[: claim.axis]) * claim.outer)
        for axis, extent in enumerate(source):
            outer = exact_quotient(blocks, self.size(sizes.product(source[:axis])))
            if outer is not None and self.per_row(extent, outer) is not None:
                return ByRow(axis, outer)
        raise UnprovedError

    def split(self, data: np.ndarray, claim: ByRow) -> np.ndarray:
        """A constant that has a part for each row of a fixed batch, as [rows, elements of a row]."""
        inner = self.inner(data.shape, claim)
        if not isinstance(inner, int) or not isinstance(self.rows, int) or not isinstance(claim.outer, int):
            raise UnprovedError
        blocks = np.moveaxis(data, claim.axis, -1).reshape(-1, self.rows, max(inner, 1))
        return np.ascontiguousarray(blocks.swapaxes(0, 1)).reshape(self.rows, data.size // self.rows)


def broadcast_from(value: Value, rank: int, claim: Claim) -> Premise:
    """What a claim about a tensor of that rank asks of a value that is broadcast to it."""
    if claim is None:
        return value, None
    axis = claim.axis - (rank - len(value.shape))
    return value, None if axis < 0 or value.shape[axis] == 1 else ByRow(axis, claim.outer)
