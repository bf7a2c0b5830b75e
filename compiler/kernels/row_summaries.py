"""Kernels that measure each row of a matrix: to round it to integers, or to let a search skip most of its logits."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tvm import tirx

from compiler.ir.layout import Layout
from compiler.ir.sizes import Size, ceildiv
from compiler.kernels import vector_math
from compiler.kernels import vectors as v
from compiler.kernels.builder import Builder, Registers, Span, Tensor, loop, over_spans
from compiler.kernels.vectors import Expr, Index
from compiler.targets import Cpu

LOGIT_BLOCK = 128  # NEO_LOGIT_BLOCK in generation_abi.h
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_TINY = 1e-30


def largest_step(depth: int) -> int:
    """The most that a row's integers may be, for no sum of their products with int8 weights to overflow."""
    return min(2**15 - 1, (2**31 - 1) // (128 * depth))


@dataclass(frozen=True)
class RoundRows:
    """Each row, times `factors`, becomes 16-bit integers and a scale. One with NaN or infinity gets such a scale."""

    data: Layout
    factors: Layout
    scales: Layout
    steps: Layout

    @property
    def tensors(self) -> tuple[Layout, ...]:
        return self.data, self.factors, self.scales, self.steps

    def work(self, cpu: Cpu) -> Size:
        rows, depth = self.data.shape
        return rows * (ceildiv(depth, cpu.lanes(4)) * 6 + 30)

    def emit(self, b: Builder, tensors: list[Tensor]) -> None:
        data, factors, scales, steps = tensors
        rows, depth = data.shape
        lanes = 2 * b.cpu.lanes(4)
        with b.share([rows]) as (row,):
            largest = Registers([v.constant(0, "int32", lanes)])

            def values(at: Index, span: Span) -> Expr:
                return v.bind(data.load(data.offset([row, at]), span) * factors.load(at, span))

            def measure(at: Index, span: Span) -> None:
                bits = v.reinterpret(values(at, span), "int32")
                largest[0] = tirx.Max(largest[0], bits & v.like(2**31 - 1, bits))  # as integers, NaN is the largest

            over_spans(0, depth, lanes, measure)
            peak = v.bind(v.reinterpret(v.across_lanes(tirx.Max, largest[0]), "float32") + v.constant(_TINY, "float32"))
            most = v.like(largest_step(depth), peak)
            scales.store(scales.offset([row]), peak / most)
            factor = v.bind(v.splat(most / peak, lanes))

            def round_vector(at: Index, span: Span) -> None:
                shifted = v.bind(values(at, span) * factor + v.like(_ROUNDER, factor))
                steps.store(steps.offset([row, at]), v.reinterpret(shifted, "int32"), span)

            over_spans(0, depth, lanes, round_vector)


@dataclass(frozen=True)
class SummariseLogits:
    """Gives the largest logit of each block, and the logarithm of the sum of a row's exponentials."""

    logits: Layout
    peaks: Layout
    log_sums: Layout

    @property
    def tensors(self) -> tuple[Layout, ...]:
        return self.logits, self.peaks, self.log_sums

    def work(self, cpu: Cpu) -> Size:
        rows, columns = self.logits.shape
        return rows * ceildiv(columns, cpu.lanes(4)) * 16

    def emit(self, b: Builder, tensors: list[Tensor]) -> None:
        logits, peaks, log_sums = tensors
        rows, columns = logits.shape
        lanes = 2 * b.cpu.lanes(4)
        with b.share([rows]) as (row,):
            start = v.bind(logits.offset([row]))
            peak = Registers([v.constant(-math.inf, "float32")])
            with loop(0, peaks.shape[1]) as block:
                largest = Registers([v.constant(-math.inf, "float32", lanes)])

                def measure(at: Index, span: Span) -> None:
                    values = span.fill(logits.load(start + at, span), -math.inf)
                    largest[0] = tirx.Max(largest[0], values)

                over_spans(block * LOGIT_BLOCK, v.least(columns - block * LOGIT_BLOCK, LOGIT_BLOCK), lanes, measure)
                found = v.across_lanes(tirx.Max, largest[0])
                peaks.store(peaks.offset([row, block]), found)
                peak[0] = tirx.Max(peak[0], found)

            shift = v.bind(v.splat(peak[0], lanes))
            total = Registers([v.constant(0, "float32", lanes)])

            def add(at: Index, span: Span) -> None:
                weights = vector_math.exp_of_negative(v.bind(logits.load(start + at, span) - shift))
                total[0] = total[0] + span.fill(weights, 0)

            over_spans(0, columns, lanes, add)
            log_sums.store(log_sums.offset([row]), peak[0] + vector_math.log(v.across_lanes(tirx.Add, total[0])))
