"""Transforms the weights at load, so that an artifact holds only the nine taps."""

from __future__ import annotations

from dataclasses import dataclass

from compiler.ir import sizes
from compiler.ir.layout import Layout
from compiler.ir.sizes import Size
from compiler.kernels import vectors as v
from compiler.kernels.builder import Builder, Span, Tensor, over_spans
from compiler.kernels.vectors import Index
from compiler.kernels.winograd.transforms import tap_factors, weighted_sum
from compiler.targets import Cpu


@dataclass(frozen=True)
class WinogradWeights:
    """Computes in float64, so that each point is rounded once."""

    factors: Layout  # `tap_factors`
    taps: Layout  # [panels, 3, 3, elements]
    points: Layout  # [side + 2, side + 2, panels, elements]

    @property
    def tensors(self) -> tuple[Layout, ...]:
        return self.factors, self.taps, self.points

    def work(self, cpu: Cpu) -> Size:
        return sizes.product(self.points.shape) // cpu.lanes(8)

    def emit(self, b: Builder, tensors: list[Tensor]) -> None:
        factors, taps, points = tensors
        size = points.shape[0]
        with b.share([taps.shape[0], size]) as (panel, row):
            down = [factors.load(factors.offset([row, i])) for i in range(3)]

            def transform(at: Index, span: Span) -> None:
                columns = []
                for j in range(3):
                    loaded = [v.convert(taps.load(taps.offset([panel, i, j, at]), span), "float64") for i in range(3)]
                    terms = [tap * v.splat(factor, span.lanes) for tap, factor in zip(loaded, down, strict=True)]
                    columns.append(v.bind(terms[0] + terms[1] + terms[2]))
                for j, across in enumerate(tap_factors(size - 2, taps.dtype)):
                    points.store(points.offset([row, j, panel, at]), weighted_sum(across, columns), span)

            over_spans(0, taps.shape[-1], b.lanes(4, self.taps.shape[-1]), transform)
