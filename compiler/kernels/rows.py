"""Softmax and normalisation over the last axis.

    for this task's share of the rows:
        one pass over the row for each statistic, then one that stores

A row stays in L1 between passes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from compiler.ir.layout import Layout
from compiler.ir.sizes import Size, ceildiv, product
from compiler.kernels import vector_math
from compiler.kernels import vectors as v
from compiler.kernels.builder import Builder, Memory, Registers, Span, Tensor, over_spans, scratch
from compiler.kernels.formulas import Place, Store
from compiler.kernels.scalar_ops import FUNCTIONS
from compiler.kernels.vectors import Expr, Index
from compiler.targets import Cpu

MAX_SAVED_ROW = 4096  # a softmax row up to this long keeps its exponentials on the stack
Term = Callable[[Index, Span], Expr]


class _Row:
    def __init__(self, b: Builder, data: Tensor, position: list[Index]) -> None:
        self.data, self.start, self.length = data, v.bind(data.offset(position)), data.shape[-1]
        self.dtype = v.compute_type(data.dtype)
        self.lanes = b.wide_lanes(v.compute_bytes(data.dtype), data.layout.shape[-1])

    def read(self, at: Index, span: Span) -> Expr:
        stride = self.data.strides[-1]
        return v.splat(self.data.load(self.start + at * stride, span, stride), span.lanes)

    def each(self, body: Callable[[Index, Span], None]) -> None:
        over_spans(0, self.length, self.lanes, body)

    def fold(self, combine: Callable[[Expr, Expr], Expr], start: float, term: Term) -> Expr:
        """The combined terms, in every lane."""
        total = Registers([v.constant(start, self.dtype, self.lanes)])

        def step(at: Index, span: Span) -> None:
            total[0] = combine(total[0], span.fill(term(at, span), start))

        self.each(step)
        return v.splat(v.across_lanes(combine, total[0]), self.lanes)

    def mean(self, term: Term) -> Expr:
        total = self.fold(tirx.Add, 0, term)
        return v.bind(total / v.splat(v.convert(v.index(self.length), self.dtype), self.lanes))


@dataclass(frozen=True)
class _RowKernel:
    data: Layout
    store: Store

    @property
    def tensors(self) -> tuple[Layout, ...]:
        return (self.data, *self.store.tensors)

    def work(self, cpu: Cpu) -> Size:
        *outer, length = self.data.shape
        return product(outer) * (ceildiv(length, cpu.lanes(4)) * (20 + self.store.value.cost()) + 50)

    def emit(self, b: Builder, tensors: list[Tensor]) -> None:
        with b.share(tensors[0].shape[:-1]) as position:
            row = _Row(b, tensors[0], position)
            term = self.prepare(row)
            row.each(lambda at, span: self.store.emit(b, tensors, Place([*position, at], span), term(at, span)))

    def prepare(self, row: _Row) -> Term:
        """Compute the row's statistics, and return how to get each result."""
        raise NotImplementedError


@dataclass(frozen=True)
class RowSoftmax(_RowKernel):
    log: bool

    def prepare(self, row: _Row) -> Term:
        peak = row.fold(tirx.Max, -math.inf, row.read)
        exp = vector_math.exp_of_negative if row.dtype == "float32" else FUNCTIONS["exp"]

        def weight(at: Index, span: Span) -> Expr:
            return v.bind(exp(v.bind(row.read(at, span) - peak)))

        if self.log:
            shift = v.bind(FUNCTIONS["log"](row.fold(tirx.Add, 0, weight)))
            return lambda at, span: row.read(at, span) - peak - shift

        first: Term = weight
        again: Term = weight
        if isinstance(row.length, int) and row.length <= MAX_SAVED_ROW:
            first, again = _remembered(weight, scratch(row.length + row.lanes, row.dtype))
        scale = v.bind(v.like(1, peak) / row.fold(tirx.Add, 0, first))
        return lambda at, span: again(at, span) * scale


def _remembered(term: Term, memory: Memory) -> tuple[Term, Term]:
    def first(at: Index, span: Span) -> Expr:
        value = term(at, span)
        memory.store(at, value, Span(span.lanes))
        return value

    return first, lambda at, span: memory.load(at, Span(span.lanes))


@dataclass(frozen=True)
class RowNormalize(_RowKernel):
    epsilon: float
    centre: bool

    def prepare(self, row: _Row) -> Term:
        mean = row.mean(row.read) if self.centre else v.constant(0, row.dtype, row.lanes)

        def centred(at: Index, span: Span) -> Expr:
            return v.bind(row.read(at, span) - mean)

        variance = row.mean(lambda at, span: (x := centred(at, span)) * x)
        scale = v.bind(v.like(1, mean) / tirx.sqrt(variance + v.like(self.epsilon, mean)))
        return lambda at, span: centred(at, span) * scale
