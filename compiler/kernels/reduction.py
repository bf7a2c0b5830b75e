"""Sums, products and extremes of a formula. The space is [kept axes..., reduced axes...].

Where the data is contiguous along the last kept axis, a vector holds neighbouring outputs:

    for this task's share of the kept axes, a vector at a time:
        for the reduced axes: total = combine(total, term)

Otherwise a vector runs along the last reduced axis, and its lanes are combined at the end.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from compiler.ir.layout import Layout
from compiler.ir.sizes import Shape, Size, ceildiv, estimate, product
from compiler.kernels import vectors as v
from compiler.kernels.builder import SCALAR, Builder, Registers, Span, Tensor, loop, loops, over_spans
from compiler.kernels.formulas import BoundFormula, Place, Store
from compiler.kernels.scalar_ops import combiner, identity
from compiler.kernels.vectors import Expr, Index
from compiler.targets import Cpu

BLOCK = 4096  # terms per partial total: a long float32 sum loses far less in two levels than in one


@dataclass(frozen=True)
class Reduction:
    combine: str
    reduced: Shape
    term: BoundFormula
    store: Store
    along_kept: bool

    @property
    def tensors(self) -> tuple[Layout, ...]:
        return (*self.term.operands, *self.store.tensors)

    def work(self, cpu: Cpu) -> Size:
        terms = product(self.store.output.shape) * (product(self.reduced) + 1)
        return ceildiv(terms, cpu.lanes(self.term.element_bytes())) * (self.term.cost() + 3)

    def emit(self, b: Builder, tensors: list[Tensor]) -> None:
        kept = tensors[-1].shape
        if not self.along_kept:
            lanes = b.wide_lanes(self.term.element_bytes(), self.reduced[-1])
            with b.share(kept) as position:
                total = self._total(b, tensors, position, Span(lanes))
                self.store.emit(b, tensors, Place(position, SCALAR), v.across_lanes(self._combine, total))
            return

        extent = self.store.output.shape[-1]
        lanes = b.lanes(self.term.element_bytes(), extent)
        with b.share_runs([*kept[:-1], b.size(ceildiv(extent, lanes))]) as (outer, first, stop):

            def outputs(at: Index, span: Span) -> None:
                total = self._total(b, tensors, [*outer, at], span)
                self.store.emit(b, tensors, Place([*outer, at], span), total)

            over_spans(first * lanes, v.least(stop * lanes, kept[-1]) - first * lanes, lanes, outputs)

    @property
    def _combine(self) -> Callable[[Expr, Expr], Expr]:
        return combiner(self.combine, self.term.formula.dtype)

    def _total(self, b: Builder, tensors: list[Tensor], position: list[Index], span: Span) -> Expr:
        dtype = v.compute_type(self.term.formula.dtype)
        start = identity(self.combine, dtype)
        empty = v.constant(start, dtype, span.lanes)
        totals = Registers([empty, empty])
        *outer, length = [b.size(extent) for extent in self.reduced]
        blocks = 1 if estimate(self.reduced[-1]) <= BLOCK and isinstance(length, int) else v.quotient(length, BLOCK) + 1

        with loops(outer) as reduced, loop(0, blocks) as block:

            def add(at: Index, part: Span) -> None:
                place = Place([*position, *reduced, at], part, len(position) - 1 if self.along_kept else -1)
                totals[1] = self._combine(totals[1], v.bind(part.fill(self.term.evaluate(b, tensors, place), start)))

            totals[1] = empty
            count = v.least(length - block * BLOCK, BLOCK)
            if self.along_kept:
                with loop(0, count) as i:
                    add(block * BLOCK + i, span)
            else:
                over_spans(block * BLOCK, count, span.lanes, add)
            totals[0] = self._combine(totals[0], totals[1])
        return totals[0]
